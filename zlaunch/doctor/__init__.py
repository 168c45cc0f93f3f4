"""Examines this machine. Each check gives a `Finding`."""
