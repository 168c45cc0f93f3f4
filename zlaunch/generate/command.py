"""The ways to ask a result: one prompt, a file of them, or a chat. Only answers go to stdout, so they can be piped."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from zlaunch.data.readers import read_file
from zlaunch.data.readers.files import Header, folded
from zlaunch.data.text.rows import BadRow, Turn, is_empty, text_of
from zlaunch.errors import UsageError
from zlaunch.generate.result import LoadableResult, loadable_result
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.run.folder import first_free
from zlaunch.spec import paths
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import plural, printable

if TYPE_CHECKING:
    from zlaunch.generate.text import TextGenerator
    from zlaunch.tasks.language.generation import Prompt

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_MAY_BE_DISTILLED = "This model may be a distilled one, such as a Turbo. If so, give --steps and --guidance."
_PROMPT_COLUMNS = ("prompt", "text")  # A .txt file's lines come as `text`.
_UNREAD_COLUMNS = ("text_pair", "image", "images")  # Without them, an answer would be to another question.
_IMAGE_COLUMNS = ("negative", "negative_prompt", "size")
_SIZE = re.compile(r"\s*([1-9][0-9]{0,3})\s*[xX*\u00d7]\s*([1-9][0-9]{0,3})\s*")
_HEADER = Header(lambda names: any(folded(name) in _PROMPT_COLUMNS for name in names), "Name one `prompt`.", True)


@dataclass(frozen=True)
class Request:
    """The command's arguments. With neither `prompt` nor `prompts`, it is a chat."""

    prompt: str | None
    prompts: Path | None
    system: str | None
    image: Path | None
    out: Path | None
    seed: int
    steps: int | None
    guidance: float | None
    max_new_tokens: int
    negative: str | None = None
    size: str | None = None


class _Asked(NamedTuple):
    prompt: str
    system: str | None
    where: str = ""  # in the file of prompts
    cells: Mapping[str, Any] = {}  # all of its row


def run_sample(path: Path, request: Request, options: ExportOptions, out: TextIO, notes: TextIO) -> None:
    asked = _asked(request)
    with _progress_on(notes) as progress:
        progress.stage(f"Checking {path}")
        result = loadable_result(path)
    if options.base and result.kind in ("model", "pipeline"):
        raise UsageError(f"{result.folder} is a whole {result.kind}, and needs no base. Remove --base.")
    (_draw if result.is_diffusion else _answer)(result, asked, request, options, out, notes)


def _asked(request: Request) -> list[_Asked]:
    if not request.prompts:
        return [] if request.prompt is None else [_Asked(request.prompt, request.system)]
    if not paths.exists(str(request.prompts)) or not request.prompts.is_file():
        raise UsageError(f"--prompts: there is no file {request.prompts}.")
    asked = []
    for where, row in read_file(request.prompts, _HEADER):
        cells = {folded(name): value for name, value in row.items()} if isinstance(row, dict) else {}
        try:
            prompt, text, system = (text_of(cells.get(name), name) for name in (*_PROMPT_COLUMNS, "system"))
        except BadRow as error:
            raise UsageError(f"{where}: {error}") from None
        if not (prompt or text).strip():
            raise UsageError(f"{where}: this row has no `prompt`. Add one.")
        if unread := [name for name in _UNREAD_COLUMNS if not is_empty(cells.get(name))]:
            raise UsageError(f"{where}: --prompts can't pass on `{unread[0]}`. Give the file to `zlaunch eval`.")
        asked.append(_Asked(prompt or text, system or request.system, where, cells))
    if not asked:
        raise UsageError(f"{request.prompts} has no prompts. Write one on each line.")
    return asked


def _draw(
    result: LoadableResult, asked: list[_Asked], request: Request, options: ExportOptions, out: TextIO, notes: TextIO
) -> None:
    from zlaunch.generate import images  # It imports diffusers.

    if request.image or request.system:
        raise UsageError(f"{result.folder} draws from text alone. Remove --{'image' if request.image else 'system'}.")
    if not asked:
        raise UsageError(f"{result.folder} draws images, and can't chat. Give a PROMPT or --prompts.")
    if request.out and len(asked) > 1:
        raise UsageError("--out names one image, and there are several prompts. Remove it, for sample-N.png.")
    if request.out and request.out.suffix.lower() not in _IMAGE_FORMATS:
        raise UsageError(f"--out is for an image here, so its name must end in one of {', '.join(_IMAGE_FORMATS)}.")
    settings = [_negative_and_size(one, request) for one in asked]
    with _progress_on(notes) as progress:
        pipeline = images.load_pipeline(result, options, progress, [size for _, size in settings if size])
    for one, (negative, size) in zip(asked, settings, strict=True):
        with _progress_on(notes) as progress:
            progress.stage("Drawing")
            image = images.generate_image(
                pipeline, result, one.prompt, request.seed, request.steps, request.guidance, negative, size
            )
        file = request.out or first_free(lambda number: Path(f"sample-{number}.png"))
        with _writing(file), file.open("wb" if request.out else "xb") as opened:
            image.save(opened, _IMAGE_FORMATS[file.suffix.lower()])
        _say(str(file), out)
    if (not request.steps or request.guidance is None) and images.may_need_other_settings(pipeline, result, options):
        _say(_MAY_BE_DISTILLED, notes)


