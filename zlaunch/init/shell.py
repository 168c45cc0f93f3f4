"""Reads the options of the training command in a shell script. The script is parsed, and never run.

Only the script's own variables are filled in, so nothing of the environment can reach a spec.
"""

import json
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError

# Beside the options, a script's values have its command, and the variables that the command gets.
COMMAND = "command"
ENVIRONMENT = "ENV"
PROGRAMS = {
    "swift": "sft pt rlhf",
    "megatron": "sft pt rlhf",
    "llamafactory-cli": "train",
    "trl": "sft dpo grpo kto reward distillation rloo",
}
# Launchers start ms-swift by its file, and say how many processes there are.
SWIFTS_FILE = re.compile(r"(?:.*/)?swift/cli/(sft|pt|rlhf)\.py")
# TRL's scripts and examples, and those of the projects that are built on it, are named for their trainer.
TRLS_FILE = re.compile(
    r"(?:.*/)?(?:run_)?((?:sft|dpo)(?:_vlm)?|orpo|cpo|simpo|kto|reward(?:_modeling)?|gkd|distillation|grpo|rloo|ppo)\.py"
    r"|trl\.scripts\.(\w+)"
)
KOHYAS_FILE = re.compile(
    r"(?:.*/)?((?:[a-z0-9_]+_)?train(?:_network|_db|_control\w+|_textual\w+)|fine_tune|[a-z0-9]+_train)\.py"
)
LAUNCH_OPTIONS = {"nproc_per_node": "NPROC_PER_NODE", "nnodes": "NNODES", "num_processes": "NUM_PROCESSES"}

