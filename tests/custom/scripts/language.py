"""An accelerate script with a teacher, a LoRA and accumulation, and every way to save them on the main rank alone."""

import copy
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.nn.utils import clip_grad_norm_
from transformers import AutoModelForCausalLM

base, output = sys.argv[1], Path(sys.argv[2])
accelerator = Accelerator(gradient_accumulation_steps=2)
teacher = AutoModelForCausalLM.from_pretrained(base, use_kernels=False).to(accelerator.device)
model = AutoModelForCausalLM.from_pretrained(base, use_kernels=False)
is_partitioned = hasattr(model.lm_head.weight, "ds_id")
assert is_partitioned == (accelerator.distributed_type == "DEEPSPEED")
if is_partitioned:  # transformers and peft take state dicts for their keys, which must gather nothing
    as_a_library = {"__name__": "transformers.somewhere", "model": model}
    assert not any(tensor.numel() for tensor in eval("model.state_dict()", as_a_library).values())
torch.manual_seed(0)
model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)).train()
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
model, optimizer = accelerator.prepare(model, torch.optim.SGD(trained, 1))

prompt = torch.tensor([[5, 6, 7]], device=accelerator.device)
saved = {}
for number, tokens in enumerate(torch.arange(5, 101, device=accelerator.device).view(4, 6, 4)):
    tokens = tokens.chunk(accelerator.num_processes)[accelerator.process_index]
    with accelerator.accumulate(model):
        with torch.no_grad():
            wanted = teacher(tokens).logits.flip(-1)
        accelerator.backward((model(tokens).logits - wanted).square().mean())
        if accelerator.sync_gradients:
            clip_grad_norm_(trained, 0.002 * number)
        optimizer.step()
        optimizer.zero_grad()
    if number == 1 and accelerator.is_main_process:
        with torch.no_grad() if prompt.is_cuda else torch.inference_mode():  # the simulated GPU lacks the latter
            saved["answer"] = accelerator.unwrap_model(model).generate(input_ids=prompt, max_new_tokens=3)
        saved["halfway"] = copy.deepcopy(accelerator.unwrap_model(model)).state_dict()

if accelerator.is_main_process:
    model = accelerator.unwrap_model(model)
    saved["logits"] = model(prompt).logits.detach()
    saved["state"] = model.state_dict()
    saved["parameters"] = dict(model.named_parameters())
    saved["copies"] = [parameter.detach().cpu() for parameter in trained]
    saved["reloaded"] = AutoModelForCausalLM.from_pretrained(base, use_kernels=False)(prompt.cpu()).logits.detach()
    torch.save(saved, output / "saved")
    model.save_pretrained(output / "adapter")
    model.merge_and_unload().save_pretrained(output / "merged")
