"""Saves each of the user's models that trains. All that it needs is in `notes`, which checkpoints keep."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn

from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.run_folder import Places
from zlaunch.spec import Spec
from zlaunch.spec.paths import is_hub_id
from zlaunch.tasks.own import formats
from zlaunch.tasks.own.loaded import Loaded, Origin
from zlaunch.tasks.own.models import OwnModels
from zlaunch.tasks.sft_export import SIDE_FILE_BYTES
from zlaunch.tasks.task import Result
from zlaunch.weights.base_name import commit_of
from zlaunch.weights.card import hide_config_paths, write_card
from zlaunch.weights.identity import identity_of
from zlaunch.weights.lora import ADAPTER, lora_layers
from zlaunch.weights.pretrained import Pretrained
from zlaunch.weights.stored import Stored
from zlaunch.weights.tensors import Stream, TensorInfo, size_of, split_buffers
from zlaunch.weights.verify import staged


class OwnExport:
    """One model is saved in the result's folder itself, and several each in a folder of its name."""

    def __init__(
        self,
        spec: Spec,
        notes: dict[str, Any],
        progress: Progress,
        untrained: Mapping[str, formats.Untrained] | None = None,
        bases: Sequence[Stored] = (),
    ) -> None:
        self.notes, self._spec, self._bases = notes, spec, bases
        self._formats = {name: self._format(name, own, progress, untrained) for name, own in notes["models"].items()}
        self.bytes = sum(size_of(own.layout) + SIDE_FILE_BYTES for own in self._formats.values())

    @classmethod
    def of(cls, spec: Spec, models: OwnModels) -> "OwnExport":
        """Call it before the models are partitioned."""
        in_engine = {own: name for name, own in nn.ModuleDict(models.modules).named_parameters() if own.requires_grad}
        notes, untrained = {}, {}
        for name, module in models.modules.items():
            tensors = {key: own for key, own in module.state_dict(keep_vars=True).items() if torch.is_tensor(own)}
            parameters = module.named_parameters(remove_duplicate=False)
            if not (trained := {key: [in_engine[own], list(own.shape)] for key, own in parameters if own in in_engine}):
                continue
            if module in models.loaded:
                notes[name] = {"trained": trained} | _of_a_library(models.loaded[module])
            elif hasattr(module, "save_pretrained"):
                raise UsageError(f"{name} trains, so it must come from `load`. If it is new, save it first.")
            else:
                rest = {key: own for key, own in tensors.items() if key not in trained}
                # A checkpoint has no frozen parameter, and no buffer that is still as a stored model's files have it.
                is_whole = not any(isinstance(own, nn.Parameter) or own in models.readers for own in rest.values())
                notes[name] = {"trained": trained, "is_whole": is_whole}
                untrained[name] = {key: (TensorInfo.of(own), _reader(own, models)) for key, own in rest.items()}
        saved = {inner for name in notes for inner in models.modules[name].modules()}
        bases = [loaded.stored for module, loaded in models.loaded.items() if module in saved]
        return cls(spec, {"model": "", "models": notes, "identity": models.identity()}, Progress(), untrained, bases)

    def base_identity(self) -> str:
        """Each base that the export reads has been checked on its own."""
        return self.notes["identity"]

    def bases(self) -> dict[str, Callable[[], str]]:
        return {str(base.folder): partial(_identity_now, base) for base in self._bases}

    def save(self, trained: Stream, places: Places, facts: dict[str, Any], progress: Progress) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        models = self.notes["models"]
        parameters = {name for own in models.values() for name, _ in own["trained"].values()}
        buffers, trained = split_buffers(trained, parameters)
        results, shares = [], _Shares(trained, models)
        with staged(places.model) as draft:
            for name, own in self._formats.items():
                part = name * (len(self._formats) > 1)
                (draft / part).mkdir(exist_ok=True)
                if isinstance(own, formats.DiffusersLora) and (lost := own.lost_of(_of_model(name, buffers))):
                    progress.note(
                        f"Training has changed the buffers {some_of(lost)} of {name}, and a LoRA of diffusers can't "
                        f"hold them. So the result computes with the base's. To save them, train {name} in full."
                    )
                own.write(draft / part, itertools.chain(_of_model(name, buffers), shares.of(name)))
                python = own.python(final := places.model / part)
                if (origin := self.notes["models"][name].get("origin")) and not is_hub_id(origin["path"]):
                    hide_config_paths(draft / part)
                write_card(draft / part, places.model, {}, f"Fine-tuned {own.kind}", facts, python)
                results.append(Result(str(final), own.kind, len(own.layout), size_of(own.layout), own.verified, python))
        return results

    def _format(
        self, name: str, notes: dict[str, Any], progress: Progress, untrained: Mapping[str, formats.Untrained] | None
    ) -> formats.Format:
        spec = self._spec
        trained = {key: TensorInfo(tuple(shape), torch.float32) for key, (_, shape) in notes["trained"].items()}
        if "origin" not in notes:
            if untrained is None and not notes["is_whole"]:
                progress.note(f"A checkpoint lacks the frozen weights of {name}. Load that with strict=False.")
            return formats.StateDict(name, trained, (untrained or {}).get(name, {}), spec)
        origin = Origin(**notes["origin"])
        base = origin.open(torch.float32, spec.model.trust_remote_code, progress)
        if identity_of(base.files) != notes["identity"]:
            raise UsageError(f"{base.folder} is not the model that {name} began from. Give that with --base.")
        if not notes["lora"]:
            return formats.WholeModel(name, origin, base, trained, notes["config"], spec)
        if isinstance(base, Pretrained):
            return formats.PeftAdapter(name, origin, base, trained, notes["lora"], notes["config"], spec)
        return formats.DiffusersLora(name, origin, base, trained, notes["lora"], spec)


