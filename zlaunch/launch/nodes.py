"""A job's nodes: how many there are, which one this is, where they meet, and what a launcher asks of the others.

What the spec leaves open is read from SLURM's variables.
"""

import errno
import ipaddress
import itertools
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from zlaunch.errors import UsageError
from zlaunch.launch.diagnosis import RankExit
from zlaunch.progress import Progress
from zlaunch.run.heartbeat import Stall
from zlaunch.spec.schema import LaunchSpec

POLL_SECONDS = 0.05
LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
SLURM_PORTS = range(20000, 30000)  # below those that Linux gives to outgoing connections
SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from here up: the batch script, salloc's shell and the like
_KEY = "launch.address"
_SRUN = "`srun --ntasks-per-node=1 zlaunch ...`"


class Nodes:
    """What a launcher asks of the other nodes. On one node there is nobody to ask; multinode.py has the subclasses."""

    count = 1
    number = 0
    host = LOOPBACK  # node 0's address
    interface = "lo"  # this node's, which leads to that address

    def __init__(self, timeout: int = 0) -> None:
        self.timeout = timeout  # With 0, no stall is looked for.

    @property
    def shared_interface(self) -> str | None:
        """The interface that leads to the other nodes, if there are any."""
        return self.interface if self.count > 1 else None

    def name(self, number: int) -> str:
        return f"node {number}"

    def start(self, port: int, progress: Progress) -> int:
        """Waits until all are ready to start their ranks. Node 0 gives the port of torch's store, and all get it."""
        return port

    def share_stop(self, number: int) -> int:
        """Takes the signal that this launcher has been sent, and returns one that any has. 0 is none."""
        return number

    def share_stall(self, stall: Stall) -> Stall:
        """Takes this node's stall, and returns the job's on node 0. It has none while any node makes progress."""
        return stall

    def share_success(self) -> bool:
        """Says that this node's ranks have all succeeded, and returns whether the job's have."""
        return True

    @property
    def is_halting(self) -> bool:
        """Whether the job has failed somewhere."""
        return False

    def halt(self) -> None:
        """Has all nodes examine their ranks, and then end them."""

    def share_exits(self, exits: list[RankExit]) -> list[RankExit]:
        """Takes this node's exits, and returns all on node 0. On the others, it raises what node 0 makes of them."""
        return exits

    def restart(self) -> None:
        """Says that this node's ranks are gone, for a restart. On node 0, it waits until those of all nodes are."""

    def check(self) -> None:
        """Raises if another launcher has failed, or is gone."""


