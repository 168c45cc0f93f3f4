"""The layouts of text datasets: recognized by their columns, and parsed into documents, completions and chats."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any, get_args

from zlaunch.data.readers.files import folded
from zlaunch.data.text.rows import (
    IMAGE,
    THINK_CLOSE,
    BadRow,
    Part,
    Row,
    Turn,
    decoded,
    flag_of,
    function_of,
    holds_turns,
    is_empty,
    label_of,
    objects_of,
    shown,
    text_of,
    turns_of,
)
from zlaunch.errors import some_of
from zlaunch.spec.schema import IGNORE, Column

_CHAT_ONLY = ("tools", "images", "chat_template_kwargs")  # Only a chat template has a place for these.
IMAGE_TAG = "<image>"
MAX_TURNS = 2000  # Each answer renders the turns before it.
SIDES = ("chosen", "rejected")
NO_PROMPT = "it has no prompt, and its two sides do not begin alike. Add a `prompt`."

COLUMNS = set(get_args(Column)) - {IGNORE, "video"}
NO_VISION = "the model has no vision tower. Remove them, or give a vision-language model."
FORMATTED = "formatted"  # in a selected row: that a `prompt_format` has made its prompt
KEPT = "kept"  # in a selected row: the file's own columns, for a format that keeps them
UNUSED = "unused"  # in a selected row: the names of the columns that its layout has no use for

# The usual names of a question and an answer. They count where a row has no layout under its own names.
QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
ANSWERS = ("completion", "output", "answer", "response", "reply", "solution", "target")
SPEAKERS = (("user", "assistant"), ("human", "assistant"))  # only as a pair, since a `user` may be an id
BESIDE_A_QUESTION = {"context": "input", "system_prompt": "system"}
# In some datasets, `reasoning` is no thought, but says whether the answer has one.
SWITCHES = ("on", "off", "true", "false", "yes", "no", "low", "medium", "high", "none", "0", "1")
MEDIA = ("audio", "audios", "video", "videos")
LABELS = ("label", "kto_tag")  # The second is LlamaFactory's name.
WHAT_A_TASK_TAKES = {
    "sft": "answers that are all good",
    "dpo": "preferences",
    "kto": "answers that are marked good or bad",
    "reward": "answers with a score",
    "grpo": "prompts with no answer",
}
_PROMPT_COLUMNS = {"prompt", "instruction", "messages", "conversations"}
OF_ANY_CHAT = {"system", "image", *_CHAT_ONLY}


@dataclass
class Document:
    """Running text, all of which is trained on."""

    text: str
    is_running: bool = False  # a piece of a .txt file, which is split whatever `data.overflow` says
    continues: bool = False  # whether the next row continues the same document


@dataclass
class PromptCompletion:
    """A prompt and a completion, both text. They go through the chat template unless they are rendered already."""

    prompt: str
    completion: str
    system: str = ""
    is_rendered: bool = False
    reasoning: str = ""
    is_formatted: bool = False  # by a `prompt_format`, which takes the place of the chat template

    def as_chat(self) -> "Chat":
        turns = [Turn.saying("user", self.prompt), Turn.saying("assistant", self.completion)]
        return chat_of({"system": self.system, "reasoning": self.reasoning}, turns)


@dataclass
class Chat:
    """A conversation, with all else that a chat template reads."""

    turns: list[Turn]
    answers: list[int] = field(default_factory=list)  # the turns that are trained on
    tools: list[Row] | None = None
    images: list[str] = field(default_factory=list)  # the file of each IMAGE
    options: Row = field(default_factory=dict)  # for the chat template
    empty_answers: int = 0

    @property
    def has_system(self) -> bool:
        return bool(self.turns) and self.turns[0].role in ("system", "developer")

    def with_system(self, system: str | None) -> "Chat":
        if not system or self.has_system:
            return self
        return replace(self, turns=[Turn.saying("system", system), *self.turns], answers=[n + 1 for n in self.answers])

    def window(self, start: int, end: int) -> "Chat":
        """A chat of those turns under the system prompt, with their images and no answers."""
        kept = self.turns[:1] if self.has_system and start else []
        first, before, last = (self._images_before(turn) for turn in (len(kept), start, end))
        images = self.images[:first] + self.images[before:last]
        return Chat(kept + self.turns[start:end], [], self.tools, images, self.options)

    def _images_before(self, end: int) -> int:
        return sum(turn.content.count(IMAGE) for turn in self.turns[:end]) if self.images else 0


@dataclass
class Unanswered(PromptCompletion):
    """A prompt whose completion the model is to write. A last turn of the assistant's is one that it continues."""

    chat: Chat | None = None  # in place of the text

    def as_chat(self) -> Chat:
        return self.chat or Chat([Turn.saying("user", self.prompt)]).with_system(self.system)