_SUBSTITUTION = r"\$\((?:[^()]++|\([^()]*+\))*+\)"
_QUOTED = r"""'[^']*+'|"(?:\\.|[^"\\])*+\""""
_WORD = rf"""(?:{_QUOTED}|{_SUBSTITUTION}|\\.|[^\s'"\\;&|<>])++"""
_TOKEN = re.compile(
    rf"\\\n|[ \t]++|#[^\n]*+|(?:[0-9]?|&)[<>]{{1,2}}&?[ \t]*+(?:{_WORD})?"
    rf"|(?P<end>[\n;&|])|(?P<word>{_WORD})|(?P<odd>.)",
    re.DOTALL,
)
_VARIABLE = r"\$(?P<bare>\w+)|\$\{(?P<name>\w+)(?::-(?P<default>[^{}$]*+))?\}"
_IN_QUOTES = re.compile(rf"""\\(?P<escaped>["\\$`\n])|{_SUBSTITUTION}|{_VARIABLE}""")
_IN_A_WORD = re.compile(rf"(?P<quoted>{_QUOTED})|\\(?P<escaped>.)|{_SUBSTITUTION}|{_VARIABLE}", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PRODUCT = re.compile(r"[0-9]{1,9}(?: *[*/] *[1-9][0-9]{0,8}){0,9}")
_SPLIT = "\0"  # It stands where the shell would split an unquoted variable into words.
_LONGEST_VARIABLE = 2000
_NESTING = {"if": 1, "for": 1, "while": 1, "until": 1, "case": 1, "fi": -1, "done": -1, "esac": -1}


def read_script(text: str, path: Path, read_config: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """The command's options, over those of a config file that it names."""
    found = [call for words, env in _commands(text, path) if (call := _training(words, env))]
    if len(found) != 1:
        programs = ", ".join(f"`{program} {verbs.split()[0]}`" for program, verbs in PROGRAMS.items())
        raise UsageError(
            f"{path} has {len(found)} training commands, such as {programs} or `train_network.py`. "
            "Give a script with one."
        )
    command, arguments, environment = found[0]
    options = _options(arguments)
    named = [*options.pop("", []), *options.pop("config", [])]
    if KOHYAS_FILE.fullmatch(command):
        named += [f"{name.removesuffix('.toml')}.toml" for name in options.pop("config_file", [])]
    if len(named) > 1:
        raise UsageError(f"{path}: `{command}` is given {len(named)} files or words that belong to no option.")
    values = read_config(Path(named[0])) if named else {}
    if isinstance(values.get(ENVIRONMENT), dict):
        environment = values[ENVIRONMENT] | environment
    values |= {name: _value(words) for name, words in options.items()}
    return {COMMAND: command} | values | ({ENVIRONMENT: environment} if environment else {})


def _commands(text: str, path: Path) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Each command's words, and the variables that the script hands it."""
    variables: dict[str, str] = {}
    exported: set[str] = set()
    depth = 0
    for written, is_chained in _statements(text, path):
        depth += _NESTING.get(written[0], 0)
        if written[0] == "for" and written[1:]:
            variables.pop(written[1], None)
        while written and written[0] in ("then", "else", "do"):
            del written[0]
        if is_export := written[:1] == ["export"]:
            exported.update(word.partition("=")[0] for word in written)
            del written[0]
        assigned: dict[str, str] = {}
        while written and (assignment := _ASSIGNMENT.fullmatch(written[0])):
            value = _expanded(assignment[2], variables | assigned).replace(_SPLIT, " ")
            assigned[assignment[1]] = value if len(value) <= _LONGEST_VARIABLE else f"${assignment[1]}"
            del written[0]
        if is_export or not written:
            # What a branch or a loop sets is unknown, and stays a variable that no number or name can pass for.
            variables |= {name: f"${name}" if depth or is_chained else value for name, value in assigned.items()}
            continue
        words = [piece for word in written if word not in ("$@", '"$@"') for piece in _pieces(word, variables)]
        yield words, {name: value for name, value in variables.items() if name in exported} | assigned


def _statements(text: str, path: Path) -> Iterator[tuple[list[str], bool]]:
    """Each statement's words as written, and whether it follows `&&` or `||`."""
    text = text.replace("\r\n", "\n").replace(_SPLIT, "") + "\n\n"
    words: list[str] = []
    is_chained = False
    for token in _TOKEN.finditer(text):
        if token["odd"] in ("'", '"'):
            line = text.count("\n", 0, token.start()) + 1
            raise UsageError(f"{path}:{line}: a quote opens here and never closes. Fix that line.")
        if token["word"]:
            words.append(token["word"])
        elif token["end"] and words:
            yield words, is_chained
            words = []
            is_chained = text.startswith(("&&", "||"), token.start())


def _pieces(word: str, variables: dict[str, str]) -> list[str]:
    pieces = _expanded(word, variables).split(_SPLIT)
    return [piece for piece in pieces if piece or word.startswith(("'", '"'))]


def _expanded(word: str, variables: dict[str, str], is_quoted: bool = False) -> str:
    def replacement(match: re.Match[str]) -> str:
        if escaped := match["escaped"]:
            return escaped.replace("\n", "")
        if match[0].startswith("'"):
            return match[0][1:-1]
        if match[0].startswith('"'):
            return _expanded(match[0][1:-1], variables, is_quoted=True)
        if match[0].startswith("$("):
            return _computed(match[0], variables)
        value = variables.get(match["bare"] or match["name"], match[0] if match["default"] is None else "")
        value = value or match["default"] or ""
        return value if is_quoted else _SPLIT.join(value.split())

    return (_IN_QUOTES if is_quoted else _IN_A_WORD).sub(replacement, word)


def _computed(substitution: str, variables: dict[str, str]) -> str:
    """The value of `$(expr 16 / $gpus)` or `$((16 / gpus))`. Any other substitution stays as it is written."""
    inner = re.fullmatch(r"\$\(expr (.*)\)|\$\(\((.*)\)\)", substitution)
    formula = (inner[1] or inner[2] or "").replace("\\*", "*").strip() if inner else ""
    formula = re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", lambda name: variables.get(name[1], "?")[:10], formula)
    if not _PRODUCT.fullmatch(formula):
        return substitution
    first, *rest = re.split(r" *([*/]) *", formula)
    result = int(first)
    for sign, number in zip(rest[::2], rest[1::2], strict=True):
        result = (operator.mul if sign == "*" else operator.floordiv)(result, int(number))
    return str(result)


def _training(words: list[str], environment: dict[str, str]) -> tuple[str, list[str], dict[str, str]] | None:
    """The command, its arguments and its variables, if these words start a trainer."""
    if words[:1] == ["echo"]:
        return None
    for place, word in enumerate(words):
        program = word.rpartition("/")[2]
        if words[place + 1 :] and words[place + 1] in PROGRAMS.get(program, "").split():
            return f"{program} {words[place + 1]}", words[place + 2 :], environment
        if file := SWIFTS_FILE.fullmatch(word):
            counts = _process_counts(words[:place]) or {"NUM_PROCESSES": "unknown"}
            return f"swift {file[1]}", words[place + 1 :], environment | counts
        if (file := TRLS_FILE.fullmatch(word)) and any(later.startswith("--") for later in words[place + 1 :]):
            config = _options(words[:place]).get("config_file", [])
            arguments = [*(["--accelerate_config", *config] if config else []), *words[place + 1 :]]
            return f"trl {file[1] or file[2]}", arguments, environment | _process_counts(words[:place])
        if KOHYAS_FILE.fullmatch(word):
            return program, words[place + 1 :], environment | _process_counts(words[:place])
    return None


def _process_counts(launcher: list[str]) -> dict[str, str]:
    options = _options(launcher)
    return {ours: " ".join(options[theirs]) for theirs, ours in LAUNCH_OPTIONS.items() if theirs in options}


def _options(arguments: list[str]) -> dict[str, list[str]]:
    """Each option's words, and under "" those before the first. Of a repeated option, the last counts."""
    options: dict[str, list[str]] = {"": []}
    name = ""
    for word in arguments:
        if re.match(r"--\w" if name else r"--\w|\w+=", word):
            flag, equals, value = word.removeprefix("--").partition("=")
            options[flag.replace("-", "_")] = [value] if equals else []
            name = flag.replace("-", "_") if word.startswith("--") else ""
        else:
            options[name].append(word)
    return options


def _value(words: list[str]) -> Any:
    if len(words) != 1:
        return words or True
    if words[0].startswith("{") and words[0].count("{") + words[0].count("[") < 20:
        with suppress(ValueError):
            return json.loads(words[0])
    return words[0]
