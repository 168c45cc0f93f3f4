"""Streams of named tensors: where they come from, one writer and one verifier. Nothing here needs a process group."""
