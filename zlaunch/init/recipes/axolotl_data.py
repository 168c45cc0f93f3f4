"""axolotl's datasets, with their prompt formats and chat templates."""

import re

from zlaunch.init.ledger import Config, Outcome
from zlaunch.init.recipes.datasets import (
    ROLES,
    TURN_KEYS,
    Dataset,
    held_out,
    loaded_by_datasets,
    names_in_turns,
    put_datasets,
)
from zlaunch.init.recipes.recipe import Recipe, Template, own_templates, template
from zlaunch.spec.entries import has_splits
from zlaunch.spec.prompt_format import ALPACA, texts_of
from zlaunch.spec.schema import DatasetSpec

TEMPLATES = {
    "chatml": Template("chatml"),
    "llama3": Template("llama3"),
    "gemma": Template("gemma"),
    "phi_35": Template("phi3"),
    **own_templates(
        {
            "qwen": "qwen_25 qwen3 qwen3_5 qwen2_vl",
            "gemma": "gemma3 gemma3n gemma4 gemma4_unified",
            "llama": "llama3_2_vision llama4",
            "llava": "llava",
            "phi": "phi_3 phi_4",
            "[mp]i[sx]tral": "mistral_v1 mistral_v2v3 mistral_v3_tekken mistral_v7_tekken pixtral",
            "deepseek": "deepseek_v2 deepseek_v3",
            "cohere|command|aya": "cohere aya command_a",
            "falcon": "falcon_h1",
            "jamba": "jamba",
            "exaone": "exaone exaone4",
            "nemotron": "nemotron_h",
        }
    ),
}
# The columns that each `type` of preference data reads. The template's name comes before it, as in chatml.intel.
PAIRS = {
    "intel": {"question": "prompt"},
    "argilla": {"instruction": "prompt", "chosen_response": "chosen", "rejected_response": "rejected"},
    "icr": {"input": "prompt"},
    "prompt_pairs": {},
    "ultra": {},
    "argilla_chat": {},
}
# Likewise for KTO, whose rows also have a `label`.
LABELLED = {
    "intel": {"question": "prompt"},
    "argilla": {"instruction": "prompt", "completion": "completion"},
    "prompt_pairs": {},
    "ultra": {},
    "argilla_chat": {"completion": "messages"},
}
# The columns of an answer, which a `type` that is a section names, and may give a format.
ANSWERS = {"dpo": ("chosen", "rejected"), "kto": ("completion", "label")}
CHATS = ("chat_template", "axolotl.integrations.kd.chat_template")
TRANSFORM = (
    "zlaunch runs no transform, so the model and the rewards would get the rows as they are stored. Save the "
    "transformed rows once, and put that file in `data.path`: docs/recipes.md has the lines."
)
# What stands around Alpaca's two system prompts, and the question with and without an input, in each `alpaca:STYLE`.
ALPACA_STYLES = {
    "alpaca:chat": ("SYSTEM: {}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"),
    "alpaca:chatml": (
        "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n",
        "{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "alpaca:phi": (
        "<|system|>\n{}<|end|>\n<|user|>\n",
        "{instruction}<|end|>{input}<|assistant|>",
        "{instruction}<|end|>\n<|assistant|>\n",
    ),
}


def chat_template(recipe: Recipe) -> None:
    """A dataset may have a template of its own, where a spec has one for all."""
    sections = [recipe.config, *(e for name in ("datasets", "test_datasets") for e in _entries(recipe, name))]
    written = ([s for name in ("chat_template_jinja", "chat_template") if (s := c[name]).text] for c in sections)
    chosen = [settings[0] for settings in written if settings]
    for setting in chosen:
        if setting.text != chosen[-1].text:
            setting.refuse(f"A spec has one chat template, which is that of `{chosen[-1].name}`.")
        elif setting.key[-1] == "chat_template_jinja":
            recipe.put("model.chat_template", setting.text, setting)
        elif setting.word.startswith("tokenizer_default"):
            setting.settle(Outcome.NEEDLESS, "zlaunch does the same.")
        else:
            template(recipe, setting, TEMPLATES)
    for section in sections:
        section["chat_template"].settle(Outcome.NEEDLESS, "`chat_template_jinja` counts in its place.")


