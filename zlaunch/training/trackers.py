"""accelerate's trackers, each with what it needs to go on with a run and to take samples."""

import importlib
import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal
from uuid import uuid4

import yaml

from zlaunch.errors import UsageError
from zlaunch.run.metrics import Numbers, SavedSample
from zlaunch.spec.load import flat

PROJECT = "zlaunch"

Ending = Literal["finished", "stopped", "failed"]


class Tracker(ABC):
    """Made on the main thread, since it imports. All that may wait for a disk or a server comes after."""

    module: ClassVar[str]
    package: ClassVar[str]
    can_forget: ClassVar[bool] = False  # the steps past the checkpoint that a run goes on from

    def __init__(self, folder: Path, name: str, spec: dict[str, Any]) -> None:
        self._folder, self._name, self._spec = folder, name, spec
        self._library = importlib.import_module(self.module)
        self._tracking = importlib.import_module("accelerate.tracking")

    @abstractmethod
    def start(self, known_as: str | None, first_step: int) -> str:
        """Starts a run, or resumes the one `known_as` that if it still exists. Returns what it will be known as."""

    @abstractmethod
    def config(self, step: int) -> None:
        """Sends the spec."""

    @abstractmethod
    def samples(self, step: int, samples: Sequence[SavedSample]) -> None: ...

    def numbers(self, step: int, numbers: Numbers) -> None:
        self._tracker.log(numbers, step=step)

    def finish(self, ending: Ending) -> None:
        self._tracker.finish()

    def _start(self, tracker: Any) -> None:
        tracker.start()
        self._tracker = tracker


class TensorBoard(Tracker):
    module, package, can_forget = "torch.utils.tensorboard", "'zlaunch[tensorboard]'", True

    def start(self, known_as: str | None, first_step: int) -> str:
        self._start(self._tracking.TensorBoardTracker("", self._folder, purge_step=first_step))
        return self._name

    def config(self, step: int) -> None:
        # As text, since `store_init_configuration` adds an empty run to the board each time.
        self._tracker.log({"spec": _verbatim(yaml.safe_dump(self._spec, sort_keys=False))}, step=step)

    def samples(self, step: int, samples: Sequence[SavedSample]) -> None:
        import numpy as np
        from PIL import Image

        for tag, sample in _tagged(samples):
            if isinstance(sample.result, Path):
                pixels = np.asarray(Image.open(sample.result).convert("RGB"))
                self._tracker.log_images({tag: pixels[None]}, step=step, dataformats="NHWC")
                self._tracker.log({f"{tag}/prompt": _verbatim(sample.prompt)}, step=step)
            else:
                self._tracker.log({tag: _verbatim(_exchange(sample))}, step=step)


class WandB(Tracker):
    module = package = "wandb"

    def start(self, known_as: str | None, first_step: int) -> str:
        # wandb asks for a login only on a terminal, and a rank's output is a file.
        self._start(
            self._tracking.WandBTracker(
                os.environ.get("WANDB_PROJECT", PROJECT),
                name=os.environ.get("WANDB_NAME", self._name),
                id=known_as or os.environ.get("WANDB_RUN_ID"),
                resume="allow",
                dir=self._folder,
                settings={"console": "off"},
            )
        )
        return str(self._tracker.run.id)

    def config(self, step: int) -> None:
        self._tracker.store_init_configuration(self._spec)

    def samples(self, step: int, samples: Sequence[SavedSample]) -> None:
        self._tracker.log(_as_media(self._library, samples), step=step)

    def finish(self, ending: Ending) -> None:
        if ending == "stopped":
            self._tracker.run.mark_preempting()  # with that, an exit code other than 0 means "preempted"
        self._tracker.run.finish(exit_code=int(ending != "finished"))


class MLflow(Tracker):
    module = package = "mlflow"

    def start(self, known_as: str | None, first_step: int) -> str:
        artifacts = None
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            store = importlib.import_module("sqlalchemy").URL.create("sqlite", database=str(self._folder / "mlflow.db"))
            self._library.set_tracking_uri(str(store))
            artifacts = (self._folder / "artifacts").as_uri()
        run_id = known_as if known_as and self._exists(known_as) else None
        self._start(self._tracking.MLflowTracker(PROJECT, artifacts, run_id, run_name=self._name))
        return str(self._tracker.active_run.info.run_id)

    def config(self, step: int) -> None:
        if not self._tracker.active_run.data.params:  # they can't change, and a resumed run's spec may
            self._tracker.store_init_configuration(dict(flat(self._spec)))
        self._library.log_text(yaml.safe_dump(self._spec, sort_keys=False), "spec.yaml")

    def samples(self, step: int, samples: Sequence[SavedSample]) -> None:
        for number, sample in enumerate(samples):
            if isinstance(sample.result, Path):
                self._tracker.log_artifact(str(sample.result), f"samples/step-{step}")
            self._library.log_text(_exchange(sample), f"samples/step-{step}/{number}.txt")

    def finish(self, ending: Ending) -> None:
        self._library.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending])

    def _exists(self, run_id: str) -> bool:
        """It may have been deleted, or be in another store than MLFLOW_TRACKING_URI now names."""
        try:
            return self._library.get_run(run_id).info.lifecycle_stage == "active"
        except self._library.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise


class Trackio(Tracker):
    module = package = "trackio"

    def __init__(self, folder: Path, name: str, spec: dict[str, Any]) -> None:
        os.environ.setdefault("TRACKIO_DIR", str(folder))  # it is read on import
        os.environ.pop("TRACKIO_SPACE_ID", None)  # to make a Space, it may ask for a login and store the token
        super().__init__(folder, name, spec)

    def start(self, known_as: str | None, first_step: int) -> str:
        name = known_as or f"{self._name}-{uuid4().hex[:6]}"  # its runs go by name
        self._start(self._tracking.TrackioTracker(PROJECT, name=name, resume="allow", config=self._spec, embed=False))
        return name

    def config(self, step: int) -> None:
        """It came with `start`."""

    def samples(self, step: int, samples: Sequence[SavedSample]) -> None:
        self._tracker.log(_as_media(self._library, samples), step=step)


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WandB, "mlflow": MLflow, "trackio": Trackio}


def check_installed(names: Iterable[str]) -> None:
    """Imports none of them. A mere folder of that name, as wandb leaves in the working directory, has no origin."""
    if missing := [name for name in dict.fromkeys(names) if not getattr(find_spec(name), "origin", None)]:
        raise UsageError(
            f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not installed. "
            f"Run: pip install {' '.join(TRACKERS[name].package for name in missing)}",
            "report_to",
        )


def _tagged(samples: Sequence[SavedSample]) -> Iterator[tuple[str, SavedSample]]:
    return ((f"samples/{number}", sample) for number, sample in enumerate(samples))


def _as_media(library: Any, samples: Sequence[SavedSample]) -> dict[str, Any]:
    """wandb and trackio have the same classes."""
    return {
        tag: library.Image(str(sample.result), caption=sample.prompt)
        if isinstance(sample.result, Path)
        else library.Table(columns=["prompt", "answer"], data=[[sample.prompt, sample.result]])
        for tag, sample in _tagged(samples)
    }


def _exchange(sample: SavedSample) -> str:
    return f"> {sample.prompt}" + (f"\n\n{sample.result}" if isinstance(sample.result, str) else "")


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, and this is a block of code."""
    return textwrap.indent(text, "    ")
