"""Steps that belong to no request: they write only to the null block, and their results go nowhere."""

from array import array
from collections.abc import Iterable

from torch import Tensor

from nybble.engine.batches import Run, bucket_of
from nybble.engine.block_pool import NULL_BLOCK
from nybble.engine.forward import Forward
from nybble.engine.limits import Limits
from nybble.engine.request import Request, Sequence
from nybble.engine.sampler import Draw
from nybble.engine.sampling_params import SamplingParams
from nybble.engine.sizing import rows_per_slice


def rehearse_largest_steps(forward: Forward, limits: Limits) -> None:
    """What takes the most memory: a full batch of decodes and prompts, the head with the sampler, and a graph."""
    num_decodes, context = limits.max_num_seqs - 1, limits.max_model_len
    num_whole, rest = divmod(limits.max_num_batched_tokens - num_decodes, context)
    runs = _runs([1] * num_decodes + [context] * num_whole + [rest] * (rest > 0), context, limits)
    runs[0] = runs[0]._replace(start=context - len(runs[0].token_ids))  # the reference back end gathers all its keys
    hidden = _first_slice(forward, forward(runs)[0])
    params = SamplingParams(top_k=2, top_p=0.5, logprobs=20, logit_bias={0: 1})
    sequence = Sequence(Request(0, params, 1, 1, frozenset(), 0, b""), [0], None)
    forward.choose(hidden, [Draw(sequence, 0)] * len(hidden)).finish()
    record_largest_step(forward, limits)


def record_largest_step(forward: Forward, limits: Limits) -> None:
    """Later graphs then find room in the memory that they share with this one."""
    if forward.recordings and (num_tokens := min(forward.most_padded_tokens, limits.max_num_batched_tokens)):
        for _ in range(2):
            forward(_runs([1] * num_tokens, limits.max_model_len, limits))


def compile_decode_steps(forward: Forward, limits: Limits, has_drafts: bool) -> None:
    """Otherwise every stream would stall while the kernels of a new size of batch are compiled."""
    most = min(forward.most_padded_tokens, limits.max_num_batched_tokens if has_drafts else limits.max_num_seqs)
    for bucket in sorted(set(map(bucket_of, range(1, most + 1)))):
        for context in (1, limits.max_model_len):
            hidden, _ = forward(_runs([1] * bucket, context, limits))
        forward.logits(_first_slice(forward, hidden))


def _first_slice(forward: Forward, hidden: Tensor) -> Tensor:
    return hidden[: rows_per_slice(forward.model.config.vocab_size, hidden.device)]


def _runs(sizes: Iterable[int], context: int, limits: Limits) -> list[Run]:
    """Triton's kernels and their memory follow the width of the tables, and not the lengths."""
    table = array("i", [NULL_BLOCK]) * -(-context // limits.block_size)
    return [Run([0] * size, 0, [table] * len(limits.groups)) for size in sizes]
