"""Bases as users have them: variants, separate parts, single files, and weights that are stored quantized."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import zlaunch
from tests.support import diffusion_oracle as oracle
from tests.support import hub as stand_in
from tests.support import jobs, pipelines, single_file
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.generate.images import Sampler
from zlaunch.generate.result import loadable_result
from zlaunch.job.plan import Planner
from zlaunch.models import file_parts
from zlaunch.models.bases import fetch_parts, fetch_pipeline
from zlaunch.models.original_keys import original_keys
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.side_files import amend_config, files_in
from zlaunch.models.stored import identity_of
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.export import export
from zlaunch.spec import SpecFile
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks import task_class
from zlaunch.tasks.diffusion.base_lines import base_loading
from zlaunch.tensors.reader import TensorInfo, shapes_only

FP8 = torch.float8_e4m3fn
PREFIX = "model.diffusion_model."


class Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += f"{text}\n"

    stage = note


def fetched(path, progress=None, **keys):
    parts = {name: str(place) for name, place in keys.pop("parts", {}).items()}
    model = ModelSpec(path=str(path), parts=parts, **{key: str(value) for key, value in keys.items()})
    base = PipelineFolder(fetch_pipeline(model, progress or Progress()))
    fetch_parts(model, base, progress or Progress())
    base.lines = base_loading(model, base)
    return base


def by_its_lines(base):
    exec("\n".join(base.lines), names := {})
    return names["pipeline"]


def assert_holds(base, name, expected):
    """What training reads of a part is this model's or state dict's."""
    stored = base.model(name, torch.float32)
    expected = expected if isinstance(expected, dict) else expected.state_dict()
    assert_same({key: stored.read(key) for key in stored.module.state_dict()}, expected)


def assert_same(actual, expected):
    actual, expected = (dict(one if isinstance(one, dict) else one.state_dict()) for one in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, check_dtype=False)


def other(family):
    """A pipeline of the family, with weights that `pipeline_of` does not have."""
    torch.manual_seed(7)
    return pipelines.FAMILIES[family]()


def original(model, prefix=""):
    tensors = model.state_dict()
    table = original_keys(type(model).__name__, {key: TensorInfo.of(value) for key, value in tensors.items()})
    return {prefix + key: fused.join(tensors.__getitem__) for key, fused in table.items()}


def saved(tensors, file):
    save_file({key: value.clone().contiguous() for key, value in tensors.items()}, file)
    return file


def scaled_fp8(tensors, scale_name="scale_weight", by_row=False):
    """As ComfyUI stores them, and the values that they stand for."""
    stored, meant = dict(tensors), dict(tensors)
    for key, value in tensors.items():
        if value.ndim == 2 and key.endswith(".weight") and "block" in key:
            scale = (value.abs().amax(1, keepdim=True) if by_row else value.abs().max()) / 448
            stored |= {key: (value / scale).to(FP8), key.replace(".weight", f".{scale_name}"): scale}
            stored[key.replace(".weight", ".scale_input")] = torch.tensor(3.0)
            meant[key] = stored[key].float() * scale
    return stored | {"scaled_fp8": torch.zeros(0, dtype=FP8)}, meant


@pytest.mark.parametrize(
    ("family", "suffix", "dtype"),
    [("sdxl", "safetensors", torch.float16), ("sd", "ckpt", torch.float32), sweep("sd2", "safetensors", torch.float32)],
)
def test_a_checkpoint_converts_to_the_bytes_that_diffusers_saves(
    tmp_path, pipeline_of, monkeypatch, family, suffix, dtype
):
    """Stored runs know their base by those bytes."""
    pipeline = other(family).to(dtype)
    tensors = single_file.checkpoint(pipeline) | {"alphas_cumprod": torch.ones(3), "model_ema.decay": torch.ones(2, 2)}
    file = tmp_path / f"one.{suffix}"
    saved(tensors, file) if suffix == "safetensors" else torch.save({"state_dict": tensors, "global_step": 3}, file)
    config = str(pipeline_of(family))
    stock = type(pipeline).from_single_file(str(file), config=config, torch_dtype=dtype, local_files_only=True)
    stock.save_pretrained(tmp_path / "stock")
    stock.unet.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    base = fetched(file, notes := Notes(), config=config)

    def identities(folder, pattern="*/*"):
        files = [file for file in files_in(folder, [pattern]) if file.suffix and ".index." not in file.name]
        return {str(file.relative_to(folder)): identity_of([file]) for file in files}

    assert identities(base.folder) == identities(tmp_path / "stock")
    assert "No part uses these weights of" in notes.text
    assert "model_ema.decay" in notes.text
    assert all(key.startswith("text_model.") for key in base.model("text_encoder", dtype).saved_layout("fp32", ()))
    monkeypatch.setattr(file_parts, "_SHARD_SIZE", "20KB")
    monkeypatch.setattr(file_parts, "_MAPPED_BYTES", 20_000)
    part = file_parts.FilePart(file_parts.SingleFile(file), base, "unet")
    part.check()
    (tmp_path / "ours").mkdir()
    part.save(tmp_path / "ours")
    assert identities(tmp_path / "ours", "*.safetensors") == identities(tmp_path / "shards", "*.safetensors")


def test_a_checkpoint_keeps_each_parts_type_and_its_zero_terminal_snr(tmp_path):
    pipeline = pipelines.sd()
    pipeline.scheduler = diffusers.PNDMScheduler()
    pipeline.save_pretrained(tmp_path / "settings")
    pipeline.unet.to(torch.bfloat16)
    marks = {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    file = saved(single_file.checkpoint(pipeline) | marks, tmp_path / "a.safetensors")
    base = fetched(file, config=tmp_path / "settings")

    for part in ("unet", "vae"):
        stored = load_file(base.folder / part / "diffusion_pytorch_model.safetensors")
        torch.testing.assert_close(stored, dict(getattr(pipeline, part).state_dict()), atol=0, rtol=0)
    assert pipelines.load(base.folder).scheduler.alphas_cumprod[-1] == 0
    with pytest.raises(UsageError, match="predicts v"):
        fetched(tmp_path / "settings", parts={"unet": file})


@pytest.mark.parametrize("family", ["flux", "flux2", "qwen_image", sweep("sd3"), sweep("z_image")])
def test_every_part_may_be_a_file_with_the_original_keys(tmp_path, pipeline_of, family):
    pipeline = other(family)
    models = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    files = {name: saved(original(model), tmp_path / f"{name}.safetensors") for name, model in models.items()}
    base = fetched(files.pop("transformer"), notes := Notes(), config=pipeline_of(family), parts=files)
    loaded = by_its_lines(base)

    for name, model in models.items():
        assert_holds(base, name, model)
        assert_same(getattr(loaded, name), model)
        assert not base.model(name, torch.float32).unused
    assert all(line.startswith("Converting") for line in notes.text.splitlines())
    assert (base.folder / "text_encoder/model.safetensors").resolve() == files["text_encoder"] or family == "sd3"


def test_a_file_of_several_parts_takes_the_others_from_its_config(tmp_path, pipeline_of):
    pipeline = other("sd3")
    clip_l = original(pipeline.text_encoder, "text_encoders.clip_l.transformer.")
    del clip_l["text_encoders.clip_l.transformer.text_projection.weight"]
    tensors = original(pipeline.transformer, PREFIX) | original(pipeline.vae, "first_stage_model.") | clip_l
    tensors |= original(pipeline.text_encoder_2, "text_encoders.clip_g.transformer.")
    file = saved(tensors, tmp_path / "with_clips.safetensors")
    base = fetched(file, notes := Notes(), config=pipeline_of("sd3"))

    for name in ("transformer", "vae"):
        stock = type(getattr(pipeline, name)).from_single_file(str(file), config=str(base.folder), subfolder=name)
        assert_holds(base, name, stock)
    assert_holds(
        base, "text_encoder", pipeline.text_encoder.state_dict() | {"text_projection.weight": torch.eye(7, 10)}
    )
    assert_holds(base, "text_encoder_2", pipeline.text_encoder_2)
    assert_holds(base, "text_encoder_3", pipelines.load(pipeline_of("sd3")).text_encoder_3)
    assert f"has no text_encoder_3, so {pipeline_of('sd3')} gives those weights" in notes.text
    assert "gets the identity as its projection" in notes.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img_in.bias": None}, r"lacks img_in\.bias of the transformer"),
        ({"img_in.bias": torch.ones(5)}, r"img_in\.bias has the shape \(5,\)"),
        ({"double_blocks.2.img_mod.lin.weight": torch.ones(2, 2)}, "double_blocks.2.* has no place for"),
        ({"img_in.weight": torch.ones(24, 16, dtype=torch.int8)}, "quantized in a way that zlaunch does not read"),
        (
            {"img_in.weight": torch.ones(24, 16).to(FP8), "img_in.weight_scale": torch.ones(24, 2)},
            "its img_in.weight_s",
        ),
        ({"img_in.weight": torch.ones(24, 16).to(FP8), "img_in_weight_scale": torch.ones(())}, "its img_in_weight_s"),
        ({"img_in.weight": torch.ones(24, 16).to(FP8), "img_in.pre_quant_scale": torch.ones(16)}, "its img_in.pre_q"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, pipeline_of, change, message):
    tensors = original(other("flux").transformer) | change
    file = saved({key: value for key, value in tensors.items() if value is not None}, tmp_path / "a.safetensors")
    with pytest.raises(UsageError, match=message) as caught:
        fetched(pipeline_of("flux"), parts={"transformer": file})
    assert caught.value.key == "model.parts.transformer"


def test_a_wrong_place_is_refused(tmp_path, pipeline_of):
    vae = saved(original(other("flux").vae), tmp_path / "ae.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(vae.read_bytes()[:-9])
    (tmp_path / "flux.gguf").write_bytes(b"GGUF")
    for parts, message in [
        ({"unet": vae}, "has no unet to replace. It has text_encoder, "),
        ({"transformer": vae}, "holds no transformer"),
        ({"vae": tmp_path / "none.safetensors"}, "there is no"),
        ({"vae": tmp_path}, "Name one of its files: .*ae.safetensors"),
        ({"vae": tmp_path / "cut.safetensors"}, "is truncated"),
        ({"transformer": tmp_path / "flux.gguf"}, "GGUF is not read"),
    ]:
        with pytest.raises(UsageError, match=message):
            fetched(pipeline_of("flux"), parts=parts)
    with pytest.raises(UsageError, match=r"no part has files such as model\.fp16\.safetensors"):
        fetched(pipeline_of("flux"), variant="fp16")


def test_a_folder_that_was_made_for_another_pipeline_is_refused(tmp_path, pipeline_of):
    """Most of these would load, and train."""
    sd3 = pipeline_of("sd3")
    for family, name, place, message in [
        ("sdxl", "vae", pipeline_of("sd"), "its latents_mean is None"),
        ("flux", "vae", pipeline_of("flux2"), "its class is AutoencoderKLFlux2"),
        ("sd3", "text_encoder", sd3 / "text_encoder_2", "its hidden_size is 14, where this text_encoder has 10"),
        ("sd3", "text_encoder", sd3 / "text_encoder_3", "its model_type is t5"),
        ("sd", "unet", pipeline_of("sd2"), "its prediction_type is v_prediction"),
        ("sd", "unet", pipeline_of("sdxl"), "its cross_attention_dim is 24"),
    ]:
        with pytest.raises(UsageError, match=message) as caught:
            fetched(pipeline_of(family), parts={name: place})
        assert caught.value.key == f"model.parts.{name}"
    text = pipelines.load(pipeline_of("sd")).text_encoder.config.to_dict()
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    clip.save_pretrained(tmp_path / "clip")
    assert_holds(fetched(pipeline_of("sd"), parts={"text_encoder": tmp_path / "clip"}), "text_encoder", clip.text_model)


@pytest.mark.sweep
def test_hidream_takes_its_llama_and_that_tokenizer_from_one_folder(tmp_path, pipeline_of):
    folder = shutil.copytree(pipeline_of("hidream"), tmp_path / "base")
    llama = (folder / "text_encoder_4").rename(tmp_path / "llama")
    shutil.copytree((folder / "tokenizer_4").rename(tmp_path / "tokenizer"), llama, dirs_exist_ok=True)
    base = fetched(folder, parts={"text_encoder_4": llama})
    whole = pipelines.load(pipeline_of("hidream"))

    assert_holds(base, "text_encoder_4", whole.text_encoder_4)
    assert by_its_lines(base).tokenizer_4("a hen") == base.load("tokenizer_4")("a hen") == whole.tokenizer_4("a hen")


def test_a_file_replaces_a_quantized_part_and_a_unet_may_stand_alone(tmp_path, pipeline_of):
    folder = shutil.copytree(pipeline_of("sd"), tmp_path / "base")
    amend_config(folder / "unet", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    unet = other("sd").unet
    base = fetched(saved(original(unet), tmp_path / "unet.safetensors"), config=folder)

    assert_holds(base, "unet", unet)
    assert_same(by_its_lines(base).unet, unet)


def test_a_folder_in_plain_fp8_reads_as_its_values(tmp_path):
    pipeline = other("flux")
    pipeline.transformer.to(FP8)
    pipeline.save_pretrained(tmp_path)
    expected = pipeline.transformer.float()

    assert_holds(base := fetched(tmp_path), "transformer", expected)
    assert_same(by_its_lines(base).transformer, expected)


@pytest.mark.parametrize("form", ["plain", "scaled", "by row"])
def test_files_in_fp8_stay_so_and_read_as_their_values(tmp_path, pipeline_of, form):
    pipeline = other("flux")
    files, meant = {}, {}
    for name in ("transformer", "text_encoder_2"):
        tensors = original(getattr(pipeline, name))
        stored = {key: value.to(FP8) for key, value in tensors.items()}
        values = {key: value.float() for key, value in stored.items()}
        if form != "plain":
            stored, values = scaled_fp8(tensors, *(["weight_scale", True] if form == "by row" else ()))
        files[name] = saved(stored, tmp_path / f"{name}.safetensors")
        meant[name] = saved(values, tmp_path / f"{name}-meant.safetensors")
    base = fetched(pipeline_of("flux"), parts=files)
    expected = pipelines.load(fetched(pipeline_of("flux"), parts=meant).folder)
    loaded = by_its_lines(base)

    for name in files:
        assert_holds(base, name, getattr(expected, name))
        assert_same(getattr(loaded, name), getattr(expected, name))
        assert not base.model(name, torch.float32).unused
    key = "single_transformer_blocks.1.attn.to_v.weight"
    scheme, read = base.model("transformer", torch.float32).stored_packing(key)
    weight = expected.transformer.get_parameter(key)
    assert read().codes.nbytes == weight.numel()
    assert torch.equal(scheme.dequantize(read(), weight.shape, torch.float32), weight)


@pytest.mark.sweep
def test_a_folder_that_was_saved_with_bitsandbytes_reads_as_it_dequantizes(tmp_path, pipeline_of, monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    quantizer = "diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)  # It insists on a GPU.
    folder = shutil.copytree(pipeline_of("flux"), tmp_path / "base")
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    for name, library, kind in [
        ("transformer", diffusers, "FluxTransformer2DModel"),
        ("text_encoder_2", transformers, "T5EncoderModel"),
    ]:
        config = library.BitsAndBytesConfig(**settings)
        model = getattr(library, kind).from_pretrained(
            folder / name, quantization_config=config, device_map={"": "cpu"}
        )
        shutil.rmtree(folder / name)
        model.save_pretrained(folder / name)
        stored = PipelineFolder(folder).model(name, torch.float32)
        packed = {key: one for key, one in model.named_parameters() if hasattr(one, "quant_state")}

        assert len(packed) > 8
        for key, weight in packed.items():
            expected = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
            assert torch.equal(stored.read(key), expected.float())
            assert stored.stored_packing(key).scheme.name == "nf4"
        assert torch.equal(getattr(zlaunch.load_pipeline(str(folder)), name).get_parameter(key), expected.float())


def test_a_variant_and_parts_come_from_the_hub_and_nothing_else_does(tmp_path, pipeline_of, monkeypatch):
    from tests.models.test_download import use_hub

    half = other("flux").to(torch.float16)
    shutil.copytree(pipeline_of("flux"), tmp_path / "base")
    half.save_pretrained(tmp_path / "base", variant="fp16", max_shard_size="40KB")
    (tmp_path / "base/text_encoder/model.fp16.safetensors").unlink()
    half.vae.save_pretrained(tmp_path / "vae")
    (tmp_path / "files/split").mkdir(parents=True)
    saved(original(half.text_encoder_2), tmp_path / "files/split/t5.[v1].safetensors")
    saved(original(half.text_encoder), tmp_path / "files/split/unwanted.safetensors")
    keys = {"variant": "fp16", "parts": {"vae": "me/vae", "text_encoder_2": "me/files/split/t5.[v1].safetensors"}}
    with stand_in.serving() as hub:
        for name in ("base", "vae", "files"):
            files = files_in(tmp_path / name, ["**/*"])
            content = {str(file.relative_to(tmp_path / name)): file.read_bytes() for file in files}
            hub.repositories[f"me/{name}"] = stand_in.Repository(False, content)
        monkeypatch.setenv("HF_TOKEN", stand_in.READER)
        use_hub(hub.address, tmp_path / "home", monkeypatch.setattr)
        with shapes_only() as shapes:
            planned = fetched("me/base", **keys)
            assert {planned.model(name, torch.float32).stored_precision for name in ("vae", "transformer")} == {"fp16"}
        assert not list((tmp_path / "home/hub").rglob("*.safetensors"))
        base = fetched("me/base", notes := Notes(), **keys)
        loaded = by_its_lines(base)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.rmtree(base.folder)
    assert fetched("me/base", **keys).folder == base.folder

    downloaded = {
        str(file).partition(stand_in.COMMIT)[2][1:] for file in (tmp_path / "home/hub").rglob("*.safetensors")
    }
    shards = {f"transformer/{file.name}" for file in (tmp_path / "base/transformer").glob("*.fp16-*")}
    rest = {"text_encoder/model.safetensors", "diffusion_pytorch_model.safetensors", "split/t5.[v1].safetensors"}
    assert len(shards) > 1
    assert downloaded == shards | rest == {name for _, name in shapes.to_download}
    for name in ("transformer", "vae", "text_encoder_2"):
        assert_holds(base, name, getattr(half, name))
        assert_same(getattr(loaded, name), getattr(half, name))
    assert "The text_encoder has no fp16 variant" in notes.text
    assert f"'me/vae@{stand_in.COMMIT}'" in base.lines[-1]


def test_diffusers_alone_loads_a_variant_with_a_vae_from_a_file(tmp_path, pipeline_of):
    half = other("sdxl").to(torch.float16)
    half.save_pretrained(shutil.copytree(pipeline_of("sdxl"), tmp_path / "base"), variant="fp16")
    vae = pipelines.sdxl().vae
    parts = {"vae": saved(original(vae), tmp_path / "vae.safetensors"), "text_encoder": pipeline_of("sdxl")}
    base = fetched(tmp_path / "base", variant="fp16", parts=parts)
    loaded = by_its_lines(base)

    assert "zlaunch import" not in "\n".join(base.lines)
    clip = pipelines.load(pipeline_of("sdxl")).text_encoder
    for name, model in {"unet": half.unet, "vae": vae, "text_encoder": clip}.items():
        assert_holds(base, name, model)
        assert_same(getattr(loaded, name), model)


@pytest.fixture
def assembled(tmp_path, pipeline_of):
    """Alice's `model`, with a transformer and a T5 in scaled fp8, and the pipeline that it stands for."""
    (project := tmp_path / "alice").mkdir()
    pipeline = other("flux")
    t5 = original(pipeline.text_encoder_2, "text_encoders.t5xxl.transformer.")
    stored, meant = scaled_fp8(original(pipeline.transformer, PREFIX) | t5)
    clip = original(pipeline.text_encoder, "text_encoders.clip_l.transformer.")
    file = saved(stored | clip, project / "flux.safetensors")
    parts = {"vae": str(saved(original(pipeline.vae), project / "ae.safetensors"))}
    values = saved(meant | clip, tmp_path / "meant.safetensors")
    whole = zlaunch.load_pipeline(values, config=pipeline_of("flux"), parts=parts)
    whole.save_pretrained(tmp_path / "whole")
    return {"path": str(file), "config": str(pipeline_of("flux")), "parts": parts}, whole


