"""A row as token sequences with a loss mask, and those as the records that the token cache stores."""

import itertools
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from datasets import Features, List, Value
from transformers import PreTrainedTokenizerBase

from zlaunch.cache import file_digest
from zlaunch.data.text.chat import ChatSequences, TextTokenizer, Tokens, TokenSequence
from zlaunch.data.text.layouts import KEPT, UNUSED, Chat, Document, NoQuestion, PromptCompletion, RowFormat, Unanswered
from zlaunch.data.text.rows import DESIRABLE, BadRow, Part, Row, Turn, inlined, without_reasoning
from zlaunch.data.text.template import QUESTION, ChatTemplate, words_in
from zlaunch.data.text.vision import Vision
from zlaunch.errors import UsageError
from zlaunch.spec.schema import DataSpec

NO_TEMPLATE = (
    "this row is a chat, and the model has no chat template. Use an instruct model, or set "
    "model.chat_template to a Jinja file, a name such as chatml, or the word plain for User:/Assistant: turns."
)

# A record is one sequence, or one preference pair with its sequences one after the other.
FEATURES = Features(
    tokens=List(Value("int32")),
    trained=List(Value("bool")),
    lengths=List(Value("int32")),  # of the record's sequences
    prompt_lengths=List(Value("int32")),  # of each sequence: the tokens before its last answer; 0 for plain text
    split=Value("int32"),  # of a pair: where the rejected side begins
    label=Value("string"),  # of a classifier's row
    values=Value("large_string"),  # those of `RowFormat.values`, as JSON
    kept=List(Value("string")),  # the names of their "columns", where the format keeps those
    token_types=List(Value("int8")),  # of a classifier's row: which of its two texts each token is from
    texts=List(Value("large_string")),  # of each sequence: its prompt, if it has images
    image_counts=List(Value("int32")),  # of each sequence
    images=List(Value("string")),
    image_digests=List(Value("string")),
    follows=Value("bool"),  # whether it is a further record of the same chat or pair, and so in the same split
    size=Value("int32"),
    targets=Value("int32"),
    chat=Value("bool"),
    layout=Value("string"),
    where=Value("string"),
    part=Value("int32"),  # of the mixture
    # These are about the row, and only its first record has them.
    first=Value("bool"),
    fate=Value("string"),  # a RowOutcome
    lost=Value("int64"),
    skipped_answers=Value("int32"),
    unused=List(Value("string")),
)
_NOT_FIRST = {"first": False, "fate": "", "lost": 0, "skipped_answers": 0, "unused": []}


class RowOutcome(StrEnum):
    WHOLE = "whole"
    SPLIT = "split"
    TRUNCATED = "truncated"
    TOO_LONG = "too long"
    NO_ANSWER_FITS = "no answer fits"
    NO_ROOM = "no room"  # for the completion that a prompt is to get
    NO_ANSWER = "no answer"
    NO_QUESTION = "no question"


DROPPED = (
    RowOutcome.TOO_LONG,
    RowOutcome.NO_ANSWER_FITS,
    RowOutcome.NO_ROOM,
    RowOutcome.NO_ANSWER,
    RowOutcome.NO_QUESTION,
)


@dataclass
class EncodedRow:
    """The sequences that a row trains as, and what it lost to `data.max_length`."""

    sequences: list[TokenSequence] = field(default_factory=list)  # Each has something to train on.
    is_chat: bool = False
    is_split: bool = False  # because of its length
    kept: int = 0  # trained tokens
    lost: int = 0  # the trained tokens that lay past the length
    skipped_answers: int = 0
    is_truncated: bool = False  # whether it lost tokens that are read whole, and not trained
    lacks_room: bool = False  # whether it is a prompt that leaves too little for its completion
    fields: Row = field(default_factory=dict)  # further values of its record, if it is one target


