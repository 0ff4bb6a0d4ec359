"""`python -m mlgraph`."""

import sys

from mlgraph.cli import main

sys.exit(main())
