task: diffusion
model: base
data:
  path: data
  resolution: 16
output: run
lora:
  rank: 2
  targets:
  - attn2.to_v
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
