"""`zlaunch doctor`: whether this machine can train."""

from collections.abc import Iterator

from zlaunch.advice import unforeseen
from zlaunch.commands.quiet import quietly
from zlaunch.doctor import software
from zlaunch.doctor.all_reduce import all_reduce
from zlaunch.doctor.finding import Finding
from zlaunch.screen.text import plural, printable


def doctor() -> bool:
    """Returns whether nothing failed."""
    with quietly(gpus=True) as out:
        failures = 0
        for finding in _findings():
            print(printable(str(finding)), file=out, flush=True)
            failures += finding.verdict == "FAIL"
        print(
            f"\n{plural(failures, 'check')} failed." if failures else "\nThis machine can train.", file=out, flush=True
        )
    return not failures


def _findings() -> Iterator[Finding]:
    yield software.versions()
    yield software.compiler()
    try:
        import torch
        from torch.utils.cpp_extension import CUDA_HOME

        from zlaunch.doctor import hardware
        from zlaunch.plan.hardware import CPU_RANKS, Machine

        machine = Machine.detect()
    except Exception as error:  # a broken install or driver is what this command is for
        yield Finding("PyTorch", unforeseen(error).strip(), "FAIL")
        return
    yield hardware.gpus(machine)
    if machine.gpus and torch.version.cuda:
        yield software.toolkit(CUDA_HOME, torch.version.cuda)
    yield hardware.shared_memory(machine)
    yield from hardware.disks()
    yield all_reduce("cuda", machine.gpus) if machine.gpus else all_reduce("cpu", CPU_RANKS)
