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
Count = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Place = Annotated[Text, AfterValidator(expand_home)]
Names = Annotated[list[Text], BeforeValidator(_comma_separated)]
Column = Literal[
    "text", "prompt", "completion", "messages", "tools", "instruction", "input", "output", "system", "history",
    "conversations",
]  # fmt: skip

EVERY_LINEAR_LAYER = "all-linear"
PLAIN_TEMPLATE = "plain"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class ModelSpec(Section):
    path: Place
    revision: Text | None = None
    trust_remote_code: bool = False
    attention: Literal["auto", "sdpa", "eager"] = "auto"
    chat_template: Place | None = None


class DataSpec(Section):
    path: Annotated[list[Place], Field(min_length=1), BeforeValidator(_listed)]
    split: Text | None = None
    subset: Text | None = None
    eval: Annotated[float, Field(gt=0, lt=1)] | Place | None = None
    columns: dict[str, Column] = {}
    shuffle: bool = True
    max_length: Annotated[int, Field(ge=2)] | None = None


class LoraSpec(Section):
    rank: Count = 16
    alpha: Count | Positive | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    targets: Annotated[Names, Field(min_length=1)] = [EVERY_LINEAR_LAYER]
    also_train: Names = []


class TrainSpec(Section):
    epochs: Count | Positive | None = None
    steps: Count | None = None
    batch_size: Count = 16
    micro_batch_size: Auto | Count = "auto"
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Positive | None = None
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: Size = 0
    weight_decay: Amount = 0.0
    max_grad_norm: Amount = 1.0
    precision: Literal["auto", Precision] = "auto"
    gradient_checkpointing: Auto | bool = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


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
    stage: Literal[3] = 3
    offload: Literal["none", "optimizer", "all"] = "none"
    deepspeed: DeepSpeedSpec = DeepSpeedSpec()


class LaunchSpec(Section):
    processes: Auto | Annotated[int, Field(ge=1, le=256)] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    timeout: Annotated[int, Field(ge=1, le=7 * 24 * 3600)] = 1800


class EvalSpec(Section):
    every: Count = 500
    prompts: Annotated[list[Text], BeforeValidator(_listed)] = []
    max_new_tokens: Count = 64


class ExportSpec(Section):
    merge: bool = False
    dtype: Literal["auto", Precision] = "auto"


class Spec(Section):
    task: Literal["sft"]
    model: ModelSpec
    data: DataSpec
    output: Place
    lora: LoraSpec | None = None
    train: TrainSpec = TrainSpec()
    zero: ZeroSpec = ZeroSpec()
    launch: LaunchSpec = LaunchSpec()
    eval: EvalSpec = EvalSpec()
    export: ExportSpec = ExportSpec()

    def with_defaults(self) -> Self:
        """Fills in the defaults that depend on other keys alone."""
        train = self.train.but(
            epochs=self.train.epochs or (None if self.train.steps else 1),
            learning_rate=self.train.learning_rate or (2e-4 if self.lora else 1e-5),
        )
        lora = self.lora and self.lora.but(
            alpha=self.lora.alpha or 2 * self.lora.rank,
            targets=[EVERY_LINEAR_LAYER if name in ("all", "all_linear") else name for name in self.lora.targets],
        )
        return self.but(train=train, lora=lora)
