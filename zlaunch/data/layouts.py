"""The layouts of text datasets, recognized by their columns and brought to two forms: plain text and a chat."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from zlaunch.data.cells import BadRow, Row, decoded, is_empty, objects_of, shown, text_of
from zlaunch.data.reasoning import CLOSE
from zlaunch.data.turns import IMAGE, Part, Turn, function_of, holds_turns, turns_of

Layouts = Mapping[str, set[str]]  # the columns that each needs

# In order of precedence: chat datasets often carry a `prompt` too, and alpaca a rendered `text`.
LAYOUTS = {
    "messages": {"messages"},
    "ShareGPT": {"conversations"},
    "prompt/completion": {"prompt", "completion"},
    "alpaca": {"instruction", "output"},
    "text": {"text"},
}
OF_A_CHAT = ("tools", "images", "chat_template_kwargs")  # only a chat template has a place for these
IMAGE_TAG = "<image>"
MAX_TURNS = 2000  # each answer renders the turns before it


@dataclass
class Text:
    text: str
    is_running: bool = False  # a piece of a .txt file, which is split whatever `data.overflow` says
    continues: bool = False  # the next row goes on with the same document


@dataclass
class Plain:
    """A prompt and a completion, both text. They go through the chat template unless they are rendered already."""

    prompt: str
    completion: str
    system: str = ""
    is_rendered: bool = False
    reasoning: str = ""

    def as_chat(self) -> "Chat":
        turns = [Turn.saying("user", self.prompt), Turn.saying("assistant", self.completion)]
        return chat_of({"system": self.system, "reasoning": self.reasoning}, turns)


@dataclass
class Chat:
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
        """Those turns under the system prompt, with their images and no answers."""
        kept = self.turns[:1] if self.has_system and start else []
        first, before, last = (self._images_before(turn) for turn in (len(kept), start, end))
        images = self.images[:first] + self.images[before:last]
        return Chat(kept + self.turns[start:end], [], self.tools, images, self.options)

    def _images_before(self, end: int) -> int:
        return sum(turn.content.count(IMAGE) for turn in self.turns[:end]) if self.images else 0


class NoQuestion(Exception):
    """The row's question is empty, as merged cells of a spreadsheet leave it."""


def parse(row: Row) -> Text | Plain | Chat:
    match layout_of(row):
        case "text" if row.get("images"):
            raise BadRow("this row has images, and no question. Give it a prompt and a completion, or messages.")
        case "text":
            return Text(text_of(row["text"], "text"), "continues" in row, bool(row.get("continues")))
        case "prompt/completion":
            return completed(row, row["prompt"], row["completion"])
        case "alpaca":
            return chat_of(row, [*alpaca_prompt(row), Turn.saying("assistant", text_of(row["output"], "output"))])
        case layout:
            return chat_of(row, turns_of(row, "messages" if layout == "messages" else "conversations"))


def are_pairs(layouts: Layouts) -> bool:
    return layouts != LAYOUTS


def layout_of(names: Iterable[str], layouts: Layouts = LAYOUTS) -> str | None:
    return next((layout for layout, columns in layouts.items() if columns.issubset(names)), None)


def completed(row: Row, prompt: object, completion: object) -> Plain | Chat:
    cells = {"prompt": prompt, "completion": completion}
    if not holds_turns(prompt):
        cells["prompt"] = question = _question(row, text_of(prompt, "prompt"))
        if _is_text(completion):
            system, reasoning = (text_of(row.get(name), name) for name in ("system", "reasoning"))
            plain = Plain(question, text_of(completion, "completion"), system, reasoning=reasoning)
            if all(is_empty(row.get(name)) for name in OF_A_CHAT):
                return plain
            cells["completion"] = [{"role": "assistant", "content": plain.completion}]
    asked = turns_of(cells, "prompt", "user")
    return chat_of(row, asked + turns_of(cells, "completion", "assistant"), first_answer=len(asked))


def _is_text(completion: object) -> bool:
    """An answer may be a dialogue in JSON. Turns that complete a question begin with the assistant's."""
    if not holds_turns(completion):
        return True
    return isinstance(completion, str) and turns_of({"completion": completion}, "completion")[0].role != "assistant"


def alpaca_prompt(row: Row) -> list[Turn]:
    history = [] if is_empty(row.get("history")) else decoded(row["history"], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"`history` must be a list of [user, assistant] pairs, not {shown(history)}.")
    earlier = [
        Turn.saying(role, text_of(content, "history"))
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, Turn.saying("user", _question(row, text_of(row["instruction"], "instruction")))]


def chat_of(row: Row, turns: list[Turn], first_answer: int = 0) -> Chat:
    if len(turns) > MAX_TURNS:
        raise BadRow(f"it has {len(turns):,} turns, and a chat has at most {MAX_TURNS:,}. Split it.")
    asked = [n for n, turn in enumerate(turns) if n >= first_answer and turn.role == "assistant"]
    reasoning = text_of(row.get("reasoning"), "reasoning")
    if asked and reasoning.strip() and CLOSE not in (last := turns[asked[-1]]).content:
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


def _question(row: Row, text: str) -> str:
    question = "\n".join(filter(None, (text, text_of(row.get("input"), "input"))))
    if not question.strip() and not row.get("images"):
        raise NoQuestion
    return question


def _place_images(turns: list[Turn], count: int) -> None:
    """Where no turn marks a place, they go before the first question."""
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
