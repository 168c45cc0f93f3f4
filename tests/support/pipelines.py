"""Tiny pipelines of the real classes, one for each family, and images to train them on."""

import json
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support import jobs, sweeps

SIDE = 16
# These pipelines fix their VAE's scale, or what a size must be divisible by.
LARGER_SIDES = {"Lumina2Pipeline": 64, "CogView4Pipeline": 64, "SanaPipeline": 128, "QwenImage21Pipeline": 128}
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think></think>{% endif %}"
)
PARTS_CHAT = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VAE = {
    "block_out_channels": (6, 10),
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "norm_num_groups": 2,
    "layers_per_block": 1,
    "latent_channels": 4,
}
FOUR_LEVELS = {key: [VAE[key][0]] * 4 for key in ("block_out_channels", "down_block_types", "up_block_types")}
UNET = {
    "sample_size": SIDE // 2,
    "block_out_channels": (6, 10),
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "norm_num_groups": 2,
    "layers_per_block": 1,
    "attention_head_dim": 2,
}
STATISTICS = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.5, 1.0, 2.0]}
FLOW_SOLVER = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "clip_sample": False}
LANGUAGE_MODEL = {"vocab_size": 261, "hidden_size": 12, "intermediate_size": 17, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
DIT = {"in_channels": 16, "num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 3}


def _clip(suffix="", width=10, projected=False, positions=23):
    words = [*BYTES, *(f"{byte}</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"]
    config = transformers.CLIPTextConfig(
        vocab_size=len(words), hidden_size=width, intermediate_size=13, projection_dim=7, num_hidden_layers=3,
        num_attention_heads=2, max_position_embeddings=positions, bos_token_id=512, eos_token_id=513, pad_token_id=513,
    )  # fmt: skip
    vocabulary = {word: index for index, word in enumerate(words)}
    model_class = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=23)
    return {f"text_encoder{suffix}": model_class(config), f"tokenizer{suffix}": tokenizer}


def _t5(suffix, width, model_class=transformers.T5EncoderModel):
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz0123456789"]]
    config = model_class.config_class(
        vocab_size=len(pieces), d_model=width, d_kv=5, d_ff=11, num_layers=2, num_heads=2, dropout_rate=0.0
    )
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    return {f"text_encoder{suffix}": model_class(config), f"tokenizer{suffix}": tokenizer}


def _qwen_tokenizer(template=CHAT):
    vocabulary = {word: index for index, word in enumerate([*BYTES, "<|endoftext|>", "<|im_start|>", "<|im_end|>"])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=template)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


def _qwen3(model_class, layers):
    config = transformers.Qwen3Config(
        **LANGUAGE_MODEL, **HEADS, head_dim=6, num_hidden_layers=layers, tie_word_embeddings=True
    )
    return {"text_encoder": model_class(config), "tokenizer": _qwen_tokenizer()}


def _bos_tokenizer(**settings):
    """It begins each text with a token of its own, and pads on the left, as Gemma's does."""
    vocabulary = {word: index for index, word in enumerate([*BYTES, "<s>", "</s>", "<pad>"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    usual = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "padding_side": "left"}
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, **usual | settings)


def _processor(tokenizer, template):
    """Pixtral's and Qwen3-VL's need torchvision. On text, this one does what they do."""
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    return transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), tokenizer, chat_template=template)


def _mistral3(model_class, layers):
    text = LANGUAGE_MODEL | HEADS | {"model_type": "mistral", "head_dim": 6, "num_hidden_layers": layers}
    vision = {"hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"model_type": "pixtral", "image_size": 4, "patch_size": 2}
    return model_class(transformers.Mistral3Config(text_config=text, vision_config=vision))


def _gemma2():
    config = transformers.Gemma2Config(**LANGUAGE_MODEL, **HEADS, head_dim=6, num_hidden_layers=3)
    return {"text_encoder": transformers.Gemma2Model(config), "tokenizer": _bos_tokenizer()}


def _qwen3_vl(model_class, layers):
    rope = {"rope_type": "default", "mrope_section": [1, 1, 1], "rope_theta": 1e6}
    text = LANGUAGE_MODEL | HEADS | {"num_hidden_layers": layers, "head_dim": 6, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 9, "num_heads": 2, "out_hidden_size": 12}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    return model_class(transformers.Qwen3VLConfig(text_config=text, vision_config=vision))


def _qwen_vae():
    return diffusers.AutoencoderKLQwenImage(
        base_dim=6, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False], **STATISTICS
    )


def _awake(model):
    """Some layers start at zero, and would hide all that goes before them."""
    for parameter in model.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.1)
    return model


