"""Fine-tuning of text-to-image pipelines."""
