"""A dialect's table, and the ledger of a recipe that is converted by one."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from zlaunch.errors import UsageError
from zlaunch.init.ledger import SECRET, Config, Ledger, Outcome, Reasons, Setting, Source, first_given, shown
from zlaunch.init.shell import COMMAND
from zlaunch.registry import TASKS
from zlaunch.spec import paths

UNKNOWN = "zlaunch does not know this key, so it may change the result."
# These are told by their names, since a conversion opens no model.
UNFIT_MODELS = {
    r"gptq|awq|aqlm|nvfp4|gguf": "zlaunch does not read this quantized format. Give the 16-bit model.",
    r"llama-3\.2-\d+b-vision": "zlaunch does not train models that read images by cross-attention.",
}
# Stand-ins for what these sections must have, so that each of their other keys can be checked alone.
REQUIRED: dict[str, dict[str, Any]] = {"grpo": {"rewards": ["mine.py:score"]}, "distill": {"teacher": "any/model"}}
OBJECTIVES = "SFT, DPO, IPO, ORPO, SimPO, KTO, reward models, distillation and GRPO"


@dataclass(frozen=True)
class Dialect:
    """One trainer's recipes. The shared rules know a setting by its name in transformers or TRL."""

    name: str
    recognizes: Callable[[dict[str, Any]], object]
    spellings: Mapping[str, str]  # each shared name, with this tool's names for it
    defaults: Mapping[str, Any]  # the tool's own, where the recipe is silent
    rules: Sequence[Callable[["Recipe"], None]]  # in order. The first sets the task.
    reasons: Sequence[Reasons]  # for what no rule took
    warms_up_constant: bool = False  # transformers' constant schedule has no warm-up.
    reshape: Callable[[dict[str, Any]], dict[str, Any]] = dict  # to the keys as the tool itself reads them

    def __call__(self, source: Source) -> "Recipe | None":
        if not self.recognizes(source.values):
            return None
        recipe = Recipe(self, source)
        for rule in self.rules:
            rule(recipe)
        if not recipe.has("data.path") or not recipe.has("model.path"):
            problems = "".join(f"\n  {setting}: {setting.why}" for setting in recipe.lost[:5])
            recipe.stop(
                f"it names no {'data' if recipe.has('model.path') else 'model'} that a spec can take.{problems}"
            )
        for setting in (setting for config in recipe.configs[:-1] for setting in config.settings):
            outcomes = (reasons.outcome(setting) for reasons in self.reasons)
            setting.settle(*next(filter(None, outcomes), (Outcome.DROPPED, UNKNOWN)))
        return recipe


class Recipe(Ledger):
    def __init__(self, dialect: Dialect, source: Source) -> None:
        self.dialect = dialect
        self.source = source
        self.config = Config(source.path, dialect.reshape(source.values))
        self.defaults = dict(dialect.defaults)  # A rule adds those that depend on other settings.
        self.objective = ""  # the tool's trainer, of `objectives.TASKS`, if it trains a language model
        self._assumed = Config(f"the defaults of {dialect.name}")
        super().__init__([self.config, self._assumed])

    def __getitem__(self, name: str) -> Setting:
        """The recipe's setting, or else the tool's default, which the account then lists too."""
        setting = self.given(name)
        if not setting.is_unset or self.defaults.get(name) is None:
            return setting
        if setting.key not in (assumed.key for assumed in self._assumed.settings):
            self._assumed.settings.append(Setting(setting.key, self.defaults[name]))
        return next(assumed for assumed in self._assumed.settings if assumed.key == setting.key)

    def given(self, name: str) -> Setting:
        """The recipe's setting, in any of its spellings."""
        return first_given(*(self.config[spelling] for spelling in self.dialect.spellings.get(name, name).split()))

    def has(self, key: str) -> Any:
        """The spec's value so far, or None."""
        value: Any = self.values
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    @property
    def task(self) -> str:
        return str(self.values["task"])

    @property
    def verb(self) -> str:
        """What a script's command asks for, such as sft."""
        return self.config[COMMAND].word.partition(" ")[2]

    def put(self, key: str, value: Any, *sources: Setting, change: str = "") -> bool:
        field = ".".join(key.split(".")[:2])
        if field not in TASKS[self.task].keys and any(field in row.keys for row in TASKS.values()):
            for source in sources:
                if source not in self._assumed.settings:
                    source.refuse(f"`task: {self.task}` takes no `{field}`.")
            return False
        return super().put(key, value, *sources, change=change)

    def takes(self, values: dict[str, Any]) -> bool:
        return super().takes(
            {name: REQUIRED[name] | part if name in REQUIRED else part for name, part in values.items()}
        )

    def set_task(self, task: str, *sources: Setting) -> None:
        if self.source.task not in (None, task):
            self.stop(f"it is a recipe for `task: {task}`. Leave out --task {self.source.task}.")
        super().put("task", task, *sources, self.config[COMMAND])

    def other_objective(self, setting: Setting) -> NoReturn:
        self.stop(f"`{setting}` asks for a kind of training that zlaunch lacks. It has {OBJECTIVES}.")

    def stop(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.config.name}: {problem}")

    def needless(self, why: str, *names: str) -> None:
        """Settles the settings of these shared names, or patterns of them, as having no effect in this recipe."""
        for name in names:
            for spelling in self.dialect.spellings.get(name, name).split():
                for setting in self.config.matching(spelling):
                    setting.settle(Outcome.NEEDLESS, "It is empty." if setting.is_unset else why)

    def read_as(self, name: str, value: Any) -> Setting:
        """Lists something that the tool always does among its defaults, so that it can have an outcome."""
        self.defaults[name] = value
        return self[name]

    def include(self, config: Config) -> None:
        """Accounts for the settings of a file that the recipe names."""
        self.configs.insert(-1, config)

    def find(self, name: str) -> Path | None:
        """A file that the recipe names: from the working directory, as the tool has it, or else beside the recipe."""
        places = (Path(paths.expand_home(name)), self.source.path.parent / name) if "\0" not in name else ()
        return next((place for place in places if paths.exists(str(place)) and place.is_file()), None)


