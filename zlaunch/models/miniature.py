"""The sizes of a miniature: a model of the real class with random weights, which `zlaunch rehearse` trains."""

from typing import Any

Settings = dict[str, Any]  # of a config

HEADS = 2
HEAD_WIDTH = 16
WIDTH = HEADS * HEAD_WIDTH  # of a transformer, and of each text encoder but T5
T5_WIDTH = 2 * WIDTH  # SD3 pads both CLIPs' states to it.
BLOCKS = 2
CHANNELS = 16  # of a convolution
GROUPS = 4  # of a group norm

_DEPTHS = ("num_layers", "num_single_layers", "num_mmdit_layers", "num_single_dit_layers")
_ROPE_AXES = ("axes_dims_rope", "axes_dim_rope", "rope_axes_dim")


def small_transformer(real: Settings, **more: Any) -> Settings:
    """What shrinks a diffusers transformer: the keys that most of them share, and then `more`."""
    small = {"attention_head_dim": HEAD_WIDTH, "num_attention_heads": HEADS, "joint_attention_dim": WIDTH}
    small = {key: value for key, value in small.items() if key in real}
    small |= {key: min(real[key], BLOCKS) for key in _DEPTHS if key in real}
    return small | {key: rope_axes(real[key]) for key in _ROPE_AXES if key in real} | more


def rope_axes(real: list[int]) -> list[int]:
    """Shares a head's features out in pairs among RoPE's axes."""
    return [2 * pairs for pairs in sections(HEAD_WIDTH // 2, real)]


def sections(total: int, like: list[int]) -> list[int]:
    """Splits `total` into as many nearly equal parts as `like` has."""
    return [total // len(like) + (place < total % len(like)) for place in range(len(like))]
