"""The import command, `load` of an ONNX file, the back end's interface and the example."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_builders import dense_layer, dense_layer_of, normal, parsed

import mlgraph
from mlgraph import onnx_backend
from mlgraph.cli import main
from mlgraph.frontend.importers.onnx.operators import RULES

ROOT = Path(__file__).parents[2]
X = normal(5, 3)


@pytest.fixture
def path(tmp_path):
    onnx.save(dense_layer(), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def save_with_external_data(model, path):
    onnx.save(model, path, save_as_external_data=True, location="net.data", size_threshold=0)


def test_load_gives_one_graph_and_the_weights_as_state(path, device):
    model = mlgraph.load(path, device=device)
    np.testing.assert_allclose(model.main(X), dense_layer_of(X), atol=1e-6)
    assert list(model.state) == ["w", "b"]


def test_the_imported_source_stands_alone(path, tmp_path):
    (tmp_path / "out").mkdir()
    assert main(["import", str(path), "-o", str(tmp_path / "out/net.mlg")]) == 0
    path.unlink()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    result = mlgraph.load(moved / "net.mlg", device="reference").main(X)
    np.testing.assert_allclose(result, dense_layer_of(X), atol=1e-6)


def test_a_refused_import_writes_nothing(tmp_path, capsys):
    onnx.save(parsed("g (float[2] x) => (int64 y) { y = Multinomial(x) }"), tmp_path / "net.onnx")
    assert main(["import", str(tmp_path / "net.onnx"), "-o", str(tmp_path / "net.mlg")]) == 1
    assert "operator Multinomial" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["net.onnx"]


def test_a_transposed_constant_is_stored_in_its_new_order():
    table = np.arange(40).reshape(5, 8)
    model = parsed(
        "g (int64[8, 5] x) => (int64[8, 5] y) { t = Transpose(table)  y = Add(x, t) }", table=table
    )
    np.testing.assert_array_equal(onnx_backend.run_model(model, [table.T], "reference").y, 2 * table.T)


def test_external_data_is_read_and_watched(path):
    save_with_external_data(dense_layer(), path)
    np.testing.assert_allclose(mlgraph.load(path, device="reference").main(X), dense_layer_of(X), atol=1e-6)
    data = path.with_name("net.data")
    data.write_bytes(bytes(data.stat().st_size))
    assert not mlgraph.load(path, device="reference").main(X).any()
    for damage in (lambda: data.write_bytes(b"short"), data.unlink):
        damage()
        with pytest.raises(mlgraph.InputError, match=r"net\.data"):
            mlgraph.load(path)


@pytest.mark.parametrize("location", ["../net.data", "a/../../net.data", "{folder}/inner/net.data"])
def test_external_data_must_be_named_inside_the_models_folder(path, location):
    save_with_external_data(dense_layer(), path)
    model, inner = onnx.load(path, load_external_data=False), path.parent / "inner"
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(folder=path.parent)
    inner.mkdir()
    shutil.copy(path.with_name("net.data"), inner)
    (inner / "net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(mlgraph.InputError, match=r"external data .* outside the model's folder"):
        mlgraph.load(inner / "net.onnx")


@pytest.fixture
def snapshot(tmp_path):
    """A model and its data as Hugging Face's cache holds them: two links into a store."""
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    folder.mkdir(parents=True)
    save_with_external_data(dense_layer(), folder / "net.onnx")
    for name, blob in (("net.onnx", "0a"), ("net.data", "0b")):
        (folder / name).rename(blobs / blob)
        (folder / name).symlink_to(f"../../blobs/{blob}")
    return folder / "net.onnx"


def relink(link, target):
    link.unlink()
    link.symlink_to(target)


def test_external_data_is_read_from_a_cache_of_links(snapshot, tmp_path):
    assert main(["import", str(snapshot), "-o", str(tmp_path / "net.mlg")]) == 0
    for each in (snapshot, tmp_path / "net.mlg"):
        np.testing.assert_allclose(
            mlgraph.load(each, device="reference").main(X), dense_layer_of(X), atol=1e-6
        )
    data = snapshot.with_name("net.data")
    (tmp_path / "blobs/0c").write_bytes(bytes(data.stat().st_size))
    relink(data, "../../blobs/0c")
    assert not mlgraph.load(snapshot, device="reference").main(X).any()


def test_a_link_may_not_lead_to_the_users_other_files(snapshot, tmp_path):
    relink(snapshot.with_name("net.data"), shutil.copy(tmp_path / "blobs/0b", tmp_path / "private"))
    with pytest.raises(mlgraph.InputError, match=r"a link to .*private"):
        mlgraph.load(snapshot)


