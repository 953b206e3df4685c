"""Random inputs for the op tests, each with the float64 values that it stands for."""

import dataclasses

import torch

from nybble.kernels.backend import Batch
from nybble.kernels.examples import GGUF_TYPES
from nybble.kernels.operands import Lora
from nybble.kernels.weights import CodebookWeight, DenseWeight, Fp8Weight, IntegerWeight, TrellisWeight

ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
IQ4_LEVELS = torch.tensor([-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# Stored files depend on these, so they are spelled out again here.
TRELLIS_LEVELS = {
    2: [3, 8, 13, 20, 26, 34, 43, 63],
    3: [1, 3, 6, 8, 10, 12, 15, 17, 20, 23, 26, 30, 34, 40, 48, 63],
    4: [*range(1, 18, 2), 20, 22, 24, 26, 28, 31, 33, 36, 38, 41, 44, 47, 50, 53, 57, 61, 65, 70, 75, 82, 91, 104, 127],
}


def worst_row_error(got, expected):
    got, expected = got.double().cpu().flatten(1), expected.flatten(1)
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())


def activations(backend, *shape):
    return torch.randn(shape).to(backend.device, backend.dtype)


def random_weight(kind, n, k, bits=4, group=None, reordered=False, w8a8=False, dtype=torch.float16, size=1.0):
    """A weight and its matrix, worked out column by column."""
    if kind == "dense":
        values = (torch.randn(n, k) / k**0.5).to(dtype)
        return DenseWeight(values), values.double()
    if kind == "trellis":
        return trellis_weight(n, k, bits, size)
    group = group or k
    shape, group_of = (n, -(-k // group)), torch.arange(k) // group
    scales = ((torch.rand(shape) + 0.5) * torch.randn(shape).sign()).half().float() * size / 64
    order = torch.randperm(k) if reordered else None
    common = {"scales": scales, "group_size": group, "column_order": order, "eight_bit_inputs": w8a8}
    if kind == "integer":
        codes, zeros = (torch.randint(2**bits, dims, dtype=torch.uint8) for dims in ((n, k), shape))
        zeros = torch.full_like(zeros, 128) if w8a8 else zeros
        weight = IntegerWeight(codes=codes, zeros=zeros, bits=bits, **common)
        levels = codes.double() - zeros[:, group_of]
    elif kind == "fp8":
        codes = torch.randint(256, (n, k), dtype=torch.uint8)
        codes[codes % 128 == 127] = 0
        weight, levels = Fp8Weight(codes=codes, **common), codes.view(torch.float8_e4m3fn).double()
    else:
        codes, codebook = torch.randint(16, (n, k), dtype=torch.uint8), torch.randn(16)
        weight, levels = CodebookWeight(codes=codes, codebook=codebook, **common), codebook.double()[codes.long()]
    matrix = levels * scales[:, group_of]
    return weight, matrix if order is None else matrix[:, order.argsort()]


def trellis_levels(symbols, bits):
    """Of one row, in Python's own integers."""
    table = [-level for level in reversed(TRELLIS_LEVELS[bits])] + TRELLIS_LEVELS[bits]
    levels, carry = [], 0
    for first in range(0, len(symbols), 16):
        product = 0
        for place, symbol in enumerate(symbols[first : first + 16]):
            levels.append(table[4 * symbol + (product + carry) // 4**place % 4])
            product += symbol % 4 * 4**place * 0x796229B8
        carry = product // 2**32
    return levels


def trellis_weight(n, k, bits, size=1.0):
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8)
    scales, outputs, inputs = ((torch.rand(count) + 0.5) * torch.randn(count).sign() for count in (n, n, k))
    scales *= size / 32 / k**0.5
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(6):
        hadamard = torch.cat([torch.cat([hadamard, hadamard], 1), torch.cat([hadamard, -hadamard], 1)]) / 2**0.5
    left, right = (torch.block_diag(*[hadamard] * (count // 64)) for count in (n, k))
    levels = torch.tensor([trellis_levels(row, bits) for row in codes.tolist()], dtype=torch.float64)
    weight = TrellisWeight(codes=codes, bits=bits, scales=scales[:, None], output_scales=outputs, input_scales=inputs)
    return weight, outputs[:, None] * (left @ (scales[:, None] * levels) @ right) * inputs


def gguf_weight(name, n, k, **changes):
    """One of GGUF_TYPES and its matrix, worked out column by column. Its outputs are about as large as its inputs."""
    spec = dataclasses.replace(GGUF_TYPES[name], **changes)
    columns, groups = torch.arange(k), (n, -(-k // spec.group_size))
    fields = {"bits": spec.bits, "group_size": spec.group_size, "scale_bits": spec.scale_bits}
    fields["codes"] = codes = torch.randint(2**spec.bits, (n, k), dtype=torch.uint8)

    def per_column(field, size):
        shape = (n, k // 256) if spec.scale_bits else groups
        floats = (torch.rand(shape) + 0.5) * torch.randn(shape).sign() * size / k**0.5
        if not spec.scale_bits:
            fields[field] = floats.half().float()
            return fields[field].double()[:, columns // spec.group_size]
        lowest = 0 if spec.zero_point == "offset" else -(2 ** (spec.scale_bits - 1))
        fields[field] = integers = torch.randint(lowest, lowest + 2**spec.scale_bits, groups, dtype=torch.int8)
        fields[f"super_{field}"] = floats = (floats / 2 ** (spec.scale_bits - 1)).half()
        return integers[:, columns // spec.group_size] * floats.double()[:, columns // 256]

    scales = per_column("scales", 3 / 2**spec.bits)
    if spec.kind == "codebook":
        fields["codebook"] = IQ4_LEVELS / 16
        matrix = fields["codebook"][codes.long()] * scales
    elif spec.zero_point == "offset":
        matrix = codes * scales + per_column("offsets", 1)
    else:
        matrix = (codes.double() - 2 ** (spec.bits - 1)) * scales
    if spec.reordered:
        fields["column_order"] = torch.randperm(k)
        matrix = matrix[:, fields["column_order"].argsort()]
    return (CodebookWeight if spec.kind == "codebook" else IntegerWeight)(**fields), matrix


def random_lora(num_inputs, part_ends, ranks, dtype):
    """ranks: [slots][parts]. The rows past them hold NaN."""
    ranks = torch.tensor(ranks, dtype=torch.int32)
    rows = torch.arange(ranks.max() + 1)
    down = torch.randn(*ranks.shape, len(rows), num_inputs) / num_inputs**0.5
    up = torch.randn(len(ranks), len(rows), part_ends[-1]) / 4
    part_of = torch.bucketize(torch.arange(part_ends[-1]), torch.tensor(part_ends), right=True)
    down[rows >= ranks[..., None]] = up[rows[:, None] >= ranks[:, None, part_of]] = torch.nan
    return Lora(down.to(dtype), up.to(dtype), ranks, part_ends)


def tensor_bytes(value):
    """The memory held by the tensors of a packed weight, however it nests them."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if dataclasses.is_dataclass(value):
        return sum(tensor_bytes(getattr(value, field.name)) for field in dataclasses.fields(value))
    return sum(map(tensor_bytes, value)) if isinstance(value, tuple | list) else 0


def make_batch(chunks, tables, block_size, device):
    """chunks: (first position, end) for each sequence."""
    positions = [position for start, end in chunks for position in range(start, end)]
    slots = [
        table[position // block_size] * block_size + position % block_size
        for table, (start, end) in zip(tables, chunks, strict=True)
        for position in range(start, end)
    ]
    sizes, longest = [end - start for start, end in chunks], max(end for _, end in chunks)
    fields = (
        [0] * len(positions),
        positions,
        slots,
        [sum(sizes[:i]) for i in range(len(sizes) + 1)],
        [end for _, end in chunks],
        [sum(map(len, tables[:i])) for i in range(len(tables))],
        [block for table in tables for block in table],
    )
    tensors = [torch.tensor(field, dtype=torch.int32, device=device) for field in fields]
    return Batch(*tensors, longest_chunk=max(sizes), longest_sequence=longest, longest_decode=longest)


def poison(cache, blocks=slice(None)):
    """Fill blocks with NaN: 0x7F in FP8, all ones in the float types."""
    for tensor in (cache.keys, cache.values, cache.key_scales, cache.value_scales):
        if tensor is not None:
            tensor.view(torch.uint8)[blocks] = 0x7F if tensor.itemsize == 1 else 0xFF
