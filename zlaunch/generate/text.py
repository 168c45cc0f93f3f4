"""A language model or its adapter, opened by transformers and peft alone, and asked as it was trained to be."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from PIL.Image import Image
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    GenerationConfig,
)

from zlaunch.adapters.saved import LORA_KEY, PEFT_PREFIX
from zlaunch.compat.huggingface import has_class_for
from zlaunch.compat.versions import torchvision_command
from zlaunch.data.cells import BadRow
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import IMAGE_TAG
from zlaunch.data.text.turns import IMAGE
from zlaunch.data.text.vision import Vision
from zlaunch.errors import UsageError, ZlaunchError, in_one_line, some_of
from zlaunch.generate.result import LoadableResult
from zlaunch.host import free_memory
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.side_files import PROCESSOR_FILES, TOKENIZER_FILES, files_in, read_tokenizer
from zlaunch.progress import Progress
from zlaunch.rescue.base import base_of, fetched, required
from zlaunch.rescue.export import base_of_run
from zlaunch.rescue.finding import FoundTensors, Options
from zlaunch.tasks.language import inputs as lm_calls
from zlaunch.tasks.language.kernels import AttentionKernels
from zlaunch.tasks.language.tokenizer import has_vision, position_limit


class TextGenerator:
    """Making one loads no weights, so that a question which can't be asked is refused at once."""

    def __init__(self, result: LoadableResult, options: Options, progress: Progress) -> None:
        self._result, self._trust = result, {"trust_remote_code": options.trust_remote_code}
        self._adapter = result.tensors if result.kind == "adapter" else None
        self._base = _fetched_base(result, self._adapter, options, progress) if self._adapter else result.folder
        with _explained(self._base):
            self._config = AutoConfig.from_pretrained(self._base, **self._trust)
            self._class = self._model_class()
            self._tokenizer = read_tokenizer(self._home_of(TOKENIZER_FILES), options.trust_remote_code)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids) + 1:
            raise UsageError(f"{self._base} has no tokenizer. Copy in the files of its base model's.")
        self._vision, self._no_images = self._load_vision()
        data = result.record.parsed_spec.data if result.record else None  # for the system prompt that it trained with
        self._encoder = RowEncoder(self._tokenizer, position_limit(self._config), self._vision, data)
        self.as_chat = bool(self._vision or self._tokenizer.chat_template) and not result.trained_on_plain_text

    def inputs(self, prompt: str, image: Image | None = None) -> dict[str, Any]:
        try:
            inputs = self._with_image(prompt, image) if image else self._of_text(prompt)
        except BadRow as error:
            raise UsageError(f"This prompt can't be put to the model: {error}") from error
        if not 0 < (length := inputs["input_ids"].shape[1]) < position_limit(self._config):
            raise UsageError(f"The model can't answer a prompt of {length:,} tokens. Give another.")
        return inputs

    def load(self) -> Any:
        with _explained(self._base):
            # On a GPU, transformers would download kernels and run them.
            model, report = self._class.from_pretrained(
                self._base, output_loading_info=True, use_kernels=False, **_placement(self._base), **self._trust
            )
        AttentionKernels.of(model.device, model.dtype).choose()
        brought = self._adapter.weights.layout if self._adapter else {}
        if lost := sorted(key for key in report["missing_keys"] if PEFT_PREFIX + key not in brought):
            raise ZlaunchError(f"{self._base} has no weights for {some_of(lost, 3)}. See `zlaunch inspect`.")
        # peft reads no generation_config.json. Answers are greedy whatever the model prefers, as a run's samples are.
        has_own = (self._result.folder / "generation_config.json").exists()
        stored = GenerationConfig.from_pretrained(self._result.folder) if has_own else model.generation_config
        model.generation_config = GenerationConfig(eos_token_id=stored.eos_token_id)
        return self._adapted(model, self._adapter) if self._adapter else model

    def answer(self, model: Any, inputs: dict[str, Any], most_tokens: int) -> str:
        (tokens,) = lm_calls.generate(model, placed(inputs, model), self._tokenizer.eos_token_id, most_tokens)
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _of_text(self, prompt: str) -> dict[str, Any]:
        if self.as_chat:
            tokens = self._encoder.question(prompt)
        else:
            tokens = self._tokenizer(prompt)["input_ids"]
            tokens = tokens[:-1] if tokens[1:][-1:] == [self._tokenizer.eos_token_id] else tokens  # some append one
        return lm_calls.text_inputs([tokens], 0, torch.device("cpu"))

    def _with_image(self, prompt: str, image: Image) -> dict[str, Any]:
        if not self._vision:
            raise UsageError(f"--image can't be used, since {self._no_images}.")
        if prompt.count(IMAGE_TAG) > 1:
            raise UsageError(f"The prompt has {prompt.count(IMAGE_TAG)} of {IMAGE_TAG}, and there is one image.")
        question = prompt.replace(IMAGE_TAG, IMAGE) if IMAGE_TAG in prompt else IMAGE + prompt
        return self._vision.inputs([self._encoder.prompt(question)], [[image]])

    def _load_vision(self) -> tuple[Vision | None, str]:
        """Or why there is none. Text needs no processor."""
        if not has_vision(self._config):
            return None, "the model has no vision tower"
        if self._class is not AutoModelForImageTextToText:
            return None, "the adapter was trained on the language model alone. Merge it with `zlaunch export --merge`"
        try:
            processor = AutoProcessor.from_pretrained(self._home_of(PROCESSOR_FILES), **self._trust)
        except (ImportError, OSError, ValueError, TypeError) as error:
            if "torchvision" in str(error).lower():
                return None, f"the model's processor needs torchvision. Run `{torchvision_command()}`"
            return None, f"the model's processor can't be loaded ({in_one_line(error)})"
        template = getattr(processor, "chat_template", None) or self._tokenizer.chat_template
        if not template or not hasattr(processor, "image_token"):
            return None, "the model's processor has no chat template, or marks no place for an image"
        processor.tokenizer = self._tokenizer
        processor.tokenizer.pad_token = processor.tokenizer.pad_token or processor.tokenizer.eos_token
        return Vision(processor, template["default"] if isinstance(template, dict) else template), ""

    def _model_class(self) -> Any:
        config, settings = self._config, (self._adapter.settings if self._adapter else None) or {}
        is_causal = has_class_for(AutoModelForCausalLM, config)
        is_causal |= "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        adapted_class = (settings.get("auto_mapping") or {}).get("base_model_class")
        classes = [str(adapted_class)] if self._adapter else config.architectures or []
        classifies = any("Classification" in name for name in classes)
        is_for_text = (settings.get("task_type") or "CAUSAL_LM") == "CAUSAL_LM"
        if config.is_encoder_decoder or classifies or not is_for_text or not (is_causal or has_vision(config)):
            raise UsageError(
                f"{self._result.folder} is no causal language model, so it can't answer. Load it in Python."
            )
        if not has_vision(config):
            return AutoModelForCausalLM
        # Some vision-language models have a class for text alone, in which the layers have other names.
        if is_causal and self._adapter and not self._has_the_layers_of(self._adapter, AutoModelForImageTextToText):
            return AutoModelForCausalLM
        return AutoModelForImageTextToText

    def _has_the_layers_of(self, adapter: FoundTensors, model_class: Any) -> bool:
        with parameters_on_meta():
            names = {name for name, _ in model_class.from_config(self._config, **self._trust).named_modules()}
        layers = (key[: found.start()] for key in adapter.weights.layout if (found := LORA_KEY.search(key)))
        return any(layer.removeprefix(PEFT_PREFIX) in names for layer in layers)

    def _adapted(self, model: Any, adapter: FoundTensors) -> Any:
        embedding, layout = model.get_input_embeddings(), adapter.weights.layout
        name = next(name for name, module in model.named_modules() if module is embedding)
        stored = (layout.get(f"{PEFT_PREFIX}{name}{inner}.weight") for inner in ("", ".base_layer"))
        if (rows := next((info.shape[0] for info in stored if info), 0)) > len(embedding.weight):
            model.resize_token_embeddings(rows, mean_resizing=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*missing adapter keys")
                adapted = PeftModel.from_pretrained(model, self._result.folder)
            # peft passes over the layers that a shallower base lacks.
            taken = sum(value.numel() for name, value in adapted.named_parameters() if LORA_KEY.search(name))
            if taken < sum(math.prod(info.shape) for key, info in layout.items() if LORA_KEY.search(key)):
                raise ValueError("it has layers that the model lacks")
            return adapted
        except (ValueError, RuntimeError, KeyError, UserWarning) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UsageError(
                f"The adapter does not fit {self._base} ({in_one_line(error)}). Give its own base model with --base."
            ) from error

    def _home_of(self, patterns: tuple[str, ...]) -> Path:
        """Other tools save an adapter without its tokenizer or processor."""
        return self._result.folder if files_in(self._result.folder, patterns) else self._base


def placed(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    return {
        name: one.to(model.device, model.dtype if one.is_floating_point() else None) for name, one in tensors.items()
    }


def _placement(folder: Path) -> dict[str, Any]:
    """Most CPUs are many times slower in 16 bits, so there the model is in fp32 unless RAM is too scarce for that."""
    if torch.cuda.is_available():
        return {"device_map": "auto"}
    stored = sum(file.stat().st_size for file in files_in(folder, ["*.safetensors"]) or files_in(folder, ["*.bin"]))
    return {"dtype": torch.float32} if 3 * stored < free_memory() else {}


def _fetched_base(result: LoadableResult, adapter: FoundTensors, options: Options, progress: Progress) -> Path:
    base = base_of(adapter, options)
    if (record := result.record) and record.hub_commit:  # older adapters do not hold it
        base = base_of_run(record, result.folder, options)
    return fetched(required(base, "An adapter"), progress)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{folder} comes with Python code of its own. Read it, then add --trust-remote-code."
            ) from error
        raise ZlaunchError(
            f"transformers can't load {folder} ({in_one_line(error)}). See `zlaunch inspect`."
        ) from error
