"""From a file's own column names to those of the layouts."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from zlaunch.data.cells import BadRow, Row, flag_of, folded, is_empty, shown
from zlaunch.data.layouts import LAYOUTS, OF_A_CHAT, Layouts, are_pairs, layout_of
from zlaunch.errors import some_of
from zlaunch.spec.schema import IGNORE, Column

COLUMNS = set(get_args(Column)) - {IGNORE}
NO_VISION = "the model has no vision tower. Remove them, or give a vision-language model."
UNUSED = "unused"  # in a selected row: the names of the columns that its layout has no use for

# The usual names of a question and an answer. They count where a row has no layout under its own names.
QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
ANSWERS = ("completion", "output", "answer", "response", "reply", "solution", "target")
SPEAKERS = (("user", "assistant"), ("human", "assistant"))  # only as a pair, since a `user` may be an id
BESIDE_A_QUESTION = {"context": "input", "system_prompt": "system"}
# In some datasets, `reasoning` is no thought, but says whether the answer has one.
SWITCHES = ("on", "off", "true", "false", "yes", "no", "low", "medium", "high", "none", "0", "1")
MEDIA = ("audio", "audios", "video", "videos")
_OF_ANY_CHAT = {"system", "image", *OF_A_CHAT}
_OPTIONAL = {
    "text": {"image", "images", "continues"},
    "prompt/completion": {"input", "reasoning", *_OF_ANY_CHAT},
    "alpaca": {"input", "history", "reasoning", *_OF_ANY_CHAT},
    "chosen/rejected": {"prompt", "messages", "conversations", "instruction", "input", "history", *_OF_ANY_CHAT},
}


class Columns:
    """Brings a file's column names to the layouts' own, whatever their letter case.

    `no_images` says why a row can't have any, unless it can.
    """

    def __init__(
        self, renaming: Mapping[str, str], layouts: Layouts = LAYOUTS, no_images: str | None = NO_VISION
    ) -> None:
        self.layouts, self.no_images = layouts, no_images
        self._renaming = {folded(theirs): ours for theirs, ours in renaming.items()}
        self.unseen = set(self._renaming)  # the renamed columns that no row has had yet

    def is_header(self, names: Iterable[str]) -> bool:
        ours = {self._renaming.get(name, name) for name in map(folded, names)}
        has_usual_names = (ours & {*QUESTIONS} and ours & {*ANSWERS}) or any(map(ours.issuperset, SPEAKERS))
        return bool(layout_of(ours, self.layouts) or (has_usual_names and not are_pairs(self.layouts)))

    def select(self, row: Any) -> Row:
        if not isinstance(row, dict):
            raise BadRow(f'a row must be an object, such as {{"text": "..."}}, not {shown(row)}.')
        cells = {folded(name): value for name, value in row.items()}
        self.unseen -= cells.keys()
        layout, names = self._recognized(cells)
        if len(cells) < len(row) and sum(folded(name) in names.values() for name in row) > len(set(names.values())):
            raise BadRow("two columns differ only in letter case or spaces. Keep one.")
        if not layout:
            raise BadRow(self._no_layout(row, cells))
        selected = {ours: cells[theirs] for ours, theirs in names.items()}
        if self.no_images and not all(is_empty(selected.get(name)) for name in ("images", "image")):
            raise BadRow(f"this row has images, and {self.no_images}")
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
        names |= mapped
        # A renaming that makes a whole layout is the user's choice of it, whatever else the file has.
        layout = layout_of(mapped, self.layouts) or layout_of(names, self.layouts)
        if are_pairs(self.layouts) and not names.keys() & {"prompt", "instruction", "messages", "conversations"}:
            names = _with_question(names, free)
        elif not layout and not are_pairs(self.layouts):
            names = _with_usual_name(_with_question(names, free), "completion", ANSWERS, free)
            names |= next(({"prompt": q, "completion": a} for q, a in SPEAKERS if q in free and a in free), {})
            if "history" in names and layout_of(names):  # which alpaca has a place for
                names |= {"instruction": names.pop("prompt"), "output": names.pop("completion")}
            layout = layout_of(names)
        elif layout != "alpaca" and not (are_pairs(self.layouts) and "instruction" in names):
            # Beside a finished prompt, these are what it was made from.
            names = {ours: n for ours, n in names.items() if ours in mapped or ours not in ("input", "history")}
        if not layout:
            return None, names
        used = self.layouts[layout] | _OPTIONAL.get(layout, _OF_ANY_CHAT)
        return layout, {ours: theirs for ours, theirs in names.items() if ours in used}

    def _no_layout(self, row: Row, cells: Row) -> str:
        known = "; ".join(" + ".join(sorted(columns, reverse=True)) for columns in self.layouts.values())
        preferences = " For preferences, write `task: dpo`." if {"chosen", "rejected"} <= cells.keys() else ""
        return (
            f"its columns ({some_of(row, 10)}) make no known layout ({known}). "
            f"Add what it lacks, or map your columns with data.columns, as in {{question: prompt}}.{preferences}"
        )

    def _check_unused(self, unused: Row, selected: Row) -> None:
        """Some columns change what the rest of the row means, so they are left out only on the user's word."""

        def refusal(why: str, *names: str) -> BadRow:
            ignored = ", ".join(f"{name}: {IGNORE}" for name in names)
            return BadRow(f"{why} To train on it without that, set data.columns to {{{ignored}}}.")

        if media := [name for name in MEDIA if name in unused]:
            raise refusal(f"it has `{media[0]}`, and only text and images can be trained on.", *media)
        if are_pairs(self.layouts) or "text" in selected:
            return
        for name in ("label", "kto_tag"):
            if name in unused and flag_of(unused[name]) is False:
                why = f"its `{name}` marks a bad answer, as in data for KTO, and `task: sft` would teach that answer."
                raise refusal(f"{why} Remove such rows.", name)
        rejected = [name for name in ("rejected", "rejected_response", "rejected_messages") if name in unused]
        is_chosen_side = "chosen" in self._renaming or unused.get("chosen", ()) in selected.values()
        if rejected and not is_chosen_side:
            why = f"it has `{rejected[0]}`, so it is a preference pair. Write `task: dpo`."
            raise refusal(why, *(name for name in ("chosen", *rejected) if name in unused))


def _with_question(names: dict[str, str], free: list[str]) -> dict[str, str]:
    names = _with_usual_name(names, "prompt", QUESTIONS, free)
    beside = {ours: theirs for theirs, ours in BESIDE_A_QUESTION.items() if theirs in free}
    return beside | names if "prompt" in names else names


def _with_usual_name(names: dict[str, str], ours: str, usual: tuple[str, ...], free: list[str]) -> dict[str, str]:
    if ours not in names:
        found = [name for name in usual if name in names or name in free]
        found = [name for name in found if name != "input"] or found  # beside a question, `input` is its context
        if len(found) > 1:
            raise BadRow(
                f"each of {some_of(found)} could be its {ours}. Choose with data.columns, as in {{{found[0]}: {ours}}}."
            )
        if found:
            names = names | {ours: names.get(found[0], found[0])}
            names.pop(found[0], None)
    return names
