"""The completions that a stock model gives when it reads each row whole and alone."""

import torch

from zlaunch.tasks.language.sampling.sampler import Completion
from zlaunch.tasks.language.sampling.token_choice import TokenChoice, random_stream

CPU = torch.device("cpu")


@torch.no_grad()
def next_logits(stock, tokens):
    rope = getattr(stock.get_decoder(), "rotary_emb", None)
    if getattr(rope, "rope_type", None) == "dynamic":  # It keeps the frequencies of the longest row until a short one.
        stock(input_ids=torch.tensor([tokens[:1]]), use_cache=False)
    return stock(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]


def one_by_one(stock, tokenizer, groups, sampling):
    choice = TokenChoice(sampling, set(tokenizer.get_vocab().values()), CPU)

    def complete(group, generation):
        stream, tokens = random_stream(group.key, generation), []
        while len(tokens) < sampling.max_new_tokens:
            tokens.append(choice(next_logits(stock, group.prompt + tokens)[None], [stream]).item())
            if tokens[-1] in sampling.stop_tokens:
                return Completion(tokens, False)
        return Completion(tokens, True)

    return [[complete(group, generation) for generation in range(group.generations)] for group in groups]