class RowEncoder:
    """Tokenizes rows under the spec's `data` keys. Generation ends at the `stop_tokens`, and at the EOS."""

    is_causal = True  # whether an answer continues its prompt's tokens
    new_tokens = 1  # the room that an unanswered prompt must leave for its completion

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        vision: Vision | None = None,
        data: DataSpec | None = None,
        stop_tokens: Sequence[int] = (),
    ) -> None:
        self.data = data or DataSpec()
        self._tokenizer = tokenizer
        self._vision = vision
        self._max_length = max_length
        self._tokens = TextTokenizer(tokenizer)
        special = self._tokens.special
        self._stop_tokens = list(dict.fromkeys([tokenizer.eos_token, *filter(None, map(special.get, stop_tokens))]))
        self._templates: dict[tuple[str, str], ChatTemplate] = {}

    def __call__(self, row: Document | PromptCompletion | Chat, as_chat: bool = False) -> EncodedRow:
        """Encodes one row. With `as_chat`, a prompt and a completion are turns whatever `data.template` says."""
        if isinstance(row, Unanswered):
            return self._unanswered(row)
        if isinstance(row, Document):
            return self._text(row)
        if isinstance(row, Chat):
            return self._chat(row)
        if row.is_formatted:
            return self._without_template(row)
        if as_chat and not row.is_rendered:
            return self._chat(row.as_chat())
        if row.is_rendered or not (self.data.template and self._has_template):
            return self._without_template(row)
        return self._rendered(row) if self._template().is_rendered(row.prompt) else self._chat(row.as_chat())

    def prompt(self, question: str, history: Sequence[Turn] = ()) -> str:
        """The rendered prompt of a chat that is waiting for its next answer."""
        chat = Chat([*history, Turn.saying("user", question)]).with_system(self.data.system)
        return self._template().prompt(chat.turns)

    def question(self, text: str) -> list[int]:
        return self.tokens_of(self.prompt(text))

    def tokens_of(self, rendered: str) -> list[int]:
        return self._framed(rendered).tolist()

    def closing_token(self) -> int | None:
        """The token that a chat's answers are trained to end with."""
        try:
            return self._tokens.of(self._template().closing_token)[-1]
        except BadRow:
            return None

    @property
    def _has_template(self) -> bool:
        return bool(self._tokenizer.chat_template or self._vision)

    def _template(self, chat: Chat | None = None) -> ChatTemplate:
        if not self._has_template:
            raise BadRow(NO_TEMPLATE)
        tools, options = (chat.tools, chat.options) if chat else (None, {})
        text = self._vision.template if self._vision else self._tokenizer.get_chat_template(tools=tools)
        key = (text, json.dumps(options))
        if key not in self._templates:
            # A switch that the template lacks loses nothing, but text does.
            unread = options.keys() - words_in(text)
            if lost := [name for name in unread if options[name] and options[name] is not True]:
                raise BadRow(
                    f"its `chat_template_kwargs` has `{min(lost)}`, which the chat template does not read. "
                    "To train without them, set data.columns to {chat_template_kwargs: ignore}."
                )
            self._templates[key] = ChatTemplate(
                text,
                self._tokenizer.special_tokens_map | options,
                self._vision.content_of if self._vision else None,
                self._stop_tokens,
                list(self._tokens.special.values()),
            )
        return self._templates[key]

    def _text(self, row: Document) -> EncodedRow:
        if not row.text.strip():
            return EncodedRow()
        whole = self._document(row.text, 0, ends=not row.continues)
        splits = row.is_running or self.data.overflow in ("auto", "split")
        if not splits or len(whole.tokens) <= self._max_length:
            return self._add_truncated(whole, EncodedRow())
        encoded = EncodedRow(is_split=True)
        leading = self._tokens.leading[: self._max_length - 2]
        self._add_truncated(TokenSequence(whole.tokens[: self._max_length], whole.trained[: self._max_length]), encoded)
        # Nothing predicts a sequence's first token, so each begins with the last one of the sequence before.
        step = self._max_length - len(leading) - 1
        for start in range(self._max_length, len(whole.tokens), step):
            piece = TokenSequence.untrained(leading + whole.tokens[start - 1 : start])
            piece.add(whole.tokens[start : start + step], True)
            self._add_truncated(piece, encoded)
        return encoded

    def _unanswered(self, row: Unanswered) -> EncodedRow:
        """The tokens from which a server would generate. None is trained, and none is ever cut off."""
        is_chat = bool(row.chat) or (self.data.template and self._has_template and not row.is_formatted)
        if not is_chat:
            tokens = self._document(self._bare_prompt(row), 0, ends=False).tokens
        elif not row.chat and self._template().is_rendered(row.prompt):
            tokens = self._framed(self._rendered_prompt(row))
        else:
            chat = row.as_chat().with_system(self.data.system)
            turns = list(map(self._with_reasoning, chat.turns))
            tokens = self._framed(self._template(chat).opening(turns, chat.tools))
        if len(tokens) + self.new_tokens > self._max_length:
            return EncodedRow(is_chat=is_chat, lacks_room=True)
        sequence = replace(TokenSequence.untrained(tokens), prompt_length=len(tokens))
        return EncodedRow([sequence], is_chat, kept=1)

    def _bare_prompt(self, row: PromptCompletion) -> str:
        system = row.system or ("" if row.is_rendered or row.is_formatted else self.data.system)
        return f"{system}\n\n{row.prompt}" if system else row.prompt

    def _without_template(self, row: PromptCompletion) -> EncodedRow:
        if not row.completion.strip():
            return EncodedRow()
        prompt = self._bare_prompt(row)
        text = prompt + self._completion_of(row)
        trains_all = self.data.train_on == "all"
        if (
            trains_all or row.is_rendered or not (self.data.template or row.is_formatted)
        ):  # TRL tokenizes the two as one text.
            answered = self._document(text, len(prompt))
            sequence = self._document(text, 0) if trains_all else answered
            sequence.prompt_length = answered.trained.index(1)
        else:
            tokens = self._document(prompt, 0, ends=False).tokens
            sequence = self._completed(prompt, tokens, text[len(prompt) :], self._tokenizer.eos_token)
        return self._add_truncated(sequence, EncodedRow())

    def _completion_of(self, row: PromptCompletion) -> str:
        """The completion of a row that has no template to place its reasoning."""
        answer = self._with_reasoning(Turn("assistant", [Part(row.completion, True)], row.reasoning.strip()))
        if answer.reasoning:
            raise BadRow(
                "it has reasoning, and no chat template gives that a place. Set data.reasoning: inline to put it in "
                "<think> tags before the answer, or data.reasoning: drop."
            )
        return answer.content

    def _with_reasoning(self, turn: Turn) -> Turn:
        if self.data.reasoning == "keep":
            return turn
        return inlined(turn) if self.data.reasoning == "inline" else without_reasoning(turn)

    def _completed(self, prompt: str, tokens: Tokens, completion: str, closing: str) -> TokenSequence:
        """A prompt and its closed completion. The prompt keeps the tokens that it has alone, as on a server."""
        is_closed = completion.rstrip().endswith((closing, *self._stop_tokens))
        completion = completion.rstrip() if is_closed else completion + closing
        encoded = TokenSequence(array("i"), bytearray(), prompt_length=len(tokens))
        encoded.add(tokens, self.data.train_on == "all")
        encoded.add(self._tokens.completing(prompt, tokens, completion)[0], True)
        return encoded

    def _document(self, text: str, start: int, ends: bool = True) -> TokenSequence:
        """The text with the tokenizer's BOS and one EOS, trained from the character `start` on."""
        tokenizer = self._tokenizer
        if text.rstrip().endswith(tokenizer.eos_token):
            text = text.rstrip()
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        leading = array("i") if has_bos else self._tokens.leading
        tokens = self._tokens.of(text)
        if ends and tokens[-1:].tolist() != [tokenizer.eos_token_id]:
            tokens.append(tokenizer.eos_token_id)
        untrained = min(self._tokens.count_before(text, start), len(tokens) - 1) if start else 0
        encoded = TokenSequence.untrained(leading + tokens[:untrained])
        encoded.add(tokens[untrained:], True)
        return encoded

    def _rendered(self, row: PromptCompletion) -> EncodedRow:
        """Encodes a row whose prompt is a server's already, so that only the stop token may be missing."""
        if not row.completion.strip():
            return EncodedRow(is_chat=True)
        prompt = self._rendered_prompt(row)
        closing = self._template().closing_token
        encoded = self._completed(prompt, self._framed(prompt), self._completion_of(row), closing)
        return self._add_truncated(encoded, EncodedRow(is_chat=True))

    def _rendered_prompt(self, row: PromptCompletion) -> str:
        if row.system:
            raise BadRow("its prompt is rendered already, so its `system` has no place. Put it into the prompt.")
        bos = self._tokenizer.bos_token or ""
        lacks_bos = self._template().prompt([QUESTION]).startswith(bos) and not row.prompt.startswith(bos)
        return bos + row.prompt if lacks_bos else row.prompt

    def _chat(self, chat: Chat) -> EncodedRow:
        template = self._template(chat)
        data = self.data
        if chat.images and data.train_on == "all":
            raise BadRow("this row has images, whose tokens can't be trained. Remove data.train_on: all.")
        chat = chat.with_system(data.system)
        chat = replace(chat, turns=list(map(self._with_reasoning, chat.turns)))
        asked = chat.answers[-1:] if data.train_on == "last_answer" else chat.answers
        # No server renders a prompt for an answer that opens the chat.
        opening = next((n for n, turn in enumerate(chat.turns) if turn.role != "assistant"), len(chat.turns))
        prompted = [turn for turn in asked if turn > opening]
        encoded = EncodedRow(is_chat=True, skipped_answers=chat.empty_answers + len(asked) - len(prompted))
        answers = ChatSequences(
            replace(chat, answers=prompted),
            template,
            self._tokens,
            self._framed,
            self._max_length,
            trains_prompts=data.train_on == "all",
            splits=data.overflow == "split",
        )
        for sequence in answers.sequences():
            self._add_truncated(sequence, encoded)
        encoded.lost += answers.lost
        encoded.is_split = answers.is_split
        return encoded

    def _framed(self, prompt: str) -> Tokens:
        """A prompt's tokens. A processor adds the BOS to a chat that lacks it, and a tokenizer alone does not."""
        adds_bos = self._vision and self._vision.adds_special_tokens(prompt)
        return (self._tokens.leading if adds_bos else array("i")) + self._tokens.of(prompt)

    def _add_truncated(self, sequence: TokenSequence, row: EncodedRow) -> EncodedRow:
        """Adds to the row what fits of the sequence."""
        cut = self._max_length
        sequence.trained[0] = False  # Nothing predicts the first token.
        if self._vision and row.is_chat:
            self._expand_images(sequence, self._vision)
        kept = sequence.trained.count(1, 0, cut)
        row.kept += kept
        row.lost += sequence.trained.count(1, cut)
        if kept:
            text = sequence.text if sequence.images else ""
            row.sequences.append(
                replace(sequence, tokens=sequence.tokens[:cut], trained=sequence.trained[:cut], text=text)
            )
        return row

    def _expand_images(self, sequence: TokenSequence, vision: Vision) -> None:
        """Puts in the processor's image tokens. The processor is given the prompt alone, as it is by a server."""
        end = sequence.prompt_length
        tokens, trained, images_end = vision.expand(
            sequence.text, sequence.images, sequence.tokens[:end].tolist(), list(map(bool, sequence.trained[:end]))
        )
        if images_end > self._max_length:
            raise BadRow(
                f"its images reach to token {images_end:,}, and data.max_length is {self._max_length:,}. "
                "An image can't be cut: raise data.max_length, or make images smaller with model.processor."
            )
        sequence.tokens[:end] = array("i", tokens)
        sequence.trained[:end] = bytes(trained)
        sequence.prompt_length = len(tokens)


