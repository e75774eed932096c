"""Trace a function of your own, build it for a board, push it and call it there.

python own_function.py rpi5 pi@board
python own_function.py arm32 emulator
"""

import sys

import numpy as np

from skdeploy.deploy import build_functions, connect, push
from skdeploy.export import Dim, Tensor, TensorType, evaluate, ops, trace, weight

random = np.random.default_rng(0)
FILTERS = random.normal(size=(8, 3, 5)).astype(np.float32)
CLASSES = random.normal(size=(4, 8)).astype(np.float32)


def classify(readings: Tensor) -> Tensor:
    """An accelerometer's [time, 3] readings to the probabilities of four gestures."""
    features = ops.gelu(ops.conv1d(readings, weight("filters", FILTERS), padding=2))
    return ops.softmax(ops.linear(ops.reduce_mean(features, 0), weight("classes", CLASSES)))


def main(board: str, device: str) -> None:
    graph = trace(classify, TensorType([Dim("time"), 3]))
    bundle = build_functions({"classify": graph}, board, output="gestures")
    if device not in ("local", "emulator"):
        push(bundle, device)
    with connect(bundle, device) as deployment:
        for length in (10, 250):
            readings = random.normal(size=(length, 3)).astype(np.float32)
            [on_device] = deployment.call("classify", [readings])
            [with_numpy] = evaluate(graph, readings)
            print(*on_device, *with_numpy)


if __name__ == "__main__":
    main(*sys.argv[1:])
