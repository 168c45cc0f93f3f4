"""Writes a peft adapter, or a pipeline's LoRA, from rescued tensors."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.progress import Progress
from zlaunch.rescue.architecture import Architecture
from zlaunch.rescue.base import base_of, required
from zlaunch.rescue.finding import Options, Tensors
from zlaunch.rescue.keys import Rekeyed
from zlaunch.rescue.merge import Adapted, merge_with
from zlaunch.rescue.recognize import LORA_SETTINGS
from zlaunch.rescue.results import result_of
from zlaunch.rescue.wrappers import unwrap_adapter
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.task import READ_BACK, Result
from zlaunch.weights.base_name import published_base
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
    if tensors.kind == "adapter" and not tensors.origin.name.startswith("adapter_model"):
        with suppress(ZlaunchError):  # without its base, its keys stay as they are
            if (named := base_of(tensors, options)) and (options.base or paths.exists(named.path)):
                unwrap_adapter(tensors, Architecture(fetch_settings(named), options.trust_remote_code))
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
            settings = {"peft_type": "LORA"} | (published_base(options.base) if options.base else {})
            settings |= _settings_from_shapes(layout, PEFT_PREFIX, options.alpha)
            (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        copy_files(tensors.homes[0], folder, ["generation_config.json", *PROCESSOR_FILES])
        if home := tensors.home_of("tokenizer*"):
            copy_files(home, folder, TOKENIZER_FILES)
        base = _base_if_found(tensors, options, progress) if check else None
        adapted = _fitted(folder, tensors, base, progress)
    verified = [*READ_BACK, "peft's loader, on its base"] if adapted else READ_BACK
    return result_of(out, "adapter", layout, verified, _loading_lines(tensors, out, base, adapted))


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


def _base_if_found(tensors: Tensors, options: Options, progress: Progress) -> ModelSpec | None:
    try:
        return base_of(tensors, options)
    except UsageError as error:
        progress.note(f"The adapter was not confirmed on its base. {error}")
        return None


def _fitted(folder: Path, tensors: Tensors, base: ModelSpec | None, progress: Progress) -> Adapted | None:
    """A base that does not fit, as after adding tokens, is no reason to give up the rescued weights."""
    if not base or not paths.exists(f"{base.path}/config.json") or unfoldable(SavedAdapter(folder).settings):
        return None
    home = tensors.home_of("config.json")
    try:
        return merge_with(folder, Path(base.path), base.trust_remote_code, home / "config.json" if home else None)
    except ZlaunchError as error:
        progress.note(f"The adapter was not confirmed on {base.path}: {error}")
        return None


def _loading_lines(tensors: Tensors, out: Path, base: ModelSpec | None, adapted: Adapted | None) -> str:
    lines = ["from peft import PeftModel"]
    model_class = adapted.model.model_class if adapted else base and _likely_class(tensors, base)
    if base and model_class:
        options = dict(adapted.config_changes) if adapted else {}
        options |= base.model_dump(include={"revision", "trust_remote_code"}, exclude_defaults=True)
        arguments = ", ".join([repr(base.path), *(f"{name}={value!r}" for name, value in options.items())])
        lines += [f"from transformers import {model_class.__name__}", ""]
        lines.append(f"base = {model_class.__name__}.from_pretrained({arguments})")
        if adapted and adapted.model.grown:
            lines.append(f"base.resize_token_embeddings({adapted.model.module.config.get_text_config().vocab_size})")
    else:
        lines += ["", "base = ...  # the model that training began from"]
    return "\n".join([*lines, f"model = PeftModel.from_pretrained(base, {str(out)!r})"])


def _likely_class(tensors: Tensors, base: ModelSpec) -> type | None:
    """Without the base's weights, its config still shows whether its own class has the adapter's layers."""
    if (tensors.settings or {}).get("task_type") != "CAUSAL_LM":
        return None
    layers = {key[: found.start()] for key in tensors.weights.layout if (found := LORA_KEY.search(key))}
    with suppress(ZlaunchError):
        own = Architecture(fetch_settings(base), base.trust_remote_code)
        if layers & {PEFT_PREFIX + name for name, _ in own.module.named_modules()}:
            return own.model_class
    return AutoModelForCausalLM
