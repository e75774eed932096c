"""Cases for any KernelSet: each runs a kernel and compares it with its decomposition in NumPy.

A case has two entries: `many` takes any number of tokens, and `one` exactly one.
"""

import subprocess
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skdeploy.boards.compile import MODULE_FILE, compile_graphs
from skdeploy.boards.kernels.interface import Attention, Norm, Projection, SelfAttention
from skdeploy.export import ops
from skdeploy.export.evaluation import evaluate
from skdeploy.export.graph import trace
from skdeploy.export.language import AttentionSpec, GrowingCache, HeadNorm
from skdeploy.export.quantize import WeightPlan
from skdeploy.export.quantize.shortlist import GROUP, round_to_2_bits
from skdeploy.export.shapes import Dim, DType, TensorType
from skdeploy.export.tensor import weight
from tests.support.bundles import shared_file

ENTRIES = {"many": Dim("tokens"), "one": 1}
ACTIVATIONS = {
    None: lambda x: x,
    "silu": ops.silu,
    "gelu": ops.gelu,
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
}


def compile_cases(cases, make_kernels, profile, folder):
    """One module for all the cases. `make_kernels(profile, plan)` gives the KernelSet."""
    graphs = {
        f"{case.name}_{entry}": case.graph(make_kernels(profile, case.plan), tokens)
        for case in cases
        for entry, tokens in ENTRIES.items()
    }
    return compile_graphs(graphs, WeightPlan("f32"), profile, folder, kernels=False).module


def shared_module(cases, make_kernels, profile):
    """The same, compiled once for all of xdist's workers."""

    def make(folder):
        folder.mkdir()
        compile_cases(cases, make_kernels, profile, folder)

    return shared_file(f"kernels-{profile.name}", make) / MODULE_FILE


def caller(command, case, folder, environment=None):
    """`call(entry, *arrays)`, through a runner's command that names the module and the device."""

    def call(entry, *arrays):
        flags = [f"--function={case.name}_{entry}"]
        for n, array in enumerate(arrays):
            np.save(folder / f"in{n}.npy", array)
            flags.append(f"--input=@{folder}/in{n}.npy")
        outputs = [folder / f"out{n}.npy" for n in range(case.results)]
        flags += [f"--output=@{path}" for path in outputs]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return [np.load(path) for path in outputs]

    return call


def reference(function, *arrays):
    types = [TensorType(array.shape, DType.of(array.dtype)) for array in arrays]
    return evaluate(trace(function, *types), *arrays)[0]


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@dataclass(frozen=True)
class Case:
    """`check(call, exact)`: with `exact`, `one` must give the very bits that `many` gives."""

    name: str
    format: str
    results = 1

    @property
    def plan(self):
        return WeightPlan(self.format)

    @property
    def is_quantised(self):
        return self.plan.is_quantised

    def random(self, label, *shape):
        seed = zlib.crc32(f"{self.name} {label}".encode())
        return np.random.default_rng(seed).standard_normal(shape, np.float32)

    def vector(self, label, size, mean=0):
        return weight(f"{self.name}.{label}", mean + 0.3 * self.random(label, size))

    def matrix(self, label, rows, columns):
        return weight(f"{self.name}.{label}", self.random(label, rows, columns) / columns**0.5)

    def stored(self, matrix):
        """What is left of a matrix in this case's format."""
        plan, parameter = self.plan, matrix.parameter
        if plan.is_quantised:
            return ops.constant(plan.blocks(parameter).dequantize(parameter.shape[1]))
        return ops.constant(plan.floats(parameter).astype(np.float32))

    def make_norm(self, kind, width):
        bias = self.vector("norm_bias", width) if kind == "layer" else None
        return kind and Norm(kind, self.vector("norm_weight", width, 1), bias, 1e-5)

    def check_rows(self, call, exact, tolerance, *arrays):
        [many] = call("many", *arrays)
        [one] = call("one", *(array[-1:] for array in arrays))
        expected = reference(self.plain, *arrays)
        assert_close(many, expected, tolerance)
        assert_close(one, expected[-1:], tolerance)
        if exact:
            np.testing.assert_array_equal(one, many[-1:])


def normed(x, norm):
    if norm is None:
        return x
    if norm.kind == "rms":
        return ops.rms_norm(x, norm.weight, norm.eps)
    return ops.layer_norm(x, norm.weight, norm.bias, norm.eps)


