"""Malformed IR gets a short message at its place, from our verifier and from xDSL's."""

import random
import re

import numpy as np
import pytest
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import Block, Region
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

import mlgraph
from mlgraph.api.model import engine_of
from mlgraph.dialects import parse_module, print_module, verify_module
from mlgraph.dialects import tensor as t
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.tensor.builder import PIN
from mlgraph.transforms import STAGES, Advance
from mlgraph.transforms.pipeline import run_passes

V = "!mlg_tensor.tensor<f32[3]>"
ARGUMENTS = "(%x: f32[3], %m: f32[2, 3], %i: i64[], %b: bool[], %u: f32[?])"


def in_function(line):
    """The line is the second of the text."""
    return f'func {{symbol = "f"}} do {ARGUMENTS} {{\n{line}\n  yield(%x)\n}}'


def parsed(text):
    names = "|".join(op.name.partition(".")[2] for op in t.TENSOR.operations)
    text = re.sub(
        rf"""(?<![\w."])({names})(?=[({{]| [{{:}}]|$)""", r"mlg_tensor.\1", text, flags=re.MULTILINE
    )
    return parse_module(text, "bad.mlir")


# fmt: off
IN_FUNCTION = [
    ('%y = map(%x, %m) {fn = "add"} : f32[3]', r"add cannot mix f32\[3\] with f32\[2, 3\]"),
    ('%y = map(%x) {fn = "sine"} : f32[3]', "no elementwise function 'sine'"),
    ('%y = map(%x) {fn = "add"} : f32[3]', "takes 2 operands"),
    ('%y = map(%i) {fn = "exp"} : i64[]', "does not take i64"),
    ('%y = map(%x) {fn = "exp"} : f64[3]', r"must be f32\[3\]"),
    ('%y = map(%x, %x, %x) {fn = "where"} : f32[3]', r"condition must be bool\[3\]"),
    ('%y = map(%u) {fn = "exp"} : f32[?]', "size that is not known"),
    ("%y = map(%x) : f32[3]", "'fn' expected"),
    ('%y = map(%x) {fn = "exp"} attributes {mlg.pin = "gpu"} : f32[3]', "mlg.pin must be"),
    (f'%y = "mlg_tensor.cast"(%y) : ({V}) -> {V}', "before its definition"),
    (f'%y = "mlg_tensor.cast"(%z) : ({V}) -> {V}\n%z = cast(%x) : f32[3]', "before its definition"),
    ("%y = cast(%x) : f32[3] on cpu", "the result must be"),
    ("%y = cast(%x) : f32", "tensor"),
    ("%y = empty : f32[2, ?]", "cannot be negative"),
    ("%y = empty : f32[9999999999, 9999999999]", "too many elements"),
    (f"%y = empty : f32{[1] * 70}", "at most 32 axes"),
    ('%y = constant {elements = f32 "1 2"} : f32[3]', "one element or all"),
    ('%y = reduce(%m) {kind = "sum", axes = [2]} : f32[2]', "axis 2 does not exist"),
    ("%y = transpose(%m) {order = [0, 0]} : f32[2, 2]", "each axis once"),
    ("%y = contract(%m, %m) : f32[2, 3]", "cannot contract"),
    ('%y = collective(%x) {kind = "all_min", ranks = 2} : f32[3]', "kind must be one of"),
    ('%y = collective(%x) {kind = "all_sum", ranks = 0} : f32[3]', "must be positive"),
    ('%y = collective(%x) {kind = "all_gather", ranks = 2} : f32[3, 3]', "wrong types"),
    ('%y = collective(%x) {kind = "sum_scatter", ranks = 2} : f32[]', "a layer for each rank"),
    ('%y = collective(%b) {kind = "all_sum", ranks = 2} : bool[]', "bools have no sum"),
    ('%y = collective(%u) {kind = "all_sum", ranks = 2} : f32[?]', "known"),
    ('%y = collective(%x) {kind = "all_sum", ranks = 2, readiness = [1, 2]} : f32[3]', "readiness"),
    ('%y = collective(%x) {kind = "all_sum", ranks = 2, tag = 7} : f32[3]', "a bucket has"),
    ("%y = concatenate(%x, %m) {axis = 0} : f32[5]", "cannot join"),
    ("%y = slice(%x) {starts = [2], steps = [1], axes = []} : f32[2]", "leaves the tensor"),
    (f"%y = slice(%x) {{starts = [0], steps = [{2**70}], axes = []}} : f32[1]", "64 bits"),
    ("%y = window(%x) {axis = 0, step = 1, dilation = 1} : f32[4, 0]", "cannot be empty"),
    ("%y = gather(%x, %x) {axis = 0} : f32[3]", "must be i64"),
    ('%y = check_index(%i) {low = 0, size = -1, message = ""} : i64[]', "not negative"),
    ("%y = grad(%x, %x) : f32[3]", "must be a scalar"),
    ('%y = call(%x) {callee = "g"} : f32[3]', "'g' is not declared"),
    ('%y = call(%x, %m, %i, %b, %u) {callee = "f"} : f32[3]', "'f' is not declared before"),
    ("%y = for(%i, %x) : f32[3] do (%n: i64[], %c: f32[3]) { yield(%m) }", "keep its type"),
    ("%y = for(%i, %x) : f32[3] do (%n: i64[], %c: f32[3]) { }", "must end in mlg_tensor.yield"),
    ("for(%i) do (%n: i64) { yield }", "i64 scalars"),
    ("%y = if(%b) : f32[3] do () { yield(%x) } do () { yield(%m) }", "both branches"),
    ("yield(%x)", "must be the last operation"),
    ('state {symbol = "w", type = f32[3]}', "directly in the module"),
    ('%y = transfer(%x) {why = ""} : f32[3] on gpu', "no place in the tensor stage"),
    ('%y = mlg_kernel.literal {number = f32 "1"} : f32', "no place in the tensor stage"),
    ('%y = custom(%x) {symbol = "k", names = ["x", "y"], definitions = []} : f32[3]', "must be a body"),
    ('%y = custom(%x) {symbol = "k", names = ["x", "1;"], definitions = [], c = ["", "1", ""]} : f32[3]',
     "'1;' is not a name"),
    ('%y = custom(%x) {symbol = "k", names = ["x", "y"], definitions = [], c = ["", "1", ""], '
     'backward = "f"} : f32[3]', "'f' takes"),
]
STATE = 'state {symbol = "w", type = f32[3]}\n'
IN_MODULE = [
    (STATE * 2, "declared twice"),
    ('\nstate {symbol = "w", type = f32[3], fill = f32 "1 2"}', "one element or all"),
    ('\nstate {symbol = "w", type = f32[3], fill = i32 "1"}', "element type"),
    ('\nstate {symbol = "w", type = f32[3], file = []}', "a path and a key"),
    ('\nstate {symbol = "w", type = f32[?]}', "must be known"),
    ('\nfunc {symbol = "f", reads = ["w"]} do (%w: f32[3]) { yield }', "'w' is not declared"),
    (STATE + 'func {symbol = "f", reads = ["w"]} do (%w: f32[2]) { yield }', r"'w' is f32\[3\]"),
    (STATE + 'func {symbol = "f", reads = ["w", "w"]} do (%a: f32[3], %b: f32[3]) { yield }', "once"),
    (STATE + 'func {symbol = "f", writes = ["w"]} do (%a: f32[3]) { yield(%a) }', "be in 'reads'"),
    ('\nfunc {symbol = "f", parameters = ["a", "a"]} do (%a: f32[3], %b: f32[3]) { yield }', "once"),
    ('\nfunc {symbol = "f", structure = "[0, 1]"} do (%a: f32[3]) { yield(%a) }', "numbers below 1"),
    ('\nfunc {symbol = "f", structure = "{"} do () { yield }', "must be JSON"),
    ('\nfunc {symbol = "f"} do (%a: f32) { yield }', "must be tensors"),
    ('\nfunc {symbol = "f"} do (%a: f32[3] on gpu) { yield }', "no device before placement"),
]
# fmt: on
CASES = [(in_function(line), message) for line, message in IN_FUNCTION] + IN_MODULE


