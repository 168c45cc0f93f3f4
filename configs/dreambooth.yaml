# DreamBooth: a LoRA of one subject, from a handful of images with no captions. Not yet run on the published weights.
#   zlaunch train configs/dreambooth.yaml data.path=MY_IMAGES
task: diffusion
model: stable-diffusion-v1-5/stable-diffusion-v1-5
data:
  path: diffusers/dog-example
  prompt: a photo of sks dog
  prior:                        # the base model draws other dogs, so that it does not forget them
    prompt: a photo of a dog
    count: 200
output: runs/dreambooth
lora: {rank: 8}
train:
  components: [unet, text_encoder]
  learning_rate: {unet: 1e-4, text_encoder: 5e-5}
  schedule: constant
  steps: 800
  batch_size: 2
eval:
  every: 100
  prompts: ["a photo of sks dog in a bucket", "a photo of a dog"]
  inference_steps: 25
