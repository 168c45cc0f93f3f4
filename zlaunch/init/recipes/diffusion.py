"""The rules that the diffusion trainers share. Each takes the settings that say a thing in one tool's recipe."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from zlaunch.init.ledger import Outcome, Setting
from zlaunch.init.recipes import families, trainer
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Recipe
from zlaunch.registry import OPTIMIZERS
from zlaunch.spec.document import plain_value
from zlaunch.spec.patterns import PATTERN

SAMPLES = "It only affects the samples, which zlaunch draws with the stock pipeline and `train.seed`."
CACHES = "zlaunch caches latents and text embeddings by their content, which does not change the result."
NOT_FLOW = "It is for flow models."
NO_LORA = "There is no LoRA."
TUNES = "It only tunes a feature that another key turns on."
OFF = "It is off."
BUCKETS = "zlaunch's buckets have about the square's area, from 1:1 to 4:1, so an image may be cropped otherwise."
FUSED = "The tool gives the fused q, k and v one LoRA, and zlaunch gives each its own, of that rank."
NO_AUGMENTATION = "zlaunch's only augmentation of images is `data.flip`."
PLAIN_LOSS = "zlaunch's diffusion loss is the mean squared error."
PLAIN_NOISE = "zlaunch adds plain noise, or that of `train.noise_offset`."
TIMESTEPS = "zlaunch draws from all timesteps, uniformly or logit-normally, with a shift."
ONE_LORA = "zlaunch's LoRA has one rank and one learning rate for a model, and no dropout but `lora.dropout`."
LORA_OR_LOKR = "zlaunch trains a plain LoRA or LoKr on a diffusion model."
ONE_LENGTH = "zlaunch has one `data.frames` for all folders."
SHORT = "One that is too short is refused by name."
FULL_RANK = 10_000  # A LoKr of this rank keeps its large matrix whole.
PRODIGY_DEFAULTS = {
    "decouple": "true",
    "use_bias_correction": "false",
    "safeguard_warmup": "false",
    "d_coef": "1",
    "d0": "1e-06",
    "slice_p": "1",
}


class Optimizer(NamedTuple):
    """What a tool's name for an optimizer stands for, with the settings that the tool gives it."""

    name: str
    weight_decay: float = 0.01
    epsilon: float = 1e-8
    betas: tuple[float, float] = (0.9, 0.999)
    change: str = ""
    is_decoupled: bool = True  # Plain Adam adds its decay to the gradient.


LION = Optimizer("lion", 0, betas=(0.9, 0.99))
LION_8BIT = LION._replace(change="Its moment is kept in 32 bits, not 8.")


def no_family(recipe: Recipe, setting: Setting) -> NoReturn:
    recipe.stop(
        f"`{setting}` asks for a model that zlaunch does not train, or has no conversion for. "
        "docs/recipes.md lists the families of each tool."
    )


def no_objective(recipe: Recipe, setting: Setting) -> NoReturn:
    recipe.stop(
        f"`{setting}` asks for a kind of training that zlaunch lacks. docs/recipes.md lists those that convert."
    )


def no_controls(recipe: Recipe, setting: Setting) -> NoReturn:
    recipe.stop(
        f"`{setting}` gives controls to a model that takes none as it is, as for a control LoRA. zlaunch trains "
        "edits of Kontext, Qwen-Image-Edit and FLUX.2, and whole ControlNets for SD, SDXL and FLUX.1."
    )


def makes_no_controls(recipe: Recipe, setting: Setting) -> NoReturn:
    recipe.stop(
        f"`{setting}` has the tool make or draw the controls, and zlaunch only reads them. Save them in a folder, "
        "under their images' names, and name that in the recipe."
    )


def no_clips(recipe: Recipe, setting: Setting) -> NoReturn:
    recipe.stop(f"`{setting}` asks for clips, and its model is no video model.")


def base(recipe: Recipe, family: Family, path: Setting) -> None:
    """Sets `model.path`. Kontext has the shapes of FLUX.1, so only its pipeline makes the job an edit."""
    is_file = path.word.endswith((".safetensors", ".sft"))
    if family is families.KONTEXT and (is_file or "kontext" not in path.word):
        recipe.assume("model.path", families.KONTEXT_DEV, "on FLUX.1's pipeline, controls would train a ControlNet.")
        recipe.put("model.parts.transformer", path.text, path)
    else:
        recipe.put("model.path", path.text, path)


