"""The interface of every export format, and the one way from a format to a verified result with its model card.

A format is laid out from the unloaded model, so whatever it can refuse is refused before training.
"""

import ast
import json
import re
import textwrap
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import yaml
from huggingface_hub import ModelCardData

from zlaunch import __version__
from zlaunch.errors import ZlaunchError
from zlaunch.export.serving import Prompting, answer_lines, serving_lines
from zlaunch.models.side_files import amend_config, copy_files, files_in
from zlaunch.progress import Progress
from zlaunch.run.folder import ResultPaths
from zlaunch.spec import Spec, paths
from zlaunch.spec.rewards import reward_entries
from zlaunch.tensors.reader import TensorStream, WeightLayout, size_of
from zlaunch.tensors.writer import staged

SIDE_FILE_BYTES = 50_000_000  # the room that a plan leaves for a result's tokenizer and settings
STOCK_LOADER = ("stock loader",)
_READ_BACK = ("keys", "shapes", "checksums", "finite values")  # what is verified of every result


class Format(ABC):
    """One way to store weights. docs/architecture.md says how to add one."""

    kind: str  # as summary.json and the screen name the result
    layout: WeightLayout
    library: str | None = None  # the one that loads it, for the model card
    is_folder = True
    checks: Sequence[str] = ()  # what `check_stock_loader` proves, as summary.json lists it

    @abstractmethod
    def write(self, path: Path, values: TensorStream, /) -> None:
        """Writes the weights and their settings, and reads the weights back."""

    def check_stock_loader(self, path: Path, /) -> Any:  # noqa: B027 (optional)
        """Raises `VerificationError` unless the format's usual loader takes what was written."""

    def loading(self, path: Path, /) -> list[str]:
        """The lines of Python that load the result, with their imports anywhere among them."""
        return []


@dataclass(frozen=True)
class Result:
    """A folder or file that was written and verified."""

    path: str
    kind: str
    tensors: int
    bytes: int
    verified: list[str]
    python: str  # the lines that load it, if Python does, and that get an answer from a language model
    serving: str  # the shell commands that serve it, if it is a causal language model


class Exporter(Protocol):
    """Says which results a task has. It needs no data, so `zlaunch export` can build one for a checkpoint."""

    bytes: int  # of all that `save` writes
    kept_bytes: int = 0  # of what `keep` writes; it is called only if that is not 0

    def base_identity(self) -> str:
        """A digest of the model that training began from."""

    def bases(self) -> dict[str, Callable[[], str]]:
        """Each model that `save` reads, by its path or hub id, with what gives a digest of its files as they are."""

    def save(
        self, trained: TensorStream, places: ResultPaths, facts: dict[str, Any], progress: Progress
    ) -> list[Result]:
        """`trained` has values named `component.parameter`. `facts` go on the model card."""

    def keep(self, trained: TensorStream, places: ResultPaths, step: int) -> None:
        """Saves what stays of a checkpoint's weights once that is pruned."""
        return


class Loader(NamedTuple):
    """The stock call that opens a model, as the loading lines show it."""

    library: str
    model_class: str
    trusts: bool = False  # whether it runs remote code
    variable: str = "model"
    options: Mapping[str, Any] = {}
    method: str = "from_pretrained"

    def lines(self, path: str | Path) -> list[str]:
        options = {**self.options, "trust_remote_code": True} if self.trusts else self.options
        arguments = ", ".join([repr(str(path)), *(f"{name}={value!r}" for name, value in options.items())])
        call = f"{self.variable} = {self.model_class}.{self.method}({arguments})"
        return [f"from {self.library} import {self.model_class}", call]


@dataclass
class SideFiles:
    """What a caller adds to a format's files: `copies` from folders by pattern, then new values in config.json."""

    copies: Sequence[tuple[Path, Sequence[str]]] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    checks: ClassVar[Sequence[str]] = ()  # what `write` verifies

    def write(self, folder: Path) -> None:
        for source, patterns in self.copies:
            copy_files(source, folder, patterns)
        amend_config(folder, **self.config)

    def loading(self, path: Path) -> list[str]:
        return []


@dataclass(frozen=True)
class Card:
    """The model card: the README.md that the Hugging Face Hub shows for a result.

    Results get published, and a path is private. So a local file or folder goes by its bare name.
    """

    base: str  # a path or a hub id
    facts: dict[str, Any] | None  # from `card_facts`; None where zlaunch has no record of the training
    metadata: Mapping[str, Any] = field(default_factory=dict)  # further keys of the front matter
    family: str = ""
    prompting: Prompting = field(default_factory=Prompting)

    def text(self, written: Format, python: str, final: Path) -> str:
        base = self.base if paths.is_hub_id(self.base) else None
        header = ModelCardData(base_model=base, library_name=written.library, tags=["zlaunch"], **self.metadata)
        title = " ".join(filter(None, ["Fine-tuned", self.family, written.kind]))
        made = f"Saved with zlaunch {__version__}."
        blocks = {"Loading": _with_bare_names(python, final)}
        if self.facts:
            made = f"Trained with zlaunch {__version__} under DeepSpeed ZeRO-{self.facts['zero']['stage']}."
            blocks["Training"] = yaml.safe_dump(self.facts, sort_keys=False).rstrip()
        # Whatever the user named stands in indented code blocks, which no text can break out of.
        sections = [f"## {name}\n\n{textwrap.indent(block, '    ')}" for name, block in blocks.items()]
        return "\n\n".join([f"---\n{header.to_yaml()}\n---", f"# {title}", made, *sections]) + "\n"


