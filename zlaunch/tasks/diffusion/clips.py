"""A video family's clips: the lengths that the spec may ask for, and what the screen says of them."""

from collections.abc import Iterable, Iterator, Sized

from zlaunch.data.images import musubi
from zlaunch.data.images.clips import ClipLengths, frames_in
from zlaunch.errors import UsageError, some_of
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import View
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
    lengths = spec.data.lengths or musubi.target_frames(spec.data.places) or family.default_frames
    for count in lengths:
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
    return ClipLengths(tuple(lengths), family.fps)


def clips_and_stills(seconds: list[float], fps: float) -> str:
    """Counts the files of these lengths, as in "3 clips at 16 fps and 1 still"."""
    stills = seconds.count(0)
    clips = len(seconds) - stills
    parts = [f"{clips:,} clip{'s' if clips > 1 else ''} at {fps:g} fps"] if clips else []
    parts += [f"{stills:,} still{'s' if stills > 1 else ''}"] if stills else []
    return " and ".join(parts)


def notes_on_clips(views: Iterable[View]) -> Iterator[str]:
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
