"""How many machines a job has, which of them this is, and where they meet."""

from collections.abc import Mapping
from dataclasses import dataclass

from zlaunch.errors import UsageError
from zlaunch.launch.network import LOOPBACK, Address
from zlaunch.launch.slurm import Step, allocated_nodes
from zlaunch.spec.schema import LaunchSpec

USUAL_PORT = 29500
_SRUN = "`srun --ntasks-per-node=1 zlaunch ...`"


@dataclass(frozen=True)
class Layout:
    count: int = 1
    number: int = 0
    address: Address = Address(LOOPBACK, 0)  # noqa: RUF009 (a tuple)

    @classmethod
    def of(cls, launch: LaunchSpec, variables: Mapping[str, str]) -> "Layout":
        """What the spec leaves open is read from SLURM."""
        step = Step.of(variables)
        count = _count(launch, step)
        if (launch.node_rank or 0) >= count:
            raise UsageError(
                f"nodes count from 0, so with launch.nodes: {count} the last is {count - 1}. Lower it.",
                "launch.node_rank",
            )
        if count == 1:
            return cls()
        if step and step.nodes > 1:
            _check_agrees(launch, count, step)
            return cls(count, step.node, Address.parse(launch.address or step.first_host, step.port))
        if launch.node_rank is None:
            raise UsageError(
                f"each of {count} nodes needs a number of its own. Add launch.node_rank=0 to the command on the first, "
                f"=1 on the second, and so on; under SLURM, start it with {_SRUN}.",
                "launch.node_rank",
            )
        if not launch.address:
            raise UsageError(f"{count} nodes need a place to meet. Give node 0's HOST or HOST:PORT.", "launch.address")
        return cls(count, launch.node_rank, Address.parse(launch.address, USUAL_PORT))


def note_on_idle_nodes(launch: LaunchSpec, variables: Mapping[str, str]) -> str:
    """Empty unless they may be idle by mistake."""
    if launch.nodes != "auto" or Step.of(variables) or (allocated := allocated_nodes(variables)) == 1:
        return ""
    return f"SLURM has allocated {allocated} nodes, and this job uses only one. To use all, start it with {_SRUN}."


def _count(launch: LaunchSpec, step: Step | None) -> int:
    if launch.nodes != "auto":
        return launch.nodes
    if step:
        _check_one_task_a_node(step)
        return step.nodes
    if launch.node_rank or launch.address:
        raise UsageError(
            f"launch.{'address' if launch.address else 'node_rank'} is set, and the number of machines is not. Set it.",
            "launch.nodes",
        )
    return 1


def _check_one_task_a_node(step: Step) -> None:
    if step.tasks > step.nodes:
        nodes = "one node" if step.nodes == 1 else f"{step.nodes} nodes"
        raise UsageError(
            f"srun started {step.tasks} tasks on {nodes}. zlaunch starts a node's ranks itself, so use {_SRUN}, and "
            "give that task all the GPUs (--gpus-per-node). If each task is a job of its own, set launch.nodes=1.",
            "launch.nodes",
        )


def _check_agrees(launch: LaunchSpec, count: int, step: Step) -> None:
    _check_one_task_a_node(step)
    if count != step.nodes:
        raise UsageError(f"it is {count}, and srun started {step.nodes} nodes. Remove it.", "launch.nodes")
    if launch.node_rank is not None:
        raise UsageError("srun numbers the nodes. Remove it.", "launch.node_rank")
