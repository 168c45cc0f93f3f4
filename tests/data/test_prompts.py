"""Rows of prompts: the tokens that the model is given, and what the rewards get."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from trl.data_utils import apply_chat_template

from tests.support import templates
from zlaunch.data.readers import read_file
from zlaunch.data.text.cache import text_header
from zlaunch.data.text.encode import RowEncoder, sequences_of
from zlaunch.data.text.entry_columns import EntryColumns
from zlaunch.data.text.prompts import PROMPT_ROWS
from zlaunch.data.text.rows import BadRow
from zlaunch.errors import UsageError
from zlaunch.spec.schema import DatasetSpec, DataSpec

SYSTEM, QUESTION, ANSWER = (
    {"role": role, "content": text} for role, text in (("system", "S"), ("user", "Q"), ("assistant", "SECRET"))
)
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {"type": "object"}}}
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


def columns_of(**entry):
    return EntryColumns(DatasetSpec(**{"path": "rows", "columns": {}} | entry), PROMPT_ROWS, "takes text only")


def record_of(row, name="qwen3", encoder=None, entry=None, **data):
    selected = json.loads(json.dumps(columns_of(**entry or {}).select(row)))
    (record,) = sequences_of("rows:1", selected, encoder or templates.encoder(name, **data), PROMPT_ROWS, False)
    text = templates.tokenizer(name).decode(record["tokens"])
    return record | json.loads(record.get("values") or "{}") | {"text": text}


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3", "gemma", "phi3", "deepseekv3"])
@pytest.mark.parametrize(
    "prompt",
    [[QUESTION], [QUESTION, ANSWER, QUESTION], [QUESTION, {"role": "assistant", "content": "Let me see:"}]],
    ids=["one turn", "history", "continued"],
)
def test_a_chat_is_rendered_as_by_trl(name, prompt):
    record = record_of({"prompt": prompt}, name)

    assert record["text"] == apply_chat_template({"prompt": prompt}, templates.tokenizer(name))["prompt"]
    assert (record["prompt"], record["targets"], any(record["trained"])) == (prompt, 1, False)


def test_the_template_gets_system_tools_and_options():
    row = {
        "prompt": "Q",
        "system": "S",
        "tools": json.dumps([TOOL]),
        "chat_template_kwargs": {"enable_thinking": False},
    }
    expected = templates.tokenizer("qwen3").apply_chat_template(
        [SYSTEM, QUESTION], tools=[TOOL], enable_thinking=False, add_generation_prompt=True, tokenize=False
    )
    assert (record_of(row)["text"], record_of(row)["prompt"]) == (expected, "Q")
    assert record_of({"prompt": [QUESTION]}, system="S")["text"] == f"<|im_start|>system\nS<|im_end|>\n{ASKED}"


def test_an_opened_thought_stays_open():
    row = {"prompt": [QUESTION, {"role": "assistant", "content": "<think>\nFirst"}]}
    assert record_of(row)["text"] == f"{ASKED}<think>\nFirst"
    with pytest.raises(UsageError, match="rows:1: its last turn opens a thought, and the prompt has closed one"):
        record_of(row | {"chat_template_kwargs": {"enable_thinking": False}})


@pytest.mark.parametrize(
    ("row", "prompt", "solution"),
    [
        ({"prompt": "Q", "completion": "SECRET"}, "Q", "SECRET"),
        ({"prompt": "Q", "completion": 0}, "Q", 0),
        ({"prompt": "Q", "completion": ["SECRET", "B"]}, "Q", ["SECRET", "B"]),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, [QUESTION], "SECRET"),
        ({"prompt": json.dumps([QUESTION]), "completion": "B", "solution": "SECRET"}, [QUESTION], "SECRET"),
        ({"messages": [QUESTION, ANSWER]}, [QUESTION], "SECRET"),
        ({"messages": [QUESTION]}, [QUESTION], None),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "SECRET"}]},
            [QUESTION],
            "SECRET",
        ),
        ({"instruction": "Q", "input": "", "output": "SECRET"}, "Q", "SECRET"),
        ({"Question": "Q", "answer": "SECRET"}, "Q", None),
        ({"problem": "Q", "solution": "SECRET", "reasoning": "SECRET"}, "Q", "SECRET"),
        ({"prompt": "Q", "messages": [SYSTEM, QUESTION, ANSWER], "input": "SECRET", "label": False}, "Q", None),
        ({"prompt": "Q", "chosen": "SECRET", "rejected": "SECRET"}, "Q", None),
    ],
)
def test_an_answer_goes_to_the_rewards_and_not_to_the_model(row, prompt, solution):
    record = record_of(row)

    own = {name: cell for name, cell in row.items() if name != "prompt"}
    assert (record["text"], record["prompt"]) == (ASKED, prompt)
    assert record["columns"] == own | ({} if solution is None else {"solution": solution})
    assert (sorted(record["kept"]), record["unused"]) == (sorted(record["columns"]), [])


def test_an_entry_maps_ignores_and_formats_columns():
    row = {"task": "Q", "gold": 4, "notes": "x"}
    columns = {"task": "prompt", "gold": "completion", "notes": "ignore"}
    record = record_of(row, entry={"columns": columns})
    assert (record["text"], record["columns"]) == (ASKED, {"task": "Q", "gold": 4, "solution": 4})

    record = record_of(row, entry={"prompt_format": "Solve {task}:"})
    assert (record["text"], record["prompt"], record["columns"]) == ("Solve Q:", "Solve Q:", row)


def test_a_text_is_bare_without_the_template_and_is_never_rendered_twice():
    assert record_of({"prompt": "Q: "}, template=False)["text"] == "Q: "
    assert record_of({"prompt": ASKED})["text"] == ASKED


def test_a_prompt_is_dropped_unless_its_completion_fits():
    encoder = RowEncoder(templates.tokenizer("qwen3"), 10, data=DataSpec(template=False))
    encoder.new_tokens = 6
    assert [record_of({"prompt": "x" * n}, encoder=encoder)["fate"] for n in (4, 5)] == ["whole", "no room"]


@pytest.mark.parametrize("row", [{"prompt": " "}, {"prompt": None}, {"messages": []}, {"messages": [ANSWER]}])
def test_a_row_that_asks_nothing_is_counted(row):
    assert (record_of(row)["fate"], record_of(row)["targets"]) == ("no question", 0)


def test_what_would_be_lost_is_refused():
    with pytest.raises(BadRow, match="has images, and takes text only"):
        record_of({"prompt": "Q", "image": "a.png"})
    with pytest.raises(BadRow, match=r"each of question.* could be its prompt"):
        record_of({"question": "Q", "problem": "P"})
    with pytest.raises(UsageError, match="has tools, which the chat template leaves out"):
        record_of({"prompt": [QUESTION], "tools": [TOOL]}, "gemma")


def test_cells_keep_their_types_in_any_file(tmp_path):
    rows = [
        {"question": "Q", "gold": 4.5, "tests": [1, 2], "hard": True, "note": ""},
        {"question": "R", "gold": None, "tests": None, "hard": False, "note": "007"},
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row).replace("4.5", "4.50") + "\n" for row in rows))
    (tmp_path / "a.json").write_text(json.dumps(rows).replace("4.5", "4.50"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_bytes("\ufeffquestion,gold\r\nQ,007\r\nR,\r\n".encode())

    def columns_in(name):
        return [record_of(row)["columns"] for _, row in read_file(tmp_path / name, text_header(columns_of()))]

    for name in ("a.jsonl", "a.json", "a.parquet"):
        assert json.dumps(columns_in(name)) == json.dumps(rows), name
    assert columns_in("a.csv") == [{"question": "Q", "gold": "007"}, {"question": "R", "gold": None}]
