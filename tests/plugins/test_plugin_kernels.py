"""Plugins of Triton kernels: interpreted, compiled for sm_90, and on a GPU."""

import json
from unittest import mock

import numpy as np
import pytest
import sample_kernels
from plugin_models import assert_matches, build_in_fresh_process, check_in_fresh_process

import tempra
from support import interpreter
from support.cases import Case, build, f16, f32
from tempra import plugins
from tempra.backends.cuda import plugin_kernels
from tempra.plugins import launch

FLIPPED = "h = Neg(x); f = Flipped<gain=-1.5, shift=-3>(h); y = Abs(f)"
CASE = Case(
    FLIPPED, sizes=[{"S": 7, "T": 19}, {"S": 3, "T": 48}, {"S": 1, "T": 70}], x=f32["S", "T"]
)


def flipped(x):
    wide = x.astype(np.float32)
    return abs(1.5 * wide - wide.sum(1, keepdims=True) - 3).T.astype(x.dtype)


class Interpreted(interpreter.InterpretedEngine):
    """Runs a plugin's launches too, from the arguments that the program has for them."""

    def __init__(self, model):
        def source(bound, multiples, gpu):
            parts = [bound.kernel.__name__, bound.types, bound.constants, multiples]
            return json.dumps(parts).encode(), {"name": "plugin"}

        with mock.patch.object(plugin_kernels, "_compiled", source):
            super().__init__(model, optimization_level=0)

    def _execute(self, steps, sizes, memory):
        if all(step.kind != "plugin" for step in steps):
            super()._execute(steps, sizes, memory)
            return
        for call in sizes.launches(steps):
            name, types, arguments, multiples = self.sources[call.function.binary]
            arguments, self.multiples = dict(arguments), multiples
            varying = (x for x in types.items() if x[1] != "constexpr")
            for (parameter, kind), given in zip(varying, call.arguments, strict=True):
                arguments[parameter] = (
                    np.uint32(given).view(np.float32).item()
                    if kind == "fp32"
                    else interpreter._argument(given, kind, sizes, memory)
                )
            with interpreter._confined(list(memory.values())):
                getattr(sample_kernels, name)[sizes.shape((call.blocks, *call.layers))](**arguments)


def test_the_launches_are_right_under_the_interpreter():
    engine = Interpreted(CASE.model())
    for run in range(3):
        assert_matches(engine.run(CASE.feeds(run)), CASE, run, flipped)
        assert engine.multiples == ["columns"] * (CASE.sizes[run]["T"] % 16 == 0)
    assert engine.run({"x": np.zeros((0, 5), np.float32)})["y"].shape == (5, 0)
    with pytest.raises(tempra.Error, match=r"Flipped 'node1': a grid of \[1, 70000, 1\] exceeds"):
        engine.run({"x": np.zeros((70000, 1), np.float32)})


def test_kernels_are_compiled_into_the_engine(tmp_path):
    case = Case("Flipped<gain=2.0>(x)", x=f16["S", 64])
    build_in_fresh_process(tmp_path, case, sample_kernels.__file__, target="sm_90")
    (stored,) = tempra.api.loading.read_file(tmp_path / "model.engine").programs
    program = stored.decoded()
    functions = [step.launches[0].function for step in program.code.steps]
    assert [(x.name, x.threads) for x in functions] == [("row_sums", 64), ("flipped", 128)]
    assert all(program.code.binaries[x.binary].startswith(b"\x7fELF") for x in functions)
    assert b"tl.load" not in (tmp_path / "model.engine").read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "limits"), [(f32, {}), (f16, {"T": (0, 16, 128)})], ids=["f32", "f16"]
)
def test_a_fresh_process_needs_neither_the_plugin_nor_triton(x, limits, tmp_path):
    case = Case(FLIPPED, x=x["S", "T"], sizes=[*CASE.sizes, *CASE.sizes, {"S": 0, "T": 3}])
    build_in_fresh_process(tmp_path, case, sample_kernels.__file__, profiles=[limits])
    check_in_fresh_process(tmp_path, "cuda", case, flipped)


def test_a_kernel_cannot_be_built_for_the_cpu():
    with pytest.raises(tempra.Error, match="Flipped 'node1': its plugin works only on a GPU"):
        build(CASE.model(), "cpu")


def launching(*arguments, kernel=sample_kernels.row_sums, grid=1):
    def plugin(x):
        y = x.like()
        launch(kernel, grid, x, y, *(make(x) for make in arguments))
        return y

    return plugin


MISTAKES = {
    "an output that nothing writes": (lambda x: x.like(), "no kernel is given .* output 0"),
    "an input as an output": (lambda x: x, "or it is an input"),
    "no description": (lambda x: np.zeros(2), "described by a ndarray"),
    "an argument too few": (launching(), "missing a required argument: 'columns'"),
    "a constant that varies": (launching(lambda x: 1, lambda x: x.size), "block is a constexpr"),
    "a plain function": (launching(kernel=print), "@triton.jit"),
    "a grid of four sizes": (launching(grid=(1, 1, 1, 1)), "one to three sizes"),
    "the interpreter": (launching(lambda x: 1), "TRITON_INTERPRET"),
}


@pytest.mark.parametrize(("body", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_names_the_node(body, message):
    plugins.kernel("Body")(body)
    with pytest.raises(tempra.Error, match=f"Body 'node0': .*{message}"):
        interpreter.build_sources(Case("Body(x)", x=f32["S"]).model())
