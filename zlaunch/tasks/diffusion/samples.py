"""The entries of `eval.prompts`, each with its negative prompt, its pictures, its size and its length."""

import inspect
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ImageOps
from PIL.Image import Image

from zlaunch.cache import digest_of
from zlaunch.compat.huggingface import guides_at
from zlaunch.compat.versions import has_extra, install_command
from zlaunch.data.images.catalog import ImageRecord, read_picture, shape_problem
from zlaunch.data.images.decode import BadImage, Size, checked_size
from zlaunch.data.images.options import ImageOptions
from zlaunch.errors import UsageError, about
from zlaunch.run.video import Video
from zlaunch.spec import Spec
from zlaunch.spec.schema import PromptSpec
from zlaunch.tasks.diffusion.conditioning import View
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.limits import check_frames, check_size


class SampleRequest(NamedTuple):
    prompt: str
    negative: str = ""
    size: Size | None = None  # None for the first picture's shape, or else the clips' size, or else a square
    frames: int = 0  # 0 for a still
    pictures: tuple[str, ...] = ()  # their paths
    mask: str | None = None

    def view(self, family: Family, spec: Spec, clip_size: Size | None = None) -> View:
        """The sample as an example that is yet to be drawn, for `Family.controls` and `Family.input_arguments`.

        Its image is the first picture, and has no path if there is none. That image's `controls` are the mask if
        there is one, and otherwise all the pictures.
        """
        side = spec.data.largest_resolution or family.default_resolution
        pictures = tuple(map(checked_picture, self.pictures))
        image = pictures[0] if pictures else ImageRecord(b"", "none", side, side, [])
        size = self.size or clip_size or (side, side)
        if pictures and not self.size:
            options = ImageOptions(buckets=spec.data.buckets, widest_step=family.bucket_step)
            size = options.bucket_of(image.size, (side, side), family.multiple, family.longest_side)
        elif family.control_rule.most and not family.control_rule.aligned:  # A reference may have another shape.
            image = image._replace(width=size[0], height=size[1])
        image = image._replace(controls=(checked_picture(self.mask),) if self.mask else pictures)
        return View(image, size, frames=self.frames or int(family.is_video), fps=family.fps)


def sample_requests(spec: Spec, family: Family) -> list[SampleRequest]:
    given = spec.eval
    entries = [PromptSpec(prompt=entry) if isinstance(entry, str) else entry for entry in given.prompts]
    return [
        SampleRequest(
            entry.prompt,
            (given.negative or "") if entry.negative is None else entry.negative,
            parsed_size(entry.size or given.size),
            entry.frames or default_frames(spec, family),
            tuple(entry.image),
            entry.mask,
        )
        for entry in entries
    ]


def default_frames(spec: Spec, family: Family) -> int:
    """`eval.frames`, or the longest of `data.frames`."""
    return spec.eval.frames or (max(spec.data.lengths or family.default_frames) if family.is_video else 0)


def commonest_size(buckets: Counter[tuple[int, ...]]) -> Size:
    """Of a video family's `bucket_counts`. Stills count only where there is no clip, and a tie goes to the larger."""
    sizes: Counter[tuple[bool, Size]] = Counter()
    for (width, height, frames), count in buckets.items():
        sizes[frames > 1, (width, height)] += count
    return max(sizes, key=lambda one: (one[0], sizes[one], math.prod(one[1])))[1]


def drawn_sample(output: Any, family: Family | None) -> Image | Video:
    """What a stock pipeline has drawn with `output_type="pil"`. A single frame is a still."""
    if not (family and family.is_video):
        return output.images[0]
    frames = output.frames[0]
    return Video.of(frames, family.fps) if len(frames) > 1 else frames[0]


def shown_inputs(view: View) -> list[Image]:
    """The pictures and the mask of a sample's view, for the report."""
    given = [view.image] if view.image.path else []
    given += [one for one in view.image.controls if one.path != view.image.path]
    side = max(view.size)
    return [one.open(lambda whole: ImageOps.contain(whole, (side, side))) for one in given]


