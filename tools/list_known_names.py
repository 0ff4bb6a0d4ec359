"""Writes the names of other packages' functions to `mlgraph/frontend/syntax/known_names.py`.

The hints need them where those packages are not installed. Run it with all four installed.
"""

import importlib
import textwrap
from pathlib import Path

OUTPUT = Path(__file__).parents[1] / "mlgraph/frontend/syntax/known_names.py"
MODULES = {
    "NumPy": "numpy numpy.linalg numpy.fft numpy.random",
    "SciPy": "scipy.special scipy.linalg scipy.fft scipy.stats scipy.signal scipy.integrate "
    "scipy.optimize scipy.interpolate scipy.ndimage scipy.sparse scipy.sparse.linalg scipy.spatial.distance "
    "scipy.cluster.vq",
    "PyTorch": "torch torch.special torch.linalg torch.fft torch.nn.functional",
    "JAX": "jax.nn jax.lax jax.random jax.scipy.special",
}


def functions_of(module_name):
    module = importlib.import_module(module_name)
    names = (name for name in dir(module) if name[0].islower() and not name.endswith("_"))
    functions = {name for name in names if callable(getattr(module, name, None))}
    if module_name.endswith(".random"):  # as someone would guess that the library names them
        functions |= {f"random_{name}" for name in functions if not name.startswith(("rand", "standard_"))}
    return functions


def main():
    lines = ['"""Written by tools/list_known_names.py. A name is under the first package that has it."""\n']
    seen = set()
    for package, modules in MODULES.items():
        names = set().union(*map(functions_of, modules.split())) - seen
        seen |= names
        lines.append(f'{package.upper()} = """\n{textwrap.fill(" ".join(sorted(names)), 110)}\n"""\n')
    OUTPUT.write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
