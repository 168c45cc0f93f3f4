"""The text encoders, each run on captions as the stock pipelines run it. A family says which of them it has."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder

EncoderOutputs = dict[str, torch.Tensor]  # a text encoder's outputs for one caption, or the VAE's for one image
ATTENTION = ("q_proj", "k_proj", "v_proj")


class TextEmbeddings(NamedTuple):
    captions: list[str]
    encoded: dict[str, list[EncoderOutputs]]  # by text encoder

    def rows(self, encoder: str, output: str = "states") -> list[torch.Tensor]:
        return [one[output] for one in self.encoded[encoder]]

    def stacked(self, encoder: str, output: str = "states") -> torch.Tensor:
        return torch.stack(self.rows(encoder, output))


class TextEncoder(ABC):
    """How to run one text encoder. It holds the tokenizer and the config, and is handed the model."""

    lora_targets: tuple[str, ...]
    length: int  # the most tokens that it reads
    least_depth = 0  # the fewest layers that a miniature of it needs

    def __init__(self, base: PipelineFolder, name: str) -> None:
        self.name = name
        self.tokenizer_name = name.replace("text_encoder", "tokenizer")
        self._tokenizer = base.load(self.tokenizer_name)
        self._config = base.config(name).get_text_config()

    @abstractmethod
    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]: ...

    @property
    def most_output_elements(self) -> int:
        return self.length * self._config.hidden_size  # for one caption

    def is_unused(self, parameter: str) -> bool:
        """Whether the denoiser gets nothing from this parameter, so that it can't learn."""
        return False

    def truncates(self, caption: str) -> bool:
        return len(self._tokenizer(self._prompt(caption), verbose=False).input_ids) > self.length

    def _prompt(self, caption: str) -> str:
        return caption

    def _tokens(self, captions: list[str], device: torch.device, **padding: Any) -> Any:
        texts = [self._prompt(caption) for caption in captions]
        padding = padding or {"padding": "max_length"}
        tokens = self._tokenizer(texts, max_length=self.length, truncation=True, return_tensors="pt", **padding)
        return tokens.to(device, non_blocking=True)


class Clip(TextEncoder):
    """CLIP, which gives the hidden states of `layer` (-1 or -2), the pooled output, or both."""

    lora_targets = (*ATTENTION, "out_proj")

    def __init__(self, base: PipelineFolder, name: str, layer: int | None, pooled: bool = False) -> None:
        super().__init__(base, name)
        self._layer = layer
        self._pooled = pooled
        self.length = min(self._tokenizer.model_max_length, self._config.max_position_embeddings)

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        tokens = self._tokens(captions, device)
        is_masked = self._layer == -1 and getattr(self._config, "use_attention_mask", False)
        output = model(
            tokens.input_ids, attention_mask=tokens.attention_mask if is_masked else None, output_hidden_states=True
        )
        outputs = {"pooled": output.get("text_embeds", output.get("pooler_output"))} if self._pooled else {}
        if self._layer:
            outputs["states"] = output.last_hidden_state if self._layer == -1 else output.hidden_states[self._layer]
        return [{name: values[row] for name, values in outputs.items()} for row in range(len(captions))]

    def is_unused(self, parameter: str) -> bool:
        last = rf"layers\.{self._config.num_hidden_layers - 1}\.|final_layer_norm|text_projection"
        return self._layer == -2 and not self._pooled and bool(re.search(last, parameter))


class T5(TextEncoder):
    lora_targets = ("q", "k", "v", "o")

    def __init__(self, base: PipelineFolder, name: str, length: int) -> None:
        super().__init__(base, name)
        self.length = length

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        return [{"states": states} for states in model(self._tokens(captions, device).input_ids).last_hidden_state]


class LanguageModelEncoder(TextEncoder):
    """A language model, which gives the hidden states of `layers`, side by side, for a caption inside a prompt.

    `template(tokenizer, caption)` is that prompt, whose first `skipped` tokens are left out. So is the padding, unless
    the family `keeps_padding`.
    """

    lora_targets = (*ATTENTION, "o_proj")

    def __init__(
        self,
        base: PipelineFolder,
        length: int,
        template: Callable[[Any, str], str],
        layers: tuple[int, ...],
        skipped: int = 0,
        keeps_padding: bool = False,
    ) -> None:
        super().__init__(base, "text_encoder")
        self.length = skipped + length
        self._template = template
        self._skipped = skipped
        self._keeps_padding = keeps_padding
        depth = self._config.num_hidden_layers
        if max(layers) > depth:
            raise UsageError(
                f"its pipeline reads layer {max(layers)} of a text encoder that has {depth}.", "model.path"
            )
        self._layers = [layer % (depth + 1) for layer in layers]
        self.least_depth = max(layers) + 1
        try:
            self._prompt("")
        except ValueError as error:
            raise UsageError(
                f"its tokenizer can't apply the prompt template ({str(error)[:200]}).", "model.path"
            ) from error

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        padding = {} if self._keeps_padding else {"padding": "longest", "padding_side": "right"}
        tokens = self._tokens(captions, device, **padding)
        hidden = model.base_model(
            input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True, use_cache=False
        ).hidden_states
        states = torch.cat([hidden[layer] for layer in self._layers], dim=-1)
        ends = [self.length] * len(captions) if self._keeps_padding else tokens.attention_mask.sum(dim=1).tolist()
        return [{"states": row[self._skipped : end]} for row, end in zip(states, ends, strict=True)]

    @property
    def most_output_elements(self) -> int:
        return super().most_output_elements * len(self._layers)

    def is_unused(self, parameter: str) -> bool:
        if "visual." in parameter or "lm_head." in parameter:
            return True
        if layer := re.search(r"layers\.(\d+)\.", parameter):
            return int(layer[1]) >= max(self._layers)
        return "embed_tokens" not in parameter and max(self._layers) < self._config.num_hidden_layers  # the last norm

    def _prompt(self, caption: str) -> str:
        return self._template(self._tokenizer, caption)


def as_chat(tokenizer: Any, caption: str, thinking: bool) -> str:
    turn = {"role": "user", "content": caption}
    return tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
