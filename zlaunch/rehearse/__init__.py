"""A job in miniature: its architecture shrunk, a few of its rows, and its settings cut to three steps on CPU ranks."""
