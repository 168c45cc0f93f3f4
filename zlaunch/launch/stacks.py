"""Reads Python's dump of a process's threads, and picks the frames that tell a person where it stood."""

import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

_OURS = f"{Path(__file__).parents[1]}/"
_LIBRARY = re.compile(rf"^<|/(site|dist)-packages/|^{re.escape(sysconfig.get_path('stdlib'))}/")
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_COLLECTIVE = re.compile(r"/torch/(distributed/|cuda/streams)|/deepspeed/(comm/|utils/nvtx\.py)|/scripts/meetings\.py")
_FOR_A_THREAD = re.compile(r"/(threading|queue)\.py|/torch/autograd/graph\.py")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}"

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(_OURS)

    @property
    def is_the_users(self) -> bool:
        return not self.is_ours and not _LIBRARY.search(self.file)


Stack = list[Frame]  # the innermost first


def threads_in(dump: str) -> list[Stack]:
    """faulthandler lists the main thread last, and escapes what is not ASCII."""
    return [
        [Frame(_unescaped(file), int(line), _unescaped(name)) for file, line, name in _FRAME.findall(thread)]
        for thread in _THREAD.findall(dump)
    ]


def telling_stack(threads: list[Stack]) -> Stack:
    """The main thread's, unless that waits for another, such as the one that loads data or a GPU's backward pass."""
    *others, main = [stack for stack in threads if stack] or [[]]
    if main and _FOR_A_THREAD.search(main[0].file):
        busy = [stack for stack in others if not _FOR_A_THREAD.search(stack[0].file)]
        users = [stack for stack in busy if any(frame.is_the_users for frame in stack)]
        ours = [stack for stack in busy if any(f.is_ours and "/launch/" not in f.file[len(_OURS) - 1 :] for f in stack)]
        return [*users, *filter(is_in_a_collective, busy), *ours, main][0]
    return main


def is_in_a_collective(stack: Stack) -> bool:
    if not stack:
        return False
    file, _, function = stack[0]
    waits = ("/deepspeed/" in file or "/torch/cuda/" in file) and ("wait" in function or "synchronize" in function)
    return waits or bool(_COLLECTIVE.search(file))


def place_of(stack: Stack) -> str:
    """The user's own line, or else zlaunch's, and what that had called."""
    if not stack:
        return ""
    own = [*(frame for frame in stack if frame.is_the_users), *(frame for frame in stack if frame.is_ours), stack[0]][0]
    inner = stack[0]._replace(file=stack[0].file.rpartition("-packages/")[2])
    return str(own) if own == stack[0] else f"{own} (inside {inner})"


def _unescaped(text: str) -> str:
    return re.sub(
        r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))",
        lambda code: chr(int(code[code.lastindex or 0], 16)),
        text,
    )
