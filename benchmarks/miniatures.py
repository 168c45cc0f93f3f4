"""How many of transformers' causal architectures `zlaunch rehearse` can shrink, each from its config class's defaults.

python benchmarks/miniatures.py [MODEL_TYPE ...]
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from zlaunch.rehearse.language import CannotShrink, shrunk, try_text


def outcome(name: str) -> tuple[str, str]:
    try:
        config = transformers.CONFIG_MAPPING[name]()
        with torch.device("meta"):
            transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:
        return "no model at full size", type(error).__name__
    try:
        with tempfile.TemporaryDirectory() as folder:
            config = transformers.CONFIG_MAPPING[name]()  # building a model changes it
            return "shrinks and runs", f"{shrunk(config, Path(folder), try_text).num_parameters():,} parameters"
    except CannotShrink as error:
        return "fails", str(error)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = outcome(name)
        counts[verdict] += 1
        print(f"{name:30}{verdict:24}{detail}", flush=True)
    print(*(f"{verdict}: {count}" for verdict, count in counts.items()), sep="\n")
