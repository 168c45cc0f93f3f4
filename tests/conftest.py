import functools
import gc
import os
import tempfile

import pytest
from hypothesis import settings

# Before datasets and transformers read them: tests neither use nor fill the user's caches.
_CACHES = tempfile.TemporaryDirectory(prefix="zlaunch-tests-")
os.environ["HF_DATASETS_CACHE"] = f"{_CACHES.name}/datasets"
os.environ["HF_MODULES_CACHE"] = f"{_CACHES.name}/modules"
os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--all-architectures", action="store_true", help="train every causal LM that transformers has")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # the launcher collects before each job, and would walk through all of torch


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support import tiny

    return tiny.save_model(tmp_path_factory.mktemp("llama"), shard_size="30kB")


@pytest.fixture(scope="session")
def tied_llama(tmp_path_factory):
    from tests.support import tiny

    return tiny.save_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def rows():
    from tests.support import tiny

    return tiny.rows(7)


@pytest.fixture(scope="session")
def data(tmp_path_factory, rows):
    from tests.support import tiny

    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture(scope="session")
def pipeline_of(tmp_path_factory):
    """The folder of a family's tiny pipeline."""
    from tests.support import pipelines

    return functools.cache(lambda family: pipelines.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    from tests.support import pipelines

    folder = tmp_path_factory.mktemp("pictures")
    pipelines.save_pictures(folder, [(16, 16)] * 5)
    return folder
