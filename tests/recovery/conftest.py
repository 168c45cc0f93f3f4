from tests.launch.conftest import address, node

__all__ = ["address", "node"]
