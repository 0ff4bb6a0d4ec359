"""Gives a program with run-time sizes static types, by padding each tensor to its bounds.

    sum(x: f32[B <= 8])      =>      sum(where(in_extent(iota(8), B), x, 0))

What lies past an axis's extent is padding, and may hold anything. Two rules keep it out of every result:

1. An op that combines elements along such an axis gets an operand whose padding is *cleared* to its identity.
2. In a program with derivatives, a result that spreads elements along one is cleared too. The transpose of
   spreading is combining, so each derivative then keeps the first rule, with no rule of its own.

A value is also *trimmed* here and there, which says that nothing needs its padding. From those hints
`transforms/tensor/extents` finds the work that kernels may skip. No other pass knows of run-time sizes.

`layouts` says how a padded tensor lies, `padder` clears it and changes its layout, `primitives` and
`movement` have a rule for each op, and `functions` passes sizes through calls, loops and branches.
"""

from mlgraph.frontend.padding.functions import pad_to_bounds

__all__ = ["pad_to_bounds"]
