"""Before `--quantization` rounds a matrix to integers, its columns are brought to one size.

None then sets the step for its whole group. What makes each input is scaled up to match, so the model is the same.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Linear
from nybble.models.layers.mamba import Mamba2
from nybble.models.layers.mla import LatentAttention
from nybble.models.layers.mlp import GatedMlp, Mlp
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.short_conv import ShortConv
from nybble.models.link import Dataflow
from nybble.quant.formats.base import StoredWeight
from nybble.quant.online import OnlineWeight
from nybble.quant.pending import PendingLinear, PendingVector

MAX_FACTOR = 8.0  # activations grow by as much, and may be float16
Factors = Callable[[], Tensor]  # computed when first needed, which is while loading


def equalize(
    model: CausalLM,
    dataflow: Dataflow,
    linears: Mapping[Linear, PendingLinear],
    vectors: Mapping[tuple[nn.Module, str], PendingVector],
) -> None:
    """After each RMSNorm that feeds only one linear layer, and before a sublayer's last projection where it can."""

    def through_rows(earlier: Linear, rows: slice, last: Linear, power: int = 1) -> None:
        if factors := equalize_columns(linears[last].parts):
            _scale_outputs(linears[earlier], rows, lambda: factors() ** (1 / power))

    mlp_of = {mlp.gate_up_proj: mlp for mlp in model.find(GatedMlp)}
    for norm in model.find(RMSNorm):
        linear = dataflow.sole_reader(norm)
        if type(norm) is not RMSNorm or linear is None:
            continue
        vectors[norm, "weight"].factors = equalize_columns(linears[linear].parts)
        mlp = mlp_of.get(linear)
        if mlp and dataflow.sole_reader(mlp.act_fn) is mlp.down_proj:
            through_rows(linear, slice(mlp.size, 2 * mlp.size), mlp.down_proj)
    for plain in model.find(Mlp):
        if plain.act_fn.activation.name == "relu2":
            through_rows(plain.up_proj, slice(0, plain.size), plain.down_proj, power=2)
    for conv in model.find(ShortConv):
        through_rows(conv.in_proj, conv.c_rows, conv.out_proj)
    for mla in model.find(LatentAttention):
        if not mla.q_rank:  # its norm feeds two linear layers
            parts = [*linears[mla.q_proj].parts, *linears[mla.kv_a_proj_with_mqa].parts]
            vectors[dataflow.sources[mla.q_proj], "weight"].factors = equalize_columns(parts)
    for mamba in model.find(Mamba2):
        vectors[mamba.norm, "weight"].factors = equalize_columns(linears[mamba.out_proj].parts)


def equalize_columns(weights: Sequence[StoredWeight | OnlineWeight]) -> Factors | None:
    """For projections of one input: what that must be multiplied by, if their method wants this at all."""
    parts = [part for part in weights if isinstance(part, OnlineWeight) and part.method.equalizes]
    if not parts:
        return None

    @cache
    def sizes() -> Tensor:
        root = torch.stack([part.column_energy() for part in parts]).sum(0).sqrt()
        return (root / root.median().clamp_min(1e-30)).clamp(1 / MAX_FACTOR, MAX_FACTOR)

    for part in parts:
        part.rescalings.append(lambda: 1 / sizes())
    return sizes


def _scale_outputs(pending: PendingLinear, outputs: slice, factors: Factors) -> None:
    num_outputs, read_bias = pending.linear.out_features, pending.bias

    def of_rows(rows: slice) -> Tensor:
        return functional.pad(factors(), (outputs.start, num_outputs - outputs.stop), value=1.0)[rows, None]

    start = 0
    for part in pending.parts:
        assert isinstance(part, OnlineWeight)
        part.rescalings.append(partial(of_rows, slice(start, start + part.spec.out_features)))
        start += part.spec.out_features
    if read_bias:
        pending.bias = lambda: read_bias() * of_rows(slice(None))[:, 0]
