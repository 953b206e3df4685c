"""How much the model's predictions depend on each projection's outputs, from one backward pass, a layer at a time.

The pass starts from noise with the covariance diag(p) - p p^T at the logits. Any gradient's second moment is then the
Hessian of the KL divergence. A sampled label has that covariance too, but its size varies far more between tokens.

The pass costs as much as all the rounding, so it takes a sample of a long text.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from nybble.quant.calibration.activations import HIDDEN, TOKEN_IDS, State, Stream, to_device
from nybble.quant.calibration.layer import Layer
from nybble.quant.calibration.matmuls import SecondMoment
from nybble.quant.calibration.model import LayerwiseModel

MAX_BLOCK = 1024  # outputs whose covariance is kept together
HEAD_TOKENS = 128  # whose logits exist at once
MIN_SAMPLE = 3 * MAX_BLOCK  # tokens
MAX_STRIDE = 6
MAX_TRELLIS_STRIDE = 2  # its search takes long anyway, and it is chosen where every bit counts
RIDGE = 0.1


@dataclass(frozen=True)
class Sensitivity:
    # Both by projection.
    covariances: dict[str, Tensor] = field(default_factory=dict)  # of a gradient's direction: [blocks, size, size]
    token_weights: dict[str, Tensor] = field(default_factory=dict)  # its squared length: [tokens], in stream order
    # By MoE: at its output, [tokens, hidden]. Each expert's covariances come from it when its turn comes, since all
    # of them together would take far more room.
    gradients: dict[str, Tensor] = field(default_factory=dict)

    def row_effects(self, name: str) -> Tensor:
        """The mean squared gradient of each output."""
        shares = self.covariances[name].diagonal(0, 1, 2).flatten()
        return shares / shares.sum().clamp_min(1e-30) * self.token_weights[name].mean()

    def extended(self, inputs: Stream[State], stride: int) -> Self:
        """To all of the layer's `inputs`, if only one batch in `stride` was measured.

        The other tokens' weights are predicted from their hidden states, by ridge regression.
        """
        sizes = inputs.batch_tokens
        if all(len(weights) == sum(sizes) for weights in self.token_weights.values()):
            return self
        measured = torch.stack([*self.token_weights.values()], 1)
        logs = measured.clamp_min(1e-3 * measured.mean(0).clamp_min(1e-30)).log()
        predict = _regression(inputs.every(stride).map(_features), logs)
        known = iter(measured.split(sizes[::stride]))
        parts = [
            predict(_features(state).flatten(0, 1)).exp() if i % stride else next(known)
            for i, state in enumerate(inputs)
        ]
        return replace(self, token_weights=dict(zip(self.token_weights, torch.cat(parts).T, strict=True)))

    def tensors(self) -> dict[str, Tensor]:
        return {f"{kind}/{name}": tensor for kind, named in vars(self).items() for name, tensor in named.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], device: torch.device) -> Self:
        sensitivity = cls()
        for key, tensor in tensors.items():
            kind, name = key.split("/")
            getattr(sensitivity, kind)[name] = tensor if kind == "gradients" else tensor.to(device)
        return sensitivity


def sample_stride(batches: Sequence[Tensor], for_trellis: bool) -> int:
    """The pass takes one batch of token ids in so many."""
    strides = range(MAX_TRELLIS_STRIDE if for_trellis else MAX_STRIDE, 1, -1)
    return next((stride for stride in strides if sum(map(Tensor.numel, batches[::stride])) >= MIN_SAMPLE), 1)


def start_gradients(model: LayerwiseModel, outputs: Stream[State], generator: torch.Generator) -> Stream[State]:
    """The gradient at the last layer's output."""
    head = model.head(model.dtype)
    # Drawing a sign for every logit would take longer than the head itself, so a table is reused under new flips.
    signs = _signs((HEAD_TOKENS, len(head)), generator).to(head.device)

    def at_rows(hidden: Tensor) -> Tensor:
        hidden = hidden.detach().requires_grad_()
        with torch.enable_grad():
            logits = model.logits(hidden, lambda x: x.to(head.dtype) @ head.T)
        p = logits.detach().softmax(1)
        noise = p.sqrt().mul_(signs[: len(p)]).mul_(_signs((len(head),), generator).to(head.device))
        noise.addcmul_(p, noise.sum(1, keepdim=True), value=-1)
        return torch.autograd.grad(logits, hidden, noise)[0]

    def at_output(state: State) -> State:
        hidden = state[HIDDEN]
        return {HIDDEN: torch.cat([at_rows(rows) for rows in hidden.flatten(0, 1).split(HEAD_TOKENS)]).view_as(hidden)}

    return outputs.map(at_output)


