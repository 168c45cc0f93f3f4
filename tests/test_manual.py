"""What the manual names exists, and its commands run. tests/test_package.py runs the README's from a wheel."""

import json
import re
import shutil

import pytest
import typer
import yaml

import zlaunch
from tests.support import clips, jobs, launchers, manual, pipelines, tiny, wan
from zlaunch.cli import app
from zlaunch.spec import SpecFile
from zlaunch.spec.explain import known_keys

COMMANDS = typer.main.get_command(app).commands
RUN_ELSEWHERE = ("doctor", "run")  # by tests/test_package.py, and by the test of examples/trainer
COMFYUI = manual.DOCS / "comfyui.md"  # It goes on from the guide to a diffusion LoRA.
VIDEO = manual.DOCS / "video.md"
each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: str(page.relative_to(manual.REPOSITORY)))


def flags_of(command):
    return {flag for parameter in COMMANDS[command].params for flag in parameter.opts if flag.startswith("--")}


def without_redirection(words):
    return words[: words.index(">")] if ">" in words else words


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", manual.prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_commands_flags_and_keys_exist(page):
    inline = [text.split() for text in re.findall(r"`zlaunch ([a-z][^`]*)`", manual.prose(page))]
    for name, *words in manual.command_lines(page) + inline:
        if name != "run":  # whose script has flags of its own
            assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= flags_of(name), name
    for name, *words in manual.command_lines(page):
        if not manual.is_synopsis(words):
            given = COMMANDS[name].make_context(name, without_redirection(words)).params
            assert {override.partition("=")[0] for override in given.get("overrides") or ()} <= known_keys().keys()
    sections = "|".join(key for key in known_keys() if "." not in key and key != "options")
    named = set(re.findall(rf"`((?:{sections})\.[a-z_.]+)[`:]", manual.prose(page)))
    assert {key for key in named if not re.search(r"\.(safetensors|jsonl?|bin|py|yaml)$", key)} <= known_keys().keys()


@each_page
def test_specs_are_valid(page, tmp_path, monkeypatch):
    """A fragment is laid over the smallest spec."""
    monkeypatch.chdir(tmp_path)
    for name in (
        "examples/captain.jsonl", "train.jsonl", "my-images/a.png", "output/checkpoint-28500/a",
        "test/house.jpg", "test/room.jpg", "test/sofa.png", "test/relit/a.png", "test/unlit/a.png",
        "models/diffusion_models/flux1-kontext-dev.safetensors", "mine.py",
    ):  # fmt: skip
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for block in manual.blocks(page, "yaml"):
        rest = {"task": "sft", "model": "owner/model", "data": "train.jsonl", "output": "runs/a"}
        rest = {key: value for key, value in rest.items() if key not in yaml.safe_load(block)}
        (tmp_path / "spec.yaml").write_text(block + "".join(f"{key}: {value}\n" for key, value in rest.items()))
        assert SpecFile(tmp_path / "spec.yaml").spec.output


def test_every_command_flag_and_page_is_in_the_manual():
    text = "".join(page.read_text() for page in manual.PAGES)
    lines = [line for page in manual.PAGES for line in manual.command_lines(page)]
    links = [f"({page.relative_to(manual.REPOSITORY)})" for page in manual.GUIDES + manual.REFERENCE]

    assert {name for name, *_ in lines} == COMMANDS.keys()
    assert {flag for name in COMMANDS for flag in flags_of(name) if flag not in text} == set()
    assert [link for link in links if link not in manual.README.read_text()] == []


def test_the_python_api_is_in_the_manual():
    page = (manual.DOCS / "own-code.md").read_text()

    for name in zlaunch.__all__:
        assert f"`zlaunch.{name}`" in page
        api = getattr(zlaunch, name)
        if not isinstance(api, type) or issubclass(api, Exception):
            continue
        members = vars(api) | getattr(api, "__annotations__", {})
        members = [member for member in members if not member.startswith(("_", "zlaunch_"))]
        assert [member for member in members if not re.search(rf"`(self\.)?{member}[`(]", page)] == [], name


def test_no_message_names_another_projects_package():
    files = (manual.REPOSITORY / "zlaunch").rglob("*.py")
    assert [file for file in files if re.search(r"pip install\W+zlaunch", file.read_text())] == []


@each_page
def test_install_lines_do_not_name_another_projects_package(page):
    """The name `zlaunch` on PyPI is not ours."""
    assert not re.search(r"pip install\s+['\"]?(zlaunch|git\+URL)", page.read_text())


