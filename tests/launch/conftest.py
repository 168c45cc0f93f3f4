import itertools

import pytest

from tests.support.launchers import Launcher, free_port


@pytest.fixture
def launch(tmp_path):
    """Starts a command. Whatever is left of it is killed after the test."""
    started, numbers = [], itertools.count()

    def launch(*arguments, **options):
        started.append(Launcher(tmp_path / f"launcher-{next(numbers)}", *arguments, **options))
        return started[-1]

    yield launch
    for launcher in started:
        launcher.kill()


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def node(launch, address):
    """Starts `zlaunch train` as one of several nodes."""

    def node(number, spec, *overrides, of=2, **options):
        place = (f"launch.nodes={of}", f"launch.node_rank={number}", f"launch.address={address}")
        return launch("train", spec, *place, *overrides, **options)

    return node
