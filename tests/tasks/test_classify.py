"""`task: classify` against a plain loop on the stock model's loss, and the labels and rows that it takes."""

import io
import json

import datasets
import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import heads, jobs, quantized, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exactly, exported, problems
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.generate.result import loadable_result
from zlaunch.generate.text import TextGenerator
from zlaunch.job.data import show_data
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.spec import SpecFile
from zlaunch.tasks.language.classify import Classify

ID2LABEL = dict(enumerate(heads.LABELS))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return heads.save_base(tmp_path_factory.mktemp("roberta"), "roberta")


def spec_of(folder, base, rows, ranks=1, **sections):
    data = tiny.save_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    return jobs.write_spec(folder, base, data, ranks, task="classify", **sections)


def labels_of(spec, *overrides):
    run, _, out = jobs.prepared(spec, *overrides)
    return json.loads(run.job.read_text())["inputs"]["labels"], " ".join(out.split())


def shown(spec, *overrides):
    out, notes = io.StringIO(), io.StringIO()
    show_data(SpecFile(spec, overrides), None, False, out, notes)
    return out.getvalue(), " ".join(notes.getvalue().split())


@pytest.mark.parametrize(
    ("name", "whole", "ranks"),
    [
        ("distilbert", None, (3, 1)),
        ("llama", [], (1, 3)),
        sweep("distilbert", ["pre_classifier"], (3, 1)),
        sweep("llama", None, (3, 1)),
        sweep("roberta", [], (3, 1)),
        sweep("roberta", None, (1, 3)),
        sweep("bert", ["pooler"], (1, 3)),
        sweep("bart", None, (1, 3)),
    ],
)
def test_it_equals_a_plain_loop_resumes_on_other_ranks_and_loads(tmp_path, name, whole, ranks):
    """`whole` is None in full. For a LoRA, it has the new modules that peft itself would leave random."""
    base = heads.save_base(tmp_path / "base", name)
    rows, held_out = (heads.labelled(count, count, pairs=name == "bert") for count in (7, 5))
    has_lora = whole is not None
    spec = spec_of(
        tmp_path, base, rows, lora={"rank": 3} if has_lora else None, export={"merge": has_lora},
        data_keys={"eval": str(tiny.save_rows(tmp_path / "held.jsonl", held_out))}, eval={"prompts": [rows[0]["text"]]},
        train={"optimizer": "adamw", "learning_rate": 0.01, "epsilon": 1e-3, "gradient_checkpointing": has_lora},
    )  # fmt: skip
    jobs.forked(spec, "train.steps=2", f"launch.processes={ranks[0]}")
    job = jobs.forked(spec, "train.steps=3", f"launch.processes={ranks[1]}")

    def adam(parameters, lr):
        return torch.optim.Adam(parameters, lr, eps=1e-3)

    lora = {"task_type": "SEQ_CLS", "modules_to_save": whole} if has_lora else None
    expected = heads.train(base, [rows[:4], rows[4:], rows[:4]], lora, adam, 0.01)
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-3)
    tokenizer = AutoTokenizer.from_pretrained(base)

    def label(row):
        return heads.LABELS[heads.outputs(expected.model, tokenizer, row)[0].logits.argmax()]

    assert job.summary["eval_loss"] == pytest.approx(heads.mean_loss(expected.model, tokenizer, held_out).item(), 1e-4)
    assert job.summary["eval_accuracy"] == pytest.approx(sum(label(row) == row["label"] for row in held_out) / 5)

    for result in job.summary["results"]:
        model, saved_tokenizer = heads.loaded(result)
        assert model.config.id2label == ID2LABEL
        heads.assert_same_logits(model, expected.model, base, held_out)
    texts = [{"text": row["text"], "label": "fox"} for row in held_out]
    classify = transformers.pipeline("text-classification", job.summary["results"][-1]["path"], device="cpu")
    answers = classify([row["text"] for row in texts], batch_size=5)
    assert [answer["label"] for answer in answers] == list(map(label, texts))
    assert saved_tokenizer.pad_token is not None
    assert not [key for key in tensors_in(job.output / ("merged" if has_lora else "model")) if "vocab_" in key]

    checkpoint = job.output / "checkpoints/step-3"
    assert not problems(job.output / "model") + problems(checkpoint)
    exactly(tensors_in(exported(checkpoint, tmp_path / "again")), tensors_in(job.output / "model"))
    if has_lora:
        merged = AutoModelForSequenceClassification.from_pretrained(exported(checkpoint, tmp_path / "m", merge=True))
        assert merged.config.id2label == ID2LABEL
        heads.assert_same_logits(merged, expected.model, base, held_out)


