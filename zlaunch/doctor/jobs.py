"""The training jobs of `doctor --full`, sized to the machine, and where their files lie."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from zlaunch.run.folder import RunFolder
from zlaunch.ui.text import format_count, plural

if TYPE_CHECKING:
    from zlaunch.plan.hardware import Machine

TIMEOUT_SECONDS = 180  # for a collective, or for ranks that do nothing
WORDS = 997  # in the tokenizer's vocabulary
EOS = 0
LORA_RANK = 16
CHECKPOINT_STEP = 2
WARM_UP_STEPS = 3
IMAGE_SIDE = 16
TIMESTEP_SHIFT = 3.0
GENERATIONS = 3
NEW_TOKENS = 6

PROCESS_BYTES = 3 * 10**9
BESIDE_TENSORS = 2 * 10**9  # the context, NCCL and fragmentation, with room to spare
# Generous bytes for each parameter. The plain loop needs more than zlaunch, so it sets the size.
LORA_BYTES = 3
FULL_BYTES = 21
OFFLOAD_HOST_BYTES = 40
DISK_BYTES = 6


class Shape(NamedTuple):
    """A Llama with tied embeddings, and the length of its rows."""

    width: int
    inner_width: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int
    length: int
    head_width: int = 64

    @property
    def parameters(self) -> int:
        block = self.width * (2 * self.head_width * (self.heads + self.key_heads) + 3 * self.inner_width + 2)
        return self.layers * block + (self.vocabulary + 1) * self.width

    def row_bytes(self, keeps_scores: bool) -> int:
        """An upper bound on the plain loop's activations and logits for one row."""
        scores = 8 * self.heads * self.length if keeps_scores else 0
        return self.length * (self.layers * (32 * self.width + 12 * self.inner_width + scores) + 16 * self.vocabulary)


GPU_SHAPES = (
    Shape(2048, 8192, 16, 32, 8, 128_256, 1024),  # that of Llama 3.2 1B
    Shape(1024, 4096, 16, 16, 4, 128_256, 1024),
    Shape(512, 2048, 16, 8, 2, 49_152, 1024),
)
CPU_SHAPE = Shape(256, 1024, 6, 4, 2, 16_384, 128)
SMALL = Shape(72, 173, 2, 2, 1, 1009, 48)  # odd sizes, so that partitions need padding
THIN = Shape(16, 32, 32, 2, 1, 1009, 16, head_width=8)  # It has so little arithmetic that a step is all host time.


