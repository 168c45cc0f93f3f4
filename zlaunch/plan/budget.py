"""The GPU memory that a job is planned for: what is free, or less once the job has run out of it."""

import bisect
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from pydantic import BaseModel, Field, TypeAdapter

from zlaunch.cache import digest_of
from zlaunch.data.batches import HeaviestSearch, NumberedSteps, validation_batches
from zlaunch.errors import Activity
from zlaunch.files import write_json
from zlaunch.plan.hardware import Machine
from zlaunch.plan.long_rows import WORTHWHILE, LongRows, cheapest_within, options_for
from zlaunch.plan.memory import Memory, evaluation_bytes
from zlaunch.plan.plan import Plan, plan_for
from zlaunch.plan.workload import Workload
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec
from zlaunch.spec.load import flat
from zlaunch.tasks.base import Task

# The share of what `auto` still spends that each new plan gives up. So the fourth is the tightest.
CUTS = (1 / 3, 1 / 2, 2 / 3, 1)
NOISE = 0.01  # between two readings of the free memory
# A limit outlasts a change to these, since they take no GPU memory.
KEYS_WITHOUT_MEMORY = (
    "output", "report_to", "checkpoint.", "export.", "launch.", "eval.every", "train.steps", "train.epochs",
    "train.learning_rate", "train.schedule", "train.warmup_steps", "train.weight_decay", "train.max_grad_norm",
    "train.seed", "train.warmup_ratio", "train.min_lr_ratio", "train.betas", "train.epsilon", "lora.plus_ratio",
    "eval.patience", "eval.report_rows", "hub.", "train.max_grad_value", "train.noise_offset",
)  # fmt: skip


