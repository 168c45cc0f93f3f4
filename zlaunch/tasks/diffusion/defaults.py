"""The keys of a spec whose defaults and limits depend on the pipeline's family."""

import difflib

from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import DENOISERS
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.limits import check_resolution, checked_clip_lengths

LONGEST_CAPTION = 1024  # tokens, unless the stock pipeline reads more


def with_family_defaults(spec: Spec, family: Family) -> Spec:
    """The spec, with the keys filled in and checked whose defaults and limits depend on the family."""
    trained = _components(spec, family)
    rates = _learning_rate(spec, trained)
    train = family.objective.train.but(components=trained, learning_rate=rates, guidance=family.guidance)
    train = train.but(first_frame=family.first_frame)
    if family.length > (longest := max(LONGEST_CAPTION, family.default_length or 0)):
        raise UsageError(f"a caption is at most {longest} tokens. Lower it.", "data.max_length")
    data = spec.data.but(resolution=_resolution(spec, family), max_length=family.length or None)
    if clips := checked_clip_lengths(spec, family):
        data = data.but(frames=list(clips.frames), fps=clips.fps)
    defaults = family.default_sampling(family.base)
    given = spec.eval
    sampler = given.but(
        inference_steps=given.inference_steps or defaults.inference_steps,
        guidance=defaults.guidance if given.guidance is None else given.guidance,
    )
    return spec.but(train=train, data=data, eval=sampler)


def check_sampling(spec: Spec, family: Family, progress: Progress) -> None:
    """Asks for the sampler's settings where the spec has none and the model may be distilled.

    With the pipeline's defaults, a distilled model gives noise or burnt images.
    """
    is_given = spec.eval.inference_steps and spec.eval.guidance is not None
    if is_given or not family.is_sampling_unknown(family.base, spec.model.denoiser_path):
        return
    defaults = family.default_sampling(family.base)
    advice = (
        "This model may be a distilled one, such as a Turbo, and its config does not say. Set eval.inference_steps and "
        f"eval.guidance as its model card says; one that is not distilled takes {defaults.inference_steps} and "
        f"{defaults.guidance:g}."
    )
    if spec.data.generates_class_images:
        raise UsageError(
            f"the class images are trained on, so they must be generated right. {advice} Or give data.prior.path.",
            "data.prior",
        )
    if spec.eval.prompts:
        progress.note(advice)


def _components(spec: Spec, family: Family) -> list[str]:
    trainable = family.trainable_parts
    wanted = spec.train.components or [name for name in trainable if name not in family.encoders]
    for name in wanted:
        if name not in trainable:
            close = [family.denoiser] if name in DENOISERS else difflib.get_close_matches(name, trainable, 1)
            cause = "the VAE stays frozen" if name == VAE else f"{family.name} has no {name}"
            guess = f"Did you mean {close[0]}? " if close else ""
            raise UsageError(f"{cause}. {guess}These can train: {', '.join(trainable)}.", "train.components")
    return [name for name in trainable if name in wanted]


def _learning_rate(spec: Spec, trained: list[str]) -> float | dict[str, float] | None:
    rates = spec.train.learning_rate
    if not isinstance(rates, dict):
        return rates
    if strays := rates.keys() - trained:
        raise UsageError(
            f"{min(strays)} does not train; {', '.join(trained)} does. Add it to train.components, or remove it here.",
            "train.learning_rate",
        )
    return {name: rates.get(name, spec.default_learning_rate) for name in trained}


def _resolution(spec: Spec, family: Family) -> int | list[int]:
    sides = spec.data.resolutions or [family.default_resolution]
    for side in sides:
        check_resolution((side, side), family, "data.resolution")
    return sides if len(sides) > 1 else sides[0]
