"""The rules for a LoRA, its quantized base, and the parts of a vision-language model."""

import re

from zlaunch.init.ledger import Outcome, Setting
from zlaunch.init.recipes.recipe import Recipe
from zlaunch.registry import EVERY_LINEAR_LAYER

SHAPE = ("lora_r", "lora_alpha", "lora_target_modules", "lora_modules_to_save", "use_rslora", "use_dora")
OTHERS = ("lora_dropout", "lora_target_parameters", "loraplus_lr_ratio", "lora_init")
PARTS = {"language_model": "freeze_llm", "vision_tower": "freeze_vit", "projector": "freeze_aligner"}
QUANTIZATION = {
    4: ("nf4", "The blocks' scales are not quantized a second time, so the weights round a little differently."),
    8: ("int8", "zlaunch rounds only the weights to 8 bits, and not the activations."),
}


def lora(recipe: Recipe, switch: Setting, is_on: bool, targets: Setting | None = None) -> None:
    """`targets` stands in for `lora_target_modules`."""
    if not is_on:
        switch.settle(Outcome.CARRIED, "no `lora`: every weight trains")
        recipe.needless("There is no LoRA.", *SHAPE, *OTHERS)
        return
    recipe.put("lora", {}, switch)
    if (start := recipe["lora_init"]).names:
        recipe.put("lora.init", start.names[-1], start)
        recipe.needless("The adapter of `lora.init` decides it.", *SHAPE, "lora_target_parameters")
        if len(start.names) > 1:
            start.refuse("`lora.init` takes one adapter. Merge the earlier ones into the model.")
    else:
        _shape(recipe, targets or recipe["lora_target_modules"])
    dropout = recipe["lora_dropout"]
    if recipe["disable_dropout"].is_on:
        dropout.settle(Outcome.NEEDLESS, "The tool's trainer turns all dropout off.")
    else:
        recipe.carry(dropout, "lora.dropout")
    ratio = recipe["loraplus_lr_ratio"]
    if recipe.carry(ratio, "lora.plus_ratio") and re.search(r"embed|wte", str(recipe.has("lora.targets"))):
        for setting in (ratio, recipe["loraplus_lr_embedding"]):
            setting.alter("The embedding's LoRA trains at the plain rate, and not at LoRA+'s own for embeddings.")
    # No other tool trains the rows of tokens that the base never learnt, unless it is asked to.
    if recipe.put("lora.train_tokens", []):
        recipe.notes.append("If the base never learnt its stop token, remove `lora.train_tokens` to teach it that.")


def _shape(recipe: Recipe, targets: Setting) -> None:
    recipe.carry(recipe["lora_r"], "lora.rank")
    recipe.carry(recipe["lora_alpha"], "lora.alpha")
    _targets(recipe, targets, recipe["lora_target_parameters"])
    if (whole := recipe["lora_modules_to_save"]).names:
        recipe.put("lora.also_train", whole.names, whole)
    recipe.carry(recipe["use_rslora"], "lora.rslora")
    if (dora := recipe["use_dora"]).value is not None:
        recipe.put("lora.method", "dora" if dora.is_on else "lora", dora)


def _targets(recipe: Recipe, modules: Setting, parameters: Setting) -> None:
    if isinstance(modules.value, str) and not re.fullmatch(r"[\w.,\s-]*", modules.text):
        targets = [whole_match(modules.text)]
    else:
        targets = [EVERY_LINEAR_LAYER if name == "all" else name for name in modules.names]
    if EVERY_LINEAR_LAYER in targets and len(targets) > 1:
        modules.refuse(f"`lora.targets` takes {EVERY_LINEAR_LAYER} or names, not both. List every layer's name.")
        targets = [EVERY_LINEAR_LAYER]
    if EVERY_LINEAR_LAYER in targets and parameters.names:
        parameters.refuse(f"`lora.targets` takes {EVERY_LINEAR_LAYER} or names, not both. List every layer's name.")
    else:
        targets += [rf"re:(^|\.){re.escape(name)}$" for name in parameters.names]
    if targets:
        recipe.put("lora.targets", targets, *(setting for setting in (modules, parameters) if setting.names))


def whole_match(pattern: str) -> str:
    """peft's pattern must match a whole name, and zlaunch searches for one."""
    return f"re:^(?:{pattern})$"


def quantized(recipe: Recipe, bits: int | None, *sources: Setting) -> None:
    if bits not in QUANTIZATION:
        sources[0].refuse("zlaunch quantizes to 4 or 8 bits.")
    elif "lora" not in recipe.values:
        sources[0].refuse("Quantized weights can't train, and there is no LoRA.")
    else:
        name, change = QUANTIZATION[bits]
        recipe.put("model.quantize", name, *sources, change=change)
        # transformers leaves fused experts in 16 bits.
        experts = recipe["quantize_moe_experts"]
        recipe.put("model.quantize_experts", experts.is_on, experts)


def loaded_in_bits(recipe: Recipe) -> None:
    for bits in QUANTIZATION:
        if (switch := recipe[f"load_in_{bits}bit"]).is_on:
            quantized(recipe, bits, switch)
        switch.settle(Outcome.NEEDLESS, "It is off.")


def components(recipe: Recipe) -> None:
    """Converts the switches that freeze parts. By default all tools train the language model alone, as zlaunch does."""
    switches = {part: recipe[name] for part, name in PARTS.items()}
    trained = [
        part for part, frozen in switches.items() if (part == "language_model" if frozen.is_unset else not frozen.is_on)
    ]
    if trained == ["language_model"]:
        recipe.needless("zlaunch does the same.", *PARTS.values())
    else:
        recipe.put("train.components", trained, *switches.values())
