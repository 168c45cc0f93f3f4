task: sft
model: base
data:
  path: data
output: run
lora:
  init: init
train:
  steps: 4
  batch_size: 3
  learning_rate: 0.001
  schedule: constant
  ema: 0.5
launch:
  processes: 3
  device: cpu
checkpoint:
  every: 2
