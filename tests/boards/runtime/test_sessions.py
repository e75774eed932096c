"""Whatever the caches hold, a request gives what it would have given alone."""

import random

import numpy as np
import pytest

from skdeploy.deploy.bundles.bundle import MODULE
from tests.boards.runtime import library as skd
from tests.boards.runtime.library import EFFORT, Refusal, Session, open_model
from tests.support import checkpoints, speech_checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.targets import matrix

ALONE = skd.NO_REUSE | skd.IGNORE_STOPS
# A position's last bits depend on whether it went in alone or in a chunk.
TOLERANCE = 2e-3
FRAME = 320
# A cache that can rewind, windows that cannot, and both kinds of recurrent state.
STATES = matrix(
    ["llama", "gemma3_text", "lfm2", "qwen3_5_text"],
    [True, False],
    usually=[
        ("llama", True),
        ("gemma3_text", True),
        ("gemma3_text", False),
        ("qwen3_5_text", True),
    ],
)


def assert_as_alone(session, fresh, ids, forced=(), **fields):
    if not session.tokens:
        return
    fed = [*forced, *session.tokens[len(forced) :]]
    fresh.reset()
    fresh.run(ids, len(session.tokens), ALONE, forced=fed, **fields)
    np.testing.assert_allclose(session.logits, fresh.logits, rtol=0, atol=TOLERANCE)
    assert session.tokens == np.argmax(session.logits, axis=1).tolist()


def some_ids(generator, most):
    return [generator.randrange(5, 270) for _ in range(generator.randint(1, most))]


class Talker:
    """One session, which asks for variations on what any session has said."""

    def __init__(self, model, fresh, generator, said):
        self.model, self.fresh, self.generator, self.said = model, fresh, generator, said
        self.session, self.ids, self.forced, self.cached = Session(model), [], [], 0

    def check(self):
        session = self.session
        assert_as_alone(session, self.fresh, self.ids, self.forced)
        if session.tokens:
            self.cached += session.event.cached_count
            fed = [*self.forced, *session.tokens[len(self.forced) :]]
            self.said.append((self.ids + fed[: len(session.tokens)])[:400])
        session.tokens = []

    def ask(self):
        self.check()
        generator, pick = self.generator, self.generator.choice
        base = pick([pick(self.said), self.said[-1], self.ids or self.said[0]])
        cut = pick([len(base), len(base), generator.randint(1, len(base)), 32, 64])
        self.ids = base[:cut] + pick([[], some_ids(generator, 3), some_ids(generator, 90)])
        self.forced = pick([[], [], some_ids(generator, 4)])
        count = len(self.ids)
        self.session.start(
            self.ids,
            skd.IGNORE_STOPS | pick([0] * 8 + [skd.PREFILL_ONLY, skd.NO_REUSE]),
            forced=self.forced,
            max_tokens=pick([1, 2, 5, 30, 0]),
            shared_count=min(count, pick([0, 0, 20, 32, 45, count])),
            stable_count=min(count, pick([0, 32, 64, cut, count, generator.randint(1, count)])),
            disk_megabytes=1,
        )

    def act(self):
        session, chance = self.session, self.generator.random()
        if chance < 0.08:
            self.check()
            session.reset()
        elif chance < 0.14:
            self.check()
            session.close()
            self.session = Session(self.model)
        elif chance < 0.3 or not session.is_running:
            self.ask()
        elif chance < 0.4:
            session.cancel()
            session.step()
            assert not session.is_running
        for _ in range(self.generator.choice([0, 1, 2, 6, 12])):
            if self.session.is_running:
                self.session.step()


@pytest.mark.parametrize("cache_bytes", [0, 1], ids=["roomy", "tight"])
@pytest.mark.parametrize(("family", "kernels"), STATES)
def test_random_requests_give_the_logits_of_a_fresh_run(tmp_path, family, kernels, cache_bytes):
    folder, cached = tiny_bundle(family, kernels=kernels).folder, 0
    for seed in range(EFFORT):
        generator = random.Random(f"{family} {kernels} {cache_bytes} {seed}")
        said = [some_ids(generator, 100)]
        # The second finds the first one's prefixes on the disk.
        for _ in range(2):
            with (
                open_model(folder, cache_dir=tmp_path, cache_bytes=cache_bytes) as model,
                open_model(folder) as other,
            ):
                talkers = [Talker(model, Session(other), generator, said) for _ in range(3)]
                for _ in range(120):
                    generator.choice(talkers).act()
                for talker in talkers:
                    talker.check()
                    cached += talker.cached
    assert cached > 300
    assert 0 < sum(file.stat().st_size for file in tmp_path.glob("prefixes/*")) <= 2**20


@pytest.mark.parametrize(("family", "kernels"), STATES)
def test_a_reply_may_outgrow_its_room(family, kernels):
    case = checkpoints.reference(family)[0]
    with open_model(tiny_bundle(family, kernels=kernels).folder) as model:
        session = Session(model)
        session.start(case.prompt_ids, skd.IGNORE_STOPS, max_tokens=700)
        reserved = model.info.cache_bytes
        session.finish()
        assert model.info.cache_bytes > reserved
        assert session.tokens[: len(case.token_ids)] == case.token_ids
        whole = Session(model).run(case.prompt_ids + session.tokens[:-1], 1, ALONE)
        np.testing.assert_allclose(session.logits[-1], whole.logits[0], rtol=0, atol=TOLERANCE)


def test_a_reply_ends_when_the_context_is_full_and_a_longer_prompt_is_refused():
    with open_model(tiny_bundle().folder) as model:
        session, most = Session(model), model.info.max_positions
        session.run([7] * (most - 2), 0)
        assert (len(session.tokens), session.event.finish) == (3, skd.LENGTH)
        with pytest.raises(Refusal, match=f"{most + 1} tokens") as refusal:
            session.start([7] * (most + 1))
        assert refusal.value.status == skd.TOO_LONG


