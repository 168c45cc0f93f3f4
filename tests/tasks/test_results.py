"""What a run leaves in model/ and merged/, seen through the stock loaders. Where only files matter, one rank runs."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import jobs, oracle, tiny
from zlaunch.errors import UsageError
from zlaunch.training.loop import train_rank

SIDE_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def weights(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def rewritten(source, folder, change):
    """A copy of the model with `change` made to its dict of weights."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    save_file(change(weights(source)), folder / "model.safetensors", {"format": "pt"})
    return folder


def without(key):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name != key}


def plain_loop(base, rows, **options):
    return oracle.train(base, [rows[:4], rows[4:]], [0.1] * 2, clip=1, **options).model


@pytest.mark.parametrize("tied", [False, True])
def test_a_full_result_has_the_sources_keys_ties_and_files(tmp_path, llama, tied_llama, data, tied):
    """A shared tensor is stored once, and the stock loader ties it again."""
    base = tied_llama if tied else llama
    result = jobs.forked(jobs.write_spec(tmp_path, base, data)).output / "model"

    model = oracle.load(result)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert weights(result).keys() == weights(base).keys()
    assert all((result / name).read_bytes() == (base / name).read_bytes() for name in SIDE_FILES)
    assert {path.name for path in result.iterdir()} == {*SIDE_FILES, "model.safetensors", "README.md"}
    assert yaml.safe_load((result / "README.md").read_text().split("---")[1])["library_name"] == "transformers"


@pytest.mark.parametrize("differs", [False, True])
def test_a_head_that_is_stored_beside_a_tied_embedding_is_kept(tmp_path, tied_llama, data, rows, differs):
    def with_head(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 0.01 * differs}

    base = rewritten(tied_llama, tmp_path / "base", with_head)
    result = jobs.forked(jobs.write_spec(tmp_path, base, data, 1)).output / "model"

    oracle.assert_same_weights(oracle.load(result), plain_loop(base, rows))
    assert weights(result).keys() == weights(base).keys()
    assert json.loads((result / "config.json").read_text())["tie_word_embeddings"] is not differs


def test_a_missing_head_starts_as_the_class_starts_it(tmp_path, llama, data):
    base = rewritten(llama, tmp_path / "base", without("lm_head.weight"))
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, ranks=3, train={"learning_rate": 1e-20}))

    saved = weights(job.output / "model")
    assert "has no lm_head.weight" in job.out
    assert saved.pop("lm_head.weight").std() == pytest.approx(tiny.LLAMA["initializer_range"], rel=0.05)
    torch.testing.assert_close(saved, weights(base), atol=1e-12, rtol=0)


def test_a_missing_head_trains_beside_a_lora_and_is_merged(tmp_path, llama, data):
    base = rewritten(llama, tmp_path / "base", without("lm_head.weight"))
    spec = jobs.write_spec(tmp_path, base, data, 1, lora={"rank": 3}, export={"merge": True})
    with pytest.raises(UsageError, match=r"add lm_head to lora\.also_train"):
        jobs.prepared(spec)
    job = jobs.forked(spec, "lora.also_train=lm_head")

    adapted = oracle.load(job.output / "model", base)
    torch.testing.assert_close(oracle.logits(oracle.load(job.output / "merged")), oracle.logits(adapted))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("model.norm.weight"), "has no weights for model.norm.weight"),
        (lambda tensors: {f"module.{key}": value for key, value in tensors.items()}, "It has module.lm_head.weight"),
        (
            lambda tensors: tensors | {"model.norm.weight": torch.zeros(0)},
            r"model.norm.weight is stored with shape \(0,\)",
        ),
    ],
)
def test_a_broken_base_is_refused_before_any_rank_starts(tmp_path, llama, data, change, message):
    """Otherwise the missing weights would train from random values, unnoticed."""
    with pytest.raises(UsageError, match=message):
        jobs.prepared(jobs.write_spec(tmp_path, rewritten(llama, tmp_path / "base", change), data))


def test_a_base_with_nan_is_refused_as_it_loads(tmp_path, llama, data):
    base = rewritten(llama, tmp_path / "base", lambda t: t | {"model.norm.weight": torch.full((20,), torch.nan)})
    error = jobs.failure(jobs.write_spec(tmp_path, base, data))

    assert error.exit_status == 2
    assert "model.norm.weight holds NaN" in str(error)


