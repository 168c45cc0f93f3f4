"""A tiny model with remote code, which shares tensors without declaring it, as Phi-3.5-vision does."""

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny
from zlaunch.models.side_files import amend_config

EMBEDDING, TWIN = "model.embed_tokens.weight", "model.vision_embed_tokens.wte.weight"
CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class ImageEmbedding(torch.nn.Module):
    def __init__(self, wte):
        super().__init__()
        self.wte = wte

    def forward(self, tokens):
        return self.wte(tokens).flip(-1)


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        model = self.model
        model.vision_embed_tokens = ImageEmbedding(model.embed_tokens)
        if config.shares == "parameter":
            model.vision_embed_tokens.wte = torch.nn.Embedding(config.vocab_size, config.hidden_size)
            model.vision_embed_tokens.wte.weight = model.embed_tokens.weight
        if config.shares == "layer":
            model.layers[1].mlp = model.layers[0].mlp
        self.post_init()  # BUILT

    def forward(self, input_ids=None, inputs_embeds=None, cache=None, **options):
        embedded = self.model.embed_tokens(input_ids) + self.model.vision_embed_tokens(input_ids)  # RUN
        return super().forward(inputs_embeds=embedded, cache=cache, **options)
"""


def save_model(folder, shares="module", stored_twice=False, **settings):
    """`shares` is what the twin embedding has in common with the first; `layer` shares an MLP as well."""
    tiny.save_model(folder, **settings)
    (folder / "own.py").write_text(CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    amend_config(folder, model_type="own", architectures=["OwnModel"], shares=shares, auto_map=auto_map)
    torch.manual_seed(1234)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(folder, trust_remote_code=True), trust_remote_code=True
    )
    tensors = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    twin = {TWIN: tensors[EMBEDDING].clone()} if stored_twice else {}
    save_file(tensors | twin, folder / "model.safetensors", {"format": "pt"})
    return folder


def amend_code(folder, mark, statement):
    """Runs `statement` after the line that has this mark."""
    code = folder / "own.py"
    code.write_text(code.read_text().replace(f"# {mark}", f"\n        {statement}"))
