"""Refuses the controls that a family can't take, and says how many the examples have."""

from collections import Counter
from functools import partial

from zlaunch.data.images.catalog import ImageRecord, problem_list, shape_problem
from zlaunch.data.images.controls import CONTROL
from zlaunch.data.images.splits import ImageSplits
from zlaunch.data.prefetch import prefetch
from zlaunch.errors import UsageError, some_of
from zlaunch.host import usable_cpus
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.family import Family

GREYS = slice(32, 224)
_NO_PRIOR = "class images have no controls, so they can't train beside these examples. Remove them."


def check_control_keys(spec: Spec, family: Family) -> None:
    """Refuses what the spec alone shows, before any image is read."""
    rule = family.control_rule
    if spec.data.has_controls and not rule.most:
        raise UsageError(f"{family.name} takes no controls. Remove it, or give a model for editing.", CONTROL)
    if rule.fewest and not spec.data.has_controls:
        raise UsageError(
            f"{family.name} trains on pairs. Give a folder of pictures with the images' names, or a column.", CONTROL
        )
    if spec.data.prior and spec.data.has_controls:
        raise UsageError(_NO_PRIOR, "data.prior")


def check_controls(found: ImageSplits, family: Family, progress: Progress) -> None:
    if found.prior_images and any(image.controls for image in found.train):  # A kohya config may list them.
        raise UsageError(_NO_PRIOR, "data.path")
    images = [*found.train, *found.validation]
    if not family.control_rule.most:
        return
    if note := family.note_on_controls():
        progress.note(note)
    outcomes = prefetch(partial(_problem, family), images, threads=min(32, usable_cpus()))
    if problems := [(str(image.file), problem) for image, problem in zip(images, outcomes, strict=True) if problem]:
        raise UsageError(problem_list(problems, len(images) - len(problems), CONTROL), CONTROL)
    bare = [image for image in images if not image.controls]
    names = some_of((str(image.file) for image in bare), 3)
    counts = Counter(len(image.controls) for image in images)
    if family.control_rule.are_masks and bare:
        share = f"{len(bare):,} of {len(images):,} images"
        progress.note(f"{share} have no mask in data.control, and get a random one each time: {names}.")
    elif len(counts) > 1:
        shares = ", ".join(f"{number} ({count:,})" for number, count in sorted(counts.items()))
        rest = f" These have none: {names}." if bare else ""
        progress.note(f"The images differ in their number of controls: {shares}.{rest}")


def _problem(family: Family, image: ImageRecord) -> str | None:
    rule = family.control_rule
    count = len(image.controls)
    if not rule.fewest <= count <= rule.most:
        has = {0: "no control", 1: "1 control"}.get(count, f"{count} controls")
        takes = rule.most if rule.fewest == rule.most else f"{rule.fewest} to {rule.most}"
        return f"it has {has}, and {family.name} takes {takes}"
    for control in image.controls if rule.aligned else ():
        if problem := shape_problem(control.size, image.size) or (rule.are_masks and _mask_problem(control)):
            return f"of its control {control.file}: {problem}"
    return None


def _mask_problem(mask: ImageRecord) -> str | None:
    counts = mask.open_as_mask().histogram()
    if not any(counts[128:]):
        return "nothing in it is white, so nothing would be repainted"
    if sum(counts[GREYS]) > sum(counts) / 2:
        return "it is mostly neither black nor white, and so no mask; make white what should be repainted"
    return None
