"""What the screen says of a diffusion job's data: its captions, its clips and its images."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from rich.filesize import decimal

from zlaunch.data.images.clips import frames_in
from zlaunch.errors import some_of
from zlaunch.tasks.diffusion.conditioning import View
from zlaunch.tasks.diffusion.dataset import MOST_DRAWN_CAPTIONS, ImageDataset
from zlaunch.tasks.diffusion.family import Family

MUCH_ENLARGED = 1.5  # the scale above which an image is noted as blurry
MUCH_SLOWER = 0.95  # the share of data.fps below which a clip is noted as stuttering


def clips_and_stills(seconds: list[float], fps: float) -> str:
    """Counts the files of these lengths, as in "3 clips at 16 fps and 1 still"."""
    stills = seconds.count(0)
    clips = len(seconds) - stills
    parts = [f"{clips:,} clip{'s' if clips > 1 else ''} at {fps:g} fps"] if clips else []
    parts += [f"{stills:,} still{'s' if stills > 1 else ''}"] if stills else []
    return " and ".join(parts)


def note_on_caching(dataset: ImageDataset, caption_bytes: int) -> str | None:
    """Says what becomes of the captions that vary, which no cache may freeze. Each takes `caption_bytes` there."""
    if dataset.draws_too_many_captions:
        return (
            f"The run draws over {MOST_DRAWN_CAPTIONS:,} captions that vary, which is too many to cache. So the text "
            "encoders stay loaded, and run at each step."
        )
    if caption_bytes and (count := dataset.count_drawn_prompts()):
        return (
            f"The captions vary from step to step. Each of the {count:,} that this run will draw is cached, in up to "
            f"{decimal(count * caption_bytes)}. With data.cache: false, the text encoders stay loaded instead."
        )
    return None


def notes_on(datasets: list[ImageDataset], family: Family) -> Iterator[str]:
    """Notes on the captions that are truncated, the clips that are cut, and the images that are much enlarged."""
    captions = sorted({caption for dataset in datasets for caption in dataset.written_captions()})
    longest: Any = max(family.encoders.values(), key=lambda encoder: encoder.length)
    if cut := [caption for caption in captions if longest.truncates(caption)]:
        fix = " (data.max_length)" if longest.length >= family.length > 0 else ""
        quoted = some_of((f'"{caption[:30]}..."' for caption in cut), 3)
        yield f"{len(cut):,} of {len(captions):,} captions are cut at {longest.length} tokens{fix}: {quoted}"
    views = [placement.view for dataset in datasets for placement in dataset.placements()]
    yield from _notes_on_clips(views)
    if small := dict.fromkeys(str(view.image.file) for view in views if view.crop.scale > MUCH_ENLARGED):
        yield (
            f"{len(small):,} of {len({view.image.path for view in views}):,} images are enlarged over {MUCH_ENLARGED} "
            f"times, which teaches blur (data.resolution): {some_of(small, 3)}"
        )


def _notes_on_clips(views: Iterable[View]) -> Iterator[str]:
    """Notes on what is left unused of the clips, on frames that are repeated, and on stills that may be thumbnails."""
    # A clip that trains at several lengths counts at its longest.
    files = {view.image.path: view for view in sorted(views, key=lambda view: view.frames)}.values()
    if not (clips := [view for view in files if view.image.is_clip]):
        return
    fps = clips[0].fps

    def share(some: Sized) -> str:
        return f"{len(some):,} of {len(clips):,} clips"

    def spare(clip: View) -> int:
        return frames_in(clip.image.seconds, fps) - clip.frames

    if unused := {clip.image.file: clip.image.seconds - clip.frames / fps for clip in clips if spare(clip) > 0}:
        most = (f"{file} ({unused[file]:,.1f} s)" for file in sorted(unused, key=lambda file: -unused[file]))
        yield (
            f"{share(unused)} are cut to a length of data.frames. Of "
            f"{sum(clip.image.seconds for clip in clips):,.1f} seconds, {sum(unused.values()):,.1f} are left unused, "
            f"at the ends of {some_of(most, 3)}."
        )
    if held := [f"{clip.image.file} ({clip.frames} frames)" for clip in clips if spare(clip) < 0]:
        yield f"{share(held)} are one frame short of their length, so their last is held: {some_of(held, 3)}."
    if slow := [clip.image for clip in clips if clip.image.fps < MUCH_SLOWER * fps and clip.frames > 1]:
        yield (
            f"{share(slow)} have under {fps:g} fps (data.fps), so frames are repeated, which teaches stutter: "
            f"{some_of((f'{image.file} ({image.fps:.3g} fps)' for image in slow), 3)}."
        )
    names = {clip.image.file.with_suffix("") for clip in clips}
    stills = (view.image.file for view in files if not view.image.is_clip)
    if twins := [str(file) for file in stills if file.with_suffix("") in names]:
        yield f"These stills have a clip's name, and train too. Move them if they are thumbnails: {some_of(twins, 3)}."
