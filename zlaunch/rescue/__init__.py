"""Says what any saved model or checkpoint is, and makes a loadable one of it. One process, no GPU, inputs untouched."""
