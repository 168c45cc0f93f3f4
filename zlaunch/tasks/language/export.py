"""The results of a language task: a whole model, or a peft adapter and perhaps its merge. Each has the tokenizer."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft.tuners.lora.dora import DoraLinearLayer
from peft.utils import AuxiliaryTrainingWrapper

from zlaunch.adapters.methods import adapter_layers
from zlaunch.adapters.saved import Merge, SavedAdapter
from zlaunch.data.text.scored import SCORES_CHATS, ScoreEncoder
from zlaunch.errors import about
from zlaunch.export.base_loading import base_lines
from zlaunch.export.model import MergedModel, TrainedModel
from zlaunch.export.peft import TrainedPeftAdapter, on_full_class, published_base
from zlaunch.export.result import (
    SIDE_FILE_BYTES,
    Card,
    Exporter,
    Format,
    Loader,
    Result,
    SideFiles,
    following,
    save_result,
)
from zlaunch.export.serving import Prompting
from zlaunch.files import write_json
from zlaunch.models.classifier import INNER_PADDING, Classifier
from zlaunch.models.component import Component, trainable
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import save_stop_tokens
from zlaunch.progress import Progress
from zlaunch.run.folder import ResultPaths
from zlaunch.spec import Spec
from zlaunch.spec.paths import hub_commit, is_hub_id
from zlaunch.tasks.language.kinds import CAUSAL, REWARD, SEQ2SEQ
from zlaunch.tasks.language.tokenizer import Tokenization, auto_tokenizer_differs
from zlaunch.tensors.reader import PRECISIONS, TensorStream, known_shapes, size_of

COMPONENT = "language_model"


class LanguageExport(Exporter):
    """The exporter of a language task. `stop_tokens` are given where they differ from the base's."""

    def __init__(
        self,
        spec: Spec,
        base: Pretrained,
        component: Component,
        tokenization: Tokenization,
        stop_tokens: list[int] | None,
        chat: bool | None,
    ) -> None:
        self._full_class = on_full_class(base, component) if spec.lora and not known_shapes() else None
        if self._full_class:
            base, component, _ = self._full_class
        self._spec = spec
        self._base = base
        self._base_name = spec.model.path if is_hub_id(spec.model.path) else str(base.folder)
        self._tokenization = tokenization
        encoder = tokenization.encoder
        self._prompting = Prompting.of(spec, chat, encoder.ending if isinstance(encoder, ScoreEncoder) else "")
        settings = {SCORES_CHATS: bool(chat)} if tokenization.kind is REWARD else {}
        trusts = spec.model.trust_remote_code
        # BART's published config, for one, names the class that has no head.
        is_renamed = tokenization.kind is SEQ2SEQ and not base.is_declared_class
        config = {"architectures": [type(base.module).__name__]} if is_renamed else {}
        self._files = _TokenizerFiles(
            config=config, tokenization=tokenization, settings=settings, stop_tokens=stop_tokens, trusts=trusts
        )
        # On a GPU, transformers would download kernels, and fail where the hub is offline.
        self._loader = Loader("transformers", base.model_class.__name__, trusts, options={"use_kernels": False})

        precision = "fp32" if spec.export.merge else spec.export.dtype
        trained = trainable(component.module)
        self._format: Format
        if not spec.lora:
            self._format = TrainedModel(base, trained, spec.export.dtype, spec.train.precision, self._loader)
            self.bytes = size_of(self._format.layout)
        elif known_shapes():  # Nothing will be saved, and peft takes seconds to name a deep model's keys.
            self.bytes = sum(value.numel() for value in trained.values()) * PRECISIONS[precision].itemsize
        else:
            self._format = self._adapter(component, precision)
            self.bytes = size_of(self._format.layout)
        self.bytes += SIDE_FILE_BYTES
        if spec.export.merge:
            with about("export.merge"):
                merge = Merge(base, adapter_layers(component.module).values())
            merged = MergedModel(base, merge, spec.export.dtype).layout
            untied_head = max(info.nbytes for info in merged.values())
            self.bytes += size_of(merged) + untied_head + SIDE_FILE_BYTES

    def base_identity(self) -> str:
        return self._base.identity()

    def bases(self) -> dict[str, Callable[[], str]]:
        return {self._base_name: self.base_identity}

    def save(
        self, trained: TensorStream, places: ResultPaths, facts: dict[str, Any], progress: Progress
    ) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        tag = "image-text-to-text" if self._tokenization.vision else self._tokenization.kind.pipeline_tag
        card = Card(self._base_name, facts, {"pipeline_tag": tag}, prompting=self._prompting)
        values: TensorStream = ((name.removeprefix(f"{COMPONENT}."), value) for name, value in trained)
        if self._full_class:
            values = self._full_class.renamed(values)
        files = replace(self._files, of_adapter=bool(self._spec.lora))
        results = [save_result(self._format, values, places.model, card, files)]
        if self._spec.export.merge:
            progress.stage(f"Merging into {places.merged}")
            with following(results[0]):
                base = self._base.rebuilt()
                merge = SavedAdapter(places.model).merged_into(base)
                merged = MergedModel(base, merge, self._spec.export.dtype, self._loader)
                results.append(save_result(merged, (), places.merged, card, self._files))
        return results

    def _adapter(self, component: Component, precision: str) -> Format:
        revision = hub_commit(self._spec.model.path, self._base.folder)
        options = {"revision": revision, **self._loader.options} if revision else self._loader.options
        overrides = self._tokenization.overrides
        labels = self._base.label_settings if isinstance(self._base, Classifier) else {}
        options = {**labels, **options, **overrides.loader_options}
        lines = base_lines(self._loader._replace(options=options), self._base_name, self._base.folder)
        if isinstance(self._base, Classifier):
            lines += self._base.padding_lines
        if self._base.resized:
            lines.append(f"base.resize_token_embeddings({self._tokenization.vocabulary})")
        has_more = any(
            isinstance(one, AuxiliaryTrainingWrapper | DoraLinearLayer) for one in component.module.modules()
        )
        if has_more and self._tokenization.kind is CAUSAL:
            lines.append("# It holds more than LoRA layers. For vLLM or llama.cpp, use `zlaunch export --merge`.")
        named: dict[str, Any] = published_base(self._spec.model.path, revision)
        if labels:  # A config.json beside the adapter would make transformers look for a whole model there.
            named["auto_mapping"] = {"config": labels}
        if isinstance(self._base, Classifier) and self._base.inner_padding is not None:
            named["auto_mapping"][INNER_PADDING] = self._base.inner_padding
        trained_in = self._spec.train.precision
        return TrainedPeftAdapter(
            self._base, component, precision, trained_in, named, lines, overrides=overrides.values
        )