@pytest.mark.parametrize(
    ("content", "columns", "labels"),
    [
        ("\ufeffText;Label\r\nred;10\r\n\r\nhen; 9 \r\nfox;2.0\r\nate;\r\n", {}, ["2", "9", "10"]),
        ("prompt,completion\nred,b\nhen,a\n", {}, ["a", "b"]),
        ("ticket,team\nred,b\nhen,a\n", {"ticket": "text", "team": "label"}, ["a", "b"]),
        ("text,label\nred,b\nhen,a\n", {"text": "prompt", "label": "completion"}, ["a", "b"]),
    ],
)
def test_the_labels_come_from_any_two_columns(tmp_path, encoder, content, columns, labels):
    (tmp_path / "rows.csv").write_bytes(content.encode())
    assert labels_of(spec_of(tmp_path, encoder, tmp_path / "rows.csv", data_keys={"columns": columns}))[0] == labels


@pytest.mark.sweep
def test_class_labels_have_their_names_and_unlabelled_rows_are_left_out(tmp_path, encoder):
    rows = datasets.Dataset.from_dict({"text": ["red", "hen", "fox"], "label": [1, 0, -1]})
    rows.cast_column("label", datasets.ClassLabel(names=["neg", "pos"])).to_parquet(tmp_path / "rows.parquet")
    assert labels_of(spec_of(tmp_path, encoder, tmp_path / "rows.parquet"))[0] == ["neg", "pos"]


def test_a_label_that_no_training_row_has_is_named(tmp_path, encoder):
    held_out = tiny.save_rows(tmp_path / "held.jsonl", [{"text": "a", "label": "fox"}, {"text": "b", "label": "cat"}])
    spec = spec_of(tmp_path, encoder, heads.labelled(3))
    with pytest.raises(UsageError, match=r"held.jsonl\D+2 has the label 'cat', which no training row has"):
        jobs.prepared(spec, f"data.eval={held_out}")

    labels, out = labels_of(spec, "data.eval=0.3")
    assert labels == heads.LABELS
    assert sum(f"No training row has the label {label!r}" in out for label in labels) == 1


@pytest.mark.parametrize(
    ("labels", "override", "message"),
    [
        (["a", "a"], "train.seed=0", "needs two or more"),
        ([1, 3.8], "train.seed=0", "3.8, which looks like a score"),
        ([["a", "b"], "a"], "train.seed=0", "one label a row"),
        (["a", "b"], "train.packing=true", "takes padded rows"),
        (["a", "b"], "data.overflow=split", "can't be split"),
        (["a", "b"], "data.max_length=2", "none of its text fits"),
        (["a", "b"], "model.chat_template=plain", "chat_template"),
        (["a", "b"], "model.overrides={num_labels: 3}", "decide a classifier's num_labels"),
    ],
)
def test_what_a_classifier_cannot_train_is_refused(tmp_path, encoder, labels, override, message):
    spec = spec_of(tmp_path, encoder, [{"text": "red", "label": label} for label in labels])
    with pytest.raises(UsageError, match=message):
        jobs.prepared(spec, override)


def test_a_long_text_is_cut_to_the_positions_and_keeps_its_last_token(tmp_path, encoder):
    spec = spec_of(tmp_path, encoder, [{"text": "x" * 99, "label": "long"}, {"text": "y", "label": "short"}])
    out, notes = shown(spec)

    assert f"<s>{'x' * 62}</s>" in out
    assert "long" in out
    assert "1 of 2 rows truncated to 64 tokens" in notes
    assert "xxx" not in shown(spec, "data.overflow=drop")[0]


def test_a_trained_head_keeps_its_labels_and_refuses_others(tmp_path, encoder):
    order = {0: "fox", 1: "cat", 2: "bird", 3: "fish"}
    AutoModelForSequenceClassification.from_pretrained(encoder, id2label=order).save_pretrained(base := tmp_path / "b")
    AutoTokenizer.from_pretrained(encoder).save_pretrained(base)

    labels, out = labels_of(spec_of(tmp_path, base, heads.labelled(3)))
    assert labels == list(order.values())
    assert "random" not in out
    (tmp_path / "other").mkdir()
    with pytest.raises(UsageError, match="its head is for the labels 'fox', 'cat'"):
        jobs.prepared(spec_of(tmp_path / "other", base, [{"text": "a", "label": label} for label in "abcd"]))