def pass_back(layer: Layer, inputs: Stream[State], gradients: Stream[State]) -> Sensitivity:
    """Moves `gradients` from the layer's output to its input."""
    moments: dict[str, list[SecondMoment]] = {}
    lengths, at_moes = defaultdict(list), defaultdict(list)

    def at_linear(name: str, gradient: Tensor) -> None:
        gradient = gradient.flatten(0, -2)
        length = torch.linalg.vector_norm(gradient.float(), dim=1, keepdim=True)
        # Only directions count. Otherwise a few tokens would make up the whole covariance, and other text has others.
        blocks = (gradient / length.clamp_min(1e-30)).chunk(_num_blocks(gradient.shape[1]), 1)
        if name not in moments:
            moments[name] = [SecondMoment(gradient.dtype) for _ in blocks]
        for moment, block in zip(moments[name], blocks, strict=True):
            moment.add(block)
        lengths[name].append(length[:, 0].square())

    def at_moe(name: str, gradient: Tensor) -> None:
        at_moes[name].append(gradient.flatten(0, -2).to("cpu", torch.bfloat16))

    def watch(record: Callable[[Tensor], None], _: nn.Module, __: tuple, output: Tensor) -> None:
        output.register_hook(record)

    with ExitStack() as hooks:
        for name, linear in layer.linears.items():
            hooks.enter_context(linear.register_forward_hook(partial(watch, partial(at_linear, name))))
        for moe in layer.moes:
            hooks.enter_context(moe.register_forward_hook(partial(watch, partial(at_moe, moe.name))))
        for index, (state, gradient) in enumerate(zip(inputs, gradients, strict=True)):
            gradients.batches[index] = to_device(_backward(layer, state, gradient), "cpu")
    covariances = {name: torch.stack([block.total() for block in blocks]) for name, blocks in moments.items()}
    token_weights = {name: torch.cat(parts) for name, parts in lengths.items()}
    return Sensitivity(covariances, token_weights, {name: torch.cat(parts) for name, parts in at_moes.items()})


def _backward(layer: Layer, state: State, gradient: State) -> State:
    """What no later layer reads has no gradient."""
    leaves = {key: tensor.detach().requires_grad_() for key, tensor in state.items() if key != TOKEN_IDS}
    with torch.enable_grad():
        output = layer(state | leaves)
    keys = sorted(gradient.keys() - {TOKEN_IDS})
    torch.autograd.backward([output[key] for key in keys], [gradient[key] for key in keys])
    return {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}


def _features(state: State) -> Tensor:
    """Each token's direction, and the log of its length."""
    lengths = state[HIDDEN].norm(dim=2, keepdim=True).clamp_min(1e-20)
    return torch.cat([state[HIDDEN] / lengths, lengths.log()], 2)


def _regression(features: Stream[Tensor], targets: Tensor) -> Callable[[Tensor], Tensor]:
    """The device holds one batch of the features at a time. The predictions stay within the targets' range."""
    mean, middle = torch.stack([batch.sum((0, 1)) for batch in features]).sum(0) / len(targets), targets.mean(0)
    moment, cross = mean.new_zeros(len(mean), len(mean)), mean.new_zeros(len(mean), len(middle))
    for batch, own in zip(features, (targets - middle).split(features.batch_tokens), strict=True):
        centred = batch.flatten(0, 1) - mean
        moment.addmm_(centred.T, centred)
        cross.addmm_(centred.T, own)
    spread = (moment.diagonal()[:, None] / len(targets)).sqrt().clamp_min(1e-6)
    moment.div_(spread).div_(spread.T).diagonal().add_(RIDGE * len(targets))
    slopes = torch.linalg.solve(moment, cross / spread) / spread
    lowest, highest = targets.aminmax(dim=0)
    return lambda others: torch.addmm(middle, others - mean, slopes).clamp(lowest, highest)


def _num_blocks(size: int) -> int:
    return next(count for count in range(-(-size // MAX_BLOCK), size + 1) if size % count == 0)


def _signs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=generator, dtype=torch.float32) * 2 - 1
