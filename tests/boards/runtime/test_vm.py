"""Our interpreter against IREE's, opcode by opcode, on modules written in the VM's own dialect."""

import itertools
from pathlib import Path

import pytest

from skdeploy.boards.compile import run_compiler
from tests.boards.runtime.programs import OURS, refusal, run

BINARY = ["add", "sub", "mul", "and", "or", "xor"]
SIGNED = ["div", "rem", "min", "max"]
FLOAT_UNARY = [
    "abs",
    "neg",
    "ceil",
    "floor",
    "round",
    "cos",
    "sin",
    "exp",
    "expm1",
    "log",
    "log1p",
    "rsqrt",
    "sqrt",
    "tanh",
    "erf",
]
FLOAT_BINARY = ["add", "sub", "mul", "div", "rem", "min", "max", "pow"]


def integer_ops(t, a, b, c):
    """Each operation's text, and the type of its result."""
    names = [f"{name}.{t}" for name in BINARY] + [f"{n}.{t}.{s}" for n in SIGNED for s in "su"]
    yield from ((f"{name} {a}, {b} : {t}", t) for name in names)
    yield from ((f"{name}.{t} {a} : {t}", t) for name in ("not", "abs", "ctlz"))
    yield from (
        (f"{name} {a}, %shift : {t}", t) for name in (f"shl.{t}", f"shr.{t}.s", f"shr.{t}.u")
    )
    tests = [f"eq.{t}", f"ne.{t}", *(f"{n}.{t}.{s}" for n in ("lt", "gte") for s in "su")]
    yield from ((f"cmp.{name} {a}, {b} : {t}", "i32") for name in tests)
    yield f"cmp.nz.{t} {a} : {t}", "i32"
    yield f"fma.{t} {a}, {b}, {c} : {t}", t
    yield f"select.{t} %shift, {a}, {b} : {t}", t
    yield from ((f"cast.{sign}{t}.f32 {a} : {t} -> f32", "f32") for sign in "su")


def conversions():
    for narrow in ("i8", "i16"):
        yield f"trunc.i32.{narrow} %a : i32 -> i32", "i32"
        yield from ((f"ext.{narrow}.i32.{sign} %a : i32 -> i32", "i32") for sign in "su")
    yield "trunc.i64.i32 %A : i64 -> i32", "i32"
    yield from ((f"ext.i32.i64.{sign} %a : i32 -> i64", "i64") for sign in "su")


def float_ops():
    yield from ((f"{name}.f32 %x : f32", "f32") for name in FLOAT_UNARY)
    yield from ((f"{name}.f32 %x, %y : f32", "f32") for name in FLOAT_BINARY)
    yield "round.f32.even %x : f32", "f32"
    yield "fma.f32 %x, %y, %x : f32", "f32"
    for name, order in itertools.product(("eq", "ne", "lt", "lte"), "ou"):
        # IREE's runtime wrongly makes the ordered "not equal" true of a NaN. We never emit it.
        if (name, order) != ("ne", "o"):
            yield f"cmp.{name}.f32.{order} %x, %y : f32", "i32"
    yield "cmp.nan.f32 %x : f32", "i32"
    yield "bitcast.f32.i32 %x : f32 -> i32", "i32"


def roundings():
    yield "cast.f32.si32 %x : f32 -> i32", "i32"
    yield "cast.f32.ui32 %y : f32 -> i32", "i32"
    yield "cast.f32.si64 %x : f32 -> i64", "i64"


FUNCTIONS = {
    "words": ("%a: i32, %b: i32, %shift: i32", [*integer_ops("i32", "%a", "%b", "%a")]),
    "longs": ("%A: i64, %B: i64, %shift: i32", [*integer_ops("i64", "%A", "%B", "%A")]),
    "conversions": ("%a: i32, %A: i64", [*conversions()]),
    "floats": ("%x: f32, %y: f32", [*float_ops()]),
    "roundings": ("%x: f32, %y: f32", [*roundings()]),
}
WORDS = [(0, 1, 0), (7, 7, 1), (-7, 2, 31), (2**31 - 1, -3, 5), (-(2**31), 40000, 33), (-1, -1, 9)]
LONGS = [*WORDS, (2**63 - 1, 2**32, 63), (-(2**63), 3, 32), (-(2**40) - 5, -(2**33), 65)]
INPUTS = {
    "words": WORDS,
    "longs": LONGS,
    "conversions": [(127, 5), (-129, -(2**40) - 1), (0x18080, 2**32 + 2**31)],
    "floats": [(2.5, 2.5), (0.3, 7), (-3.5, 2), (0, -1), ("nan", 1), (1, "nan"), ("inf", 1e30)],
    "roundings": [(2.5, 3.5), (-2.7, 0.4), (-1e9, 3e9)],
}
CONTROL = ["globals", "references", "buffers", "switches", "swaps", "factorial"]


