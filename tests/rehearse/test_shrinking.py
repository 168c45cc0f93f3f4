"""From full-size configs to miniatures that the stock loaders take and run. No ranks."""

import pytest
import torch
import transformers

from tests.support import full_size, pipelines
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.rehearse.language import CannotShrink, shrunk, try_text
from zlaunch.rehearse.miniature import fitted_lora
from zlaunch.rehearse.pipeline import save_pipeline
from zlaunch.spec import Spec
from zlaunch.spec.schema import LoraSpec
from zlaunch.tasks.diffusion.families import family_of

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
# Each with a name that must survive: a kind of layer that the first layers lack, or a part of its own.
ARCHITECTURES = [
    ("llama", {"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64}, "mlp.down_proj"),
    ("gpt2", {}, "attn.c_attn"),
    ("phi3", {"rope_parameters": LONG_ROPE, "max_position_embeddings": 131072}, "qkv_proj"),
    ("qwen3_moe", {}, "mlp.experts"),
    ("deepseek_v3", {}, "shared_experts"),
    ("qwen3_next", {}, "self_attn.q_proj"),
    ("jamba", {}, "self_attn.q_proj"),
    ("mamba2", {}, "mixer.in_proj"),
    ("zamba2", {}, "shared_transformer"),
    ("gemma3", {}, "vision_tower"),
    ("qwen2_5_vl", full_size.QWEN25_VL_7B, "visual.merger"),
]


@pytest.mark.parametrize(("architecture", "settings", "name"), ARCHITECTURES, ids=[one[0] for one in ARCHITECTURES])
def test_a_language_model_keeps_its_class_vocabulary_and_kinds_of_layers(tmp_path, architecture, settings, name):
    config = transformers.CONFIG_MAPPING[architecture](**settings)
    model = shrunk(config, tmp_path, try_text)

    real = config.get_text_config()
    small = model.config.get_text_config()
    assert type(model.config) is type(config)
    assert model(torch.tensor([[7, 8, 9]])).logits.shape == (1, 3, real.vocab_size)
    assert model.num_parameters() < 2 * 32 * real.vocab_size + 1e6
    assert any(name in found for found, _ in model.named_parameters())
    assert set(getattr(small, "layer_types", None) or ()) == set(getattr(real, "layer_types", None) or ())
    assert getattr(small, "tie_word_embeddings", None) == getattr(real, "tie_word_embeddings", None)


def test_a_model_of_which_no_miniature_runs_is_refused_with_the_cause(tmp_path):
    with pytest.raises(CannotShrink, match=r"no miniature of this llama works \(ZeroDivisionError"):
        shrunk(transformers.LlamaConfig(num_hidden_layers=2), tmp_path, lambda _: 1 / 0)


@pytest.mark.parametrize("name", pipelines.EVERY_CASE)
def test_a_pipeline_draws_at_the_real_scale_of_its_vae(tmp_path, name):
    spec = Spec(task="diffusion", output="unused")
    real = family_of(PipelineFolder(full_size.save_pipeline(tmp_path / "real", name)), spec)
    models = save_pipeline(real, tmp_path / "small")

    small = family_of(PipelineFolder(tmp_path / "small"), spec)
    for fact in ("name", "vae_scale", "latent_channels", "multiple", "default_resolution", "embeds_guidance"):
        assert getattr(small, fact) == getattr(real, fact)
    assert models[real.denoiser].num_parameters() < 2e6
    pipeline = pipelines.load(tmp_path / "small")
    options = small.sampling_arguments(pipeline, (64, 96), 2, small.default_sampling(small.base).guidance)
    (image,) = pipeline(prompt="a fox", output_type="pt", **options).images
    assert image.shape[1:] == (96, 64)
    assert image.isfinite().all()


def test_names_of_late_layers_go_to_the_first_layer_of_their_kind():
    modules = ["layers.0", "layers.0.mlp.up", "layers.1", "layers.1.mlp.up", "layers.1.attn.to_out.0", "head"]
    targets = ["layers.30.mlp.up", "31.mlp.up", "layers.1.mlp.up", "layers.7.attn.to_out.0", "to_out.0", "w1"]
    fitted = fitted_lora(LoraSpec(targets=targets, also_train=["head", "layers.31"]), modules)

    assert fitted.targets == [
        "layers.0.mlp.up",
        "0.mlp.up",
        "layers.1.mlp.up",
        "layers.1.attn.to_out.0",
        "to_out.0",
        "w1",
    ]
    assert fitted.also_train == ["head", "layers.0"]


@pytest.mark.parametrize("architecture", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_tower_still_feeds_its_language_model(tmp_path, architecture):
    """These models' processors need torchvision, so the patches are made here."""
    config = transformers.CONFIG_MAPPING[architecture]()
    config.text_config.rope_parameters["mrope_section"] = [16, 24, 24]
    model = shrunk(config, tmp_path, try_text)
    tower = config.vision_config

    tokens = torch.tensor([[config.vision_start_token_id, *[config.image_token_id] * 4, 7]])
    inputs = {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": (tokens == config.image_token_id).int()}
    patches = torch.randn(16, 3 * tower.temporal_patch_size * tower.patch_size**2, requires_grad=True)
    model(tokens, pixel_values=patches, **inputs).logits[0, -1, 0].backward()
    assert patches.grad.any()
    assert all(weight.grad is not None for weight in model.model.visual.parameters())
