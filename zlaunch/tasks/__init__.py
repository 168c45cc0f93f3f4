"""The tasks. base.py has their interface, each modality has a package, and registry.py has a row for each task."""

import pkgutil

from zlaunch.spec import Spec
from zlaunch.tasks.base import Task


def task_class(spec: Spec) -> type[Task]:
    """Imports the spec's task only now, so that a job does not wait for another task's libraries."""
    return pkgutil.resolve_name(spec.task_row.code)
