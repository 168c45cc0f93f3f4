# Trains every weight. Put in your own model and data: zlaunch train configs/full.yaml model=NAME data=FILE
task: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/captain.jsonl
  eval: 0.1
output: runs/full
train:
  epochs: 2
  learning_rate: 2e-5
