"""`zlaunch rehearse`, whole: full-size configs with no weights, real data, and real ZeRO-3."""

import io
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import peft
import pytest
import yaml

from tests.adapters.test_training_adapter import save_adapter
from tests.support import full_size, jobs, launchers, oracle, pipelines, remote_code, tiny, vision
from tests.support.rescue import exported
from tests.support.sweeps import sweep
from zlaunch.cache import cache_folder
from zlaunch.cli import rehearse
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.models.side_files import amend_config
from zlaunch.rehearse import scratch_folder
from zlaunch.rehearse.job import rehearse_job
from zlaunch.spec import SpecFile
from zlaunch.tensors.checkpoint import Checkpoint
from zlaunch.training.loop import train_rank
from zlaunch.ui.screen import Screen

ADAM = {"optimizer": "adamw", "learning_rate": 0.01}
ASKS = {"prompts": ["red fox?"]}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def rehearsed(spec, *overrides, work=None, launch=None):
    """Rehearses a spec, and returns the screen's text on one line."""
    with scratch_folder() as folder:
        launch = launch or partial(jobs.fork_ranks, work)
        rehearse_job(SpecFile(spec, overrides), folder, Screen(out := io.StringIO()), launch)
    return " ".join(out.getvalue().split())


class Prepared(BaseException):
    pass


def miniature(spec, *overrides):
    """The miniature's resolved spec and its data files, as they are when the ranks would start."""

    def stop(_module, run, *_, **__):
        data = {file.stem: jobs.json_lines(file) for file in run.path.parent.glob("data/*.jsonl")}
        raise Prepared(yaml.safe_load(run.spec.read_text()), data)

    with pytest.raises(Prepared) as caught:
        rehearsed(spec, *overrides, launch=stop)
    return caught.value.args


def test_the_command_rehearses_a_gpu_job_of_a_7b_model_and_leaves_nothing(tmp_path, scratch, data):
    base = full_size.save_model(tmp_path / "base", "llama", tie_word_embeddings=True, dtype="bfloat16")
    spec = jobs.write_spec(
        tmp_path, base, data, data_keys={"eval": 0.2}, model_keys={"add_tokens": ["fox"]}, eval=ASKS,
        train=ADAM | {"precision": "bf16", "liger": True, "batch_size": 64}, export={"merge": True},
        lora={"targets": ["layers.31.mlp.down_proj", "q_proj"]}, launch={"device": "cuda", "processes": 8},
    )  # fmt: skip
    variables = {"TMPDIR": str(scratch), "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    done = launchers.zlaunch("rehearse", spec, env=variables)

    assert (done.returncode, done.stderr) == (0, "")
    for expected in [
        "(6 rows, and 1 for validation)", "3 steps on 2 CPU ranks under ZeRO-3, with the validation loss and samples",
        "from the checkpoint of step 2", "the merged model with the stock loader: it answers", "bf16: it ran in fp32",
        "Liger's kernels", "8 ranks on a machine", "lora.targets=layers.0.mlp.down_proj,q_proj", "train.batch_size=4",
        "The rehearsal passed",
    ]:  # fmt: skip
        assert expected in " ".join(done.stdout.split())
    assert not (tmp_path / "run").exists()
    assert not list((tmp_path / "cache").rglob("*"))
    assert not list(scratch.glob("zlaunch*"))


def test_dpo_of_a_mixture_of_experts_in_full(tmp_path, rows):
    pairs = [{"prompt": row["prompt"], "good": row["completion"], "rejected": " no"} for row in rows]
    spec = jobs.write_spec(
        tmp_path, full_size.save_model(tmp_path / "base", "mixtral"), tiny.save_rows(tmp_path / "pairs.jsonl", pairs),
        task="dpo", data_keys={"columns": {"good": "chosen"}}, train=ADAM | {"ema": 0.5},
    )  # fmt: skip
    out = rehearsed(spec)

    assert "to the weights of the uninterrupted run" in out
    assert "Samples, since there are no eval.prompts" in out


@pytest.mark.sweep
@pytest.mark.parametrize("loss", ["ipo", "orpo"])
def test_pairs_with_images(tmp_path, loss):
    base = vision.save_model(tmp_path / "base", "llava")
    vision.save_rows(tmp_path)
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in tiny.rows(7)]
    data = tiny.save_rows(tmp_path / "pairs.jsonl", [*pairs, pairs[0] | {"image": "a.png"}])
    out = rehearsed(jobs.write_spec(tmp_path, base, data, task="dpo", train=ADAM | {"loss": loss}, eval=ASKS))

    assert "to the weights of the uninterrupted run" in out
    assert "it answers a prompt about an image" in out


