"""A task as the launcher builds and checks it, with no plan and no run folder."""

from zlaunch.progress import Progress
from zlaunch.rescue.export import with_plain_adapter
from zlaunch.spec import SpecFile
from zlaunch.tasks import task_class


class _Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += f"{text}\n"


def checked_task(path, *overrides):
    """Returns the task and its notes."""
    spec, notes = SpecFile(path, ["train.precision=fp32", *overrides]).spec.with_defaults(), _Notes()
    task = task_class(spec)(spec, task_class(spec).prepare(with_plain_adapter(spec, notes), notes), notes)
    task.check()
    return task, notes.text
