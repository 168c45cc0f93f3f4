"""`zlaunch sample`: loads a result with the stock loaders, and generates text or an image from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.generate.result import loadable_result
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.run.folder import first_free

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_MAY_BE_DISTILLED = "This model may be a distilled one, such as a Turbo. If so, give --steps and --guidance."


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
        from zlaunch.generate import images  # It imports diffusers.

        if image:
            raise UsageError(f"{result.folder} draws from text alone. Remove --image.")
        if out and out.suffix.lower() not in _IMAGE_FORMATS:
            raise UsageError(f"--out is for an image here, so its name must end in one of {', '.join(_IMAGE_FORMATS)}.")
        pipeline = images.load_pipeline(result, options, progress)
        progress.stage("Drawing")
        generated = images.generate_image(pipeline, result, prompt, seed, steps, guidance)
        file = out or first_free(lambda number: Path(f"sample-{number}.png"))
        with _writing(file), file.open("wb" if out else "xb") as opened:
            generated.save(opened, _IMAGE_FORMATS[file.suffix.lower()])
        is_in_doubt = (not steps or guidance is None) and images.may_need_other_settings(pipeline, result, options)
        return str(file), [_MAY_BE_DISTILLED] if is_in_doubt else []

    if steps or guidance is not None:
        raise UsageError(f"{result.folder} draws no images. Remove --steps and --guidance.")
    from zlaunch.generate.text import (
        TextGenerator,
        open_prompt_image,  # It imports datasets.
    )

    shown = open_prompt_image(image) if image else None
    generator = TextGenerator(result, options, progress)
    inputs = generator.inputs(prompt, shown)
    progress.stage(f"Loading {result.folder}")
    model = generator.load()
    progress.stage("Answering")
    answer = generator.answer(model, inputs, max_new_tokens)
    if out:
        with _writing(out):
            out.write_text(f"{answer}\n", encoding="utf-8")
    return answer, [] if answer.strip() else ["The model's answer is empty."]


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"can't write to {file} ({error.strerror}). Name another file with --out.") from error
