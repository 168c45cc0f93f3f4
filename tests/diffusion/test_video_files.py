"""The files of the video families: LoRAs for one or two denoisers, single files, and both as a run's start."""

import json
import shutil

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ltx_vae_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

from tests.diffusion.test_bases import Notes, assert_holds, fetched
from tests.support import exports, jobs, launchers, pipelines, video_families, wan
from tests.support.sweeps import each, sweep
from zlaunch.errors import UsageError
from zlaunch.models.original_keys import comfyui_key, original_keys
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.noise_levels import denoiser_named_by
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.examine import examine, report_on
from zlaunch.rescue.export import export, with_plain_adapter
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.initial_lora import read_initial_lora
from zlaunch.tensors.reader import TensorInfo, header_of

EVERY_LAYER = {"rank": 3, "alpha": 5, "targets": ["all-linear"]}
BOTH = {"merge": True, "comfyui": True}
IN_16_BITS = {"rtol": 0, "atol": 3e-4}
DENOISERS = ["transformer", "transformer_2"]
HIGH, LOW = "run-high-noise.safetensors", "run-low-noise.safetensors"


@pytest.fixture(scope="module")
def run(pipeline_of, tmp_path_factory):
    """The results of a LoRA on both denoisers of Wan 2.2."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    exports.save(exports.models_of(pipeline_of("wan22"), folder, DENOISERS, lora=EVERY_LAYER, export=BOTH))
    return folder


def denoisers_of(pipeline):
    pipeline = pipeline if isinstance(pipeline, diffusers.DiffusionPipeline) else pipelines.load(pipeline)
    return {name: getattr(pipeline, name).state_dict() for name in DENOISERS if getattr(pipeline, name, None)}


def fused(pipeline):
    for name in denoisers_of(pipeline):
        if getattr(denoiser := getattr(pipeline, name), "peft_config", None):
            denoiser.fuse_lora()
            denoiser.unload_lora()
    return denoisers_of(pipeline)


def merged(lora, base, out):
    export(lora, out, ExportOptions(merge=True, base=str(base)), Progress())
    return denoisers_of(out)


def updates_of_init(lora, base):
    """What a run that starts from this LoRA adds to each weight at first, by `part.layer`."""
    spec = Spec.model_validate({"task": "diffusion", "output": ".", "lora": {"init": str(lora)}})
    spec = with_plain_adapter(spec, Progress())
    initial = read_initial_lora(family_of(PipelineFolder(base), spec), spec.lora)
    values, scale = load_file(initial["values"]), initial["alpha"] / initial["rank"]
    layers = [key.partition(".lora_A")[0] for key in values if "lora_A" in key]
    return {
        one: values[f"{one}.lora_B.default.weight"] @ values[f"{one}.lora_A.default.weight"] * scale for one in layers
    }


def in_original_keys(model):
    weights = model.state_dict()
    keys = original_keys(type(model).__name__, {key: TensorInfo.of(value) for key, value in weights.items()})
    return {key: one.join(weights.get).contiguous() for key, one in keys.items()}


@pytest.mark.parametrize("trained", each(["both", *DENOISERS], always=["both"]))
def test_the_lines_of_a_result_load_each_denoisers_lora(tmp_path, pipeline_of, trained):
    parts, run = DENOISERS if trained == "both" else [trained], tmp_path / "run"
    results = exports.save(exports.models_of(pipeline_of("wan22"), run, parts, lora=EVERY_LAYER, export=BOTH))

    exec(results["LoRA"].python, scope := {})
    before, after = denoisers_of(pipeline_of("wan22")), denoisers_of(run / "merged")
    torch.testing.assert_close(fused(scope["pipeline"]), after)
    assert [
        part for part in after if not before[part]["proj_out.weight"].equal(after[part]["proj_out.weight"])
    ] == parts
    assert len(list(run.glob("comfyui*"))) == len(parts)
    torch.testing.assert_close(merged(run / "model", pipeline_of("wan22"), tmp_path / "again"), after)


def test_diffusers_reads_the_files_that_are_named_for_each_denoiser(pipeline_of, run):
    pipeline, expected = pipelines.load(pipeline_of("wan22")), denoisers_of(run / "merged")
    for part, level in zip(DENOISERS, ("high", "low"), strict=True):
        lora = load_file(run / f"loras/run-{level}-noise-step-000007.safetensors")
        pipeline.load_lora_weights(lora, load_into_transformer_2=level == "low")
        whole = diffusers.WanTransformer3DModel.from_single_file(
            str(run / f"run-{level}-noise.safetensors"), config=str(run / "merged" / part)
        )
        torch.testing.assert_close(whole.state_dict(), expected[part], rtol=0, atol=0)
    torch.testing.assert_close(fused(pipeline), expected, **IN_16_BITS)


@pytest.mark.parametrize(
    "lora", ["model", "comfyui-low-noise.safetensors", sweep("loras"), sweep("model/transformer_2")]
)
def test_any_of_a_runs_files_starts_both_denoisers(pipeline_of, run, lora):
    before, after = denoisers_of(pipeline_of("wan22")), denoisers_of(run / "merged")
    updates = updates_of_init(run / lora, pipeline_of("wan22"))

    changes = {f"{part}.{key}": after[part][key] - before[part][key] for part in after for key in after[part]}
    expected = {key.removesuffix(".weight"): change for key, change in changes.items() if change.any()}
    torch.testing.assert_close(updates, expected, **IN_16_BITS)


@pytest.mark.parametrize("kind", each(["wan21_i2v", "hunyuan_video", "ltx"], always=[]))
def test_a_lora_of_every_part_comes_back_from_its_file_for_comfyui(tmp_path, pipeline_of, kind):
    run = tmp_path / "run"
    parts = ["transformer", *(part.name for part in pipeline_of(kind).glob("text_encoder*"))]
    exports.save(exports.models_of(pipeline_of(kind), run, parts, lora=EVERY_LAYER, export={"merge": True}))
    export(
        run / "comfyui.safetensors",
        tmp_path / "out",
        ExportOptions(merge=True, base=str(pipeline_of(kind))),
        Progress(),
    )

    ours, expected = (pipelines.load(folder) for folder in (tmp_path / "out", run / "merged"))
    for part in parts:
        torch.testing.assert_close(getattr(ours, part).state_dict(), getattr(expected, part).state_dict(), **IN_16_BITS)


@pytest.mark.sweep
def test_a_lora_that_leaves_out_the_layers_of_the_first_frame_comes_back_without_them(tmp_path, pipeline_of):
    """The stock loader adds them, as zeros."""
    lora = {"rank": 2, "targets": ["to_k"]}
    exports.save(exports.models_of(pipeline_of("wan21_i2v"), tmp_path / "run", ["transformer"], lora=lora))
    assert {name.rpartition(".")[2] for name in updates_of_init(tmp_path / "run/model", pipeline_of("wan21_i2v"))} == {
        "to_k"
    }


# Each tool's file: its name, the base, the key of a layer, and the layers of diffusers that this stands for.
QKV = [f"transformer.transformer_blocks.1.attn.to_{letter}" for letter in "qkv"]
OF_OTHERS = {
    "musubi-wan": ("a.safetensors", "wan21", "lora_unet_blocks_1_cross_attn_k", ["transformer.blocks.1.attn2.to_k"]),
    "musubi-hunyuan": ("a.safetensors", "hunyuan_video", "lora_unet_double_blocks_1_img_attn_qkv", QKV),
    "pipe-hunyuan": ("adapter_model.safetensors", "hunyuan_video", "transformer.double_blocks.1.img_attn_qkv", QKV),
    "pipe-wan": (
        "adapter_model.safetensors", "wan21", "diffusion_model.blocks.0.ffn.0", ["transformer.blocks.0.ffn.net.0.proj"]
    ),
    "pipe-ltx": (
        "adapter_model.safetensors", "ltx", "diffusion_model.transformer_blocks.0.attn1.to_q",
        ["transformer.transformer_blocks.0.attn1.to_q"],
    ),
    "toolkit-wan22": (
        "a_000000250_low_noise.safetensors", "wan22", "diffusion_model.blocks.1.self_attn.v",
        ["transformer_2.blocks.1.attn1.to_v"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("tool", OF_OTHERS)
def test_another_trainers_lora_is_a_start(tmp_path, pipeline_of, tool):
    name, kind, key, layers = OF_OTHERS[tool]
    part, _, layer = layers[0].partition(".")
    rows, columns = PipelineFolder(pipeline_of(kind)).weightless(part).get_submodule(layer).weight.shape
    down, up = torch.randn(4, columns), torch.randn(rows * len(layers), 4)
    tensors, scale = {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}, 1
    if tool.startswith("musubi"):
        tensors = {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(1.0)}
        scale = 1 / 4
    if tool.startswith("pipe"):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    save_file(tensors, tmp_path / name)

    expected = dict(zip(layers, (up @ down * scale).split(rows), strict=True))
    torch.testing.assert_close(updates_of_init(tmp_path, pipeline_of(kind)), expected)


@pytest.mark.parametrize(
    ("name", "has_header", "refusal"),
    [
        ("style", False, "nothing says which of them"),
        ("low_poly", False, "nothing says which of them"),
        ("style_low_noise", True, "trained as a high-noise one"),
    ],
)
def test_a_lora_whose_denoiser_is_in_doubt_is_refused(tmp_path, pipeline_of, run, name, has_header, refusal):
    file = shutil.copy(run / "comfyui-high-noise.safetensors", tmp_path / f"{name}.safetensors")
    if not has_header:
        save_file({key: value.clone() for key, value in load_file(file).items()}, file)
    with pytest.raises(UsageError, match=refusal):
        updates_of_init(file, pipeline_of("wan22"))


def test_a_lora_of_two_denoisers_is_refused_for_one(pipeline_of, run):
    with pytest.raises(UsageError, match="this pipeline has one"):
        updates_of_init(run / "model", pipeline_of("wan21"))


def test_a_result_is_sound_while_one_of_its_denoisers_has_learnt(tmp_path, run):
    model = shutil.copytree(run / "model", tmp_path / "model")
    for file, is_sound in zip(sorted(model.rglob("*.safetensors")), (True, False), strict=True):
        save_file({key: one * 0 for key, one in load_file(file).items()}, file, header_of(file)["__metadata__"])
        assert examine(model).loads == is_sound


def test_a_result_whose_second_file_is_damaged_is_not_sound(tmp_path, run):
    file = shutil.copytree(run / "model", tmp_path / "model") / "transformer_2/pytorch_lora_weights.safetensors"
    assert examine(tmp_path / "model").loads
    file.write_bytes(file.read_bytes()[:-9])

    inspection = examine(tmp_path / "model")
    assert inspection.problems[0].startswith("transformer_2: ")
    assert not inspection.loads
    assert not inspection.sound_weights


@pytest.mark.parametrize(
    ("name", "denoiser"),
    [
        ("wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors", "transformer"),
        ("Wan2_2-I2V-A14B-LOW_fp8_e4m3fn_scaled_KJ.safetensors", "transformer_2"),
        ("Wan2.2-T2V-A14B-LowNoise.safetensors", "transformer_2"),
        ("high-noise-test-low-noise-step-000001.safetensors", "transformer_2"),
        ("low_poly_high_noise.safetensors", "transformer"),
        ("yellow_noise_highway.safetensors", None),
    ],
)
def test_published_names_say_which_denoiser_they_are(name, denoiser):
    assert denoiser_named_by(name) == denoiser


@pytest.mark.parametrize("as_path", [False, True])
def test_two_single_files_are_a_base(pipeline_of, run, as_path):
    notes = Notes()
    if as_path:
        base = fetched(run / LOW, notes, config=pipeline_of("wan22"))
        assert f"The high-noise denoiser is {run / HIGH}" in notes.text
    else:
        base = fetched(pipeline_of("wan22"), parts={"transformer": run / HIGH, "transformer_2": run / LOW})
    for part, weights in denoisers_of(run / "merged").items():
        assert_holds(base, part, weights)


def test_one_single_file_leaves_the_other_denoiser_to_the_pipeline_and_says_so(tmp_path, pipeline_of, run):
    base = fetched(shutil.copy(run / LOW, tmp_path / "mine.safetensors"), notes := Notes(), config=pipeline_of("wan22"))
    assert_holds(base, "transformer", denoisers_of(pipeline_of("wan22"))["transformer"])
    assert_holds(base, "transformer_2", denoisers_of(run / "merged")["transformer_2"])
    assert "has no text_encoder or transformer or vae" in notes.text


def test_swapped_or_doubled_denoisers_are_refused(tmp_path, pipeline_of, run):
    base = pipeline_of("wan22")
    for name in ("plain", "wan2.2_t2v_high_noise_14B_fp16"):
        save_file(load_file(run / HIGH), tmp_path / f"{name}.safetensors")
    plain, named = sorted(tmp_path.glob("*.safetensors"))
    for parts, refusal in [
        ({"transformer": run / LOW, "transformer_2": run / HIGH}, "is a low-noise denoiser"),
        ({"transformer_2": named}, "is a high-noise denoiser"),
        ({"transformer_2": run / "merged/transformer"}, "is a high-noise denoiser"),
        (dict.fromkeys(DENOISERS, plain), "would be both"),
    ]:
        with pytest.raises(UsageError, match=refusal):
            fetched(base, parts=parts)
    with pytest.raises(UsageError, match="nothing says which"):
        fetched(plain, config=base)
    with pytest.raises(UsageError, match=r"and so is model\.parts\.transformer"):
        fetched(named, config=base, parts={"transformer": plain})


@pytest.mark.parametrize("kind", ["wan21_i2v", "hunyuan_video"])
def test_comfyuis_scaled_fp8_file_is_a_base(tmp_path, pipeline_of, kind):
    model = pipelines.load(pipeline_of(kind)).transformer
    weights, stored = model.state_dict(), {"scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn)}
    for value in weights.values():
        value.copy_(value.to(torch.float8_e4m3fn).float() / 4)
    for key, value in in_original_keys(model).items():
        key = comfyui_key(type(model).__name__, key)
        stored[key] = value
        if value.ndim == 2 and key.endswith(".weight"):
            stored[key] = (value * 4).to(torch.float8_e4m3fn)
            stored[key.replace(".weight", ".scale_weight")] = torch.tensor(0.25)
    prefix = "model.model." if kind == "hunyuan_video" else ""
    save_file({prefix + key: value for key, value in stored.items()}, tmp_path / "fp8.safetensors")

    assert_holds(fetched(tmp_path / "fp8.safetensors", config=pipeline_of(kind)), "transformer", weights)


def test_hunyuans_own_pickle_is_a_base_unless_its_scales_are_elsewhere(tmp_path, pipeline_of):
    model = pipelines.load(pipeline_of("hunyuan_video")).transformer
    stored = in_original_keys(model)
    torch.save({"module": stored}, tmp_path / "states.pt")
    torch.save({"module": {key: one.to(torch.float8_e4m3fn) for key, one in stored.items()}}, tmp_path / "fp8.pt")

    assert_holds(
        fetched(pipeline_of("hunyuan_video"), parts={"transformer": tmp_path / "states.pt"}), "transformer", model
    )
    with pytest.raises(UsageError, match="scales in another file"):
        fetched(pipeline_of("hunyuan_video"), parts={"transformer": tmp_path / "fp8.pt"})


def test_wans_own_file_of_its_text_encoder_is_a_part(tmp_path, pipeline_of):
    """The keys are those of the makers' T5Encoder."""
    torch.manual_seed(7)
    model = wan.wan21().text_encoder
    stored = {"token_embedding": model.shared, "norm": model.encoder.final_layer_norm}
    for number, block in enumerate(model.encoder.block):
        attention, dense = block.layer[0].SelfAttention, block.layer[1].DenseReluDense
        layers = {f"attn.{name}": getattr(attention, name) for name in "qkvo"}
        layers |= {"norm1": block.layer[0].layer_norm, "norm2": block.layer[1].layer_norm}
        layers |= {"ffn.gate.0": dense.wi_0, "ffn.fc1": dense.wi_1, "ffn.fc2": dense.wo}
        layers["pos_embedding.embedding"] = attention.relative_attention_bias
        stored |= {f"blocks.{number}.{name}": layer for name, layer in layers.items()}
    torch.save({f"{name}.weight": layer.weight.data for name, layer in stored.items()}, tmp_path / "umt5.pth")

    assert_holds(fetched(pipeline_of("wan21"), parts={"text_encoder": tmp_path / "umt5.pth"}), "text_encoder", model)