@dataclass(frozen=True)
class ProjectCase(Case):
    rows: tuple
    columns: int
    tokens: int
    norm: str | None = None
    activation: str | None = None
    gated: bool = False
    bias: bool = False
    residual: bool = False

    @cached_property
    def parts(self):
        matrices = [self.matrix(n, rows, self.columns) for n, rows in enumerate(self.rows)]
        bias = self.vector("bias", sum(self.rows)) if self.bias else None
        return matrices, self.make_norm(self.norm, self.columns), bias

    @property
    def widths(self):
        return [self.columns] + [self.rows[0] if self.gated else sum(self.rows)] * self.residual

    def graph(self, kernels, tokens):
        matrices, norm, bias = self.parts
        stack = tuple(matrix.parameter for matrix in matrices)
        return trace(
            lambda x, residual=None: kernels.project(
                Projection(x, stack, norm, bias, self.activation, self.gated, residual)
            ),
            *(TensorType([tokens, width]) for width in self.widths),
        )

    def plain(self, x, residual=0):
        matrices, norm, bias = self.parts
        y = ops.linear(normed(x, norm), ops.concatenate([*map(self.stored, matrices)]), bias)
        activate, half = ACTIVATIONS[self.activation], self.rows[0]
        return (activate(y[:, :half]) * y[:, half:] if self.gated else activate(y)) + residual

    def check(self, call, exact):
        arrays = [self.random(f"x{n}", self.tokens, width) for n, width in enumerate(self.widths)]
        if not self.norm:
            arrays[0][0] = 0
        # Quantised products may round the activations to 8 bits.
        self.check_rows(call, exact, 2e-2 if self.is_quantised else 1e-5, *arrays)
        arrays[0][-2:, -1] = np.inf, np.nan
        [y] = call("many", *arrays)
        assert np.isfinite(y[:-2]).all()
        assert not np.isfinite(y[-1]).any()
        assert not np.isfinite(y[-2]).all()


@dataclass(frozen=True)
class ExtremeProjectCase(ProjectCase):
    """Every weight and activation has the largest code, so narrow sums would overflow."""

    def matrix(self, label, rows, columns):
        signs = np.sign(self.random(label, rows, 1)) * np.ones(columns, np.float32)
        signs[::2, 1::32] *= -1.15  # Makes the rest of a q4 block its highest code.
        return weight(f"{self.name}.{label}", signs)

    def check(self, call, exact):
        x = np.float32([[1], [-3e30], [1e-20], [-1]]) * np.ones(self.columns, np.float32)
        [y], expected = call("many", x), reference(self.plain, x)
        np.testing.assert_allclose(y, expected, rtol=1e-4)


class MixedProjectCase(ProjectCase):
    @property
    def plan(self):
        return WeightPlan(self.format, formats={f"{self.name}.2": "q6"})


class CoarseProjectCase(ProjectCase):
    @cached_property
    def plan(self):
        matrix = self.parts[0][0].parameter
        blocks = {matrix.name: round_to_2_bits(matrix.read())}
        return WeightPlan(self.format, formats={matrix.name: "q2"}, calibrated=blocks)


@dataclass(frozen=True)
class EmbedCase(Case):
    rows: int
    columns: int

    def graph(self, kernels, tokens):
        table = self.matrix("table", self.rows, self.columns).parameter
        return trace(lambda ids: kernels.embed(ids, table), TensorType([tokens], DType.I32))

    def plain(self, ids):
        return ops.embed(ids, self.stored(self.matrix("table", self.rows, self.columns)))

    def check(self, call, exact):
        self.check_rows(call, exact, 0, np.arange(self.rows, dtype=np.int32)[::-1].copy())


@dataclass(frozen=True)
class NormCase(Case):
    kind: str
    width: int

    def graph(self, kernels, tokens):
        norm, rows = self.make_norm(self.kind, self.width), TensorType([tokens, self.width])
        return trace(lambda x, residual: kernels.norm(x, norm, residual), rows, rows)

    def plain(self, x, residual):
        return residual + normed(x, self.make_norm(self.kind, self.width))

    def check(self, call, exact):
        x, residual = (self.random(label, 11, self.width) for label in "xr")
        self.check_rows(call, exact, 1e-5, 1e5 * (x + 3), residual)


