"""A checkpoint's own layer for multi-token prediction (MTP; DeepSeek-V3, 2024). A family says what its layers are.

Of several MTP modules only the first is used, again for each further token.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.kernels.backend import Batch, LayerCache
from nybble.kernels.operands import LayerState
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.heads.head import DraftHead, FusionLinear, HeadDecoder
from nybble.models.layers.attention import PagedAttention
from nybble.models.layers.decoder import CausalLM, rms_norm
from nybble.models.layers.residual import Residual


class MtpNames(NamedTuple):
    """What a checkpoint calls each module."""

    enorm: str
    hnorm: str
    eh_proj: str
    norm: str
    layers: Sequence[str]


class Mtp(DraftHead):
    kind = "MTP"
    has_target_positions = True

    def __init__(self, target: CausalLM, names: MtpNames) -> None:
        config = target.config
        super().__init__(config, target, HeadDecoder(target.make_mtp_layers(), rms_norm(config)), lm_head=None)
        self.enorm, self.hnorm = rms_norm(config), rms_norm(config)
        self.eh_proj = FusionLinear(2 * config.hidden_size, config.hidden_size)
        vars(self)["aliases"] = target.aliases
        modules = self.enorm, self.hnorm, self.eh_proj, self.model.norm, *self.model.layers
        for module, name in zip(modules, (*names[:-1], *names.layers), strict=True):
            vars(module)["path"] = name

    def forward(self, embedded: Tensor, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x = self.combine(embedded, features)
        for layer in self.model.layers:
            x = layer(x, batch)
        hidden = self.model.norm(x)
        return hidden, hidden

    def write(self, embedded: Tensor, features: Tensor, batch: Batch) -> None:
        self.model.layers[0].write(self.combine(embedded, features), batch)  # type: ignore[operator]

    def combine(self, embedded: Tensor, features: Tensor) -> Residual:
        return Residual(self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(features)], 1)))

    def attach(
        self,
        caches: Sequence[LayerCache],
        states: Sequence[LayerState],
        max_model_len: int,
        group_of: Callable[[int | None], int] = lambda window: 0,
    ) -> None:
        """After the target, whose rope table also gets the rows for an image's positions."""
        tables = [attn.rope_table for attn in self.target.find(PagedAttention) if attn.backend is self.backend]
        super().attach(caches, states, 1 if tables else max_model_len, group_of)
        if tables:
            self.find(PagedAttention)[0].rope_table = tables[0]


def find_mtp(target: CausalLM, checkpoint: Checkpoint) -> Mtp | None:
    """None if the family has no such layer, or the checkpoint was saved without it, whatever its config says."""
    if not (num_layers := len(target.make_mtp_layers())):
        return None
    index, tensors = target.config.num_layers, checkpoint.store.tensors
    following = f"model.layers.{index}"
    if checkpoint.gguf:
        is_there = f"blk.{index}.nextn.hnorm.weight" in tensors and num_layers <= 2
        return _in_one_block(target, following, num_layers) if is_there else None
    layouts = [_named(following, f"{following}.shared_head.norm", [following] * num_layers)]  # DeepSeek's and GLM's
    for root in ("mtp", "model.mtp"):
        layers = [f"{root}.layers.{at}" for at in range(num_layers)]
        norms = f"{root}.pre_fc_norm_embedding", f"{root}.pre_fc_norm_hidden"
        layouts.append(MtpNames(*norms, f"{root}.fc", f"{root}.norm", layers))  # Qwen's
        layouts.append(_named(layers[0], f"{layers[-1]}.final_layernorm", layers))  # Nemotron's
    return next((Mtp(target, names) for names in layouts if f"{names.hnorm}.weight" in tensors), None)


def _in_one_block(target: CausalLM, block: str, num_layers: int) -> Mtp:
    """A GGUF file has Nemotron's two layers, attention and an MoE, as the halves of one."""
    head = Mtp(target, _named(f"{block}.nextn", f"{block}.nextn.shared_head_norm", [block] * num_layers))
    for second in head.model.layers[1:]:
        vars(second.norm)["path"] = f"{block}.post_attention_layernorm"
    return head


def _named(parent: str, norm: str, layers: Sequence[str]) -> MtpNames:
    return MtpNames(f"{parent}.enorm", f"{parent}.hnorm", f"{parent}.eh_proj", norm, layers)
