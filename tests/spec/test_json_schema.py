"""The JSON Schema against the loader, with the `jsonschema` library in the editor's place."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from zlaunch.errors import UsageError
from zlaunch.spec import SpecFile, checks
from zlaunch.spec.explain import known_keys
from zlaunch.spec.reference import json_schema

REPOSITORY = Path(__file__).parents[2]
SHIPPED = sorted([*REPOSITORY.glob("configs/*.yaml"), *REPOSITORY.glob("examples/**/*.yaml")])
LEAST = {"task": "sft", "model": "some/model", "data": "some/data", "output": "out"}
EDITOR = Draft7Validator(json_schema())


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """Whether the loader takes the keys and types. Files and clashes are beyond a schema."""
    monkeypatch.setattr(checks, "problems", lambda _: ())

    def loads(text):
        (tmp_path / "spec.yaml").write_text(text)
        try:
            return bool(SpecFile(tmp_path / "spec.yaml"))
        except UsageError:
            return False

    return loads


def test_the_command_prints_a_valid_schema_without_torch():
    program = [sys.executable, "-X", "importtime", "-m", "zlaunch", "schema"]
    done = subprocess.run(program, capture_output=True, text=True, timeout=60, check=True, cwd=REPOSITORY)
    Draft7Validator.check_schema(json.loads(done.stdout))
    assert json.loads(done.stdout) == EDITOR.schema
    assert "torch" not in done.stderr


def test_every_key_has_hover_text_with_no_dead_link():
    for key in known_keys():
        field = {"oneOf": [EDITOR.schema]}
        for name in key.split("."):
            field = field["oneOf"][0]["properties"][name]
        assert len(field["description"]) > 10
        assert ".md" not in field["markdownDescription"]
    resolution = EDITOR.schema["properties"]["data"]["oneOf"][0]["properties"]["resolution"]
    assert resolution["description"].endswith("each image trains at each. For diffusion. Default: the model's.")


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: str(path.relative_to(REPOSITORY)))
def test_every_shipped_spec_passes(path):
    EDITOR.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("more", "is_right"),
    [
        ("data: [a.jsonl, b.jsonl]", True),
        ("data: [a.jsonl, {path: b, limit: '5', repeat: 0.5, split: null, files: x}]", True),
        ("data: {path: {path: b, limit: 5}, eval: {path: c, split: test}}", True),
        ("data: [{path: a, prompt_format: alpaca}, {path: b, prompt_format: ['{a} {b}', '{a}']}]", True),
        ("data: [{limit: 5}]", False),
        ("data: [{path: b, limit: 0}]", False),
        ("data: {path: a, eval: [{path: b, type: alpaca}]}", False),
        ("train: {betas: [0.9, '0.95']}", True),
        ("train: {betas: [0.9, 1]}", False),
        ("hub: {repo: me/mine}", True),
        ("hub: {private: false}", False),
        ("lora: {}", True),
        ("train: {learning_rate: '0.0002', steps: '7', packing: 'false'}", True),
        ("train: {steps: '7.5'}", False),
        ("lora: {targets: 'q_proj, v_proj', also_train: norm}", True),
        ("train: {learning_rate: 2e-4, steps: 1e3, warmup_steps: 1_000}", True),
        ("train: {learning_rate: {unet: 1e-4}}", True),
        ("zero: {deepspeed: {stage3_prefetch_bucket_size: 5e8}}", True),
        ("zero: {deepspeed: {zero_optimization: {stage3_prefetch_bucket_size: 5e8}}}", True),
        ("report_to: TensorBoard, wandb", True),
        ("report_to: [None]", True),
        ("report_to: wandb", True),
        ("report_to: none", True),
        ("data: {path: a, eval: 5e-2}", True),
        ("train: {epochs: 1e1}", True),
        ("checkpoint: {every: never, keep: all}", True),
        ("options: {any: {thing: [1]}}", True),
        ("train:", True),
        ("trian: {}", False),
        ("train: {lr: 1}", False),
        ("train: {steps: 1e-3}", False),
        ("train: {learning_rate: -2e-4}", False),
        ("train: {learning_rate: {unet: fast}}", False),
        ("data: {path: a, prior: {colour: red}}", False),
        ("data: {path: a, columns: {q: question}}", False),
        ("data: {shuffle: false}", False),
        ("zero: {deepspeed: {gradient_clipping: 1}}", False),
        ("zero: {deepspeed: {zero_optimization: {stage: 2}}}", False),
        ("report_to: none, wandb", False),
        ("task: script", False),
    ],
)
def test_the_schema_takes_the_short_forms_and_refuses_mistakes(loads, more, is_right):
    text = yaml.safe_dump({key: value for key, value in LEAST.items() if not more.startswith(f"{key}:")}) + more
    assert loads(text) == EDITOR.is_valid(yaml.safe_load(text)) == is_right


def test_yes_is_true_though_a_yaml_1_2_editor_reads_it_as_text():
    assert EDITOR.is_valid(LEAST | {"export": {"merge": "Yes"}})
    assert not EDITOR.is_valid(LEAST | {"export": {"merge": "maybe"}})


@pytest.mark.parametrize("key", known_keys())
def test_the_schema_and_the_loader_agree_on_values_of_every_kind(loads, key):
    for value in (
        None,
        True,
        False,
        -1,
        0,
        1,
        3,
        0.5,
        10**10,
        "",
        "auto",
        "15m",
        "a.py:B",
        [],
        ["a"],
        [1],
        {},
        {"a": 1},
    ):
        if (key, value) == ("task", None):
            continue  # as in a spec for `zlaunch run`
        spec = section = LEAST | {name: {"path": LEAST[name]} for name in ("model", "data")}
        *sections, name = key.split(".")
        for inner in sections:
            section = section.setdefault(inner, {})
        section[name] = value
        assert EDITOR.is_valid(spec) == loads(json.dumps(spec)), value
