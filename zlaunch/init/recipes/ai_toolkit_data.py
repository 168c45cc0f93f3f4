"""The datasets and the samples of a recipe of ai-toolkit."""

from typing import Any

from zlaunch.init.ledger import Config, Outcome, Setting, first_given
from zlaunch.init.recipes import diffusion, families
from zlaunch.init.recipes.diffusion import OFF, of_entry
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Recipe

FOR_ALL_FOLDERS = {
    "caption_dropout_rate": "data.caption_dropout",
    "shuffle_tokens": "data.shuffle_tags",
    "token_dropout_rate": "data.tag_dropout",
    "flip_x": "data.flip",
}
DEFAULT_FPS = 24
# The options that may end a sample's prompt, as in `a fox --w 832`, with the keys that they overrule.
PROMPT_OPTIONS = {
    "n": "neg",
    "w": "width",
    "h": "height",
    "frames": "num_frames",
    "num_frames": "num_frames",
    "ctrl_img": "ctrl_img",
}
PICTURES = ("ctrl_img", "ctrl_img_1", "ctrl_img_2", "ctrl_img_3")


def datasets(recipe: Recipe, family: Family) -> None:
    listed = list(recipe.config.sections("datasets").values())
    trained = [dataset for dataset in listed if not dataset["is_reg"].is_on]
    entries = [entry for dataset in trained if "path" in (entry := _entry(recipe, family, dataset))]
    _trigger_alone(recipe, trained, entries)
    diffusion.folders(recipe, entries)
    _clips(recipe, family, trained)
    _class_images(recipe, [dataset for dataset in listed if dataset not in trained])
    if any(switch.is_on for switch in recipe.config.matching("*.cache_text_embeddings")):
        recipe.config.set_aside(
            [dataset[name] for dataset in trained for name in ("shuffle_tokens", "token_dropout_rate")],
            Outcome.NEEDLESS,
            "ai-toolkit does not vary captions whose embeddings it caches.",
        )
    trained = [one for one in recipe.config.sections("datasets").values() if not one["is_reg"].is_on]
    for name, key in FOR_ALL_FOLDERS.items():
        diffusion.for_all_folders(recipe, key, [dataset[name] for dataset in trained])
    if not recipe.has("data.shuffle_tags"):
        diffusion.for_all_folders(recipe, "data.keep_tags", [dataset["keep_tokens"] for dataset in trained])
    if masked := [dataset for dataset in trained if dataset["mask_path"].text or dataset["alpha_mask"].is_on]:
        diffusion.for_all_folders(recipe, "data.unmasked_weight", [dataset["mask_min_value"] for dataset in masked])
    squares = [dataset["buckets"] for dataset in trained if dataset["buckets"].value is False]
    if squares and len(squares) == len(trained):
        recipe.put("data.buckets", False, *squares)
    elif trained:
        recipe.read_as("buckets", True).alter(f"{diffusion.BUCKETS} Small images are enlarged to fill theirs.")
    for dataset in trained:
        if dataset["buckets"].is_on:
            dataset["buckets"].settle(Outcome.CARRIED, "data.buckets")
        dataset["mask_min_value"].settle(Outcome.NEEDLESS, "There are no masks.")
        if dataset["keep_tokens"].is_on:
            dataset["keep_tokens"].settle(Outcome.DROPPED, "ai-toolkit shuffles even the tags that it never drops.")
        for name in ("keep_tokens", "is_reg", "alpha_mask"):
            dataset[name].settle(Outcome.NEEDLESS, OFF)
    if (trigger := recipe["trigger_word"]).text:
        is_dropped = recipe.has("data.caption_dropout")
        change = "A dropped caption is empty, where ai-toolkit leaves the trigger." if is_dropped else ""
        recipe.put("data.trigger", trigger.text, trigger, change=change)


