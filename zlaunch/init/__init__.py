"""A first spec with its sample data, new or converted from another tool's config. Nothing here imports torch."""
