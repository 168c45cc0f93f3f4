"""Three ways to get the logits of a batch's next tokens. A model gets the fastest that is known to be right for it."""

import inspect
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from zlaunch.progress import Progress
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.model import text_inputs
from zlaunch.tasks.language.packing import PACKABLE, masks_from, packed_inputs, packing_obstacle
from zlaunch.tasks.language.padded_rows import padded_attention
from zlaunch.tasks.language.sampling.prefix_cache import PrefixCache
from zlaunch.tensors.upload import upload

# tests/tasks/test_decoders.py compares each of these with the stock model's uncached logits.
# The architectures whose prompts can be padded on the left. Read the model's code too before you add one: nothing may
# go by a token's place in the batch (as in llama4), and no padding may reach a state.
_PADDED = """
afmoe bamba biogpt bloom cohere2_moe cwm exaone_moe falcon falcon_h1 gemma3n_text gemma4 gpt_neo granite_swa
granitemoe_swa granitemoehybrid idefics3 jamba jetmoe lfm2 lfm2_moe llava mistral3 mpt nemotron_h olmo_hybrid qwen2_5_vl
qwen2_vl qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen3_vl qwen3_vl_moe smolvlm solar_open xglm
"""
# The others that are right with transformers' cache. A batch of theirs has prompts of one length.
_UNPADDED = """
apertus1p5_text aria_text axk1 axk2 beam ctrl deepseek_v32 deepseek_v4 diffllama doge ergo falcon_mamba flint
gemma4_unified_text glm_moe_dsa gpt_neox_japanese hrm_text hy_v3 hy_v4 hyperclovax inkling_text iquestcoder kolibri1
laguna lara_mini lfm3 llama4_text mamba mamba2 mellum minicpm5_moe minimax_m3_vl_text modernbert-decoder param2moe
qwen4_moe_text qwen4_text sarvam_mla sarvam_moe youtu
"""
PADDABLE = PACKABLE | frozenset(_PADDED.split())
CACHEABLE = PADDABLE | frozenset(_UNPADDED.split())


class Decoder(Protocol):
    """One batch. Each of `start` and `step` calls the model once, and returns a row of logits for each row."""

    def __init__(self, model: PreTrainedModel, padding: int, device: torch.device) -> None: ...

    def start(self, prompts: list[list[int]], owners: list[int], steps: int) -> Tensor:
        """Each row continues the prompt that `owners` names. At most so many `steps` follow."""

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, rows: list[int]) -> None:
        """Goes on with only these rows, in this order."""


def decoder_for(model: PreTrainedModel) -> type[Decoder]:
    if not packing_obstacle(model, has_images=False):
        return SharedPrefix
    return StockCache if _is_among(model, CACHEABLE) else Uncached


def note_slow_sampling(model: PreTrainedModel, progress: Progress) -> None:
    decoder = decoder_for(model)
    name = "This model's remote code" if model.is_custom_code() else model.config.model_type
    if decoder is Uncached:
        progress.note(f"{name} is not known to be right with a KV cache, so it samples without one, which is slow.")
    elif not takes_unequal_prompts(model, decoder):
        progress.note(f"{name} is not known to ignore padding, so only prompts of one length are sampled together.")


def takes_unequal_prompts(model: PreTrainedModel, decoder: type[Decoder]) -> bool:
    return decoder is not StockCache or _is_among(model, PADDABLE)


def _is_among(model: PreTrainedModel, architectures: frozenset[str]) -> bool:
    """A multimodal model's language model must be listed too, unless it is the model's own kind."""
    name = model.config.model_type
    names = {name, model.config.get_text_config().model_type} - {f"{name}_text"}
    return names <= architectures and not model.is_custom_code()


