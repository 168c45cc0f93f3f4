"""`zlaunch sample`: try a result through the stock loader."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from zlaunch.commands.imports import uncollected
from zlaunch.commands.quiet import quietly
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.run_folder import first_free
from zlaunch.screen.screen import Screen
from zlaunch.spec.paths import exists

if TYPE_CHECKING:
    from zlaunch.rescue.finding import Options
    from zlaunch.sampling.usable import Usable

IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def sample(
    path: Path,
    prompt: str,
    image: Path | None = None,
    out: Path | None = None,
    base: str | None = None,
    seed: int = 0,
    steps: int | None = None,
    guidance: float | None = None,
    max_new_tokens: int = 256,
    trust_remote_code: bool = False,
) -> None:
    """Prints the answer, or the image's path, and nothing else, so that it can be piped."""
    if out and (not exists(f"{out.parent}/") or exists(f"{out}/")):
        raise UsageError(f"--out takes the name of a file in a folder that exists, and {out} is none.")
    with quietly(gpus=True) as stream, Screen(stream) as screen:
        progress = screen if stream.isatty() else Progress()
        progress.stage(f"Checking {path}")
        with uncollected():
            from zlaunch.rescue.finding import Options  # imports torch
            from zlaunch.sampling.usable import usable

        result, options = usable(path), Options(base=base, trust_remote_code=trust_remote_code)
        if base and result.kind in ("model", "pipeline"):
            raise UsageError(f"{result.folder} is a whole {result.kind}, and needs no base. Remove --base.")
        if result.draws and image:
            raise UsageError(f"{result.folder} draws from text alone. Remove --image.")
        if not result.draws and (steps or guidance is not None):
            raise UsageError(f"{result.folder} draws no images. Remove --steps and --guidance.")
        may_be_distilled = False
        if result.draws:
            file, may_be_distilled = _drawn(result, options, prompt, seed, steps, guidance, out, progress)
            said = str(file)
        else:
            said = _answer(result, options, prompt, image, max_new_tokens, progress)
            if out:
                with _writing(out):
                    out.write_text(f"{said}\n", encoding="utf-8")
        screen.say(said)
    if may_be_distilled and (not steps or guidance is None):
        print(
            "This model may be a distilled one, such as a Turbo. If so, give --steps and --guidance.", file=sys.stderr
        )
    if not said.strip():
        print("The model's answer is empty.", file=sys.stderr)


def _answer(
    result: "Usable", options: "Options", prompt: str, image_file: Path | None, most_tokens: int, progress: Progress
) -> str:
    from zlaunch.data.cells import BadRow
    from zlaunch.data.vision import open_image
    from zlaunch.sampling.answering import Answerer

    try:
        image = open_image(str(image_file)) if image_file else None
    except BadRow as error:
        raise UsageError(f"--image: {error}") from error
    answerer = Answerer(result, options, progress)
    inputs = answerer.inputs(prompt, image)
    progress.stage(f"Loading {result.folder}")
    model = answerer.load()
    progress.stage("Answering")
    return answerer.answer(model, inputs, most_tokens)


def _drawn(
    result: "Usable",
    options: "Options",
    prompt: str,
    seed: int,
    steps: int | None,
    guidance: float | None,
    out: Path | None,
    progress: Progress,
) -> tuple[Path, bool]:
    """The image's file, and whether the model may need other settings than its pipeline's."""
    from zlaunch.sampling.drawing import draw, load_pipeline, may_need_other_settings

    if out and out.suffix.lower() not in IMAGE_FORMATS:
        raise UsageError(f"--out is for an image here, so its name must end in one of {', '.join(IMAGE_FORMATS)}.")
    pipeline = load_pipeline(result, options, progress)
    progress.stage("Drawing")
    image = draw(pipeline, result, prompt, seed, steps, guidance)
    file = out or first_free(lambda number: Path(f"sample-{number}.png"))
    with _writing(file), file.open("wb" if out else "xb") as opened:
        image.save(opened, IMAGE_FORMATS[file.suffix.lower()])
    return file, may_need_other_settings(pipeline, result, options)


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"can't write to {file} ({error.strerror}). Name another file with --out.") from error
