"""Fits an adapter to a model as nybble holds it: with projections fused, rows reordered, and scales folded in.

Act-order and GGUF's permutations need nothing here: a packed weight takes and gives values in the usual order.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from nybble.kernels.weights import row_slices
from nybble.models.checkpoint.adapter import common_name, transformers_names
from nybble.models.checkpoint.unmerged import Factors, UnmergedAdapter
from nybble.models.layers.linear import Embedding, Linear
from nybble.models.layers.lora import Parts, num_inputs, part_sizes
from nybble.models.link import Dataflow
from nybble.quant.folded_scales import FoldedScales, Scales
from nybble.quant.load import Loader
from nybble.quant.online import OnlineWeight

# By which a row of a table may differ from the adapter's copy, as a share of the average row's length.
MAX_TABLE_ERROR = {"dense": 0.02, "quantized": 0.4}


@dataclass(frozen=True, eq=False)
class FittedAdapter:
    name: str
    rank: int
    digest: bytes  # of all that decides what it computes
    factors: dict[Linear, list[Factors | None]]  # of each part, as its files have them
    folded_scales: Scales


class AdapterFitter:
    def __init__(self, loader: Loader) -> None:
        self._loader, self._folded = loader, FoldedScales(loader.checkpoint)
        model = loader.model
        self._embedding, self.head = model.model.embed_tokens, model.lm_head
        # A layer that is never called only holds weights for another op, as the experts' do.
        flow = Dataflow(model)
        by_token = [op for op in flow.order if op not in flow.reshaped]
        called = [op for op in by_token if isinstance(op, Linear) and not isinstance(op, Embedding)]
        self.linears = list(dict.fromkeys([self._embedding, *called, self.head]))

    def fit(self, adapter: UnmergedAdapter) -> FittedAdapter:
        """Refuses one that has anything which would not be applied. The model need not be loaded."""
        self._check_tables(adapter)
        known = {name for linear in self.linears for name in (self._name_of(linear), *self._part_names(linear))}
        if adapter.factors.keys() - known:
            adapter = replace(
                adapter, factors={self._stored_name.get(name, name): own for name, own in adapter.factors.items()}
            )
        found = {linear: parts for linear in self.linears if any(parts := self._factors_of(adapter, linear))}
        never_run = tuple(map(common_name, (*self._loader.names.unused_prefixes(), "mtp.")))
        for module in sorted(adapter.factors.keys() - known):
            if not f"{module}.".startswith(never_run):
                raise self._unknown(adapter, module)
        if (
            adapter.keeps_tying
            and self._loader.is_tied
            and (tied := adapter.factors.get(self._name_of(self._embedding)))
        ):
            found[self.head] = [Factors(tied.up.T, tied.down.T, tied.scale)]
        scales = self._folded.for_adapter(adapter)
        return FittedAdapter(adapter.name, adapter.rank, _digest(adapter, bool(scales)), found, scales)

    def parts(self, adapter: FittedAdapter, linear: Linear) -> Parts:
        """Once the model is loaded. It holds diag(rows) W diag(columns), so the update gets the same scales."""
        factors, sizes = adapter.factors[linear], part_sizes(linear)
        rows, columns = self._scales(linear, adapter.folded_scales)
        up = torch.zeros(sum(sizes), adapter.rank)
        for part, own in zip(factors, up.split(sizes), strict=True):
            if part:
                own[:, : len(part.down)] = part.up.float() * part.scale
        up *= rows[:, None]
        if linear.row_order:
            order = linear.row_order()
            up[: len(order)] = up[order]
        ups = zip(factors, up.split(sizes), strict=True)
        return [part and (part.down.float() * columns, own[:, : len(part.down)].T) for part, own in ups]

    @cached_property
    def _stored_name(self) -> dict[str, str]:
        """Of each module that transformers calls otherwise than the checkpoint does."""
        checkpoint = self._loader.checkpoint
        weights = [f"{self._loader.names[linear]}.weight" for linear in self.linears]
        pairs = transformers_names(checkpoint.config, weights).items()
        return {
            common_name(new).removesuffix(".weight"): common_name(old).removesuffix(".weight") for old, new in pairs
        }

    def _name_of(self, linear: Linear) -> str:
        return common_name(self._loader.names[linear])

    def _part_names(self, linear: Linear) -> list[str]:
        parent = self._loader.names[linear].rpartition(".")[0]
        return [common_name(f"{parent}.{part}") for part, _ in linear.parts]

    def _factors_of(self, adapter: UnmergedAdapter, linear: Linear) -> list[Factors | None]:
        """The adapter may have the projections fused or apart, whichever the checkpoint has."""

        def checked(name: str, num_outputs: int) -> Factors | None:
            factors, wanted = adapter.factors.get(name), [num_outputs, num_inputs(linear)]
            if factors and (shape := [len(factors.up), factors.down.shape[1]]) != wanted:
                raise adapter.misfit(f"{name} has the shape {shape}, and the model's has {wanted}")
            return factors

        sizes, names = part_sizes(linear), self._part_names(linear)
        if self._name_of(linear) not in names and (whole := checked(self._name_of(linear), sum(sizes))):
            if twice := adapter.factors.keys() & names:
                raise adapter.misfit(f"{min(twice)} is changed both alone and as a part of {self._name_of(linear)}")
            ordered = whole.up[linear.fused_order()] if linear.fused_order else whole.up
            return [whole._replace(up=up) for up in ordered.split(sizes)]
        return list(map(checked, names, sizes))

    def _scales(self, linear: Linear, folded: Scales) -> tuple[Tensor, Tensor]:
        """Of its rows as they are stored, and of its columns."""
        sizes, name = part_sizes(linear), self._name_of(linear)
        rows, columns = torch.ones(sum(sizes)), torch.ones(num_inputs(linear))
        names = self._part_names(linear)
        is_apart = any(f"{part}.{axis}" in folded for part in names for axis in ("rows", "columns"))
        stored = list(zip(names, rows.split(sizes), strict=True)) if is_apart else [(name, rows)]
        for part, own in stored:
            own *= folded.get(f"{part}.rows", 1)
        columns *= folded.get(f"{stored[0][0]}.columns", 1)
        pending = self._loader.linears.get(linear)
        online = [part for part in pending.parts if isinstance(part, OnlineWeight)] if pending else []
        start = 0
        for weight in online:
            for factors in (rescaling() for rescaling in weight.rescalings):
                if factors.ndim == 2:
                    rows[start : start + len(factors)] *= factors[:, 0]
                elif weight is online[0]:  # the others have the same
                    columns *= factors
            start += weight.spec.out_features
        return rows, columns

    def _check_tables(self, adapter: UnmergedAdapter) -> None:
        loader = self._loader
        for module, saved in adapter.tables.items():
            linear = self.head if module == self._name_of(self.head) else self._embedding
            shape = linear.out_features, linear.in_features
            if saved.shape != shape:
                raise adapter.misfit(f"{module} has the shape {list(saved.shape)}, and the model's has {list(shape)}")
            stored = (loader.names[table] for table in (linear, self._embedding, self.head))
            weight = loader.reader.open(
                loader.reader.module(next(filter(loader.names.has_weight, stored)), *shape)
            ).read()
            errors, lengths = [], []
            for rows in row_slices(*shape):
                values = saved.read(rows).float()
                lengths.append(values.norm(dim=1))
                errors.append((values - weight.dequantize_rows(rows)).norm(dim=1))
            allowed = MAX_TABLE_ERROR["dense" if weight.spec.kind == "dense" else "quantized"]
            length = torch.cat(lengths)
            if not (torch.cat(errors) <= allowed * length.clamp_min(length.mean())).all():
                raise adapter.cannot_run(f"has its own {module}")

    def _unknown(self, adapter: UnmergedAdapter, module: str) -> Exception:
        if any(common_name(name).startswith(f"{module}.") for name in self._loader.checkpoint.store.tensors):
            return adapter.cannot_run(f"changes {module}")
        return adapter.misfit(f"{module} is no linear layer of {self._loader.checkpoint.source.name}")


def _digest(adapter: UnmergedAdapter, is_rescaled: bool) -> bytes:
    digest = hashlib.sha256(bytes([adapter.keeps_tying, is_rescaled]))
    for module, (down, up, scale) in sorted(adapter.factors.items()):
        digest.update(f"{module} {scale} {down.dtype} {up.dtype} {len(down)}".encode())
        for matrix in (down, up):
            digest.update(matrix.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