def controls(recipe: Recipe, family: Family, entry: dict[str, Any], folders: list[str], *sources: Setting) -> None:
    """Gives an entry of `data.path` its folders of controls. With no slash, a name could be taken for a column."""
    places = [folder if "/" in folder else f"./{folder}" for folder in folders]
    of_entry(recipe, entry, "control", places, *sources)
    if "control" not in entry:  # Without them, the spec would be another job.
        recipe.stop(f"the `control` of an entry of `data.path` can't take `{sources[0]}`.")
    for source in sources if len(places) not in family.references else ():
        source.refuse(f"zlaunch gives this model at most {family.references[-1]} of them. Remove the others.")


def resolution(recipe: Recipe, family: Family, entry: dict[str, Any], sides: Any, *sources: Setting) -> None:
    def rounded(side: Any) -> Any:
        return (
            max(1, round(side / family.multiple)) * family.multiple if type(side) is int and 0 < side < 2**31 else side
        )

    fitting = list(map(rounded, sides)) if isinstance(sides, list) else rounded(sides)
    of_entry(recipe, entry, "resolution", fitting, *sources)
    if fitting != sides:
        sources[0].alter(f"It is rounded to a multiple of {family.multiple}, as the model needs.")


def whole_frames(count: int, stride: int) -> int:
    """The tools round a length down to one that the VAE takes."""
    return count - (count - 1) % stride


def frames(recipe: Recipe, counts: Sequence[Setting], stride: int) -> None:
    """Sets `data.frames` to the length that all folders of clips have."""
    lengths = [count.count and whole_frames(count.count, stride) for count in counts]
    recipe.put("data.frames", lengths[0] or counts[0].written, *counts)
    for count in counts if len(set(lengths)) > 1 else ():
        count.refuse(ONE_LENGTH)


def stills(recipe: Recipe, family: Family, source: Setting, has_clips: bool) -> None:
    """For a folder of a video model's data, of which the tool reads only the stills."""
    if family is families.WAN_I2V:
        source.refuse("An image-to-video model is given the first frame, so zlaunch refuses stills.")
    elif has_clips:
        source.alter("Any clips among a folder's stills train too.")
    else:
        recipe.put("data.frames", 1, source, change="Any clips among the stills train too, by their first frames.")


def arguments(words: Iterable[Any]) -> dict[str, Any]:
    """Arguments such as `betas=(0.9, 0.99)`, by name."""
    pairs = (str(word).partition("=") for word in words)
    return {name.strip(): _numbers(value) or value.strip(" '\"") for name, _, value in pairs if name.strip()}


def _numbers(text: str) -> list[Any] | None:
    items = [plain_value(item.strip()) for item in text.strip(" '\"()[]").split(",")]
    return items if len(items) > 1 and all(isinstance(item, int | float) for item in items) else None


def as_pattern(pattern: str) -> str:
    return f"{PATTERN}{pattern}"


def one_of(setting: Setting, *words: str) -> None:
    if setting.word not in ("", *words):
        setting.refuse(f"zlaunch converts only {', '.join(words)}.")


def quantized(recipe: Recipe, kind: str, *sources: Setting) -> None:
    """`kind` is the tool's name for a format, such as qfloat8 or int4-quanto. It gets one with no fewer bits."""
    bits = re.search(r"(?<!\d)[1-8](?!\d)", kind)
    if not bits:
        for source in sources:
            source.refuse("`model.quantize` takes fp8, int8 or nf4.")
    elif "lora" in recipe.values or recipe.has("train.components") == [families.CONTROLNET]:
        name = "nf4" if int(bits[0]) <= 4 else "fp8" if re.search("fp|float", kind) else "int8"
        change = f"The frozen weights are rounded to zlaunch's {name}, which is not just the tool's."
        recipe.put("model.quantize", name, *sources, change=change)
    else:
        for source in sources:
            source.alter("In a full fine-tune, zlaunch rounds no weights. It takes more memory.")


def optimizer(recipe: Recipe, kind: Setting, known: Mapping[str, Optimizer], section: str) -> None:
    """`section` holds the optimizer's arguments, by their names in torch."""
    if not (row := known.get(kind.word)):
        kind.refuse(f"zlaunch's optimizers are {', '.join(OPTIMIZERS)}. Choose one as `train.optimizer`.")
        recipe.needless("It is for an optimizer that zlaunch lacks.", f"{section}.*")
        return
    recipe.put("train.optimizer", row.name, kind, change=row.change)
    ours = OPTIMIZERS[row.name]
    recipe.defaults |= {
        f"{section}.weight_decay": row.weight_decay,
        f"{section}.betas": list(row.betas),
        f"{section}.eps": row.epsilon,
    }
    if ours.betas:
        recipe.carry(recipe[f"{section}.betas"], "train.betas")
    if ours.epsilon:
        recipe.carry(recipe[f"{section}.eps"], "train.epsilon")
    decay = recipe[f"{section}.weight_decay"]
    recipe.carry(decay, "train.weight_decay")
    if decay.is_on and not row.is_decoupled:
        decay.refuse("Adam adds its decay to the gradient, and zlaunch has AdamW's.")
    elif decay.is_on and "lora" not in recipe.values:
        decay.alter("zlaunch spares biases and norms.")
    for setting in recipe.config.under(section):
        if row.name == "prodigy" and PRODIGY_DEFAULTS.get(setting.key[-1]) == setting.word:
            setting.settle(Outcome.NEEDLESS, "zlaunch does the same.")
        elif not setting.is_unset:
            setting.settle(Outcome.DROPPED, "zlaunch's optimizers take only betas, epsilon and a weight decay.")


