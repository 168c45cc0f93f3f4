"""A pipeline's LoRA is read with its right strength, in each tool's keys and in our own file for ComfyUI."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import pipelines
from tests.support.sweeps import sweep
from tests.support.tasks import checked_task
from zlaunch.adapters.methods import adapter_layers
from zlaunch.adapters.saved import read_diffusers_lora
from zlaunch.errors import UsageError
from zlaunch.models.component import trainable
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.run.folder import RunFolder

ATTENTION = "transformer.transformer_blocks.0.attn"
T5_QUERY = "text_encoder_2.encoder.block.0.layer.0.SelfAttention.q"
QKV = [f"{ATTENTION}.to_{letter}" for letter in "qkv"]


def models_of(task):
    return torch.nn.ModuleDict({name: component.module for name, component in task.components.items()})


def updates(models):
    return {name: layer.get_delta_weight("default") for name, layer in adapter_layers(models).items()}


def read(base, file):
    parts = read_diffusers_lora(PipelineFolder(base), file)
    return torch.nn.ModuleDict({name: part.module for name, part in parts.items()})


def save_kohyas(file, stem, shape, rank=4, alpha=0.5, **others):
    """Returns the update."""
    down, up = torch.randn(rank, *shape[1:]), torch.randn(shape[0], rank, *[1] * (len(shape) - 2))
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(alpha), **others}
    save_file({f"{stem}.{key}": value for key, value in tensors.items()}, file)
    return (up.flatten(1) @ down.flatten(1)).view(shape) * alpha / rank


@pytest.mark.parametrize(
    ("family", "stem", "layers"),
    [
        ("flux", QKV[0], QKV[:1]),  # The stock loader drops this alpha.
        ("flux", "lycoris_transformer_blocks_0_attn_to_q", QKV[:1]),
        ("flux", "lora_unet_double_blocks_0_img_attn_qkv", QKV),
        ("flux", "lora_te3_encoder_block_0_layer_0_SelfAttention_q", [T5_QUERY]),
        ("sd", "lora_unet_input_blocks_1_0_in_layers_2", ["unet.down_blocks.0.resnets.0.conv1"]),
        sweep("chroma", "diffusion_model.double_blocks.0.img_attn.qkv", QKV),
        sweep("sd3", "lora_unet_joint_blocks_0_x_block_attn_qkv", QKV),
        sweep("sd3", "lora_transformer_transformer_blocks_0_attn_to_q", QKV[:1]),
    ],
)
def test_other_tools_keys_give_the_update_that_they_mean(tmp_path, pipeline_of, family, stem, layers):
    base, file = pipeline_of(family), tmp_path / "style.safetensors"
    parts = torch.nn.ModuleDict({part: PipelineFolder(base).weightless(part) for part in [layers[0].split(".")[0]]})
    rows, *others = parts.get_submodule(layers[0]).weight.shape
    expected = save_kohyas(file, stem, (rows * len(layers), *others))

    torch.testing.assert_close(updates(read(base, file)), dict(zip(layers, expected.split(rows), strict=True)))


@pytest.mark.parametrize("alpha", [0.1, 0.5, 12.0])
def test_kohyas_keys_give_the_very_values_of_the_stock_loader(tmp_path, pipeline_of, alpha):
    """A checkpoint has the digest of its `lora.init`, and earlier versions read that with the stock loader."""
    base, file = pipeline_of("qwen_image"), tmp_path / "style.safetensors"
    shape = PipelineFolder(base).weightless("transformer").transformer_blocks[0].attn.to_q.weight.shape
    save_kohyas(file, "lora_unet_transformer_blocks_0_attn_to_q", shape, alpha=alpha)

    layer = read(base, file).get_submodule(QKV[0])
    found = {f"{QKV[0]}.{half}.weight": getattr(layer, half).default.weight for half in ("lora_A", "lora_B")}
    expected = PipelineFolder(base).pipeline_class.lora_state_dict(load_file(file))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert layer.scaling == {"default": 1}


def test_a_file_that_would_be_read_in_part_is_refused(tmp_path, pipeline_of):
    base, file = pipeline_of("flux"), tmp_path / "style.safetensors"
    shape = PipelineFolder(base).weightless("transformer").transformer_blocks[0].attn.to_q.weight.shape
    for others, refusal in (({"dora_scale": torch.ones(1)}, "no plain LoRA"), ({"diff": torch.ones(1)}, "no layer")):
        save_kohyas(file, QKV[0], shape, **others)
        with pytest.raises(UsageError, match=refusal):
            read(base, file)
    for stem, refusal in (("diffusion_model.double_blocks.0.img_attn.qkv", "can't be split"), (QKV[0], "another size")):
        save_file({f"{stem}.lokr_w1": torch.ones(1, 1), f"{stem}.lokr_w2": torch.ones(shape[0], 5)}, file)
        with pytest.raises(UsageError, match=refusal):
            read(base, file)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen_image", {}),
        ("sd", {"conv_rank": 3, "conv_alpha": 1}),
        sweep("sdxl", {"method": "lokr", "conv_rank": 1}),
        *(sweep(family, {"targets": ["all-linear"]}) for family in pipelines.WITH_LORA),
        *(
            sweep(family, {"method": "lokr", "targets": ["to_out.0", "re:q(_proj)?$"]})
            for family in ("flux", "z_image")
        ),
    ],
)
def test_the_comfyui_file_starts_a_run_with_the_same_updates(tmp_path, pipeline_of, images, family, keys):
    base = pipeline_of(family)
    parts = [path.name for path in base.iterdir() if path.name.startswith(("unet", "transformer", "text_encoder"))]
    lora = {"rank": 2, "alpha": 6, **keys}
    train = {"components": parts, "freeze": ["text_projection"] if family == "sd3" else []}  # ComfyUI skips that.
    first, _ = checked_task(pipelines.write_spec(tmp_path, base, images, lora=lora, train=train))
    trained = {name: value.data.normal_() for name, value in trainable(models_of(first)).items()}
    first.save_snapshot(trained.items(), RunFolder(tmp_path / "saved"), 1)
    (file,) = (tmp_path / "saved/loras").glob("*.safetensors")

    second, _ = checked_task(pipelines.write_spec(tmp_path, base, images, lora={"init": str(file)}))
    expected = {name: update for name, update in updates(models_of(first)).items() if not name.endswith("lm_head")}
    torch.testing.assert_close(updates(models_of(second)), expected, atol=0.05, rtol=0.02)  # The file has 16 bits.
