"""The libraries that zlaunch needs, and whether it supports the versions that are installed."""

import os
import shlex
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

from zlaunch.errors import ZlaunchError

# zlaunch uses their private names, so another version could give a wrong result with no error.
RELIED_ON = {"accelerate", "deepspeed", "diffusers", "peft", "transformers"}
ANY_VERSION = "ZLAUNCH_ANY_VERSION"


@dataclass(frozen=True)
class Library:
    requirement: Requirement
    version: str | None

    @property
    def is_supported(self) -> bool:
        return self.version is not None and self.requirement.specifier.contains(self.version, prereleases=True)

    @property
    def is_refused(self) -> bool:
        return self.version is None or (self.requirement.name in RELIED_ON and not self.is_supported)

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
    command = shlex.join(["pip", "install", *(str(library.requirement) for library in wrong)])
    return f"This zlaunch does not support {', '.join(map(str, wrong))}. Run:\n    {command}"


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
