"""Checks programs with collectives, on 2 to 4 real ranks whose batches differ in size. For a long run:

python tests/differential/collectives.py FIRST_SEED COUNT [DEVICES]

The oracle is NumPy, with all the ranks in one process, and finite differences of the sum over the ranks.
"""

import random
import sys
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
from rank_programs import DERIVATIVES, Program

from mlgraph.transforms.pipeline import optional_rewrites

RADIUS = 3e-4  # of the finite differences
TOLERANCE = 1e-6
DEVICES = "reference,cpu,emulator"


def check(seed, devices, on_ranks):
    """Returns what came of the program."""
    from ranks.calls import outcomes

    chooser, draws = random.Random(seed), np.random.default_rng(seed)
    program, count, n = Program(chooser), chooser.choice([2, 2, 3, 4]), chooser.randrange(4)
    sizes = chooser.sample([0, 1, 2, 5, 70], 2)  # each is a compilation
    hs = [draws.normal(size=(sizes[rank % 2], 2)) / (1 + sizes[rank % 2] // 10) for rank in range(count)]
    ws = draws.normal(size=(count, 2))
    options = chooser.choice([{}, {}, {"tape_bytes": 0}, {"tape_bytes": chooser.choice([200, 1000, 5000])}])
    options["disable"] = chooser.sample(sorted(optional_rewrites()), chooser.choice([0, 0, 1, 3]))
    options["disable"] += ["mlg-inline"] * (chooser.randrange(4) == 0)
    # The first call fails on one rank. It must leave the state, and no transfer, behind.
    culprit = chooser.randrange(count)
    calls = [[(h, w, n, who) for h, w in zip(hs, ws)] for who in (culprit, -1)]
    expected = program.expected(hs, ws, n, RADIUS)
    is_stable = _agree(program.expected(hs, ws + 1e-12, n, 3 * RADIUS), expected, TOLERANCE / 10)
    kind = "against NumPy" if is_stable else "too sensitive to compare"
    try:
        for device in devices:
            failures, found = zip(*on_ranks(count, outcomes, program.text, device, calls, options))
            if all(isinstance(each, str) and "the ranks disagree" in each for each in found):
                assert program.is_lopsided and program.plan & {*DERIVATIVES, "vmap"}, f"{device}: {found[0]}"
                kind = "refused"
                continue
            assert all(f"chosen (on rank {culprit})" in each for each in failures), f"{device}: {failures[0]}"
            assert not any(isinstance(each, str) for each in found), f"{device}: {found[0]}"
            is_right = not is_stable or _agree(found, expected, TOLERANCE)
            assert is_right, f"{device} gave {found[0][1:]}, not {expected[0][1:]}"
    except Exception as error:
        error.add_note(f"{program.text}\n{count} ranks, sizes: {sizes}, n: {n}, options: {options}")
        raise
    return kind


def _agree(ours, theirs, tolerance):
    pairs = (pair for each in zip(ours, theirs, strict=True) for pair in zip(*each, strict=True))
    return all(a.shape == b.shape and np.allclose(a, b, tolerance, tolerance) for a, b in pairs)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from ranks.jobs import Pool

    first, count, devices = int(sys.argv[1]), int(sys.argv[2]), [*sys.argv[3:], DEVICES][0].split(",")
    kinds, pool = Counter(), Pool()
    for seed in range(first, first + count):
        try:
            kinds[check(seed, devices, pool)] += 1
        except Exception:
            kinds["failed"] += 1
            print(f"===== seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
        if (done := seed + 1 - first) % 10 == 0 or done == count:
            print(f"from seed {first}: {done - kinds['failed']} passed, {kinds['failed']} failed", flush=True)
    pool.close()
    print("\n".join(f"{number:6} {kind}" for kind, number in sorted(kinds.items())))
    sys.exit(bool(kinds["failed"]))
