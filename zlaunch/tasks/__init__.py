"""What is trained: the models, the examples, the loss and the result. A task knows nothing of ranks or DeepSpeed."""

from zlaunch.tasks.sft import Sft
from zlaunch.tasks.task import Task

TASKS: dict[str, type[Task]] = {"sft": Sft}
