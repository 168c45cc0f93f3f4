"""How many of other trainers' example recipes convert: python -m benchmarks.recipes FOLDER [--list]

FOLDER holds any of the checkouts that `EXAMPLES` and `PICTURE_EXAMPLES` name.

A language recipe counts by its objective, whatever zlaunch supports: every YAML file or script among the examples that
itself holds the settings of supervised fine-tuning (next-token, with any variant of the loss, or classification), of
DPO, or of one of `POST_TRAINING`, which have a table of their own. Pre-training, PPO, other preference losses, and
process reward, embedding and reranking models are left out. That is decided here from the text, and not by the
converter. Examples that are Python programs are no recipes, but TRL's commands in their docstrings and in its manual
count for `POST_TRAINING`, if they name a model and a dataset.

A picture recipe counts if it trains on still images, and the installed diffusers has its family, whatever zlaunch
supports. That too is decided from the text. Those for editing, a ControlNet or another input of images count in a
table of their own, and so do those for video.

A recipe converts if no setting is refused and the spec loads, in its checkout. No model or hub dataset is opened, and
an empty folder stands in for each of an example's folders.
"""

import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.init.convert import convert
from zlaunch.init.ledger import Outcome, Setting
from zlaunch.init.project import start_project
from zlaunch.init.recipes.recipe import UNKNOWN
from zlaunch.spec.data_checks import is_there

EXAMPLES = {
    "axolotl": "examples",
    "llamafactory": "examples",
    "ms-swift": "examples",
    "trl": "examples",
    "alignment-handbook": "recipes",
    "open-r1": "recipes",
    "SimPO": "training_configs",
}
TRLS_COMMANDS = ("docs/source/*.md", "examples/scripts/*.py", "trl/scripts/*.py")
PICTURE_EXAMPLES = {"ai-toolkit": "config/examples/**/*.y*ml", "SimpleTuner": "simpletuner/examples/*/config.json"}
# Each family of pictures among the examples, by the tools' names, with the class that diffusers would have for it.
PIPELINES = {
    "AnimaModularPipeline": "anima",
    "AuraFlowPipeline": "auraflow",
    "BooguImagePipeline": "boogu_image",
    "BriaPipeline": "bria",
    "ChromaPipeline": "chroma",
    "Cosmos2TextToImagePipeline": "cosmos",
    "Cosmos3OmniPipeline": "cosmos3",
    "ErnieImagePipeline": "ernie",
    "Flux2Pipeline": "flux2",
    "FluxKontextPipeline": "flux_kontext",
    "FluxPipeline": "flux",
    "HiDreamImagePipeline": "hidream",
    "IFPipeline": "deepfloyd",
    "Ideogram4Pipeline": "ideogram",
    "Kandinsky5T2IPipeline": "kandinsky5_image kandinsky5-image",
    "KolorsPipeline": "kolors",
    "Krea2Pipeline": "krea2",
    "LongCatImagePipeline": "longcat_image",
    "Lumina2Pipeline": "lumina2",
    "MageFlowPipeline": "mageflow",
    "OmniGen2Pipeline": "omnigen2",
    "OmniGenPipeline": "omnigen",
    "PixArtSigmaPipeline": "pixart pixart_sigma",
    "QwenImageEditPipeline": "qwen_image_edit qwen_image_edit_plus",
    "QwenImagePipeline": "qwen_image",
    "SanaPipeline": "sana",
    "StableCascadePriorPipeline": "stable_cascade",
    "StableDiffusion3Pipeline": "sd3 v3",
    "StableDiffusionPipeline": "sd1x",
    "StableDiffusionXLPipeline": "sdxl",
    "ZImagePipeline": "z_image",
    "ZlabI1Pipeline": "zlab_i1",
}
VIDEO_PIPELINES = {
    "Cosmos3OmniPipeline": "cosmos3",
    "HunyuanVideo15Pipeline": "hunyuanvideo",
    "Kandinsky5T2VPipeline": "kandinsky5_video kandinsky5-video",
    "LTX2Pipeline": "ltxvideo2 ltx2",
    "LTXPipeline": "ltxvideo",
    "MiniMaxH3ModularPipeline": "minimaxh3 minimax_h3",
    "SanaVideoPipeline": "sanavideo",
    "WanPipeline": "wan wan21 wan21_i2v wan22_5b wan22_14b wan22_14b_i2v",
}
FAMILY = r'(?:"model_family"|\barch):\s*.([\w-]+)|is_(\w+):\s*true'
NOT_PICTURES = r'"dataset_type":\s*"(video|audio)"'
TAKES_IMAGES = (
    r'"controlnet":\s*true|"dataset_type":\s*"conditioning"|"conditioning":|^\s*(control_path|controls|adapter):'
)
SHOWN = 12


