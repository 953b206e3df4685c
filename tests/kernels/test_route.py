import math

import torch

from nybble.kernels.operands import Routing
from tests.kernels.conftest import on_each_kind_of_backend

# The number of experts, and their router. The test gives a router that has `bias` or `scales` random ones.
ROUTERS = {
    "softmax": (8, Routing(2)),
    "softmax-of-all": (37, Routing(5, normalizes=False, scales=True)),
    "every-expert": (3, Routing(3)),
    "sigmoid": (10, Routing(3, normalizes=False, is_sigmoid=True)),
    "sigmoid-with-bias": (32, Routing(4, is_sigmoid=True, bias=True, eps=0.01)),
    "deepseek-v3": (256, Routing(8, scales=True, is_sigmoid=True, bias=True, num_groups=8, top_groups=4)),
    "odd-groups": (15, Routing(5, is_sigmoid=True, bias=True, num_groups=5, top_groups=2)),
}


def make_router(backend, name):
    """Biases are negative, so an expert outside the best groups would win if it counted as zero."""
    num_experts, routing = ROUTERS[name]
    bias, scales = torch.rand(2, num_experts).to(backend.device)
    return num_experts, routing._replace(
        bias=bias / 4 - 2 if routing.bias else None, scales=scales + 1 if routing.scales else None
    )


def route_one_token(scores, routing):
    experts, total = range(len(scores)), sum(map(math.exp, scores))
    shares = [1 / (1 + math.exp(-score)) if routing.is_sigmoid else math.exp(score) / total for score in scores]
    bias = [0] * len(scores) if routing.bias is None else routing.bias.tolist()
    merits, size = [shares[expert] + bias[expert] for expert in experts], len(scores) // routing.num_groups
    groups = [experts[first : first + size] for first in experts[::size]]
    groups.sort(key=lambda group: -sum(sorted(merits[expert] for expert in group)[-2:]))
    allowed = sorted(expert for group in groups[: routing.top_groups] for expert in group)
    chosen = sorted(allowed, key=lambda expert: -merits[expert])[: routing.top_k]
    divisor = sum(shares[expert] for expert in chosen) + routing.eps if routing.normalizes else 1
    scales = [1] * len(scores) if routing.scales is None else routing.scales.tolist()
    return chosen, [shares[expert] / divisor * scales[expert] for expert in chosen]


@on_each_kind_of_backend(ROUTERS)
def test_experts_and_shares(backend, name):
    num_experts, routing = make_router(backend, name)
    scores = torch.randn(9, num_experts)
    scores[0], scores[1] = 0.5, scores[1].round()  # ties
    chosen, shares = backend.route(scores.to(backend.device), routing)
    expected_chosen, expected_shares = zip(*(route_one_token(row, routing) for row in scores.tolist()), strict=True)
    assert chosen.dtype == torch.int32 and chosen.tolist() == list(expected_chosen)
    torch.testing.assert_close(shares.cpu(), torch.tensor(expected_shares), rtol=1e-5, atol=0)


@on_each_kind_of_backend(["softmax-of-all", "sigmoid", "odd-groups"])
def test_choices_are_distinct_and_in_range_whatever_the_scores(backend, name):
    num_experts, routing = make_router(backend, name)
    scores = torch.tensor([torch.nan, torch.inf, -torch.inf] * 2)[:, None].repeat(1, num_experts)
    scores[3:, ::2] = 1
    for chosen in backend.route(scores.to(backend.device), routing)[0].tolist():
        assert len(set(chosen) & set(range(num_experts))) == routing.top_k
