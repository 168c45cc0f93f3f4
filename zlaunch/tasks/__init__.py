"""What is trained: the models, the examples, the loss and the result. A task knows nothing of ranks or DeepSpeed."""

import pkgutil

from zlaunch.tasks.base import Task

_TASKS = {
    "sft": "zlaunch.tasks.language.sft:Sft",
    "dpo": "zlaunch.tasks.language.dpo:Dpo",
    "diffusion": "zlaunch.tasks.diffusion.task:Diffusion",
}


def task_class(name: str) -> type[Task]:
    """Imported only now, so that a job does not wait for another task's libraries."""
    if name in _TASKS:
        return pkgutil.resolve_name(_TASKS[name])
    from zlaunch.tasks.custom.task import task_in_file

    return task_in_file(*name.rsplit(":", 1))
