# An encoder gets a new head, with an output for each label.
task: classify
model: distilbert/distilbert-base-uncased
data: {path: examples/labels/tickets.csv, eval: 0.2}
output: runs/labels-distilbert
train: {epochs: 3, learning_rate: 1e-4}
eval: {every: epoch}
