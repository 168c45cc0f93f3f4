"""The file that a run writes for ComfyUI is one that `lora.init` takes, text encoders included."""

import pytest
import torch

from tests.support import pipelines
from tests.support.sweeps import each
from tests.support.tasks import checked_task
from zlaunch.adapters.methods import adapter_layers
from zlaunch.models.component import trainable
from zlaunch.run.folder import RunFolder


def models_of(task):
    return torch.nn.ModuleDict({name: component.module for name, component in task.components.items()})


def updates(task):
    return {name: layer.get_delta_weight("default") for name, layer in adapter_layers(models_of(task)).items()}


@pytest.mark.parametrize("method", each(["lora", "lokr"], always=["lora"]))
@pytest.mark.parametrize("family", each(pipelines.EVERY, always=["qwen_image"]))
def test_the_comfyui_file_starts_a_run_with_the_same_updates(tmp_path, pipeline_of, images, family, method):
    base = pipeline_of(family)
    parts = [path.name for path in base.iterdir() if path.name.startswith(("unet", "transformer", "text_encoder"))]
    lora = {"method": method, "rank": 2, "alpha": 6}
    first, _ = checked_task(pipelines.write_spec(tmp_path, base, images, lora=lora, train={"components": parts}))
    trained = {name: value.data.normal_() for name, value in trainable(models_of(first)).items()}
    first.save_snapshot(trained.items(), RunFolder(tmp_path / "saved"), 1)
    (file,) = (tmp_path / "saved/loras").glob("*.safetensors")

    second, _ = checked_task(pipelines.write_spec(tmp_path, base, images, lora={"init": str(file)}))
    torch.testing.assert_close(updates(second), updates(first), atol=0.05, rtol=0.02)  # The file may have 16 bits.