@dataclass(kw_only=True)
class _TokenizerFiles(SideFiles):
    checks = ("tokenizer",)

    tokenization: Tokenization
    settings: dict[str, Any]  # further keys of tokenizer_config.json
    stop_tokens: list[int] | None
    trusts: bool
    of_adapter: bool = False

    def write(self, folder: Path) -> None:
        self.tokenization.save(folder)
        if not self.of_adapter:
            self.tokenization.overrides.amend_config(folder)
            super().write(folder)
        if settings := self.settings | _padding_setting(self.tokenization):
            file = folder / "tokenizer_config.json"
            write_json(file, (json.loads(file.read_bytes()) if file.exists() else {}) | settings)
        if self.stop_tokens:
            save_stop_tokens(self.stop_tokens, self.tokenization.folder, folder)

    def loading(self, path: Path) -> list[str]:
        lines = []
        if self.of_adapter and self.stop_tokens:  # peft reads no generation_config.json.
            lines.append(f"model.generation_config.eos_token_id = {self.stop_tokens}")
        has_processor = bool(self.tokenization.vision)
        if has_processor:
            lines += Loader("transformers", "AutoProcessor", self.trusts, "processor").lines(path)
        if auto_tokenizer_differs(self.tokenization.tokenizer):
            variable = "processor.tokenizer" if has_processor else "tokenizer"
            lines += Loader("transformers", "PreTrainedTokenizerFast", variable=variable).lines(path)
            lines[-1] += "  # follows tokenizer.json, as training did"
        elif not has_processor:
            lines += Loader("transformers", "AutoTokenizer", self.trusts, "tokenizer").lines(path)
        return lines


def _padding_setting(tokenization: Tokenization) -> dict[str, Any]:
    """Gives the tokenizer the padding that the model pools by. Otherwise a batch would be read at its padding."""
    tokenizer = tokenization.tokenizer
    if not tokenization.kind.pools or tokenizer.pad_token_id in range(tokenization.vocabulary):
        return {}
    return {"pad_token": tokenizer.convert_ids_to_tokens(tokenization.config.get_text_config().pad_token_id)}
