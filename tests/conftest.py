import functools
import gc
import itertools
import os
import tempfile

import pytest
from hypothesis import settings

# Before datasets and transformers read them: tests neither use nor fill the user's caches.
_CACHES = tempfile.TemporaryDirectory(prefix="zlaunch-tests-")
os.environ["HF_DATASETS_CACHE"] = f"{_CACHES.name}/datasets"
os.environ["HF_MODULES_CACHE"] = f"{_CACHES.name}/modules"
os.environ["HF_HUB_OFFLINE"] = "1"
# Other libraries import the trackers too, and nothing may leave the machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_META="true", WANDB_X_DISABLE_MACHINE_INFO="true")

SHORT_FILES = ("data", "spec")  # these folders run last, so that the workers end together

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="also run the cases that are marked `sweep`")
    parser.addoption("--all-architectures", action="store_true", help="train every causal LM that transformers has")


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep: a further case of a wide sweep, which runs only with --sweeps")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing torch makes a million objects that live for good
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweeps"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]
    items.sort(key=lambda item: item.path.parent.name in SHORT_FILES)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """The launcher collects before each job, and would walk through all that earlier tests imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    import torch

    torch.set_num_threads(1)  # idle threads spin, on cores that the ranks and the other worker need
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def launch(tmp_path):
    """Starts a command. Whatever is left of it is killed after the test."""
    from tests.support.launchers import Launcher

    started, numbers = [], itertools.count()

    def launch(*arguments, **options):
        started.append(Launcher(tmp_path / f"launcher-{next(numbers)}", *arguments, **options))
        return started[-1]

    yield launch
    for launcher in started:
        launcher.kill()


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
    from tests.support import pipelines, video_families, wan

    @functools.cache
    def pipeline_of(family):
        maker = next((one for one in (wan, video_families) if family in one.KINDS), pipelines)
        return maker.save(tmp_path_factory.mktemp(family), family)

    return pipeline_of


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    from tests.support import pipelines

    folder = tmp_path_factory.mktemp("images")
    pipelines.save_images(folder, [(16, 16)] * 5)
    return folder
