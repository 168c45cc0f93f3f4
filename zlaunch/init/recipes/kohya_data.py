"""The images and the sample prompts of a recipe of kohya's sd-scripts or musubi-tuner."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from zlaunch.data.images.kohya import CONDITIONING, OPTIONS, read_config
from zlaunch.data.images.options import SPEC_OPTIONS
from zlaunch.errors import UsageError
from zlaunch.init.convert import read_text
from zlaunch.init.ledger import Outcome, Reasons, Setting
from zlaunch.init.recipes import diffusion
from zlaunch.init.recipes.diffusion import OFF
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Recipe

# A recipe may have any key of a dataset config. These are the ones that a spec has too.
IN_THE_SPEC = {key: f"data.{name}" for key, name in OPTIONS.items() if name in SPEC_OPTIONS}
PICTURE_OPTIONS = ("cn", "i", "ci")  # a ControlNet's picture, a first frame, and references
_PROMPT_OPTION = re.compile(r" --(\w+) ")

REASONS = Reasons(
    idle={",": "caption_separator", "1": "dataset_repeats", "lanczos": "resize_interpolation"},
    changed={
        "zlaunch's own buckets count. To keep these, write them into a dataset.toml.": (
            "m??_bucket_reso bucket_reso_steps bucket_no_upscale"
        ),
        "Images are scaled with Lanczos.": "resize_interpolation",
    },
    lacking={
        diffusion.NO_AUGMENTATION: "color_aug random_crop face_crop_aug_range",
        "zlaunch takes it from a dataset.toml. Write it there.": f"caption_prefix caption_suffix {' '.join(OPTIONS)}",
        "zlaunch lacks it.": "token_warmup_step dataset_class debug_dataset",
    },
)


def images(recipe: Recipe, has_controls: bool) -> None:
    """A dataset config is used as it is. As in sd-scripts, the recipe says what that leaves unsaid."""
    if (link := recipe["dataset_config"]).text:
        dataset_config(recipe, link)
        recipe.needless("The dataset config counts in its place.", "train_data_dir", "reg_data_dir", "in_json")
    elif has_controls:
        folder = recipe["train_data_dir"]
        recipe.put("data.path", [folder.text], folder, change="Its subfolders train too.")
    else:
        _folders(recipe)
    if has_controls:
        _controls(recipe)
    recipe.needless("There are no class images.", "prior_loss_weight")
    _resolution(recipe)
    buckets = recipe["enable_bucket"]
    recipe.put("data.buckets", buckets.is_on, buckets)
    for name, key in (IN_THE_SPEC | {"validation_split": "data.eval"}).items():
        diffusion.if_on(recipe, recipe[name], key)
    if (alpha := recipe["alpha_mask"]).is_on:
        recipe.put("data.masks", "alpha", alpha, recipe["masked_loss"])
    elif (masked := recipe["masked_loss"]).is_on:
        folder = recipe["conditioning_data_dir"]
        recipe.put("data.masks", folder.text or True, masked, folder)
    recipe.needless(OFF, "alpha_mask", "masked_loss")
    extension = recipe.given("caption_extension") if link.text else recipe["caption_extension"]
    if extension.word.lstrip(".") not in ("", "txt", "caption"):
        extension.refuse("zlaunch reads captions from .txt and .caption files, unless a dataset.toml names others.")
    elif link.text and not extension.is_unset:
        extension.alter("zlaunch reads both .txt and .caption files, unless the dataset config says which.")
    elif not link.text:
        extension.alter("zlaunch reads both .txt and .caption files, and all their lines, not just the first.")


def _controls(recipe: Recipe) -> None:
    folder = recipe[CONDITIONING]
    if recipe["dataset_config"].text:
        recipe.put("data.control", CONDITIONING)
        folder.settle(Outcome.NEEDLESS, "The dataset config counts in its place.")
    elif not (
        folder.text and recipe.put("data.control", folder.text if "/" in folder.text else f"./{folder.text}", folder)
    ):
        recipe.stop(f"it trains a ControlNet, and names no `{CONDITIONING}` that a spec can take.")
    if (masked := recipe["masked_loss"]).is_on:
        recipe.config.set_aside([masked], Outcome.DROPPED, "The conditioning images can't be the masks too.")


def _folders(recipe: Recipe) -> None:
    folder = recipe["train_data_dir"]
    recipe.put("data.path", [folder.text], folder, change="Folders whose names begin with no number train too.")
    if (captions := recipe["in_json"]).text:
        captions.refuse("zlaunch takes it as the `metadata_file` of a dataset.toml. Write one.")
    if (classes := recipe["reg_data_dir"]).text:
        recipe.put("data.prior.path", classes.text, classes)
        recipe.carry(recipe["prior_loss_weight"], "data.prior.weight")


def dataset_config(recipe: Recipe, link: Setting) -> None:
    file = recipe.find(link.text)
    recipe.put("data.path", [str(file or link.text)], link)
    if not file:
        link.refuse("That file is not here, and it may set the batch size. Run `init` where you ran sd-scripts.")
        return
    try:
        subsets = [subset.keys for subset in read_config(file)]
    except UsageError as error:
        link.refuse(str(error))
        return
    if any(subset.is_reg for subset in subsets):
        weight = recipe["prior_loss_weight"]
        recipe.put("data.prior.weight", 1 if weight.is_unset else weight.value, weight)
    common = recipe.given("per_device_train_batch_size")
    sizes = Counter(subset.batch_size or common.value or 1 for subset in subsets).most_common()
    if len(sizes) > 1:
        link.refuse("Its datasets have different batch sizes, and zlaunch has one `train.batch_size`.")
    if any(subset.batch_size for subset in subsets):
        recipe.config.set_aside([common], Outcome.NEEDLESS, "The dataset config's `batch_size` counts in its place.")
        recipe.defaults["per_device_train_batch_size"] = sizes[0][0]


def _resolution(recipe: Recipe) -> None:
    size = recipe["resolution"]
    sides = set(size.names)
    if len(sides) > 1:
        size.refuse("`data.resolution` is the side of a square. A dataset.toml takes a width and a height.")
    elif sides:
        recipe.put("data.resolution", Setting((), sides.pop()).value, size)


def class_images_share_a_batch(recipe: Recipe) -> None:
    """Half of sd-scripts' rows are class images. zlaunch's batch counts the others, and each brings one along."""
    rows = recipe.has("train.batch_size")
    if not recipe.has("data.prior") or not rows:
        return
    if rows % 2:
        change = "A step also takes a class image for each of these, so it has twice the images of sd-scripts'."
    else:
        change = "It is halved, since each image trains beside a class image."
        recipe.put("train.batch_size", rows // 2)
    recipe["per_device_train_batch_size"].alter(change)


def samples(recipe: Recipe, family: Family, side: int, defaults: dict[str, float | None]) -> None:
    """`defaults` has the options of a prompt that give its steps and its guidance."""
    link = recipe["sample_prompts"]
    if not link.text:
        return
    file = recipe.find(link.text)
    if not file or file.suffix.lower() != ".txt":
        link.alter("No samples are drawn, since that is no .txt file here. Set `eval.prompts`.")
        return
    lines = [_options(line) for line in _lines(file)]
    if not lines:
        return
    prompts = [
        {
            "prompt": one[""][0],
            "negative": _last(one, "n"),
            "size": f"{_last(one, 'w', side)}x{_last(one, 'h', side)}",
            "image": [picture for option in PICTURE_OPTIONS for picture in one.get(option, ())],
            "frames": _last(one, "f", 1),
        }
        for one in lines
    ]
    diffusion.interval(recipe, "eval.every", recipe["sample_every_n_epochs"], recipe["sample_every_n_steps"])
    for (option, default), key in zip(defaults.items(), ("eval.inference_steps", "eval.guidance"), strict=True):
        values = [Setting((), _last(one, option, default)).value for one in lines]
        if values[0] is not None:
            recipe.put(key, values[0])
        if any(value != values[0] for value in values):
            link.alter("All take the first's steps and guidance.")
    diffusion.samples(recipe, family, prompts, link)


def _last(options: dict[str, list[str]], name: str, default: Any = None) -> Any:
    return options.get(name, [default])[-1]


def _lines(file: Path) -> list[str]:
    return [line.strip() for line in read_text(file).splitlines() if line.strip() and not line.startswith("#")]


def _options(line: str) -> dict[str, list[str]]:
    """The values of a prompt's options, such as `--w 832`, with its text under the empty name."""
    text, *words = _PROMPT_OPTION.split(line)
    options = {"": [text]}
    for name, value in zip(words[::2], words[1::2], strict=True):
        options.setdefault(name.lower(), []).append(value.strip())
    return options
