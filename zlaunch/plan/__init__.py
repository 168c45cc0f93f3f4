"""Spec, shapes, data statistics and hardware to a `Plan`. Nothing here has side effects."""