class NoQuestion(Exception):
    """The row's question is empty, as merged cells of a spreadsheet leave it."""


def parse(row: Row) -> Document | PromptCompletion | Chat:
    """The document, prompt and completion, or chat in a row that `Columns` has selected."""
    match SFT_ROWS.layout_of(row):
        case "text" if row.get("images"):
            raise BadRow("this row has images, and no question. Give it a prompt and a completion, or messages.")
        case "text":
            return Document(text_of(row["text"], "text"), "continues" in row, bool(row.get("continues")))
        case "prompt/completion":
            return _prompt_and_completion(row, row["completion"])
        case "alpaca":
            return chat_of(row, [*alpaca_prompt(row), Turn.saying("assistant", text_of(row["output"], "output"))])
        case layout:
            name = "messages" if layout == "messages" else "conversations"
            return chat_of(row, turns_of(row[name], name))


def parse_pair(row: Row) -> list[PromptCompletion | Chat]:
    """The chosen and the rejected side of a preference row, each with the same prompt."""
    if FORMATTED in row:
        return _pair_as_texts(row)
    if not row.keys() >= set(SIDES):
        turns = turns_of(row["messages"], "messages")
        # The rejected response replaces all that follows the last question, calls and their results included.
        end = max((n + 1 for n, turn in enumerate(turns) if turn.role == "user"), default=0)
        prompt = turns[:end]
        sides = [turns[end:], turns_of(row["rejected_response"], "rejected_response", "assistant")]
    elif row.keys() & {"messages", "conversations", "instruction"} or any(
        holds_turns(row.get(name)) for name in ("prompt", *SIDES)
    ):
        prompt, sides = _pair_as_chats(row)
    else:
        return _pair_as_texts(row)
    if not prompt:
        raise BadRow(NO_PROMPT)
    # Each side has its own copy, since the places of the images are marked in the turns.
    return [chat_of(row, deepcopy(prompt) + side, first_answer=len(prompt)) for side in sides]


@dataclass(frozen=True)
class RowFormat:
    """The rows that a task takes: the layouts that they may have, and how one becomes an example."""

    required: Mapping[str, set[str]]  # each layout's columns, in order of precedence
    optional: Mapping[str, set[str]]  # each layout's further columns; by default, those that any chat may have
    parse: Callable[[Row], Sequence[Document | PromptCompletion | Chat]]  # to the row's sides, such as a pair's two
    usual_columns: str  # what a message advises for rows of no known layout
    # Whether the answer is a `completion`, which may have any usual name. If not, a layout names only the answers.
    has_completion: bool = True
    imitates: bool = True  # whether every answer is taught as a good one, so that rows marked as bad are refused
    is_one_target: bool = False  # whether a row is one record and one term of the loss, rather than each token a term
    values: Callable[[Row], Row] | None = None  # further JSON values of such a row that its task reads, such as a score
    side_values: Callable[[Row], list[Row]] | None = None  # With these in their place, each side is its own record.
    keeps_columns: bool = False  # whether `values` gets every column, with its own type, and a row needs no answer

    def layout_of(self, names: Iterable[str]) -> str | None:
        return next((layout for layout, columns in self.required.items() if columns.issubset(names)), None)


SFT_ROWS = RowFormat(
    # Chat datasets often carry a `prompt` too, and alpaca a rendered `text`.
    required={
        "messages": {"messages"},
        "ShareGPT": {"conversations"},
        "prompt/completion": {"prompt", "completion"},
        "alpaca": {"instruction", "output"},
        "text": {"text"},
    },
    optional={
        "prompt/completion": {"input", "reasoning", *OF_ANY_CHAT},
        "alpaca": {"input", "history", "reasoning", *OF_ANY_CHAT},
        "text": {"image", "images", "continues"},
    },
    parse=lambda row: [parse(row)],
    usual_columns="text, or prompt and completion",
)
PREFERENCE_ROWS = RowFormat(
    required={
        "chosen/rejected": {"chosen", "rejected"},
        "messages/rejected_response": {"messages", "rejected_response"},
    },
    optional={"chosen/rejected": {*_PROMPT_COLUMNS, "input", "history", *OF_ANY_CHAT}},
    parse=parse_pair,
    usual_columns="prompt, chosen and rejected",
    has_completion=False,
    imitates=False,
    is_one_target=True,
)


