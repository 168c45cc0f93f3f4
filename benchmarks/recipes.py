"""How many of other trainers' example recipes convert: python -m benchmarks.recipes FOLDER [--list]

FOLDER holds checkouts named as in `EXAMPLES`. A recipe counts by its objective, whatever zlaunch supports: every YAML
file or script among the examples that itself holds the settings of supervised fine-tuning (next-token, with any variant
of the loss, or classification) or of DPO. Pre-training, reinforcement learning, distillation, other preference losses,
and reward, embedding and reranking models are left out. That is decided here from the text, and not by the converter.
Examples that are Python programs are no recipes.

A recipe converts if no setting is refused and the spec loads, in its checkout. No model or hub dataset is opened.
"""

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.init.convert import convert
from zlaunch.init.ledger import Outcome, Setting
from zlaunch.init.project import start_project
from zlaunch.init.recipes.recipe import UNKNOWN

EXAMPLES = {
    "axolotl": "examples",
    "llamafactory": "examples",
    "ms-swift": "examples",
    "trl": "examples",
    "alignment-handbook": "recipes",
}
SHOWN = 12


def _key(names: str, values: str = r"[^\s#]") -> str:
    """A pattern for a key with a value, in YAML or as an option."""
    return rf"(?:^|--)(?:{names})(?::\s+|[ =]+)['\"]?(?:{values})"


HAS_A_MODEL = _key("base_model|model_name_or_path|model")
HAS_DATA = _key("datasets?|cached_dataset|train_dataset|dataset_name|dataset_mixture|dataset_mixer")
TRAINS = r"(swift|megatron) (sft|rlhf)\b|swift/cli/(sft|rlhf)\.py|llamafactory-cli train|trl (sft|dpo)"
OTHER_OBJECTIVE = "|".join(
    [
        _key("rl|rlhf_type", r"(?!dpo)\w"),
        _key("stage", r"(?!sft|dpo)\w"),
        _key("task_type", r"(?!causal_lm|seq_cls)\w"),
        _key("reward_model|process_reward_model|do_predict", "[Tt]rue"),
        _key("pretraining_dataset|sampler_engine|infer_backend|export_dir"),
    ]
)


@dataclass
class Result:
    path: Path
    refusals: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)


def recipes_in(examples: Path) -> Iterator[Path]:
    for path in sorted(examples.rglob("*")):
        if path.suffix not in (".yaml", ".yml", ".sh"):
            continue
        text = re.sub(r"(?m)^\s*#.*", "", path.read_text())
        needed = (HAS_A_MODEL, HAS_DATA, *([TRAINS] if path.suffix == ".sh" else []))
        is_training = all(re.search(pattern, text, re.MULTILINE) for pattern in needed)
        if is_training and not re.search(OTHER_OBJECTIVE, text, re.MULTILINE) and "orpo" not in path.parts:
            yield path


def converted(path: Path) -> Result:
    def label(setting: Setting) -> str:
        return f"unknown key: {setting.name}" if setting.why == UNKNOWN else setting.why[:110]

    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, "spec.yaml")
        try:
            ledger = convert(path)
            problems = start_project(spec, None, ledger).problems
        except UsageError as error:
            return Result(path, {f"no spec: {str(error).removeprefix(f'{path}: ')[:90]}"})
    invalid = {f"invalid: {line.partition(': ')[2][:90]}" for line in problems.splitlines() if not ledger.lost}
    changed = (s for config in ledger.configs for s in config.settings if s.outcome is Outcome.CHANGED)
    return Result(path, {*map(label, ledger.lost), *invalid}, set(map(label, changed)))


def share(name: str, results: list[Result]) -> str:
    clean = [result for result in results if not result.refusals]
    exact = sum(not result.changes for result in clean)
    percent = len(clean) / max(len(results), 1)
    return f"{name:20} {len(clean):4} of {len(results):4} convert ({percent:.0%}), {exact} with no listed change"


def main(folder: Path, lists_each: bool) -> None:
    by_tool = {}
    for tool, examples in EXAMPLES.items():
        with chdir(folder / tool):
            by_tool[tool] = [converted(path) for path in recipes_in(Path(examples))]
    everything = [result for results in by_tool.values() for result in results]
    for tool, results in by_tool.items():
        print(share(tool, results))
    print(share("YAML files alone", [result for result in everything if result.path.suffix != ".sh"]))
    print(share("all", everything))
    for heading, counts in (
        ("refusals", Counter(why for result in everything for why in result.refusals)),
        ("changes in those that convert", Counter(why for r in everything if not r.refusals for why in r.changes)),
    ):
        print(f"\nThe commonest {heading}:")
        for why, count in counts.most_common(None if lists_each else SHOWN):
            print(f"{count:5}  {why}")
    for tool, results in by_tool.items() if lists_each else ():
        for result in results:
            print(f"{tool}/{result.path}: {'; '.join(sorted(why[:40] for why in result.refusals)) or 'converts'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), "--list" in sys.argv[2:])