@pytest.mark.parametrize("kind", ["ltx", "ltx_condition"])
def test_ltxs_checkpoint_gives_its_denoiser_and_its_vae(tmp_path, pipeline_of, kind):
    torch.manual_seed(7)
    pipeline = video_families.KINDS[kind]()
    stored = {f"model.diffusion_model.{key}": one for key, one in in_original_keys(pipeline.transformer).items()}
    stored |= {f"vae.{key}": one for key, one in in_original_keys(pipeline.vae).items()}
    save_file(stored | {"vae.per_channel_statistics.channel": torch.arange(4.0)}, tmp_path / "ltxv.safetensors")

    base = fetched(tmp_path / "ltxv.safetensors", config=pipeline_of(kind))
    assert_holds(base, "transformer", pipeline.transformer)
    assert_holds(base, "vae", pipeline.vae)


@pytest.mark.sweep
def test_the_file_of_a_later_ltx_tells_comfyui_how_it_places_frames(tmp_path, pipeline_of):
    export(pipeline_of("ltx_condition"), tmp_path / "out", ExportOptions(comfyui=True), Progress())
    file = tmp_path / "out/out.safetensors"
    assert json.loads(header_of(file)["__metadata__"]["config"])["transformer"]["causal_temporal_positioning"]
    read = diffusers.LTXVideoTransformer3DModel.from_single_file(
        str(file), config=str(pipeline_of("ltx_condition") / "transformer")
    )
    torch.testing.assert_close(read.state_dict(), denoisers_of(pipeline_of("ltx_condition"))["transformer"])