def suited_task(row: Row) -> str | None:
    """The task that a file's row is usually meant for, by the usual names of its columns."""
    cells = {folded(name): value for name, value in row.items() if not is_empty(value)}
    if PREFERENCE_ROWS.layout_of(cells):
        return "dpo"
    asks = cells.keys() & {*QUESTIONS}
    if not (cells.keys() & {"messages", "conversations"} or (asks and cells.keys() & {*ANSWERS})):
        # An answer whose cell is empty, or whose name is unusual, does not make a row a bare prompt.
        return "grpo" if asks and len(row) == 1 else None
    if any(label_of(cells.get(name)) is not None for name in LABELS):
        return "kto"
    return "reward" if "score" in cells else "sft"


class Columns:
    """Maps a file's column names to those of the layouts, whatever their letter case.

    `no_images` says why a row can't have any, unless it can.
    """

    def __init__(
        self, renaming: Mapping[str, str], row_format: RowFormat = SFT_ROWS, no_images: str | None = NO_VISION
    ) -> None:
        self.row_format = row_format
        self._no_images = no_images
        self._renaming = {folded(theirs): ours for theirs, ours in renaming.items()}
        self.unseen = set(self._renaming)  # the renamed columns that no row has had yet

    @property
    def usual_columns(self) -> str:
        return self.row_format.usual_columns

    def is_header(self, names: Iterable[str]) -> bool:
        ours = {self._renaming.get(name, name) for name in map(folded, names)}
        ours |= {"label"} if "kto_tag" in ours else set()
        has_usual_names = (ours & {*QUESTIONS} and ours & {*ANSWERS}) or any(map(ours.issuperset, SPEAKERS))
        if self.row_format.keeps_columns and ours & {*QUESTIONS}:
            return True
        return bool(self.row_format.layout_of(ours) or (has_usual_names and self.row_format.has_completion))

    def select(self, row: Any) -> Row:
        """The cells that the row's layout uses, under our names."""
        if not isinstance(row, dict):
            raise BadRow(f'a row must be an object, such as {{"text": "..."}}, not {shown(row)}.')
        cells = {folded(name): value for name, value in row.items()}
        self.unseen -= cells.keys()
        layout, names = self._recognized(cells)
        if len(cells) < len(row) and sum(folded(name) in names.values() for name in row) > len(set(names.values())):
            raise BadRow("two columns differ only in letter case or spaces. Keep one.")
        if not layout:
            task = None if self._renaming else suited_task(cells)
            advice = f" For {WHAT_A_TASK_TAKES[task]}, write `task: {task}`." if task else ""
            raise BadRow(
                f"its columns ({some_of(row, 10)}) make no known layout. The usual columns are {self.usual_columns}. "
                f"Add what it lacks, or map your columns with data.columns, as in {{question: prompt}}.{advice}"
            )
        selected = {ours: cells[theirs] for ours, theirs in names.items()}
        if self._no_images and not all(is_empty(selected.get(name)) for name in ("images", "image")):
            raise BadRow(f"this row has images, and {self._no_images}")
        unused = {
            name: value
            for name, value in cells.items()
            if name not in names.values() and name not in self._renaming and not is_empty(value)
        }
        self._check_unused(unused, selected)
        return selected | {UNUSED: [name for name in row if folded(name) in unused]}

    def _recognized(self, cells: Row) -> tuple[str | None, dict[str, str]]:
        """The layout, and the file's column for each of ours that it uses."""
        mapped = {ours: theirs for theirs, ours in self._renaming.items() if theirs in cells and ours != IGNORE}
        free = [name for name in cells if name not in self._renaming]
        names = {name: name for name in free if name in COLUMNS or name == "continues"}
        if "reasoning_content" in free:
            names["reasoning"] = "reasoning_content"
        if "reasoning" in names and folded(str(cells[names["reasoning"]])[:10]) in SWITCHES:
            del names["reasoning"]
        if "functions" in free and "messages" in names:  # OpenAI's older name
            names.setdefault("tools", "functions")
        if "kto_tag" in free:
            names.setdefault("label", "kto_tag")
        names |= mapped
        row_format = self.row_format
        # A renaming that makes a whole layout is the user's choice of it, whatever else the file has.
        layout = row_format.layout_of(mapped) or row_format.layout_of(names)
        has_completion = row_format.has_completion and layout not in PREFERENCE_ROWS.required
        is_alpaca = "instruction" in (row_format.required.get(layout or "", ()) if has_completion else names)
        if not has_completion and not names.keys() & _PROMPT_COLUMNS:
            names = _with_question(names, free)
            layout = layout or row_format.layout_of(names)
        elif has_completion and not layout:
            names = _with_usual_name(_with_question(names, free), "completion", ANSWERS, free)
            names |= next(({"prompt": q, "completion": a} for q, a in SPEAKERS if q in free and a in free), {})
            if "history" in names and row_format.layout_of(names):  # Only alpaca has a place for it.
                names |= {"instruction": names.pop("prompt"), "output": names.pop("completion")}
            layout = row_format.layout_of(names)
        elif not is_alpaca:
            # Beside a finished prompt, these are what it was made from.
            names = {ours: n for ours, n in names.items() if ours in mapped or ours not in ("input", "history")}
        if not layout:
            return None, names
        used = row_format.required[layout] | row_format.optional.get(layout, OF_ANY_CHAT)
        return layout, {ours: theirs for ours, theirs in names.items() if ours in used}

    def _check_unused(self, unused: Row, selected: Row) -> None:
        """Refuses an unused column that changes what the rest of the row means, unless the user has ignored it."""

        def refusal(why: str, *names: str) -> BadRow:
            ignored = ", ".join(f"{name}: {IGNORE}" for name in names)
            return BadRow(f"{why} To train on it without that, set data.columns to {{{ignored}}}.")

        if media := [name for name in MEDIA if name in unused]:
            raise refusal(f"it has `{media[0]}`, and only text and images can be trained on.", *media)
        if "rejected_images" in unused and PREFERENCE_ROWS.layout_of(selected):
            raise refusal("it has `rejected_images`, and both sides of a pair see the same images.", "rejected_images")
        if not self.row_format.imitates or "text" in selected:
            return
        for name in LABELS:
            if name in unused and flag_of(unused[name]) is False:
                why = f"its `{name}` marks a bad answer, as in data for KTO, and this task would teach that answer."
                raise refusal(f"{why} Write `task: kto`, or remove such rows.", name)
        rejected = [name for name in ("rejected", "rejected_response", "rejected_messages") if name in unused]
        is_chosen_side = "chosen" in self._renaming or unused.get("chosen", ()) in selected.values()
        if rejected and not is_chosen_side:
            why = f"it has `{rejected[0]}`, so it is a preference pair. Write `task: dpo`."
            raise refusal(why, *(name for name in ("chosen", *rejected) if name in unused))


