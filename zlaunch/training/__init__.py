"""The one loop, and its records. It uses only `Session`'s public methods, and has no branch per task."""
