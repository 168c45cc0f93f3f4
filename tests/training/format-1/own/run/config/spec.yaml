task: task.py:Stored
model:
  path: ./base
  trust_remote_code: false
data:
  shuffle: true
output: run
lora:
  rank: 2
  alpha: 4
  dropout: 0.0
  targets:
  - v_proj
  also_train: []
train:
  steps: 2
  batch_size: 4
  micro_batch_size: 2
  optimizer: adamw
  learning_rate: 0.01
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  precision: fp32
  gradient_checkpointing: false
  seed: 0
zero:
  stage: 3
  offload: none
  deepspeed:
    zero_optimization: {}
launch:
  processes: 3
  device: cpu
  timeout: 1800
checkpoint:
  every: 15m
  keep: 2
eval:
  every: 500
  prompts: []
  max_new_tokens: 64
export:
  dtype: auto
