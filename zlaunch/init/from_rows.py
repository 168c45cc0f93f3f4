"""Starts a spec from rows of text: their task, the roles of their columns, and the rows to hold out."""

import re
from collections.abc import Callable
from statistics import fmean
from typing import Any

from zlaunch.data.readers.files import folded
from zlaunch.data.text.layouts import ANSWERS, PREFERENCE_ROWS, SFT_ROWS, Columns, suited_task
from zlaunch.data.text.prompts import PROMPT_ROWS
from zlaunch.data.text.rows import BadRow, Row, is_empty, label_of
from zlaunch.data.text.scored import SCORED_ROWS
from zlaunch.data.text.unpaired import UNPAIRED_ROWS
from zlaunch.errors import UsageError, some_of
from zlaunch.init.columns import data_files, first_rows, marks_bad_answers
from zlaunch.init.ledger import Ledger, shown
from zlaunch.rewards.builtin import ANSWER_COLUMNS
from zlaunch.spec import paths

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENCODER = "distilbert/distilbert-base-uncased"
ROW_FORMATS = {
    "sft": SFT_ROWS,
    "dpo": PREFERENCE_ROWS,
    "kto": UNPAIRED_ROWS,
    "reward": SCORED_ROWS,
    "distill": SFT_ROWS,
    "grpo": PROMPT_ROWS,
}
ROWS_READ = 5000
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 500
MOST_HELD_OUT_PROMPTS = 100  # Each evaluation samples for them all.
FEWEST_TO_SHARE = 20  # rows
METADATA = ("id", "index", "url", "source", "meta", "metadata", "timestamp")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?")
# The column that these tasks need beside a text: its role, what it holds, and whether a cell can be of it.
_VERDICTS: dict[str, tuple[str, str, Callable[[Any], object]]] = {
    "kto": ("label", "only true and false", lambda cell: label_of(cell) is not None),
    "reward": ("score", "only numbers", lambda cell: _NUMBER.fullmatch(folded(str(cell)))),
}


def from_rows(place: str, task: str | None) -> Ledger:
    if task and task not in (*ROW_FORMATS, "classify"):
        raise UsageError(
            f"--data reads text, images or clips. For --task {task}, leave it out, and set `data.path` in the new spec."
        )
    if "\0" in place or not (files := data_files(paths.expand_home(place))):
        raise UsageError(f"there is no data file at {place}. Give one that ends in {', '.join(paths.DATA_SUFFIXES)}.")
    if not (rows := first_rows(files[0], ROWS_READ)):
        raise UsageError(f"{files[0]} has no rows with named columns. Give a file with some.")
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name.strip()]
    if len(names) > 2 or "text" in map(folded, names):
        names = [name for name in names if folded(name) not in METADATA]

    ledger = Ledger([])
    task = task or _task_of(ledger, rows, names)
    ledger.put("task", task)
    ledger.put("model.path", ENCODER if task == "classify" else CHAT_MODEL)
    ledger.notes.append("`model.path` is a small model that needs no GPU. Put in your own.")
    ledger.put("data.path", [place])
    roles = {} if _has_layout(task, rows, names) else _roles(ledger, task, rows, names, str(files[0]))
    if task == "grpo":
        roles = _choose_reward(ledger, names, roles)
    elif task == "distill":
        ledger.put("distill.teacher", TEACHER)
        ledger.notes.append("`distill.teacher` is a larger model with the same tokens. Put in your own.")
    if roles:
        ledger.put("data.columns", roles)
    _hold_out(ledger, rows, MOST_HELD_OUT_PROMPTS if task == "grpo" else MOST_HELD_OUT, is_one_file=len(files) == 1)
    if task != "classify":
        ledger.put("lora.rank", 16)
    ledger.put("train.epochs", 3 if len(rows) < ROWS_READ else 1)
    return ledger


def _task_of(ledger: Ledger, rows: list[Row], names: list[str]) -> str:
    """SFT, unless it could not train on these rows as they are meant."""
    if Columns({}, PREFERENCE_ROWS).is_header(rows[0]):
        ledger.notes.append("Pairs also serve `--task kto` and `--task reward`.")
        return "dpo"
    task = suited_task({name: rows[0].get(name) for name in names})
    if task == "reward":  # Many datasets for SFT carry a score of their quality.
        ledger.notes.append("It teaches every answer, whatever its score. `--task reward` would learn the scores.")
    elif task == "grpo":  # That needs a reward, which only the user knows.
        ledger.notes.append("It teaches the model to write such prompts. With `--task grpo`, it would answer them.")
    return "kto" if marks_bad_answers(rows) else "sft"


