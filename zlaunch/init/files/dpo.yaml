# Trains a small chat model to rank brief answers above long ones: the loss falls from 0.693. It needs no GPU.
# For a job of your own, change `model`, `data.path` and `train`. Relative paths start at the working directory.
task: dpo

# A hub id or a folder. It should follow instructions already.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # 40 model-written rows, each a prompt with a chosen and a rejected answer.
  path: $data
  eval: 0.2                 # the share of rows for validation: 8 of these

# The run folder. The result goes to model/ in it, and the same command resumes a run that was stopped.
output: $output

# Leave this section out to train every weight, with a learning rate near 1e-6.
lora:
  rank: 16

train:
  epochs: 3
  batch_size: 8             # pairs per step, over all GPUs
  learning_rate: 5e-5       # 1e-5 is usual for a LoRA; 3e-4 spoils this model's answers within 6 steps
  loss: sigmoid             # or ipo; orpo and simpo need no reference model
  # beta: 0.1               # a higher one keeps the model nearer to its reference

# The validation loss, and answers to these prompts, are shown before, during and after training.
eval:
  every: 6
  prompts: [$prompt]
  max_new_tokens: 24

# zero:
#   offload: all            # for a model that does not fit: `zlaunch plan` says whether it does
# export:
#   merge: true             # also write base + LoRA as one model
