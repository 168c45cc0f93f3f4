"""`task: distill` against TRL's trainers and a plain loop, and the teachers that it refuses."""

import json
import shutil

import peft
import pytest
import torch
import transformers
import trl
from trl.experimental.gkd import GKDConfig, GKDTrainer

from tests.rehearse.test_rehearse import rehearsed
from tests.support import full_size, jobs, oracle, tiny, trl_oracle
from tests.support.files import tensors_in
from tests.support.rescue import exported
from tests.support.sweeps import sweep
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError

# TRL trains all that follows the prompt, so no newline follows a turn.
TEMPLATE = tiny.CHATML.replace("<|end|>\n", "</s>")
ROWS = tiny.rows(7)
CHATS = [
    {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]}
    for row in ROWS
]
WIDER = {"hidden_size": 28, "intermediate_size": 45, "head_dim": 14, "num_hidden_layers": 3, "initializer_range": 0.3}
BARE = {"template": False}
GREEDY = 1e-6


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), **WIDER)


def write_spec(folder, student, teacher, rows=ROWS, ranks=2, distill=None, data=BARE, **sections):
    folder.mkdir(exist_ok=True)
    file = tiny.save_rows(folder / "rows.jsonl", rows)
    distill = {"teacher": str(teacher), **(distill or {})}
    return jobs.write_spec(folder, student, file, ranks, task="distill", distill=distill, data_keys=data, **sections)


def in_small_chunks(run):
    """A rank's tokens then fill several chunks, and another rank's another number of them."""
    from zlaunch.tasks.language.loss import LOGITS_AT_ONCE
    from zlaunch.training.loop import train_rank

    LOGITS_AT_ONCE["cpu"] = 28 * tiny.VOCABULARY
    train_rank(run)


