"""A video family's clips: the lengths that the spec may ask for, and what the screen says of them."""

from collections.abc import Iterable, Iterator

from zlaunch.data.images.catalog import ImageRecord
from zlaunch.data.images.clips import ClipLengths
from zlaunch.errors import UsageError, some_of
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.family import Family

MUCH_SLOWER = 0.95  # the share of data.fps below which a clip is noted as stuttering


def checked_clip_lengths(spec: Spec, family: Family) -> ClipLengths | None:
    """The lengths at which clips train, or None for a family of images, which reads no clips."""
    if not family.is_video:
        for key, value in {"data.frames": spec.data.frames, "data.fps": spec.data.fps}.items():
            if value:
                raise UsageError(f"{family.name} is no video model, and trains on stills. Remove it.", key)
        return None
    stride = family.frame_stride
    for count in family.clip_lengths.frames:
        if count > family.most_frames:
            raise UsageError(f"this model has positions for {family.most_frames} frames. Lower {count}.", "data.frames")
        if (count - 1) % stride:
            raise UsageError(
                f"{family.name} needs a multiple of {stride} frames, and one more. "
                f"Change {count} to {family.nearest_frames(count)}.",
                "data.frames",
            )
    if spec.data.generates_class_images:
        raise UsageError(
            f"{family.name} is a video model, and draws no class images. Give stills or clips as data.prior.path.",
            "data.prior",
        )
    return family.clip_lengths


def clips_and_stills(seconds: list[float], fps: float) -> str:
    """Counts the files of these lengths, as in "3 clips at 16 fps and 1 still"."""
    stills = seconds.count(0)
    clips = len(seconds) - stills
    parts = [f"{clips:,} clip{'s' if clips > 1 else ''} at {fps:g} fps"] if clips else []
    parts += [f"{stills:,} still{'s' if stills > 1 else ''}"] if stills else []
    return " and ".join(parts)


def notes_on_clips(images: Iterable[ImageRecord], family: Family) -> Iterator[str]:
    """Notes on what is left unused of the clips, on frames that are repeated, and on stills that may be thumbnails."""
    # A clip that trains at several lengths counts at its longest.
    files = {image.path: image for image in sorted(images, key=family.frames_of)}.values()
    if not (clips := [image for image in files if image.is_clip]):
        return
    lengths = family.clip_lengths
    cut = [clip for clip in clips if lengths.frames_in(clip.seconds) > family.frames_of(clip)]
    if unused := {clip.file: clip.seconds - family.frames_of(clip) / lengths.fps for clip in cut}:
        most = (f"{file} ({unused[file]:,.1f} s)" for file in sorted(unused, key=lambda file: -unused[file]))
        yield (
            f"{len(cut):,} of {len(clips):,} clips are cut to a length of data.frames, the longest of which is "
            f"{lengths.frames[-1] / lengths.fps:.1f} seconds. Of {sum(clip.seconds for clip in clips):,.1f} seconds, "
            f"{sum(unused.values()):,.1f} are left unused, at the ends of {some_of(most, 3)}."
        )
    if slow := [clip for clip in clips if clip.fps < MUCH_SLOWER * lengths.fps and family.frames_of(clip) > 1]:
        yield (
            f"{len(slow):,} of {len(clips):,} clips have under {lengths.fps:g} fps (data.fps), so frames are repeated, "
            f"which teaches stutter: {some_of((f'{clip.file} ({clip.fps:.3g} fps)' for clip in slow), 3)}."
        )
    names = {clip.file.with_suffix("") for clip in clips}
    if twins := [str(image.file) for image in files if not image.is_clip and image.file.with_suffix("") in names]:
        yield f"These stills have a clip's name, and train too. Move them if they are thumbnails: {some_of(twins, 3)}."
