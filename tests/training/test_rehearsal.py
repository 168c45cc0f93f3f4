"""A rehearsal takes the settings that count in tokens, epochs and evaluations."""

import io
from functools import partial

from tests.support import jobs
from zlaunch.rehearse import scratch_folder
from zlaunch.rehearse.job import rehearse_job
from zlaunch.spec import SpecFile
from zlaunch.ui.screen import Screen


def test_it_shrinks_them_and_says_what_it_did_not_try(tmp_path, llama, data):
    spec = jobs.write_spec(
        tmp_path, llama, data, data_keys={"eval": 2}, train={"warmup_ratio": 0.9, "epochs": 50},
        checkpoint={"every": "epoch"}, eval={"every": "2 epochs", "patience": 1, "max_new_tokens": 1},
        export={"select": "best"},
    )  # fmt: skip
    with scratch_folder() as folder:
        spec_file = SpecFile(spec, ["train.batch_tokens=65536"])
        rehearse_job(spec_file, folder, Screen(out := io.StringIO()), partial(jobs.fork_ranks, None))

    for words in ("Resumed", "train.batch_tokens=", "train.warmup_ratio=", "export.select", "rehearsal passed"):
        assert words in out.getvalue()
