# A FLUX.1 LoRA. The model is gated: accept its terms, and set HF_TOKEN. Not yet run on the published weights.
#   zlaunch train configs/flux-lora.yaml data.path=MY_IMAGES
# On one GPU of 24 GB, add model.quantize=fp8.
task: diffusion
model: black-forest-labs/FLUX.1-dev
data:
  path: lambdalabs/naruto-blip-captions   # or a folder of images with .txt captions
  resolution: 1024
output: runs/flux-lora
lora: {rank: 16}
train:
  steps: 1500
  batch_size: 4
  schedule: constant
  warmup_steps: 50
  precision: bf16
  gradient_checkpointing: true
eval:
  every: 250
  prompts: ["a man with white hair and a green vest", "a lighthouse at dusk"]
