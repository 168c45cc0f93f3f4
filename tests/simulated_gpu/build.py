"""Compiles device.cpp against the installed torch, once for each version of the two."""

import hashlib
import os
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(util.find_spec("torch").origin).parent
IS_CPU_BUILD = not (TORCH / "lib/libtorch_cuda.so").exists()


def built():
    """The path of the library. It lies in the environment whose torch it links to."""
    key = hashlib.sha256(SOURCE.read_bytes() + metadata.version("torch").encode()).hexdigest()[:16]
    library = Path(sys.prefix, "simulated-gpu", f"{key}.so")
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        includes = [f"-I{TORCH}/include", f"-I{TORCH}/include/torch/csrc/api/include"]
        links = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-w", *includes, SOURCE, "-o", draft, *links]
        subprocess.run(command, check=True)
        draft.replace(library)
    return library
