"""Negative prompts and sizes. tests/adapters/test_lokr.py has them in a run."""

import io

import pytest
from PIL import Image

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.sweeps import each
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError
from zlaunch.generate.command import Request, run_sample
from zlaunch.generate.runner import LocalRunner
from zlaunch.rescue import ExportOptions


def sampled(base, out, guidance, negative, size="32x16"):
    request = Request("a hen", None, None, None, out, 0, 2, guidance, 1, negative, size)
    run_sample(base, request, ExportOptions(), io.StringIO(), io.StringIO())
    return Image.open(out).copy()


def drawn_in_training(folder, base, images, guidance):
    """With the weights loaded in this process, and no cache."""
    settings = {"prompts": ["a hen"], "negative": "a red fox", "size": "32x16", "inference_steps": 2}
    spec = pipelines.write_spec(folder, base, images, 1, {"cache": False}, eval=settings | {"guidance": guidance})
    task, out = checked_task(spec)
    for component in task.components.values():
        component.module.eval()
        for tensor, origin in component.origins.items():
            tensor.data = component.read(origin)
    (image,) = task.sample(["a hen"], LocalRunner("cpu"))
    return image, "without their negative prompts" in out


@pytest.mark.parametrize("guidance", each([1.0, 4.0], always=[4.0]))
@pytest.mark.parametrize("family", each(pipelines.EVERY, always=["flux", "flux2"]))
def test_a_negative_prompt_changes_the_image_or_is_said_not_to(tmp_path, pipeline_of, images, family, guidance):
    base, out = pipeline_of(family), tmp_path / "sample.png"
    image, is_ignored = drawn_in_training(tmp_path, base, images, guidance)

    assert image.size == (32, 16)
    assert (oracle.difference(image, sampled(base, out, guidance, None)) <= 1) == is_ignored
    if is_ignored:
        with pytest.raises(UsageError, match="would change nothing"):
            sampled(base, out, guidance, "a red fox")
    else:
        assert oracle.difference(image, sampled(base, out, guidance, "a red fox")) <= 1


def test_a_size_that_the_pipeline_would_round_is_refused(tmp_path, pipeline_of, images):
    base = pipeline_of("flux")
    spec = pipelines.write_spec(tmp_path, base, images, eval={"prompts": [{"prompt": "a hen", "size": "17x16"}]})
    with pytest.raises(UsageError, match="Change 17x16 to 16x16"):
        jobs.prepared(spec)
    for size, refusal in (("17x16", "Change 17x16 to 16x16"), ("16", "is no size")):
        with pytest.raises(UsageError, match=refusal):
            sampled(base, tmp_path / "sample.png", None, None, size)
