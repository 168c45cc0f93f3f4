"""What the editing families share: reference pictures, which the denoiser reads as further tokens."""

from typing import Any

from PIL.Image import Image

from zlaunch.compat.huggingface import keeping_picture_sizes
from zlaunch.data.images.catalog import shape_problem
from zlaunch.data.images.decode import bucket_sizes, nearest
from zlaunch.data.images.options import side_of
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import AlignedView, Controls, View
from zlaunch.tasks.diffusion.family import Family

MOST_REFERENCES = 10  # of a family that takes several. Each has about as many tokens as the image.


class TakesReferences(Family):
    """A family whose controls are references. It sets `control_rule`, and its `predict` reads their latents."""

    def __init__(self, base: PipelineFolder, spec: Spec) -> None:
        prompts = [entry for entry in spec.eval.prompts if not isinstance(entry, str)]
        self._has_pictures = spec.data.has_controls or any(entry.image for entry in prompts)
        super().__init__(base, spec)

    def controls(self, view: View) -> Controls:
        references = self.references(view)
        are_seen = any(encoder.sees_pictures for encoder in self.encoders.values())
        return Controls(encoded=references, seen=references if are_seen else ())

    def references(self, view: View) -> list[View]:
        """One of the image's shape lies over it, token on token. Another keeps its shape, at about the same area."""
        return [
            self._in_own_shape(one) if shape_problem(one.image.size, view.image.size) else one
            for one in AlignedView.of(view)
        ]

    def input_arguments(self, view: View) -> dict[str, Any]:
        pictures = [reference.picture() for reference in self.references(view)]
        return {"image": pictures if self.control_rule.most > 1 else pictures[0]} if pictures else {}

    def run_pipeline(self, pipeline: Any, arguments: dict[str, Any]) -> Any:
        """The references keep the sizes that they would train at."""
        with keeping_picture_sizes(pipeline, [picture.size for picture in pictures_in(arguments)]):
            return super().run_pipeline(pipeline, arguments)

    @property
    def whole_parts(self) -> list[str]:
        return super().whole_parts if self._has_pictures else []

    def _in_own_shape(self, aligned: View) -> View:
        sizes = [aligned.size, *bucket_sizes(side_of(aligned.size, self.multiple), self.multiple)]
        return View(aligned.image, sizes[nearest(aligned.image.size, sizes)], aligned.is_flipped)


def pictures_in(arguments: dict[str, Any]) -> list[Image]:
    """The references among a stock pipeline's arguments."""
    pictures = arguments.get("image", [])
    return pictures if isinstance(pictures, list) else [pictures]
