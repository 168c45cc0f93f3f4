"""What `zlaunch plan` reports and `train` checks beforehand: the disk space, and the remedies that make a job fit.

A remedy is the cheapest set of changes to the spec, and each is proved by planning again.
"""

import itertools
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from rich.filesize import decimal

from zlaunch.errors import UsageError
from zlaunch.noise_levels import HIGH_NOISE, LOW_NOISE
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import FILL, Memory
from zlaunch.plan.plan import Plan, plan_for
from zlaunch.plan.workload import ModelSizes, Workload
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks.base import DataPreview, Task
from zlaunch.tensors.reader import PRECISIONS

FRAME_STEP = 8  # Every video family takes a multiple of this many frames, and one more.
SHORTEST = {"data.max_length": 128, "data.resolution": 256, "eval.size": 256, "data.frames": 9, "eval.frames": 9}
MOST_OF_A_KIND = 3


_size = partial(decimal, precision=2)  # What is needed may be close to what is free.
_PRECISION_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}


class Change(NamedTuple):
    """One override that may save memory."""

    override: str
    cost: int  # a rank among the changes of its kind; those of a remedy add up
    effect: str
    changes_result: bool = False

    @property
    def key(self) -> str:
        return self.override.partition("=")[0]


@dataclass(frozen=True)
class Remedy:
    """Changes with which the job fits, and its plan under them."""

    changes: tuple[Change, ...]
    plan: Plan

    @property
    def overrides(self) -> list[str]:
        return [change.override for change in self.changes]

    @property
    def changes_result(self) -> bool:
        return any(change.changes_result for change in self.changes)


# Plans with the changes to the result, which need the task built anew, and those to the speed. It returns None if
# they are refused.
Replan = Callable[[tuple[Change, ...], tuple[Change, ...]], Plan | None]


def remedies(given: Spec, plan: Plan, workload: Workload, replan: Replan) -> list[Remedy]:
    """The remedies for `given`, the spec as written. Those that cost only speed come first.

    No remedy holds a smaller one that will do. One that changes the result is listed even where offloading alone would
    do, since offloading is slow and takes RAM.
    """
    speed = _combinations(_changes_to_speed(given, plan.spec, workload))

    def fitting(results: tuple[Change, ...], options: Sequence[tuple[Change, ...]]) -> Remedy | None:
        """The first option that fits with the usual room to spare, or else the first that fits at all."""
        tight = None
        for changes in options:
            new = replan(results, changes)
            if new and new.memory and new.memory.fits:
                if new.memory.peak <= FILL * new.memory.room:
                    return Remedy(results + changes, new)
                tight = tight or Remedy(results + changes, new)
        return tight

    if remedy := fitting((), [changes for changes in speed if not _offload_cost(changes)]):
        return [remedy]
    offloading = fitting((), list(filter(_offload_cost, speed)))
    if offloading:
        speed = [changes for changes in speed if _offload_cost(changes) < _offload_cost(offloading.changes)]
    samples_count = plan.least_memory and "sampling" in plan.least_memory.rank
    to_result = [
        one for one in _changes_to_result(plan.spec, workload) if samples_count or not one.key.startswith("eval.")
    ]
    of_results: list[Remedy] = []
    enough: list[set[str]] = []
    for results in _combinations(to_result):
        keys = {change.key for change in results}
        overrides = {change.override for change in results}
        if not results or any(fewer <= keys | overrides for fewer in enough):
            continue
        if remedy := fitting(results, speed):
            of_results.append(remedy)
            # Where 8 bits need offloading, 4 may not.
            enough.append(overrides if keys == {"model.quantize"} and _offload_cost(remedy.changes) else keys)
        if len(of_results) == MOST_OF_A_KIND:
            break
    return [offloading, *of_results] if offloading else of_results


def changes_for(given: Spec, spec: Spec, workload: Workload) -> list[Change]:
    """Every single change that might save memory, unproved. `spec` is that of the plan."""
    return [*_changes_to_speed(given, spec, workload), *_changes_to_result(spec, workload)]


def check_longest_row_fits(spec: Spec, workload: Workload, machine: Machine) -> None:
    """Refuses a job that would fit with shorter rows. With no `data.max_length` none is cut, so the user chooses."""
    sequences = workload.sequences
    longest = workload.longest // sequences
    for length in _max_lengths(spec, workload):
        memory = plan_for(spec, workload.cut_to(sequences * length), machine).memory
        if memory and memory.room and memory.fits and memory.peak <= FILL * memory.room:
            raise UsageError(
                f"the longest sequence has {longest:,} tokens, and with it this job would not fit in memory. "
                f"It fits with data.max_length={length}. `zlaunch plan` lists other ways, and "
                f"data.max_length={longest} tries it all the same.",
                "data.max_length",
            )


