# run.py makes the model and the clips, and then trains with this spec.
task: diffusion
model: runs/moving/base
data:
  path: runs/moving/clips
  resolution: 32
  frames: 9
  eval: 0.05
  caption_dropout: 0.1
output: runs/moving/run
train:
  steps: 400
  batch_size: 16
  learning_rate: 4e-3
  warmup_steps: 30
  ema: 0.98
eval:
  every: 200
  prompts:
    - {prompt: a ball moves left, image: runs/moving/ball.png}
    - {prompt: a ball moves up, image: runs/moving/ball.png}
  inference_steps: 10
  guidance: 2
