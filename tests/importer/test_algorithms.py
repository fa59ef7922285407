"""Operators whose obvious formula would be quadratic. Their results, and the work they take."""

import numpy as np
import pytest

from support.cases import Case, assert_close, build, f16, f32, i64
from support.interpreter import build_sources
from tempra.api.view import EngineView
from tempra.builder import pipeline
from tempra.graph import primitives as p
from tempra.importer.source import read_source
from tempra.runtime.execution.shapes import Sizes
from tempra.symbolic import dims


def work(case):
    """Elements that the reductions and products of a model with fixed sizes read."""
    durable = pipeline.durable_half(read_source(case.model(symbolic=False)), "fp32", None, 0)
    (graph,) = pipeline.optimized_model(durable).stages

    def of(value):
        match value.op:
            case p.Pool(windows=windows):
                return value.size * dims.product(window.size for window in windows)
            case p.MatMul():
                return value.size * value.inputs[0].shape[-1]
            case p.Reduce():
                return value.inputs[0].size
        return 0

    return sum(map(of, graph))


def as_pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fourier_transform_of_free_length(backend):
    """The lengths take the short way, the split by factors, and the convolution."""
    engine = build(Case("DFT<onesided=1>(x)", x=f32[2, "T", 1]).model(), backend)
    for length in [1, 7, 512, 513, 1024, 3072, 4099, 2**18, 200_003]:
        x = np.random.default_rng(length).normal(size=(2, length, 1)).astype(np.float32)
        found = engine.run({"x": x})
        assert_close(found, {"y": as_pairs(np.fft.rfft(x[..., 0].astype(float)))})
        assert not found["y"][:, 0, 1].any()


def test_the_index_limit_of_one_branch_does_not_bind_the_others():
    """On a GPU, the short way's table of T by T factors outgrows 32 bits. Long inputs skip it."""
    model = Case("DFT<onesided=1>(x)", x=f32[2, "T", 1]).model()
    stages = EngineView(build_sources(model, optimization_level=0)).program.stages
    sizes = Sizes({"T": 2**18})
    accepts = [all(sizes(guard.holds) for guard in stage.guards) for stage in stages]
    assert accepts == [False, True, True, True]


@pytest.mark.parametrize("length", [4099, 3 * 2053, 40_000])
def test_a_long_fourier_transform_of_fixed_length(length):
    case = Case("DFT<inverse=1>(x, n)", x=f32[1, 4000, 2], n=length)
    graph, x = case.optimized_graph(), case.feeds()["x"]
    (found,) = graph.evaluate([graph.outputs["y"]], {"x": x}, dims.typical)
    assert_close({"y": found}, {"y": as_pairs(np.fft.ifft(x[..., 0] + 1j * x[..., 1], length))})


def test_a_transform_of_prime_length_is_far_from_quadratic():
    assert work(Case("DFT(x)", x=f32[1, 65_537, 1])) < 65_537**2 / 10


def listed(name, values):
    return f"{name}=[{','.join(map(str, values))}]"


@pytest.mark.parametrize("seed", range(30))
def test_wide_pools_mean_the_same(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 2 + 1
    kernel, dilations = rng.integers(9, [400, 30][rank - 1], rank), rng.integers(1, 3, rank)
    attributes = [
        listed("kernel_shape", kernel),
        listed("dilations", dilations),
        listed("strides", rng.integers(1, 5, rank)),
        listed("pads", rng.integers(0, 9, 2 * rank)),
    ]
    lines = [
        f"y{n} = {name}{', '.join(attributes)}>(x)"
        for n, name in enumerate(["MaxPool<ceil_mode=1, ", "AveragePool<", "LpPool<"])
    ]
    space = (kernel * dilations + rng.integers(0, [400, 60][rank - 1], rank)).tolist()
    Case("\n".join(lines), x=f32[(1, 2, *space)]).check_meaning()


@pytest.mark.parametrize("seed", range(30))
def test_columns_are_added_back_for_any_window(seed):
    rng = np.random.default_rng(seed)
    block, strides, dilations = rng.integers(1, 7, (3, 2))
    pads, image = rng.integers(0, 4, 4), block * dilations + rng.integers(0, 15, 2)
    counts = (image + pads[:2] + pads[2:] - (block - 1) * dilations - 1) // strides + 1
    attributes = map(listed, ["strides", "dilations", "pads"], [strides, dilations, pads])
    x = f32[2, 2 * int(block.prod()), int(counts.prod())]
    text = f"Col2Im<{', '.join(attributes)}>(x, image, block)"
    Case(text, x=x, image=image, block=block).check_meaning()


WIDE = {
    "a running maximum": Case("MaxPool<kernel_shape=[301], pads=[150,150]>(x)", x=f32[1, 2, "T"]),
    "a box filter": Case(
        "AveragePool<kernel_shape=[31,31], pads=[15,15,15,15]>(x)", x=f32[1, 1, "T", 33]
    ),
    "overlap-add": Case(
        "n = Shape<start=2>(x); span = Mul(n, hop); image = Add(span, rest)\n"
        "y = Col2Im<strides=[8]>(x, image, block)",
        x=f32[1, 256, "T"],
        hop=[8],
        rest=[248],
        block=[256],
    ),
}


@pytest.mark.parametrize("case", WIDE.values(), ids=WIDE)
def test_wide_windows_match_onnx_runtime(case, backend):
    case.check(backend)


@pytest.mark.parametrize(("name", "most"), [*zip(WIDE, [35, 40, 1.1], strict=True)])
def test_wide_windows_take_little_work_for_each_input(name, most):
    case = Case("\n".join(WIDE[name].lines), sizes=[{"T": 4000}], **WIDE[name].tensors)
    assert work(case) <= most * case.feeds()["x"].size


def test_a_window_over_the_whole_image_is_not_split():
    case = Case("AveragePool<kernel_shape=[8,8]>(x)", x=f32[1, 4, 8, 8])
    assert work(case) == 4 * 8 * 8


def test_a_wide_average_of_halves_does_not_overflow():
    case = Case("AveragePool<kernel_shape=[300,300]>(x)", x=f16[1, 1, 300, 300].between(2, 2))
    assert build(case.model(), "cpu").run(case.feeds())["y"].item() == 2


FREE_KERNELS = {
    "convolution": Case(
        "y0 = Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,0,2,3]>(x, w, b)\n"
        'y1 = Conv<group=2, auto_pad="SAME_LOWER">(x, w)',
        x=f32[2, 4, "H", "W"],
        w=f32[6, 2, "N", "N"],
        b=f32[6].weight,
    ),
    "transposed convolution": Case(
        "ConvTranspose<group=2, strides=[2,3], pads=[1,0,0,1], output_padding=[1,0]>(x, w, b)",
        x=f32[1, 4, 3, 2],
        w=f32[4, 2, "H", "W"],
        b=f32[4].weight,
        sizes=[{"H": 3, "W": 2}, {"H": 1, "W": 4}],
    ),
    "blocks from data": Case(
        "Col2Im<strides=[2]>(x, image, block)",
        x=f32[1, 6, 4],
        image=[9],
        block=i64[1].between(3, 4),
    ),
}


@pytest.mark.parametrize("case", FREE_KERNELS.values(), ids=FREE_KERNELS)
def test_kernels_of_free_size(case, backend):
    case.check(backend)