@pytest.mark.parametrize(
    ("family", "cached"), [("llama", 100), ("gemma3_text", 70), ("qwen3_5_text", 70)]
)
def test_an_edited_prompt_rewinds_as_far_as_its_state_allows(family, cached):
    ids = checkpoints.reference(family)[2].prompt_ids
    with open_model(tiny_bundle(family).folder) as model:
        first = Session(model).run(ids, 4, stable_count=70)
        assert Session(model).run(ids + first.tokens, 1).event.cached_count == len(ids) + 3
        assert first.run([*ids[:100], 3], 1).event.cached_count == cached


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_oldest_caches_make_room(family):
    folder, prompts = tiny_bundle(family).folder, [[10 + at] * 40 for at in range(5)]
    with open_model(folder) as model:
        Session(model).run(prompts[0], 1, stable_count=30)
        budget = 2 * model.info.cache_bytes
    with open_model(folder, cache_bytes=budget) as model:
        sessions = [Session(model) for _ in prompts]
        for session, ids in zip(sessions, prompts, strict=True):
            session.run(ids, 1, stable_count=30)
            assert model.info.cache_bytes <= budget
        assert sessions[3].run([*prompts[3], 5], 1).event.cached_count == 40
        assert sessions[2].run([*prompts[2], 5], 1).event.cached_count == 0

        # Requests that overlap may exceed it, but only while they run.
        for session, ids in zip(sessions, prompts, strict=True):
            session.start(ids, max_tokens=2)
        assert model.info.cache_bytes > budget
        for session in sessions:
            session.finish()
        assert model.info.cache_bytes <= budget


def test_a_prefix_on_the_disk_serves_only_its_own_model_and_only_if_whole(tmp_path):
    case = checkpoints.reference("gemma3_text")[2]
    folder = tiny_bundle("gemma3_text").folder

    def cached(path=folder, **options):
        with open_model(path, cache_dir=tmp_path, **options) as model:
            session = Session(model).run(case.prompt_ids, 8, shared_count=101)
        assert session.tokens == case.token_ids[:8]
        return session.event.cached_count

    assert [cached(), cached()] == [0, 101]
    [file] = tmp_path.glob("prefixes/*")
    whole = file.read_bytes()
    for damaged in [b"", whole[:-4], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]]:
        file.write_bytes(damaged)
        assert [cached(), cached()] == [0, 101]
    assert [cached(folder / MODULE), cached(folder / MODULE)] == [0, 0]
    assert [cached(folder / MODULE, cache_key=key) for key in "aab"] == [0, 101, 0]


def test_a_prefix_from_the_disk_does_not_inherit_the_mark_of_another_prompt(tmp_path):
    case = checkpoints.reference("gemma3_text")[2]
    with open_model(tiny_bundle("gemma3_text").folder, cache_dir=tmp_path) as model:
        session = Session(model).run([*case.prompt_ids[:140], 3, 3], 1, shared_count=141)
        session.run([9] * 140, 1, stable_count=135)
        session.run([*case.prompt_ids[:140], 3, 3, 3], 1, shared_count=141, stable_count=1)
        assert session.event.cached_count == 141
        assert session.run(case.prompt_ids, 8).tokens == case.token_ids[:8]
        assert session.event.cached_count == 0


@pytest.mark.parametrize("family", speech_checkpoints.FAMILIES)
def test_speech_gives_the_tokens_of_transformers(family):
    case = speech_checkpoints.reference(family)[0]
    with open_model(tiny_bundle(family).folder) as model:
        samples = speech_checkpoints.babble(case["samples"])
        session = Session(model).run(case["prompt_ids"], len(case["token_ids"]), samples=samples)
    assert session.tokens == case["token_ids"]


@pytest.mark.parametrize("cache_bytes", [0, 1], ids=["roomy", "tight"])
def test_audio_in_random_pieces_is_heard_as_it_is_whole(cache_bytes):
    folder, generator = tiny_bundle("moonshine_streaming").folder, random.Random(cache_bytes)
    pick = generator.choice
    with open_model(folder, cache_bytes=cache_bytes) as model, open_model(folder) as other:
        fresh, sessions = Session(other), [Session(model), Session(model)]
        sounds = dict.fromkeys(sessions, np.zeros(0, np.float32))
        for seed in range(60 * EFFORT):
            session = pick([sessions[0], *sessions])
            had = len(sounds[session])
            kept = pick([had] * 6 + [had // FRAME // 2 * FRAME, had // 3]) if had < 50_000 else 0
            count = pick([1, 2, 3, 7, 20, 70]) * FRAME - kept % FRAME + pick([0] * 6 + [1, 100])
            added = speech_checkpoints.babble(count, seed)[: pick([None] * 9 + [0 if kept else 9])]
            sounds[session] = np.concatenate([sounds[session][:kept], added])
            session.start([1], skd.IGNORE_STOPS, max_tokens=3, samples=added, kept_samples=kept)
            if generator.random() < 0.15:
                session.cancel()
            assert_as_alone(session.finish(), fresh, [1], samples=sounds[session])


def test_older_audio_is_not_taken_for_that_of_a_refused_request():
    old, new = (speech_checkpoints.babble(10 * FRAME, seed) for seed in (0, 1))
    with open_model(tiny_bundle("moonshine_streaming").folder) as model:
        session = Session(model).run([1], 1, samples=old)
        with pytest.raises(Refusal, match="holds the id"):
            session.start([9999], samples=new)
        with pytest.raises(Refusal, match="3200 samples are to be kept, and the session has 0"):
            session.start([1], samples=new, kept_samples=len(new))
