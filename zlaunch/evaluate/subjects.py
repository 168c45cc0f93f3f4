"""What is evaluated: the base, a result or a checkpoint, each as a task that computes what it did in training.

Every such task has the held-out rows and tokens of the one spec, whichever run the weights come from.
"""

import json
import math
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zlaunch.adapters.methods import ADAPTER
from zlaunch.adapters.saved import ADAPTER_FILE, SavedAdapter, add_saved_adapter
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.evaluate import BASE
from zlaunch.evaluate.loading import Readers
from zlaunch.generate.result import loadable_result
from zlaunch.job.changes import CONTENT_KEYS, is_under
from zlaunch.models.component import Root, trainable
from zlaunch.models.overrides import overrides_of_adapter
from zlaunch.models.pretrained import Pretrained
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.base import runs_with_result
from zlaunch.rescue.export import export
from zlaunch.spec import Spec
from zlaunch.spec.schema import LoraSpec
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Inputs, Task
from zlaunch.tasks.custom.models import Origin
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.labels import classifier_options
from zlaunch.tasks.language.reference import REFERENCE
from zlaunch.tensors.checkpoint import MANIFEST, Checkpoint, Damaged, RunRecord
from zlaunch.tensors.reader import LORA_FILE, MODEL_FILES, WeightFiles


@dataclass
class Subject:
    task: Task
    trained: Readers = field(default_factory=dict)  # the values that replace the task's own


