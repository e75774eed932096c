"""Pushes that meet a fault at a random point, each judged by what the board then holds."""

import hashlib
import json
import os
import random
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from skdeploy.deploy import SkdeployError, connect, generate, push
from tests.support.proxy import Proxy
from tests.support.shipping import with_file

TRIALS = [("cut", "openssh"), ("cut", "dropbear"), ("full disk", "dropbear"), ("sync", "openssh")]
STEPS = ("Checking", "Copying", "Testing")
PROMPT = "Hello"

_CAUSES = {"cut": "Lost the link", "full disk": "full", "sync": "Input/output error"}
# It counts down the calls in ~/sync, and then fails `once`, fails `always`, or hangs up.
_SYNC = """#!/bin/sh
read -r left how <~/sync || exit 0
echo $((left - 1)) $how >~/sync
[ $left = 0 ] || { [ $left -lt 0 ] && [ $how = always ]; } || exit 0
if [ $how = hang-up ]; then kill -9 "$(cat ~/login)"; exec sleep 60; fi
echo "sync: error syncing '$1': Input/output error" >&2
exit 1
"""


class Verdict(NamedTuple):
    report: str
    """What `push` said is live: `new`, `old` or `either`."""
    is_lost: bool
    """The live release is neither of the two, is damaged, or gives other tokens."""
    is_misreported: bool
    is_explained: bool
    """An error, if there was one, named the fault."""
    error: str


class Trial:
    """A board that takes push after push, and is never cleaned in between.

    A full disk needs dropbear's board, and a failing `sync` OpenSSH's.
    """

    def __init__(self, board, kind, models, folder, seed):
        self._board, self._kind, self._random = board, kind, random.Random(f"{kind} {seed}")
        self._models, self._folder = models, folder / "next"
        self._model_of, self._replies = {}, {}
        for model in models:
            with connect(model) as deployment:
                self._replies[model.id] = generate(deployment, PROMPT, max_tokens=4).token_ids

    def __enter__(self):
        board, self._stack = self._board, ExitStack()
        self._proxy = self._stack.enter_context(Proxy(board))
        self._there, self._root = None, board.home / "skdeploy"
        if self._kind == "full disk":
            self._there, self._root = self._stack.enter_context(board.mounted("size=24m"))
        elif board.shell == "/bin/bash":
            (board.home / "bin").mkdir()
            (board.home / "bin/sync").write_text(_SYNC)
            (board.home / "bin/sync").chmod(0o755)
            board.profile.write_text("PATH=~/bin:$PATH\necho $PPID >~/login\n")
        self._push(self._new_bundle(self._models[0]))
        self._measure(self._new_bundle(self._models[0]))
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def verdicts(self, count):
        """Pushes that end before their fault strikes are not counted, unless they go wrong."""
        faults = {"cut": self._cut, "full disk": self._fill, "sync": self._fail_sync}
        new = None
        while count:
            old, error = self._live()["id"], ""
            # Some pushes that failed are tried again, and resume. A few bring another model.
            if new is None or new.id == old or self._random.random() < 0.7:
                other = self._random.choice(self._models) if self._random.random() < 0.25 else None
                new = self._new_bundle(other or self._model_of[old])
            self._has_struck = False
            with faults[self._kind]() as at_step:
                try:
                    self._push(new, at_step)
                except SkdeployError as failure:
                    error = str(failure)
                self._board.wait_until_idle()
                verdict = self._judge(old, new.id, error)
            if self._kind == "sync" and self._has_struck and not error:
                verdict = verdict._replace(is_misreported=True)
            if self._has_struck or error or verdict.is_lost or verdict.is_misreported:
                count -= 1
                yield verdict

    def _new_bundle(self, model):
        shutil.rmtree(self._folder, ignore_errors=True)
        bundle = with_file(model, self._folder, "extra", self._random.randbytes(300_000))
        self._model_of[bundle.id] = model
        return bundle

    def _push(self, bundle, at_step=lambda step: None):
        seen = set()

        def progress(words, done, total):
            if (step := words.split()[0]) not in seen:
                seen.add(step)
                at_step(step)

        push(bundle, self._proxy.device, remote_dir=self._there, progress=progress)

    def _measure(self, bundle):
        """Notes how many bytes a whole push carries from each of its steps on."""
        before = {None: {"up": 0, "down": 0}}
        self._push(bundle, lambda step: before.update({step: dict(self._proxy.carried)}))
        whole = self._proxy.carried
        self._rest = {
            step: {way: whole[way] - before[step][way] for way in whole} for step in (None, *STEPS)
        }

    @contextmanager
    def _cut(self):
        """Most bytes are the files', so a step is drawn first: the switch gets its share."""
        chosen, way = self._random.choice([None, *STEPS]), self._random.choice(["up", "down"])
        after, before = self._random.randrange(self._rest[chosen][way]), self._proxy.faults

        def at_step(step):
            if step == chosen:
                self._proxy.fail_after(**{way: after})

        if self._board.shell == "/bin/bash" and self._random.random() < 0.25:
            with self._fail_sync(["hang-up"]) as idle:
                yield idle
            return
        at_step(None)
        yield at_step
        self._proxy.fail_after()
        self._has_struck = self._proxy.faults > before

    @contextmanager
    def _fill(self):
        chosen, filler = self._random.choice([None, *STEPS]), self._root / "filler"
        spared = self._random.choice([0, int(2 ** self._random.uniform(12, 20))])

        def at_step(step):
            if step == chosen:
                self._has_struck = True
                with filler.open("wb", buffering=0) as file:
                    with suppress(OSError):
                        while file.write(bytes(1 << 20)):
                            pass
                    file.truncate(max(file.tell() - spared, 0))

        at_step(None)
        yield at_step
        filler.unlink(missing_ok=True)

    @contextmanager
    def _fail_sync(self, ways=("once", "always")):
        counter = self._board.home / "sync"
        left = self._random.randrange(self._random.choice([5, 5, 5, 12]))
        counter.write_text(f"{left} {self._random.choice(ways)}\n")
        yield lambda step: None
        self._has_struck = int(counter.read_text().split()[0]) < 0
        counter.unlink()

    def _live(self):
        return json.loads((self._root / "skdeploy.json").read_bytes())["releases"]["language"][0]

    def _judge(self, old, new, error):
        report = "new" if not error or "switch took effect" in error else "old"
        report = "either" if "may have taken effect" in error else report
        live = self._live()
        is_sound = live["id"] in (old, new) and self._is_whole(live) and self._answers(live["id"])
        is_true = live["id"] in {"new": [new], "old": [old], "either": [old, new]}[report]
        is_explained = not error or _CAUSES[self._kind] in error
        return Verdict(report, not is_sound, not is_true, is_explained, error)

    def _is_whole(self, release):
        for file in [*release["bundle_files"], release["runner"]]:
            path = Path(self._root, "files", file["sha256"], file["name"])
            if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != file["sha256"]:
                return False
        return True

    def _answers(self, release_id):
        words = ["./skd", "run", PROMPT, "--json", "--max-tokens=4", "--threads=1"]
        if self._there:
            inside = self._root.parts[2]
            enter = ["nsenter", "-t", inside, "-U", "-m", "--preserve-credentials"]
            words = [*enter, f"{self._there}/skd", *words[1:]]
        done = subprocess.run(
            words,
            cwd=self._root,
            env={"PATH": os.environ["PATH"]},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        expected = self._replies[self._model_of[release_id].id]
        return done.returncode == 0 and json.loads(done.stdout)["token_ids"] == expected