@pytest.mark.parametrize("settings", [{}, video_families.LTX_095_VAE], ids=["0.9.0", "0.9.5"])
def test_diffusers_converts_the_original_keys_of_ltxs_vae_back(settings):
    widths = {"block_out_channels": (128, 256, 512, 1024, 2048), "decoder_block_out_channels": (256, 512, 1024)}
    with torch.device("meta"):
        weights = diffusers.AutoencoderKLLTXVideo(**settings, **widths if settings else {}).state_dict()
    keys = original_keys("AutoencoderKLLTXVideo", {key: TensorInfo.of(value) for key, value in weights.items()})

    back = convert_ltx_vae_checkpoint_to_diffusers({f"vae.{key}": weights[one.keys[0]] for key, one in keys.items()})
    assert {key: id(value) for key, value in back.items()} == {key: id(value) for key, value in weights.items()}


@pytest.mark.sweep
def test_a_run_of_two_denoisers_is_inspected_exported_sampled_and_trained_further(tmp_path, pipeline_of):
    base = pipeline_of("wan22")
    wan.save_clips(tmp_path / "data", "wan22", count=2)
    sections = {"lora": {"rank": 2}, "checkpoint": {"every": 1}, "export": {"merge": True}}
    sections["eval"] = {"prompts": ["a hen"], "frames": 5, "inference_steps": 4, "every": 1}
    spec = wan.write_spec(tmp_path, base, tmp_path / "data", 1, train={"steps": 4, "learning_rate": 5.0}, **sections)
    run = jobs.forked(spec).output
    assert report_on(run)["problems"] == []

    for number, source in enumerate(
        ["checkpoints/step-4", "samples/step-4", "loras/run-low-noise-step-000004.safetensors"]
    ):
        out = tmp_path / f"out-{number}"
        export(run / source, out, ExportOptions(merge=True, comfyui=True), Progress())
        torch.testing.assert_close(denoisers_of(out), denoisers_of(run / "merged"), **IN_16_BITS)
        assert sorted(file.name for file in out.glob("*.safetensors")) == [
            name.replace("run", out.name) for name in (HIGH, LOW)
        ]
    done = launchers.zlaunch("sample", run, "a hen", "--out", tmp_path / "later.mp4")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "later.mp4").read_bytes() == (run / "samples/step-4/0.mp4").read_bytes()

    further = jobs.forked(spec, f"lora.init={run}", f"output={tmp_path / 'further'}", "train.steps=1").output
    assert (further / "samples/step-0/0.mp4").read_bytes() == (run / "samples/step-4/0.mp4").read_bytes()


@pytest.mark.sweep
def test_a_run_in_which_one_denoiser_had_no_turn_is_sampled_and_exported(tmp_path, pipeline_of):
    wan.save_clips(tmp_path / "data", "wan22", count=2)
    sections = {"lora": {"rank": 2}, "eval": {"prompts": ["a hen"], "frames": 5, "inference_steps": 4}}
    train = {"steps": 1, "learning_rate": 5.0}
    run = jobs.forked(
        wan.write_spec(tmp_path, pipeline_of("wan22"), tmp_path / "data", 1, train=train, **sections)
    ).output

    assert report_on(run)["problems"] == []
    done = launchers.zlaunch("sample", run, "a hen", "--out", tmp_path / "later.mp4")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "later.mp4").read_bytes() == (run / "samples/step-1/0.mp4").read_bytes()
    before, after = denoisers_of(pipeline_of("wan22")), merged(run, pipeline_of("wan22"), tmp_path / "out")
    key = "blocks.0.attn1.to_v.weight"
    assert [part for part in DENOISERS if not before[part][key].equal(after[part][key])] == ["transformer_2"]
