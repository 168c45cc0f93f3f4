"""The results of custom code: each model that trains, in the format of its library, or else as a state dict.

All that an export needs is in `notes`, which checkpoints keep.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from peft import inject_adapter_in_model
from torch import nn

from zlaunch.adapters.methods import ADAPTER, adapter_layers, is_adapter_tensor
from zlaunch.adapters.saved import PEFT_PREFIX, add_saved_adapter, peft_config
from zlaunch.errors import UsageError, some_of
from zlaunch.export.base_loading import base_lines
from zlaunch.export.diffusers_lora import ModelLora
from zlaunch.export.model import StateDict, TrainedModel, Untrained
from zlaunch.export.peft import TrainedPeftAdapter, published_base
from zlaunch.export.result import SIDE_FILE_BYTES, Card, Exporter, Format, Loader, Result, SideFiles, write_result
from zlaunch.models.component import trainable
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import CODE_FILES, TOKENIZER_FILES
from zlaunch.models.stored import StoredModel
from zlaunch.progress import Progress
from zlaunch.run.folder import ResultPaths
from zlaunch.spec import Spec
from zlaunch.spec.paths import hub_commit, is_hub_id
from zlaunch.tasks.custom.models import CustomModels, LoadedModel, Origin, as_config_arguments
from zlaunch.tensors.reader import TensorInfo, TensorStream, WeightLayout, size_of, split_buffers
from zlaunch.tensors.writer import staged


@dataclass
class _Output:
    """How one model is saved. Its format takes the values under a `prefix`, and a shared tensor's only once."""

    form: Format
    base: str = ""  # a path or a hub id
    side_files: SideFiles = field(default_factory=SideFiles)
    prefix: str = ""
    aliases: Container[str] = ()


class CustomExport(Exporter):
    """The exporter of custom code. One model is saved in the result's folder itself, and several in subfolders."""

    def __init__(
        self,
        spec: Spec,
        notes: dict[str, Any],
        progress: Progress,
        untrained: Mapping[str, Untrained] | None = None,
        bases: Sequence[StoredModel] = (),
    ) -> None:
        self.notes = notes
        self._spec = spec
        self._bases = bases
        models = notes["models"]
        self._outputs = {name: self._output(name, model, progress, untrained) for name, model in models.items()}
        self.bytes = sum(size_of(output.form.layout) + SIDE_FILE_BYTES for output in self._outputs.values())

    @classmethod
    def of(cls, spec: Spec, models: CustomModels) -> "CustomExport":
        """The exporter of live models. Call it before they are partitioned."""
        in_engine = {value: name for name, value in nn.ModuleDict(models.modules).named_parameters()}
        notes = {}
        untrained = {}
        for name, module in models.modules.items():
            parameters = trainable(module, remove_duplicate=False)
            trained = {key: [in_engine[value], list(value.shape)] for key, value in parameters.items()}
            if not trained:
                continue
            if module in models.loaded:
                notes[name] = {"trained": trained} | _notes_on(models.loaded[module])
            elif hasattr(module, "save_pretrained"):
                raise UsageError(f"{name} trains, so it must come from `load`. If it is new, save it first.")
            else:
                state = module.state_dict(keep_vars=True)
                rest = {key: value for key, value in state.items() if torch.is_tensor(value) and key not in trained}
                # A checkpoint has no frozen parameter, and no buffer that is still as a stored model's files have it.
                lacking = [one for one in rest.values() if isinstance(one, nn.Parameter) or one in models.readers]
                notes[name] = {"trained": trained, "is_whole": not lacking}
                untrained[name] = {key: (TensorInfo.of(value), _reader(value, models)) for key, value in rest.items()}
        saved = {inner for name in notes for inner in models.modules[name].modules()}
        bases = [loaded.stored for module, loaded in models.loaded.items() if module in saved]
        return cls(spec, {"model": "", "models": notes, "identity": models.identity()}, Progress(), untrained, bases)

    def base_identity(self) -> str:
        """The stored digest, since each base that the export reads has been checked by itself."""
        return self.notes["identity"]

    def bases(self) -> dict[str, Callable[[], str]]:
        return {str(base.folder): base.identity for base in self._bases}

    def save(
        self, trained: TensorStream, places: ResultPaths, facts: dict[str, Any], progress: Progress
    ) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        models = self.notes["models"]
        parameters = {name for model in models.values() for name, _ in model["trained"].values()}
        buffers, trained = split_buffers(trained, parameters)
        shares = _Shares(trained, models)
        results = []
        with staged(places.model) as draft:
            for name, output in self._outputs.items():
                part = name if len(models) > 1 else ""
                (draft / part).mkdir(exist_ok=True)
                prefix = f"{name}."
                its_buffers = [(key.removeprefix(prefix), buffers[key]) for key in buffers if key.startswith(prefix)]
                if isinstance(output.form, ModelLora) and (lost := output.form.lost_buffers(its_buffers)):
                    progress.note(
                        f"Training has changed the buffers {some_of(lost)} of {name}, and a LoRA of diffusers can't "
                        f"hold them. So the result computes with the base's. To save them, train {name} in full."
                    )
                named = itertools.chain(its_buffers, shares.of(name))
                values = ((output.prefix + key, value) for key, value in named if key not in output.aliases)
                card = Card(output.base, facts)
                results.append(write_result(output.form, values, draft, places.model, card, output.side_files, part))
        return results

    def _output(
        self, name: str, notes: dict[str, Any], progress: Progress, untrained: Mapping[str, Untrained] | None
    ) -> _Output:
        spec = self._spec
        trained_in = spec.train.precision
        precision = "fp32" if spec.export.dtype == "auto" else spec.export.dtype  # A whole model keeps its base's.
        trained = {key: TensorInfo(tuple(shape), torch.float32) for key, (_, shape) in notes["trained"].items()}
        if "origin" not in notes:
            if untrained is None and not notes["is_whole"]:
                progress.note(f"A checkpoint lacks the frozen weights of {name}. Load that with strict=False.")
            return _Output(StateDict(name, trained, (untrained or {}).get(name, {}), precision, trained_in))

        origin = Origin(**notes["origin"])
        base = origin.open(torch.float32, spec.model.trust_remote_code, progress)
        if base.identity() != notes["identity"]:
            raise UsageError(f"{base.folder} is not the model that {name} began from. Give that with --base.")
        trusts = spec.model.trust_remote_code and origin.library == "transformers"
        loader = Loader(origin.library, origin.model_class, trusts, name)
        copies = [(base.folder, (*TOKENIZER_FILES, *CODE_FILES) if trusts else TOKENIZER_FILES)]
        if not notes["lora"]:
            _check_trains(name, trained, base.module.state_dict(), exactly=False)
            aliases = {key for key in trained if base.aliases_of(key)[0] != key}
            model = TrainedModel(base, trained.keys() - aliases, spec.export.dtype, trained_in, loader)
            return _Output(model, origin.path, SideFiles(copies, notes["config"]), aliases=aliases)

        if isinstance(base, Pretrained):
            # The task may have changed the base's config, as for a classifier's labels.
            config = {key: value for key, value in notes["config"].items() if key != "architectures"}
            # peft's Auto class reads the first two keys, and a merge reads all three.
            base_class = {"base_model_class": origin.model_class, "parent_library": "transformers", "config": config}
            component = add_saved_adapter(base, notes["lora"], auto_mapping=base_class)
            _check_trains(name, trained, trainable(base.module, remove_duplicate=False))
            named = published_base(origin.path if is_hub_id(origin.path) else str(base.folder), origin.revision)
            lines = base_lines(_at_origin(loader, origin, config), origin.path, base.folder)
            adapter = TrainedPeftAdapter(base, component, precision, trained_in, named, lines, name)
            return _Output(adapter, origin.path, SideFiles(copies), PEFT_PREFIX)

        if not hasattr(base.module, "load_lora_adapter"):
            raise UsageError(f"diffusers loads no LoRA into a {origin.model_class}. Train {name} in full.")
        inject_adapter_in_model(peft_config(notes["lora"]), base.module)
        parameters = trainable(base.module, remove_duplicate=False)
        _check_trains(name, trained, {key: value for key, value in parameters.items() if is_adapter_tensor(key)})
        lines = _at_origin(loader, origin, {}).lines(origin.path)
        return _Output(ModelLora(name, base, trained, notes["lora"], precision, lines), origin.path)


