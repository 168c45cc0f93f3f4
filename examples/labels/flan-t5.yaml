# An encoder-decoder learns to write the label.
task: sft
model: google/flan-t5-small
data:
  path: examples/labels/tickets.csv
  columns: {text: prompt, label: completion}
  system: Is this message about billing, delivery, account, bug or praise?
  eval: 0.2
output: runs/labels-flan-t5
train: {epochs: 3, learning_rate: 5e-4}
eval: {every: epoch, max_new_tokens: 4}
