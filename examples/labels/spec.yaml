# A chat model learns to answer with the label.
task: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/labels/tickets.csv
  columns: {text: prompt, label: completion}
  system: Reply billing, delivery, account, bug or praise.
  eval: 0.2
output: runs/labels
lora: {rank: 8}
train: {epochs: 1, batch_size: 8, learning_rate: 2e-3}
eval: {every: epoch, max_new_tokens: 4}
