"""What a single file says of itself, under the ModelSpec's keys and kohya's, which UIs show. It holds no path."""

import json
import re
from pathlib import Path

from zlaunch.run.folder import name_of
from zlaunch.spec import Spec, paths


def model_metadata(spec: Spec | None, step: int | None) -> dict[str, str]:
    """`spec` and `step` are those of the run, where they are known."""
    metadata: dict[str, object] = {"modelspec.sai_model_spec": "1.0.0", "modelspec.implementation": "zlaunch"}
    metadata["ss_steps"] = step
    if spec:
        name = name_of(Path(spec.output))
        side = spec.data.largest_resolution
        trigger = spec.data.trigger or spec.data.prompt
        metadata |= {
            "modelspec.title": f"{name}, step {step}" if step else name,
            "modelspec.resolution": side and f"{side}x{side}",
            "modelspec.trigger_phrase": trigger,
            "ss_output_name": name,
            "ss_clip_skip": spec.model.clip_skip,
            "ss_sd_model_name": _public_name(spec.model.denoiser_path),
            # UIs offer the most frequent tags as a LoRA's trigger words.
            "ss_tag_frequency": trigger and json.dumps({name: {trigger: 1}}),
        }
    return {key: _valid_text(str(value)) for key, value in metadata.items() if value}


def lora_metadata(spec: Spec, step: int) -> dict[str, str]:
    assert spec.lora
    module = "lycoris.kohya" if spec.lora.method == "lokr" else "networks.lora"
    return model_metadata(spec, step) | {"ss_network_module": module, "ss_network_dim": str(spec.lora.rank)}


def _public_name(base: str) -> str:
    if paths.is_hub_id(base):
        return base
    found = paths.HUB_SNAPSHOT.search(base)
    return found["repo"].replace("--", "/") if found else name_of(Path(base))


def _valid_text(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which no reader of the header would take."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)
