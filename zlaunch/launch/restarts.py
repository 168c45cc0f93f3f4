"""Starts a job's ranks again after a failure, on all its nodes."""

from typing import Any

from zlaunch.launch.deaths import Died, NeedsCache, RankFailure
from zlaunch.launch.nodes import Nodes
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder
from zlaunch.training.summary import Summary


class Restarts:
    """The restarts of one command, on node 0. `allowed` is `launch.restarts`, which counts deaths alone."""

    def __init__(self, run: RunFolder, allowed: int, summary: Summary, progress: Progress, nodes: Nodes | None) -> None:
        self._run, self._summary, self._progress = run, summary, progress
        self._allowed = allowed
        self._nodes = nodes or Nodes()
        self._deaths = 0
        self._refilled_at: int | None = None
        self._history: list[dict[str, Any]] = []

    def is_possible(self, failure: RankFailure) -> bool:
        """Not once a stop was asked for, nor over a result that no checkpoint could make again."""
        run = self._run
        holds_only_a_result = run.is_recorded and run.model.exists() and not run.saved_steps()
        return not failure.was_stopping and not holds_only_a_result

    def after_death(self, death: Died) -> None:
        """Raises `death` unless the ranks may start again."""
        if not self.is_possible(death):
            raise death
        if self._deaths == self._allowed:
            if self._allowed:
                death.args = (f"{death}\nThe restarts are used up (launch.restarts: {self._allowed}).",)
            raise death
        self._deaths += 1
        self.begin(death, f"{death}\nStarting the ranks again: restart {self._deaths} of {self._allowed}.")

    def after_losing_cache(self, failure: NeedsCache) -> None:
        """Raises `failure` if the last refill has not got the run any further."""
        step = max(self._run.saved_steps(), default=0)
        if not self.is_possible(failure) or step == self._refilled_at:
            failure.args = (f"{failure}\nLeave the cache alone while a job runs, or set data.cache to false.",)
            raise failure
        self._refilled_at = step
        self.begin(failure, f"{failure}\nFilling the cache again, to go on from step {step:,}.")

    def begin(self, failure: RankFailure, note: str) -> None:
        """Returns once no rank is left on any node, so that the run folder can be rewound."""
        self._progress.note(note)
        self._nodes.restart()
        self._history.append({"cause": failure.cause, "error": str(failure).splitlines()[0]})
        self._summary.forget_progress()
        self._summary.update(restarts=list(self._history))
