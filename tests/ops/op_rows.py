"""What a row of op_table.py says, and short ways to write one."""

from typing import NamedTuple

HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f32", "f64")
INTEGERS = ("u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64")
NUMBERS = INTEGERS + FLOATS
BITS = ("bool", *INTEGERS)
ALL = ("bool", *NUMBERS)
AS_WIDE = (("u8", "i8"), ("u16", "i16", *HALVES), ("u32", "i32", "f32"), ("u64", "i64", "f64"))

# The element type of the result, for each element type of the inputs.
SAME = {each: each for each in ALL}
FLOAT = SAME | dict.fromkeys(BITS, "f32")
PART = FLOAT | dict.fromkeys(HALVES, "f32")  # of a complex number
NUMBER = SAME | {"bool": "i64"}
TOTAL = SAME | dict.fromkeys(BITS, "i64") | {"u64": "u64"}


def always(dtype):
    return dict.fromkeys(ALL, dtype)


BOOL, I64, F32, F64 = map(always, ("bool", "i64", "f32", "f64"))


class Indices(NamedTuple):
    """An `i64` input from `low` up to `high`, whatever the type of the others."""

    shape: tuple
    low: int
    high: int


class Op(NamedTuple):
    expression: str
    inputs: tuple
    result: dict
    types: tuple
    numpy: str
    positive: bool  # differentiable only on positive inputs
    rounds: bool  # it adds or multiplies several terms, in an order of its own
    finite: bool  # NumPy's treatment of infinities here is an accident of its algorithm
    rounds_twice: bool  # on halves: a product's result or one of its operands is rounded on the way


def op(
    expression, *inputs, result=SAME, types=ALL, numpy=None, positive=False, rounds=False, finite=False,
    rounds_twice=False,
):  # fmt: skip
    return Op(expression, inputs, result, types, numpy or expression, positive, rounds, finite, rounds_twice)


def unary(expression, result=FLOAT, **options):
    return op(expression, (37,), result=result, **options)


def binary(expression, result=SAME, **options):
    """Broadcasting pairs every special value with every other."""
    return op(expression, (19, 1), (19,), result=result, **options)


def summing(expression, *inputs, result=FLOAT, **options):
    return op(expression, *inputs, result=result, rounds=True, **options)


def constant(expression, result=F32, **options):
    return op(expression, result=result, types=("f32",), **options)
