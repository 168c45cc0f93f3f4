"""The part of a cache key that stands for zlaunch's source, and the eviction of entries that other code made."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import grimp
import pytest

import zlaunch
from zlaunch import cache
from zlaunch.cache import cache_entry, code_digest, digest_of, file_digest
from zlaunch.data.text.cache import TOKENIZING_CODE
from zlaunch.tasks.diffusion.cache import ENCODING_CODE

PACKAGE = Path(zlaunch.__file__).parent
OURS, THEIRS = digest_of("our code"), digest_of("other code")


def covered(*modules):
    files = (file.relative_to(PACKAGE.parent).with_suffix("") for file in cache._source_files(modules))
    return {".".join(file.parts).removesuffix(".__init__") for file in files}


def test_a_module_that_has_moved_is_an_error():
    with pytest.raises(ModuleNotFoundError, match=r"zlaunch\.data\.gone"):
        code_digest("zlaunch.data.sources", "zlaunch.data.gone")


@pytest.mark.parametrize("modules", [[TOKENIZING_CODE], ENCODING_CODE], ids=["tokens", "latents"])
def test_a_key_covers_every_import_that_a_parser_finds(modules):
    graph = grimp.build_graph("zlaunch", cache_dir=None)
    assert covered(*modules) >= {*modules}.union(*map(graph.find_upstream_modules, modules))


def test_the_keys_cover_what_decides_the_cached_values():
    tokens = "data.readers.tables data.sources data.text.template data.images.decode tasks.language.tokenizer"
    latents = "data.images.decode tasks.diffusion.encoders tasks.diffusion.families.flux models.pipeline"

    assert covered(TOKENIZING_CODE) >= {f"zlaunch.{name}" for name in tokens.split()}
    assert covered(*ENCODING_CODE) >= {f"zlaunch.{name}" for name in latents.split()}


def test_an_edit_changes_the_digest_only_of_the_code_that_imports_the_file(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "zlaunch", ignore=shutil.ignore_patterns("__pycache__"))

    def digest_after_editing(name):
        with (copy / name).open("a") as file:
            file.write("# edited\n")
        program = "from zlaunch.cache import code_digest; print(code_digest('zlaunch.data.sources'), end='')"
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)

    assert digest_after_editing("training/loop.py") == code_digest("zlaunch.data.sources")
    assert digest_after_editing("data/readers/files.py") != code_digest("zlaunch.data.sources")


def unused_for(days, folder):
    folder.mkdir()
    (folder / "values").touch()
    for path in (folder / "values", folder):
        os.utime(path, (time.time() - days * 24 * 3600,) * 2)
    return folder


def test_only_entries_of_other_code_that_are_long_unused_are_evicted(tmp_path):
    unused_for(31, tmp_path / f"{THEIRS}-{digest_of(1)}")
    unused_for(31, tmp_path / digest_of("an entry of zlaunch 0.1"))
    kept = [unused_for(29, tmp_path / f"{THEIRS}-{digest_of(2)}"), unused_for(999, tmp_path / f"{OURS}-{digest_of(3)}")]
    for name in ("adapters", "pipelines", "class-images", "images", "catalogs", "repositories"):
        kept.append(unused_for(999, tmp_path / name))
    cache_entry(tmp_path, OURS, "key")

    assert sorted(tmp_path.iterdir()) == sorted(kept)
    assert all((folder / "values").exists() for folder in kept)


def test_an_old_entry_stays_while_another_install_uses_it(tmp_path):
    entry = unused_for(99, cache_entry(tmp_path, THEIRS, "key"))
    assert cache_entry(tmp_path, THEIRS, "key") == entry
    cache_entry(tmp_path, OURS, "key")

    assert entry.exists()


def test_an_old_entry_stays_while_a_running_job_reads_it(tmp_path):
    entry = unused_for(99, tmp_path / digest_of("an entry of zlaunch 0.1"))
    os.utime(entry / "values", (time.time(), 0))
    cache_entry(tmp_path, OURS, "key")

    assert entry.exists()


def test_a_files_digest_is_that_of_its_bytes_and_never_changes(tmp_path):
    (tmp_path / "file").write_bytes(content := b"zlaunch" * 100_000)
    assert file_digest(tmp_path / "file") == digest_of(content) == "cd24f0069f24a284303abbfbccc95109"
