"""Exports a program with the command line, and builds and runs a C program that calls it."""

import subprocess
from pathlib import Path

from commands import succeeds
from standalone.emulated import build_for_gpu

WARNINGS = ("-Wall", "-Wextra", "-Werror")

FIT = """state w: f32[2]
graph predict(x: f32[B, 2]) { return x @ w }
graph step(x: f32[B, 2], y: f32[B]) {
    loss = mean((predict(x) - y) ** 2)
    sgd(w, grad(loss, w), lr=0.25)
    assert all(y == y), "a label is missing"
    return loss
}
"""

_START = r"""
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define OK(call) do { if (call) { printf("line %d failed\n", __LINE__); exit(1); } } while (0)
#define SHOW(x, count) \
    do { for (int i_ = 0; i_ < (count); i_++) printf("%.9g ", (double)(x)[i_]); puts(""); } while (0)
"""


def export(text, words="", device="cpu", name="fit"):
    Path(f"{name}.mlg").write_text(text, encoding="utf-8")
    succeeds(f"export {name}.mlg {words} --device {device} -o out")


def write_main(body, names=("fit",), before="", creates=True):
    """The body is both C and C++. It has `model`, if it `creates` one and the first export is `fit`."""
    includes = "".join(f'#include "out/{name}.h"\n' for name in names)
    if creates and names[0] == "fit":
        create = 'fit_model *model = fit_create("out/fit.bin", 2);\nOK(!model);'
        body = f"{create}\n{body}\nfit_destroy(model);"
    Path("main.c").write_text(f"{_START}{includes}{before}\nint main(void) {{\n{body}\nreturn 0;\n}}\n")


def shell(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(body, device="cpu", names=("fit",), before="", compiler="cc", flags=(), creates=True):
    """The lines that it prints."""
    write_main(body, names, before, creates)
    if device == "cpu":
        sources = (f"out/{name}.c" for name in names)
        shell(compiler, "-O2", *WARNINGS, "main.c", *sources, *flags, "-lm", "-pthread")
    else:
        build_for_gpu(device, Path(f"out/{names[0]}.cu"), "main.c", "-o", "a.out")
    return [line.rstrip() for line in shell("./a.out").splitlines()]


def numbers(line):
    return [float(each) for each in line.split()]