class _Shares:
    """Hands one stream, which is in the order of the models, out to them. Only a shared value is kept for later."""

    def __init__(self, stream: Stream, models: dict[str, Any]) -> None:
        self._stream, self._models = iter(stream), models
        self._takers = Counter(name for own in models.values() for name in {n for n, _ in own["trained"].values()})
        self._kept: dict[str, torch.Tensor] = {}

    def of(self, model: str) -> Iterator[tuple[str, torch.Tensor]]:
        keys = defaultdict(list)
        for key, (name, _) in self._models[model]["trained"].items():
            keys[name].append(key)
        while keys:
            name, value = next(((name, self._kept[name]) for name in self._kept if name in keys), None) or next(
                self._stream
            )
            yield from ((key, value) for key in keys.pop(name))
            if self._takers[name] > 1:
                self._kept[name] = value
        if model == list(self._models)[-1]:
            next(self._stream, None)  # its end frees the other ranks


def _of_model(model: str, tensors: dict[str, torch.Tensor]) -> Stream:
    prefix = f"{model}."
    return [(name.removeprefix(prefix), value) for name, value in tensors.items() if name.startswith(prefix)]


def _of_a_library(loaded: Loaded) -> dict[str, Any]:
    loaded.check_can_be_saved()
    configs = getattr(module := loaded.stored.module, "peft_config", {})
    if configs and (list(configs) != [ADAPTER] or not lora_layers(module)):
        raise UsageError(f"{loaded.name} has adapters that can't be saved. Give it one LoRA, with peft's default name.")
    commit = commit_of(loaded.stored.folder) if is_hub_id(loaded.origin.path) else None
    notes = {
        "origin": asdict(loaded.origin) | {"revision": commit},
        "identity": identity_of(loaded.stored.files),
        "config": loaded.config_changes(),
        "lora": configs[ADAPTER].to_dict() if configs else None,
    }
    return json.loads(json.dumps(notes, default=sorted))  # peft has sets


def _identity_now(base: Stored) -> str:
    return identity_of(base.files)


def _reader(tensor: torch.Tensor, models: OwnModels) -> Any:
    """A frozen parameter or a buffer, as it is now."""
    return models.readers.get(tensor) or partial(torch.detach, tensor.data)
