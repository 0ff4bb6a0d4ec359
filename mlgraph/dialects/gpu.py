"""`mlg_gpu`: what a lowered GPU kernel has beyond `mlg_kernel`."""

from xdsl.ir import Dialect

GPU = Dialect("mlg_gpu", [], [])
