"""The images of a kohya dataset config, each with its subset's captions, repeats and options."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from zlaunch.data.batches import shuffled
from zlaunch.data.images import musubi
from zlaunch.data.images.catalog import CAPTION_SUFFIXES, LONG_CAPTION, MAX_CAPTION_CHARACTERS, FoundImage, find_file
from zlaunch.data.images.clips import CLIP_SUFFIXES, can_train
from zlaunch.data.images.controls import UNUSED, control_in, numbered_controls, stem_of
from zlaunch.data.images.decode import SUFFIXES, BadImage, is_image
from zlaunch.data.images.kohya import CONDITIONING, OPTIONS, MusubiKeys, Subset, SubsetKeys, read_config
from zlaunch.data.images.masks import MaskFinder, MaskNames, for_class_images
from zlaunch.data.images.musubi import CONTROL_DIRECTORY
from zlaunch.data.images.options import SPEC_OPTIONS, squares
from zlaunch.data.images.partners import PartnerFolder
from zlaunch.data.images.skipped import Skipped
from zlaunch.data.sources import list_folder
from zlaunch.errors import UsageError, in_one_line, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec, paths
from zlaunch.spec.schema import ALPHA, DatasetSpec


class ConfigImages:
    """Lists them when it is made. The `left_out` folders hold other data."""

    def __init__(
        self,
        file: Path,
        spec: Spec,
        entry: DatasetSpec,
        left_out: Collection[Path],
        progress: Progress,
        reads_clips: bool,
    ) -> None:
        self.train: list[FoundImage] = []
        self.validation: list[FoundImage] = []
        self.class_images: list[FoundImage] = []
        self.skipped = Skipped(reads_clips)
        self._reads_clips = reads_clips
        self._masks = entry.masks or False
        self._reads_controls = CONDITIONING in (entry.control or ())
        self._reads_numbered_controls = CONTROL_DIRECTORY in (entry.control or ())
        self._mask_finder = MaskFinder()
        self._cut: dict[str, None] = {}  # the images whose captions have further lines

        subsets = list(_used(read_config(file), progress))
        self._left_out = [*left_out, *filter(None, (subset.place(subset.keys.folder_key) for subset in subsets))]
        self._left_out += filter(None, (self._conditioning_folder(subset) for subset in subsets))
        self.skipped.read(file)
        for subset in subsets:
            self._check_clips(subset, spec.data.lengths)
            self._add(subset, spec.train.seed)
        if self._cut:
            progress.note(
                f"As in kohya, only a caption's first line trains. These have more: {some_of(self._cut, 3)}. "
                "With enable_wildcard, one of the lines is picked each time."
            )
        for note in _notes_on_the_spec(file, [subset.keys for subset in subsets], spec):
            progress.note(note)
        for note in musubi.differences(file, [one.keys for one in subsets if isinstance(one.keys, MusubiKeys)]):
            progress.note(note)

    def _check_clips(self, subset: Subset, lengths: list[int]) -> None:
        keys = subset.keys
        if not (isinstance(keys, MusubiKeys) and keys.has_clips):
            return
        if not self._reads_clips:
            raise UsageError(f"{subset.where} has clips, which need a video model as model.path.")
        if lengths and lengths[0] > keys.lengths[-1]:
            raise UsageError(
                f"{subset.where} takes at most {keys.lengths[-1]} frames of a clip, which is fewer than any of "
                "data.frames. Change its target_frames, or remove data.frames."
            )

    def _add_numbered_controls(self, images: list[FoundImage], subset: Subset) -> None:
        if place := subset.place(CONTROL_DIRECTORY):
            listing = list_folder(place, ())
            by_stem = numbered_controls(images, (file for file in listing.files if file.parent == place))
            self.skipped.listed(listing, UNUSED)
            for found in images:
                files = by_stem[stem_of(found)]
                found.control_cells[CONTROL_DIRECTORY] = [FoundImage(str(file), file) for file in files]
                if not files or found.content in files:
                    found.problem = found.problem or f"{place} has no control of its name"
        self.skipped.read(*(file for found in images for file in found.control_files))
        if not self._reads_numbered_controls and any(found.control_cells for found in images):
            raise UsageError(f"{subset.where} has controls. To train with them, set data.control: {CONTROL_DIRECTORY}.")

    def _can_train(self, file: Path, keys: SubsetKeys) -> bool:
        """A dataset of musubi-tuner takes either the clips or the stills of its folder."""
        if isinstance(keys, MusubiKeys):
            return file.suffix.lower() in CLIP_SUFFIXES if keys.has_clips else is_image(file)
        return can_train(file, self._reads_clips)

    def _conditioning_folder(self, subset: Subset) -> Path | None:
        if subset.keys.conditioning_data_dir and not (self._masks is True or self._reads_controls):
            raise UsageError(
                f"{subset.where}: conditioning_data_dir holds masks or a ControlNet's inputs. For masks, set "
                f"data.masks: true, as kohya needs --masked_loss. For inputs, set data.control: {CONDITIONING}."
            )
        return subset.place(CONDITIONING)

    def _add_controls(self, images: list[FoundImage], place: Path) -> None:
        folder = PartnerFolder(str(place), "control")
        for found in images:
            try:
                found.control_cells[CONDITIONING] = [control_in(folder, found)]
            except BadImage as error:
                found.problem = found.problem or str(error)
        self.skipped.listed(folder.listing, UNUSED)
        self.skipped.read(*folder.users)

    def _add(self, subset: Subset, seed: int) -> None:
        keys = subset.keys
        folder = subset.place(keys.folder_key)
        files = []
        if folder:
            listing = list_folder(folder, self._left_out)
            reason = "images that no subset lists; kohya reads no subfolders"
            if isinstance(keys, MusubiKeys):
                reason = "files that no dataset lists; each takes either the stills or the videos of one folder"
            self.skipped.listed(listing, reason)
            files = [file for file in listing.files if file.parent == folder and self._can_train(file, keys)]
        if metadata := subset.place(keys.table_key):
            self.skipped.read(metadata)
            images = list(self._in_metadata(metadata, folder or metadata.parent, keys))
        else:
            images = list(self._in_folder(files, folder or Path(), keys))
        if not images:
            what = keys.table_key if metadata else f"{keys.folder_key}, whose subfolders are not read"
            raise UsageError(f"{subset.where} has no images. Check its {what}.")

        if isinstance(keys, MusubiKeys):
            self._add_numbered_controls(images, subset)
        masks = for_class_images(self._masks) if keys.is_reg else self._masks
        conditioning = self._conditioning_folder(subset)
        if conditioning and self._reads_controls:
            self._add_controls(images, conditioning)
        elif conditioning:
            masks = str(conditioning)
        masks = ALPHA if keys.alpha_mask else masks
        options = keys.options
        for found in images:
            found.repeats = keys.num_repeats
            found.options = options
            found.is_class = keys.is_reg
            found.affixes = keys.caption_prefix, keys.caption_suffix
            found.fallback = ("class_tokens", keys.class_tokens) if keys.class_tokens.strip() else None
            self._mask_finder.attach(found, masks)
            self.skipped.read(found.content, found.mask)
        if keys.is_reg:
            self.class_images += images
            return
        count = _held_out(keys.validation_split, len(images))
        held_out = set(shuffled(len(images), seed if keys.validation_seed is None else keys.validation_seed)[:count])
        for at, found in enumerate(images):
            (self.validation if at in held_out else self.train).append(found)

    def _in_folder(self, files: list[Path], folder: Path, keys: SubsetKeys) -> Iterator[FoundImage]:
        ending = keys.caption_extension
        suffixes = (ending if "." in ending else f".{ending}",) if ending else CAPTION_SUFFIXES
        mask_names = MaskNames(files, folder)
        for file in files:
            found = FoundImage(str(file), file)
            text, sidecars = found.sidecar_text(file, suffixes)
            self.skipped.read(*sidecars)
            if mask_names.includes(file, bool(text.strip() or found.problem)):
                self.skipped.mask(file)
            else:
                self._caption(found, text, "", keys)
                yield found

    def _in_metadata(self, metadata: Path, folder: Path, keys: SubsetKeys) -> Iterator[FoundImage]:
        suffixes = CLIP_SUFFIXES + SUFFIXES if self._reads_clips else SUFFIXES
        for name, values in _metadata_rows(metadata):
            path = _named(name, folder, keys)
            # Older files name their images without the extension.
            file = find_file(path) or find_file(*(Path(f"{path}{suffix}") for suffix in suffixes))
            found = FoundImage(f"{metadata} ({name[:200]})", file or path)
            if isinstance(keys, MusubiKeys) and (names := musubi.controls_of_row(values)):
                found.control_cells[CONTROL_DIRECTORY] = [FoundImage(one, _named(one, folder, keys)) for one in names]
            caption, tags = (values.get(key) or "" for key in ("caption", "tags"))
            if isinstance(caption, str) and isinstance(tags, str):
                self._caption(found, caption, tags, keys)
            else:
                found.problem = "its caption or its tags are not text"
            yield found

    def _caption(self, found: FoundImage, text: str, tags: str, keys: SubsetKeys) -> None:
        separator = keys.caption_separator or ","
        if len(text) > MAX_CAPTION_CHARACTERS:
            found.problem = LONG_CAPTION
        lines = _lines(text)
        if isinstance(keys, MusubiKeys):
            lines = [" ".join(lines)]
        if len(lines) > 1 and not keys.enable_wildcard:
            self._cut[found.where] = None
            del lines[1:]
        for line in lines or [""]:
            found.add_caption(separator.join([*filter(None, [line]), *_lines(tags)]))


def _named(name: str, folder: Path, keys: SubsetKeys) -> Path:
    """The file that a table names. musubi-tuner's paths start in the working directory."""
    path = Path(name.replace("\\", "/"))
    return path if isinstance(keys, MusubiKeys) and not paths.exists(str(folder / path)) else folder / path


