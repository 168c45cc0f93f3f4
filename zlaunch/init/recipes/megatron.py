"""Megatron-SWIFT's YAML and `megatron sft` scripts: ms-swift's model and data, with Megatron's names for training."""

from typing import Any

from zlaunch.init.ledger import Outcome, Reasons
from zlaunch.init.recipes import grpo, objectives, swift, trainer
from zlaunch.init.recipes.recipe import Dialect, Recipe, output
from zlaunch.init.shell import COMMAND
from zlaunch.registry import EVERY_LINEAR_LAYER

SPELLINGS = swift.SPELLINGS | {
    "context_parallel_size": "context_parallel_size",
    "attn_implementation": "attention_backend",
    "per_device_train_batch_size": "micro_batch_size",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_decay_style",
    "lr_scheduler_kwargs.min_lr": "min_lr",
    "warmup_steps": "lr_warmup_iters",
    "warmup_ratio": "lr_warmup_fraction",
    "max_steps": "train_iters",
    "num_train_epochs": "num_train_epochs max_epochs",
    "optim": "optimizer",
    "adam_epsilon": "adam_eps",
    "max_grad_norm": "clip_grad",
    "router_aux_loss_coef": "moe_aux_loss_coeff",
}
DEFAULTS = swift.DEFAULTS | {"tuner_type": "full", "optim": "adam", "global_batch_size": 16, "num_train_epochs": None}
# Megatron fuses some projections. These are the names that its bridge gives them in transformers' models.
LAYERS = {
    "linear_qkv": r"re:\.(q|k|v|qkv)_proj$",
    "linear_proj": "o_proj",
    "linear_fc1": r"re:\.(gate|up|gate_up)_proj$",
    "linear_fc2": r"re:\.down_proj$",
    "word_embeddings": "embed_tokens",
    "output_layer": "lm_head",
    EVERY_LINEAR_LAYER: EVERY_LINEAR_LAYER,
}
MARKS = {"lr", "global_batch_size", "micro_batch_size", "tensor_model_parallel_size"}

REASONS = Reasons(
    idle={"true": "finetune"},
    needless={
        trainer.SPEED: (
            "micro_batch_size recompute_* *_fusion cross_entropy_fusion_impl moe_grouped_gemm moe_*_overlap "
            "moe_router_dtype moe_token_dispatcher_type moe_enable_deepep moe_layer_recompute optimizer_*offload* "
            "use_precision_aware_optimizer exp_avg_*dtype overlap_* manual_gc* linear_decoupled_in_proj"
        ),
        trainer.SPREADS: (
            "*_parallel_size sequence_parallel decoder_*_pipeline_num_layers pipeline_model_parallel_layout "
            "use_distributed_optimizer ENV.NPROC_PER_NODE ENV.NNODES gpus colocate_groups rollout.*"
        ),
        trainer.RUN_FOLDER: "no_save_optim no_save_rng async_save",
        trainer.LOGS: "eval_iters tensorboard_*",
    },
    lacking={
        "zlaunch's experts take every token that is routed to them.": "moe_expert_capacity_factor",
        "zlaunch trains no layers for multi-token prediction.": "mtp_*",
        "zlaunch reads models in the format of transformers.": "mcore_*",
    },
)


def _adapter(recipe: Recipe) -> None:
    recipe.defaults.pop("disable_dropout", None)  # Only the trainers that come from TRL turn it off.
    swift.adapter(recipe)


def _training(recipe: Recipe) -> None:
    recipe.carry(recipe["global_batch_size"], "train.batch_size")
    swift.packing(recipe)
    trainer.training(recipe)
    if (optimizer := recipe["optim"]).word != "adam":
        optimizer.refuse("Megatron's Muon and SGD have another scale and momentum than zlaunch's.")
    if recipe.has("train.router_aux_loss"):
        recipe["router_aux_loss_coef"].alter(
            "zlaunch averages this loss over the layers, as transformers does, and Megatron sums it. For the same "
            "pull, multiply it by the number of layers, and divide it by the experts that a token takes."
        )
    for key, name in (("lora.targets", "lora_target_modules"), ("lora.also_train", "lora_modules_to_save")):
        if names := recipe.has(key):
            recipe.put(key, [LAYERS.get(layer, layer) for layer in names])
            if set(names) - LAYERS.keys():
                (recipe["target_regex"] if recipe["target_regex"].text else recipe[name]).refuse(
                    "These are Megatron's names for the layers. Give the model's own."
                )
    if recipe.has("lora.targets"):
        recipe["lora_target_modules"].alter("Each projection gets a LoRA, where Megatron gives fused ones one for all.")
        recipe.defaults["merge_lora"] = recipe["save_safetensors"].value is not False
        recipe.carry(recipe["merge_lora"], "export.merge")
    recipe.given("merge_lora").settle(Outcome.NEEDLESS, "There is no LoRA.")


def _with_the_trainers_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Under Ray, each role has a section, and that of `train` adds to the shared keys."""
    if not isinstance(own := values.get("train"), dict):
        return values
    return {name: value for name, value in values.items() if name != "train"} | own


def _is_megatrons(values: dict[str, Any]) -> bool:
    is_named = str(values.get(COMMAND)).startswith("megatron")
    return swift.is_swifts(values) and (is_named or bool(MARKS & values.keys()))


MEGATRON_SWIFT = Dialect(
    "Megatron-SWIFT",
    _is_megatrons,
    SPELLINGS,
    DEFAULTS,
    (
        swift.task,
        trainer.speed,
        swift.tokenizer,
        swift.data,
        output,
        _adapter,
        _training,
        swift.loss,
        trainer.saving,
    ),
    (REASONS, swift.REASONS, grpo.REASONS, objectives.REASONS, trainer.REASONS),
    warms_up_constant=True,
    reshape=_with_the_trainers_keys,
)
