"""The peers, each in a process of its own that keeps its model loaded.

They live in this environment, or in the one that SKDEPLOY_PEER names. llama.cpp is a native build:

    pip install gguf
    python3 -m venv peers && export SKDEPLOY_PEER=$PWD/peers
    peers/bin/pip install torch transformers onnx onnx-ir onnxruntime-genai ik-llama-cpp-python
    peers/bin/pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path

LLAMA, IK_LLAMA, ONNX = "llama.cpp", "ik_llama.cpp", "ONNX Runtime GenAI"

_GGML_SETTINGS = [
    {"flash": flash, "repack": repack} for flash, repack in product([False, True], repeat=2)
]
SETTINGS = {LLAMA: _GGML_SETTINGS, IK_LLAMA: _GGML_SETTINGS, ONNX: [{}]}


def peer_environment() -> Path:
    return Path(os.environ.get("SKDEPLOY_PEER", sys.prefix))


class Peer:
    def __init__(self, name: str, model: Path) -> None:
        self.name, self.model = name, model
        driver = Path(__file__).with_name("peer_driver.py")
        command = [peer_environment() / "bin/python", "-P", driver, name, model]
        with model.with_suffix(".log").open("a") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        atexit.register(self.close)

    def call(self, method: str, **arguments):
        """Calls a function of peer_driver.py. Between calls, the peer's threads cannot spin."""
        self._process.send_signal(signal.SIGCONT)
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            answer = pickle.load(self._process.stdout)
        except EOFError:
            sys.exit(f"{self.name} failed; see {self.model.with_suffix('.log')}.")
        self._process.send_signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
