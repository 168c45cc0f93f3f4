"""The ratios of `doctor --full` and of the benchmarks compare like with like, and say so when they don't."""

import json
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from tests.support import doctor
from tests.support.launchers import survivors
from tests.support.sweeps import sweep
from zlaunch.doctor import against_trl, contenders, host_time, rank, stock, stock_flux
from zlaunch.doctor.contenders import FASTEST_TRL, TRL, Contender, Timing, measure
from zlaunch.doctor.jobs import WARM_UP_STEPS
from zlaunch.errors import ZlaunchError
from zlaunch.zero.engine import Engine

DELAY = 0.3


def _with_a_slow_engine(run):
    step = Engine.step
    Engine.step = lambda *arguments: (time.sleep(DELAY), step(*arguments))[1]
    rank.main(run)


@pytest.mark.parametrize("name", ["lora", sweep("full"), sweep("flux")])
def test_both_loops_do_the_same_work_and_each_is_charged_its_own_time(tmp_path, monkeypatch, name):
    monkeypatch.setattr(stock_flux, "BLOCKS", dict.fromkeys(stock_flux.BLOCKS, 2))
    job = doctor.thin_job(tmp_path, name)
    doctor.train(job, _with_a_slow_engine)

    assert [figure.holds for figure in host_time.differences(job)] == [True, True]
    assert host_time.compare(job, "seconds").zlaunch >= DELAY
    assert min(host_time.compare(job, "cpu_seconds")) > 0


def test_a_loop_that_trains_otherwise_fails_the_comparison(tmp_path):
    job = replace(doctor.thin_job(tmp_path, "one-rank"), keys=(("train.learning_rate", 2e-3),))
    doctor.train(job)

    assert host_time.host_time(job).verdict == "FAIL"


def _with_a_broken_plain_loop(run):
    stock.data_parallel_steps = lambda *_: 1 / 0
    rank.main(run)


@pytest.mark.sweep
def test_an_error_of_the_plain_loop_ends_the_job_and_is_named(tmp_path):
    with pytest.raises(ZlaunchError, match="The plain loop failed: ZeroDivisionError"):
        doctor.train(doctor.thin_job(tmp_path, "lora"), _with_a_broken_plain_loop)


@pytest.mark.parametrize(("slowest", "verdict"), [(2.6, "ok"), (3.0, "note")])
def test_host_time_goes_by_the_slowest_rank_and_the_steady_steps(tmp_path, slowest, verdict):
    job = doctor.thin_job(tmp_path, "lora")
    line = {"loss": 7.0, "grad_norm": 2.0}
    job.run.path.mkdir(parents=True)
    job.run.metrics.write_text(f"{json.dumps(line)}\n" * job.steps)
    for number, seconds in enumerate([1.0, slowest]):
        ours = [{"seconds": one} for one in (*[99.0] * WARM_UP_STEPS, seconds, 0.0)]
        job.usage_file(number).write_text(json.dumps({"zlaunch": ours, "plain": [line | {"seconds": 2.0}] * job.steps}))

    result = host_time.host_time(job)
    assert result.verdict == verdict
    assert f"{slowest / 2:.2f} x the plain loop's" in result.text


def test_a_peer_with_another_loss_gets_no_ratio():
    ours = Timing(whole=10, outside=4, first_step=1, steady_step=0.5, peak_bytes=1, mean_loss=2.0)
    theirs = ours._replace(whole=25, steady_step=2)

    assert "2.50 x as fast in all, and 4.00 x in a steady step" in against_trl.against(TRL, ours, theirs).text
    for loss in (2.1, float("nan")):
        assert "did other work" in against_trl.against(TRL, ours, theirs._replace(mean_loss=loss)).text


def test_the_tuned_peer_keeps_its_freed_memory_as_zlaunchs_ranks_do():
    """Under the settings that ranks only start with, it would fault its activations in again at every step."""
    program = "import psutil\nrss = lambda: psutil.Process().memory_info().rss\nbefore = rss()\n"
    program += "blocks = [b'x' * (20 << 20) for _ in range(10)]\ndel blocks\nprint(rss() - before)"
    variables = contenders._environment(FASTEST_TRL, "cpu", 2)

    assert int(subprocess.check_output([sys.executable, "-c", program], env=variables, timeout=60)) > 190 << 20


def _stand_in(folder, program):
    """A checkout whose `python -m zlaunch train` runs that program, in the run's folder."""
    (folder / "zlaunch").mkdir()
    (folder / "zlaunch/__init__.py").touch()
    (folder / "zlaunch/__main__.py").write_text(program)
    return Contender("A stand-in", checkout=folder)


SPEC = {"launch": {"processes": 1, "device": "cpu"}}


def test_a_command_is_split_into_its_steps_and_the_rest(tmp_path):
    lines = "".join(json.dumps({"seconds": seconds, "loss": 2.0}) + "\n" for seconds in (0.008, 0.004, 0.001, 0.003))
    timing = measure(_stand_in(tmp_path, f"open('output/metrics.jsonl', 'w').write({lines!r})"), SPEC, tmp_path / "run")

    assert timing.whole - timing.outside == pytest.approx(0.016)
    assert (timing.first_step, timing.steady_step, timing.mean_loss) == pytest.approx((0.008, 0.002, 2.0))


def test_a_command_that_hangs_is_ended_with_its_ranks(tmp_path):
    program = "import subprocess as s\nrank = s.Popen(['sleep', '60'], start_new_session=True)\n"
    program += "print(rank.pid, flush=True)\nrank.wait()"
    with pytest.raises(ZlaunchError, match="took over 1 s") as raised:
        measure(_stand_in(tmp_path, program), SPEC, tmp_path / "run", timeout=1)

    pid = int(str(raised.value).splitlines()[-1])
    assert survivors([one for one in psutil.process_iter() if one.pid == pid], 5) == []
