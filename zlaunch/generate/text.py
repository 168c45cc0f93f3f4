"""Answers prompts with a language model or its adapter: a causal one, an encoder-decoder, or one with a head.

The weights are loaded by transformers and peft alone. The prompt is tokenized as it is in training.
"""

import math
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from shlex import quote
from typing import Any

import torch
from peft import PeftModel
from PIL.Image import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from zlaunch.adapters.methods import ADAPTER_KEY, adapted_layers
from zlaunch.adapters.saved import PEFT_PREFIX
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import IMAGE_TAG
from zlaunch.data.text.rows import IMAGE, BadRow, Turn
from zlaunch.data.text.scored import SCORES_CHATS
from zlaunch.data.text.vision import Vision, open_image
from zlaunch.errors import UsageError, ZlaunchError, in_one_line, some_of
from zlaunch.generate.result import LoadableResult, explain_loader_errors
from zlaunch.generate.runner import LocalRunner
from zlaunch.host import free_memory
from zlaunch.models.classifier import ONE_LABEL
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.overrides import Overrides, overrides_of_adapter
from zlaunch.models.pretrained import read_config
from zlaunch.models.side_files import PROCESSOR_FILES, TOKENIZER_FILES, files_in
from zlaunch.models.stock_loading import StockLoading
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.base import base_of, fetch_base, require_base
from zlaunch.rescue.contents import FoundTensors
from zlaunch.rescue.export import base_of_run
from zlaunch.spec.schema import DataSpec
from zlaunch.tasks.language.classify import class_logits, each_logits, examples_of, labels_of, padding_token
from zlaunch.tasks.language.generation import Generator, Prompt
from zlaunch.tasks.language.kernels import AttentionKernels
from zlaunch.tasks.language.kinds import CAUSAL, CLASSIFIER, REWARD, kind_of_saved
from zlaunch.tasks.language.labels import classifier_options
from zlaunch.tasks.language.model import greedy, logits_of
from zlaunch.tasks.language.tokenizer import (
    has_vision,
    position_limit,
    read_processor,
    read_tokenizer,
    require_vocabulary,
    tokenize_prompt,
    vision_of,
)


