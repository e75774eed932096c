"""Compile exported StableHLO as a stranger would, with IREE's plain flags, and check it in JAX."""

import json

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import stablehlo
from safetensors import safe_open

from skdeploy.boards.compile import run_compiler
from skdeploy.boards.flags import compiler_flags
from skdeploy.boards.profile import load_profile


def compile_stablehlo(text, target, vmfb):
    # The input is still verified. Doing so again after each pass takes a quarter of the time.
    flags = ["--iree-input-type=stablehlo", "--verify=false", *compiler_flags(load_profile(target))]
    run_compiler(text, flags, vmfb)
    return vmfb


def parse_with_jaxlib(text):
    """The verified module. Only StableHLO and `func` are registered, and no CHLO."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.append_dialect_registry(registry)
    stablehlo.register_dialect(context)
    module = ir.Module.parse(text, context)
    assert module.operation.verify()
    return module


def operation_names(module):
    names = []

    def visit(operation):
        names.append(operation.name)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return names


def without_composites(module):
    """The module after StableHLO's own pass has turned each composite into a call."""
    stablehlo.register_stablehlo_passes()
    pipeline = "builtin.module(func.func(stablehlo-legalize-composite-to-call))"
    passmanager.PassManager.parse(pipeline, module.context).run(module.operation)
    assert module.operation.verify()
    assert "stablehlo.composite" not in operation_names(module)
    return module


def interpret(module, *arrays):
    """`main`'s results, from StableHLO's reference interpreter."""
    without_composites(module)
    with module.context, ir.Location.unknown():
        inputs = [ir.DenseElementsAttr.get(array) for array in arrays]
        return [np.array(ir.DenseElementsAttr(x)) for x in stablehlo.eval_module(module, inputs)]


class LoadedExport:
    """An export on this CPU, called only by what its description says."""

    def __init__(self, exported, folder):
        from iree import runtime

        vmfb = compile_stablehlo(exported.module.read_text(), "host", folder / "export.vmfb")
        self._module = runtime.load_vm_flatbuffer_file(str(vmfb), driver="local-sync")
        self.entries = json.loads(exported.description.read_text())["entries"]
        self._weights = {}
        if exported.weights:
            device = self._module._context.config.device
            with safe_open(exported.weights, "numpy") as file:
                names = file.keys()
                self._weights = {
                    n: runtime.asdevicearray(device, file.get_tensor(n)) for n in names
                }

    def call(self, entry, inputs):
        """Named results from named inputs."""
        described = self.entries[entry]
        arguments = [inputs[each["name"]] for each in described["inputs"]]
        arguments += [self._weights[each["name"]] for each in described["weights"]]
        results = self._module[entry](*arguments)
        results = results if isinstance(results, tuple | list) else [results]
        pairs = zip(described["outputs"], results, strict=True)
        return {each["name"]: np.array(result.to_host()) for each, result in pairs}

    def decode(self, prompt_ids, later_ids):
        """A language model's logits after the prompt, and after each later id."""
        results = self.call("prefill", {"tokens": np.array(prompt_ids, np.int32)})
        logits = [results["logits"]]
        for token in later_ids:
            past = {name.replace("present", "past"): value for name, value in results.items()}
            results = self.call("with_past", past | {"tokens": np.array([token], np.int32)})
            logits.append(results["logits"])
        return np.concatenate(logits)
