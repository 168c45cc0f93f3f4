"""What SLURM's variables say about this process."""

import itertools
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
        if not 0 <= step < SPECIAL_STEPS or is_shell or not variables.get("SLURM_STEP_NODELIST"):
            return None
        nodes = int(variables.get("SLURM_STEP_NUM_NODES", 1))
        tasks = int(variables.get("SLURM_STEP_NUM_TASKS", nodes))
        step_hosts = hosts(variables["SLURM_STEP_NODELIST"])
        if _is_inherited(variables, step_hosts, nodes, tasks):
            return None
        return cls(
            nodes=nodes,
            tasks=tasks,
            node=int(variables.get("SLURM_NODEID", 0)),
            first_host=step_hosts[0],
            # Jobs that share a node, and steps of one job, get different ports.
            port=PORTS[(int(variables.get("SLURM_JOB_ID", 0)) + 997 * step) % len(PORTS)],
        )


def allocated_nodes(variables: Mapping[str, str]) -> int:
    return int(variables.get("SLURM_JOB_NUM_NODES", 1))


def hosts(nodelist: str) -> list[str]:
    """Of a compressed list, such as `rack[1-2]gpu[08-11,14],spare`."""
    names: list[str] = []
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,])+", nodelist):
        parts = re.findall(r"\[[^\]]*\]|[^\[]+", entry)
        names += map("".join, itertools.product(*(_numbers(part) if part[0] == "[" else [part] for part in parts)))
    return names


def _numbers(ranges: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    ]


def _is_inherited(variables: Mapping[str, str], step_hosts: list[str], nodes: int, tasks: int) -> bool:
    """sbatch passes on the variables of the step that called it, and they contradict those that the new job sets."""
    job_hosts = hosts(variables.get("SLURM_JOB_NODELIST", "")) or step_hosts
    tasks_here = len(variables["SLURM_GTIDS"].split(",")) if "SLURM_GTIDS" in variables else tasks
    return (
        nodes > int(variables.get("SLURM_JOB_NUM_NODES", nodes))
        or not set(step_hosts) <= set(job_hosts)
        or (nodes == 1 and tasks_here != tasks)
    )
