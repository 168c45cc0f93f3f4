"""Other libraries' private names: each exists, and is used only in the places that are checked."""

import ast
import pkgutil
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

import zlaunch
from zlaunch.compat import patch
from zlaunch.compat.pytorch import checkpoint_offset, varlen_attention
from zlaunch.compat.versions import PRIVATE_NAMES, has_pinned_memory_limits, install_command, library_of, missing_names

PACKAGE = Path(zlaunch.__file__).parent
FENCED = (PACKAGE / "compat", PACKAGE / "zero" / "internals")
TREES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
LIBRARIES = sorted(set(map(library_of, PRIVATE_NAMES)))
DOCUMENTED = {"_asdict", "_current_frames", "_exit", "_fields", "_replace"}  # Python's own, despite the underscore
BY_NAME = {"delattr", "getattr", "hasattr", "patch", "setattr", "wrap"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def used_names(tree):
    """The attributes, keywords and imports in a file, but for the attributes of `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                yield name
            case ast.Call(func=ast.Name(id=function), args=[_, ast.Constant(value=str(name)), *_]) if (
                function in BY_NAME
            ):
                yield name
            case ast.Subscript(value=ast.Call(func=ast.Name(id="vars")), slice=ast.Constant(value=str(name))):
                yield name
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                yield from name.split(".")


def defined_names(tree):
    """The methods that a file defines, and the attributes that it gives to `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def foreign_private_names(tree):
    return set(filter(is_private, used_names(tree))) - set(defined_names(tree)) - DOCUMENTED


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_private_name_exists(library):
    assert missing_names(library) == []


def test_a_name_that_is_gone_is_found(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    monkeypatch.setitem(PRIVATE_NAMES, "torch.no_such_module:", "_name")
    monkeypatch.setitem(PRIVATE_NAMES, f"{LocalElasticAgent.__module__}:LocalElasticAgent", "_pcontext _context")

    assert [name.rpartition(".")[2] for name in missing_names("torch")] == [
        "_current_graph_task_id",
        "_context",
        "_name",
    ]


def test_private_names_are_used_only_in_compat_and_are_all_listed():
    listed = set(re.findall(r"\w+", str(PRIVATE_NAMES)))
    stray = {
        str(path.relative_to(PACKAGE)): names
        for path, tree in TREES.items()
        if (names := foreign_private_names(tree) - (listed if path.parent in FENCED else set()))
    }
    assert stray == {}, "Use them through zlaunch/compat, and list them in its versions.py."


@pytest.mark.parametrize(
    "code",
    [
        "model.config._new = 1",
        "self.model._new()",
        "from library import _new",
        "from library._new import name",
        "getattr(model, '_new', None)",
        "vars(model)['_new']",
        "build(_new=1)",
    ],
)
def test_a_new_private_name_is_noticed(code):
    assert foreign_private_names(ast.parse(code)) == {"_new"}


def test_every_name_imported_from_a_library_exists():
    """Some are imported only inside a function, or only on a GPU."""
    imported = {
        (node.module, alias.name)
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and library_of(node.module or "") in (*LIBRARIES, "peft", "huggingface_hub")
        for alias in node.names
    }
    assert imported
    assert [(module, name) for module, name in imported if not hasattr(pkgutil.resolve_name(f"{module}:"), name)] == []


def test_patch_replaces_only_what_is_there():
    owner = SimpleNamespace(old=1)
    patch(owner, "old", 2)
    with pytest.raises(AttributeError, match=r"SimpleNamespace\.renamed"):
        patch(owner, "renamed", 3)
    assert vars(owner) == {"old": 2}


def test_an_install_hint_names_the_packages_in_their_supported_versions():
    pip, install, liger, undeclared = shlex.split(install_command("liger-kernel", "wandb"))
    assert (pip, install, undeclared) == ("pip", "install", "wandb")
    assert Requirement(liger).name == "liger-kernel"
    assert "0.1" not in Requirement(liger).specifier


def test_the_checkpoint_offset_is_where_the_values_are(tmp_path):
    values = torch.arange(7, dtype=torch.uint8) + 100
    torch.save({"first": torch.zeros(5), "second": values}, tmp_path / "file.pt")
    start = checkpoint_offset(torch.load(tmp_path / "file.pt", map_location="meta", weights_only=True)["second"])
    assert list((tmp_path / "file.pt").read_bytes()[start : start + 7]) == values.tolist()


@pytest.mark.parametrize("window", [None, 7])
def test_this_torch_takes_the_arguments_of_variable_length_attention(window):
    """It checks only shapes, which need no GPU. tests/tasks/test_packing.py compares the values."""
    query, key, value = (
        torch.empty(36, heads, 16, device="meta", dtype=torch.bfloat16, requires_grad=True) for heads in (6, 2, 2)
    )
    bounds = torch.empty(4, device="meta", dtype=torch.int32)
    attended = varlen_attention(query, key, value, bounds, 23, 0.4, window)
    attended.sum().backward()
    assert attended.shape == query.shape
    assert key.grad.shape == key.shape


def test_the_pinned_memory_limits_are_known_where_the_allocator_has_them():
    allocator = (Path(torch.__file__).parent / "lib" / "libc10.so").read_bytes()
    for key in (b"pinned_max_round_threshold_mb", b"pinned_max_cached_size_mb"):
        assert (key in allocator) == has_pinned_memory_limits()