@dataclass(frozen=True)
class Job:
    """A job that zlaunch and a plain loop both train. The rank-side code reads it as JSON."""

    name: str
    scratch: Path
    device: Literal["cpu", "cuda"]
    ranks: int
    precision: str
    shape: Shape
    batch_size: int
    micro_batch_size: int = 2
    steps: int = 4
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = 1e-3
    lora: bool = False
    offload: bool = False
    resident: Literal["auto"] | float = 0.5
    is_measured: bool = False  # for its memory and speed; the weights of any other job are compared
    shares_a_gpu: bool = False
    is_killed: bool = False
    work: Literal["train", "turns", "activations"] = "train"  # of its ranks, in rank.py
    flux: bool = False  # in place of the Llama, with the same width and length of text
    grpo: bool = False  # The rows are then prompts, and a completion's reward is 1 if its last token is even.
    keys: tuple[tuple[str, Any], ...] = ()  # further ones for the spec, such as ("train.compile", True)

    @property
    def folder(self) -> Path:
        return self.scratch / self.name

    @property
    def spec_file(self) -> Path:
        return self.folder / "spec.yaml"

    @property
    def kill_order(self) -> Path:
        """While this file exists, the last rank kills itself in the step after the checkpoint."""
        return self.folder / "kill"

    def usage_file(self, rank: int) -> Path:
        return self.folder / f"usage-{rank}.json"

    @property
    def data_file(self) -> Path:
        return self.folder / ("images" if self.flux else "rows.jsonl")

    @property
    def architecture(self) -> str:
        return "flux" if self.flux else "llama"

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.folder / "run")

    @property
    def stored_precision(self) -> str:
        return self.precision if self.is_measured else "fp32"

    @property
    def model(self) -> Path:
        return self.scratch / f"{self.architecture}-{self.shape.parameters}-{self.stored_precision}"

    @property
    def adapter(self) -> Path:
        return self.scratch / f"{self.architecture}-adapter-{self.shape.parameters}"

    @property
    def plain_result(self) -> Path:
        return self.folder / "plain"

    def batches(self) -> list[list[list[int]]]:
        """The tokens of each step's rows. Timed rows are equally long, so that the plain loop needs no padding."""
        generator = random.Random(0)
        longest = self.shape.length

        def row() -> list[int]:
            length = longest if self.is_measured else generator.randint(3, longest)
            return [*generator.choices(range(EOS + 1, WORDS), k=length - 1), EOS]

        return [[row() for _ in range(self.batch_size)] for _ in range(self.steps)]

    def spec(self) -> dict[str, Any]:
        train = {
            "steps": self.steps,
            "batch_size": self.batch_size,
            "micro_batch_size": self.micro_batch_size,
            "optimizer": self.optimizer,
            "learning_rate": self.learning_rate,
            "schedule": "constant",
            "precision": self.precision,
            "gradient_checkpointing": self.offload,
        }
        spec: dict[str, Any] = {
            "task": "diffusion" if self.flux else "sft",
            "model": str(self.model),
            "data": {"path": str(self.data_file), "shuffle": False},
            "output": str(self.run.path),
            "lora": {"init": str(self.adapter)} if self.lora else None,
            "train": train,
            "zero": {"offload": "all"} if self.offload else {"resident": self.resident},
            "launch": {"device": self.device, "processes": self.ranks, "nodes": 1, "timeout": TIMEOUT_SECONDS},
            "checkpoint": {"every": CHECKPOINT_STEP if self.is_killed else "never"},
        }
        if self.flux:
            spec["data"] |= {"resolution": IMAGE_SIDE, "max_length": self.shape.length, "cache": True}
            spec["train"] |= {"timestep_sampling": "uniform", "timestep_shift": TIMESTEP_SHIFT}
        if self.grpo:
            reward = {"function": "format", "options": {"pattern": "[02468]$"}}
            spec["task"] = "grpo"
            spec["grpo"] = {"rewards": [reward], "generations": GENERATIONS, "max_new_tokens": NEW_TOKENS}
        for dotted, value in self.keys:
            section, key = dotted.split(".")
            spec.setdefault(section, {})[key] = value
        return spec

    def __str__(self) -> str:
        kind = "LoRA" if self.lora else "offloaded full fine-tune" if self.offload else "full fine-tune"
        if self.grpo:
            kind += " by GRPO"
        place = plural(self.ranks, "GPU" if self.device == "cuda" else "CPU rank")
        if self.shares_a_gpu:
            place = f"{self.ranks} ranks that share a GPU"
        model = "FLUX" if self.flux else format_count(self.shape.parameters)
        keys = ", ".join(f"{key}: {json.dumps(value)}" for key, value in self.keys)
        return f"{model} {kind} in {self.precision} on {place}{f' ({keys})' if keys else ''}"


def exact_job(scratch: Path, machine: "Machine", ranks: int) -> Job:
    """A small job in fp32, which leaves rounding little room to hide a fault. Its rows split unevenly."""
    return Job("exact", scratch, "cuda" if machine.gpus else "cpu", ranks, "fp32", SMALL, batch_size=2 * ranks + 3)


def usual_job(exact: Job, machine: "Machine") -> Job:
    """A small LoRA in the default precision. It uses SGD, since Adam magnifies rounding in small gradients."""
    precision = "fp32" if not machine.gpus else "bf16" if machine.gpus_have_bf16 else "fp16"
    return replace(exact, name="usual", precision=precision, lora=True, optimizer="sgd", learning_rate=0.1)


def grpo_job(exact: Job) -> Job:
    """A small LoRA that learns from its own completions. In fp32, rounding is all but sure to change no token."""
    job = replace(exact, name="grpo", grpo=True, lora=True, keys=(("zero.gather_for_generation", True),))
    return replace(job, batch_size=5, steps=2, optimizer="sgd", learning_rate=1.0)


