"""Reward functions in their process: how they are called, and what is said when they fail. No ranks."""

import math
import os
import signal
import textwrap
from contextlib import closing

import psutil
import pytest

from tests.support import launchers
from tests.support.sweeps import sweep
from zlaunch.rewards.functions import Call
from zlaunch.rewards.process import Failure, RewardProcess

CALL = Call("Q", ["a", "bcd"], [[1], [2, 3, 4]], {"gold": 5, "scale": 100}, {"global_step": 7}, seed=1)
PATIENCE = 60


@pytest.fixture
def scored(tmp_path):
    """Gives each call to each of the functions in `code`. One may be a name, or a name with its options."""

    def score(code, *functions, calls=(CALL,), timeout=PATIENCE):
        (tmp_path / "mine.py").write_text(textwrap.dedent(code))
        entries = [(one, {}) if isinstance(one, str) else one for one in functions]
        named = [(name if ":" in name else f"{tmp_path}/mine.py:{name}", options) for name, options in entries]
        with closing(RewardProcess(named, os.environ)) as process:
            process.wait(math.inf, PATIENCE, "patience")
            process.submit([(number, call) for number in range(len(named)) for call in calls])
            return process.wait(math.inf, timeout, "the.limit")

    return score


def test_every_form_of_function_works(scored, tmp_path):
    (tmp_path / "helper.py").write_text("THREE = 3")
    code = """
        import asyncio, functools, multiprocessing, signal
        from concurrent.futures import ProcessPoolExecutor
        from helper import THREE

        def plain(completions, gold, prompts):
            prompts.clear()
            return [len(text) + one for text, one in zip(completions, gold)]

        def keywords(**given):
            given["log_metric"]("seen", 2)
            given["log_extra"]("prompt", given["prompts"])
            return [given["trainer_state"].global_step, None]

        def with_options(completion_ids, scale, **_):
            return (len(ids) * scale for ids in completion_ids)

        def factory(scale=1):
            return lambda completions, **_: (scale, True)

        class Counting:
            def __init__(self, start):
                self.count = start

            def __call__(self, completions, **_):
                self.count += 1
                return [self.count] * 2

        counter = Counting(0)
        bound = functools.partial(lambda completions, value, **_: [value] * 2, value=THREE)

        async def awaited(completions, **_):
            await asyncio.sleep(0)
            return [1, 2]

        def hiding(**given):
            return awaited(**given)

        def own_loop(**given):
            return asyncio.run(awaited(**given))

        def old_loop(**given):
            return asyncio.get_event_loop().run_until_complete(awaited(**given))

        def alarmed(completions):
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                signal.pause()
            except ZeroDivisionError:
                return [0, 1]

        def size(text):
            return len(text)

        def pooled(completions):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return list(pool.map(size, completions))
    """
    expected = [
        ("plain", [6, 8]),
        ("keywords", [7, None]),
        (("with_options", {"scale": 2}), [2, 6]),
        (("factory", {"scale": 4}), [4, 1]),
        (("Counting", {"start": 10}), [11, 11]),
        ("counter", [1, 1]),
        ("counter.__call__", [2, 2]),
        ("bound", [3, 3]),
        *((name, [1, 2]) for name in ("hiding", "own_loop", "old_loop")),
        ("alarmed", [0, 1]),
        ("pooled", [1, 3]),
        ("awaited", [1, 2]),
    ]
    results = scored(code, *(function for function, _ in expected))
    assert [rewards for rewards, _, _ in results] == [rewards for _, rewards in expected]
    assert results[1][1:] == [[["seen", 2]], {"prompt": ["Q", "Q"]}]


def test_async_calls_run_at_once_and_on_one_loop(scored):
    code = """
        import asyncio
        all_three = asyncio.Barrier(3)

        class Judge:
            async def __call__(self, completions, **_):
                await all_three.wait()
                return [1, 2]
    """
    assert [rewards for rewards, _, _ in scored(code, "Judge", calls=[CALL] * 3, timeout=5)] == [[1, 2]] * 3


