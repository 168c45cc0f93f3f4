"""What ranks on different machines send each other. tests/launch/test_machines.py sends it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from zlaunch.data.images.catalog import ImageRecord
from zlaunch.errors import ZlaunchError
from zlaunch.tasks.diffusion.conditioning import AlignedView
from zlaunch.zero.group import from_json, to_json

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner)
)


def sent(value):
    return from_json(json.loads(json.dumps(to_json(value))))


@given(VALUES)
def test_plain_values_arrive_as_they_were(value):
    assert repr(sent(value)) == repr(value)


def test_so_do_the_things_that_tasks_share_out():
    values = [range(1, 9, 2), {3}, Path("a/b"), ImageRecord(b"\xff.png", "", 3, 5, ["cat"]), np.int64(3)]
    tensor, array, image = torch.randn(3, 5).bfloat16().T, np.eye(3)[1:], Image.effect_noise((3, 5), 50)

    assert repr(sent(values)) == repr(values)
    torch.testing.assert_close(sent(tensor), tensor, atol=0, rtol=0)
    np.testing.assert_array_equal(sent(array), array, strict=True)
    assert sent(image) == image


def test_any_other_object_is_refused_by_name():
    with pytest.raises(ZlaunchError, match="A Linear can't go from one machine to another"):
        sent([torch.nn.Linear(1, 1)])


def test_a_record_can_only_be_a_named_tuple():
    with pytest.raises(ZlaunchError, match="named tuple Path"):
        from_json(["record", "pathlib", "Path", "a"])


def test_a_dataclass_arrives_as_its_own_class_and_no_other_class_is_built():
    image = ImageRecord(b"a.png", "", 3, 5, ["cat"])
    view = AlignedView(image, (16, 32), True, original=(6, 10))

    assert sent(view) == view
    with pytest.raises(ZlaunchError, match="dataclass Path"):
        from_json(["dataclass", "pathlib", "Path", "a"])