def learning_rates(recipe: Recipe, rates: Mapping[str, Setting]) -> None:
    """Sets the parts that train and their rates. A part whose rate is 0 does not train."""
    trained = {part: rate for part, rate in rates.items() if rate.number != 0}
    for rate in rates.values():
        if rate.number == 0:
            rate.settle(Outcome.CARRIED, "train.components")
    recipe.put("train.components", list(trained))
    values = {part: rate.value for part, rate in trained.items()}
    first = next(iter(values.values()), None)
    is_one = all(value == first for value in values.values())
    recipe.put("train.learning_rate", first if is_one else values, *(trained or rates).values())


def length(recipe: Recipe, settings: Mapping[str, str]) -> None:
    """Carries over the first of these settings that is on, or else the last. Each has its key of the spec."""
    name = next((name for name in settings if recipe[name].is_on), list(settings)[-1])
    recipe.carry(recipe[name], settings[name])
    recipe.needless("Another key sets the length of the run.", *settings)


def mixed_precision(recipe: Recipe) -> None:
    precision = recipe["mixed_precision"]
    recipe.put("train.precision", trainer.DTYPES.get(precision.word) if precision.is_on else "fp32", precision)


def rank_dropout(recipe: Recipe, dropout: Setting) -> None:
    """sd-scripts and ai-toolkit drop values between a LoRA's two matrices."""
    if dropout.is_on:
        recipe.put("lora.dropout", dropout.value, dropout, change="zlaunch drops the LoRA's inputs, not its ranks.")
    dropout.settle(Outcome.NEEDLESS, OFF)


def interval(recipe: Recipe, key: str, epochs: Setting, steps: Setting) -> None:
    """Sets `key` to so many epochs, or else to so many steps."""
    if epochs.count:
        recipe.put(key, trainer.in_epochs(epochs.count), epochs)
    elif steps.is_on:
        recipe.carry(steps, key)
    for setting in (epochs, steps):
        setting.settle(Outcome.NEEDLESS, f"`{key}` is one interval.")


def timesteps(recipe: Recipe, sampling: str, shift: float | None, *sources: Setting) -> None:
    """With no `shift`, that of the model's scheduler counts, which may follow the resolution."""
    recipe.put("train.timestep_sampling", sampling, *sources)
    if shift is not None:
        recipe.put("train.timestep_shift", shift, *sources)


def flux_shift(tokens: int) -> float:
    return round(math.exp(0.5 + (1.15 - 0.5) * (tokens - 256) / (4096 - 256)), 4)


