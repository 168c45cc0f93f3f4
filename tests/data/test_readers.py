"""From a path to raw rows, as `train` reads them and as `plan` subsamples them."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import random
import tracemalloc
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from zlaunch.data import readers, subsample
from zlaunch.data.mixture import open_mixture, sources_of
from zlaunch.data.readers import Header, files, tables
from zlaunch.data.readers.files import MAX_ROW_CHARACTERS
from zlaunch.data.sources import Opener
from zlaunch.data.subsample import SubsampleOpener
from zlaunch.data.text.cache import text_header
from zlaunch.data.text.layouts import Columns
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec.schema import DataSpec

ROWS = [{"prompt": f"Q{number}é?", "completion": f"00{number}"} for number in range(4)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TSV = "prompt\tcompletion\n" + "".join("\t".join(row.values()) + "\n" for row in ROWS)
CSV = TSV.replace("\t", ",")
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 1234\n"
CARD = "---\nconfigs:\n- config_name: default\n  data_files: {}\n---\n"
HEADER = text_header(Columns({}))


class Notes(Progress, list):
    note = list.append


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[Opener, SubsampleOpener], ids=["train", "plan"])
def opener(request):
    return request.param(HEADER, progress=Notes())


def located(place, opener=None, **keys):
    opener = opener or Opener(HEADER)
    sources = sources_of(open_mixture(DataSpec(path=[place], **keys), opener).training)
    return [row for source in sources for row in source.rows(opener.header)]


def read(place, opener=None, **keys):
    return [row for _, row in located(place, opener, **keys)]


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def zipped(members):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as opened:
        for name, content in members.items():
            opened.writestr(name, content)
    return archive.getvalue()


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(save(name, b""))
    return book


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_compressed_files_are_read_whole_or_refused(opener, ending):
    compress = COMPRESSORS[ending]
    assert read(save(f"a.csv.{ending}", compress(CSV.encode())), opener) == ROWS
    assert read(save(f"a.jsonl.{ending}", compress(JSONL.encode()) * 2), opener) == ROWS * 2
    with pytest.raises(UsageError, match=f"cut.jsonl.{ending} can't be read"):
        read(save(f"cut.jsonl.{ending}", compress(JSONL.encode())[:-12]), opener)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("unpacked.jsonl.gz", JSONL),
        ("a.jsonl.zip", zipped({"a.jsonl": JSONL, "__MACOSX/._a.jsonl": "\0"})),
        ("rows.jsonl.txt", JSONL),
        ("lines.txt", JSONL),
        ("list.txt", json.dumps(ROWS, indent=1)),
        ("excel.txt", "My questions\r\n" + TSV.replace("\n", "\r\n")),
        ("unicode.txt", TSV.encode("utf-16")),
        ("commas.txt", CSV),
        ("powershell.jsonl", JSONL.encode("utf-16")),
        ("wrapped.json", json.dumps({"data": ROWS})),
        ("about.json", json.dumps({"text": "about", "authors": [{"name": "x"}], "rows": ROWS, "version": 1.5})),
        ("pandas.json", pandas.DataFrame(ROWS).to_json()),
        ("table.json", pandas.DataFrame(ROWS).to_json(orient="table", index=False)),
    ],
    ids=lambda value: value if "." in str(value)[:20] else "",
)
def test_a_file_is_read_as_what_it_is(opener, name, content):
    assert read(save(name, content), opener) == ROWS


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("a.jsonl", JSONL, JSONL),
        ("a.json", JSONL, JSONL),
        ("a.csv", CSV, CSV),
        ("a.csv", CSV.strip(), CSV),
        ("a.csv", CSV, "Completion,Prompt\n" + "".join(f"{row['completion']},{row['prompt']}\n" for row in ROWS)),
    ],
    ids=range(5),
)
def test_files_that_were_joined_with_cat(name, first, second):
    assert read(save(name, f"\ufeff{first}\ufeff{second}")) == ROWS * 2


def test_one_row_that_has_a_list_is_no_wrapper():
    row = {"id": 1, "messages": [{"role": "user", "content": "a", "text": "b"}]}
    assert read(save("a.json", json.dumps(row))) == [row]


def test_a_number_keeps_its_spelling_unless_it_is_inside_a_cell():
    line = '{"prompt": 0.5, "completion": 4.50, "tools": [{"x": 1.50}]}'
    assert read(save("a.jsonl", line)) == [{"prompt": 0.5, "completion": "4.50", "tools": [{"x": 1.5}]}]


@pytest.mark.parametrize("seed", range(5))
def test_json_gives_the_same_rows_and_lines_wherever_its_chunks_end(monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", chance.randrange(1, 40))
    cells = [None, True, -12345.5, 10**30, 'é"\\😀\n' * 30, [[], {}], ""]
    rows = [{"text": chance.choice(cells), "other": chance.choice(cells)} for _ in range(50)]
    lines = save("a.json", '{"n": 123456, "data": [\n' + ",\n".join(map(json.dumps, rows)) + "]}")

    assert located(lines) == [(f"a.json:{number}", row) for number, row in enumerate(rows, 2)]


def test_a_json_list_is_never_in_memory_whole():
    save("a.json", json.dumps({"data": [{"text": "x" * 10_000}] * 10_000}))
    (source,) = sources_of(open_mixture(DataSpec(path=["a.json"]), Opener()).training)
    tracemalloc.start()
    count = sum(1 for _ in source.rows(HEADER))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert count == 10_000
    assert peak < 0.8 * Path("a.json").stat().st_size


def test_quotes_in_a_tsv_file_are_text_where_no_writer_could_have_put_them():
    answers = ['"It began', '"Hello"', 'He said "no" twice', 'and so it ended"']
    save("a.tsv", "prompt\tcompletion\n" + "".join(f"Q\t{answer}\n" for answer in answers))
    assert [row["completion"] for row in read("a.tsv")] == answers

    answers = ["def f():\n\treturn 1", '"Hello"', "a\tb\nc", 'He said "no" twice']
    for kept in (answers, answers[:1]):
        with Path("b.tsv").open("w", newline="") as file:
            csv.writer(file, "excel-tab").writerows([["prompt", "completion"], *(["Q", one] for one in kept)])
        assert [row["completion"] for row in read("b.tsv")] == kept


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'prompt\tcompletion\nQ\t"It began\nQ\tA\nQ\tit ended"\n', "a.tsv:2: a quote opens here and closes 2"),
        ("a.txt", "source\ttarget\nun chat\ta cat\n", "a.txt:1: no header names"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "both `train` and `test` hold rows"),
        ("a.json", json.dumps({"data": [{"x": 1, "y": 2}]}), "`data` has x, y"),
        ("a.json", json.dumps({"data": ROWS})[:-1], "a.json:1: this is not valid JSON"),
        ("a.json", json.dumps(ROWS) + "\n[]", "a.json:2: more follows"),
        (
            "a.csv",
            (CSV * 1000).encode() + b"caf\xe9,x\n",
            "a.csv:5001: this line is not UTF-8 text: it holds the byte 0xE9",
        ),
        ("a.txt", b"some words here\n" * 5000 + b"caf\xe9", "a.txt:5001: this line is not UTF-8"),
        ("a.json", b"[" + b'{"text": "a"},\n' * 5000 + b'{"text": "\xe9"}]', "a.json:5001: this line is not UTF-8"),
        ("a.jsonl.zip", zipped({"a.jsonl": JSONL, "b.jsonl": JSONL}), "an archive of 2 files"),
        ("a.xlsx", zipped({"xl/workbook.xml": "<workbook/>"}), "a.xlsx can't be read as a workbook"),
        ("a.xlsx", "", "a.xlsx can't be read"),
        *((f"a.{end}", POINTER, "git lfs pull") for end in ("txt", "csv", "json", "jsonl.gz", "parquet", "xlsx")),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_bad_file_is_refused_with_its_cause(opener, name, content, message):
    with pytest.raises(UsageError) as refusal:
        read(save(name, content), opener)
    assert message in str(refusal.value)


def test_a_pointer_in_a_cloned_dataset_is_named():
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    save("saved/data-00000-of-00001.arrow", POINTER)
    save("clone/README.md", CARD.format("rows.txt"))
    save("clone/rows.txt", POINTER)
    for folder in ("saved", "clone"):
        with pytest.raises(UsageError, match="git lfs pull"):
            read(folder)


@pytest.mark.parametrize(
    "prose",
    [
        "Of speech, text, and song\nwe know little.\n",
        "text, and more text\nfollows\n",
        "A title\n\nText\n\nThe body.\n",
        "A program has three stages:\ninput, processing, output\nEach is described below, in turn, with care.\n",
        "| Question | Answer |\n|---|---|\n",
        '{"a": 1} is how JSON looks.\n',
        "1\tIn the beginning\n2\tAnd then\n",
        "\tAn indented line.\n\tAnd another.\n",
    ],
)
def test_prose_is_not_taken_for_a_table(prose):
    assert read(save("a.txt", prose)) == [{"text": prose, "continues": False}]


@pytest.mark.parametrize("ending", ["\n\n", "\n", " ", ""])
def test_a_long_document_comes_whole_in_pieces(monkeypatch, ending):
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 100)
    document = "".join(f"w{number}{ending}" for number in range(500))
    places, pieces = zip(*located(save("a.txt", document)), strict=True)

    assert "".join(piece["text"] for piece in pieces) == document
    assert [piece.get("continues", False) for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    assert max(len(piece["text"]) for piece in pieces) <= 150
    for place, piece in zip(places, pieces, strict=True):
        assert document.split("\n")[int(place.split(":")[1]) - 1].count(piece["text"].split()[0])
        assert not ending or piece["text"].lstrip(" ").startswith("w")


def test_a_workbook_gives_its_cells_as_excel_shows_them(opener):
    cells = [7, 0.1 + 0.2, True, datetime.datetime(2024, 1, 2), "007", "a_x000D_\nb", "#N/A", None, 7, 0.25, 4.5]
    header = ["Prompt", "Completion"]
    book = workbook(
        "a.xlsx",
        first=[["Tickets"], [], header, *(["Q", cell] for cell in cells)],
        notes=[["Ask Ann about these"]],
        second=[header[::-1], ["A", "Q"]],
        old=[header, ["Q", "wrong"]],
    )
    for place, number_format in {"B12": "000", "B13": "0%", "B14": "0.00"}.items():
        book["first"][place].number_format = number_format
    book["old"].sheet_state = "hidden"
    book.save("a.xlsx")

    shown = ["7", "0.3", "TRUE", "2024-01-02", "007", "a\nb", "", "", "007", "25%", "4.50", "A"]
    assert read("a.xlsx", opener) == [{"Prompt": "Q", "Completion": cell} for cell in shown]
    assert opener.progress == ["Skipped in a.xlsx, as hidden or without the columns: notes, old."]
    assert located("a.xlsx")[0][0] == "a.xlsx, sheet first, row 4"


@pytest.mark.parametrize("place", ["saved", "a.parquet"])
def test_a_class_is_its_name_except_for_a_custom_task(opener, place):
    mood = datasets.ClassLabel(names=["sad", "glad"])
    features = datasets.Features(label=mood, tags=datasets.List({"kind": mood}), call=datasets.Json())
    rows = [{"label": 1, "tags": [{"kind": 0}], "call": {"a": 1}}, {"label": -1, "tags": [], "call": {"b": "x"}}]
    dataset = datasets.Dataset.from_list(rows, features)
    dataset.to_parquet("a.parquet")
    dataset.with_format("numpy").save_to_disk("saved")

    assert read(place, opener) == [rows[0] | {"label": "glad", "tags": [{"kind": "sad"}]}, rows[1] | {"label": ""}]
    assert [row["label"] for row in read(place, Opener(Header(any, "", verbatim=True)))] == [1, -1]


def test_a_custom_task_gets_the_lines_of_a_text_file():
    assert read(save("a.txt", "one\n\ntwo\n"), Opener(Header(any, "", verbatim=True))) == [
        {"text": "one"},
        {"text": "two"},
    ]


def test_arrows_nulls_do_not_reach_a_tool_call():
    calls = [{"calls": [{"arguments": {"a": 1}}]}, {"calls": [{"arguments": {"b": 2}}]}]
    datasets.Dataset.from_list(calls).to_parquet("a.parquet")
    assert read("a.parquet") == calls


def test_every_file_of_a_folder_is_read_or_named(opener):
    folder = "data [v2]"
    skipped = [".draft.jsonl", "LICENSE.txt", "a.jsonl.gz", "b.xlsx", "notes.txt", "~$c.xlsx", "old.xls", "test_it.py"]
    for name in (*skipped, "cat.png", "._a.jsonl", ".git/x.json"):
        save(f"{folder}/{name}", "no data")
    save(f"{folder}/a.jsonl", JSONL)
    save(f"{folder}/b.csv", CSV)
    workbook(f"{folder}/c.xlsx", rows=[line.split(",") for line in CSV.splitlines()])
    save(f"{folder}/more/d.jsonl.gz", gzip.compress(JSONL.encode()))
    save(f"{folder}/more/e.jsonl.txt", JSONL)

    assert read(folder, opener) == ROWS * 5
    (note,) = opener.progress
    assert sorted(note.partition(": ")[2].partition(". To")[0].split(", ")) == sorted(skipped)
    assert read(f"{folder}/*.csv") == ROWS


def test_a_licence_is_no_document(opener):
    for name in ("LICENSE.txt", "readme.txt", "Training manual.txt", "story.txt"):
        save(f"d/{name}", name)

    assert read("d", opener) == [{"text": text, "continues": False} for text in ("Training manual.txt", "story.txt")]
    assert opener.progress[0].startswith("Skipped in d: LICENSE.txt, readme.txt.")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Train.txt", "Test.txt"),
        ("my_train2.txt.gz", "eval-1.txt"),
        ("training/test_of_time.txt", "x_test/a.txt"),
        ("data/train-00000-of-00001.txt", "data/test-00000-of-00001-abc.txt"),
    ],
)
def test_another_split_is_named_unless_it_is_validation(opener, train, test):
    save(f"d/{train}", "trains")
    save(f"d/{test}", "tests")

    assert read("d", opener, eval="test") == [{"text": "trains", "continues": False}]
    (validation,) = sources_of(open_mixture(DataSpec(path=["d"], eval="test"), opener).validation)
    assert (validation.name, opener.progress) == (f"d/{test}", [])
    read("d", opener)
    assert opener.progress[0].startswith(f"Skipped in d: {test}.")


def save_long_row(form, cell):
    rows = [{"text": "a"}, {"text": cell}, {"text": "b"}]
    if form == "saved":
        datasets.Dataset.from_list(rows).save_to_disk(form)
    elif form == "a.parquet":
        datasets.Dataset.from_list([{"messages": [row]} for row in rows]).to_parquet(form)
    elif form == "a.csv":
        save(form, 'text\na\n"{}"\nb\n'.format(cell.replace("x" * 1000, "x" * 999 + "\n")))
    elif form == "a.jsonl.gz":
        save(form, gzip.compress("\n".join(map(json.dumps, rows)).encode(), 1))
    elif form.endswith(".json"):
        save(form, json.dumps({"list.json": rows, "wrapped.json": {"data": rows}, "one.json": rows[1]}[form]))
    else:
        save(form, "\n".join(map(json.dumps, rows)))
        save("clone/README.md", CARD.format("a.jsonl"))
    return form.partition("/")[0]


@pytest.mark.parametrize(
    "form",
    ["a.jsonl", "a.jsonl.gz", "list.json", "wrapped.json", "one.json", "a.csv", "a.parquet", "saved", "clone/a.jsonl"],
)
def test_the_limit_on_a_row_holds_for_every_format(opener, form):
    with pytest.raises(UsageError, match="is at most 16,000,000 characters"):
        read(save_long_row(form, "x" * (MAX_ROW_CHARACTERS + 10)), opener)


def test_the_limit_holds_where_a_plan_only_dips_into_a_file(monkeypatch):
    monkeypatch.setattr(subsample, "SCANNED_BYTES", 1000)
    with pytest.raises(UsageError, match=r"at byte .* a line is at most"):
        read(save_long_row("a.jsonl", "x" * 2 * MAX_ROW_CHARACTERS), SubsampleOpener(HEADER))


def test_the_limit_is_on_characters_and_not_on_images():
    row = {"text": "é" * (MAX_ROW_CHARACTERS - 10), "image": bytes(MAX_ROW_CHARACTERS)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    assert read("a.parquet") == [row]


def test_what_would_unpack_to_too_much_is_refused_unread(opener, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_BYTES", 10**5)
    monkeypatch.setattr(tables, "MAX_UNPACKED_BYTES", 10**5)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["x" * 10**6]}), "a.parquet", compression="zstd")
    save("a.xlsx", zipped({"xl/sharedStrings.xml": "x" * 10**6}))
    save("a.txt.gz", gzip.compress(b" " * 2 * MAX_ROW_CHARACTERS, 1))
    save("a.jsonl.gz", gzip.compress(b"\n" * 2 * files.MAX_BLANK_LINES, 1))

    for name, message in {
        "parquet": "unpacks to 1 MB",
        "xlsx": "unpacked",
        "txt.gz": "blank",
        "jsonl.gz": "blank",
    }.items():
        with pytest.raises(UsageError, match=message):
            read(f"a.{name}", opener)