def follow(page, home, **shrunk):
    """Writes the page's specs, with the keys of `shrunk` laid over their sections, and runs its commands in `home`."""
    for name, spec in manual.named_specs(page).items():
        (home / name).write_text(yaml.safe_dump(spec | {key: spec[key] | keys for key, keys in shrunk.items()}))
    for words in manual.command_lines(page):
        if words[0] not in RUN_ELSEWHERE and not manual.is_synopsis(words) and "launch.nodes=2" not in words:
            done = launchers.zlaunch(*without_redirection(words), cwd=home)
            assert done.returncode == int(words[0] == "inspect"), (words, done.stderr)
            assert words[0] in ("data", "eval") or not done.stderr, words  # Their notes go there.


def test_the_guides_to_training_and_serving_a_language_model(tmp_path, monkeypatch):
    tiny.save_model(tmp_path / "Qwen/Qwen2.5-7B-Instruct", max_position_embeddings=4096)
    shutil.copy(manual.REPOSITORY / "examples/captain.jsonl", tmp_path / "train.jsonl")
    monkeypatch.chdir(tmp_path)

    follow(manual.DOCS / "guides/lora-7b.md", tmp_path)
    follow(manual.DOCS / "guides/serving.md", tmp_path)
    (python,) = manual.blocks(manual.DOCS / "guides/serving.md", "python")
    exec(python, {})

    assert json.loads((tmp_path / "runs/7b/summary.json").read_text())["resumed_from"]


def test_the_guide_to_a_diffusion_lora(tmp_path, monkeypatch):
    pipelines.save(tmp_path / "stabilityai/stable-diffusion-xl-base-1.0", "sdxl")
    pipelines.save_images(tmp_path / "my-images", [(32, 32)] * 4)
    page = manual.DOCS / "guides/diffusion-lora.md"
    monkeypatch.chdir(tmp_path)

    follow(page, tmp_path, data={"resolution": pipelines.SIDE}, train={"steps": 2}, eval={"inference_steps": 2})
    (python,) = manual.blocks(page, "python")
    exec(python, {})
    follow(COMFYUI, tmp_path)

    made = ("harbour.png", "runs/style/comfyui.safetensors", "runs/style/samples/step-2")
    made += ("style-whole/style-whole.safetensors",)
    assert [name for name in made if not (tmp_path / name).exists()] == []


def test_the_commands_of_the_video_page_run(tmp_path):
    wan.save(tmp_path / "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "wan21")
    clips.write_clip(tmp_path / "clips/a.mp4", clips.random_frames(17, (32, 32)))
    (tmp_path / "clips/a.txt").write_text("a fox runs")

    follow(VIDEO, tmp_path)

    assert SpecFile(tmp_path / "spec.yaml").spec.model.path.endswith("Wan2.1-T2V-1.3B-Diffusers")


def test_the_commands_of_the_other_pages_run(tmp_path):
    tiny.save_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("configs", "examples"):
        shutil.copytree(manual.REPOSITORY / name, tmp_path / name)
    manual.copy_broken_checkpoint(tmp_path)

    for page in [manual.DOCS / "guides/out-of-memory.md", manual.DOCS / "guides/broken-checkpoint.md"]:
        follow(page, tmp_path)
    for page in manual.REFERENCE:
        if page not in (COMFYUI, VIDEO):
            follow(page, tmp_path)

    made = ("runs/full/model/model.safetensors", "rescued/adapter_model.safetensors")
    assert [name for name in made if not (tmp_path / name).exists()] == []


def test_the_architecture_pages_task_and_optimizer_train(tmp_path, llama, data):
    """Each is its example's file and row, and nothing else."""
    shutil.copytree(manual.REPOSITORY / "zlaunch", package := tmp_path / "zlaunch")
    task, task_row, optimizer, optimizer_row = manual.blocks(manual.DOCS / "architecture.md", "python")
    (package / "tasks/language/capped.py").write_text(task)
    (package / "zero/rmsprop.py").write_text(optimizer)
    with (package / "registry.py").open("a") as registry:
        registry.write(f"TASKS |= {{{task_row}}}\nOPTIMIZERS |= {{{optimizer_row}}}\n")
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, task="capped", train={"optimizer": "rmsprop", "steps": 1})

    job = jobs.command(spec, env={"PYTHONPATH": str(tmp_path)})

    assert (job.status, job.err) == (0, "")
    assert 4 < job.column("loss")[0] <= 5  # A random model's cross-entropy is above log(263), which is 5.6.
    assert (job.output / "checkpoints/step-1/square_avg-0.safetensors").exists()
