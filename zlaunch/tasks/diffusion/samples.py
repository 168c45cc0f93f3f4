"""The entries of `eval.prompts`, each with its negative prompt and its size."""

import inspect
from typing import Any, NamedTuple

from zlaunch.compat.huggingface import guides_at
from zlaunch.data.images.decode import Size
from zlaunch.errors import UsageError, about
from zlaunch.spec import Spec
from zlaunch.spec.schema import PromptSpec
from zlaunch.tasks.diffusion.family import Family


class SampleRequest(NamedTuple):
    prompt: str
    negative: str = ""
    size: Size | None = None  # None for a square of the largest resolution


def sample_requests(spec: Spec) -> list[SampleRequest]:
    given = spec.eval
    entries = [PromptSpec(prompt=entry) if isinstance(entry, str) else entry for entry in given.prompts]
    return [
        SampleRequest(
            entry.prompt,
            (given.negative or "") if entry.negative is None else entry.negative,
            parsed_size(entry.size or given.size),
        )
        for entry in entries
    ]


def parsed_size(text: str | None) -> Size | None:
    """The width and the height of a size such as 832x1216."""
    if not text:
        return None
    width, height = map(int, text.split("x"))
    return width, height


def check_samples(spec: Spec, family: Family) -> None:
    """Refuses a size that the stock pipeline would not draw, and a negative prompt that it would not read."""
    given = spec.eval
    entries = [entry for entry in given.prompts if not isinstance(entry, str)]
    for key, text in [("eval.size", given.size), *(("eval.prompts", entry.size) for entry in entries)]:
        if size := parsed_size(text):
            with about(key):
                check_size(size, family)
    if given.negative or any(entry.negative for entry in entries):
        base = family.base
        parts = {family.denoiser: base.weightless(family.denoiser), "scheduler": base.load("scheduler")}
        pipeline = base.assemble(parts)
        guidance = family.default_sampling(base).guidance if given.guidance is None else given.guidance
        if cause := why_negative_is_ignored(pipeline, family.guidance_argument, guidance):
            key = "eval.negative" if given.negative else "eval.prompts"
            raise UsageError(f"a negative prompt would change nothing: {cause}. Remove it.", key)


def check_size(size: Size, family: Family) -> None:
    """Most stock pipelines would draw another size, and say so only in their log."""
    multiple = family.multiple
    asked = "x".join(map(str, size))
    if any(side % multiple for side in size):
        close = "x".join(str(max(1, round(side / multiple)) * multiple) for side in size)
        raise UsageError(f"{family.name} needs sides that are multiples of {multiple}. Change {asked} to {close}.")
    if max(size) > family.longest_side:
        raise UsageError(f"{family.name} has positions for {family.longest_side} pixels here. Lower {asked}.")
    if size[0] * size[1] > family.largest_resolution**2:
        side = family.largest_resolution
        raise UsageError(f"{family.name} draws at most the area of {side}x{side}. Lower {asked}.")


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
