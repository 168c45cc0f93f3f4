"""The chat templates that `model.chat_template` takes by name. None has a place for tools, reasoning or images."""

from typing import NamedTuple


class NamedTemplate(NamedTuple):
    text: str
    markers: tuple[str, ...] = ()  # Each must be one token of the tokenizer. Any other marker may be ordinary text.


# A format with no system role puts the system prompt before the first question, as `opening`.
_WITHOUT_SYSTEM_ROLE = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% for message in (messages[1:] if has_system else messages) %}"
    "{% set opening = messages[0].content + '\\n\\n' if has_system and loop.first else '' %}"
)

CHAT_TEMPLATES = {
    # This one is for base models, which have no template and no tokens for roles.
    "plain": NamedTemplate(
        "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
        "{{ eos_token if message.role == 'assistant' else '' }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:\n{% endif %}"
    ),
    "chatml": NamedTemplate(
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        ("<|im_start|>", "<|im_end|>"),
    ),
    "llama3": NamedTemplate(
        "{{ bos_token or '' }}{% for message in messages %}<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
        "{{ message.content | trim }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "gemma": NamedTemplate(
        "{{ bos_token or '' }}" + _WITHOUT_SYSTEM_ROLE + "<start_of_turn>"
        "{{ 'model' if message.role == 'assistant' else message.role }}\n"
        "{{ opening }}{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        ("<start_of_turn>", "<end_of_turn>"),
    ),
    "mistral": NamedTemplate(
        "{{ bos_token or '' }}" + _WITHOUT_SYSTEM_ROLE + "{% if message.role == 'user' %}"
        "[INST] {{ opening }}{{ message.content }}[/INST]"
        "{% elif message.role == 'assistant' and not opening %}{{ ' ' + (message.content | trim) + eos_token }}"
        "{% else %}{{ raise_exception('this format has no place here for a turn of the ' + message.role) }}"
        "{% endif %}{% endfor %}"
    ),
    "phi3": NamedTemplate(
        "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}",
        ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    ),
    "zephyr": NamedTemplate(
        "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    ),
}
