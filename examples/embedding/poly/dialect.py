"""An ordinary xDSL dialect, whose one op works on mlgraph's tensor type."""

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def
from xdsl.utils.exceptions import VerifyException

from mlgraph.dialects.tensor import TensorType


@irdl_op_definition
class EvaluateOp(IRDLOperation):
    """A polynomial at each element of `x`. The coefficients come highest power first."""

    name = "poly.evaluate"
    coefficients = operand_def(TensorType)
    x = operand_def(TensorType)
    result = result_def(TensorType)

    def __init__(self, coefficients: SSAValue, x: SSAValue) -> None:
        super().__init__(operands=[coefficients, x], result_types=[x.type])

    def verify_(self) -> None:
        if len(self.coefficients.type.shape) != 1:
            raise VerifyException("the coefficients must be a vector")


POLY = Dialect("poly", [EvaluateOp])
