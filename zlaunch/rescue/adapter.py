"""Writes a peft adapter, or a pipeline's LoRA, from rescued tensors."""

import json
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.progress import Progress
from zlaunch.rescue.base import base_of, required
from zlaunch.rescue.finding import Options, Tensors
from zlaunch.rescue.keys import Rekeyed
from zlaunch.rescue.merge import merge_with
from zlaunch.rescue.recognise import LORA_SETTINGS
from zlaunch.rescue.results import result_of
from zlaunch.spec import paths
from zlaunch.tasks.task import READ_BACK, Result
from zlaunch.weights.download import fetch_settings
from zlaunch.weights.saved_adapter import ADAPTER_CONFIG, ADAPTER_FILE, LORA_KEY, PEFT_PREFIX, SavedAdapter, unfoldable
from zlaunch.weights.side_files import PROCESSOR_FILES, TOKENIZER_FILES, copy_files
from zlaunch.weights.source import LORA_FILE
from zlaunch.weights.tensors import PRECISIONS, Layout, Weights, streamed
from zlaunch.weights.verify import staged, verify_tensors
from zlaunch.weights.writer import write_tensors


def export_adapter(tensors: Tensors, out: Path, options: Options, progress: Progress, check: bool = True) -> Result:
    """`check` also puts the adapter on its base, where that is on this machine."""
    if tensors.lacks_alpha != (options.alpha is not None):
        raise UsageError(
            "This LoRA's alpha is stored nowhere. Add --alpha, with the lora_alpha that it was trained with."
            if tensors.lacks_alpha
            else "This LoRA has its own alpha. Remove --alpha."
        )
    tensors = _with_resized_embeddings(tensors, options, progress)
    layout = {
        key: info._replace(dtype=PRECISIONS.get(options.dtype, info.dtype)) if info.dtype.is_floating_point else info
        for key, info in tensors.weights.layout.items()
    }
    with staged(out) as folder:
        if tensors.kind == "LoRA":
            _write(folder / LORA_FILE, tensors.weights, layout, _lora_metadata(tensors, options))
            copy_files(tensors.homes[0], folder, ["text_encoder*/adapter_*"])
            python = f"pipeline.load_lora_weights({str(out)!r}, weight_name={LORA_FILE!r})"
            return result_of(out, "LoRA", layout, READ_BACK, python)
        _write(folder / ADAPTER_FILE, tensors.weights, layout, {})
        if extras := tensors.extras:
            name = "value_head" if all(key.startswith("v_head.") for key in extras.layout) else "other_weights"
            _write(folder / f"{name}.safetensors", extras, extras.layout, {})
            progress.note(f"{some_of(extras.layout, 2)} trained outside the adapter, and is in {name}.safetensors.")
        if tensors.settings and (home := tensors.home_of(ADAPTER_CONFIG)):
            copy_files(home, folder, [ADAPTER_CONFIG])
        else:
            settings = {"peft_type": "LORA", "base_model_name_or_path": options.base}
            settings |= _settings_from_shapes(layout, PEFT_PREFIX, options.alpha)
            (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        copy_files(tensors.homes[0], folder, ["generation_config.json", *PROCESSOR_FILES])
        if home := tensors.home_of("tokenizer*"):
            copy_files(home, folder, TOKENIZER_FILES)
        verified = READ_BACK + ["peft's loader, on its base"] * (check and _fits(folder, tensors, options, progress))
    return result_of(out, "adapter", layout, verified, _loading_lines(tensors, out, options))


def _with_resized_embeddings(tensors: Tensors, options: Options, progress: Progress) -> Tensors:
    """peft saves even frozen embeddings when tokens were added, since their new rows are nowhere else."""
    if not (embeddings := tensors.embeddings):
        return tensors
    try:
        folder = fetch_settings(required(base_of(tensors, options), "This"), ("config.json",))
        config = json.loads((folder / "config.json").read_bytes())
        vocabulary = config.get("text_config", config)["vocab_size"]
    except (ZlaunchError, OSError, ValueError, KeyError):
        progress.note("The base model was not found. If tokens were added to it, export again with --base.")
        return tensors
    resized = {key: (embeddings, key) for key, info in embeddings.layout.items() if info.shape[0] != vocabulary}
    return replace(tensors, weights=Rekeyed(resized | tensors.weights.origins))


def _write(path: Path, weights: Weights, layout: Layout, metadata: dict[str, str]) -> None:
    verify_tensors(path, layout, write_tensors(path, layout, streamed(weights), math.inf, metadata))


def _lora_metadata(tensors: Tensors, options: Options) -> dict[str, str]:
    if not tensors.lacks_alpha:
        return tensors.metadata
    layout = tensors.weights.layout
    settings = {
        f"{part}.{key}": value
        for part in sorted({key.partition(".")[0] for key in layout})
        for key, value in _settings_from_shapes(layout, f"{part}.", options.alpha).items()
    }
    return tensors.metadata | {LORA_SETTINGS: json.dumps(settings)}


def _settings_from_shapes(layout: Layout, prefix: str, alpha: float | None) -> dict[str, Any]:
    own = {key.removeprefix(prefix): info for key, info in layout.items() if key.startswith(prefix)}
    ranks = {key[: at.start()]: own[key].shape[0] for key in own if (at := re.search(r"\.lora_(embedding_)?A", key))}
    ((rank, _),) = Counter(ranks.values()).most_common(1)
    whole = {key.rpartition(".")[0] for key in own if not LORA_KEY.search(key) and ".base_layer." not in key}
    settings = {
        "r": rank,
        "lora_alpha": int(alpha) if alpha and alpha.is_integer() else alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {layer: other for layer, other in ranks.items() if other != rank},
        "modules_to_save": sorted(whole),
        "use_dora": any("lora_magnitude_vector" in key for key in own),
    }
    return {key: value for key, value in settings.items() if value}


def _fits(folder: Path, tensors: Tensors, options: Options, progress: Progress) -> bool:
    """A base that does not fit, as after adding tokens, is no reason to give up the rescued weights."""
    base, adapter = base_of(tensors, options), SavedAdapter(folder)
    if not base or not paths.exists(f"{base.path}/config.json") or unfoldable(adapter.settings):
        return False
    try:
        merge_with(adapter, Path(base.path), options.trust_remote_code)
    except ZlaunchError as error:
        progress.note(f"The adapter was not confirmed on {base.path}: {error}")
        return False
    return True


def _loading_lines(tensors: Tensors, out: Path, options: Options) -> str:
    base, lines = base_of(tensors, options), ["from peft import PeftModel"]
    if base and (tensors.settings or {}).get("task_type") == "CAUSAL_LM":
        trust = ", trust_remote_code=True" * options.trust_remote_code
        lines += ["from transformers import AutoModelForCausalLM", ""]
        lines += [f"base = AutoModelForCausalLM.from_pretrained({base.path!r}{trust})"]
    else:
        lines += ["", "base = ...  # the model that training began from"]
    return "\n".join([*lines, f"model = PeftModel.from_pretrained(base, {str(out)!r})"])
