# Trains a small model to score brief answers above long ones. It needs no GPU.
# For a job of your own, change `model`, `data.path` and `train`. Relative paths start at the working directory.
task: reward

# A hub id or a folder: a decoder, an encoder such as RoBERTa, or a reward model. It gets a head with one output.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # 40 model-written rows, each a prompt with a chosen and a rejected answer.
  # Rows with a prompt, a completion and a score work too.
  path: $data
  eval: 0.2                 # the share of rows for validation: 8 of these

# The run folder. The result goes to model/ in it, and the same command resumes a run that was stopped.
output: $output

# Leave this section out to train every weight, with a learning rate near 1e-5. The head trains whole either way.
lora:
  rank: 16

train:
  epochs: 3
  batch_size: 8             # pairs per step, over all GPUs
  learning_rate: 2e-4
  center_rewards: 0.01      # keeps the mean score near 0

# The validation loss, and the share of held-out pairs that are ranked right, are shown as it trains.
eval:
  every: 6

export:
  merge: true               # also write base + LoRA as one model, in merged/, which any program loads as it is

# zero:
#   offload: all            # for a model that does not fit: `zlaunch plan` says whether it does
# checkpoint:
#   every: epoch
