"""The experiment trackers of `report_to`: accelerate's, each with what it needs to resume a run and to take samples.

They are fed from the run's files, each by a thread on rank 0, so no step waits for one. A resumed run first sends a
tracker the steps that it lacks. TensorBoard forgets the steps past the checkpoint and takes them anew; the others keep
them from the first attempt. If a rank is killed, wandb and trackio may lose buffered steps, and mlflow's run stays
RUNNING until it is resumed.
"""

import importlib
import json
import os
import textwrap
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self
from uuid import uuid4

import yaml

from zlaunch.compat.versions import install_command
from zlaunch.errors import Stopped, UsageError, in_one_line
from zlaunch.files import write_json
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import MetricsReader, Numbers, RunRecords, SavedSample, samples_at
from zlaunch.run.video import Preview
from zlaunch.spec import Spec
from zlaunch.spec.load import flat

if TYPE_CHECKING:  # The launcher imports this module too, and must not load DeepSpeed.
    from zlaunch.zero.engine import Engine

GIF_PIXELS = 320  # the longest side of a video in TensorBoard
PROJECT = "zlaunch"
CLOSING_SECONDS = 60
STOPPING_SECONDS = 5
RETRY_SECONDS = (5, 15, 60, 300)  # The last one repeats.

Place = tuple[int, int]  # how far a tracker has come: a step, and NUMBERS or SAMPLES
NUMBERS, SAMPLES = 0, 1
NOWHERE: Place = (-1, SAMPLES)

Ending = Literal["finished", "stopped", "failed"]


class Tracker(ABC):
    """One tracker. It is made on the main thread, since it imports; what may wait for a disk or server comes later."""

    module: ClassVar[str]
    can_forget: ClassVar[bool] = False  # whether it drops the steps past the checkpoint that a run resumes from

    def __init__(self, folder: Path, name: str, spec: dict[str, Any]) -> None:
        self._folder = folder
        self._name = name
        self._spec = spec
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
    module = "torch.utils.tensorboard"
    can_forget = True

    def start(self, known_as: str | None, first_step: int) -> str:
        self._start(self._tracking.TensorBoardTracker("", self._folder, purge_step=first_step))
        return self._name

    def config(self, step: int) -> None:
        # As text, since `store_init_configuration` adds an empty run to the board each time.
        self._tracker.log({"spec": _verbatim(yaml.safe_dump(self._spec, sort_keys=False))}, step=step)

    def samples(self, step: int, samples: Sequence[SavedSample]) -> None:
        import numpy as np
        from PIL import Image

        for number, sample in enumerate(samples):
            tag = f"samples/{number}"
            if isinstance(sample.result, Path):
                if sample.is_video:
                    self._log_gif(tag, Preview.of(sample.result, GIF_PIXELS), step)
                else:
                    pixels = np.asarray(Image.open(sample.result).convert("RGB"))
                    self._tracker.log_images({tag: pixels[None]}, step=step, dataformats="NHWC")
                self._tracker.log({f"{tag}/prompt": _verbatim(sample.prompt)}, step=step)
            else:
                self._tracker.log({tag: _verbatim(_exchange(sample))}, step=step)

    def _log_gif(self, tag: str, preview: Preview, step: int) -> None:
        """TensorBoard plays no other video, and torch's `add_video` needs moviepy to make one."""
        summary = importlib.import_module("tensorboard.compat.proto.summary_pb2").Summary
        width, height = preview.frames[0].size
        image = summary.Image(height=height, width=width, colorspace=3, encoded_image_string=preview.gif())
        self._tracker.writer.file_writer.add_summary(summary(value=[summary.Value(tag=tag, image=image)]), step)


class WandB(Tracker):
    module = "wandb"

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
    module = "mlflow"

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
        if not self._tracker.active_run.data.params:  # They can't change, and a resumed run's spec may.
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
        """Whether the run is still there. It may have been deleted, or MLFLOW_TRACKING_URI may name another store."""
        try:
            return self._library.get_run(run_id).info.lifecycle_stage == "active"
        except self._library.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise


class Trackio(Tracker):
    module = "trackio"

    def __init__(self, folder: Path, name: str, spec: dict[str, Any]) -> None:
        os.environ.setdefault("TRACKIO_DIR", str(folder))  # It is read on import.
        os.environ.pop("TRACKIO_SPACE_ID", None)  # To make a Space, it may ask for a login and store the token.
        super().__init__(folder, name, spec)

    def start(self, known_as: str | None, first_step: int) -> str:
        name = known_as or f"{self._name}-{uuid4().hex[:6]}"  # Its runs go by name.
        self._start(self._tracking.TrackioTracker(PROJECT, name=name, resume="allow", config=self._spec, embed=False))
        return name

    def config(self, step: int) -> None:
        """The spec was sent by `start`."""

    def samples(self, step: int, samples: Sequence[SavedSample]) -> None:
        self._tracker.log(_as_media(self._library, samples), step=step)


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WandB, "mlflow": MLflow, "trackio": Trackio}


def check_installed(names: Iterable[str]) -> None:
    """Refuses missing trackers without importing any. A mere folder, as wandb leaves behind, has no origin."""
    if missing := [name for name in dict.fromkeys(names) if not getattr(find_spec(name), "origin", None)]:
        raise UsageError(
            f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not installed. "
            f"Run: {install_command(*missing)}",
            "report_to",
        )


def _as_media(library: Any, samples: Sequence[SavedSample]) -> dict[str, Any]:
    """The samples as objects of wandb or trackio, which have the same classes."""

    def media(sample: SavedSample) -> Any:
        if isinstance(sample.result, str):
            return library.Table(columns=["prompt", "answer"], data=[[sample.prompt, sample.result]])
        if sample.is_video:
            return library.Video(str(sample.result), caption=sample.prompt, format="mp4")
        return library.Image(str(sample.result), caption=sample.prompt)

    return {f"samples/{number}": media(sample) for number, sample in enumerate(samples)}


def _exchange(sample: SavedSample) -> str:
    return f"> {sample.prompt}" + (f"\n\n{sample.result}" if isinstance(sample.result, str) else "")


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, and this is a block of code."""
    return textwrap.indent(text, "    ")


class Tracking:
    """Feeds all of a run's trackers. Every rank makes one; rank 0 alone sends.

    Only `close` is sure to flush, since ranks leave by `os._exit`.
    """

    def __init__(self, engine: "Engine", run: RunFolder, spec: Spec, start: int, records: RunRecords) -> None:
        self._engine = engine
        self._records = records
        self._is_wanted = bool(spec.report_to)
        self._threads: list[_TrackerThread] = []
        for name in dict.fromkeys(spec.report_to if records.writes else ()):
            try:
                self._threads.append(_TrackerThread(name, run, spec, start, records))
            except Exception as error:
                _report(f"{name} can't be loaded, and the run continues without it", error, run, records)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        threads, self._threads = self._threads, []
        seconds = STOPPING_SECONDS if error else CLOSING_SECONDS
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.end("stopped" if isinstance(error, Stopped) else "failed" if error else "finished")
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                with suppress(OSError):
                    self._records.note(
                        f"{thread.name} did not finish in {seconds} seconds, and may lack some steps. "
                        "metrics.jsonl has them all."
                    )
        # All ranks stop together, and the first to leave ends the rest.
        if self._is_wanted and isinstance(error, Stopped):
            with suppress(RuntimeError):
                self._engine.agree(0)

    def close_after_the_main_thread(self) -> None:
        """Closes when a script ends, as it has no last call to make. An exit handler would follow the trackers' own."""

        def wait() -> None:
            threading.main_thread().join()
            self.close()

        if self._threads:
            threading.Thread(target=wait).start()


class _Entry(NamedTuple):
    place: Place
    send: Callable[[], None]
    is_metrics: bool = False


