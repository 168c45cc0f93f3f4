task: sft
model:
  path: base
  trust_remote_code: false
  attention: sdpa
data:
  path:
  - data
  columns: {}
  shuffle: true
  max_length: 2048
output: /tmp/stored/sft/run
lora:
  rank: 2
  alpha: 8
  dropout: 0.0
  targets:
  - down_proj
  - q_proj
  also_train: []
  init: init
train:
  steps: 4
  batch_size: 3
  micro_batch_size: 1
  optimizer: adamw
  learning_rate: 0.001
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  precision: fp32
  gradient_checkpointing: false
  seed: 0
  ema: 0.5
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
  every: 2
  keep: 2
eval:
  every: 500
  prompts: []
  max_new_tokens: 64
export:
  merge: false
  dtype: fp32
