"""Tiny classifiers and encoder-decoders, and their training in a plain loop on the stock model's own loss."""

from dataclasses import dataclass

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import tiny

LABELS = ["bird", "fish", "fox"]
_ENCODER = {"hidden_size": 22, "intermediate_size": 37, "num_hidden_layers": 2, "initializer_range": 0.2}
_T5 = {"d_model": 22, "d_ff": 37, "d_kv": 7, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 2}
_BART = {"d_model": 22, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 37, "init_std": 0.2}
_SEQ2SEQ = {"is_encoder_decoder": True, "is_decoder": False, "decoder_start_token_id": 0}
# Each base's architecture, Auto class and settings.
BASES = {
    "distilbert": ("distilbert", "MaskedLM", {"dim": 22, "hidden_dim": 37, "n_layers": 2, "initializer_range": 0.2}),
    "roberta": ("roberta", "MaskedLM", _ENCODER | {"is_decoder": False, "max_position_embeddings": 65}),
    "bert": ("bert", "MaskedLM", _ENCODER | {"is_decoder": False}),
    "deberta": ("deberta-v2", "MaskedLM", _ENCODER | {"pooler_hidden_size": 22, "relative_attention": True}),
    "llama": ("llama", "CausalLM", {"pad_token_id": None}),
    "t5": ("t5", "Seq2SeqLM", _T5 | _SEQ2SEQ),
    "flan-t5": ("t5", "Seq2SeqLM", _T5 | _SEQ2SEQ | {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}),
    "bart": ("bart", "Seq2SeqLM", _BART | _SEQ2SEQ | {"decoder_start_token_id": tiny.EOS, "forced_eos_token_id": None}),
}


def save_base(folder, name, **settings):
    architecture, auto, usual = BASES[name]
    torch.manual_seed(1234)
    config = tiny.config(architecture, **usual | settings)
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config)
    # As published, BART's files are of the class that has no head.
    (model.base_model if name == "bart" else model).save_pretrained(folder)
    if name == "flan-t5":  # As published, it has a head of its own.
        tensors = load_file(folder / "model.safetensors") | {"lm_head.weight": torch.randn(tiny.VOCABULARY, 22) / 5}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _tokenizer(architecture, auto).save_pretrained(folder)
    return folder


def _tokenizer(architecture, auto):
    tokenizer = tiny.tokenizer(template=None)
    if auto == "CausalLM":
        tokenizer.pad_token = None
        return tokenizer
    tokenizer.pad_token = "<unk>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>" if architecture == "t5" else "<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)],
    )
    if auto == "MaskedLM":
        tokenizer.eos_token = None
    if architecture == "bert":
        tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return tokenizer


def labelled(count, seed=0, pairs=False):
    return [
        {"text": row["completion"], "label": LABELS[number % 3]} | ({"text_pair": row["prompt"]} if pairs else {})
        for number, row in enumerate(tiny.rows(count, seed))
    ]


@dataclass
class Trained:
    model: torch.nn.Module
    losses: list
    norms: list


def outputs(model, tokenizer, row):
    """The stock model's output for one row, and the number of terms in its loss."""
    if "label" in row:
        inputs = tokenizer(row["text"], row.get("text_pair"), return_tensors="pt")
        return model(**inputs, labels=torch.tensor([LABELS.index(row["label"])])), 1
    inputs = tokenizer(row["prompt"], text_target=row["completion"], return_tensors="pt")
    return model(**inputs), inputs["labels"].numel()


def mean_loss(model, tokenizer, rows):
    each = [outputs(model, tokenizer, row) for row in rows]
    return sum(output.loss * count for output, count in each) / sum(count for _, count in each)


def train(base, batches, lora=None, optimizer=torch.optim.SGD, rate=0.1):
    torch.manual_seed(0)
    if "label" in batches[0][0]:
        model = AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(LABELS)))
    else:
        model = AutoModelForSeq2SeqLM.from_pretrained(base)
    if lora is not None:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear", **lora))
    tokenizer = AutoTokenizer.from_pretrained(base)
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    stepper = optimizer(parameters, lr=rate)
    trained = Trained(model, [], [])
    for batch in batches:
        loss = mean_loss(model, tokenizer, batch)
        loss.backward()
        trained.losses.append(loss.item())
        trained.norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0).item())
        stepper.step()
        stepper.zero_grad()
    model.eval()
    return trained


@torch.no_grad()
def assert_same_logits(actual, expected, base, rows, tolerance=1e-4):
    tokenizer = AutoTokenizer.from_pretrained(base)
    for row in rows:
        got, wanted = (outputs(model, tokenizer, row)[0].logits for model in (actual, expected))
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)


def loaded(result):
    """Runs the lines that a result of summary.json gives for loading it."""
    names = {}
    exec(result["python"], names)
    return names["model"].eval(), names["tokenizer"]
