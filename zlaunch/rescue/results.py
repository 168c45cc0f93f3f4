"""How an export describes what it wrote."""

from pathlib import Path

from zlaunch.rescue.architecture import Architecture
from zlaunch.tasks.task import Result
from zlaunch.weights.tensors import Layout, size_of


def result_of(path: Path, kind: str, layout: Layout, verified: list[str], python: str) -> Result:
    return Result(str(path), kind, len(layout), size_of(layout), verified, python)


def model_lines(architecture: Architecture, path: Path, trust_remote_code: bool) -> str:
    library, name = "diffusers" if architecture.is_diffusers else "transformers", architecture.model_class.__name__
    trust = ", trust_remote_code=True" * trust_remote_code
    return f"from {library} import {name}\n\nmodel = {name}.from_pretrained({str(path)!r}{trust})"
