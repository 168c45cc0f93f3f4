"""`zlaunch init` as a new user meets it."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from jsonschema import validate

from zlaunch.cli import init
from zlaunch.errors import UsageError
from zlaunch.init.project import STARTERS
from zlaunch.spec import SpecFile


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("task", STARTERS)
@pytest.mark.parametrize(
    "name", ["spec.yaml", "my jobs/new/a b.YML", "~/1e3.yaml", "-x/#: $HOME [é] 'a\"\n.yaml", "new/../no.yaml"]
)
def test_the_spec_loads_and_the_commands_name_it(task, name, capsys):
    init(Path(name), task)

    words = shlex.split(capsys.readouterr().out.partition("Next:")[2])
    options = STARTERS[task].options  # A reward model is given answers, and its spec has no prompt to answer.
    assert (words[1::3][:4], len(words)) == (["plan", "rehearse", "train", "sample"], 13 + len(options))
    assert Path(words[2]).samefile(name)
    assert not words[2].startswith("-")
    spec = SpecFile(Path(words[2])).spec
    assert (spec.task, [spec.output], spec.eval.prompts) == (task, words[11:12], [] if options else words[12:])
    assert Path(spec.data.path[0]).parent.samefile(Path(name).parent)
    text = Path(name).read_text()
    schema = Path(name).parent / text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    validate(yaml.safe_load(text), json.loads(schema.read_text()))


@pytest.mark.parametrize("task", STARTERS)
def test_the_keys_that_are_commented_out_are_real(task):
    init(Path("spec.yaml"), task)
    text, count = re.subn(r"(?m)^( *)# ( *\w+:)", r"\1\2", Path("spec.yaml").read_text())
    Path("spec.yaml").write_text(text)
    assert count >= 4
    assert SpecFile(Path("spec.yaml")).spec.zero.offload == "all"


@pytest.mark.parametrize("task", STARTERS)
def test_each_starter_trains_on_a_tiny_model(task, llama, pipeline_of):
    from tests.support import jobs

    init(Path("a b/spec.yaml").resolve(), task)
    if task == "diffusion":
        small = [f"model={pipeline_of('sd')}", "data.resolution=16", "eval.inference_steps=2"]
    else:
        small = [f"model={llama}", "train.epochs=null", *([] if task == "reward" else ["eval.max_new_tokens=2"])]
        small += [f"distill.teacher={llama}"] if task == "distill" else []
    job = jobs.forked(Path("a b/spec.yaml"), *small, "train.steps=2", "launch.device=cpu")

    assert job.output == Path("a b/runs/spec").resolve()
    assert job.column("step") == [1, 2]
    assert list((job.output / "model").glob("*.safetensors"))


def test_a_users_files_stay_and_the_samples_take_other_names():
    Path("posters").mkdir()
    Path("runs/spec").mkdir(parents=True)
    for name in ("captain.jsonl", "zlaunch.schema.json", "posters/red-circle.png", "runs/spec/notes.txt"):
        Path(name).write_text("mine")
    Path("captain-2.jsonl").symlink_to("gone")
    before = contents()

    init(Path("spec.yaml"))
    init(Path("again.yaml"))
    init(Path("images.yaml"), "diffusion")
    init(Path("more.yaml"), "diffusion")

    assert before.items() <= contents().items()
    assert not Path("gone").exists()
    specs = [SpecFile(Path(f"{name}.yaml")).spec for name in ("spec", "again", "images", "more")]
    assert [spec.data.path for spec in specs] == [["captain-3.jsonl"]] * 2 + [["posters-2"]] * 2
    assert specs[0].output == "runs/spec-2"
    assert "$schema=./zlaunch-2.schema.json\n" in Path("more.yaml").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.yaml", "mine.yaml exists, and `init` replaces nothing. Give another name, as in mine-2.yaml"),
        ("dangling.yaml", "exists"),
        ("new/../mine.yaml", "can't write new/../mine.yaml (File exists)"),
        ("mine.yaml/spec.yaml", "(Not a directory)"),
        (f"new/deep/{'x' * 300}.yaml", "(File name too long)"),
        ("project", "give project/spec.yaml"),
        (".", "give spec.yaml"),
        ("dpo", "write --task dpo"),
        ("ds.json", "after --from"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_leaves_nothing_behind(name, message):
    Path("mine.yaml").write_text("mine")
    Path("dangling.yaml").symlink_to("gone")
    before = contents()
    with pytest.raises(UsageError) as caught:
        init(Path(name), "diffusion")
    assert message in str(caught.value)
    assert contents() == before
