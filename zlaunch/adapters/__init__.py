"""Adapters: added to unloaded models, read from their files, and merged into their base."""
