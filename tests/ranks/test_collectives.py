"""What collectives and their derivatives give, on real ranks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ranks.calls import outcomes, results

import mlgraph
from mlgraph.core.elements import DTYPES, NUMPY_TYPES, has_floats, integer_range, is_complex, is_float

DRAWS = np.random.default_rng(0).normal(size=(4, 2, 3))

EVERY_COLLECTIVE = """graph main(x: f64[3], u: f64[3]) {
    ys = [all_sum(x), all_mean(x), all_max(x), all_gather(x)]
    gradients = [grad(sum(y * y * u), x) for y in ys]
    return rank(), ranks(), ys, gradients, [jvp(y, x, u) for y in ys], jacobian(ys[0] * u, x)
}"""


@pytest.mark.parametrize("count", [2, 3, 4])
def test_every_collective_and_its_derivatives(on_ranks, device, count):
    x, u = DRAWS[:count].transpose(1, 0, 2).copy()
    x[:2, 0] = 9  # a tie
    shares = (x == x.max(0)) / (x == x.max(0)).sum(0)
    for rank, found in enumerate(results(on_ranks, EVERY_COLLECTIVE, device, list(zip(x, u)))):
        own, size, ys, gradients, tangents, jacobian = found
        assert (own, size) == (rank, count)
        slopes = x.sum(0), x.mean(0) / count, x.max(0) * shares[rank], x[rank]
        expected = [x.sum(0), x.mean(0), x.max(0), x, *(2 * each * u.sum(0) for each in slopes)]
        expected += u.sum(0), u.mean(0), (u * shares).sum(0), u, np.diag(u.sum(0))
        for ours, theirs in zip([*ys, *gradients, *tangents, jacobian], expected, strict=True):
            assert_allclose(ours, theirs, 1e-12, strict=True)


def test_each_rank_may_have_its_own_run_time_size(on_ranks, device):
    text = "graph main(x: f64[B <= 4, 3]) { return x - all_sum(sum(x, 0)) / all_sum(B) }"
    parts = [DRAWS[:3, 0], DRAWS[:0, 0]]
    for found, x in zip(results(on_ranks, text, device, [[x] for x in parts]), parts):
        assert_allclose(found, x - parts[0].mean(0), 1e-12, strict=True)


def test_a_collective_refuses_a_run_time_size(on_ranks):
    text = "graph main(x: f64[B <= 4]) { return all_sum(x) }"
    for found in results(on_ranks, text, "reference", [[np.ones(2)]] * 2):
        assert "the size B is known only at run time" in found


def extremes(dtype):
    """A row for each of three ranks."""
    if is_complex(dtype):
        return np.array([[1 + 2j, 0], [3, 1j], [-1j, 4]], NUMPY_TYPES[dtype])
    if is_float(dtype):
        big, inf = 2048 if dtype == "f16" else 256, np.inf  # to which a half cannot add 1
        columns = [[big, 1, 1], [-0.0, 0, -0.0], [-0.0] * 3, [1, -np.nan, inf], [-inf, -3, -2], [-inf] * 3]
    else:
        low, high = (0, 1) if dtype == "bool" else integer_range(dtype)
        columns = [[1, high, high // 2], [low, low, low], [low, 0, 1], [high, high, high]]
    return np.array(columns, NUMPY_TYPES[dtype]).T.copy()


def test_every_element_type_with_its_extremes(on_ranks, device):
    arrays = [extremes(each) for each in DTYPES]
    real = [number for number, each in enumerate(DTYPES) if not is_complex(each)]
    parameters = ", ".join(f"x{n}: {dtype}[N{n}]" for n, dtype in enumerate(DTYPES))
    head = f"graph main({parameters}) {{ xs = [{', '.join(f'x{n}' for n in range(len(DTYPES)))}]\n"
    text = f"{head} return all_sum(xs), all_mean(xs), all_gather(xs), all_max([xs[n] for n in {real}]) }}"
    arguments = list(zip(*arrays))
    found = results(on_ranks, text, device, arguments)
    alone = mlgraph.loads(text, "reference").main(*arguments[0])
    types = mlgraph.loads(head + "return [[sum(x), mean(x)] for x in xs] }", "reference").main(*arguments[0])
    for sums, means, stacks, maxima in found:
        for x, total, mean, stack, like in zip(arrays, sums, means, stacks, types, strict=True):
            wide = x.astype(np.float32) if x.itemsize == 2 and has_floats(x) else x
            assert_same(total, wide.sum(0).astype(like[0].dtype), signs=False)
            assert mean.dtype == like[1].dtype
            exact = np.promote_types(wide.dtype, float)
            assert_allclose(mean.astype(exact), x.astype(exact).mean(0), 0.004 if wide is not x else 1e-6)
            assert stack.tobytes() == x.tobytes()
        for x, top in zip((arrays[number] for number in real), maxima, strict=True):
            expected = (
                np.array([x[0, 0], 0, -0.0, np.nan, -2, -np.inf], x.dtype) if has_floats(x) else x.max(0)
            )
            assert_same(top, expected)
    assert [[x.dtype for x in each] for each in alone] == [[x.dtype for x in each] for each in found[0]]


def assert_same(ours, theirs, signs=True):
    assert ours.dtype == theirs.dtype
    if has_floats(ours):
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        assert not signs or (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()
    assert_array_equal(ours, theirs, strict=True)


NESTED = """graph main(x: f32[2]) {
    r = all_sum(record(x=x, nothing=None, rest=[1, 0.5, True, [], zeros([0, 3])]))
    return r.x, r.nothing, r.rest, all_max(zeros([0])), all_gather([rank(), zeros([2, 0])]), all_mean([])
}"""


@pytest.mark.parametrize("count", [1, 3])
def test_records_numbers_and_empties(on_ranks, device, count):
    x, nothing, rest, top, (numbers, empty), none = results(on_ranks, NESTED, device, [[[1, 2]]] * count)[-1]
    assert (x.tolist(), nothing, rest[:4], none) == (
        [count, 2 * count],
        None,
        (count, count / 2, count, ()),
        (),
    )
    assert (rest[4].shape, top.shape, empty.shape) == ((0, 3), (0,), (count, 2, 0))
    assert numbers.tolist() == list(range(count))


def test_more_transfers_than_can_be_in_flight_and_large_ones(on_ranks, compiled_device):
    text = """graph main(xs, large) { return all_sum([xs, large]), all_gather(large)[1, -1], large[-1] }"""
    xs, large = list(np.arange(70.0)[:, None]), np.arange(1_200_001.0)
    arguments = [[[scale * each for each in xs], scale * large] for scale in (1, 2)]
    found = results(on_ranks, text, compiled_device, arguments, disable=["share-buckets"])
    for scale, ((sums, total), gathered, own) in enumerate(found, 1):
        assert_array_equal(sums, 3 * np.array(xs))
        assert_array_equal(total, 3 * large)
        assert (gathered, own) == (2 * large[-1], scale * large[-1])


RANDOM = """state w = random_normal([3])
const c = random_uniform([3])
graph main() { return w, c, random_normal([3]), vmap(lambda x: x + random_uniform([]))(zeros([3])) }"""


def test_starting_values_are_shared_and_draws_are_not(on_ranks, device):
    found = np.array(results(on_ranks, RANDOM, device, [[]] * 3, seed=5))
    assert_array_equal(found[0], mlgraph.loads(RANDOM, device, seed=5).main())
    assert (found[:, :2] == found[0, :2]).all()
    assert len(set(found[:, 2:].flat)) == 3 * 2 * 3


def test_a_backward_graph_may_exchange(on_ranks, device):
    text = """const shared = custom_gradient(lambda x: x, lambda x, y, dy: all_sum(dy))
    graph main(x: f32) { return grad(shared(x) * (1 + rank()), x) }"""
    assert results(on_ranks, text, device, [[1], [1]]) == [3, 3]


def test_equal_calls_that_exchange_are_not_merged(on_ranks, compiled_device):
    text = """graph total(x) { return all_sum(x) }
    graph main(x: f32, y: f32) {
        a = total(x)
        if rank() == 0 { b = total(x); c = total(y) } else { b = total(y); c = total(x) }
        return a, b, c
    }"""
    found = results(on_ranks, text, compiled_device, [[1, 2], [10, 20]], disable=["mlg-inline"])
    assert found == [(11, 21, 12)] * 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("total(x); y = x", "y = total(array(0.0)) * x"),
        ("y = total(x); total(2 * x)", "total(x); y = total(2 * x)"),
    ],
)
def test_collectives_that_are_differentiated_differently_do_not_meet(on_ranks, device, first, second):
    text = f"""graph total(x) {{ return all_sum(x) }}
    graph main(x: f32) {{
        if rank() == 0 {{ {first} }} else {{ {second} }}
        return grad(y, x)
    }}"""
    for found in results(on_ranks, text, device, [[1], [2]]):
        assert "the ranks disagree" in found


def test_a_collective_of_each_row_does_not_meet_one_for_all_rows(on_ranks, device):
    text = """graph row(x) {
        if rank() == 0 { y = all_sum(x) } else { y = all_sum(1.0) }
        return y
    }
    graph main(x: f32[2]) { return vmap(row)(x) }"""
    for found in results(on_ranks, text, device, [[[1, 2]], [[3, 4]]]):
        assert "the ranks disagree" in found


NORMALISING = """graph main(x: f64[B]) {{
    h, i = x, 0
    {} {{ h = sin(h + all_sum(sum(h * h)) / 100); i += 1 }}
    return grad(sum(h), x)
}}"""


@pytest.mark.parametrize("loop", ["for n in range(12)", "while i < 12"])
def test_ranks_replay_a_loop_alike_though_only_one_has_room_for_its_tape(on_ranks, device, loop):
    x, text = np.linspace(0, 1, 41), NORMALISING.format(loop)
    found = results(on_ranks, text, device, [[x[:1]], [x[1:]]], tape_bytes=2000)
    assert_allclose(np.concatenate(found), mlgraph.loads(text, "reference").main(x), 1e-10)


def test_ranks_whose_checks_differ_make_the_same_buckets(on_ranks, compiled_device):
    """With two rows the index is proved, and with one it is checked."""
    text = """graph main(x: f32[B], n: i64) {
        picked = x[all_sum(n) % 2]
        return picked, all_sum(n + 1)
    }"""
    assert results(on_ranks, text, compiled_device, [[[5], 1], [[6, 7], 1]]) == [(5, 4), (6, 4)]


def test_a_check_still_guards_a_loop_when_a_collective_overtakes_it(on_ranks, compiled_device):
    text = """graph main(n: i64) {
        assert all_sum(n) > 0, "first"
        assert n > 0, "second"
        return all_sum(n + 1)
    }"""
    for (found,) in on_ranks(2, outcomes, text, compiled_device, [[[-1], [-1]]]):
        assert "first" in found


def test_attention_over_the_keys_of_all_ranks(on_ranks, device):
    text = """graph main(q: f32[Q, 4], k: f32[K, 4]) {
        keys = reshape(all_gather(k), [-1, 4])
        y = softmax(q @ keys.T) @ keys
        return y, grad(sum(y * y), k)
    }"""
    q, k = np.split(np.random.default_rng(0).normal(size=(2058, 4)), [10])
    assert "fuse-attention" in mlgraph.loads(text, "cpu").main.explain(q[1:], k).to_text(everything=True)
    found = results(on_ranks, text, device, [[q[:1], k[:1024]], [q[1:], k[1024:]]])
    for ours, theirs in zip(zip(*found), mlgraph.loads(text, "reference").main(q, k)):
        assert_allclose(np.concatenate(ours), theirs, atol=1e-5)


def from_text_of_ir(comm, device):
    text = """mlg_tensor.func {symbol = "main", parameters = ["x"]} do (%x: f32[2, 2]) {
      %y = mlg_tensor.collective(%x) {kind = "sum_scatter", ranks = 2} : f32[2]
      mlg_tensor.yield(%y)
    }"""
    model = mlgraph.from_module(mlgraph.dialects.parse_module(text), device, comm=comm)
    return model.main(np.float32([[1, 2], [3, 4]]) * 10**comm.rank).tolist()


def test_a_module_may_hold_collectives(on_ranks, device):
    assert on_ranks(2, from_text_of_ir, device) == [[11, 22], [33, 44]]


def test_programs_may_have_their_own_rank_and_ranks(loads):
    text = "const ranks = 3\ngraph f(rank) { all_sum = rank + 1; return all_sum * ranks }"
    assert loads(text).f(1) == 6