def test_import_prints_what_there_is_to_train(tmp_path, capsys):
    graph = (
        "g (float[N, 3] x) => (float y) { h = MatMul(x, w)  y = BatchNormalization(h, gain, b, mu, spread) }"
    )
    vectors = {name: np.ones(2, np.float32) for name in ("gain", "b", "mu", "spread")}
    onnx.save(parsed(graph, w=normal(3, 2), unused=normal(9), **vectors), tmp_path / "net.onnx")
    assert main(["import", str(tmp_path / "net.onnx"), "-o", str(tmp_path / "net.mlg")]) == 0
    *listing, advice = capsys.readouterr().out.splitlines()
    assert listing == [
        "weights holds 10 numbers in 3 tensors:",
        "  w       f32[3, 2]",
        "  gain    f32[2]",
        "  b       f32[2]",
        "these states are not in weights:",
        "  mu      f32[2]",
        "  spread  f32[2]",
    ]
    assert "zero biases" in advice


@pytest.mark.parametrize("producer", ["tf2onnx", "pytorch"])
def test_import_points_a_file_from_keras_to_the_direct_route(tmp_path, capsys, producer):
    model = dense_layer()
    model.producer_name = producer
    onnx.save(model, tmp_path / "net.onnx")
    assert main(["import", str(tmp_path / "net.onnx"), "-o", str(tmp_path / "net.mlg")]) == 0
    assert ("import its .keras file" in capsys.readouterr().err) == (producer == "tf2onnx")


@pytest.mark.parametrize("content", [b"", b"not a model", dense_layer().SerializeToString()[:-30]])
def test_a_damaged_file_is_named(path, content):
    path.write_bytes(content)
    with pytest.raises(mlgraph.InputError, match=r"cannot read .*net\.onnx"):
        mlgraph.load(path)


def test_damaged_weights_in_the_cache_are_written_again(path, tmp_path, monkeypatch):
    monkeypatch.setenv("MLGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    mlgraph.load(path, device="reference")
    (weights,) = tmp_path.glob("cache/**/*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-8] + bytes(8))
    np.testing.assert_allclose(mlgraph.load(path, device="reference").main(X), dense_layer_of(X), atol=1e-6)


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(path):
    script = (
        "import sys, mlgraph; mlgraph.load(sys.argv[1], device='cpu').main([[1, 2, 3]]); print(*sys.modules)"
    )
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", script, path], text=True).split() for _ in "12"
    )
    assert "onnx" in cold and not {"onnx", "xdsl", "lark"} & set(warm)


def test_without_the_extra_the_error_says_what_to_install(path):
    script = (
        "import sys; sys.modules['onnx'] = None; from mlgraph.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    result = subprocess.run([sys.executable, "-c", script, "run", path], capture_output=True, text=True)
    assert result.returncode == 1 and "pip install onnx" in result.stderr and "Traceback" not in result.stderr


def test_the_back_end_takes_lists_names_and_nodes():
    prepared = onnx_backend.prepare(dense_layer(), "CPU")
    for result in (prepared.run([X])[0], prepared.run({"x": X})["y"], prepared.run(X).y):
        np.testing.assert_allclose(result, dense_layer_of(X), atol=1e-6)
    with pytest.raises(mlgraph.InputError, match="takes 1 inputs, not 2"):
        prepared.run([X, X])
    (tiled,) = onnx_backend.run_node(onnx.helper.make_node("Tile", ["x", "n"], ["y"]), [X, np.array([1, 2])])
    np.testing.assert_array_equal(tiled, np.tile(X, [1, 2]))
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")


def test_the_example_is_what_import_writes(tmp_path, capsys):
    folder = ROOT / "examples/onnx"
    assert main(["import", str(folder / "policy.onnx"), "-o", str(tmp_path / "policy.mlg")]) == 0
    assert (tmp_path / "policy.mlg").read_text() == (folder / "policy.mlg").read_text()
    listing, _ = capsys.readouterr().out.split("Check")
    assert listing in (ROOT / "docs/onnx.md").read_text()


def test_the_example_learns_to_balance():
    model, angles = mlgraph.load(ROOT / "examples/onnx/pendulum.mlg", device="cpu"), np.linspace(-1, 1, 9)
    before = model.simulate(angles)
    for _ in range(300):
        model.train()
    assert model.simulate(angles) < 0.1 < 1 < before


def test_the_manual_lists_every_rule():
    assert set(RULES) <= set(re.findall(r"\w+", (ROOT / "docs/onnx.md").read_text()))