def _shifted_vae(**settings):
    return diffusers.AutoencoderKL(**VAE | settings, scaling_factor=1.7, shift_factor=0.3, use_quant_conv=False)


def _flow(**settings):
    return diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, **settings)


def sd(prediction_type="epsilon", linear=False):
    return diffusers.StableDiffusionPipeline(
        **_clip(),
        vae=diffusers.AutoencoderKL(**VAE, scaling_factor=0.7),
        unet=diffusers.UNet2DConditionModel(**UNET, cross_attention_dim=10, use_linear_projection=linear),
        scheduler=diffusers.DDIMScheduler(**BETAS, steps_offset=1, prediction_type=prediction_type),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sd2():
    return sd("v_prediction", linear=True)


def sdxl():
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + 7}
    return diffusers.StableDiffusionXLPipeline(
        **_clip(),
        **_clip("_2", width=14, projected=True),
        vae=diffusers.AutoencoderKL(**VAE, scaling_factor=0.7, **STATISTICS),
        unet=diffusers.UNet2DConditionModel(
            **UNET, **added, cross_attention_dim=24, addition_embed_type="text_time", use_linear_projection=True
        ),
        scheduler=diffusers.DDIMScheduler(**BETAS, steps_offset=1),
    )


def sd3():
    transformer = diffusers.SD3Transformer2DModel(
        **DIT | {"in_channels": 4}, out_channels=4, sample_size=SIDE // 2, joint_attention_dim=27,
        caption_projection_dim=24, pooled_projection_dim=14, pos_embed_max_size=9,
    )  # fmt: skip
    encoders = _clip(projected=True) | _clip("_2", width=14, projected=True) | _t5("_3", width=27)
    return diffusers.StableDiffusion3Pipeline(transformer, _flow(), _shifted_vae(), **encoders)


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        **DIT, num_single_layers=2, joint_attention_dim=13, pooled_projection_dim=10, axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
    )  # fmt: skip
    scheduler = _flow(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, _shifted_vae(), **_clip(), **_t5("_2", 13), transformer=transformer)


def _flux2_vae():
    vae = diffusers.AutoencoderKLFlux2(**VAE)
    vae.bn.running_mean.normal_(std=0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    return vae


def _flux2_transformer(guidance_embeds):
    return diffusers.Flux2Transformer2DModel(
        **DIT, num_single_layers=2, joint_attention_dim=36, timestep_guidance_channels=8, axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=guidance_embeds,
    )  # fmt: skip


def flux2():
    vae, transformer = _flux2_vae(), _flux2_transformer(guidance_embeds=False)
    encoder = _qwen3(transformers.Qwen3ForCausalLM, layers=28)
    return diffusers.Flux2KleinPipeline(_flow(use_dynamic_shifting=True), vae, **encoder, transformer=transformer)


def _qwen25_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 1], "rope_theta": 1e6}
    text = LANGUAGE_MODEL | HEADS | {"num_hidden_layers": 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 9, "num_heads": 2, "out_hidden_size": 12}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"patch_size": 2})
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def qwen_image():
    vae = _qwen_vae()
    transformer = diffusers.QwenImageTransformer2DModel(
        **DIT, out_channels=4, joint_attention_dim=12, axes_dims_rope=(2, 2, 4)
    )
    encoder = _qwen25_vl()
    return diffusers.QwenImagePipeline(_flow(use_dynamic_shifting=True), vae, encoder, _qwen_tokenizer(), transformer)


