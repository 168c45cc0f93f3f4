"""A reward function: imported by its name in the spec, and called by keyword as TRL's GRPOTrainer calls it."""

import importlib
import inspect
import math
import random
import reprlib
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from zlaunch.errors import some_of
from zlaunch.rewards.builtin import BUILT_IN, FinalAnswer, Reward
from zlaunch.user_code import import_file

ABOUT_COMPLETIONS = ("prompts", "completions", "completion_ids")
KEYWORDS = (*ABOUT_COMPLETIONS, "trainer_state", "log_extra", "log_metric")
LARGEST = 1e18  # Its square still fits fp32, as a standard deviation needs.
LONGEST_EXTRA = 200  # characters


class Fault(Exception):
    """A function is unfit, or its result is. The message continues a sentence that begins with its name."""


class Call(NamedTuple):
    """What a function is given for one prompt's completions. All of it is JSON."""

    prompt: Any
    completions: list[str]
    completion_ids: list[list[int]]
    columns: dict[str, Any]
    trainer_state: dict[str, Any]
    seed: int


class Result(NamedTuple):
    rewards: list[float | None]
    metrics: list[tuple[str, float]]  # from `log_metric`
    extras: dict[str, list[str]]  # from `log_extra`, with a text for each completion


class Function:
    """`name` is a built-in's, `file.py:function` or `package.module:function`."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.file: str | None = None
        self._options: dict[str, Any] = {}
        if name in BUILT_IN:
            self._reward = BUILT_IN[name](**options)
        else:
            found = self._import(name)
            if _is_factory(found):
                self._reward = _made_by(found, options)
            else:
                self._reward = found
                self._options = options
        self._parameters = _parameters(self._reward, follow_wrapped=False)
        if unknown := self._options.keys() - _named(_parameters(self._reward)):
            raise Fault(f"has no parameter `{min(unknown)}`, which its `options` set")

    @property
    def is_async(self) -> bool:
        inner = self._reward
        while isinstance(inner, partial):
            inner = inner.func
        return inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)

    @property
    def needs(self) -> list[list[str]]:
        """The columns that it can't be called without. Any one of an inner list will do."""
        if isinstance(self._reward, FinalAnswer):
            return [list(self._reward.columns)]
        return [[name] for name in _required(self._parameters) if name not in (*KEYWORDS, *self._options)]

    def start(self, call: Call) -> tuple[Any, Result]:
        """What the function returns, which may have to be awaited, and the `Result` that its logs go to."""
        count = len(call.completions)
        result = Result([], [], {})

        def log_extra(column: str, values: Iterable[Any]) -> None:
            result.extras.setdefault(str(column), []).extend(str(value)[:LONGEST_EXTRA] for value in values)

        is_chat = isinstance(call.prompt, list)
        keywords = {name: [value] * count for name, value in call.columns.items()} | {
            "prompts": [call.prompt] * count,
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in call.completions],
            "completion_ids": call.completion_ids,
            "trainer_state": SimpleNamespace(**call.trainer_state),
            "log_extra": log_extra,
            "log_metric": lambda name, value: result.metrics.append((str(name), float(value))),
        }
        if not _takes_any(self._parameters):
            keywords = {name: keywords[name] for name in _named(self._parameters) & keywords.keys()}
        _seed(call.seed)
        return self._reward(**keywords | self._options), result

    def _import(self, name: str) -> Any:
        place, _, attribute = name.rpartition(":")
        module = _module(place)
        self.file = getattr(module, "__file__", None)
        found: Any = module
        for part in attribute.split("."):
            if not hasattr(found, part):
                own = [one for one, value in vars(module).items() if _is_defined_in(value, module) and one[0] != "_"]
                raise Fault(f"does not exist: {place} has {some_of(own, 10) or 'no functions'}")
            found = getattr(found, part)
        if not callable(found):
            raise Fault(f"is {_shown(found)}, and no function")
        return found


def rewards_in(returned: Any, count: int) -> list[float | None]:
    """What a function has returned, as a finite number or None for each of `count` completions."""
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise Fault(f"returned {_shown(returned)}, and must return a list with a number or None for each completion")
    values = list(values)
    if len(values) != count:
        raise Fault(f"returned a list of {len(values)} for {count} completions, and must return one reward for each")
    return [None if value is None else _number(value, at) for at, value in enumerate(values)]


def _number(value: Any, at: int) -> float:
    try:
        number = None if isinstance(value, str | bytes) else float(value)
    except OverflowError:
        number = math.inf
    except (TypeError, ValueError, RuntimeError):
        number = None
    if number is None or not abs(number) < LARGEST:
        problem = "no number" if number is None else "too large" if math.isfinite(number) else "not finite"
        raise Fault(
            f"returned {'NaN' if number != number else _shown(value)} for completion {at + 1}, which is {problem}. "
            "Where a reward does not apply, return None"
        )
    return number


def _module(place: str) -> ModuleType:
    if place.endswith(".py"):
        return import_file(Path(place).expanduser())  # Under its own name, a process that it spawns can import it too.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # It comes last, so that a datasets/ here hides no library.
    return importlib.import_module(place)


def _is_defined_in(value: Any, module: ModuleType) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith(module.__name__)


def _is_factory(found: Reward) -> bool:
    """A class, or a function that could not be told of any completion, is there to make the reward."""
    parameters = _parameters(found)
    return inspect.isclass(found) or not (_takes_any(parameters) or _named(parameters) & set(ABOUT_COMPLETIONS))


def _made_by(factory: Reward, options: dict[str, Any]) -> Reward:
    why = "has no parameter `completions`, so it was called with its `options` to make the reward"
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        if not options and not inspect.isclass(factory):
            raise Fault(
                "has no parameter `completions`. A reward takes that list, and returns a list of numbers. "
                f"If this function makes a reward, it needs `options`: {error}"
            ) from None
        raise Fault(f"{why}, and they do not fit: {error}") from None
    if not callable(reward := factory(**options)):
        raise Fault(f"{why}, but returned {_shown(reward)}")
    return reward


def _parameters(reward: Reward, follow_wrapped: bool = True) -> list[inspect.Parameter]:
    return list(inspect.signature(reward, follow_wrapped=follow_wrapped).parameters.values())


def _named(parameters: list[inspect.Parameter]) -> set[str]:
    return {one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)}


def _required(parameters: list[inspect.Parameter]) -> list[str]:
    return [one.name for one in parameters if one.default is one.empty and one.name in _named(parameters)]


def _takes_any(parameters: list[inspect.Parameter]) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in parameters)


def _seed(seed: int) -> None:
    """A reward that draws numbers then draws the same ones on any rank, and after a resume."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _shown(value: Any) -> str:
    return "a function" if inspect.isfunction(value) else reprlib.repr(value)