class _TrackerThread(threading.Thread):
    """Notes how far its tracker has come, so that a retry or a resumed run sends what is missing, and nothing twice."""

    def __init__(self, name: str, run: RunFolder, spec: Spec, start: int, records: RunRecords) -> None:
        super().__init__(name=name, daemon=True)
        self._run = run
        self._records = records
        self._resumed_from = start
        self._bookmark = run.bookmark(name)
        self._tracker: Tracker = TRACKERS[name](self._bookmark.parent, run.path.resolve().name, spec.as_written())
        self._metrics = MetricsReader(run.metrics)
        self._last_read = 0  # the step
        self._unsent: deque[_Entry] = deque()
        self._known_as = ""  # until the tracker has started
        self._failures = 0  # since it last took anything
        self._reported: set[str] = set()
        self._ending: Ending = "finished"
        self._has_ended = threading.Event()
        self._has_news = records.subscribe()
        self.start()

    def end(self, ending: Ending) -> None:
        self._ending = ending
        self._has_ended.set()
        self._has_news.set()

    def run(self) -> None:
        while not self._has_ended.is_set():
            self._has_news.clear()
            try:
                self._catch_up(is_last=False)
            except Exception as error:
                self._report_once("failed, and will be tried again while the run goes on", error)
                self._has_ended.wait(RETRY_SECONDS[min(self._failures, len(RETRY_SECONDS) - 1)])
                self._failures += 1
            else:
                if not self._has_ended.is_set():
                    self._has_news.wait()
        self._close()

    def _close(self) -> None:
        try:
            try:
                self._catch_up(is_last=True)
            finally:
                if self._known_as:
                    self._tracker.finish(self._ending)
        except Exception as error:
            self._report_once("still fails at the end, and lacks some of the run; metrics.jsonl has every step", error)

    def _catch_up(self, is_last: bool) -> None:
        if not self._known_as:
            self._begin()
        self._read()
        while self._unsent:
            self._send_next(is_last)
            self._read()
        if is_last:
            self._add_samples(self._last_read)
            while self._unsent:
                self._send_next(is_last)

    def _begin(self) -> None:
        known_as = None
        self._reached = NOWHERE
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._bookmark.read_bytes())
            known_as, step, part = stored["id"], stored["step"], stored["part"]
            self._reached = (step, part)
        if self._tracker.can_forget:
            self._reached = min(self._reached, (self._resumed_from, SAMPLES))
        self._bookmark.parent.mkdir(parents=True, exist_ok=True)
        self._known_as = self._tracker.start(known_as, self._reached[0] + 1)
        if self._known_as != known_as and not self._tracker.can_forget:  # A new run gets every step.
            self._reached = NOWHERE
        config = partial(self._tracker.config, self._reached[0] + 1)
        self._unsent.append(_Entry(self._reached, config))
        self._reach(self._reached)

    def _read(self) -> None:
        """Reads on to the next metrics to send. A step's samples are all there only once the next step has its line."""
        lines = self._metrics.new_lines()
        while not any(entry.is_metrics for entry in self._unsent) and (line := next(lines, None)):
            self._add_samples(self._last_read)
            self._last_read, numbers = line
            self._add_numbers(self._last_read, numbers)

    def _add_numbers(self, step: int, numbers: Numbers) -> None:
        if self._reached < (step, NUMBERS):
            send = partial(self._tracker.numbers, step, {name: float(value) for name, value in numbers.items()})
            self._unsent.append(_Entry((step, NUMBERS), send, is_metrics=True))

    def _add_samples(self, step: int) -> None:
        if not step and (loss := self._records.eval_loss_before) is not None:
            self._add_numbers(0, {"eval_loss": loss})
        if self._reached < (step, SAMPLES) and (samples := list(samples_at(self._run, step))):
            self._unsent.append(_Entry((step, SAMPLES), partial(self._tracker.samples, step, samples)))

    def _send_next(self, is_last: bool) -> None:
        """The spec and samples get one retry. They are then skipped if the next metrics show the tracker to be up."""
        try:
            self._unsent[0].send()
        except Exception as error:
            metrics = next((entry for entry in self._unsent if entry.is_metrics), None)
            if not metrics or metrics is self._unsent[0] or not (self._failures or is_last):
                raise
            metrics.send()
            while self._unsent[0] is not metrics:
                self._unsent.popleft()
            self._report_once("takes the metrics, but not the spec or some samples", error)
        self._failures = 0
        self._reach(self._unsent.popleft().place)

    def _reach(self, place: Place) -> None:
        self._reached = place
        write_json(self._bookmark, {"id": self._known_as, "step": place[0], "part": place[1]})

    def _report_once(self, what: str, error: Exception) -> None:
        if what not in self._reported:
            self._reported.add(what)
            _report(f"{self.name} {what}", error, self._run, self._records)


def _report(what: str, error: Exception, run: RunFolder, records: RunRecords) -> None:
    with suppress(OSError):
        cause = f"{type(error).__name__}: {in_one_line(error)}".rstrip(". ")
        records.note(f"{what} ({cause}). See {run.rank_log(0)}.")
        traceback.print_exception(error)
