# run.py makes the model and the images, and then trains with this spec.
task: diffusion
model: runs/digits/base
data:
  path: runs/digits/images
  eval: 0.05
  caption_dropout: 0.1
output: runs/digits/run
train:
  components: [unet, text_encoder]
  steps: 800
  batch_size: 64
  learning_rate: {unet: 2e-3, text_encoder: 1e-3}
  warmup_steps: 30
  ema: 0.98
eval:
  every: 200
  prompts: [three, seven]
  inference_steps: 20
  guidance: 2
