"""The reward of grpo.yaml. TRL's GRPOTrainer would take it as it is."""

import re
from typing import Any

LABELS = re.compile("billing|delivery|account|bug|praise")


def right_label(completions: list[str], label: list[str], **_: Any) -> list[float]:
    """1 for a reply that names the row's label and no other."""
    return [
        float(set(LABELS.findall(reply.lower())) == {right}) for reply, right in zip(completions, label, strict=True)
    ]
