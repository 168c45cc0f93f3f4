"""Every key of the spec, with its type and default. docs/spec.md describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from zlaunch.spec.paths import expand_home


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _comma_separated(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


Auto = Literal["auto"]
Precision = Literal["bf16", "fp16", "fp32"]
Tracker = Literal["tensorboard", "wandb", "mlflow", "trackio"]
Count = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Place = Annotated[Text, AfterValidator(expand_home)]
Names = Annotated[list[Text], BeforeValidator(_comma_separated)]
Column = Literal[
    "text", "prompt", "completion", "messages", "tools", "instruction", "input", "output", "system", "history",
    "conversations", "image", "images", "chosen", "rejected", "rejected_response",
]  # fmt: skip

EVERY_LINEAR_LAYER = "all-linear"
PLAIN_TEMPLATE = "plain"
SCRIPT = "script"  # the task of `zlaunch run`
_OF_BUILT_IN_TASKS = {"data.columns", "data.max_length", "lora.init", "export.merge"}
_OF_LANGUAGE_MODELS = {
    *_OF_BUILT_IN_TASKS,
    "model.trust_remote_code", "model.attention", "model.chat_template", "model.add_tokens", "model.quantize",
    "lora.also_train",
    "train.packing", "train.liger",
    "eval.max_new_tokens",
}  # fmt: skip
# Any other key is for every task.
TASK_KEYS = {
    "sft": {*_OF_LANGUAGE_MODELS, "model.processor", "train.components"},
    "dpo": {*_OF_LANGUAGE_MODELS, "train.beta"},
    "diffusion": {
        *_OF_BUILT_IN_TASKS,
        "model.config", "data.resolution", "data.buckets", "data.flip", "data.caption_dropout", "data.prompt",
        "data.prior", "data.cache", "train.components", "train.snr_gamma", "train.timestep_sampling",
        "train.timestep_shift", "train.guidance", "eval.inference_steps", "eval.guidance",
    },
}  # fmt: skip
OWN_CODE_KEYS = {"model.trust_remote_code", "lora.also_train", "eval.max_new_tokens"}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class ModelSpec(Section):
    path: Place = ""  # the user's own code needs none
    revision: Text | None = None
    trust_remote_code: bool = False
    attention: Literal["auto", "sdpa", "eager"] = "auto"
    chat_template: Place | None = None
    config: Place | None = None
    add_tokens: Annotated[list[Text], BeforeValidator(_listed)] = []
    quantize: Literal["nf4"] | None = None
    processor: dict[str, Any] = {}


class PriorSpec(Section):
    prompt: Text | None = None
    path: Place | None = None
    count: Annotated[int, Field(ge=1, le=100_000)] | None = None
    weight: Amount = 1.0


class DataSpec(Section):
    path: Annotated[list[Place], Field(min_length=1), BeforeValidator(_listed)] = []
    split: Text | None = None
    subset: Text | None = None
    eval: Annotated[float, Field(gt=0, lt=1)] | Place | None = None
    columns: dict[str, Column] = {}
    shuffle: bool = True
    max_length: Annotated[int, Field(ge=2)] | None = None
    resolution: Annotated[int, Field(ge=1, le=8192)] | None = None
    buckets: bool = True
    flip: bool = False
    caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    prompt: Text | None = None
    prior: PriorSpec | None = None
    cache: Auto | bool = "auto"


class LoraSpec(Section):
    rank: Count = 16
    alpha: Count | Positive | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    targets: Annotated[Names, Field(min_length=1)] = []  # the task's own choice
    also_train: Names = []
    init: Place | None = None


class TrainSpec(Section):
    components: Annotated[Names, Field(min_length=1)] | None = None
    epochs: Count | Positive | None = None
    steps: Count | None = None
    batch_size: Count = 16
    micro_batch_size: Auto | Count = "auto"
    packing: Auto | bool = "auto"
    liger: Auto | bool = "auto"
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Positive | dict[str, Positive] | None = None
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: Size = 0
    weight_decay: Amount = 0.0
    max_grad_norm: Amount = 1.0
    precision: Literal["auto", Precision] = "auto"
    gradient_checkpointing: Auto | bool = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    snr_gamma: Positive | None = None
    timestep_sampling: Literal["uniform", "logit_normal"] | None = None
    timestep_shift: Positive | None = None
    guidance: Amount | None = None
    beta: Positive | None = None


class ZeroOptimizationSpec(Section):
    """The keys of DeepSpeed's `zero_optimization` that tune speed and memory and leave the result alone."""

    contiguous_gradients: bool | None = None
    overlap_comm: bool | None = None
    reduce_scatter: bool | None = None
    reduce_bucket_size: Count | None = None
    sub_group_size: Count | None = None
    memory_efficient_linear: bool | None = None
    stage3_allgather_sequential: bool | None = None
    stage3_max_live_parameters: Size | None = None
    stage3_max_reuse_distance: Size | None = None
    stage3_model_persistence_threshold: Size | None = None
    stage3_param_persistence_threshold: Size | None = None
    stage3_prefetch_bucket_size: Size | None = None