class Address(NamedTuple):
    """The rendezvous address, at which node 0 listens."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Address":
        with suppress(ValueError):
            return cls(str(ipaddress.IPv6Address(text)), default_port)
        parts = re.fullmatch(r"(?:\[([^\[\]]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text.strip(), re.ASCII)
        port = int(parts[3] or default_port) if parts else 0
        if not parts or not 0 < port < 2**16:
            raise UsageError(f"{text[:100]} is not HOST or HOST:PORT. Write it like 10.0.0.1:29500.", _KEY)
        return cls(parts[1] or parts[2], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolved(self) -> "Address":
        """This address with an IP for its host. All nodes must pick the same one of a name's, so IPv4 comes first."""
        try:
            _, *_, (host, *_) = min(socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            raise UsageError(f"{self.host} is not known to this machine. Check it, or give its IP.", _KEY) from None
        if ipaddress.ip_address(host).is_unspecified:
            raise UsageError(f"{host} means every interface. Give the one at which the others reach node 0.", _KEY)
        return Address(str(host), self.port)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    def listen(self) -> socket.socket:
        """Opens a server socket on this address alone."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server(self, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            problem = {
                errno.EADDRINUSE: f"port {self.port} of {self.host} is in use, by another program or by another "
                "node 0. End that, or choose another port with HOST:PORT on every node.",
                errno.EADDRNOTAVAIL: f"{self.host} is not an address of this machine, which is node 0. Give one that "
                "`ip address` lists here (a cloud's public IP often is not), or give this node another node_rank.",
            }.get(error.errno or 0, f"can't listen on {self} ({error.strerror}). Choose another port.")
            raise UsageError(problem, _KEY) from None


def interface_of(local_host: str) -> str:
    """The name of the interface that has this address of ours."""
    if ipaddress.ip_address(local_host).is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address.partition("%")[0] == local_host.partition("%")[0] for one in addresses):
            return name
    raise UsageError(f"no interface of this machine has the address {local_host}. Give one of `ip address`.", _KEY)


@dataclass(frozen=True)
class _SlurmStep:
    """One `srun` of this command."""

    nodes: int
    tasks: int
    node: int
    first_host: str
    port: int

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "_SlurmStep | None":
        """The step that started this process, if any.

        A shell that `srun --pty` opened is no such step: what is typed there runs once. A batch job that was submitted
        from that shell inherits its variable, but not its terminal.
        """
        step = int(variables.get("SLURM_STEP_ID") or -1)
        is_shell = "SLURM_PTY_PORT" in variables and psutil.Process().terminal()
        if not 0 <= step < SLURM_SPECIAL_STEPS or is_shell or not variables.get("SLURM_STEP_NODELIST"):
            return None
        nodes = int(variables.get("SLURM_STEP_NUM_NODES", 1))
        tasks = int(variables.get("SLURM_STEP_NUM_TASKS", nodes))
        step_hosts = expand_nodelist(variables["SLURM_STEP_NODELIST"])
        if _is_inherited(variables, step_hosts, nodes, tasks):
            return None
        return cls(
            nodes=nodes,
            tasks=tasks,
            node=int(variables.get("SLURM_NODEID", 0)),
            first_host=step_hosts[0],
            # Jobs that share a node, and steps of one job, get different ports.
            port=SLURM_PORTS[(int(variables.get("SLURM_JOB_ID", 0)) + 997 * step) % len(SLURM_PORTS)],
        )


@dataclass(frozen=True)
class NodeLayout:
    count: int = 1
    number: int = 0  # of this node
    address: Address = Address(LOOPBACK, 0)  # noqa: RUF009 (a tuple)

    @classmethod
    def of(cls, launch: LaunchSpec, variables: Mapping[str, str]) -> "NodeLayout":
        step = _SlurmStep.of(variables)
        count = _count(launch, step)
        if (launch.node_rank or 0) >= count:
            raise UsageError(
                f"nodes count from 0, so with launch.nodes: {count} the last is {count - 1}. Lower it.",
                "launch.node_rank",
            )
        if count == 1:
            return cls()
        if step and step.nodes > 1:
            _check_one_task_a_node(step)
            if count != step.nodes:
                raise UsageError(f"it is {count}, and srun started {step.nodes} nodes. Remove it.", "launch.nodes")
            if launch.node_rank is not None:
                raise UsageError("srun numbers the nodes. Remove it.", "launch.node_rank")
            return cls(count, step.node, Address.parse(launch.address or step.first_host, step.port))
        if launch.node_rank is None:
            raise UsageError(
                f"each of {count} nodes needs a number of its own. Add launch.node_rank=0 to the command on the first, "
                f"=1 on the second, and so on; under SLURM, start it with {_SRUN}.",
                "launch.node_rank",
            )
        if not launch.address:
            raise UsageError(f"{count} nodes need a rendezvous address. Give node 0's HOST or HOST:PORT.", _KEY)
        return cls(count, launch.node_rank, Address.parse(launch.address, DEFAULT_PORT))


def note_on_idle_nodes(launch: LaunchSpec, variables: Mapping[str, str]) -> str:
    """A note if SLURM has allocated nodes that may be idle by mistake. It is empty otherwise."""
    if launch.nodes != "auto" or _SlurmStep.of(variables):
        return ""
    allocated = int(variables.get("SLURM_JOB_NUM_NODES", 1))
    if allocated == 1:
        return ""
    return f"SLURM has allocated {allocated} nodes, and this job uses only one. To use all, start it with {_SRUN}."


def _count(launch: LaunchSpec, step: _SlurmStep | None) -> int:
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


def _check_one_task_a_node(step: _SlurmStep) -> None:
    if step.tasks > step.nodes:
        nodes = "one node" if step.nodes == 1 else f"{step.nodes} nodes"
        raise UsageError(
            f"srun started {step.tasks} tasks on {nodes}. zlaunch starts a node's ranks itself, so use {_SRUN}, and "
            "give that task all the GPUs (--gpus-per-node). If each task is a job of its own, set launch.nodes=1.",
            "launch.nodes",
        )


def expand_nodelist(nodelist: str) -> list[str]:
    """The host names of a compressed list, such as `rack[1-2]gpu[08-11,14],spare`."""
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
    job_hosts = expand_nodelist(variables.get("SLURM_JOB_NODELIST", "")) or step_hosts
    tasks_here = len(variables["SLURM_GTIDS"].split(",")) if "SLURM_GTIDS" in variables else tasks
    return (
        nodes > int(variables.get("SLURM_JOB_NUM_NODES", nodes))
        or not set(step_hosts) <= set(job_hosts)
        or (nodes == 1 and tasks_here != tasks)
    )
