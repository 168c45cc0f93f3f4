"""Runs the core tests in fresh environments: `make test-versions`, or `python tests/versions/run.py oldest`.

Each environment first gets some packages, as a user's machine has them. `pip install .` must leave those alone.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
EXTRAS = ["lion", "prodigy", "quantize", "tensorboard", "video"]  # The others need a GPU, a network or a newer Pillow.
TOOLS = ["hypothesis", "jsonschema", "pytest", "pytest-timeout"]
CORE_TESTS = Path(__file__).with_name("core.txt")


def lower_bounds():
    """A pin for each requirement of zlaunch and of the tested extras, by name."""
    extras = [requirement for extra in EXTRAS for requirement in PROJECT["optional-dependencies"][extra]]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", requirement) for requirement in PROJECT["dependencies"] + extras)
    return {bound[1]: f"{bound[1]}=={bound[2]}" for bound in bounds if bound}


OLDEST = lower_bounds()
PREINSTALLED = {
    "oldest": list(OLDEST.values()),
    "rented": [OLDEST["torch"], OLDEST["numpy"], OLDEST["pillow"]],  # an older image, and pip's choice of the rest
    "newest": ["torch"],
}


def run(*command, **options):
    # A PYTHONPATH would put other packages before the environment's own.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, check=True, cwd=REPOSITORY, env=variables, **options)


def versions(python):
    listed = run(python, "-m", "pip", "list", "--format=json", stdout=subprocess.PIPE).stdout
    return {package["name"].lower().replace("_", "-"): package["version"] for package in json.loads(listed)}


def build(folder, preinstalled):
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "venv", "--clear", folder)
    run(python, "-m", "pip", "install", "--quiet", "uv")  # it links torch's gigabytes from its cache
    run(python, "-m", "uv", "pip", "install", "--quiet", "--python", python, *preinstalled)
    before = versions(python)
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", f".[{','.join(EXTRAS)}]", *TOOLS)
    after = versions(python)
    print(", ".join(f"{name} {after[name]}" for name in OLDEST), flush=True)
    if replaced := [name for name in OLDEST if name in before and after[name] != before[name]]:
        sys.exit(f"pip replaced {', '.join(f'{name} {before[name]}' for name in replaced)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PREINSTALLED)}; all by default")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the environments here, and keep them")
    parser.add_argument("--no-tests", action="store_true", help="only build the environments")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PREINSTALLED):
        parser.error(f"there is no environment {', '.join(sorted(unknown))}")
    for name in arguments.names or PREINSTALLED:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="zlaunch-versions-") as scratch:
            folder = (arguments.keep or Path(scratch)).resolve() / name
            build(folder, PREINSTALLED[name])
            if not arguments.no_tests:
                run(folder / "bin" / "python", "-m", "pytest", "--quiet", f"@{CORE_TESTS}")


if __name__ == "__main__":
    main()