def long_row_parity_job(exact: Job) -> Job:
    """The exact job with all that makes a long row fit. Its rows fill several tiles on each rank."""
    keys = (
        ("zero.sequence_parallel", exact.ranks),
        ("zero.offload_activations", True),
        ("train.tiled_mlp", True),
        ("train.gradient_checkpointing", True),
    )
    shape = exact.shape._replace(length=6 * exact.shape.width * exact.ranks)
    return replace(exact, name="long", shape=shape, batch_size=3, steps=2, keys=keys)


def measured_jobs(usual: Job, machine: "Machine", free_disk: int) -> list[Job]:
    """A LoRA, a full fine-tune and, on GPUs, an offloaded one, each of the largest model that has room."""

    def sized(name: str, lora: bool = False, offload: bool = False) -> Job:
        shape, rows = _largest(machine, usual.ranks, free_disk, lora, offload)
        return replace(
            usual,
            name=name,
            shape=shape,
            batch_size=2 * rows * usual.ranks,
            micro_batch_size=rows,
            steps=WARM_UP_STEPS + (0 if offload else 5 if shape in GPU_SHAPES else 2),
            optimizer="adamw",
            learning_rate=1e-4,
            lora=lora,
            offload=offload,
            resident="auto",
            is_measured=True,
        )

    jobs = [sized("lora", lora=True), sized("full")]
    return [*jobs, sized("offload", offload=True)] if machine.gpus else jobs


def host_time_jobs(usual: Job, steps: int) -> list[Job]:
    """Deep models of no width, with one short row or small image a rank. `steps` of each are timed."""

    def thin(name: str, ranks: int = usual.ranks, lora: bool = True, **settings: Any) -> Job:
        return replace(
            usual,
            name=f"host-{name}",
            ranks=ranks,
            shape=THIN,
            batch_size=ranks,
            micro_batch_size=1,
            steps=WARM_UP_STEPS + steps + 1,
            optimizer="adamw",
            learning_rate=1e-3,
            lora=lora,
            resident="auto",
            is_measured=True,
            work="turns",
            **settings,
        )

    shared = [thin("lora"), thin("partitioned", keys=(("zero.resident", False),))] if usual.ranks > 1 else []
    return [thin("one-rank", ranks=1), *shared, thin("full", lora=False), thin("flux", flux=True)]


def long_row_jobs(lora: Job, length: int) -> tuple[Job, Job]:
    """A LoRA with gradient checkpointing on one long row a step: on one rank, and split over all."""

    def split(ranks: int) -> Job:
        return replace(
            lora,
            name=f"long-row-{ranks}",
            ranks=ranks,
            shape=lora.shape._replace(length=length),
            batch_size=1,
            micro_batch_size=1,
            steps=WARM_UP_STEPS,
            work="activations",
            keys=(
                ("zero.sequence_parallel", ranks),
                ("zero.offload_activations", False),
                ("train.tiled_mlp", False),
                ("train.gradient_checkpointing", True),
            ),
        )

    return split(1), split(lora.ranks)


def _largest(machine: "Machine", ranks: int, free_disk: int, lora: bool, offload: bool) -> tuple[Shape, int]:
    """The largest shape that has room, and the rows of its micro-batch."""
    if not machine.gpus:
        return CPU_SHAPE, 1
    free_memory = min([machine.gpu_memory, *machine.gpu_free[:ranks]])
    for shape in GPU_SHAPES:
        room = free_memory - BESIDE_TENSORS - shape.parameters * (LORA_BYTES if lora else FULL_BYTES)
        # Without flash attention, grouped-query attention goes to the kernel that keeps every score.
        fitting = room // shape.row_bytes(keeps_scores=not machine.gpus_have_bf16)
        on_host = shape.parameters * (OFFLOAD_HOST_BYTES if offload else 2) + PROCESS_BYTES * ranks
        if fitting >= 1 and on_host <= machine.host_memory and shape.parameters * DISK_BYTES <= free_disk:
            return shape, min(4, fitting)
    return SMALL, 1
