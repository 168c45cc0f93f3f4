"""What `auto` makes of the keys for long rows, for the published config of Llama 3.1 8B."""

import io
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from tests.support import full_size, jobs, tiny
from zlaunch.errors import Activity, UsageError
from zlaunch.job.plan import Planner
from zlaunch.plan.budget import Budget
from zlaunch.plan.forecast import check_longest_row_fits
from zlaunch.plan.hardware import Machine
from zlaunch.plan.long_rows import LongRows
from zlaunch.plan.plan import plan_for
from zlaunch.plan.workload import Workload
from zlaunch.rehearse.miniature import on_this_cpu
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.tensors.reader import shapes_only
from zlaunch.ui.plan import as_values, show

K = 1024
GB = 10**9
EIGHT = Machine.described("8x80GB")


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    """Planned with every default, on two rows of 512k tokens."""
    folder = tmp_path_factory.mktemp("llama_8b")
    model = full_size.save_model(folder / "model", "llama", **full_size.LLAMA_31_8B)
    rows = tiny.save_rows(folder / "rows.jsonl", [{"text": letter * (512 * K - 2)} for letter in "ab"])
    spec = {"task": "sft", "data": str(rows), "output": str(folder / "run")}
    spec["model"] = {"path": str(model), "overrides": {"max_position_embeddings": 512 * K}}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    forecast = Planner(folder / "spec.yaml", gpus="8x80GB").forecast()
    with shapes_only():
        workload = Workload.of(forecast.task)
    return SimpleNamespace(path=folder / "spec.yaml", forecast=forecast, task=forecast.task, workload=workload)


def with_rows(workload, length, **changes):
    return replace(workload, lengths=np.full(2, length), fullest_steps=(np.full(2, length),), **changes)


def planned(job, length, machine=EIGHT, nodes=1, zero=None, train=None, **changes):
    spec = job.task.spec
    spec = spec.but(
        zero=spec.zero.but(**zero or {}), train=spec.train.but(**train or {}), launch=spec.launch.but(nodes=nodes)
    )
    return plan_for(spec, with_rows(job.workload, length, **changes), machine)


def test_half_a_million_tokens_fit_on_8_gpus_by_default(llama_8b):
    values = as_values(llama_8b.forecast)
    show(llama_8b.forecast, [], out := io.StringIO())

    assert values["fits"]
    assert values["data"]["sizes"]["most"] == 512 * K
    assert values["long_rows"] == {"sequence_parallel": 8, "offload_activations": False, "tiled_mlp": False}
    assert values["spec"]["zero"]["sequence_parallel"] == 8
    assert values["least_memory_bytes"] < 0.7 * values["peak_memory_bytes"]
    assert "each row split over 8 ranks" in out.getvalue()
    assert "1 group of 8 ranks" in out.getvalue()
    assert "idle" not in out.getvalue()


def test_each_is_turned_on_only_where_the_cheaper_ones_would_not_do(llama_8b):
    lengths = [1, 32, 96, 128, 256, 512, 640, 1024]
    plans = [planned(llama_8b, length * K) for length in lengths]
    chosen = [LongRows.of(plan.spec) for plan in plans]

    assert all(plan.memory.fits for plan in plans)
    assert chosen == sorted(chosen)
    assert chosen[:3] == [LongRows(), LongRows(), LongRows(2)]
    assert chosen[-2:] == [LongRows(8, tiled_mlp=True), LongRows(8, True, True)]
    assert [plan.spec.train.gradient_checkpointing for plan in plans] == [False, *[True] * 7]
    # Each of 32 blocks keeps its input of 4,096 values in bf16.
    assert plans[-1].memory.host["activations"] == pytest.approx(1024 * K * 32 * 4096 * 2, rel=0.01)


def test_a_job_that_just_fits_gets_none(llama_8b):
    plan = planned(llama_8b, 80 * K)

    assert 0.85 * EIGHT.gpu_memory < plan.memory.peak < EIGHT.gpu_memory
    assert LongRows.of(plan.spec) == LongRows()


def test_a_model_that_is_too_large_gets_none_for_its_short_rows(llama_8b):
    plan = planned(llama_8b, 256, replace(EIGHT, gpu_memory=16 * GB))

    assert not plan.memory.fits
    assert LongRows.of(plan.spec) == LongRows()


def test_activations_are_offloaded_only_as_far_as_the_ram_holds_them(llama_8b):
    small, enough = (planned(llama_8b, 1024 * K, replace(EIGHT, host_memory=ram * GB)) for ram in (256, 400))

    assert (small.spec.zero.offload_activations, small.memory.fits) == (False, False)
    assert (enough.spec.zero.offload_activations, enough.memory.fits) == (True, True)
    # The GPUs have room for more tokens at once than 85% of this RAM has.
    tight = planned(llama_8b, 1024 * K, replace(EIGHT, host_memory=360 * GB))
    assert 1024 * K <= tight.most_tokens < min(enough.most_tokens, 0.85 * 360 * GB / (32 * 4096 * 2))


def test_a_group_spans_machines_only_after_offloading(llama_8b):
    chosen = [LongRows.of(planned(llama_8b, length * K, nodes=3).spec) for length in (1280, 4096)]

    assert [(one.sequence_parallel, one.offload_activations) for one in chosen] == [(8, True), (24, True)]