class TextGenerator:
    """Answers prompts with a result. Only `load` reads weights, so a prompt that can't be used is refused at once."""

    def __init__(self, result: LoadableResult, options: ExportOptions, progress: Progress) -> None:
        self._result = result
        self._trust_remote_code = options.trust_remote_code
        self._adapter = result.tensors if result.kind == "adapter" else None
        self._base = _fetched_base(result, self._adapter, options, progress) if self._adapter else result.folder
        settings = (self._adapter.settings if self._adapter else None) or {}
        with explain_loader_errors("transformers", self._base, ImportError):
            stored = read_config(self._base, options.trust_remote_code)
            overrides = Overrides(self._base, stored, overrides_of_adapter(settings))
            self._config = overrides.config
            if not (kind := kind_of_saved(self._config, settings)):
                raise UsageError(
                    f"{result.folder} writes no text and labels none, so it can't answer. Load it in Python."
                )
            self._kind = REWARD if result.scores else kind
            self._options = overrides.loader_options | (classifier_options(settings) if kind.pools else {})
            if result.scores and self._adapter:  # Other tools' adapters do not say how many labels they have.
                self._options.setdefault("id2label", {0: ONE_LABEL})
            self._class = self._model_class()
            self._tokenizer = read_tokenizer(self._folder_with(TOKENIZER_FILES), options.trust_remote_code)
        require_vocabulary(self._tokenizer, self._base)
        self._stock = StockLoading.of(self._base, options.trust_remote_code, self._class.__name__)
        if self._stock.obstacle:
            merge = f"Sample a merged copy:\n    zlaunch export {quote(str(result.folder))} merged --merge"
            fix = merge if self._adapter else "Sample the 16-bit model that it was made from."
            raise UsageError(f"transformers can't load {self._base}, which has {self._stock.obstacle}. {fix}")
        self._vision: Vision | None = None
        try:
            self._vision = self._load_vision()
        except BadRow as why:  # Text needs no processor.
            self._no_images = str(why)
        # A run's own data has the system prompt that it trained with, and the length at which an encoder's text is cut.
        self._data = result.record.parsed_spec.data if result.record else DataSpec()
        scores_texts = self._kind is REWARD and self._tokenizer.init_kwargs.get(SCORES_CHATS) is False
        if scores_texts:
            self._data = self._data.but(template=False)
        self.max_length = min(self._data.max_length or sys.maxsize, position_limit(self._config))
        self.encoder_with = cache(self._new_encoder)
        has_template = self._kind in (CAUSAL, REWARD) and bool(self._vision or self._tokenizer.chat_template)
        self.as_chat = has_template and not (scores_texts or result.trained_on_plain_text)

    def prompt(
        self, text: str, image: Image | None = None, system: str | None = None, history: Sequence[Turn] = ()
    ) -> Prompt:
        """The next question of a chat. The `image` goes with its first. With a `history`, ask `has_room`."""
        encoder = self.encoder_with(system)
        try:
            if image:
                prompt = self._with_image(text, image, encoder, history)
            elif history:
                prompt = Prompt(encoder.tokens_of(encoder.prompt(text, history)))
            else:
                prompt = Prompt(tokenize_prompt(text, self.as_chat, self._tokenizer, encoder), text)
        except BadRow as error:
            raise UsageError(f"This prompt can't be put to the model: {error}") from error
        if not (history or (prompt.tokens and self.has_room(prompt, 1))):
            raise UsageError(f"The model can't answer a prompt of {len(prompt.tokens):,} tokens. Give another.")
        return prompt

    def has_room(self, prompt: Prompt, answer_tokens: int) -> bool:
        return self._kind is not CAUSAL or len(prompt.tokens) + answer_tokens <= position_limit(self._config)

    def may_be_cut(self, prompt: Prompt) -> bool:
        return self._kind is not CAUSAL and len(prompt.tokens) == self.max_length

    def load(self) -> Any:
        with explain_loader_errors("transformers", self._base, ImportError):
            model, report = self._class.from_pretrained(
                self._base,
                output_loading_info=True,
                trust_remote_code=self._trust_remote_code,
                use_kernels=False,  # On a GPU, transformers would download kernels and run them.
                **_placement(self._base) | self._stock.options,
                **self._options,
            )
        AttentionKernels.of(model.device, model.dtype).choose()
        in_adapter = self._adapter.weights.layout if self._adapter else {}
        if missing := sorted(key for key in report["missing_keys"] if PEFT_PREFIX + key not in in_adapter):
            raise ZlaunchError(f"{self._base} has no weights for {some_of(missing, 3)}. See `zlaunch inspect`.")
        text = model.config.get_text_config()
        # It pools by this token. An adapter's base has its own, and the adapter trained with the tokenizer's.
        if self._kind is REWARD and (self._adapter or getattr(text, "pad_token_id", None) is None):
            text.pad_token_id = padding_token(model.config, self._tokenizer, len(self._tokenizer))
        if not self._kind.pools:
            stored = model.generation_config
            if (self._result.folder / "generation_config.json").exists():  # peft does not read it.
                stored = GenerationConfig.from_pretrained(self._result.folder)
            model.generation_config = greedy(stored)
        return self._with_adapter(model, self._adapter) if self._adapter else model

    def answers(self, model: Any, prompts: list[Prompt], most_tokens: int, progress: Progress) -> list[str]:
        """Each prompt's greedy answer, or its label or score."""
        if self._kind is REWARD:
            scores = self.scores(model, [{"tokens": prompt.tokens} for prompt in prompts], progress)
            return [f"{score:.4f}" for score in scores]
        if self._kind is CLASSIFIER:
            examples = examples_of((prompt.text for prompt in prompts), self.encoder_with(None))
            return labels_of(model, examples, LocalRunner(model.device), progress)
        return self._generator(model, most_tokens).texts(prompts, progress)

    def scores(self, model: Any, examples: list[dict[str, Any]], progress: Progress) -> list[float]:
        return [score for (score,) in each_logits(model, examples, LocalRunner(model.device), progress)]

    @torch.no_grad()
    def logits(self, model: Any, prompt: Prompt) -> torch.Tensor:
        """Those of one call of the model, which takes no generation."""
        if self._kind.pools:
            return class_logits(model, {"tokens": [prompt.tokens]}, model.device)
        inputs = self._generator(model, 1).inputs([prompt])
        return logits_of(model, inputs if self._kind is CAUSAL else inputs | {"labels": inputs["input_ids"]})

    def _generator(self, model: Any, most_tokens: int) -> Generator:
        return Generator(model, self._tokenizer, self._vision, LocalRunner(model.device), most_tokens)

    def _new_encoder(self, system: str | None) -> RowEncoder:
        if system and self._kind is CLASSIFIER:
            raise UsageError(f"{self._result.folder} is a classifier, and takes no system message. Remove it.")
        data = self._data if system is None else self._data.but(system=system or None)
        return self._kind.encoder(self._tokenizer, self.max_length, self._vision, data)

    def _with_image(self, text: str, image: Image, encoder: RowEncoder, history: Sequence[Turn]) -> Prompt:
        if not self._vision:
            raise UsageError(f"--image can't be used, since {self._no_images}")
        first, *later = [*history, Turn.saying("user", text)]
        if (tags := first.content.count(IMAGE_TAG)) > 1:
            raise UsageError(f"The prompt has {tags} of {IMAGE_TAG}, and there is one image.")
        first = Turn.saying("user", first.content.replace(IMAGE_TAG, IMAGE) if tags else IMAGE + first.content)
        *before, question = first, *later
        rendered = encoder.prompt(question.content, before)
        return Prompt(self._vision.inputs([rendered], [[image]])["input_ids"][0].tolist(), rendered, [image])

    def _load_vision(self) -> Vision:
        """Raises BadRow with the reason if the model can't be given an image."""
        if self._kind is not CAUSAL or not has_vision(self._config):
            raise BadRow("the model has no vision tower.")
        if self._class is not AutoModelForImageTextToText:
            raise BadRow("the adapter was trained on the language model alone. Merge it with `zlaunch export --merge`.")
        folder = self._folder_with(PROCESSOR_FILES)
        processor = read_processor(folder, self._trust_remote_code, {})
        if not (template := getattr(processor, "chat_template", None) or self._tokenizer.chat_template):
            raise BadRow("the model has no chat template.")
        return vision_of(processor, self._tokenizer, template, folder, {})

    def _model_class(self) -> Any:
        config = self._config
        if self._kind is not CAUSAL or not has_vision(config):
            return self._kind.auto_class
        is_causal = CAUSAL.can_build(config)
        # Some vision-language models have a class for text alone, in which the layers have other names.
        if is_causal and self._adapter and not self._has_the_layers_of(self._adapter, AutoModelForImageTextToText):
            return AutoModelForCausalLM
        return AutoModelForImageTextToText

    def _has_the_layers_of(self, adapter: FoundTensors, model_class: Any) -> bool:
        with parameters_on_meta():
            model = model_class.from_config(self._config, trust_remote_code=self._trust_remote_code)
        names = {name for name, _ in model.named_modules()}
        return any(layer.removeprefix(PEFT_PREFIX) in names for layer in adapted_layers(adapter.weights.layout))

    def _with_adapter(self, model: Any, adapter: FoundTensors) -> Any:
        layout = adapter.weights.layout
        embedding = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is embedding)
        stored = (layout.get(f"{PEFT_PREFIX}{name}{inner}.weight") for inner in ("", ".base_layer"))
        rows = next((info.shape[0] for info in stored if info), 0)
        if rows > len(embedding.weight):
            model.resize_token_embeddings(rows, mean_resizing=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*missing adapter keys")
                adapted = PeftModel.from_pretrained(model, self._result.folder)
            # peft passes over the layers that a shallower base lacks.
            taken = sum(value.numel() for name, value in adapted.named_parameters() if ADAPTER_KEY.search(name))
            if taken < sum(math.prod(info.shape) for key, info in layout.items() if ADAPTER_KEY.search(key)):
                raise ValueError("it has layers that the model lacks")
            return adapted
        except (ValueError, RuntimeError, KeyError, UserWarning) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UsageError(
                f"The adapter does not fit {self._base} ({in_one_line(error)}). Give its base model with --base."
            ) from error

    def _folder_with(self, patterns: tuple[str, ...]) -> Path:
        """The result's folder if it has these files, or else the base's. Other tools save an adapter without them."""
        return self._result.folder if files_in(self._result.folder, patterns) else self._base


def open_prompt_image(path: Path) -> Image:
    try:
        return open_image(str(path))
    except BadRow as error:
        raise UsageError(f"--image: {error}") from error


def _placement(folder: Path) -> dict[str, Any]:
    """Most CPUs are many times slower in 16 bits, so there the model is in fp32 unless RAM is too scarce for that."""
    if torch.cuda.is_available():
        return {"device_map": "auto"}
    stored = sum(file.stat().st_size for file in files_in(folder, ["*.safetensors"]) or files_in(folder, ["*.bin"]))
    return {"dtype": torch.float32} if 3 * stored < free_memory() else {}


def _fetched_base(result: LoadableResult, adapter: FoundTensors, options: ExportOptions, progress: Progress) -> Path:
    base = base_of(adapter, options)
    if (record := result.record) and record.hub_commit:  # Older adapters do not record the commit.
        base = base_of_run(record, result.folder, options)
    return fetch_base(require_base(base, "An adapter"), progress)
