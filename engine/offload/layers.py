"""A whole layer on the CPU. The residual stream crosses in float32, so the border rounds nothing."""

import weakref
from functools import partial

import torch
from torch import Tensor, nn

from nybble.engine.offload.border import Border
from nybble.kernels.backend import Backend, Batch, OffloadingBackend
from nybble.kernels.operands import Norm
from nybble.kernels.streams import wait_for_stream
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.residual import Residual


class HostLayer:
    """Takes the place of a layer's `forward`. Its caller still gives and gets tensors on the GPU."""

    def __init__(self, layer: nn.Module, model: CausalLM, host: Backend, border: Border) -> None:
        self._forward = partial(type(layer).forward, weakref.proxy(layer))  # a cycle would keep its weights
        self._gpu, self._host, self._border = model.backend, host, border
        ones, eps = torch.ones(model.config.hidden_size), model.config.norm_eps
        self._host_norm, self._gpu_norm = Norm(ones, eps), Norm(ones.to(self._gpu.device), eps)

    def __call__(self, x: Residual | Tensor, batch: Batch, *others: Tensor) -> Residual | Tensor:
        border, is_residual = self._border, isinstance(x, Residual)
        stream = _summed(x, self._gpu, self._gpu_norm) if isinstance(x, Residual) else x
        # Only the GPU knows a token that was sampled there, and the positions of a step with an image.
        inputs = [stream, batch.token_ids, batch.positions, *others]
        buffers = [border.to_host(("layer", index), values) for index, values in enumerate(inputs)]
        assert isinstance(self._gpu, OffloadingBackend)
        self._gpu.between_graphs(partial(self._run, is_residual, buffers))
        stream = border.to_device(buffers[0])
        return Residual(stream) if is_residual else stream

    def _run(self, is_residual: bool, buffers: list[Tensor]) -> None:
        batch = self._border.batch
        if batch is None:
            return
        wait_for_stream(self._border.device)
        with self._host.stepping():
            stream, token_ids, positions, *others = (buffer[: len(batch.token_ids)] for buffer in buffers)
            batch.token_ids.copy_(token_ids)
            batch.positions.copy_(positions)
            x = self._forward(Residual(stream) if is_residual else stream, batch, *map(Tensor.float, others))
            stream.copy_(_summed(x, self._host, self._host_norm) if is_residual else x)


def _summed(x: Residual, backend: Backend, norm: Norm) -> Tensor:
    """Makes the sum that was left to the next norm, with any split-K partials and post-norm."""
    is_plain = x.total is None and x.post_norm is None and x.scale == 1
    if is_plain and x.update.ndim == 2 and x.update.dtype == torch.float32:
        return x.update
    norm = norm._replace(post_norm=x.post_norm, scale=x.scale, post_eps=x.post_eps)
    return backend.add_norm(x.update, x.total, norm)[1]