def _entry(recipe: Recipe, family: Family, dataset: Config) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    folder = first_given(dataset["dataset_path"], dataset["folder_path"])
    of_entry(recipe, entry, "path", folder.text, folder)
    if folder.word.endswith(".json"):
        folder.refuse("zlaunch does not read this file of captions. Give the folder, with a metadata.jsonl.")
    sides = dataset["resolution"]
    diffusion.resolution(recipe, family, entry, sides.value or 512, sides)
    _controls(recipe, family, dataset, entry)
    if not (repeats := dataset["num_repeats"]).is_unset:
        of_entry(recipe, entry, "repeat", repeats.value, repeats)
    if (caption := dataset["default_caption"]).text:
        of_entry(recipe, entry, "prompt", caption.text, caption)
    if (alpha := dataset["alpha_mask"]).is_on:
        of_entry(recipe, entry, "masks", "alpha", alpha)
    elif (masks := dataset["mask_path"]).text:
        of_entry(recipe, entry, "masks", masks.text, masks)
    if "masks" in entry:
        change = "ai-toolkit divides the loss by the mask's mean, so an image with a small mask counts for less here."
        (alpha if alpha.is_on else masks).alter(change)
    return entry


def _class_images(recipe: Recipe, datasets: list[Config]) -> None:
    for dataset in datasets[1:]:
        dataset["is_reg"].refuse("`data.prior` takes one folder of class images.")
    for dataset in datasets[:1]:
        change = "Each image trains beside a class image, where ai-toolkit gives those every other step."
        recipe.put(
            "data.prior.path", dataset["folder_path"].text, dataset["folder_path"], dataset["is_reg"], change=change
        )
        if (caption := dataset["default_caption"]).text:
            recipe.put("data.prior.prompt", caption.text, caption)
        recipe.carry(recipe["train.reg_weight"], "data.prior.weight")
    for dataset in datasets:
        for name in ("resolution", "num_repeats", "mask_min_value", "buckets", "keep_tokens", *FOR_ALL_FOLDERS):
            dataset[name].alter("Class images take the settings of the others.")


def _controls(recipe: Recipe, family: Family, dataset: Config, entry: dict[str, Any]) -> None:
    numbered = [place for number in "123" if (place := dataset[f"control_path_{number}"]).text]
    whole = dataset["control_path"]
    sources = numbered or ([whole] if whole.text else [])
    if numbered:
        whole.settle(Outcome.NEEDLESS, "The numbered ones count in its place.")
    if not sources:
        if family.references[0]:
            recipe.stop(f"its model trains on pairs, and `{dataset['folder_path']}` has no `control_path`.")
        return
    if not family.references[-1]:
        diffusion.no_controls(recipe, sources[0])
    places = [str(one) for source in sources for one in (source.value if type(source.value) is list else [source.text])]
    diffusion.controls(recipe, family, entry, places, *sources)
    matches = recipe["model.model_kwargs.match_target_res"]
    if family.references[-1] == 1:
        sources[0].alter("A control of another shape than its image keeps that, where ai-toolkit stretches it.")
    elif not matches.is_on:
        sources[0].alter("A control has about its image's area, where ai-toolkit goes by a megapixel.")
    matches.settle(Outcome.NEEDLESS, "A control has about its image's area.")
    sources[0].alter("Transparency in it is white, not black. An image with no control is refused.")


def _clips(recipe: Recipe, family: Family, datasets: list[Config]) -> None:
    """ai-toolkit reads a folder's clips only if it is told their length."""
    clips = [one for one in datasets if (one["num_frames"].count or 1) > 1 or one["auto_frame_count"].is_on]
    if clips and not family.frame_stride:
        diffusion.no_clips(recipe, clips[0]["auto_frame_count" if clips[0]["auto_frame_count"].is_on else "num_frames"])
    if family.frame_stride and len(clips) < len(datasets):
        diffusion.stills(recipe, family, recipe.read_as("datasets.num_frames", 1), has_clips=bool(clips))
    if not clips:
        return
    whole = [one["auto_frame_count"] for one in clips if one["auto_frame_count"].is_on]
    fixed = [one for one in clips if not one["auto_frame_count"].is_on]
    for switch in whole:
        switch.alter("A clip is cut to the longest of `data.frames` that it has, of which the model has five.")
    for one in clips:
        if one not in fixed:
            one["num_frames"].settle(Outcome.NEEDLESS, "`auto_frame_count` counts in its place.")
        elif whole:
            one["num_frames"].refuse(diffusion.ONE_LENGTH)
    if not whole:
        diffusion.frames(recipe, [one["num_frames"] for one in fixed], family.frame_stride)
    shrunk = [one for one in fixed if one["shrink_video_to_frames"].value is not False]
    for one in fixed:
        how = "spreads the frames over all of it" if one in shrunk else "starts at a random frame"
        one["num_frames"].alter(
            f"A clip trains from its start at `data.fps`, where ai-toolkit {how}. {diffusion.SHORT}"
        )
    timed = [one["fps"] for one in clips if one not in shrunk]
    rates = [recipe.read_as("datasets.fps", DEFAULT_FPS) if rate.is_unset else rate for rate in timed]
    if rates:
        diffusion.for_all_folders(recipe, "data.fps", rates)
    if family is families.WAN_5B:
        switches = [one["do_i2v"] for one in clips]
        recipe.put("train.first_frame", int(switches[0].is_on), *switches)
        for switch in switches if len({switch.is_on for switch in switches}) > 1 else ():
            switch.refuse("zlaunch has one `train.first_frame` for all folders.")


