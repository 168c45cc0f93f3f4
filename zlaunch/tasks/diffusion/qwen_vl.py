"""Qwen2.5-VL and Qwen3-VL as the text encoder of an edit, which sees the references before the caption."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from zlaunch.data.images.decode import Size
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Prompt
from zlaunch.tasks.diffusion.encoders import EncoderOutputs, LanguageModelEncoder
from zlaunch.tensors.upload import upload

PICTURE_TOKEN = "<|image_pad|>"
PICTURE = f"<|vision_start|>{PICTURE_TOKEN}<|vision_end|>"
STAND_IN = (64, 64)  # the size of a picture that only keeps the vision tower in step


class QwenVl(LanguageModelEncoder):
    """`template` has `{}` for the pictures and the caption. Only the caption counts towards `length`, and is cut."""

    sees_pictures = True
    tokenizer_stem = "processor"
    resizes = True  # whether the processor brings a picture within its own limits

    def __init__(self, base: PipelineFolder, length: int, template: str, skipped: int) -> None:
        super().__init__(base, length, lambda _, caption: template.format(caption), (-1,), skipped)
        self.length = length
        self._opening, self._closing = template.split("{}")
        self._picture_id = self._tokenizer.convert_tokens_to_ids(PICTURE_TOKEN)

    @abstractmethod
    def _marks(self, pictures: int) -> str:
        """The text that stands for this many pictures."""

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        return self.encode_prompts(model, [Prompt(caption) for caption in captions], device)

    def encode_prompts(self, model: Any, prompts: list[Prompt], device: torch.device) -> list[EncoderOutputs]:
        """Runs the vision tower and the language model once each, whatever the pictures, as all ranks must."""
        rows = [(one.caption, [self._as_seen(view.picture()) for view in one.pictures]) for one in prompts]
        if not any(pictures for _, pictures in rows):
            rows.append(("", [Image.new("RGB", STAND_IN)]))
        pixels = self._processor.image_processor(
            [picture for _, pictures in rows for picture in pictures], do_resize=self.resizes, return_tensors="pt"
        )
        counts = iter((pixels.image_grid_thw.prod(dim=1) // self._merged_patches).tolist())
        tokens = [self._row(caption, [next(counts) for _ in pictures]) for caption, pictures in rows]
        padded = pad_sequence(tokens, batch_first=True)
        mask = pad_sequence(list(map(torch.ones_like, tokens)), batch_first=True)
        # Without the token types, transformers places a picture's tokens in one line, and not on their grid.
        inputs = {"tokens": padded, "mask": mask, "mm_token_type_ids": (padded == self._picture_id).int(), **pixels}
        states = self._states(model, **{name: upload(value, device) for name, value in inputs.items()})
        return [{"states": states[row, self._skipped : len(tokens[row])]} for row in range(len(prompts))]

    def picture_slots(self, counts: Sequence[int], length: int) -> torch.Tensor:
        """Which of `length` states are those of pictures that have these numbers of tokens."""
        slots = [token == self._picture_id for token in self._before_caption(counts)[self._skipped :]]
        return torch.tensor(slots + [False] * (length - len(slots)))

    def most_elements_of(self, prompt: Prompt) -> int:
        """A token of text has at least a byte."""
        count_patches = self._processor.image_processor.get_number_of_image_patches
        patches = sum(count_patches(*self._seen_size(view.size)[::-1], {}) for view in prompt.pictures)
        marks = len(self._marks(len(prompt.pictures)))
        text = self._template_bytes + marks + min(self.length, len(prompt.caption.encode()))
        return (text + math.ceil(patches / self._merged_patches)) * self._config.hidden_size

    def truncates(self, caption: str) -> bool:
        return len(self._caption_tokens(caption)) > self.length

    def _seen_size(self, size: Size) -> Size:
        """The size at which the stock pipeline hands the processor a reference of this size."""
        return size

    def _as_seen(self, picture: Image.Image) -> Image.Image:
        return picture.resize(self._seen_size(picture.size), Image.Resampling.LANCZOS)

    def _row(self, caption: str, counts: list[int]) -> torch.Tensor:
        caption_tokens = self._caption_tokens(caption)[: self.length]
        return torch.tensor(self._before_caption(counts) + caption_tokens + self._tokenizer.encode(self._closing))

    def _before_caption(self, counts: Sequence[int]) -> list[int]:
        remaining = iter(counts)
        tokens = self._tokenizer.encode(self._opening + self._marks(len(counts)))
        runs = ([token] * (next(remaining) if token == self._picture_id else 1) for token in tokens)
        return list(itertools.chain.from_iterable(runs))

    def _caption_tokens(self, caption: str) -> list[int]:
        """A caption that spells a picture's token stays text."""
        return self._tokenizer.encode(caption, split_special_tokens=True, verbose=False)

    @property
    def _merged_patches(self) -> int:
        return self._processor.image_processor.merge_size**2
