"""What a well-typed spec can still have wrong: keys that clash, and files that are not there."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from zlaunch.registry import EVERY_LINEAR_LAYER, TASKS
from zlaunch.spec import paths
from zlaunch.spec.adapter_checks import adapter_problems
from zlaunch.spec.chat_templates import CHAT_TEMPLATES
from zlaunch.spec.data_checks import data_problems, is_there, keyed_entries, not_found
from zlaunch.spec.document import Key
from zlaunch.spec.entries import is_control_folder
from zlaunch.spec.explain import ONE_UPDATE, not_taken
from zlaunch.spec.frozen import frozen_models
from zlaunch.spec.optimizer import optimizer_problems
from zlaunch.spec.patterns import bad_patterns
from zlaunch.spec.rewards import reward_paths, reward_problems
from zlaunch.spec.schema import ALPHA, SCRIPT, ModelSpec, PriorSpec, Spec, is_jinja

Problems = Iterator[tuple[Key, str]]

LEAST_CLIPPING_RANGE = 0.01  # TRL's `epsilon` is 0.2. As Adam's, that would all but stop the training.
HIGHEST_CUSTOM_RATE = 100  # a linear probe may take 30, and so may pixels that are optimized

BUILDING_ON_AN_ADAPTER = (
    "To train an adapter further, give its base model here and the adapter as `lora.init`. "
    "Or fold it in with `zlaunch export ADAPTER MERGED --merge`, and give that model."
)
MERGING = "Fold it in with `zlaunch export ADAPTER MERGED --merge`, and give that model."


def problems(spec: Spec) -> Problems:
    if malformed := list(_malformed_paths(spec)):
        yield from malformed
        return
    yield from _learning_rate(spec)
    yield from optimizer_problems(spec)
    yield from _other_tasks_keys(spec)
    yield from adapter_problems(spec)
    yield from reward_problems(spec.grpo)
    yield from _clashes(spec)
    yield from _long_rows(spec)
    yield from _frozen_models(spec)
    yield from _distill(spec)
    yield from _grpo(spec)
    yield from bad_patterns(spec)
    if spec.is_custom:
        yield from _custom_code(spec)
    else:
        yield from _built_in(spec)
    yield from data_problems(spec)
    if spec.lora and spec.lora.init and not paths.exists(spec.lora.init):
        yield ("lora", "init"), not_found("adapter or checkpoint", spec.lora.init)
    if spec.data.prior and spec.is_pipeline:
        yield from _prior(spec.data.prior, spec.data.places)


def input_paths(spec: Spec) -> Iterator[tuple[Key, str]]:
    """Each value that may name a file or folder which the run reads."""
    template = spec.model.chat_template
    values = {
        "task": spec.task.rpartition(":")[0],
        "model.path": spec.model.path,
        "model.chat_template": None if template in CHAT_TEMPLATES or is_jinja(template or "") else template,
        "model.config": spec.model.config,
        "model.training_adapter": spec.model.training_adapter,
        "data.eval": spec.data.eval,
        "data.masks": spec.data.masks != ALPHA and spec.data.masks,
        "data.prior.path": spec.data.prior and spec.data.prior.path,
        "lora.init": spec.lora and spec.lora.init,
    }
    yield from ((tuple(key.split(".")), value) for key, value in values.items() if value and isinstance(value, str))
    yield from ((_key(frozen.key_for("path")), frozen.place) for frozen in frozen_models(spec))
    yield from ((("model", "parts", name), place) for name, place in spec.model.parts.items())
    yield from ((("data", "control"), place) for place in filter(is_control_folder, spec.data.control))
    yield from reward_paths(spec.grpo)
    for key, entry in keyed_entries(spec.data):
        yield key, entry.path
        yield from (((*key, "control"), place) for place in filter(is_control_folder, entry.control or ()))
        if isinstance(entry.masks, str) and entry.masks != ALPHA:
            yield (*key, "masks"), entry.masks


def _malformed_paths(spec: Spec) -> Problems:
    for key, place in (*input_paths(spec), (("output",), spec.output)):
        if (shown := paths.without_credentials(place)) != place:
            yield (
                key,
                f"{shown[:200]} has a login or a query, and the spec is saved with the run. Give credentials "
                "in the environment, or download the file first.",
            )
        elif key[0] != "data" and paths.is_url(place):  # As an output, it would be a local folder named "s3:".
            yield key, f"{place[:200]} is a URL, and only data can be at one. Give a path, such as of a mounted bucket."
        elif "\0" in place:
            yield key, f"{place[:200]!r} holds a NUL character, which no path can have. Remove it."
        elif key != ("task",) and (variable := paths.unset_variable(place)):
            yield key, f"{place[:200]} names the variable {variable}, which is not set. Export it, or write the path."


def _learning_rate(spec: Spec) -> Problems:
    rates = spec.train.learning_rate
    highest = max(rates.values(), default=0) if isinstance(rates, dict) else rates or 0
    limit = HIGHEST_CUSTOM_RATE if spec.is_custom else spec.train.optimizer_row.highest_learning_rate
    if highest > limit:
        yield (
            ("train", "learning_rate"),
            f"a `train.learning_rate` of {highest:g} would destroy the weights, and the limit is {limit}. "
            "Usual rates are from 1e-6 to 1e-3. Is a minus sign missing, as in 2e-4?",
        )


def _custom_code(spec: Spec) -> Problems:
    if spec.task != SCRIPT and not paths.exists(file := paths.expand_home(spec.task.rpartition(":")[0])):
        yield ("task",), not_found("file", file)
    if spec.model.path and not paths.is_hub_id(spec.model.path) and not paths.exists(spec.model.path):
        yield ("model", "path"), not_found("model", spec.model.path)


def _built_in(spec: Spec) -> Problems:
    yield from _model_files(spec.model, spec.is_pipeline)
    if spec.options:
        yield ("options",), f"`options` is for your own code, and `task: {spec.task}` reads none. Remove it."
    if not spec.is_pipeline and isinstance(spec.train.learning_rate, dict):
        yield (
            ("train", "learning_rate"),
            f"`task: {spec.task}` trains one model, so `train.learning_rate` is one number.",
        )


def _other_tasks_keys(spec: Spec) -> Problems:
    for task, row in TASKS.items():
        if row.section and task != spec.task and getattr(spec, row.section):
            yield (row.section,), not_taken((row.section,), spec.task)
    if (own := spec.task_row.section) and not getattr(spec, own):
        yield ("task",), f"`task: {spec.task}` needs a `{own}` section. `zlaunch init --task {spec.task}` writes one."
    for name, keys in spec.other_tasks_keys.items():
        section = getattr(spec, name)
        for key in sorted(keys & section.model_fields_set) if section else ():
            if spec.task == "dpo" and f"{name}.{key}" in TASKS["dpo"].keys:
                yield (name, key), f"`{name}.{key}` has no meaning for `train.loss: {spec.train.loss}`. Remove it."
            else:
                yield (name, key), not_taken((name, key), spec.task)


def _clashes(spec: Spec) -> Problems:
    if spec.train.steps and spec.train.epochs:
        yield ("train", "steps"), "`train.steps` and `train.epochs` both set the length of the run. Keep one."
    if spec.train.batch_tokens and "batch_size" in spec.train.model_fields_set:
        yield ("train", "batch_tokens"), "`train.batch_tokens` and `train.batch_size` both size a step. Keep one."
    if spec.train.warmup_steps and spec.train.warmup_ratio is not None:
        yield ("train", "warmup_ratio"), "`train.warmup_ratio` and `train.warmup_steps` both set the warm-up. Keep one."
    if spec.train.min_lr_ratio and spec.train.schedule == "constant":
        yield ("train", "min_lr_ratio"), "a constant rate never falls. Remove `train.min_lr_ratio`, or choose cosine."
    if (stage := spec.zero.stage) < 3 and spec.zero.offload == "all":
        yield ("zero", "offload"), f"stage {stage} can offload only the optimizer. Write optimizer, or use stage 3."
    if stage < 3 and spec.zero.resident not in ("auto", True):
        yield ("zero", "resident"), f"stage {stage} keeps all weights whole. Remove `zero.resident`, or use stage 3."
    if stage == 1 and spec.zero.deepspeed.zero_optimization.overlap_comm:
        yield ("zero", "deepspeed"), "at stage 1, `overlap_comm` can lose gradients. Remove it, or use stage 2."
    if spec.zero.offload == "all" and spec.zero.resident not in ("auto", False):
        yield ("zero", "resident"), "`zero.offload: all` moves the weights off the GPUs. Remove it, or `zero.resident`."
    if spec.export.merge and not spec.lora:
        yield ("export", "merge"), "`export.merge` needs a LoRA to merge. Add a `lora` section, or remove it."
    if spec.export.comfyui and spec.lora and not spec.export.merge:
        yield (
            ("export", "comfyui"),
            "a LoRA always gets a file for ComfyUI. For a whole model in one file, also set `export.merge: true`."
            + (" For a ControlNet, remove `lora`." if spec.data.has_controls else ""),
        )
    if not spec.is_pipeline and spec.eval.prompts != spec.eval.texts:
        yield ("eval", "prompts"), f"under `task: {spec.task}`, each of `eval.prompts` is plain text."
    if spec.model.quantize and not spec.lora and not spec.data.has_controls:  # It may train a ControlNet.
        yield (
            ("model", "quantize"),
            "quantized weights can't train, so `model.quantize` needs a `lora` section. Add one.",
        )
    yield from _quantizer(spec.model)
    if spec.lora and EVERY_LINEAR_LAYER in spec.lora.targets and len(spec.lora.targets) > 1:
        yield ("lora", "targets"), f"`lora.targets` takes {EVERY_LINEAR_LAYER} or names of layers, not both."
    if spec.lora and (both := set(spec.lora.targets) & set(spec.lora.also_train)):
        yield ("lora", "also_train"), f"{min(both)} is in both `lora.targets` and `lora.also_train`. Keep one."
    if blank := [token for token in spec.model.add_tokens if not token.strip()]:
        yield ("model", "add_tokens"), f"`model.add_tokens` has {blank[0]!r}, which is only white space. Remove it."
    for key, place in input_paths(spec):
        if key != ("task",) and paths.exists(place) and paths.is_within(place, spec.output):
            yield ("output",), f"`output` holds {place}, which the run reads. Choose a new or empty folder."


def _quantizer(model: ModelSpec) -> Problems:
    if model.quantize == "nf4" and not find_spec("bitsandbytes"):
        from zlaunch.compat.versions import install_command  # It would slow every spec down by 20 ms.

        yield ("model", "quantize"), f"nf4 needs bitsandbytes. Run {install_command('bitsandbytes')}"


def _frozen_models(spec: Spec) -> Problems:
    for frozen in frozen_models(spec):
        for (_, name), problem in (*_model_files(frozen.model, is_pipeline=False), *_quantizer(frozen.model)):
            base = f"{frozen.adapter} is an adapter, and needs its base: " if frozen.adapter and name == "path" else ""
            problem = frozen.reworded(problem.replace(BUILDING_ON_AN_ADAPTER, MERGING))
            yield _key(frozen.key_for(str(name))), base + problem


def _key(dotted: str) -> Key:
    return tuple(int(part) if part.isdigit() else part for part in dotted.split("."))


def _distill(spec: Spec) -> Problems:
    if not (distill := spec.distill):
        return
    of_sampling = {
        "distill.max_new_tokens": distill.max_new_tokens,
        "distill.sampling_temperature": distill.sampling_temperature,
        "train.cache_tokens": spec.train.cache_tokens != "auto",
        "zero.gather_for_generation": spec.zero.gather_for_generation != "auto",
    }
    for key in () if distill.on_policy else filter(of_sampling.get, of_sampling):
        yield _key(key), f"`{key}` is for the student's own answers. Remove it, or set `distill.on_policy`."
    if distill.on_policy == 1 and distill.ce_weight:
        yield ("distill", "ce_weight"), "`distill.ce_weight` is for the data's answers, and `on_policy: 1` uses none."
    if distill.on_policy == 1 and spec.data.train_on != "answers":
        yield ("data", "train_on"), "`data.train_on` is for the data's answers, and `distill.on_policy: 1` uses none."
    if distill.on_policy and spec.train.batch_tokens:
        yield (
            ("train", "batch_tokens"),
            "under `distill.on_policy`, a step's tokens are not known ahead. Set `train.batch_size` in its place.",
        )


def _grpo(spec: Spec) -> Problems:
    if not (grpo := spec.grpo):
        return
    if (spec.train.epsilon or 0) >= LEAST_CLIPPING_RANGE:
        yield ("train", "epsilon"), f"`train.epsilon` is the optimizer's, and no clipping range. {ONE_UPDATE}"
    # A stored run has the default, which changes nothing.
    if not grpo.beta and spec.lora and spec.lora.init and spec.train.reference == "base":
        yield ("train", "reference"), "with no KL term there is no reference. Set `grpo.beta`, or remove it."
    if grpo.top_k == 1:
        yield ("grpo", "top_k"), "at `top_k: 1`, all completions of a prompt are the same, and teach nothing. Raise it."
    if spec.data.max_length and spec.data.max_length <= grpo.max_new_tokens:
        yield (
            ("data", "max_length"),
            f"`data.max_length` holds a prompt and its completion, so it must be over `grpo.max_new_tokens`, "
            f"which is {grpo.max_new_tokens:,}.",
        )


def _long_rows(spec: Spec) -> Problems:
    asked = {
        ("zero", "sequence_parallel"): spec.zero.ranks_per_row > 1,
        ("zero", "offload_activations"): spec.zero.offload_activations is True,
        ("train", "tiled_mlp"): spec.train.tiled_mlp is True,
    }
    if spec.is_custom:
        for key in filter(asked.get, asked):
            yield key, f"`{'.'.join(key)}` is for the built-in tasks, and your own code runs its models. Remove it."
    elif spec.zero.offload_activations is True and not spec.train.gradient_checkpointing:
        yield (
            ("zero", "offload_activations"),
            "`zero.offload_activations` moves what gradient checkpointing saves. "
            "Remove it, or `train.gradient_checkpointing: false`.",
        )


def _model_files(model: ModelSpec, is_pipeline: bool) -> Problems:
    is_single_file = is_pipeline and paths.exists(model.path) and Path(model.path).is_file()
    if not paths.is_hub_id(model.path):
        if not paths.exists(model.path):
            yield ("model", "path"), not_found("model" if is_pipeline else "model folder", model.path)
        elif not is_single_file and (problem := _wrong_model_folder(model.path, is_pipeline)):
            yield ("model", "path"), problem
        if model.revision:
            yield ("model", "revision"), "`model.revision` is for hub models, and this one is a folder. Remove it."
    if model.config and is_pipeline:
        if not is_single_file:
            yield ("model", "config"), "`model.config` is for a model that is a single file. Remove it."
        elif not paths.is_hub_id(model.config) and not paths.exists(f"{model.config}/model_index.json"):
            yield ("model", "config"), f"{model.config} has no model_index.json. Give a diffusers pipeline."
    template = model.chat_template
    if template and not (template in CHAT_TEMPLATES or is_jinja(template) or paths.exists(template)):
        yield (
            ("model", "chat_template"),
            f"`model.chat_template` takes a name ({', '.join(CHAT_TEMPLATES)}), Jinja text or a Jinja file, "
            f"and there is no file {template[:200]}.",
        )


def _wrong_model_folder(folder: str, is_pipeline: bool) -> str | None:
    def has(name: str) -> bool:
        return Path(folder, name).is_file()

    needed, kind = ("model_index.json", "whole pipeline") if is_pipeline else ("config.json", "transformers model")
    # Some trainers save a config.json beside an adapter.
    has_weights = any(file for stem in ("model", "pytorch_model") for file in Path(folder).glob(f"{stem}[.-]*"))
    is_adapter = has("adapter_config.json") or has("pytorch_lora_weights.safetensors")
    if is_adapter and not (has(needed) and (has_weights or is_pipeline)):
        return f"{folder} is an adapter, and no {kind}. {BUILDING_ON_AN_ADAPTER}"
    if has(needed):
        return None
    if has("model_index.json"):
        return f"{folder} has no {needed}. It is a diffusers pipeline: write `task: diffusion`."
    return f"{folder} has no {needed}. Give the folder of a {kind}."


def _prior(prior: PriorSpec, places: list[str]) -> Problems:
    has_own_class_images = any(place.lower().endswith((".toml", ".json")) for place in places)  # as kohya's file may
    if not prior.path and not prior.prompt and (prior.count or not has_own_class_images):
        yield ("data", "prior"), "`data.prior` needs the `prompt` to draw its images from, or their `path`."
    if prior.path and prior.count:
        yield ("data", "prior", "count"), "`data.prior.count` is how many images to draw, and `path` has them."
    if prior.path and not is_there(prior.path):
        yield ("data", "prior", "path"), not_found("file or folder", prior.path)
