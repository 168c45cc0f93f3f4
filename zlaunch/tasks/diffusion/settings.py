"""The keys of a spec whose defaults and limits depend on the family."""

import difflib

from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.family import VAE, Family

LONGEST_CAPTION = 1024


def resolved(spec: Spec, family: Family) -> Spec:
    trained = _components(spec, family)
    train = family.objective.train.but(
        components=trained, learning_rate=_learning_rate(spec, trained), guidance=family.guidance
    )
    if family.length > LONGEST_CAPTION:
        raise UsageError(f"a caption is at most {LONGEST_CAPTION} tokens. Lower it.", "data.max_length")
    data = spec.data.but(resolution=_resolution(spec, family), max_length=family.length or None)
    usual = family.usual_sampling(family.base)
    given = spec.eval
    drawing = given.but(
        inference_steps=given.inference_steps or usual.inference_steps,
        guidance=usual.guidance if given.guidance is None else given.guidance,
    )
    return spec.but(train=train, data=data, eval=drawing)


def check_sampling(spec: Spec, family: Family, progress: Progress) -> None:
    """For the spec as it was given. A distilled model draws noise or burnt images with the pipeline's defaults."""
    is_given = spec.eval.inference_steps and spec.eval.guidance is not None
    if is_given or not family.is_sampling_unknown(family.base, spec.model.path):
        return
    usual = family.usual_sampling(family.base)
    advice = (
        "This model may be a distilled one, such as a Turbo, and its config does not say. Set eval.inference_steps and "
        f"eval.guidance as its model card says; one that is not distilled takes {usual.inference_steps} and "
        f"{usual.guidance:g}."
    )
    if spec.data.prior and not spec.data.prior.path:
        raise UsageError(
            f"the class images are trained on, so they must be drawn right. {advice} Or give data.prior.path.",
            "data.prior",
        )
    if spec.eval.prompts:
        progress.note(advice)


def _components(spec: Spec, family: Family) -> list[str]:
    trainable, wanted = [family.denoiser, *family.encoders], spec.train.components or [family.denoiser]
    for name in wanted:
        if name not in trainable:
            close = (
                [family.denoiser] if name in ("unet", "transformer") else difflib.get_close_matches(name, trainable, 1)
            )
            cause = "the VAE stays frozen" if name == VAE else f"{family.name} has no {name}"
            guess = f"Did you mean {close[0]}? " if close else ""
            raise UsageError(f"{cause}. {guess}These can train: {', '.join(trainable)}.", "train.components")
    return [name for name in trainable if name in wanted]


def _learning_rate(spec: Spec, trained: list[str]) -> float | dict[str, float] | None:
    if not isinstance(rates := spec.train.learning_rate, dict):
        return rates
    if strays := rates.keys() - trained:
        raise UsageError(
            f"{min(strays)} does not train; {', '.join(trained)} does. Add it to train.components, or remove it here.",
            "train.learning_rate",
        )
    return {name: rates.get(name, spec.usual_learning_rate) for name in trained}


def _resolution(spec: Spec, family: Family) -> int:
    side, multiple = spec.data.resolution or family.usual_resolution, family.multiple
    if side % multiple:
        close = max(1, round(side / multiple)) * multiple
        raise UsageError(f"{family.name} needs a multiple of {multiple}. Set it to {close}.", "data.resolution")
    if side > family.longest_side:
        raise UsageError(f"this model has positions for {family.longest_side} pixels. Lower it.", "data.resolution")
    return side
