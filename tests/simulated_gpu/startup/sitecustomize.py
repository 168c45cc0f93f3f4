"""Python runs this at start-up where this folder is on PYTHONPATH, so every process of a job has the GPUs."""

import os

if os.environ.get("SIMULATED_GPUS"):
    from tests.simulated_gpu import install

    install()
