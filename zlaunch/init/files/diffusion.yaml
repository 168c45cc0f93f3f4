# Teaches Stable Diffusion a flat poster style. Training it wants a GPU; `zlaunch rehearse` needs none.
# This spec has run on a tiny pipeline of the same classes, and not yet on the published weights.
# For a job of your own, change `model`, `data.path` and `train`. Relative paths start at the working directory.
task: diffusion

# A hub id, a diffusers folder, or a single SD or SDXL file.
model: stable-diffusion-v1-5/stable-diffusion-v1-5

data:
  # 12 images that zlaunch drew, each with its caption in a .txt file of the same name.
  path: $data
  flip: true                # mirror half of the images
  # resolution: 512         # by default, the model's own

# The run folder. The result goes to model/ in it, and the same command resumes a run that was stopped.
output: $output

# Leave this section out to train every weight.
lora:
  rank: 16

train:
  steps: 300
  batch_size: 4             # images per step, over all GPUs
  # learning_rate: 1e-4     # by default, this for a LoRA and 1e-5 in full
  # components: [unet, text_encoder]    # by default, only the denoiser trains

# Images for these prompts go to samples/ before, during and after training.
eval:
  every: 100
  prompts: [$prompt]
  inference_steps: 25

# zero:
#   offload: all            # for a model that does not fit: `zlaunch plan` says whether it does
