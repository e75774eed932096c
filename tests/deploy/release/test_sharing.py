"""Many chats and threads on one connection to a board."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from skdeploy.deploy import Chat, connect, push
from skdeploy.deploy.device.session import score


def test_twelve_chats_and_four_threads_each_get_their_own(new_board, old):
    board = new_board("openssh")  # It allows ten channels.
    push(old, board.device)
    with connect(old, board.device) as resident, ExitStack() as chats:
        for deployment in (resident, replace(resident, runner_protocol=0)):
            opened = [chats.enter_context(Chat(deployment, max_tokens=2)) for _ in range(12)]
            assert len({tuple(chat.send("Hi").token_ids) for chat in opened}) == 1
            prompts = [[1, 5 + number] for number in range(4)]
            alone = [score(resident, prompt) for prompt in prompts]
            with ThreadPoolExecutor(4) as pool:
                together = list(pool.map(score, [deployment] * 8, prompts * 2))
            np.testing.assert_allclose(together, alone * 2, atol=1e-4)