@pytest.mark.parametrize(("text", "message"), CASES, ids=range(len(CASES)))
def test_malformed_text(text, message):
    module = parsed(text)
    pattern = rf"^bad\.mlir:2:1: error: mlg_\w+\.\w+: .*{message}.*$"
    with pytest.raises(mlgraph.CompileError, match=pattern):
        mlgraph.from_module(module, "cpu")
    with pytest.raises(VerifyException, match=pattern):
        module.verify()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("builtin.module {}", "no function"),
        ("%x = empty : f32[3]", "1:1: error: .* inside a function"),
        (in_function("%y = cast(%nothing) : f32[3]"), "2:.* error: .*nothing"),
        (in_function("%y = cast(%x) : f128[3]"), "2:.* error"),
        (in_function('%y = constant {elements = u8 "300"} : u8[]'), "error: expected numbers of type u8"),
        ('builtin.module attributes {mlg.stage = "fused"} {}', "mlg.stage must be a #mlg_tensor.text"),
        ('builtin.module attributes {mlg.target = #mlg_tensor.text<"tpu">} {}', "'tpu', not one of cpu, gpu"),
        ("builtin.module {" * 20_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_what_is_no_module_of_ours(text, message):
    with pytest.raises(mlgraph.CompileError, match=message):
        mlgraph.from_module(parsed(text))


def test_other_dialects_pass_xdsls_verifier_and_not_ours():
    text = f"""mlg_tensor.func {{symbol = "f"}} do (%x: f32[3]) {{
        %y = "other.op"(%x) : ({V}) -> {V}
        mlg_tensor.yield(%y)
    }}"""
    module = parse_module(text, context=Context(allow_unregistered=True))
    module.verify()
    with pytest.raises(mlgraph.CompileError, match=r"2:9: error: other\.op: this op is of another dialect"):
        mlgraph.from_module(module)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: t.MapOp("sine", x),
        lambda x: t.MapOp("add"),
        lambda x: t.TransposeOp(x, [5]),
        lambda x: t.ReshapeOp(x, [-3, -1]),
        lambda x: t.ConcatenateOp([], 0),
        lambda x: t.ConcatenateOp([x, x], 3),
        lambda x: t.WindowOp(x, 2, 2),
        lambda x: t.WindowOp(x, 0, 2, step=0),
        lambda x: t.ContractOp(x, x),
        lambda x: t.SparseProductOp(x, []),
        lambda x: t.CumsumOp(x, 0.0),
        lambda x: t.ReduceOp(x, "mean", [0]),
        lambda x: t.IotaOp(-1),
        lambda x: t.IfOp(x, Block(), Block()),
        lambda x: t.ForOp(x, [], Block([t.YieldOp()], arg_types=[f32])),
    ],
)
def test_constructors_leave_the_complaint_to_the_verifier(make):
    block = Block(arg_types=[t.TensorType.of("f32", [3])])
    block.add_ops([op := make(block.args[0]), t.YieldOp()])
    with pytest.raises(mlgraph.CompileError, match=rf"^{op.name}: .*\n.* op 1 of the function 'f'$"):
        mlgraph.from_module(ModuleOp([t.FuncOp("f", block)]))


