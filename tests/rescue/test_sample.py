"""`zlaunch sample` against the stock loaders, called directly."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.support import jobs, oracle, pipelines, remote_code, tiny, vision
from zlaunch.cli import sample
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.generate.result import loadable_result
from zlaunch.generate.text import TextGenerator
from zlaunch.job import context
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.ui.text import printable

STORED = Path(__file__).parents[1] / "training/format-1"
PROMPT, TOKENS = "red fox?", 12


@pytest.fixture
def said(capfd, monkeypatch, tmp_path):
    """What the command prints, in this process and in an empty working directory."""
    monkeypatch.setattr(context, "stop_at_once", lambda: None)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    def say(path, prompt=PROMPT, **options):
        capfd.readouterr()
        sample(path, prompt, **{"max_new_tokens": TOKENS} | options)
        return capfd.readouterr().out.removesuffix("\n")

    return say


@pytest.fixture
def answer(said, tmp_path):
    """As --out writes it, with nothing made printable."""

    def ask(path, *prompt, **options):
        said(path, *prompt, out=tmp_path / "answer.txt", **options)
        return (tmp_path / "answer.txt").read_bytes().decode().removesuffix("\n")

    return ask


def stock_answer(model, tokenizer, inputs):
    tokens = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=tiny.EOS)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def as_chat(tokenizer):
    turns = [{"role": "user", "content": PROMPT}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")


def save_adapter(model, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, init_lora_weights=False, **{"target_modules": ["q_proj", "v_proj"]} | settings)
    (adapted := peft.get_peft_model(model, config)).save_pretrained(folder)
    return adapted


def assert_is(file, image):
    assert np.array_equal(np.asarray(Image.open(file)), np.asarray(image))


def test_a_model_and_another_tools_adapter_answer_through_the_chat_template(tmp_path, llama, answer):
    tokenizer = tiny.tokenizer()
    of_the_base = stock_answer(oracle.load(llama), tokenizer, as_chat(tokenizer))
    adapted = stock_answer(save_adapter(oracle.load(llama), tmp_path / "adapter"), tokenizer, as_chat(tokenizer))

    assert answer(llama) == of_the_base != adapted
    assert answer(tmp_path / "adapter") == answer(tmp_path / "adapter/adapter_model.safetensors") == adapted


def test_an_adapter_whose_base_is_gone_or_wrong_asks_for_it(tmp_path, llama, answer):
    base = shutil.copytree(llama, tmp_path / "base")
    tokenizer = tiny.tokenizer()
    expected = stock_answer(save_adapter(oracle.load(base), tmp_path / "adapter"), tokenizer, as_chat(tokenizer))
    shutil.rmtree(base)

    with pytest.raises(UsageError, match=r"needs the base model.*--base"):
        answer(tmp_path / "adapter")
    for number, other in enumerate([{"hidden_size": 30}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}]):
        with pytest.raises(UsageError, match="does not fit"):
            answer(tmp_path / "adapter", base=str(tiny.save_model(tmp_path / str(number), **other)))
    assert answer(tmp_path / "adapter", base=str(llama)) == expected


def test_a_run_on_plain_text_with_new_tokens_answers_as_its_last_sample_did(tmp_path, llama, data, answer):
    keys = {"eval": {"prompts": [PROMPT], "max_new_tokens": TOKENS}, "export": {"merge": True}, "lora": {"rank": 3}}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, model_keys={"add_tokens": ["red", "fox", "hen"]}, **keys))

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.output / "merged")
    merged = job.output / "merged"
    expected = stock_answer(oracle.load(merged), tokenizer, tokenizer(PROMPT, return_tensors="pt"))
    assert answer(job.output) == answer(job.output / "model") == answer(merged) == expected
    assert jobs.json_lines(job.output / "samples/step-2.jsonl")[0]["answer"] == expected
    assert expected != stock_answer(oracle.load(merged), tokenizer, as_chat(tokenizer))


@pytest.mark.parametrize("architecture", ["llava", "gemma3"])
def test_a_vision_language_model_sees_the_image(tmp_path, answer, architecture):
    base = vision.save_model(tmp_path / "base", architecture)
    image = pipelines.image((30, 20), 0)
    image.save(tmp_path / "a.png")
    processor = transformers.AutoProcessor.from_pretrained(base)
    model = vision.load(base)
    adapted = save_adapter(model, tmp_path / "adapter")

    def expected(*parts):
        turns = [{"role": "user", "content": [*parts, {"type": "text", "text": PROMPT}]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return stock_answer(adapted, processor.tokenizer, processor.apply_chat_template(turns, **options))

    assert answer(tmp_path / "adapter", image=[tmp_path / "a.png"]) == expected({"type": "image", "image": image})
    assert answer(tmp_path / "adapter") == expected()


def test_a_sample_processes_images_with_pil_as_training_does(tmp_path, monkeypatch):
    """The stock processor picks torchvision where that is installed, and its pixels differ."""
    base = vision.save_model(tmp_path / "base", "llava")
    load = AutoImageProcessor.from_pretrained
    backends = []

    def recording(*arguments, **options):
        backends.append(options.get("backend"))
        return load(*arguments, **options)

    monkeypatch.setattr(AutoImageProcessor, "from_pretrained", recording)
    TextGenerator(loadable_result(base), ExportOptions(), Progress())
    assert backends[-1] == "pil"


def test_remote_code_runs_only_when_asked_for(tmp_path, answer):
    base = remote_code.save_model(tmp_path / "base", stored_twice=True)
    tokenizer = tiny.tokenizer()
    with pytest.raises(UsageError, match="add --trust-remote-code"):
        answer(base)
    expected = stock_answer(oracle.load(base, trust_remote_code=True), tokenizer, as_chat(tokenizer))
    assert answer(base, trust_remote_code=True) == expected


def test_a_pipeline_draws_into_a_file_that_is_new(pipeline_of, said):
    Path("sample-1.png").write_text("mine")
    assert said(pipeline_of("sd"), seed=7) == "sample-2.png"

    stock = pipelines.load(pipeline_of("sd"))
    assert_is("sample-2.png", stock(PROMPT, generator=torch.Generator().manual_seed(7)).images[0])
    assert Path("sample-1.png").read_text() == "mine"
    assert said(pipeline_of("sd") / "unet", seed=7, base=str(pipeline_of("sd")), out=Path("sample-1.png"))
    assert_is("sample-1.png", Image.open("sample-2.png"))


def test_a_diffusion_run_draws_as_its_last_sample_did(tmp_path, pipeline_of, images, said):
    """`load_lora_weights` does not reach Qwen-Image's text encoder, whose adapter is in a folder of its own."""
    train = {"optimizer": "adamw", "learning_rate": 0.05, "components": ["transformer", "text_encoder"]}
    drawing = {"prompts": [PROMPT], "inference_steps": 2, "guidance": 3.0}
    spec = pipelines.write_spec(tmp_path, pipeline_of("qwen_image"), images, 1, train=train, lora={}, eval=drawing)
    job = jobs.forked(spec, "data.trigger=fox")

    options = {"width": 16, "height": 16, "num_inference_steps": 2, "true_cfg_scale": 3.0, "negative_prompt": ""}
    (expected,) = pipelines.loaded_as_told(job)(PROMPT, generator=torch.Generator().manual_seed(0), **options).images
    for path in (job.output, job.output / "samples/step-2"):
        assert_is(said(path), expected)
    assert_is(said(job.output, PROMPT.replace("fox", "[trigger]")), expected)
    in_training = np.asarray(Image.open(job.output / "samples/step-2/0.png"), int)
    assert np.abs(in_training - np.asarray(expected)).max() <= 1