def test_a_long_validation_row_is_split_and_not_offloaded(llama_8b):
    each = llama_8b.workload.activations
    each = replace(each, evaluation=120_000, tiled=replace(each.tiled, evaluation=60_000))
    plan = planned(llama_8b, K, activations=each, longest_validation=1536 * K, validation_rows=1)

    assert plan.memory.fits
    assert (plan.spec.zero.sequence_parallel, plan.spec.zero.offload_activations) == (4, False)


def test_what_the_spec_fixes_stays_and_the_others_make_up_for_it(llama_8b):
    whole = planned(llama_8b, 256 * K, zero={"sequence_parallel": 1})
    asked = planned(llama_8b, K, zero={"sequence_parallel": 4, "offload_activations": True})

    assert LongRows.of(whole.spec) == LongRows(1, True, True)
    assert LongRows.of(asked.spec) == LongRows(4, True, False)
    assert asked.spec.train.gradient_checkpointing
    assert asked.micro_batch_size * asked.accumulation == 16 / 2


def test_rows_that_cannot_be_split_are_not_and_a_count_is_refused(llama_8b):
    assert planned(llama_8b, 256 * K, split_obstacle="they are padded").spec.zero.sequence_parallel == 1
    with pytest.raises(UsageError, match="they are padded") as refusal:
        planned(llama_8b, K, zero={"sequence_parallel": 2}, split_obstacle="they are padded")
    assert refusal.value.key == "zero.sequence_parallel"


def test_a_key_that_was_turned_off_is_the_remedy(llama_8b):
    forecast = Planner(llama_8b.path, ["zero.sequence_parallel=1"], "8x80GB").forecast()

    assert not forecast.memory.fits
    assert [remedy.overrides for remedy in forecast.remedies] == [["zero.sequence_parallel=auto"]]


def test_the_longest_row_that_fits_counts_on_them(llama_8b):
    with pytest.raises(UsageError, match=f"fits with data.max_length={1024 * K}\\."):
        check_longest_row_fits(
            llama_8b.task.spec, with_rows(llama_8b.workload, 4096 * K), replace(EIGHT, host_memory=512 * GB)
        )


def test_they_are_the_last_resort_after_running_out_of_memory(llama_8b, tmp_path):
    run = RunFolder(tmp_path)
    run.memory_limits.parent.mkdir()
    given, workload = llama_8b.forecast.spec_file.spec, with_rows(llama_8b.workload, 48 * K)
    budget = Budget(run, given)
    plans = [budget.plan(llama_8b.task, workload, EIGHT)]
    while tighter := budget.tighten(Activity.TRAINING, EIGHT.gpu_memory):
        assert LongRows.of(tighter[0].spec) == LongRows() or not plans[-1].spec.zero.resident
        plans.append(budget.plan(llama_8b.task, workload, EIGHT))
    peaks = [plan.memory.peak for plan in plans]
    chosen = list(dict.fromkeys(LongRows.of(plan.spec) for plan in plans))

    assert peaks == sorted(set(peaks), reverse=True)
    assert chosen[:2] == [LongRows(), LongRows(tiled_mlp=True)]
    assert chosen[-1].sequence_parallel == 8
    assert Budget(run, given).plan(llama_8b.task, workload, EIGHT).spec == plans[-1].spec


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["zero.sequence_parallel=3"], "3 does not divide the number of ranks, 2. Write one of auto, 1, 2."),
        (["zero.offload_activations=true", "train.gradient_checkpointing=false"], "moves what gradient checkpointing"),
        *(
            ([f"task={__file__}:Mine", "data.template=null", override], f"`{override.partition('=')[0]}` is for the")
            for override in ("zero.sequence_parallel=2", "zero.offload_activations=true", "train.tiled_mlp=true")
        ),
    ],
)
def test_where_one_cannot_apply_it_is_refused(tmp_path, llama, data, overrides, message):
    with pytest.raises(UsageError, match=message):
        jobs.prepared(jobs.write_spec(tmp_path, llama, data), *overrides)


def test_a_stored_run_settles_them_anew_and_may_lack_them(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data)
    run, _, _ = jobs.prepared(spec)
    record = json.loads(run.record.read_text())
    keys = ["zero.sequence_parallel", "zero.offload_activations", "train.tiled_mlp", "train.compile"]
    stored = [record["spec"][section].pop(name) for section, name in (key.split(".") for key in keys)]
    assert stored == [1, False, False, False]
    assert set(keys) <= set(record["auto_keys"])

    run.record.write_text(json.dumps(record))
    _, plan, _ = jobs.prepared(spec, "zero.sequence_parallel=2", "train.tiled_mlp=true")
    assert LongRows.of(plan.spec) == LongRows(2, tiled_mlp=True)


def test_a_rehearsal_splits_rows_over_its_two_ranks(tmp_path, llama, data):
    spec = SpecFile(jobs.write_spec(tmp_path, llama, data), ["zero.sequence_parallel=8"]).spec
    assert Machine.detect().resolve(on_this_cpu(spec)).zero.sequence_parallel == 2
