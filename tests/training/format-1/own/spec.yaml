task: task.py:Stored
model: ./base
output: run
lora:
  rank: 2
  targets:
  - v_proj
train:
  steps: 2
  batch_size: 4
  learning_rate: 0.01
  schedule: constant
launch:
  processes: 3
  device: cpu