def checked_picture(place: str) -> ImageRecord:
    path = Path(place)
    try:
        with read_picture(path) as content:
            return ImageRecord(os.fsencode(path.resolve()), digest_of(content), *checked_size(content), [])
    except BadImage as error:
        raise UsageError(f"{place} can't be used as a picture: {error}.") from None


def parsed_size(text: str | None) -> Size | None:
    """The width and the height of a size such as 832x1216."""
    if not text:
        return None
    width, height = map(int, text.split("x"))
    return width, height


def check_samples(spec: Spec, family: Family) -> None:
    """Refuses a sample that the stock pipeline would not draw, or whose settings it would ignore."""
    given = spec.eval
    entries = [entry for entry in given.prompts if not isinstance(entry, str)]
    if size := parsed_size(given.size):
        with about("eval.size"):
            check_size(size, family)
    if given.frames:
        with about("eval.frames"):
            check_frames(given.frames, family)
    with about("eval.prompts"):
        for request in sample_requests(spec, family):
            check_request(request, family)
    if spec.data.generates_class_images and 0 not in family.sample_pictures:
        raise UsageError(f"{family.name} can't draw class images from text alone. Remove it.", "data.prior")
    if given.negative or any(entry.negative for entry in entries):
        base = family.base
        parts = {family.denoiser: base.weightless(family.denoiser), "scheduler": base.load("scheduler")}
        pipeline = base.assemble(parts)
        guidance = family.default_sampling(base).guidance if given.guidance is None else given.guidance
        if cause := why_negative_is_ignored(pipeline, family.guidance_argument, guidance):
            key = "eval.negative" if given.negative else "eval.prompts"
            raise UsageError(f"a negative prompt would change nothing: {cause}. Remove it.", key)


def check_request(request: SampleRequest, family: Family, image: str = "`image`", mask: str = "`mask`") -> None:
    """`image` and `mask` are what the user calls them."""
    if request.size:
        check_size(request.size, family)
    if request.frames:
        check_frames(request.frames, family)
    if request.frames > 1 and not has_extra("av"):
        raise UsageError(f"writing a video takes PyAV. Run `{install_command('av')}`.")
    prompt = f'"{request.prompt[:30]}{"..." if request.prompt[30:] else ""}"'
    count = len(request.pictures)
    least, most = family.sample_pictures[0], family.sample_pictures[-1]
    if count and not most:
        raise UsageError(f"{family.name} draws from text alone here. Remove the {image} of {prompt}.")
    if not count and least:
        raise UsageError(f"{family.name} draws from a picture. Give {prompt} an {image}.")
    if not least <= count <= most:
        wanted = f"{least} to {most} pictures" if least < most else f"{most} picture{'s' if most > 1 else ''}"
        raise UsageError(f"{family.name} takes {wanted}, and {prompt} has {count}. Change its {image}.")
    if request.mask and not family.control_rule.are_masks:
        raise UsageError(f"{family.name} is no inpainting model. Remove the {mask} of {prompt}.")
    if family.control_rule.are_masks and not request.mask:
        raise UsageError(f"{family.name} redraws a part of a picture. Give {prompt} a {mask}, white where it should.")
    pictures = list(map(checked_picture, request.pictures))
    if request.mask:
        (width, height), (mask_width, mask_height) = pictures[0].size, checked_picture(request.mask).size
        if shape_problem((mask_width, mask_height), (width, height)):
            raise UsageError(
                f"{request.mask} is {mask_width}x{mask_height}, and its picture {width}x{height}. Give them one shape."
            )


def why_negative_is_ignored(pipeline: Any, guidance_argument: str, guidance: float) -> str | None:
    """Says so if this stock pipeline would run no classifier-free guidance, which alone reads a negative prompt."""
    arguments = inspect.signature(pipeline.__call__).parameters

    def guides(scale: float) -> bool:
        if guidance_argument == "true_cfg_scale":
            return scale > 1
        takes_one = "negative_prompt_embeds" in arguments or "negative_prompt" in arguments
        return takes_one and "true_cfg_scale" not in arguments and guides_at(pipeline, scale)

    if guides(guidance):
        return None
    if guides(float("inf")):
        return f"at a guidance of {guidance:g}, this model reads none"
    return "this model's guidance takes none"