def sequences_of(where: str, row: Row, encoder: RowEncoder, row_format: RowFormat, as_chat: bool) -> Iterator[Row]:
    """The row's records. There is at least one, so that a row with nothing to learn from is counted."""
    try:
        side_values = row_format.side_values(row) if row_format.side_values else []
        sides = [encoder(side, as_chat) for side in row_format.parse(row)]
        # What an answer's label or score is about may lie past the cut.
        is_judged = side_values or row_format.values
        overflow = "drop" if is_judged and encoder.data.overflow != "truncate" else encoder.data.overflow
        outcome = _outcome(sides, overflow)
        values: Row = {}
        if row_format.values and outcome not in DROPPED:
            of_row = row_format.values(row)
            values = {"values": json.dumps(of_row), "kept": list(of_row["columns"]) if KEPT in row else []}
    except NoQuestion:
        sides = [EncodedRow()]
        outcome = RowOutcome.NO_QUESTION
    except BadRow as error:
        raise UsageError(f"{where}: {error}") from None
    is_kept = outcome not in DROPPED
    common = {"chat": sides[0].is_chat, "layout": row_format.layout_of(row), "where": where}
    about_row = {
        "first": True,
        "follows": False,
        "fate": outcome.value,
        "lost": sum(side.lost if is_kept else side.lost + side.kept for side in sides),
        "skipped_answers": sum(side.skipped_answers for side in sides) if is_kept else 0,
        "unused": row.get(UNUSED, []),
    }
    sequences = [sequence for side in sides for sequence in side.sequences]
    if not is_kept:
        yield _record([]) | common | about_row
    elif side_values:
        for number, (side, own) in enumerate(zip(sides, side_values, strict=True)):
            record = _record(side.sequences) | {"targets": 1, "values": json.dumps(own)}
            yield record | common | (_NOT_FIRST | {"follows": True} if number else about_row)
    elif row_format.is_one_target:
        split = sum(len(sequence.tokens) for sequence in sides[0].sequences)
        yield _record(sequences) | {"split": split, "targets": 1} | sides[0].fields | values | common | about_row
    else:
        for number, sequence in enumerate(sequences):
            yield _record([sequence]) | common | (_NOT_FIRST | {"follows": sides[0].is_chat} if number else about_row)