def function_text(name, parameters, operations):
    types = ", ".join(result for _, result in operations)
    results = [f"%r{n}" for n in range(len(operations))]
    return "\n".join(
        [
            f"vm.export @{name}",
            f"vm.func private @{name}({parameters}) -> ({types}) {{",
            *(f"{r} = vm.{text}" for r, (text, _) in zip(results, operations, strict=True)),
            f"vm.return {', '.join(results)} : {types}\n}}",
        ]
    )


def assemble(body, path):
    run_compiler(body, ["--compile-mode=vm", "--output-format=vm-bytecode"], path)
    return path


def module_of(*parts):
    return "\n".join(["vm.module @module {", *parts, "}"])


@pytest.fixture(scope="module")
def arithmetic(tmp_path_factory):
    text = module_of(*(function_text(name, *rest) for name, rest in FUNCTIONS.items()))
    return assemble(text, tmp_path_factory.mktemp("vm") / "arithmetic.vmfb")


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    text = Path(__file__).with_name("control.mlir").read_text()
    return assemble(text, tmp_path_factory.mktemp("vm") / "control.vmfb")


def printed(runner, module, function, inputs):
    done = run(runner, module, function, *(f"--input={value}" for value in inputs))
    assert (done.returncode, done.stderr) == (0, "")
    # The sign of a NaN is the CPU's choice.
    return done.stdout.replace("-nan", "nan").splitlines()


@pytest.mark.parametrize("runner", OURS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_arithmetic_equals_irees(arithmetic, function, runner):
    labels = ["heading", *(text for text, _ in FUNCTIONS[function][1])]
    for inputs in INPUTS[function]:
        ours, theirs = (
            dict(zip(labels, printed(each, arithmetic, function, inputs), strict=True))
            for each in (runner, "iree")
        )
        assert ours == theirs, inputs


@pytest.mark.parametrize("runner", OURS)
@pytest.mark.parametrize("function", CONTROL)
def test_references_and_control_equal_irees(control, function, runner):
    for n in (0, 1, 2, 19):
        assert printed(runner, control, function, [n]) == printed("iree", control, function, [n])


def test_what_would_trap_is_a_message(arithmetic, control):
    def fault(module, function, *inputs):
        return refusal("address", module, function, *(f"--input={value}" for value in inputs))

    assert "divided an integer by zero" in fault(arithmetic, "words", 1, 0, 0)
    assert "nest more than 256 deep" in fault(control, "factorial", 100_000)
    assert "the module failed: as asked" in fault(control, "refuse", 1)
    assert "out of memory" in fault(control, "globals", -1)
    assert f"result[6]: i64={-(2**63)}" in printed(
        "address", arithmetic, "longs", [-(2**63), -1, 0]
    )


@pytest.mark.parametrize(
    ("name", "hal_version", "message"),
    [
        (None, 7, "uses VM opcode 0x12, which this runner lacks"),
        ("hal.channel.create", 7, "imports hal.channel.create, which this runner lacks"),
        (
            "hal.devices.count",
            7,
            "signature mismatch: the module imports hal.devices.count as 0i_r",
        ),
        ("hal.devices.get", 99, "'hal' version mismatch: the module needs 99"),
    ],
    ids=["opcode", "import", "signature", "hal-version"],
)
def test_what_it_lacks_is_named(tmp_path, name, hal_version, message):
    result, version = "!vm.list<i32>", f"attributes {{minimum_version = {hal_version} : i32}}"
    imported = f"vm.import private @{name}(%n: i32) -> {result} {version}" if name else ""
    operation = f"call @{name}(%n)" if name else "list.alloc %n"
    function = function_text("main", "%n: i32", [(f"{operation} : (i32) -> {result}", result)])
    module = assemble(module_of(imported, function), tmp_path / "module.vmfb")
    assert message in refusal("address", module, "main", "--input=1")
