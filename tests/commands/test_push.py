"""`zlaunch push` and a spec's `hub`, against a stand-in for the hub."""

import json
import shlex
import shutil
from functools import partial

import pytest
import torch
from huggingface_hub import constants
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.models.test_download import use_hub
from tests.support import jobs, launchers
from tests.support.hub import READER, WRITER, Repository, serving
from zlaunch.job import push

TOKENS = torch.tensor([[1, 40, 50, 60]])


def point_at(address, home, patch=setattr):
    use_hub(address, home, patch)
    patch(constants, "HF_HUB_DISABLE_XET", True)
    patch(push, "RETRY_SECONDS", (0, 0))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving() as hub:
        point_at(hub.address, tmp_path / "home", monkeypatch.setattr)
        monkeypatch.setenv("HF_TOKEN", WRITER)

        def zlaunch(*arguments, token=WRITER):
            setup = partial(point_at, hub.address, tmp_path / "home")
            return launchers.zlaunch(*arguments, setup=setup, env={"HF_TOKEN": token}, cwd=tmp_path)

        hub.zlaunch = zlaunch
        yield hub


@pytest.fixture(scope="module")
def run(tmp_path_factory, llama, data):
    folder = tmp_path_factory.mktemp("pushed")
    return jobs.forked(jobs.write_spec(folder, llama, data, ranks=1, lora={}, export={"merge": True})).output


def logits(model):
    return model(TOKENS).logits.detach()


def test_a_run_is_uploaded_privately_in_one_commit_through_faults_and_loads_from_there(hub, run, llama):
    hub.faults = {"create": [502], "commit": [503, "hang up"]}

    done = hub.zlaunch("push", run, "mine")

    assert (done.returncode, done.stderr) == (0, "")
    assert f"to {hub.address}/me/mine" in done.stdout
    assert done.stdout.count("Trying again") == 3
    repository = hub.repositories["me/mine"]
    assert (repository.private, repository.commits, hub.requests.count("/storage/")) == (True, 1, 1)
    assert repository.files.keys() == {path.name for path in (run / "model").iterdir()}
    assert repository.files["README.md"] == (run / "model/README.md").read_bytes()
    assert [name for name, content in repository.files.items() if str(llama.parent).encode() in content] == []
    uploaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), "me/mine")
    torch.testing.assert_close(logits(uploaded), logits(AutoModelForCausalLM.from_pretrained(run / "merged")))


def test_an_earlier_results_weights_do_not_load_with_the_new_ones(hub, run):
    others = {"notes.md": b"mine", "v1/adapter_model.safetensors": b"kept", "LICENSE": b"kept"}
    earlier = {path.name: path.read_bytes() for path in (run / "model").iterdir()}
    hub.repositories["me/mine"] = Repository(True, earlier | others | {"model-00001-of-00002.safetensors": b"old"})

    done = hub.zlaunch("push", run / "merged", "me/mine")

    assert "adapter_config.json" in done.stdout
    assert hub.repositories["me/mine"].files.keys() == {*others, *(path.name for path in (run / "merged").iterdir())}
    uploaded, saved = map(AutoModelForCausalLM.from_pretrained, ("me/mine", run / "merged"))
    assert torch.equal(logits(uploaded), logits(saved))


def test_only_the_flag_publishes(hub, run):
    hub.repositories["me/open"] = Repository(private=False)

    refused = hub.zlaunch("push", run, "me/open")

    assert (refused.returncode, hub.repositories["me/open"].files) == (2, {})
    assert "me/open is public" in refused.stderr
    assert hub.zlaunch("push", run, "me/new", "--public").returncode == 0
    assert not hub.repositories["me/new"].private


def test_a_damaged_result_a_checkpoint_and_a_trainers_folder_are_refused(hub, run, tmp_path):
    damaged = shutil.copytree(run / "merged", tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes((damaged / "model.safetensors").read_bytes()[:-100])
    (shutil.copytree(run / "merged", tmp_path / "trainer") / "training_args.bin").write_text(WRITER)

    assert "damaged is not sound" in hub.zlaunch("push", "damaged", "me/mine").stderr
    assert "zlaunch export" in hub.zlaunch("push", run / "checkpoints/step-2", "me/mine").stderr
    advice = hub.zlaunch("push", "trainer", "me/mine").stderr.splitlines()[-1]
    assert hub.requests == []
    _, *export = shlex.split(advice)
    assert hub.zlaunch(*export).returncode == hub.zlaunch("push", export[-1], "me/mine").returncode == 0
    assert "training_args.bin" not in hub.repositories["me/mine"].files


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", "me/mine", "needs a token with write access: set HF_TOKEN"),
        ("hf_expired", "me/mine", "does not accept your token"),
        (READER, "me/mine", "Check that your token may write to me/mine"),
        (WRITER, "me/open", "me/open is public"),
        (WRITER, "https://huggingface.co/me/mine", "Write it as owner/name"),
    ],
)
def test_what_would_stop_the_upload_is_found_before_training(hub, tmp_path, llama, data, token, repo, message):
    hub.repositories |= {"me/mine": Repository(private=True), "me/open": Repository(private=False)}

    done = hub.zlaunch("train", jobs.write_spec(tmp_path, llama, data, hub={"repo": repo}), token=token)

    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "run").exists()


def test_a_failed_upload_leaves_a_finished_run_and_the_same_command_uploads_it_once(hub, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, hub={"repo": "me/mine"})
    job = jobs.Job(tmp_path / "run")
    hub.faults = {"create": [503], "commit": [500] * 3}

    failed = hub.zlaunch("train", spec)

    assert (failed.returncode, job.summary["status"], hub.repositories["me/mine"].files) == (0, "finished", {})
    assert "The upload will be tried when the run ends." in failed.stdout
    assert "status 500" in job.summary["hub"]["error"]
    assert failed.stdout.splitlines()[-1].strip() == f"zlaunch push {job.output} me/mine"

    assert hub.zlaunch("train", spec).returncode == hub.zlaunch("train", spec).returncode == 0

    assert job.summary["hub"] == {"repo": "me/mine", "url": f"{hub.address}/me/mine"}
    assert json.loads(hub.repositories["me/mine"].files["config.json"])["model_type"] == "llama"
    assert hub.repositories["me/mine"].commits == 1
    written = [path.read_bytes() for path in job.output.rglob("*") if path.is_file()]
    assert not any(WRITER.encode() in content for content in written)