class Subjects:
    """Builds the subjects of one spec. It loads no weights, so a path that can't be used is refused at once."""

    def __init__(self, spec: Spec, inputs: Inputs, scratch: Path, progress: Progress) -> None:
        self._spec = spec
        self._inputs = inputs
        self._scratch = scratch
        self._progress = progress
        self.base = Subject(self._task(spec))

    def at(self, path: Path) -> Subject:
        of_result = self._of_custom_result if self._spec.is_custom else self._of_language_result
        try:
            subject = self._of_checkpoint(path) if (path / MANIFEST).exists() else of_result(path)
        except UsageError as error:
            if error.key:  # It stood in for that key, whose own value has no fault.
                raise UsageError(f"{path}: {error}") from error
            raise
        if isinstance(task := subject.task, LanguageTask) and isinstance(base := self.base.task, LanguageTask):
            own, given = (one.tokenization.tokenizer.get_vocab() for one in (task, base))
            if own != given:
                raise UsageError(f"{path} has other tokens than {self._spec.model.path}. Give it a spec of its own.")
        return subject

    def _of_checkpoint(self, path: Path) -> Subject:
        try:
            checkpoint = Checkpoint(path)
            readers = _readers_of(checkpoint)
            checkpoint.check(checkpoint.result_kind)
        except Damaged as error:
            raise ZlaunchError(f"{path} is damaged, or its run has just deleted it: {error}.") from error
        record = checkpoint.run
        self._check_run(path, record)
        self._check_labels(path, {"id2label": dict(enumerate(record.export.get("labels", ())))})
        spec = self._as_trained(record)
        if not spec.is_custom:
            if record.parsed_spec.lora:
                return self._of_adapter(path, self._exported(path), spec)
            spec = self._without_lora(path, spec)
        task = self._task(spec, init=None)
        shapes = {name: list(value.shape) for name, value in Root(task.components).named_parameters()}
        wanted = trainable(Root(task.components)) if spec.is_custom else {}
        strays = [name for name, shape in checkpoint.manifest.shapes.items() if shapes.get(name) != shape]
        if strays := strays + [name for name in wanted if name not in readers]:
            raise _misfit(path, strays)
        return Subject(task, readers)

    def _of_language_result(self, path: Path) -> Subject:
        result = loadable_result(path)
        if result.is_diffusion:
            raise UsageError(f"{path} is for diffusion, and this spec trains a language model.")
        spec = self._spec
        if record := result.record:
            self._check_run(path, record, needs_base=result.kind == "adapter")
            spec = self._as_trained(record)
        settings = (result.tensors and result.tensors.settings) or {}
        if result.kind == "model":
            self._check_labels(path, json.loads((result.folder / "config.json").read_bytes()))
            return self._of_whole_model(path, result.folder, spec)
        if not record:
            named = settings.get("base_model_name_or_path")
            if named and named not in (spec.model.path, self._inputs["model"]):
                self._progress.note(f"{path} names the base {named}. Here it is put on {spec.model.path}.")
            spec = spec.but(model=spec.model.but(overrides=overrides_of_adapter(settings) or spec.model.overrides))
        self._check_labels(path, classifier_options(settings))
        folder = result.folder if (result.folder / ADAPTER_FILE).exists() else self._exported(path)
        return self._of_adapter(path, folder, spec)

    def _of_adapter(self, path: Path, folder: Path, spec: Spec) -> Subject:
        lora = LoraSpec(init=str(folder), train_tokens=[])
        task = self._task(spec.but(lora=lora), init=str(folder))
        if spec.train.reference != "init":
            return Subject(task)
        # The reference is the adapter that the spec starts from, so this one's values go into that one's layers.
        host = self._task(spec.but(lora=self._spec.lora))
        ours, theirs = (trainable(Root(one.components)) for one in (host, task))
        if _settings_of(host) != _settings_of(task) or ours.keys() != theirs.keys():
            raise _other_reference(path)
        (component,) = task.components.values()
        origins = component.origins
        readers = {
            name: partial(component.read, origins[value]) if value in origins else value.detach
            for name, value in theirs.items()
        }
        return Subject(host, readers)

    def _of_whole_model(self, path: Path, folder: Path, spec: Spec) -> Subject:
        spec = self._without_lora(path, spec)
        # Its config.json holds any overrides already.
        model = spec.model.but(path=str(folder), overrides={})
        task = self._task(spec.but(model=model), model=str(folder), init=None)
        if REFERENCE in task.components:  # It is the base, whatever is evaluated.
            task.components[REFERENCE] = self._task(spec, init=None).components[REFERENCE]
        return Subject(task)

    def _of_custom_result(self, path: Path) -> Subject:
        spec = self._spec
        for _, record in runs_with_result(path.resolve()):
            self._check_run(path, record)
            spec = self._as_trained(record)
        task = self._task(spec)
        models = task.export_notes["models"]
        readers: dict[str, Any] = {}
        for name, notes in models.items():
            folder = path / name if len(models) > 1 else path
            if not folder.is_dir():
                raise UsageError(f"There is no folder {folder}. Give a run, its `model` or one of its checkpoints.")
            saved = _saved_tensors(name, notes, folder, spec.model.trust_remote_code)
            if lacking := notes["trained"].keys() - saved.keys():
                raise _misfit(path, sorted(lacking))
            buffers = (key for key, _ in task.components[name].module.named_buffers())
            readers |= {f"{name}.{key}": saved[key] for key in buffers if key in saved}
            readers |= {in_root: saved[key] for key, (in_root, _) in notes["trained"].items()}
        return Subject(task, readers)

    def _task(self, spec: Spec, **inputs: str | None) -> Task:
        return task_class(spec)(spec, self._inputs | inputs, Progress())

    def _as_trained(self, record: RunRecord) -> Spec:
        """The spec, with what decided how that run's model computes."""
        spec = self._spec
        was = record.parsed_spec
        if spec.is_custom:
            return spec.but(lora=was.lora, train=spec.train.but(freeze=was.train.freeze))
        model = spec.model.but(**was.model.model_dump(include={"quantize", "quantize_experts", "overrides"}))
        return spec.but(model=model, train=spec.train.but(components=was.train.components))

    def _without_lora(self, path: Path, spec: Spec) -> Spec:
        if spec.train.reference == "init":
            raise _other_reference(path)
        return spec.but(lora=None, model=spec.model.but(quantize=None))

    def _check_run(self, path: Path, record: RunRecord, needs_base: bool = True) -> None:
        identity = self.base.task.identity()
        if needs_base and identity["model"] != record.identity["model"]:
            raise UsageError(f"{path} was trained on another base model. Give its own run folder in place of the spec.")
        # Rows in files of their own are held out whatever else has changed.
        if isinstance(self._spec.data.eval, str | list):
            return
        if identity["data"].partition(":")[0] != record.identity["data"].partition(":")[0]:
            self._progress.note(
                f"{path} was trained on other rows or tokens than this spec gives, so it may have seen these held-out "
                "rows. For its own, give its run folder in place of the spec."
            )
        elif steps := [change.after_step for change in record.changes if is_under(change.key, CONTENT_KEYS["data"])]:
            self._progress.note(
                f"Up to step {max(steps):,}, {path} was trained on other rows, so it may have seen these held-out ones."
            )

    def _check_labels(self, path: Path, config: dict[str, Any]) -> None:
        """A classifier's outputs must mean what the spec's labels do."""
        named = config.get("id2label") or {}
        labels = [named[number] for number in sorted(named, key=int)]
        if "labels" in self._inputs and labels != self._inputs["labels"]:
            its = f"has the labels {some_of(labels)}" if labels else "names no labels"
            raise UsageError(
                f"{path} {its}, and the spec's rows give {some_of(self._inputs['labels'])}. "
                f"Give the spec that trained it, or the word {BASE} for the base model."
            )

    def _exported(self, path: Path) -> Path:
        """The LoRA at `path` as a plain adapter."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch), "adapter")
        options = ExportOptions(base=self._inputs["model"], trust_remote_code=self._spec.model.trust_remote_code)
        export(path, folder, options, Progress())
        return folder


def _readers_of(checkpoint: Checkpoint) -> Readers:
    shapes = checkpoint.manifest.shapes

    def read(name: str) -> torch.Tensor:
        return checkpoint.read(checkpoint.result_kind, name, range(math.prod(shapes[name]))).view(shapes[name])

    checkpoint.check(checkpoint.result_kind, sizes_only=True)
    # Every rank's file has a part of the largest. Once open, they outlast a run that deletes its older checkpoints.
    read(max(shapes, key=lambda name: math.prod(shapes[name])))
    buffers = {name: value.detach for name, value in checkpoint.buffers(0).items()}
    return buffers | {name: partial(read, name) for name in shapes}


def _saved_tensors(name: str, notes: dict[str, Any], folder: Path, trust_remote_code: bool) -> Readers:
    """The tensors of one of a custom task's results, by their names in its module."""
    if "origin" not in notes:
        files = WeightFiles(folder, MODEL_FILES)
        return {key: partial(files.read, key) for key in files.layout}
    origin = Origin(**notes["origin"])
    if not notes["lora"]:
        whole = replace(origin, path=str(folder), subfolder="", revision=None)
        stored = whole.open(torch.float32, trust_remote_code, Progress())
        return {key: partial(stored.read, key) for key in stored.shapes if key not in stored.fresh}
    base = origin.open(torch.float32, trust_remote_code, Progress())
    if isinstance(base, Pretrained):
        adapter = SavedAdapter(folder)
        component = add_saved_adapter(base, adapter.settings)
        adapter.load_into(base, component)
    else:
        component = base.component()
        base.module.load_lora_adapter(folder, prefix=name, weight_name=LORA_FILE, adapter_name=ADAPTER)
    state = base.module.state_dict(keep_vars=True)
    return {key: value.detach for key, value in state.items() if value not in component.origins}


def _settings_of(task: Task) -> dict[str, Any]:
    """What decides how the task's adapter computes, beside its values."""
    assert task.spec.lora
    return task.spec.lora.model_dump(include={"method", "rank", "alpha", "rslora"})


def _misfit(path: Path, names: list[str]) -> UsageError:
    return UsageError(f"{path} and the spec's models differ in {some_of(names, 2)}. Give the spec that trained it.")


def _other_reference(path: Path) -> UsageError:
    return UsageError(
        f"The spec's reference is the adapter of lora.init, and {path} is no adapter of that shape. "
        "Give the run's own adapter, or add train.reference=base."
    )
