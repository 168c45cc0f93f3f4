"""Tiny models of the real classes, with odd sizes so that partitions need padding, and rows to train them on."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, START, END = 1, 2, 3, 4
VOCABULARY = 263
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LLAMA = {"hidden_size": 20, "intermediate_size": 37, "head_dim": 10, "num_hidden_layers": 2, "initializer_range": 0.1}
# Given to whichever architecture has a key of that name.
SMALL = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "decoder_ffn_dim"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "mamba_d_head"], 16),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "rotary_dim", "mamba_d_state"], 8),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "n_layers", "mamba_n_heads"], 4),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "decoder_layers"], 2),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "linear_num_key_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **{"linear_num_value_heads": 2, "mamba_d_ssm": 64, "num_kv_shared_layers": 0},
    **{"pad_token_id": 0, "bos_token_id": BOS, "eos_token_id": EOS, "is_decoder": True, "is_encoder_decoder": False},
}


def tokenizer(template=CHATML, frame="<s> $A"):
    """One token a byte, a BOS of its own, and EOS as the padding."""
    specials = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
    vocabulary = {text: index for index, text in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def _shrunk(defaults):
    settings = {key: value for key, value in SMALL.items() if key in defaults}
    for key, value in defaults.items():
        if isinstance(value, float) and any(word in key for word in ("drop", "jitter")):
            settings[key] = 0.0
        if isinstance(value, dict) and key.endswith("_config") and "model_type" in value:
            settings[key] = {k: v for k, v in value.items() if not k.endswith("layer_types")} | _shrunk(value)
    return settings


def config(architecture="llama", **settings):
    config_class = transformers.CONFIG_MAPPING[architecture]
    return config_class(**_shrunk(config_class().to_dict()) | (LLAMA if architecture == "llama" else {}) | settings)


def save_model(folder, architecture="llama", dtype=torch.float32, shard_size="1GB", **settings):
    torch.manual_seed(1234)
    model = transformers.AutoModelForCausalLM.from_config(config(architecture, **settings), dtype=dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer().save_pretrained(folder)
    return folder


def rows(count, seed=0):
    """Prompts and completions of very unequal lengths."""
    generator = random.Random(seed)

    def words(most):
        return " ".join(generator.choices(["red", "fox", "ate", "the", "hen", "7"], k=generator.randint(1, most)))

    return [{"prompt": f"{words(4)}?", "completion": f" {words(9)}."} for _ in range(count)]


def save_rows(path, listed):
    path.write_text("".join(json.dumps(row) + "\n" for row in listed))
    return path