def _prompt_and_completion(row: Row, completion: object) -> PromptCompletion | Chat:
    """The row's prompt with this completion. They are a chat unless both are text, and the row has nothing more."""
    prompt = row["prompt"]
    if FORMATTED in row:
        return PromptCompletion(question_of(row, prompt), text_of(completion, "completion"), is_formatted=True)
    plain = None
    if not holds_turns(prompt):
        prompt = question_of(row, text_of(prompt, "prompt"))
        if _is_text(completion):
            system, reasoning = (text_of(row.get(name), name) for name in ("system", "reasoning"))
            plain = PromptCompletion(prompt, text_of(completion, "completion"), system, reasoning=reasoning)
    if plain and all(is_empty(row.get(name)) for name in _CHAT_ONLY):
        return plain
    asked = turns_of(prompt, "prompt", "user")
    answer = [Turn.saying("assistant", plain.completion)] if plain else turns_of(completion, "completion", "assistant")
    return chat_of(row, asked + answer, first_answer=len(asked))


def _is_text(completion: object) -> bool:
    """Whether a completion is text, which may be a dialogue in JSON. Its turns would begin with the assistant's."""
    if not holds_turns(completion):
        return True
    return isinstance(completion, str) and turns_of(completion, "completion")[0].role != "assistant"


def alpaca_prompt(row: Row) -> list[Turn]:
    history = [] if is_empty(row.get("history")) else decoded(row["history"], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"`history` must be a list of [user, assistant] pairs, not {shown(history)}.")
    earlier = [
        Turn.saying(role, text_of(content, "history"))
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, Turn.saying("user", question_of(row, text_of(row["instruction"], "instruction")))]


