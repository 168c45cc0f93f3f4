"""A language model in miniature: its own classes, kinds of layers and vocabulary, with random weights."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from zlaunch.rehearsal.narrowing import Settings, layer_kinds, narrowed, shallow
from zlaunch.rehearsal.verdict import CannotShrink
from zlaunch.spec import Spec
from zlaunch.tasks import lm_calls
from zlaunch.tasks.reader import Reader, has_vision
from zlaunch.tasks.sft_images import image_inputs
from zlaunch.weights.component import parameters_on_meta
from zlaunch.weights.side_files import CODE_FILES, MODEL_SETTINGS, TOKENIZER_FILES, copy_files

DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 1000)
MOST_PARAMETERS = 200_000_000

Trial = Callable[[Any], None]


def save_language_model(spec: Spec, reader: Reader, folder: Path, has_images: bool) -> Any:
    """Returns the model that it saved."""
    trust_remote_code = spec.model.trust_remote_code

    def trial(model: Any) -> None:
        try_text(model)
        if spec.eval.prompts:
            lm_calls.generate(model, lm_calls.text_inputs([[5, 6]], 5, torch.device("cpu")), 0, 2)
        if has_images and reader.vision:
            tokens = reader.vision.stand_in["input_ids"]
            lm_calls.logits(model, {"input_ids": tokens} | image_inputs(reader.vision.stand_in, tokens, torch.float32))

    folder.mkdir()
    copy_files(reader.folder, folder, (*MODEL_SETTINGS, *TOKENIZER_FILES, *(CODE_FILES if trust_remote_code else ())))
    model = shrunk(reader.config, folder, trial, trust_remote_code)
    model.generation_config = type(model.generation_config)()  # a published one may be too lax to be saved
    # transformers refuses to save tensors that a model's own code shares without declaring it.
    tensors, declared = model.to(reader.config.dtype or torch.float32).state_dict(), model.all_tied_weights_keys
    model.save_pretrained(
        folder, state_dict={name: one.clone() for name, one in tensors.items() if name not in declared}
    )
    (folder / "generation_config.json").unlink(missing_ok=True)
    copy_files(reader.folder, folder, ["generation_config.json"])
    return model


def shrunk(config: PreTrainedConfig, folder: Path, trial: Trial, trust_remote_code: bool = False) -> Any:
    """The smallest model that has every kind of layer and passes `trial`. Its config.json is left in `folder`."""
    auto = AutoModelForImageTextToText if has_vision(config) else AutoModelForCausalLM
    real = json.loads(config.to_json_string(use_diff=False))

    def built(settings: Settings) -> Any:
        # Through the file, as the ranks will read it.
        (folder / "config.json").write_text(json.dumps(settings))
        small = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return auto.from_config(small, dtype=torch.float32, trust_remote_code=trust_remote_code)

    def outline(settings: Settings) -> tuple[set[Any], int]:
        with parameters_on_meta():
            model = built(settings)
        names = {re.sub(r"\d+", "", name) for name, _ in model.named_parameters()}
        return names | set(layer_kinds(settings)), model.num_parameters()

    failures: list[Exception] = []
    for keeps_heads in (False, True):
        narrow, wanted = narrowed(real, keeps_heads), None
        for depth in DEPTHS:
            try:
                wanted = wanted or outline(narrow)[0]
                kinds, size = outline(settings := shallow(narrow, depth))
                if size > MOST_PARAMETERS:
                    raise ValueError(f"it still has {size:,} parameters")
                if kinds >= wanted:
                    torch.manual_seed(0)
                    with torch.no_grad():
                        trial(model := built(settings).eval())
                    return model
            except Exception as error:  # a config's validation, a constructor and a forward can raise anything
                failures.append(error)
                if not wanted or shallow(narrow, depth) == narrow:
                    break
    raise CannotShrink(config.model_type, failures[0])


def try_text(model: Any) -> None:
    logits = lm_calls.logits(model, lm_calls.text_inputs([[5, 6, 7, 8, 9], [5, 6]], 5, torch.device("cpu")))
    if not logits[0].isfinite().all():
        raise ValueError("its logits are not finite")
