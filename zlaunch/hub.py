"""Says in one message why the Hugging Face Hub did not give a model or a dataset."""

import errno
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from zlaunch.errors import UsageError

_RepoType = Literal["model", "dataset"]

LOG_IN = "set HF_TOKEN or run `hf auth login`"


def connection_error(name: str, kind: _RepoType) -> Exception | None:
    """The error that keeps the hub from being reached, if there is one. The hub is asked only once.

    The libraries would retry for half a minute, or wait for ever, before they look in their cache. Every use of the
    hub begins here, so this also gives the later requests a timeout.
    """
    limit_waiting()
    try:
        hub.repo_info(name, repo_type=kind)
    except Exception as error:
        return error if _is_network_error(error) else None
    return None


def limit_waiting() -> None:
    hooks = hub.get_session().event_hooks["request"]
    if _add_timeout not in hooks:
        hooks.append(_add_timeout)


def _add_timeout(request: Any) -> None:
    """Many requests have no timeout, such as those that list a repository, and would wait for ever on a stalled hub.

    A hub that has been reached gets longer to answer, since it may only be busy.
    """
    to_connect = hub.constants.HF_HUB_ETAG_TIMEOUT
    given = {phase: seconds for phase, seconds in request.extensions.get("timeout", {}).items() if seconds is not None}
    request.extensions["timeout"] = {"connect": to_connect, "read": 6 * to_connect} | given


def access_error(name: str, kind: _RepoType) -> Exception | None:
    """The error with which the hub denies this user access to a repository, if it does."""
    try:
        hub.auth_check(name, repo_type=kind)
    except Exception as error:
        return error
    return None


def explain_hub_error(
    error: BaseException, name: str, kind: _RepoType, key: str, revision: str | None = None
) -> UsageError | None:
    """Explains an error that the hub caused, and returns None for any other.

    The libraries wrap the hub's errors in their own, so the whole chain counts.
    """
    page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{name}"
    absent = f"{name} is no {'folder' if kind == 'model' else 'file or folder'} here"
    has_token = bool(hub.get_token())
    for cause in causes_of(error):
        if isinstance(cause, GatedRepoError):
            fix = "with the account that your token is of, and wait until access is granted."
            return UsageError(
                f"{name} is gated. Accept its terms at {page}, {fix if has_token else f'and {LOG_IN}.'}", key
            )
        if isinstance(cause, RevisionNotFoundError):
            fix = f"Give a branch, tag or commit from {page}/tree/main, or remove it."
            return UsageError(f"{name} has no revision {revision}. {fix}", "model.revision" if revision else key)
        if isinstance(cause, RepositoryNotFoundError):
            fix = "your token has no access to it" if has_token else LOG_IN
            return UsageError(
                f"{absent}, and the Hugging Face Hub has no such {kind}. Check the spelling. If it is private, {fix}.",
                key,
            )
        if isinstance(cause, OfflineModeIsEnabled):
            return UsageError(
                f"{absent}, is not in the cache, and HF_HUB_OFFLINE is set. Unset that, or check the name.", key
            )
        if _is_network_error(cause):
            return UsageError(
                f"{absent}, is not in the cache, and {urlsplit(hub.constants.ENDPOINT).hostname} can't be reached "
                f"({str(cause) or type(cause).__name__}). Check the network, HTTPS_PROXY and HF_ENDPOINT, or fetch it "
                "on another machine with `hf download` and give the folder.",
                key,
            )
        if isinstance(cause, HfHubHTTPError) and (status := cause.response.status_code) != 404:
            fix = _fix_for(status, has_token)
            return UsageError(f"the Hugging Face Hub answered the request for {name} with status {status}. {fix}", key)
    return None


def _fix_for(status: int, has_token: bool) -> str:
    if status == 401 and has_token:
        return f"It does not accept your token: {LOG_IN} with a valid one."
    if status == 403 and has_token:
        return "Check that your token has the permission to read it, and that no proxy or mirror blocks the request."
    if status in (401, 403):
        return f"No token is set. If it needs one, {LOG_IN}. Otherwise a proxy or mirror may block the request."
    if status == 429:
        higher_limit = "" if has_token else f" For a higher limit, {LOG_IN}."
        return f"That is its rate limit: try again in a few minutes.{higher_limit}"
    return "Try again later."


def is_full_disk(error: BaseException) -> bool:
    full = (errno.ENOSPC, errno.EDQUOT)
    return any(getattr(cause, "errno", None) in full or "No space left" in str(cause) for cause in causes_of(error))


def _is_network_error(error: BaseException) -> bool:
    # The class is told by its name, since huggingface_hub's versions differ in their HTTP library.
    return isinstance(error, OfflineModeIsEnabled) or "TransportError" in (kind.__name__ for kind in type(error).mro())


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and error not in seen:
        seen.add(error)
        yield error
        error = error.__cause__ or error.__context__