@pytest.mark.parametrize("zipped", [True, False])
def test_old_files_keep_their_keys_and_what_the_model_does_not_use(tmp_path, data, rows, zipped):
    """The base is a pickle that, like the published GPT-2, has stored masks and no prefix on its keys."""
    base = tiny.save_model(tmp_path / "base", "gpt2")
    old = {key.removeprefix("transformer."): tensor for key, tensor in weights(base).items()}
    old |= {"h.0.attn.bias": torch.tensor([[True, False]]), "extra.mask": torch.tensor([0, -torch.inf])}
    (base / "model.safetensors").unlink()
    torch.save(old, base / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1))

    saved = weights(job.output / "model")
    assert saved.keys() == old.keys()
    assert torch.equal(saved["extra.mask"], old["extra.mask"])
    assert "stay as they are: extra.mask." in job.out
    oracle.assert_same_weights(oracle.load(job.output / "model"), plain_loop(base, rows))


@pytest.mark.parametrize(
    ("tied", "also_train", "peft_options"),
    [
        (False, ["lm_head", "input_layernorm"], {}),
        (True, ["embed_tokens"], {"ensure_weight_tying": True}),
    ],
)
def test_modules_that_also_train_are_saved_and_merged(
    tmp_path, llama, tied_llama, data, rows, tied, also_train, peft_options
):
    base = tied_llama if tied else llama
    lora = {"rank": 3, "also_train": also_train}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, ranks=3, lora=lora, export={"merge": True}))

    expected = plain_loop(base, rows, lora={"r": 3, "lora_alpha": 6, "modules_to_save": also_train} | peft_options)
    adapted, merged = oracle.load(job.output / "model", base), oracle.load(job.output / "merged")
    oracle.assert_same_weights(adapted, expected)
    assert not torch.equal(merged.lm_head.weight, oracle.load(base).lm_head.weight)
    torch.testing.assert_close(oracle.logits(merged), oracle.logits(expected), atol=1e-5, rtol=0)
    assert weights(job.output / "merged").keys() == weights(base).keys()


def test_a_merge_takes_frozen_weights_from_the_source_not_from_the_engine(tmp_path, llama, data):
    """The engine holds them in bf16."""
    keys = {"lora": {"targets": "q_proj, embed_tokens, lm_head"}, "train": {"precision": "bf16"}}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, 1, export={"merge": True}, **keys))

    merged, source = weights(job.output / "merged"), weights(llama)
    changed = {key.split(".")[-2] for key in source if not torch.equal(merged[key], source[key])}
    assert changed == {"q_proj", "embed_tokens", "lm_head"}
    assert {tensor.dtype for tensor in weights(job.output / "model").values()} == {torch.float32}
    expected = oracle.load(job.output / "model", llama).merge_and_unload()
    oracle.assert_same_weights(oracle.load(job.output / "merged"), expected, 1e-7)


@pytest.mark.parametrize(("asked", "dtype"), [("auto", torch.bfloat16), ("fp32", torch.float32)])
def test_export_dtype_reaches_the_weights_and_the_config(tmp_path, data, asked, dtype):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    result = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, export={"dtype": asked})).output / "model"

    assert {tensor.dtype for tensor in weights(result).values()} == {dtype}
    assert oracle.load(result).dtype == dtype


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.targets=q_proj,k_prj"], "no module named k_prj. Did you mean k_proj?"),
        (["lora.targets=query"], "no module named query"),
        (["lora.also_train=head"], "no module named head"),
        (["lora.targets=mlp"], "peft can't add this LoRA"),
        (["train.steps=1", "train.warmup_steps=1"], "learning rate of 0"),
        ([f"eval.prompts={'a' * 3000}"], "no room to answer"),
    ],
)
def test_what_would_fail_later_is_refused_before_any_rank_starts(tmp_path, tied_llama, data, overrides, message):
    with pytest.raises(UsageError) as refusal:
        jobs.prepared(jobs.write_spec(tmp_path, tied_llama, data), *overrides)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ({"model_type": "whisper"}, "needs a causal language model"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "write `task: classify`"),
        ({"model_type": "nothing-known"}, "config.json of .* can't be loaded"),
    ],
)
def test_a_model_of_another_kind_is_refused(tmp_path, llama, data, change, message):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "config.json").write_text(
        json.dumps(change if "model_type" in change else {"model_type": "llama"} | change)
    )
    with pytest.raises(UsageError, match=message):
        jobs.prepared(jobs.write_spec(tmp_path, base, data))


def test_an_adapter_that_peft_would_not_load_back_is_refused_before_training(tmp_path, data):
    """On loading, peft applies this architecture's renaming of shared experts to keys that have had it already."""
    spec = jobs.write_spec(tmp_path, tiny.save_model(tmp_path / "base", "laguna"), data, lora={})
    with pytest.raises(UsageError, match="peft would not load this adapter back"):
        jobs.prepared(spec)
    jobs.prepared(spec, "lora.targets=q_proj")


