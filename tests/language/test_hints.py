"""A hint for an undefined name never offers a function with another meaning."""

import importlib
import re

import numpy as np
import pytest
import scipy.special

import mlgraph
from mlgraph.frontend.elaborate.program import Program
from mlgraph.frontend.syntax import habits

LIBRARY = Program("empty.mlg", "").main.visible_names()


def hint_for(name, before=""):
    with pytest.raises(mlgraph.CompileError, match=f"'{name}' is not defined") as caught:
        mlgraph.loads(f"graph f(x) {{ {before}\nreturn {name}(x) }}", device="reference").f(np.ones(2))
    return caught.value.hint


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("erfcx", "SciPy has this function, but the library does not"),
        ("eig", "NumPy has this function, but the library does not"),
        ("logsigmoid", "PyTorch has this function, but the library does not"),
        ("log_sigmoid", "JAX has this function, but the library does not"),
        ("random_binomial", "NumPy has this function, but the library does not"),
        ("random_nromal", "did you mean 'random_normal'?"),
        ("percentile", "write quantile(x, q / 100)"),
        ("asin", "it is called arcsin"),
        ("expit", "it is called sigmoid"),
        ("psi", "it is called digamma"),
        ("pmean", "it is called all_mean"),
        ("all_reduce", "use all_sum, all_mean or all_max"),
        ("world_size", "use ranks()"),
        ("gamaln", "did you mean 'gammaln'?"),
    ],
)
def test_a_function_is_missing_or_has_another_name_or_is_misspelt(name, hint):
    assert hint_for(name) == hint


def test_a_name_of_the_program_is_still_offered():
    assert hint_for("beta", before="betas = x").endswith("does not; did you mean 'betas'?")


@pytest.mark.parametrize(
    "module",
    [
        *("numpy", "numpy.linalg", "numpy.fft", "numpy.random", "scipy.special", "scipy.linalg", "scipy.fft"),
        *("scipy.stats", "scipy.integrate", "scipy.optimize", "scipy.sparse.linalg"),
    ],
)
def test_no_function_of_numpy_or_scipy_is_taken_for_a_misspelling(module):
    """If a new release fails this, run tools/list_known_names.py."""
    module = importlib.import_module(module)
    names = [name for name in module.__all__ if re.fullmatch(r"[a-z]\w*[^_]", name) and name not in LIBRARY]
    hints = {
        name: habits.undefined(name, [], LIBRARY).hint for name in names if callable(getattr(module, name))
    }
    assert {name: hint for name, hint in hints.items() if "did you mean" in (hint or "")} == {}


def test_no_advice_is_for_a_name_that_the_library_has():
    assert set(habits.NAMES) & set(LIBRARY) == set()


def test_a_synonym_has_the_same_values():
    theirs = vars(scipy.special) | vars(np)
    called = {name: re.fullmatch(r"it is called (\w+)", hint) for name, hint in habits.NAMES.items()}
    names = [name for name in called if called[name] and name in theirs and name != "atan2"]
    calls = ", ".join(f"{called[name][1]}(x)" for name in names)
    x = np.array([-0.7, 0.4, 1.6])
    results = mlgraph.loads(f"graph f(x) {{ return {calls} }}", device="reference").f(x)
    with np.errstate(invalid="ignore"):
        for name, result in zip(names, results, strict=True):
            np.testing.assert_allclose(result, theirs[name](x), 1e-13, err_msg=name)
