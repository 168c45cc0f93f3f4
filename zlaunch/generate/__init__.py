"""`zlaunch sample`: loads a result with the stock loaders, and generates text or an image from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.generate.result import LoadableResult, loadable_result
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.run.folder import first_free

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def generate_sample(
    path: Path,
    prompt: str,
    options: ExportOptions,
    progress: Progress,
    *,
    image: Path | None,
    out: Path | None,
    seed: int,
    steps: int | None,
    guidance: float | None,
    max_new_tokens: int,
) -> tuple[str, list[str]]:
    """Returns what to print, which is the answer or the new image's path, and any notes for stderr."""
    result = loadable_result(path)
    if options.base and result.kind in ("model", "pipeline"):
        raise UsageError(f"{result.folder} is a whole {result.kind}, and needs no base. Remove --base.")
    if result.is_diffusion:
        if image:
            raise UsageError(f"{result.folder} draws from text alone. Remove --image.")
        return _sample_image(result, prompt, options, progress, out, seed, steps, guidance)
    if steps or guidance is not None:
        raise UsageError(f"{result.folder} draws no images. Remove --steps and --guidance.")
    answer = _sample_text(result, prompt, options, progress, image, max_new_tokens)
    if out:
        with _writing(out):
            out.write_text(f"{answer}\n", encoding="utf-8")
    return answer, [] if answer.strip() else ["The model's answer is empty."]


def _sample_text(
    result: LoadableResult,
    prompt: str,
    options: ExportOptions,
    progress: Progress,
    image: Path | None,
    max_new_tokens: int,
) -> str:
    # These import datasets, which an image does not need.
    from zlaunch.data.cells import BadRow
    from zlaunch.data.text.vision import open_image
    from zlaunch.generate.text import TextGenerator

    try:
        opened = open_image(str(image)) if image else None
    except BadRow as error:
        raise UsageError(f"--image: {error}") from error
    generator = TextGenerator(result, options, progress)
    inputs = generator.inputs(prompt, opened)
    progress.stage(f"Loading {result.folder}")
    model = generator.load()
    progress.stage("Answering")
    return generator.answer(model, inputs, max_new_tokens)


def _sample_image(
    result: LoadableResult,
    prompt: str,
    options: ExportOptions,
    progress: Progress,
    out: Path | None,
    seed: int,
    steps: int | None,
    guidance: float | None,
) -> tuple[str, list[str]]:
    from zlaunch.generate.images import (
        generate_image,
        load_pipeline,
        may_need_other_settings,  # imports diffusers
    )

    if out and out.suffix.lower() not in _IMAGE_FORMATS:
        raise UsageError(f"--out is for an image here, so its name must end in one of {', '.join(_IMAGE_FORMATS)}.")
    pipeline = load_pipeline(result, options, progress)
    progress.stage("Drawing")
    image = generate_image(pipeline, result, prompt, seed, steps, guidance)
    file = out or first_free(lambda number: Path(f"sample-{number}.png"))
    with _writing(file), file.open("wb" if out else "xb") as opened:
        image.save(opened, _IMAGE_FORMATS[file.suffix.lower()])
    if (not steps or guidance is None) and may_need_other_settings(pipeline, result, options):
        return str(file), ["This model may be a distilled one, such as a Turbo. If so, give --steps and --guidance."]
    return str(file), []


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"can't write to {file} ({error.strerror}). Name another file with --out.") from error
