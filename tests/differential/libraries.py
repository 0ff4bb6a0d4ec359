"""Has the other testers in this folder judge their programs as exported C libraries. For a long run:

python tests/differential/libraries.py FIRST_SEED COUNT [DEVICES] [BUILD]

standalone/twins.py has the builds.
"""

import random
import sys
import traceback
from collections import Counter
from pathlib import Path

import attentions
import compare
import convolutions
import halves
import loops
import sizes
import transformations

sys.path.append(str(Path(__file__).parents[1]))
from standalone.twins import twinned


def _programs(seed, devices):
    compare.check(random.Random(seed), devices)


def _convolutions(seed, devices):
    for device in devices:
        convolutions.check(seed, device)


TURNS = [_programs, sizes.check, loops.check, _programs, transformations.check]
TURNS += [_programs, sizes.check, halves.check, _convolutions, attentions.check]


def check(seed, devices, build):
    """Returns how many calls an export answered on each device."""
    with twinned(build) as counts:
        TURNS[seed % len(TURNS)](seed, devices)
    return counts


if __name__ == "__main__":
    first, count = int(sys.argv[1]), int(sys.argv[2])
    devices, build = [*sys.argv[3:], "cpu,emulator"][0].split(","), [*sys.argv[4:], "native"][0]
    calls, failures = Counter(), 0
    for seed in range(first, first + count):
        try:
            calls += check(seed, devices, build)
        except Exception:
            failures += 1
            print(f"===== seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
    print(f"{count - failures} passed, {failures} failed; calls that an export answered: {dict(calls)}")
    sys.exit(bool(failures))