@dataclass(frozen=True)
class GreedyCase(Case):
    width: int

    def graph(self, kernels, tokens):
        return trace(kernels.greedy, TensorType([tokens, self.width]))

    def check(self, call, exact):
        last, logits = self.width - 1, self.random("logits", 5, self.width) - 10
        cases = {}, {last: 9}, {last // 2: 9, last: 9, 1: 9}, {last: np.nan}, {0: -np.inf}
        for row, changes in zip(logits, cases, strict=True):
            row[list(changes)] = list(changes.values())
            assert call("one", row[None])[0] == reference(ops.greedy, row[None])
        assert call("many", logits)[0].tolist() == reference(ops.greedy, logits).tolist()


@dataclass(frozen=True)
class AttentionCase(Case):
    spec: AttentionSpec
    queries: int
    keys: int
    causal: bool = False
    right_context: int = 0

    @property
    def widths(self):
        return [
            heads * self.spec.head_dim for heads in (self.spec.heads, *[self.spec.kv_heads] * 2)
        ]

    @property
    def options(self):
        spec = self.spec
        rules = {"causal": self.causal, "window": spec.window, "right_context": self.right_context}
        return {"head_dim": spec.head_dim, "scale": spec.resolved_scale, **rules}

    def graph(self, kernels, tokens):
        shapes = zip([tokens, Dim("keys"), Dim("keys")], self.widths, strict=True)
        return trace(
            lambda *qkv: kernels.attention(Attention(*qkv, **self.options)),
            *map(TensorType, shapes),
        )

    def check(self, call, exact):
        shapes = zip("qkv", [self.queries, self.keys, self.keys], self.widths, strict=True)
        q, k, v = (2 * self.random(*shape) for shape in shapes)
        expected = reference(lambda *qkv: ops.attention(*qkv, **self.options), q, k, v)
        assert_close(call("many", q, k, v)[0], expected, 2e-5)
        assert_close(call("one", q[-1:], k, v)[0], expected[-1:], 2e-5)


@dataclass(frozen=True)
class SelfAttentionCase(Case):
    spec: AttentionSpec
    chunks: tuple
    pairs: int = 0
    interleaved: bool = False
    head_norms: bool = False
    value_size: float = 1
    results = 2

    @property
    def width(self):
        return (self.spec.heads + 2 * self.spec.kv_heads) * self.spec.head_dim

    @property
    def tolerance(self):
        return 3e-3 if self.is_quantised else 2e-5

    def extras(self, cos, sin):
        norms = [HeadNorm(self.vector(label, self.spec.head_dim, 1), 1e-6) for label in "qk"]
        q_norm, k_norm = norms if self.head_norms else (None, None)
        rotation = ops.Rotation(cos, sin, self.interleaved) if self.pairs else None
        return {"rotation": rotation, "q_norm": q_norm, "k_norm": k_norm}

    def graph(self, kernels, tokens):
        layout = kernels.cache_layout(self.spec)
        rows = layout.fixed_rows or -(-sum(self.chunks) // layout.positions_per_row)
        self.__dict__["cache_shape"] = rows, layout.row_words

        def step(qkv, cos, sin, cache, past_and_one):
            past = past_and_one.shape[0] - 1
            op = SelfAttention(self.spec, qkv, cache, past, **self.extras(cos, sin))
            return kernels.self_attention(op)

        angles = [tokens, self.pairs or 1]
        shapes = [tokens, self.width], angles, angles, self.cache_shape, [Dim("past")]
        return trace(step, *map(TensorType, shapes))

    def plain(self, qkv, cos, sin):
        spec = self.spec
        k, v = spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim
        cache = GrowingCache([spec], qkv.shape[0])
        return cache.attend(0, qkv[:, :k], qkv[:, k:v], qkv[:, v:], **self.extras(cos, sin))

    def run(self, call, chunks, arrays):
        # All ones is NaN as f32 and as f16.
        cache, past, rows = np.full(self.cache_shape, -1, np.int32).view(np.float32), 0, []
        for count in chunks:
            inputs = [array[past : past + count] for array in arrays]
            entry = "one" if count == 1 else "many"
            y, cache = call(entry, *inputs, cache, np.zeros(past + 1, np.float32))
            rows.append(y)
            past += count
        return np.concatenate(rows)

    def check(self, call, exact):
        qkv = 1.5 * self.random("qkv", sum(self.chunks), self.width)
        qkv[:, -self.spec.kv_heads * self.spec.head_dim :] *= self.value_size
        angles = 3 * self.random("angles", len(qkv), self.pairs or 1)
        arrays = qkv, np.cos(angles), np.sin(angles)
        y = self.run(call, self.chunks, arrays)
        assert_close(y, reference(self.plain, *arrays), self.tolerance)
        if exact:
            np.testing.assert_array_equal(y, self.run(call, self.chunks[::-1], arrays))
        qkv[0, self.spec.heads * self.spec.head_dim] = np.nan
        assert np.isnan(self.run(call, [2], arrays)[:, 0]).all()


class NarrowCacheCase(SelfAttentionCase):
    tolerance = 3e-2

    @property
    def plan(self):
        return WeightPlan(self.format, has_narrow_cache=True)


@dataclass(frozen=True)
class ShortlistCase(Case):
    """The estimates are noise with many ties, so the choice tells which groups were scored."""

    rows: int
    columns: int
    groups: int
    results = 2

    def graph(self, kernels, tokens):
        table = self.matrix("table", self.rows, self.columns).parameter

        def choose(x, estimates):
            chosen = kernels.greedy_among(x, table, estimates, self.groups)
            return [chosen, kernels.project(Projection(x, (table,)))]

        return trace(choose, TensorType([tokens, self.columns]), TensorType([tokens, self.rows]))

    def check(self, call, exact):
        x = self.random("x", 40, self.columns)
        estimates = np.round(2 * self.random("estimates", 40, self.rows)) - 4.5
        estimates[::2, -1], estimates[1] = 9, -1
        x[-2, 3] = np.nan
        best = np.maximum.reduceat(estimates, range(0, self.rows, GROUP), axis=1)
        ranks = np.argsort(np.argsort(-best, kind="stable"))
        is_listed = np.repeat(ranks < self.groups, GROUP, axis=1)[:, : self.rows]
        chosen, logits = call("many", x, estimates)
        expected = np.where(is_listed, logits, -np.inf).argmax(1)
        expected[-2] = -1
        assert chosen.tolist() == expected.tolist()
        assert call("one", x[-1:], estimates[-1:])[0].tolist() == [expected[-1]]


CASES = [
    ProjectCase("q8_qkv", "q8", (72, 24, 24), 96, 70, norm="rms", bias=True),
    ProjectCase("q8_gated", "q8", (77, 77), 44, 5, "rms", "silu", gated=True, bias=True),
    ProjectCase("q4_residual", "q4", (211,), 75, 7, residual=True),
    ProjectCase("f32_gelu", "f32", (37,), 70, 6, "layer", "gelu", bias=True, residual=True),
    ProjectCase("bf16_gated", "bf16", (20, 20), 33, 3, activation="gelu_tanh", gated=True),
    ProjectCase("f16_tiny", "f16", (3,), 5, 9),
    ExtremeProjectCase("q8_extreme", "q8", (16,), 64, 4),
    ProjectCase("q6_gated", "q6", (45, 45), 75, 7, "rms", "silu", gated=True),
    MixedProjectCase("mixed", "q4", (20, 7, 19), 40, 5, "rms", bias=True, residual=True),
    CoarseProjectCase("q2_residual", "q4", (45,), 75, 5, residual=True),
    ExtremeProjectCase("q6_extreme", "q6", (16,), 64, 4),
    ExtremeProjectCase("q4_extreme", "q4", (16,), 64, 4),
    *(
        EmbedCase(f"embed_{format}", format, 37, 45)
        for format in ("q8", "q6", "q4", "bf16", "f16", "f32")
    ),
    NormCase("rms_norm", "f32", "rms", 44),
    NormCase("layer_norm", "f32", "layer", 7),
    ShortlistCase("shortlist", "q6", 2309, 40, 11),
    GreedyCase("greedy", "f32", 371),
    GreedyCase("greedy_tiny", "f32", 3),
    AttentionCase("encoder", "f32", AttentionSpec(2, 2, 64), 29, 261),
    AttentionCase("lookahead", "f32", AttentionSpec(4, 2, 20, 16), 135, 150, right_context=3),
    AttentionCase("causal", "f32", AttentionSpec(1, 1, 8), 9, 6, causal=True),
    SelfAttentionCase("gqa", "q8", AttentionSpec(9, 3, 64), (1, 63, 64, 1, 9, 1), pairs=32),
    SelfAttentionCase(
        "ring",
        "q8",
        AttentionSpec(4, 1, 24, 33, 0.1),
        (31, 64, 1, 64, 64, 1),
        pairs=12,
        head_norms=True,
        value_size=1e6,
    ),
    SelfAttentionCase(
        "partial", "f32", AttentionSpec(2, 2, 13), (1, 40, 1), pairs=5, interleaved=True
    ),
]
