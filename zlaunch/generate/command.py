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

from PIL.Image import Image

from zlaunch.data.readers import read_file
from zlaunch.data.readers.files import Header, folded
from zlaunch.data.text.rows import BadRow, Turn, is_empty, text_of
from zlaunch.errors import UsageError
from zlaunch.generate.result import LoadableResult, loadable_result
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.run import video
from zlaunch.run.folder import first_free
from zlaunch.spec import paths
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import plural, printable

if TYPE_CHECKING:
    from zlaunch.generate.images import Drawing
    from zlaunch.generate.text import TextGenerator
    from zlaunch.tasks.language.generation import Prompt

_IMAGE_FORMATS = (".png", ".jpg", ".jpeg", ".webp")
_MAY_BE_DISTILLED = "This model may be a distilled one, such as a Turbo. If so, give --steps and --guidance."
_PROMPT_COLUMNS = ("prompt", "text")  # A .txt file's lines come as `text`.
_PICTURE_COLUMNS = ("image", "images")
_IMAGE_COLUMNS = ("negative", "negative_prompt", "size", "frames", "mask")
_SIZE = re.compile(r"\s*([1-9][0-9]{0,3})\s*[xX*\u00d7]\s*([1-9][0-9]{0,3})\s*")
_FRAMES = re.compile(r"\s*[1-9][0-9]{0,3}\s*")
MOST_FRAMES = 1025  # as in a spec
_HEADER = Header(lambda names: any(folded(name) in _PROMPT_COLUMNS for name in names), "Name one `prompt`.", True)


@dataclass(frozen=True)
class Request:
    """The command's arguments. With neither `prompt` nor `prompts`, it is a chat."""

    prompt: str | None
    prompts: Path | None
    system: str | None
    images: list[Path] | None
    out: Path | None
    seed: int
    steps: int | None
    guidance: float | None
    max_new_tokens: int
    negative: str | None = None
    size: str | None = None
    mask: Path | None = None
    frames: int | None = None
    answers: list[str] | None = None


class _Asked(NamedTuple):
    prompt: str
    system: str | None
    where: str = ""  # in the file of prompts
    cells: Mapping[str, Any] = {}  # all of its row


def run_sample(path: Path, request: Request, options: ExportOptions, out: TextIO, notes: TextIO) -> None:
    if request.prompts and not (paths.exists(str(request.prompts)) and request.prompts.is_file()):
        raise UsageError(f"--prompts: there is no file {request.prompts}.")
    with _progress_on(notes) as progress:
        progress.stage(f"Checking {path}")
        result = loadable_result(path)
    if options.base and result.kind in ("model", "pipeline"):
        raise UsageError(f"{result.folder} is a whole {result.kind}, and needs no base. Remove --base.")
    if result.scores:
        _score(result, request, options, out, notes)
    elif request.answers:
        raise UsageError(f"{result.folder} is no reward model, so it scores no answers. Remove --answer.")
    else:
        (_draw if result.is_diffusion else _answer)(result, _asked(request), request, options, out, notes)


def _asked(request: Request) -> list[_Asked]:
    if not request.prompts:
        return [] if request.prompt is None else [_Asked(request.prompt, request.system)]
    asked = []
    for where, row in read_file(request.prompts, _HEADER):
        cells = {folded(name): value for name, value in row.items()} if isinstance(row, dict) else {}
        try:
            prompt, text, system = (text_of(cells.get(name), name) for name in (*_PROMPT_COLUMNS, "system"))
        except BadRow as error:
            raise UsageError(f"{where}: {error}") from None
        if not (prompt or text).strip():
            raise UsageError(f"{where}: this row has no `prompt`. Add one.")
        asked.append(_Asked(prompt or text, system or request.system, where, cells))
    if not asked:
        raise UsageError(f"{request.prompts} has no prompts. Write one on each line.")
    return asked


