"""The writer against the safetensors library, and the verifier against each kind of damage."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support import oracle
from zlaunch.errors import ZlaunchError
from zlaunch.tensors.reader import SAFETENSORS_DTYPES, TensorInfo, UnreadableWeights, WeightFiles
from zlaunch.tensors.writer import VerificationError, staged, verify_tensors, write_tensors

tensors = st.builds(
    lambda shape, dtype: (
        torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype).permute(*range(len(shape))[::-1])
        if shape
        else torch.tensor(3).to(dtype)
    ),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from(list(SAFETENSORS_DTYPES.values())),
)


def layout_of(named):
    return {key: TensorInfo.of(tensor) for key, tensor in named.items()}


@given(st.dictionaries(st.text('ab.é"', min_size=1), tensors, min_size=1), st.integers(1, 400), st.randoms())
def test_safetensors_reads_what_was_written_in_any_order(tmp_path_factory, named, shard_bytes, random):
    path = tmp_path_factory.mktemp("written") / "model.safetensors"
    checksums = write_tensors(path, layout_of(named), random.sample(list(named.items()), len(named)), shard_bytes)

    shards = {file.name: load_file(file) for file in path.parent.glob("*.safetensors")}
    torch.testing.assert_close({key: tensor for shard in shards.values() for key, tensor in shard.items()}, named)
    assert all(len(shard) == 1 or sum(t.nbytes for t in shard.values()) <= shard_bytes for shard in shards.values())
    assert all(safe_open(path.parent / name, "pt").metadata() == {"format": "pt"} for name in shards)
    if len(shards) > 1:
        assert json.loads(path.with_name("model.safetensors.index.json").read_text()) == {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in named.values())},
            "weight_map": {key: name for name, shard in shards.items() for key in shard},
        }
    verify_tensors(path, layout_of(named), checksums)


def test_transformers_loads_our_shards(tmp_path, llama):
    source = WeightFiles(llama)
    write_tensors(tmp_path / "model.safetensors", source.layout, ((k, source.read(k)) for k in source.layout), 9000)
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())

    assert len(list(tmp_path.glob("model-0000?-of-*.safetensors"))) > 3
    oracle.assert_same_weights(oracle.load(tmp_path), oracle.load(llama), 0)


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ([("a", torch.zeros(0))], r"shape \(0,\), not \(3,\)"),
        ([], "never got a"),
        ([("a", torch.ones(3)), ("b", torch.ones(3))], "met b"),
        ([("a", torch.ones(3))] * 2, "already has"),
    ],
)
def test_a_placeholder_or_a_gap_in_the_stream_is_an_error(tmp_path, stream, message):
    with pytest.raises(ZlaunchError, match=message):
        write_tensors(tmp_path / "model.safetensors", layout_of({"a": torch.ones(3)}), stream)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.unlink(), "has no model.safetensors"),
        (lambda path: save_file({}, path), "missing or not expected: a"),
        (lambda path: save_file({"a": torch.zeros(0)}, path), r"a is .*\(0,\)"),
        (lambda path: save_file({"a": torch.ones(3).half()}, path), "a is .*float16"),
        (lambda path: save_file({"a": torch.zeros(3)}, path), "other values"),
    ],
)
def test_the_verifier_sees_damage(tmp_path, damage, message):
    path, named = tmp_path / "model.safetensors", {"a": torch.ones(3)}
    checksums = write_tensors(path, layout_of(named), named.items())
    damage(path)
    with pytest.raises(VerificationError, match=message):
        verify_tensors(path, layout_of(named), checksums)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e6])
def test_the_verifier_sees_values_that_are_not_finite_as_stored(tmp_path, value):
    path, layout = tmp_path / "model.safetensors", {"a": TensorInfo((3,), torch.float16)}
    checksums = write_tensors(path, layout, [("a", torch.tensor([1, value, 2]))])
    with pytest.raises(VerificationError, match="NaN or infinity"):
        verify_tensors(path, layout, checksums)


def test_a_folder_that_appeared_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(ZlaunchError, match=r"kept in .*model\.partial"), staged(tmp_path / "model") as folder:
        (folder / "ours").touch()
        (tmp_path / "model").mkdir()
        (tmp_path / "model/theirs").touch()

    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")) == [
        "model.partial/ours",
        "model/theirs",
    ]


def test_a_pickle_that_holds_code_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"a": Touch()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UnreadableWeights, match="not plain weights"):
        WeightFiles(tmp_path)
    assert not (tmp_path / "ran").exists()
