"""What the stock pipelines lose of their prompts under transformers 5, and how they get it back."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

_TOKEN_TYPE_LINES = [
    "# Without the token types, transformers 5 does not place a picture's tokens on their grid.",
    "def with_token_types(encoder, args, kwargs):",
    "    is_picture = kwargs['input_ids'] == encoder.config.image_token_id",
    "    return args, kwargs | {'mm_token_type_ids': is_picture.int()}",
    "pipeline.text_encoder.register_forward_pre_hook(with_token_types, with_kwargs=True)",
]
_PADDING_LINE = "pipeline.tokenizer.tokenizer.padding_side = 'left'  # as under transformers 4"


class Repairs:
    """Those that the pipeline in `folder` needs, to read a prompt as it did when its makers trained it."""

    def __init__(self, folder: Path, class_name: str, parts: Mapping[str, tuple[str, str]]) -> None:
        self._folder = folder
        self._class_name = class_name
        # transformers gives this class Llama 2's rules, under which Llama 3's vocabulary loses every space.
        is_llamas = str(parts.get("tokenizer", ("", ""))[1]).startswith("LlamaTokenizer")
        self.renames_tokenizer = class_name == "HunyuanVideoPipeline" and is_llamas
        self._adds_token_types = class_name.startswith("QwenImageEdit")  # diffusers issue 14194

    @cached_property
    def pads_left(self) -> bool:
        """FLUX.2 dev's processor swaps Llama's class for a plain one. That keeps the spaces, but pads on the right.

        The denoiser reads the padding, and the position of each token.
        """
        file = self._folder / "tokenizer/tokenizer_config.json"
        is_dev = self._class_name == "Flux2Pipeline" and file.is_file()
        return is_dev and "padding_side" not in json.loads(file.read_bytes())

    def apply(self, pipeline: Any) -> None:
        """Does to a loaded pipeline what `lines` do."""
        if self.pads_left:
            pipeline.tokenizer.tokenizer.padding_side = "left"
        if self._adds_token_types:
            pipeline.text_encoder.register_forward_pre_hook(_with_token_types, with_kwargs=True)

    @property
    def lines(self) -> list[str]:
        """The lines of Python that follow the loading of `pipeline`."""
        if self._adds_token_types:
            return _TOKEN_TYPE_LINES
        return [_PADDING_LINE] if self.pads_left else []


def _with_token_types(encoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    is_picture = kwargs["input_ids"] == encoder.config.image_token_id
    return args, kwargs | {"mm_token_type_ids": is_picture.int()}
