"""The lines that put a language result to use: Python up to an answer, and commands for vLLM, llama.cpp and Ollama.

They go by the files that were written, so a trained, a merged and a rescued result get the same.
"""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from zlaunch.adapters.saved import ADAPTER_CONFIG
from zlaunch.spec import Spec
from zlaunch.spec.prompt_format import as_trained, is_all_formatted

Head = Literal["causal", "seq2seq", "classifier", "reward"]

ANSWER_TOKENS = 64
SCORED_ANSWER = "Hello! How can I help?"
_HEADS_OF_PEFT: dict[str, Head] = {"CAUSAL_LM": "causal", "SEQ_2_SEQ_LM": "seq2seq", "SEQ_CLS": "classifier"}
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Prompting:
    """How training put a prompt to the model. With `chat` unknown, a model that has a chat template chats."""

    chat: bool | None = None
    system: str | None = None
    prompt: str = "Hello!"
    is_formatted: bool = False  # by a `prompt_format`
    ending: str = ""  # what followed each plain text that a reward model scored

    @classmethod
    def of(cls, spec: Spec, chat: bool | None, ending: str = "") -> "Prompting":
        prompt = as_trained(next(iter(spec.eval.texts), cls.prompt), spec.data)
        is_formatted = is_all_formatted(spec.data)
        return cls(False if is_formatted else chat, spec.data.system, prompt, is_formatted, ending)

    def published(self) -> "Prompting":
        """A model card gets published, so it has none of the user's text."""
        prompt = "A PROMPT IN THE FORMAT OF THE TRAINING" if self.is_formatted else Prompting.prompt
        return Prompting(self.chat, self.system and "THE SYSTEM PROMPT OF THE TRAINING", prompt, ending=self.ending)


def answer_lines(folder: Path, final: Path, loading: list[str], prompting: Prompting) -> list[str]:
    """The Python that follows `loading` and prints an answer. `folder` holds the result that will be named `final`."""
    defined = {line.partition(" = ")[0] for line in loading}
    head = _head(folder)
    if not head or "model" not in defined or not (folder / "tokenizer_config.json").exists():
        return []
    lines = []
    reader = "processor" if "processor" in defined else "tokenizer"
    if reader not in defined:
        trust = ", trust_remote_code=True" if _trusts(loading) else ""
        lines += ["from transformers import AutoTokenizer"]
        lines += [f"tokenizer = AutoTokenizer.from_pretrained({str(final)!r}{trust})"]
    if head == "reward":
        return [*lines, *_score_lines(_is_chat(folder, prompting), prompting)]
    if head == "causal" and _is_chat(folder, prompting):
        turns = {"system": prompting.system, "user": prompting.prompt}
        chat = [{"role": role, "content": _content(text, reader)} for role, text in turns.items() if text]
        options = "add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors='pt'"
        lines += [f"chat = {chat!r}", f"inputs = {reader}.apply_chat_template(chat, {options})"]
    else:
        text = "\n\n".join(filter(None, [prompting.system, prompting.prompt]))
        lines.append(f"inputs = {reader}(text={text!r}, return_tensors='pt')")
    inputs = "**inputs.to(model.device)"
    if head == "classifier":
        return [*lines, f"print(model.config.id2label[model({inputs}).logits.argmax().item()])"]
    answer = "output[0, inputs['input_ids'].shape[1]:]" if head == "causal" else "output[0]"
    return [
        *lines,
        f"output = model.generate({inputs}, max_new_tokens={ANSWER_TOKENS}, do_sample=False)",
        f"print({reader}.decode({answer}, skip_special_tokens=True))",
    ]


def serving_lines(folder: Path, final: Path, loading: list[str], prompting: Prompting) -> list[str]:
    """The shell commands that serve a causal model. An adapter is merged first, as servers take only plain ones."""
    if _head(folder) != "causal":
        return []
    trust = ["--trust-remote-code"] if _trusts(loading) else []
    name = final.resolve().parent.name if final.name in ("model", "merged") else final.name
    name = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "model"
    lines = []
    if (folder / ADAPTER_CONFIG).exists():
        adapter = _argument(final)
        final = final.with_name(f"{final.name}-merged")
        lines.append(shlex.join(["zlaunch", "export", adapter, _argument(final), "--merge", *trust]))
    if prompting.chat is False:
        lines.append("# It trained without a chat template, so send text to /v1/completions, written as its rows were.")
    if prompting.system:
        lines.append("# Send the system prompt of data.system with each request.")
    lines += ["# vLLM", shlex.join(["vllm", "serve", _argument(final), "--served-model-name", name, *trust])]
    if any((folder / file).exists() for file in _PROCESSOR_FILES):  # A vision tower needs a GGUF file of its own.
        return lines
    return [
        *lines,
        "# llama.cpp, with the converter from a clone of its repository",
        shlex.join(["python", "llama.cpp/convert_hf_to_gguf.py", _argument(final), "--outfile", f"{name}.gguf"]),
        f"llama-server --model {name}.gguf --jinja",
        "# Ollama, from that file",
        f"echo 'FROM ./{name}.gguf' > {name}.Modelfile && ollama create {name} --file {name}.Modelfile",
    ]


def _score_lines(is_chat: bool, prompting: Prompting) -> list[str]:
    if is_chat:
        turns = {"system": prompting.system, "user": Prompting.prompt, "assistant": SCORED_ANSWER}
        chat = [{"role": role, "content": text} for role, text in turns.items() if text]
        lines = [f"chat = {chat!r}"]
        lines += ["inputs = tokenizer.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors='pt')"]
    else:
        text = "\n\n".join(filter(None, [prompting.system, f"{prompting.prompt} {SCORED_ANSWER}"]))
        ending = f" + {prompting.ending!r}" if prompting.ending else ""
        lines = [f"text = {text!r}", f"inputs = tokenizer(text{ending}, return_tensors='pt')"]
    return [*lines, "print(model(**inputs.to(model.device)).logits[0, 0].item())"]


def _head(folder: Path) -> Head | None:
    if adapter := _settings(folder / ADAPTER_CONFIG):
        if len(((adapter.get("auto_mapping") or {}).get("config") or {}).get("id2label") or ()) == 1:
            return "reward"
        return _HEADS_OF_PEFT.get(adapter.get("task_type") or "")
    config = _settings(folder / "config.json")
    (architecture, *_) = config.get("architectures") or [""]
    if architecture.endswith("ForSequenceClassification"):
        return "reward" if len(config.get("id2label") or ()) == 1 else "classifier"
    if not architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        return None
    return "seq2seq" if config.get("is_encoder_decoder") else "causal"


def _is_chat(folder: Path, prompting: Prompting) -> bool:
    if prompting.chat is not None:
        return prompting.chat
    return (folder / "chat_template.jinja").exists() or "chat_template" in _settings(folder / "tokenizer_config.json")


def _content(text: str, reader: str) -> Any:
    return [{"type": "text", "text": text}] if reader == "processor" else text


def _trusts(loading: list[str]) -> bool:
    return any(line.endswith("trust_remote_code=True)") for line in loading)


def _argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _settings(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}
