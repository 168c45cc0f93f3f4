"""What SLURM's variables say about this process."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

SPECIAL_STEPS = 0xFFFFFFF0  # from here up: the batch script, salloc's shell and the like
PORTS = range(20000, 30000)  # below those that Linux gives to outgoing connections


@dataclass(frozen=True)
class Step:
    """One `srun` of this command."""

    nodes: int
    tasks: int
    node: int
    first_host: str
    port: int

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "Step | None":
        """A shell that `srun --pty` opened is no such step: what is typed there runs once.

        A batch job that was submitted from that shell inherits its variable, but not its terminal.
        """
        step = int(variables.get("SLURM_STEP_ID") or -1)
        is_shell = "SLURM_PTY_PORT" in variables and psutil.Process().terminal()
        if not 0 <= step < SPECIAL_STEPS or is_shell or "SLURM_STEP_NODELIST" not in variables:
            return None
        nodes = int(variables.get("SLURM_STEP_NUM_NODES", 1))
        return cls(
            nodes=nodes,
            tasks=int(variables.get("SLURM_STEP_NUM_TASKS", nodes)),
            node=int(variables.get("SLURM_NODEID", 0)),
            first_host=first_host(variables["SLURM_STEP_NODELIST"]),
            # Jobs that share a node, and steps of one job, get different ports.
            port=PORTS[(int(variables.get("SLURM_JOB_ID", 0)) + 997 * step) % len(PORTS)],
        )


def allocated_nodes(variables: Mapping[str, str]) -> int:
    return int(variables.get("SLURM_JOB_NUM_NODES", 1))


def first_host(nodelist: str) -> str:
    """Of a compressed list, such as `rack[1-2]gpu[08-11,14],spare`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).partition(",")[0]
