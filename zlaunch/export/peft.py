"""A LoRA that trains on a vision-language model's class for text alone is saved for the whole model."""

from typing import NamedTuple, cast

from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from transformers import AutoModelForCausalLM

from zlaunch.adapters.lora import ADAPTER, adapted_component
from zlaunch.adapters.saved import PEFT_PREFIX, Renaming, adapt, lora_config
from zlaunch.adapters.token_rows import add_token_rows
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import Component
from zlaunch.models.pretrained import Pretrained
from zlaunch.tensors.stream import Stream


class FullClassAdapter(NamedTuple):
    """The same adapter on the class that the base's config names."""

    base: Pretrained
    component: Component
    names: dict[str, list[str]]  # its own, for each buffer and each parameter that trains in the other class

    def renamed(self, values: Stream) -> Stream:
        return ((own, value) for name, value in values for own in self.names.get(name, ()))


def on_full_class(base: Pretrained, component: Component) -> FullClassAdapter | None:
    """None if the adapter is on that class already."""
    if base.model_class is not AutoModelForCausalLM or base.is_declared_class or not (own := base.in_other_class()):
        return None
    renaming = Renaming(base, own)
    # Versions of peft differ in what a short name matches, so take the modules that it did wrap.
    whole = [name for name, module in base.module.named_modules() if isinstance(module, ModulesToSaveWrapper)]
    config = cast(PeftModel, component.module).peft_config[ADAPTER]
    settings = renaming.settings(config.to_dict() | {"modules_to_save": whole})
    copy = adapted_component(own, adapt(own.module, lora_config(settings, lora_dropout=settings["lora_dropout"])))
    # peft shortens them. On the class for text alone, short names would load as an adapter that does nothing.
    cast(PeftModel, copy.module).peft_config[ADAPTER].target_modules = set(settings["target_modules"])
    if rows := settings.get("trainable_token_indices"):
        add_token_rows(own, copy, next(iter(rows.values())), {})

    first = {parameter: name for name, parameter in component.module.named_parameters() if parameter.requires_grad}
    sources = {
        PEFT_PREFIX + renaming(name.removeprefix(PEFT_PREFIX)): first[parameter]
        for name, parameter in component.module.named_parameters(remove_duplicate=False)
        if parameter in first
    }
    wanted = [name for name, parameter in copy.module.named_parameters() if parameter.requires_grad]
    names: dict[str, list[str]] = {name: [] for name in first.values()}
    for name in sources.keys() & wanted:
        names[sources[name]].append(name)
    if strays := [name for name in wanted if name not in sources] + [name for name in names if not names[name]]:
        raise UsageError(
            f"this LoRA can't be saved for {type(own.module).__name__}: see {some_of(strays, 2)}. Name other layers.",
            "lora.targets",
        )
    for name, _ in component.module.named_buffers():
        names[name] = [PEFT_PREFIX + renaming(name.removeprefix(PEFT_PREFIX))]
    return FullClassAdapter(own, copy, names)
