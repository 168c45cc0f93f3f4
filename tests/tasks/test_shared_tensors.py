"""A tensor with several names trains as one, and is saved so that the stock loader fills them all."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import foreign, jobs, oracle, remote_code, tiny
from tests.support.files import tensors_in
from tests.support.remote_code import EMBEDDING, TWIN
from tests.support.rescue import exported, options_asked_for
from zlaunch.errors import UsageError
from zlaunch.models.side_files import amend_config

TRUST = {"trust_remote_code": True}


def spec_for(folder, base, data, **sections):
    return jobs.write_spec(folder, base, data, model_keys=TRUST, train={"max_grad_norm": 0}, **sections)


def as_built(base):
    """The stock loader parts a bare parameter that two modules share."""
    model = AutoModelForCausalLM.from_pretrained(base, **TRUST)
    model.model.vision_embed_tokens.wte.weight = model.model.embed_tokens.weight
    return model


def trained(model, rows):
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    for batch in (rows[:4], rows[4:]):
        oracle.mean_loss(model, tiny.tokenizer(), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def is_shared(model):
    return model.get_parameter(EMBEDDING) is model.get_parameter(TWIN)


def save_adapter(folder, base, **settings):
    model = peft.get_peft_model(as_built(base), peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    return folder


def test_stock_saving_fails_on_this_model(tmp_path):
    with pytest.raises(RuntimeError, match="shared tensors"):
        as_built(remote_code.save_model(tmp_path / "base")).save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize(
    ("shares", "options", "new_keys"),
    [
        ("module", {"stored_twice": True}, set()),
        ("layer", {"tie_word_embeddings": True}, set()),
        ("parameter", {}, {TWIN}),
    ],
)
def test_a_full_fine_tune_equals_the_plain_loop_and_loads_without_the_base(
    tmp_path, data, rows, shares, options, new_keys
):
    base = remote_code.save_model(tmp_path / "base", shares, **options)
    job = jobs.forked(spec_for(tmp_path, base, data, ranks=3, eval={"prompts": "Hi", "max_new_tokens": 3}))
    again = exported(job.output / "checkpoints/step-2", tmp_path / "again", **TRUST)

    expected, keys = trained(as_built(base), rows), tensors_in(base).keys()
    shutil.rmtree(base)
    for result in (job.output / "model", again):
        model = oracle.load(result, **TRUST)
        oracle.assert_same_weights(model, expected)
        assert is_shared(model) or shares == "parameter"
        assert tensors_in(result).keys() == keys | new_keys


@pytest.mark.parametrize(("shares", "tied"), [("layer", False), ("module", True), ("parameter", False)])
def test_a_shared_embedding_trains_whole_beside_a_lora_and_is_merged(tmp_path, data, rows, shares, tied):
    base = remote_code.save_model(tmp_path / "base", shares, stored_twice=True, tie_word_embeddings=tied)
    lora = {"rank": 3, "also_train": "embed_tokens"}
    job = jobs.forked(spec_for(tmp_path, base, data, lora=lora, export={"merge": True}))

    model = as_built(base)
    torch.manual_seed(0)
    expected = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear"))
    model.get_parameter(EMBEDDING).requires_grad_()
    logits = oracle.logits(trained(expected, rows))
    merged = oracle.load(job.output / "merged", **TRUST)
    for result in (merged, oracle.load(job.output / "model", base, **TRUST)):
        torch.testing.assert_close(oracle.logits(result), logits, atol=1e-5, rtol=0)
    assert is_shared(merged) or shares == "parameter"
    assert (merged.lm_head.weight is merged.get_parameter(EMBEDDING)) == tied

    _, plan, _ = jobs.prepared(spec_for(tmp_path / "on", base, data, lora={"init": str(job.output / "model")}))
    assert plan.sizes.trainable == job.summary["trainable_parameters"]


def test_a_merge_stores_the_name_that_the_loader_would_leave_random(tmp_path):
    base = remote_code.save_model(tmp_path / "base", "parameter")
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["q_proj"])
    merged = oracle.load(exported(adapter, tmp_path / "out", merge=True, **TRUST), **TRUST)

    oracle.assert_same_weights(merged, peft.PeftModel.from_pretrained(as_built(base), adapter).merge_and_unload(), 0)


def test_a_lora_on_one_use_of_a_shared_tensor_is_refused_before_training_if_it_is_to_be_merged(tmp_path, data):
    spec = spec_for(tmp_path, remote_code.save_model(tmp_path / "base"), data, lora={"targets": "embed_tokens"})
    jobs.prepared(spec)
    with pytest.raises(UsageError, match=f"{EMBEDDING} can't be merged: {TWIN} is the same") as refusal:
        jobs.prepared(spec, "export.merge=true")
    assert refusal.value.key == "export.merge"


def test_an_adapter_that_parts_a_shared_tensor_is_neither_merged_nor_trained_on(tmp_path, data):
    base = remote_code.save_model(tmp_path / "base")
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["q_proj"], modules_to_save=["embed_tokens"])

    with pytest.raises(UsageError, match=f"makes {EMBEDDING} differ from {TWIN}"):
        exported(adapter, tmp_path / "out", merge=True, **TRUST)
    with pytest.raises(UsageError, match=f"makes {EMBEDDING} differ from {TWIN}"):
        jobs.prepared(spec_for(tmp_path, base, data, lora={"init": str(adapter)}))


def test_a_base_with_two_values_for_one_tensor_is_refused(tmp_path, data):
    file = remote_code.save_model(tmp_path / "base") / "model.safetensors"
    tensors = tensors_in(file.parent)
    save_file(tensors | {TWIN: tensors[EMBEDDING] + 1}, file, {"format": "pt"})

    with pytest.raises(UsageError, match=f"different values for {EMBEDDING} and {TWIN}"):
        jobs.prepared(spec_for(tmp_path, file.parent, data))


def test_an_embedding_that_a_vision_tower_holds_too_still_trains(tmp_path, data):
    base = tiny.save_model(tmp_path / "base", "gemma3")
    spec = spec_for(tmp_path, base, data)
    without_sharing = jobs.prepared(spec)[1].sizes.trainable
    (base / "own.py").write_text(
        "from transformers import Gemma3ForConditionalGeneration\n"
        "class Own(Gemma3ForConditionalGeneration):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.model.multi_modal_projector.wte = self.get_input_embeddings()\n"
    )
    (base / "model.safetensors").unlink()
    stock = AutoModelForCausalLM.from_config(tiny.config("gemma3"))
    save_file({name: value.detach() for name, value in stock.named_parameters()}, base / "model.safetensors")
    amend_config(base, auto_map={"AutoModelForCausalLM": "own.Own"})

    assert jobs.prepared(spec, f"output={tmp_path / 'shared'}")[1].sizes.trainable == without_sharing


def test_another_tools_shards_export_with_every_name_filled(tmp_path, llama, data):
    base = remote_code.save_model(tmp_path / "base")
    foreign.write_checkpoints(tmp_path, llama, data, 2, {"full": {"stage": 3, "own_code": base}})
    checkpoint, live = tmp_path / "full/checkpoint-2", load_file(tmp_path / "full/expected.safetensors")
    assert options_asked_for(checkpoint) == ["--trust-remote-code"]
    with pytest.raises(UsageError, match="--trust-remote-code"):
        exported(checkpoint, tmp_path / "refused")

    model = oracle.load(exported(checkpoint, tmp_path / "module", dtype="fp32", **TRUST), **TRUST)
    torch.testing.assert_close(dict(model.named_parameters()), live, atol=0, rtol=0)
    assert is_shared(model)

    amend_config(checkpoint, shares="parameter")
    model = oracle.load(exported(checkpoint, tmp_path / "parameter", dtype="fp32", **TRUST), **TRUST)
    torch.testing.assert_close(model.state_dict(), live | {TWIN: live[EMBEDDING]}, atol=0, rtol=0)

    remote_code.amend_code(checkpoint, "BUILT", "from transformers import SomethingOfVersion4")
    out = exported(checkpoint, tmp_path / "old", dtype="fp32", **TRUST)
    torch.testing.assert_close(tensors_in(out), live | {TWIN: live[EMBEDDING]}, atol=0, rtol=0)
    assert (out / "own.py").read_text() == (checkpoint / "own.py").read_text()


@pytest.mark.parametrize(
    ("mark", "statement", "cause", "key"),
    [
        ("BUILT", "from transformers import SomethingOfVersion4", "ImportError.*SomethingOfVersion4", "model.path"),
        ("BUILT", "del self.all_tied_weights_keys", "all_tied_weights_keys", "model.path"),
        ("RUN", "__import__('transformers').DynamicCache.from_legacy_cache(None)", "from_legacy_cache", "model.path"),
        ("RUN", "options['use_cache'] and cache.seen_tokens", "seen_tokens", "eval.prompts"),
    ],
)
def test_code_for_an_older_transformers_is_refused_before_any_rank_starts(tmp_path, data, mark, statement, cause, key):
    remote_code.amend_code(base := remote_code.save_model(tmp_path / "base"), mark, statement)
    with pytest.raises(UsageError, match=f"fails with transformers 5.*{cause}") as refusal:
        jobs.prepared(spec_for(tmp_path, base, data, eval={"prompts": "Hi"}))
    assert refusal.value.key == key


def test_code_that_needs_a_gpu_is_left_for_the_ranks_to_run(tmp_path, data):
    remote_code.amend_code(base := remote_code.save_model(tmp_path / "base"), "RUN", "raise RuntimeError('needs CUDA')")
    assert jobs.prepared(spec_for(tmp_path, base, data, eval={"prompts": "Hi"}))[1].steps == 2
