"""torch's elastic agent, whose hooks are all private."""

import os
import signal
from collections.abc import Callable
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

from zlaunch.compat import patch

SIGNALS_VARIABLE = "TORCHELASTIC_SIGNALS_TO_HANDLE"  # the signals on which the agent ends the ranks at once


def watched_agent(
    spec: WorkerSpec, watch: Callable[[dict[int, int]], None], shutdown_seconds: int
) -> LocalElasticAgent:
    """An agent that makes the rendezvous, starts the ranks, and ends any that are left when `watch` is over.

    `watch` gets the process id of each rank, and must also wait for the other nodes. The agent's own monitor would
    end a hung rank before that could be asked where it stands.
    """
    agent = LocalElasticAgent(spec, DefaultLogsSpecs(log_dir=os.devnull))
    stock_shutdown = agent._shutdown

    def monitor(group: WorkerGroup) -> RunResult:
        pids: dict[int, Any] = {worker.global_rank: worker.id for worker in group.workers}
        watch(pids)
        return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(pids))

    def shutdown(death_sig: signal.Signals = signal.SIGTERM, **options: Any) -> None:
        """torch 2.11 has no `shutdown_timeout`, and would wait 30 seconds before it kills a rank."""
        if agent._pcontext:
            agent._pcontext.close(death_sig, shutdown_seconds)
        stock_shutdown(death_sig, **options)

    patch(agent, "_monitor_workers", monitor)
    patch(agent, "_exit_barrier", lambda: None)
    patch(agent, "_shutdown", shutdown)
    return agent
