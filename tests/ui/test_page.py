"""report.html, from run folders that the tests lay out. No ranks."""

import errno
import io
import json
import math
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import pages
from zlaunch.errors import Stopped, UsageError, ZlaunchError
from zlaunch.files import write_json
from zlaunch.job.rewind import rewind
from zlaunch.progress import Progress
from zlaunch.run.completions import Scored, extremes, recorded_completions
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import RunRecords
from zlaunch.ui import charts, report
from zlaunch.ui.measures import headlines
from zlaunch.ui.screen import Screen

HOSTILE = "</pre></title><script>alert(1)</script><img src=x> $\\frac{$ {{ 7 * 7 }} \"'&amp; \x1b\u202e"
AS_SHOWN = HOSTILE.replace("\x1b\u202e", r"\x1b\u202e")


def line(step, **values):
    plain = {"loss": 3 - step % 7 / 10, "learning_rate": 1e-4, "grad_norm": 1.5, "seconds": 0.5, "tokens": 100}
    return {"step": step} | plain | values


@pytest.fixture
def run(tmp_path):
    return laid_out(tmp_path / "run")


def laid_out(path, **spec):
    run = RunFolder(path)
    with run.claimed():
        write_json(run.record, {"steps": 9, "spec": {"task": "sft", "model": {"path": "base"}} | spec})
    return run


def add(run, lines):
    with run.metrics.open("a") as file:
        file.writelines(json.dumps(one) + "\n" for one in lines)


@contextmanager
def reporting(run, **values):
    """Yields the screen's text."""
    out = io.StringIO()
    summary = Summary(run)
    with suppress(ZlaunchError, Stopped), report.LiveReport(run, summary, Screen(out)), summary:
        summary.update(ranks=2, device="cpu", parameters=10, trainable_parameters=5, **values)
        yield out


def reported(run, **values):
    with reporting(run, **values) as out:
        pass
    assert out.getvalue() == ""
    return pages.read(run.path)


def test_each_chart_shows_its_numbers(run):
    steps = np.arange(1, 10)
    columns = {
        "loss": 5 / steps,
        "learning_rate": steps * 1e-5,
        "grad_norm": steps % 4 + 1.0,
        "reward_margin": steps - 4.5,
    }
    further = [{"seconds": step / 4, "peak_memory_bytes": step * 10**9} for step in range(1, 10)]
    further[3]["eval_loss"] = 2.5
    further[8]["eval_loss"] = 1.5
    add(run, (line(at + 1, **further[at], **{k: v[at] for k, v in columns.items()}) for at in range(9)))
    page = reported(run, eval_loss_before=6.0)

    columns |= {"tokens_per_second": 400 / steps, "peak_memory_bytes": steps}
    assert sorted(pages.charts(page)) == sorted(columns)
    for name, values in columns.items():
        assert pages.plotted(page, name)[0] == pytest.approx(steps, abs=0.01)
        assert pages.plotted(page, name)[1] == pytest.approx(values, rel=3e-3)
    assert np.allclose(pages.plotted(page, "loss", "line c1"), [[0, 4, 9], [6, 2.5, 1.5]], atol=0.01)
    assert "Validation loss1.5 from 6" in page.one(id="figures").text
    assert (page.one(id="status").text, page.one(id="step").text) == ("finished", "Step 9 of 9")


