"""The user's own models, whether in a task or in a script with its own loop."""