def test_max_length_stays_within_the_models_limit(tmp_path, data):
    spec = jobs.write_spec(tmp_path, tiny.save_model(tmp_path / "base", "gpt2", n_positions=30), data)

    assert jobs.prepared(spec)[1].spec.data.max_length == 30
    _, plan, out = jobs.prepared(spec, "data.max_length=99")
    assert (plan.spec.data.max_length, "takes at most 30 tokens" in out) == (30, True)


def test_a_replaced_chat_template_travels_with_the_result(tmp_path, llama):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"instruction": "Hi", "output": "Ho"}])
    base = shutil.copytree(llama, tmp_path / "base")
    tiny.tokenizer({"default": tiny.CHATML, "tool_use": tiny.CHATML}).save_pretrained(base)
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, lora={}, model_keys={"chat_template": "plain"}))

    saved = AutoTokenizer.from_pretrained(job.output / "model")
    prompt = saved.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False)
    assert prompt == "<s>User:\nHi\n\nAssistant:\n"
    assert job.column("tokens") == [len("Ho") + 1]


def test_the_result_stops_at_the_token_that_its_answers_end_in(tmp_path, llama):
    """This model stops at </s>, and its template closes a turn with <|end|>."""
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"instruction": "Hi", "output": "Ho"}])
    lora, train = {"also_train": "lm_head"}, {"steps": 25, "optimizer": "adamw", "learning_rate": 0.02}
    job = jobs.forked(
        jobs.write_spec(tmp_path, llama, data, 1, lora=lora, train=train, export={"merge": True}), "eval.prompts=Hi"
    )

    assert jobs.json_lines(job.output / "samples/step-25.jsonl")[0]["answer"] == "Ho"
    for result in job.summary["results"]:
        exec(result["python"], scope := {})
        prompt = scope["tokenizer"].apply_chat_template(
            [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
        )
        output = scope["model"].generate(**prompt, max_new_tokens=9)
        assert scope["tokenizer"].decode(output[0, prompt["input_ids"].shape[1] :]) == "Ho<|end|>"


def test_remote_code_runs_only_when_asked_and_travels_with_the_result(tmp_path, llama, data, rows):
    base, ran = shutil.copytree(llama, tmp_path / "base"), tmp_path / "ran"
    (base / "own.py").write_text(
        f"open({str(ran)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    remote = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | remote))
    spec = jobs.write_spec(tmp_path, base, data)
    with pytest.raises(UsageError, match=r"model\.trust_remote_code: true"):
        jobs.prepared(spec)
    assert not ran.exists()

    job = jobs.forked(spec, "model.trust_remote_code=true")
    shutil.rmtree(base)
    loaded = AutoModelForCausalLM.from_pretrained(job.output / "model", trust_remote_code=True)
    oracle.assert_same_weights(loaded, plain_loop(llama, rows))


def with_a_flipped_bit(run):
    from zlaunch.tensors import writer

    write = writer.write_tensors

    def write_and_damage(path, *arguments, **options):
        checksums = write(path, *arguments, **options)
        content = path.read_bytes()
        path.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
        return checksums

    writer.write_tensors = write_and_damage
    train_rank(run)


@pytest.mark.parametrize("lora", [None, {}])
def test_a_result_that_reads_back_wrong_never_gets_its_name(tmp_path, llama, data, lora):
    error = jobs.failure(jobs.write_spec(tmp_path, llama, data, 1, lora=lora), work=with_a_flipped_bit)

    assert "reads back with other values" in str(error)
    assert [path.name for path in (tmp_path / "run").glob("model*")] == ["model.partial"]


def test_the_stock_loaders_checks_can_fail(tmp_path, llama):
    from peft import LoraConfig, get_peft_model

    from zlaunch.export.model import TrainedModel
    from zlaunch.export.peft import TrainedPeftAdapter
    from zlaunch.models.component import Component
    from zlaunch.models.pretrained import Pretrained
    from zlaunch.tensors.writer import VerificationError

    base = Pretrained(llama, AutoModelForCausalLM, oracle.load(llama).config, torch.float32)
    renamed = rewritten(llama, tmp_path / "renamed", lambda t: without("lm_head.weight")(t) | {"x": torch.ones(1)})
    with pytest.raises(VerificationError, match=r"lm_head\.weight is missing, x is not expected"):
        TrainedModel(base, [], "fp32").check_stock_loader(renamed)

    adapted, folder = get_peft_model(oracle.load(llama), LoraConfig(target_modules=["q_proj"])), tmp_path / "adapter"
    adapted.save_pretrained(folder)
    save_file(dict(list(weights(folder).items())[1:]), folder / "adapter_model.safetensors")
    export = TrainedPeftAdapter(base, Component(adapted, {}, base.read), "fp32", None, {})
    with pytest.raises(VerificationError, match=r"layers\.0\.self_attn\.q_proj\.lora_A"):
        export.check_stock_loader(folder)
