"""`pytest -p tests.simulated_gpu.plugin` runs the tests marked `gpu`, and no others, on two simulated GPUs."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.simulated_gpu import install
from tests.simulated_gpu.build import IS_CPU_BUILD
from tests.simulated_gpu.known_syncs import KNOWN_SYNCS

STARTUP = Path(__file__).with_name("startup")

# A worker of xdist has the GPUs from sitecustomize.py already.
if IS_CPU_BUILD and "tests.simulated_gpu.native" not in sys.modules:
    os.environ["SIMULATED_GPUS"] = "2"
    os.environ["DS_ACCELERATOR"] = "cuda"
    os.environ["PATH"] = f"{STARTUP}{os.pathsep}{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = f"{STARTUP}{os.pathsep}{STARTUP.parents[2]}"
    install()

_LOG = tempfile.NamedTemporaryFile("r", prefix="simulated-gpu-")  # noqa: SIM115 (it lasts as long as the process)
os.environ["SIMULATED_GPU_LOG"] = _LOG.name


def take_faults():
    """The races and the unknown host syncs of all processes since the last call."""
    entries = map(json.loads, _LOG.readlines())
    faults = [entry for entry in entries if entry["kind"] == "race" or entry["place"] not in KNOWN_SYNCS]
    return list({(fault["kind"], fault["what"], fault["place"]): fault for fault in faults}.values())


def pytest_configure():
    if not IS_CPU_BUILD:
        pytest.exit("The simulated GPU needs a CPU build of torch, so its tests did not run.", returncode=0)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.get_closest_marker("gpu")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        result = yield
    finally:
        faults = take_faults()
    if faults:
        titles = {"race": "A stream race", "sync": "A host sync inside a step"}
        lines = (f"{titles[one['kind']]} in {one['place']}: {one['what']}\n  {one['stack']}" for one in faults)
        pytest.fail("\n".join(lines), pytrace=False)
    return result
