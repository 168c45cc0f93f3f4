# Teaches a small chat model that brief answers are good and long ones bad: the loss falls from 0.5. It needs no GPU.
# For a job of your own, change `model`, `data.path` and `train`. Relative paths start at the working directory.
task: kto

# A hub id or a folder. It should follow instructions already.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # 40 model-written rows, each a prompt, one answer and a label: true if the answer is good, false if it is bad.
  path: $data
  eval: 0.2                 # the share of rows for validation: 8 of these

# The run folder. The result goes to model/ in it, and the same command resumes a run that was stopped.
output: $output

# Leave this section out to train every weight, with a learning rate near 1e-6.
lora:
  rank: 16

train:
  epochs: 3
  batch_size: 8             # answers per step, over all GPUs
  learning_rate: 5e-5       # 1e-5 is usual for a LoRA on more data
  beta: 0.1                 # a higher one keeps the model nearer to its reference
  # desirable_weight: 2     # for data with few good answers; undesirable_weight is for few bad ones

# The validation loss, and answers to these prompts, are shown before, during and after training.
eval:
  every: 6
  prompts: [$prompt]
  max_new_tokens: 24

# zero:
#   offload: all            # for a model that does not fit: `zlaunch plan` says whether it does
# export:
#   merge: true             # also write base + LoRA as one model
