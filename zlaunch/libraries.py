"""The libraries that zlaunch needs, and whether the installed versions are ones that it supports."""

from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

from zlaunch.errors import ZlaunchError


@dataclass(frozen=True)
class Library:
    requirement: Requirement
    version: str | None

    @property
    def is_supported(self) -> bool:
        return self.version is not None and self.requirement.specifier.contains(self.version, prereleases=True)


def libraries() -> list[Library]:
    """As the installed package declares them, without those of its extras."""
    requirements = map(Requirement, metadata.requires("zlaunch") or ())
    return [Library(one, _version(one.name)) for one in requirements if not one.marker]


def check_versions() -> None:
    if wrong := [library.requirement.name for library in libraries() if library.version is None]:
        raise ZlaunchError(f"{', '.join(wrong)} is not installed.")


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
