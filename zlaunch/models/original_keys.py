"""The keys that a model's makers gave its tensors. Single files and ComfyUI use those, and diffusers has others.

One table serves both directions. Each rule rewrites a key of diffusers' or transformers', and tensors that end with the
same key are stacked, as a query, a key and a value are. diffusers' own converters can't be run backwards, and hold a
whole model in memory.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from zlaunch.tensors.reader import TensorInfo, WeightLayout

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

# The order in which layers are stacked.
_STACKING = (
    "to_q", "to_k", "to_v", "proj_mlp", "add_q_proj", "add_k_proj", "add_v_proj", "q_proj", "k_proj", "v_proj",
    "gate_layer", "proj",
)  # fmt: skip


class Change(Enum):
    """How a tensor differs in its original form."""

    NONE = auto()
    SWAPPED = auto()  # The shift comes before the scale.
    TRANSPOSED = auto()
    CONVOLUTION = auto()  # A linear layer is a 1 x 1 convolution.
    FLAT = auto()


@dataclass(frozen=True)
class Fused:
    """One tensor in its original form: the `parts`, stacked along their first dimension, and then changed."""

    parts: WeightLayout
    change: Change = Change.NONE

    @property
    def keys(self) -> list[str]:
        return list(self.parts)

    @property
    def info(self) -> TensorInfo:
        first = next(iter(self.parts.values()))
        if len(self.parts) > 1:
            first = first._replace(shape=(sum(self._rows), *first.shape[1:]))
        return first if self.change in (Change.NONE, Change.SWAPPED) else TensorInfo.of(self._changed(first.meta()))

    def join(self, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        if len(self.parts) == 1:
            return self._changed(read(self.keys[0]))
        whole = torch.empty(self.info.shape, dtype=self.info.dtype)
        for key, rows in zip(self.parts, whole.split(self._rows), strict=True):
            rows.copy_(read(key))
        return whole

    def split(self, whole: torch.Tensor) -> dict[str, torch.Tensor]:
        """The parts of `whole`, which has the shape of `info`."""
        if len(self.parts) > 1:
            return dict(zip(self.parts, whole.split(self._rows), strict=True))
        ((key, info),) = self.parts.items()
        is_own_inverse = self.change in (Change.SWAPPED, Change.TRANSPOSED)
        return {key: self._changed(whole) if is_own_inverse else whole.reshape(info.shape)}

    @property
    def _rows(self) -> list[int]:
        return [info.shape[0] for info in self.parts.values()]

    def _changed(self, tensor: torch.Tensor) -> torch.Tensor:
        match self.change:
            case Change.SWAPPED:
                return torch.cat(tensor.chunk(2)[::-1])
            case Change.TRANSPOSED:
                return tensor.T
            case Change.CONVOLUTION:
                return tensor[:, :, None, None]
            case Change.FLAT:
                return tensor.flatten()
        return tensor


@dataclass(frozen=True)
class Table:
    """The `rules` run in turn on each key. `changes` goes by patterns of the keys as they were."""

    rules: Rules = ()
    changes: Sequence[tuple[str, Change]] = ()

    def fused(self, layout: WeightLayout, prefix: str = "") -> dict[str, Fused]:
        groups: dict[str, list[str]] = defaultdict(list)
        for key in layout:
            original = key
            for pattern, replacement in self.rules:
                original = re.sub(pattern, replacement, original)
            groups[prefix + original].append(key)
        return {original: self._stacked(keys, layout) for original, keys in groups.items()}

    def _stacked(self, keys: list[str], layout: WeightLayout) -> Fused:
        if len(keys) > 1:
            keys.sort(key=lambda key: _STACKING.index(key.split(".")[-2]))
        change = next((change for pattern, change in self.changes if re.search(pattern, keys[0])), Change.NONE)
        return Fused({key: layout[key] for key in keys}, change)


def _count(keys: Collection[str], pattern: str) -> int:
    """How many numbers the pattern's group takes among the keys."""
    return len({found[1] for key in keys if (found := re.match(pattern, key))})


