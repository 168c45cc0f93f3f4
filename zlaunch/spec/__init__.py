"""YAML to a validated, frozen `Spec`. Nothing here imports torch."""

from zlaunch.spec.load import SpecFile
from zlaunch.spec.schema import Spec

__all__ = ["Spec", "SpecFile"]
