"""Writes policy.onnx, an untrained PyTorch network. Then: mlgraph import policy.onnx -o policy.mlg"""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
layers = OrderedDict(hidden=nn.Linear(3, 32), bend=nn.Tanh(), output=nn.Linear(32, 1), limit=nn.Tanh())
program = torch.onnx.export(
    nn.Sequential(layers).eval(),
    (torch.zeros(2, 3),),
    input_names=["observation"],
    output_names=["torque"],
    dynamic_shapes=({0: "batch"},),
)
for node in program.model.graph:
    node.metadata_props.clear()  # stack traces, with the paths of this machine
program.save(Path(__file__).with_name("policy.onnx"))
