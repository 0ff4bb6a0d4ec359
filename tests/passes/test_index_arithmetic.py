"""The index simplifier against plain integers."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mlgraph.dialects.index import Index, Symbol, flatten, spell, unflatten

steps = st.tuples(st.sampled_from(["+", "*", "//", "%", "mix"]), st.integers(-12, 24), st.integers(0, 2))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 24), min_size=3, max_size=3), st.lists(steps, max_size=7), st.data())
def test_an_index_has_the_value_that_its_arithmetic_has(sizes, program, data):
    symbols = [Symbol(size) for size in sizes]
    point = [data.draw(st.integers(0, size - 1)) for size in sizes]
    index, number = Index.of(symbols[0]), point[0]
    for operator, constant, which in program:
        if operator == "mix":
            index, number = index + Index.of(symbols[which]) * constant, number + point[which] * constant
        else:
            constant = abs(constant) + 1 if operator in ("//", "%") else constant
            index, number = (eval(f"x {operator} {constant}", {"x": x}) for x in (index, number))
    at_point = {symbol: Index(value) for symbol, value in zip(symbols, point)}
    assert index.substitute(at_point) == Index(number)
    assert index.bounds[0] <= number <= index.bounds[1]
    assert all(numerator.bounds[0] >= 0 for numerator, _ in index.quotients())
    assert eval(spell(index.freeze(symbols), lambda n: str(point[n]), "//")) == number


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_splitting_a_position_and_joining_it_cancels(shape):
    coordinates = [Index.of(Symbol(size)) for size in shape]
    assert unflatten(flatten(coordinates, shape), shape) == coordinates
