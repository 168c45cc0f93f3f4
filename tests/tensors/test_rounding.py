"""Saving in 16 bits keeps updates that are smaller than a step of the grid."""

import shutil

import pytest
import torch
from diffusers import UNet2DConditionModel
from transformers import AutoTokenizer

from tests.support import jobs, oracle, pipelines, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported
from zlaunch.tensors.reader import TensorInfo
from zlaunch.tensors.writer import rounded, rounded_without_start, share_kept

BF16 = torch.bfloat16


def start_and_update(dtype, size):
    generator = torch.Generator().manual_seed(0)
    start = (0.1 * torch.randn(701, 503, generator=generator)).to(dtype)
    return start, size * torch.randn(start.shape, generator=generator)


def kept(saved, start, update):
    """How far the saved values have moved along the update, as a share of it."""
    return float(((saved.double() - start.double()) * update).sum() / update.double().square().sum())


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 1e-5), (BF16, 1e-4), (torch.float16, 3e-6)])
def test_a_small_update_is_kept_on_average_and_no_value_moves_past_a_neighbour(dtype, size):
    start, update = start_and_update(dtype, size)
    update[:100] = 0
    value = start + update
    saved = rounded(value, start, dtype, "weight")

    assert kept(value.to(dtype), start, update) < 0.8
    assert kept(saved, start, update) == pytest.approx(1, abs=0.03)
    assert torch.equal(saved[:100], start[:100])
    assert ((saved - value).abs() <= torch.finfo(dtype).eps * value.abs().clamp(torch.finfo(dtype).tiny)).all()
    assert torch.equal(saved, rounded(value, start, dtype, "weight"))
    assert not torch.equal(saved, rounded(value, start, dtype, "another"))


@pytest.mark.parametrize(("stored_in", "size"), [(BF16, 1e-2), (BF16, 0), (torch.float32, 1e-5)])
def test_the_nearest_value_is_taken_where_it_erases_nothing(stored_in, size):
    start, update = start_and_update(stored_in, size)
    assert torch.equal(rounded(start + update, start, BF16, "weight"), (start + update).to(BF16))


@pytest.mark.parametrize(("stored_in", "trained_in"), [(BF16, "fp32"), (BF16, "bf16"), (torch.float32, "fp32")])
def test_with_no_start_the_values_show_whether_they_began_on_the_grid(stored_in, trained_in):
    start, update = start_and_update(stored_in, 2e-5)
    values = dict.fromkeys(["embedding", "head"], start + update)
    saved = dict(
        rounded_without_start(values.items(), dict.fromkeys(values, TensorInfo(start.shape, BF16)), trained_in)
    )

    assert torch.equal(saved["embedding"], saved["head"])
    if (stored_in, trained_in) == (BF16, "fp32"):
        assert kept(saved["head"], start, update) == pytest.approx(1, abs=0.03)
    else:
        assert torch.equal(saved["head"], start + update)


def test_a_few_large_rows_do_not_hide_the_loss_of_the_rest():
    start, update = start_and_update(BF16, 1e-5)
    update[:3] *= 1000
    assert share_kept(start + update, start, BF16) < 0.9


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_mean_is_kept_at_a_power_of_two_and_near_zero_and_the_grids_points_stay(dtype):
    grid = torch.finfo(dtype)
    points = torch.arange(-(2**15), 2**15).short().view(dtype)
    points = points[points.isfinite()]
    starts = torch.tensor([1, 1, -1, -1, 0, 0, grid.tiny]).repeat_interleave(20_001)
    steps = torch.tensor([1, -0.5, 0.5, -1, grid.tiny, -grid.tiny, grid.tiny]).repeat_interleave(20_001) * grid.eps
    saved = rounded(torch.cat([points, starts + steps / 8]), torch.cat([points, starts]), dtype, "weight")

    assert torch.equal(saved[: len(points)], points)
    moved = (saved[len(points) :].double() - starts) / steps
    assert moved.unique().tolist() == [0, 1]
    assert moved.view(7, -1).mean(1).tolist() == pytest.approx([1 / 8] * 7, abs=0.01)