def z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4, dim=24, n_layers=2, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=12,
        axes_dims=[2, 2, 4], axes_lens=[600, 32, 32],
    )  # fmt: skip
    encoder = _qwen3(transformers.Qwen3Model, layers=3)
    return diffusers.ZImagePipeline(_flow(), _shifted_vae(), **encoder, transformer=transformer)


def flux2_dev():
    encoder = _mistral3(transformers.Mistral3ForConditionalGeneration, layers=31)
    tokenizer = _processor(_bos_tokenizer(), PARTS_CHAT)
    scheduler = _flow(use_dynamic_shifting=True)
    return diffusers.Flux2Pipeline(scheduler, _flux2_vae(), encoder, tokenizer, _flux2_transformer(True))


def chroma():
    transformer = diffusers.ChromaTransformer2DModel(
        **DIT, num_single_layers=2, joint_attention_dim=13, axes_dims_rope=(2, 2, 4), approximator_num_channels=8,
        approximator_hidden_dim=11, approximator_layers=1,
    )  # fmt: skip
    return diffusers.ChromaPipeline(_flow(), _shifted_vae(), **_t5("", 13), transformer=transformer)


def sana():
    levels = {
        "block_out_channels": [4] * 6,
        "layers_per_block": [0, 1, 1, 1, 1, 1],
        "qkv_multiscales": [()] * 5 + [(3,)],
    }
    levels["block_types"] = ["ResBlock"] * 5 + ["EfficientViTBlock"]
    halves = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in levels.items()}
    vae = diffusers.AutoencoderDC(latent_channels=4, attention_head_dim=2, scaling_factor=0.4, **halves)
    transformer = diffusers.SanaTransformer2DModel(
        **DIT | {"in_channels": 4}, out_channels=4, num_cross_attention_heads=2, cross_attention_head_dim=12,
        cross_attention_dim=24, caption_channels=12, sample_size=4, timestep_scale=0.5,
    )  # fmt: skip
    scheduler = diffusers.DPMSolverMultistepScheduler(**FLOW_SOLVER)
    return diffusers.SanaPipeline(**_gemma2(), vae=vae, transformer=transformer, scheduler=scheduler)


def lumina2():
    transformer = diffusers.Lumina2Transformer2DModel(
        sample_size=8, in_channels=4, hidden_size=24, num_layers=2, num_refiner_layers=1, num_attention_heads=3,
        num_kv_heads=1, multiple_of=5, axes_dim_rope=(4, 2, 2), cap_feat_dim=12,
    )  # fmt: skip
    return diffusers.Lumina2Pipeline(transformer, _flow(), _shifted_vae(**FOUR_LEVELS), **_gemma2())


def hidream():
    transformer = diffusers.HiDreamImageTransformer2DModel(
        **DIT | {"in_channels": 4, "num_layers": 1}, patch_size=2, num_single_layers=2, caption_channels=[13, 12],
        text_emb_dim=14, axes_dims_rope=(4, 2, 2), max_resolution=(8, 8), llama_layers=[0, 1, 1],
    )  # fmt: skip
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LANGUAGE_MODEL, **HEADS, num_hidden_layers=2))
    encoders = _clip(projected=True, positions=130) | _clip("_2", 14, projected=True, positions=130) | _t5("_3", 13)
    encoders |= {"text_encoder_4": llama, "tokenizer_4": _bos_tokenizer(padding_side="right")}
    scheduler = diffusers.UniPCMultistepScheduler(**FLOW_SOLVER)
    return diffusers.HiDreamImagePipeline(scheduler, _shifted_vae(), **encoders, transformer=transformer)


