"""This has moved to rows.py."""

from zlaunch.data.text.rows import IMAGE  # noqa: F401
