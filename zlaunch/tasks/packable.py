"""The architectures whose rows can be joined. For each, tests/tasks/test_packing.py compares joined and single rows.

Read the model's code too before you add one, since some config may turn on what a tiny one lacks. Nothing may pass
between tokens outside attention (as in lfm2), and every position must come from `position_ids` (unlike in llama4).
"""

_NAMES = """
apertus arcee bitnet codegen cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone exaone4 flex_olmo
gemma gemma2 gemma3 gemma3_text gemma4_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss gptj
granite granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe internlm3 jais2 llama minicpm3 minimax_m2
ministral ministral3 mistral mixtral nanochat nemotron olmo olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2
qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2 vaultgemma
"""
PACKABLE = frozenset(_NAMES.split())
