"""DeepSpeed's shards, as other tools wrote them, give back the live engine's weights."""

import json
import os
import pickle
import re
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support import foreign, launchers, oracle
from tests.support.files import contents, flip_a_bit, tensors_in
from tests.support.rescue import exported, options_asked_for, problems
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.rescue.examine import report_on

FROM_2024 = Path(__file__).parent / "from-2024"
LORA = {"r": 3, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"], "rank_pattern": {"down_proj": 5}}
WITH_MODULES = LORA | {"modules_to_save": ["norm", "lm_head"]}
CASES = {
    "full-1": {"stage": 1},
    "full-2": {"stage": 2},
    "full-3": {"stage": 3},
    "frozen-stored-2": {"stage": 2, "frozen": ["model.layers.0"]},
    "frozen-stored-3": {"stage": 3, "frozen": ["model.layers.0"]},
    "frozen-left-out-3": {"stage": 3, "frozen": ["model.layers.0"], "store_frozen": False},
    "lora-2": {"stage": 2, "lora": WITH_MODULES},
    "lora-3": {"stage": 3, "lora": WITH_MODULES, "store_frozen": False},
}


def exactly(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.fixture(scope="module")
def written(tmp_path_factory, tied_llama, data):
    foreign.write_checkpoints(folder := tmp_path_factory.mktemp("foreign"), tied_llama, data, 3, CASES)
    return folder


@pytest.fixture
def copy_of(tmp_path, written):
    return lambda case: shutil.copytree(written / case / "checkpoint-2", tmp_path / "run/checkpoint-2")


@pytest.mark.parametrize(
    ("case", "diagnosis"),
    [
        ("lora-zero3-4ranks-bad-header", "48 bytes.*InvalidHeaderDeserialization"),
        ("lora-zero3-2ranks-empty-tensors", r"16 of 16 tensors empty, with shape \(0,\)"),
        ("full-zero3-2ranks-tied", "no file of weights"),
    ],
)
def test_the_broken_checkpoints_of_2024_are_diagnosed_and_mended(tmp_path, case, diagnosis):
    folder = shutil.copytree(FROM_2024 / case, tmp_path / "it's here")
    (checkpoint,), before = folder.glob("checkpoint-*"), contents(folder)
    seen = launchers.zlaunch("inspect", checkpoint)
    assert (seen.returncode, seen.stderr) == (1, "")
    assert re.search(diagnosis, seen.stdout)
    _, *arguments = shlex.split(seen.stdout.splitlines()[-1])
    done = launchers.zlaunch(*arguments, "--dtype", "fp32")

    assert (done.returncode, done.stderr) == (0, "")
    out = Path(arguments[2])
    exactly(tensors_in(out), load_file(folder / "expected.safetensors"))
    assert contents(folder).items() > before.items()
    assert report_on(out)["loads"]
    if case.startswith("lora"):
        assert (out / "adapter_config.json").read_bytes() == (checkpoint / "adapter_config.json").read_bytes()
        merged = oracle.load(exported(checkpoint, tmp_path / "merged", merge=True))
        oracle.assert_same_weights(merged, oracle.load(out, folder / "base").merge_and_unload(), 0)
    else:
        model = oracle.load(out)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.dtype == torch.float32


@pytest.mark.parametrize("case", [case for case in CASES if "lora" not in case])
def test_a_model_has_the_live_weights_and_its_frozen_ones(tmp_path, written, tied_llama, case):
    checkpoint, needs_base = written / case / "checkpoint-2", "left-out" in case
    assert options_asked_for(checkpoint) == (["--base", "BASE_MODEL"] if needs_base else [])
    if needs_base:
        with pytest.raises(UsageError, match=r"model\.layers\.0.*--base"):
            exported(checkpoint, tmp_path / "out")
    out = exported(checkpoint, tmp_path / "out", dtype="fp32", **{"base": tied_llama} if needs_base else {})

    frozen = {key: value if needs_base else value.bfloat16().float() for key, value in tensors_in(tied_llama).items()}
    exactly(tensors_in(out), frozen | load_file(written / case / "expected.safetensors"))
    model = oracle.load(out)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("case", ["lora-2", "lora-3"])
@pytest.mark.parametrize("has_config", [True, False])
def test_an_adapter_with_whole_modules_loads_and_merges(tmp_path, written, copy_of, tied_llama, case, has_config):
    checkpoint, options = copy_of(case), {}
    (checkpoint / "latest").unlink()
    if not has_config:
        (checkpoint / "adapter_config.json").unlink()
        assert options_asked_for(checkpoint) == ["--alpha", "LORA_ALPHA"]
        options = {"alpha": 12.0, "base": tied_llama}
    adapted = oracle.load(exported(checkpoint, tmp_path / "out", **options), tied_llama)

    live = peft.get_peft_model(oracle.load(tied_llama), peft.LoraConfig(**WITH_MODULES))
    assert not live.load_state_dict(load_file(written / case / "expected.safetensors"), strict=False).unexpected_keys
    exactly(oracle.logits(adapted), oracle.logits(live))
    merged = oracle.load(exported(checkpoint, tmp_path / "merged", merge=True, **options))
    torch.testing.assert_close(oracle.logits(merged), oracle.logits(live))


@pytest.mark.sweep
def test_ranks_past_nine_are_joined_in_their_order(tmp_path, llama, data):
    """test_other_tools.py has the same on imitated shards, which need no 11 processes."""
    foreign.write_checkpoints(tmp_path, llama, data, 11, {"2": {"stage": 2}, "3": {"stage": 3}})
    for case in (tmp_path / "2", tmp_path / "3"):
        out = exported(case / "checkpoint-2/global_step2", case / "out", dtype="fp32")
        exactly(tensors_in(out), load_file(case / "expected.safetensors"))


def test_the_files_of_2023_have_fewer_entries(tmp_path, written, copy_of):
    """These files name no shared or frozen parameters, and no paddings."""
    checkpoint = copy_of("full-3")
    for file in checkpoint.glob("*/*_model_states.pt"):
        state = torch.load(file, weights_only=False)
        torch.save({key: state[key] for key in ("module", "buffer_names", "param_shapes")}, file)

    exactly(
        tensors_in(exported(checkpoint, tmp_path / "out", dtype="fp32")),
        load_file(written / "full-3/expected.safetensors"),
    )


def rank_file(checkpoint, rank):
    return next(checkpoint.glob(f"*/*rank_{rank}_mp*optim_states.pt"))


def damage_the_weights(file):
    flat = torch.load(file, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"][0]
    flip_a_bit(file, file.read_bytes().index(flat.detach().numpy().tobytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: rank_file(c, 2).unlink(), "written by 3 ranks, and the .* of rank 2 is missing"),
        (lambda c: os.truncate(rank_file(c, 1), 5000), "rank_1.* is truncated"),
        (lambda c: damage_the_weights(rank_file(c, 0)), "does not match its own checksum"),
        (lambda c: [file.unlink() for file in c.glob("*/*model_states.pt")], "names and shapes"),
        (lambda c: (c / "global_step2/mp_rank_01_model_states.pt").touch(), "parallel"),
    ],
)
def test_where_the_weights_are_gone_it_says_so_and_writes_nothing(tmp_path, copy_of, damage, message):
    damage(checkpoint := copy_of("full-3"))

    assert not report_on(checkpoint)["recoverable"]
    with pytest.raises(ZlaunchError, match=f"(?s)nothing was written.*{message}") as error:
        exported(checkpoint, tmp_path / "out")
    assert error.value.exit_status == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_zero_2_without_a_rank_still_has_the_16_bit_weights(tmp_path, written, copy_of):
    rank_file(checkpoint := copy_of("full-2"), 1).unlink()

    assert "16-bit" in report_on(checkpoint)["notes"][0]
    expected = {key: value.bfloat16() for key, value in load_file(written / "full-2/expected.safetensors").items()}
    exactly(tensors_in(exported(checkpoint, tmp_path / "out", dtype="bf16")), expected)


def test_a_trainers_folder_falls_back_on_its_newest_whole_checkpoint(tmp_path, copy_of):
    checkpoint = copy_of("lora-3")
    rank_file(shutil.copytree(checkpoint, tmp_path / "run/checkpoint-10"), 0).unlink()
    shutil.copy(checkpoint / "adapter_config.json", tmp_path / "run")
    shutil.copy(FROM_2024 / "lora-zero3-4ranks-bad-header/checkpoint-8/adapter_model.safetensors", tmp_path / "run")
    report = report_on(tmp_path / "run")

    assert report["weights_from"] == str(checkpoint / "global_step2")
    assert report["problems"][-2].startswith("checkpoint-10: global_step2: it was written by 3 ranks")
    assert "step 2, and nothing learnt later" in report["notes"][-1]
    exactly(tensors_in(exported(tmp_path / "run", tmp_path / "a")), tensors_in(exported(checkpoint, tmp_path / "b")))


def test_shards_sharpen_a_rounded_file_only_if_they_are_of_its_step(tmp_path, written, copy_of, tied_llama):
    checkpoint = copy_of("full-3")
    shutil.copy(exported(checkpoint, tmp_path / "bf16", dtype="bf16") / "model.safetensors", checkpoint)
    exactly(
        tensors_in(exported(checkpoint, tmp_path / "a", dtype="fp32")),
        load_file(written / "full-3/expected.safetensors"),
    )
    assert problems(checkpoint) == ""

    shutil.copy(tied_llama / "model.safetensors", checkpoint)
    exactly(tensors_in(exported(checkpoint, tmp_path / "b", dtype="fp32")), tensors_in(tied_llama))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_in_a_pickle_is_run(tmp_path, copy_of):
    checkpoint = copy_of("lora-3")
    for file in checkpoint.glob("*/*.pt"):
        torch.save(torch.load(file, weights_only=False) | {"client": Payload(tmp_path / "ran")}, file)
    (checkpoint / "adapter_model.bin").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))

    assert "adapter_model.bin" in problems(checkpoint)
    assert json.loads((exported(checkpoint, tmp_path / "out") / "adapter_config.json").read_text())["r"] == 3
    assert not (tmp_path / "ran").exists()
