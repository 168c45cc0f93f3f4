"""Images in folders, and the caption files beside them."""

from collections.abc import Collection
from pathlib import Path

from zlaunch.data.images.decode import SUFFIXES
from zlaunch.data.images.found import MAX_CAPTION_CHARACTERS, Found
from zlaunch.data.images.names import find_file

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.json", "metadata.parquet")
CAPTION_SUFFIXES = (".txt", ".caption")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def folders_between(top: Path, file: Path) -> tuple[str, ...]:
    return file.parent.relative_to(top).parts if file.is_relative_to(top) else ()


def read_sidecars(found: Found, image: Path, suffixes: Collection[str]) -> list[Path]:
    """Captions `found` from a.txt or a.png.txt beside a.png, and returns the files that it read."""
    names = [image.with_name(stem + suffix) for suffix in suffixes for stem in (image.stem, image.name)]
    files = [file for file in map(find_file, names) if file]
    for file in files:
        try:
            with file.open(encoding="utf-8-sig") as text:
                found.add_caption(text.read(MAX_CAPTION_CHARACTERS + 1))
        except UnicodeDecodeError:
            found.problem = f"{file.name} is not UTF-8 text; save it with that encoding"
        except OSError as error:
            found.problem = f"{file.name} can't be read ({error.strerror})"
    if len(set(found.captions)) > 1:
        found.problem = f"{' and '.join(file.name for file in files)} give it different captions; keep one"
    del found.captions[1:]
    return files
