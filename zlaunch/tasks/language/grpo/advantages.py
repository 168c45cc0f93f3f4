"""GRPO's arithmetic between the rewards and the loss: how much better each completion is than its group."""

import torch

EPSILON = 1e-4  # It is added to the standard deviation, as in TRL.


def advantages_of(totals: torch.Tensor, scale: str) -> torch.Tensor:
    """For totals of the shape groups x completions. One that is NaN counts in no mean, and has the advantage 0."""
    advantages = totals - totals.nanmean(1, keepdim=True)
    if scale != "none":
        advantages /= (spread(totals) if scale == "group" else spread(totals.flatten())) + EPSILON
    # The mean of equal rewards may differ from them by rounding.
    return advantages.nan_to_num(0).masked_fill(~has_signal(totals)[:, None], 0)


def has_signal(totals: torch.Tensor) -> torch.Tensor:
    """Whether each group has two different rewards."""
    return totals.nan_to_num(-torch.inf).amax(1) > totals.nan_to_num(torch.inf).amin(1)


def spread(values: torch.Tensor) -> torch.Tensor:
    """The sample standard deviation over the last axis, which is kept, without the NaNs. Of fewer than two, it is 0."""
    squares = (values - values.nanmean(-1, keepdim=True)).square().nansum(-1, keepdim=True)
    return (squares / ((~values.isnan()).sum(-1, keepdim=True) - 1).clamp(min=1)).sqrt()
