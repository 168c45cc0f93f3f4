"""Several datasets: their slices, caps, repeats and prompt formats, for each kind of task."""

import json
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from tests.support import jobs, oracle, pipelines, sweeps, tiny
from zlaunch.cache import digest_of
from zlaunch.data import slices, sources, subsample
from zlaunch.data.images.splits import find_images
from zlaunch.data.mixture import Weight, repeated
from zlaunch.data.readers import files
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.entries import slices_of
from zlaunch.tasks import task_class
from zlaunch.tasks.language import data
from zlaunch.tasks.language.base import row_format_of
from zlaunch.tasks.language.tokenizer import Tokenization

CARD = "---\nconfigs:\n- config_name: default\n  data_files: rows.jsonl\n---\n"
CUSTOM_TASK = """
import torch, zlaunch

class Mine(zlaunch.CustomTask):
    def models(self):
        return {"model": torch.nn.Linear(1, 1)}

    def data(self, rows):
        return [row.pop("text") for row in rows]

    def loss(self, batch, device):
        raise NotImplementedError
"""


class Notes(Progress, list):
    note = list.append


def texts(prefix, numbers):
    return [f"{prefix}{number}" for number in numbers]


def save(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    return str(tiny.save_rows(Path(name), [{"text": row} if isinstance(row, str) else row for row in rows]))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("a.jsonl", texts("a", range(23)))
    save("b.jsonl", texts("b", range(7)))


@pytest.fixture
def read(tmp_path, llama):
    def shown(examples):
        """Each example, with a bar before its first trained token, unless that is plain text."""
        batch = examples.load(list(range(len(examples))), 1)
        for tokens, trained in zip(batch["tokens"], batch["trained"], strict=True):
            start = trained.index(True)
            yield "|".join(filter(None, map(read.tokenizer.decode, (tokens[1:start], tokens[start:-1]))))

    def read(place, task="sft", seed=0, is_plan=False, **keys):
        written = jobs.write_spec(
            tmp_path, llama, "", task=task, data_keys={"path": place} | keys, train={"seed": seed}
        )
        spec = SpecFile(written).spec
        tokenization = Tokenization(spec, llama)
        read.tokenizer, read.notes = tokenization.tokenizer, Notes()
        prepared = json.loads(json.dumps(data.prepare(spec, tokenization, row_format_of(spec), read.notes, is_plan)))
        training, validation = data.open_examples(spec, prepared)
        read.validation = validation and list(shown(validation))
        read.identity = data.identity(spec, prepared)
        return list(shown(training))

    return read


@pytest.mark.parametrize(
    "split",
    ["train[3:-8]", "train[:2]+train[-50%:99%]", *map(sweeps.sweep, ["train[10%:]", "train[-4:]", "train[25%:75%]"])],
)
def test_a_slice_of_files_has_the_rows_that_datasets_gives(read, split):
    expected = list(datasets.load_dataset("json", data_files=["a.jsonl", "b.jsonl"], split=split)["text"])

    assert read("?.jsonl", split=split) == expected
    assert read("?.jsonl", split=split, is_plan=True) == expected


@pytest.mark.parametrize(
    "split", ["train[10%:-3%](pct1_dropremainder)", "train[50%:](pct1_dropremainder)", "train[:7%](closest)"]
)
def test_percentages_round_as_in_datasets(split):
    (expected,) = datasets.ReadInstruction.from_spec(split).to_absolute({"train": 299})
    assert slices_of(split)[0].rows(299) == range(expected.from_, expected.to)


def test_a_slice_of_a_dataset_reads_no_other_row(read, monkeypatch):
    rows = texts("r", range(40))
    datasets.Dataset.from_dict({"text": [*rows, ""]}).save_to_disk("saved")
    decoded = []
    arrow_rows = sources.arrow_rows
    monkeypatch.setattr(
        sources, "arrow_rows", lambda *given: (decoded.append(row) or row for row in arrow_rows(*given))
    )

    assert read([{"path": "saved", "split": "train[-10%:]", "limit": 3}], eval="train[1:3]") == rows[-3:]
    assert read.validation == ["r1", "r2"]
    assert [where for where, _ in decoded] == [f"saved, row {number}" for number in (38, 39, 40, 2, 3)]
    assert read("saved", split="train[5:8]", is_plan=True) == rows[5:8]


def test_caps_apply_after_the_slice_and_are_counted(read):
    entries = [{"path": "a.jsonl", "split": "train[3:]", "limit": 4}, "b.jsonl", save("c.jsonl", "xy")]

    assert read(entries, limit=6) == ["a3", "a4", "a5", "a6", "b0", "b1"]
    assert read.notes == [
        "train[3:] takes 20 rows of a.jsonl, and leaves out 3.",
        "limit takes 4 rows of a.jsonl, and leaves out 16.",
        "data.limit takes 2 rows of b.jsonl, and leaves out 5.",
        "data.limit takes 0 rows of c.jsonl, and leaves out 2.",
    ]


def test_a_cap_reads_only_the_start_of_a_large_file(read, monkeypatch):
    monkeypatch.setattr(slices, "COUNTED_BYTES", 100_000)
    monkeypatch.setattr("zlaunch.data.sources.file_digest", None)
    rows = texts("row ", range(10_000, 60_000))
    with Path(save("large.jsonl", rows)).open("a") as file:
        file.write("{not JSON\n")

    assert read("large.jsonl", limit=3) == rows[:3]
    left_out = read.notes[0].removeprefix("data.limit takes 3 rows of large.jsonl, and leaves out about ")
    assert int(left_out.rstrip(".").replace(",", "")) == pytest.approx(50_000, rel=0.1)
    save("large.jsonl", ["edited", *rows[1:]])
    assert read("large.jsonl", limit=3) == ["edited", *rows[1:3]]


def test_a_bad_row_matters_only_within_the_cap(read):
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{bad\n')

    assert read("a.jsonl", limit=2) == ["a", "b"]
    with pytest.raises(UsageError, match=r"a\.jsonl:3"):
        read("a.jsonl", limit=3)


def test_repeats_and_samples_never_reach_the_validation_rows(read):
    entries = [{"path": "a.jsonl", "repeat": 2.5}, {"path": "b.jsonl", "sample": 3}]
    times = Counter(trained := read(entries, eval=5))
    kept = set(texts("a", range(23))) - set(read.validation)

    assert len(set(read.validation)) == 5
    assert not times.keys() & read.validation
    assert {times[row] for row in kept} == {2, 3}
    assert sum(times[row] for row in kept) == round(2.5 * len(kept))
    assert [count for row, count in times.items() if row not in kept] == [1, 1, 1]
    assert f"Rows of a.jsonl in an epoch: {round(2.5 * len(kept))}, from its {len(kept)} (repeat: 2.5)." in read.notes
    assert read(entries, eval=5) == trained


def test_a_share_follows_the_seed_and_keeps_a_row_together(read):
    half = [{"path": "a.jsonl", "repeat": 0.5}]
    assert set(read(half, seed=1)) != set(read(half, seed=2))

    chats = [[{"role": role, "content": letter * 9} for role in ("user", "assistant") * 3] for letter in "UVWXYZ"]
    save("chats.jsonl", [{"messages": chat} for chat in chats])
    trained = read([{"path": "chats.jsonl", "repeat": 0.5}], max_length=45, overflow="split")
    assert list(Counter(max(filter(str.isupper, text)) for text in trained).values()) == [3, 3, 3]


def test_only_what_trains_changes_the_identity(read):
    def identity(*entries, **keys):
        read(list(entries), **keys)
        return read.identity

    whole = identity("a.jsonl")
    assert identity({"path": "a.jsonl", "split": "train[:100%]", "limit": 23}) == whole
    assert identity("a.jsonl", limit=7) == identity(save("cut.jsonl", texts("a", range(7)))) != whole
    assert identity({"path": "a.jsonl", "repeat": 2}) == identity("a.jsonl", "a.jsonl") != whole


def test_validation_rows_as_a_slice_or_a_list(read):
    assert read("a.jsonl", split="train[:-2]", eval="train[-2:]") == texts("a", range(21))
    assert read.validation == ["a21", "a22"]
    assert not any("flatter" in note for note in read.notes)

    read("a.jsonl", limit=20, eval=[{"path": "b.jsonl", "limit": 1}, {"path": "a.jsonl", "split": "train[20:22]"}])
    assert read.validation == ["b0", "a20", "a21"]

    read("a.jsonl", eval=save("copy.jsonl", texts("a", range(23))))
    assert read.notes == ["The rows of copy.jsonl are trained on too, so the validation loss will flatter the model."]


def test_validation_rows_get_each_setting_that_the_training_entries_share(read):
    entry = {"path": save("qa.jsonl", [{"q": "<who>", "answer": "1"}]), "prompt_format": "Q: {q}="}
    trained = read(
        [entry, entry | {"replace": {"<who>": "R"}}], template=True, eval=save("v.jsonl", [{"q": "V", "answer": "2"}])
    )

    assert (trained, read.validation) == (["Q: <who>=|1", "Q: R=|1"], ["Q: V=|2"])


def test_replace_changes_what_a_turn_says_and_not_its_form(read):
    def replaced(answer):
        turns = json.dumps([{"from": "human", "value": "Zo\u00eb?"}, {"from": "gpt", "value": "gpt"} | answer])
        entry = {"path": save("c.jsonl", [{"conversations": turns}]), "replace": {"gpt": 'a "bot"', "Zo\u00eb": "Who"}}
        return [text.replace("<|start|>", "") for text in read([entry])]

    assert replaced({}) == ['user\nWho?<|end|>\nassistant\n|a "bot"<|end|>']
    with pytest.raises(UsageError, match="marks by its offsets"):
        replaced({"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": True}]})


