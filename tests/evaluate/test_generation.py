"""Batched generation against the stock model's, for one prompt at a time."""

import pytest
import torch
import transformers
from PIL import Image

from tests.support import jobs, sweeps, tiny, vision
from zlaunch.generate.runner import LocalRunner
from zlaunch.progress import Progress
from zlaunch.tasks.language import generation
from zlaunch.tasks.language.generation import Generator, Prompt

POSITIONS, TOKENS = 24, 6
ARCHITECTURES = [
    "llama",
    "gpt2",
    "rwkv",
    "bart",
    "mamba",
    "bloom",
    "opt",
    "gemma3_text",
    "lfm2",
    "mixtral",
    "gpt_neox",
    "falcon",
    "qwen3_5_text",
]


@pytest.mark.parametrize("architecture", sweeps.each(ARCHITECTURES, always=["gpt2", "rwkv"]))
def test_each_answer_is_the_one_that_its_prompt_gets_alone(monkeypatch, architecture):
    """GPT-2 has no position past its last, and RWKV takes padding into its state."""
    monkeypatch.setattr(generation, "MOST_ROWS", 3)
    config = tiny.config(architecture)
    config.max_position_embeddings = POSITIONS
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    prompts = [torch.randint(5, tiny.VOCABULARY, [length]).tolist() for length in (3, 22, 9, 1, 18, 20, 9, 14, 22)]
    model.generation_config = transformers.GenerationConfig(eos_token_id=list(range(5, 35)))
    tokenizer = tiny.tokenizer()

    def alone(prompt):
        stops = [tiny.EOS, *range(5, 35)]
        most = min(TOKENS, POSITIONS - len(prompt))
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=most, do_sample=False, eos_token_id=stops)
        return [token for token in tokens[0, len(prompt) :].tolist() if token not in stops]

    expected = list(map(alone, prompts))
    sizes = []
    model.register_forward_hook(lambda _model, _inputs, output: sizes.append(len(output.logits)))
    generator = Generator(model, tokenizer, None, LocalRunner(torch.device("cpu")), TOKENS)
    answers = generator.texts(list(map(Prompt, prompts)), Progress())
    assert answers == tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert max(sizes) == (1 if architecture in ("rwkv", "bart", "mamba", "bloom") else 3)


@pytest.mark.parametrize("architecture", sweeps.each(["gemma3", "llava", "idefics3"], always=["gemma3"]))
def test_rows_with_and_without_images_are_measured_as_the_stock_model_does(tmp_path, evaluated, architecture):
    base = vision.save_model(tmp_path / "base", architecture)
    data, rows = vision.save_rows(tmp_path)
    keys = {
        "data_keys": {"eval": str(tiny.save_rows(tmp_path / "held-out.jsonl", rows))},
        "eval": {"max_new_tokens": TOKENS},
    }
    report = evaluated(jobs.write_spec(tmp_path, base, data, **keys))

    model, processor = vision.load(base), transformers.AutoProcessor.from_pretrained(base)
    assert report["loss"] == pytest.approx(vision.mean_loss(model, processor, tmp_path, rows).item(), rel=1e-5)
    for row, line in zip(rows, report["lines"], strict=True):
        *turns, answer = row["messages"]
        files = iter(row.get("images", []))
        for part in (part for turn in turns for part in turn["content"] if part["type"] == "image"):
            part["image"] = Image.open(tmp_path / next(files))
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(turns, **options)
        stops = [tiny.EOS, tiny.END]
        tokens = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=stops)
        new = [token for token in tokens[0, inputs["input_ids"].shape[1] :].tolist() if token not in stops]
        assert (line["expected"], line["generated"]) == (answer["content"][0]["text"], processor.decode(new))