def _key(names: str, values: str = r"[^\s#]") -> str:
    """A pattern for a key with a value, in YAML or as an option."""
    return rf"(?:^|--)(?:{names})(?::\s+|[ =]+)['\"]?(?:{values})"


HAS_A_MODEL = _key("base_model|model_name_or_path|model")
HAS_DATA = _key("datasets?|cached_dataset|train_dataset|dataset_name|dataset_mixture|dataset_mixer")
TRAINS = r"(swift|megatron) (sft|rlhf)\b|swift/cli/(sft|rlhf)\.py|llamafactory-cli train|trl \w+ |scripts/\w+\.py"
SUPERVISED = "supervised or DPO"
POST_TRAINING = {
    "GRPO": _key("rl|rlhf_type|folder", "grpo") + r"|trl grpo|/grpo\.py",
    "KTO": _key("rl|rlhf_type|stage", "kto") + r"|trl kto|/kto\.py",
    "reward models": _key("rlhf_type|stage|reward_model", r"rm\b|[Tt]rue") + r"|trl reward|/reward_modeling\.py",
    "distillation": _key("rlhf_type|kd_trainer", "gkd|[Tt]rue") + r"|/(gkd|distillation)\.py",
    "IPO, ORPO, SimPO": _key("rl|rlhf_type|pref_loss|folder", "ipo|orpo|simpo") + r"|^gamma_beta_ratio|/orpo\.py",
    "TRL's DPO on images": r"/dpo_vlm\.py",
}
OTHER_OBJECTIVE = "|".join(
    [
        _key("rl|rlhf_type", r"(?!dpo)\w"),
        _key("stage", r"(?!sft|dpo)\w"),
        _key("task_type", r"(?!causal_lm|seq_cls)\w"),
        _key("reward_model|process_reward_model|do_predict", "[Tt]rue"),
        _key("pretraining_dataset|sampler_engine|infer_backend|export_dir|pass_rate_min"),
    ]
)


@dataclass
class Result:
    path: Path
    refusals: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)


def recipes_in(examples: Path) -> Iterator[tuple[str, Path]]:
    """Each recipe with its objective."""
    for path in sorted(examples.rglob("*")):
        if path.suffix not in (".yaml", ".yml", ".sh"):
            continue
        text = re.sub(r"(?m)^\s*#.*", "", path.read_text())
        needed = (HAS_A_MODEL, HAS_DATA, *([TRAINS] if path.suffix == ".sh" else []))
        if not all(re.search(pattern, text, re.MULTILINE) for pattern in needed):
            continue
        text += f"\nfolder: {path.parent.name}"
        later = next((name for name, marks in POST_TRAINING.items() if re.search(marks, text, re.MULTILINE)), None)
        if later or not re.search(OTHER_OBJECTIVE, text, re.MULTILINE):
            yield later or SUPERVISED, path


def write_trls_commands(folder: Path) -> None:
    """Writes each different command for `POST_TRAINING` in a checkout of TRL as a script."""
    commands = {}
    for path in (path for pattern in TRLS_COMMANDS for path in sorted(Path().glob(pattern))):
        for line in path.read_text().replace("\\\n", " ").splitlines():
            command = " ".join(line.split())
            is_later = any(re.search(marks, command) for marks in POST_TRAINING.values())
            if is_later and re.match("(accelerate launch|python|trl) ", command):
                commands.setdefault(command, path.stem)
    for number, (command, name) in enumerate(commands.items()):
        (folder / f"{number}-{name}.sh").write_text(command)