class DeepSpeedSpec(Section):
    """An allow-list, since DeepSpeed passes over keys that it does not know."""

    zero_optimization: ZeroOptimizationSpec = ZeroOptimizationSpec()
    communication_data_type: Precision | None = None
    wall_clock_breakdown: bool | None = None


class ZeroSpec(Section):
    stage: Annotated[int, Field(ge=1, le=3)] = 3
    offload: Literal["none", "optimizer", "all"] = "none"
    resident: Auto | bool | Annotated[float, Field(ge=0, le=1)] = "auto"
    deepspeed: DeepSpeedSpec = DeepSpeedSpec()


class LaunchSpec(Section):
    processes: Auto | Annotated[int, Field(ge=1, le=256)] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    timeout: Annotated[int, Field(ge=1, le=7 * 24 * 3600)] = 1800
    nodes: Auto | Annotated[int, Field(ge=1, le=4096)] = "auto"
    node_rank: Size | None = None
    address: Text | None = None

    @property
    def ranks(self) -> int:
        """Over all machines, once `processes` is resolved."""
        return int(self.processes) * (1 if self.nodes == "auto" else self.nodes)


class CheckpointSpec(Section):
    every: Count | Literal["never"] | Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]+)?[smh]$")] = "15m"
    keep: Count | Literal["all"] = 2

    @property
    def seconds(self) -> float | None:
        """Between checkpoints, if `every` is a time."""
        if isinstance(self.every, int) or self.every == "never":
            return None
        return float(self.every[:-1]) * {"s": 1, "m": 60, "h": 3600}[self.every[-1]]


class EvalSpec(Section):
    every: Count = 500
    prompts: Annotated[list[Text], BeforeValidator(_listed)] = []
    max_new_tokens: Count = 64
    inference_steps: Annotated[int, Field(ge=1, le=999)] | None = None
    guidance: Amount | None = None


class ExportSpec(Section):
    merge: bool = False
    dtype: Literal["auto", Precision] = "auto"


class Spec(Section):
    task: Annotated[str, Field(pattern=r"^(sft|dpo|diffusion|script|.+\.py:\w+)$")]
    model: ModelSpec = ModelSpec()
    data: DataSpec = DataSpec()
    output: Place
    lora: LoraSpec | None = None
    train: TrainSpec = TrainSpec()
    zero: ZeroSpec = ZeroSpec()
    launch: LaunchSpec = LaunchSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    eval: EvalSpec = EvalSpec()
    export: ExportSpec = ExportSpec()
    report_to: Annotated[list[Tracker], BeforeValidator(_comma_separated)] = []
    options: dict[str, Any] = {}

    @property
    def is_own_code(self) -> bool:
        return self.task not in TASK_KEYS

    @property
    def usual_learning_rate(self) -> float:
        of_a_lora, in_full = (1e-5, 1e-6) if self.task == "dpo" else (2e-4, 1e-5)
        return of_a_lora if self.lora else in_full

    @property
    def other_tasks_keys(self) -> dict[str, set[str]]:
        """By section: the keys that mean nothing to this spec's task."""
        sections: dict[str, set[str]] = {}
        for key in sorted(set().union(*TASK_KEYS.values()) - TASK_KEYS.get(self.task, OWN_CODE_KEYS)):
            section, name = key.split(".")
            sections.setdefault(section, set()).add(name)
        return sections

    def as_written(self) -> dict[str, Any]:
        """The values of a spec file that says all of this."""
        values = self.model_dump(exclude=self.other_tasks_keys, exclude_none=True)
        for section, name in ((values["model"], "path"), (values["data"], "path"), (values, "options")):
            if not section[name]:
                del section[name]
        return values

    def with_defaults(self) -> Self:
        """Fills in the defaults that depend on other keys alone."""
        train, data, lora = self.train, self.data, self.lora
        train = train.but(learning_rate=train.learning_rate or self.usual_learning_rate)
        if not train.steps and not train.epochs:
            train = train.but(steps=1000) if self.task == "diffusion" else train.but(epochs=1)
        if self.task == "diffusion" and "batch_size" not in train.model_fields_set:
            train = train.but(batch_size=4)
        if self.task == "dpo":
            train = train.but(beta=train.beta or 0.1)
        if data.prior and not data.prior.path and not data.prior.count:
            data = data.but(prior=data.prior.but(count=100))
        if lora:
            lora = lora.but(targets=[EVERY_LINEAR_LAYER if t in ("all", "all_linear") else t for t in lora.targets])
        if lora and not lora.init:  # an adapter to start from brings its own
            targets = lora.targets or ([] if self.task == "diffusion" else [EVERY_LINEAR_LAYER])
            lora = lora.but(alpha=lora.alpha or 2 * lora.rank, targets=targets)
        return self.but(train=train, data=data, lora=lora)
