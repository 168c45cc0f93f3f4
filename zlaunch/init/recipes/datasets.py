"""The entries of `data.path` and `data.eval`, as a recipe's datasets become them."""

from pathlib import Path
from typing import Any

from zlaunch.init.ledger import Config, Ledger, Outcome, Setting
from zlaunch.init.recipes.recipe import Recipe
from zlaunch.spec import paths

BUILDERS = ("json", "csv", "parquet")  # `datasets` takes these in place of a path, beside `data_files`.
# The names of roles that zlaunch reads, as `ROLES` of data/text/rows.py has them.
ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "tool": ("tool", "observation", "tool_response", "function", "ipython"),
    "tool_call": ("tool_call", "function_call"),
}
TURN_KEYS = {"role": ("role", "from"), "content": ("content", "value")}


class Dataset(Ledger):
    """The settings of one dataset. Several files or subsets that share them become several entries."""

    def __init__(self, key: str) -> None:
        super().__init__([], prefix=f"{key}: ")
        self.places: list[str] = []
        self.subsets: list[str] = []

    def takes(self, values: dict[str, Any]) -> bool:
        return super().takes({"data": {"path": [{"path": "anywhere"} | values]}})

    def at(self, place: str, source: Setting, change: str = "") -> None:
        if self.put("path", place, source, change=change):
            self.places.append(self.values.pop("path"))

    def column(self, theirs: str, ours: str, *sources: Setting) -> None:
        self.put("columns", self.values.get("columns", {}) | {theirs: ours}, *sources)

    def part(self, key: str, setting: Setting) -> None:
        """Carries over a split, a subset or a revision."""
        if (key, setting.text) in (("split", "train"), ("revision", "main")):
            setting.settle(Outcome.NEEDLESS, "It is the default.")
        elif setting.text:
            self.put(key, setting.text, setting)

    @property
    def entries(self) -> list[Any]:
        kinds = [{"subset": name} | self.values for name in self.subsets] or [self.values]
        return [{"path": place} | values if values else place for place in self.places for values in kinds]


def loaded_by_datasets(key: str, entry: Config, path: Setting, subset: Setting) -> Dataset:
    """A dataset that is given by the arguments of `datasets.load_dataset`."""
    dataset = Dataset(key)
    files = entry["data_files"]
    names = files.names if isinstance(files.value, list) else [files.text] if files.text else []
    if names and path.text not in BUILDERS and paths.is_hub_id(path.text):
        dataset.at(path.text, path)
        dataset.put("files", names, files)
    elif names:
        path.settle(Outcome.NEEDLESS, "`data_files` names the files, and their endings tell the format.")
        for name in names:
            inside = str(Path(path.text, name))
            dataset.at(inside if paths.exists(inside) else name, files)
        if len(names) > 1 and "[" in entry["split"].text:
            entry["split"].refuse("zlaunch would slice each of the files, and not all of them together.")
    else:
        dataset.at(path.text, path)
    dataset.part("subset", subset)
    dataset.part("split", entry["split"])
    dataset.part("revision", entry["revision"])
    return dataset


def put_datasets(recipe: Recipe, key: str, datasets: list[Dataset], *sources: Setting) -> None:
    if key == "data.eval":
        for dataset in datasets:
            dataset.values.setdefault("columns", {})  # Otherwise it takes those of the training data.
    if entries := [entry for dataset in datasets for entry in dataset.entries]:
        recipe.put(key, entries, *sources)


def names_in_turns(setting: Setting, read: tuple[str, ...]) -> None:
    """Settles a setting that says what a turn's key or a role is called. zlaunch knows the usual names only."""
    if set(setting.names) <= set(read):
        setting.settle(Outcome.NEEDLESS, "zlaunch reads that name in a turn.")
    else:
        setting.refuse(f"zlaunch reads only {', '.join(read) or 'the usual roles'} there. Rename it in your data.")


def held_out(recipe: Recipe, share: Setting) -> None:
    """Converts a share or a number of rows to hold out."""
    if share.value == 0:
        share.settle(Outcome.NEEDLESS, "No rows are held out.")
    elif share.value is not None and recipe.has("data.eval"):
        share.settle(Outcome.NEEDLESS, "The recipe also names validation data, which counts in its place.")
    elif share.number:
        is_weighted = any(
            isinstance(e, dict) and e.keys() & {"sample", "repeat"} for e in recipe.has("data.path") or ()
        )
        change = "The rows are held out of the whole datasets, where the tool first takes its samples of them."
        recipe.put("data.eval", share.number, share, change=change if is_weighted else "")
