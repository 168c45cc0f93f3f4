"""The settings of a LoKr in LyCORIS, which SimpleTuner and kohya's sd-scripts both use."""

from zlaunch.init.ledger import Config, Outcome, Setting
from zlaunch.init.recipes import diffusion
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Recipe

NO_ALGORITHM = "Of LyCORIS' algorithms, zlaunch has lora and lokr."


def shape(recipe: Recipe, arguments: Config, rank: Setting, alpha: Setting) -> None:
    algorithm = arguments["algo"]
    if algorithm.word not in ("", "lora", "locon", "lokr"):
        algorithm.refuse(NO_ALGORITHM)
    is_lokr = algorithm.word == "lokr"
    recipe.put("lora.method", "lokr" if is_lokr else "lora", algorithm)
    full = arguments["full_matrix"]
    if is_lokr and (full.is_on or (rank.number or 0) >= diffusion.FULL_RANK):
        recipe.put("lora.rank", diffusion.FULL_RANK, full, rank)
        alpha.settle(Outcome.NEEDLESS, "A LoKr of full rank is not scaled.")
    else:
        recipe.carry(rank, "lora.rank")
        recipe.carry(alpha, "lora.alpha")
    if is_lokr and (factor := arguments["factor"]).count:
        recipe.carry(factor, "lora.factor")
    for name in ("factor", "full_matrix"):
        arguments[name].settle(Outcome.NEEDLESS, "zlaunch does the same.")
    arguments["bypass_mode"].settle(Outcome.NEEDLESS, "It computes the same in another way.")
    for name in (
        "dora_wd",
        "decompose_both",
        "use_tucker",
        "use_scalar",
        "train_norm",
        "rs_lora",
        "unbalanced_factorization",
    ):
        arguments[name].settle(
            *(Outcome.DROPPED, NO_ALGORITHM) if arguments[name].is_on else (Outcome.NEEDLESS, diffusion.OFF)
        )


def preset(recipe: Recipe, family: Family, config: Config) -> None:
    """Converts a preset's classes of modules, and the factor that it gives each."""
    classes = config["target_module"]
    if not classes.names:
        recipe.read_as("apply_preset", "full").refuse("Name the layers that are to train in `lora.targets`.")
    if unknown := [name for name in classes.names if _pattern(family, name) == ""]:
        classes.refuse(f"zlaunch does not know the layers of {unknown[0]}. Name them in `lora.targets`.")
    patterns = {name: pattern for name in classes.names if (pattern := _pattern(family, name))}
    if patterns:
        recipe.put("lora.targets", list(dict.fromkeys(map(diffusion.as_pattern, patterns.values()))), classes)
    factors = [config[f"module_algo_map.{name}.factor"] for name in patterns]
    values = [factor.value or recipe.has("lora.factor") for factor in factors]
    if recipe.has("lora.method") == "lokr" and any(values):
        recipe.put("lora.factor", values[0], *factors)
        for factor in factors if any(value != values[0] for value in values) else ():
            factor.refuse("zlaunch has one `lora.factor` for all layers.")
    for name in classes.names:
        config[f"module_algo_map.{name}.factor"].settle(Outcome.NEEDLESS, "No layer of this job takes it.")


def _pattern(family: Family, class_name: str) -> str | None:
    """The layers in modules of a class. It is None if the family has none, and empty for an unknown class."""
    return {
        "Attention": family.attention,
        "FeedForward": family.feed_forward,
        "FluxTransformerBlock": r"^transformer_blocks\.",
        "Flux2TransformerBlock": r"^transformer_blocks\.",
        "FluxSingleTransformerBlock": r"^single_transformer_blocks\.",
        "Flux2SingleTransformerBlock": r"^single_transformer_blocks\.",
        "JointTransformerBlock": family.blocks,
        "Transformer2DModel": family.blocks,
    }.get(class_name, "")
