"""How the elementwise functions that no processor has are computed from those that it has.

A formula is a Python function of an `Arithmetic` and the operands. Given NumPy arrays it computes its result,
for the reference device and for constants. Given the emitter's terms it writes itself out as C or CUDA, with
no loop or table, so that a loop over it vectorises. One formula serves f32 and f64.
"""
