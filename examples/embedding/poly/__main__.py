"""Builds a training step as IR, and fits a parabola with it: `python -m poly`."""

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

import mlgraph
from mlgraph.dialects.tensor import Builder, FuncOp, GradOp, StateOp, TensorType, YieldOp
from poly import EvaluateOp, LowerPoly, MultiplyByReciprocal

POINTS, TERMS = 50, 3


def training_step() -> ModuleOp:
    samples, weights = TensorType.of("f32", [POINTS]), TensorType.of("f32", [TERMS])
    body = Block(arg_types=[samples, samples, weights])
    x, y, coefficients = body.args
    builder = Builder(body)
    error = builder.map("subtract", builder.add(EvaluateOp(coefficients, x)), y)
    loss = builder.map("divide", builder.reduce(builder.map("multiply", error, error), "sum", [0]), POINTS)
    gradient = builder.add(GradOp(loss, [coefficients]))
    builder.insert(
        YieldOp(loss, builder.map("subtract", coefficients, builder.map("multiply", gradient, 0.5)))
    )
    step = FuncOp("step", body, parameters=["x", "y"], reads=["coefficients"], writes=["coefficients"])
    return ModuleOp([StateOp.of("coefficients", weights, 0), step])


def main() -> None:
    passes = {"tensor": LowerPoly(), "optimized": MultiplyByReciprocal()}
    model = mlgraph.from_module(training_step(), passes=passes)
    x = np.linspace(-1, 1, POINTS)
    for _ in range(300):
        model.step(x, 3 * x**2 - 2 * x + 1)
    print("coefficients:", model.state["coefficients"].round(3))


if __name__ == "__main__":
    main()
