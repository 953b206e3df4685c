from itertools import pairwise

import torch

from nybble.kernels.operands import Lora
from tests.kernels.conftest import on_each_kind_of_backend
from tests.kernels.inputs import ROUNDING, activations, random_lora, worst_row_error

# Each slot's ranks. The last slot is empty.
RANKS = [(16, 16, 16), (1, 0, 7), (19, 3, 0), (5, 5, 5), (0, 0, 0)]
# Slots with 1, 2, 3 and 9 rows, and rows with no adapter.
SLOTS = [2, 0, -1, 0, 3, 0, 1, 2, 0, 4, 0, 0, 3, -1, 0, 2, 0, 0]
# The inputs, the ends of the parts, and the matrices' type.
LAYERS = {
    "float16": (96, (96, 128, 160), torch.float16),
    "bfloat16-odd-sizes": (43, (71, 72, 89), torch.bfloat16),
    "float32-narrow": (3, (2, 5, 6), torch.float32),
    "float16-wide": (32, (2100,), torch.float16),
}


@on_each_kind_of_backend(LAYERS)
def test_each_row_gets_its_own_adapter(backend, name):
    num_inputs, part_ends, dtype = LAYERS[name]
    lora = random_lora(num_inputs, part_ends, [ranks[: len(part_ends)] for ranks in RANKS], dtype)
    wider, x = activations(backend, len(SLOTS), part_ends[-1] + 8), activations(backend, len(SLOTS), 2 * num_inputs)
    before, y, x = wider.clone(), wider[:, :-8], x[:, num_inputs:]
    expected = y.double().cpu()
    for token, slot in enumerate(SLOTS):
        for part, (start, end) in enumerate(pairwise((0, *part_ends))):
            rank = RANKS[slot][part] if slot >= 0 else 0
            change = lora.up[slot, :rank, start:end].double().T @ lora.down[slot, part, :rank].double()
            expected[token, start:end] += change @ x[token].double().cpu()

    on_device = Lora(*(part.to(backend.device) for part in lora[:3]), part_ends)
    assert backend.add_lora(y, x, on_device, torch.tensor(SLOTS, dtype=torch.int32, device=backend.device)) is y
    assert worst_row_error(y, expected) < 2 * ROUNDING[backend.dtype]
    unchanged = [token for token, slot in enumerate(SLOTS) if not any(RANKS[slot])]
    assert torch.equal(wider[unchanged], before[unchanged]) and torch.equal(wider[:, -8:], before[:, -8:])
