"""`zlaunch.train`, as a script or a notebook calls it."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

import zlaunch
from tests.support import jobs
from zlaunch.job import from_python
from zlaunch.spec import SpecFile


def test_a_dict_trains_and_an_error_of_the_launcher_is_raised(tmp_path, llama, data, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = {"task": "sft", "model": llama, "data": data, "launch": {"processes": 1, "device": "cpu"}}
    spec["train"] = {"epochs": 3, "schedule": "constant"}

    summary = zlaunch.train(spec, output="-1e3", train={"steps": np.int64(2), "learning_rate": 3e-5})

    job = jobs.Job(tmp_path / "-1e3")
    assert summary == job.summary
    assert (summary["status"], job.column("learning_rate")) == ("finished", [3e-5, 3e-5])
    assert "step 2/2" in capsys.readouterr().out
    with pytest.raises(zlaunch.ZlaunchError, match=r"^spec: `output`: \. holds files that zlaunch did not write"):
        zlaunch.train(spec | {"output": "."})


def test_overrides_change_only_what_they_name_and_text_stays_text(tmp_path, llama, data, monkeypatch):
    commands = []
    monkeypatch.setattr(from_python, "_follow", lambda command, _: commands.append(command))
    path = jobs.write_spec(tmp_path, llama, data, lora={"rank": 3})
    prompts = ["yes", "1e3", "a: b # c\n\x85\u2028 é 🦊", "~"]

    zlaunch.train(path, restart=True, lora={}, eval={"prompts": tuple(prompts)}, **{"train.seed": 7})
    zlaunch.train(path, lora=None, data={"columns": {"a.b": "prompt"}}, model=Path(llama))

    first, second = (SpecFile(path, command[command.index(str(path)) + 1 :]).spec for command in commands)
    assert (first.lora.rank, first.eval.prompts, first.train.seed, first.train.optimizer) == (3, prompts, 7, "sgd")
    assert (second.lora, second.data.columns, second.data.shuffle) == (None, {"a.b": "prompt"}, False)
    assert ["--restart" in command for command in commands] == [True, False]
    with pytest.raises(zlaunch.ZlaunchError, match=r"^spec: `train\.lr` is not a key\. Did you mean"):
        zlaunch.train(yaml.safe_load(path.read_text()) | {"train": {"lr": 1}})


@pytest.mark.sweep
def test_an_interrupted_call_leaves_a_checkpoint(tmp_path, llama, data):
    job = jobs.Job(tmp_path / "run")

    def interrupt():
        while not (job.output / "metrics.jsonl").exists():
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        zlaunch.train(jobs.write_spec(tmp_path, llama, data, ranks=1), train={"steps": 100_000})

    assert job.summary["status"] == "stopped"
    assert len(list(job.output.glob("checkpoints/step-*"))) == 1
