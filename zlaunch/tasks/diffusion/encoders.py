"""The text encoders, each run on captions as the stock pipelines run it. A family says which of them it has."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Prompt

EncoderOutputs = dict[str, torch.Tensor]  # a text encoder's outputs for one caption, or the VAE's for one image
ATTENTION = ("q_proj", "k_proj", "v_proj")
UNWRITTEN_TOKENS = 16  # the most that are added to a text: special tokens, and padding to a multiple
NEGATIVE = "\0"  # It begins a negative prompt, in the families that encode those without their instruction.


class TextEmbeddings(NamedTuple):
    captions: list[str]
    encoded: dict[str, list[EncoderOutputs]]  # by text encoder

    def rows(self, encoder: str, output: str = "states") -> list[torch.Tensor]:
        return [one[output] for one in self.encoded[encoder]]

    def stacked(self, encoder: str, output: str = "states") -> torch.Tensor:
        return torch.stack(self.rows(encoder, output))

    def zero_padded(self, encoder: str) -> torch.Tensor:
        """The states with zeros for the padding, for a denoiser that takes no mask."""
        return self.stacked(encoder) * self.stacked(encoder, "mask")[..., None]

    def with_mask(self, encoder: str) -> dict[str, torch.Tensor]:
        """The padded states and their mask, under the names that most pipelines give them."""
        return {"prompt_embeds": self.stacked(encoder), "prompt_attention_mask": self.stacked(encoder, "mask").long()}


class TextEncoder(ABC):
    """How to run one text encoder. It holds the tokenizer and the config, and is handed the model."""

    lora_targets: tuple[str, ...]
    length: int  # the most tokens that it reads
    least_depth = 0  # the fewest layers that a miniature of it needs
    sees_pictures = False  # One that does overrides `encode_prompts`.
    tokenizer_stem = "tokenizer"  # of its tokenizer's folder

    def __init__(self, base: PipelineFolder, name: str) -> None:
        self.name = name
        self.tokenizer_name = name.replace("text_encoder", self.tokenizer_stem)
        self._processor = base.load(self.tokenizer_name)  # Most often it is the tokenizer itself.
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._config = base.config(name).get_text_config()

    @abstractmethod
    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]: ...

    def encode_prompts(self, model: Any, prompts: list[Prompt], device: torch.device) -> list[EncoderOutputs]:
        return self.encode(model, [prompt.caption for prompt in prompts], device)

    def key(self, prompt: Prompt) -> Any:
        """What its outputs for this prompt depend on, for the cache."""
        return (prompt.caption, *(view.key for view in prompt.pictures)) if self.sees_pictures else prompt.caption

    def most_output_elements(self, caption: str) -> int:
        return self.length * self._config.hidden_size

    def most_elements_of(self, prompt: Prompt) -> int:
        """The most values in its outputs for this prompt. One whose outputs grow with the pictures overrides it."""
        return self.most_output_elements(prompt.caption)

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
    """CLIP, which gives the hidden states of `layer`, counted from the end, the pooled output, or both.

    `normalized` states have gone through the final layer norm.
    """

    lora_targets = (*ATTENTION, "out_proj")

    def __init__(
        self,
        base: PipelineFolder,
        name: str,
        layer: int | None,
        pooled: bool = False,
        normalized: bool = False,
        length: int | None = None,
    ) -> None:
        super().__init__(base, name)
        if layer and -layer > self._config.num_hidden_layers:
            raise UsageError(f"the {name} has {self._config.num_hidden_layers} layers. Lower it.", "model.clip_skip")
        self._normalized = normalized
        self._layer = layer
        self._pooled = pooled
        self.length = min(length or self._tokenizer.model_max_length, self._config.max_position_embeddings)

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        tokens = self._tokens(captions, device)
        is_masked = self._normalized and getattr(self._config, "use_attention_mask", False)
        output = model(
            tokens.input_ids, attention_mask=tokens.attention_mask if is_masked else None, output_hidden_states=True
        )
        outputs = {"pooled": output.get("text_embeds", output.get("pooler_output"))} if self._pooled else {}
        if self._layer == -1 and self._normalized:
            outputs["states"] = output.last_hidden_state
        elif self._layer:
            states = output.hidden_states[self._layer]
            outputs["states"] = model.final_layer_norm(states) if self._normalized else states
        return [{name: values[row] for name, values in outputs.items()} for row in range(len(captions))]

    def is_unused(self, parameter: str) -> bool:
        if self._pooled or not self._layer:
            return False
        if layer := re.search(r"layers\.(\d+)\.", parameter):
            return int(layer[1]) > self._config.num_hidden_layers + self._layer
        return "text_projection" in parameter or ("final_layer_norm" in parameter and not self._normalized)


class T5(TextEncoder):
    """T5. Unless it is `masked`, it attends to the padding, as in FLUX.1 and SD3."""

    lora_targets = ("q", "k", "v", "o")

    def __init__(self, base: PipelineFolder, name: str, length: int, masked: bool = False) -> None:
        super().__init__(base, name)
        self._masked = masked
        self.length = length

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        tokens = self._tokens(captions, device)
        states = model(tokens.input_ids, tokens.attention_mask if self._masked else None).last_hidden_state
        return [{"states": row, "mask": mask} for row, mask in zip(states, tokens.attention_mask, strict=True)]


class LanguageModelEncoder(TextEncoder):
    """A language model, which gives the hidden states of `layers`, side by side, for a caption inside a prompt.

    `template(tokenizer, caption)` is that prompt, whose first `skipped` tokens are left out. So is the padding, unless
    the family `keeps_padding`, which then comes with its mask.
    """

    lora_targets = (*ATTENTION, "o_proj")
    reads_final_norm = True  # False where the last layer's states are taken from before it

    def __init__(
        self,
        base: PipelineFolder,
        length: int,
        template: Callable[[Any, str], str],
        layers: tuple[int, ...],
        skipped: int = 0,
        keeps_padding: bool = False,
        name: str = "text_encoder",
    ) -> None:
        super().__init__(base, name)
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
            self._template_bytes = len(self._prompt("").encode()) + UNWRITTEN_TOKENS
        except ValueError as error:
            raise UsageError(
                f"its tokenizer can't apply the prompt template ({str(error)[:200]}).", "model.path"
            ) from error

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        padding = {} if self._keeps_padding else {"padding": "longest", "padding_side": "right"}
        tokens = self._tokens(captions, device, **padding)
        states = self._states(model, tokens.input_ids, tokens.attention_mask)
        if self._keeps_padding:
            return self._with_masks(states, tokens.attention_mask)
        ends = tokens.attention_mask.sum(dim=1).tolist()
        return [{"states": row[self._skipped : end]} for row, end in zip(states, ends, strict=True)]

    def most_output_elements(self, caption: str) -> int:
        """A token has at least a byte, and counting bytes is quick."""
        tokens = self.length if self._keeps_padding else min(self.length, self._template_bytes + len(caption.encode()))
        return tokens * self._config.hidden_size * len(self._layers)

    def is_unused(self, parameter: str) -> bool:
        if re.search(r"(visual|vision_tower|multi_modal_projector|lm_head)\.", parameter):
            return True
        if layer := re.search(r"layers\.(\d+)\.", parameter):
            return int(layer[1]) >= max(self._layers)
        is_normed = self.reads_final_norm and max(self._layers) == self._config.num_hidden_layers
        return "embed_tokens" not in parameter and not is_normed

    def _prompt(self, caption: str) -> str:
        return self._template(self._processor, caption)

    def _states(self, model: Any, tokens: torch.Tensor, mask: torch.Tensor, **options: Any) -> torch.Tensor:
        if not self.reads_final_norm:
            model.config.get_text_config().tie_last_hidden_states = False
        hidden = model.base_model(
            input_ids=tokens, attention_mask=mask, output_hidden_states=True, use_cache=False, **options
        ).hidden_states
        return torch.cat([hidden[layer] for layer in self._layers], dim=-1)

    def _with_masks(self, states: torch.Tensor, masks: torch.Tensor) -> list[EncoderOutputs]:
        rows = zip(states[:, self._skipped :], masks[:, self._skipped :], strict=True)
        return [{"states": row, "mask": mask} for row, mask in rows]


def is_unconditional(caption: str) -> bool:
    """Whether this is a negative prompt or a dropped caption, which trains what the empty negative prompt draws."""
    return not caption or caption.startswith(NEGATIVE)


def as_chat(tokenizer: Any, caption: str, thinking: bool) -> str:
    turn = {"role": "user", "content": caption}
    return tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
