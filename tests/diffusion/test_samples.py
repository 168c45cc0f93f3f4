"""Negative prompts and sizes. tests/adapters/test_lokr.py has them in a run."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.sweeps import each
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError
from zlaunch.generate.command import Request, run_sample
from zlaunch.generate.runner import LocalRunner
from zlaunch.rescue import ExportOptions


def sampled(base, out, guidance, negative, size):
    request = Request("a hen", None, None, None, out, 0, 2, guidance, 1, negative, size)
    run_sample(base, request, ExportOptions(), io.StringIO(), io.StringIO())
    return Image.open(out).copy()


def drawn_in_training(folder, base, images, **settings):
    """With the weights loaded in this process, and no cache."""
    settings |= {"prompts": ["a hen"], "inference_steps": 2}
    task, _ = checked_task(pipelines.write_spec(folder, base, images, 1, {"cache": False}, eval=settings))
    for component in task.components.values():
        component.module.eval()
        for tensor, origin in component.origins.items():
            tensor.data = component.read(origin)
    (image,) = task.sample(["a hen"], LocalRunner("cpu"))
    return image


@pytest.mark.parametrize("guidance", each([1.0, 20.0], always=[20.0]))
@pytest.mark.parametrize("family", each(pipelines.EVERY, always=["flux", "flux2"]))
def test_a_negative_prompt_changes_the_image_or_is_refused(tmp_path, pipeline_of, images, family, guidance):
    """`sample` gives the stock pipeline the text, and a run gives it embeddings."""
    base, out = pipeline_of(family), tmp_path / "sample.png"
    width, height = (32, 8) if family == "hidream" else (2 * pipelines.side_of(base), pipelines.side_of(base))
    settings = {"guidance": guidance, "size": f"{width}x{height}"}
    plain = sampled(base, out, negative=None, **settings)
    assert plain.size == (width, height)

    if family in ("flux", "flux2_dev", "ideogram4") or (guidance == 1 and family not in ("z_image", "krea2")):
        with pytest.raises(UsageError, match="would change nothing") as refused:
            drawn_in_training(tmp_path, base, images, negative="a red fox", **settings)
        assert refused.value.key == "eval.negative"
        with pytest.raises(UsageError, match="would change nothing"):
            sampled(base, out, negative="a red fox", **settings)
        assert oracle.difference(drawn_in_training(tmp_path, base, images, **settings), plain) <= 1
    else:
        image = drawn_in_training(tmp_path, base, images, negative="a red fox", **settings)
        expected = sampled(base, out, negative="a red fox", **settings)
        assert oracle.difference(image, expected) <= 1
        # Some tiny models hardly heed a prompt, so the changed values are counted.
        assert np.not_equal(image, expected).sum() * 4 < np.not_equal(image, plain).sum()


def test_a_size_that_the_pipeline_would_round_is_refused(tmp_path, pipeline_of, images):
    base = pipeline_of("flux")
    spec = pipelines.write_spec(tmp_path, base, images, eval={"prompts": [{"prompt": "a hen", "size": "17x16"}]})
    with pytest.raises(UsageError, match="Change 17x16 to 16x16"):
        jobs.prepared(spec)
    for size, refusal in (("17x16", "Change 17x16 to 16x16"), ("16", "is no size")):
        with pytest.raises(UsageError, match=refusal):
            sampled(base, tmp_path / "sample.png", None, None, size)


def test_each_row_of_a_file_may_have_its_own(tmp_path, pipeline_of, monkeypatch):
    base, file = pipeline_of("sd"), tmp_path / "prompts.csv"
    file.write_text("\ufeffPrompt,Negative_Prompt,Size\r\na hen,red,24x8\r\na hen,,\r\n", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    request = Request(None, file, None, None, None, 0, 2, None, 1, "a fox", "16x16")
    run_sample(base, request, ExportOptions(), io.StringIO(), io.StringIO())

    pipeline = pipelines.load(base)
    for number, (negative, width, height) in enumerate([("red", 24, 8), ("a fox", 16, 16)], 1):
        expected = pipeline("a hen", height, width, 2, negative_prompt=negative, generator=torch.manual_seed(0))
        assert oracle.difference(Image.open(f"sample-{number}.png"), expected.images[0]) <= 1