def card_facts(spec: Spec, outcome: dict[str, Any]) -> dict[str, Any]:
    """What a model card says of the training. It holds no path."""
    written = spec.as_written()
    written.get("lora", {}).pop("init", None)
    written["task"] = Path(spec.task).name
    facts = {key: value for key, value in written.items() if key in ("task", "lora", "train")}
    keys = {"overrides", "clip_skip"}
    if spec.model.quantize:
        keys |= {"quantize", "quantize_experts", "quantize_encoders"}
    if model := spec.model.model_dump(include=keys, exclude_defaults=True):
        facts["model"] = model
    if spec.is_pipeline:  # A result draws best at the sizes and the frame rate that it trained at.
        facts["data"] = spec.data.model_dump(include={"resolution", "frames", "fps"}, exclude_none=True)
    if distill := spec.distill:  # A teacher's licence may cover its students.
        teacher = distill.teacher if paths.is_hub_id(distill.teacher) else Path(distill.teacher).name
        facts["distill"] = distill.model_dump(exclude={"trust_remote_code"}, exclude_none=True) | {"teacher": teacher}
    if spec.grpo:
        facts["grpo"] = spec.grpo.model_dump(exclude={"reward_timeout"})
        facts["grpo"]["rewards"] = {entry.name: entry.weight for entry in reward_entries(spec.grpo)}
        outcome = {key: value for key, value in outcome.items() if "loss" not in key.split("_")}  # The reward tells.
    return facts | {"zero": {"stage": spec.zero.stage}, "outcome": outcome}


def save_result(
    form: Format, values: TensorStream, final: Path, card: Card | None = None, side_files: SideFiles | None = None
) -> Result:
    """Writes and checks a result under a draft name, and only then gives it the `final` one."""
    with staged(final, form.is_folder) as draft:
        return write_result(form, values, draft, final, card, side_files or SideFiles())


def write_result(
    form: Format,
    values: TensorStream,
    draft: Path,
    final: Path,
    card: Card | None,
    side_files: SideFiles,
    part: str = "",
) -> Result:
    """Writes and checks a result in the subfolder `part` of a `draft` that is about to be named `final`."""
    form.write(draft / part, values)
    side_files.write(draft / part)
    if card and not paths.is_hub_id(card.base):
        _hide_config_paths(draft / part)
    form.check_stock_loader(draft / part)
    loading = [*form.loading(final / part), *side_files.loading(final / part)]

    def python(prompting: Prompting) -> str:
        return _with_imports_first([*loading, *answer_lines(draft / part, final / part, loading, prompting)])

    prompting = card.prompting if card else Prompting()
    if card:
        (draft / part / "README.md").write_text(card.text(form, python(prompting.published()), final), encoding="utf-8")
    serving = "\n".join(serving_lines(draft / part, final / part, loading, prompting))
    verified = [*_READ_BACK, *side_files.checks, *form.checks]
    return Result(
        str(final / part), form.kind, len(form.layout), size_of(form.layout), verified, python(prompting), serving
    )


@contextmanager
def following(first: Result) -> Iterator[None]:
    """Wraps the saving of further results. If that fails, the error says that the `first` one is safe."""
    try:
        yield
    except ZlaunchError as error:
        raise ZlaunchError(f"{error} The {first.kind} in {first.path} is whole and verified.") from error


def _with_imports_first(lines: list[str]) -> str:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    imports, code = [], []
    for line in lines:
        if found := re.fullmatch(r"from (\S+) import (\w+)", line):
            names[found[1]][found[2]] = None
        elif line.startswith("import "):
            imports.append(line)
        else:
            code.append(line)
    imports += [f"from {module} import {', '.join(names[module])}" for module in sorted(names)]
    return "\n".join([*imports, "", *code]).strip()


def _with_bare_names(python: str, final: Path) -> str:
    constants = {node.value for node in ast.walk(ast.parse(python)) if isinstance(node, ast.Constant)}
    for text in (constant for constant in constants if isinstance(constant, str)):
        path = Path(text)
        if path.is_relative_to(final):
            python = python.replace(repr(text), repr(str(path.relative_to(final.parent))))
        elif len(path.parts) > 1 and (path.is_absolute() or paths.exists(text)):
            python = python.replace(repr(text), repr(path.name))
    return python


def _hide_config_paths(folder: Path) -> None:
    """The libraries write into a config the path that its model was loaded from, and a result copies the base's."""
    for file in files_in(folder, ["config.json", "model_index.json", "*/*config.json"]):
        content = file.read_bytes()
        path = json.loads(content).get("_name_or_path")
        if isinstance(path, str) and Path(path).is_absolute():
            file.write_bytes(content.replace(json.dumps(path).encode(), json.dumps(Path(path).name).encode(), 1))
