"""`lora.init` takes whatever `export` reads. A task is given a plain adapter, in the cache."""

import tempfile
from contextlib import suppress
from pathlib import Path

from zlaunch.cache import cache_folder, digest_of, file_digest
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.progress import Progress
from zlaunch.rescue.export import sound_weights, write_plain_adapter
from zlaunch.rescue.finding import Options, Tensors
from zlaunch.run_folder import RunFolder
from zlaunch.spec import Spec
from zlaunch.weights.checkpoint import Checkpoint
from zlaunch.weights.outline import outlines
from zlaunch.weights.saved_adapter import ADAPTER_FILE
from zlaunch.weights.side_files import files_in


def with_plain_adapter(spec: Spec, progress: Progress) -> Spec:
    if not spec.lora or not spec.lora.init:
        return spec
    (shelf := cache_folder() / "adapters").mkdir(parents=True, exist_ok=True)
    try:
        remedy = sound_weights(Path(spec.lora.init), progress)
        if outlines() and isinstance(remedy, Checkpoint) and (earlier := remedy.run.parsed_spec).lora:
            # Exporting a checkpoint takes its base's weights, which an outline lacks.
            if not (result := RunFolder(Path(spec.lora.init)).model).is_dir():
                progress.note("lora.init is a checkpoint. Its shape is used here; `train` checks that it fits.")
                train = spec.train.but(components=spec.train.components or earlier.train.components)
                return spec.but(lora=earlier.lora.but(init=None, dropout=spec.lora.dropout), train=train)
            remedy = sound_weights(result, Progress())
        lacks_alpha = isinstance(remedy, Tensors) and remedy.lacks_alpha
        if lacks_alpha and not spec.lora.alpha:
            raise UsageError("its alpha is stored nowhere. Set lora.alpha to the one that it was trained with.")
        has_moved = isinstance(remedy, Checkpoint) and not Path(remedy.run.export["model"]).exists()
        options = Options(
            base=spec.model.path if has_moved else None,
            alpha=float(spec.lora.alpha) if lacks_alpha and spec.lora.alpha else None,
            trust_remote_code=spec.model.trust_remote_code,
        )
        with tempfile.TemporaryDirectory(dir=shelf) as scratch:
            write_plain_adapter(remedy, draft := Path(scratch, "adapter"), options, progress)
            if spec.task != "diffusion" and not (draft / ADAPTER_FILE).exists():
                raise UsageError("it is a LoRA for a diffusion pipeline. Write `task: diffusion`.")
            files = files_in(draft, ["**/*.safetensors", "**/adapter_config.json"])
            folder = shelf / digest_of([file_digest(file) for file in files])
            with suppress(OSError):  # it is there already
                draft.rename(folder)
    except ZlaunchError as error:
        raise UsageError(str(error), "lora.init") from error
    return spec.but(lora=spec.lora.but(init=str(folder)))
