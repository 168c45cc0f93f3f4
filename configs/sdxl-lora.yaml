# An SDXL LoRA for a style, from a few dozen captioned images. Not yet run on the published weights.
#   zlaunch train configs/sdxl-lora.yaml data.path=MY_IMAGES
task: diffusion
model: stabilityai/stable-diffusion-xl-base-1.0
data:
  path: lambdalabs/naruto-blip-captions   # or a folder of images with .txt captions
  resolution: 1024
  caption_dropout: 0.05
output: runs/sdxl-lora
lora: {rank: 16}
train:
  steps: 1500
  batch_size: 4
  warmup_steps: 50
  snr_gamma: 5
eval:
  every: 250
  prompts: ["a man with white hair and a green vest", "a lighthouse at dusk"]
  inference_steps: 25
