"""Which of a model's trained weights suit Muon, and which suit 8-bit moments. Ask while their shapes are whole."""

from collections.abc import Iterator

from torch import nn

from zlaunch.models.component import trainable

HEADS = {"lm_head", "head", "score", "classifier", "classification_head"}
LEAST_LARGE = 4096  # elements, as in bitsandbytes


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The layers' weight matrices, except for embeddings and heads. Fused experts are a stack of such matrices.

    Two dimensions alone make none: experts' biases have two, as do Mamba's `A_log` and a DiT's `scale_shift_table`.
    """
    matrices = {
        parameter
        for name, parameter in trainable(model).items()
        if (parameter.ndim == 2 and name.endswith("weight")) or (parameter.ndim == 3 and "experts" in name.split("."))
        if min(parameter.shape[-2:]) > 1
    }
    return matrices and matrices - set(_embeddings(model)) - set(_heads(model))


def large_tensors(model: nn.Module) -> set[nn.Parameter]:
    """As in transformers' Trainer, embeddings are left out: 8 bits would round a rare token's variance to zero."""
    large = {parameter for parameter in trainable(model).values() if parameter.numel() >= LEAST_LARGE}
    return large - set(_embeddings(model))


ROLES = {"hidden_matrices": hidden_matrices, "large_tensors": large_tensors}


def _embeddings(model: nn.Module) -> Iterator[nn.Parameter]:
    """An embedding's adapter counts too, and so does a bare table such as `pos_embed`."""
    for module in model.modules():
        if isinstance(getattr(module, "base_layer", module), nn.Embedding | nn.EmbeddingBag):
            yield from module.parameters()
        yield from (parameter for name, parameter in module.named_parameters(recurse=False) if "embed" in name)


def _heads(model: nn.Module) -> Iterator[nn.Parameter]:
    for name, module in model.named_modules(remove_duplicate=False):
        if name.rpartition(".")[2] in HEADS:
            yield from module.parameters()
    if (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
        yield from head.parameters()