def _has_layout(task: str, rows: list[Row], names: list[str]) -> bool:
    if task == "classify":
        return False
    columns = Columns({}, ROW_FORMATS[task], no_images=None)
    if task in _VERDICTS:
        try:
            return bool(columns.select(rows[0]))
        except BadRow:
            return False
    # `text` beside a label is a whole layout, which would train on the text and leave the label out.
    own = set(map(folded, names))
    is_labelled = "text" in own and (len(names) == 2 or "label" in own) and not own & {"messages", "conversations"}
    return columns.is_header(rows[0]) and not (is_labelled and columns.row_format is SFT_ROWS)


def _roles(ledger: Ledger, task: str, rows: list[Row], names: list[str], file: str) -> dict[str, str]:
    """The value of `data.columns`, for rows whose own names make no layout."""
    if task == "dpo":
        raise UsageError(f"{file} has no `chosen` and `rejected`, only {some_of(names, 10)}. Rename its columns.")
    verdict = _verdict(ledger, task, rows, names, file) if task in _VERDICTS else {}
    others = [name for name in names if name not in verdict]
    if verdict and Columns({}).is_header(others) and "text" not in map(folded, others):
        return verdict
    by_name = {folded(name): name for name in others}
    if {"text", "label"} <= by_name.keys():
        question, answer = by_name["text"], by_name["label"]
    elif len(others) == 2:
        question, answer = _question_and_answer(rows, *others)
    elif len(others) == 1 and task not in ("classify", "kto"):
        return {others[0]: "prompt" if task == "grpo" else "text"} | verdict
    else:
        raise UsageError(
            f"{file} has the columns {some_of(map(shown, names), 10)}, and their roles can't be told. Keep two of "
            "them, or run `zlaunch init` and name them in `data.columns`, as in {ticket: prompt, team: completion}."
        )
    if any(row.get(answer) == answer for row in rows):
        raise UsageError(f"{file} seems to begin with a row. Put the names of the columns in its first line.")
    ledger.notes.append(
        f"The model reads {shown(question)}, and its answer is {shown(answer)}. `data.columns` says so."
    )
    roles = ("text", "label") if task == "classify" else ("prompt", "completion")
    return dict(zip((question, answer), roles, strict=True)) | verdict


def _verdict(ledger: Ledger, task: str, rows: list[Row], names: list[str], file: str) -> dict[str, str]:
    """The column that holds the labels or the scores, with that role."""
    role, content, fits = _VERDICTS[task]
    cells = {name: [row[name] for row in rows if not is_empty(row.get(name))] for name in names}
    found = [name for name in names if folded(name) == role]
    found = found or [name for name in names if cells[name] and all(map(fits, cells[name]))]
    if len(found) != 1:
        problem = f"Each of {some_of(map(shown, found))} could be it" if found else f"No column holds {content}"
        raise UsageError(f"--task {task} needs pairs, or a `{role}` for each row of {file}. {problem}. Name one so.")
    ledger.notes.append(f"The {role} is {shown(found[0])}.")
    return {found[0]: role}


def _question_and_answer(rows: list[Row], first: str, second: str) -> tuple[str, str]:
    """The first column asks, unless it holds labels: a few short values that come again and again."""
    cells = {name: [str(row.get(name, "")) for row in rows] for name in (first, second)}
    repeats = 2 * len(set(cells[first])) <= len(set(cells[second]))
    is_shorter = fmean(map(len, cells[first])) < fmean(map(len, cells[second]))
    return (second, first) if repeats and is_shorter else (first, second)


def _choose_reward(ledger: Ledger, names: list[str], roles: dict[str, str]) -> dict[str, str]:
    """Returns `roles`, with the rows' answer where the reward would not find that by its own name."""
    own = {roles.get(name, folded(name)) for name in names}
    unusual = [name for name in names if folded(name) in ANSWERS]
    is_found = bool(own & {*ANSWER_COLUMNS, "messages", "conversations"}) or own >= {"instruction", "output"}
    if is_found or unusual:
        ledger.put("grpo.rewards", ["final_answer"])
        ledger.notes.append("`grpo.rewards` checks a completion's final answer against the row's. See docs/grpo.md.")
    else:
        ledger.put("grpo.rewards", ["length"])
        ledger.notes.append(
            "The rows have no answer to check, so `grpo.rewards` only favours brevity. Put in your own."
        )
    return roles | {unusual[0]: "completion"} if unusual and not is_found else roles


def _hold_out(ledger: Ledger, rows: list[Row], most: int, is_one_file: bool) -> None:
    if len(rows) * HELD_OUT_SHARE >= most:
        ledger.put("data.eval", most)
    elif len(rows) >= FEWEST_TO_SHARE or not is_one_file:
        ledger.put("data.eval", HELD_OUT_SHARE)
    else:
        ledger.notes.append("There are too few rows to hold any out. `data.eval` can name another file.")