def test_a_lora_outside_any_run_needs_its_base(tmp_path, pipeline_of, said):
    stock = pipelines.load(pipeline_of("sd"))
    stock.unet.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_v"], init_lora_weights=False))
    stock.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(stock.unet), weight_name="style.safetensors")

    with pytest.raises(UsageError, match=r"A LoRA needs the base model.*--base"):
        said(tmp_path / "style.safetensors")
    with pytest.raises(UsageError, match="does not fit this FluxPipeline"):
        said(tmp_path / "style.safetensors", base=str(pipeline_of("flux")))
    drawn = said(tmp_path / "style.safetensors", base=str(pipeline_of("sd")))
    assert_is(drawn, stock(PROMPT, generator=torch.Generator().manual_seed(0)).images[0])


@pytest.mark.parametrize("path", ["sft/run", "sft/run/checkpoints/step-2", "diffusion/run"])
def test_a_checkpoint_gets_the_command_that_exports_it(said, path):
    with pytest.raises(UsageError, match=f"sample that:\n    zlaunch export {STORED / path} "):
        said(STORED / path)


def test_a_broken_result_is_sent_to_inspect(tmp_path, tied_llama, said):
    file = shutil.copytree(tied_llama, tmp_path / "broken") / "model.safetensors"
    save_file({name: torch.zeros(0) for name in load_file(file)}, file)
    with pytest.raises(ZlaunchError, match=f"zlaunch inspect {file.parent}$") as caught:
        said(file.parent)
    assert caught.value.exit_status == 1


