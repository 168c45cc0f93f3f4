# zlaunch train examples/distil/spec.yaml
task: examples/distil/task.py:Distil
model: distilbert/distilgpt2
options: {teacher: openai-community/gpt2}    # it must have the student's vocabulary
data: {path: examples/captain.jsonl, eval: 0.1}
output: runs/distil
lora: {rank: 8}
train: {epochs: 2, batch_size: 8, learning_rate: 1e-3}