def test_values_that_are_not_finite_stay_so_for_verification_to_find():
    start, update = start_and_update(torch.float16, 1e-6)
    update[0, :2] = torch.tensor([torch.nan, 1e6])
    assert not rounded(start + update, start, torch.float16, "weight")[0, :2].isfinite().any()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    settings = {"hidden_size": 94, "intermediate_size": 301, "tie_word_embeddings": True}
    return tiny.save_model(tmp_path_factory.mktemp("bf16"), dtype=BF16, **settings)


def fall_in_loss(model, base, rows):
    tokenizer, untrained = AutoTokenizer.from_pretrained(base), oracle.load(base, dtype=torch.float32)
    with torch.no_grad():
        return float(oracle.mean_loss(untrained, tokenizer, rows) - oracle.mean_loss(model, tokenizer, rows))


def test_a_full_fine_tune_saved_in_bf16_behaves_as_it_trained(tmp_path, base, data, rows):
    train = {"optimizer": "adamw", "learning_rate": 1e-5}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 3, train=train))
    checkpoint = job.output / "checkpoints/step-2"
    exact = oracle.load(exported(checkpoint, tmp_path / "exact", dtype="fp32"))
    learnt = fall_in_loss(exact, base, rows)

    saved = oracle.load(job.output / "model", dtype=torch.float32)
    assert fall_in_loss(saved, base, rows) == pytest.approx(learnt, rel=0.15)
    assert fall_in_loss(exact.to(BF16).float(), base, rows) < learnt / 3
    again = tensors_in(exported(checkpoint, tmp_path / "again"))
    torch.testing.assert_close(again, tensors_in(job.output / "model"), atol=0, rtol=0)


def test_a_run_in_bf16_is_saved_as_the_model_that_it_computed_with(tmp_path, base, data):
    train = {"optimizer": "adamw", "learning_rate": 1e-5, "precision": "bf16"}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, train=train))
    exact = tensors_in(exported(job.output / "checkpoints/step-2", tmp_path / "exact", dtype="fp32"))

    nearest = {key: value.to(BF16) for key, value in exact.items()}
    torch.testing.assert_close(tensors_in(job.output / "model"), nearest, atol=0, rtol=0)


def test_a_pipeline_in_bf16_keeps_its_update(tmp_path, pipeline_of, images):
    base = shutil.copytree(pipeline_of("sd"), tmp_path / "base")
    UNet2DConditionModel.from_pretrained(base / "unet").to(BF16).save_pretrained(base / "unet")
    train = {"steps": 1, "optimizer": "adamw", "learning_rate": 2e-5}
    job = jobs.forked(pipelines.write_spec(tmp_path, base, images, 1, train=train))
    exact = exported(job.output / "checkpoints/step-1", tmp_path / "exact", dtype="fp32")

    saved, start, trained = (
        torch.cat([value.flatten() for _, value in sorted(tensors_in(folder / "unet").items())])
        for folder in (job.output / "model", base, exact)
    )
    assert saved.dtype == BF16
    assert kept(saved, start, trained - start) == pytest.approx(1, abs=0.1)


def test_a_merge_in_bf16_behaves_as_its_adapter_and_spares_the_other_tensors(tmp_path, base, data, rows):
    keys = {"lora": {"targets": "up_proj,down_proj"}, "train": {"optimizer": "adamw", "learning_rate": 5e-5}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, export={"merge": True}, **keys))
    adapted = oracle.load(job.output / "model", base, dtype=torch.float32)
    learnt = fall_in_loss(adapted, base, rows)

    merged = oracle.load(job.output / "merged", dtype=torch.float32)
    assert fall_in_loss(merged, base, rows) == pytest.approx(learnt, rel=0.2)
    assert fall_in_loss(adapted.merge_and_unload().to(BF16).float(), base, rows) < learnt / 2
    saved, stored = tensors_in(job.output / "merged"), tensors_in(base)
    changed = {key.split(".")[-2] for key in stored if not torch.equal(saved[key], stored[key])}
    assert changed == {"up_proj", "down_proj"}
    again = tensors_in(exported(job.output / "model", tmp_path / "again", merge=True))
    torch.testing.assert_close(again, saved, atol=0, rtol=0)
