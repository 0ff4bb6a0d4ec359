"""What `mlgraph export` refuses, and the weights that a library does."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from commands import mlgraph, succeeds
from standalone.programs import FIT, export, run

KERNEL = "kernel k{0}(x: f32) -> (y: f32) {{ {1} }}\n"
CALLS_IT = "graph main(x: f32) { return k(x) }"
NAMESAKES = "".join(KERNEL.format(n, f'c(link="lib{n}") "float f(float); *y = f(*x);"') for n in "12")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "words", "complaint"),
    [
        (FIT, "step", "nothing gives B"),
        (FIT, "stop B=2", "did you mean 'step'?"),
        (FIT, "step predict B=2 C=3", "no parameter or size 'C' in step or predict"),
        (FIT, "step B=2 predict.B=3", "no parameter or size 'predict.B' in step"),
        (FIT, "step x=f32[2,2] z=1", "no parameter or size 'z' in step"),
        ("graph main(rate: f32) { return rate }", "rate=0.5", "'rate' of main has a type"),
        ("graph main(x: f32[N <= 9], z: f32[N ** 2]) { return z }", "", "size (N ** 2) changes with N"),
        (FIT, "step B=2 x.stored=3", "'x' of step is not a sparse matrix"),
        (FIT, "step B=2 --state absent.safetensors", "absent.safetensors"),
        (FIT, "step B=2 --device reference", "no export for the reference device"),
        (FIT, "step B=2 --device gpu --lapack", "are for the CPU"),
        (FIT, "step B=2 --name my-fit", "'my-fit' cannot start the names"),
        (FIT, "step B=2 --name timer", "timer_ are taken in C"),
        ("graph main(x) { return x }", "", "'x' of main has no declared type"),
        ("graph error() { return 1 }", "", "the library has its own fit_error"),
        ("graph tasks() { return 1 }", "--name take", "the library has its own take_tasks"),
        ("graph main(a: sparse f32[2, 2]) { return rfft(a.values) }", "", "add a.stored=N"),
        (KERNEL.format("", 'c "static int n; *y = n++;"') + CALLS_IT, "", "cannot export the kernel k"),
        (KERNEL.format("", 'c "*y = *x;"') + CALLS_IT, "--device gpu", "the kernel k runs on the CPU"),
        (KERNEL.format("", 'cuda(grid=1, block=1) "*y = *x;"') + CALLS_IT, "", "no GPU"),
        (NAMESAKES + "graph main(x: f32) { return k1(x) + k2(x) }", "", "each takes 'f' from a library"),
        ("graph main(x: f32[4]) {\n on cpu { y = exp(x) }\n return y + x }", "--device gpu", "fit.mlg:2:"),
    ],
)  # fmt: skip
def test_it_is_refused_by_name_and_nothing_is_written(text, words, complaint):
    Path("fit.mlg").write_text(text)
    done = mlgraph(f"export fit.mlg {words} -o out")
    assert done.status and complaint in done.err, done.err
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["fit.c", "fit.h", "fit.bin"])
def test_only_an_earlier_export_is_replaced(name):
    export(FIT, "step B=2")
    Path("out", name).write_text("mine")
    before = {each: each.read_bytes() for each in Path("out").iterdir()}
    done = mlgraph("export fit.mlg step B=3 -o out")
    assert done.status == 1 and f"would replace out/{name}" in done.err
    assert {each: each.read_bytes() for each in Path("out").iterdir()} == before
    Path("out", name).unlink()
    succeeds("export fit.mlg step B=3 -o out")
    assert "f32[3, 2]" in Path("out/fit.h").read_text()


def test_what_a_library_saved_is_not_replaced_and_a_damaged_file_is_not_loaded():
    export(FIT, "step B=2")
    run('OK(fit_save(model, "out/fit.bin"));')
    done = mlgraph("export fit.mlg step B=2 -o out")
    assert done.status == 1 and "would replace out/fit.bin, which a library saved" in done.err
    Path("cut.bin").write_bytes(Path("out/fit.bin").read_bytes()[:-1])
    assert "cut.bin: it is damaged" in mlgraph("export fit.mlg step B=2 --state cut.bin -o new").err


def test_a_checkpoint_must_have_the_states_that_are_exported_and_no_unknown_one():
    text = "state a = 1.0\nstate b = 2.0\ngraph first() { return a }\ngraph both() { return a + b }"
    export(text, "first")
    succeeds("export fit.mlg first --state out/fit.bin -o new")
    assert "it lacks b" in mlgraph("export fit.mlg both --state out/fit.bin -o new").err
    succeeds("export fit.mlg both -o new")
    Path("less.mlg").write_text("state a = 1.0\ngraph first() { return a }")
    assert "which has no b" in mlgraph("export less.mlg --state new/fit.bin -o less").err


def test_the_weights_are_as_the_spec_says():
    export("state b = array([1, 2], i16)\nstate a = 3.0\ngraph main() { return a * b[0] }")
    data = Path("out/fit.bin").read_bytes()
    assert struct.unpack("<8sHHI", data[:16]) == (b"\x89MLGW\r\n\x1a", 1, 0, zlib.crc32(data[32:]))
    start = 40 + int.from_bytes(data[32:40], "little")
    assert json.loads(data[40:start])["b"] == {"dtype": "I16", "shape": [2], "data_offsets": [64, 68]}
    assert start % 64 == 32
    assert data[start:] == np.float32(3).tobytes().ljust(64, b"\0") + b"\1\0\2\0".ljust(64, b"\0")


def test_weights_that_are_damaged_or_foreign_are_refused():
    text = "const C = random_normal([9])\nstate w = ones([9])\ngraph main() { return w + C }"
    others = {
        "other_values": (text.replace("ones", "zeros"), ""),
        "other_shape": (text.replace("ones([9])", "ones([1, 9])"), ""),
        "other_const": (text, "--seed 1"),
        "other_name": (text, "--name other"),
    }
    for name, other in others.items():
        export(*other)
        Path("out/other.bin" if "name" in name else "out/fit.bin").rename(name)
    export(text)
    good = Path("out/fit.bin").read_bytes()
    damaged = {
        "empty": b"",
        "as_text": good.replace(b"\r\n", b"\n"),
        "newer": good[:8] + b"\2" + good[9:],
        "short": good[:-1],
        "long": good + b"\0",
        "flipped": good[:40] + bytes([good[40] ^ 1]) + good[41:],
    }
    for name, data in damaged.items():
        Path(name).write_bytes(data)
    paths = ", ".join(f'"{name}"' for name in (*others, *damaged, "absent", "out"))
    body = f"""
        const char *paths[] = {{{paths}, NULL}};
        for (size_t n = 0; n < sizeof paths / sizeof *paths; n++) {{
            fit_model *model = fit_create(paths[n], 2);
            puts(model ? "taken" : fit_error(NULL));
            fit_destroy(model);
        }}"""
    foreign = "belongs to another export: its name, states or constants are not those of this fit. "
    foreign += "'mlgraph export --state' can carry its states over"
    assert run(body, creates=False, flags=["-fsanitize=address"]) == [
        "taken",
        *(f"other_{each} {foreign}" for each in ("shape", "const", "name")),
        *(f"{each} is not a weights file that 'mlgraph export' wrote" for each in ("empty", "as_text")),
        "newer has format version 2, but fit reads version 1",
        "short is damaged: it is cut short",
        "long is damaged: it goes on past its end",
        "flipped is damaged: its checksum is wrong",
        "cannot read absent: No such file or directory",
        "cannot read out: Is a directory",
        "the path of the weights is null",
    ]
