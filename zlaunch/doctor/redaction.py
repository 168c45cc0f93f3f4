"""Takes what is private out of text that will be shared: paths, names, addresses and tokens."""

import getpass
import os
import re
import socket
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import zlaunch

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_SHORTEST_SECRET = 6
_START = r"(?:(?<![\w.>])|(?<=-[IL]))"  # of a path, which may follow a compiler's flag
# A path runs up to a quote, a bracket or a space, and over the spaces before a later slash.
_PART = r"""[^\s'"`<>()\[\],;:]"""
_REST_OF_PATH = rf"{_PART}*(?:(?: [^\s'\"`<>()\[\],;:/=]+){{1,3}}(?<![.])/{_PART}*)*"
_ADDRESSES = {
    r"\b[a-z][a-z0-9+.-]*://[^\s'\"]+": "<url>",
    r"[\w.+-]+@[\w-]+(?:\.[\w-]+)*": "<address>",
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)": "<address>",
    r"(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}|(?:[0-9a-f]{1,4}:)+(?::[0-9a-f]{1,4})*:)[0-9a-f]{1,4}(?![\w:])": "<address>",
    r"\b(?:GPU|MIG)-[0-9a-f][0-9a-f-]{6,}": "<gpu>",
    r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|AKIA)[A-Za-z0-9]{16}[\w-]*|(?<=Bearer )\S+": "<token>",
}


def redacted(text: str) -> str:
    """A path keeps only its part within a library, which a traceback needs."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<token>")
    for pattern, stand_in in _ADDRESSES.items():
        text = re.sub(pattern, stand_in, text)

    for folder, stand_in in ((Path(zlaunch.__file__).parent, "zlaunch/"), (sysconfig.get_path("stdlib"), "python/")):
        text = re.sub(rf"{re.escape(str(folder))}/(?!site-packages)", stand_in, text)
    text = re.sub(r"""(?<![\w.])/[^\n'"]*?/(?:site|dist)-packages/""", "", text)
    # These are matched whole first, since any character may stand in their names.
    for place in sorted(_own_folders(), key=len, reverse=True):
        text = re.sub(rf"{_START}{re.escape(place)}(?!\w){_REST_OF_PATH}", "<path>", text)
    text = re.sub(rf"{_START}(?!/dev/shm\b(?!/))(?:~|\.\.?)?/(?={_PART}){_REST_OF_PATH}", "<path>", text)

    host = socket.gethostname().partition(".")[0]
    if host:
        text = re.sub(rf"(?<![^\W_]){re.escape(host)}(?![^\W_])(?:\.[\w-]+)*", "<host>", text)
    for user in _user_names():
        text = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "<user>", text)
    return text


def _own_folders() -> set[str]:
    folders = {sys.prefix, tempfile.gettempdir(), *os.environ.values()}
    with suppress(OSError):  # it may have been deleted
        folders.add(str(Path.cwd()))
    return {folder.rstrip("/") for folder in folders if folder.startswith("/")} - {"", "/dev/shm"}


def _user_names() -> set[str]:
    names = {os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names - {""}
