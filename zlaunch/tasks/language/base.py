"""What every task on a language model shares: its data, model, token losses, samples and result."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zlaunch.adapters.fused import fuse_loras
from zlaunch.adapters.saved import SavedAdapter
from zlaunch.api import Answer, Batch, Runner
from zlaunch.compat.huggingface import attention_implementation
from zlaunch.data.batches import Examples
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.encode import pieces_of
from zlaunch.data.text.layouts import SFT_ROWS, RowFormat
from zlaunch.errors import UsageError, about
from zlaunch.models import pretrained
from zlaunch.models.component import trains
from zlaunch.models.download import fetch_side_files, fetch_weights
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import Auto
from zlaunch.tasks import task_class
from zlaunch.tasks.base import CPU, Activations, DataPreview, Inputs, Task
from zlaunch.tasks.language import data, kernels
from zlaunch.tasks.language.balancing import AUX_LOSS, LoadBalancing
from zlaunch.tasks.language.export import COMPONENT, LanguageExport
from zlaunch.tasks.language.generation import Generator, Prompt, Question
from zlaunch.tasks.language.kinds import CAUSAL, SEQ2SEQ
from zlaunch.tasks.language.loss import ExtraInputs, TokenLosses, is_likeliest
from zlaunch.tasks.language.memory import Trial, activations, sampling_bytes
from zlaunch.tasks.language.model import LANGUAGE_MODEL, build, generate, image_inputs, text_inputs
from zlaunch.tasks.language.norms import fuse_norms
from zlaunch.tasks.language.packing import packing_obstacle
from zlaunch.tasks.language.quantization import quantized
from zlaunch.tasks.language.seq2seq import Seq2SeqLosses, check_encoder_decoder
from zlaunch.tasks.language.sequences import sequences_in, with_stand_in
from zlaunch.tasks.language.shape import Shape
from zlaunch.tasks.language.tokenizer import Tokenization, stop_tokens
from zlaunch.tasks.language.untrained_tokens import note_unknown_tokens
from zlaunch.tasks.quantization import description
from zlaunch.tensors.reader import PRECISIONS, known_shapes


class LanguageTask(Task):
    """The base of a task on a language model. A subclass that trains tokens defines only `loss`, from `token_losses`.

    `batch.examples` is a dict of columns, each a list with an item for each example:

    - "tokens": its token ids. A preference pair has those of the chosen side, and then those of the rejected side.
    - "trained": for each token, whether the loss is taken on it.
    - "lengths": the lengths of the sequences that "tokens" holds. Only a pair has more than one.
    - "targets": its trained tokens, or 1 for a pair. The loop divides a step's loss by the sum of these.
    - "split", for a pair: the index in "tokens" at which the rejected side begins.
    """

    row_format: RowFormat = SFT_ROWS  # the layouts that its rows may have; PREFERENCE_ROWS for preference pairs

    def token_losses(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """Runs the model, and returns the fp32 cross-entropy of each trained token of the batch, in one flat tensor.

        The order is that of `batch.examples`, so `split([sum(marks) for marks in batch.examples["trained"]])` gives
        each example's. Packing, padding, images and sequence parallelism are taken care of. Where experts are balanced,
        `loss` must call this exactly once with gradients.
        """
        with self._balancing.recording(replace(batch, examples=with_stand_in(batch.examples))):
            return self.token_scores(batch, device)

    def token_scores(self, batch: Batch, device: torch.device, **changes: Any) -> torch.Tensor:
        """`token_losses`, with other fields for `TokenLosses`, such as a copy of the model."""
        rows, trained, images = self.model_rows(batch.examples)
        return replace(self._losses, group=self.sequence_group, **changes)(rows, trained, device, images)

    def model_rows(self, examples: dict[str, Any]) -> tuple[list[list[int]], list[list[bool]], ExtraInputs]:
        """The rows that the model runs for a batch's examples, which of their tokens are trained, and their images."""
        rows, trained = (sequences_in(with_stand_in(examples), name) for name in ("tokens", "trained"))
        images = partial(image_inputs, examples.get("processed", {}), dtype=self.dtype, rows=examples.get("image_rows"))
        return rows, trained, images

    def total_loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """`loss`, plus the load-balancing loss of a mixture of experts."""
        return self._balancing.with_aux_loss(partial(self.loss, batch, device), batch, self.sequence_group)

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Returns "model", the model's folder; "init", that of `lora.init`; and "data", from `data.prepare`."""
        folder = fetch_side_files(spec.model)
        tokenization = Tokenization(spec, folder)
        if tokenization.max_length < (spec.data.max_length or 0):
            progress.note(f"The model takes at most {tokenization.max_length} tokens, so that is data.max_length.")
        prepared = data.prepare(spec, tokenization, cls.row_format_for(spec), progress, subsample)
        if tokenization.kind is not CAUSAL:
            note_unknown_tokens(TokenCache.open(Path(prepared["train"])), tokenization.tokenizer, progress)
        if not subsample:
            with tempfile.TemporaryDirectory() as scratch:  # If the tokenizer can't be saved, find out now.
                tokenization.save(Path(scratch))
        fetch_weights(spec.model, folder, progress)
        return {"model": str(folder), "data": prepared, "init": spec.lora and spec.lora.init}

    @classmethod
    def row_format_for(cls, spec: Spec) -> RowFormat:
        """`row_format`, unless a key of the spec chooses another."""
        return cls.row_format

    @classmethod
    def tokenization_of(cls, spec: Spec, folder: Path, stored: dict[str, Any]) -> Tokenization:
        """The config and tokenizer that the model is built with. `stored` is the task's inputs, or its export notes."""
        return Tokenization(spec, folder)

    @classmethod
    def exporter_of(cls, spec: Spec, notes: dict[str, Any], progress: Progress) -> LanguageExport:
        folder = fetch_side_files(spec.model)
        fetch_weights(spec.model, folder, progress)
        # The template's file may be gone. The notes have its text.
        model = spec.model.but(chat_template=spec.model.chat_template and "plain", template_options={})
        tokenization = cls.tokenization_of(spec.but(model=model), folder, notes)
        tokenization.tokenizer.chat_template = notes["chat_template"]
        if vision := tokenization.vision:
            template = notes["chat_template"] if spec.model.chat_template else vision.template
            vision.template = notes.get("processor_template") or template
        _, base, component = build(spec, tokenization, notes.get("images", False), notes["adapter"], Progress())
        return LanguageExport(spec, base, component, tokenization, notes["stop_tokens"], notes.get("chat"))

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        self.spec = spec  # Each step below fills in the choices that it makes.
        self.dtype = PRECISIONS[spec.train.precision]
        self.tokenization = self.tokenization_of(spec, Path(inputs["model"]), inputs)
        self.kind = self.tokenization.kind
        self.has_images: bool = inputs["data"]["images"]
        self._data = inputs["data"]
        self._eos: int = self.tokenization.tokenizer.eos_token_id
        self._open_data()
        self._init = SavedAdapter(Path(inputs["init"])) if inputs["init"] else None
        self._build_model(progress)
        self._set_up_losses()
        self._resolve_defaults()
        self._set_up_export(progress, finds_tokens=bool(spec.lora and spec.lora.train_tokens is None))
        self._quantize(progress)  # This comes only now, since the exporter goes by the stored layers.
        self._prompt_tokens(spec.eval.texts)  # It refuses a prompt that could not be answered.
        self.answers_in_training = bool(spec.eval.prompts) or not self.model.is_custom_code()
        self._note_missing_kernels(progress)

    def identity(self) -> dict[str, str]:
        init = {"lora.init": self._init.identity()} if self._init else {}
        return {"model": self.exporter.base_identity(), "data": data.identity(self.spec, self._data)} | init

    def check(self) -> None:
        """Tries a model's remote code on two tokens, with placeholders for the weights."""
        if not self.model.is_custom_code():
            return
        model = self.spec.model
        with pretrained.remote_code_trial(model):
            self._base.load_on_meta(self._base.folder)
        with pretrained.remote_code_trial(model), torch.no_grad():
            self._losses([[0, 0]], [[False, True]], CPU)
        if self.spec.eval.prompts:
            advice = "It trains, but can't generate. Remove eval.prompts."
            with pretrained.remote_code_trial(model, advice, "eval.prompts"):
                generate(self.model, text_inputs([[0, 0]], 0, CPU), self._eos, 2)

    @cached_property
    def validation_places(self) -> list[str]:  # type: ignore[override]
        return data.validation_places(self.spec, self._data)

    @cached_property
    def activations(self) -> Activations:
        spec = self.spec
        losses = self._losses
        each = self.traced(partial(losses.trial, self.examples) if isinstance(losses, Seq2SeqLosses) else None)
        each = self._balancing.added_to(each, self.dtype.itemsize)
        if prompts := self._prompt_tokens(spec.eval.texts):
            return replace(each, sampling=sampling_bytes(self.model, self.dtype, prompts, spec.eval.max_new_tokens))
        return each

    def traced(self, trial: Trial | None) -> Activations:
        """The activations of the model's passes. `trial` makes one, unless the model is a causal one."""
        spec = self.spec
        image_rows = None
        if self.has_images:
            heaviest = [data.with_most_images(spec, self._data)] * (2 if self.sequences == 1 else 1)
            rows, _, images = self.model_rows(self.examples.load(heaviest, 0))
            image_rows = rows, images
        longest_validation = int(self.validation.sizes.max()) // self.sequences if self.validation else 0
        return activations(
            self.model,
            self.components[COMPONENT],
            spec.train.precision,
            longest=int(self.examples.sizes.max()) // self.sequences,
            device=spec.launch.device,
            packs=spec.train.packing is True,
            image_rows=image_rows,
            longest_validation=max(longest_validation, self.longest_rollout_row()),
            trial=trial,
        )

    def packing_obstacle(self) -> str | None:
        """Why the task's rows must be padded, if they must."""
        if self.kind is not CAUSAL:
            return f"{self.kind.name} takes padded rows"
        return packing_obstacle(self.model, self.has_images)

    def split_obstacle(self) -> str | None:
        if self.spec.train.packing is True:
            return None
        return f"only packed rows can be split, and {self._packing_obstacle or 'train.packing is false'}"

    def attention_heads(self) -> tuple[int, int]:
        shape = Shape.of(self.model.config)
        return shape.heads, shape.key_heads

    def data_preview(self, progress: Progress) -> DataPreview:
        sizes = self.examples.sizes // self.sequences
        least, median, high, most = np.percentile(sizes, [0, 50, 95, 100], method="nearest").tolist()
        lengths = f"{least:,} to {most:,} tokens; half have up to {median:,}, and 95% up to {high:,}"
        if self.spec.data.max_length:
            cut = self.counts["truncated"]
            lengths += f". Truncated to {self.spec.data.max_length:,}: {cut:,} row{'' if cut == 1 else 's'}"
        lengths += f". Dropped: {self.counts['dropped']:,}"
        without_images, _ = data.open_examples(self.spec, self._data)
        record = {name: column[0] for name, column in without_images.load([0], 0).items()}
        return DataPreview(lengths, record["where"], pieces_of(record, self.tokenization.tokenizer))

    def quantize(self) -> None:
        self.spec = self.spec.but(model=self.spec.model.but(quantize="nf4"))
        self._quantize(Progress())
        vars(self).pop("activations", None)

    def enable_checkpointing(self) -> None:
        self.model.activation_checkpointing_enable()

    def precompute(self, runner: Runner, progress: Progress) -> None:
        kernels.AttentionKernels.of(runner.device, self.dtype).choose()
        fuse_loras(self.model)
        for component in self.components.values():  # A reference gets them too, so that both round alike.
            fuse_norms(component.module)
            if self.spec.train.liger:
                kernels.use_liger(component.module)
        if self.kind is not CAUSAL:
            return
        runner.run(lambda: self._losses.observe_head(runner.device))
        if not self._losses.transform:
            progress.note("This model's head can't work in chunks, so a micro-batch's logits take memory all at once.")

    def sample(self, prompts: list[str], runner: Runner) -> list[str]:
        return self._generator(runner).texts(list(map(Prompt, self._prompt_tokens(prompts))), Progress())

    def answers(self, rows: list[int], runner: Runner, progress: Progress) -> list[Answer]:
        questions = map(Question.of, self._validation_records(rows))
        return self._generator(runner).answers(list(filter(None, questions)), progress)

    def correct_tokens(self, batch: Batch, device: torch.device) -> torch.Tensor | None:
        """Of a preference pair, only the chosen side counts."""
        correct = self.token_scores(batch, device, transform=None, score=is_likeliest)
        if self.sequences == 1:
            return correct
        pairs = zip(batch.examples["trained"], batch.examples["split"], strict=True)
        return correct.cpu()[[at < split for trained, split in pairs for at, mark in enumerate(trained) if mark]]

    def _generator(self, runner: Runner) -> Generator:
        tokenization = self.tokenization
        return Generator(self.model, tokenization.tokenizer, tokenization.vision, runner, self.spec.eval.max_new_tokens)

    def _text_of(self, step: int) -> Examples:
        """The examples that a rollout's rows are of, as the token cache has them."""
        text = self._training_text if step else self._validation_text
        assert text
        return text

    def _validation_records(self, rows: list[int]) -> Iterator[dict[str, Any]]:
        """The token cache's records, without their images' pixels."""
        assert self._validation_text
        for row in rows:
            yield {name: column[0] for name, column in self._validation_text.load([row], 0).items()}

    def _open_data(self) -> None:
        self.examples, self.validation = data.open_examples(self.spec, self._data)
        self._training_text, self._validation_text = self.examples, self.validation  # with no images loaded
        vision = self.tokenization.vision
        if self.has_images and vision:
            self.examples = data.with_images(self.examples, vision)
            self.validation = self.validation and data.with_images(self.validation, vision)
            train = self.spec.train
            self.spec = self.spec.but(train=train.but(components=train.components or [LANGUAGE_MODEL]))
        images = ", with images" if self.has_images else ""
        how = "through the chat template" if self._data["chat"] else "as plain text, with no chat template"
        self.described = {"Layout": f"{', '.join(self._data['layouts'])}{images}: {how}"}
        if self._data["has_several_sequences"]:
            self.example_name = "sequence"
        self.counts = self._data["rows"] | {"train": len(self.examples), "held_out": len(self.validation or ())}

    def _build_model(self, progress: Progress) -> None:
        with about("lora.init" if self._init else None):
            self.spec, self._base, component = build(
                self.spec, self.tokenization, self.has_images, self._init, progress, Path(self._data["train"])
            )
        self.model = self._base.module
        self.components = {COMPONENT: component}
        if self.model.config.is_encoder_decoder:
            check_encoder_decoder(self.spec, self._base)
        if dropping := [module for module in self.model.modules() if getattr(module, "layerdrop", 0)]:
            progress.note("The model's layerdrop is off, since all ranks must run the same layers.")
            for module in dropping:
                vars(module)["layerdrop"] = 0.0

    def _set_up_losses(self) -> None:
        """Settles `train.packing`, `train.liger` and `train.router_aux_loss`."""
        train = self.spec.train
        is_causal = self.kind is CAUSAL
        obstacle = self._packing_obstacle = self.packing_obstacle()
        packs = _is_on(train.packing, obstacle, "train.packing")
        if train.packing:
            self.described["Packing"] = "sequences are packed, with no padding" if packs else f"off, since {obstacle}"
        liger = _is_on(train.liger, kernels.liger_obstacle(self.model, self.spec.launch.device), "train.liger")
        if liger:
            self.described["Kernels"] = "Liger's, for norms and MLPs"
        self._losses = (Seq2SeqLosses if self.kind is SEQ2SEQ else TokenLosses)(self.model, self._eos, packs)
        if train.router_aux_loss and not is_causal:
            raise UsageError(f"the experts of {self.kind.name} can't be balanced. Remove it.", "train.router_aux_loss")
        self._balancing = LoadBalancing(self.model, train.router_aux_loss if is_causal else 0, packs)
        if self._balancing.weight:
            self.measures = (*self.measures, AUX_LOSS)
        self.spec = self.spec.but(train=train.but(packing=packs, liger=liger, router_aux_loss=self._balancing.weight))

    def _resolve_defaults(self) -> None:
        """Fills in the keys that the model decides."""
        spec = self.spec
        attention = attention_implementation(self.model.config)  # config.json may ask for one that a spec can't name.
        is_for_all_parts = attention in ("sdpa", "eager") and not self.has_images
        max_length = self.tokenization.max_length
        stored = "fp32" if spec.lora and not spec.export.merge else self._base.stored_precision
        self.spec = spec.but(
            model=spec.model.but(attention=attention if is_for_all_parts else spec.model.attention),
            data=spec.data.but(max_length=None if max_length == sys.maxsize else max_length),
            export=spec.export.but(dtype=stored if spec.export.dtype == "auto" else spec.export.dtype),
        )

    def _set_up_export(self, progress: Progress, finds_tokens: bool) -> None:
        tokenization = self.tokenization
        stops = self._extend_stop_tokens(progress, finds_tokens) if self.kind is CAUSAL else None
        chat = self._data["chat"]
        self.exporter = LanguageExport(self.spec, self._base, self.components[COMPONENT], tokenization, stops, chat)
        self.export_notes = {
            "model": str(tokenization.folder),
            "chat_template": tokenization.tokenizer.chat_template,
            "processor_template": tokenization.vision and tokenization.vision.template,
            "stop_tokens": stops,
            "adapter": self._init.settings if self._init else None,
            "images": self.has_images,
            "chat": chat,
        }

    def _extend_stop_tokens(self, progress: Progress, finds_tokens: bool) -> list[int] | None:
        """The model's new stop tokens, if `generate` does not stop at `model.eos_token` or where a turn closes.

        `finds_tokens` says whether `lora.train_tokens` was left for zlaunch to choose.
        """
        closing = self.tokenization.encoder.closing_token() if self._data["chat"] else None
        eos = self._eos if self.spec.model.eos_token else None
        stops = stop_tokens(self.model.generation_config)
        new = [token for token in dict.fromkeys([closing, eos]) if token is not None and token not in stops]
        if not new:
            return None
        tokens = " or ".join(self.tokenization.tokenizer.decode([token]) for token in new)
        progress.note(f"Answers end in {tokens}, so the result will stop at that token too.")
        if known_shapes() and self.spec.lora and finds_tokens and not trains(self.model.get_output_embeddings()):
            self.spec = self.spec.but(lora=self.spec.lora.but(train_tokens=None))  # Only the weights can settle it.
            progress.note(
                "If the base model never learnt that token, `train` also trains its rows (lora.train_tokens)."
            )
        self.model.generation_config.eos_token_id = [*stops, *new]
        return [*stops, *new]

    def _quantize(self, progress: Progress) -> None:
        component = self.components[COMPONENT] = quantized(self.spec, self._base, self.components[COMPONENT], progress)
        if component.quantized:
            self.described["Quantized"] = description([component])

    def _note_missing_kernels(self, progress: Progress) -> None:
        missing = kernels.missing_packages(self.model) if self.spec.launch.device == "cuda" else []
        if missing:
            progress.note(
                f"Without {' and '.join(missing)}, some of this model's layers run in plain PyTorch, which is much "
                "slower and takes more memory. See docs/install.md."
            )

    def _prompt_tokens(self, prompts: list[str]) -> list[list[int]]:
        """The tokens of each prompt, put to the model as its training rows were."""
        return [self.tokenization.prompt_tokens(prompt, self._data["chat"]) for prompt in prompts]


def row_format_of(spec: Spec) -> RowFormat:
    """The layouts that the rows of the spec's language task may have."""
    task = task_class(spec)
    assert issubclass(task, LanguageTask)
    return task.row_format_for(spec)


def _is_on(wanted: Auto | bool, obstacle: str | None, key: str) -> bool:
    if obstacle and wanted is True:
        raise UsageError(f"{obstacle}. Remove it.", key)
    return bool(wanted) and not obstacle