def test_a_quantized_vision_language_model_sees_the_rows_images(tmp_path):
    base = vision.save_model(tmp_path / "base", "llava")
    data, _ = vision.save_rows(tmp_path)
    (base / "model.safetensors").unlink()
    config = json.loads((base / "config.json").read_text())
    config["text_config"] |= {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    config["vision_config"] |= {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 24}
    (base / "config.json").write_text(json.dumps(config))
    keys = {"model_keys": {"quantize": "nf4"}, "lora": {"also_train": "projector"}, "checkpoint": {"every": "never"}}
    out = rehearsed(jobs.write_spec(tmp_path, base, data, eval=ASKS, **keys))

    assert "it answers a prompt about an image" in out
    assert "Resumed" not in out
    assert "Checkpoints and resuming, since checkpoint.every is never" in out


@pytest.mark.parametrize("overrides", [["checkpoint.every=never"], sweep([])], ids=["uninterrupted", "resumed"])
def test_dreambooth_draws_its_class_images_outside_the_cache(tmp_path, images, overrides):
    data = {"resolution": 512, "prior": {"prompt": "a fox", "count": 200}, "eval": 0.2}
    train = ADAM | {"components": ["unet", "text_encoder"], "batch_size": 1}
    base = full_size.save_pipeline(tmp_path / "base", "sd")
    spec = pipelines.write_spec(tmp_path, base, images, data_keys=data, train=train, lora={}, export={"merge": True})
    drawn = set(cache_folder().glob("class-images/*"))
    out = rehearsed(spec, *overrides)

    assert "the merged pipeline with the stock loader: it draws an image" in out
    assert "data.resolution=128 data.prior.count=2" in out
    assert "The pipeline's safety_checker" in out
    assert set(cache_folder().glob("class-images/*")) == drawn


def test_the_miniature_gets_the_longest_row_and_one_of_each_layout(tmp_path, llama):
    rows = tiny.rows(300)
    rows[123] = {"prompt": "a" * 500, "completion": "b"}
    rows[250] = {"text": "plain " * 40}
    spec = jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), data_keys={"eval": 0.5})
    _, data = miniature(spec)

    trained = [{name: value for name, value in row.items() if name != "images"} for row in data["train"]]
    assert (len(trained), len(data["validation"])) == (12, 3)
    assert all(row in rows for row in trained)
    assert rows[123] in trained
    assert rows[250] in trained


def test_rows_that_would_take_a_cpu_hours_are_shortened_and_keep_their_answers(tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=65536)
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "a" * 20_000 + "b" * 20_000, "completion": "c"}])
    spec, data = miniature(jobs.write_spec(tmp_path, model, rows), "zero.sequence_parallel=8")

    assert [(row["prompt"], row["completion"]) for row in data["train"]] == [("a" * 500 + "b" * 500, "c")]
    assert (spec["data"]["max_length"], spec["zero"]["sequence_parallel"]) == (4096, 2)


def test_the_miniature_gets_the_extreme_images_and_late_targets(tmp_path):
    listed = pipelines.save_images(tmp_path / "instance", [(20, 20)] * 20 + [(60, 20), (20, 60)])
    pipelines.save_images(tmp_path / "class", [(20, 20)] * 5, seed=100)
    data = {"resolution": 1024, "prior": {"path": str(tmp_path / "class")}}
    base = full_size.save_pipeline(tmp_path / "base", "flux")
    lora = {"targets": "single_transformer_blocks.37.proj_out"}
    spec, data = miniature(pipelines.write_spec(tmp_path, base, tmp_path / "instance", data_keys=data, lora=lora))

    assert spec["lora"]["targets"] == ["single_transformer_blocks.0.proj_out"]
    assert [row["text"] for row in data["train"][:2]] == [[listed[20][1]], [listed[21][1]]]
    assert (len(data["train"]), len(data["class"])) == (12, 2)


def test_the_miniature_goes_without_sample_sizes_and_a_training_adapter(tmp_path, pipeline_of, images):
    base, file = pipeline_of("flux"), tmp_path / "adapter.safetensors"
    save_adapter(file, pipelines.load(base).transformer)
    samples = {"size": "1024x1024", "prompts": [{"prompt": "a hen", "size": "832x1216"}]}
    model = {"training_adapter": str(file)}
    spec, _ = miniature(pipelines.write_spec(tmp_path, base, images, eval=samples, model_keys=model))

    assert (spec["eval"].get("size"), spec["eval"]["prompts"][0].get("size")) == (None, None)
    assert not spec["model"].get("training_adapter")