def test_layouts_mix_and_each_entry_has_its_own_columns(read):
    Path("tickets.csv").write_text("Ticket,Team\nI am <who>,desk\n")
    save("chat.jsonl", [{"messages": [{"role": "user", "content": "<who>"}, {"role": "assistant", "content": "A"}]}])
    save("captions.jsonl", ["a fox"])
    entries = [
        {"path": "tickets.csv", "columns": {"ticket": "prompt", "team": "completion"}, "replace": {"<who>": r"R\1"}},
        {"path": "b.jsonl", "limit": 1},
        "chat.jsonl",
        {"path": "captions.jsonl", "columns": {"text": "completion"}, "prompt": "What?"},
    ]
    trained = [text.replace("<|start|>", "") for text in read(entries, template=True)]

    assert trained == [
        "user\nI am R\\1<|end|>\nassistant\n|desk<|end|>",
        "b0",
        "user\n<who><|end|>\nassistant\n|A<|end|>",
        "user\nWhat?<|end|>\nassistant\n|a fox<|end|>",
    ]


def test_alpaca_prompts_train_and_validate_without_the_chat_template(read):
    rows = [{"instruction": "Add.", "input": given, "output": "3", "text": "rendered"} for given in ("1 {x} 2", "")]
    trained = read(
        [{"path": save("al.jsonl", rows), "prompt_format": "alpaca"}], template=True, eval=save("v.jsonl", rows[1:])
    )

    assert trained == [
        "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
        "response that appropriately completes the request.\n\n### Instruction:\nAdd.\n\n### Input:\n1 {x} 2\n\n"
        "### Response:\n|3",
        "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\nAdd.\n\n### Response:\n|3",
    ]
    assert read.validation == trained[1:]
    assert "not trained on: text" in read.notes[0]
    save("al.jsonl", [{"good": "yes", "instruction": "Empty?", "input": "[]", "output": "no"}])
    (trained,) = read([{"path": "al.jsonl", "prompt_format": "alpaca", "columns": {"good": "output"}}])
    assert trained.endswith("### Input:\n[]\n\n### Response:\n|yes")