def picture_recipes(pattern: str, of_video: bool = False) -> Iterator[tuple[Path, str, bool]]:
    """Each recipe with its family's pipeline, and whether it trains from text alone."""
    import diffusers

    known = (VIDEO_PIPELINES if of_video else PIPELINES).items()
    installed = {name: pipeline for pipeline, names in known if pipeline in dir(diffusers) for name in names.split()}
    for path in sorted(Path().glob(pattern)):
        text = re.sub(r"(?m)^\s*#.*", "", path.read_text())
        if backends := re.search(r'"data_backend_config":\s*"(?:config|simpletuner)/examples/([^"]+)"', text):
            file = path.parent.parent / backends[1]
            text += file.read_text() if file.exists() else ""
        named = re.search(FAMILY, text)
        family = (named[1] or named[2]) if named else "sd1x"  # ai-toolkit's default
        is_training = re.search(r'"model_family"|^\s*train:', text, re.MULTILINE)
        is_video = bool(re.search(NOT_PICTURES, text)) or not any(
            family in names.split() for names in PIPELINES.values()
        )
        if is_training and family in installed and is_video == of_video:
            yield path, installed[family], not re.search(TAKES_IMAGES, text, re.MULTILINE)


def _with_stand_in(entry: str | dict, folder: str) -> str | dict:
    if isinstance(entry, dict):
        controls = [tempfile.mkdtemp(dir=folder) for _ in entry.get("control", ())]
        return entry | {"path": _with_stand_in(entry["path"], folder)} | ({"control": controls} if controls else {})
    return entry if is_there(entry) else folder


def converted(path: Path) -> Result:
    def label(setting: Setting) -> str:
        return f"unknown key: {setting.name}" if setting.why == UNKNOWN else setting.why[:110]

    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, "spec.yaml")
        try:
            ledger = convert(path)
            if ledger.values["task"] == "diffusion":
                data = ledger.values["data"]
                data["path"] = [_with_stand_in(entry, scratch) for entry in data["path"]]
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


def report(by_tool: dict[str, list[Result]], subsets: dict[str, list[Result]], lists_each: bool) -> None:
    everything = [result for results in by_tool.values() for result in results]
    for name, results in (by_tool | subsets | {"all": everything}).items():
        print(share(name, results))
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


def languages(folder: Path, lists_each: bool) -> None:
    supervised: dict[str, list[Result]] = defaultdict(list)
    later: dict[str, list[Result]] = defaultdict(list)
    by_objective: dict[str, list[Result]] = defaultdict(list)
    for tool, examples in EXAMPLES.items():
        if not (folder / tool).is_dir():
            continue
        with chdir(folder / tool), tempfile.TemporaryDirectory() as commands:
            if tool == "trl":
                write_trls_commands(Path(commands))
            for objective, path in (*recipes_in(Path(examples)), *recipes_in(Path(commands))):
                result = converted(path)
                (supervised if objective == SUPERVISED else later)[tool].append(result)
                by_objective[objective].append(result)
    yaml_files = [result for result in by_objective.pop(SUPERVISED, []) if result.path.suffix != ".sh"]
    if supervised:
        report(supervised, {"YAML files alone": yaml_files}, lists_each)
    if later:
        print("\nPost-training:")
        report(later, by_objective, lists_each)


def pictures(folder: Path, lists_each: bool) -> None:
    from zlaunch.tasks.diffusion.families import FAMILIES

    by_tool = {}
    of_our_families = []
    with_images = []
    for tool, pattern in PICTURE_EXAMPLES.items():
        if (folder / tool).is_dir():
            with chdir(folder / tool):
                results = [(converted(path), *kind) for path, *kind in picture_recipes(pattern)]
            by_tool[tool] = [result for result, _, is_from_text in results if is_from_text]
            of_our_families += [result for result, name, is_from_text in results if is_from_text and name in FAMILIES]
            with_images += [result for result, _, is_from_text in results if not is_from_text]
    if by_tool:
        report(by_tool, {"zlaunch's families": of_our_families}, lists_each)
        print("\nWith image inputs:")
        report({"both tools": with_images}, {}, lists_each)


def videos(folder: Path, lists_each: bool) -> None:
    from zlaunch.tasks.diffusion.families import FAMILIES

    by_tool = {}
    of_our_families = []
    for tool, pattern in PICTURE_EXAMPLES.items():
        if (folder / tool).is_dir():
            with chdir(folder / tool):
                results = [(converted(path), name) for path, name, _ in picture_recipes(pattern, of_video=True)]
            by_tool[tool] = [result for result, _ in results]
            of_our_families += [result for result, name in results if name in FAMILIES]
    if by_tool:
        print("\nVideo:")
        report(by_tool, {"zlaunch's families": of_our_families}, lists_each)


if __name__ == "__main__":
    for count in (languages, pictures, videos):
        count(Path(sys.argv[1]).resolve(), "--list" in sys.argv[2:])
