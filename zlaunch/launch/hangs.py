"""Tells a hang from other failures, and says who was behind."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from zlaunch.errors import some_of
from zlaunch.launch.deaths import Died
from zlaunch.launch.endings import Ending
from zlaunch.launch.idleness import Stall, spin_limit
from zlaunch.run_folder import RunFolder

MOST_PLACES_SHOWN = 6
_WAITING = ("timed out", "waiting")


def hang(
    run: RunFolder, endings: list[Ending], stall: Stall, timeout: int | None, name: Callable[[int], str]
) -> Died | None:
    """`name` gives a rank's number, with its node where there are several."""
    states = {ending.state for ending in endings}
    if "failed" in states or not (stall or "timed out" in states):
        return None
    waiting = [ending for ending in endings if ending.state in _WAITING]
    behind = [ending for ending in endings if ending.state in ("busy", "suspended")]
    # With nobody else to wait for, the ranks waited for one that had left.
    behind = behind or [ending for ending in endings if ending.state == "finished"]
    limit = f"{timeout:,} s (launch.timeout)" if timeout else "too long"
    fix = "If that is slow work and no fault, raise launch.timeout."
    if stall == "spinning" and timeout and not (waiting and behind):
        what = f"the ranks were busy, but made no progress for {spin_limit(timeout):,} s (set by launch.timeout)"
    elif not waiting:
        what = f"no rank did any work for {limit}"
    elif behind:
        what = f"{_ranks(behind, name)} {'was' if len(behind) == 1 else 'were'} behind, and the rest waited for {limit}"
        fix = f"Every rank must make the same calls. {fix}"
    elif len({ending.place for ending in waiting}) > 1:
        what = f"all ranks waited for {limit}, in different calls"
        fix = "Every rank must make the same collective calls, in the same order."
    else:
        what = f"all ranks waited for {limit}, in the same call"
        fix = "Check that they give it the same arguments, and the links (`zlaunch doctor` tries one machine's)."
    if "suspended" in states:
        fix = "Find what suspended it: SIGSTOP, a debugger or a scheduler."
    places = list(_places([*behind, *waiting], name))[:MOST_PLACES_SHOWN]
    return Died(
        "\n".join([f"The job hung{_when(run)}: {what}.", *places, f"{fix} All stacks are in {run.logs}/rank-*.log."])
    )


def _places(endings: list[Ending], name: Callable[[int], str]) -> Iterator[str]:
    alike = defaultdict(list)
    for ending in endings:
        alike["waiting" if ending.state in _WAITING else ending.state, ending.place].append(ending)
    for (state, place), those in alike.items():
        where = f"at {place}" if place else "at an unknown place: it did not answer, as when a disk or a driver hangs"
        did = {
            "finished": "had ended",
            "waiting": f"waited {where}",
            "busy": f"stood {where}",
            "suspended": f"had been suspended {where}",
        }[state]
        yield f"  {_ranks(those, name)} {did}"


def _ranks(endings: list[Ending], name: Callable[[int], str]) -> str:
    return f"rank{'s' * (len(endings) > 1)} {some_of(name(ending.rank) for ending in endings)}"


def _when(run: RunFolder) -> str:
    """The ranks go in step, so rank 0's count is everyone's. Nothing counts the steps of an unchanged script."""
    if not (run.record.exists() and run.events.exists()):
        return ""
    with run.events.open("rb") as events:
        steps = (line for line in events if line.startswith(b'{"event": "step"') and line.endswith(b"\n"))
        last = next(iter(deque(steps, maxlen=1)), None)
    if last:
        return f" after step {json.loads(last)['step']:,}"
    return f" before step {json.loads(run.job.read_bytes())['start'] + 1:,} was done"