class Uncached:
    """Reads each row whole, as training does. It takes no steps, so the sampler starts it anew for every token."""

    def __init__(self, model: PreTrainedModel, padding: int, device: torch.device) -> None:
        self._model = model
        self._padding = padding
        self._device = device

    def start(self, prompts: list[list[int]], owners: list[int], steps: int) -> Tensor:
        logits = TokenLosses(self._model, self._padding).last_logits(prompts, self._device)
        return logits[upload(torch.tensor(owners), self._device)]

    def step(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def keep(self, rows: list[int]) -> None:
        raise NotImplementedError


class SharedPrefix:
    """For the models that can be packed. They get no cache: their attention function keeps the keys and values."""

    def __init__(self, model: PreTrainedModel, padding: int, device: torch.device) -> None:
        self._model = model
        self._device = device

    def start(self, prompts: list[list[int]], owners: list[int], steps: int) -> Tensor:
        lengths = [len(prompt) for prompt in prompts]
        self._cache = PrefixCache(lengths, owners, steps, self._device)
        self._positions = self._upload([lengths[owner] for owner in owners])[:, None]
        last = self._upload([end - 1 for end in itertools.accumulate(lengths)])
        with packed_inputs(self._model, prompts, self._device, store=self._cache.store_prompts) as inputs:
            logits = self._model(**inputs, use_cache=False, logits_to_keep=last, return_dict=True).logits
        return logits[0, self._upload(owners)]

    def step(self, tokens: Tensor) -> Tensor:
        positions = self._positions + self._cache.filled
        inputs = {"input_ids": tokens[:, None], "position_ids": positions, "attention_mask": torch.ones_like(positions)}
        with masks_from(self._cache.mask):
            logits = self._model(**inputs, use_cache=False, return_dict=True).logits
        self._cache.filled += 1
        return logits[:, 0]

    def keep(self, rows: list[int]) -> None:
        self._cache.keep(rows)
        self._positions = self._positions[self._upload(rows)]

    def _upload(self, numbers: list[int]) -> Tensor:
        return upload(torch.tensor(numbers), self._device)


class StockCache:
    """Through transformers' cache, which also holds recurrent states. A prompt is read once, and its cache copied."""

    def __init__(self, model: PreTrainedModel, padding: int, device: torch.device) -> None:
        self._model = model
        self._padding = padding
        self._device = device
        # The others need no positions, and some count them in a way of their own.
        wanted = {"logits_to_keep", "position_ids"} if _is_among(model, PADDABLE) else {"logits_to_keep"}
        self._takes = wanted.intersection(inspect.signature(model.forward).parameters)

    def start(self, prompts: list[list[int]], owners: list[int], steps: int) -> Tensor:
        lengths = [len(prompt) for prompt in prompts]
        self._length = max(lengths)
        self._is_padded = min(lengths) < self._length
        self._cache = DynamicCache(config=self._model.config)
        for number, layer in enumerate(self._cache.layers):
            if type(layer) is DynamicLayer:
                self._cache.layers[number] = _PreallocatedLayer(self._length + steps)
        inputs = text_inputs(prompts, self._padding, self._device, side="left")
        self._mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps), value=1)
        self._positions = self._mask.cumsum(1).sub_(1).clamp_(min=0)
        with nullcontext() if self._is_padded else padded_attention(self._model, lengths):
            logits = self._logits(inputs["input_ids"])
        self.keep(owners)
        return logits[upload(torch.tensor(owners), self._device)]

    def step(self, tokens: Tensor) -> Tensor:
        self._length += 1
        return self._logits(tokens[:, None])

    def keep(self, rows: list[int]) -> None:
        kept = upload(torch.tensor(rows), self._device)
        self._cache.reorder_cache(kept)
        self._mask = self._mask[kept]
        self._positions = self._positions[kept]

    def _logits(self, tokens: Tensor) -> Tensor:
        end = self._length
        optional = {"position_ids": self._positions[:, end - tokens.shape[1] : end], "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._takes}
        inputs |= {"input_ids": tokens, "attention_mask": self._mask[:, :end] if self._is_padded else None}
        with masks_from(_padded_mask) if self._is_padded else nullcontext():
            return self._model(**inputs, cache=self._cache, use_cache=True, return_dict=True).logits[:, -1]


def _padded_mask(stock: Callable[..., Any], settings: dict[str, Any]) -> Any:
    """transformers would wait for the device at each token, to find out whether there is padding."""
    return stock(**settings | {"allow_is_causal_skip": False})


class _PreallocatedLayer(DynamicLayer):
    """Writes each token into room that it has made for `most` of them. The stock layer copies all earlier ones."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most
        self._rooms: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        new = key_states, value_states
        start = self.get_seq_length()
        if not self.is_initialized:
            self.lazy_initialization(*new)
            self._rooms = [states.new_empty(*states.shape[:-2], self._most, states.shape[-1]) for states in new]
        for room, states in zip(self._rooms, new, strict=True):
            room.narrow(-2, start, states.shape[-2]).copy_(states)
        return self._use(start + key_states.shape[-2])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._rooms:
            self._rooms = [room.index_select(0, beam_idx) for room in self._rooms]
            self._use(self.get_seq_length())

    def _use(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (room.narrow(-2, 0, length) for room in self._rooms)
        return self.keys, self.values
