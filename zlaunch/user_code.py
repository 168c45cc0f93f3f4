"""Imports a user's Python file."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def import_file(path: Path, prefix: str = "") -> ModuleType:
    """Imports the file once, as the module `prefix` + its stem. It may import its neighbours, as a script could."""
    path = path.resolve()
    name = prefix + path.stem
    while name in sys.modules and vars(sys.modules[name]).get("__file__") != str(path):  # The name is taken.
        name += "_"
    if name not in sys.modules:
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
