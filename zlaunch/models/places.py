"""Where a pipeline's part comes from: a file or a folder, on this machine or in a repository of the hub."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from zlaunch.errors import UsageError, some_of
from zlaunch.models.download import fetch_side_files, fetch_weights, listed_files
from zlaunch.progress import Progress
from zlaunch.spec.paths import exists, hub_commit, is_hub_id
from zlaunch.spec.schema import ModelSpec
from zlaunch.tensors.reader import PICKLE_SUFFIXES, index_name

_USUAL_VARIANTS = ("fp16", "bf16")  # A pipeline is often downloaded in one of these alone.


class Place(NamedTuple):
    """The file or subfolder `inner` of a `folder`, which is the snapshot of `repository` if there is one."""

    folder: str
    inner: str = "."
    repository: str | None = None
    is_file: bool = False
    variant: str | None = None

    @classmethod
    def of(cls, path: str, folder: Path) -> "Place":
        """The whole of the model at `path`, whose side files are in `folder`."""
        return cls(str(folder), repository=path if hub_commit(path, folder) else None)

    @classmethod
    def of_file(cls, path: Path) -> "Place":
        # The file itself may be a link to a blob of the hub's cache, whose name says nothing.
        return cls(str(path.parent.resolve()), path.name, is_file=True)

    @property
    def path(self) -> Path:
        return Path(self.folder, self.inner)

    @property
    def model(self) -> ModelSpec:
        commit = Path(self.folder).name if self.repository else None
        return ModelSpec(path=self.repository or self.folder, revision=commit)

    @property
    def pinned(self) -> str:
        """As `model.parts` would name it, from any directory and at any later time."""
        return str(
            PurePosixPath(f"{self.repository}@{self.model.revision}", self.inner) if self.repository else self.path
        )

    def __str__(self) -> str:
        return str(PurePosixPath(self.repository or self.folder, self.inner))

    def files(self) -> list[str]:
        """The names of the files in this folder, whether they have been downloaded or not."""
        if not self.repository:
            return [file.name for file in self.path.glob("*")]
        listed = map(PurePosixPath, listed_files(self.repository, Path(self.folder)))
        return [file.name for file in listed if file.parent == PurePosixPath(self.inner)]

    def in_variant(self, wanted: str | None, names: tuple[str, ...]) -> "Place":
        """With the variant to read: the `wanted` one if it is there, or else the plain files, or else 16-bit ones."""
        files = set(self.files())
        for variant in [*([wanted] if wanted else ()), None, *_USUAL_VARIANTS]:
            place = self._replace(variant=variant)
            if any(files & {name, index_name(name)} for name in place.weight_names(names)):
                return place
        return self

    def weight_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """The names that its weights may have, given the `names` of a plain folder's."""
        plain = names[:2]
        return tuple(name.replace(".", f".{self.variant}.") for name in plain) if self.variant else plain

    def fetch(self, names: tuple[str, ...], progress: Progress) -> None:
        if self.repository:
            inner = PurePosixPath(self.inner)
            wanted = {str(inner.parent): (inner.name,)} if self.is_file else {self.inner: self.weight_names(names)}
            fetch_weights(self.model, Path(self.folder), progress, wanted)


def find_part(given: str, part: str, marker: str, side_files: Iterable[str]) -> Place:
    """The place of a part, in what `model.parts` gives for it. A folder of that part has a file named `marker`."""
    if exists(given):
        if Path(given).is_file():
            return Place.of_file(Path(given))
        whole = Place(str(Path(given).resolve()))
    elif found := _on_the_hub(given):
        repository, revision, inner = found
        folders = (PurePosixPath(inner), PurePosixPath(inner, part))
        patterns = tuple(str(folder / name) for folder in folders for name in (marker, *side_files))
        snapshot = fetch_side_files(ModelSpec(path=repository, revision=revision), (marker, *patterns))
        snapshot.mkdir(parents=True, exist_ok=True)  # A repository of single files has none of these.
        whole = Place(str(snapshot), inner, repository)
        if inner in listed_files(repository, snapshot):
            return whole._replace(is_file=True)
    else:
        raise UsageError(f"there is no {given}. Give a file, a folder or a hub id.")
    for place in (whole._replace(inner=str(PurePosixPath(whole.inner, part))), whole):
        if (place.path / marker).is_file():
            return place
    single = [name for name in whole.files() if re.search(r"\.(safetensors|sft|ckpt)$", name)]
    fix = f"Name one of its files: {some_of(single)}." if single else f"Give a single file, or a folder of the {part}."
    raise UsageError(f"{whole} has no {marker} or {part}/{marker}. {fix}")


def _on_the_hub(given: str) -> tuple[str, str | None, str] | None:
    """The repository, the revision and the path within it, if this is spelt as `org/name[@revision][/path]`."""
    found = re.fullmatch(r"([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", given)
    if not found or not is_hub_id(found[1]) or found[1].lower().endswith((*PICKLE_SUFFIXES, ".sft", ".gguf")):
        return None
    inner = PurePosixPath(found[3] or ".")
    return None if inner.is_absolute() or ".." in inner.parts else (found[1], found[2], str(inner))
