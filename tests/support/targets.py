"""Which of a slow matrix's cases run. SKDEPLOY_ALL_TARGETS=1 runs them all."""

import os
from itertools import product

TARGETS = ("host", "arm32", "arm64", "valhall4")


def matrix(*axes, usually):
    """Returns the cases in `usually`, and with the variable set, every other combination too."""
    everything = product(*axes) if os.environ.get("SKDEPLOY_ALL_TARGETS") == "1" else ()
    return list(dict.fromkeys([*usually, *everything]))
