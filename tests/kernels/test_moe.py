from dataclasses import replace

import pytest
import torch

from nybble.kernels.operands import Activation, PackedExperts, Routing
from tests.kernels.inputs import ROUNDING, activations, random_weight, worst_row_error

NUM_EXPERTS, WIDTH, SIZE = 3, 64, 40
WEIGHTS = {
    "dense": {"kind": "dense"},
    "int4-act-order": {"kind": "integer", "group": 32, "reordered": True},
    "fp8": {"kind": "fp8", "size": 0.05},
    "int8-w8a8": {"kind": "integer", "bits": 8, "w8a8": True, "size": 0.1},
    "fp8-block-w8a8": {"kind": "fp8", "group": 32, "w8a8": True, "size": 0.05},
    "codebook": {"kind": "codebook", "group": 32, "size": 8},
    "trellis": {"kind": "trellis", "bits": 3},
}


def random_stack(backend, n, k, options):
    """The packed experts, and each one's matrix and bias."""
    weights = []
    for _ in range(NUM_EXPERTS):
        weight, matrix = random_weight(n=n, k=k, **options)
        if weights and options["kind"] == "codebook":
            weight = replace(weight, codebook=weights[0][0].codebook)
            matrix = weight.codebook.double()[weight.codes.long()] * weight.scales.repeat_interleave(32, 1)[:, :k]
        weights.append((weight, matrix, torch.randn(n) / 4))
    packed = backend.pack_experts(weight.spec, NUM_EXPERTS, [(weight, bias) for weight, _, bias in weights])
    return packed, [(matrix, bias) for _, matrix, bias in weights]


def make_experts(backend, options, normalizes, is_gated=True):
    """A function that runs them on the back end, and one that works out a token in float64."""
    size = 128 if options["kind"] == "trellis" else SIZE
    sizes = [size] if not is_gated else [size] * 2 if options.get("reordered") else [2 * size]
    stacks, down = (
        [random_stack(backend, n, WIDTH, options) for n in sizes],
        random_stack(backend, WIDTH, size, options),
    )
    scales = torch.rand(NUM_EXPERTS) + 0.5

    def expected(x, scores):
        chosen = sorted(range(NUM_EXPERTS), key=lambda expert: -scores[expert])[:2]
        shares, total = scores.exp() / (scores[chosen] if normalizes else scores).exp().sum() * scales, 0
        for expert in chosen:
            outputs = torch.cat([stack[expert][0] @ x + stack[expert][1] for _, stack in stacks])
            gate, up = outputs.chunk(2)
            hidden = gate * gate.sigmoid() * up if is_gated else outputs**2 * (outputs > 0)
            total += shares[expert] * (down[1][expert][0] @ hidden + down[1][expert][1])
        return total

    gate_up = tuple(packed for packed, _ in stacks)
    experts = PackedExperts(gate_up, down[0], Activation("silu" if is_gated else "relu2"), is_gated)
    routing = Routing(2, normalizes, scales.to(backend.device))
    return lambda x, scores: backend.moe(x, *backend.route(scores.to(backend.device), routing), experts), expected


@pytest.mark.parametrize(
    ("name", "num_tokens", "is_gated"),
    [
        ("dense", 17, True),
        ("int4-act-order", 3, True),
        ("fp8", 1, True),
        ("codebook", 2, True),
        ("dense", 3, False),
        ("trellis", 3, True),
    ],
)
def test_each_token_goes_through_its_own_experts(backend, name, num_tokens, is_gated):
    run, expected = make_experts(backend, WEIGHTS[name], name != "dense", is_gated)
    x, scores = activations(backend, num_tokens, WIDTH), torch.randn(num_tokens, NUM_EXPERTS)
    scores[:, 1], scores[0] = 5, 1  # one expert takes more than a tile, and one token has a tie
    rounds_inputs = getattr(backend, "round_inputs", False) and name != "dense"
    wanted = torch.stack(list(map(expected, x.double().cpu(), scores.double())))
    allowed = 2 * ROUNDING[backend.dtype] + 0.03 * rounds_inputs + 1e-3 * (name == "codebook")
    assert worst_row_error(run(x, scores), wanted) < allowed


@pytest.mark.parametrize("name", ["int8-w8a8", "fp8-block-w8a8"])
@pytest.mark.parametrize("backend", ["triton-bfloat16"], indirect=True)
def test_w8a8_experts_round_the_inputs_of_a_prompt_and_not_of_a_decode(backend, name):
    run, expected = make_experts(backend, WEIGHTS[name], normalizes=True)
    x, scores = activations(backend, 19, WIDTH), torch.randn(19, NUM_EXPERTS)
    wanted = torch.stack(list(map(expected, x.double().cpu(), scores.double())))
    prompt, decode = (run(x[:count], scores[:count]) for count in (19, 2))
    assert worst_row_error(decode, wanted[:2]) < 2 * ROUNDING[backend.dtype] and worst_row_error(prompt, wanted) < 0.1


@pytest.mark.parametrize("name", ["int4-act-order", "codebook"])
@pytest.mark.parametrize("backend", ["triton-bfloat16"], indirect=True)
def test_experts_are_read_from_their_slots_and_one_with_none_adds_nothing(backend, name):
    shapes = (2 * SIZE, WIDTH), (WIDTH, SIZE)
    (gate_up, firsts), (down, seconds) = (random_stack(backend, *shape, WEIGHTS[name]) for shape in shapes)

    def in_slots(stack):
        pinned, slots = backend.new_experts(stack, 3, on_host=True), backend.new_experts(stack, 5, on_host=False)
        backend.copy_experts(stack, pinned, [(0, 0), (1, 1), (2, 2)])
        backend.copy_experts(pinned, slots, [(0, 4), (2, 0)])
        return slots

    slots, chosen = (torch.tensor(values).int().to(backend.device) for values in ([4, -1, 0], [[0, 1], [2, 0]]))
    x, experts = activations(backend, 2, WIDTH), PackedExperts((in_slots(gate_up),), in_slots(down), Activation())
    got = backend.moe(x, chosen, torch.ones(2, 2, device=backend.device), experts._replace(slots=slots))

    def through(expert, token):
        gate, up = (firsts[expert][0] @ x[token].double().cpu() + firsts[expert][1]).chunk(2)
        return seconds[expert][0] @ (gate * gate.sigmoid() * up) + seconds[expert][1]

    wanted = torch.stack([through(0, 0), through(2, 1) + through(0, 1)])
    assert worst_row_error(got, wanted) < 2 * ROUNDING[backend.dtype] + 1e-3


def test_scores_that_are_nan_spoil_only_their_own_token(backend):
    run, expected = make_experts(backend, WEIGHTS["dense"], normalizes=True)
    x, scores = activations(backend, 2, WIDTH), torch.tensor([[torch.nan] * 3, [0.0, 1, 2]])
    got = run(x, scores)
    assert got[0].isnan().all()
    assert worst_row_error(got[1:], expected(x[1].double().cpu(), scores[1])[None]) < 2 * ROUNDING[backend.dtype]
