task: sft
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false, size: {longest_edge: 512}}    # 64 tokens an image, not about 1,100
data: {path: runs/shapes-data/rows.jsonl, eval: 0.2}
output: runs/shapes
lora: {rank: 8}
train: {epochs: 1, batch_size: 2, learning_rate: 2e-3}