def image_prompts(record: Row) -> list[tuple[str, list[str]]]:
    """What the processor is given for each of the record's sequences: its prompt, and its images' files, if any."""
    files = iter(record["images"])
    counted = zip(record["texts"], record["image_counts"], strict=True)
    return [(text, list(itertools.islice(files, count))) for text, count in counted]


def pieces_of(record: Row, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, bool]]:
    """The record's text in pieces, each with whether it is trained. Good and bad answers have headings."""

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    pieces: list[tuple[str, bool]] = []
    values = {} if record.get("kept") else json.loads(record.get("values") or "{}")  # A file's own may be anything.
    is_desirable = values.get(DESIRABLE)
    done = 0
    for length in record["lengths"]:
        tokens, trained = (record[name][done : done + length] for name in ("tokens", "trained"))
        if len(record["lengths"]) > 1 or is_desirable is not None:
            of_a_pair = "(chosen)" if done < record["split"] else "(rejected)"
            heading = {True: "(desirable)", False: "(undesirable)", None: of_a_pair}[is_desirable]
            pieces.append((f"\n{heading}\n" if pieces else f"{heading}\n", False))
        start = 0
        for is_trained, run in itertools.groupby(trained):
            end = start + len(list(run))
            # On its own, a piece could lose the space that it begins with.
            before = decode(tokens[max(0, start - 1) : start])
            text = decode(tokens[max(0, start - 1) : end])
            pieces.append((text[len(before) :] if text.startswith(before) else decode(tokens[start:end]), is_trained))
            start = end
        done += length
    if record.get("label"):
        pieces += [("\n", False), (record["label"], True)]
    if "score" in values or values.get("margin"):
        pieces += [("\n", False), *((f"{name} {value:g}", True) for name, value in values.items())]
    return pieces


