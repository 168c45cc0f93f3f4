"""From files as people save them to examples, with the launcher's own preparation."""

import csv
import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest

from tests.support import jobs, tiny
from zlaunch.cache import cache_folder, caching_in, digest_of
from zlaunch.data import sources
from zlaunch.data.readers import read_file
from zlaunch.data.text import cache
from zlaunch.data.text.cache import TokenIndex
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec import SpecFile
from zlaunch.tasks import task_class
from zlaunch.tasks.language import data
from zlaunch.tasks.language.sft import Sft
from zlaunch.ui import screen

# What a reader that guesses types would change.
ROWS = [
    {"prompt": 'a, "b"; é\nc', "completion": "007"},
    {"prompt": "NA", "completion": "2024-01-01"},
    {"prompt": "true", "completion": "1.50"},
]
TEXTS = [f"<s>{row['prompt']}{row['completion']}</s>" for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


class Notes(Progress, list):
    note = list.append


@pytest.fixture
def read(tmp_path, llama, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def texts(examples):
        return examples and tiny.tokenizer().batch_decode(examples.load(list(range(len(examples))), 1)["tokens"])

    def read(place, **keys):
        spec = SpecFile(jobs.write_spec(tmp_path, llama, "", data_keys={"path": place} | keys)).spec
        read.notes = Notes()
        read.inputs = Sft.prepare(spec, read.notes)["data"]
        training, validation = data.open_examples(spec, read.inputs)
        read.validation = texts(validation)
        return texts(training)

    return read


def save(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize(
    "saved_as", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["clean", "Windows"]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\n" + JSONL.replace("}\n", "}\n \n").replace('"prompt"', '"Prompt"')),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", JSONL),
        ("a.csv", table()),
        ("a.csv", table(";", (" Prompt", "COMPLETION "))),
        ("a.csv", "My data, v2\n,\n" + table() + ",\n\n"),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.tsv", table("\t")),
    ],
)
def test_every_form_of_a_file_gives_the_same_examples(read, name, text, saved_as):
    assert read(save(name, saved_as(text))) == TEXTS


def test_a_text_file_is_one_document(read):
    assert read(save("a.txt", "\ufeffone\r\n\r\n two\n")) == ["<s>one\n\n two\n</s>"]


