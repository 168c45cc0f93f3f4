"""The cache of latents and text embeddings: filled before the denoiser is loaded, used again, and never stale."""

import json
import os
import shutil
from collections import Counter, namedtuple

import diffusers
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.adapters.test_training_adapter import save_adapter
from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.files import flip_a_bit, tensors_in
from tests.support.sweeps import each
from zlaunch.cache import cache_folder, caching_in, digest_of
from zlaunch.data.images.catalog import Catalog
from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.stored import StoredModel
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks import task_class
from zlaunch.tasks.diffusion import cache
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.training import loop
from zlaunch.training.loop import train_rank


def counting(run):
    """Trains as usual on one rank. It notes how many rows each frozen part encoded, and the order in which the parts
    were loaded, each with the others that held any memory then."""
    rows, loaded, models, read = Counter(), [], [], StoredModel.read

    def count(module, args):
        if isinstance(module, transformers.CLIPTextModel | diffusers.models.autoencoders.vae.Encoder):
            rows["captions" if isinstance(module, transformers.CLIPTextModel) else "images"] += len(args[0])

    def holds_memory(model):
        tensors = (tensor for p in model.module.parameters() for tensor in (p, getattr(p, "ds_tensor", p)))
        return any(tensor.untyped_storage().nbytes() for tensor in tensors)

    def noting(model, name):
        if model not in models:
            loaded.append(" beside ".join(one.folder.name for one in (model, *filter(holds_memory, models))))
            models.append(model)
        return read(model, name)

    torch.nn.modules.module.register_module_forward_pre_hook(count)
    StoredModel.read = noting
    train_rank(run)
    (run.logs / "counted.json").write_text(json.dumps([rows, loaded]))


def test_each_output_is_computed_once_and_again_when_its_source_changes(tmp_path, pipeline_of):
    base, data = shutil.copytree(pipeline_of("sd"), tmp_path / "base"), tmp_path / "data"
    pipelines.save_images(data, [(16, 16)] * 3)
    shutil.rmtree(cache_folder() / "encoded", ignore_errors=True)
    drawing = {"prompts": ["a hen"], "inference_steps": 1}
    spec = pipelines.write_spec(tmp_path, base, data, 1, {"flip": True, "caption_dropout": 0.5}, eval=drawing)

    def run(name, *overrides):
        job = jobs.forked(spec, f"output={tmp_path / name}", *overrides, work=counting)
        return job.column("loss"), *json.loads((job.output / "logs/counted.json").read_text())

    losses, rows, loaded = run("first")
    assert rows == {"captions": 3 + 2, "images": 3 * 2}
    assert loaded == ["text_encoder", "vae", "unet", "vae beside unet"]

    data = data.rename(tmp_path / "moved")
    moved = f"data.path={data}"
    assert run("moved-run", moved) == (losses, {}, ["unet", "vae beside unet"])

    cut, *others = sorted((cache_folder() / "encoded").glob("*/*.safetensors"))
    cut.write_bytes(b"cut short")
    flip_a_bit(others[0])
    flip_a_bit(others[-1])
    again, rows, _ = run("damaged", moved)
    assert (again, sum(rows.values())) == (pytest.approx(losses), 3)

    pipelines.image((16, 16), seed=9).save(data / "00.png")
    weights = load_file(base / "text_encoder/model.safetensors")
    save_file({key: value * 2 for key, value in weights.items()}, base / "text_encoder/model.safetensors")
    losses, rows, _ = run("changed", moved)
    assert rows == {"captions": 5, "images": 2}
    uncached, _, loaded = run("uncached", moved, "data.cache=false")
    assert losses == pytest.approx(uncached, rel=1e-6)
    assert loaded[:2] == ["unet", "text_encoder beside unet"]


def test_a_pipeline_that_reads_other_layers_of_the_same_encoder_has_its_own_cache(tmp_path, pipeline_of):
    base = shutil.copytree(pipeline_of("krea2"), tmp_path / "base")
    index = json.loads((base / "model_index.json").read_text())
    spec = Spec(task="diffusion", output=".")

    def text_cache(layers):
        (base / "model_index.json").write_text(json.dumps(index | {"text_encoder_select_layers": layers}))
        family = family_of(PipelineFolder(base), spec)
        return cache.latent_caches(spec, family, cache.part_identities(spec, family, Progress()))["text_encoder"]

    with caching_in(tmp_path / "cache"):
        text_cache([1, 2]).put("a fox", {"states": torch.ones(2)})
        assert text_cache([1, 2]).missing(["a fox"]) == []
        assert text_cache([1, 3]).missing(["a fox"]) == ["a fox"]