class _Shares:
    """Hands one stream, which is in the order of the models, out to them. Only a shared value is kept for later."""

    def __init__(self, stream: TensorStream, models: dict[str, Any]) -> None:
        self._stream = iter(stream)
        self._models = models
        self._takers = Counter(name for model in models.values() for name in dict(model["trained"].values()))
        self._kept: dict[str, torch.Tensor] = {}

    def of(self, model: str) -> Iterator[tuple[str, torch.Tensor]]:
        keys = defaultdict(list)
        for key, (name, _) in self._models[model]["trained"].items():
            keys[name].append(key)
        while keys:
            kept = [(name, value) for name, value in self._kept.items() if name in keys]
            name, value = kept[0] if kept else next(self._stream)
            yield from ((key, value) for key in keys.pop(name))
            if self._takers[name] > 1:
                self._kept[name] = value
        if model == list(self._models)[-1]:
            next(self._stream, None)  # Its end frees the other ranks.


def _check_trains(name: str, trained: WeightLayout, expected: Mapping[str, Any], exactly: bool = True) -> None:
    strays = [key for key, info in trained.items() if key not in expected or expected[key].shape != info.shape]
    strays += [key for key in expected if exactly and key not in trained]
    if strays:
        raise UsageError(
            f"{name} could not be saved for the stock loader, which knows {some_of(strays, 2)} otherwise. "
            "Put new layers in a model of their own; beside a LoRA, train whole ones by modules_to_save."
        )


def _at_origin(loader: Loader, origin: Origin, config: dict[str, Any]) -> Loader:
    place = {name: value for name in ("subfolder", "revision") if (value := getattr(origin, name))}
    return loader._replace(options=place | as_config_arguments(origin.settings | config))


def _notes_on(loaded: LoadedModel) -> dict[str, Any]:
    loaded.check_can_be_saved()
    configs = getattr(loaded.stored.module, "peft_config", {})
    if configs and (list(configs) != [ADAPTER] or not adapter_layers(loaded.stored.module)):
        raise UsageError(f"{loaded.name} has adapters that can't be saved. Give it one LoRA, with peft's default name.")
    notes = {
        "origin": asdict(loaded.origin) | {"revision": hub_commit(loaded.origin.path, loaded.stored.folder)},
        "identity": loaded.stored.identity(),
        "config": loaded.config_changes(),
        "lora": configs[ADAPTER].to_dict() if configs else None,
    }
    return json.loads(json.dumps(notes, default=sorted))  # peft's configs hold sets.


def _reader(tensor: torch.Tensor, models: CustomModels) -> Any:
    """What reads a frozen parameter or a buffer as it is now, before it is cast or partitioned."""
    return models.readers.get(tensor) or partial(torch.detach, tensor.data)
