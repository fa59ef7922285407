"""The GPU's kernels for a decoder's single token."""

import numpy as np
import pytest

from support.cases import assert_close, build, f32, onnx_runtime
from support.decoders import HEAD, KINDS, KV_HEADS, PAIRS, decoder, feeds_for, first_caches
from support.interpreter import build_sources
from support.microsoft import Fused
from tempra.api.view import EngineView
from tempra.program.records import CAPACITY
from tempra.runtime.execution.shapes import Sizes

PAST, ROOM = 130, 136  # Attention splits this many keys between two blocks.


def launches(program, past):
    sizes = Sizes({"N": 1, "S": 1, "T": past, "L": past + 1, CAPACITY.name: 1000})
    steps = program.stages[0].steps
    return sizes, [(step, launch) for step in steps if (launch := sizes.launch(step))]


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


@pytest.mark.parametrize(
    ("kind", "precision"), [*((kind, "fp32") for kind in KINDS), ("Concat", "fp16")]
)
def test_one_token_matches_onnx_runtime(kind, precision, gpu):
    model, rng = decoder(kind), np.random.default_rng(0)
    shape = (1, KV_HEADS, ROOM if kind == "TensorScatter" else PAST, HEAD)
    caches = {name: rng.normal(size=shape).astype("f4") for name in PAIRS}
    feeds = feeds_for(kind, 1, PAST, 1, ROOM) | caches
    engine = build(model, gpu, precision=precision)
    assert_close(engine.run(feeds), onnx_runtime(model, feeds), is_rough=precision == "fp16")


def test_one_token_decodes_narrow_weights_as_a_prompt_does(gpu):
    engine = build(decoder("Concat"), gpu, precision="int4")
    caches = {name: np.ones((2, KV_HEADS, 3, HEAD), "f4") for name in PAIRS}
    both = feeds_for("Concat", 2, 3, 1) | caches
    first = engine.run({name: x[:1] for name, x in both.items()})
    assert_close(first, {name: x[:1] for name, x in engine.run(both).items()}, is_rough=True)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("precision", "size"), [("fp32", 1e-20), ("fp32", 1e30), ("fp16", 100)])
def test_codes_are_multiplied_exactly_by_operands_of_any_size(bits, precision, size, gpu):
    rng = np.random.default_rng(0)
    case = Fused(
        f"""h = ms.MatMulNBits<K=96, N=20, bits={bits}, block_size=32>(x, codes, scales)
        y = Identity(h); y1 = Concat<axis=0>(past, x)""",
        x=f32[1, 96].between(-size, size),
        past=f32["T", 96],
        codes=rng.integers(0, 256, (20, 3, 4 * bits), "u1"),
        scales=f32[60].between(0.001, 0.01).weight,
    )
    model = case.model()
    engine = build(model, gpu, precision=precision, state={"past": "y1"})
    kernels = EngineView(getattr(engine, "engine", engine)).program.code.steps
    assert "matvec" in [step.kind for step in kernels]
    feeds = case.feeds()
    assert_close(engine.run(feeds), onnx_runtime(model, feeds), is_rough=precision == "fp16")


def test_a_long_prompt_decodes_narrow_weights_once_and_a_token_takes_no_memory_for_that(gpu):
    model = decoder("Concat")
    engine = build(model, gpu, precision="int4")
    direct = build(model, gpu, precision="int4", skip_rewrites=["decode_for_many_rows"])
    feeds = feeds_for("Concat", 1, 0, 40) | first_caches("Concat", 1)
    assert_close(engine.run(feeds), direct.run(feeds), is_rough=True)

    def sizes_of_activations(engine, count):
        sizes = Sizes({"N": 1, "S": count, "T": 0, "L": count})
        stage = EngineView(getattr(engine, "engine", engine)).program.stages[0]
        return sum(sizes.bytes(x.buffer) for x in stage.placements)

    assert sizes_of_activations(engine, 40) > sizes_of_activations(direct, 40)
    assert sizes_of_activations(engine, 1) == sizes_of_activations(direct, 1)


def test_a_layer_is_five_launches_and_only_the_first_of_a_run_takes_lengths():
    program = EngineView(build_sources(decoder("Concat"), precision="fp16")).program
    (before, chosen), (after, _) = launches(program, 40), launches(program, 41)
    kinds = [step.kind for step, _ in chosen]
    assert kinds[-6:] == ["matvec", "attention", *["matvec"] * 4]  # The last is the head's.
    assert len(kinds) <= 8

    def numbers(sizes, launch):
        given = (x for x in launch.arguments if not hasattr(x, "role"))
        return [*map(sizes, (launch.blocks, *given))]

    changed = [numbers(before, x) != numbers(after, x) for _, x in chosen]
    assert changed == [True] + [False] * (len(chosen) - 1)
    assert not chosen[0][1].function.is_dependent_launch
