task: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: runs/sums-data/rows.jsonl, system: Answer briefly., eval: 64}
output: runs/sums
grpo: {rewards: final_answer, generations: 8, max_new_tokens: 24}
lora: {rank: 8}
train: {steps: 80, batch_size: 8, learning_rate: 3e-4}
eval: {every: 20}
