# Teaches a small chat model to talk like a ship's captain. Run it from the repository's root: make demo
task: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/captain.jsonl
  eval: 0.11              # 8 of the 72 rows
output: runs/demo
lora:
  rank: 16
train:
  epochs: 3
  batch_size: 8
  learning_rate: 1e-3     # high, since there are only 24 steps
eval:
  every: 12
  prompts: ["What is the capital of Spain?"]
  max_new_tokens: 24
