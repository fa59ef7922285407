"""Tensors and copies, and a context's use of the caller's memory."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from runtime_models import LAYERS

import tempra
from support.cases import Case, assert_close, i64, onnx_runtime
from tempra.runtime.tensors.dlpack import device_view, host_array


def on(device, array):
    tempra.copy(tensor := tempra.Tensor(array.shape, array.dtype, device), array)
    return tensor


def test_copies_of_all_four_kinds(device):
    values, stream = np.arange(24, dtype=np.int16).reshape(2, 3, 4), tempra.Stream()
    kinds = [{}, {"pinned": True}, {"device": device}]
    for n, pair in enumerate(itertools.product(kinds, kinds)):
        source, now, later = (tempra.Tensor(values.shape, "int16", **x) for x in (*pair, pair[1]))
        tempra.copy(source, np.asfortranarray(values + n))
        tempra.copy(now, source)
        stream.copy(later, source).result()
        np.testing.assert_equal([now.numpy(), later.numpy()], [values + n] * 2)


def test_views_and_raw_addresses_share_memory(device):
    whole = on(device, np.zeros(8, np.float32))
    tempra.copy(whole.view(2, offset=8), np.float32([1, 2]))
    tempra.copy(tempra.Tensor((), "f4", device, address=whole.address + 28), np.float32(3))
    tempra.copy(whole.view(4, "u1"), np.float32(7).tobytes())
    assert whole.view((2, 4)).numpy().tolist() == [[7, 0, 1, 2], [0, 0, 0, 3]]
    assert (whole.nbytes, whole.view(32, np.uint8).shape) == (32, (32,))
    assert on(device, np.zeros((3, 0))).numpy().shape == (3, 0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: tempra.copy(x, np.zeros(9, "f4")), r"copy float32\[9\] to float32\[8\]"),
        (lambda x: tempra.copy(x, np.zeros(8)), "copy float64"),
        (lambda x: tempra.copy(np.zeros(16, "f4")[::2], x), "contiguous"),
        (lambda x: tempra.copy(bytes(32), x), "read-only"),
        (lambda x: tempra.copy([0] * 8, x), "target cannot be used as a tensor"),
        (lambda x: tempra.copy(x, x, stream="0"), "handle"),
        (lambda x: x.view(9), "does not lie within the 32 bytes"),
        (lambda x: x.view(2, offset=28), "offset 28"),
        (lambda x: x.view(2, offset=-4), "offset -4"),
        (lambda x: tempra.Tensor(-1, "f4", x.device), "negative"),
        (lambda x: tempra.Tensor(1.5, "f4", x.device), "shape 1.5"),
        (lambda x: tempra.Tensor(1, object, x.device), "cannot hold object"),
        (lambda x: tempra.Tensor(1, "f4", x.device, address=0), "not an address"),
        (lambda x: tempra.Tensor(1, "f4", x.device, address=x.address, pinned=True), "pinned"),
    ],
)
def test_mistakes_with_memory_are_named(device, mistake, message):
    with pytest.raises(tempra.Error, match=message):
        mistake(tempra.Tensor(8, "float32", device))


@pytest.mark.parametrize("dtype", [bool, "u2", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_dlpack_carries_the_type_and_keeps_the_memory(device, dtype):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    values = np.array([[0, 1, 3], [1, 0, 12]]).astype(dtype)
    foreign, result = Foreign(on(device, values)), np.empty_like(values)
    tempra.copy(result, foreign)
    assert result.tobytes() == values.tobytes()
    seen = host_array("x", foreign) if device == "cpu" else device_view("x", foreign, 1)
    assert (seen.dtype, seen.shape) == (values.dtype, values.shape)


def test_pytorch_agrees_on_bfloat16(device):
    torch = pytest.importorskip("torch")
    values = np.array([1.5, -3e30], ml_dtypes.bfloat16)
    theirs = torch.from_dlpack(on(device, values))
    assert (theirs.dtype, theirs.device.type) == (torch.bfloat16, device)
    tempra.copy(back := np.empty_like(values), theirs * 2)
    assert back.tolist() == (values * 2).tolist() == (theirs * 2).tolist()


def test_bindings_by_name_and_by_index(engine):
    assert engine.outputs["y1"] == engine.outputs[engine.outputs.index("y1")] == engine.outputs[1]
    assert ("y0" in engine.outputs, engine.inputs["ids"].nbytes) == (True, None)
    for name, array in engine.run({"ids": np.ones((3, 5), int)}).items():
        binding = engine.outputs_for({"ids": (3, 5)})[name]
        assert (binding.shape, binding.nbytes) == (array.shape, array.nbytes)
    with pytest.raises(tempra.Error, match=r"(?s)no tensor 'y00'.*did you mean 'y0'"):
        engine.outputs["y00"]
    with pytest.raises(tempra.Error, match="S = 999"):
        engine.outputs_for({"ids": (1, 999)})


def test_an_allocator_is_told_a_size_that_comes_from_data(device):
    text = "n = ReduceSum<keepdims=0>(x); y0 = Range(zero, n, one); y1 = Neg(x)"
    model = Case(text, x=i64["S"], zero=0, one=1).model()
    engine, asked = tempra.build(model, device=device, optimization_level=0), []
    room = tempra.Tensor(1024, "uint8", device)

    def allocate(shape, dtype):
        asked.append((shape, dtype))
        return room.view(shape, dtype)

    assert [x.nbytes for x in engine.outputs_for({"x": [5]})] == [None, 40]
    with engine.context() as context:
        found = context.run({"x": [1, 2]}, {"y0": allocate})["y0"]
        assert (found.numpy().tolist(), found.address) == ([0, 1, 2], room.address)
        context.run({"x": [0]}, {"y0": allocate})
        assert asked == [((3,), np.int64), ((0,), np.int64)]
        for wrong, message in [(None, "gave no tensor"), (room, "the array given for it")]:
            with pytest.raises(tempra.Error, match=message):
                context.run({"x": [1]}, {"y0": lambda *_, x=wrong: x})


@pytest.mark.parametrize("budget", [None, 0])
def test_contexts_use_the_callers_memory_and_no_more_of_it(device, saved, budget):
    engine = tempra.load(saved, weight_budget=budget)
    size = engine.summary().profile_device_memory_size_v2_in_bytes
    memory = on(device, np.full(size + 4096, 0xFF, np.uint8))
    feeds, given = {"ids": np.arange(256).reshape(4, 64)}, memory.view(size)
    for context in (engine.context(memory=given), engine.context(1, memory=given)):
        assert_close(context.run(feeds), onnx_runtime(LAYERS.model(), feeds))
    assert (memory.numpy()[:size] != 0xFF).any()
    assert (memory.numpy()[size:] == 0xFF).all()
    with pytest.raises(tempra.Error, match=r"needs [\d,]+ bytes more"):
        context.run({"ids": np.ones((64, 64), int)})
    with pytest.raises(tempra.Error, match="multiple of 256"):
        engine.context(memory=memory.view(size, offset=16))


def test_a_masked_array_is_refused_unless_nothing_is_masked(engine):
    ids = np.ma.masked_greater(np.array([[1, 2, 250]]), 100)
    for feed in (ids, list(ids)):
        with pytest.raises(tempra.Error, match=r"(?s)input 'ids' is a masked array.*filled"):
            engine.run({"ids": feed})
    with pytest.raises(tempra.Error, match="masked"):
        tempra.copy(np.empty_like(ids.data), ids)
    np.testing.assert_equal(engine.run({"ids": ids[:, :2]}), engine.run({"ids": [[1, 2]]}))


def test_a_tensor_can_lie_over_another_librarys_memory():
    array = np.arange(6.0).reshape(2, 3)
    for source in (array, array.__dlpack__()):
        assert np.shares_memory(tempra.Tensor.from_dlpack(source).numpy(), array)
    with pytest.raises(tempra.Error, match="contiguous"):
        tempra.Tensor.from_dlpack(array.T.__dlpack__())


def test_feeding_an_initializer_says_how_to(engine):
    with pytest.raises(tempra.Error, match=r"(?s)no input 'gain'.*input_shapes"):
        engine.run(LAYERS.feeds() | {"gain": np.ones(128, "f4")})
