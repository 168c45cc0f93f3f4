"""Every key of the spec, with its type, default and meaning.

The docstring under a key is its row in docs/spec.md and its hover text in editors. It ends with "Default: ..." where
the default is settled later. After a change, run `make reference`.
"""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from zlaunch.registry import (
    CUSTOM,
    CUSTOM_TASK,
    DPO_LOSSES,
    EVERY_LINEAR_LAYER,
    LANGUAGE,
    OPTIMIZERS,
    PIPELINE,
    TASKS,
    Column,
    Modality,
    OptimizerRow,
    TaskRow,
)
from zlaunch.spec.paths import expand
from zlaunch.spec.patterns import is_pattern


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _comma_separated(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [value] if is_pattern(value) else [name.strip() for name in value.split(",")]


def _template(value: str) -> str:
    return value if is_jinja(value) else expand(value)


def is_jinja(chat_template: str) -> bool:
    """Whether `model.chat_template` is the template itself, and not its name or file."""
    return "{{" in chat_template or "{%" in chat_template


def _trackers(value: Any) -> Any:
    """Other tools take `none` for no tracker, and users write TensorBoard and WandB."""
    names = [] if value is False else _comma_separated(value)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return names
    names = list(dict.fromkeys(name.lower() for name in names))
    return [] if names == [NO_TRACKER] else names


Auto = Literal["auto"]
Precision = Literal["bf16", "fp16", "fp32"]
Quantization = Literal["nf4", "int8", "fp8"]
Tracker = Literal["tensorboard", "wandb", "mlflow", "trackio"]
Count = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Place = Annotated[Text, AfterValidator(expand)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Epochs = Annotated[str, Field(pattern=r"^(epoch|(0*[1-9][0-9]{0,8}(\.[0-9]+)?|0\.0*[1-9][0-9]*) ?epochs?)$")]
Side = Annotated[int, Field(ge=1, le=8192)]
Resolution = Side | Annotated[list[Side], Field(min_length=1, max_length=16)]
Masks = bool | Place
Places = Annotated[list[Place], BeforeValidator(_listed), Field(max_length=16)]
FrameCount = Annotated[int, Field(ge=1, le=1025)]
Frames = FrameCount | Annotated[list[FrameCount], Field(min_length=1, max_length=64)]
ImageSize = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,3}x[1-9][0-9]{0,3}$")]
Names = Annotated[list[Text], BeforeValidator(_comma_separated)]
if TYPE_CHECKING:
    Optimizer = str
else:
    Optimizer = Literal[tuple(OPTIMIZERS)]

IGNORE = "ignore"  # in data.columns
ALPHA = "alpha"  # in data.masks
TRIGGER = re.compile(r"\[trigger\]", re.IGNORECASE)  # where `data.trigger` goes in a caption
DENOISERS = ("unet", "transformer")  # A pipeline has one of these parts.
CONTROLNET = "controlnet"  # in train.components and model.parts
NO_TRACKER = "none"
SCRIPT = "script"  # the task of `zlaunch run`


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def epochs_in(every: object) -> float | None:
    """The epochs between checkpoints or evaluations, if `every` counts in epochs."""
    if not isinstance(every, str) or "epoch" not in every:
        return None
    return float(every.partition("epoch")[0] or 1)


class ModelSpec(Section):
    path: Place = ""  # Custom code needs none.
    """A hub id or a folder, with weights in safetensors or `pytorch_model.bin` files. For `diffusion`, also
    [a single file](bases.md#single-files)."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model. Default: main."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model. They are copied to the result."""
    attention: Literal["auto", "sdpa", "eager"] = "auto"
    """`sdpa` or `eager`. `auto` leaves the choice to transformers."""
    chat_template: Annotated[Text, AfterValidator(_template)] | None = None
    """A [name](data.md#chat-templates) such as `chatml`, a Jinja file, or the Jinja text itself. It is saved with the
    result. Default: the model's."""
    eos_token: Text | None = None
    """The token that ends a text or an answer, such as `<|im_end|>`. It is saved with the result. Default: the
    model's."""
    overrides: dict[str, Any] = {}
    """Values that replace those of the model's config.json, such as `{rope_parameters: {rope_type: yarn, factor: 4}}`.
    [They are saved with the result](adapters.md#config-overrides). For `diffusion`, the
    [size of a new ControlNet](controlnet.md#its-size)."""
    template_options: dict[str, Any] = {}
    """[Variables of the chat template](data.md#chats), such as `{enable_thinking: false}`. They become the defaults of
    the result's template. One that the template does not mention is refused, and a row's `chat_template_kwargs`
    override them."""
    config: Place | None = None
    """For a single file: the hub id or folder of the pipeline that it was made from. Default: by the file."""
    variant: Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$")] | None = None
    """Which weight files to read, such as `fp16` for `model.fp16.safetensors`. Default: the plain ones."""
    parts: dict[Text, Place] = {}
    """[Parts](bases.md#parts) from another file, folder or hub repository, such as `{vae: vae.safetensors}`, or
    the `controlnet` to start from."""
    clip_skip: Count | None = None
    """Which of CLIP's layers conditions the denoiser, counted from the end: 2 is the last but one. Default: the
    family's."""
    training_adapter: Place | None = None
    """A [frozen LoRA](adapters.md#training-adapters) that undoes a model's step distillation while it trains. Samples
    and results go without it."""
    add_tokens: Annotated[list[Text], BeforeValidator(_listed)] = []
    """[New tokens](language-models.md#new-tokens), such as `["<tool>", "</tool>"]`."""
    quantize: Quantization | None = None
    """`nf4` keeps the frozen layers in 4 bits, and `int8` or `fp8` in 8: [QLoRA](quantization.md)."""
    quantize_experts: bool = True
    """`model.quantize` also covers the fused experts of a mixture of experts."""
    quantize_encoders: bool = True
    """`model.quantize` also covers the text encoders. Cached ones run alone, so they often fit in 16 bits."""
    processor: dict[str, Any] = {}
    """Settings of the image processor, such as `{max_pixels: 200704}`."""

    @property
    def denoiser_path(self) -> str:
        """Where a pipeline's denoiser comes from. That names the base, whatever gives the other parts."""
        return next((self.parts[name] for name in DENOISERS if name in self.parts), self.path)


class PriorSpec(Section):
    prompt: Text | None = None
    """DreamBooth's class prompt."""
    path: Place | None = None
    """Class images. Without it, the base model draws them."""
    count: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """How many class images the base model draws. Default: 100."""
    weight: Amount = 1.0
    """The weight of the class images' loss."""


class DatasetSpec(Section):
    """An entry of `data.path` or `data.eval` that has settings of its own."""

    path: Place
    """A file, a pattern, a folder, a URL or a hub dataset."""
    split: Text | None = None
    """In place of `data.split`."""
    subset: Text | None = None
    """In place of `data.subset`."""
    files: Annotated[list[Text], BeforeValidator(_listed)] = []
    """The files of a hub dataset to read, by name or pattern."""
    revision: Text | None = None
    """A branch, tag or commit of a hub dataset."""
    columns: dict[str, Column] | None = None
    """In place of `data.columns`."""
    prompt: Text | None = None
    """The question of rows that have none, such as images with a caption. For `diffusion`, in place of
    `data.prompt`."""
    captions: Literal["own", "prompt", "filename"] = "own"
    """For `diffusion`: `prompt` or `filename` captions every image with that, in place of its `own` caption."""
    resolution: Resolution | None = None
    """In place of `data.resolution`."""
    masks: Masks | None = None
    """In place of `data.masks`."""
    control: Places | None = None
    """In place of `data.control`."""
    prompt_format: Text | Annotated[list[Text], Field(min_length=2, max_length=2)] | None = None
    """Makes the prompt from a row's columns, without a chat template: `alpaca`, or text such as `Q: {question} A:`. Of
    two texts, the second is for rows that lack a value which only the first names."""
    limit: Count | None = None
    """The most rows to take: the first ones."""
    repeat: Count | Positive = 1
    """How often its rows come in an epoch. A fraction takes a random share of them."""
    sample: Count | None = None
    """In place of `repeat`: how many of its rows come in an epoch. They are chosen at random, after whole repeats."""
    replace: dict[Text, str] = {}
    """Text to replace in its rows, such as `{"<name>": Robot}`."""


Datasets = Annotated[list[Place | DatasetSpec], Field(min_length=1)]


class DataSpec(Section):
    path: Annotated[Datasets, BeforeValidator(_listed)] = []
    """A file, a pattern, a folder, a URL such as `s3://bucket/rows.jsonl` or a hub dataset, or a
    [list of them](data.md#several-datasets). See [Data](data.md), and [Images](images.md), which also takes
    kohya's `dataset.toml`."""
    split: Text | None = None
    """The split of a hub dataset or folder, or a slice such as `train[:5000]`. Default: train."""
    limit: Count | None = None
    """The most rows to take in all: the first ones. Default: none."""
    subset: Text | None = None
    """The subset (configuration) of a hub dataset."""
    eval: Count | Annotated[float, Field(gt=0, lt=1)] | Place | Datasets | None = None
    """Validation rows: a share such as `0.05`, a number of rows, a path, the name of a split, or a list as in
    `data.path`. A share keeps the sequences of one chat together. Default: none."""
    columns: dict[str, Column] = {}
    """Maps your columns to a layout's: `{ticket: prompt, team: completion}`. `ignore` leaves one out."""
    shuffle: bool = True
    """`false` takes the rows in file order."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a sequence. For `diffusion`: tokens a caption, at most 1024, by default the family's.
    Default: the model's context."""
    overflow: Literal["auto", "split", "truncate", "drop"] = "auto"
    """What happens to [longer rows](data.md#long-rows): `split`, `truncate` or `drop`. `auto` splits text, truncates a
    chat and drops a preference pair."""
    train_on: Literal["answers", "last_answer", "all"] = "answers"
    """The loss falls on a row's `answers`, on its `last_answer`, or on `all` of it, prompts included."""
    system: Text | None = None
    """The system prompt of rows that have none, and of `eval.prompts`. Send the same one when you serve the result."""
    template: bool = True
    """`false` joins a prompt and a completion bare, although the model has a chat template."""
    reasoning: Literal["keep", "inline", "drop"] = "keep"
    """`keep` trains an answer's [reasoning](data.md#chats) where the template has it. `inline` puts it in
    `<think>` tags before the answer, and `drop` leaves it out."""
    resolution: Resolution | None = None
    """The side of a square image, in pixels. With a list, each image trains at each. Default: the model's."""
    buckets: bool = True
    """`false` crops every image to the square. Otherwise an image is scaled to cover the nearest bucket, and
    centre-cropped. Buckets have about the square's area, from 1:1 to 4:1."""
    flip: bool = False
    """Mirror half of the images."""
    caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of images that train with an empty caption."""
    prompt: Text | None = None
    """The caption of images that have none."""
    trigger: Text | None = None
    """A word that replaces `[trigger]` in captions, and begins those that lack it."""
    shuffle_tags: bool = False
    """Shuffle a caption's comma-separated tags each time that it trains."""
    keep_tags: Size = 0
    """How many of a caption's first tags are never shuffled or dropped."""
    tag_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of tags that are left out each time."""
    masks: Masks = False
    """Weight the loss by masks: `true` for `a-masklabel.png` beside `a.png`, `alpha` for each image's alpha channel, or
    a folder of masks with the images' names."""
    unmasked_weight: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The weight of the loss where a mask is black."""
    control: Places = []
    """What an edit, an inpainting model or a ControlNet [is given](editing.md#pairs): a folder of pictures with the
    images' names, a column, or a list of them."""
    frames: Frames | None = None
    """The lengths of clips, such as `[33, 81]`. A clip takes the longest that it has. Default: by the family."""
    fps: Annotated[float, Field(gt=0, le=240)] | None = None
    """The frame rate to which clips are resampled. Default: the model's."""
    prior: PriorSpec | None = None
    """DreamBooth's prior preservation: class images that train beside yours."""
    cache: Auto | bool = "auto"
    """Cache the latents and text embeddings that frozen encoders compute. `auto` is on unless the disk is too small, or
    there are over 1,000 images and the run will not see them all."""

    @property
    def datasets(self) -> list[DatasetSpec]:
        """The entries of `path`, in their long form."""
        return _in_long_form(self.path)

    @property
    def has_controls(self) -> bool:
        """Whether any data is paired with pictures, by `control` or by its entry's."""
        return bool(self.control or any(entry.control for entry in (*self.datasets, *self.eval_datasets)))

    @property
    def eval_datasets(self) -> list[DatasetSpec]:
        """The entries of `eval`, in their long form, if it is a list."""
        return _in_long_form(self.eval) if isinstance(self.eval, list) else []

    @property
    def resolutions(self) -> list[int]:
        """The values of `resolution`, smallest first."""
        return [self.resolution] if isinstance(self.resolution, int) else sorted(set(self.resolution or ()))

    @property
    def lengths(self) -> list[int]:
        """The values of `frames`, shortest first."""
        return [self.frames] if isinstance(self.frames, int) else sorted(set(self.frames or ()))

    @property
    def largest_resolution(self) -> int | None:
        return max(self.resolutions, default=None)

    @property
    def generates_class_images(self) -> bool:
        return bool(self.prior and self.prior.count)

    @property
    def places(self) -> list[str]:
        return [dataset.path for dataset in self.datasets]


def _in_long_form(entries: list[str | DatasetSpec]) -> list[DatasetSpec]:
    return [DatasetSpec.model_construct(path=entry) if isinstance(entry, str) else entry for entry in entries]


class LoraSpec(Section):
    method: Literal["lora", "dora", "lokr"] = "lora"
    """[`dora`](adapters.md), for all but diffusion models, also trains the length of each output's weights. `lokr`, for
    those alone, trains a [Kronecker product](adapters.md#lokr)."""
    rank: Count = 16
    """The rank of each layer's update."""
    alpha: Count | Positive | None = None
    """The update is scaled by alpha / rank. For `diffusion`, the default is the rank. Default: 2 x rank."""
    factor: Count | None = None
    """The longest side of a LoKr's small matrix. Default: about the square root of the layer's."""
    conv_rank: Count | None = None
    """Also adapt a UNet's [convolutions](adapters.md#convolutions), at this rank."""
    conv_alpha: Count | Positive | None = None
    """The alpha of the convolutions. Default: `lora.conv_rank`."""
    rslora: bool = False
    """Scale the update by alpha / sqrt(rank)."""
    plus_ratio: Positive | None = None
    """LoRA+: the B matrices train at this multiple of the learning rate."""
    dropout: Fraction = 0.0
    """Dropout on the LoRA's input."""
    targets: Annotated[Names, Field(min_length=1)] = []  # the task's own choice
    """Every linear layer but the head, routers and Mamba's `out_proj`, or a list of module names such as
    `[q_proj, v_proj]`, or [patterns](adapters.md#patterns). For `diffusion`, the default is
    [the family's](diffusion.md#families). Default: `all-linear`."""
    routers: bool = False
    """`all-linear` also adapts the routers of a [mixture of experts](language-models.md#mixtures-of-experts)."""
    frozen_experts: bool = False
    """Also adapts the fused experts and routers of what does not train, such as a part outside `train.components`."""
    also_train: Names = []
    """Modules that train whole and are saved in the adapter, such as `[lm_head, norm]`, or parts such as `projector`. A
    tensor with several names trains as one."""
    train_tokens: Annotated[list[Text], BeforeValidator(_listed)] | None = None
    """Tokens whose rows of the embedding and the head train beside the LoRA, or `[]` for none. Except with SGD, their
    learning rate is the LoRA's times 8192 / the model's width, kept between 1 and 16 times. Default: the data's special
    tokens that the base [never learnt](language-models.md#untrained-tokens)."""
    init: Place | None = None
    """An adapter or checkpoint to [start from](guides/broken-checkpoint.md#train-on). It decides the rank, alpha and
    layers. Dropout is the spec's, and the optimizer starts afresh. For `diffusion` it also decides `train.components`,
    and may be [another trainer's file](adapters.md#other-trainers-files)."""


class TrainSpec(Section):
    components: Annotated[Names, Field(min_length=1)] | None = None
    """The parts that train. For `sft`, any of `language_model`, `projector` and `vision_tower`. For `diffusion`, such
    as `[unet, text_encoder]`. Default: `language_model`, the denoiser, or a [`controlnet`](controlnet.md)."""
    freeze: Names = []
    """[What does not train](adapters.md#freezing): names such as `[embed_tokens]`, or patterns such as
    `'re:layers\\.[0-7]\\.'`."""
    epochs: Count | Positive | None = None
    """Passes over the data. May be a fraction. Default: 1."""
    steps: Count | None = None
    """In place of `train.epochs`. Steps run on across epochs. For `diffusion`, the default is 1000 steps."""
    batch_size: Count = 16
    """Rows a step, over all GPUs; 4 for `diffusion`. An epoch's last step may be short."""
    batch_tokens: Count | None = None
    """In place of `train.batch_size`: each step takes as many rows as fit in this many tokens, over all GPUs."""
    micro_batch_size: Auto | Count = "auto"
    """The most rows that a GPU takes at once. It affects memory and speed, not the result."""
    packing: Auto | bool = "auto"
    """[Pack a micro-batch's sequences](training.md#sequence-packing) where the model allows it. `false` pads them;
    `true` refuses a model that would be padded."""
    liger: Auto | bool = "auto"
    """Use [Liger's kernels](training.md#on-gpus) where they are installed and apply. `true` refuses a job that would go
    without. They cover the norms and MLPs of Llama, Mistral, Qwen2, Qwen3 and SmolLM3."""
    optimizer: Optimizer = "adamw"
    """One of {optimizers}. See [Optimizers](optimizers.md)."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = None
    """The decay of the optimizer's two moments, such as `[0.9, 0.95]`. Default: the optimizer's."""
    epsilon: Positive | None = None
    """What the optimizer adds to its denominator. Default: the optimizer's."""
    learning_rate: Positive | dict[str, Positive] | None = None
    """The peak rate. The default is a LoRA's; it is 1e-5 in full, for `dpo`, `kto` and `grpo` 1e-5 and 1e-6 (`orpo`:
    5e-5 and 8e-6), and for a `diffusion` LoRA 1e-4. Lion and Prodigy have [their own](optimizers.md). For `diffusion`
    and your own code, also a map: `{unet: 1e-4, text_encoder: 1e-5}`. Default: 2e-4."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """`cosine`, `linear` or `constant`, as transformers defines them."""
    warmup_steps: Size = 0
    """The rate rises from 0 over these steps."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """In place of `train.warmup_steps`: a share of the run's steps, rounded up."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The schedule ends at this share of the peak rate."""
    weight_decay: Amount = 0.0
    """On matrices only: biases and norms are spared."""
    max_grad_norm: Amount = 1.0
    """Gradients are clipped to this norm. 0 turns clipping off."""
    max_grad_value: Positive | None = None
    """Each element of the gradient is then clipped to this size. Default: none."""
    precision: Literal["auto", Precision] = "auto"
    """`bf16`, `fp16` or `fp32`. `auto` is bf16 where the GPUs have it, else fp16, and fp32 on a CPU. fp32 turns TF32
    off."""
    gradient_checkpointing: Auto | bool = "auto"
    """`auto` turns it on when a rank's rows would not fit without it."""
    tiled_mlp: Auto | bool = "auto"
    """Run each MLP on a part of the tokens at a time. `auto` turns it on when a long row would not fit without it."""
    cache_tokens: Auto | Count = "auto"
    """The most tokens in a GPU's [KV cache](grpo.md#memory) while it samples. `auto` is a whole step's, if they fit."""
    compile: Auto | bool = "auto"
    """[Compile](speed.md#compiling) the model's repeated blocks with `torch.compile`. `auto` does not."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of rows, the validation share, a LoRA's start, dropout and noise."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of an exponential moving average of the weights, such as 0.999. The EMA is evaluated and saved."""
    ema_warmup: bool = True
    """The decay [rises to `train.ema`](training.md#ema), as in diffusers' `EMAModel`. `false` keeps it constant."""
    router_aux_loss: Amount | None = None
    """The weight of the load-balancing loss of a [mixture of experts](language-models.md#mixtures-of-experts). Default:
    the config's if the routers train, else 0."""
    snr_gamma: Positive | None = None
    """Min-SNR weighting, for SD and SDXL. 5 is usual."""
    noise_offset: Amount = 0.0
    """Adds one random value of this scale to all the noise of a channel, which teaches SD and SDXL dark and bright
    images. 0.05 is usual."""
    timestep_sampling: Literal["uniform", "logit_normal"] | None = None
    """`uniform` or `logit_normal`. Default: by the family."""
    logit_std: Positive | None = None
    """The standard deviation of `logit_normal`. Default: 1."""
    loss_weighting: Literal["none", "sigma_squared"] | None = None
    """For flow models: `none`, or `sigma_squared`, which favours noisy timesteps. Default: by the family."""
    timestep_shift: Positive | None = None
    """For flow models. Above 1, it favours noisy timesteps. Default: the scheduler's, at `data.resolution`."""
    guidance: Amount | Literal["bypass"] | None = None
    """The guidance value that a distilled model, such as FLUX.1-dev, is given in training. 1 preserves the distilled
    guidance, so sample FLUX.1-dev at the usual 3.5. `bypass` skips the guidance embedder, as Flex needs. Default: 1."""
    first_frame: Annotated[float, Field(ge=0, le=1)] | None = None
    """For a video model that draws both from text and from a picture, such as Wan 2.2 TI2V-5B: the share of the clips
    whose first frame is given, and left out of the loss. Default: 0, or 1 if its pipeline is an image-to-video one."""
    beta: Positive | None = None
    """A higher one keeps the model nearer to its reference. For `orpo` it weights the odds ratio, and for `simpo` it
    scales the rewards, and is 2 by default. Default: 0.1."""
    loss: Literal["sigmoid", "ipo", "orpo", "simpo"] = "sigmoid"
    """[The loss of a pair](preferences.md#dpo): `sigmoid`, `ipo`, `orpo` or `simpo`. The last two need no reference."""
    margin: Amount | None = None
    """For `simpo`: the target margin, gamma. Default: 0.5."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """For `sigmoid` and `simpo`: the share of the pairs that are taken to be the wrong way round."""
    sft_weight: Amount = 0.0
    """Adds this much of the chosen answers' cross-entropy to the loss. For `orpo`, the default is 1."""
    sft_prompts: bool = True
    """For `orpo`: that cross-entropy covers the prompts too, as TRL's does."""
    desirable_weight: Amount = 1.0
    """The weight of the [good answers'](preferences.md#kto) loss. Raise it where they are few."""
    undesirable_weight: Amount = 1.0
    """The weight of the bad answers' loss. Raise it where they are few."""
    center_rewards: Amount = 0.0
    """The weight of a term that keeps the mean reward near 0. 0.01 is usual."""
    reference: Literal["base", "init"] | None = None
    """The reference of a LoRA: the `base` model, or that with the adapter of `lora.init`. Default: `init` if there is
    one."""

    @property
    def optimizer_row(self) -> OptimizerRow:
        return OPTIMIZERS[self.optimizer]


class RewardSpec(Section):
    """An entry of `grpo.rewards` that has settings of its own."""

    function: Text | None = None
    """A built-in reward (`final_answer`, `format`, `think_format`, `length` or `overlong`), `mine.py:correct` or
    `package.module:function`."""
    model: Place | None = None
    """In place of `function`: a reward model's hub id or folder, or the folder of its adapter."""
    revision: Text | None = None
    """A branch, tag or commit of the reward model. Default: main."""
    trust_remote_code: bool = False
    """Run the Python files that come with the reward model."""
    quantize: Quantization | None = None
    """`nf4` keeps the reward model in 4 bits, and `int8` or `fp8` in 8."""
    weight: float = 1.0
    """Its weight in the sum of the rewards. At 0, it is only measured."""
    name: Text | None = None
    """What metrics.jsonl calls it. Default: the function's or the model's name."""
    options: dict[str, Any] = {}
    """The settings of a built-in reward, the arguments of a class or function that makes one, or further keywords for
    each call."""


class GrpoSpec(Section):
    rewards: Annotated[list[Text | RewardSpec], BeforeValidator(_listed), Field(min_length=1, max_length=32)]
    """[What scores a completion](grpo.md#rewards)."""
    conversational: bool = False
    """Give the rewards a text prompt and its completions [as messages](grpo.md#prompts), with the system prompt."""
    generations: Annotated[int, Field(ge=2, le=1024)] = 8
    """Completions for each prompt."""
    max_new_tokens: Count = 256
    """The longest completion."""
    temperature: Positive = 1.0
    """The temperature of sampling, and of the policy that is trained."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens whose probabilities add up to this."""
    top_k: Size = 0
    """Sample from this many of the likeliest tokens. 0 is all of them."""
    min_p: Fraction = 0.0
    """Sample from the tokens that have at least this share of the likeliest one's probability."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """[`dapo`](grpo.md#the-loss) averages over a step's tokens, and `grpo` within each completion first. `dr_grpo`
    divides by a constant."""
    beta: Amount = 0.0
    """The weight of the KL term, which keeps the model near its reference. At 0, there is no reference."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Advantages are divided by the standard deviation of the `group`, of the `batch`, or by `none`."""
    mask_truncated: bool = False
    """Leave completions that `grpo.max_new_tokens` cut off out of the loss."""
    reward_timeout: Positive = 300.0
    """Seconds that a reward function may take for one group, at most 90% of `launch.timeout`."""


class DistillSpec(Section):
    teacher: Place
    """The [teacher](distillation.md#the-teacher)'s hub id or folder. It must have the student's tokens."""
    revision: Text | None = None
    """A branch, tag or commit of the teacher. Default: main."""
    trust_remote_code: bool = False
    """Run the Python files that come with the teacher."""
    quantize: Quantization | None = None
    """`nf4` keeps the teacher in 4 bits, and `int8` or `fp8` in 8."""
    kl: Literal["forward", "reverse"] | Annotated[float, Field(ge=0, le=1)] = "forward"
    """[The divergence](distillation.md#the-loss). `forward` covers all that the teacher might say, and `reverse` keeps
    to what it finds likely. A number between 0 (forward) and 1 (reverse) is the generalized JSD's beta."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Divides both models' logits in the divergence."""
    kl_weight: Positive = 1.0
    """The weight of the divergence."""
    ce_weight: Amount = 0.0
    """The weight of the student's cross-entropy on the data's own tokens, which is the loss of `sft`."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the steps in which [the student writes the answers](distillation.md#on-policy). At 1, rows need
    only a prompt."""
    max_new_tokens: Count | None = None
    """The longest answer that the student writes. Default: 256."""
    sampling_temperature: Positive | None = None
    """The temperature at which it writes them. Default: `distill.temperature`."""

    @property
    def beta(self) -> float:
        return {"forward": 0, "reverse": 1}[self.kl] if isinstance(self.kl, str) else self.kl

    @property
    def new_tokens(self) -> int:
        """The room that a prompt must leave for the student's answer."""
        return (self.max_new_tokens or 256) if self.on_policy else 0


class ZeroOptimizationSpec(Section):
    """The keys of DeepSpeed's `zero_optimization` that tune speed and memory and leave the result alone."""

    contiguous_gradients: bool | None = None
    """Copy gradients into one buffer as they are made. Default: true."""
    overlap_comm: bool | None = None
    """Reduce gradients during the backward pass. Refused at stage 1, where it loses the gradient of a layer that a
    step's last micro-batch skips. Default: true on GPUs."""
    reduce_scatter: bool | None = None
    """Average gradients by reduce-scatter, not all-reduce. Default: DeepSpeed's."""
    reduce_bucket_size: Count | None = None
    """Gradient values that are reduced at once. Default: the largest block, at least 1e7, and at most what trains."""
    sub_group_size: Count | None = None
    """Values that the optimizer steps through at once. Default: 1e8, or what trains if that is less."""
    memory_efficient_linear: bool | None = None
    """Use DeepSpeed's own linear function at stage 3. Default: DeepSpeed's."""
    stage3_allgather_sequential: bool | None = None
    """`false` gathers several flats in one collective, through a buffer. `true` also limits prefetching to one.
    Default: each by itself, with no such limit."""
    stage3_max_live_parameters: Size | None = None
    """The most parameters that are gathered at once. Default: the largest tensor and two blocks."""
    stage3_max_reuse_distance: Size | None = None
    """Keep a tensor that is used again within this many parameters. At 0, `zero.resident` decides what stays gathered.
    Default: 0."""
    stage3_model_persistence_threshold: Size | None = None
    """The most parameters that stay gathered for being small. Default: DeepSpeed's."""
    stage3_param_persistence_threshold: Size | None = None
    """Tensors of up to this size stay gathered. At 0, `zero.resident` decides. Default: 0."""
    stage3_prefetch_bucket_size: Size | None = None
    """Parameters that are gathered ahead of their use. Default: the largest block's parameters."""


class DeepSpeedSpec(Section):
    """An allow-list, since DeepSpeed passes over keys that it does not know."""

    zero_optimization: ZeroOptimizationSpec = ZeroOptimizationSpec()
    """This level may be left out."""
    communication_data_type: Precision | None = None
    """The type in which gradients are reduced: `bf16`, `fp16` or `fp32`. It stands outside `zero_optimization`.
    Default: DeepSpeed's."""
    wall_clock_breakdown: bool | None = None
    """Log the time of each phase of a step. It stands outside `zero_optimization`. Default: DeepSpeed's."""


class ZeroSpec(Section):
    stage: Annotated[int, Field(ge=1, le=3)] = 3
    """3 partitions the weights. 1 and 2 keep them whole, for [models that fit](training.md#stages-1-and-2)."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """`optimizer` keeps the optimizer in the host's RAM, and `all` the parameters too. `all` needs stage 3. Neither
    needs a compiler."""
    resident: Auto | bool | Annotated[float, Field(ge=0, le=1)] = "auto"
    """How much of the weights [stays gathered](training.md#resident-weights) on each rank: `true`, `false` or a share
    such as 0.5. `auto` is as much as memory allows. With `zero.offload: all`, and for your own code, `auto` is
    `false`."""
    sequence_parallel: Auto | Count = "auto"
    """How many ranks [share each row](long-rows.md#sequence-parallelism). It must divide the ranks. `auto` is 1, unless
    [a row would not fit](long-rows.md#what-auto-does)."""
    offload_activations: Auto | bool = "auto"
    """Keep what gradient checkpointing saves in the host's RAM. `auto` turns it on when a long row would not fit
    without it."""
    gather_for_generation: Auto | bool = "auto"
    """[Gather the model once](grpo.md#memory) for a step's sampling, and not for each token. `auto` does if it fits."""
    deepspeed: DeepSpeedSpec = DeepSpeedSpec()
    """[Settings](spec.md#deepspeed-settings) that are merged over the generated DeepSpeed JSON."""

    @property
    def ranks_per_row(self) -> int:
        """`sequence_parallel`, which is 1 until a plan has settled it."""
        return 1 if self.sequence_parallel == "auto" else self.sequence_parallel


class LaunchSpec(Section):
    processes: Auto | Annotated[int, Field(ge=1, le=256)] = "auto"
    """Ranks on each machine. `auto` is one for each visible GPU; 2 on a CPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cuda` or `cpu`."""
    timeout: Annotated[int, Field(ge=1, le=7 * 24 * 3600)] = 1800
    """Seconds that a rank waits for the others. A hang ends after it, naming the rank that was behind. Downloading,
    tokenizing, verifying and merging do not count."""
    restarts: Size = 0
    """How often the ranks [start again](checkpoints.md#restarts) from the checkpoint after one is killed, crashes or
    hangs."""
    nodes: Auto | Annotated[int, Field(ge=1, le=4096)] = "auto"
    """The number of [machines](machines.md). `auto` is SLURM's, else 1."""
    node_rank: Size | None = None
    """This machine's number, from 0. Default: SLURM's."""
    address: Text | None = None
    """`HOST` or `HOST:PORT` of machine 0, where the others reach it. `[IPV6]:PORT` works too. The port is 29500 unless
    given. Default: SLURM's first node."""

    @property
    def ranks(self) -> int:
        """The ranks of all machines, once `processes` is resolved."""
        return int(self.processes) * (1 if self.nodes == "auto" else self.nodes)


class CheckpointSpec(Section):
    every: Count | Literal["never"] | Epochs | Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]+)?[smh]$")] = "15m"
    """Between [checkpoints](checkpoints.md): a number of steps, `epoch`, `0.5 epochs`, or a time such as `90s` or `2h`.
    `never` writes none, not even at the end."""
    keep: Count | Literal["all"] = 2
    """How many of the newest are kept, or `all`."""

    @property
    def seconds(self) -> float | None:
        """The seconds between checkpoints, if `every` is a time."""
        if isinstance(self.every, int) or self.every == "never" or epochs_in(self.every):
            return None
        return float(self.every[:-1]) * {"s": 1, "m": 60, "h": 3600}[self.every[-1]]


class PromptSpec(Section):
    """An entry of `eval.prompts` that has settings of its own."""

    prompt: Text
    """What to draw."""
    negative: str | None = None
    """In place of `eval.negative`."""
    size: ImageSize | None = None
    """In place of `eval.size`."""
    image: Places = []
    """The picture to edit, follow or animate, or a list of them."""
    mask: Place | None = None
    """For inpainting: a picture that is white where `image` is to be redrawn."""
    frames: FrameCount | None = None
    """In place of `eval.frames`."""


class EvalSpec(Section):
    every: Auto | Count | Epochs = "auto"
    """Between evaluations: a number of steps, `epoch` or `0.5 epochs`. There is also one before the first step and one
    after the last. `auto` takes the validation loss [up to ten times](training.md#schedule-and-evaluation), and samples
    every 500 steps."""
    patience: Count | None = None
    """[Stop early](checkpoints.md#the-best-checkpoint) when this many evaluations in a row have not lowered the
    validation loss."""
    prompts: Annotated[list[Text | PromptSpec], BeforeValidator(_listed)] = []
    """Prompts to draw, or to answer greedily, at each evaluation. They go through the chat template if the data has
    chats. For `diffusion`, an entry may be `{prompt: a fox, negative: blurry, size: 832x1216}`."""
    negative: str | None = None
    """The negative prompt of [samples](diffusion.md#samples). Default: none."""
    size: ImageSize | None = None
    """The width and height of samples, such as `832x1216`. Default: a square of the largest `data.resolution`, or that
    area in the shape of the prompt's `image`. A video from text has the size of most clips."""
    frames: FrameCount | None = None
    """The length of a video sample. Default: the longest of `data.frames`."""
    max_new_tokens: Count = 64
    """The longest answer."""
    report_rows: Annotated[int, Field(ge=0, le=16)] = 4
    """Validation rows that are answered before and after training, for the report. None are with 0, or under
    `checkpoint.every: never`."""
    inference_steps: Annotated[int, Field(ge=1, le=999)] | None = None
    """Denoising steps for [samples and class images](diffusion.md#samples). Default: the model's."""
    guidance: Amount | None = None
    """The guidance scale of [samples and class images](diffusion.md#samples). Default: the model's."""

    @property
    def texts(self) -> list[str]:
        """The prompts, without their settings."""
        return [entry if isinstance(entry, str) else entry.prompt for entry in self.prompts]


class HubSpec(Section):
    repo: Text
    """The repository, such as `me/mine`. It is created if it does not exist."""
    private: bool = True
    """`false` makes a new repository public, and allows one that is."""


class ExportSpec(Section):
    select: Literal["last", "best"] = "last"
    """The step that is saved: the `last`, or the `best` by validation loss."""
    merge: bool = False
    """Also write base + LoRA to `merged/`."""
    comfyui: bool = False
    """Also write a full or merged result, or a ControlNet, as one file that ComfyUI opens."""
    dtype: Literal["auto", Precision] = "auto"
    """`bf16`, `fp16` or `fp32`. `auto` is the base model's type, and fp32 for an adapter. With `export.merge` it
    applies to the merged model alone."""


class Spec(Section):
    task: Annotated[str, Field(pattern=rf"^({'|'.join(TASKS)}|{SCRIPT}|.+\.py:\w+)$")]
    """`sft` fine-tunes a transformers language or [vision-language](language-models.md#images) model.
    `dpo`, `kto` and `reward` train one on [preferences](preferences.md), [`distill`](distillation.md) on a teacher,
    [`grpo`](grpo.md) on rewards, and [`classify`](language-models.md#classification) on labels.
    [`diffusion`](diffusion.md) trains a diffusers pipeline. `my_task.py:MyTask` is [your own](own-code.md)."""
    model: ModelSpec = ModelSpec()
    """The model to start from. A string is short for its `path`."""
    data: DataSpec = DataSpec()
    """What to train on. A string or a list is short for its `path`."""
    output: Place
    """The run folder: new, empty, or a run to [continue](checkpoints.md)."""
    lora: LoraSpec | None = None
    """Train a LoRA. Leave `lora` out for a full fine-tune. `lora: {}` takes every default."""
    train: TrainSpec = TrainSpec()
    """What trains, for how long, and how."""
    grpo: GrpoSpec | None = None
    """For `task: grpo`: how completions are sampled, scored and trained on."""
    distill: DistillSpec | None = None
    """For `task: distill`: the teacher, and how it is followed."""
    zero: ZeroSpec = ZeroSpec()
    """How DeepSpeed spreads the job over the GPUs."""
    launch: LaunchSpec = LaunchSpec()
    """The ranks and machines that run the job."""
    checkpoint: CheckpointSpec = CheckpointSpec()
    """When the run's state is saved, so that the same command can continue it."""
    eval: EvalSpec = EvalSpec()
    """Validation loss and samples during training."""
    export: ExportSpec = ExportSpec()
    """How the result is saved."""
    hub: HubSpec | None = None
    """[Upload the result](guides/serving.md#upload-it-to-the-hub) to the Hugging Face Hub."""
    report_to: Annotated[list[Tracker], BeforeValidator(_trackers)] = []
    """[Trackers](results.md#trackers) that also get the metrics: any of `tensorboard`, `wandb`, `mlflow` and `trackio`,
    in any letter case, or `none`. Default: none."""
    options: dict[str, Any] = {}
    """Any keys and values, for your own code to read."""

    @property
    def task_row(self) -> TaskRow:
        return DPO_LOSSES[self.train.loss] if self.task == "dpo" else TASKS.get(self.task, CUSTOM_TASK)

    @property
    def modality(self) -> Modality:
        return self.task_row.modality

    @property
    def is_language_model(self) -> bool:
        return self.modality is LANGUAGE

    @property
    def takes_prompts(self) -> bool:
        """Whether the rows are prompts alone, which the model answers in training and in validation."""
        return bool(self.grpo or (self.distill and self.distill.on_policy == 1))

    @property
    def is_pipeline(self) -> bool:
        return self.modality is PIPELINE

    @property
    def is_custom(self) -> bool:
        """Whether the user's code builds the models: a custom task, or a script."""
        return self.modality is CUSTOM

    @property
    def data_ranks(self) -> int:
        """The data-parallel size: how many groups of `zero.sequence_parallel` ranks share out a step's rows."""
        return self.launch.ranks // self.zero.ranks_per_row

    @property
    def trains_controlnet(self) -> bool:
        """Known once the task has filled in `train.components`."""
        return self.is_pipeline and CONTROLNET in (self.train.components or ())

    @property
    def default_learning_rate(self) -> float:
        optimizer = self.train.optimizer_row
        rate = self.task_row.lora_learning_rate if self.lora else self.task_row.full_learning_rate
        return 1.0 if optimizer.finds_its_rate else rate / optimizer.rate_divisor

    @property
    def other_tasks_keys(self) -> dict[str, set[str]]:
        """The keys that mean nothing to this spec's task, by section."""
        sections: dict[str, set[str]] = {}
        for key in sorted({key for row in TASKS.values() for key in row.keys} - self.task_row.keys):
            section, name = key.split(".")
            sections.setdefault(section, set()).add(name)
        return sections

    def as_written(self) -> dict[str, Any]:
        """The values of a spec file that says all of this."""
        values = self.model_dump(exclude=self.other_tasks_keys, exclude_none=True)
        for section, name in ((values["model"], "path"), (values["data"], "path"), (values, "options")):
            if not section[name]:
                del section[name]
        if self.train.batch_tokens:
            del values["train"]["batch_size"]
        if self.train.warmup_ratio is not None:
            del values["train"]["warmup_steps"]
        if self.eval.every == "auto":  # It is never settled, since it follows the run's length as that grows.
            del values["eval"]["every"]
        return values

    def with_defaults(self) -> Self:
        """Fills in the defaults that depend on other keys alone."""
        data = self.data
        if data.prior and data.prior.prompt and not data.prior.path and not data.prior.count:
            data = data.but(prior=data.prior.but(count=100))
        return self.but(
            train=self._train_with_defaults(),
            data=data,
            lora=self._lora_with_defaults(),
            eval=self._eval_with_trigger(),
        )

    def _eval_with_trigger(self) -> EvalSpec:
        def filled(text: str) -> str:
            return TRIGGER.sub(lambda mark: self.data.trigger or mark[0], text)

        entries = self.eval.prompts
        prompts = [filled(one) if isinstance(one, str) else one.but(prompt=filled(one.prompt)) for one in entries]
        return self.eval if prompts == entries else self.eval.but(prompts=prompts)

    def _train_with_defaults(self) -> TrainSpec:
        defaults = {"learning_rate": self.default_learning_rate, **self.task_row.train_defaults}
        if not self.train.steps and not self.train.epochs:
            defaults |= self.modality.length
        if self.train.batch_tokens:
            defaults.pop("batch_size", None)
        if "train.reference" in self.task_row.keys:
            defaults["reference"] = "init" if self.lora and self.lora.init else "base"
        given = {key for key in self.train.model_fields_set if getattr(self.train, key) not in (None, {})}
        return self.train.but(**{key: value for key, value in defaults.items() if key not in given})

    def _lora_with_defaults(self) -> LoraSpec | None:
        if not (lora := self.lora):
            return None
        targets = [EVERY_LINEAR_LAYER if target in ("all", "all_linear") else target for target in lora.targets]
        if lora.init:  # The adapter brings its own targets and alpha.
            return lora.but(targets=targets)
        alpha = lora.alpha or self.modality.lora_alpha_per_rank * lora.rank
        return lora.but(alpha=alpha, targets=targets or list(self.modality.lora_targets))
