"""`zlaunch init --data`. The rows here are model-written."""

import json
from pathlib import Path

import pytest

from zlaunch.errors import UsageError
from zlaunch.init.project import initialize
from zlaunch.spec import SpecFile

TICKETS = [(f"My order {n} is late, and I am cross", ("billing", "shipping")[n % 2]) for n in range(30)]
MAPPED = {"Ticket": "prompt", "Team": "completion"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(header, rows, separator=","):
    return "".join(separator.join(f'"{cell}"' for cell in row) + "\r\n" for row in (header, *rows))


def lines(row, count=30):
    return f"{json.dumps(row)}\n" * count


def started(name, text, task=None):
    Path(name).write_bytes(text.encode("utf-8-sig"))
    initialize(Path("spec.yaml"), task, None, name, None)
    return SpecFile(Path("spec.yaml")).spec


@pytest.mark.parametrize(
    ("name", "text", "asked", "task", "columns"),
    [
        ("a.csv", table(MAPPED, TICKETS), None, "sft", MAPPED),
        ("a.csv", table(MAPPED, TICKETS, ";"), None, "sft", MAPPED),
        ("a.tsv", table(["Team", "Ticket"], [row[::-1] for row in TICKETS], "\t"), None, "sft", MAPPED),
        ("a.csv", table(["id", *MAPPED], [(n, *row) for n, row in enumerate(TICKETS)]), None, "sft", MAPPED),
        ("a.csv", table(MAPPED, TICKETS), "classify", "classify", {"Ticket": "text", "Team": "label"}),
        ("a.csv", table(["text", "label"], TICKETS), None, "sft", {"text": "prompt", "label": "completion"}),
        ("a.csv", table(["question", "answer"], TICKETS), None, "sft", {}),
        ("a.jsonl", lines({"id": 1, "text": "Once upon a time"}), None, "sft", {}),
        ("a.jsonl", lines({"text": "Once upon a time", "url": "x"}), None, "sft", {}),
        ("a.csv", table(["source", "english"], TICKETS), None, "sft", {"source": "prompt", "english": "completion"}),
        ("a.jsonl", lines({"story": "Once upon a time"}), None, "sft", {"story": "text"}),
        ("a.jsonl", lines({"messages": [], "source": "x"}), None, "sft", {}),
        ("a.jsonl", lines({"prompt": "a", "chosen": "b", "rejected": "c"}), None, "dpo", {}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_task_and_the_columns(name, text, asked, task, columns):
    spec = started(name, text, asked)
    assert (spec.task, spec.data.columns, spec.data.path, spec.data.eval) == (task, columns, [name], 0.1)
    assert {path.name for path in Path().iterdir()} == {name, "spec.yaml", "zlaunch.schema.json"}


@pytest.mark.parametrize(("count", "held_out"), [(5, None), (6000, 500)])
def test_the_rows_that_are_held_out(count, held_out):
    assert started("a.jsonl", lines({"text": "a"}, count)).data.eval == held_out


@pytest.mark.parametrize(
    ("name", "text", "task", "message"),
    [
        ("a.csv", table("abc", ["xyz"]), None, "their roles can't be told"),
        ("a.csv", table(MAPPED, TICKETS), "dpo", "has no `chosen` and `rejected`"),
        ("a.csv", table(MAPPED, []), None, "has no rows"),
        ("a.csv", table(TICKETS[0], TICKETS[1:]), None, "seems to begin with a row"),
        ("a.pdf", "", None, "there is no data file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_data_that_makes_no_spec(name, text, task, message):
    with pytest.raises(UsageError, match=message):
        started(name, text, task)
    assert not Path("spec.yaml").exists()


def test_a_task_with_no_samples_asks_for_data():
    with pytest.raises(UsageError, match="Give yours with --data"):
        initialize(Path("spec.yaml"), "classify", None, None, None)