def _trigger_alone(recipe: Recipe, datasets: list[Config], entries: list[dict[str, Any]]) -> None:
    """With no text encoder and no cache of its outputs, ai-toolkit gives every image the trigger as its caption."""
    unloads, trigger = recipe["train.unload_text_encoder"], recipe["trigger_word"]
    if any(switch.is_on for switch in recipe.config.matching("*.cache_text_embeddings")):
        unloads.settle(Outcome.NEEDLESS, diffusion.CACHES)
    elif unloads.is_on and trigger.text:
        for entry in entries:
            of_entry(recipe, entry, "captions", "prompt", unloads)
            of_entry(recipe, entry, "prompt", trigger.text)
        names = ("caption_dropout_rate", "shuffle_tokens", "token_dropout_rate")
        settings = [dataset[name] for dataset in datasets for name in names]
        recipe.config.set_aside(settings, Outcome.NEEDLESS, "Every caption is the trigger alone.")


def samples(recipe: Recipe, family: Family) -> bool:
    """Returns whether there are any."""
    listed = recipe["sample.prompts"]
    items = list(recipe.config.sections("sample", "samples").values())
    texts = listed.value if isinstance(listed.value, list) and not items else []
    items += [Config(values={"prompt": text}) for text in texts]
    items = [item for item in items if item["prompt"].text]
    is_off = recipe["train.disable_sampling"].is_on
    recipe["train.disable_sampling"].settle(Outcome.CARRIED, "eval.prompts")
    if is_off or not items:
        return False
    used: dict[str, list[Setting]] = {"prompt": [listed] if texts else [], "neg": [], "size": [], "frames": []}

    def prompt_of(item: Config) -> dict[str, Any]:
        words, *ends = item["prompt"].text.split("--")
        pairs = [end.strip().partition(" ") for end in ends]
        options = {PROMPT_OPTIONS[flag]: value.strip() for flag, _, value in pairs if flag in PROMPT_OPTIONS}
        used["prompt"] += [] if texts else [item["prompt"]]
        if any(flag not in PROMPT_OPTIONS for flag, _, _ in pairs):
            (listed if texts else item["prompt"]).alter(
                "Of a prompt's options, its seed, steps and scales are not kept."
            )

        def text(name: str, purpose: str) -> str:
            if name in options:
                return options[name]
            setting = recipe[f"sample.{name}"] if item[name].is_unset else item[name]
            used[purpose] += [] if setting.is_unset else [setting]
            return setting.text if setting.value is not False else ""

        pictures = [text(name, "prompt") for name in PICTURES] if family.pictures[-1] else [""]
        return {
            "prompt": words.strip(),
            "negative": text("neg", "neg"),
            "size": f"{text('width', 'size')}x{text('height', 'size')}",
            "image": list(filter(None, [pictures[0] or "".join(pictures[1:2]), *pictures[2:]])),
            "frames": text("num_frames", "frames") if family.frame_stride else None,
        }

    prompts = list(map(prompt_of, items))
    scale = recipe["sample.guidance_scale"]
    if family is families.Z_IMAGE and scale.number is not None:  # Its pipeline counts from 0, and ai-toolkit from 1.
        recipe.put("eval.guidance", max(scale.number - 1, 0), scale)
    else:
        recipe.carry(scale, "eval.guidance")
    recipe.carry(recipe["sample.sample_steps"], "eval.inference_steps")
    own = {"negative": used["neg"], "size": used["size"], "frames": used["frames"]}
    diffusion.samples(recipe, family, prompts, *used["prompt"], **own)
    return bool(recipe.has("eval.prompts"))
