# A chat model is never shown a label. It learns from whether its own replies were right.
task: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/labels/tickets.csv
  columns: {text: prompt}
  system: Reply billing, delivery, account, bug or praise.
  eval: 0.2
output: runs/labels-grpo
grpo: {rewards: "examples/labels/rewards.py:right_label", generations: 8, max_new_tokens: 8}
lora: {rank: 8}
train: {epochs: 4, batch_size: 8, learning_rate: 2e-4}
eval: {every: epoch}
