from zlaunch.commands import STARTERS, app  # noqa: F401
