"""Starts the ranks with torch's elastic launcher, watches them, stops them and explains a death."""
