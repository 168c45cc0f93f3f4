"""Turns data files into examples, in batches that do not depend on the ranks. Nothing here knows of DeepSpeed."""