def test_the_adapter_of_lora_init_is_checked_and_gives_its_shape(tmp_path, llama, data):
    config = peft.LoraConfig(
        r=5, lora_alpha=7, target_modules=["v_proj"], task_type="CAUSAL_LM", init_lora_weights=False
    )
    peft.get_peft_model(oracle.load(llama), config).save_pretrained(tmp_path / "init")
    spec = jobs.write_spec(tmp_path, llama, data, lora={"init": str(tmp_path / "init")})

    assert miniature(spec)[0]["lora"].items() >= {"rank": 5, "alpha": 7, "targets": ["v_proj"]}.items()
    with pytest.raises(UsageError, match=r"`lora.init`"):
        rehearsed(spec, f"model={full_size.save_model(tmp_path / 'other', 'llama')}")


@pytest.mark.parametrize("is_finished", [False, True])
def test_lora_init_may_be_a_stored_run(tmp_path, monkeypatch, is_finished):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "training/format-1/sft", tmp_path / "stored"))
    earlier = yaml.safe_load(Path("run/config/spec.yaml").read_text())["lora"]
    if is_finished:
        exported(Path("run/checkpoints/step-2"), Path("result"), base="base").rename("run/model")
    lora = miniature(jobs.write_spec(tmp_path, "base", "data/train.jsonl", lora={"init": "run"}))[0]["lora"]

    assert (lora["rank"], lora["alpha"], lora["targets"]) == (earlier["rank"], earlier["alpha"], earlier["targets"])


def test_remote_code_is_shrunk_only_when_trusted(tmp_path, data):
    spec = jobs.write_spec(tmp_path, remote_code.save_model(tmp_path / "base"), data)
    with pytest.raises(UsageError, match=r"set model\.trust_remote_code: true"):
        rehearsed(spec)
    assert miniature(spec, "model.trust_remote_code=true")[0]["model"]["trust_remote_code"]


@pytest.mark.parametrize(
    ("last_row", "lora", "words"),
    [
        ({"prompt": "no answer"}, {}, "rows.jsonl:41: "),
        ({"text": "fine"}, {"targets": "layers.9.mlp.up_proj"}, "no module named layers.9.mlp.up_proj"),
    ],
)
def test_a_fault_of_the_users_reads_as_it_does_in_train(tmp_path, scratch, llama, last_row, lora, words):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [*tiny.rows(40), last_row])
    spec = jobs.write_spec(tmp_path, llama, data, lora=lora)
    with pytest.raises(UsageError, match=words) as in_rehearsal:
        rehearsed(spec)
    assert not list(scratch.glob("zlaunch*"))

    with pytest.raises(UsageError) as in_training:
        jobs.prepared(spec)
    key = in_training.value.key
    assert str(in_rehearsal.value) == (f"{SpecFile(spec).origin(key)}: `{key}`: " if key else "") + str(
        in_training.value
    )


def test_a_model_that_breaks_when_narrowed_is_not_the_users_fault(tmp_path, scratch, data):
    base = remote_code.save_model(tmp_path / "base")
    remote_code.amend_code(base, "BUILT", "assert config.hidden_size == 40")
    amend_config(base, hidden_size=40)
    (base / "model.safetensors").unlink()
    with pytest.raises(ZlaunchError, match="shrinking, and is no fault of yours") as caught:
        rehearsed(jobs.write_spec(tmp_path, base, data, model_keys={"trust_remote_code": True}))

    (kept,) = scratch.glob("zlaunch*")
    assert caught.value.exit_status == 1
    assert str(kept) in str(caught.value)


def _forgets_the_moments(run):
    read = Checkpoint.read
    Checkpoint.read = lambda self, kind, *more, **named: read(self, kind, *more, **named) * (kind != "exp_avg")
    train_rank(run)


def test_a_resume_that_loses_state_fails_and_keeps_only_the_logs(tmp_path, scratch, llama, data):
    with pytest.raises(ZlaunchError, match="failed while resuming: After resuming, the weights of") as caught:
        rehearsed(jobs.write_spec(tmp_path, llama, data, train=ADAM), work=_forgets_the_moments)

    (kept,) = scratch.glob("zlaunch*")
    assert str(kept) in str(caught.value)
    assert (kept / "run/logs/rank-1.log").exists()
    assert not list(kept.rglob("*.safetensors"))


def test_a_custom_task_is_refused(tmp_path, llama, data):
    (tmp_path / "task.py").touch()
    with pytest.raises(UsageError, match=r"spec.yaml:\d+: `task`: your own code builds"):
        rehearse(jobs.write_spec(tmp_path, llama, data, task=f"{tmp_path}/task.py:Custom"))