def shifted_by_resolution(recipe: Recipe, family: Family, sampling: str, side: Any, source: Setting) -> None:
    """The tools apply FLUX.1's formula to any model. `side` is the resolution of all images, if they have one."""
    if family in families.SHIFT_BY_RESOLUTION and not is_schnell(recipe):
        timesteps(recipe, sampling, None, source)
    elif family in families.LATENTS_LIKE_FLUX and isinstance(side, int):
        timesteps(recipe, sampling, flux_shift((side // 16) ** 2), source)
    else:
        timesteps(recipe, sampling, None)
        source.refuse("zlaunch shifts this model's timesteps as its own scheduler does. Set `train.timestep_shift`.")


def logit_std(recipe: Recipe, setting: Setting) -> None:
    if recipe.has("train.timestep_sampling") == "logit_normal":
        recipe.carry(setting, "train.logit_std")
    setting.settle(Outcome.NEEDLESS, "The timesteps are not logit-normal.")


def is_schnell(recipe: Recipe) -> bool:
    return "schnell" in Path(recipe.has("model.path") or "").name.lower()


def guidance(recipe: Recipe, family: Family, value: Setting) -> None:
    if family.embeds_guidance and not is_schnell(recipe):
        recipe.carry(value, "train.guidance")
    value.settle(Outcome.NEEDLESS, "This model takes no guidance value.")


def if_on(recipe: Recipe, setting: Setting, key: str) -> None:
    if setting.is_on:
        recipe.carry(setting, key)
    setting.settle(Outcome.NEEDLESS, OFF)


def for_all_folders(recipe: Recipe, key: str, settings: Sequence[Setting]) -> None:
    """Carries over what the tool sets for each folder, and zlaunch for all. Only off may be left unsaid."""
    given = [setting for setting in settings if not setting.is_unset]
    values = [setting.value or 0 for setting in settings]
    if any(value != values[0] for value in values):
        for setting in given:
            setting.refuse(f"zlaunch has one `{key}` for all folders. A dataset.toml can give each its own.")
    elif given and given[0].is_on:
        recipe.put(key, given[0].value, *given)
    for setting in given:
        setting.settle(Outcome.NEEDLESS, OFF)


def folders(recipe: Recipe, entries: list[dict[str, Any]]) -> None:
    """Sets `data.path`. A resolution that all its entries share becomes `data.resolution`."""
    sides = [entry.get("resolution") for entry in entries]
    if sides and sides[0] and all(side == sides[0] for side in sides):
        recipe.put("data.resolution", sides[0])
        entries = [{key: value for key, value in entry.items() if key != "resolution"} for entry in entries]
    if entries:
        recipe.put("data.path", [entry if len(entry) > 1 else entry["path"] for entry in entries])


def of_entry(recipe: Recipe, entry: dict[str, Any], key: str, value: Any, *sources: Setting) -> None:
    """Sets a key of an entry of `data.path`, if the spec takes that value."""
    is_taken = recipe.accepts({"data": {"path": [{"path": "anywhere", key: value}]}})
    if is_taken:
        entry[key] = value
    for source in sources:
        if is_taken:
            source.settle(Outcome.CARRIED, "data.path" if key == "path" else f"data.path: {key}")
        else:
            source.refuse(f"The `{key}` of an entry of `data.path` can't take this value.")


def samples(
    recipe: Recipe, family: Family, prompts: list[dict[str, Any]], *sources: Setting, **sources_of: list[Setting]
) -> None:
    """Sets `eval.prompts`, after `eval.guidance`. A negative prompt, size or length that all share is said once.

    `sources_of` has the settings that give nothing but the `negative`, the `size` or the `frames`.
    """
    prompts = [_with_inputs(family, prompt) for prompt in prompts]
    if any(len(prompt["image"]) not in family.pictures for prompt in prompts):
        prompts = [prompt for prompt in prompts if len(prompt["image"]) in family.pictures]
        for source in sources:
            source.alter("A prompt with no picture is not drawn. Give it an `image` in `eval.prompts`.")
    if not prompts:
        recipe.values.pop("eval", None)
        for setting in (setting for config in recipe.configs for setting in config.settings):
            if setting.why.startswith("eval.") or any(setting in own for own in sources_of.values()):
                setting.outcome, setting.why = Outcome.NEEDLESS, "No sample is drawn."
        return
    is_distilled_klein = family is families.KLEIN and "base" not in str(recipe.has("model.path")).lower()
    scale = recipe.has("eval.guidance")
    if family in families.WITHOUT_NEGATIVE_PROMPT or is_distilled_klein or (scale is not None and scale <= 1):
        prompts = [prompt | {"negative": None} for prompt in prompts]
        for source in sources_of.get("negative", ()):
            source.settle(Outcome.NEEDLESS, "The stock pipeline would not read it, so the samples go without.")
    for key in ("negative", "size", "frames"):
        values = [prompt.get(key) for prompt in prompts]
        own = sources_of.get(key, ())
        if values[0] and all(value == values[0] for value in values) and recipe.put(f"eval.{key}", values[0], *own):
            prompts = [prompt | {key: None} for prompt in prompts]
        else:
            sources += tuple(own)
    prompts = [{key: value for key, value in prompt.items() if value} for prompt in prompts]
    recipe.put("eval.prompts", [one["prompt"] if list(one) == ["prompt"] else one for one in prompts], *sources)


def _with_inputs(family: Family, prompt: dict[str, Any]) -> dict[str, Any]:
    """The prompt with the pictures and the length that the family takes. The tools pass over the rest too."""
    count = Setting((), prompt.get("frames")).count
    length = whole_frames(count, family.frame_stride) if count and family.frame_stride else None
    return prompt | {"image": prompt.get("image", [])[: family.pictures[-1]], "frames": length}


def containing(words: Iterable[str], prefix: str) -> str:
    """A pattern for the names that contain one of these words, once they have `prefix` before them."""
    return "|".join(("^" if word.startswith(prefix) else "") + re.escape(word.removeprefix(prefix)) for word in words)
