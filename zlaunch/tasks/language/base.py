"""What every task on a causal language model shares: its data, its model, its samples and its result."""

import sys
import tempfile
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zlaunch.adapters.saved import SavedAdapter
from zlaunch.api import Runner
from zlaunch.compat.huggingface import attention_implementation
from zlaunch.data.text.encode import pieces_of
from zlaunch.data.text.layouts import LAYOUTS, Layouts
from zlaunch.errors import UsageError, about
from zlaunch.models import pretrained
from zlaunch.models.component import trains
from zlaunch.models.download import fetch_settings, fetch_weights
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import Auto, TrainSpec
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Activations, DataPreview, Inputs, Task
from zlaunch.tasks.language import data as sft_data
from zlaunch.tasks.language import inputs as lm_calls
from zlaunch.tasks.language import kernels
from zlaunch.tasks.language import kernels as packing
from zlaunch.tasks.language import model as causal_lm
from zlaunch.tasks.language.export import COMPONENT, LanguageExport
from zlaunch.tasks.language.inputs import image_inputs, with_images
from zlaunch.tasks.language.kernels import AttentionKernels
from zlaunch.tasks.language.loss import MEASURE, Balancing, TokenLosses
from zlaunch.tasks.language.memory import activations, sampling_bytes
from zlaunch.tasks.language.model import LANGUAGE_MODEL
from zlaunch.tasks.language.tokenizer import Tokenization, stop_tokens
from zlaunch.tensors.stream import PRECISIONS, known_shapes


