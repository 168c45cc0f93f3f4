"""Every task and every optimizer, each as one row of a table. docs/architecture.md says how to add one.

A row names its code and imports none of it, so a spec is checked without torch.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

Column = Literal[
    "text", "prompt", "completion", "messages", "tools", "instruction", "input", "output", "system", "history",
    "conversations", "image", "images", "chosen", "rejected", "rejected_response", "reasoning", "chat_template_kwargs",
    "label", "text_pair", "score", "margin", "video", "ignore",
]  # fmt: skip
COLUMNS = frozenset(get_args(Column)) - {"video"}  # Only diffusion reads clips.
_OF_CLASSIFIERS = {"label", "text_pair", "score", "margin"}
EVERY_LINEAR_LAYER = "all-linear"


@dataclass(frozen=True)
class Modality:
    """What all tasks on one kind of model have in common."""

    keys: Set[str]  # A spec key that no modality or task lists is for every task.
    example: str = "row"
    size_unit: str = "tokens"  # what the plan counts in a micro-batch
    length: Mapping[str, int] = field(default_factory=lambda: {"epochs": 1})  # of a run whose spec gives none
    lora_targets: tuple[str, ...] = (EVERY_LINEAR_LAYER,)
    lora_alpha_per_rank: int = 2
    gpu_activation_margin: float = 1
    library_bytes: int = 0  # the RAM that its own libraries add to each process
    shares_cache: bool = False  # whether ranks fill the cache for each other, so that all nodes must mount it


_BUILT_IN_KEYS = {"data.columns", "data.max_length", "lora.init", "export.merge"}
LANGUAGE = Modality(
    keys={
        *_BUILT_IN_KEYS,
        "model.trust_remote_code", "model.attention", "model.chat_template", "model.add_tokens", "model.quantize",
        "model.template_options", "model.eos_token", "model.quantize_experts", "model.overrides",
        "data.overflow", "data.template", "data.system", "data.reasoning",
        "lora.also_train", "lora.train_tokens", "lora.routers", "lora.frozen_experts", "train.router_aux_loss",
        "train.packing", "train.liger", "train.batch_tokens",
        "eval.max_new_tokens", "eval.report_rows",
    },
)  # fmt: skip
PIPELINE = Modality(
    keys={
        *_BUILT_IN_KEYS,
        "model.config", "data.resolution", "data.buckets", "data.flip", "data.caption_dropout", "data.prompt",
        "data.prior", "data.cache", "train.components", "train.snr_gamma", "train.timestep_sampling",
        "train.timestep_shift", "train.guidance", "eval.inference_steps", "eval.guidance",
        "model.quantize", "model.variant", "model.parts", "model.clip_skip", "model.training_adapter",
        "data.trigger", "data.shuffle_tags", "data.keep_tags", "data.tag_dropout", "data.masks", "data.unmasked_weight",
        "lora.factor", "lora.conv_rank", "lora.conv_alpha", "eval.negative", "eval.size", "export.comfyui",
        "model.quantize_encoders", "train.noise_offset", "train.logit_std", "train.loss_weighting",
        "model.overrides", "data.control", "data.frames", "data.fps", "eval.frames", "train.first_frame",
    },
    example="image",
    size_unit="pixels",
    length={"steps": 1000},
    lora_targets=(),  # The family chooses them.
    lora_alpha_per_rank=1,
    gpu_activation_margin=1.5,  # cuDNN's workspaces are not traced, and no GPU figure bounds them.
    library_bytes=70_000_000,
    shares_cache=True,
)  # fmt: skip
CUSTOM = Modality(
    keys={"model.trust_remote_code", "lora.also_train", "lora.routers", "lora.frozen_experts", "eval.max_new_tokens"}
)


@dataclass(frozen=True)
class TaskRow:
    """All that is known of a task before its code is imported."""

    code: str  # "module:Class", a subclass of `Task`
    modality: Modality
    unit: str = "tokens"  # what a step's loss is the mean over, as metrics.jsonl names it
    sequences: int = 1  # in one example
    classifies: bool = False  # whether its model gives each text a label, in place of writing tokens
    scores: bool = False  # whether it gives each text a score
    section: str = ""  # of the spec, which it needs, and no other task takes
    extra_keys: Set[str] = frozenset()  # the spec keys that it takes beyond its modality's
    refused_keys: Set[str] = frozenset()  # those of its modality that it does not take
    train_defaults: Mapping[str, Any] = field(default_factory=dict)
    lora_learning_rate: float = 2e-4
    full_learning_rate: float = 1e-5
    columns: Set[str] = COLUMNS  # those that `data.columns` may map to
    columns_advice: str = ""

    @property
    def keys(self) -> set[str]:
        return {*self.modality.keys, *self.extra_keys} - set(self.refused_keys)


_OF_SAMPLING = {"train.cache_tokens", "zero.gather_for_generation"}
TASKS = {
    "sft": TaskRow(
        "zlaunch.tasks.language.sft:Sft",
        LANGUAGE,
        extra_keys={"model.processor", "train.components", "data.train_on"},
        columns=COLUMNS - {"chosen", "rejected", "rejected_response", *_OF_CLASSIFIERS},
        columns_advice="For preferences, write `task: dpo`; for answers marked good or bad, `task: kto`; for scores, "
        "`task: reward`; and for labels, `task: classify`.",
    ),
    "dpo": TaskRow(
        "zlaunch.tasks.language.dpo:Dpo",
        LANGUAGE,
        unit="pairs",
        sequences=2,
        extra_keys={
            "model.processor",
            "train.components",
            "train.beta",
            "train.reference",
            "train.loss",
            "train.margin",
            "train.label_smoothing",
            "train.sft_weight",
            "train.sft_prompts",
        },
        train_defaults={"beta": 0.1},
        lora_learning_rate=1e-5,
        full_learning_rate=1e-6,
        columns=COLUMNS - {"text", "completion", "output", *_OF_CLASSIFIERS},
        columns_advice="It takes chosen and rejected texts. For single answers with a label, write `task: kto`.",
    ),
    "kto": TaskRow(
        "zlaunch.tasks.language.kto:Kto",
        LANGUAGE,
        unit="examples",
        extra_keys={
            "model.processor",
            "train.components",
            "train.beta",
            "train.reference",
            "train.desirable_weight",
            "train.undesirable_weight",
        },
        train_defaults={"beta": 0.1},
        lora_learning_rate=1e-5,
        full_learning_rate=1e-6,
        columns=COLUMNS - {"text", "text_pair", "score", "margin"},
        columns_advice="It takes a prompt, a completion and a label, or pairs. For scores, write `task: reward`.",
    ),
    "reward": TaskRow(
        "zlaunch.tasks.language.reward:Reward",
        LANGUAGE,
        unit="examples",
        scores=True,
        extra_keys={"train.center_rewards"},
        refused_keys={"lora.train_tokens", "eval.max_new_tokens"},
        columns=COLUMNS - {"image", "images"},
        columns_advice="A reward model reads text only.",
    ),
    "distill": TaskRow(
        "zlaunch.tasks.language.distill:Distill",
        LANGUAGE,
        section="distill",
        extra_keys={*_OF_SAMPLING, "data.train_on"},
        columns=COLUMNS - {"image", "images", "chosen", "rejected", "rejected_response", *_OF_CLASSIFIERS},
        columns_advice="It takes the text layouts of `task: sft`.",
    ),
    "grpo": TaskRow(
        "zlaunch.tasks.language.grpo.task:Grpo",
        LANGUAGE,
        section="grpo",
        extra_keys={*_OF_SAMPLING, "train.reference"},
        refused_keys={"train.batch_tokens", "data.overflow", "eval.report_rows"},
        lora_learning_rate=1e-5,
        full_learning_rate=1e-6,
        columns=COLUMNS
        - {"image", "images", "text", "chosen", "rejected", "rejected_response", "reasoning", *_OF_CLASSIFIERS},
        columns_advice="Map yours to prompt, and an answer to completion. Rewards get every column by its own name.",
    ),
    "classify": TaskRow(
        "zlaunch.tasks.language.classify:Classify",
        LANGUAGE,
        unit="examples",
        classifies=True,
        refused_keys={
            "model.chat_template",
            "model.template_options",
            "model.eos_token",
            "data.template",
            "data.system",
            "data.reasoning",
            "lora.train_tokens",
            "eval.max_new_tokens",
        },
        columns={"text", "prompt", "completion", "ignore", "label", "text_pair"},
        columns_advice="Map your columns to text and label.",
    ),
    "diffusion": TaskRow(
        "zlaunch.tasks.diffusion.task:Diffusion",
        PIPELINE,
        unit="images",
        train_defaults={"batch_size": 4},
        lora_learning_rate=1e-4,
        columns={"image", "video", "text", "prompt"},
        columns_advice="Map your columns to image (or video) and text.",
    ),
}
# Under each `train.loss`, `task: dpo` has fewer keys, and may have other defaults.
DPO_LOSSES = {
    "sigmoid": replace(TASKS["dpo"], refused_keys={"train.margin", "train.sft_prompts"}),
    "ipo": replace(TASKS["dpo"], refused_keys={"train.margin", "train.sft_prompts", "train.label_smoothing"}),
    "orpo": replace(
        TASKS["dpo"],
        refused_keys={"train.reference", "train.margin", "train.label_smoothing"},
        train_defaults={"beta": 0.1, "sft_weight": 1.0},
        lora_learning_rate=5e-5,
        full_learning_rate=8e-6,
    ),
    "simpo": replace(
        TASKS["dpo"], refused_keys={"train.reference", "train.sft_prompts"}, train_defaults={"beta": 2.0, "margin": 0.5}
    ),
}
# The row of `task: my_task.py:MyTask`, and of a script.
CUSTOM_TASK = TaskRow("zlaunch.tasks.custom.task:WrappedCustomTask", CUSTOM, unit="examples")


@dataclass(frozen=True)
class OptimizerRow:
    """An optimizer. ZeRO hands it flat slices, so it is element-wise, or a `Sharded` of `zero/sharded.py`."""

    code: str  # "module:function", which takes the parameter groups and the spec's `train` section
    about: str  # for docs/spec.md
    state: tuple[str, ...] = ()  # the fp32 tensors that a checkpoint has for each weight, by their keys in its `state`
    betas: tuple[float, float] | None = None  # the default of `train.betas`, which is refused without one
    epsilon: float | None = None  # likewise
    package: str = ""  # on PyPI, if torch lacks it
    is_adaptive: bool = True  # whether the size of an update is independent of the gradient's scale
    finds_its_rate: bool = False  # It estimates one rate for all weights, which `train.learning_rate` multiplies.
    rate_divisor: int = 1  # Its default rate is the task's, divided by this.
    highest_learning_rate: float = 1  # A higher one is refused as a typo.
    working_copies: int = 0  # the fp32 copies that a step makes of what it is updating
    # A `Hybrid` takes only these weights of `models/roles.py`, and leaves the others to AdamW.
    takes: Literal["hidden_matrices", "large_tensors"] | None = None
    bytes_per_taken: float = 0  # of its state


_MOMENTS = ("exp_avg", "exp_avg_sq")
OPTIMIZERS = {
    "adamw": OptimizerRow("zlaunch.zero.optimizers:adamw", "torch's", _MOMENTS, betas=(0.9, 0.999), epsilon=1e-8),
    "adamw_8bit": OptimizerRow(
        "zlaunch.zero.adamw_8bit:AdamW8bit",
        "a quarter of the state",
        _MOMENTS,
        betas=(0.9, 0.999),
        epsilon=1e-8,
        package="bitsandbytes",
        takes="large_tensors",
        bytes_per_taken=2 * (1 + 4 / 256),  # Each moment has a byte for each weight, and a scale for each block.
    ),
    "lion": OptimizerRow(
        "zlaunch.zero.optimizers:lion",
        "a fifth of the rate",
        ("exp_avg",),
        betas=(0.9, 0.99),
        package="lion-pytorch",
        rate_divisor=5,
        working_copies=2,
    ),
    "prodigy": OptimizerRow(
        "zlaunch.zero.prodigy:Prodigy",
        "finds its own rate",
        (*_MOMENTS, "s", "p0"),
        betas=(0.9, 0.999),
        epsilon=1e-8,
        package="prodigyopt",
        finds_its_rate=True,
        highest_learning_rate=10,
        working_copies=2,
    ),
    "muon": OptimizerRow(
        "zlaunch.zero.muon:Muon",
        "with AdamW outside the hidden matrices",
        _MOMENTS,
        betas=(0.9, 0.999),
        epsilon=1e-8,
        takes="hidden_matrices",
        bytes_per_taken=4,
    ),
    "sgd": OptimizerRow("zlaunch.zero.optimizers:sgd", "no momentum", is_adaptive=False, highest_learning_rate=10),
}