def test_parquet_and_saved_datasets(read):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("a.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk("saved")

    assert read("a.parquet") == TEXTS
    assert (read("saved", eval="test"), read.validation) == (TEXTS, TEXTS[1:2])


def test_lists_patterns_and_folders(read):
    lines = JSONL.splitlines(keepends=True)
    save("d/train-1.jsonl", lines[0]), save("d/train-2.jsonl", lines[1]), save("d/test.jsonl", lines[2])
    save("e/a.jsonl", JSONL), save("e/b.csv", table()), save("e/notes.txt", "mine"), save("e/cat.png", "")

    assert read(["d/test.jsonl", "d/train-*.jsonl"]) == [TEXTS[2], *TEXTS[:2]]
    assert (read("d", eval="test"), read.validation) == (TEXTS[:2], TEXTS[2:])
    assert read("d", split="test") == TEXTS[2:]
    assert read("e") == TEXTS * 2
    assert "Skipped in e: notes.txt. To train on one, list it in data.path." in read.notes
    with pytest.raises(UsageError, match="no split dev, only train, test"):
        read("d", eval="dev")


@pytest.mark.parametrize("names", [("sales", "support", "dev_chats"), ("train", "extra")])
def test_a_folder_never_loses_files_in_silence(read, names):
    for name in names:
        save(f"d/{name}.jsonl", JSONL)
    with pytest.raises(UsageError, match=rf"these are in none: .*d/{names[1]}\.jsonl"):
        read("d")


def test_a_misspelt_column_mapping_is_refused(read):
    tiny.save_rows(Path("a.jsonl"), [{"question": "a", "answer": "b", "text": "c"}])

    assert read("a.jsonl", columns={"question": "prompt", "answer": "completion"}) == ["<s>ab</s>"]
    assert read.inputs["layouts"] == ["prompt/completion"]
    with pytest.raises(UsageError, match="has no column anwser"):
        read("a.jsonl", columns={"question": "prompt", "anwser": "completion"})


def test_a_null_answer_in_a_table_is_dropped_and_not_taken_for_another_layout(read):
    rows = {"prompt": ["a", "b"], "completion": ["c", None], "text": ["x", "y"]}
    datasets.Dataset.from_dict(rows).to_parquet("a.parquet")

    assert read("a.parquet") == ["<s>ac</s>"]
    assert read.notes == [
        "1 of 2 rows dropped, with no answer: a.parquet, row 2",
        "These columns of a.parquet are not trained on: text. See data.columns.",
    ]


def test_spaces_after_the_separator_are_padding_only_if_the_header_has_them(read):
    assert read(save("a.csv", 'prompt, completion\n"a", "b, c"\n')) == ["<s>ab, c</s>"]
    assert read(save("a.csv", "prompt,completion\na, b\n")) == ["<s>a b</s>"]


def test_a_dataset_repository_by_subset_and_split(read):
    files = "  data_files:\n  - {split: train, path: one.jsonl}\n  - {split: dev, path: %s}\n"
    save(
        "repo/README.md",
        f"---\nconfigs:\n- config_name: a\n{files % 'one.jsonl'}- config_name: b\n{files % 'two.jsonl'}---\n",
    )
    save("repo/one.jsonl", '{"text": "one"}\n'), save("repo/two.jsonl", '{"text": "two"}\n')

    assert (read("repo", subset="b", eval="dev"), read.validation) == (["<s>one</s>"], ["<s>two</s>"])
    assert read("repo", subset="b", split="dev") == ["<s>two</s>"]
    with pytest.raises(UsageError, match=r"'c' not found. Available: \['a', 'b'\]"):
        read("repo", subset="c")


def test_a_validation_share_takes_each_row_to_one_side(read):
    training = read(save("a.csv", "text\n" + "".join(f"{number:02}\n" for number in range(20))), eval=0.25)

    assert len(read.validation) == 5
    assert sorted(training + read.validation) == [f"<s>{number:02}</s>" for number in range(20)]
    assert training == sorted(training)
    with pytest.raises(UsageError, match="leaves none to train on"):
        read(save("b.txt", "one"), eval=0.1)


def test_running_text_trains_whole_with_one_eos_at_its_end(read):
    text = "".join(f"Line {number} of a book.\n" + "\n" * (number % 9 == 0) for number in range(20_000))
    pieces = read(save("book.txt", text), max_length=1000)

    assert read.inputs["rows"]["read"] > 1  # the reader gives a long file in several rows
    assert sum(piece.count("</s>") for piece in pieces) == pieces[-1].count("</s>") == 1
    targets = TokenIndex(Path(read.inputs["train"])).examples(np.arange(len(pieces))).targets
    assert targets.sum() == len(text) + 1


def test_truncated_and_dropped_rows_are_counted_and_named(read):
    """Truncation may leave a row with no targets."""
    pairs = [("a", "b"), ("a", "b" * 20), ("a" * 20, "b"), ("a", " "), ("a" * 7, "b")]
    tiny.save_rows(Path("a.jsonl"), [{"prompt": prompt, "completion": completion} for prompt, completion in pairs])

    assert read("a.jsonl", max_length=8) == ["<s>ab</s>", "<s>abbbbbb"]
    assert read.inputs["rows"] == {"read": 5, "truncated": 1, "dropped": 3, "lost_tokens": 19}
    assert read.notes == [
        "1 of 5 rows truncated to 8 tokens (data.max_length): a.jsonl:2. That loses 15 trained tokens.",
        "2 of 5 rows dropped, with no answer within 8 tokens (data.max_length): a.jsonl:3, a.jsonl:5. "
        "That loses 4 trained tokens.",
        "1 of 5 rows dropped, with no answer: a.jsonl:4",
    ]
    with pytest.raises(UsageError, match=r"no row of a\.jsonl has any of its answer .* Raise data\.max_length"):
        read("a.jsonl", max_length=2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "a", ', "a.jsonl:5: this is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "a"}', "a.jsonl:4: its columns (prompt) make no known layout"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": {}}', "a.jsonl:4: `completion` must be text"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "a.jsonl:1: this JSON can't be read: an object has the same key"),
        ("a.jsonl", "[" * 100_000, "a.jsonl:1: this JSON can't be read: it nests too deeply"),
        ("a.jsonl", '{"messages": %s}' % ("[" * 99 + "]" * 99), "a.jsonl:1: it nests deeper than 50"),
        ("a.jsonl", "\n", "a.jsonl has no rows"),
        ("a.json", '[\n{"text": "a"},\n{"txt":\n"b"}]', "a.json:3: its columns (txt)"),
        ("a.json", '[\n{"text": "a"},\n{"text":\n b}]', "a.json:4: this is not valid JSON"),
        ("a.json", '[{"text": "a"},', "a.json: its list is cut short"),
        ("a.csv", table() + "a,b,c\n", "a.csv:6: this row has 3 cells, and the header 2"),
        ("a.csv", table() + '"a,b\nc,d\n', "a.csv:6: a quote is misplaced"),
        ("a.csv", "ticket,team\na,b\n", "a.csv:1: no header names the columns of a known layout"),
        ("a.csv", "id,type,content\n1,text,Hi\n2,code,Ho\n", "a.csv:1: no header names"),
        ("a.csv", "text,text\na,b\n", "a.csv:1: the header names a column twice"),
        ("a.jsonl", "a" * 16_000_001, "a.jsonl:1: a line is at most 16,000,000 characters"),
        ("a.parquet", "no parquet", "a.parquet can't be read"),
        ("a.xls", "", "the name must end in one of .jsonl"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_line(read, name, text, message):
    with pytest.raises(UsageError) as refusal:
        read(save(name, text))
    assert message in str(refusal.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_is_named(read, encoding):
    with pytest.raises(UsageError, match="not UTF-8"):
        read(save("a.csv", table(), encoding))


def test_rows_are_tokenized_once_and_again_when_anything_changes(read, monkeypatch):
    read(save("a.jsonl", JSONL))
    with monkeypatch.context() as patch:
        patch.delattr(cache, "_encode")
        assert read("a.jsonl") == TEXTS

    assert read("a.jsonl", max_length=6) == ["<s>NA202", "<s>true1"]
    assert read(save("a.jsonl", JSONL.replace("007", "008")))[0].endswith("008</s>")


def test_a_task_that_changes_only_a_field_of_the_row_format_gets_its_own_tokens(read, monkeypatch):
    read(save("a.jsonl", JSONL))
    monkeypatch.setattr(Sft, "row_format", replace(Sft.row_format, is_one_target=True))
    read("a.jsonl")

    assert cache.TokenCache.open(Path(read.inputs["train"])).column("targets").tolist() == [1, 1, 1]


def test_other_code_tokenizes_again_and_evicts_the_old_tokens_once_they_are_unused(read, monkeypatch):
    with caching_in(Path("cache").absolute()):
        read(save("a.jsonl", JSONL))
        old = Path(read.inputs["train"])
        monkeypatch.setattr(cache, "code_digest", lambda module: digest_of(module))
        assert read("a.jsonl") == TEXTS
        assert Path(read.inputs["train"]) != old
        assert old.exists()

        for path in (*old.iterdir(), old):
            os.utime(path, (0, 0))
        read("a.jsonl")
        assert list(cache_folder().iterdir()) == [Path(read.inputs["train"])]


def test_several_processes_keep_the_order_and_name_a_bad_row(read, monkeypatch):
    monkeypatch.setattr(cache, "WORK_PER_PROCESS", 1)
    monkeypatch.setattr(cache, "BATCH_ROWS", 2)
    assert read(save("many.jsonl", JSONL * 3)) == TEXTS * 3
    with pytest.raises(UsageError, match=r"many\.jsonl:10: `text` must be text"):
        read(save("many.jsonl", JSONL * 3 + '{"text": {}}'))


def test_a_file_name_need_not_be_utf8(read):
    latin1 = os.fsdecode(b"caf\xe9")
    save(f"d/{latin1}.jsonl", JSONL + '{"text": ""}')
    with Path(f"d/{latin1}.parquet").open("wb") as file:
        datasets.Dataset.from_list(ROWS).to_parquet(file)

    assert read("d") == TEXTS * 2
    assert any(r"d/caf\xe9.jsonl:4" in note for note in read.notes)
    with pytest.raises(UsageError, match=r"`data\.path` is not UTF-8 text"):
        SpecFile(Path("spec.yaml"), [f"data.path=d/{latin1}.jsonl"])


def test_text_that_parquet_stores_as_bytes_trains_as_text(read):
    datasets.Dataset.from_dict({"text": ["é".encode()]}).to_parquet("a.parquet")
    assert read("a.parquet") == ["<s>é</s>"]


def test_an_edited_dataset_that_keeps_its_fingerprint_is_tokenized_again(read):
    for answer in ("old", "new"):
        for name in ("train", "held"):
            shutil.rmtree(name, ignore_errors=True)
            dataset = datasets.Dataset.from_dict({"text": ["?"]})
            dataset.map(lambda _, text=name + answer: {"text": text}, new_fingerprint="same").save_to_disk(name)

        assert read("train", eval="./held") == [f"<s>train{answer}</s>"]
        assert read.validation == [f"<s>held{answer}</s>"]


CUSTOM_TASK = """
import torch, zlaunch

class Mine(zlaunch.CustomTask):
    def models(self):
        return {"model": torch.nn.Linear(1, 1)}

    def loss(self, batch, device):
        raise NotImplementedError
"""


def test_a_custom_task_tells_an_edited_dataset_and_keeps_the_identity_that_checkpoints_hold(tmp_path, llama):
    (tmp_path / "mine.py").write_text(CUSTOM_TASK)
    identities = []
    for answer in ("old", "new"):
        dataset = datasets.Dataset.from_dict({"text": ["?"]})
        dataset.map(lambda _, text=answer: {"text": text}, new_fingerprint="same").save_to_disk(tmp_path / answer)
        spec = SpecFile(
            jobs.write_spec(tmp_path, llama, tmp_path / answer, task=f"{tmp_path}/mine.py:Mine"),
            ["train.precision=fp32"],
        ).spec
        identities.append(task_class(spec)(spec, {}, Progress()).identity()["data"])

    assert identities[0] != identities[1]
    stored = digest_of([[datasets.load_from_disk(tmp_path / "old")._fingerprint], [0]])
    assert identities[0].partition(":")[0] == stored


def test_an_edited_repository_that_keeps_its_times_is_read_again(read):
    save("repo/README.md", "---\nconfigs:\n- config_name: default\n  data_files: rows.jsonl\n---\n")
    save("repo/more.jsonl", JSONL)
    for answer in ("old", "new"):
        os.utime(save("repo/rows.jsonl", json.dumps({"text": answer})), (0, 0))
        assert read("repo") == [f"<s>{answer}</s>"]
    assert read.notes[0].startswith("Skipped in repo: more.jsonl.")

    for table in (cache_folder() / "repositories").rglob("*.arrow"):
        os.truncate(table, 10)
    assert read("repo") == ["<s>new</s>"]


@pytest.mark.parametrize("restored_first", [True, False])
def test_a_file_that_is_overwritten_while_it_is_read_is_not_cached(read, monkeypatch, restored_first):
    def overwriting(path, *arguments):
        save(path, JSONL.replace("007", "666"))
        rows = list(read_file(path, *arguments))
        if restored_first:
            save(path, JSONL)
            os.utime(path, (0, 0))
        yield from rows

    os.utime(save("a.jsonl", JSONL), (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(sources, "read_file", overwriting)
        with pytest.raises(UsageError, match=r"a\.jsonl changed while it was being read"):
            read("a.jsonl")
    assert read(save("a.jsonl", JSONL)) == TEXTS


def test_a_damaged_cache_is_rebuilt(read):
    def flip_a_token(file):
        tokens = np.array(tiny.tokenizer()("007", add_special_tokens=False).input_ids, "<i4").tobytes()
        assert tokens in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(tokens, bytes(len(tokens))))

    read(save("a.jsonl", JSONL))
    folder = Path(read.inputs["train"])
    for damage in (Path.unlink, lambda file: os.truncate(file, file.stat().st_size // 2)):
        for file in sorted(folder.iterdir()):
            damage(file)
            assert read("a.jsonl") == TEXTS
    flip_a_token(folder / "rows-00.arrow")
    assert read("a.jsonl") == TEXTS


def test_a_cache_that_cannot_be_written_is_named(read):
    """A file stands in its way, since permissions don't hold for root."""
    with caching_in(Path(save("taken", "")).absolute() / "cache"), pytest.raises(UsageError, match="HF_DATASETS_CACHE"):
        read(save("a.jsonl", JSONL))


@pytest.mark.parametrize("work_per_process", [1, 10**9])
def test_reading_and_tokenizing_report_their_counts(read, monkeypatch, work_per_process):
    reports = []
    monkeypatch.setattr(Notes, "advance", lambda _, *report: reports.append(report), raising=False)
    monkeypatch.setattr(cache, "WORK_PER_PROCESS", work_per_process)
    read(save("a.jsonl", (json.dumps({"text": "a", "unused": "b" * 1000}) + "\n") * 250))

    size = Path("a.jsonl").stat().st_size
    assert any(0 < done < size and rest == [size, "bytes"] for done, *rest in reports)
    counts = [done for done, *rest in reports if rest == [250, "rows"]]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (0, 250)


def test_the_screen_shows_the_count_and_the_time_left(monkeypatch):
    now = 0
    monkeypatch.setattr(screen, "time", SimpleNamespace(monotonic=lambda: now))
    shown = screen.Screen(out := io.StringIO())
    for stage, total, unit in (("Reading", 8e9, "bytes"), ("Tokenizing", 100_000, "rows")):
        shown.stage(stage)
        shown.advance(0, total, unit)
        now += 30
        shown.advance(total / 4, total, unit)

    assert out.getvalue().splitlines() == [
        "Reading ...",
        "25%  2.0 GB of 8.0 GB  0:01:30 left",
        "Tokenizing ...",
        "25%  25,000 of 100,000 rows  0:01:30 left",
    ]
