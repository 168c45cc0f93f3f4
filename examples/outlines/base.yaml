# run.py first teaches its random pipeline to draw a shape of a named colour, anywhere. This is the ControlNet's base.
task: diffusion
model: runs/outlines/untrained
data: runs/outlines/images
output: runs/outlines/base
train:
  steps: 250
  batch_size: 32
  learning_rate: 3e-3
  warmup_steps: 20