def sampled_base(run, **options):
    pipeline = Sampler(loadable_result(run), ExportOptions(**options), Progress()).load()
    pipeline.unload_lora_weights()
    return oracle.weights(pipeline)


def test_a_run_on_an_assembled_base_is_the_run_on_its_folder(tmp_path, assembled, images):
    model, whole = assembled
    keys = {"lora": {}, "export": {"merge": True}, "train": {"steps": 3}}
    spec = pipelines.write_spec(tmp_path / "alice", model["path"], images, 3, model_keys=model, **keys)
    planned = Planner(spec, (), None).forecast().task.described["Quantized"]
    jobs.forked(spec, "train.steps=2")
    job = jobs.forked(spec, "launch.processes=1")
    plain = jobs.forked(pipelines.write_spec(tmp_path, tmp_path / "whole", images, 1, **keys))

    assert planned in " ".join(job.out.split())
    assert job.summary["resumed_from"] == 2
    assert job.column("loss") == pytest.approx(plain.column("loss"), rel=1e-4)
    merged = oracle.weights(pipelines.load(job.output / "merged"))
    torch.testing.assert_close(merged, oracle.weights(pipelines.load(plain.output / "merged")), atol=1e-5, rtol=0)
    assert "alice" not in (job.output / "model/README.md").read_text()
    (told := pipelines.loaded_as_told(job)).unload_lora_weights()
    assert_same(oracle.weights(told), oracle.weights(whole))
    assert_same(sampled_base(plain.output, base=model["path"])["transformer"], whole.transformer)

    shutil.rmtree(json.loads((job.output / "config/run.json").read_text())["export"]["model"])
    run = (tmp_path / "alice").rename(tmp_path / "bob") / "run"
    assert_same(sampled_base(run), oracle.weights(whole))
    export(run / "checkpoints/step-3", tmp_path / "again", ExportOptions(merge=True), Progress())
    assert_same(oracle.weights(pipelines.load(tmp_path / "again")), merged)
    for folder in (run / "merged", tmp_path / "again"):  # ComfyUI finds no weight of a CLIP without this level.
        assert all(key.startswith("text_model.") for key in load_file(folder / "text_encoder/model.safetensors"))

    (tmp_path / "bob").rename(tmp_path / "alice")
    moved = (tmp_path / "alice/ae.safetensors").rename(tmp_path / "moved.safetensors")
    saved(original(pipelines.flux().vae), tmp_path / "alice/ae.safetensors")
    with pytest.raises(UsageError, match=r"model\.parts have changed"):
        sampled_base(job.output)
    with pytest.raises(UsageError, match=r"(?s)other content: .*ae\.safetensors.*another base model"):
        jobs.prepared(spec, "train.steps=4", accept_changes=True)
    assert "from step 3" in jobs.prepared(spec, "train.steps=4", f"model.parts.vae={moved}")[2]


