"""Custom code: the user's models, whether in a `CustomTask` or in a script with its own loop."""