def test_a_format_names_columns_and_nothing_else(read):
    def formatted(prompt_format, path="rows.csv", **keys):
        return read([{"path": path, "prompt_format": prompt_format}], **keys)

    Path("rows.csv").write_text("My topic,Q,answer\nsums,1+1,2\n")
    save("pairs.jsonl", [{"q": "1+1", "chosen": "2", "rejected": "3"}])

    assert formatted("{{{my topic}}} {q}=") == ["{sums} 1+1=|2"]
    save("hints.jsonl", [{"q": "1+1", "answer": "2"} | hint for hint in ({"Hint": "even"}, {"Hint": ""}, {})])
    assert formatted(["{q} ({hint})=", "{q}="], "hints.jsonl") == ["1+1 (even)=|2", "1+1=|2", "1+1=|2"]
    assert formatted("Q: {q}=", "pairs.jsonl", task="dpo") == ["Q: 1+1=|2</s><s>Q: 1+1=3"]
    with pytest.raises(UsageError, match=r"names the column q\.__class__"):
        formatted("{q.__class__}", "pairs.jsonl", task="dpo")
    with pytest.raises(UsageError, match="which of its columns"):
        formatted("{q} {answer}")


def test_a_sample_prompt_gets_the_format_that_trained(tmp_path, llama):
    def prompt(text, *formats):
        entries = [{"path": "a.jsonl", "prompt_format": one} for one in formats]
        tokenization = Tokenization(
            SpecFile(jobs.write_spec(tmp_path, llama, "", data_keys={"path": entries})).spec, llama
        )
        return tokenization.tokenizer.decode(tokenization.prompt_tokens(text, as_chat=True)[1:])

    assert prompt("Why?", "Q: {q} A:") == prompt("Q: Why? A:", "Q: {q} A:") == "Q: Why? A:"
    assert prompt("Hint: 2. Why?=", ["Hint: {hint}. {q}=", "Q: {q}="]) == "Hint: 2. Why?="
    assert prompt("Why?", "alpaca").endswith("request.\n\n### Instruction:\nWhy?\n\n### Response:\n")
    assert prompt("Why?", "{a} {b}:") == prompt("Why?", "Q: {q}", "alpaca") == "Why?"