def _used(subsets: list[Subset], progress: Progress) -> Iterator[Subset]:
    seen = set()
    for subset in subsets:
        source = subset.dataset, subset.keys.metadata_file or subset.keys.image_dir
        if subset.keys.num_repeats and source not in seen:
            seen.add(source)
            yield subset
        else:
            why = "its dataset lists it twice" if subset.keys.num_repeats else "its num_repeats is 0"
            progress.note(f"As in kohya, {subset.where} is left out, since {why}.")


def _held_out(share: float, images: int) -> int:
    """How many of a subset's images validate. Any share but all or none leaves an image on each side."""
    return int(share * images) if share in (0, 1) else min(images - 1, max(1, round(share * images)))


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _metadata_rows(file: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each image's name and values. The JSON form maps one to the other, and a JSON line has `image_path`."""
    try:
        text = file.read_text("utf-8-sig")
        if file.suffix.lower() == ".jsonl":
            rows = [(row.get("video_path") or row["image_path"], row) for row in map(json.loads, _lines(text))]
        else:
            rows = list(json.loads(text).items())
        if all(isinstance(name, str) and isinstance(values, dict) for name, values in rows):
            return rows
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{file} can't be read as a metadata_file ({in_one_line(error)}). Fix it.") from None
    except (KeyError, TypeError, AttributeError):
        pass
    raise UsageError(
        f'{file} is no metadata_file. That is {{"a.png": {{"caption": ...}}}}, or in .jsonl, lines of '
        '{"image_path": ..., "caption": ...}.'
    )


def _notes_on_the_spec(file: Path, subsets: list[SubsetKeys], spec: Spec) -> Iterator[str]:
    """Says which of the two decides, where the config and the spec differ."""
    data = spec.data
    ours = {name: getattr(data, name) for name in data.model_fields_set & set(SPEC_OPTIONS)}
    overruled = [
        f"{key} in place of data.{name}"
        for key, name in OPTIONS.items()
        if name in ours and any(keys.options.get(name, ours[name]) != ours[name] for keys in subsets)
    ]
    sizes = squares(data.resolutions)
    if sizes and not any(keys.options.get("resolutions", sizes) == sizes for keys in subsets):
        overruled.append("resolution in place of data.resolution")
    if overruled:
        yield f"Where {file} sets a key, that holds: {', '.join(overruled)}."
    if others := sorted({keys.batch_size for keys in subsets if keys.batch_size} - {spec.train.batch_size}):
        yield (
            f"The batch_size of {file} ({some_of(map(str, others))}) is not used. A step has train.batch_size images, "
            f"now {spec.train.batch_size}, over all GPUs."
        )