def _entries(recipe: Recipe, name: str) -> list[Config]:
    return list(recipe.config.sections(name).values())


def data(recipe: Recipe) -> None:
    for name, key in (("datasets", "data.path"), ("test_datasets", "data.eval")):
        put_datasets(recipe, key, [_dataset(recipe, key, entry) for entry in _entries(recipe, name)])
    held_out(recipe, recipe["val_set_size"])
    if (shuffle := recipe["shuffle_merged_datasets"]).value is False:
        shuffle.settle(Outcome.NEEDLESS, "axolotl's sampler shuffles the rows all the same.")
    if recipe.task in ("sft", "distill"):
        inputs = recipe["train_on_inputs"]
        recipe.put("data.train_on", "all" if inputs.is_on else "answers", inputs)
    recipe.needless("This objective does not read it.", "train_on_inputs")
    if recipe.task == "grpo":
        why = "In GRPO, axolotl reads prompts whole, and so does zlaunch."
        recipe.needless(why, "skip_prepare_dataset", "sequence_len", "excess_length_strategy")
        return
    if (raw := recipe["skip_prepare_dataset"]).is_on:
        why = "With `skip_prepare_dataset`, axolotl trains rows of any length, and so does zlaunch by default."
        recipe.needless(why, raw.name, "sequence_len", "excess_length_strategy")
        return
    raw.settle(Outcome.NEEDLESS, "It is off.")
    recipe.carry(recipe["sequence_len"], "data.max_length")
    excess = recipe["excess_length_strategy"]
    are_text = [entry["type"].word == "completion" for entry in _entries(recipe, "datasets")]
    if any(are_text):
        change = "" if all(are_text) else "Text is split as in axolotl, but a chat that is too long is truncated."
        recipe.put("data.overflow", "auto", excess, change=change)
    elif recipe.task == "reward":
        recipe.put("data.overflow", "truncate")
        recipe.needless("axolotl cuts the end of a reward model's rows.", "excess_length_strategy")
    elif excess.word == "raise":
        recipe.put("data.overflow", "drop", excess, change="Rows that are too long are dropped and counted.")
    else:
        recipe.carry(excess, "data.overflow")


def _dataset(recipe: Recipe, key: str, entry: Config) -> Dataset:
    dataset = loaded_by_datasets(key, entry, entry["path"], entry["name"])
    if key == "data.eval" and entry["split"].is_unset and all(has_splits(DatasetSpec(path=p)) for p in dataset.places):
        dataset.put("split", "test", entry["path"])
    kind = entry["type"]
    style, _, layout = kind.word.partition(".")
    named = {"dpo": PAIRS, "kto": LABELLED}.get(recipe.task, {})
    if recipe.task in ("dpo", "kto", "grpo") and _is_as_stored(entry):
        if all(map(_is_as_stored, (*_entries(recipe, "datasets"), *_entries(recipe, "test_datasets")))):
            recipe.put("data.template", False, kind)
        else:
            (kind if kind.text else entry["path"]).alter("Rows of plain text get the chat template, as the others do.")
    elif recipe.task == "grpo" and kind.text:
        recipe.put("data.template", False)  # for the rows that the transform makes
        kind.refuse(TRANSFORM)
    elif recipe.task in ANSWERS and kind.is_unset:
        _own_columns(recipe, dataset, entry.section("type"))
    elif recipe.objective == "orpo" and kind.word == "chat_template.argilla":
        for side in ("chosen", "rejected"):
            dataset.column(side, side, kind)
    elif recipe.task == "reward" and kind.word in ("bradley_terry.chat_template", "bradley_terry.llama3.icr"):
        dataset.column("input", "prompt", kind)
        if "llama3" in kind.word:
            template(recipe, kind, {kind.word: TEMPLATES["llama3"]})
    elif recipe.task == "dpo" and style == "chat_template" and layout in ("", "default", "argilla_chat"):
        if layout != "argilla_chat":
            dataset.column(entry["field_messages"].text or "messages", "prompt", entry["field_messages"], kind)
        for side in ("chosen", "rejected"):
            dataset.column(entry[f"field_{side}"].text or side, side, entry[f"field_{side}"], kind)
        _turns(entry)
    elif style in ("chatml", "llama3") and layout in named:
        for theirs, ours in named[layout].items():
            dataset.column(theirs, ours, kind)
        template(recipe, kind, {kind.word: TEMPLATES[style]})
    elif recipe.task in ("sft", "distill") and kind.word in CHATS:
        entry["logprobs_field"].settle(Outcome.NEEDLESS, "The teacher of `distill.teacher` computes them anew.")
        dataset.column(entry["field_messages"].text or "messages", "messages", entry["field_messages"], kind)
        if (tools := entry["field_tools"]).text:
            dataset.column(tools.text, "tools", tools)
        _turns(entry)
    elif recipe.task == "sft" and kind.word in (ALPACA, "alpaca:instruct"):
        dataset.put("prompt_format", ALPACA, kind)
    elif recipe.task == "sft" and kind.word in ALPACA_STYLES:
        around, *questions = ALPACA_STYLES[kind.word]
        systems = (around.format(text.partition("\n")[0]) for text in texts_of(ALPACA))
        dataset.put("prompt_format", [system + asked for system, asked in zip(systems, questions, strict=True)], kind)
        dataset.column("output", "completion")
    elif recipe.task == "sft" and kind.word == "completion":
        dataset.column(entry["field"].text or "text", "text", entry["field"], kind)
    elif recipe.task == "sft" and entry["type.format"].text:
        _own_format(dataset, entry.section("type"))
    else:
        for setting in entry.under("type") or [entry["path"]]:
            setting.refuse("zlaunch has no such `type` of dataset. Give its entry `columns` or a `prompt_format`.")
    return dataset


