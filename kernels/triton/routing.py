"""The MoE router's choice. Whatever the scores hold, NaN included, a token's experts are distinct and in range."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.kernels.operands import Routing
from nybble.kernels.triton.device import Isa
from nybble.kernels.triton.primitives import await_inputs, chained_options


@triton.jit
def _in_best_groups(merits: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """[groups, members], with -inf for all but the best groups."""
    groups, members = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    best = tl.max(merits, 1)
    best_member = tl.min(tl.where(merits == best[:, None], members, merits.shape[1]), 1)
    total = best + tl.max(tl.where(members == best_member[:, None], float("-inf"), merits), 1)
    is_tied_before = (total[None, :] == total[:, None]) & (groups[None, :] < groups[:, None])
    num_better = tl.sum(((total[None, :] > total[:, None]) | is_tied_before).to(tl.int32), 1)
    return tl.where(num_better[:, None] < TOP_GROUPS, merits, float("-inf"))


@triton.jit
def route_kernel(
    scores: tl.tensor, bias: tl.tensor, scales: tl.tensor, chosen: tl.tensor, shares: tl.tensor, eps: float,
    NUM_EXPERTS: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr, IS_SIGMOID: tl.constexpr, NORMALIZES: tl.constexpr,
    ISA: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one token. Its experts lie in GROUPS by MEMBERS places, which are both powers of two."""
    await_inputs(ISA)
    token, places = tl.program_id(0), tl.arange(0, GROUPS * MEMBERS)
    experts = places if GROUPS == 1 or GROUP_SIZE == MEMBERS else places // MEMBERS * GROUP_SIZE + places % MEMBERS
    exists = experts < NUM_EXPERTS
    if GROUPS > 1:
        exists &= places % MEMBERS < GROUP_SIZE
    score = tl.load(scores + token * NUM_EXPERTS + experts, exists, other=float("-inf"))
    merit = score
    if IS_SIGMOID:
        merit = tl.where(exists, tl.sigmoid(score), float("-inf"))
    if bias is not None:
        merit += tl.load(bias + experts, exists, other=0.0)
    merit, ranks = tl.where(merit == merit, merit, float("-inf")), tl.full(places.shape, TOP_K, tl.int32)
    if GROUPS > 1:
        merit = _in_best_groups(merit.reshape(GROUPS, MEMBERS), TOP_GROUPS).reshape(GROUPS * MEMBERS)
    for rank in range(TOP_K):
        is_left = exists & (ranks == TOP_K)
        is_best = is_left & (merit == tl.max(tl.where(is_left, merit, float("-inf"))))
        ranks = tl.where(places == tl.min(tl.where(is_best, places, GROUPS * MEMBERS)), rank, ranks)
    if IS_SIGMOID:
        share = tl.sigmoid(score)
        if NORMALIZES:
            share /= tl.sum(tl.where(ranks < TOP_K, share, 0.0)) + eps
    else:
        share = tl.exp(score - tl.max(merit))
        share /= tl.sum(tl.where(ranks < TOP_K, share, 0.0) if NORMALIZES else share)
    if scales is not None:
        share *= tl.load(scales + experts, exists, other=0.0)
    tl.store(chosen + token * TOP_K + ranks, experts, ranks < TOP_K)
    tl.store(shares + token * TOP_K + ranks, share, ranks < TOP_K)


def route(scores: Tensor, routing: Routing, isa: Isa) -> tuple[Tensor, Tensor]:
    num_tokens, num_experts = scores.shape
    group_size = num_experts // routing.num_groups
    shares = scores.new_empty(num_tokens, routing.top_k)
    chosen = torch.empty_like(shares, dtype=torch.int32)
    route_kernel[(num_tokens,)](
        scores, routing.bias, routing.scales, chosen, shares, routing.eps, num_experts, group_size,
        triton.next_power_of_2(routing.num_groups), triton.next_power_of_2(group_size), routing.top_groups,
        routing.top_k, routing.is_sigmoid, routing.normalizes, **chained_options(isa, warps=1),
    )  # fmt: skip
    return chosen, shares