def _negative_and_size(asked: _Asked, request: Request) -> tuple[str | None, tuple[int, int] | None]:
    """A row's own, or else the command's."""
    try:
        negative, negative_prompt, own_size = (text_of(asked.cells.get(name), name) for name in _IMAGE_COLUMNS)
    except BadRow as error:
        raise UsageError(f"{asked.where}: {error}") from None
    size = own_size or request.size
    found = _SIZE.fullmatch(size or "")
    if size and not found:
        where = asked.where if own_size else "--size"
        raise UsageError(f"{where}: {size[:40]} is no size. Give the width and the height, such as 832x1216.")
    return negative or negative_prompt or request.negative, (int(found[1]), int(found[2])) if found else None


def _answer(
    result: LoadableResult, asked: list[_Asked], request: Request, options: ExportOptions, out: TextIO, notes: TextIO
) -> None:
    from zlaunch.generate.text import TextGenerator, open_prompt_image  # It imports datasets.

    if request.steps or request.guidance is not None:
        raise UsageError(f"{result.folder} draws no images. Remove --steps and --guidance.")
    if request.negative or request.size:
        raise UsageError(f"{result.folder} draws no images. Remove --negative and --size.")
    if request.out and not asked:
        raise UsageError("A chat writes no file. Remove --out, or give a PROMPT or --prompts.")
    image = open_prompt_image(request.image) if request.image else None
    with _progress_on(notes) as progress:
        generator = TextGenerator(result, options, progress)
        prompts = []
        for one in asked or [_Asked("Hi", request.system)]:  # A chat's options are tried before the weights load.
            try:
                prompts.append(generator.prompt(one.prompt, image, one.system))
            except UsageError as error:
                raise UsageError(f"{one.where}: {error}" if one.where else str(error)) from error
        progress.stage(f"Loading {result.folder}")
        model = generator.load()
        progress.stage("Answering")
        answers = generator.answers(model, prompts, request.max_new_tokens, progress) if asked else []
    if not asked:
        _chat(generator, model, image, request, out, notes)
        return
    _note_cut(generator, prompts, notes)
    text = answers[0]
    if request.prompts:
        rows = ({"prompt": one.prompt, "answer": answer} for one, answer in zip(asked, answers, strict=True))
        text = "\n".join(map(_json_line, rows))
    _say(text, out)
    if request.out:
        with _writing(request.out):
            request.out.write_text(f"{text}\n", encoding="utf-8")
    if not text.strip():
        _say("The model's answer is empty.", notes)


def _chat(generator: "TextGenerator", model: Any, image: Any, request: Request, out: TextIO, notes: TextIO) -> None:
    """Answers each line of stdin. An image goes with the first question that the model sees."""
    if sys.stdin.isatty():
        alone = "" if generator.as_chat else " This model takes no chat, so each is answered alone."
        _say(f"Type a message and press Enter. Ctrl-D ends it.{alone}", notes)
    history: list[Turn] = []
    for line in _lines(notes):
        ask = partial(generator.prompt, line, image, request.system)
        kept = history
        while kept and not generator.has_room(ask(kept), request.max_new_tokens):
            kept = kept[2:]
        if kept != history:
            _say("The chat has outgrown the model's context, so its oldest turns are left out.", notes)
        prompts = [ask(kept)]
        _note_cut(generator, prompts, notes)
        (answer,) = generator.answers(model, prompts, request.max_new_tokens, Progress())
        if not _say(answer, out):
            return
        if generator.as_chat:
            history = [*kept, Turn.saying("user", line), Turn.saying("assistant", answer)]


def _note_cut(generator: "TextGenerator", prompts: "list[Prompt]", notes: TextIO) -> None:
    if cut := sum(map(generator.may_be_cut, prompts)):
        _say(f"The model read only the first {generator.max_length:,} tokens of {plural(cut, 'prompt')}.", notes)


def _lines(notes: TextIO) -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=notes, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise UsageError(f"The input is not {sys.stdin.encoding} text. Save it as that.") from None
        if not line:
            return
        if line := line.lstrip("\ufeff").strip():
            yield line


def _json_line(values: dict[str, str]) -> str:
    """JSON that a terminal can show. `printable` has escapes of its own, which JSON lacks."""
    line = json.dumps(values, ensure_ascii=False)
    return line if printable(line) == line else json.dumps(values).replace("\x7f", "\\u007f")


def _say(text: str, stream: TextIO) -> bool:
    """Returns whether anything still reads the stream, which `| head` may have closed."""
    try:
        print(printable(text), file=stream, flush=True)
    except BrokenPipeError:
        return False
    return True


@contextmanager
def _progress_on(stream: TextIO) -> Iterator[Progress]:
    """A live bar on a terminal, which is gone before anything is printed."""
    with Screen(stream) as screen:
        yield screen if stream.isatty() else Progress()


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"can't write to {file} ({error.strerror}). Name another file with --out.") from error
