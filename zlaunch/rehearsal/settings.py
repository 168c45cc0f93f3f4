"""The spec of the miniature: the user's own, but for what a CPU can't do or would take too long over."""

import re
from collections.abc import Collection

from zlaunch.spec import Spec
from zlaunch.spec.schema import CheckpointSpec, LaunchSpec, LoraSpec

RANKS = 2
STEPS, RESUMED_FROM = 3, 2
MOST_ROWS = 4  # of a step
MOST_PROMPTS, MOST_NEW_TOKENS, MOST_INFERENCE_STEPS = 2, 8, 2
CLASS_IMAGES = 2
RESOLUTION = 128
LONGEST_WAIT = 300  # seconds


def on_this_cpu(spec: Spec) -> Spec:
    """Whatever machines the spec is for, and with nothing that needs a GPU."""
    launch = LaunchSpec(processes=RANKS, device="cpu", nodes=1, timeout=min(spec.launch.timeout, LONGEST_WAIT))
    liger = False if spec.train.liger is True else spec.train.liger
    return spec.but(launch=launch, train=spec.train.but(precision="fp32", liger=liger))


def shortened(spec: Spec, can_checkpoint: bool) -> Spec:
    """Where memory would decide, it takes the path of a model that barely fits, on which more can go wrong."""
    train, zero, evaluation = spec.train, spec.zero, spec.eval
    checkpointing = can_checkpoint if train.gradient_checkpointing == "auto" else train.gradient_checkpointing
    train = train.but(
        epochs=None,
        steps=STEPS,
        batch_size=min(train.batch_size, MOST_ROWS),
        warmup_steps=min(train.warmup_steps, 1),
        gradient_checkpointing=checkpointing,
    )
    evaluation = evaluation.but(
        every=STEPS,
        prompts=evaluation.prompts[:MOST_PROMPTS],
        max_new_tokens=min(evaluation.max_new_tokens, MOST_NEW_TOKENS),
        inference_steps=min(evaluation.inference_steps or MOST_INFERENCE_STEPS, MOST_INFERENCE_STEPS),
    )
    return spec.but(
        train=train,
        zero=zero.but(resident=False) if zero.resident == "auto" and zero.stage == 3 else zero,
        checkpoint=CheckpointSpec(every="never" if spec.checkpoint.every == "never" else RESUMED_FROM, keep="all"),
        eval=evaluation,
        report_to=[],
    )


def fitted_lora(lora: LoraSpec, modules: Collection[str]) -> LoraSpec:
    """A name that counts up to a layer which the miniature lacks goes to the first layer of its kind."""

    def fitted(name: str) -> str:
        parts = name.split(".")
        endings = [".".join(module.split(".")[-len(parts) :]) for module in modules]
        alike = re.compile(r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in parts))
        return name if name in endings else next(filter(alike.fullmatch, endings), name)

    also_train = list(dict.fromkeys(map(fitted, lora.also_train)))
    return lora.but(targets=list(dict.fromkeys(map(fitted, lora.targets))), also_train=also_train, init=None)