def _draw(
    result: LoadableResult, asked: list[_Asked], request: Request, options: ExportOptions, out: TextIO, notes: TextIO
) -> None:
    from zlaunch.generate.images import Sampler  # It imports diffusers.

    if request.system:
        raise UsageError(f"{result.folder} draws, and takes no system message. Remove --system.")
    if not asked:
        raise UsageError(f"{result.folder} draws images, and can't chat. Give a PROMPT or --prompts.")
    if request.out and len(asked) > 1:
        raise UsageError("--out names one image, and there are several prompts. Remove it, for sample-N.png.")
    _refuse_columns(asked, ["text_pair"])
    drawings = []
    with _progress_on(notes) as progress:
        sampler = Sampler(result, options, progress)
        for one in asked:
            with _blaming(one):
                drawings.append(_drawing(one, request))
                sampler.check(drawings[-1])
        if request.out:
            _check_out(request.out, sampler.is_video(drawings[0]))
        pipeline = sampler.load()
    for drawing in drawings:
        with _progress_on(notes) as progress:
            progress.stage("Drawing")
            sample = sampler.draw(pipeline, drawing, request.seed, request.steps, request.guidance)
        _say(str(_saved(sample, request.out)), out)
    if sampler.trained_on_pairs and not all(drawing.pictures for drawing in drawings):
        _say("This result trained on pairs of pictures. Without --image, it draws from text alone.", notes)
    if (not request.steps or request.guidance is None) and sampler.may_need_other_settings():
        _say(_MAY_BE_DISTILLED, notes)


def _drawing(asked: _Asked, request: Request) -> "Drawing":
    """A row's own settings, or else the command's."""
    from zlaunch.generate.images import Drawing

    negative, negative_prompt, own_size, frames, mask = (text_of(asked.cells.get(one), one) for one in _IMAGE_COLUMNS)
    size = own_size or request.size
    found = _SIZE.fullmatch(size or "")
    if size and not found:
        raise UsageError(f"{size[:40]} is no size. Give the width and the height, such as 832x1216.")
    if frames and not (_FRAMES.fullmatch(frames) and int(frames) <= MOST_FRAMES):
        raise UsageError(f"{frames[:40]} is no number of frames. Give one from 1 to {MOST_FRAMES}.")
    cell: object = next((asked.cells[name] for name in _PICTURE_COLUMNS if not is_empty(asked.cells.get(name))), [])
    own = [_picture_path(one, request) for one in (cell if isinstance(cell, list) else [cell])]
    return Drawing(
        asked.prompt,
        negative or negative_prompt or request.negative,
        (int(found[1]), int(found[2])) if found else None,
        int(frames) if frames else request.frames,
        tuple(own or map(str, request.images or ())),
        _picture_path(mask, request) if mask else (str(request.mask) if request.mask else None),
    )


def _picture_path(cell: object, request: Request) -> str:
    """As in training data, it starts at the file of prompts, or else at the working directory."""
    if not isinstance(cell, str):
        raise UsageError("`image` holds no path. Give one, or a list of them.")
    beside = str((request.prompts or Path()).parent / cell.strip())
    return beside if paths.exists(beside) else cell.strip()


def _check_out(file: Path, is_video: bool) -> None:
    if is_video and file.suffix.lower() != video.SUFFIX:
        raise UsageError(
            f"--out is for a video here, so its name must end in {video.SUFFIX}. --frames 1 gives a still."
        )
    if not is_video and file.suffix.lower() not in _IMAGE_FORMATS:
        raise UsageError(f"--out is for an image here, so its name must end in one of {', '.join(_IMAGE_FORMATS)}.")
    if not file.parent.is_dir():  # A video may take an hour to draw.
        raise UsageError(f"can't write to {file}, since there is no such folder. Name another file with --out.")


def _saved(sample: Image | video.Video, named: Path | None) -> Path:
    file = named or first_free(lambda number: Path(f"sample-{number}{video.suffix_of(sample)}"))
    with _writing(file):
        file.touch(exist_ok=bool(named))
        sample.save(file)
    return file


def _refuse_columns(asked: list[_Asked], names: list[str]) -> None:
    """Without what they hold, an answer would be to another question."""
    for one in asked:
        if unread := [name for name in names if not is_empty(one.cells.get(name))]:
            raise UsageError(f"{one.where}: --prompts can't pass on `{unread[0]}`. Give the file to `zlaunch eval`.")


