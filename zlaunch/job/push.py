"""Uploads a verified result to the Hugging Face Hub, for `zlaunch push` and for a spec's `hub`.

It is one commit, so a repository never holds half a result. Access is checked without torch, before a run starts.
"""

import json
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from rich.filesize import decimal

from zlaunch import __version__
from zlaunch.errors import Stopped, UsageError, ZlaunchError, in_one_line, some_of
from zlaunch.files import write_json
from zlaunch.hub import LOG_IN, causes_of, limit_waiting
from zlaunch.progress import Progress
from zlaunch.run.events import stored_summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec.schema import HubSpec
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import plural

T = TypeVar("T")
Files = dict[str, Path | bytes]  # by their paths in the repository

RETRY_SECONDS = (2, 10, 30, 90)
ADAPTER_CONFIG = "adapter_config.json"
_RESULT_FILES = ("config.json", ADAPTER_CONFIG, "model_index.json", "pytorch_lora_weights.safetensors")
# A folder that has these is a trainer's, and may hold its data or its token.
_TRAINING_FILES = (
    "training_args.bin", "trainer_state.json", "optimizer*", "global_step*", "checkpoint*", "runs", "logs", "wandb",
)  # fmt: skip
# A stock loader would mix these, left from an earlier upload, into the new result.
_LOADED_FILES = (
    "model.safetensors*", "model-*-of-*", "pytorch_model*", "diffusion_pytorch_model*", "pytorch_lora_weights*",
    "adapter_*", "config.json", "model_index.json", "generation_config.json", "*processor_config.json", "tokenizer*",
    "chat_template.*", "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip


class HubUnavailable(ZlaunchError):
    """The hub can't be reached or is busy, which may pass."""


def check_access(hub: HubSpec | None, progress: Progress) -> None:
    """Refuses before training what would stop the upload after it. This creates the repository."""
    if not hub:
        return
    try:
        _asking(hub, lambda: _writable_repo(hub))
    except HubUnavailable as error:
        progress.note(f"{error} The upload will be tried when the run ends.")


def push(path: Path, hub: HubSpec, progress: Progress) -> str:
    """Uploads a result, or that of a run folder, and returns its address."""
    _check_login(hub)
    progress.stage(f"Checking {path}")
    files = _verified_files(path, progress)
    repo = _retrying(hub, lambda: _writable_repo(hub), progress)
    size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())
    progress.stage(f"Uploading {plural(len(files), 'file')}, {decimal(size)}, to {repo.repo_id}")
    additions = [hf.CommitOperationAdd(name, file) for name, file in files.items()]  # A retry skips what has arrived.

    def commit() -> list[str]:
        stale = list(_stale_files(hf.list_repo_files(repo.repo_id), files))
        deletions = map(hf.CommitOperationDelete, stale)
        hf.create_commit(repo.repo_id, [*additions, *deletions], commit_message=f"Upload with zlaunch {__version__}")
        return stale

    if removed := _retrying(hub, commit, progress):
        progress.note(f"An earlier result's {some_of(removed)} would load with this one, so the commit removes them.")
    return str(repo)


def push_run(run: RunFolder, hub: HubSpec, screen: Screen) -> None:
    """Uploads a finished run's result, unless that was done. A failure is shown and recorded, and raises nothing."""
    summary = stored_summary(run)
    earlier = summary.get("hub", {})
    if earlier.get("repo") == hub.repo and "url" in earlier:
        return
    command = shlex.join(["zlaunch", "push", str(run.path), hub.repo, *([] if hub.private else ["--public"])])
    advice = f"The result is safe on this machine, so keep it until this has worked:\n    {command}"
    try:
        outcome = {"url": push(run.path, hub, screen)}
        screen.say(f"Uploaded the result to {outcome['url']}", "bold green")
    except Stopped as stop:
        stop.args = (f"{stop} The result is not uploaded. {advice}",)
        raise
    except Exception as error:
        outcome = {"error": str(error) if isinstance(error, ZlaunchError) else in_one_line(error)}
        screen.say(f"Warning: the upload failed. {outcome['error']}\n{advice}", "bold yellow")
    with suppress(OSError):
        write_json(run.summary, summary | {"hub": {"repo": hub.repo} | outcome})


