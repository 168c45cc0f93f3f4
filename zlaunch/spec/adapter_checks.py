"""The keys of the `lora` section that its method, or the task, can't take."""

from collections.abc import Iterator

from zlaunch.spec.document import Key
from zlaunch.spec.schema import Spec

NOT_FOR_LOKR = ("dropout", "rslora", "plus_ratio")


def adapter_problems(spec: Spec) -> Iterator[tuple[Key, str]]:
    if not (lora := spec.lora):
        return
    if lora.method == "lokr":
        if not spec.is_pipeline:
            yield ("lora", "method"), f"`lora.method: lokr` is for `task: diffusion`, not `{spec.task}`. Remove it."
        for key in NOT_FOR_LOKR:
            if getattr(lora, key):
                yield ("lora", key), f"`lora.method: lokr` takes no `lora.{key}`. Remove it."
    if lora.init:  # The adapter brings its method and its convolutions.
        return
    if lora.factor and lora.method != "lokr":
        yield ("lora", "factor"), "`lora.factor` is for a LoKr. Add `lora.method: lokr`, or remove it."
    if lora.conv_alpha and not lora.conv_rank:
        yield ("lora", "conv_alpha"), "`lora.conv_alpha` needs `lora.conv_rank`. Add that, or remove it."
