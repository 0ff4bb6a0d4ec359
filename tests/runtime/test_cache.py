"""The disk cache, and the C compiler behind it."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlgraph
from mlgraph.exec import host
from mlgraph.exec.storage import cache

PROGRAM = "const K = 2\nstate w = random_uniform([3])\ngraph f(x: f32) { return K * x + 0 * sum(w) }"
SCRIPT = f"""
import mlgraph, sys
print(mlgraph.loads({PROGRAM!r}, device="cpu").f(3), *sorted({{"xdsl", "lark"}} & set(sys.modules)))"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start():
    return subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True)


def output():
    return start().communicate()[0].split()


def entries(folder):
    return [path for path in folder.glob("*/*") if path.is_file()]


def test_a_warm_start_leaves_the_file_readers_unloaded(folder):
    script = f"{SCRIPT}\nprint(*sys.modules)"
    cold, warm = (subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in "ab")
    readers = {f"mlgraph.exec.storage.{name}" for name in ("files", "tensor_file", "rank_parts")}
    assert readers <= set(cold)
    assert not readers & set(warm)


def test_processes_share_a_cache_start_warm_and_mend_it(folder):
    for process in [start() for _ in range(3)]:
        assert process.communicate()[0].split()[0] == "6.0"
    assert output() == ["6.0"]
    assert not any(path.stat().st_mode & 0o077 for path in folder.rglob("*"))
    assert entries(folder) == list(folder.glob("*/*"))
    for path in entries(folder):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert output() == ["6.0", "lark", "xdsl"]
    assert output() == ["6.0"]


def test_a_changed_import_file_or_constant_is_never_served_stale(tmp_path):
    (tmp_path / "main.mlg").write_text(
        'import "lib.mlg" as lib\nconst K = 1\ngraph f() { return K * lib.g() + sum(load("x.npy")) }'
    )

    def result(library, data, **options):
        (tmp_path / "lib.mlg").write_text(f"graph g() {{ return {library} }}")
        np.save(tmp_path / "x.npy", np.float32(data))
        return mlgraph.load(tmp_path / "main.mlg", device="cpu", **options).f()

    assert result(10, [1]) == 11
    assert result(20, [1]) == 21
    assert result(20, [2]) == 22
    assert result(20, [2, 3]) == 25
    assert result(20, [2, 3], consts={"K": 2}) == 45


def test_another_compiler_or_processor_builds_again(folder, tmp_path, monkeypatch):
    def builds():
        before = len(entries(folder))
        assert mlgraph.loads("graph f(x: f32) { return -x }", device="cpu").f(1) == -1
        return len(entries(folder)) - before

    wrapper = tmp_path / "my cc"
    wrapper.write_text('#!/bin/sh\nexec cc "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", f"'{wrapper}'")
    assert builds()
    assert not builds()
    wrapper.write_text('#!/bin/sh\n# upgraded\nexec cc "$@"\n')
    assert builds()
    other = host.processor()._replace(identity="another")
    monkeypatch.setattr("mlgraph.exec.cpu.toolchain.processor", lambda: other)
    assert builds()


@pytest.mark.parametrize("fault", ["a file", "writable by others"])
def test_an_unusable_cache_costs_one_warning(folder, fault):
    if fault == "a file":
        folder.write_text("")
    else:
        cache.Cache().directory.chmod(0o777)
    with pytest.warns(UserWarning, match="MLGRAPH_CACHE_DIR") as warnings:
        model = mlgraph.loads("graph f(x) { return -x }", device="cpu")
        assert model.f(np.float32(1)) == model.f(np.int32(1)) == -1
    assert len(warnings) == 1
    assert not entries(folder)


def test_the_size_is_bounded_and_the_least_used_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    store = cache.Cache()
    for age, key in enumerate("abc"):
        store.put(key, bytes(1000))
        os.utime(store.directory / key, (age, age))
    assert store.get("a")
    for key in "de":
        store.put(key, bytes(1000))
    assert sorted(path.name for path in entries(folder)) == ["a", "d", "e"]


def test_the_cache_is_listed_for_the_bytes_written_and_not_for_each_model(folder, monkeypatch):
    listings = []
    monkeypatch.setattr(cache, "MOST_BYTES", 64 * 20_000)
    monkeypatch.setattr(cache, "_trim", listings.append)
    for number in range(400):
        cache.Cache().put(str(number), bytes(1000))
    assert 10 < len(listings) < 40


@pytest.mark.parametrize(("compiler", "words"), [("no-such-cc", "was not found"), ("false", "failed")])
def test_a_missing_or_failing_compiler_is_a_device_error(folder, monkeypatch, compiler, words):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(mlgraph.DeviceError, match=f"(?s){words}.*install a C compiler"):
        mlgraph.loads("graph f(x: f32) { return -x }", device="cpu").f(1)


def test_auto_falls_back_to_the_reference_with_a_warning(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.warns(UserWarning, match="reference"):
        assert mlgraph.loads("graph f(x: f32) { return -x }").f(1) == -1


@pytest.mark.parametrize("compiler", ["ccache gcc", "clang"])
def test_other_compilers(folder, tmp_path, compiler):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"{compiler} is not installed")
    script = f"""
import mlgraph, numpy as np
x = np.random.default_rng(0).random((70, 90), np.float32)
model = mlgraph.loads("graph f(x) {{ return softmax(tanh(x @ x.T / 30)) }}", device="cpu")
np.save({str(tmp_path / "y")!r}, model.f(x))"""
    environment = os.environ | {"CC": compiler, "CCACHE_DIR": str(tmp_path / "ccache")}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
    x = np.random.default_rng(0).random((70, 90), np.float32)
    weights = np.exp(np.tanh(x @ x.T / 30))
    assert_allclose(np.load(tmp_path / "y.npy"), weights / weights.sum(1, keepdims=True), rtol=1e-5)