def test_users_text_stays_text_and_the_page_asks_for_nothing(tmp_path):
    run = laid_out(tmp_path / "<b>$x$", options={"note": HOSTILE}, model={"path": HOSTILE})
    add(run, (line(step, learning_rates={HOSTILE[:60]: 1e-4, "b": 1e-5}, **{HOSTILE[:60]: step}) for step in (1, 2)))
    RunRecords(run, 0).sample(2, 0, HOSTILE, HOSTILE)
    RunRecords(run, 0).sample(2, 1, HOSTILE, Image.new("RGB", (8, 8)))
    result = dict.fromkeys(("path", "kind", "python"), HOSTILE) | {"tensors": 1, "bytes": 1, "verified": [HOSTILE]}
    with mpl.rc_context({"text.usetex": True}), reporting(run, results=[result]) as out:
        raise ZlaunchError(f"{HOSTILE}\udc80")
    page = pages.read(run.path)

    assert out.getvalue() == ""
    assert page.one("h1").text == "<b>$x$"
    assert page.one(id="error").one("pre").text == rf"{AS_SHOWN}\udc80"
    assert [node.text for node in page.all(class_="prompt") + page.all("p", class_="answer")] == [AS_SHOWN] * 3
    assert page.one(id="verified").text.count(AS_SHOWN) == 4
    assert "<script>alert(1)" in page.one(id="spec").text
    assert [key.text for key in page.one(data_chart="learning_rate").all("span", class_="key")] == [
        HOSTILE[:60].strip(),
        "b",
    ]
    assert HOSTILE[:60] in pages.charts(page)
    assert (page.all("script"), len(page.all("img"))) == ([], 1)
    addresses = [value for node in page.all() for name, value in node.attributes.items() if re.search("src|href", name)]
    assert {address for address in addresses if not address.startswith(("data:", "#"))} == {"samples/step-2/1.png"}
    assert not re.search(r"@import|url\((?!#)|https?:", run.report.read_text())
    ids = [node.attributes["id"] for node in page.all() if "id" in node.attributes and node.tag != "path"]
    assert len(ids) == len(set(ids))


def test_nan_skipped_steps_and_lines_that_are_torn_or_foreign(run):
    add(run, [line(1), line(2, loss=None, grad_norm=None, skipped=True), [], {"step": "3"}, {"epoch": 1}])
    with run.metrics.open("ab") as file:
        file.write(b'\r\n\xff\x00\n{"step": 3, "loss": 1e999, "seconds": 0, "tokens": 1, "note": "text"}\r\n')
        file.write(json.dumps(line(4, grad_norm=10**400)).encode() + b'\n{"step": 5, "loss": 1')
    page = reported(run)

    assert np.allclose(pages.plotted(page, "loss"), [[1, 4], [2.9, 2.6]], atol=0.01)
    assert page.one(id="skipped").text.startswith("1 step overflowed and was skipped: 2.")
    assert len(page.one(data_chart="grad_norm").one(class_="mark").all("use")) == 1
    assert page.one(id="step").text == "Step 4 of 9"
    assert "peak_memory_bytes" not in pages.charts(page)  # older runs have none


@pytest.mark.parametrize("lines", [[], [line(1, loss=None, grad_norm=None, skipped=True)], [line(1, loss=0.0)]])
def test_next_to_nothing(run, lines):
    add(run, lines)
    page = reported(run)

    assert page.one(id="step").text == ("Step 1 of 9" if lines else "No steps yet")
    assert "saved no result" in page.one(id="verified").text


def test_a_long_run_keeps_its_spikes_in_a_small_page(run):
    spikes = {7: {"loss": 9.0}, 61_234: {"loss": 0.5, "grad_norm": 4e5}}
    add(run, (line(step, **spikes.get(step, {})) for step in range(1, 100_001)))
    page = reported(run)

    steps, losses = pages.plotted(page, "loss", "range c0")
    assert (losses.max(), losses.min()) == pytest.approx((9, 0.5), abs=0.01)
    assert steps[losses.argmin()] == pytest.approx(61_234, abs=256)
    assert pages.plotted(page, "grad_norm", "range c0")[1].max() == pytest.approx(4e5, rel=0.01)
    assert np.median(pages.plotted(page, "loss")[1]) == pytest.approx(2.7, abs=0.01)
    assert pages.plotted(page, "grad_norm")[1].max() < 3
    assert "A point stands for 256 steps" in page.one(id="charts").text
    assert run.report.stat().st_size < 300_000