def model(recipe: Recipe) -> None:
    path = recipe["model_name_or_path"]
    recipe.put("model.path", path.value and path.written, path)
    for pattern, why in UNFIT_MODELS.items():
        if re.search(pattern, Path(path.text).name, re.IGNORECASE):
            path.refuse(why)
    revision = recipe["model_revision"]
    if revision.text in ("", "main") or not paths.is_hub_id(path.text):
        revision.settle(Outcome.NEEDLESS, "It is the default, or the model is a folder.")
    else:
        recipe.put("model.revision", revision.text, revision)
    recipe.carry(recipe["trust_remote_code"], "model.trust_remote_code")
    if (attention := recipe["attn_implementation"]).word in ("eager", "disabled"):
        recipe.put("model.attention", "eager", attention)
    attention.settle(Outcome.NEEDLESS, "zlaunch chooses the attention kernel.")


def settings_within(recipe: Recipe, theirs: str, ours: str) -> None:
    """Carries over a section of free keys, such as a template's options."""
    depth = len(theirs.split("."))
    for setting in recipe.config.under(theirs):
        if SECRET.search(setting.key[-1]):
            setting.refuse("It may be a secret, which no spec should hold.")
        elif len(setting.key) > depth and setting.key[depth] != "output_router_logits":
            recipe.carry(setting, ".".join((ours, *setting.key[depth:])))


def output(recipe: Recipe) -> None:
    run_folder(recipe, recipe["output_dir"])


def run_folder(recipe: Recipe, *parts: Setting) -> None:
    """Sets `output` to the path that these settings make together."""
    folder = "/".join(part.text for part in parts if part.text)
    for part in parts:
        if paths.exists(paths.expand(folder)):
            part.settle(Outcome.NEEDLESS, "That folder exists, so `output` is a new one.")
        elif part.text:
            recipe.put("output", folder, part)


@dataclass(frozen=True)
class Template:
    """What a tool's name for a chat template stands for."""

    name: str | None = None  # zlaunch's template with the same text
    family: str = ""  # or a pattern of the models whose own template it follows
    eos_token: str | None = None
    system: str | None = None  # for rows that have none


def own_templates(families: Mapping[str, str]) -> dict[str, Template]:
    """The names that a tool has for its copies of each family's own template."""
    return {name: Template(family=family) for family, names in families.items() for name in names.split()}


def template(recipe: Recipe, setting: Setting, known: Mapping[str, Template]) -> None:
    row = known.get(setting.word)
    advice = "Set `model.chat_template`, or leave it out to use the model's own."
    if not row:
        setting.refuse(f"zlaunch has no template named {shown(setting.text)}. {advice}")
        return
    if row.name:
        recipe.put("model.chat_template", row.name, setting)
    elif re.search(row.family, recipe["model_name_or_path"].text, re.IGNORECASE):
        setting.alter("The model's own template stands for the tool's copy of it. `zlaunch data` shows the text.")
    else:
        setting.refuse(f"zlaunch has no such template, and the model's name is not of that family. {advice}")
        return
    for key, value in (("model.eos_token", row.eos_token), ("data.system", row.system)):
        if value and not recipe.has(key):
            recipe.put(key, value, setting)
