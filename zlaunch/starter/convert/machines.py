"""accelerate's processes and machines, as `launch`."""

import re

from zlaunch.starter.convert.config import Fate
from zlaunch.starter.convert.ledger import Ledger
from zlaunch.starter.convert.reading import kind_of


def carry(ledger: Ledger) -> int | None:
    """Returns the ranks over all machines, if the config says."""
    config = ledger.accelerate
    kind, processes, machines = kind_of(config), config["num_processes"], config["num_machines"]
    if config["use_cpu"].value is True or kind == "multi_cpu":
        ledger.put("launch.device", "cpu", *([config["use_cpu"]] if config["use_cpu"].value is True else []))

    nodes = machines.count or 1
    if nodes == 1:
        for name in ("machine_rank", "main_process_ip", "main_process_port"):
            config[name].settle(Fate.NEEDLESS, "On one machine, the ranks meet on a free port of their own.")
    if machines.count == 1:
        machines.settle(Fate.NEEDLESS, "One machine is the default, except under SLURM.")
    elif ledger.carry(machines, "launch.nodes"):
        _meeting_place(ledger, nodes)

    if processes.value == -1:
        processes.settle(Fate.NEEDLESS, "By default, each visible GPU gets a rank.")
    elif kind == "no":
        if processes.value not in (None, 1):
            processes.settle(Fate.LOST, "With `distributed_type: NO`, accelerate starts one process.")
        ledger.put("launch.processes", 1, processes)
        return nodes
    elif not processes.count:
        ledger.carry(processes, "launch.processes")
    elif processes.count % nodes:
        processes.settle(
            Fate.LOST, f"{nodes} machines can't share it evenly. Set `launch.processes`, for each machine."
        )
    else:
        each = processes.count // nodes
        change = f"`launch.processes` counts the ranks on each machine, so it is {each}." if nodes > 1 else ""
        ledger.put("launch.processes", each, processes, change=change)
    return processes.count


def _meeting_place(ledger: Ledger, nodes: int) -> None:
    rank, host, port = (ledger.accelerate[name] for name in ("machine_rank", "main_process_ip", "main_process_port"))
    if rank.count and rank.count >= nodes:
        rank.settle(Fate.LOST, f"{nodes} machines are numbered from 0 to {nodes - 1}.")
    elif ledger.carry(rank, "launch.node_rank"):
        ledger.notes.append(
            "Each machine needs its own `launch.node_rank`: give the others launch.node_rank=N on the command line. "
            "Under SLURM, remove it and `launch.address`. All machines must share `output`."
        )

    name = host.value if isinstance(host.value, str) else ""
    if re.fullmatch(r"[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}", name):
        name = f"[{name}]"
    elif not re.fullmatch(r"\w[\w.-]{0,252}", name, re.ASCII):
        for setting in (host, port):
            setting.settle(Fate.LOST, "`main_process_ip` names no host.")
        ledger.notes.append("Outside SLURM, set `launch.address` to machine 0's HOST or HOST:PORT.")
        return
    if port.count and port.count < 2**16:
        ledger.put("launch.address", f"{name}:{port.count}", host, port)
    else:
        ledger.put("launch.address", name, host)
        if port.value is not None:
            port.settle(Fate.LOST, "A port is a number from 1 to 65535.")
