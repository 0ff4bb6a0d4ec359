"""Library code that a program must import, as "mlgraph/NAME.mlg"."""

from __future__ import annotations

from pathlib import Path


def shipped_modules() -> dict[str, Path]:
    """Each file, by the path that imports it."""
    return {f"mlgraph/{path.name}": path for path in sorted(Path(__file__).parent.glob("*.mlg"))}
