"""A further language model in a task's engine, which never trains and is never exported, such as a teacher."""

from pathlib import Path

from zlaunch.adapters.saved import SavedAdapter, add_saved_adapter, name_in_base
from zlaunch.cache import digest_of
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import trainable
from zlaunch.models.download import fetch_side_files, fetch_weights
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.frozen import FrozenSpec
from zlaunch.spec.schema import DataSpec, EvalSpec, LoraSpec
from zlaunch.tasks.language.kinds import CAUSAL, CLASSIFIER, Kind
from zlaunch.tasks.language.model import unloaded
from zlaunch.tasks.language.quantization import quantized
from zlaunch.tasks.language.tokenizer import Tokenization
from zlaunch.tasks.quantization import description
from zlaunch.tensors.reader import PRECISIONS


class FrozenFiles:
    """A frozen model's config and tokenizer. With no `folder`, as in `Task.prepare`, they are downloaded first."""

    def __init__(self, job: Spec, source: FrozenSpec, kind: Kind = CAUSAL, folder: str | None = None) -> None:
        self.source = source
        # The code that reads the job's own model then reads this one, in the job's precision and for its device.
        self.spec = job.but(
            task="classify" if kind is CLASSIFIER else "sft",
            model=source.model,
            data=DataSpec(),
            eval=EvalSpec(),
            lora=None,
            grpo=None,
            distill=None,
        )
        with source.blamed():
            self.folder = Path(folder) if folder else fetch_side_files(source.model)
            self.tokenization = Tokenization(self.spec, self.folder)
            if self.tokenization.kind is not kind:
                raise UsageError(f"{source.model.path} is {self.tokenization.kind.name}. Give {kind.name}.")

    def fetch_weights(self, progress: Progress) -> str:
        """Returns the model's folder, for the task's inputs."""
        with self.source.blamed():
            fetch_weights(self.source.model, self.folder, progress)
        return str(self.folder)


class FrozenModel:
    """The model with placeholders for its weights. Put `component` among the task's. Notes call the model `name`."""

    def __init__(self, files: FrozenFiles, name: str, progress: Progress) -> None:
        self.files = files
        source = files.source
        with source.blamed():
            self._base = base = unloaded(files.spec, files.tokenization, has_images=False)
            self._adapter = adapter = SavedAdapter(Path(source.adapter)) if source.adapter else None
            brought = set(map(name_in_base, adapter.layout)) if adapter else set()
            if lacking := [tensor for tensor in base.fresh if tensor not in brought]:
                raise UsageError(
                    f"{source.place} has no {some_of(lacking)}, and the {name} never trains, so that "
                    "would stay random. Give a model that has it."
                )
            self.module = base.module.requires_grad_(False)
            spec = files.spec
            if adapter:  # It counts as one that trains until its base is quantized.
                spec = spec.but(lora=LoraSpec())
                component = add_saved_adapter(base, adapter.settings)
                adapter.load_into(base, component)
            else:
                component = base.component()
            self.component = quantized(spec, base, component, progress, name, source.key_for("quantize"))
        for parameter in trainable(self.component.module).values():
            parameter.requires_grad_(False).data = parameter.data.to(PRECISIONS[spec.train.precision])
        self.component.module.eval()

    def identity(self) -> str:
        """The digest of its content, for `Task.identity`."""
        base = self._base.identity()
        return digest_of([base, self._adapter.identity()]) if self._adapter else base

    def __str__(self) -> str:
        path = self.files.source.place
        return f"{path}, with {description([self.component])}" if self.component.quantized else path
