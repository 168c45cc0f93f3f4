"""`python -m zlaunch.training.rank`: what the launcher starts on each rank of `zlaunch train`."""

import os

from zlaunch.host import freezing_gc
from zlaunch.run.folder import RunFolder
from zlaunch.training.worker import serve


def main(run: RunFolder) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # The launcher has fetched everything.
    with freezing_gc():
        from zlaunch.training.loop import train_rank  # slow to import, so only once `serve` guards this process

    train_rank(run)


if __name__ == "__main__":
    serve(main)
