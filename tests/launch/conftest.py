import pytest

from tests.support.launchers import free_port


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
