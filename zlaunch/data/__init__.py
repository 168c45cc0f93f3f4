"""Files to examples to deterministic global batches. Nothing here knows of DeepSpeed."""
