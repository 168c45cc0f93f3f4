"""This has moved to text/rows.py."""

from zlaunch.data.text.rows import BadRow  # noqa: F401
