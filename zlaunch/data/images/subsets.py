"""The images of a kohya dataset config, each with its subset's captions, repeats and options."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from zlaunch.data.batches import shuffled
from zlaunch.data.images.catalog import CAPTION_SUFFIXES, LONG_CAPTION, MAX_CAPTION_CHARACTERS, FoundImage, find_file
from zlaunch.data.images.clips import CLIP_SUFFIXES, can_train
from zlaunch.data.images.controls import UNUSED, control_in
from zlaunch.data.images.decode import SUFFIXES, BadImage
from zlaunch.data.images.kohya import OPTIONS, Subset, SubsetKeys, read_config
from zlaunch.data.images.masks import MaskFinder, MaskNames, for_class_images
from zlaunch.data.images.options import SPEC_OPTIONS, squares
from zlaunch.data.images.partners import PartnerFolder
from zlaunch.data.images.skipped import Skipped
from zlaunch.data.sources import list_folder
from zlaunch.errors import UsageError, in_one_line, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import ALPHA, DatasetSpec

CONDITIONING = "conditioning_data_dir"  # `data.control` takes this key of the subsets as it takes a column.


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
        self._mask_finder = MaskFinder()
        self._cut: dict[str, None] = {}  # the images whose captions have further lines

        subsets = list(_used(read_config(file), progress))
        self._left_out = [*left_out, *filter(None, (subset.place("image_dir") for subset in subsets))]
        self._left_out += filter(None, (self._conditioning_folder(subset) for subset in subsets))
        self.skipped.read(file)
        for subset in subsets:
            self._add(subset, spec.train.seed)
        if self._cut:
            progress.note(
                f"As in kohya, only a caption's first line trains. These have more: {some_of(self._cut, 3)}. "
                "With enable_wildcard, one of the lines is picked each time."
            )
        for note in _notes_on_the_spec(file, [subset.keys for subset in subsets], spec):
            progress.note(note)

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
        folder = subset.place("image_dir")
        files = []
        if folder:
            listing = list_folder(folder, self._left_out)
            self.skipped.listed(listing, "images that no subset lists; kohya reads no subfolders")
            files = [file for file in listing.files if file.parent == folder and can_train(file, self._reads_clips)]
        if metadata := subset.place("metadata_file"):
            self.skipped.read(metadata)
            images = list(self._in_metadata(metadata, folder or metadata.parent, keys))
        else:
            images = list(self._in_folder(files, folder or Path(), keys))
        if not images:
            what = "metadata_file" if metadata else "image_dir, whose subfolders are not read"
            raise UsageError(f"{subset.where} has no images. Check its {what}.")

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
            path = folder / name.replace("\\", "/")
            # Older files name their images without the extension.
            file = find_file(path) or find_file(*(Path(f"{path}{suffix}") for suffix in suffixes))
            found = FoundImage(f"{metadata} ({name[:200]})", file or path)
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
        if len(lines) > 1 and not keys.enable_wildcard:
            self._cut[found.where] = None
            del lines[1:]
        for line in lines or [""]:
            found.add_caption(separator.join([*filter(None, [line]), *_lines(tags)]))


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
            rows = [(row["image_path"], row) for row in map(json.loads, _lines(text))]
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
