"""How the result of `sft` is laid out: an adapter, a whole model, or both."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft.utils import AuxiliaryTrainingWrapper

from zlaunch.adapters.lora import Merge, lora_layers
from zlaunch.adapters.saved import SavedAdapter
from zlaunch.errors import ZlaunchError, about
from zlaunch.export.model import ModelExport, PeftExport
from zlaunch.export.peft import on_full_class
from zlaunch.export.result import Result, commit_of, hide_config_paths, write_card
from zlaunch.models.component import Component
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import drifts, save_stop_tokens
from zlaunch.models.stored import identity_of
from zlaunch.progress import Progress
from zlaunch.run.folder import Places
from zlaunch.spec import Spec
from zlaunch.spec.paths import is_hub_id
from zlaunch.tasks.language.tokenizer import Tokenization
from zlaunch.tensors.stream import PRECISIONS, Layout, Stream, known_shapes, size_of
from zlaunch.tensors.writer import staged

COMPONENT = "language_model"
VERIFIED = ["keys", "shapes", "checksums", "finite values", "tokenizer", "stock loader"]
SIDE_FILE_BYTES = 50_000_000


class LanguageExport:
    def __init__(
        self,
        spec: Spec,
        base: Pretrained,
        component: Component,
        reader: Tokenization,
        new_stop_tokens: list[int] | None,
    ) -> None:
        self._new_stop_tokens = new_stop_tokens
        self._own_class = on_full_class(base, component) if spec.lora and not known_shapes() else None
        if self._own_class:
            base, component, _ = self._own_class
        self._is_plain_lora = not any(isinstance(own, AuxiliaryTrainingWrapper) for own in component.module.modules())
        self._spec, self._base, self._reader = spec, base, reader
        self._on_hub = is_hub_id(spec.model.path)
        self._base_name = spec.model.path if self._on_hub else str(base.folder)
        self._revision = commit_of(base.folder) if self._on_hub else None
        precision = spec.export.dtype
        self._export: ModelExport | PeftExport
        adapter_precision = "fp32" if spec.export.merge else precision
        if spec.lora and known_shapes():  # nothing will be saved, and peft takes seconds to name a deep model's keys
            values = sum(own.numel() for own in component.module.parameters() if own.requires_grad)
            self.bytes = values * PRECISIONS[adapter_precision].itemsize
        elif spec.lora:
            self._export = PeftExport(
                base, component, adapter_precision, spec.model.path, self._revision, spec.train.precision
            )
            self.bytes = size_of(self._export.layout)
        else:
            trained = [name for name, parameter in base.module.named_parameters() if parameter.requires_grad]
            self._export = ModelExport(base, trained, precision, spec.train.precision)
            self.bytes = size_of(self._export.layout)
        self.bytes += SIDE_FILE_BYTES
        if spec.export.merge:
            with about("export.merge"):
                changed = Merge(base, lora_layers(component.module).values()).changed
            merged = ModelExport(base, changed, precision).layout
            untied_head = max(info.nbytes for info in merged.values())
            self.bytes += size_of(merged) + untied_head + SIDE_FILE_BYTES

    def base_identity(self) -> str:
        return identity_of(self._base.files)

    def bases(self) -> dict[str, Callable[[], str]]:
        return {self._base_name: self.base_identity}

    def save(self, trained: Stream, places: Places, facts: dict[str, Any], progress: Progress) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        values = ((name.removeprefix(f"{COMPONENT}."), value) for name, value in trained)
        if isinstance(self._export, ModelExport):
            return [self._save_model(self._export, values, places.model, "model", facts)]
        with staged(places.model) as folder:
            self._export.write(folder, self._own_class.renamed(values) if self._own_class else values)
            adapter = self._finish(folder, places.model, "adapter", self._export.layout, facts)
            self._export.check_stock_loader(folder)
        if not self._spec.export.merge:
            return [adapter]
        progress.stage(f"Merging into {places.merged}")
        try:
            merge = SavedAdapter(places.model).merged_into(base := self._base.rebuilt())
            export = ModelExport(base, merge.changed, self._spec.export.dtype)
            return [adapter, self._save_model(export, merge.values(), places.merged, "merged model", facts)]
        except ZlaunchError as error:
            raise ZlaunchError(f"{error} The adapter in {places.model} is whole and verified.") from error

    def _save_model(self, export: ModelExport, values: Stream, final: Path, kind: str, facts: dict[str, Any]) -> Result:
        with staged(final) as folder:
            export.write(folder, values)
            result = self._finish(folder, final, kind, export.layout, facts)
            export.check_stock_loader(folder)
        return result

    def _finish(self, folder: Path, final: Path, kind: str, layout: Layout, facts: dict[str, Any]) -> Result:
        self._reader.save(folder)
        if self._new_stop_tokens:
            save_stop_tokens(self._new_stop_tokens, self._base.folder, folder)
        python = self._loading_lines(final, kind == "adapter")
        header = {
            "library_name": "peft" if kind == "adapter" else "transformers",
            "pipeline_tag": "image-text-to-text" if self._reader.vision else "text-generation",
        }
        header |= {"base_model": self._base_name} if self._on_hub else {}
        if not self._on_hub:
            hide_config_paths(folder)
        write_card(folder, final, header, f"Fine-tuned {kind}", facts, python)
        return Result(str(final), kind, len(layout), size_of(layout), VERIFIED, python)

    def _loading_lines(self, final: Path, is_adapter: bool) -> str:
        model, path = self._spec.model, repr(str(final))
        trust = ", trust_remote_code=True" if model.trust_remote_code else ""
        options = f"{trust}, use_kernels=False"  # on a GPU it would download kernels, and fail where the hub is offline
        revision = f", revision={self._revision!r}" if self._revision else ""
        auto = self._base.model_class.__name__
        classes, tokenizing = self._tokenizer_lines(path, trust)
        lines = [f"from transformers import {', '.join([auto, *classes])}", ""]
        if is_adapter:
            lines.insert(0, "from peft import PeftModel")
            lines.append(f"base = {auto}.from_pretrained({self._base_name!r}{revision}{options})")
            if self._base.grown:
                lines.append(f"base.resize_token_embeddings({self._reader.vocabulary})")
            if not self._is_plain_lora:
                lines.append("# It holds more than LoRA layers. For vLLM or llama.cpp, use `zlaunch export --merge`.")
            lines.append(f"model = PeftModel.from_pretrained(base, {path})")
            if self._new_stop_tokens:  # peft reads no generation_config.json
                lines.append(f"model.generation_config.eos_token_id = {self._new_stop_tokens}")
        else:
            lines.append(f"model = {auto}.from_pretrained({path}{options})")
        return "\n".join([*lines, *tokenizing])

    def _tokenizer_lines(self, path: str, trust: str) -> tuple[list[str], list[str]]:
        """The classes to import, and the lines."""
        stock, name = ("AutoProcessor", "processor") if self._reader.vision else ("AutoTokenizer", "tokenizer")
        loading = f"{name} = {stock}.from_pretrained({path}{trust})"
        if not drifts(self._reader.tokenizer):
            return [stock], [loading]
        exact = (
            f"tokenizer = PreTrainedTokenizerFast.from_pretrained({path})  # follows tokenizer.json, as training did"
        )
        if self._reader.vision:
            return [stock, "PreTrainedTokenizerFast"], [loading, f"processor.{exact}"]
        return ["PreTrainedTokenizerFast"], [exact]
