# Teaches a small chat model to talk like a ship's captain. It needs no GPU.
# For a job of your own, change `model`, `data.path` and `train`. Relative paths start at the working directory.
task: sft

# A hub id or a folder.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # 72 model-written chats. Yours may be JSONL, JSON, CSV, Parquet, text or a hub dataset.
  path: $data
  eval: 0.11                # the share of rows for validation: 8 of these
  # max_length: 2048        # tokens per row

# The run folder. The result goes to model/ in it, and the same command resumes a run that was stopped.
output: $output

# Leave this section out to train every weight, with a learning rate near 1e-5.
lora:
  rank: 16

train:
  epochs: 3
  batch_size: 8             # rows per step, over all GPUs
  learning_rate: 1e-3       # high, since there are only 24 steps; 2e-4 is usual for a LoRA

# The validation loss, and answers to these prompts, are shown before, during and after training.
eval:
  every: 12
  prompts: [$prompt]
  max_new_tokens: 24

# zero:
#   offload: all            # for a model that does not fit: `zlaunch plan` says whether it does
# export:
#   merge: true             # also write base + LoRA as one model
