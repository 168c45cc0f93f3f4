"""Takes off the attribute under which a training module holds its model, such as `model.` or `net.`.

Any word can be one, so only the model's own class can tell.
"""

from collections.abc import Collection

from zlaunch.errors import UsageError, some_of
from zlaunch.rescue.architecture import Architecture
from zlaunch.rescue.finding import Tensors
from zlaunch.rescue.keys import Rekeyed
from zlaunch.weights.saved_adapter import LORA_KEY, PEFT_PREFIX
from zlaunch.weights.tensors import Layout
from zlaunch.weights.training_state import NOT_THE_RESULT

DEEPEST_WRAPPER = 3


def unwrap_model(tensors: Tensors, architecture: Architecture) -> list[str]:
    """Gives the tensors the keys of this architecture, and moves the wrapper's own to `extras`. Returns notes."""
    layout = tensors.weights.layout
    fits = _better_prefixes(layout, architecture)
    trained = [prefix for prefix in fits if any(name.startswith(prefix) for name in tensors.trained)]
    if not (candidates := trained or [prefix for prefix in fits if not NOT_THE_RESULT.search(prefix)] or list(fits)):
        return []
    prefix = max(candidates, key=lambda prefix: (fits[prefix], -len(prefix)))
    apart = [other for other in fits if not other.startswith(prefix) and not prefix.startswith(other)]
    if twins := [other for other in apart if other in candidates and fits[other] == fits[prefix]]:
        raise UsageError(f"It holds several models ({some_of([prefix, *twins])}), and nothing says which is meant.")

    origins, other_models = tensors.weights.origins, [one for one in apart if 2 * fits[one][0] > fits[prefix][0]]
    inner = {key.removeprefix(prefix): origin for key, origin in origins.items() if key.startswith(prefix)}
    outer = {key: origin for key, origin in origins.items() if not key.startswith((prefix, *other_models))}
    # A wrapper may hold the model's head beside its body.
    unused = set(architecture.naming({key: layout[key] for key in outer}).unused) | inner.keys()
    tensors.weights = Rekeyed({key: origin for key, origin in outer.items() if key not in unused} | inner)
    extras = {key: origin for key, origin in outer.items() if key in unused}
    tensors.extras = Rekeyed(extras) if extras else None
    tensors.aliases = {name.removeprefix(prefix): key.removeprefix(prefix) for name, key in tensors.aliases.items()}
    others = f", and not the one under `{min(other_models, key=len)}`" if other_models else ""
    return [f"The model is the one under `{prefix}`{others}."]


def unwrap_adapter(tensors: Tensors, architecture: Architecture) -> None:
    """For a LoRA that was put into a model with no PeftModel around it, whose prefix would mark where that begins."""
    modules = {name for name, _ in architecture.module.named_modules()}
    names = {key.removeprefix(PEFT_PREFIX): origin for key, origin in tensors.weights.origins.items()}
    layers = {name[: found.start()] for name in names if (found := LORA_KEY.search(name))}
    for prefix in ("", *sorted(_prefixes(layers), key=len)):
        if all(layer.startswith(prefix) and layer.removeprefix(prefix) in modules for layer in layers):
            inner = {name.removeprefix(prefix): origin for name, origin in names.items() if name.startswith(prefix)}
            outer = {name: origin for name, origin in names.items() if not name.startswith(prefix)}
            if prefix:
                tensors.weights = Rekeyed({PEFT_PREFIX + name: origin for name, origin in inner.items()})
                tensors.extras = Rekeyed(outer) if outer else tensors.extras
            return


def _better_prefixes(layout: Layout, architecture: Architecture) -> dict[str, tuple[int, int]]:
    """Those without which the keys fit better: how many tensors then load, and how many have exactly their names."""
    names = architecture.module.state_dict().keys()
    if names & layout.keys() and not architecture.missing(layout):
        return {}

    def fit(prefix: str) -> tuple[int, int]:
        inner = {key.removeprefix(prefix): info for key, info in layout.items() if key.startswith(prefix)}
        return len(architecture.naming(inner).groups), len(names & inner.keys())

    as_it_is, fits = fit(""), {prefix: fit(prefix) for prefix in _prefixes(layout)}
    # transformers takes a doubled `model.` off as it loads, and servers do not. So then the exact names count too.
    body = f"{getattr(architecture.module, 'base_model_prefix', '')}."
    is_doubled = any(key.startswith(2 * body) for key in layout)
    return {prefix: own for prefix, own in fits.items() if own[0] > as_it_is[0] or (is_doubled and own > as_it_is)}


def _prefixes(names: Collection[str]) -> list[str]:
    starts = {tuple(name.split(".")[:-1][:depth]) for name in names for depth in range(1, DEEPEST_WRAPPER + 1)}
    return sorted(".".join(words) + "." for words in starts if words and all(map(str.isidentifier, words)))
