"""torch's store, in which the ranks meet."""

from torch.distributed import TCPStore

from zlaunch.launch.nodes import Address


def open_store(host: str) -> TCPStore:
    """Opens it on that address alone, where torch would take every interface. This process's agent then shares it."""
    listener = Address(host, 0).listen()
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
