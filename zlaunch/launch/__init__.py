"""Runs in the launcher: it starts the ranks with torch's elastic agent, watches them, and explains a failure."""