def _check_login(hub: HubSpec) -> None:
    try:
        validate_repo_id(hub.repo)
    except HFValidationError:
        raise UsageError(f"{hub.repo[:200]} is no repository's name. Write it as owner/name.", "hub.repo") from None
    if hf.constants.HF_HUB_OFFLINE:
        raise UsageError("HF_HUB_OFFLINE is set, so nothing can be uploaded. Unset it.", "hub")
    if not hf.get_token():
        raise UsageError(f"Uploading to {hub.repo} needs a token with write access: {LOG_IN}.", "hub")


def _writable_repo(hub: HubSpec) -> hf.RepoUrl:
    _check_login(hub)
    limit_waiting()
    repo = hf.create_repo(hub.repo, private=hub.private, exist_ok=True)
    hf.auth_check(repo.repo_id, write=True)
    if hub.private and not hf.repo_info(repo.repo_id).private:
        raise UsageError(
            f"{repo.repo_id} is public. To publish the result there, set hub.private to false, or give `zlaunch push` "
            "--public.",
            "hub.repo",
        )
    return repo


def _verified_files(path: Path, progress: Progress) -> Files:
    from zlaunch.rescue.examine import examine, rescue_command, saves_in  # These import torch.

    run = RunFolder(path)
    is_run = path.is_dir() and run.is_recorded
    if is_run and not run.holds_result:
        raise UsageError(f"{path} has no result yet. Finish the run, or export a checkpoint and push that.")
    folder = run.model if is_run else path
    # A custom task may save several models, each in a subfolder.
    for result in [save for save in saves_in(run) if save != run.merged] if is_run else [path]:
        inspection = examine(result)
        if inspection.problems:
            raise UsageError(
                f"{result} is not sound: {inspection.problems[0]} See `zlaunch inspect {shlex.quote(str(result))}`."
            )
        if not is_run and (not _holds_any(result, _RESULT_FILES) or _holds_any(result, _TRAINING_FILES)):
            raise UsageError(
                f"{result} is {inspection.what}, and not a folder with just a result. "
                f"This makes one to push:\n    {rescue_command(result, inspection)}"
            )
    found = {file.relative_to(folder): file for file in sorted(folder.rglob("*")) if file.is_file()}
    files: Files = {
        name.as_posix(): _without_local_base(file, progress) if file.name == ADAPTER_CONFIG else file
        for name, file in found.items()
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }
    return files | {lora.name: lora for lora in run.results.final_loras if is_run and lora.exists()}


def _holds_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _without_local_base(file: Path, progress: Progress) -> Path | bytes:
    """A path is private, and of no use to others. Its bare name might be some other model's on the hub."""
    settings: dict[str, Any] = json.loads(file.read_bytes())
    if not Path(settings.get("base_model_name_or_path") or "").is_absolute():
        return file
    progress.note("The adapter's base is a local folder, so the uploaded adapter_config.json names none.")
    return json.dumps(settings | {"base_model_name_or_path": None}, indent=2).encode()


def _stale_files(present: list[str], files: Files) -> Iterator[str]:
    folders = {PurePosixPath(name).parent for name in files}
    for name in present:
        path = PurePosixPath(name)
        if name not in files and path.parent in folders and any(fnmatch(path.name, kind) for kind in _LOADED_FILES):
            yield name


def _retrying(hub: HubSpec, request: Callable[[], T], progress: Progress) -> T:
    for seconds in RETRY_SECONDS:
        try:
            return _asking(hub, request)
        except HubUnavailable as error:
            progress.note(f"{error} Trying again in {seconds} s.")
            time.sleep(seconds)
    return _asking(hub, request)


def _asking(hub: HubSpec, request: Callable[[], T]) -> T:
    """Words the hub's errors anew, since the library's hold signed URLs."""
    try:
        return request()
    except ZlaunchError:
        raise
    except Exception as error:
        for cause in causes_of(error):
            if isinstance(cause, HfHubHTTPError):
                raise _refusal(hub, cause.response.status_code, cause.server_message) from error
        if type(error) is ValueError:  # The library refuses a card's metadata so.
            raise UsageError(in_one_line(error)) from error
        raise HubUnavailable(f"The connection to the Hugging Face Hub failed ({type(error).__name__}).") from error


def _refusal(hub: HubSpec, status: int, reason: str | None) -> ZlaunchError:
    answer = f"The Hugging Face Hub answered with status {status}{f' ({reason[:200]})' if reason else ''}."
    if status in (408, 429) or status >= 500:
        return HubUnavailable(answer)
    if status == 401:
        return UsageError(f"{answer} It does not accept your token: {LOG_IN} with a valid one.", "hub")
    return UsageError(f"{answer} Check that your token may write to {hub.repo}, and that it has room.", "hub.repo")
