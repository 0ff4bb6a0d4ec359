"""The table of operators, one module to a family. An operator that ONNX defines by a function needs no row.

The `.mlg` file beside a module holds graphs that its rules call. A translation copies those that it uses.
"""

from types import MappingProxyType

from mlgraph.frontend.importers.onnx.operators import (
    control,
    elementwise,
    indexing,
    normalisation,
    products,
    quantisation,
    recurrent,
    reductions,
    resampling,
    selection,
    shapes,
    spectra,
    windows,
)

FAMILIES = (
    elementwise,
    reductions,
    shapes,
    indexing,
    selection,
    products,
    windows,
    normalisation,
    recurrent,
    resampling,
    spectra,
    quantisation,
    control,
)
RULES = MappingProxyType({name: rule for family in FAMILIES for name, rule in family.RULES.items()})

# Keras writes these TensorFlow operators into opsets that lack them. Each is typed like another.
TYPED_LIKE = MappingProxyType({"Erfc": "Erf", "Expm1": "Exp", "Log1p": "Log"})

# Earlier forms of these differ in ways that their attributes do not show.
FIRST_VERSIONS = MappingProxyType(
    {
        "BatchNormalization": 7,
        "Cast": 6,
        "Concat": 4,
        "Dropout": 7,
        "GRU": 7,
        "LSTM": 7,
        "OneHot": 11,
        "PRelu": 7,
        "Pad": 11,
        "RNN": 7,
        "Reshape": 5,
        "Resize": 11,
        "Scan": 9,
        "Slice": 10,
        "Tile": 6,
        "TopK": 10,
        "Upsample": 7,
    }
)
