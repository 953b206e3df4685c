import torch
from hypothesis import given
from hypothesis import strategies as st

from nybble.kernels.bits import pack_fields, packed_bytes, unpack_fields


@given(bits=st.sampled_from([2, 3, 4, 8]), values=st.lists(st.integers(0, 255), min_size=1, max_size=70))
def test_fields_are_the_digits_of_one_little_endian_number(bits, values):
    fields = [value % 2**bits for value in values]
    number = sum(field << bits * index for index, field in enumerate(fields))
    stream = list(number.to_bytes(packed_bytes(len(fields), bits), "little"))
    assert pack_fields(torch.tensor([fields], dtype=torch.uint8), bits).tolist() == [stream]
    assert unpack_fields(torch.tensor([stream], dtype=torch.uint8), bits, len(fields)).tolist() == [fields]
