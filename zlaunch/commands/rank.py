"""`python -m zlaunch.commands.rank`: what the launcher starts on each rank of `zlaunch train`."""

import os

from zlaunch.commands.imports import uncollected
from zlaunch.launch.worker import serve
from zlaunch.run_folder import RunFolder


def main(run: RunFolder) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # the launcher has fetched everything
    with uncollected():
        from zlaunch.commands.train_rank import train_rank  # slow to import, so only once `serve` guards this process

    train_rank(run)


if __name__ == "__main__":
    serve(main)
