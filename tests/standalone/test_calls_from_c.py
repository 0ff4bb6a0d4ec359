"""What a C program gets from an export, on the CPU and on a GPU."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from commands import succeeds
from numpy.testing import assert_allclose, assert_array_equal
from standalone.programs import FIT, export, numbers, run

import mlgraph


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_graphs_share_a_state_and_a_failed_call_changes_nothing(compiled_device):
    export(FIT, "step predict B=2 predict.B=1", compiled_device)
    body = r"""
        float x[FIT_STEP_X_LENGTH] = {1, 0, 0, 1}, y[] = {2, 4}, bad[] = {NAN, 4};
        float both[] = {1, 1}, loss, guess;
        size_t bytes;
        float *w = (float *)fit_state(model, "w", &bytes);
        OK(fit_step(model, x, y, NULL) || fit_step(model, x, y, &loss));
        printf("%d %s\n", fit_step(model, x, bad, &loss), fit_error(model));
        OK(fit_predict(model, both, &guess));
        printf("%g %g %g %zu %g\n", loss, w[0], w[1], bytes, guess);
        w[0] = 2, w[1] = 4;
        OK(fit_step(model, x, y, &loss) || loss);
        OK(fit_state(model, "v", &bytes) || bytes);
        puts(fit_error(model));
        OK(!fit_step(model, NULL, y, &loss) || !fit_step(NULL, x, y, &loss));
        puts(fit_error(model));
        OK(!fit_step(model, x, w, &loss));
        puts(fit_error(model));"""
    assert run(body, compiled_device) == [
        "1 fit.mlg:6:5: error: a label is missing",
        "5.625 0.875 1.75 8 2.625",
        "fit has no state 'v': its header lists them",
        "'x' of step is null",
        "'y' of step lies in a state, which the call may overwrite: pass a copy",
    ]


def test_rows_that_a_loop_wrote_are_put_back_and_the_message_has_the_index(compiled_device):
    text = """state table: f32[300, 40]
    graph main(rows: i64[3]) {
        for i in range(3) { table[rows[i]] := table[rows[i]] + random_uniform([40]) + 1 }
        return sum(table)
    }"""
    export(text, device=compiled_device)
    body = r"""
        int64_t good[] = {5, 7, 5}, bad[] = {5, 9, -301};
        float total, again;
        OK(fit_main(model, good, &total) || fit_save(model, "before.bin"));
        OK(!fit_main(model, bad, &total) || fit_save(model, "after.bin"));
        puts(fit_error(model));
        OK(fit_main(model, good, &again));
        printf("%.9g %.9g\n", total, again);"""
    message, totals = run(body, compiled_device)
    assert message.startswith("fit.mlg:3:") and "index -301 is out of range" in message
    assert Path("before.bin").read_bytes() == Path("after.bin").read_bytes()
    model = mlgraph.load("fit.mlg", "reference")
    assert_allclose(numbers(totals), [model.main([5, 7, 5]) for _ in range(2)], rtol=1e-5)


def test_a_checkpoint_gives_weights_slots_and_draws_and_a_saved_model_resumes():
    text = """state w = random_normal([3])
    graph main() { loss = sum((w - random_normal([3])) ** 2); adam(w, grad(loss, w), lr=0.1); return loss }"""
    Path("fit.mlg").write_text(text)
    succeeds("run fit.mlg --steps 3 --seed 5 --state run.safetensors --device cpu")
    export(text, "--state run.safetensors --vector-width native")
    body = r"""
        float losses[2];
        OK(fit_main(model, losses) || fit_save(model, "out/fit.bin"));
        fit_destroy(model);
        OK(!(model = fit_create("out/fit.bin", 0)) || fit_main(model, losses + 1));
        SHOW(losses, 2);
        OK(!fit_save(model, "absent/fit.bin"));
        puts(fit_error(model));"""
    losses, message = run(body, flags=["-march=native"])
    model = mlgraph.load("fit.mlg", "cpu", seed=5)
    assert_array_equal(np.float32(numbers(losses)), [model.main() for _ in range(5)][3:])
    resumed = mlgraph.load("fit.mlg", "cpu")
    assert resumed.state.load("out/fit.bin") == ([], [])
    assert resumed.main() == np.float32(numbers(losses)[1])
    assert message == "cannot write absent/fit.bin: No such file or directory"
    assert sorted(each.name for each in Path("out").iterdir()) == ["fit.bin", "fit.c", "fit.h"]


def test_run_time_sizes_come_first_and_those_of_the_data_come_back(compiled_device):
    text = """graph main(x: f32[B <= 40, T], edges: i32[T - 1]) {
        return sum(x, 0)[1:] + edges, x.T, x[x > 2]
    }"""
    export(text, "--bound T=5", compiled_device)
    body = r"""
        float x[] = {1, 2, 3, 4, 5, 6}, sums[3] = {0, 0, -1}, turned[7], large[FIT_MAIN_RESULT_2_MAX_LENGTH];
        int32_t edges[] = {10, 20};
        int64_t count;
        turned[6] = -1;
        OK(fit_main(model, 2, 3, x, edges, sums, turned, large, &count));
        SHOW(sums, 3); SHOW(turned, 7); SHOW(large, count);
        OK(fit_main(model, 0, 3, NULL, edges, sums, NULL, large, &count) || count);
        SHOW(sums, 3);
        OK(!fit_main(model, FIT_MAIN_B_MAX + 1, 3, x, edges, sums, turned, large, &count));
        puts(fit_error(model));
        OK(!fit_main(model, 1, 0, x, edges, sums, turned, large, &count));
        puts(fit_error(model));"""
    assert run(body, compiled_device) == [
        "17 29 -1",
        "1 4 2 5 3 6 -1",
        "3 4 5 6",
        "10 20 -1",
        "the size B of main must be from 0 to its bound of 40, but it is 41",
        "these sizes give 'edges' of main a negative length",
    ]


def test_a_type_on_the_command_line_may_have_a_bounded_size():
    text = "graph main(x, y) { return x @ y }\ngraph other(x) { return 2 * x }"
    export(text, "main other x=f32[2,N] y=f32[N] other.x=f64[M] M=1 --bound N=9")
    body = r"""
        float x[] = {1, 2, 3, 4}, y[] = {1, 10}, product[2];
        double z = 4;
        OK(fit_main(model, 2, x, y, product) || fit_other(model, &z, &z) || z != 8);
        SHOW(product, 2);"""
    assert run(body) == ["21 43"]


def test_a_padded_result_is_written_in_place():
    export("graph main(x: f32[3, T <= 4]) { return -x }", "--padded-results")
    body = r"""
        float x[] = {1, 2, 3, 4, 5, 6}, *y = (float *)malloc(FIT_MAIN_RESULT_MAX_LENGTH * sizeof *y);
        OK(fit_main(model, 2, x, y));
        SHOW(y, 6);
        OK(fit_main(model, 1, y + 2, y));
        SHOW(y, 3);
        free(y);"""
    assert run(body, flags=["-fsanitize=address"]) == ["-1 -2 -3 -4 -5 -6", "3 4 5"]
    assert re.search(r'{"result", \d+, \d+, 0}', Path("out/fit.c").read_text())  # it is not staged


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_sparse_argument_is_checked_transposed_and_kept(compiled_device, reads_values):
    last = "sum(a.values)" if reads_values else "0.0"
    text = f"""graph main(a: sparse f32[3, 4], x: f32[4]) {{
        assert x[0] > 0, "no"
        return grad(sum((a @ x) ** 2), x) + {last}
    }}"""
    export(text, "a.stored=5", compiled_device)
    body = r"""
        int64_t starts[] = {0, 3, 3, 5}, none[] = {0, 0, 0, 0};
        int64_t falling[] = {0, 3, 2, 5}, many[] = {0, 3, 3, 6};
        int32_t columns[] = {3, 0, 3, 1, 0}, outside[] = {3, 0, 4, 1, 0};
        float values[] = {1, 2, 3, 4, 5}, others[] = {5, 4, 3, 2, 1}, x[] = {1, -1, 2, 3}, y[4];
        #define CALL(...) if (fit_main(model, __VA_ARGS__, x, y)) puts(fit_error(model)); else SHOW(y, 4)
        CALL(NULL, NULL, NULL);
        CALL(starts, columns, values);
        CALL(falling, columns, values);
        CALL(many, columns, values);
        CALL(starts, outside, values);
        x[0] = 0;
        OK(!fit_main(model, none, NULL, NULL, x, y));
        OK(!fit_main(model, NULL, NULL, others, x, y) || !fit_main(model, NULL, columns, others, x, y));
        OK(!strstr(fit_error(model), "has columns, but no starts"));
        x[0] = 1;
        CALL(NULL, NULL, NULL);
        CALL(NULL, NULL, others);
        CALL(none, NULL, NULL);"""
    lines = run(body, compiled_device)

    def right(values):
        a = scipy.sparse.csr_array((values, [3, 0, 3, 1, 0], [0, 3, 3, 5]), (3, 4))
        return (2 * a.T @ (a @ [1, -1, 2, 3]) + reads_values * sum(values)).tolist()

    rising = [1, 2, 3, 4, 5]
    assert [numbers(lines[n]) for n in (1, 5, 6, 7)] == [
        right(rising),
        right(rising),
        right(rising[::-1]),
        [0] * 4,
    ]
    assert [lines[n] for n in (0, 2, 3, 4)] == [
        "the starts of 'a' of main are null, and no call has given them",
        "row 1 of 'a' of main ends before it starts",
        "'a' of main stores 6 values, but was exported for at most 5: see a.stored=N",
        "'a' of main has index 4, which is out of range for size 4",
    ]


def test_a_result_may_overlap_an_argument_or_lie_in_a_state(compiled_device):
    export("state s: f32[500]\ngraph main(x: f32[500]) { return x[::-1] + s[::-1] }", device=compiled_device)
    body = r"""
        float x[501], *s = (float *)fit_state(model, "s", NULL);
        for (int i = 0; i < 501; i++) x[i] = i;
        OK(fit_main(model, x, x + 1));
        SHOW(x + 1, 500);
        OK(fit_main(model, x + 1, s) || fit_main(model, x + 1, s));
        SHOW(s, 500);"""
    reversed_, in_state = map(numbers, run(body, compiled_device))
    assert (reversed_, in_state) == (list(range(500))[::-1], [499] * 500)


def test_each_kind_of_element_and_of_parameter():
    text = """graph main(flag: bool, half: f16, z: c128[1], idle: u8[2], scale, x, mode="a", rate: f32 = 2) {
        return [~flag, [half * 2, z * z]], mode, None, cast(x * scale * rate, u16)
    }"""
    export(text, "scale=3 x=i8[2] mode=b")
    body = r"""
        bool flag = true, opposite;
        uint16_t half = 0x3C00, doubled, product[2];
        double z[FIT_MAIN_Z_LENGTH] = {1, 2}, square[2];
        int8_t x[] = {1, 5};
        OK(fit_main(model, &flag, &half, z, NULL, x, &opposite, &doubled, square, product));
        printf("%d %x %g %g %d %d\n", opposite, doubled, square[0], square[1], product[0], product[1]);"""
    assert run(body) == ["0 4000 -3 4 6 30"]
    assert "compiled for scale = 3, mode = 'b'" in Path("out/fit.h").read_text()


def test_a_custom_kernel_is_guarded_by_its_assert_and_keeps_its_macros(compiled_device):
    text = '''kernel pick(x: f32[4], i: i64) -> (y: f32) {
        c """
            #define graph 2
            static const float RANGE[] = {1};
            *y = x[*i] * graph * RANGE[0];
        """
        cuda(grid=1, block=1) "*y = x[*i] * 2;"
    }
    graph main(x: f32[4], i: i64) { assert i < 4, "too far"; return pick(x, i) }'''
    export(text, device=compiled_device)
    body = r"""
        float x[] = {1, 2, 3, 4}, y;
        int64_t near = 2, far = 1LL << 40;
        OK(fit_main(model, x, &near, &y) || !fit_main(model, x, &far, &y));
        printf("%g %s\n", y, fit_error(model));"""
    assert run(body, compiled_device) == ["6 fit.mlg:9:37: error: too far"]


def test_users_text_stays_text():
    folder = Path('a*/"??')
    folder.mkdir(parents=True)
    text = r"""state größe = 1.0
    graph main(double: f32, I: f32, SIZE_MAX: f32, μ: f32, note="*/ \\") {
        assert double > 0, "100%s \"é\" ??/ */ \\ {}\n"
        return double + I + SIZE_MAX + μ + größe
    }"""
    (folder / "9 lives.mlg").write_text(text, encoding="utf-8")
    succeeds(f"export '{folder}/9 lives.mlg' 'note=\"*/ ??/\"' -o out")
    body = r"""
        x9_lives_model *model = x9_lives_create("out/x9_lives.bin", 1);
        float x = 1, zero = 0, y;
        OK(x9_lives_main(model, &x, &x, &x, &x, &y) || y != 5 || !x9_lives_state(model, "größe", NULL));
        OK(!x9_lives_main(model, &zero, &x, &x, &x, &y));
        puts(x9_lives_error(model));
        x9_lives_destroy(model);"""
    with pytest.raises(mlgraph.RunError) as caught:
        mlgraph.load(folder / "9 lives.mlg", "reference").main(0, 1, 1, 1)
    lines = run(body, names=["x9_lives"], before="#include <complex.h>", flags=["-std=c11"])
    assert "const float *mu," in Path("out/x9_lives.h").read_text()
    assert "\n".join(lines) == f"{caught.value.place}: error: {caught.value.message}"


def test_onnx_and_stablehlo():
    policy, x = Path(__file__).parents[2] / "examples/onnx/policy.onnx", np.float32([[1, 0, 2], [0, 1, -1]])
    succeeds(f"export {policy} --bound batch=16 -o out")
    Path("twice.mlg").write_text("graph main(x: f32[2]) { return x * array([2.0, 3.0]) }")
    succeeds("compile twice.mlg --emit stablehlo -o scale.mlir")
    succeeds("export scale.mlir -o out")
    body = r"""
        policy_model *policy = policy_create("out/policy.bin", 1);
        scale_model *scale = scale_create("out/scale.bin", 1);
        float x[] = {1, 0, 2, 0, 1, -1}, y[2];
        OK(policy_main(policy, 2, x, y) || scale_main(scale, y, y));
        SHOW(y, 2);
        policy_destroy(policy), scale_destroy(scale);"""
    (line,) = run(body, names=["policy", "scale"])
    assert_allclose(numbers(line), mlgraph.load(policy, "reference").main(x)[:, 0] * [2, 3], rtol=1e-5)