def test_a_plan_counts_each_dataset_at_its_weight(read, monkeypatch):
    monkeypatch.setattr(subsample, "SUBSAMPLE_CHARACTERS", 1000)
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 100)
    save("large.jsonl", [*texts("x", range(300)), "far longer than any row within the cap"])
    trained = read([{"path": "large.jsonl", "limit": 250}, {"path": "b.jsonl", "repeat": 10}], is_plan=True)

    assert Counter(text[0] for text in trained) == {"x": 250, "b": 70}
    assert any(note.startswith("Only ") for note in read.notes)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "train[:5"}, "is no split"),
        ({"split": "train[:120%]"}, "is no split"),
        ({"split": "train[40:]"}, "takes no row of a.jsonl, which has 23"),
        ({"eval": "train[-2:]"}, "row 22 of a.jsonl would both train and validate"),
        ({"limit": 20, "eval": [{"path": "a.jsonl", "split": "train[19:]"}]}, "row 20 of a.jsonl would both"),
        ({"path": "?.jsonl", "eval": "train[23:]"}, "row 1 of b.jsonl would both"),
        ({"eval": 23}, "leaves none to train on"),
        ({"eval": [{"path": "b.jsonl", "repeat": 2}]}, "for rows that train"),
        ({"eval": ["a.jsonl"]}, "is in both"),
        ({"path": [{"path": "a.jsonl", "split": "test"}]}, "Files have only train"),
        ({"path": [{"path": "a.jsonl", "revision": "v1"}]}, "is for hub datasets"),
        ({"path": [{"path": "a.jsonl", "files": "x.json"}]}, "is for hub datasets"),
        ({"path": [{"path": "a.jsonl", "repeat": 10**9}]}, "at most 10,000"),
        ({"path": [{"path": "a.jsonl", "repeat": 2, "sample": 2}]}, "Keep one"),
        ({"path": [{"path": "a.jsonl", "prompt_format": "Alpaca"}]}, "is the word alpaca"),
        ({"path": [{"path": "a.jsonl", "prompt_format": ["{q}", "{q} {hint}"]}]}, "the first must name"),
        ({"path": [{"path": "a.jsonl", "prompt_format": "{q} {"}]}, "write it twice"),
        ({"path": [{"path": "a.jsonl", "columns": {"q": "prompt"}}]}, "a.jsonl has no column q"),
        ({"path": [{"path": "a.jsonl", "prompt_format": "alpaca"}], "system": "Be brief."}, "is the whole prompt"),
    ],
)
def test_refusals(read, keys, message):
    with pytest.raises(UsageError, match=message):
        read("a.jsonl", **keys)


@pytest.fixture
def custom(tmp_path, llama):
    (tmp_path / "mine.py").write_text(CUSTOM_TASK)

    def task(**keys):
        written = jobs.write_spec(tmp_path, llama, "", task=f"{tmp_path}/mine.py:Mine", data_keys=keys)
        spec = SpecFile(written, ["train.precision=fp32"]).spec
        return task_class(spec)(spec, task_class(spec).prepare(spec, Progress()), Progress())

    return task


