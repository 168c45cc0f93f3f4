"""A further language model in a task's engine, which never trains and is never exported, such as a teacher."""

from pathlib import Path

from zlaunch.errors import UsageError, some_of
from zlaunch.models.download import fetch_side_files, fetch_weights
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.frozen import FrozenSpec
from zlaunch.spec.schema import DataSpec, EvalSpec
from zlaunch.tasks.language.kinds import CAUSAL, CLASSIFIER, Kind
from zlaunch.tasks.language.model import unloaded
from zlaunch.tasks.language.quantization import quantized
from zlaunch.tasks.language.tokenizer import Tokenization
from zlaunch.tasks.quantization import description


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
            self._base = unloaded(files.spec, files.tokenization, has_images=False)
            if self._base.fresh:
                raise UsageError(
                    f"{source.model.path} has no {some_of(self._base.fresh)}, and the {name} never trains, so that "
                    "would stay random. Give a model that has it."
                )
            self.module = self._base.module.requires_grad_(False).eval()
            key = source.key_for("quantize")
            self.component = quantized(files.spec, self._base, self._base.component(), progress, name, key)

    def identity(self) -> str:
        """The digest of its content, for `Task.identity`."""
        return self._base.identity()

    def __str__(self) -> str:
        path = self.files.source.model.path
        return f"{path}, with {description([self.component])}" if self.component.quantized else path
