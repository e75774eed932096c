import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.servers import client, new_board

__all__ = ["client", "new_board"]

EXAMPLE = Path(__file__).parents[2] / "examples/own_function.py"


def test_a_function_of_ones_own_runs_on_a_board(new_board):
    command = [sys.executable, EXAMPLE, "host", new_board("dropbear").device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    on_device, with_numpy = np.hsplit(np.loadtxt(done.stdout.splitlines()), 2)
    assert on_device.shape == (2, 4)
    np.testing.assert_allclose(on_device.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(on_device, with_numpy, atol=1e-5)
