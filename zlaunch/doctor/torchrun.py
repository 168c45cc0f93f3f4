"""torchrun for a peer's ranks, with a store that only this machine can reach."""

import sys

from torch.distributed.run import main

from zlaunch.launch.store import open_store

if __name__ == "__main__":
    store = open_store("127.0.0.1")
    main([f"--master-addr={store.host}", f"--master-port={store.port}", *sys.argv[1:]])
