"""Adapters, for transformers and diffusers alike: their methods, and adding, reading and merging them."""