def _outcome(sides: list[EncodedRow], overflow: str) -> RowOutcome:
    if sides[0].lacks_room:
        return RowOutcome.NO_ROOM
    if not all(side.kept or side.lost for side in sides):
        return RowOutcome.NO_ANSWER
    if not all(side.kept for side in sides):
        return RowOutcome.NO_ANSWER_FITS
    if len(sides) > 1 and any(side.is_split for side in sides):  # The sides would have different prompts.
        return RowOutcome.TOO_LONG
    if not any(side.lost or side.is_truncated for side in sides):
        return RowOutcome.SPLIT if any(side.is_split for side in sides) else RowOutcome.WHOLE
    if len(sides) == 1:
        return RowOutcome.TOO_LONG if overflow == "drop" else RowOutcome.TRUNCATED
    # What makes one side the better may lie past the cut.
    differ = sides[0].sequences != sides[1].sequences
    return RowOutcome.TRUNCATED if overflow == "truncate" and differ else RowOutcome.TOO_LONG


def _record(sequences: list[TokenSequence]) -> Row:
    lengths = [len(sequence.tokens) for sequence in sequences]
    images = [file for sequence in sequences for file in sequence.images]
    return {
        "tokens": [token for sequence in sequences for token in sequence.tokens],
        "trained": [mark == 1 for sequence in sequences for mark in sequence.trained],
        "lengths": lengths,
        "prompt_lengths": [sequence.prompt_length for sequence in sequences],
        "split": sum(lengths),
        "texts": [sequence.text for sequence in sequences],
        "image_counts": [len(sequence.images) for sequence in sequences],
        "images": images,
        "image_digests": [file_digest(Path(file)) for file in images],
        "size": len(lengths) * max(lengths, default=0),
        "targets": sum(sequence.trained.count(1) for sequence in sequences),
    }
