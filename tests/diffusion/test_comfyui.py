"""The files for ComfyUI. diffusers reads them back here, and ComfyUI's own code does in benchmarks/comfyui.py."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import diffusion_oracle as oracle
from tests.support import exports, jobs, launchers, pipelines, single_file
from tests.support.files import tensors_in
from tests.support.sweeps import each, sweep
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError
from zlaunch.generate.result import loadable_result
from zlaunch.job.rewind import rewind
from zlaunch.plan.forecast import result_bytes
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.examine import examine, report_on
from zlaunch.rescue.export import export
from zlaunch.run.folder import RunFolder
from zlaunch.tasks.diffusion.export import DiffusionExport
from zlaunch.tensors.reader import header_of

EXACTLY = {"rtol": 0, "atol": 0}
EVERY_LAYER = {"rank": 3, "alpha": 5, "targets": ["all-linear"]}
IN_16_BITS = {"rtol": 0, "atol": 3e-4}
BOTH = {"merge": True, "comfyui": True}
# diffusers splits the stacked layers of the others only at their published heights, as in test_original_keys.py.
READ_AT_ANY_WIDTH = [
    "sd3", "flux2", "flux2_dev", "qwen_image", "qwen_image21", "z_image", "hidream", "krea2", "ernie", "aura_flow",
]  # fmt: skip
ENCODER_KEYS = {
    "flux": ["lora_te1_text_model_encoder_layers_0_mlp_fc1", "lora_te3_encoder_block_1_layer_0_SelfAttention_q"],
    "chroma": ["lora_te1_encoder_block_1_layer_0_SelfAttention_q"],
    "aura_flow": ["text_encoders.pile_t5xl.transformer.encoder.block.1.layer.0.SelfAttention.q"],
    "hidream": [
        "lora_te1_text_model_encoder_layers_0_mlp_fc1",
        "lora_te2_text_projection",
        "lora_te3_encoder_block_1_layer_0_SelfAttention_q",
        "text_encoders.llama.transformer.model.layers.0.mlp.up_proj",
    ],
    "qwen_image": ["text_encoders.qwen25_7b.transformer.model.layers.0.mlp.up_proj"],
    "lumina2": ["text_encoders.gemma2_2b.transformer.model.layers.0.mlp.up_proj"],
    **{family: ["lora_te_layers_0_mlp_up_proj"] for family in ("flux2", "flux2_dev", "z_image", "krea2", "ernie")},
}


def names_in(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def fused(pipeline, lora):
    denoiser = getattr(pipeline, pipelines.denoiser_name(pipeline))
    getattr(pipeline, "load_lora_weights", denoiser.load_lora_adapter)(lora)
    denoiser.fuse_lora()
    denoiser.unload_lora()
    return pipeline


def refusal_of(base, tmp_path, components=None, **sections):
    with pytest.raises(UsageError) as refusal:
        DiffusionExport(exports.models_of(base, tmp_path / "run", components, **sections)).rehearse()
    return refusal.value


@pytest.mark.parametrize("family", each(["sd", "sd2", "sdxl"], always=["sdxl"]))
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


@pytest.mark.sweep
def test_a_checkpoint_marks_zero_terminal_snr(tmp_path):
    pipeline = pipelines.sd2()
    pipeline.scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True)
    pipeline.save_pretrained(tmp_path / "base")
    (result,) = export(tmp_path / "base", tmp_path / "out", ExportOptions(comfyui=True), Progress())

    header = header_of(Path(result.path))
    assert {"v_pred", "ztsnr"} <= header.keys()
    assert header["__metadata__"]["modelspec.prediction_type"] == "v"
    assert examine(Path(result.path)).problems == []


@pytest.mark.sweep
def test_sd2_at_its_published_width_has_open_clips_keys(tmp_path):
    pipeline = pipelines.sd2()
    config = pipeline.text_encoder.config
    config.hidden_size = 1024
    pipeline.text_encoder = type(pipeline.text_encoder)(config)
    pipeline.unet = diffusers.UNet2DConditionModel.from_config(pipeline.unet.config, cross_attention_dim=1024)
    pipeline.save_pretrained(tmp_path / "base")
    (result,) = export(tmp_path / "base", tmp_path / "out", ExportOptions(comfyui=True), Progress())

    assert "cond_stage_model.model.transformer.resblocks.2.attn.in_proj_weight" in load_file(result.path)
    read = type(pipeline).from_single_file(result.path, config=str(tmp_path / "base"))
    torch.testing.assert_close(oracle.weights(read), oracle.weights(pipeline), **EXACTLY)


@pytest.mark.parametrize("family", each(READ_AT_ANY_WIDTH, always=["flux2"]))
def test_a_merged_transformer_is_one_file(tmp_path, pipeline_of, family):
    run = tmp_path / "run"
    exports.save(exports.models_of(pipeline_of(family), run, ["transformer"], lora=EVERY_LAYER, export=BOTH))

    assert names_in(run, "*.safetensors") == ["comfyui.safetensors", "run.safetensors"]
    merged = pipelines.load(run / "merged").transformer
    read = type(merged).from_single_file(str(run / "run.safetensors"), config=str(run / "merged/transformer"))
    torch.testing.assert_close(read.state_dict(), merged.state_dict(), **EXACTLY)


@pytest.mark.parametrize(
    ("family", "prefix"), [("flux", "text_model."), sweep("z_image", "model."), sweep("chroma", "")]
)
def test_each_trained_encoder_gets_a_file(tmp_path, pipeline_of, family, prefix):
    run = tmp_path / "run"
    exports.save(exports.models_of(pipeline_of(family), run, ["text_encoder"], export={"comfyui": True}))

    assert names_in(run, "*.safetensors") == ["run-text_encoder.safetensors", "run.safetensors"]
    trained = pipelines.load(run / "model").text_encoder
    expected = {prefix + name: value.detach() for name, value in trained.named_parameters()}
    torch.testing.assert_close(load_file(run / "run-text_encoder.safetensors"), expected, **EXACTLY)


# diffusers splits Lumina 2's stacked layers only at their published heights.
@pytest.mark.parametrize("family", each([one for one in pipelines.WITH_LORA if one != "lumina2"], always=["ideogram4"]))
def test_diffusers_gets_the_merged_weights_from_the_named_lora(tmp_path, pipeline_of, family):
    base, run = pipeline_of(family), tmp_path / "run"
    part = pipelines.denoiser_name(pipelines.load(base))
    lora = {"rank": 3, "alpha": 5} | ({"conv_rank": 2, "conv_alpha": 1} if part == "unet" else {})
    exports.save(exports.models_of(base, run, [part], lora=lora, export={"merge": True}))

    read = fused(pipelines.load(base), load_file(run / "loras/run-step-000007.safetensors"))
    torch.testing.assert_close(oracle.weights(read), oracle.weights(pipelines.load(run / "merged")), **IN_16_BITS)
    assert (run / "comfyui.safetensors").exists() == (family not in ("sana", "cogview4", "ovis", "longcat", "bria"))


@pytest.mark.parametrize(
    ("family", "targets", "layer"),
    [
        ("flux2", ["to_q", "to_v", "linear", "linear_1"], "single_stream_modulation.lin"),  # The key does not train.
        sweep("flux2_dev", ["all-linear"], "guidance_in.in_layer"),
        sweep("chroma", ["all-linear"], "distilled_guidance_layer.layers.0.in_layer"),
        sweep("lumina2", ["all-linear"], "layers.1.attention.qkv"),
    ],
)
def test_layers_that_comfyui_knows_only_by_original_keys_are_not_lost(tmp_path, pipeline_of, family, targets, layer):
    """ComfyUI adds an adapter that is named `diffusion_model.KEY` to the weight that its single file has as KEY."""
    base, run = pipeline_of(family), tmp_path / "run"
    exports.save(exports.models_of(base, run, ["transformer"], lora=EVERY_LAYER | {"targets": targets}, export=BOTH))
    export(base, tmp_path / "base", ExportOptions(comfyui=True), Progress())

    lora, weights = load_file(run / "comfyui.safetensors"), load_file(tmp_path / "base/base.safetensors")
    layers = [key.removesuffix(".lora_A.weight") for key in lora if "lora_A" in key]
    assert f"diffusion_model.{layer}" in layers
    for name in layers:
        update = lora[f"{name}.lora_B.weight"].float() @ lora[f"{name}.lora_A.weight"].float()
        weights[f"{name.removeprefix('diffusion_model.')}.weight"] += update
    torch.testing.assert_close(weights, load_file(run / "run.safetensors"), **IN_16_BITS)

    export(run / "comfyui.safetensors", tmp_path / "again", ExportOptions(merge=True, base=str(base)), Progress())
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(run / "merged"), **IN_16_BITS)


@pytest.mark.parametrize("family", each(ENCODER_KEYS, always=["hidream", "aura_flow"]))
def test_a_text_encoders_lora_has_the_keys_of_comfyuis_maps(tmp_path, pipeline_of, family):
    exports.save(exports.models_of(pipeline_of(family), tmp_path / "run", lora=EVERY_LAYER))
    layers = {key.partition(".lora_")[0] for key in load_file(tmp_path / "run/comfyui.safetensors")}
    assert set(ENCODER_KEYS[family]) <= layers
    assert not [layer for layer in layers if "lm_head" in layer]


@pytest.mark.sweep
def test_a_base_that_is_stored_in_fp8_is_merged_into_a_file_of_its_values(tmp_path):
    base, run = pipelines.save(tmp_path / "base", "flux2"), tmp_path / "run"
    file = base / "transformer/diffusion_pytorch_model.safetensors"
    stored = {key: value.to(torch.float8_e4m3fn, copy=True) for key, value in load_file(file).items()}
    save_file(stored, file)
    exports.save(exports.models_of(base, run, ["transformer"], lora={}, export=BOTH))

    written = load_file(run / "run.safetensors")
    assert written["img_in.weight"].float().equal(stored["x_embedder.weight"].float())
    merged = pipelines.load(run / "merged").transformer
    read = type(merged).from_single_file(written, config=str(run / "merged/transformer"))
    torch.testing.assert_close(read.state_dict(), merged.state_dict(), **EXACTLY, check_dtype=False)


@pytest.mark.sweep
def test_a_rehearsal_writes_the_single_files(tmp_path, images):
    base = pipelines.save(tmp_path / "base", "lumina2")
    (base / "tokenizer/tokenizer.model").write_bytes(b"pieces")
    train = {"components": ["transformer", "text_encoder"]}
    spec = pipelines.write_spec(tmp_path, base, images, train=train, lora={}, export=BOTH)
    done = launchers.zlaunch("rehearse", spec)
    assert done.returncode == 0, done.stderr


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


def test_a_card_names_the_clip_layer_that_trained(tmp_path, pipeline_of):
    model = {"path": str(pipeline_of("sd")), "clip_skip": 2}
    exports.save(exports.models_of(pipeline_of("sd"), tmp_path / "run", ["unet"], model=model, lora={}))

    assert "clip_skip: 2" in (tmp_path / "run/model/README.md").read_text()


def test_no_result_of_a_run_named_comfyui_replaces_another(tmp_path):
    paths = list(RunFolder(tmp_path / "ComfyUI").results)
    assert len({str(path).lower() for path in paths}) == len(paths)


@pytest.mark.sweep
def test_the_plan_counts_the_lora_of_each_checkpoint(tmp_path, pipeline_of, images):
    def needed(steps):
        spec = pipelines.write_spec(tmp_path, base, images, 1, train={"steps": steps}, lora={}, checkpoint={"every": 2})
        return result_bytes(checked_task(spec)[0], jobs.prepared(spec)[1])

    base = pipeline_of("sd")
    kept = exports.save(exports.models_of(base, tmp_path / "other", ["unet"], lora={}))["LoRA for ComfyUI"]
    assert needed(9) - needed(3) == 3 * sum(value.nbytes for value in load_file(kept.path).values())


def test_a_long_name_is_cut_between_characters(tmp_path):
    assert RunFolder(tmp_path / ("猫" * 80)).results.single_file().name == "猫" * 66 + ".safetensors"


def test_each_checkpoint_leaves_a_lora_and_export_makes_the_single_file_later(tmp_path, pipeline_of, images):
    base, train = pipeline_of("sd"), {"optimizer": "adamw", "learning_rate": 0.02, "steps": 3, "ema": 0.5}
    spec = pipelines.write_spec(tmp_path, base, images, 2, train=train, lora={}, checkpoint={"every": 1, "keep": 2})
    run = jobs.forked(spec).output
    kept = [f"{run.name}-step-00000{step}.safetensors" for step in (1, 2, 3)]

    assert names_in(run / "checkpoints") == ["step-2", "step-3"]
    assert names_in(run / "loras") == kept
    export(run / "checkpoints/step-2", tmp_path / "lora", ExportOptions(), Progress())
    assert (tmp_path / "lora/loras" / kept[1]).read_bytes() == (run / "loras" / kept[1]).read_bytes()
    assert examine(tmp_path / "lora").loads
    assert (run / "loras" / kept[1]).read_bytes() != (run / "loras" / kept[2]).read_bytes()

    with pytest.raises(UsageError, match="add --merge"):
        export(run, tmp_path / "whole", ExportOptions(comfyui=True), Progress())
    with pytest.raises(UsageError, match="OUT is a folder"):
        export(run, tmp_path / "whole.safetensors", ExportOptions(comfyui=True, merge=True), Progress())
    export(run, tmp_path / "whole", ExportOptions(comfyui=True, merge=True), Progress())
    read = diffusers.StableDiffusionPipeline.from_single_file(
        str(tmp_path / "whole/whole.safetensors"), config=str(base)
    )
    torch.testing.assert_close(oracle.weights(read), oracle.weights(pipelines.load(tmp_path / "whole")), **EXACTLY)

    shutil.copy(tmp_path / "whole/whole.safetensors", single := run / f"{run.name}.safetensors")
    with pytest.raises(UsageError, match="is for ComfyUI"):
        loadable_result(single)
    assert report_on(run)["problems"] == []
    for file in (single, run / "loras" / kept[0]):
        file.write_bytes(file.read_bytes()[:-9])
    assert [one.partition(":")[0] for one in report_on(run)["problems"]] == [single.name, f"loras/{kept[0]}"]

    # A run that goes back a step does not leave the later LoRA among its own.
    shutil.rmtree(run / "checkpoints/step-3")
    rewind(RunFolder(run), SimpleNamespace(step=2), Progress(), is_restart=False)
    assert names_in(run / "loras") == kept[:2]
    assert names_in(run / "earlier/1/loras") == kept[2:]


@pytest.mark.sweep
def test_a_kept_lora_merges_into_the_parts_that_it_was_trained_on(tmp_path, pipeline_of, images):
    base, unet = pipeline_of("sd"), pipelines.load(pipeline_of("sd")).unet
    unet.conv_in.weight.data += 1
    unet.save_pretrained(tmp_path / "unet")
    keys = {"model_keys": {"parts": {"unet": str(tmp_path / "unet")}}, "lora": {}, "export": {"merge": True}}
    spec = pipelines.write_spec(tmp_path, base, images, 1, eval={"prompts": "a hen", "inference_steps": 1}, **keys)
    run = jobs.forked(spec).output
    expected = oracle.weights(pipelines.load(run / "merged"))

    kept = [("loras/run-step-000002.safetensors", None), ("comfyui.safetensors", base), ("samples/step-2", base)]
    for number, (lora, given) in enumerate(kept):
        out = tmp_path / f"merged-{number}"
        export(run / lora, out, ExportOptions(merge=True, comfyui=True, base=given and str(given)), Progress())
        torch.testing.assert_close(oracle.weights(pipelines.load(out)), expected, **IN_16_BITS)
    assert header_of(tmp_path / "merged-0/merged-0.safetensors")["__metadata__"]["modelspec.title"] == "run, step 2"


@pytest.mark.gpu
@pytest.mark.sweep
def test_gpus_leave_the_same_lora_at_a_checkpoint_as_with_samples(tmp_path, pipeline_of, images):
    def trained(name, **sections):
        sections |= {"output": str(tmp_path / name), "lora": {}, "train": {"ema": 0.5}, "launch": {"device": "cuda"}}
        return jobs.forked(pipelines.write_spec(tmp_path, pipeline_of("flux2"), images, "auto", **sections)).output

    run = trained("run", checkpoint={"every": 1}, export=BOTH)
    drawn = trained("drawn", checkpoint={"every": "never"}, eval={"prompts": "a hen", "inference_steps": 1, "every": 1})

    kept = load_file(run / "loras/run-step-000001.safetensors")
    assert any(value.any() for key, value in kept.items() if "lora_B" in key)
    torch.testing.assert_close(kept, load_file(drawn / "loras/drawn-step-000001.safetensors"))
    assert "double_blocks.0.img_attn.qkv.weight" in load_file(run / "run.safetensors")


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("sana", "SanaPipeline"),
        sweep("cogview4", "CogView4Pipeline"),
        sweep("ovis", "OvisImagePipeline"),
        sweep("ideogram4", "Ideogram4Pipeline"),
        ("krea2", "text_encoder (Qwen3VLModel)"),
        sweep("lumina2", "tokenizer.model is missing"),
    ],
)
def test_a_single_file_that_nothing_is_known_to_read_is_refused(tmp_path, pipeline_of, family, cause):
    refusal = refusal_of(pipeline_of(family), tmp_path, export={"comfyui": True})
    assert refusal.key == "export.comfyui"
    assert cause in str(refusal)


def test_an_lcm_gets_a_lora_and_no_checkpoint(tmp_path):
    """ComfyUI's UNet lacks the layer that takes the guidance."""
    pipeline = pipelines.sd()
    pipeline.unet = diffusers.UNet2DConditionModel.from_config(pipeline.unet.config, time_cond_proj_dim=4)
    pipeline.save_pretrained(tmp_path / "base")

    assert "cond_proj" in str(refusal_of(tmp_path / "base", tmp_path, export={"comfyui": True}))
    exports.save(exports.models_of(tmp_path / "base", tmp_path / "run", ["unet"], lora=EVERY_LAYER))
    assert not [key for key in load_file(tmp_path / "run/comfyui.safetensors") if "cond_proj" in key]


def test_a_lokr_of_a_stacked_layer_that_comfyui_has_no_name_for_is_refused(tmp_path, pipeline_of):
    refusal = refusal_of(pipeline_of("lumina2"), tmp_path, ["transformer"], lora={"method": "lokr", "rank": 2})
    assert re.search(r"ComfyUI has no key for .*to_q", str(refusal))


def test_a_layer_that_comfyui_skips_is_refused_unless_its_run_has_begun(tmp_path, pipeline_of):
    base, parts = pipeline_of("sd3"), ["text_encoder"]
    for sections in ({"lora": EVERY_LAYER}, {"export": {"comfyui": True}}):
        assert "skips text_encoder.text_projection" in str(refusal_of(base, tmp_path, parts, **sections))

    frozen = {"freeze": ["text_projection"]}
    DiffusionExport(exports.models_of(base, tmp_path / "run", parts, lora=EVERY_LAYER, train=frozen)).rehearse()
    (tmp_path / "run/checkpoints/step-1").mkdir(parents=True)
    DiffusionExport(exports.models_of(base, tmp_path / "run", parts, lora=EVERY_LAYER)).rehearse()
