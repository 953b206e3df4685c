"""Each recurrent op, chunk by chunk, against a formula for the whole sequence that keeps no state."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from nybble.kernels.examples import drafting_batch
from nybble.kernels.memory import allocate_state
from nybble.kernels.operands import DeltaRule, Mamba, StateSpec
from tests.kernels.conftest import on_each_kind_of_backend
from tests.kernels.inputs import ROUNDING, activations, make_batch, worst_row_error

DELTA_RULES = {"ragged": StateSpec(1, 2, 20, 36, 4), "no-past": StateSpec(1, 1, 16, 8, 1)}
MAMBAS = {
    "three-heads": StateSpec(1, 3, 6, 5, 4),
    "groups": StateSpec(2, 4, 32, 38, 3),
    "no-bias-no-limits": StateSpec(1, 1, 16, 8, 2),
}
CONVS = {"lfm2": (40, 3, False), "wide-with-bias": (531, 4, True), "no-past": (3, 1, True)}


def convolved(x, conv, bias=None):
    padded, bias = functional.pad(x.T, (len(conv) - 1, 0)), None if bias is None else bias.double()
    return functional.conv1d(padded, conv.double().T[:, None], bias, groups=len(padded)).T


def fading(logs):
    """[tokens, tokens]: what is left at each token of what an earlier one added."""
    totals = logs.cumsum(0)
    return (totals[:, None] - totals).clamp(max=0).exp().tril()


def whole_delta_rule(spec, rule, qkv, strengths, decays):
    """With no state: each output sums over the steps of all tokens before it."""
    num_tokens, heads, key_width = len(qkv), spec.num_value_heads, spec.num_key_heads * spec.key_dim
    queries, keys, values = functional.silu(convolved(qkv, rule.conv)).tensor_split([key_width, 2 * key_width], 1)
    out = []
    for head in range(heads):
        own = head * spec.num_key_heads // heads
        query, key = (part.view(num_tokens, -1, spec.key_dim)[:, own] for part in (queries, keys))
        query, key = (part / (part.square().sum(1, keepdim=True) + 1e-6).sqrt() for part in (query, key))
        kept = fading(-rule.rates[head] * functional.softplus(decays[:, head] + rule.biases[head]))
        strength = strengths[:, head, None].sigmoid()
        system = torch.eye(num_tokens) + (strength * (key @ key.T) * kept).tril(-1)
        steps = torch.linalg.solve(system, strength * values.view(num_tokens, heads, -1)[:, head])
        out.append((query @ key.T * kept) @ steps / spec.key_dim**0.5)
    return torch.cat(out, 1)


def whole_mamba(spec, rule, xbc, steps):
    """Mamba-2's dual form, which is a masked attention."""
    heads, groups = spec.num_value_heads, spec.num_key_heads
    sizes = [heads * spec.value_dim, groups * spec.key_dim, groups * spec.key_dim]
    xs, bs, cs = functional.silu(convolved(xbc, rule.conv, rule.conv_bias)).split(sizes, 1)
    steps, out = (1 + (steps + rule.biases).exp()).log().clamp(rule.min_step, rule.max_step), []
    for head, x in enumerate(xs.chunk(heads, 1)):
        b, c = (part.chunk(groups, 1)[head * groups // heads] for part in (bs, cs))
        weights = c @ b.T * fading(-rule.rates[head] * steps[:, head]) * steps[:, head]
        out.append(weights @ x + rule.skips[head] * x)
    return torch.cat(out, 1)


def on_device(backend, parts):
    return [part.to(backend.device) if isinstance(part, torch.Tensor) else part for part in parts]


def check_chunks(backend, op, rule, spec, sizes, whole_sequence):
    """Two sequences start on states that hold NaN, and go on from them. `sizes` are the widths of the op's inputs."""
    state, device = allocate_state(spec, 4, backend.device), backend.device
    inputs, got = [activations(backend, 23, sum(sizes)) for _ in "ab"], [[], []]
    inputs[1][4:20] = inputs[1][4].clone()  # equal keys make the chunked kernel's system hardest
    state.recent.fill_(torch.nan), state.matrices.fill_(torch.nan)
    for chunks in ([(0, 1), (0, 2)], [(1, 2), (2, 22)], [(2, 3), (22, 23)]):
        states = torch.tensor([3, 1], dtype=torch.int32, device=device)
        batch = replace(make_batch(chunks, [[1, 1]] * 2, 16, device), states=states)
        x = torch.cat([rows[start:end] for rows, (start, end) in zip(inputs, chunks, strict=True)])
        out = op(*x.split(sizes, 1), *rule, state, batch)
        got[0].append(out[:1]), got[1].append(out[1:])
    for parts, rows in zip(got, inputs, strict=True):
        out = torch.cat(parts)
        expected = whole_sequence(*rows[: len(out)].double().cpu().split(sizes, 1))
        assert worst_row_error(out.view(1, -1), expected.reshape(1, -1)) < 2 * ROUNDING[backend.dtype]
    assert state.matrices[[0, 2]].isnan().all() and state.recent[[0, 2]].isnan().all()


# For each of two sequences: where its chunk starts, its right tokens, the wrong ones after those, and its drafts.
DRAFT_STEPS = [
    [(0, 1, 2, 2), (0, 5, 0, 0)],  # a rejection while the convolution still reaches back past the start
    [(1, 4, 0, 3), (5, 2, 2, 3)],
    [(5, 3, 1, 3), (7, 1, 0, 0)],  # after a whole draft, and after part of one
    [(8, 6, 0, 0), (8, 1, 0, 1)],  # a prompt after a draft; then one token at a time, as a draft model runs
    [(14, 1, 3, 3), (9, 1, 0, 1)],
    [(15, 1, 0, 0), (10, 0, 1, 1)],
    [(16, 1, 0, 0), (10, 2, 0, 1)],
]


def check_drafts(backend, op, rule, spec, sizes, whole_sequence):
    """Wrong tokens are NaN, so anything that they leave behind shows."""
    inputs = [activations(backend, 17, sum(sizes)) for _ in "ab"]
    expected = [whole_sequence(*rows.double().cpu().split(sizes, 1)) for rows in inputs]
    for as_decodes in (False, True):
        state, got, wanted = allocate_state(replace(spec, max_drafts=3), 2, backend.device), [], []
        for part in state.tensors:
            part.fill_(torch.nan if part.is_floating_point() else -(2**31))
        for step in DRAFT_STEPS:
            chunks = [range(start, start + num_right + num_wrong) for start, num_right, num_wrong, _ in step]
            batch = drafting_batch(chunks, [chunk[3] for chunk in step], as_decodes, backend.device)
            x = torch.cat(
                [
                    functional.pad(rows[start : start + num_right], (0, 0, 0, num_wrong), value=torch.nan)
                    for rows, (start, num_right, num_wrong, _) in zip(inputs, step, strict=True)
                ]
            )
            got.append(op(*x.split(sizes, 1), *rule, state, batch)[~x[:, 0].isnan()])
            wanted += [rows[start : start + count] for rows, (start, count, _, _) in zip(expected, step, strict=True)]
        assert worst_row_error(torch.cat(got).view(1, -1), torch.cat(wanted).view(1, -1)) < 2 * ROUNDING[backend.dtype]


def check_delta_rule(check, backend, spec):
    heads, conv = spec.num_value_heads, torch.randn(spec.conv_width, spec.num_channels)
    rule, sizes = DeltaRule(conv, torch.tensor([0.02, 3.0])[:heads], torch.randn(heads)), [conv.shape[1], heads, heads]
    expected = partial(whole_delta_rule, spec, rule)
    check(backend, backend.delta_net, [DeltaRule(*on_device(backend, rule))], spec, sizes, expected)


@pytest.mark.parametrize("name", DELTA_RULES)
def test_delta_rule(backend, name):
    check_delta_rule(check_chunks, backend, DELTA_RULES[name])


@on_each_kind_of_backend(DELTA_RULES)
def test_delta_rule_takes_drafts_back(backend, name):
    check_delta_rule(check_drafts, backend, DELTA_RULES[name])


@on_each_kind_of_backend(MAMBAS)
def test_mamba(backend, name):
    spec = MAMBAS[name]
    heads, conv = spec.num_value_heads, torch.randn(spec.conv_width, spec.num_channels)
    rule = Mamba(conv, None, torch.tensor([0.02, 3.0, 0.5, 90])[:heads], torch.randn(heads), torch.randn(heads))
    if name != "no-bias-no-limits":
        rule = rule._replace(conv_bias=torch.randn(spec.num_channels), min_step=0.3, max_step=1.2)
    sizes, expected = [spec.num_channels, heads], partial(whole_mamba, spec, rule)
    for check in (check_chunks, check_drafts):
        check(backend, backend.mamba, [Mamba(*on_device(backend, rule))], spec, sizes, expected)


@on_each_kind_of_backend(CONVS)
def test_short_conv(backend, name):
    num_channels, width, has_bias = CONVS[name]
    conv, bias = torch.randn(width, num_channels), torch.randn(num_channels) if has_bias else None
    spec, expected = StateSpec.of_conv(num_channels, width), partial(convolved, conv=conv, bias=bias)
    for check in (check_chunks, check_drafts):
        check(backend, backend.short_conv, on_device(backend, [conv, bias]), spec, [num_channels], expected)