def test_the_denoisers_file_names_the_base(tmp_path, pipeline_of, images):
    file = saved(original(other("sd").unet), tmp_path / "turbo.safetensors")
    keys = {"model_keys": {"parts": {"unet": str(file)}}, "lora": {}, "eval": {"prompts": ["a hen"]}}
    assert (
        "may be a distilled one" in jobs.prepared(pipelines.write_spec(tmp_path, pipeline_of("sd"), images, **keys))[2]
    )


def test_a_changed_part_gets_its_own_cache(tmp_path, pipeline_of, images):
    pipeline = other("flux")
    files = {name: tmp_path / f"{name}.safetensors" for name in ("vae", "text_encoder")}  # converted, and linked
    parts = {name: str(saved(original(getattr(pipeline, name)), file)) for name, file in files.items()}
    spec = SpecFile(pipelines.write_spec(tmp_path, pipeline_of("flux"), images, 1, model_keys={"parts": parts})).spec

    for name, file in files.items():
        before = task_class(spec).prepare(spec, Progress())["identities"]
        saved({key: value * 2 for key, value in load_file(file).items()}, file)
        after = task_class(spec).prepare(spec, Progress())["identities"]
        assert [part for part in before if before[part] != after[part]] == [name]


@pytest.mark.sweep
def test_a_full_result_of_an_assembled_base_is_that_of_its_folder(tmp_path, assembled, images):
    model, _ = assembled
    job = jobs.forked(pipelines.write_spec(tmp_path / "alice", model["path"], images, model_keys=model))
    plain = jobs.forked(pipelines.write_spec(tmp_path, tmp_path / "whole", images, 1))

    weights = (oracle.weights(pipelines.load(one.output / "model")) for one in (job, plain))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.gpu
def test_a_base_in_scaled_fp8_trains_on_a_gpu(tmp_path, assembled, images):
    model, _ = assembled
    keys = {"lora": {}, "train": {"precision": "fp32"}}
    spec = pipelines.write_spec(tmp_path / "alice", model["path"], images, 1, model_keys=model, **keys)
    job = jobs.forked(spec, "launch.device=cuda")
    plain = jobs.forked(pipelines.write_spec(tmp_path, tmp_path / "whole", images, 1, **keys), "launch.device=cuda")

    assert "frozen parameters in fp8" in job.out
    assert job.column("loss") == pytest.approx(plain.column("loss"), rel=1e-4)
