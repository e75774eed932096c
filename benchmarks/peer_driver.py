"""Drives one peer with token ids, for peers.py. It runs in the peers' environment.

Each engine keeps its threads between calls: both ggml builds use OpenMP's pool.
"""

import ctypes
import json
import operator
import os
import pickle
import sys
import time
from functools import cache
from itertools import takewhile

import numpy as np

POSITIONS = 1280


class Ggml:
    """What llama.cpp and ik_llama.cpp share."""

    def feed(self, ids, past):
        batch = self.batch
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at], batch.logits[at] = token, past + at, at == len(ids) - 1
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        assert self.api.llama_decode(self.context, batch) == 0
        logits = self.api.llama_get_logits_ith(self.context, len(ids) - 1)
        return np.ctypeslib.as_array(logits, [self.vocab_size])

    def open(self, model, options, threads):
        api = self.api
        options.n_ctx = options.n_batch = POSITIONS
        options.n_threads = options.n_threads_batch = threads
        self.context, self.batch = (
            api.llama_init_from_model(model, options),
            api.llama_batch_init(POSITIONS, 0, 1),
        )
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))


class Llama(Ggml):
    def __init__(self, path, threads, flash=False, repack=True):
        import llama_cpp as api

        self.api, options = api, api.llama_context_default_params()
        options.flash_attn_type, options.swa_full = int(flash), False
        self.open(self._model(api, path, repack), options, threads)

    @staticmethod
    @cache
    def _model(api, path, repack):
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.use_extra_bufts = repack
        return api.llama_model_load_from_file(path.encode(), options)

    def rewind(self, length):
        """Returns how many positions are kept, which for recurrent state is none."""
        memory = self.api.llama_get_memory(self.context)
        if self.api.llama_memory_seq_rm(memory, 0, length, -1):
            return length
        self.api.llama_memory_clear(memory, True)
        return 0


class IkLlama(Ggml):
    def __init__(self, path, threads, flash=True, repack=False):
        from ik_llama_cpp import _ctypes_api as api

        self.api, options = api, api.llama_context_default_params()
        options.flash_attn = flash
        self.open(self._model(api, path, repack), options, threads)

    @staticmethod
    @cache
    def _model(api, path, repack):
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.repack_tensors, options.use_mmap, options.n_gpu_layers = repack, not repack, 0
        return api.llama_model_load_from_file(path.encode(), options)

    def rewind(self, length):
        self.api._lib.llama_kv_cache_seq_rm(ctypes.c_void_p(self.context), 0, length, -1)
        return length


class Onnx:
    def __init__(self, path, threads):
        import onnxruntime_genai as api

        model = self._model(api, path, threads)
        options = api.GeneratorParams(model)
        options.set_search_options(max_length=POSITIONS)
        self.generator = api.Generator(model, options)

    @staticmethod
    @cache
    def _model(api, path, threads):
        config = api.Config(path)
        session = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": session}}))
        return api.Model(config)

    def feed(self, ids, past):
        self.generator.append_tokens(np.array(ids, np.int32))
        return self.generator.get_logits().ravel()

    def rewind(self, length):
        if length < self.generator.token_count():
            self.generator.rewind_to(length)
        return length


ENGINES = {"llama.cpp": Llama, "ik_llama.cpp": IkLlama, "ONNX Runtime GenAI": Onnx}


@cache
def engine(label, **settings):
    """Returns an engine and the ids in its cache. Each label has its own."""
    return ENGINES[sys.argv[1]](sys.argv[2], **settings), []


def timed(label, ids, steps, **settings):
    """Returns the seconds of a decode step or, without steps, of computing the whole prompt."""
    running, held = engine(label, **settings)
    kept = sum(takewhile(bool, map(operator.eq, held, ids[:-1]))) if steps else 0
    kept = running.rewind(kept)
    held[:], start = ids, time.perf_counter()
    token = int(running.feed(ids[kept:], kept).argmax())
    first = time.perf_counter()
    for past in range(len(ids), len(ids) + steps):
        token = int(running.feed([token], past).argmax())
    return (time.perf_counter() - first) / steps if steps else first - start


def logits(ids):
    """Returns the logits after each id, decoded one at a time."""
    running, _ = engine("logits", threads=os.cpu_count())
    running.rewind(0)
    return np.stack([running.feed([token], past).copy() for past, token in enumerate(ids)])


def main():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The libraries print.
    while True:
        name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump({"timed": timed, "logits": logits}[name](**arguments), answers)
        answers.flush()


if __name__ == "__main__":
    main()
