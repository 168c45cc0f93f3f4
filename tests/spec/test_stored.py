"""A stored run keeps its settings when defaults change and keys are added."""

import pytest
import yaml

from zlaunch.spec import SpecFile, load
from zlaunch.spec.explain import known_keys
from zlaunch.spec.load import stored_spec, with_stored_values

OLD = {
    "task": "sft",
    "model": {"path": "org/model"},
    "data": {"path": ["org/rows"]},
    "output": "run",
    "lora": {"rank": 4, "alpha": 3},
    "train": {"learning_rate": 0.5, "batch_size": 7},
}


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.setattr(load, "KEPT", ["train.learning_rate", "lora.alpha"])
    monkeypatch.setattr(load, "IMPLIED", {"data.shuffle": False, "data.flip": True, "lora.dropout": 0.25})


def test_the_tables_name_real_keys():
    assert {*load.KEPT, *load.IMPLIED} <= set(known_keys())
    assert None not in load.IMPLIED.values()


def test_a_missing_key_is_implied_only_where_the_job_has_it(tables):
    spec = stored_spec(OLD)
    assert (spec.data.shuffle, spec.data.flip, spec.lora.dropout) == (False, False, 0.25)
    assert stored_spec(OLD | {"task": "diffusion"}).data.flip
    assert stored_spec(OLD | {"lora": None}).lora is None
    assert stored_spec(OLD | {"data": {"shuffle": True}}).data.shuffle
    assert "shuffle" not in OLD["data"]


@pytest.mark.parametrize(
    ("overrides", "rate", "shuffle"),
    [
        ([], 0.5, False),
        (["train.learning_rate=null"], 0.5, False),
        (["train.learning_rate=2e-4", "data.shuffle=true"], 2e-4, True),
    ],
)
def test_only_what_the_user_left_unset_is_kept(tables, tmp_path, overrides, rate, shuffle):
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(OLD | {"lora": {"rank": 4}, "train": {}}))
    spec = with_stored_values(SpecFile(tmp_path / "spec.yaml", overrides), stored_spec(OLD))
    assert (spec.train.learning_rate, spec.data.shuffle) == (rate, shuffle)
    assert (spec.lora.alpha, spec.train.batch_size) == (3, 16)
