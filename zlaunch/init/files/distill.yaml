# Teaches a small chat model to predict as a larger one does: the KL between them falls. It needs no GPU.
# For a job of your own, change `model`, `distill`, `data.path` and `train`. Relative paths start at the working directory.
task: distill

# The student: a hub id or a folder.
model: HuggingFaceTB/SmolLM2-135M-Instruct

distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct    # it must have the student's tokenizer
  kl: forward               # or reverse, or a number between 0 and 1 for the JSD
  # quantize: nf4           # keep the teacher in 4 bits
  # on_policy: 0.5          # the share of the steps in which the student writes the answers

data:
  # 40 model-written chats. The teacher says how likely each token is at each place in their answers.
  path: $data
  eval: 0.2                 # the share of rows for validation: 8 of these

# The run folder. The result goes to model/ in it, and the same command resumes a run that was stopped.
output: $output

# Leave this section out to train every weight, with a learning rate near 1e-5.
lora:
  rank: 16

train:
  epochs: 3
  batch_size: 8             # rows per step, over all GPUs
  learning_rate: 5e-4       # high, since there are only 12 steps; 2e-4 is usual for a LoRA

# The validation loss, and answers to these prompts, are shown before, during and after training.
eval:
  every: 6
  prompts: [$prompt]
  max_new_tokens: 24

# zero:
#   offload: all            # for models that do not fit: `zlaunch plan` says whether they do
# export:
#   merge: true             # also write base + LoRA as one model
