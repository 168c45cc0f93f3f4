"""Text as tokens, also where it follows tokens that are fixed already, and in bounded memory however long it is."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cache
from os.path import commonprefix
from typing import Self, TypeAlias

from transformers import PreTrainedTokenizerBase

from zlaunch.data.cells import BadRow

Tokens: TypeAlias = "array[int]"  # a list would take ten times the memory

CHUNK_CHARACTERS = 200_000  # a tokenizer takes about 200 bytes for each character that it is given at once


@dataclass
class Encoded:
    """One sequence."""

    tokens: Tokens
    trained: bytearray  # by position, never by id, so that EOS keeps its label when it is also the padding
    text: str = ""  # the last prompt, which the processor is given with the images
    images: list[str] = field(default_factory=list)
    prompt_length: int = 0  # the tokens of `text`

    @classmethod
    def untrained(cls, tokens: Tokens) -> Self:
        return cls(tokens, bytearray(len(tokens)))

    def add(self, tokens: Tokens, is_trained: bool) -> None:
        self.tokens += tokens
        self.trained += bytes([is_trained]) * len(tokens)


class Tokenizing:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._of_anchor = cache(self.of)
        added = {token: str(text) for token, text in tokenizer.added_tokens_decoder.items() if str(text).strip()}
        self.special = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False)) | added
        framed, bare = (tokenizer("a", add_special_tokens=frames)["input_ids"] for frames in (True, False))
        self.leading = array("i", framed[: framed.index(bare[0])] if bare and bare[0] in framed else [])

    def of(self, text: str) -> Tokens:
        """With no BOS or EOS added."""
        end = _end_of_chunk(text, 0)
        tokens = array("i", self._encode(text[:end]))
        while (start := end) < len(text):
            tokens += self.following(text[start : (end := _end_of_chunk(text, start))])
        return tokens

    def following(self, text: str, *anchors: str) -> Tokens:
        """The text's tokens after a token boundary. On its own, it might get the space that begins a document."""
        for anchor in (*anchors, "\n", "0"):
            before, both = self._of_anchor(anchor), self.of(anchor + text)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self.of(text)

    def completing(self, prompt: str, tokens: Tokens, completion: str) -> tuple[Tokens, bool]:
        """The tokens that follow a prompt's, and whether the two together are what the joined text gives."""
        # What precedes a special token has no bearing on what follows it.
        last = next((self.special[token] for token in reversed(tokens) if token in self.special), "")
        tail = prompt[max(0, prompt.rfind(last)) :] if last else prompt
        before, both = self.of(tail), self.of(tail + completion)
        if both[: len(before)] == before:
            return both[len(before) :], True
        return self.following(completion), False

    def count_before(self, text: str, position: int) -> int:
        """How many of the text's tokens end at or before that character."""
        if self._tokenizer.is_fast and len(text) <= CHUNK_CHARACTERS:
            encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            return bisect_right([end for _, end in encoding["offset_mapping"]], position)
        near = text[: position + 100]
        return len(commonprefix([self.of(text[:position]).tolist(), self.of(near).tolist()]))

    def _encode(self, text: str) -> list[int]:
        try:
            return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        except (TypeError, UnicodeEncodeError) as error:
            raise BadRow("its text holds half of a character, such as a lone \\ud83d. Remove it.") from error


def _end_of_chunk(text: str, start: int) -> int:
    """Tokens don't reach from a word over the space after it, nor from a line's end into the next line's first word."""
    end = start + CHUNK_CHARACTERS
    if end + 2 >= len(text):  # room for an anchor
        return len(text)
    for at in range(end, end - CHUNK_CHARACTERS // 2, -1):
        if text[at - 1].isalnum() and text[at] == " " and text[at + 1].isalnum():
            return at
    return text.rfind("\n", start, end) + 1 or end