class LanguageTask(Task):
    """A subclass defines `loss`, from `token_losses`. `batch.examples` has the columns of the token cache's records."""

    layouts: Layouts = LAYOUTS  # the layouts that its rows may have

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, sampled: bool = False) -> Inputs:
        reader = Tokenization(spec, folder := fetch_settings(spec.model))
        if reader.max_length < (spec.data.max_length or 0):
            progress.note(f"The model takes at most {reader.max_length} tokens, so that is data.max_length.")
        data = sft_data.prepare(spec, reader, cls.layouts, progress, sampled)
        if not sampled:
            with tempfile.TemporaryDirectory() as scratch:  # if it can't be saved, find out now
                reader.save(Path(scratch))
        fetch_weights(spec.model, folder, progress)
        return {"model": str(folder), "data": data, "init": spec.lora and spec.lora.init}

    @staticmethod
    def exporter_of(spec: Spec, notes: dict[str, Any], progress: Progress) -> LanguageExport:
        folder = fetch_settings(spec.model)
        fetch_weights(spec.model, folder, progress)
        # The template's file may be gone. The notes have its text.
        model = spec.model.but(chat_template=spec.model.chat_template and "plain", template_options={})
        reader = Tokenization(spec.but(model=model), folder)
        reader.tokenizer.chat_template = notes["chat_template"]
        if reader.vision:
            own = notes["chat_template"] if spec.model.chat_template else reader.vision.template
            reader.vision.template = notes.get("processor_template") or own
        _, base, component = causal_lm.build(spec, reader, notes.get("images", False), notes["adapter"], Progress())
        return LanguageExport(spec, base, component, reader, notes["stop_tokens"])

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        self.tokenization = reader = Tokenization(spec, Path(inputs["model"]))
        self._data = data = inputs["data"]
        self.dtype = PRECISIONS[spec.train.precision]
        self.has_images: bool = data["images"]
        self._eos: int = reader.tokenizer.eos_token_id
        self.examples, self.validation = sft_data.open_examples(spec, data)
        if data["images"] and reader.vision:
            self.examples = with_images(self.examples, reader.vision)
            self.validation = self.validation and with_images(self.validation, reader.vision)
            spec = spec.but(train=spec.train.but(components=spec.train.components or [LANGUAGE_MODEL]))
        how = "through the chat template" if data["chat"] else "as plain text, with no chat template"
        self.described = {"Layout": f"{', '.join(data['layouts'])}{', with images' * data['images']}: {how}"}
        if data["has_several_sequences"]:
            self.example_name = "sequence"
        self.counts = data["rows"] | {"train": len(self.examples), "held_out": len(self.validation or ())}

        self._init = adapter = SavedAdapter(Path(inputs["init"])) if inputs["init"] else None
        self._finds_tokens = bool(spec.lora and spec.lora.train_tokens is None)
        with about("lora.init" if adapter else None):
            spec, base, component = causal_lm.build(
                spec, reader, data["images"], adapter, progress, Path(data["train"])
            )
        self._base, self.model = base, base.module
        self.components = {COMPONENT: component}
        train = self._with_speed_settled(spec.train, spec.launch.device)
        self.token_losses = TokenLosses(base.module, self._eos, packs=train.packing is True)
        self.balancing = Balancing(base.module, train.router_aux_loss, packs=train.packing is True)
        train = train.but(router_aux_loss=self.balancing.weight)
        if train.router_aux_loss:
            self.measures = (*self.measures, MEASURE)

        stored = "fp32" if spec.lora and not spec.export.merge else base.stored_precision
        attention = attention_implementation(base.module.config)  # config.json may ask for one that a spec can't name
        is_for_all_parts = attention in ("sdpa", "eager") and not data["images"]
        self.spec = spec.but(
            model=spec.model.but(attention=attention if is_for_all_parts else spec.model.attention),
            data=spec.data.but(max_length=None if reader.max_length == sys.maxsize else reader.max_length),
            train=train,
            export=spec.export.but(dtype=stored if spec.export.dtype == "auto" else spec.export.dtype),
        )
        stops = self._extend_stop_tokens(progress)
        self.exporter = LanguageExport(self.spec, base, component, reader, stops)
        if spec.model.quantize:  # only now, since the exporter goes by the stored layers
            self.quantize()
            self._note_what_stays_unpacked(progress)
        self.export_notes = {
            "model": str(reader.folder),
            "chat_template": reader.tokenizer.chat_template,
            "processor_template": reader.vision and reader.vision.template,
            "stop_tokens": stops,
            "adapter": adapter.settings if adapter else None,
            "images": data["images"],
        }
        self._prompts(spec.eval.prompts)
        if spec.launch.device == "cuda" and (missing := kernels.missing_packages(base.module)):
            progress.note(
                f"Without {' and '.join(missing)}, some of this model's layers run in plain PyTorch, which is much "
                "slower and takes more memory. See docs/install.md."
            )

    def quantize(self) -> None:
        self.spec = self.spec.but(model=self.spec.model.but(quantize="nf4"))
        self.components[COMPONENT] = causal_lm.quantized(self.spec, self._base, self.components[COMPONENT])
        self.described["Quantized"] = f"{self.components[COMPONENT].packed:,} frozen parameters, to nf4"
        vars(self).pop("activations", None)

    @cached_property
    def activations(self) -> Activations:
        spec, precision, image_rows = self.spec, self.spec.train.precision, None
        if self.has_images:
            batch = self.examples.load([sft_data.with_most_images(spec, self._data)] * 2, 0)
            images = partial(image_inputs, batch.get("processed", {}), dtype=self.dtype)
            image_rows = batch["tokens"][:2], images
        longest = int(self.examples.sizes.max()) // self.spec.task_row.sequences
        validation = int(self.validation.sizes.max()) // self.spec.task_row.sequences if self.validation else 0
        packs = spec.train.packing is True
        component = self.components[COMPONENT]
        each = activations(self.model, component, precision, longest, spec.launch.device, packs, image_rows, validation)
        each = self.balancing.added_to(each, self.dtype.itemsize)
        if prompts := self._prompts(spec.eval.prompts):
            return replace(each, sampling=sampling_bytes(self.model, precision, prompts, spec.eval.max_new_tokens))
        return each

    def data_preview(self, progress: Progress) -> DataPreview:
        sizes = self.examples.sizes // self.spec.task_row.sequences
        least, median, high, most = np.percentile(sizes, [0, 50, 95, 100], method="nearest").tolist()
        lengths = f"{least:,} to {most:,} tokens; half have up to {median:,}, and 95% up to {high:,}"
        cut, dropped = self.counts["truncated"], self.counts["dropped"]
        if self.spec.data.max_length:
            lengths += f". Truncated to {self.spec.data.max_length:,}: {cut:,} row{'' if cut == 1 else 's'}"
        lengths += f". Dropped: {dropped:,}"
        record = {name: own[0] for name, own in sft_data.open_examples(self.spec, self._data)[0].load([0], 0).items()}
        return DataPreview(lengths, record["where"], pieces_of(record, self.tokenization.tokenizer))

    @cached_property
    def validation_places(self) -> list[str]:  # type: ignore[override]
        return sft_data.validation_places(self.spec, self._data)

    def identity(self) -> dict[str, str]:
        init = {"lora.init": self._init.identity()} if self._init else {}
        return {"model": self.exporter.base_identity(), "data": sft_data.identity(self.spec, self._data)} | init

    def check(self) -> None:
        """Code of the model's own is tried on two tokens, with placeholders for the weights."""
        if not self.model.is_custom_code():
            return
        model, inputs = self.spec.model, lm_calls.text_inputs([[0, 0]], 0, torch.device("cpu"))
        with pretrained.trial(model):
            self._base.load_weightless(self._base.folder)
        with pretrained.trial(model), torch.no_grad():
            self.token_losses([[0, 0]], [[False, True]], torch.device("cpu"))
        if self.spec.eval.prompts:
            with pretrained.trial(model, "It trains, but can't generate. Remove eval.prompts.", "eval.prompts"):
                lm_calls.generate(self.model, inputs, self._eos, 2)

    def enable_checkpointing(self) -> None:
        self.model.activation_checkpointing_enable()

    def precompute(self, runner: Runner, progress: Progress) -> None:
        AttentionKernels.of(runner.device, self.dtype).choose()
        kernels.scale_loras_where_narrow(self.model)
        for component in self.components.values() if self.spec.train.liger else ():
            kernels.use_liger(component.module)  # DPO's reference too, so that both round alike
        runner.run(lambda: self.token_losses.observe_head(runner.device))
        if not self.token_losses.finish:
            progress.note("This model's head can't work in chunks, so a micro-batch's logits take memory all at once.")

    def sample(self, prompts: list[str], runner: Runner) -> list[str]:
        inputs = lm_calls.text_inputs(self._prompts(prompts), self._eos, runner.device, side="left")
        answers = runner.run(lambda: lm_calls.generate(self.model, inputs, self._eos, self.spec.eval.max_new_tokens))
        return self.tokenization.tokenizer.batch_decode(answers, skip_special_tokens=True)

    def _note_what_stays_unpacked(self, progress: Progress) -> None:
        component = self.components[COMPONENT]
        experts = sum(own.numel() for own in component.module.parameters() if own.ndim == 3 and not own.requires_grad)
        if experts > component.packed:
            progress.note(
                f"model.quantize packs only {component.packed:,} parameters, and so saves little: "
                f"the {experts:,} of this model's fused experts stay as they are."
            )

    def _with_speed_settled(self, train: TrainSpec, device: str) -> TrainSpec:
        padded_since = packing.packing_obstacle(self.model, self._data["images"])
        packs = _is_on(train.packing, padded_since, "train.packing")
        if train.packing:
            self.described["Packing"] = "rows are joined, with no padding" if packs else f"off, since {padded_since}"
        if liger := _is_on(train.liger, kernels.liger_obstacle(self.model, device), "train.liger"):
            self.described["Kernels"] = "Liger's, for norms and MLPs"
        return train.but(packing=packs, liger=liger)

    def _extend_stop_tokens(self, progress: Progress) -> list[int] | None:
        """A base model's template may close a turn with a token that `generate` does not stop at. Returns the
        model's new stop tokens if so."""
        closing = self.tokenization.closing_token() if self._data["chat"] else None
        stops = stop_tokens(self.model.generation_config)
        if closing is None or closing in stops:
            return None
        token = self.tokenization.tokenizer.decode([closing])
        progress.note(f"Answers end in {token}, so the result will stop at that token too.")
        if known_shapes() and self.spec.lora and self._finds_tokens and not trains(self.model.get_output_embeddings()):
            self.spec = self.spec.but(lora=self.spec.lora.but(train_tokens=None))  # only the weights can settle it
            progress.note(
                "If the base model never learnt that token, `train` also trains its rows (lora.train_tokens)."
            )
        self.model.generation_config.eos_token_id = [*stops, closing]
        return [*stops, closing]

    def _prompts(self, prompts: list[str]) -> list[list[int]]:
        """Prompts are put to the model as its training rows were."""
        return [self.tokenization.prompt_tokens(prompt, self._data["chat"]) for prompt in prompts]


def layouts_of(spec: Spec) -> Layouts:
    """The layouts that the rows of the spec's language task may have."""
    task = task_class(spec)
    assert issubclass(task, LanguageTask)
    return task.layouts


def _is_on(wanted: Auto | bool, obstacle: str | None, key: str) -> bool:
    if obstacle and wanted is True:
        raise UsageError(f"{obstacle}. Remove it.", key)
    return bool(wanted) and not obstacle
