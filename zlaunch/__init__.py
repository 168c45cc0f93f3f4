"""Fine-tune under DeepSpeed ZeRO-3 from one YAML spec, and end with a model that loads."""

__version__ = "0.1.0"
