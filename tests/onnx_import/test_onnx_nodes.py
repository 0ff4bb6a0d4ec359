"""ONNX's own node tests: a sixth on `reference` (a third with `--all`), and fewer on the compiled devices."""

import copy
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import mlgraph
from mlgraph import onnx_backend
from mlgraph.frontend.importers.onnx.operators import RULES

EVERY = {"reference": 3, "cpu": 41, "emulator": 67, "gpu": 41}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):  # the generators overflow on purpose
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def arrays(values):
    return [
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values
    ]


def passes(case, device, model=None, **options):
    """False if the model is refused by name. Any other error, or a wrong result, fails the test."""
    inputs, expected = case.data_sets[0]
    try:
        results = onnx_backend.prepare(model or case.model, device, **options).run(arrays(inputs))
    except mlgraph.CompileError as error:
        needs_a_size = "bounds" in options and re.search(r"(?s), at node .*sizes with bounds", str(error))
        assert "does not support" in error.message or needs_a_size, case.name
        return False
    try:
        Runner.assert_similar_outputs(arrays(expected), results, case.rtol, case.atol)
    except AssertionError as error:
        pytest.fail(f"{case.name}: {error}")
    return True


def test_a_sample_passes_or_is_refused(cases, device, run_all):
    step = EVERY[device] * (2 if device == "reference" and not run_all else 1)
    verdicts = Counter(passes(case, device) for case in cases[::step])
    assert verdicts[True] >= 0.8 * verdicts.total()


def test_every_rule_passes_a_case(cases):
    untested = set(RULES)
    for case in cases:
        operators = {node.op_type for node in case.model.graph.node}
        if operators & untested and passes(case, "reference"):
            untested -= operators
    # The suite has no case of these that a static shape allows, so test_onnx_exporters.py has them.
    assert untested <= {"Erfc", "Loop", "SequenceAt", "SplitToSequence"}


def with_symbolic_sizes(case):
    """The model, and a bound for each of its sizes that leaves some padding."""
    model, bounds = copy.deepcopy(case.model), {}
    for type_ in (each.type.tensor_type for each in model.graph.input):
        for dim in type_.shape.dim if type_.elem_type == onnx.TensorProto.FLOAT else ():
            if (size := dim.dim_value) > 1:
                dim.dim_param = f"n{size}"
                bounds[dim.dim_param] = size + 2
    return model, bounds


def test_a_sample_passes_with_symbolic_sizes(cases, run_all):
    verdicts = Counter()
    for case in cases[1 :: 7 if run_all else 21]:
        verdicts[passes(case, "reference", with_symbolic_sizes(case)[0])] += 1
    assert verdicts[True] >= 0.6 * verdicts.total()


def test_a_sample_passes_with_bounded_sizes(cases, run_all):
    verdicts = Counter()
    for case in cases[2 :: 7 if run_all else 105]:
        model, bounds = with_symbolic_sizes(case)
        verdicts[passes(case, "reference", model, bounds=bounds)] += 1
    assert verdicts[True] >= 0.6 * verdicts.total()


def test_small_log_probabilities_keep_their_digits(cases, device):
    pytest.importorskip("onnx", "1.24")  # which added these cases
    names = ["logsoftmax_small_log_probability_float64_axis_1_expanded", "sce_small_loss_float32_none"]
    chosen = [case for case in cases if case.name.removeprefix("test_") in names]
    assert [passes(case, device) for case in chosen] == [True, True]
