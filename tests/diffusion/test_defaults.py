"""The defaults that depend on the model: its timestep shift, and how a distilled one samples."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from PIL import Image

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, launchers, pipelines
from zlaunch.errors import UsageError
from zlaunch.generate.images import Drawing, Sampler
from zlaunch.generate.result import loadable_result
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.spec import SpecFile
from zlaunch.tasks.diffusion import defaults
from zlaunch.tasks.diffusion.families import family_of

INDEX, SCHEDULER = "model_index.json", "scheduler/scheduler_config.json"
QWEN = {"base_shift": 0.5, "max_shift": 0.9, "base_image_seq_len": 256, "max_image_seq_len": 8192}
PRIOR = "data.prior={prompt: a dog, count: 1}"


@pytest.fixture
def spec_for(tmp_path, pipeline_of, images):
    """A spec for a copy of a family's pipeline, with these changes to its JSON files."""

    def spec_for(family, changes=None, name="base", **sections):
        base = shutil.copytree(pipeline_of(family), tmp_path / name)
        for file, values in (changes or {}).items():
            (base / file).write_text(json.dumps(json.loads((base / file).read_text()) | values))
        return pipelines.write_spec(tmp_path, base, images, 1, **sections)

    return spec_for


def resolved(path, *overrides):
    spec = SpecFile(path, overrides).spec
    family = family_of(PipelineFolder(Path(spec.model.path)), spec)
    defaults.check_sampling(spec, family, Progress())
    return defaults.with_family_defaults(spec, family)


@pytest.mark.parametrize(
    ("family", "changes", "side"),
    [("flux", {}, 256), ("flux", {}, 128), ("qwen_image", QWEN, 332), ("flux2", {"time_shift_type": "linear"}, 256)],
)
def test_the_shift_is_the_stock_schedulers_at_the_resolution(tmp_path, spec_for, family, changes, side):
    spec = resolved(spec_for(family, {SCHEDULER: changes}), f"data.resolution={side}")
    shift = family_of(PipelineFolder(tmp_path / "base"), spec).objective.shift

    scheduler = PipelineFolder(tmp_path / "base").load("scheduler")
    line = [scheduler.config[key] for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")]
    scheduler.set_timesteps(sigmas=[0.5], mu=calculate_shift((side // 4) ** 2, *line))  # a tiny token is 4 pixels wide
    assert shift / (1 + shift) == pytest.approx(scheduler.sigmas[0].item())


def test_a_stored_run_keeps_the_defaults_that_it_began_with(spec_for):
    train = {"learning_rate": None, "components": ["transformer", "text_encoder"], "steps": 1}
    spec = spec_for("flux", train=train, lora={"rank": 2})

    def values(plan):
        train = plan.spec.train
        return plan.spec.lora.alpha, train.learning_rate, train.guidance, round(train.timestep_shift, 2)

    assert values(jobs.prepared(spec)[1]) == (2, 1e-4, 1, 1.58)
    old = ["lora.alpha=4", "train.guidance=3.5", "train.timestep_shift=1"]
    jobs.forked(spec, *old, "train.learning_rate={transformer: 0.01, text_encoder: 0.0002}")
    for rate in ("null", "{transformer: 0.01}"):
        plan = jobs.prepared(spec, "train.steps=2", f"train.learning_rate={rate}")[1]
        assert values(plan) == (4, {"transformer": 0.01, "text_encoder": 2e-4}, 3.5, 1)


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("flux", {}, (28, 3.5)),
        ("flux", {"transformer/config.json": {"guidance_embeds": False}}, (4, 0)),
        ("flux2", {}, (50, 4)),
        ("flux2", {INDEX: {"is_distilled": True}}, (4, 1)),
        ("sd", {"unet/config.json": {"time_cond_proj_dim": 8}}, (4, 8)),
        ("sdxl", {INDEX: {"scheduler": ["diffusers", "LCMScheduler"]}}, (4, 1)),
        ("sd2", {SCHEDULER: {"timestep_spacing": "trailing"}}, (50, 7.5)),
    ],
)
def test_a_config_that_shows_distillation_decides_how_to_sample(spec_for, family, changes, expected):
    spec = spec_for(family, changes, name="hyperrealistic")
    sampler, given = resolved(spec, PRIOR).eval, resolved(spec, "eval.inference_steps=7", "eval.guidance=0").eval
    assert (sampler.inference_steps, sampler.guidance) == expected
    assert (given.inference_steps, given.guidance) == (7, 0)


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("z_image", {}, "base"),
        ("sdxl", {SCHEDULER: {"timestep_spacing": "trailing"}}, "base"),
        ("sd3", {"transformer/config.json": {"num_layers": 38}}, "base"),
        ("sdxl", {}, "DreamShaperXL_Lightning"),
    ],
)
def test_a_model_that_may_be_distilled_generates_no_class_images_unasked(spec_for, images, family, changes, name):
    spec = spec_for(family, changes, name)
    for given in ([], ["eval.inference_steps=8"], ["eval.guidance=0"]):
        with pytest.raises(UsageError, match=r"eval\.inference_steps and eval\.guidance"):
            jobs.prepared(spec, PRIOR, *given)
    assert resolved(spec, PRIOR, "eval.inference_steps=8", "eval.guidance=0").eval.guidance == 0
    assert resolved(spec, f"data.prior={{path: {images}}}").eval.inference_steps >= 28


def test_a_distilled_model_samples_with_its_own_steps_in_a_run_and_outside_it(tmp_path, spec_for):
    spec = spec_for("flux2", {INDEX: {"is_distilled": True}}, train={"steps": 1}, eval={"prompts": ["a hen"]})
    job = jobs.forked(spec)
    result = shutil.copytree(job.output / "model", tmp_path / "moved")
    pipeline = pipelines.load(result)
    expected = oracle.drawn(pipeline, "a hen", steps=4, guidance_scale=1)
    assert oracle.difference(expected, Image.open(job.output / "samples/step-1/0.png")) <= 1

    pipeline.default_sample_size = 8
    sampler = Sampler(loadable_result(result), ExportOptions(), Progress())
    assert oracle.difference(expected, sampler.draw(pipeline, Drawing("a hen"), 0)) <= 1


def test_sample_takes_steps_and_guidance_and_says_when_it_may_need_them(tmp_path, spec_for):
    spec = spec_for("sd", name="sd-turbo", lora={"rank": 2}, train={"steps": 1})
    assert "may be a distilled one" in jobs.prepared(spec, "eval.prompts=a")[2]
    job, out = jobs.forked(spec), tmp_path / "drawn.png"

    told = launchers.zlaunch("sample", job.output, "a hen", "--out", out, "--steps", 2, "--guidance", 0)
    assert (told.returncode, told.stderr) == (0, "")
    expected = oracle.drawn(pipelines.loaded_as_told(job), "a hen", steps=2, guidance_scale=0)
    assert np.array_equal(expected, Image.open(out))
    assert (
        "give --steps and --guidance" in launchers.zlaunch("sample", job.output, "a", "--out", out, "--steps", 1).stderr
    )
