"""Tiny vision-language models of the real classes, rows with images, and a plain loop over the stock processor."""

from copy import deepcopy

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support import tiny

# As the published ones, it passes over content that is no list of parts.
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOWER = {"hidden_size": 14, "intermediate_size": 19, "num_hidden_layers": 3, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4}
TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<soi>", "<eoi>"]


def save_model(folder, architecture, text_settings=None):
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.add_special_tokens({"extra_special_tokens": TOKENS})
    image, *_, start, end = tokenizer.convert_tokens_to_ids(TOKENS)
    text_settings = {"vocab_size": len(tokenizer) + 1} | (text_settings or {})
    text = tiny.config("gemma3_text" if architecture == "gemma3" else "llama", **text_settings).to_dict()
    square, template = {"height": 16, "width": 16}, TEMPLATE.replace("IMAGE", "<image>")
    if architecture == "llava":
        config = transformers.LlavaConfig(vision_config=TOWER, text_config=text, image_token_index=image)
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
        processor = transformers.LlavaProcessor(
            pixels, tokenizer, 4, "default", template, num_additional_image_tokens=1
        )
    elif architecture == "idefics3":  # it cuts an image into as many tiles as its shape takes
        config = transformers.Idefics3Config(
            vision_config=TOWER, text_config=text, image_token_id=image, pad_token_id=0
        )
        pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(pixels, tokenizer, 4, template)
    else:  # it attends both ways within an image, by the processor's token types
        ids = {"image_token_index": image, "boi_token_index": start, "eoi_token_index": end}
        config = transformers.Gemma3Config(text_config=text, vision_config=TOWER, mm_tokens_per_image=4, **ids)
        tokenizer.save_pretrained(folder)
        names = {"image_token": "<image>", "boi_token": "<soi>", "eoi_token": "<eoi>"}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
        pixels = transformers.Gemma3ImageProcessorPil(size=square)
        processor = transformers.Gemma3Processor(pixels, tokenizer, TEMPLATE.replace("IMAGE", "<soi>"), 4)
    torch.manual_seed(1234)
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if not parameter.any():  # Gemma's projector starts at zero, and would hide the images
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_rows(folder):
    """The first step has images on one rank of three, and the second has none on any."""

    def turn(role, *parts):
        content = [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]
        return {"role": role, "content": content}

    random = np.random.RandomState(0)
    for name, shape in {"a": (20, 40), "b": (9, 9), "c": (33, 21)}.items():
        Image.fromarray(random.randint(0, 256, (*shape, 3), np.uint8)).save(folder / f"{name}.png")
    texts = [{"messages": [turn("user", r["prompt"]), turn("assistant", r["completion"])]} for r in tiny.rows(6)]
    twice = [
        turn("user", None, "red?"),
        turn("assistant", "red"),
        turn("user", "And", None, None),
        turn("assistant", "red"),
    ]
    rows = [{"messages": twice, "images": ["a.png", "b.png", "c.png"]}, *texts]
    rows += [
        {"messages": [turn("user", None, "What?"), turn("assistant", name)], "images": [f"{name}.png"]} for name in "bc"
    ]
    return tiny.save_rows(folder / "rows.jsonl", rows), rows


def load(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def mean_loss(model, processor, folder, rows):
    """Row by row. An answer lies between the length of the chat before it and that of the chat through it."""

    def processed(row, turns, **options):
        messages, files = deepcopy(row["messages"][:turns]), iter(row.get("images", []))
        for part in (part for message in messages for part in message["content"] if part["type"] == "image"):
            part["image"] = Image.open(folder / next(files))
        return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)

    losses = []
    for row in rows:
        inputs = processed(row, len(row["messages"]))
        each = torch.nn.functional.cross_entropy(
            model(**inputs).logits[0, :-1], inputs.input_ids[0, 1:], reduction="none"
        )
        for turn in range(1, len(row["messages"]), 2):
            start = processed(row, turn, add_generation_prompt=True).input_ids.shape[1]
            losses.append(each[start - 1 : processed(row, turn + 1).input_ids.shape[1] - 2])  # less the line break
    return torch.cat(losses).mean()


def train(model, base, folder, rows, **settings):
    """Returns each step's loss."""
    processor, losses = AutoProcessor.from_pretrained(base, **settings), []
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    for start in range(0, len(rows), 3):
        losses.append(mean_loss(model, processor, folder, rows[start : start + 3]))
        if losses[-1].requires_grad:
            losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]
