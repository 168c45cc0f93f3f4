"""The rows of `task: kto`, and the advice for rows that are given to another task. They are model-written."""

import csv
import io
import json
import re

import datasets
import pytest

from tests.support import heads, jobs, templates, tiny
from tests.support.tasks import checked_task
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.framed import LABELLED_ROWS
from zlaunch.data.text.layouts import PREFERENCE_ROWS, SFT_ROWS, Columns
from zlaunch.data.text.rows import BadRow
from zlaunch.data.text.unpaired import UNPAIRED_ROWS
from zlaunch.errors import UsageError
from zlaunch.job.data import show_data
from zlaunch.spec import SpecFile
from zlaunch.spec.schema import DataSpec

TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
QUESTION, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "Q"), ("assistant", "A"), ("assistant", "B"))
)


def answers(row, max_length=100, **data):
    encoder = RowEncoder(tiny.tokenizer(TEMPLATE), max_length, data=DataSpec(**data))
    return [
        (templates.marked(record, tiny.tokenizer()).replace("<|end|>", "."), json.loads(record["values"])["desirable"])
        for record in templates.records(row, encoder, UNPAIRED_ROWS)
        if record["targets"]
    ]


def spec_of(folder, model, rows, **sections):
    return jobs.write_spec(folder, model, tiny.save_rows(folder / "rows.jsonl", rows), task="kto", **sections)


def rated(good, bad):
    return [{"prompt": f"Q{number}", "completion": "A", "label": number < good} for number in range(good + bad)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "B", "label": False},
        {"Prompt": json.dumps([QUESTION]), "Completion": [BAD], "Label": "False"},
        {"prompt": [QUESTION], "completion": [BAD], "label": 0, "messages": [QUESTION, GOOD]},
        {"query": "Q", "response": "B", "label": False},
        {"messages": [QUESTION, BAD], "label": False},
        {"instruction": "Q", "input": "", "output": "B", "kto_tag": False},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "B"}], "kto_tag": False},
    ],
)
def test_every_layout_gives_the_same_answer(row):
    assert answers(row) == [("Q.«B.»", False)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"question": "Q", "chosen": "A", "rejected": "B", "answer": "C"},
        {"prompt": "Q", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD], "messages": [QUESTION, GOOD]},
        {"messages": [QUESTION, GOOD], "rejected_response": "B"},
    ],
)
def test_a_pair_gives_one_answer_of_each_kind(row):
    assert answers(row) == [("Q.«A.»", True), ("Q.«B.»", False)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [QUESTION, GOOD, QUESTION, BAD], "label": False},
        {"history": [["Q", "A"]], "instruction": "Q", "output": "B", "kto_tag": False},
        {"history": [["Q", "A"]], "query": "Q", "response": "B", "label": False},
    ],
)
def test_a_label_is_about_the_last_answer(row):
    assert answers(row) == [("Q.A.Q.«B.»", False)]


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"rooms": ["a", "b"]}}}]}


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": [QUESTION, GOOD, QUESTION], "completion": [BAD]},
        {"prompt": [QUESTION], "completion": [CALL]},
        {"prompt": [QUESTION], "completion": [CALL, {"role": "tool", "name": "f", "content": "it's done"}, BAD]},
        {"prompt": [QUESTION | {"content": "array([{'a'} \"b\"], dtype=object)\\"}], "completion": [BAD]},
        {"instruction": "Q", "output": "B", "history": [["Q", "A"], ["R", "B"]]},
    ],
)
def test_a_table_that_datasets_saved_gives_its_rows(tmp_path, columns):
    """Its cells are NumPy's print of an array, whose turns are JSON texts if they differ in shape."""
    row = columns | {"label": False}
    datasets.Dataset.from_list([row], on_mixed_types="use_json").to_csv(tmp_path / "rows.csv")
    with (tmp_path / "rows.csv").open(newline="") as file:
        (saved,) = csv.DictReader(file)
    assert templates.shown(saved, "qwen3", UNPAIRED_ROWS) == templates.shown(row, "qwen3", UNPAIRED_ROWS)


def test_labels_as_people_save_them():
    labels = [True, "True", "TRUE ", 1, 1.0, "1", "1.0", "Yes", False, "false", 0, 0.0, "0", "0.0", "no"]
    read = [answers({"prompt": "Q", "completion": "A", "label": label})[0][1] for label in labels]
    assert read == [True] * 8 + [False] * 7


@pytest.mark.parametrize("label", [None, "", float("nan"), -1, 2, 0.5, "good", [True]])
def test_any_other_label_is_refused_with_its_row(label):
    with pytest.raises(UsageError, match=r"rows:1: .*`label`.*true, 1 or yes"):
        answers({"prompt": "Q", "completion": "", "label": label})


