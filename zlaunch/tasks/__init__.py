"""What is trained: the models, the examples, the loss and the result. A task knows nothing of ranks or DeepSpeed."""

import pkgutil

from zlaunch.tasks.task import Task

_TASKS = {
    "sft": "zlaunch.tasks.sft:Sft",
    "dpo": "zlaunch.tasks.dpo:Dpo",
    "diffusion": "zlaunch.tasks.diffusion.task:Diffusion",
}


def task_class(name: str) -> type[Task]:
    """Imported only now, so that a job does not wait for another task's libraries."""
    return pkgutil.resolve_name(_TASKS[name])