@contextmanager
def _blaming(asked: _Asked) -> Iterator[None]:
    try:
        yield
    except (UsageError, BadRow) as error:
        raise UsageError(f"{asked.where}: {error}" if asked.where else str(error)) from error


def _answer(
    result: LoadableResult, asked: list[_Asked], request: Request, options: ExportOptions, out: TextIO, notes: TextIO
) -> None:
    from zlaunch.generate.text import TextGenerator, open_prompt_image  # It imports datasets.

    _refuse_drawing_options(result, request)
    if len(request.images or ()) > 1:
        raise UsageError(f"{result.folder} is given one image. Remove all but one --image.")
    _refuse_columns(asked, ["text_pair", *_PICTURE_COLUMNS])
    if request.out and not asked:
        raise UsageError("A chat writes no file. Remove --out, or give a PROMPT or --prompts.")
    image = open_prompt_image(request.images[0]) if request.images else None
    with _progress_on(notes) as progress:
        generator = TextGenerator(result, options, progress)
        prompts = []
        for one in asked or [_Asked("Hi", request.system)]:  # A chat's options are tried before the weights load.
            with _blaming(one):
                prompts.append(generator.prompt(one.prompt, image, one.system))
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
    _put(text, out, request.out)
    if not text.strip():
        _say("The model's answer is empty.", notes)


def _score(result: LoadableResult, request: Request, options: ExportOptions, out: TextIO, notes: TextIO) -> None:
    from zlaunch.generate.scores import rows_of, scoring_of  # These import datasets.
    from zlaunch.generate.text import TextGenerator

    _refuse_drawing_options(result, request)
    if request.images:
        raise UsageError(f"{result.folder} is a reward model, and reads text only. Remove --image.")
    if request.prompt is None and (request.answers or not request.prompts):
        raise UsageError(f"{result.folder} is a reward model. Give a PROMPT and an --answer, or --prompts alone.")
    with _progress_on(notes) as progress:
        generator = TextGenerator(result, options, progress)
        encoder = generator.encoder_with(request.system)
        rows = [scoring_of(*row, encoder) for row in rows_of(request.prompt, request.answers, request.prompts)]
        if not rows:
            raise UsageError(f"{request.prompts} has no rows. Give a file with some.")
        if request.system and any("text" in row.cells for row in rows):
            raise UsageError("A text that is scored whole has no place for a system message. Remove --system.")
        progress.stage(f"Loading {result.folder}")
        model = generator.load()
        progress.stage("Scoring")
        scores = iter(generator.scores(model, [example for row in rows for example in row.examples], progress))
    if cut := sum(row.is_cut for row in rows):
        _say(f"The model read only the first {generator.max_length:,} tokens of {plural(cut, 'row')}.", notes)
    if generator.as_chat and not all(row.is_chat for row in rows):
        _say("That was scored as plain text. For a conversation, give --answer, or rows with a `completion`.", notes)
    lines = (
        _json_line(row.with_scores([next(scores) for _ in row.examples])) if request.prompts else f"{next(scores):.4f}"
        for row in rows
    )
    _put("\n".join(lines), out, request.out)


def _refuse_drawing_options(result: LoadableResult, request: Request) -> None:
    if request.steps or request.guidance is not None:
        raise UsageError(f"{result.folder} draws no images. Remove --steps and --guidance.")
    if request.negative or request.size:
        raise UsageError(f"{result.folder} draws no images. Remove --negative and --size.")
    if request.mask or request.frames:
        raise UsageError(f"{result.folder} draws no images. Remove --mask and --frames.")


def _put(text: str, out: TextIO, file: Path | None) -> None:
    _say(text, out)
    if file:
        with _writing(file):
            file.write_text(f"{text}\n", encoding="utf-8")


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


def _json_line(values: dict[str, Any]) -> str:
    """JSON that a terminal can show. `printable` has escapes of its own, which JSON lacks."""
    line = json.dumps(values, ensure_ascii=False, default=str)
    return line if printable(line) == line else json.dumps(values, default=str).replace("\x7f", "\\u007f")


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
