"""From an ONNX model to `.mlg` text. Only this package and the back end need the `onnx` extra."""

from mlgraph.core.errors import InputError

try:
    from mlgraph.frontend.importers.onnx.model import (
        Translation,
        UndecidedError,
        inputs_of,
        sizes_of,
        translate,
    )
    from mlgraph.frontend.importers.onnx.narrow import Narrow, held
    from mlgraph.frontend.importers.onnx.reading import read
except ModuleNotFoundError as error:
    if error.name not in ("onnx", "google", "google.protobuf"):
        raise
    raise InputError("reading ONNX needs the onnx package", hint="pip install onnx") from None

__all__ = ["Narrow", "Translation", "UndecidedError", "held", "inputs_of", "read", "sizes_of", "translate"]
