"""Streams of named tensors, and the file formats that hold them. Nothing here knows of a model or a process group."""
