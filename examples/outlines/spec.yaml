# run.py makes the base and the pictures, and then trains the ControlNet with this spec.
task: diffusion
model: runs/outlines/base/model
data:
  path: runs/outlines/images
  control: runs/outlines/controls
  eval: 0.05
output: runs/outlines/run
train:
  steps: 250
  batch_size: 32
  learning_rate: 3e-3
  warmup_steps: 20
eval:
  every: 125
  prompts: [{prompt: red, image: runs/outlines/outline.png}]
  inference_steps: 10
  guidance: 1