def test_draws_go_by_the_seed_of_the_call(scored):
    code = """
        import random, numpy
        def drawn(completions):
            return numpy.array([random.random(), numpy.random.rand()], numpy.float32)
    """
    first, other, again = (one[0] for one in scored(code, "drawn", calls=[CALL, CALL._replace(seed=2), CALL]))
    assert first == again
    assert not set(first) & set(other)


@pytest.mark.parametrize("module", [sweep("trl.rewards")])
def test_the_rewards_of_trl_and_tensors_work(scored, module):
    code = """
        import torch
        whole = lambda completions: torch.tensor([0.5, 2], dtype=torch.bfloat16, requires_grad=True)
        each = lambda completions: [torch.tensor(0.5), torch.tensor([2])]
    """
    call = CALL._replace(prompt=[{"role": "user", "content": "Q"}], completions=["<think>a</think>b", "b"])
    overlong = (f"{module}:get_soft_overlong_punishment", {"max_completion_len": 4, "soft_punish_cache": 2})
    results = scored(code, "whole", "each", f"{module}:think_format_reward", overlong, calls=[call])
    assert [rewards for rewards, _, _ in results] == [[0.5, 2], [0.5, 2], [1, 0], [0, -0.5]]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return {}['key']", ["raised an error", 'mine.py", line 5, in score', "KeyError: 'key'"]),
        ("sys.exit(0)", ["line 5, in score", "SystemExit"]),
        ("os._exit(0)", ["crashed: its process exited with status 0"]),
        ("ctypes.string_at(0)", ["crashed", "Segmentation fault", "line 5 in score"]),
        ("return [9**9**len('123456789')]", ["did not return within 1 s (the.limit)", "line 5 in score"]),
        ("return [1, float('nan')]", ["returned NaN for completion 2", "return None"]),
        ("return [-float('inf'), 1]", ["returned -inf for completion 1"]),
        ("return [1, '1']", ["returned '1' for completion 2, which is no number"]),
        ("return [1]", ["returned a list of 1 for 2 completions"]),
        ("pass", ["returned None, and must return a list"]),
        sweep("return [10**400, 1]", ["not finite"]),
        sweep("return [1e30, 1]", ["too large"]),
        sweep("return {0: 1, 1: 1}", ["must return a list"]),
        sweep("re.match('(a+)+$', 'a' * 99 + 'b')", ["did not return", "line 5 in score"]),
        sweep("input()", ["EOFError"]),
    ],
)
def test_a_failure_names_its_call_and_its_line(scored, body, words):
    code = f"import ctypes, os, re, sys\ndef score(completions, gold):\n if not gold[0]:\n  return [0, 0]\n {body}"
    fine = CALL._replace(columns={"gold": 0})
    with pytest.raises(Failure) as failure:
        scored(code, "score", calls=[fine, CALL, fine], timeout=1 if "did not" in words[0] else PATIENCE)
    assert failure.value.number == 1
    assert all(one in str(failure.value) for one in words), failure.value
    assert "/zlaunch/" not in str(failure.value)


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("def scores(completions): ...", {}, "mine.py has scores"),
        ("import absent_package", {}, "No module named 'absent_package'"),
        ("def score(completions, **_): ...", {"scael": 1}, "has no parameter `scael`"),
        ("def score(completion, answer): ...", {}, "has no parameter `completions`. A reward takes that list"),
        sweep("def score(:", {}, "SyntaxError"),
        sweep("score = 3", {}, "is 3, and no function"),
    ],
)
def test_a_function_that_can_not_be_used_is_refused(scored, code, options, message):
    with pytest.raises(Failure, match=message):
        scored(code, ("score", options))


def test_it_outlives_a_stop_signal_and_leaves_no_process_behind(scored):
    code = """
        import os, signal, subprocess
        def score(completions):
            os.kill(os.getpid(), signal.SIGTERM)
            ended, left = (subprocess.Popen(["sleep", "600"]) for _ in range(2))
            ended.terminate()
            return [ended.wait(), left.pid]
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # as in a rank
    try:
        [[(status, pid), _, _]] = scored(code, "score")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    assert status == -signal.SIGTERM
    assert not launchers.survivors([process for process in psutil.process_iter() if process.pid == pid], 5)
