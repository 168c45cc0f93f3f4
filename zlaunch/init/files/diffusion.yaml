# Teaches Stable Diffusion a flat poster style. Training it wants a GPU; `zlaunch rehearse` needs none.
# This spec has run on a tiny pipeline of the same classes, and not yet on the published weights.
# For a job of your own, change `model`, `data.path` and `train`. Relative paths start at the working directory.
task: diffusion

model:
  # A hub id, a diffusers folder, or a single file.
  path: stable-diffusion-v1-5/stable-diffusion-v1-5
  # quantize: fp8           # or nf4, for a LoRA of a large model on a small card

data:
  # 12 images that zlaunch drew, each with its caption in a .txt file of the same name. `zlaunch data` shows them as
  # they will train. kohya's dataset.toml works here too.
  path: $data
  flip: true                # mirror half of the images
  # resolution: [512, 768]  # one side or several; by default, the model's own
  # trigger: p0ster         # begins each caption that lacks it

# The run folder. The result goes to model/ in it, with a file for ComfyUI beside that.
# The same command resumes a run that was stopped.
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
  # negative: blurry
  # size: 512x768

# zero:
#   offload: all            # for a model that does not fit: `zlaunch plan` says whether it does