@pytest.mark.parametrize(("overflow", "kept"), [("auto", []), ("split", []), ("truncate", [("Q.«abc»", True)])])
def test_a_long_answer_is_cut_only_on_request(overflow, kept):
    assert answers({"prompt": "Q", "completion": "abcdef", "label": True}, 5, overflow=overflow) == kept


def test_a_table_with_a_prompt_format_is_shown_with_its_labels(tmp_path, llama):
    file = tmp_path / "rows.csv"
    file.write_bytes("Topic,Reply,KTO_tag\r\nfox,red,TRUE\r\n\r\nhen,blue,0.0\r\n".encode("utf-8-sig"))
    entry = {"path": str(file), "prompt_format": "About the {topic}:"}
    spec, out = jobs.write_spec(tmp_path, llama, file, task="kto", data_keys={"path": [entry]}), io.StringIO()
    show_data(SpecFile(spec), None, False, out, io.StringIO())
    assert "(desirable)\n<s>About the fox:[[red</s>]]" in out.getvalue()
    assert "(undesirable)\n<s>About the hen:[[blue</s>]]" in out.getvalue()


def test_both_answers_of_a_pair_are_held_out_together(tmp_path, llama):
    pairs = [{"prompt": f"Q{number}", "chosen": "A", "rejected": "B"} for number in range(9)]
    task, notes = checked_task(spec_of(tmp_path, llama, [*pairs, pairs[0] | {"rejected": ""}], data_keys={"eval": 3}))
    trained, held_out = (set(one.load(list(range(len(one))), 0)["where"]) for one in (task.examples, task.validation))
    assert (len(task.examples), len(trained), len(held_out), trained & held_out) == (12, 6, 3, set())
    assert task.described["Answers"] == "6 desirable and 6 undesirable"
    assert "1 of 10 rows dropped" in notes and "several sequences" not in notes


@pytest.mark.parametrize(
    ("good", "bad", "settings", "advice"),
    [
        (2, 7, [], "set train.desirable_weight to 3.5."),
        (9, 2, [], "set train.undesirable_weight to 4.5."),
        (2, 7, ["train.desirable_weight=3.5"], None),
        (4, 5, [], None),
        (3, 0, [], "All answers are desirable"),
    ],
)
def test_lopsided_labels_get_advice(tmp_path, llama, good, bad, settings, advice):
    task, notes = checked_task(spec_of(tmp_path, llama, rated(good, bad)), *settings)
    assert task.described["Answers"] == f"{good} desirable and {bad} undesirable"
    assert advice in notes if advice else "desirable" not in notes


def test_the_plan_counts_answers_once(tmp_path, llama):
    assert re.search(r"Data +4 answers\n", jobs.prepared(spec_of(tmp_path, llama, rated(2, 2)))[2])


def test_columns_of_preferences_do_not_disturb_other_tasks():
    row = {"prompt": "Q", "completion": "A", "rejected_images": ["b.png"]}
    assert Columns({}).select(row)["unused"] == ["rejected_images"]
    assert Columns({}, LABELLED_ROWS).select({"text": "Q", "label": "fox", "kto_tag": True})["label"] == "fox"


def test_a_changed_label_is_other_data(tmp_path, llama):
    digests = {checked_task(spec_of(tmp_path, llama, rated(good, 4 - good)))[0].identity()["data"] for good in (1, 2)}
    assert len(digests) == 2


def test_what_can_not_train_is_refused(tmp_path, llama):
    with pytest.raises(UsageError, match="no answer of this data would train"):
        checked_task(spec_of(tmp_path, llama, rated(2, 0)), "train.desirable_weight=0")
    with pytest.raises(UsageError, match="needs a causal language model"):
        checked_task(spec_of(tmp_path, heads.save_base(tmp_path / "t5", "t5"), rated(1, 1)))


@pytest.mark.parametrize(
    ("row", "row_format", "task"),
    [
        ({"prompt": "Q", "completion": "B", "label": False}, SFT_ROWS, "kto"),
        ({"prompt": "Q", "completion": "A", "label": True}, PREFERENCE_ROWS, "kto"),
        ({"messages": [QUESTION, GOOD], "score": 4}, UNPAIRED_ROWS, "reward"),
        ({"question": "Q", "answer": "A"}, UNPAIRED_ROWS, "sft"),
        ({"prompt": [QUESTION]}, SFT_ROWS, "grpo"),
    ],
)
def test_rows_of_another_task_name_it(row, row_format, task):
    with pytest.raises(BadRow, match=f"`task: {task}`"):
        Columns({}, row_format).select(row)