def assert_same_steps(job, losses, norms, tolerance=1e-5):
    assert job.column("loss") == pytest.approx(losses, rel=tolerance, abs=tolerance)
    assert job.column("grad_norm") == pytest.approx(norms, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize(
    ("kl", "lora", "ranks"),
    [(0.5, None, 3), sweep(0.5, None, 1), sweep("forward", {"rank": 3}, 1), sweep("forward", {"rank": 3}, 3)],
)
def test_it_equals_trls_gkd_trainer(tmp_path, llama, teacher, kl, lora, ranks):
    train = {"epochs": 2, "micro_batch_size": 1}
    model_keys = {"chat_template": TEMPLATE}
    spec = write_spec(
        tmp_path, llama, teacher, CHATS, ranks, {"kl": kl}, {}, lora=lora, train=train, model_keys=model_keys
    )
    job = jobs.forked(spec, work=in_small_chunks)

    model = trl_oracle.with_lora(oracle.load(llama)) if lora else oracle.load(llama)
    arguments = {"teacher_model": oracle.load(teacher), "processing_class": tiny.tokenizer(TEMPLATE, "$A")}
    settings = {"num_train_epochs": 2, "lmbda": 0.0, "beta": 0.0 if kl == "forward" else kl}
    theirs = trl_oracle.train(GKDTrainer, GKDConfig, tmp_path / "trl", model, CHATS, arguments, **settings)
    assert_same_steps(job, theirs.column("loss"), theirs.column("grad_norm"))
    result = oracle.load(job.output / "model", lora and llama)
    torch.testing.assert_close(oracle.logits(result), oracle.logits(theirs.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("lora", "ranks"), [({"rank": 3}, 2), sweep(None, 3)])
def test_on_policy_it_equals_trls_distillation_trainer(tmp_path, llama, teacher, lora, ranks):
    """Both decode greedily, so they write the same answers."""
    prompts = [{"prompt": chat["messages"][:1]} for chat in CHATS[:4]]
    distill = {"kl": "reverse", "temperature": 2, "on_policy": 1, "max_new_tokens": 6, "sampling_temperature": GREEDY}
    keys = {"lora": lora, "train": {"steps": 3}, "model_keys": {"chat_template": TEMPLATE}}
    validation = {"eval": str(tiny.save_rows(tmp_path / "held.jsonl", prompts))}
    job = jobs.forked(write_spec(tmp_path, llama, teacher, prompts, ranks, distill, validation, **keys))

    model = trl_oracle.with_lora(oracle.load(llama)) if lora else oracle.load(llama)
    tokenizer = tiny.tokenizer(TEMPLATE, "$A")
    arguments = {"teacher_model": oracle.load(teacher), "processing_class": tokenizer}
    settings = {"max_steps": 3, "beta": 1.0, "temperature": 2.0, "max_completion_length": 6, "top_k": 1}
    settings["generation_kwargs"] = {"suppress_tokens": list(range(len(tokenizer), tiny.VOCABULARY))}
    theirs = trl_oracle.train(
        trl.DistillationTrainer, trl.DistillationConfig, tmp_path / "trl", model, prompts, arguments, **settings
    )
    assert_same_steps(job, theirs.column("loss"), theirs.column("grad_norm"))
    assert job.column("completion_length") == pytest.approx(theirs.column("completions/mean_length"))
    assert job.summary["eval_loss_before"] == pytest.approx(job.column("loss")[0], abs=1e-5)
    assert "cross_entropy" not in job.metrics[-1] and "eval_cross_entropy" not in job.metrics[-1]


def plain_means(model, teacher, rows, kl="forward", temperature=1, kl_weight=1, ce_weight=0):
    """The loss and the measures from whole logits, one row at a time."""
    tokenizer = tiny.tokenizer()
    guessed, taught, targets = [], [], []
    for row in rows:
        prompt = tokenizer(row["prompt"]).input_ids
        answer = [*tokenizer(row["completion"], add_special_tokens=False).input_ids, tiny.EOS]
        tokens = torch.tensor([prompt + answer])
        guessed.append(model(input_ids=tokens, use_cache=False).logits[0, len(prompt) - 1 : -1])
        taught.append(teacher(input_ids=tokens, use_cache=False).logits[0, len(prompt) - 1 : -1].detach())
        targets += answer
    guessed, taught = torch.cat(guessed), torch.cat(taught)
    shared = min(guessed.shape[1], taught.shape[1])
    beta = {"forward": 0, "reverse": 1}.get(kl, kl)
    divergence = GKDTrainer.generalized_jsd_loss(guessed[:, :shared], taught[:, :shared], None, beta, temperature)
    cross_entropy = torch.nn.functional.cross_entropy(guessed, torch.tensor(targets))
    return {
        "loss": kl_weight * divergence + ce_weight * cross_entropy,
        "kl": divergence,
        "cross_entropy": cross_entropy,
        "agreement": (guessed.argmax(1) == taught[:, :shared].argmax(1)).float().mean(),
    }


def plain_training(model, teacher, batches, **distill):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    lines = []
    for rows in batches:
        means = plain_means(model, teacher, rows, **distill)
        means["loss"].backward()
        means["grad_norm"] = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        lines.append({name: value.item() for name, value in means.items()})
    return lines


CAPPED = {"architecture": "gemma2", "final_logit_softcapping": 0.5, "attn_logit_softcapping": None, "vocab_size": 272}
UNPACKABLE = {"architecture": "bloom", "initializer_range": 0.3}
HEAD_LORA = {"rank": 3, "targets": ["q_proj", "lm_head"]}


@pytest.mark.parametrize(
    ("of_student", "of_teacher", "lora", "settings"),
    [
        ({"tie_word_embeddings": True}, CAPPED, None, "zero.sequence_parallel=2 zero.deepspeed=null"),
        sweep({"vocab_size": 280}, UNPACKABLE, {"rank": 3}, "train.gradient_checkpointing=true"),
        sweep({"architecture": "granite", "logits_scaling": 0.2}, WIDER, None, "zero.stage=2 zero.resident=auto"),
        sweep({}, {"architecture": "roberta", "max_position_embeddings": 99}, None, "zero.offload=all train.ema=0.5"),
        sweep({}, WIDER, HEAD_LORA, "train.tiled_mlp=true zero.stage=1 zero.resident=auto"),
        sweep({}, {"architecture": "mixtral"}, {"rank": 3, "also_train": ["lm_head"]}, "train.packing=false"),
        sweep({}, WIDER, {"rank": 3}, "train.compile=true launch.processes=1"),
    ],
)
def test_unlike_models_train_as_in_a_plain_loop(tmp_path, of_student, of_teacher, lora, settings):
    student, teacher = (
        tiny.save_model(tmp_path / "student", **of_student),
        tiny.save_model(tmp_path / "t", **of_teacher),
    )
    distill = {"kl": 0.3, "temperature": 1.5, "kl_weight": 9, "ce_weight": 0.1}
    data = BARE | {"eval": str(tiny.save_rows(tmp_path / "held.jsonl", ROWS[:3]))}
    spec = write_spec(tmp_path, student, teacher, distill=distill, data=data, lora=lora, train={"steps": 3})
    job = jobs.forked(spec, *settings.split(), work=in_small_chunks)

    model, frozen = oracle.load(student), oracle.load(teacher)
    before = plain_means(model, frozen, ROWS[:3], **distill)
    if lora:
        names = {"target_modules": lora.get("targets", "all-linear"), "modules_to_save": lora.get("also_train")}
        model = trl_oracle.with_lora(model, **names)
    lines = plain_training(model, frozen, [ROWS[:4], ROWS[4:], ROWS[:4]], **distill)
    for name in lines[0]:
        assert job.column(name) == pytest.approx([line[name] for line in lines], rel=2e-5, abs=2e-5), name
    assert job.summary["eval_loss_before"] == pytest.approx(before["loss"].item(), rel=1e-5)
    if "ema" not in settings:
        for name, value in plain_means(model, frozen, ROWS[:3], **distill).items():
            assert job.metrics[-1][f"eval_{name}"] == pytest.approx(value.item(), rel=1e-4), name


@pytest.mark.sweep
def test_token_rows_of_a_frozen_head_learn(tmp_path, llama, teacher):
    lora = {"rank": 3, "train_tokens": ["</s>"]}
    job = jobs.forked(write_spec(tmp_path, llama, teacher, lora=lora, train={"steps": 1}), work=in_small_chunks)

    rows = {"embed_tokens": [tiny.EOS], "lm_head": [tiny.EOS]}
    model = trl_oracle.with_lora(oracle.load(llama), trainable_token_indices=rows)
    assert isinstance(model.get_output_embeddings(), peft.utils.TrainableTokensWrapper)
    (line,) = plain_training(model, oracle.load(teacher), [ROWS[:4]])
    assert_same_steps(job, [line["loss"]], [line["grad_norm"]])


@pytest.mark.sweep
def test_a_student_may_be_held_to_its_own_start(tmp_path, tied_llama):
    """Both come from the same files, and only one of them trains."""
    distill = {"kl_weight": 9, "ce_weight": 1}
    job = jobs.forked(write_spec(tmp_path, tied_llama, tied_llama, distill=distill, train={"steps": 3}))

    models = oracle.load(tied_llama), oracle.load(tied_llama)
    lines = plain_training(*models, [ROWS[:4], ROWS[4:], ROWS[:4]], **distill)
    assert_same_steps(job, *([line[name] for line in lines] for name in ("loss", "grad_norm")))
    assert abs(job.column("kl")[0]) < 1e-7 and job.column("kl")[2] > 1e-5


@pytest.mark.sweep
def test_an_adapter_trains_further_in_steps_of_tokens(tmp_path, llama):
    teacher = tiny.save_model(tmp_path / "teacher", **WIDER, attention_dropout=0.5)
    first = jobs.forked(write_spec(tmp_path / "first", llama, teacher, ranks=1, lora={"rank": 3}))
    adapter = first.output / "model"
    train = {"batch_size": None, "batch_tokens": 999, "steps": 1}
    job = jobs.forked(write_spec(tmp_path / "second", llama, teacher, lora={"init": str(adapter)}, train=train))

    model = peft.PeftModel.from_pretrained(oracle.load(llama), adapter, is_trainable=True)
    (line,) = plain_training(model, oracle.load(teacher).eval(), [ROWS])
    assert_same_steps(job, [line["loss"]], [line["grad_norm"]])


@pytest.mark.parametrize("scheme", [sweep("int8"), sweep("nf4")])
def test_a_quantized_teacher_teaches_nearly_the_same(tmp_path, llama, scheme):
    teacher = tiny.save_model(tmp_path / "teacher", hidden_size=64, intermediate_size=128, head_dim=32)
    job = jobs.forked(write_spec(tmp_path, llama, teacher, distill={"quantize": scheme}, train={"steps": 1}))
    exact = plain_means(oracle.load(llama), oracle.load(teacher), ROWS[:4])["loss"].item()
    assert 1e-6 < abs(job.column("loss")[0] / exact - 1) < 0.05
    assert f"frozen parameters in {scheme}" in " ".join(job.out.split())
    assert f"beside its teacher's {oracle.load(teacher).num_parameters() / 1000:.1f}k" in " ".join(job.out.split())


@pytest.mark.parametrize("lora", [None, sweep({"rank": 3})])
def test_a_mixed_run_resumes_on_other_ranks_and_exports_without_its_teacher(tmp_path, llama, teacher, lora):
    teacher = shutil.copytree(teacher, tmp_path / "teacher")
    distill = {"on_policy": 0.5, "max_new_tokens": 5, "ce_weight": 0.5}
    keys = {"distill": distill, "lora": lora, "train": {"steps": 4}, "data": BARE | {"eval": 1}}
    whole = jobs.forked(write_spec(tmp_path / "whole", llama, teacher, ranks=1, **keys))
    spec = write_spec(tmp_path / "broken", llama, teacher, ranks=3, **keys)
    jobs.forked(spec, "train.steps=1", "launch.processes=1")
    moved = teacher.rename(tmp_path / "moved")
    job = jobs.forked(spec, f"distill.teacher={moved}")

    assert job.summary["resumed_from"] == 1
    assert_same_steps(job, whole.column("loss"), whole.column("grad_norm"))
    card = (job.output / "model/README.md").read_text()
    assert "teacher: moved" in card and str(tmp_path) not in card
    assert job.column("answers") == ["data", "student"] * 2
    for line in job.metrics:
        assert ("cross_entropy" in line) == ("completion_length" not in line) == (line["answers"] == "data")
        assert line["loss"] == pytest.approx(line["kl"] + 0.5 * line.get("cross_entropy", 0))
    tiny.save_model(moved, **WIDER | {"initializer_range": 0.2})
    with pytest.raises(UsageError, match=r"`distill.teacher`: the content of .* has changed"):
        jobs.prepared(spec, f"distill.teacher={moved}", "train.steps=5")
    shutil.rmtree(moved)
    again = exported(job.output / "checkpoints/step-4", tmp_path / "again")
    torch.testing.assert_close(tensors_in(again), tensors_in(job.output / "model"), atol=0, rtol=0)


def with_tokens(folder, *tokens, **settings):
    tiny.save_model(folder, **settings)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(folder)
    return folder


def refusal(spec, *overrides):
    with pytest.raises(UsageError) as caught:
        checked_task(spec, *overrides)
    return f"{caught.value.key}: {caught.value}"


def test_both_models_must_have_the_same_tokens(tmp_path, llama, teacher):
    thinking = with_tokens(tmp_path / "thinking", "<think>", "</think>")
    spec = write_spec(tmp_path, llama, thinking)
    assert "may write '<think>' (id 261)" in refusal(spec)
    assert 'model.add_tokens: ["<think>", "</think>"]' in refusal(spec)
    checked_task(spec, 'model.add_tokens=["<think>", "</think>"]')
    assert "model.add_tokens: '</think>' gets the id 261, which is '<think>'" in refusal(
        spec, "model.add_tokens=</think>"
    )
    assert "which is no token" in refusal(spec, f"distill.teacher={teacher}", "model.add_tokens=<tool>")
    other = with_tokens(tmp_path / "other", "<tool>", "</tool>")
    assert "distill.teacher: the id 261 is '<tool>' to the student, and '<think>'" in refusal(spec, f"model={other}")
    narrow = with_tokens(tmp_path / "narrow", "<think>", "</think>", vocab_size=262)
    assert "the id 262 is '</think>'" in refusal(spec, f"model={thinking}", f"distill.teacher={narrow}")


def test_a_teacher_that_does_not_suit_is_refused_by_its_own_keys(tmp_path, llama):
    spec = write_spec(tmp_path, llama, tiny.save_model(tmp_path / "short", max_position_embeddings=30))
    assert "takes at most 30 tokens" in refusal(spec)
    checked_task(spec, "data.max_length=30")

    bloom = f"distill.teacher={tiny.save_model(tmp_path / 'bloom', 'bloom')}"
    assert checked_task(spec, bloom)[0].spec.train.packing is False
    assert "train.packing: for the teacher, bloom is not known" in refusal(spec, bloom, "train.packing=true")

    headless = tiny.save_model(tmp_path / "headless")
    transformers.AutoModel.from_pretrained(headless).save_pretrained(headless)
    assert "has no lm_head.weight" in refusal(spec, f"distill.teacher={headless}")

    scorer = tiny.save_model(tmp_path / "scorer", tie_word_embeddings=True)
    transformers.AutoModelForSequenceClassification.from_pretrained(scorer, num_labels=1).save_pretrained(scorer)
    assert "is a reward model" in refusal(spec, f"distill.teacher={scorer}")

    remote = tiny.save_model(tmp_path / "remote")
    (remote / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    message = refusal(spec, f"distill.teacher={remote}", "model.trust_remote_code=true")
    assert message.startswith("distill.teacher: ") and "set distill.trust_remote_code: true" in message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("distill.teacher=./nowhere", "nowhere"),
        ("distill.revision=main", "`distill.revision` is for hub models"),
        ("distill.kl=1.5", "distill.kl"),
        ("distill.max_new_tokens=9", "or set `distill.on_policy`"),
        ("train.cache_tokens=999", "or set `distill.on_policy`"),
        ("distill.on_policy=1 distill.ce_weight=1", "`distill.ce_weight` is for the data's answers"),
        ("distill.on_policy=1 data.train_on=all", "`data.train_on` is for the data's answers"),
        ("distill.on_policy=0.5 train.batch_tokens=99", "not known ahead"),
    ],
)
def test_keys_that_would_have_no_effect_are_refused(tmp_path, llama, teacher, settings, message):
    assert message in refusal(write_spec(tmp_path, llama, teacher), *settings.split())


def test_rows_that_it_cannot_use_are_refused(tmp_path, llama, teacher):
    spec = write_spec(tmp_path / "text", llama, teacher, [*ROWS, {"text": "no question"}])
    assert "rows.jsonl:8 has no prompt" in refusal(spec, "distill.on_policy=0.5")
    spec = write_spec(tmp_path / "pictures", llama, teacher, [CHATS[0] | {"images": ["a.png"]}], data={})
    assert "`task: distill` takes text only" in refusal(spec)


@pytest.mark.parametrize("on_policy", [sweep(0), sweep(1)])
def test_a_rehearsal_shrinks_the_teacher_too(tmp_path, on_policy):
    student, teacher = (full_size.save_model(tmp_path / name, "llama") for name in ("student", "teacher"))
    distill = {"on_policy": on_policy, "quantize": "nf4"}
    losses = []

    def launch(module, run, *arguments):
        jobs.fork_ranks(None, module, run, *arguments)
        losses.extend(jobs.Job(run.path).column("kl"))

    spec = write_spec(tmp_path, student, teacher, distill=distill, data=BARE | {"eval": 2}, lora={})
    out = rehearsed(spec, launch=launch)
    assert "The rehearsal passed" in out and "bitsandbytes on a GPU (distill.quantize)" in out
    assert min(losses) > 1e-3


@pytest.mark.sweep
def test_a_quantized_mixture_of_experts_learns_the_same_on_split_rows(tmp_path, teacher):
    student = tiny.save_model(tmp_path / "student", "mixtral")
    keys = {"distill": {"on_policy": 0.5, "max_new_tokens": 5}, "lora": {"rank": 3, "routers": True}}
    keys |= {"model_keys": {"quantize": "int8"}, "train": {"router_aux_loss": 0.5}}
    alone = jobs.forked(write_spec(tmp_path / "alone", student, teacher, ranks=1, **keys))
    job = jobs.forked(write_spec(tmp_path / "split", student, teacher, **keys), "zero.sequence_parallel=2")
    assert_same_steps(job, alone.column("loss"), alone.column("grad_norm"))
    assert job.column("aux_loss") == pytest.approx(alone.column("aux_loss")) and min(job.column("aux_loss")) > 1
