"""The cause of a library's error, and its fix, by the error's words."""

import re

LESS_MEMORY = (
    "Lower train.micro_batch_size or data.max_length, or set zero.resident: false or train.gradient_checkpointing: true"
)
_ADVICE = {
    re.compile(r"out of memory|can't allocate memory", re.IGNORECASE): f"{LESS_MEMORY}, or zero.offload.",
    re.compile(r"Timed out|collective operation timeout"): "A rank waited too long for another. See launch.timeout.",
    re.compile(r"No space left"): "Make room on the disk.",
}


def advice(error: str) -> str:
    """Empty, or ending in a space."""
    return "".join(f"{text} " for pattern, text in _ADVICE.items() if pattern.search(error))


def killed(rank: int) -> str:
    return (
        f"Rank {rank} was killed (SIGKILL), most often by the system when it runs out of RAM. {LESS_MEMORY}; "
        "zero.offload needs more RAM, not less."
    )
