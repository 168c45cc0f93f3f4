# zlaunch run examples/own_loop/spec.yaml examples/own_loop/train.py
model: stable-diffusion-v1-5/stable-diffusion-v1-5
data: ./images    # your folder of a.png and a.txt
output: runs/own-loop
lora: {rank: 8, targets: [to_q, to_k, to_v, to_out.0]}
train: {steps: 500, batch_size: 4, learning_rate: 1e-4}
options: {resolution: 512, prompt: a red fox}
