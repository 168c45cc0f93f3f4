"""The tables of original keys, against diffusers' converters, which go the other way."""

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from tests.support import pipelines
from zlaunch.models.original_keys import DENOISER_PREFIX, original_keys
from zlaunch.tensors.reader import TensorInfo

SD3 = {"in_channels": 4, "joint_attention_dim": 27, "caption_projection_dim": 24, "pos_embed_max_size": 9}
SDXL = {
    "block_out_channels": (4, 6, 10),
    "down_block_types": ["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
    "up_block_types": [*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
    "layers_per_block": 2,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 31,
}
SD = {
    "block_out_channels": (4, 6, 10, 10),
    "down_block_types": [*["CrossAttnDownBlock2D"] * 3, "DownBlock2D"],
    "up_block_types": ["UpBlock2D", *["CrossAttnUpBlock2D"] * 3],
    "layers_per_block": 2,
}
MODELS = [
    ("UNet2DConditionModel", pipelines.UNET | SD),
    ("UNet2DConditionModel", pipelines.UNET | SDXL),
    ("AutoencoderKL", pipelines.VAE),
    ("AutoencoderKLQwenImage", {}),
    ("SD3Transformer2DModel", pipelines.DIT | SD3 | {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}),
    ("FluxTransformer2DModel", {"num_layers": 2, "num_single_layers": 2, "guidance_embeds": True}),
    ("ChromaTransformer2DModel", {"num_layers": 2, "num_single_layers": 2}),
    ("Flux2Transformer2DModel", {"num_layers": 2, "num_single_layers": 2}),
    ("Lumina2Transformer2DModel", {"num_layers": 2}),
    ("ZImageTransformer2DModel", {"n_layers": 2}),
    ("AuraFlowTransformer2DModel", {"num_mmdit_layers": 2, "num_single_dit_layers": 2}),
    ("Krea2Transformer2DModel", {"num_layers": 2}),
    ("QwenImage21Transformer2DModel", {"num_layers": 2}),
    ("WanTransformer3DModel", {"num_layers": 2, "image_dim": 1280, "added_kv_proj_dim": 5120}),
    ("HunyuanVideoTransformer3DModel", {"num_layers": 2, "num_single_layers": 2}),
    ("LTXVideoTransformer3DModel", {"num_layers": 2}),
]


def numbered(shapes):
    """Tensors of one column, in which each row has a value of its own. Some converters know only published heights."""
    tensors, start = {}, 0
    for key, shape in shapes.items():
        rows = torch.arange(start, start + shape[0], dtype=torch.float32)
        tensors[key] = rows.view(-1, *[1] * (len(shape) - 1))
        tensors[key] = tensors[key].expand(shape) if key.endswith("table") else tensors[key]
        start += shape[0]
    return tensors


@pytest.mark.parametrize(("name", "settings"), MODELS, ids=[name for name, _ in MODELS])
def test_diffusers_converts_the_original_keys_back(name, settings):
    with torch.device("meta"):
        model = getattr(diffusers, name)(**settings)
    tensors = numbered({key: value.shape for key, value in model.state_dict().items()})
    fused = original_keys(name, {key: TensorInfo.of(value) for key, value in tensors.items()})
    original = {key: one.join(tensors.get) for key, one in fused.items()}
    assert {key: TensorInfo.of(value) for key, value in original.items()} == {k: f.info for k, f in fused.items()}
    assert original.keys() != tensors.keys()

    split = {name: part for key, one in fused.items() for name, part in one.split(original[key]).items()}
    torch.testing.assert_close(split, tensors, rtol=0, atol=0)

    prefix = DENOISER_PREFIX if name.startswith("UNet") else ""
    convert = SINGLE_FILE_LOADABLE_CLASSES[name.replace("KLQwenImage", "KLWan")]["checkpoint_mapping_fn"]
    back = convert(checkpoint={prefix + key: value for key, value in original.items()}, config=model.config)
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)