class Limit(BaseModel):
    """What a job has learnt by running out of memory, on one kind and number of GPUs."""

    gpus: str  # for a reader
    free_bytes: int = Field(gt=0)  # on each, at the time
    planned_bytes: int = Field(gt=0)  # what the job is planned for instead
    resident: float = Field(ge=0, le=1)  # the most that `zero.resident: auto` keeps gathered
    cache_tokens: int | None = Field(default=None, gt=0)  # the most that `train.cache_tokens: auto` is
    gathers: bool = True  # whether `zero.gather_for_generation: auto` may
    long_rows: LongRows = LongRows()  # the cheapest values that are still worth trying

    def of(self, free_bytes: int) -> int:
        """The bytes to plan for. With more or less memory free than there was, the plan takes the same share of it."""
        if self.free_bytes <= free_bytes <= self.free_bytes * (1 + NOISE):
            return self.planned_bytes
        return max(1, self.planned_bytes * free_bytes // self.free_bytes)


_LIMITS = TypeAdapter(dict[str, Limit])


class Budget:
    """Plans the job of `given`, the spec as written, and keeps its limits in the run folder."""

    def __init__(self, run: RunFolder, given: Spec) -> None:
        self._given = given
        self._path = run.memory_limits
        self._cuts = 0
        self._limits: dict[str, Limit] = {}
        with suppress(OSError, ValueError):  # At worst, the job runs out of memory once more.
            self._limits = _LIMITS.validate_json(self._path.read_bytes())

    def plan(self, task: Task, workload: Workload, machine: Machine) -> Plan:
        self._spec = task.spec
        self._workload = workload
        self._machine = machine
        vars(self).pop("_options", None)
        self._examples = task.examples.without_data()
        self._validation = task.validation and task.validation.without_data()
        limit = self._limit
        if self._cuts and limit:  # Memory that came free just now may be taken again as quickly.
            limit.free_bytes = max(limit.free_bytes, self._free_bytes)
        self._plan = self._within(limit)
        return self._plan

    @property
    def workload(self) -> Workload:
        return self._workload

    def notes(self) -> list[str]:
        if self._cuts or not self._limit:
            return []
        return [
            "This job has run out of GPU memory before, so it is planned more tightly than its estimate asks. "
            f"To plan afresh, delete {self._path}."
        ]

    def tighten(self, activity: Activity, free_bytes: int) -> tuple[Plan, bool] | None:
        """Plans again after memory ran out in `activity`. `free_bytes` is what is free now, with no rank left.

        Returns the next plan and whether another program took the memory, or None if no `auto` could help.
        """
        if activity is Activity.PRECOMPUTE and not self._spec.data.generates_class_images:
            return None  # The caches are filled before any `auto` has taken memory.
        free_before = self._free_bytes
        is_crowded = free_bytes < free_before * (1 - NOISE)
        old = self._limit or Limit(gpus=self._gpus, free_bytes=free_before, planned_bytes=free_before, resident=1)
        old = old.model_copy(update={"free_bytes": free_before, "planned_bytes": old.of(free_before)})
        cuts = CUTS[min(self._cuts, len(CUTS) - 1) :]
        has_micro_batches = activity is Activity.ROLLOUT and self._workload.rollout_rows
        if activity in (Activity.TRAINING, Activity.EVALUATION) or has_micro_batches:
            new = self._with_lighter_passes(old, activity, cuts, free_bytes if is_crowded else free_before)
            new = new or self._with_more_for_long_rows(old, activity)
        else:
            new = self._with_lighter_sampling(old, cuts[0]) if activity is Activity.GENERATION else None
            new = new or self._with_less_resident(old, cuts[0])
        if not new:
            return None
        if is_crowded:
            free_bytes = max(1, free_bytes)
            new = new.model_copy(update={"free_bytes": free_bytes, "planned_bytes": min(new.planned_bytes, free_bytes)})
        self._cuts += 1
        self._limits[self._key] = new
        if not is_crowded:  # The next start sees for itself whether that program is still there.
            write_json(self._path, _LIMITS.dump_python(self._limits))
        return self._within(new, new.free_bytes), is_crowded

    def _with_lighter_sampling(self, old: Limit, cut: float) -> Limit | None:
        """A limit with a smaller KV cache, or once that is at its least, without the whole model."""
        spec = self._plan.spec
        if not (generation := self._workload.activations.generation):
            return None
        if (
            self._given.train.cache_tokens == "auto"
            and (tokens := int(spec.train.cache_tokens)) > generation.least_tokens
        ):
            return old.model_copy(update={"cache_tokens": max(generation.least_tokens, int(tokens * (1 - cut)))})
        if self._given.zero.gather_for_generation == "auto" and spec.zero.gather_for_generation:
            return old.model_copy(update={"gathers": False})
        return None

    def _with_less_resident(self, old: Limit, cut: float) -> Limit | None:
        """A limit for the phases outside the passes, where the micro-batch and gradient checkpointing do not count."""
        resident = _resident(self._plan)
        if self._given.zero.resident != "auto" or not resident:
            return None
        return old.model_copy(update={"resident": int(100 * resident * (1 - cut)) / 100})

    def _with_lighter_passes(self, old: Limit, activity: Activity, cuts: tuple[float, ...], most: int) -> Limit | None:
        """A limit under which a pass takes less: by fewer resident weights, a smaller micro-batch or checkpointing."""
        used = self._used_width(activity)

        def spending(plan: Plan) -> tuple[float, ...]:
            return _resident(plan), min(_width(plan), used), not plan.spec.train.gradient_checkpointing

        def limit(planned_bytes: int) -> Limit:
            return old.model_copy(update={"planned_bytes": planned_bytes})

        def at(planned_bytes: int) -> tuple[float, ...]:
            return spending(self._within(limit(planned_bytes)))

        failed = spending(self._plan)
        tightest = at(1)
        # Evaluation keeps no activations, so gradient checkpointing is no help there.
        helpful = slice(None) if activity is Activity.TRAINING else slice(2)
        if not _saves(tightest[helpful], failed[helpful]):
            return None
        # The failed settings may have left most of the memory unused. Only between these two does the plan change.
        budgets = range(1, old.planned_bytes + 1)
        low = bisect.bisect(budgets, False, key=lambda budget: _saves(tightest, at(budget)))
        high = bisect.bisect(budgets, False, key=lambda budget: not _saves(at(budget), failed))
        high = max(low, min(high, most))
        tried = [*(round(high - cut * (high - low)) for cut in cuts), 1]
        return limit(next(budget for budget in tried if _saves(at(budget)[helpful], failed[helpful])))

    def _with_more_for_long_rows(self, old: Limit, activity: Activity) -> Limit | None:
        """The next values of the keys for long rows that save enough. What they free is not spent again."""
        options = self._options
        failed = LongRows.of(self._plan.spec)

        def taken(one: LongRows, memory: Memory) -> float:
            if activity is Activity.TRAINING:
                return memory.in_a_pass
            return evaluation_bytes(one.applied_to(self._plan.spec), self._workload, self._workload.longest_validation)

        enough = taken(failed, options[failed]) - WORTHWHILE * options[failed].peak
        better = next((one for one, memory in options.items() if one > failed and taken(one, memory) <= enough), None)
        return better and old.model_copy(update={"long_rows": better, "planned_bytes": 1})

    def _used_width(self, activity: Activity) -> int:
        """The `_width` that the last plan's heaviest micro-batch really took, or 0 if it was a single row."""
        plan = self._plan
        rows = int(plan.spec.train.micro_batch_size)
        examples = self._examples
        schedule: NumberedSteps = plan.timetable.rows()
        if activity is Activity.EVALUATION and self._validation:
            examples = self._validation
            schedule = enumerate(validation_batches(examples, rows * plan.spec.data_ranks))
        by_rank = HeaviestSearch(examples, plan.spec.data_ranks, rows, plan.most_tokens).heaviest(schedule)
        heaviest = max(batch for batches in by_rank for batch in batches)
        if len(heaviest.rows) == 1:
            return 0
        return heaviest.load if plan.most_tokens else len(heaviest.rows)

    def _within(self, limit: Limit | None, free_bytes: int | None = None) -> Plan:
        if not limit:
            return plan_for(self._spec, self._workload, self._machine)
        free_bytes = free_bytes or self._free_bytes
        smaller = replace(self._machine, gpu_memory=limit.of(free_bytes))
        # The keys for long rows are the last resort, so a cut in the planned bytes does not turn them on.
        options = self._options
        worth_trying = {one: memory for one, memory in options.items() if one >= limit.long_rows}
        plan = plan_for(self._spec, self._workload, smaller, cheapest_within(worth_trying or options, free_bytes))
        if (spec := self._capped(plan, limit)) != plan.spec:
            plan = replace(plan_for(spec, self._workload, smaller), most_tokens=plan.most_tokens)
        # The screen compares the estimate with the real card.
        taken = self._machine.gpu_memory - free_bytes
        memory, least = (one and replace(one, room=free_bytes, taken=taken) for one in (plan.memory, plan.least_memory))
        return replace(plan, memory=memory, least_memory=least)

    def _capped(self, plan: Plan, limit: Limit) -> Spec:
        """The plan's spec, with what was `auto` outside the passes held to the limit."""
        given, train, zero = self._given, plan.spec.train, plan.spec.zero
        if given.zero.resident == "auto" and _resident(plan) > limit.resident:
            zero = zero.but(resident=limit.resident or False)
        if given.zero.gather_for_generation == "auto" and not limit.gathers:
            zero = zero.but(gather_for_generation=False)
        if given.train.cache_tokens == "auto" and limit.cache_tokens:
            train = train.but(cache_tokens=min(int(train.cache_tokens), limit.cache_tokens))
        return plan.spec.but(train=train, zero=zero)

    @cached_property
    def _options(self) -> dict[LongRows, Memory]:
        return options_for(self._spec, self._workload, self._machine)

    @property
    def _limit(self) -> Limit | None:
        return self._limits.get(self._key) if self._spec.launch.device == "cuda" else None

    @property
    def _free_bytes(self) -> int:
        return self._machine.memory_per_rank(self._spec)

    @property
    def _gpus(self) -> str:
        return f"{self._spec.launch.ranks} x {self._machine.gpu_name}"

    @property
    def _key(self) -> str:
        settings = {
            key: value for key, value in flat(self._given.as_written()) if not key.startswith(KEYS_WITHOUT_MEMORY)
        }
        return digest_of([self._gpus, settings])


def _resident(plan: Plan) -> float:
    """The share of the weights that stays gathered, where that takes memory."""
    return float(plan.spec.zero.resident) if plan.spec.zero.stage == 3 and plan.ranks > 1 else 0


def _width(plan: Plan) -> int:
    """What bounds a micro-batch: its tokens if sequences are packed, and else its rows."""
    return plan.most_tokens or int(plan.spec.train.micro_batch_size)


def _saves(new: tuple[float, ...], old: tuple[float, ...]) -> bool:
    """Whether `new` spends less than `old` on anything."""
    return any(after < before for after, before in zip(new, old, strict=True))
