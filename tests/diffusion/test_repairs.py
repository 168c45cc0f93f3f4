"""Training, `load_pipeline` and a card's lines all read a prompt as transformers 4 did."""

import json

import pytest
import torch

from tests.diffusion.test_conditioning import family_for
from tests.diffusion.test_datasets import task_of
from tests.diffusion.test_editing import view_of
from tests.support import editing, exports, pipelines
from zlaunch import load_pipeline
from zlaunch.tasks.base import CPU
from zlaunch.tasks.diffusion.conditioning import Prompt


def loaded_every_way(base, run):
    models = exports.models_of(base, run, ["transformer"], lora={"targets": ["to_q"]}, export={"merge": True})
    results = exports.save(models)
    for kind in ("LoRA", "merged pipeline"):
        exec(results[kind].python, scope := {})
        yield scope["pipeline"]
    yield load_pipeline(base)


def trained_on(base, pipeline, prompt):
    encoder = family_for(base, data={"resolution": 64}).encoders["text_encoder"]
    return encoder.encode_prompts(pipeline.text_encoder, [prompt], CPU)[0]["states"][None]


def test_the_tokens_of_a_picture_for_qwen_image_edit_keep_their_positions(tmp_path):
    base, picture = editing.save(tmp_path / "base", "qwen_edit"), pipelines.image(editing.WIDE, 0)
    stock = pipelines.load(base)

    def states(pipeline):
        return pipeline.encode_prompt("a hen", picture)[0]

    with editing.given(stock, [picture], picture.size):
        expected = states(stock)
    assert not torch.allclose(states(stock), expected, atol=1e-4)
    torch.testing.assert_close(trained_on(base, stock, Prompt("a hen", [view_of(tmp_path, [picture])])), expected)
    for pipeline in loaded_every_way(base, tmp_path / "run"):
        torch.testing.assert_close(states(pipeline), expected)


@pytest.mark.sweep
def test_flux2_devs_tokenizer_keeps_its_spaces_and_pads_on_the_left(tmp_path, images):
    """The published one names Llama's class, whose side was the left."""
    base = pipelines.save(tmp_path / "base", "flux2_dev")
    spec = pipelines.write_spec(tmp_path, base, images)
    stock, identity = pipelines.load(base), task_of(spec).identity()
    expected = stock.encode_prompt("a red hen")[0]
    file = base / "tokenizer/tokenizer_config.json"
    config = json.loads(file.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    assert config.pop("padding_side") == "left"
    file.write_text(json.dumps(config))

    assert pipelines.load(base).tokenizer.tokenizer.padding_side == "right"
    torch.testing.assert_close(trained_on(base, stock, Prompt("a red hen")), expected)
    for pipeline in loaded_every_way(base, tmp_path / "run"):
        torch.testing.assert_close(pipeline.encode_prompt("a red hen")[0], expected)
    assert task_of(spec).identity()["data"] != identity["data"]  # A run that padded on the right is told so.
