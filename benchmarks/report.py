#!/usr/bin/env python3
"""Everything in docs/performance.md, from one run: `make bench`.

Races every workload, prints the table, redraws the chart, and then runs the scripts for the other tables.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PEERS = ("jax", "torch", "torch.compile")
Results = dict[str, dict[str, dict[str, Any]]]


def race(*words: str) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "race.json")
        subprocess.run([sys.executable, HERE / "race.py", *words, "--json", output], check=True)
        return json.loads(output.read_text())


def speedup(rows: dict[str, dict[str, Any]]) -> float:
    return min(rows[peer]["step_s"] for peer in PEERS if "step_s" in rows[peer]) / rows["mlgraph"]["step_s"]


def print_table(results: Results) -> None:
    print("| workload | step, ms | JAX | PyTorch | torch.compile | first result, s | JAX | torch.compile |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, rows in results.items():
        cells = [f"`{name}`"]
        for key, unit, peers in (("step_s", 1e3, PEERS), ("first_s", 1, ("jax", "torch.compile"))):
            ours = rows["mlgraph"][key]
            cells.append(f"{ours * unit:.3g}")
            cells += [f"{rows[peer][key] / ours:.2f}x" if key in rows[peer] else "failed" for peer in peers]
        print(f"| {' | '.join(cells)} |")


def draw_chart(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    ratios = dict(sorted(((name, speedup(rows)) for name, rows in results.items()), key=lambda each: each[1]))
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    colours = ["#2a6fb0" if ratio >= 1 else "#c0504d" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 1.4 * max(ratios.values())))
    axes.set_xlabel("speed of a step, over the fastest of JAX, PyTorch and torch.compile")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5x", "1x", "2x", "4x", "8x"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from-json", type=Path, help="use the results that race.py saved, and run nothing")
    saved = parser.parse_args().from_json
    results = json.loads(saved.read_text()) if saved else race()
    print("\n" + ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "numpy")) + "\n")
    print_table(results)
    draw_chart(results, HERE.parent / "docs" / "images" / "speed.png")
    if not saved:
        race("rollout", "--against", "mlgraph-unrolled", "jax-unrolled")
        for script in (
            "loops/race.py",
            "loops/derivatives.py",
            "loops/science.py",
            "loops/networks.py",
            "resnet.py",
            "scaling.py",
            "ranks.py",
        ):
            subprocess.run([sys.executable, HERE / script], check=True)


if __name__ == "__main__":
    main()
