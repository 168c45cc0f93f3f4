# Rewards a small chat model for right and short answers to sums: its validation reward rises. It needs no GPU.
# For a job of your own, change `model`, `data.path`, `grpo` and `train`. Relative paths start at the working directory.
task: grpo

# A hub id or a folder. It must earn a reward now and then already, or there is nothing to learn from.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # 48 model-written rows, each a prompt with an `answer` that only the rewards see.
  path: $data
  eval: 8                   # rows for validation

# The run folder. The result goes to model/ in it, and the same command resumes a run that was stopped.
output: $output

grpo:
  # Their sum is a completion's reward. One of your own is written as mine.py:my_function.
  rewards: [final_answer, length]
  generations: 8            # completions for each prompt
  max_new_tokens: 24
  # beta: 0.04              # keeps the model near the one that it starts from

# Leave this section out to train every weight, with a learning rate near 1e-6.
lora:
  rank: 16

train:
  epochs: 1
  batch_size: 4             # prompts per step, over all GPUs
  learning_rate: 5e-4       # high, for so short a run; 1e-5 is usual for a LoRA

# The validation reward, and answers to these prompts, are shown before, during and after training.
eval:
  every: 5
  prompts: [$prompt]
  max_new_tokens: 24

# zero:
#   offload: all            # for a model that does not fit: `zlaunch plan` says whether it does
# export:
#   merge: true             # also write base + LoRA as one model
