"""The files of the video families: LoRAs for one or two denoisers, single files, and both as a run's start."""

import pytest
import torch

from tests.support import exports, pipelines, wan
from tests.support.sweeps import each

EVERY_LAYER = {"rank": 3, "alpha": 5, "targets": ["all-linear"]}
BOTH = {"merge": True, "comfyui": True}
DENOISERS = ["transformer", "transformer_2"]


@pytest.fixture(scope="module")
def wan22(tmp_path_factory):
    return wan.save(tmp_path_factory.mktemp("bases") / "wan22", "wan22")


@pytest.fixture(scope="module")
def run(wan22, tmp_path_factory):
    """The results of a LoRA on both denoisers."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    exports.save(exports.models_of(wan22, folder, DENOISERS, lora=EVERY_LAYER, export=BOTH))
    return folder


def denoisers_of(pipeline):
    parts = (name for name in DENOISERS if getattr(pipeline, name, None))
    return {name: getattr(pipeline, name).state_dict() for name in parts}


def fused(pipeline):
    for name in denoisers_of(pipeline):
        if getattr(denoiser := getattr(pipeline, name), "peft_config", None):
            denoiser.fuse_lora()
            denoiser.unload_lora()
    return denoisers_of(pipeline)


@pytest.mark.parametrize("trained", each(["both", *DENOISERS], always=["both"]))
def test_the_lines_of_a_result_load_each_denoisers_lora(tmp_path, wan22, trained):
    parts = DENOISERS if trained == "both" else [trained]
    results = exports.save(exports.models_of(wan22, tmp_path / "run", parts, lora=EVERY_LAYER, export=BOTH))

    scope = {}
    exec(results["LoRA"].python, scope)
    base, merged = denoisers_of(pipelines.load(wan22)), denoisers_of(pipelines.load(tmp_path / "run/merged"))
    torch.testing.assert_close(fused(scope["pipeline"]), merged)
    assert [
        part for part in DENOISERS if not base[part]["proj_out.weight"].equal(merged[part]["proj_out.weight"])
    ] == parts
    assert len(list(tmp_path.glob("run/comfyui*"))) == len(parts)
