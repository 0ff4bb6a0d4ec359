"""A custom kernel's C body can name libraries to link."""

import subprocess

import numpy as np
import pytest

import mlgraph

PROGRAM = '''kernel triple(x: f32[N]) -> (y: f32[N]) {{
    c(link={}) """
        float tripled(float);
        for (int i = 0; i < N; i++) y[i] = tripled(x[i]);
    """
}}
graph main(x) {{ return (triple if x.ndim == 1 else vmap(triple))(x) + 1 }}'''
X = np.arange(6, dtype="f").reshape(2, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp('a "b, é')
    for file, name, factor in [("thrice", "thrice", 3), ("twice", "twice", 2), ("namesake", "thrice", 4)]:
        text = "".join(f"float {each}(float x) {{ return {factor} * x; }}" for each in ("tripled", "gammaf"))
        command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,lib{name}.so", "-o", f"lib{file}.so"]
        subprocess.run(command, cwd=folder, check=True, input=text, text=True)
    return folder


def loaded(folder, link, device="cpu"):
    (folder / "p.mlg").write_text(PROGRAM.format(link))
    return mlgraph.load(folder / "p.mlg", device=device)


def test_a_path_is_relative_to_the_source_file(folder, device):
    np.testing.assert_array_equal(loaded(folder, '["m", "libthrice.so"]', device).main(X), 3 * X + 1)


def test_each_kernel_calls_its_own_library(folder):
    """The C library has a `gammaf` too."""
    kernel = 'kernel {0}(x: f32) -> (y: f32) {{ c(link="lib{0}.so") "float {1}(float); *y = {1}(*x);" }}\n'
    text = "".join(kernel.format(each, "gammaf") for each in ("twice", "thrice"))
    text += kernel.format("namesake", "tripled") + "graph main(x) { return twice(x), thrice(x) }\n"
    (folder / "own.mlg").write_text(text + "graph other(x) { return namesake(x) }")
    model = mlgraph.load(folder / "own.mlg", device="cpu")
    assert model.main(X[0, 1]) == (2, 3)
    with pytest.raises(mlgraph.CompileError, match=r"own.mlg:3:.*'tripled' from a library other than"):
        model.other(X[0, 1])


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ('"absent"', r"p.mlg:2:.*the kernel triple cannot link absent"),
        ('["lib/libabsent.so"]', r"p.mlg:2:.*cannot link .*lib/libabsent.so"),
        ('["m"]', r"(?s)p.mlg:3:.*uses 'tripled'.*name the library"),
        ('["-o/tmp/x y"]', r"p.mlg:2:.*cannot link '-o"),
        ('["libthrice.a"]', r"(?s)cannot link 'libthrice.a'.*shared library"),
        ("[3]", "cannot link 3"),
    ],
)
def test_a_library_that_cannot_be_linked_is_named(folder, link, message):
    with pytest.raises(mlgraph.CompileError, match=message):
        loaded(folder, link).main(X[0])