def test_other_code_encodes_again_and_keeps_the_class_images(tmp_path, pipeline_of, images, monkeypatch):
    keys = {"prior": {"prompt": "a dog", "count": 2}}
    spec = SpecFile(pipelines.write_spec(tmp_path, pipeline_of("sd"), images, 1, keys)).spec

    def class_images():
        return Catalog(task_class(spec).prepare(spec, Progress())["train"]).column("path")[-2:]

    with caching_in(tmp_path / "cache"):
        before = class_images()
        cache.LatentCache("settings").put("a fox", {"states": torch.ones(2)})
        assert cache.LatentCache("settings").missing(["a fox"]) == []
        (old,) = (cache_folder() / "encoded").iterdir()
        for path in (*old.iterdir(), old):
            os.utime(path, (0, 0))

        monkeypatch.setattr(cache, "code_digest", lambda *modules: digest_of(modules))
        assert cache.LatentCache("settings").missing(["a fox"]) == ["a fox"]
        assert not old.exists()
        assert class_images() == before
        assert all(b"/class-images/" in path for path in before)


def test_class_images_are_drawn_from_their_prompt_although_no_step_takes_it_as_written(tmp_path, pipeline_of, images):
    prompt = ", ".join("abcdefgh")
    keys = {"prior": {"prompt": prompt, "count": 1}, "shuffle_tags": True}
    base, train = pipeline_of("sd"), {"steps": 1, "batch_size": 1}
    job = jobs.forked(pipelines.write_spec(tmp_path, base, images, 1, keys, train, eval={"inference_steps": 2}))

    *_, drawn = Catalog(json.loads(RunFolder(job.output).job.read_bytes())["inputs"]["train"]).column("path")
    assert oracle.difference(Image.open(drawn), oracle.drawn(pipelines.load(base), prompt, seed=2**31)) <= 1


def test_class_images_that_a_lora_helps_to_draw_are_not_taken_for_the_bases(tmp_path, pipeline_of, images):
    base, file = pipeline_of("flux"), tmp_path / "adapter/earlier.safetensors"
    save_adapter(file, pipelines.load(base).transformer)
    path = pipelines.write_spec(tmp_path, base, images, 1, {"prior": {"prompt": "a dog", "count": 1}}, lora={})

    def class_image(*overrides):
        spec = SpecFile(path, overrides).spec
        return Catalog(task_class(spec).prepare(spec, Progress())["train"]).column("path")[-1]

    assert class_image() == class_image("lora.rank=2") != class_image(f"lora.init={file}")


def losing_the_cache(run):
    """Trains as usual, but rank 0 deletes the whole cache before it takes step 2, the first time."""
    take_step, marker = loop.take_step, run.path.with_suffix(".deleted")

    def deleting(engine, train, steps, step, *arguments):
        if step == 2 and os.environ["RANK"] == "0" and not marker.exists():
            marker.touch()
            shutil.rmtree(cache_folder())
        return take_step(engine, train, steps, step, *arguments)

    loop.take_step = deleting
    train_rank(run)


@pytest.mark.parametrize("cached", each([True, False], always=[True]))
def test_a_job_whose_cache_is_deleted_fills_it_again_and_loses_no_step(tmp_path, pipeline_of, images, cached):
    keys = {"cache": cached, "prior": {"prompt": "a dog", "count": 2}}
    train, drawing = {"steps": 6, "batch_size": 1}, {"inference_steps": 1}
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), images, 2, keys, train, lora={"rank": 2}, eval=drawing)
    unbroken = jobs.forked(spec, f"output={tmp_path / 'unbroken'}", "launch.processes=1")
    job = jobs.forked(spec, work=losing_the_cache)

    assert [restart["cause"] for restart in job.summary["restarts"]] == ["cache"]
    assert job.summary["resumed_from"] >= 2
    assert job.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-4)
    torch.testing.assert_close(tensors_in(job.output / "model"), tensors_in(unbroken.output / "model"))


def test_a_full_disk_turns_auto_off_and_refuses_true(tmp_path, pipeline_of, monkeypatch):
    pipelines.save_images(tmp_path / "data", [(16, 16)], seed=777)
    usage, real = namedtuple("usage", "free"), shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(10) if path == cache_folder() else real(path))
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), tmp_path / "data")

    _, plan, out = jobs.prepared(spec)
    assert (plan.spec.data.cache, "Nothing is cached" in out) == (False, True)
    with pytest.raises(UsageError, match="Make room, or set it to false"):
        jobs.prepared(spec, "data.cache=true")