def _is_as_stored(entry: Config) -> bool:
    """Whether TRL gets the rows as they are, and so joins their texts bare."""
    return all(setting.is_unset for setting in entry.under("type")) or entry["type"].word.startswith("passthrough")


def _own_columns(recipe: Recipe, dataset: Dataset, kind: Config) -> None:
    """Converts preference data whose columns and prompt the recipe spells out."""
    for name in ANSWERS[recipe.task]:
        dataset.column(kind[f"field_{name}"].text or name, name, kind[f"field_{name}"])
        if (form := kind[f"{name}_format"]).text not in ("", f"{{{name}}}"):
            form.refuse("zlaunch trains an answer as it is, and then the stop token.")
        form.settle(Outcome.NEEDLESS, "It is the answer as it is.")
    form, columns = kind["prompt_format"], {name: kind[f"field_{name}"] for name in ("prompt", "system")}
    text = re.sub(r"\{(prompt|system)\}", lambda n: f"{{{columns[n[1]].text or n[1]}}}", form.text or "{prompt}")
    dataset.put("prompt_format", text, form, *columns.values())


def _own_format(dataset: Dataset, kind: Config) -> None:
    """Converts a prompt that the recipe spells out, for rows with an input and for those without."""
    forms = (kind["format"], kind["no_input_format"])
    columns = {name: kind[f"field_{name}"] for name in ("instruction", "input")}
    system, around = kind["system_prompt"], kind["system_format"]
    opening = (around.text or "{system}").replace("{system}", system.text) if system.text else ""
    full, short = (
        opening.replace("{", "{{").replace("}", "}}")
        + re.sub(r"\{(instruction|input)\}", lambda n: f"{{{columns[n[1]].text or n[1]}}}", form.text)
        for form in forms
    )
    if not forms[1].text or (full != short and ("{input}" not in forms[0].text or "{input}" in forms[1].text)):
        forms[0].refuse("zlaunch chooses between two texts by a column that only `format` names. Give both.")
        short = full
    dataset.put("prompt_format", full if full == short else [full, short], *forms, *columns.values(), system, around)
    dataset.column(kind["field_output"].text or "output", "completion", kind["field_output"])


def _turns(entry: Config) -> None:
    fields = {
        "message_field_role message_property_mappings.role": TURN_KEYS["role"],
        "message_field_content message_property_mappings.content": TURN_KEYS["content"],
        "field_thinking": ("reasoning_content", "reasoning", "thinking"),
        "message_field_training": ("train", "training", "weight"),
        "message_field_training_detail": ("train_detail", "training_detail"),
    }
    for names, read in fields.items():
        for name in names.split():
            names_in_turns(entry[name], read)
    for setting in entry.under("roles"):
        names_in_turns(setting, ROLES.get(setting.key[-1], ()))
