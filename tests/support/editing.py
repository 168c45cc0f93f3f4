"""Tiny pipelines of the editing families, pairs to train them on, and the stock pipelines at a few pixels."""

import inspect
import json
from contextlib import contextmanager
from functools import partial

import diffusers
import pytest
import torch
import transformers

from tests.support import diffusion_oracle as oracle
from tests.support import pipelines

MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
MARK_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262}
ROPE = {"rope_type": "default", "mrope_section": [1, 1, 1], "rope_theta": 100.0}
TEXT = pipelines.LANGUAGE_MODEL | pipelines.HEADS | {"vocab_size": 263, "num_hidden_layers": 2, "rope_parameters": ROPE}
TOWER = {"depth": 2, "hidden_size": 8, "intermediate_size": 9, "num_heads": 2, "out_hidden_size": 12}
TOWER |= {"initializer_range": 0.2}
# Qwen's pipelines round sides to 32 pixels, and leave these shapes as they are at this area.
SQUARE, WIDE, TALL = (64, 64), (128, 32), (32, 128)


def _processor(patch):
    """Qwen's own need torchvision for their video part. This one has none, and treats pictures as they do."""
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={
            word: index
            for index, word in enumerate([*pipelines.BYTES, "<|endoftext|>", "<|im_start|>", "<|im_end|>", *MARKS])
        },
        merges=[],
        extra_special_tokens={"image_token": "<|image_pad|>"},
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *MARKS], special_tokens=True)
    pixels = transformers.Qwen2VLImageProcessorPil(patch_size=patch)
    return transformers.PaddleOCRVLProcessor(pixels, tokenizer, pipelines.PARTS_CHAT.removeprefix("{{ bos_token }}"))


def kontext():
    return diffusers.FluxKontextPipeline(**pipelines.flux().components)


def qwen_edit(pipeline_class=diffusers.QwenImageEditPipeline, zero_cond_t=False):
    parts = pipelines.qwen_image().components
    transformer = type(parts["transformer"]).from_config(dict(parts["transformer"].config), zero_cond_t=zero_cond_t)
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT, vision_config=TOWER | {"fullatt_block_indexes": [1]}, **MARK_IDS
    )
    encoder, processor = transformers.Qwen2_5_VLForConditionalGeneration(config), _processor(14)
    return pipeline_class(parts["scheduler"], parts["vae"], encoder, processor.tokenizer, processor, transformer)


def qwen_image21():
    tower = TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(text_config=TEXT | {"head_dim": 6}, vision_config=tower, **MARK_IDS)
    seeing = {"text_encoder": transformers.Qwen3VLForConditionalGeneration(config), "processor": _processor(16)}
    return diffusers.QwenImage21Pipeline(**pipelines.qwen_image21().components | seeing)


EDITING = {
    "kontext": kontext,
    "qwen_edit": qwen_edit,
    "qwen_2509": partial(qwen_edit, diffusers.QwenImageEditPlusPipeline),
    "qwen_2511": partial(qwen_edit, diffusers.QwenImageEditPlusPipeline, zero_cond_t=True),
    "flux2": pipelines.flux2,
    "flux2_dev": pipelines.flux2_dev,
    "qwen_image21": qwen_image21,
}


def save(folder, family):
    torch.manual_seed(1234)
    EDITING[family]().save_pretrained(folder)
    return folder


def side_of(family):
    return 128 if family == "qwen_image21" else 64


def shapes_for(family):
    """The sizes of five images, each with those of its references: as many and as few as the family takes."""
    one = family in ("kontext", "qwen_edit")
    none = [] if family in ("kontext", "flux2", "flux2_dev", "qwen_image21") else [SQUARE]
    shapes = [[SQUARE, SQUARE], [WIDE, WIDE, TALL], [SQUARE, SQUARE], [SQUARE, *none], [TALL, SQUARE, TALL]]
    scale = side_of(family) // 64
    return [[(width * scale, height * scale) for width, height in row[: 2 if one else 3]] for row in shapes]


def save_pairs(folder, shapes, seed=0):
    """A folder whose table has the references in the column `before`. Returns each `Pair` and its caption."""
    folder.mkdir(parents=True)
    rows, table = [], []
    for row, sizes in enumerate(shapes):
        names = [f"{row}-{place}.png" for place in range(len(sizes))]
        pictures = [pipelines.image(size, seed + 10 * row + place) for place, size in enumerate(sizes)]
        for name, picture in zip(names, pictures, strict=True):
            picture.save(folder / name)
        rows.append((oracle.Pair(pictures[0], pictures[1:]), f"make it {'red ' * (row % 3)}like {row}"))
        table.append(json.dumps({"file_name": names[0], "before": names[1:], "text": rows[-1][1]}) + "\n")
    (folder / "metadata.jsonl").write_text("".join(table))
    return rows


def write_spec(folder, family, base, ranks=2, data_keys=None, **sections):
    """For the pairs in `folder`/data."""
    data_keys = {"control": "before", "resolution": side_of(family)} | (data_keys or {})
    return pipelines.write_spec(folder, base, folder / "data", ranks, data_keys, **sections)


@contextmanager
def given(pipeline, references, size):
    """Yields the arguments with which a stock pipeline edits, while its megapixel is the area of `size`.

    Qwen-Image-Edit's text encoder is also given the processor's token types, which diffusers drops.
    """
    area, module = size[0] * size[1], inspect.getmodule(pipeline)
    options = {"image": references if len(references) > 1 else references[0]} if references else {}
    with pytest.MonkeyPatch.context() as patch:
        if isinstance(pipeline, diffusers.FluxKontextPipeline):
            options |= {"max_area": area, "_auto_resize": False}
        elif type(pipeline).__name__.startswith("Flux2"):
            check = partial(type(pipeline.image_processor).check_image_input, min_side_length=1)
            patch.setattr(pipeline.image_processor, "check_image_input", check)
        else:
            stock, process, made = module.calculate_dimensions, type(pipeline.processor).__call__, {}
            patch.setattr(module, "calculate_dimensions", lambda a, ratio: stock(area if a == 2**20 else a, ratio))

            def typed(*args, **kwargs):
                made.update(inputs := process(*args, **kwargs, return_mm_token_type_ids=True))
                return inputs

            patch.setattr(type(pipeline.processor), "__call__", typed)
            if not isinstance(pipeline, diffusers.QwenImage21Pipeline):
                forward = pipeline.text_encoder.forward
                with_types = lambda **inputs: forward(**inputs | {"mm_token_type_ids": made["mm_token_type_ids"]})  # noqa: E731
                patch.setattr(pipeline.text_encoder, "forward", with_types)
        yield options


def stock_loss(family):
    return oracle.EditLoss(given, samples_latents=not family.startswith("flux2"))


def edited(pipeline, prompt, references, size):
    """What the stock pipeline draws in two steps from seed 0."""
    is_qwen = type(pipeline).__name__.startswith("QwenImageEdit")
    with given(pipeline, references, size) as options:
        options |= {"negative_prompt": ""} if is_qwen else {}  # It has no guidance without one.
        seeded = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)}
        return pipeline(prompt=prompt, width=size[0], height=size[1], **seeded, **options).images[0]
