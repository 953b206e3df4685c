"""Finds a vision tower's tensors in an mmproj file, and undoes what llama.cpp's converter did to them."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nybble.models.checkpoint.gguf.store import BlockTensor, GgufStore
from nybble.models.checkpoint.store import Shape
from nybble.models.vision.mmproj import Mmproj
from nybble.models.vision.tower import Readers, Tower
from nybble.quant.formats.ggml import BLOCK_TYPES
from nybble.quant.formats.gguf import read_blocks
from nybble.quant.tower import usual_name

Reader = Callable[[], Tensor]
IN_LAYER = re.compile(
    r".*\.(?:layers|blocks)\.(\d+)\.(?:(?:self_attn|attention|attn|mlp|feed_forward)\.)?(\w+).*\.(\w+)"
)
LAYER_NAMES = {
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    **{name: f"attn_{name}" for name in ("qkv", "q_norm", "k_norm")},
    **dict.fromkeys(("out_proj", "o_proj", "proj"), "attn_out"),
    **dict.fromkeys(("layer_norm1", "norm1", "attention_norm", "input_layernorm"), "ln1"),
    **dict.fromkeys(("layer_norm2", "norm2", "ffn_norm", "pre_feedforward_layernorm"), "ln2"),
    **dict.fromkeys(("fc1", "linear_fc1", "up_proj"), "ffn_up"),
    **dict.fromkeys(("fc2", "linear_fc2", "down_proj"), "ffn_down"),
    "gate_proj": "ffn_gate",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
}
# The first pattern that a name starts with is replaced.
OTHER_NAMES = {
    r".*\.(patch_embedding|patch_conv|patch_embed\.proj|input_proj|patch_dense)\.": "v.patch_embd.",
    r".*\.(position_embedding_table|pos_embedding)$": "v.position_embd.weight",
    r".*\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r".*\.class_embedding": "v.class_embd",
    r".*\.(pre_layrnorm|ln_pre)\.": "v.pre_ln.",
    r".*\.(post_layernorm|merger\.ln_q|merger\.norm)\.": "v.post_ln.",
    r".*\.patch_ln(\d)\.": r"v.patch_norm.\1.",
    r".*\.pos_norm\.": "v.patch_norm.3.",
    r".*\.std_": "v.std_",
    r"visual\.merger\.(linear_fc1|mlp\.0)\.": "mm.0.",
    r"visual\.merger\.(linear_fc2|mlp\.2)\.": "mm.2.",
    r"connector\.modality_projection\.proj\.": "mm.model.fc.",
    r".*\.(mm_input_projection_|embedding_projection\.)": "mm.input_projection.",
    r".*\.mm_soft_emb_norm\.": "mm.soft_emb_norm.",
    r".*\.merging_layer\.": "mm.patch_merger.",
    r"multi_modal_projector\.norm\.": "mm.input_norm.",
    r"multi_modal_projector\.linear_": "mm.",
}
DEEPSTACK = re.compile(r"visual\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)")
# Towers for sound, and the embedding of a token that the language model has too.
UNUSED = re.compile(r"(mm\.)?a\..*|v\.token_embd\.img_break|model\.image_newline")


def claim_mmproj(tower: Tower, mmproj: Mmproj) -> Readers:
    """Checks every tensor against the file's header, and reads none."""
    tensors = _Tensors(tower, mmproj)
    readers = {name: tensors.reader(usual_name(name), shape) for name, shape in tower.shapes.items()}
    mmproj.store.refuse_leftovers([name for name in mmproj.store.unclaimed if not UNUSED.fullmatch(name)])
    return readers


class _Tensors:
    def __init__(self, tower: Tower, mmproj: Mmproj) -> None:
        self._store, self._kind, self._vision = mmproj.store, mmproj.kind, tower.config.vision_config
        self._patch_size = tower.family.patch_size
        self._layer_names = dict(LAYER_NAMES)
        up = self._store.infos.get("v.blk.0.ffn_up.weight")
        if up and up.shape[0] < up.shape[-1]:  # older converters mixed the two up
            swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            self._layer_names = {own: swapped.get(name, name) for own, name in LAYER_NAMES.items()}

    def reader(self, own_name: str, shape: Shape) -> Reader:
        name = self._name(own_name)
        if (
            name.startswith("v.post_ln.") and self._kind == "mlp" and name not in self._store
        ):  # LLaVA reads no such norm
            return partial(torch.ones, shape)
        if ".attn_qkv." in name and name not in self._store:
            third = shape[0] // 3, *shape[1:]
            parts = [self._claim(name.replace("qkv", part), third) for part in "qkv"]
            return lambda: torch.cat([read() for read in parts])
        if name == "v.patch_embd.weight" and len(shape) == 5:  # each of Qwen's two frames has a tensor of its own
            frames = [self._claim(frame, (*shape[:2], *shape[3:])) for frame in (name, f"{name}.1")]
            return lambda: torch.stack([read() for read in frames], 2)
        if name == "v.position_embd.weight" and self._kind == "gemma4uv":
            by_axis = self._claim(name, (shape[1], shape[0], shape[2]))
            return lambda: by_axis().transpose(0, 1).contiguous()
        return partial(self._restored, name, self._claim(name, shape))

    def _restored(self, name: str, read: Reader) -> Tensor:
        values = read()
        if name == "mm.soft_emb_norm.weight":
            return values - 1
        if self._kind == "pixtral" and re.search(r"attn_[qk]\.weight", name):  # rope's pairs are neighbours there
            heads = values.view(self._vision.num_attention_heads, -1, 2, values.shape[1])
            return heads.transpose(1, 2).reshape(values.shape)
        if self._kind.startswith("gemma4") and name.startswith(("v.patch_embd.weight", "v.patch_norm.1.")):
            channels_first = values.unflatten(-1, (3, self._patch_size**2))
            return channels_first.transpose(-1, -2).reshape(values.shape)
        return values

    def _name(self, own_name: str) -> str:
        if found := IN_LAYER.fullmatch(own_name):
            layer, module, attribute = found.groups()
            return f"v.blk.{layer}.{self._layer_names.get(module, module)}.{attribute}"
        if found := DEEPSTACK.fullmatch(own_name):
            return f"v.deepstack.{self._vision.deepstack_visual_indexes[int(found[1])]}.{found[2]}"
        if self._kind == "mlp" and own_name.startswith("multi_modal_projector.linear_1."):
            return own_name.replace("multi_modal_projector.linear_1", "mm.0")
        pattern = next((pattern for pattern in OTHER_NAMES if re.match(pattern, own_name)), None)
        return re.sub(pattern, OTHER_NAMES[pattern], own_name, count=1) if pattern else own_name

    def _claim(self, name: str, shape: Shape) -> Reader:
        stored = self._store.shape_of(name)
        if math.prod(stored) != math.prod(shape) or (len(stored) == len(shape) and stored != shape):
            raise self._store.wrong_shape(self._store[name], str(list(shape)))
        tensor = self._store.claim(name, None)
        if isinstance(tensor, BlockTensor) and tensor.type_name not in BLOCK_TYPES:
            raise self._store.damaged(tensor, f"has the type {tensor.type_name}, which is not for weights")
        return partial(_read, self._store, name, shape)


def _read(store: GgufStore, name: str, shape: Shape) -> Tensor:
    tensor = store[name]
    if isinstance(tensor, BlockTensor):
        matrix = replace(tensor, shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
        return read_blocks(store, matrix).dequantize().view(shape)
    return tensor.read().float().view(shape)
