"""calls.py against csrc/calls.h, as the C compiler reads it."""

import ctypes
import subprocess
from pathlib import Path

import pytest

from nybble.kernels.cpu import calls, library
from nybble.kernels.operands import ACTIVATIONS

STRUCTS = [calls.WeightStruct, calls.StackStruct, calls.CacheStruct, calls.ActivationStruct, calls.RecurrenceStruct]
STRUCTS += calls.OPS
SCALARS = {ctypes.c_int64: "int64_t", ctypes.c_double: "double"}


def claims_about(struct):
    name = f"struct {struct.__name__}"
    yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
    for field, kind in struct._fields_:
        member = f"(({name} *)0)->{field}"
        yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
        if kind is ctypes.c_void_p:
            yield f"sizeof(*{member}) > 0"  # only a pointer can be followed
        else:
            yield f"_Generic({member}, {SCALARS.get(kind, f'struct {kind.__name__}')}: 1, default: 0)"


def test_every_struct_and_constant_is_as_in_c():
    constants = {f"OP_{op.__name__.removesuffix('_call').upper()}": number for op, number in calls.OP_NUMBERS.items()}
    constants |= {"FLOAT8" if kind == "fp8" else kind.upper(): number for kind, number in calls.KINDS.items()}
    constants |= {name.upper(): number for name, number in calls.ZERO_POINTS.items()}
    constants |= {element.upper(): number for element, number in calls.ELEMENTS.items()}
    constants |= {name.upper(): number for number, name in enumerate(ACTIVATIONS)}
    constants |= {"NUM_OPS": len(calls.OPS), "INTERFACE_VERSION": library.INTERFACE_VERSION}
    claims = [f"{name} == {number}" for name, number in constants.items()]
    claims += [claim for struct in STRUCTS for claim in claims_about(struct)]
    source = "#include <stddef.h>\n" + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    header = Path(calls.__file__).with_name("csrc") / "calls.h"
    command = ["cc", "-std=gnu11", "-fsyntax-only", "-include", header, "-x", "c", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError, match="num_row"):
        calls.Read(num_row=1)
