"""The parts of a language model that also sees or hears, and which of them train."""

import re
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from zlaunch.errors import UsageError

LANGUAGE_MODEL, PROJECTOR, VISION_TOWER = PARTS = ("language_model", "projector", "vision_tower")


class Towers:
    """Each part is a list of modules, by name. Whatever is in none of them belongs to the language model."""

    def __init__(self, model: PreTrainedModel, has_images: bool) -> None:
        self._model, self._has_images = model, has_images
        self._others = _beside_the_language_model(model)
        names = {module: name for name, module in model.named_modules()}
        tower = names.get(model.get_encoder(modality="image"), "")
        children = [f"{tower}.{name}" for name, _ in model.get_submodule(tower).named_children()] if tower else []
        inner = [name for name in children if "merger" in name]  # Qwen keeps its projector in the tower
        self.modules = {
            LANGUAGE_MODEL: [
                name for part in (model.get_decoder(), model.get_output_embeddings()) if (name := names.get(part))
            ],
            PROJECTOR: [name for name in self._others if name != tower and not re.search("audio|speech", name)] + inner,
            VISION_TOWER: [name for name in children if name not in inner] if inner else [tower] * bool(tower),
        }

    def check(self, parts: list[str], key: str) -> None:
        for part in parts:
            if part not in PARTS:
                raise UsageError(f"the model has no {part}. Choose among {', '.join(PARTS)}.", key)
            if part != LANGUAGE_MODEL and not (self._has_images and self.modules[part]):
                cause = "the model has none that zlaunch can find" if self._has_images else "no row has an image"
                raise UsageError(f"the {part} would learn nothing, since {cause}. Remove it.", key)

    def check_all_train(self, parts: list[str]) -> None:
        for part in parts:
            modules = map(self._model.get_submodule, self.modules[part])
            if not any(parameter.requires_grad for module in modules for parameter in module.parameters()):
                raise UsageError(
                    f"the LoRA has no layer in the {part}. Add some to lora.targets, or put {part} in lora.also_train.",
                    "train.components",
                )

    def whole(self, names: list[str]) -> list[str]:
        """`lora.also_train`, with each part replaced by its modules. peft copies no list, so those by their items."""
        self.check([name for name in names if name in PARTS], "lora.also_train")
        whole = [name for name in names if name not in PARTS]
        for name in (name for part in names for name in self.modules.get(part, ())):
            module = self._model.get_submodule(name)
            whole += [f"{name}.{at}" for at in range(len(module))] if isinstance(module, nn.ModuleList) else [name]
        return whole

    def apart_from(self, parts: list[str]) -> list[str]:
        """The modules that are in none of these parts."""
        kept = [name for part in parts for name in self.modules[part]]
        others = [name for name in self._others if not any(f"{own}.".startswith(f"{name}.") for own in kept)]
        of_parts = [name for part in PARTS if part not in parts and self._others for name in self.modules[part]]
        return list(dict.fromkeys(others + of_parts))

    def freeze_all_but(self, parts: list[str]) -> None:
        """A tensor that a part shares with one that trains goes on training."""
        kept = {
            p for part in parts for name in self.modules[part] for p in self._model.get_submodule(name).parameters()
        }
        for name in self.apart_from(parts):
            for parameter in set(self._model.get_submodule(name).parameters()) - kept:
                parameter.requires_grad_(False)

    def keep_frozen_ones_in_eval_mode(self) -> None:
        for tower in map(self._model.get_submodule, self._others):
            if not any(parameter.requires_grad for parameter in tower.parameters()):
                tower.register_forward_pre_hook(_to_eval_mode)


def _to_eval_mode(tower: nn.Module, _inputs: object) -> None:
    tower.eval()


def _beside_the_language_model(model: PreTrainedModel) -> list[str]:
    if model.config.get_text_config() is model.config:
        return []
    decoder, head = model.get_decoder(), model.get_output_embeddings()

    def outside(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if child is not decoder and child is not head:
                holds_text = any(inner is decoder or inner is head for inner in child.modules())
                yield from outside(child, f"{prefix}{name}.") if holds_text else [prefix + name]

    return [] if decoder is model else list(outside(model, ""))
