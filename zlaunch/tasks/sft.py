"""Supervised fine-tuning of a causal language model."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from zlaunch.data.encode import Encoder
from zlaunch.errors import about
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks import causal_lm, remote_code, sft_data
from zlaunch.tasks.sft_export import COMPONENT, SftExport
from zlaunch.tasks.task import Batch, Inputs, Runner, Task
from zlaunch.weights.download import fetch_settings, fetch_weights
from zlaunch.weights.saved_adapter import SavedAdapter
from zlaunch.weights.side_files import save_tokenizer


class Sft(Task):
    unit = "tokens"

    @staticmethod
    def fetch(spec: Spec, progress: Progress) -> Inputs:
        folder = fetch_settings(spec.model)
        config, tokenizer = causal_lm.load_config(spec.model, folder), causal_lm.load_tokenizer(spec.model, folder)
        max_length = causal_lm.max_length(config, spec.data.max_length, progress)
        data = sft_data.prepare(spec, tokenizer, folder, max_length, config.get_text_config().vocab_size, progress)
        with tempfile.TemporaryDirectory() as scratch:  # if it can't be saved, find out now
            save_tokenizer(tokenizer, folder, Path(scratch), spec.model.trust_remote_code)
        fetch_weights(spec.model, folder, progress)
        return {"model": str(folder), "max_length": max_length, "data": data, "init": spec.lora and spec.lora.init}

    @staticmethod
    def exporter_of(spec: Spec, notes: dict[str, Any], progress: Progress) -> SftExport:
        folder = fetch_settings(spec.model)
        fetch_weights(spec.model, folder, progress)
        tokenizer = causal_lm.load_tokenizer(spec.model.but(chat_template=None), folder)
        tokenizer.chat_template = notes["chat_template"]
        base, component = causal_lm.build(spec, folder, notes["adapter"], Progress())
        return SftExport(spec, base, component, tokenizer, notes["stop_tokens"])

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        folder = Path(inputs["model"])
        self._tokenizer = causal_lm.load_tokenizer(spec.model, folder)
        self._data, self._chat = inputs["data"], inputs["data"]["chat"]
        self.examples, self.held_out = sft_data.open_examples(spec, inputs["data"])
        how = "through the chat template" if self._chat else "as plain text, with no chat template"
        self.described = {"Layout": f"{', '.join(inputs['data']['layouts'])}: {how}"}
        self.counts = inputs["data"]["rows"] | {"train": len(self.examples), "held_out": len(self.held_out or ())}

        self._init = adapter = SavedAdapter(Path(inputs["init"])) if inputs["init"] else None
        with about("lora.init" if adapter else None):
            base, component = causal_lm.build(spec, folder, adapter.settings if adapter else None, progress)
            if adapter and spec.lora:
                spec = spec.but(lora=causal_lm.start_from(adapter, spec.lora, base, component))
        self._base, self._model = base, base.module
        self.components = {COMPONENT: component}
        self.activations = causal_lm.activations(base.module, spec.train.precision)

        stored = "fp32" if spec.lora and not spec.export.merge else base.stored_precision
        attention = base.module.config._attn_implementation  # config.json may ask for one that a spec can't name
        self.spec = spec.but(
            model=spec.model.but(attention=attention if attention in ("sdpa", "eager") else "auto"),
            data=spec.data.but(max_length=inputs["max_length"]),
            export=spec.export.but(dtype=stored if spec.export.dtype == "auto" else spec.export.dtype),
        )
        stop_tokens = self._extend_stop_tokens(progress)
        self.exporter = SftExport(self.spec, base, component, self._tokenizer, stop_tokens)
        self.export_notes = {
            "model": str(folder),
            "chat_template": self._tokenizer.chat_template,
            "stop_tokens": stop_tokens,
            "adapter": adapter.settings if adapter else None,
        }
        self._prompts(spec.eval.prompts)

    def identity(self) -> dict[str, str]:
        init = {"lora.init": self._init.identity()} if self._init else {}
        return {"model": self.exporter.base_identity(), "data": sft_data.identity(self.spec, self._data)} | init

    def check(self) -> None:
        """Code of the model's own is tried on two tokens, with placeholders for the weights."""
        if not self._model.is_custom_code():
            return
        model, tokens = self.spec.model, torch.zeros(1, 2, dtype=torch.long)
        with remote_code.trial(model):
            self._base.load_weightless(self._base.folder)
        with remote_code.trial(model), torch.no_grad():
            causal_lm.summed_loss(self._model, tokens, torch.ones_like(tokens), torch.tensor([[False, True]]))
        if self.spec.eval.prompts:
            with remote_code.trial(model, "It trains, but can't generate. Remove eval.prompts.", "eval.prompts"):
                causal_lm.generate(self._model, tokens, torch.ones_like(tokens), self._tokenizer.eos_token_id, 2)

    def enable_checkpointing(self) -> None:
        self._model.activation_checkpointing_enable()

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        padding = self._tokenizer.eos_token_id
        tokens = _padded(batch.examples["tokens"], padding, device)
        present = _padded([[1] * len(row) for row in batch.examples["tokens"]], 0, device)
        return causal_lm.summed_loss(self._model, tokens, present, _padded(batch.examples["trained"], False, device))

    def sample(self, prompts: list[str], runner: Runner) -> list[str]:
        rows, eos, device = self._prompts(prompts), self._tokenizer.eos_token_id, runner.device
        tokens = _padded(rows, eos, device, side="left")
        present = _padded([[1] * len(row) for row in rows], 0, device, side="left")
        answers = runner.run(
            lambda: causal_lm.generate(self._model, tokens, present, eos, self.spec.eval.max_new_tokens)
        )
        return self._tokenizer.batch_decode(answers, skip_special_tokens=True)

    def _extend_stop_tokens(self, progress: Progress) -> list[int] | None:
        """A base model's template may close a turn with a token that `generate` does not stop at. Returns the
        model's new stop tokens if so."""
        closing = Encoder(self._tokenizer, sys.maxsize).closing_token() if self._chat else None
        stops = causal_lm.stop_tokens(self._model)
        if closing is None or closing in stops:
            return None
        progress.note(f"Answers end in {self._tokenizer.decode([closing])}, so the result will stop at that token too.")
        self._model.generation_config.eos_token_id = [*stops, closing]
        return [*stops, closing]

    def _prompts(self, prompts: list[str]) -> list[list[int]]:
        """Prompts are put to the model as its training rows were."""
        return [causal_lm.prompt_tokens(self._model, self._tokenizer, prompt, self._chat) for prompt in prompts]


def _padded(rows: list[list[Any]], value: float, device: torch.device, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side).to(device)