def _max_lengths(spec: Spec, workload: Workload) -> list[int]:
    """The values of `data.max_length` that are worth trying. Where rows are prompts, each must keep most of them."""
    least = workload.lengths[len(workload.lengths) // 2] if spec.takes_prompts else 0
    return [length for length in _lengths_below(workload.longest // workload.sequences) if length >= least]


def _lengths_below(longest: int) -> list[int]:
    """The powers of two below `longest` that are worth trying, the greatest first."""
    lengths = [1 << power for power in reversed(range((longest - 1).bit_length()))]
    return [length for length in lengths if length >= SHORTEST["data.max_length"]]


def _changes_to_speed(given: Spec, spec: Spec, workload: Workload) -> Iterator[Change]:
    train = given.train
    zero = given.zero
    on_gpus = spec.launch.device == "cuda"
    if on_gpus and given.launch.processes != "auto":
        yield Change("launch.processes=auto", 1, "every GPU takes a share")
    if not on_gpus and int(spec.launch.processes) > 1:
        yield Change("launch.processes=1", 2, "one CPU rank")
    if zero.stage < 3:
        yield Change("zero.stage=3", 2, "weights are partitioned too")
    if zero.resident not in ("auto", False):
        yield Change("zero.resident=auto", 1, "weights are gathered for each use")
    if train.micro_batch_size not in ("auto", 1):
        yield Change("train.micro_batch_size=auto", 1, "more micro-batches")
    if zero.gather_for_generation is True:
        yield Change("zero.gather_for_generation=auto", 3, "weights are gathered for each sampled token")
    if train.cache_tokens != "auto":
        yield Change("train.cache_tokens=auto", 1, "fewer completions are sampled at once")
    if train.gradient_checkpointing is False:
        yield Change("train.gradient_checkpointing=true", 3, "each block runs twice")
    if train.tiled_mlp is False and workload.activations.tiled:
        yield Change("train.tiled_mlp=auto", 4, "each MLP runs in tiles, and once more")
    if zero.sequence_parallel not in ("auto", spec.launch.ranks) and not workload.split_obstacle:
        yield Change("zero.sequence_parallel=auto", 5, "more ranks share each row")
    if on_gpus and zero.offload_activations is False and workload.activations.offloaded:
        yield Change("zero.offload_activations=auto", 6, "checkpointed activations wait in RAM")
    if on_gpus and zero.offload_activations is True:  # What is short may be the RAM.
        yield Change("zero.offload_activations=false", 6, "activations stay on the GPUs")
    if on_gpus and zero.offload == "none":
        yield Change("zero.offload=optimizer", 10, "the optimizer steps on the CPU")
    if on_gpus and zero.offload != "all":
        yield Change("zero.offload=all", 20, "weights and optimizer wait in RAM")


def _changes_to_result(spec: Spec, workload: Workload) -> Iterator[Change]:
    if spec.launch.device == "cuda" and spec.train.precision == "fp32":
        yield Change("train.precision=auto", 1, "16-bit arithmetic", True)
    if not spec.lora and not spec.trains_controlnet:
        yield Change("lora.rank=16", 2, "a LoRA, not every weight", True)
    if spec.is_pipeline and not spec.model.quantize:  # Images show the rounding of 4 bits more than text does.
        yield Change("model.quantize=fp8", 2, "frozen weights in 8 bits", True)
    if (spec.is_language_model or spec.is_pipeline) and spec.model.quantize != "nf4":
        yield Change("model.quantize=nf4", 3, "frozen weights in 4 bits", True)
    if spec.distill and spec.distill.quantize != "nf4":
        yield Change("distill.quantize=nf4", 2, "the teacher in 4 bits", True)
    if spec.is_language_model:
        effect = "longer prompts are dropped" if spec.takes_prompts else "longer rows are split or cut"
        for step, length in enumerate(_max_lengths(spec, workload)):
            yield Change(f"data.max_length={length}", 6 + step, effect, True)
    for step, length in enumerate(_lengths_below(spec.grpo.max_new_tokens)[:3] if spec.grpo else ()):
        yield Change(f"grpo.max_new_tokens={length}", 6 + step, "shorter completions", True)
    for step, length in enumerate(_lengths_below(spec.distill.new_tokens)[:3] if spec.distill else ()):
        yield Change(f"distill.max_new_tokens={length}", 6 + step, "the student writes shorter answers", True)
    if spec.is_pipeline:
        yield from _changes_to_a_pipeline(spec, workload.sample_size)


def _changes_to_a_pipeline(spec: Spec, sample_size: tuple[int, int]) -> Iterator[Change]:
    """Those that need the task built anew. The cache and the samples' size leave the trained weights as they are."""
    if not spec.data.cache:
        yield Change("data.cache=true", 1, "frozen encoders run once, and are freed")
    if not spec.lora and spec.train.optimizer == "adamw":
        yield Change("train.optimizer=adamw_8bit", 1, "Adam's moments in 8 bits", True)
    if spec.model.quantize and not spec.model.quantize_encoders:
        yield Change("model.quantize_encoders=true", 1, "the text encoders are quantized too", True)
    trained = spec.train.components or []
    if {HIGH_NOISE, LOW_NOISE} <= set(trained) and not (spec.lora and spec.eval.prompts):  # Samples load both.
        others = ",".join(name for name in trained if name != HIGH_NOISE)
        yield Change(f"train.components={others}", 2, f"one denoiser, and the {HIGH_NOISE} in a run of its own", True)
    for step, quarters in enumerate((3, 2)):
        width, height = (_fraction_of(one, quarters) for one in sample_size)
        if width * height >= SHORTEST["eval.size"] ** 2:
            yield Change(f"eval.size={width}x{height}", 1 + step, "smaller samples")
    if frames := spec.data.frames:
        lengths = [frames] if isinstance(frames, int) else frames
        for step, most in enumerate(_frames_below(spec.eval.frames or max(lengths)) if spec.eval.prompts else ()):
            yield Change(f"eval.frames={most}", 1 + step, "shorter samples")
        for step, most in enumerate(_frames_below(max(lengths))):
            yield Change(f"data.frames={_capped(lengths, most)}", 5 + step, "shorter clips", True)
    for step, quarters in enumerate((3, 2)):
        if (most := _fraction_of(spec.data.largest_resolution or 0, quarters)) >= SHORTEST["data.resolution"]:
            effect = "smaller frames" if frames else "smaller images"
            yield Change(f"data.resolution={_capped(spec.data.resolutions, most)}", 6 + step, effect, True)


def _capped(numbers: Iterable[int], most: int) -> str:
    """The value of a key that takes one number or a list, with none above `most`."""
    capped = sorted({min(one, most) for one in numbers})
    return str(capped[0]) if len(capped) == 1 else f"[{','.join(map(str, capped))}]"


def _frames_below(frames: int) -> list[int]:
    """About three quarters, a half and a quarter as many."""
    fewer = {(frames - 1) * quarters // 4 // FRAME_STEP * FRAME_STEP + 1 for quarters in (3, 2, 1)}
    return sorted((count for count in fewer if count >= SHORTEST["data.frames"]), reverse=True)


def _fraction_of(side: int, quarters: int) -> int:
    """So many quarters of an image's side, as a multiple of 64, which every family takes."""
    return side * quarters // 256 * 64


def _combinations(changes: Iterable[Change]) -> list[tuple[Change, ...]]:
    """Every combination with each key at most once, cheapest first."""
    by_key = [[None, *group] for _, group in itertools.groupby(changes, key=lambda change: change.key)]
    sets = (tuple(filter(None, chosen)) for chosen in itertools.product(*by_key))
    return sorted(sets, key=lambda chosen: sum(change.cost for change in chosen))


def _offload_cost(changes: tuple[Change, ...]) -> int:
    return sum(change.cost for change in changes if change.key == "zero.offload")


class ComponentFacts(NamedTuple):
    """A row of the plan's table of models. `plan --json` prints these fields by name."""

    name: str
    parameters: int
    trainable_parameters: int
    dtype: str  # of most of its bytes
    freed_before_step_1: bool
    never_partitioned: bool


class Disk(NamedTuple):
    """A run's disk space, in bytes. `plan --json` prints these fields by name."""

    download: int
    checkpoint: int
    export: int
    least: int  # in `output`, at its fullest
    most: int
    free: int | None  # None for another machine


class NextAction(NamedTuple):
    """What `train` would do with what `output` holds. `plan --json` prints these fields by name."""

    action: Literal["start", "continue", "nothing", "refuse"]
    step: int
    text: str


@dataclass(frozen=True)
class Forecast:
    """A job as `train` would run it, worked out with no weights."""

    spec_file: SpecFile
    machine: Machine
    task: Task
    plan: Plan
    preview: DataPreview | None
    notes: list[str]
    remedies: list[Remedy]
    download: int  # bytes
    assumed: list[Path]  # the folders whose shapes come from their config alone
    next_action: NextAction

    @property
    def memory(self) -> Memory:
        assert self.plan.memory
        return self.plan.memory

    @property
    def least_memory(self) -> Memory:
        assert self.plan.least_memory
        return self.plan.least_memory

    @property
    def components(self) -> list[ComponentFacts]:
        facts = []
        for name, component in self.task.components.items():
            parameters = list(component.module.parameters())
            if not parameters:
                continue
            types = Counter[str]()
            for parameter in parameters:
                stored = _PRECISION_NAMES.get(parameter.dtype, str(parameter.dtype))
                types[self.plan.spec.train.precision if parameter.requires_grad else stored] += parameter.nbytes
            sizes = ModelSizes.of([component])
            dtype = next(iter(component.quantized), None) or max(types, key=types.__getitem__)
            is_freed = not component.is_kept
            facts.append(ComponentFacts(name, sizes.parameters, sizes.trainable, dtype, is_freed, component.is_whole))
        return facts

    @property
    def disk(self) -> Disk:
        plan = self.plan
        output = Path(plan.spec.output).absolute()
        export = result_bytes(self.task, plan)
        existing = next(folder for folder in (output, *output.parents) if folder.exists())
        free = shutil.disk_usage(existing).free if self.machine.host_memory else None
        saves = plan.spec.checkpoint.every != "never" or plan.spec.export.select == "best"
        checkpoint = plan.checkpoint_bytes if saves else 0
        return Disk(self.download, checkpoint, export, *disk_needed(plan, export), free)


def result_bytes(task: Task, plan: Plan, start: int = 0) -> int:
    """The size of the results, and of the weights that stay from each step with samples or a checkpoint."""
    checkpoints, _ = _checkpoints_to_come(plan, start)
    kept = plan.samplings_after(start) * task.snapshot_bytes + checkpoints * task.exporter.kept_bytes
    return task.exporter.bytes + kept


def check_disk(run: RunFolder, plan: Plan, results: int, start: int, progress: Progress) -> None:
    """Refuses a run that is sure to fill the disk, and warns of one that will if it lasts. `results` is in bytes."""
    free = shutil.disk_usage(run.path).free
    present = sum(step <= start for step in run.saved_steps())
    least, most = disk_needed(plan, results, start, present)
    room = f"the disk of {run.path} has {_size(free)} free"
    if free < least:
        message = f"the result needs {_size(least)}, and {room}. Make room, or choose a folder on another disk."
        if least > results:
            message += (
                f" That is with checkpoints of {_size(plan.checkpoint_bytes)} each: all but the newest can be "
                "deleted, and see checkpoint.keep and checkpoint.every."
            )
        raise UsageError(message, "output")
    if free < most:
        progress.note(f"With its checkpoints the run may need {_size(most)}, and {room}. See checkpoint.keep.")


def disk_needed(plan: Plan, results: int, start: int = 0, present: int = 0) -> tuple[int, int]:
    """The least and the most bytes that the run adds at its fullest. `present` checkpoints are there already."""
    least, most = (_peak_bytes(plan, present, written, results) for written in _checkpoints_to_come(plan, start))
    spec = plan.spec
    if not (spec.data.eval and plan.saves_best) or plan.timetable.times_due(spec.eval.every, start) < 2:
        return least, most
    # The step with the lowest validation loss has a checkpoint, which goes only once a better one is whole.
    if spec.checkpoint.every != "never":
        return least, most + plan.checkpoint_bytes
    if spec.export.select == "best":
        return least + plan.checkpoint_bytes, plan.checkpoint_bytes + max(results, plan.checkpoint_bytes)
    return least, most


def _checkpoints_to_come(plan: Plan, start: int) -> tuple[int, int]:
    """The fewest and the most checkpoints that the run will write after step `start`."""
    every = plan.spec.checkpoint.every
    keep = plan.spec.checkpoint.keep
    if every == "never" or start == plan.steps:
        return 0, 0
    if plan.spec.checkpoint.seconds is None:
        count = plan.timetable.times_due(every, start)
        return count, count
    return 1, 1 if keep == "all" else keep + 1


def _peak_bytes(plan: Plan, present: int, written: int, results: int) -> int:
    keep = plan.spec.checkpoint.keep
    if keep == "all" or not written:
        return written * plan.checkpoint_bytes + results
    # An old checkpoint goes once a new one is whole, and before the result is written.
    most = min(present + written, max(keep, present) + 1)
    last = min(present + written, keep)
    return max((most - present) * plan.checkpoint_bytes, (last - present) * plan.checkpoint_bytes + results)
