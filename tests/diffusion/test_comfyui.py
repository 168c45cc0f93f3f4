"""The files for ComfyUI. diffusers reads them back here, and ComfyUI's own code does in benchmarks/comfyui.py."""

import json
import shutil
from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from tests.support import diffusion_oracle as oracle
from tests.support import exports, jobs, pipelines, single_file
from zlaunch.errors import UsageError
from zlaunch.job.rewind import rewind
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.export import export
from zlaunch.run.folder import RunFolder
from zlaunch.tasks.diffusion.export import DiffusionExport
from zlaunch.tensors.reader import header_of

EXACTLY = {"rtol": 0, "atol": 0}
EVERY_LAYER = {"rank": 3, "alpha": 5, "targets": ["all-linear"]}


def names_in(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


@pytest.mark.parametrize("family", ["sd2", "sdxl"])
def test_a_checkpoint_has_the_weights_of_the_result(tmp_path, pipeline_of, family):
    run = tmp_path / "v1.5 [final]"
    results = exports.save(exports.models_of(pipeline_of(family), run, export={"comfyui": True}))

    assert results["checkpoint for ComfyUI"].path == str(run / "v1.5 [final].safetensors")
    tensors = load_file(results["checkpoint for ComfyUI"].path)
    assert (tensors.pop("v_pred", None) is not None) == (family == "sd2")
    trained = pipelines.load(run / "model")
    read = type(trained).from_single_file(str(run / "v1.5 [final].safetensors"), config=str(pipeline_of(family)))
    torch.testing.assert_close(oracle.weights(read), oracle.weights(trained), **EXACTLY)
    assert tensors.keys() == single_file.checkpoint(trained).keys()
    assert tensors["first_stage_model.decoder.mid.attn_1.k.weight"].shape == (10, 10, 1, 1)


@pytest.mark.parametrize("family", ["sd3", "flux2", "z_image"])
def test_a_merged_transformer_and_each_trained_encoder_get_a_file(tmp_path, pipeline_of, family):
    run, both = tmp_path / "run", {"merge": True, "comfyui": True}
    exports.save(exports.models_of(pipeline_of(family), run, ["transformer", "text_encoder"], lora={}, export=both))

    assert names_in(run, "*.safetensors") == ["comfyui.safetensors", "run-text_encoder.safetensors", "run.safetensors"]
    merged = pipelines.load(run / "merged")
    settings = {"config": str(pipeline_of(family)), "subfolder": "transformer"}
    read = type(merged.transformer).from_single_file(str(run / "run.safetensors"), **settings)
    torch.testing.assert_close(read.state_dict(), merged.transformer.state_dict(), **EXACTLY)
    prefix = "model." if family == "z_image" else ""
    expected = {prefix + name: value.detach() for name, value in merged.text_encoder.named_parameters()}
    torch.testing.assert_close(load_file(run / "run-text_encoder.safetensors"), expected, **EXACTLY)


def test_layers_that_comfyui_knows_only_by_their_original_keys_are_not_lost(tmp_path, pipeline_of):
    """The query and the value train without the key, with which the original stacks them."""
    targets = ["to_q", "to_v", "linear", "linear_1"]
    run, both = tmp_path / "run", {"merge": True, "comfyui": True}
    base = pipeline_of("flux2")
    exports.save(exports.models_of(base, run, ["transformer"], lora=EVERY_LAYER | {"targets": targets}, export=both))
    export(base, tmp_path / "base", ExportOptions(comfyui=True), Progress())

    lora, weights = load_file(run / "comfyui.safetensors"), load_file(tmp_path / "base/base.safetensors")
    layers = [key.removesuffix(".lora_A.weight") for key in lora if "lora_A" in key]
    assert {"diffusion_model.time_in.in_layer", "diffusion_model.single_stream_modulation.lin"} <= set(layers)
    for layer in layers:
        update = lora[f"{layer}.lora_B.weight"].float() @ lora[f"{layer}.lora_A.weight"].float()
        weights[f"{layer.removeprefix('diffusion_model.')}.weight"] += update
    torch.testing.assert_close(weights, load_file(run / "run.safetensors"), atol=3e-4, rtol=0)


def test_a_lora_says_what_it_is_and_holds_no_path(tmp_path, pipeline_of):
    base, trigger = pipeline_of("sdxl"), 'ohwx "é" <b>'
    results = exports.save(exports.models_of(base, tmp_path / "style", data={"trigger": trigger}, lora={}))

    file = tmp_path / "style/loras/style-step-000007.safetensors"
    assert results["LoRA for ComfyUI"].path == str(file)
    assert file.read_bytes() == (tmp_path / "style/comfyui.safetensors").read_bytes()
    assert {value.dtype for value in load_file(file).values() if value.ndim} == {torch.float16}
    metadata = header_of(file)["__metadata__"]
    assert metadata["modelspec.architecture"] == "stable-diffusion-xl-v1-base/lora"
    assert (metadata["ss_sd_model_name"], metadata["ss_steps"]) == (base.name, "7")
    assert metadata["modelspec.trigger_phrase"] == trigger
    assert json.loads(metadata["ss_tag_frequency"]) == {"style": {trigger: 1}}
    assert base.parent.name not in str(metadata)
    assert tmp_path.name not in str(metadata)


def test_no_result_of_a_run_named_comfyui_replaces_another(tmp_path):
    paths = list(RunFolder(tmp_path / "ComfyUI").results)
    assert len({str(path).lower() for path in paths}) == len(paths)


def test_each_checkpoint_leaves_a_lora_and_export_makes_the_single_file_later(tmp_path, pipeline_of, images):
    base, train = pipeline_of("sd"), {"optimizer": "adamw", "learning_rate": 0.02, "steps": 3, "ema": 0.5}
    spec = pipelines.write_spec(tmp_path, base, images, 2, train=train, lora={}, checkpoint={"every": 1, "keep": 2})
    run = jobs.forked(spec).output
    kept = [f"{run.name}-step-00000{step}.safetensors" for step in (1, 2, 3)]

    assert names_in(run / "checkpoints") == ["step-2", "step-3"]
    assert names_in(run / "loras") == kept
    export(run / "checkpoints/step-2", tmp_path / "lora", ExportOptions(), Progress())
    assert (tmp_path / "lora" / kept[1]).read_bytes() == (run / "loras" / kept[1]).read_bytes()
    assert (run / "loras" / kept[1]).read_bytes() != (run / "loras" / kept[2]).read_bytes()

    with pytest.raises(UsageError, match="add --merge"):
        export(run, tmp_path / "whole", ExportOptions(comfyui=True), Progress())
    export(run, tmp_path / "whole", ExportOptions(comfyui=True, merge=True), Progress())
    read = diffusers.StableDiffusionPipeline.from_single_file(
        str(tmp_path / "whole/whole.safetensors"), config=str(base)
    )
    torch.testing.assert_close(oracle.weights(read), oracle.weights(pipelines.load(tmp_path / "whole")), **EXACTLY)

    # A run that goes back a step does not leave the later LoRA among its own.
    shutil.rmtree(run / "checkpoints/step-3")
    rewind(RunFolder(run), SimpleNamespace(step=2), Progress(), is_restart=False)
    assert names_in(run / "loras") == kept[:2]
    assert names_in(run / "earlier/1/loras") == kept[2:]


def test_a_family_that_comfyui_lacks_is_refused_a_single_file(tmp_path, pipeline_of):
    with pytest.raises(UsageError, match="no file of a SanaPipeline") as refusal:
        DiffusionExport(exports.models_of(pipeline_of("sana"), tmp_path / "run", export={"comfyui": True}))
    assert refusal.value.key == "export.comfyui"


def test_a_lokr_of_a_stacked_layer_that_comfyui_has_no_name_for_is_refused(tmp_path, pipeline_of):
    models = exports.models_of(pipeline_of("lumina2"), tmp_path / "run", lora={"method": "lokr", "rank": 2})
    with pytest.raises(UsageError, match=r"ComfyUI has no key for .*to_q"):
        DiffusionExport(models)
