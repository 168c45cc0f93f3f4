"""The names on the Hugging Face Hub of ModelScope's models and datasets, as ms-swift's registry pairs them."""

import re
from dataclasses import dataclass, field
from typing import Any

# The owner on the Hugging Face Hub, for the names that begin so on ModelScope. The first match counts.
OWNERS = {
    r"ZhipuAI/(chat)?glm": "zai-org",
    r"openai-mirror/": "openai",
    r"nv-community/": "nvidia",
    r"Tencent-(Hunyuan|YouTu-Research)/": "tencent",
    r"Shanghai_AI_Laboratory/": "internlm",
    r"MiniMax/": "MiniMaxAI",
    r"01ai/": "01-ai",
    r"openmoss/": "OpenMOSS-Team",
    r"PaddlePaddle/ERNIE": "baidu",
    r"LLM-Research/(Meta-)?Llama-(?!.*(bnb|int4))": "meta-llama",
    r"(LLM-Research|AI-ModelScope)/(pali)?gemma": "google",
    r"LLM-Research/Phi": "microsoft",
    r"LLM-Research/Mistral": "mistralai",
}
# On the Hugging Face Hub, these owners are missing or are somebody else.
OTHER_OWNERS = re.compile(
    r"(AI-ModelScope|LLM-Research|ZhipuAI|swift|modelscope|iic|damo|TeleAI|TongyiFinance|colossalai|SUSTC|Fengshenbang"
    r"|InfiniAI|gongjy|ChineseAlpacaGroup)/"
)


def model_on_the_hub(name: str) -> str | None:
    """Most makers have one name on both hubs. None is for a copy whose original is not known."""
    if owner := next((owner for start, owner in OWNERS.items() if re.match(start, name, re.IGNORECASE)), None):
        return f"{owner}/{name.partition('/')[2]}"
    return None if OTHER_OWNERS.match(name) else name


@dataclass(frozen=True)
class Mirror:
    """A dataset that ms-swift knows: its copy on the Hugging Face Hub, and what ms-swift does to its rows."""

    path: str
    settings: dict[str, Any] = field(default_factory=dict)  # of its entry in a spec
    change: str = ""


SELF_COGNITION = "modelscope/self-cognition"
# These are the datasets of ms-swift's guides. It knows a few hundred more, many through code of their own.
MIRRORS = {
    "AI-ModelScope/alpaca-gpt4-data-en": Mirror("vicgalle/alpaca-gpt4"),
    "AI-ModelScope/alpaca-gpt4-data-zh": Mirror(
        "llm-wizard/alpaca-gpt4-data-zh", change="An input keeps the label that ms-swift strips from its start."
    ),
    "AI-ModelScope/LongAlpaca-12k": Mirror(
        "Yukang/LongAlpaca-12k", change='An answer keeps the "Answer: " that ms-swift strips from its start.'
    ),
    "AI-ModelScope/LaTeX_OCR": Mirror(
        "linxy/LaTeX_OCR",
        {
            "split": "train+validation+test",
            "columns": {"text": "completion"},
            "prompt": "Using LaTeX to perform OCR on the image.",
        },
    ),
    "liucong/Chinese-DeepSeek-R1-Distill-data-110k-SFT": Mirror("Congliu/Chinese-DeepSeek-R1-Distill-data-110k-SFT"),
    "ZhipuAI/LongWriter-6k": Mirror("zai-org/LongWriter-6k"),
    "AI-MO/NuminaMath-CoT": Mirror("AI-MO/NuminaMath-CoT"),
    "AI-MO/NuminaMath-TIR": Mirror("AI-MO/NuminaMath-TIR"),
    "open-r1/DAPO-Math-17k-Processed": Mirror("open-r1/DAPO-Math-17k-Processed", {"subset": "all"}),
    "AI-ModelScope/orpo-dpo-mix-40k": Mirror(
        "mlabonne/orpo-dpo-mix-40k", change="It keeps the rows from toxic-dpo-v0.2, which ms-swift leaves out."
    ),
    "AI-ModelScope/ultrafeedback-binarized-preferences-cleaned-kto": Mirror(
        "argilla/ultrafeedback-binarized-preferences-cleaned-kto"
    ),
    "hjh0119/shareAI-Llama3-DPO-zh-en-emoji": Mirror(
        "shareAI/DPO-zh-en-emoji",
        {"columns": {"question": "prompt", "answer_zh": "chosen", "answer_en": "rejected"}},
        "Emoji keep the variation selector that ms-swift strips.",
    ),
    "swift/RLAIF-V-Dataset": Mirror("openbmb/RLAIF-V-Dataset", {"columns": {"question": "prompt"}}),
    "swift/self-cognition": Mirror(SELF_COGNITION),
}