@given(st.lists(st.tuples(st.integers(1, 5000), st.floats(-1e6, 1e6)), min_size=1), st.integers(1, 9))
def test_a_series_equals_its_points_grouped_afresh(points, at_once):
    series = charts.Series()
    for start in range(0, len(points), at_once):
        series.add(np.array(points[start : start + at_once]))
    groups = {}
    for step, value in sorted(points):
        groups.setdefault((step - 1) // series.width, []).append(value)

    curve = series.curve()
    assert (curve.low.tolist(), curve.high.tolist()) == tuple(list(map(end, groups.values())) for end in (min, max))
    assert curve.mean == pytest.approx([np.mean(group) for group in groups.values()], abs=1e-6)


def test_of_many_images_it_shows_thumbnails_and_says_what_it_left_out(run):
    records = RunRecords(run, 0)
    for step in range(50):
        for number in range(17):
            size = (600, 300) if step == 49 else (8, 8)
            records.sample(step, number, f"prompt {number}", Image.new("RGB", size, (5 * step, 10 * number, 0)))
    (run.sample_folder(8) / "1.png").write_bytes(b"torn")
    page = reported(run)

    rows = page.one(id="samples").all("article")
    assert [row.one("h3").text for row in rows] == [f"prompt {number}" for number in range(16)]
    steps = [int(figure.attributes["data-step"]) for figure in rows[3].all("figure")]
    assert steps == [0, 8, 16, 24, 32, 40, 48, 49]
    shown = pages.images(rows[3])
    assert np.allclose([image.getpixel((0, 0)) for image in shown], [(5 * step, 30, 0) for step in steps], atol=3)
    assert shown[-1].size == (256, 128)
    assert "can't be read" in rows[1].one(data_step="8").text
    assert "8 of 50 sampled steps, and the first 16 prompts" in page.text


def until(run, is_ready):
    deadline = time.monotonic() + 60
    while not (run.report.exists() and is_ready(page := pages.read(run.path))):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return page


@pytest.fixture
def hurried(monkeypatch):
    for name in ("POLL_SECONDS", "REFRESH_SECONDS", "REST"):
        monkeypatch.setattr(report, name, 0.02)


def test_it_follows_a_run_even_back_to_a_checkpoint_and_reloads_only_meanwhile(run, hurried):
    with reporting(run):
        assert until(run, bool).all("meta", http_equiv="refresh")
        add(run, map(line, range(1, 6)))
        until(run, lambda page: page.one(id="step").text == "Step 5 of 9")
        run.metrics.unlink()
        add(run, (line(step, loss=step) for step in range(1, 8)))
        page = until(run, lambda page: page.one(id="step").text == "Step 7 of 9")
        assert (page.one(id="status").text, pages.plotted(page, "loss")[1].round(1).tolist()) == (
            "running",
            [*range(1, 8)],
        )
    assert not pages.read(run.path).all("meta", http_equiv="refresh")


def test_a_stop_does_not_wait_for_slow_charts(run, hurried, monkeypatch):
    release = threading.Event()
    add(run, [line(1)])
    with reporting(run):
        until(run, pages.charts)
        monkeypatch.setattr(charts, "charts", lambda *_: release.wait(60) and [])
        raise Stopped(2)
    page = pages.read(run.path)
    release.set()

    assert (page.one(id="status").text, pages.charts(page)[0]) == ("stopped", "loss")
    assert "Stopped by SIGINT" in page.one(id="error").text


def test_a_full_disk_costs_one_note_and_leaves_the_last_page_whole(run, hurried, monkeypatch):
    reported(run)
    before = run.report.read_bytes()
    write = Path.write_text

    def write_half(path, text, *arguments):
        write(path, text[: len(text) // 2] if "report" in path.name else text, *arguments)
        if "report" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_half)
    with reporting(run) as out:
        time.sleep(0.3)

    assert out.getvalue().count("No space left") == 1
    assert json.loads(run.summary.read_text())["status"] == "finished"
    assert [path.read_bytes() for path in run.path.glob("report*")] == [before]


def test_a_scripts_own_report_is_left_alone(run):
    run.report.write_text("mine")
    with reporting(run) as out:
        pass

    assert run.report.read_text() == "mine"
    assert "is not zlaunch's" in out.getvalue()


def test_a_refused_command_leaves_the_stored_report(run):
    reported(run)
    before = run.report.read_bytes()
    summary = Summary(run)
    with pytest.raises(UsageError), report.LiveReport(run, summary, Screen(io.StringIO())), summary:
        summary.update(ranks=2)  # as far as a script comes before its `prepare` refuses
        raise UsageError("It began from other models.")

    assert run.report.read_bytes() == before


def test_a_spec_error_imports_nothing_for_the_report():
    code = "import sys, zlaunch.job.context; print({'matplotlib', 'numpy', 'jinja2', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "set()\n"


def test_held_out_prompts_leave_out_the_lines_that_they_share(run):
    rows = [{"prompt": f"Be brief.\nWhat is {word}?\n", "expected": word, "generated": ""} for word in ("up", "down")]
    write_json(run.answers("before"), {"step": 0, "rows": rows})

    shown = [node.verbatim for node in reported(run).one(id="held-out").all("pre")]
    assert shown == ["...What is up?", "...What is down?"]


def test_a_run_with_rewards_leads_with_them_and_shows_its_extremes(tmp_path):
    run = laid_out(tmp_path / "run", task="grpo")
    steps = np.arange(1, 10)
    columns = {
        "reward": steps / 10,
        "rewards/Odd_1": steps % 2,
        "no_signal": 1 / steps,
        "completion_length": 20 - steps,
    }
    lines = [line(int(step), **{name: float(values[step - 1]) for name, values in columns.items()}) for step in steps]
    lines[-1] |= {"eval_loss": -0.8, "eval_reward": 0.8, "eval_rewards/Odd_1": 1, "eval_no_signal": 0.5}
    add(run, lines)
    totals = [2, math.nan, -1, 5, 0, 1]
    scored = [
        Scored(f"rows:{total}", HOSTILE, f"{HOSTILE}\udc80", total, {HOSTILE: 7}, {"x": HOSTILE}) for total in totals
    ]
    for step in range(1, 10):
        RunRecords(run, 0).completions(step, 9, extremes(scored))
    with run.completions.open("a") as file:
        file.write('{"step": 10, "compl')
    page = reported(run, eval_loss_before=-0.1, eval_reward_before=0.1)

    assert pages.charts(page)[:5] == [*columns, "loss"]
    assert page.one(data_chart="rewards/Odd_1").one("h3").text == "Reward: Odd_1"
    assert page.one(data_chart="no_signal").one("h3").text == "Groups with no signal, %"
    assert pages.plotted(page, "no_signal")[1] == pytest.approx(100 / steps, rel=3e-3)
    assert np.allclose(pages.plotted(page, "reward", "line c1"), [[0, 9], [0.1, 0.8]], atol=0.01)
    assert page.one(id="figures").text.startswith("Reward0.9 at step 9 Validation reward0.8 from 0.1 Time")
    latest, *earlier = page.one(id="completions").all("details")
    assert [one.attributes["data-step"] for one in (latest, *earlier)] == ["9", "7", "5", "3", "1"]
    assert [one.text for one in latest.all("h3")] == [f"Reward {total} rows:{total}" for total in (5, 2, -1, 0)]
    assert [one.text for one in latest.all(class_="answer")] == [rf"{AS_SHOWN}\udc80"] * 4
    assert not page.all("script")


@pytest.mark.parametrize(
    ("measures", "names"),
    [
        ({"loss": 2, "kl": 2, "cross_entropy": 3, "agreement": 1}, ["loss", "cross-entropy", "agreement"]),
        ({"loss": 2, "kl": 1, "agreement": 1}, ["loss", "KL", "agreement"]),
        (
            {"loss": 2, "reward": -2, "rewards/a_reward": -1, "rewards/length": -1},
            ["reward", "a reward", "length reward"],
        ),
    ],
)
def test_the_first_figures_say_each_thing_once_and_by_its_name(measures, names):
    assert list(headlines({f"eval_{name}": value for name, value in measures.items()}).values()) == names


def test_the_record_of_completions_is_bounded_and_rewinds(run):
    scored = [Scored("rows:1", "?" * 10**5, f"{'a' * 10**5}the end", total, {}, {}) for total in range(8)]
    for step in range(1, 1001):
        RunRecords(run, 0).completions(step, 1000, extremes(scored))
    recorded = recorded_completions(run.completions)
    assert list(recorded) == [1, *range(10, 1001, 10)]
    assert recorded[10][0].completion.endswith("the end")
    assert run.completions.stat().st_size < 2_500_000
    rewind(run, SimpleNamespace(step=25), Progress(), is_restart=False)
    assert list(recorded_completions(run.completions)) == [1, 10, 20]


def test_a_speed_goes_by_the_name_of_its_unit(run):
    add(run, [{"step": 1, "loss": 1, "seconds": 2, "images": 4}])
    write_json(run.job, {"unit_name": "clips"})
    assert reported(run).one(data_chart="images_per_second").one("h3").text == "Clips per second"
