"""The one loop, and its records. It uses only `Engine`'s public methods, and has no branch per task."""
