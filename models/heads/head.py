"""What all draft heads share.

A head's entry for a token is made of that token's embedding and the *features* of the token before it, and gives the
logits of the token after it. Features come from the target's hidden states, or within a draft from the head's own.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.errors import OptionError
from nybble.kernels.backend import Batch
from nybble.models.config import ModelConfig
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Linear
from nybble.models.layers.norm import RMSNorm


class FusionLinear(Linear):
    """Between a head's layers and its target. `--quantization` keeps it in 8 bits."""


class TargetPass(NamedTuple):
    """Each has a row for each token."""

    hidden: Tensor  # as the target returned it
    embedded: Tensor
    features: Tensor


class HeadDecoder(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], norm: RMSNorm, embed_tokens: Linear | None = None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.embed_tokens = embed_tokens


class DraftHead(CausalLM):
    """Its embedding and LM head are the target's, unless it has its own. At most its first layer keeps a KV cache."""

    kind: str  # for people
    target: CausalLM
    feature_size: int
    has_target_positions = False  # which an image or longrope may move. If not, a token's position is its index

    def __init__(self, config: ModelConfig, target: CausalLM, decoder: HeadDecoder, lm_head: Linear | None) -> None:
        nn.Module.__init__(self)
        vars(self).update(config=config, target=target)  # the target is no part of this tree
        self.register_module("model", decoder)
        self.register_module("lm_head", lm_head)
        self.feature_size = target.output_size
        self.taps: Sequence[RMSNorm] = ()  # the target's norms whose input the features are made of

    def forward(self, embedded: Tensor, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """What `logits` reads, and the features for the next entry."""
        raise NotImplementedError

    def write(self, embedded: Tensor, features: Tensor, batch: Batch) -> None:
        """Only the part of `forward` that fills the KV cache."""
        raise NotImplementedError

    def fuse(self, hidden_states: Sequence[Tensor]) -> Tensor:
        """The features, from the residual stream at each tap, or else from the last hidden state."""
        return hidden_states[0]

    def embed(self, token_ids: Tensor) -> Tensor:
        return (self.model.embed_tokens or self.target.model.embed_tokens)(token_ids)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Over the target's vocabulary."""
        return (self.lm_head or self.target.lm_head)(hidden, out)

    @property
    def output_size(self) -> int:
        return self.config.hidden_size

    @property
    def rope_width(self) -> int:
        """Of the rope tables that it does not share with the target, together."""
        own = {self.config.rope, self.config.window_rope} - {self.target.config.rope, self.target.config.window_rope}
        return sum(2 * len(rope.frequencies) for rope in own)

    def read_target(self, run_target: Callable[[Batch], Tensor], batch: Batch) -> TargetPass:
        """Only listens: the target launches the same kernels on the same values as it would alone."""
        inputs, streams = list[Tensor](), dict[nn.Module, Tensor]()

        def keep_stream(norm: nn.Module, arguments: tuple[Any, ...], _: Any) -> None:
            # The norm has made the deferred sum, and the next one will add to it in place.
            streams[norm] = self.backend.add(arguments[0].update)

        with ExitStack() as hooks:
            decoder = self.target.model
            hooks.enter_context(decoder.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])))
            for norm in set(self.taps):
                hooks.enter_context(norm.register_forward_hook(keep_stream))
            hidden = run_target(batch)
        # The target's own input has the images in it.
        embedded = self.embed(batch.token_ids) if self.model.embed_tokens else inputs[0]
        return TargetPass(hidden, embedded, self.fuse([streams[norm] for norm in self.taps] or [hidden]))

    def trace(self, batch: Batch) -> Any:
        hidden = torch.empty(1, self.target.output_size, device="meta")
        features = self.fuse([hidden] * (len(self.taps) or 1))
        return features, self(hidden, features, batch)


def misfit(name: str, how: str) -> OptionError:
    return OptionError(
        f"The draft head {name} was made for another model: {how}. Use the head that was trained on this one, "
        "or --speculative-model ngram."
    )