def qwen_image21():
    vae = diffusers.AutoencoderKLQwenImage21(
        base_dim=4, decoder_base_dim=4, z_dim=4, dim_mult=[1] * 5, num_res_blocks=1, **STATISTICS
    )
    transformer = diffusers.QwenImage21Transformer2DModel(
        **DIT | {"in_channels": 4}, out_channels=4, context_in_dim=12, axes_dims_rope=(4, 2, 2)
    )
    encoder = _qwen3_vl(transformers.Qwen3VLForConditionalGeneration, layers=2)
    processor = _processor(_qwen_tokenizer(), PARTS_CHAT.removeprefix("{{ bos_token }}"))
    return diffusers.QwenImage21Pipeline(_flow(use_dynamic_shifting=True), vae, encoder, processor, _awake(transformer))


def krea2():
    transformer = diffusers.Krea2Transformer2DModel(
        **DIT, num_key_value_heads=1, intermediate_size=17, timestep_embed_dim=8, text_hidden_dim=12, num_text_layers=2,
        text_num_attention_heads=2, text_num_key_value_heads=2, text_intermediate_size=11, num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    encoder = _qwen3_vl(transformers.Qwen3VLModel, layers=4)
    scheduler = _flow(use_dynamic_shifting=True)
    return diffusers.Krea2Pipeline(scheduler, _qwen_vae(), encoder, _qwen_tokenizer(), _awake(transformer), [1, 2])


def ernie():
    transformer = diffusers.ErnieImageTransformer2DModel(
        hidden_size=24, num_attention_heads=3, num_layers=2, ffn_hidden_size=17, in_channels=16, out_channels=16,
        text_in_dim=12, rope_axes_dim=(4, 2, 2),
    )  # fmt: skip
    encoder = _mistral3(transformers.Mistral3Model, layers=3)
    return diffusers.ErnieImagePipeline(_awake(transformer), _flux2_vae(), encoder, _bos_tokenizer(), _flow())


def aura_flow():
    transformer = diffusers.AuraFlowTransformer2DModel(
        sample_size=8, num_mmdit_layers=1, num_single_dit_layers=2, attention_head_dim=8, num_attention_heads=3,
        joint_attention_dim=13, caption_projection_dim=24, pos_embed_max_size=81,
    )  # fmt: skip
    transformer.time_step_proj.linear_2.weight.data *= 5  # Its gates have no bias, and would all but close.
    encoder, vae = _t5("", 13, transformers.UMT5EncoderModel), diffusers.AutoencoderKL(**VAE, scaling_factor=0.7)
    return diffusers.AuraFlowPipeline(**encoder, vae=vae, transformer=transformer, scheduler=_flow())


def ideogram4():
    sizes = {"intermediate_size": 17, "adaln_dim": 7, "llm_features_dim": 13 * 12, "mrope_section": (2, 1, 1)}
    transformers_ = [_awake(diffusers.Ideogram4Transformer2DModel(**DIT, **sizes)) for _ in range(2)]
    encoder = _qwen3_vl(transformers.Qwen3VLModel, layers=36)
    tokenizer = _qwen_tokenizer(PARTS_CHAT.removeprefix("{{ bos_token }}"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.Ideogram4Pipeline(scheduler, _flux2_vae(), encoder, tokenizer, *transformers_)


def cogview4():
    transformer = diffusers.CogView4Transformer2DModel(
        **DIT | {"in_channels": 4}, out_channels=4, text_embed_dim=12, time_embed_dim=7, condition_dim=4, sample_size=8
    )
    config = transformers.GlmConfig(
        **LANGUAGE_MODEL, **HEADS, head_dim=8, num_hidden_layers=3, pad_token_id=258, eos_token_id=257
    )
    scheduler = _flow(use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75)
    vae = _shifted_vae(**FOUR_LEVELS)
    return diffusers.CogView4Pipeline(_bos_tokenizer(), transformers.GlmModel(config), vae, transformer, scheduler)


def ovis():
    transformer = diffusers.OvisImageTransformer2DModel(
        **DIT, out_channels=16, num_single_layers=2, joint_attention_dim=12, axes_dims_rope=(2, 2, 4)
    )
    encoder, scheduler = _qwen3(transformers.Qwen3Model, layers=2), _flow(use_dynamic_shifting=True)
    return diffusers.OvisImagePipeline(scheduler, _shifted_vae(), **encoder, transformer=transformer)


def pixart():
    transformer = diffusers.PixArtTransformer2DModel(
        **DIT | {"in_channels": 4}, cross_attention_dim=24, caption_channels=13, sample_size=8
    )
    vae, scheduler = diffusers.AutoencoderKL(**VAE, scaling_factor=0.7), diffusers.DPMSolverMultistepScheduler()
    return diffusers.PixArtSigmaPipeline(**_t5("", 13), vae=vae, transformer=transformer, scheduler=scheduler)


def longcat():
    """Its pipeline draws 16 channels, whatever the VAE has."""
    transformer = diffusers.LongCatImageTransformer2DModel(
        **DIT | {"in_channels": 64}, num_single_layers=2, joint_attention_dim=12, axes_dims_rope=(2, 2, 4)
    )
    scheduler, vae = _flow(use_dynamic_shifting=True), _shifted_vae(latent_channels=16)
    processor = _processor(_qwen_tokenizer(), PARTS_CHAT)
    return diffusers.LongCatImagePipeline(scheduler, vae, _qwen25_vl(), _qwen_tokenizer(), processor, transformer)


def bria():
    transformer = diffusers.BriaTransformer2DModel(
        **DIT, num_single_layers=2, joint_attention_dim=13, axes_dims_rope=(2, 2, 4)
    )
    return diffusers.BriaPipeline(transformer, _flow(use_dynamic_shifting=True), _shifted_vae(), **_t5("", 13))


FAMILIES = {build.__name__: build for build in (sd, sd2, sdxl, sd3, flux, flux2, qwen_image, z_image)}
FURTHER = {
    build.__name__: build
    for build in (flux2_dev, chroma, sana, lumina2, hidream, qwen_image21, krea2, ernie, aura_flow)
} | {build.__name__: build for build in (ideogram4, cogview4, ovis, pixart, longcat, bria)}
EVERY = FAMILIES | FURTHER
EVERY_CASE = sweeps.each(EVERY, always=FAMILIES)  # for `parametrize`
WITH_LORA = [name for name in EVERY if name != "pixart"]
LORA_CASES = sweeps.each(WITH_LORA, always=FAMILIES)


def save(folder, family, dtype=torch.float32):
    torch.manual_seed(1234)
    EVERY[family]().to(dtype).save_pretrained(folder)
    return folder


def load(folder, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def side_of(folder):
    """The resolution at which a tiny pipeline has a few patches."""
    index = Path(folder, "model_index.json")
    return LARGER_SIDES.get(index.is_file() and json.loads(index.read_text()).get("_class_name"), SIDE)


def sizes_for(folder, sizes):
    """Sizes that are meant for a resolution of `SIDE`, scaled to this pipeline's."""
    return [(width * side_of(folder) // SIDE, height * side_of(folder) // SIDE) for width, height in sizes]


def loaded_as_told(job):
    """By the lines of Python that the run ended with."""
    names = {}
    exec(job.summary["results"][0]["python"], names)
    return names["pipeline"]


def denoiser_name(pipeline):
    return "unet" if hasattr(pipeline, "unet") else "transformer"


def image(size, seed):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def save_images(folder, sizes, seed=0):
    """Each has a caption of its own length. Returns the images and captions, in file order."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [(image(size, seed + row), f"a {'red ' * (row % 3)}fox {seed + row}") for row, size in enumerate(sizes)]
    for row, (photo, caption) in enumerate(rows):
        photo.save(folder / f"{row:02}.png")
        (folder / f"{row:02}.txt").write_text(caption)
    return rows


def write_spec(folder, model, data, ranks=2, data_keys=None, train=None, **sections):
    data_keys, train = (
        {"resolution": side_of(model)} | (data_keys or {}),
        {"steps": 2, "max_grad_norm": 0} | (train or {}),
    )
    return jobs.write_spec(folder, model, data, ranks, task="diffusion", data_keys=data_keys, train=train, **sections)
