# A LoRA for a model that is too large for the GPUs: weights and optimizer wait in the host's RAM.
# Put in your own model and data: zlaunch train configs/lora-offload.yaml model=NAME data=FILE
task: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/captain.jsonl
output: runs/lora-offload
lora:
  rank: 16
train:
  batch_size: 8           # on 4 GPUs, one row at a time: 2 accumulation steps
  micro_batch_size: 1
  max_grad_norm: 1.0
  gradient_checkpointing: true
zero:
  offload: all
export:
  merge: true