@pytest.mark.parametrize("arguments", [("f8", [1]), ("f32", [1.5]), ("f32", [1], "tpu")])
def test_a_type_that_does_not_exist(arguments):
    with pytest.raises(VerifyException):
        t.TensorType.of(*arguments)


def test_a_sound_op_does_not_vouch_for_a_faulty_one_of_its_form():
    def twins():
        module = parsed(in_function("%y = cast(%x) : f64[3]\n%z = cast(%x) : f64[3]"))
        verify_module(module)
        return module, [op for op in module.walk() if isinstance(op, t.CastOp)][1]

    module, twin = twins()
    twin.add_region(Region(Block()))
    with pytest.raises(mlgraph.CompileError, match=r"3:1: .*Expected 0 regions"):
        verify_module(module)
    module, twin = twins()
    twin.parent.insert_op_before(t.YieldOp(twin.inputs[0]), twin)
    with pytest.raises(mlgraph.CompileError, match="must be the last operation"):
        verify_module(module)
    module, _ = twins()
    module.attributes["mlg.stage"] = Text("placed")
    with pytest.raises(mlgraph.CompileError, match=r"2:1: .*every tensor has a device"):
        verify_module(module)


PROGRAM = """
state w: f32[2, 3] = 1
graph main(x: f32[2, 3], i: i64) {
    y = pad(x, 1)[::2, 1:] @ concatenate([w.T, x[:1, :2]])
    for n in range(2) { y[n] += cumsum(sort(y[i])) }
    if i > 0 { y = y * max_pool2d(x[None], 2)[0] }
    y[array([1, 0]), 0] += 1
    w := w - grad(sum(y), w)
    return y
}
"""


