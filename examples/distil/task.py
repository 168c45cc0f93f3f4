"""A custom task with two models: a student learns a frozen teacher's next-token distribution.

It shows how to write a task. To distil, use the built-in `task: distill`, which holds no whole logits.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import zlaunch


class Distil(zlaunch.CustomTask):
    unit = "tokens"
    columns = ("messages",)

    def models(self):
        self.student = self.load(AutoModelForCausalLM, self.spec.model.path)
        self.teacher = self.load(AutoModelForCausalLM, self.spec.options["teacher"]).requires_grad_(False)
        return {"student": self.student, "teacher": self.teacher}

    def data(self, rows):
        tokenizer = AutoTokenizer.from_pretrained(self.spec.model.path)
        texts = ["\n".join(turn["content"] for turn in row["messages"]) for row in rows]
        return [torch.tensor(tokens) for tokens in tokenizer(texts).input_ids]

    def targets(self, example):
        return len(example)

    def loss(self, batch, device):
        tokens = torch.nn.utils.rnn.pad_sequence(batch.examples, batch_first=True, padding_value=-1).to(device)
        present = tokens >= 0
        tokens = tokens.clamp(min=0)
        with torch.no_grad():
            taught = self.teacher(input_ids=tokens, use_cache=False).logits[present].float().log_softmax(-1)
        guessed = self.student(input_ids=tokens, use_cache=False).logits[present].float().log_softmax(-1)
        return torch.nn.functional.kl_div(guessed, taught, reduction="sum", log_target=True)