def test_a_custom_task_gets_the_mixture(custom):
    task = custom(path=[{"path": "a.jsonl", "limit": 5, "repeat": 2}, "b.jsonl"], limit=8, eval=3)
    trained, held_out = (examples.load(list(range(len(examples))), 0) for examples in (task.examples, task.validation))
    rows = dict.fromkeys(texts("a", range(5)), 2) | dict.fromkeys(texts("b", range(3)), 1)

    assert len(held_out) == 3
    assert Counter(trained) == {row: times for row, times in rows.items() if row not in held_out}
    with pytest.raises(UsageError, match="`prompt_format` has no meaning"):
        custom(path=[{"path": "a.jsonl", "prompt_format": "alpaca"}])


def test_a_custom_task_keeps_the_identity_that_checkpoints_hold_of_a_repositorys_slice(custom):
    save("repo/rows.jsonl", "wxyz")  # No other test has these rows, and so their cache.
    Path("repo/README.md").write_text(CARD)
    caches = datasets.config.HF_DATASETS_CACHE / "zlaunch/repositories"
    others = set(caches.glob("*"))
    identity = custom(path="repo", split="train[1:3]").identity()["data"]

    (cache,) = set(caches.glob("*")) - others
    sliced = datasets.load_dataset("repo", split="train[1:3]", cache_dir=str(cache))
    assert identity.partition(":")[0] == digest_of([[sliced._fingerprint], [0, 1]])


def test_images_are_sliced_and_repeated_after_the_validation_split():
    for name in ("cats/a", "cats/b", "cats/c", "cats/d", "2_dog/e", "2_dog/f", "2_dog/g"):
        Path(name).parent.mkdir(exist_ok=True)
        pipelines.image((8, 8), ord(name[-1])).save(f"{name}.png")
    save("table.jsonl", [{"photo": f"2_dog/{name}.png", "title": name} for name in "fg"])

    def found(**keys):
        spec = Spec.model_validate({"task": "diffusion", "data": keys | {"prompt": "sks"}, "output": "o"})
        images = find_images(spec, Progress())
        return [{image.file.stem: image.repeats for image in side} for side in images[:2]]

    table = {"path": "table.jsonl", "columns": {"photo": "image", "title": "text"}, "split": "train[-1:]"}
    entries = [{"path": "cats", "split": "train[:50%]"}, {"path": "2_dog", "limit": 1, "repeat": 3}, table]
    everything = {"a": 1, "b": 1, "e": 6, "g": 1}
    assert found(path=entries, eval=[{"path": "cats", "split": "train[3:]"}]) == [everything, {"d": 1}]
    trained, held_out = found(path=entries, eval=2)
    assert list(held_out.values()) == [1, 1]
    assert trained == {name: times for name, times in everything.items() if name not in held_out}
    assert len(found(path=[{"path": "cats", "repeat": 0.5}])[0]) == 2


def test_an_epoch_has_a_limit():
    with pytest.raises(UsageError, match="would give 100,010,000 rows an epoch"):
        repeated([Weight("a", 10_000)], np.zeros(10_001, int), 0, Progress())


def test_a_mixture_trains_as_a_plain_loop_does_and_resumes_on_other_ranks(tmp_path, llama):
    first, second = tiny.rows(9, seed=1), tiny.rows(3, seed=2)
    save("first.jsonl", first)
    save("second.jsonl", [{"q": row["prompt"], "answer": row["completion"]} for row in second])
    entries = [{"path": "first.jsonl", "split": "train[2:]", "limit": 5}]
    entries += [{"path": "second.jsonl", "prompt_format": "Q: {q}", "repeat": 2}]
    spec = jobs.write_spec(tmp_path, llama, "", ranks=3, data_keys={"path": entries}, checkpoint={"every": 2})
    jobs.forked(spec, "train.steps=2", "train.max_grad_norm=0")
    with pytest.raises(UsageError, match=r"data\.limit"):
        jobs.prepared(spec, "train.steps=3", "train.max_grad_norm=0", "data.limit=6")
    job = jobs.forked(spec, "train.steps=3", "train.max_grad_norm=0", "launch.processes=1")

    rows = first[2:7] + [row | {"prompt": f"Q: {row['prompt']}"} for row in second] * 2
    expected = oracle.train(llama, [rows[:4], rows[4:8], rows[8:]], [0.1] * 3)
    assert job.summary["resumed_from"] == 2
    torch.testing.assert_close(job.column("loss"), expected.losses, atol=1e-5, rtol=0)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model)
