"""Rehearsals and plans of edits, on the published shapes."""

import pytest

from tests.rehearse.test_rehearse import ADAM, rehearsed, scratch  # noqa: F401 (a fixture)
from tests.support import editing, full_size


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["kontext", "qwen_edit", "qwen_2511", "flux2", "qwen_image21"])
def test_an_edit_rehearses_with_its_references(tmp_path, family):
    base = full_size.save_pipeline(tmp_path / "base", family)
    editing.save_pairs(tmp_path / "data", editing.shapes_for(family))
    samples = {"prompts": [{"prompt": "a hen", "image": str(tmp_path / "data/1-1.png")}]}
    keys = {"train": ADAM, "lora": {}, "eval": samples, "checkpoint": {"every": "never"}}
    out = rehearsed(editing.write_spec(tmp_path, family, base, data_keys={"resolution": 1024}, **keys))

    assert "with the stock loader: it draws an image" in out
