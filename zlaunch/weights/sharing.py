"""Why the names of one tensor share it, which decides what the stock loader needs stored and what can be untied.

A class may declare a tie, which its config can turn off. Its code may also hold one module under two names, as
Phi-3.5-vision does its embedding, or give one parameter to two modules. The loader restores only the first two kinds.
"""

from collections.abc import Container, Sequence

from transformers import PreTrainedModel


class Sharing:
    def __init__(self, model: PreTrainedModel) -> None:
        self._declared: dict[str, str] = dict(model.all_tied_weights_keys)  # each follower, and whom it follows
        self._modules = dict(model.named_modules(remove_duplicate=False))

    def inseparable(self, name: str, aliases: Sequence[str]) -> list[str]:
        """Those of `aliases` that would still be `name` if the config declared no ties."""
        places = [self._place(alias) for alias in aliases]
        free = {alias for alias in aliases if alias in self._declared and places.count(self._place(alias)) == 1}
        return [name] if name in free else [alias for alias in aliases if alias not in free]

    def unrestored(self, aliases: Sequence[str], stored: Container[str]) -> list[str]:
        """The fewest of `aliases` to add to `stored`, for the loader to give a value to all."""
        filled, lacking = {self._origin(alias) for alias in aliases if alias in stored}, []
        for alias in sorted(aliases, key=lambda alias: alias in self._declared):
            if (origin := self._origin(alias)) not in filled:
                filled.add(origin)
                lacking.append(alias)
        return lacking

    def _origin(self, name: str) -> tuple[object, str]:
        return self._place(self._declared.get(name, name))

    def _place(self, name: str) -> tuple[object, str]:
        owner, _, attribute = name.rpartition(".")
        return self._modules.get(owner, owner), attribute