def mutants(text, count, seed):
    """The text with one number, value, word or line changed."""
    generator = random.Random(seed)
    kinds = [
        r"(?<![%\w])-?\d+",
        r"%\d+",
        r"\b[fi]\d\d\b|bool",
        r'"\w+"',
        r"\[[\d, ]*\]",
        r"\w+\.\w+",
        r" .*\n",
    ]
    text = re.sub(r" loc\(.*", "", text)
    for _ in range(count):
        found = list(re.finditer(kind := generator.choice(kinds), text))
        others = [each[0] for each in found] + ["-1", "0", "7"] * 20 * (kind == kinds[0])
        old = generator.choice(found)
        yield text[: old.start()] + generator.choice(others) + text[old.end() :]


def survives(text):
    """Whether the text is accepted. What is accepted must compile, and any refusal must be our own."""
    try:
        model = mlgraph.from_module(parse_module(text), "reference")
        for name, parameters in engine_of(model).source.outline.graphs.items():
            getattr(model, name)(*(np.ones(each.shape, np.int32) for each in parameters))
        Advance().apply(Context(), module := parse_module(text))
    except mlgraph.Error as error:
        assert len(str(error)) < 600
        return False
    verify_module(module)
    return True


def test_mutated_modules_are_refused_or_compile():
    text = mlgraph.loads(PROGRAM, device="cpu").main.emit("tensor")
    outcomes = [survives(each) for each in mutants(text, 40, seed=0)]
    assert survives(text) and 0 < sum(outcomes) < len(outcomes) / 2


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_every_stage_passes_xdsls_verifier_and_parses_back(target):
    module = parse_module(mlgraph.loads(PROGRAM, device="cpu").main.emit("tensor"))
    for stage in STAGES:
        Advance(stage, target).apply(Context(), module)
        module.verify()
        for generic in (False, True):
            assert parse_module(print_module(module, generic)).is_structurally_equivalent(module)


@pytest.mark.parametrize(
    "damage",
    [
        lambda op: op.properties.update(fn=Text("sine")),
        lambda op: op.attributes.update({PIN: Text("moon")}),
        lambda op: op.operands.__setitem__(0, op.value),
        lambda op: Rewriter.replace_value_with_new_type(op.value, op.parent.args[1].type),
        lambda op: op.next_op.detach(),
    ],
    ids=["property", "attribute", "operand", "type", "order"],
)
def test_damage_is_found_after_a_pass_that_changed_nothing(damage):
    class Harmless(ModulePass):
        name = "harmless"

        def apply(self, ctx, op):
            pass

    class Harmful(Harmless):
        def apply(self, ctx, op):
            damage(next(each for each in op.walk() if isinstance(each, t.MapOp)))

    module = parsed(in_function('%y = map(%x) {fn = "sin"} : f32[3]'))
    run_passes(module, [Harmless(), Harmless()], Context(), verify=True)
    with pytest.raises(mlgraph.CompileError):
        run_passes(module, [Harmless(), Harmful()], Context(), verify=True)


@pytest.mark.parametrize("setting", ["1", "stages"])
def test_the_environment_can_ask_for_the_built_in_passes_to_be_verified(setting, monkeypatch):
    def damage(self, module, run):
        next(each for each in module.walk() if isinstance(each, t.MapOp)).attributes[PIN] = Text("moon")

    monkeypatch.setattr(mlgraph.transforms.PASSES["mlg-merge-products"], "run", damage)
    monkeypatch.setenv("MLGRAPH_VERIFY", setting)
    with pytest.raises(mlgraph.CompileError, match='must be the text "cpu" or "gpu"'):
        mlgraph.loads("graph damaged(x: f32[3]) { return sin(x) }", "cpu").damaged.emit("c")
