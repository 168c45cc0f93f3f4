task: diffusion
model:
  path: base
data:
  path:
  - data
  columns: {}
  shuffle: true
  resolution: 16
  buckets: true
  flip: false
  caption_dropout: 0.0
  cache: true
output: /tmp/stored/diffusion/run
lora:
  rank: 2
  alpha: 4
  dropout: 0.0
  targets:
  - attn2.to_v
train:
  components:
  - unet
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
  timestep_sampling: uniform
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
  inference_steps: 50
  guidance: 7.5
export:
  merge: false
  dtype: auto
