"""`inspect` and `export` in this process, which saves their start-up, and inputs for them."""

import math
import shlex

import peft
import torch

from tests.support import oracle, tiny
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.examine import report_on
from zlaunch.rescue.export import export


def exported(path, out, **options):
    export(path, out, ExportOptions(**{k: str(v) if k == "base" else v for k, v in options.items()}), Progress())
    return out


def problems(path):
    return "\n".join(report_on(path)["problems"])


def options_asked_for(path):
    return shlex.split(report_on(path)["command"])[4:]


def save_shards(folder, model, rename=lambda name: name, more=None, ranks=2):
    """An imitation of ZeRO-3's files. foreign.py writes real ones."""
    named = {rename(name): value for name, value in model.named_parameters()} | (more or {})
    trained = {name: value for name, value in named.items() if value.requires_grad}
    frozen = {name: value for name, value in named.items() if name not in trained}

    def share(value, rank):
        size = math.ceil(value.numel() / ranks)
        return torch.nn.functional.pad(value.detach().flatten(), (0, size * ranks - value.numel())).chunk(ranks)[rank]

    (tag := folder / "global_step5").mkdir(parents=True)
    for rank in range(ranks):
        state = {
            "module": {}, "buffer_names": [], "param_shapes": [{name: value.shape for name, value in trained.items()}],
            "frozen_param_shapes": {name: value.shape for name, value in frozen.items()},
            "frozen_param_fragments": {name: share(value, rank) for name, value in frozen.items()},
        }  # fmt: skip
        torch.save(state, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        optimizer = {"partition_count": ranks, "fp32_flat_groups": [share(value, rank) for value in trained.values()]}
        torch.save({"optimizer_state_dict": optimizer}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def adapted(base, added_tokens=0, **settings):
    model = oracle.load(base)
    model.resize_token_embeddings(tiny.VOCABULARY + added_tokens)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj"], **settings))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
    return model


def exactly(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
