"""`zlaunch init --data`. The rows here are model-written."""

import json
from pathlib import Path

import pytest

from zlaunch.errors import UsageError
from zlaunch.init.project import initialize
from zlaunch.spec import SpecFile

TICKETS = [(f"My order {n} is late, and I am cross", ("billing", "shipping")[n % 2]) for n in range(30)]
MAPPED = {"Ticket": "prompt", "Team": "completion"}
RATED = [(*row, ("True", "False", "1.0")[n % 3]) for n, row in enumerate(TICKETS)]
SCORED = [(*row, n / 4 - 1) for n, row in enumerate(TICKETS)]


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
        ("a.jsonl", lines({"prompt": "a", "chosen": "b", "rejected": "c"}), "kto", "kto", {}),
        ("a.jsonl", lines({"chosen": "a b", "rejected": "a c"}), "reward", "reward", {}),
        ("a.csv", table(["Prompt", "Completion", "Label"], RATED), None, "kto", {}),
        ("a.csv", table(["instruction", "output", "kto_tag"], RATED), None, "kto", {}),
        ("a.jsonl", lines({"prompt": "a", "completion": "b", "label": True}), None, "sft", {}),
        ("a.csv", table([*MAPPED, "Liked"], RATED), "kto", "kto", MAPPED | {"Liked": "label"}),
        ("a.csv", table(["question", "answer", "Liked"], RATED), "kto", "kto", {"Liked": "label"}),
        ("a.csv", table([*MAPPED, "Stars"], SCORED), "reward", "reward", MAPPED | {"Stars": "score"}),
        ("a.jsonl", lines({"essay": "a", "mark": 2.5}), "reward", "reward", {"essay": "text", "mark": "score"}),
        ("a.csv", table(["prompt", "completion", "score"], SCORED), "reward", "reward", {}),
        ("a.csv", table(["prompt", "completion", "score"], SCORED), None, "sft", {}),
        ("a.csv", table(["prompt"], [row[:1] for row in TICKETS]), "grpo", "grpo", {}),
        ("a.jsonl", lines({"prompt": "a"}), None, "sft", {"prompt": "text"}),
        ("a.csv", table(MAPPED, TICKETS), "distill", "distill", MAPPED),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_task_and_the_columns(name, text, asked, task, columns):
    spec = started(name, text, asked)
    assert (spec.task, spec.data.columns, spec.data.path, spec.data.eval) == (task, columns, [name], 0.1)
    assert {path.name for path in Path().iterdir()} == {name, "spec.yaml", "zlaunch.schema.json"}


@pytest.mark.parametrize(
    ("row", "asked", "reward", "columns"),
    [
        ({"prompt": "a"}, "grpo", "length", {}),
        ({"riddle": "a"}, "grpo", "length", {"riddle": "prompt"}),
        ({"question": "a", "answer": "b"}, "grpo", "final_answer", {}),
        ({"problem": "a", "target": "b", "level": 1}, "grpo", "final_answer", {"target": "completion"}),
        ({"Ticket": "a", "Team": "b"}, "grpo", "final_answer", MAPPED),
    ],
)
def test_prompts_get_a_reward_that_their_columns_allow(row, asked, reward, columns):
    spec = started("a.jsonl", lines(row), asked)
    assert (spec.task, spec.grpo.rewards, spec.data.columns) == ("grpo", [reward], columns)


@pytest.mark.parametrize(("count", "held_out"), [(5, None), (6000, 500)])
def test_the_rows_that_are_held_out(count, held_out):
    assert started("a.jsonl", lines({"text": "a"}, count)).data.eval == held_out


@pytest.mark.parametrize(
    ("name", "text", "task", "message"),
    [
        ("a.csv", table("abc", ["xyz"]), None, "their roles can't be told"),
        ("a.csv", table(MAPPED, TICKETS), "dpo", "has no `chosen` and `rejected`"),
        ("a.csv", table(MAPPED, TICKETS), "kto", "No column holds only true and false"),
        ("a.csv", table([*MAPPED, "a", "b"], [(*row, 1) for row in SCORED]), "reward", "Each of .* could be it"),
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
