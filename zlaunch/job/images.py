"""`zlaunch data` for a diffusion spec: lists the images as they will train, and writes their contact sheet."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from PIL import Image
from rich.console import Console
from rich.text import Text

from zlaunch.data.images.catalog import ImageRecord, write_catalog
from zlaunch.data.images.decode import Size
from zlaunch.data.images.splits import find_images
from zlaunch.data.prefetch import prefetch
from zlaunch.data.subsample import spread
from zlaunch.errors import UsageError
from zlaunch.host import usable_cpus
from zlaunch.job.data import printing_to, spec_as_trained
from zlaunch.models.bases import fetch_pipeline
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.progress import Progress
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks.diffusion.conditioning import Controls, View
from zlaunch.tasks.diffusion.controls import check_control_keys, check_controls
from zlaunch.tasks.diffusion.dataset import ImageDataset, Placement
from zlaunch.tasks.diffusion.defaults import with_family_defaults
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.limits import checked_clip_lengths, with_own_resolution
from zlaunch.tasks.diffusion.notes import notes_on
from zlaunch.tensors.reader import shapes_only
from zlaunch.ui.contact_sheet import MOST_TILES, Tile, check_can_write, tile_of, write_contact_sheet
from zlaunch.ui.plan import example_values
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import plural, printable

DRAWS_SHOWN = 2  # of a caption that varies
FRAME_STEPS = 4  # between the frames that are shown of a clip


def show_images(
    spec_file: SpecFile, ranges: list[range] | None, as_json: bool, sheet: Path, out: TextIO, notes: TextIO
) -> None:
    """Prints each image of `ranges`, or all, at each of its resolutions. They count from 1, with class images last."""
    check_can_write(sheet)
    with Screen(notes) as screen:
        spec = spec_as_trained(spec_file)
        with shapes_only():
            family = family_of(PipelineFolder(fetch_pipeline(spec.model, screen)), spec)
        dataset = _dataset(spec, family, screen)
        if ranges and (last := max(numbers[-1] for numbers in ranges)) > len(dataset.images):
            raise UsageError(f"--rows: there is no image {last:,}. The data has {len(dataset.images):,}.")
        shown = {
            at: placement
            for at, placement in enumerate(dataset.placements())
            if not ranges or any(placement.number + 1 in numbers for numbers in ranges)
        }
        draws = dict(zip(shown, dataset.first_captions(list(shown), DRAWS_SHOWN), strict=True))

        def tile(at: int) -> Tile:
            one = shown[at]
            view = one.view
            weights = dataset.loss_mask(replace(view, frames=0))
            mask = None if weights is None else Image.fromarray((weights[0] * 255).round().byte().numpy())
            name = f"{one.number + 1}. {view.image.file.name}"
            facts = [f"{view.image.width}x{view.image.height} at {view.size[0]}x{view.size[1]}", *_facts(one, family)]
            plain = tile_of(view.picture(), mask, name, facts, one.captions, _changed(one, draws[at]))
            controls = _given(replace(view, seed=at), family)
            return plain.with_pictures((control.picture() for control in controls), _some_frames(view))

        screen.stage("Drawing the contact sheet")
        tiles = list(prefetch(tile, spread(list(shown), MOST_TILES), threads=min(8, usable_cpus())))
        buckets = Counter(placement.view.size for placement in shown.values())
        write_contact_sheet(sheet, tiles, buckets)
        some = f" It shows {len(tiles)} of the {len(shown):,} crops; choose others with --rows."
        screen.note(f"The contact sheet is {sheet}.{some if len(tiles) < len(shown) else ''}")
    console = Console(file=out, soft_wrap=True, highlight=False)
    with printing_to(out):
        for at, placement in shown.items():
            if as_json:
                print(json.dumps(_values(placement, family, draws[at])), file=out)
                continue
            title = ", ".join([placement.where, *_facts(placement, family)])
            kind = "Clip" if placement.view.image.is_clip else "Image"
            console.print(Text(f"{kind} {placement.number + 1} ({printable(title)})", "bold"))
            changed = _changed(placement, draws[at])
            lines = [*placement.captions, *(f"drawn as: {caption or '(none)'}" for caption in changed)]
            lines += [
                f"control: {control.file}, {control.width}x{control.height}, given at {width}x{height}"
                for control, (width, height) in _controls(placement.view, family)
            ]
            console.print(Text(printable("\n".join(lines))), end="\n\n")


def _dataset(spec: Spec, family: Family, progress: Progress) -> ImageDataset:
    check_control_keys(spec, family)
    found = find_images(spec, progress, clips=checked_clip_lengths(spec, family))
    check_controls(found, family, progress)
    spec = with_family_defaults(with_own_resolution(spec, found.train, family), family)
    catalog = write_catalog(found.train + found.prior_images)
    dataset = ImageDataset(catalog, len(found.prior_images), family, spec, {}, trains=True)
    for note in notes_on([dataset], family):
        progress.note(note)
    if found.validation:
        progress.note(f"Not shown: {plural(len(found.validation), 'validation image')}.")
    if spec.data.prior and spec.data.prior.count:
        progress.note(f"Not shown: {plural(spec.data.prior.count, 'class image')} that the base model will draw.")
    return dataset


def _given(view: View, family: Family) -> list[View]:
    """What the denoiser is given of an example's controls. A clip's first frame is shown as the clip."""
    controls = family.controls(view) if family.control_rule.most else Controls()
    return [*controls.encoded, *controls.raw] or [*controls.seen]


def _controls(view: View, family: Family) -> list[tuple[ImageRecord, Size]]:
    """Each picture of `data.control`, and the size at which it is given."""
    sizes = {one.image.path: one.size for one in _given(view, family)}
    return [(control, sizes.get(control.path, view.size)) for control in view.image.controls]


def _some_frames(view: View) -> Iterator[Image.Image]:
    """Evenly spaced frames, from the first to the last that trains. At a lower frame rate, only these are resized."""
    if view.frames <= 1:
        return iter(())
    steps = math.gcd(FRAME_STEPS, view.frames - 1)
    return replace(view, frames=steps + 1, fps=view.fps * steps / (view.frames - 1)).pictures()


def _changed(placement: Placement, draws: list[str]) -> list[str]:
    """The draws that show something new. A caption with one tag is the same however it is shuffled."""
    return [caption for caption in dict.fromkeys(draws) if caption not in placement.captions]


def _facts(placement: Placement, family: Family) -> list[str]:
    view = placement.view
    image = view.image
    facts = {
        f"{plural(view.frames, 'frame')} at {view.fps:g} fps, of {image.seconds:.1f} seconds": image.is_clip,
        "a random mask each time": any(one.is_random for one in _given(view, family)),
        f"{image.repeats:,} times": image.repeats > 1,
        "class image": placement.is_class,
        "masked": bool(image.mask),
        "flipped at random": placement.options.flip,
        f"no caption {placement.options.caption_dropout * 100:g}% of the time": placement.options.caption_dropout,
    }
    return [fact for fact, holds in facts.items() if holds]


def _values(placement: Placement, family: Family, draws: list[str]) -> dict[str, Any]:
    view = placement.view
    image = view.image
    return example_values(placement.where, [(caption, False) for caption in placement.captions]) | {
        "row": placement.number + 1,
        "file": str(image.file),
        "size": view.size,
        "frames": view.frames or None,
        "fps": view.fps if image.is_clip else None,
        "seconds": image.seconds if image.is_clip else None,
        "controls": [{"file": str(control.file), "size": size} for control, size in _controls(view, family)],
        "repeats": image.repeats,
        "class_image": placement.is_class,
        "mask": os.fsdecode(image.mask) or None,
        "drawn": draws,
    }
