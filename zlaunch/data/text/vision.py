"""A chat's images: their files, the tokens that they take up, and the tensors that the model reads them from."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from os.path import commonprefix
from pathlib import Path
from typing import Any

from PIL import Image
from transformers.utils.chat_template_utils import render_jinja_template

from zlaunch.data.images.catalog import cached_image, find_file
from zlaunch.data.images.decode import MAX_BYTES, BadImage, decode
from zlaunch.data.text.rows import IMAGE, BadRow, Row, decoded, is_empty

_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
MAY_MERGE = 2  # This many tokens after an image may be split differently once the processor has expanded it.


class Vision:
    """A model's processor, and the chat template that goes with it."""

    def __init__(self, processor: Any, template: str) -> None:
        self.processor = processor
        self.template = template
        self.token = str(processor.image_token)
        self._token_id = processor.tokenizer.convert_tokens_to_ids(self.token)
        self._takes_parts = self._renders_parts()
        self._expanded = lru_cache(1)(self._processed_tokens)  # The two sides of a pair have the same prompt.

    def inputs(self, texts: list[str], images: list[list[Image.Image]], **options: Any) -> dict[str, Any]:
        """The processor's tensors for rows that all have images, by default padded on the right."""
        usual = {"padding": True, "padding_side": "right", "add_special_tokens": self.adds_special_tokens(texts[0])}
        return dict(self.processor(text=texts, images=images, return_tensors="pt", **usual | options))

    def adds_special_tokens(self, text: str) -> bool:
        """Whether this chat gets the BOS, which the stock processor adds and a tokenizer alone does not."""
        bos = self.processor.tokenizer.bos_token
        return not (bos and text.startswith(bos))

    @cached_property
    def stand_in(self) -> dict[str, Any]:
        """The inputs of a row with one small white image. Some models take a black one for padding, and skip it."""
        whole = {name: False for name in _TILING if getattr(self.processor.image_processor, name, False)}
        return self.inputs([self.token], [[Image.new("RGB", (56, 56), "white")]], **whole)

    def expand(
        self, text: str, files: list[str], tokens: list[int], trained: list[bool]
    ) -> tuple[list[int], list[bool], int]:
        """Expands each image's one token as the processor does. Returns the tokens, their mask and the images' end."""
        places = [at for at, token in enumerate(tokens) if token == self._token_id]
        if len(places) != len(files):
            raise BadRow(
                f"the chat template gives it {len(places)} of {self.token}, and it has {len(files)} images. "
                "Fix the row, or model.chat_template."
            )
        if not files:
            return tokens, trained, 0
        try:
            expanded = self._expanded(text, *files)
        except ValueError as error:
            raise BadRow(f"the model's processor refuses it ({error}).") from error

        marks = [False] * len(expanded)
        within = _searchable(expanded)
        found = 0
        for start, end in zip([0, *(at + 1 for at in places)], [*places, len(tokens)], strict=True):
            if answers := [at for at in range(start, end) if trained[at]]:
                start, end = min(start + MAY_MERGE, answers[0]), answers[-1] + 1
                found = within.find(_searchable(tokens[start:end]), found)
                if found < 0:
                    raise BadRow("the model's processor rewrites its answer, so that can't be found to train on.")
                marks[found : found + end - start] = trained[start:end]
                found += end - start
        return expanded, marks, len(expanded) - len(commonprefix([expanded[::-1], tokens[: places[-1] : -1]]))

    def content_of(self, text: str) -> str | list[dict[str, str]]:
        """A turn's text and images, as the template takes them."""
        if not self._takes_parts:
            return text.replace(IMAGE, self.token)
        parts = [part for piece in text.split(IMAGE) for part in ({"type": "image"}, {"type": "text", "text": piece})]
        return [part for part in parts[1:] if part.get("text") != "" or not text]

    def _processed_tokens(self, text: str, *files: str) -> list[int]:
        return self.inputs([text], [[open_image(file) for file in files]])["input_ids"][0].tolist()

    def _renders_parts(self) -> bool:
        """Whether the template renders images. If it takes text alone, the image's token goes into the text."""
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}
        variables = self.processor.tokenizer.special_tokens_map
        try:
            return self.token in render_jinja_template([[turn]], chat_template=self.template, **variables)[0][0]
        except Exception:  # A template can raise anything.
            return False


def with_image_files(row: Row, folder: Path | None) -> Row:
    """The row with `images` as a list of absolute paths. `folder` is that of the row's file, if it has one."""
    cells: Any = next((row[name] for name in ("images", "image") if not is_empty(row.get(name))), [])
    cells = decoded(cells, "images") if isinstance(cells, str) and cells.startswith(('["', "['")) else cells
    files = [str(_file(cell, folder)) for cell in (cells if isinstance(cells, list) else [cells])]
    return {name: value for name, value in row.items() if name != "image"} | {"images": files}


def open_image(file: str) -> Image.Image:
    try:
        return decode(Path(file).read_bytes())
    except (BadImage, OSError) as error:
        raise BadRow(f"{file} can't be read: {error}.") from error


def _file(cell: Any, folder: Path | None) -> Path:
    if isinstance(cell, dict):  # how `datasets` stores an image
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cached_image(cell)
    if not isinstance(cell, str) or "://" in cell or folder is None:
        raise BadRow(f"{str(cell)[:60]!r} is no image, nor the name of a file beside a data file. Download it.")
    name = cell.strip().replace("\\", "/")
    if not (path := find_file(folder / name, Path(name))):
        raise BadRow(f"there is no image {name[:200]}, from {folder} or from the working directory.")
    if path.stat().st_size > MAX_BYTES:
        raise BadRow(f"{path} has over {MAX_BYTES // 10**9} GB. Scale it down.")
    return path.resolve()


def _searchable(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
