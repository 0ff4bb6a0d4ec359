import re
import subprocess
import sys

import pytest
from commands import in_new_process

from mlgraph.exec.host import processor


def rows(text):
    return dict(re.findall(r"^(\w+) +(ok|absent|FAILED) ", text, re.MULTILINE))


def test_a_sound_machine():
    status, out, err = in_new_process("doctor", OMP_NUM_THREADS="3")
    assert (status, err) == (0, "")
    assert list(rows(out)) == ["compiler", "vectors", "threads", "cache", "driver", "CuPy", "GPU", "MPI"]
    assert re.search("MPI +ok +.*: 2 ranks on 1 host", out)
    assert list(rows(out).values())[:4] == ["ok"] * 4
    assert f"{8 * processor().vector_bytes} bits" in out
    assert re.search("threads +ok +3 on", out)
    assert re.search(
        f"^Target: device=.*vector_bytes={processor().vector_bytes}, .*multiprocessors=", out, re.M
    )
    assert out.endswith(f"run on: {'gpu' if rows(out)['GPU'] == 'ok' else 'cpu'}\n")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_or_broken_compiler_and_a_cache_that_cannot_be_made(tmp_path, compiler):
    (tmp_path / "file").touch()
    status, out, err = in_new_process(
        "doctor", CC=compiler, MLGRAPH_CACHE_DIR=str(tmp_path / "file" / "cache")
    )
    assert (status, err) == (1, "")
    assert rows(out)["compiler"] == rows(out)["cache"] == "FAILED"
    assert "to mend it: install a C compiler" in out
    assert "to mend it: export MLGRAPH_CACHE_DIR" in out


@pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's driver is for Linux")
@pytest.mark.parametrize(("cuda", "major", "wheel"), [(12, 9, 12), (13, 9, 13), (13, 6, 12)])
def test_a_driver_without_cupy(tmp_path, cuda, major, wheel):
    driver = (
        f"#define CUDA {cuda}\n#define MAJOR {major}"
        """
        int cuDeviceGetAttribute(int *to, int which, int card) { *to = which == 75 ? MAJOR : 0; return 0; }
        int cuCtxGetDevice(int *card) { return 201; }
        int cuInit(unsigned flags) { return 0; }
        int cuDriverGetVersion(int *version) { *version = CUDA * 1000 + 40; return 0; }
        int cuDeviceGetCount(int *count) { *count = 1; return 0; }
    """
    )
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=driver, text=True, check=True)
    (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError(\"No module named 'cupy'\", name='cupy')")
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": ":".join([str(tmp_path), *sys.path])}

    status, out, _ = in_new_process("doctor", **variables)
    assert status == 1
    assert [rows(out)[part] for part in ("driver", "CuPy", "GPU")] == ["ok", "FAILED", "FAILED"]
    assert f"CUDA {cuda}.4" in out
    assert f"cupy-cuda{wheel}x" in out
    assert out.endswith("run on: cpu\n")


def test_auto_warns_once_of_a_driver_that_it_cannot_use():
    script = """if True:
        import sys, warnings, mlgraph, mlgraph.api.devices
        sys.modules["cupy"] = None
        mlgraph.api.devices.has_nvidia_driver = lambda: True
        warnings.simplefilter("always")
        for _ in range(2):
            print(mlgraph.loads("graph main() { }"))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.count("on cpu") == 2
    assert done.stderr.count("the GPU is not used: CuPy is not installed") == 1
