"""Declaring and calling custom kernels."""

import pytest
from snippets import each_of, plain, refused, run

import mlgraph

BODIES = '''
    c """ for (int k = 0; k < N; k++) {{ {0} }} """
    cuda(grid=1, block=N)
    """ int k = threadIdx.x; {0} """
'''


def test_sizes_constants_results_and_gradients(device):
    snippet = f"""
        const COPIES = 2
        kernel spread(a: f32[N], shift: i64, scale, T) -> (y: f32[COPIES * N], sign: i8[N]) {{
            {BODIES.format("y[k] = y[N + k] = (T)(scale * a[k]) + shift[0]; sign[k] = -COPIES;")}
            backward spread_backward
        }}
        graph spread_backward(a, shift, scale, T, y, sign, dy, dsign) {{
            return scale * sum(reshape(dy, [2, -1]), 0)
        }}
        §y, sign = spread(x, i, 1.5, i32)
        return y, sign, spread(x[:1], 0, T=f32, scale=0.5)[0], grad(sum(y * y), x)"""
    assert plain(run(snippet, device)) == [[2, 4, 5] * 2, [-2] * 3, [0.5, 0.5], [12, 24, 30]]


def test_parameters_may_have_any_name_that_c_allows(device):
    names = ["θ", "b0", "b1", "p0", "p1", "v0", "v1", "task", "buffers", "exp"]
    parameters = ", ".join(f"{name}: f32[N]" for name in reversed(names))
    total = " + ".join(f"{2**number} * {name}[k]" for number, name in enumerate(names))
    arguments = ", ".join(f"{name}=x + {number}" for number, name in enumerate(names))
    bodies = BODIES.format(f"y[k] = {total};")
    snippet = f"kernel 核({parameters}) -> (y: f32[N]) {{ {bodies} }}§return 核({arguments})"
    assert plain(run(snippet, device)) == [sum(2**n * (x + n) for n in range(len(names))) for x in (1, 2, 3)]


def test_a_kernel_never_runs_while_compiling():
    model = mlgraph.loads(
        'kernel stop() -> (y: f32) { c "__builtin_trap();" }\n'
        "state w = stop()\ngraph f() { return stop() + w }",
        "cpu",
    )
    assert "__builtin_trap" in model.f.emit("c")


def test_a_c_error_is_shown_at_its_line():
    with pytest.raises(mlgraph.Error, match="<string>:3") as caught:
        run('kernel k() -> (y: f32) { c """\n y[0] = 1;\n y[0] = missing;\n""" }§return k()', "cpu")
    assert "missing" in str(caught.value)


@each_of(
    {
        "kernel k(a: f32[N]) -> (y: f32[N]) { }  #!§": "needs a 'c' or a 'cuda' body",
        "kernel k() -> () { c '' }  #!§": "needs a result",
        "kernel k() -> (y) { c '' }  #!§": "dense type",
        "kernel k() -> (y: f32) { cpp '' }  #!§": "no part 'cpp'",
        "kernel k() -> (y: f32) { c ''; c '' }  #!§": "two 'c' parts",
        "kernel k() -> (y: f32) { cuda '' }  #!§": "cuda(grid=..., block=...)",
        "kernel k(int: f32) -> (y: f32) { c '' }  #!§": "'int', which means something else in C",
        "kernel k(a: f32[threadIdx]) -> (y: f32) { c '' }  #!§": "'threadIdx'",
        "kernel k() -> (y: f32[M]) { c '' }  #!§k()": "'M' is not defined",
        "kernel k() -> (y: f32) { c ''; cuda(grid=1, block=[64, 32]) '' }  #!§k()": "2048 threads",
        "kernel k() -> (y: f32) { c ''; cuda(grid=[1, 70000], block=1) '' }  #!§k()": "beyond CUDA's limits",
        "kernel k(a) -> (y: f32) { c '' }§k(x)": "give the parameter a type",
        "kernel k(a: f32[3]) -> (y: f32) { c '' }§return grad(k(x), x)": "backward",
        "kernel k(a: f32[3]) -> (y: f32) { c ''; backward b }  #!\ngraph b(a, y, dy) { return a, a }"
        "§k(x)": "1 in all",
    }
)  # fmt: skip
def test_mistakes(snippet, expected):
    refused(snippet, expected)