def chat_of(row: Row, turns: list[Turn], first_answer: int = 0) -> Chat:
    if len(turns) > MAX_TURNS:
        raise BadRow(f"it has {len(turns):,} turns, and a chat has at most {MAX_TURNS:,}. Split it.")
    asked = [n for n, turn in enumerate(turns) if n >= first_answer and turn.role == "assistant"]
    reasoning = text_of(row.get("reasoning"), "reasoning")
    if asked and reasoning.strip() and THINK_CLOSE not in turns[asked[-1]].content:
        last = turns[asked[-1]]
        last.reasoning = last.reasoning or reasoning
    asked = [n for n in asked if not turns[n].is_flagged_off]
    filled = [n for n in asked if turns[n].content.strip() or turns[n].makes_calls]
    answers = [
        n for n in filled if turns[n].makes_calls or any(p.is_trained and p.text.strip() for p in turns[n].parts)
    ]
    tools = [{"type": "function", "function": function_of(t, "tools")} for t in objects_of(row.get("tools"), "tools")]
    options = objects_of(row.get("chat_template_kwargs"), "chat_template_kwargs")
    images = row.get("images") or []
    _place_images(turns, len(images))
    chat = Chat(turns, answers, tools or None, images, options[0] if options else {}, len(asked) - len(filled))
    return chat.with_system(text_of(row.get("system"), "system"))


def question_of(row: Row, text: str) -> str:
    question = "\n".join(filter(None, (text, text_of(row.get("input"), "input"))))
    if not question.strip() and not row.get("images"):
        raise NoQuestion
    return question


def _place_images(turns: list[Turn], count: int) -> None:
    """Marks the images' places in the turns. Where no turn has one, they go before the first question."""
    if count and not any(IMAGE in turn.content for turn in turns):
        for turn in turns:
            turn.parts = [part._replace(text=part.text.replace(IMAGE_TAG, IMAGE)) for part in turn.parts]
    places = sum(turn.content.count(IMAGE) for turn in turns)
    if count and not places and (first := next((turn for turn in turns if turn.role == "user"), None)):
        first.parts = [Part(IMAGE * count, False), *first.parts]
        places = count
    if places != count:
        raise BadRow(f"its turns mark {places} places for an image, and its `images` has {count}. Make them agree.")
    if any(IMAGE in turn.content for turn in turns if turn.role == "assistant"):
        raise BadRow("an answer holds an image, and a model can only read them. Move it to a question.")


def _pair_as_chats(row: Row) -> tuple[list[Turn], list[list[Turn]]]:
    chosen, rejected = (turns_of(row[side], side, "assistant") for side in SIDES)
    # Sides that are whole conversations hold the prompt themselves, whatever other columns repeat it.
    if chosen and chosen[0].role != "assistant":
        alike = itertools.takewhile(lambda turns: turns[0] == turns[1], zip(chosen, rejected, strict=False))
        prompt = [turn for turn, _ in alike]
        return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]]
    if "instruction" in row:
        return alpaca_prompt(row), [chosen, rejected]
    name = next((name for name in ("conversations", "prompt", "messages") if not is_empty(row.get(name))), None)
    prompt = turns_of(row[name], name, "user" if name == "prompt" else None) if name else []
    return prompt, [chosen, rejected]


def _pair_as_texts(row: Row) -> list[PromptCompletion | Chat]:
    sides = [text_of(row[side], side) for side in SIDES]
    if "prompt" in row:
        return [_prompt_and_completion(row, side) for side in sides]
    if row.get("images"):
        raise BadRow("this row has images, and no question. Add a `prompt`, which may be empty.")
    # The word in which they part belongs to the answers, with the space before it.
    prompt = re.sub(r"^\w*\s?", "", commonprefix(sides)[::-1])[::-1] or commonprefix(sides)
    if not prompt:
        raise BadRow(NO_PROMPT)
    system = text_of(row.get("system"), "system")
    return [PromptCompletion(prompt, side[len(prompt) :], system, is_rendered=True) for side in sides]


def _with_question(names: dict[str, str], free: list[str]) -> dict[str, str]:
    names = _with_usual_name(names, "prompt", QUESTIONS, free)
    beside = {ours: theirs for theirs, ours in BESIDE_A_QUESTION.items() if theirs in free}
    return beside | names if "prompt" in names else names


def _with_usual_name(names: dict[str, str], ours: str, usual: tuple[str, ...], free: list[str]) -> dict[str, str]:
    if ours not in names:
        found = [name for name in usual if name in names or name in free]
        found = [name for name in found if name != "input"] or found  # Beside a question, `input` is its context.
        if len(found) > 1:
            raise BadRow(
                f"each of {some_of(found)} could be its {ours}. Choose with data.columns, as in {{{found[0]}: {ours}}}."
            )
        if found:
            names = names | {ours: names.get(found[0], found[0])}
            names.pop(found[0], None)
    return names
