"""The libraries that zlaunch needs, and whether it supports the versions that are installed."""

import os
import shlex
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from zlaunch.compat.names import missing_names
from zlaunch.errors import ZlaunchError

# zlaunch uses their private names, so another version could give a wrong result with no error.
RELIED_ON = {"accelerate", "deepspeed", "diffusers", "peft", "transformers"}
NEWEST_TESTED_TORCH = (2, 16)
ANY_VERSION = "ZLAUNCH_ANY_VERSION"


@dataclass(frozen=True)
class Library:
    requirement: Requirement
    version: str | None

    @property
    def is_in_range(self) -> bool:
        return self.version is not None and self.requirement.specifier.contains(self.version, prereleases=True)

    @cached_property
    def lacks(self) -> list[str]:
        """The private names that are gone from a torch newer than any tested. Other libraries have upper bounds."""
        if (
            self.requirement.name == "torch"
            and self.version
            and Version(self.version).release[:2] > NEWEST_TESTED_TORCH
        ):
            return missing_names("torch")
        return []

    @property
    def is_supported(self) -> bool:
        return self.is_in_range and not self.lacks

    @property
    def is_refused(self) -> bool:
        return self.version is None or (self.requirement.name in {"torch", *RELIED_ON} and not self.is_supported)

    def __str__(self) -> str:
        return f"{self.requirement.name} {self.version or '(not installed)'}"


def libraries() -> list[Library]:
    """As the installed package declares them, without those of its extras. A bare checkout declares none."""
    package = next(iter(metadata.distributions(name="zlaunch")), None)
    requirements = map(Requirement, (package and package.requires) or ())
    return [Library(one, _version(one.name)) for one in requirements if not one.marker]


def check_versions() -> None:
    refused = [library for library in libraries() if library.is_refused]
    if refused and os.environ.get(ANY_VERSION) != "1":
        raise ZlaunchError(f"{to_install(refused)}\nTo try them as they are, set {ANY_VERSION}=1.")


def to_install(wrong: list[Library]) -> str:
    """What is wrong, and the fix. An installed torch is kept out of the command, since its build must suit the GPU."""
    torch = [library for library in wrong if library.requirement.name == "torch" and library.version]
    lines = [_torch_problem(library) for library in torch]
    if others := [library for library in wrong if library not in torch]:
        command = shlex.join(["pip", "install", *(str(library.requirement) for library in others)])
        lines.append(f"This zlaunch does not support {', '.join(map(str, others))}. Run:\n    {command}")
    return "\n".join(lines)


def torchvision_command() -> str:
    """The command that installs torchvision. Unless torch is named too, pip replaces it to suit the newest one."""
    return f"pip install torchvision torch=={metadata.version('torch')}"


def _torch_problem(torch: Library) -> str:
    if torch.lacks:
        tested = ".".join(map(str, NEWEST_TESTED_TORCH))
        return (
            f"This zlaunch does not support {torch}, which no longer has {', '.join(torch.lacks)}. "
            f"Update zlaunch, or use torch {tested}."
        )
    return (
        f"This zlaunch does not support {torch}. It needs {torch.requirement}, for its variable-length attention. "
        "Install a build for your driver's CUDA version, from https://pytorch.org/get-started/locally/."
    )


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