def test_options_that_do_not_suit_the_result_are_refused_and_nothing_is_written(tmp_path, llama, pipeline_of, said):
    pipelines.image((9, 9), 0).save(image := tmp_path / "a.png")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(llama)
    classifier.save_pretrained(tmp_path / "classifier")
    tiny.tokenizer().save_pretrained(tmp_path / "classifier")
    transformers.AutoModelForTokenClassification.from_pretrained(llama).save_pretrained(tmp_path / "tagger")
    tiny.save_rows(tmp_path / "a.jsonl", [{"prompt": "a"}, {"question": "b"}])
    (tmp_path / "a.csv").write_text("text,text_pair\na,\nb,c\n")
    (tmp_path / "a.txt").write_text("a\n" + "long " * 1000)
    for path, options, message in [
        (llama, {"image": [image]}, "no vision tower"),
        (llama, {"image": [tmp_path / "absent.png"]}, r"--image: .*absent.png can't be read"),
        (llama, {"base": str(llama)}, "needs no base"),
        (llama, {"out": Path("absent/a.txt")}, "a folder that exists"),
        (llama, {"out": tmp_path}, "the name of a file"),
        (llama, {"prompt": "long " * 1000}, "can't answer a prompt of 5,0"),
        (llama, {"prompts": tmp_path / "a.txt"}, "not both"),
        (llama, {"prompt": None, "prompts": tmp_path / "a.txt"}, "a.txt:2: The model can't answer"),
        (llama, {"prompt": None, "prompts": tmp_path / "a.jsonl"}, "a.jsonl:2: this row has no `prompt`"),
        (llama, {"prompt": None, "prompts": tmp_path / "a.csv"}, "a.csv:3: --prompts can't pass on `text_pair`"),
        (llama, {"prompt": None, "out": Path("a.txt")}, "A chat writes no file"),
        (tmp_path / "classifier", {"system": "Hi"}, "takes no system message"),
        (tmp_path / "tagger", {}, "can't answer"),
        (pipeline_of("sd"), {"prompt": None}, "can't chat"),
        (tmp_path / "absent", {}, "There is no"),
        (pipeline_of("sd"), {"image": [image]}, "from text alone"),
        (pipeline_of("sd"), {"out": Path("a.txt")}, "must end in one of .png"),
    ]:
        with pytest.raises(UsageError, match=message):
            said(path, **options)
    assert not list(Path().iterdir())


def stock_reply(model, *turns):
    tokenizer = tiny.tokenizer()
    chat = [{"role": role, "content": content} for role, content in turns]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return stock_answer(model, tokenizer, inputs)


def test_a_file_of_prompts_gets_the_answers_that_each_would_alone(tmp_path, llama, said, answer):
    model = oracle.load(llama)
    prompts = ["red fox?", "7", 'the "hen" ate, and ate']
    expected = [stock_reply(model, ("system", "Be brief."), ("user", prompt)) for prompt in prompts]
    assert answer(llama, system="Be brief.") == expected[0] != answer(llama)

    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(prompts).encode("utf-8-sig"))
    (tmp_path / "a.csv").write_text('Prompt;System\nred fox?;Be brief.\n7;Be brief.\n"the ""hen"" ate, and ate";\n')
    for name, system in (("a.txt", "Be brief."), ("a.csv", "Be long.")):
        printed = said(llama, None, prompts=tmp_path / name, system=system, out=tmp_path / "answers.jsonl")
        expected[-1] = stock_reply(model, ("system", system), ("user", prompts[-1]))
        rows = [{"prompt": prompt, "answer": reply} for prompt, reply in zip(prompts, expected, strict=True)]
        assert list(map(json.loads, printed.split("\n"))) == jobs.json_lines(tmp_path / "answers.jsonl") == rows


def test_a_chat_keeps_as_much_of_its_history_as_fits(tmp_path, said, monkeypatch):
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=110)
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffred?\r\n\nfox?\nhen?"))
    printed = said(base, None, system="Hi")

    model = oracle.load(base)
    system = ("system", "Hi")
    first = [("user", "red?"), ("assistant", stock_reply(model, system, ("user", "red?")))]
    second = [("user", "fox?"), ("assistant", stock_reply(model, system, *first, ("user", "fox?")))]
    third = stock_reply(model, system, *second, ("user", "hen?"))
    assert printed == printable("\n".join([first[1][1], second[1][1], third]))
    assert second[1][1] != stock_reply(model, system, ("user", "fox?"))


@pytest.mark.parametrize("has_adapter", [False, True])
def test_an_encoder_decoder_and_a_classifier_answer_as_the_stock_models_do(tmp_path, llama, said, has_adapter):
    prompts = ["red fox?", "7", "the hen ate", "ate", "fox"]
    (tmp_path / "a.txt").write_text("\n".join(prompts))
    tokenizer = tiny.tokenizer()
    torch.manual_seed(0)
    sizes = {"d_model": 20, "d_kv": 5, "d_ff": 37, "num_layers": 2, "num_heads": 2, "initializer_factor": 3.0}
    config = transformers.T5Config(vocab_size=tiny.VOCABULARY, eos_token_id=tiny.EOS, decoder_start_token_id=0, **sizes)
    writer = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        llama, id2label=dict(enumerate("abcdefg"))
    )

    def written(inputs):
        tokens = writer.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    def labelled(inputs):
        return "abcdefg"[classifier(**inputs).logits.argmax()]

    for model, task, target, stock in (
        (writer, "SEQ_2_SEQ_LM", "v", written),
        (classifier, "SEQ_CLS", "v_proj", labelled),
    ):
        base = path = tmp_path / task
        model.save_pretrained(base)
        tokenizer.save_pretrained(base)
        if has_adapter:
            save_adapter(model, path := tmp_path / f"{task}-adapter", task_type=task, target_modules=[target]).eval()
        printed = said(path, None, prompts=tmp_path / "a.txt", base=str(base) if has_adapter else None)
        expected = [stock(tokenizer(prompt, return_tensors="pt")) for prompt in prompts]
        assert [json.loads(line)["answer"] for line in printed.split("\n")] == expected
        assert len(set(expected)) > 1
