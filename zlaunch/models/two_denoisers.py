"""Gives the weights that a spec names for Wan 2.2 to the right one of its two denoisers. Either would load in both."""

from collections.abc import Mapping

from zlaunch.errors import UsageError
from zlaunch.models.places import Place
from zlaunch.noise_levels import LOW_NOISE, NOISE_LEVEL_KEY, NOISE_LEVELS, denoiser_named_by, partner_of
from zlaunch.tensors.reader import file_fault, header_of


def denoisers_in(file: Place, given: Mapping[str, Place]) -> dict[str, Place]:
    """What `model.path` gives as a single file: one denoiser, and the other too if its file lies beside it.

    `given` is what `model.parts` has.
    """
    free = [part for part in NOISE_LEVELS if part not in given]
    part = _denoiser_of(file) or (free[0] if len(free) == 1 else None)
    if not part:
        raise UsageError(
            f"this pipeline has two denoisers, and nothing says which of them {file} is. Give the pipeline here, and "
            "the file as model.parts.transformer (high noise) or model.parts.transformer_2 (low noise)."
        )
    if part in given:
        raise UsageError(f"{file} is the {NOISE_LEVELS[part]} denoiser, and so is model.parts.{part}. Remove one.")
    partner = partner_of(file.path)
    return {one: file if one == part else Place.of_file(partner or file.path) for one in free if one == part or partner}


def check_denoisers(places: Mapping[str, Place]) -> None:
    """Refuses a part that says that it is the other denoiser, and one that is given for both."""
    for part, level in NOISE_LEVELS.items():
        if (meant := _denoiser_of(places[part])) and meant != part:
            raise UsageError(
                f"{places[part]} is a {NOISE_LEVELS[meant]} denoiser by its name or header, and the {part} is the "
                f"{level} one. Give it as model.parts.{meant}.",
                f"model.parts.{part}",
            )
    if len({places[part].path.resolve() for part in NOISE_LEVELS}) == 1:
        raise UsageError(
            f"{places[LOW_NOISE]} would be both denoisers. Give each its own weights.", f"model.parts.{LOW_NOISE}"
        )


def _denoiser_of(place: Place) -> str | None:
    path = place.path
    if path.suffix == ".safetensors" and path.is_file() and not file_fault(path):
        level = (header_of(path).get("__metadata__") or {}).get(NOISE_LEVEL_KEY)
        if marked := [part for part in NOISE_LEVELS if NOISE_LEVELS[part] == level]:
            return marked[0]
    if named := denoiser_named_by(path.name):
        return named
    folder = path.parent if place.is_file else path
    if folder.name in NOISE_LEVELS and (folder.parent / LOW_NOISE).is_dir():
        return folder.name
    return denoiser_named_by(folder.name, in_full=True)
