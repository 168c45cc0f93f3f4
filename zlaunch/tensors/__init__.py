"""Streams of named tensors, and the files that hold them. Nothing here knows of a model or a process group."""