def test_a_run_does_not_resume_on_changed_labels(tmp_path, encoder):
    rows = heads.labelled(4)
    spec = spec_of(tmp_path, encoder, rows)
    jobs.forked(spec, "train.steps=1")
    tiny.save_rows(tmp_path / "rows.jsonl", [*rows[:3], rows[3] | {"label": "fox"}])

    with pytest.raises(UsageError, match="data"):
        jobs.prepared(spec, "train.steps=2")
    # As many labels, but "fish" would get the output that has learnt "bird".
    tiny.save_rows(tmp_path / "rows.jsonl", [row | {"label": row["label"].replace("bird", "owl")} for row in rows])
    with pytest.raises(UsageError, match="outputs stand for other labels"):
        jobs.forked(spec, "train.steps=2", accept_changes=True)


@pytest.mark.sweep
def test_sample_cuts_a_text_where_training_did(tmp_path, encoder):
    job = jobs.forked(spec_of(tmp_path, encoder, heads.labelled(3), data_keys={"max_length": 5}))
    generator = TextGenerator(loadable_result(job.output), ExportOptions(), Progress())
    assert generator.prompt("red fox").tokens == AutoTokenizer.from_pretrained(encoder)("red")["input_ids"]
    assert [generator.may_be_cut(generator.prompt(text)) for text in ("red fox", "re")] == [True, False]


@pytest.mark.sweep
def test_sample_refuses_a_base_whose_settings_would_quantize_the_new_head(tmp_path):
    stored, _ = quantized.save_stored(tmp_path, "nf4")
    job = jobs.forked(spec_of(tmp_path, stored, heads.labelled(3), lora={}))

    with pytest.raises(UsageError, match="would quantize a new classification head"):
        TextGenerator(loadable_result(job.output), ExportOptions(), Progress())


@pytest.mark.sweep
@pytest.mark.parametrize("odd", [{"text": "a <s>red</s> fox"}, {"text_pair": "hen"}])
def test_a_row_that_an_encoder_decoder_could_not_batch_is_named(tmp_path, odd):
    rows = [{"text": "dropped", "label": ""}, *heads.labelled(4)]
    base = heads.save_base(tmp_path / "base", "bart")
    assert labels_of(spec_of(tmp_path, base, rows))[0] == heads.LABELS
    rows[2] |= odd
    with pytest.raises(UsageError, match=r"rows.jsonl\D+3: this model needs as many EOS"):
        jobs.prepared(spec_of(tmp_path, base, rows))


@pytest.mark.parametrize("architectures", [["RobertaForMaskedLM"], ["RobertaModel"], None])
def test_an_encoder_never_trains_as_a_causal_model(tmp_path, data, architectures):
    base = heads.save_base(tmp_path / "base", "roberta")
    config = json.loads((base / "config.json").read_text()) | {"architectures": architectures}
    (base / "config.json").write_text(json.dumps(config))

    with pytest.raises(UsageError, match=r"bidirectional .* write `task: classify`"):
        jobs.prepared(jobs.write_spec(tmp_path, base, data))


@pytest.mark.sweep
def test_an_adapter_trains_on_with_its_head_and_labels(tmp_path, encoder):
    rows = heads.labelled(4)
    first = jobs.forked(spec_of(tmp_path, encoder, rows, lora={"rank": 3, "method": "dora"}))
    (folder := tmp_path / "second").mkdir()
    job = jobs.forked(spec_of(folder, encoder, rows[1:3], lora={"init": str(first.output)}))

    start, tokenizer = heads.loaded(first.summary["results"][0])
    assert job.column("loss") == pytest.approx([heads.mean_loss(start, tokenizer, rows[1:3]).item()], rel=1e-4)
    assert heads.loaded(job.summary["results"][0])[0].config.id2label == ID2LABEL


def test_the_seed_alone_decides_a_new_head(tmp_path, encoder):
    def head(*overrides):
        spec = SpecFile(spec_of(tmp_path, encoder, heads.labelled(3)), overrides).spec
        return Classify(spec, Classify.prepare(spec, Progress()), Progress()).model.classifier.dense.weight.half()

    assert torch.equal(head("train.precision=fp16"), head("train.precision=fp32"))
    assert not torch.equal(head("train.precision=fp16"), head("train.precision=fp16", "train.seed=1"))