def _unet(keys: Collection[str]) -> Table:
    """The original numbers the layers of all blocks in one row, in which a resampler has a place too."""
    stride = _count(keys, r"down_blocks\.0\.resnets\.(\d+)") + 1
    place = {"resnets": 0, "attentions": 1}

    def upsampler(found: re.Match[str]) -> str:
        has_attention = any(key.startswith(f"up_blocks.{found[1]}.attentions.") for key in keys)
        return f"output_blocks.{(int(found[1]) + 1) * stride - 1}.{1 + has_attention}"

    layer = r"_blocks\.(\d+)\.(resnets|attentions)\.(\d+)"
    return Table([
        (r"(resnets\.\d+)\.norm1", r"\1.in_layers.0"),
        (r"(resnets\.\d+)\.conv1", r"\1.in_layers.2"),
        (r"(resnets\.\d+)\.norm2", r"\1.out_layers.0"),
        (r"(resnets\.\d+)\.conv2", r"\1.out_layers.3"),
        (r"time_emb_proj", "emb_layers.1"),
        (r"conv_shortcut", "skip_connection"),
        (rf"^down{layer}", lambda m: f"input_blocks.{int(m[1]) * stride + int(m[3]) + 1}.{place[m[2]]}"),
        (r"^down_blocks\.(\d+)\.downsamplers\.0\.conv", lambda m: f"input_blocks.{(int(m[1]) + 1) * stride}.0.op"),
        (r"^mid_block\.(resnets|attentions)\.(\d)", lambda m: f"middle_block.{2 * int(m[2]) + place[m[1]]}"),
        (rf"^up{layer}", lambda m: f"output_blocks.{int(m[1]) * stride + int(m[3])}.{place[m[2]]}"),
        (r"^up_blocks\.(\d+)\.upsamplers\.0", upsampler),
        (r"^time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        (r"^add_embedding\.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
        (r"^conv_in", "input_blocks.0.0"),
        (r"^conv_norm_out", "out.0"),
        (r"^conv_out", "out.2"),
    ])  # fmt: skip


def _controlnet(keys: Collection[str]) -> Table:
    """The original's hint embedding is a row of convolutions, with an activation function after each."""
    hint = r"^controlnet_cond_embedding\."
    last = _count(keys, rf"{hint}blocks\.(\d+)") + 1
    return Table([
        *_unet(keys).rules,
        (rf"{hint}conv_in", "input_hint_block.0"),
        (rf"{hint}blocks\.(\d+)", lambda m: f"input_hint_block.{2 * int(m[1]) + 2}"),
        (rf"{hint}conv_out", f"input_hint_block.{2 * last}"),
        (r"^controlnet_down_blocks\.(\d+)", r"zero_convs.\1.0"),
        (r"^controlnet_mid_block", "middle_block_out.0"),
    ])  # fmt: skip


def _vae(keys: Collection[str]) -> Table:
    last = _count(keys, r"decoder\.up_blocks\.(\d+)") - 1
    rules: Rules = [
        (r"down_blocks", "down"),
        (r"up_blocks\.(\d+)", lambda m: f"up.{last - int(m[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"resnets", "block"),
        (r"(down|up)samplers\.0", r"\1sample"),
        (r"conv_shortcut", "nin_shortcut"),
        (r"conv_norm_out", "norm_out"),
        (r"group_norm", "norm"),
        (r"to_([qkv])", r"\1"),
        (r"to_out\.0", "proj_out"),
    ]
    return Table(rules, [(r"\.to_(q|k|v|out\.0)\.weight", Change.CONVOLUTION)])


def _flux2_vae(keys: Collection[str]) -> Table:
    vae = _vae(keys)
    return Table([*vae.rules, (r"^quant_conv", r"encoder.\g<0>"), (r"^post_quant_conv", r"decoder.\g<0>")], vae.changes)


def _wan_vae(keys: Collection[str]) -> Table:
    stride = _count(keys, r"decoder\.up_blocks\.0\.resnets\.(\d+)") + 1
    nested: Rules = [  # Wan 2.2's numbers the layers within each block.
        (r"(down|up)_blocks\.(\d+)\.resnets", r"\1samples.\2.\1samples"),
        (r"down_blocks\.(\d+)\.downsampler", rf"downsamples.\1.downsamples.{stride - 2}"),
        (r"up_blocks\.(\d+)\.upsampler", rf"upsamples.\1.upsamples.{stride - 1}"),
    ]
    return Table([
        *(nested if any(".downsampler." in key for key in keys) else ()),
        (r"\.norm1", ".residual.0"),
        (r"\.conv1", ".residual.2"),
        (r"\.norm2", ".residual.3"),
        (r"\.conv2", ".residual.6"),
        (r"conv_shortcut", "shortcut"),
        (r"conv_in|^quant_conv", "conv1"),
        (r"^post_quant_conv", "conv2"),
        (r"norm_out", "head.0"),
        (r"conv_out", "head.2"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (r"down_blocks", "downsamples"),
        (r"up_blocks\.(\d+)\.resnets\.(\d+)", lambda m: f"upsamples.{int(m[1]) * stride + int(m[2])}"),
        (r"up_blocks\.(\d+)\.upsamplers\.0", lambda m: f"upsamples.{(int(m[1]) + 1) * stride - 1}"),
    ])  # fmt: skip


def _ltx_vae(keys: Collection[str]) -> Table:
    """The original numbers in one row the groups of residual blocks, the resamplers and the changes of width."""

    def numbered(half: str, blocks: str, order: tuple[str, ...], first: int) -> Rules:
        count = _count(keys, rf"{half}\.{blocks}\.(\d+)")
        layers = (f"{half}.{blocks}.{number}.{layer}" for number in range(count) for layer in order)
        present = [layer for layer in layers if any(key.startswith(f"{layer}.") for key in keys)]
        places = {layer.removesuffix(".resnets"): place for place, layer in enumerate(present, first)}
        places[f"{half}.mid_block"] = 0 if first else len(present)
        pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
        return [(rf"^({pattern})\.", lambda m: f"{half}.{blocks}.{places[m[1]]}.")]

    return Table([
        *numbered("encoder", "down_blocks", ("resnets", "downsamplers.0", "conv_out"), 0),
        *numbered("decoder", "up_blocks", ("conv_in", "upsamplers.0", "resnets"), 1),
        (r"resnets", "res_blocks"),
        (r"conv_shortcut\.conv", "conv_shortcut"),
        (r"norm3", "norm3.norm"),
        (r"^decoder\.(time_embedder|scale_shift_table)", r"decoder.last_\1"),
        (r"^latents_(mean|std)", r"per_channel_statistics.\1-of-means"),
    ])  # fmt: skip


_FINAL_LAYER: Rules = [(r"^norm_out\.linear", "final_layer.adaLN_modulation.1"), (r"^proj_out", "final_layer.linear")]
_FINAL_SWAP = (r"^norm_out\.linear\.", Change.SWAPPED)


def _sd3(keys: Collection[str]) -> Table:
    last = _count(keys, r"transformer_blocks\.(\d+)") - 1
    rules: Rules = [
        *_FINAL_LAYER,
        (r"^pos_embed\.pos_embed", "pos_embed"),
        (r"^pos_embed\.proj", "x_embedder.proj"),
        (r"^time_text_embed\.timestep_embedder", "t_embedder"),
        (r"^time_text_embed\.text_embedder", "y_embedder"),
        (r"\.linear_(\d)", lambda m: f".mlp.{2 * int(m[1]) - 2}"),
        (r"^transformer_blocks", "joint_blocks"),
        (r"(attn2?)\.to_[qkv]", r"x_block.\1.qkv"),
        (r"(attn2?)\.to_out\.0", r"x_block.\1.proj"),
        (r"(attn2?)\.norm_([qk])", r"x_block.\1.ln_\2"),
        (r"attn\.add_[qkv]_proj", "context_block.attn.qkv"),
        (r"attn\.to_add_out", "context_block.attn.proj"),
        (r"attn\.norm_added_([qk])", r"context_block.attn.ln_\1"),
        (r"norm1\.linear", "x_block.adaLN_modulation.1"),
        (r"norm1_context\.linear", "context_block.adaLN_modulation.1"),
        (r"ff\.net", "x_block.mlp"),
        (r"ff_context\.net", "context_block.mlp"),
        (r"_block\.mlp\.0\.proj", "_block.mlp.fc1"),
        (r"_block\.mlp\.2", "_block.mlp.fc2"),
    ]
    return Table(rules, [_FINAL_SWAP, (rf"^transformer_blocks\.{last}\.norm1_context\.", Change.SWAPPED)])


# FLUX.1, FLUX.2 and Chroma.
_FLUX = Table(
    [
        *_FINAL_LAYER,
        (r"^x_embedder", "img_in"),
        (r"^context_embedder", "txt_in"),
        (r"^time_\w+_embed\.timestep_embedder", "time_in"),
        (r"^time_\w+_embed\.text_embedder", "vector_in"),
        (r"^time_\w+_embed\.guidance_embedder", "guidance_in"),
        (r"\.linear_1", ".in_layer"),
        (r"\.linear_2", ".out_layer"),
        (r"^(\w+_stream_modulation\w*)\.linear", r"\1.lin"),
        (r"(\.norms\.\d+)\.weight", r"\1.scale"),
        (r"(norm_(added_)?)q\.weight", r"\1query_norm.scale"),
        (r"(norm_(added_)?)k\.weight", r"\1key_norm.scale"),
        (r"^single_transformer_blocks", "single_blocks"),
        (r"^(single_blocks\.\d+)\.(attn\.to_(q|k|v|qkv_mlp_proj)|proj_mlp)\.", r"\1.linear1."),
        (r"^(single_blocks\.\d+)\.(attn\.to_out|proj_out)", r"\1.linear2"),
        (r"^(single_blocks\.\d+)\.norm\.linear", r"\1.modulation.lin"),
        (r"^(single_blocks\.\d+)\.attn\.norm_", r"\1.norm."),
        (r"^transformer_blocks", "double_blocks"),
        (r"\.attn\.add_[qkv]_proj", ".txt_attn.qkv"),
        (r"\.attn\.to_add_out", ".txt_attn.proj"),
        (r"\.attn\.norm_added_", ".txt_attn.norm."),
        (r"\.attn\.to_[qkv]", ".img_attn.qkv"),
        (r"\.attn\.to_out\.0", ".img_attn.proj"),
        (r"\.attn\.norm_", ".img_attn.norm."),
        (r"norm1\.linear", "img_mod.lin"),
        (r"norm1_context\.linear", "txt_mod.lin"),
        (r"\.ff\.", ".img_mlp."),
        (r"\.ff_context\.", ".txt_mlp."),
        (r"_mlp\.(net\.0\.proj|linear_in)", "_mlp.0"),
        (r"_mlp\.(net\.2|linear_out)", "_mlp.2"),
    ],
    [_FINAL_SWAP],
)
_NEXT_ATTENTION: Rules = [(r"\.to_[qkv]\.", ".qkv."), (r"\.to_out\.0", ".out"), (r"\.norm_([qk])\.", r".\1_norm.")]
_LUMINA2 = Table([
    *_NEXT_ATTENTION,
    (r"^time_caption_embed\.caption_embedder", "cap_embedder"),
    (r"^time_caption_embed\.timestep_embedder\.linear_(\d)", lambda m: f"t_embedder.mlp.{2 * int(m[1]) - 2}"),
    (r"^norm_out\.linear_1", "final_layer.adaLN_modulation.1"),
    (r"^norm_out\.linear_2", "final_layer.linear"),
    (r"\.attn\.", ".attention."),
    (r"\.linear_(\d)", r".w\1"),
    (r"\.norm1\.linear", ".adaLN_modulation.1"),
    (r"\.norm(\d)(\.norm)?\.", r".attention_norm\1."),
])  # fmt: skip
_Z_IMAGE = Table([*_NEXT_ATTENTION, (r"^all_(\w+)\.2-1", r"\1")])
_KREA2 = Table(
    [
        (r"^img_in", "first"),
        (r"^time_embed\.linear_(\d)", lambda m: f"tmlp.{2 * int(m[1]) - 2}"),
        (r"^time_mod_proj", "tproj.1"),
        (r"^txt_in\.norm\.weight", "txtmlp.0.scale"),
        (r"^txt_in\.linear_(\d)", lambda m: f"txtmlp.{2 * int(m[1]) - 1}"),
        (r"^text_fusion", "txtfusion"),
        (r"^transformer_blocks", "blocks"),
        (r"^final_layer\.norm\.weight", "last.norm.scale"),
        (r"^final_layer\.scale_shift_table", "last.modulation.lin"),
        (r"^final_layer", "last"),
        (r"\.to_([qkv])\.", r".w\1."),
        (r"\.to_out\.0", ".wo"),
        (r"\.to_gate", ".gate"),
        (r"\.norm_([qk])\.weight", r".qknorm.\1norm.scale"),
        (r"\.ff\.", ".mlp."),
        (r"\.norm1\.weight", ".prenorm.scale"),
        (r"\.norm2\.weight", ".postnorm.scale"),
        (r"\.scale_shift_table", ".mod.lin"),
    ],
    [(r"^transformer_blocks\..*scale_shift_table", Change.FLAT)],
)
_AURA_FLOW = Table(
    [
        (r"^time_step_proj\.linear_(\d)", lambda m: f"t_embedder.mlp.{2 * int(m[1]) - 2}"),
        (r"^context_embedder", "cond_seq_linear"),
        (r"^pos_embed\.pos_embed", "positional_encoding"),
        (r"^pos_embed\.proj", "init_x_linear"),
        (r"^norm_out\.linear", "modF.1"),
        (r"^proj_out", "final_linear"),
        (r"^single_transformer_blocks", "single_layers"),
        (r"^(single_layers\.\d+\.attn)\.to_(.)(ut\.0)?", r"\1.w1\2"),
        (r"^(single_layers\.\d+)\.ff", r"\1.mlp"),
        (r"^(single_layers\.\d+)\.norm1\.linear", r"\1.modCX.1"),
        (r"^joint_transformer_blocks", "double_layers"),
        (r"\.add_(.)_proj", r".w1\1"),
        (r"\.to_add_out", ".w1o"),
        (r"\.to_(.)(ut\.0)?", r".w2\1"),
        (r"\.ff\.", ".mlpX."),
        (r"\.ff_context\.", ".mlpC."),
        (r"\.norm1\.linear", ".modX.1"),
        (r"\.norm1_context\.linear", ".modC.1"),
        (r"\.linear_(\d)", r".c_fc\1"),
        (r"\.out_projection", ".c_proj"),
    ],
    [_FINAL_SWAP],
)
_WAN = Table([
    (r"^condition_embedder\.(time|text)_embedder\.linear_(\d)", lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}"),
    (r"^condition_embedder\.time_proj", "time_projection.1"),
    (r"^condition_embedder\.image_embedder", "img_emb"),
    (r"^img_emb\.norm1", "img_emb.proj.0"),
    (r"^img_emb\.ff\.net\.0\.proj", "img_emb.proj.1"),
    (r"^img_emb\.ff\.net\.2", "img_emb.proj.3"),
    (r"^img_emb\.norm2", "img_emb.proj.4"),
    (r"^img_emb\.pos_embed", "img_emb.emb_pos"),
    (r"^proj_out", "head.head"),
    (r"^scale_shift_table", "head.modulation"),
    (r"scale_shift_table", "modulation"),
    (r"\.attn1\.", ".self_attn."),
    (r"\.attn2\.", ".cross_attn."),
    (r"\.to_(.)(ut\.0)?", r".\1"),
    (r"\.add_(.)_proj", r".\1_img"),
    (r"\.norm_added_k", ".norm_k_img"),
    (r"\.ffn\.net\.(\d)(\.proj)?", r".ffn.\1"),
    (r"\.norm2\.", ".norm3."),
])  # fmt: skip
_HUNYUAN_VIDEO = Table(
    [
        *_FINAL_LAYER,
        (r"^x_embedder", "img_in"),
        (r"^context_embedder", "txt_in"),
        (r"^txt_in\.proj_in", "txt_in.input_embedder"),
        (r"^txt_in\.time_text_embed\.text_embedder", "txt_in.c_embedder"),
        (r"^time_text_embed\.text_embedder\.linear_1", "vector_in.in_layer"),
        (r"^time_text_embed\.text_embedder\.linear_2", "vector_in.out_layer"),
        (r"_embedder\.linear_(\d)(?<!c_embedder\.linear_\d)", lambda m: f"_embedder.mlp.{2 * int(m[1]) - 2}"),
        (r"^txt_in\.time_text_embed\.timestep_embedder", "txt_in.t_embedder"),
        (r"^time_text_embed\.timestep_embedder", "time_in"),
        (r"^time_text_embed\.guidance_embedder", "guidance_in"),
        (r"token_refiner\.refiner_blocks", "individual_token_refiner.blocks"),
        (r"^(txt_in.*)\.attn\.", r"\1.self_attn."),
        (r"^(txt_in.*)\.ff\.", r"\1.mlp."),
        (r"\.norm_out\.linear", ".adaLN_modulation.1"),
        (r"^single_transformer_blocks", "single_blocks"),
        (r"^(single_blocks\.\d+)\.(attn\.to_[qkv]|proj_mlp)\.", r"\1.linear1."),
        (r"^(single_blocks\.\d+)\.proj_out", r"\1.linear2"),
        (r"^(single_blocks\.\d+)\.norm\.linear", r"\1.modulation.linear"),
        (r"^(single_blocks\.\d+)\.attn\.norm_(.)", r"\1.\2_norm"),
        (r"^transformer_blocks", "double_blocks"),
        (r"\.attn\.add_[qkv]_proj", ".txt_attn_qkv"),
        (r"\.attn\.to_add_out", ".txt_attn_proj"),
        (r"\.attn\.norm_added_(.)", r".txt_attn_\1_norm"),
        (r"\.attn\.", ".img_attn."),
        (r"_attn\.to_[qkv]", "_attn_qkv"),
        (r"_attn\.to_out\.0", "_attn_proj"),
        (r"_attn\.norm_(.)", r"_attn_\1_norm"),
        (r"norm1\.linear", "img_mod.linear"),
        (r"norm1_context\.linear", "txt_mod.linear"),
        (r"\.ff\.", ".img_mlp."),
        (r"\.ff_context\.", ".txt_mlp."),
        (r"mlp\.net\.0\.proj", "mlp.fc1"),
        (r"mlp\.net\.2", "mlp.fc2"),
    ],
    [_FINAL_SWAP],
)
_LTX = Table([(r"^proj_in", "patchify_proj"), (r"^time_embed", "adaln_single"), (r"\.norm_([qk])\.", r".\1_norm.")])

# transformers 5 dropped the `text_model` level of a CLIP without a projection.
_CLIP = Table([(r"^(embeddings|encoder|final_layer_norm)\.", r"text_model.\g<0>")])
_OPEN_CLIP = Table(
    [
        (r"^text_model\.", ""),
        (r"^embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"^embeddings\.", ""),
        (r"^final_layer_norm", "ln_final"),
        (r"^text_projection\.weight", "text_projection"),
        (r"^encoder\.layers", "transformer.resblocks"),
        (r"self_attn\.[qkv]_proj\.", "attn.in_proj_"),
        (r"self_attn", "attn"),
        (r"layer_norm", "ln_"),
        (r"fc1", "c_fc"),
        (r"fc2", "c_proj"),
    ],
    [(r"^text_projection", Change.TRANSPOSED)],
)
_WAN_T5 = Table([
    (r"^shared", "token_embedding"),
    (r"^encoder\.final_layer_norm", "norm"),
    (r"^encoder\.block", "blocks"),
    (r"layer\.(\d)\.layer_norm", lambda m: f"norm{int(m[1]) + 1}"),
    (r"layer\.0\.SelfAttention\.relative_attention_bias", "pos_embedding.embedding"),
    (r"layer\.0\.SelfAttention", "attn"),
    (r"layer\.1\.DenseReluDense", "ffn"),
    (r"wi_0", "gate.0"),
    (r"wi_1", "fc1"),
    (r"\.wo\.", ".fc2."),
])  # fmt: skip
_DECODER = Table([(r"^(embed_tokens|layers|norm)\.", r"model.\g<0>")])
_SAME = Table()

_TABLES: dict[str, Table | Callable[[Collection[str]], Table]] = {
    "UNet2DConditionModel": _unet,
    "ControlNetModel": _controlnet,
    "FluxControlNetModel": _SAME,
    "SD3Transformer2DModel": _sd3,
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": _FLUX,
    "ChromaTransformer2DModel": _FLUX,
    "Lumina2Transformer2DModel": _LUMINA2,
    "ZImageTransformer2DModel": _Z_IMAGE,
    "Krea2Transformer2DModel": _KREA2,
    "AuraFlowTransformer2DModel": _AURA_FLOW,
    "QwenImageTransformer2DModel": _SAME,
    "QwenImage21Transformer2DModel": Table([(r"img_mlp\.(gate_layer|proj)\.", "img_mlp.gate_up.")]),
    "HiDreamImageTransformer2DModel": _SAME,
    "ErnieImageTransformer2DModel": _SAME,
    "PixArtTransformer2DModel": _SAME,  # ComfyUI converts these itself.
    "Ideogram4Transformer2DModel": Table([(r"\.to_[qkv]\.", ".qkv."), (r"\.to_out\.0", ".o")]),
    "WanTransformer3DModel": _WAN,
    "HunyuanVideoTransformer3DModel": _HUNYUAN_VIDEO,
    "LTXVideoTransformer3DModel": _LTX,
    "AutoencoderKL": _vae,
    "AutoencoderKLHunyuanVideo": _vae,
    "AutoencoderKLLTXVideo": _ltx_vae,
    "AutoencoderKLWan": _wan_vae,
    "AutoencoderKLFlux2": _flux2_vae,
    "AutoencoderKLQwenImage": _wan_vae,
    "CLIPTextModel": _CLIP,
    "CLIPTextModelWithProjection": _CLIP,
    "OpenCLIP": _OPEN_CLIP,  # Either of those, as OpenCLIP stores it.
    "T5EncoderModel": _SAME,
    "UMT5EncoderModel": _SAME,
    "WanT5": _WAN_T5,  # That one, as Wan's makers store it.
    "Gemma2Model": _DECODER,
    "LlamaModel": _DECODER,
    "LlamaForCausalLM": _DECODER,
    "Qwen3Model": _DECODER,
    "Qwen3ForCausalLM": _DECODER,
    "Qwen2_5_VLForConditionalGeneration": Table([(r"^model\.visual", "visual"), (r"\.language_model", "")]),
}
DENOISER_PREFIX = "model.diffusion_model."
CONTROLNET_PREFIX = "control_model."
# ComfyUI builds HunyuanVideo of FLUX's blocks, and so renames the makers' keys.
_HUNYUAN_VIDEO_IN_COMFYUI = (
    (r"(_in|t_embedder)\.mlp\.0|(c_embedder)\.linear_1", r"\1\2.in_layer"),
    (r"(_in|t_embedder)\.mlp\.2|(c_embedder)\.linear_2", r"\1\2.out_layer"),
    (r"(_mod|\.modulation)\.linear", r"\1.lin"),
    (r"_attn_", "_attn."),
    (r"\.q_norm\.weight", ".norm.query_norm.scale"),
    (r"\.k_norm\.weight", ".norm.key_norm.scale"),
    (r"mlp\.fc1", "mlp.0"),
    (r"mlp\.fc2", "mlp.2"),
)


def original_keys(class_name: str, layout: WeightLayout) -> dict[str, Fused] | None:
    """A model's tensors by their keys in a file of its own, or None if those are not known.

    `layout` has the names of the model's state dict.
    """
    if not (table := _TABLES.get(class_name)):
        return None
    return (table if isinstance(table, Table) else table(layout)).fused(layout)


def comfyui_key(class_name: str, key: str) -> str:
    """An original key as ComfyUI's own model has it, and so the files that ComfyUI saves."""
    for pattern, replacement in _HUNYUAN_VIDEO_IN_COMFYUI if _TABLES.get(class_name) is _HUNYUAN_VIDEO else ():
        key = re.sub(pattern, replacement, key)
    return key


def checkpoint_keys(layouts: Mapping[str, WeightLayout], is_open_clip: bool = False) -> dict[str, dict[str, Fused]]:
    """The tensors of each part of SD or SDXL, by their keys in a whole checkpoint. SD 2's encoder `is_open_clip`."""
    tables = {"unet": (_unet(layouts["unet"]), DENOISER_PREFIX), "vae": (_vae(layouts["vae"]), "first_stage_model.")}
    if "text_encoder_2" in layouts:
        tables["text_encoder"] = (_CLIP, "conditioner.embedders.0.transformer.")
        tables["text_encoder_2"] = (_OPEN_CLIP, "conditioner.embedders.1.model.")
    elif is_open_clip:
        tables["text_encoder"] = (_OPEN_CLIP, "cond_stage_model.model.")
    else:
        tables["text_encoder"] = (_CLIP, "cond_stage_model.transformer.")
    return {part: table.fused(layouts[part], prefix) for part, (table, prefix) in tables.items()}
