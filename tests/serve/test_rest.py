"""JSON tensors, read and written in slices, against the standard library's JSON."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tempra
from tempra.api import Binding
from tempra.serve.protocol import numbers, rest
from tempra.serve.protocol.signature import DATATYPES, ModelSignature


def read(dtype, text):
    """The request, and the number of times that reading it paused."""
    signature = ModelSignature("m", *[[Binding('x"data":[', np.dtype(dtype), ())]] * 2)
    slices, pauses = rest.read_request(signature, bytearray(text.encode()), None, int), 0
    try:
        while True:
            next(slices)
            pauses += 1
    except StopIteration as finished:
        return finished.value, pauses


def request_of(dtype, shape, data, **layout):
    tensor = {
        "data": data,
        "name": 'x"data":[',
        "shape": shape,
        "datatype": DATATYPES[np.dtype(dtype)],
    }
    return json.dumps(
        {"id": '"data": [}]', "inputs": [tensor], "parameters": {"data": [7]}}, **layout
    )


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    arrays.arrays(
        st.sampled_from(["?", "i1", "u8", "i8", "f2", "f4", "f8"]),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5),
    ),
    st.booleans(),
    st.sampled_from([{}, {"separators": (",", ":")}, {"indent": "\t"}]),
)
def test_a_tensor_survives_wherever_its_text_is_cut(array, is_nested, layout):
    data = (array if is_nested and array.ndim else array.ravel()).tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numbers, "SLICE_BYTES", 80)
        patch.setattr(numbers, "SLICE_NUMBERS", 3)
        inference, _ = read(array.dtype, request_of(array.dtype, array.shape, data, **layout))
        answer = json.loads(b"".join(rest.write_answer("m", inference, inference.feeds)))
    (output,) = answer["outputs"]
    assert answer["id"] == '"data": [}]'
    found = np.array(output["data"], array.dtype).reshape(output["shape"])
    np.testing.assert_array_equal(found, array, strict=True)


def test_a_long_list_is_read_and_written_in_many_slices():
    text = request_of("f4", [100_000], [0.5] * 100_000)
    inference, pauses = read("f4", text)
    assert pauses >= len(text) // numbers.SLICE_BYTES
    assert max(map(len, rest.write_answer("m", inference, inference.feeds))) < len(text) / 10


WRONG = {
    "ragged": ([2, 2], "[[1], [2, 3, 4]]", "unequal"),
    "transposed": ([2, 3], "[[1, 2], [3, 4], [5, 6]]", "another shape"),
    "a missing comma": ([2], "[1 2]", "not a list of numbers"),
    "a comma too many": ([2], "[1,, 2]", "not a list of numbers"),
    "too many numbers": ([2], "[1, 2, 3]", r"has \[3\]"),
    "a shape that nothing could fill": ([2**39], "[1]", "too few"),
    "numbers for an empty shape": ([0], "[1]", r"has \[1\]"),
    "an object": ([1], '[{"a": 1}]', "has a dict"),
    "a long list of strings": ([10**5], json.dumps(["1"] * 10**5), "besides its numbers"),
}


@pytest.mark.parametrize(("shape", "data", "clue"), WRONG.values(), ids=WRONG)
def test_wrong_data_is_told_its_cause(shape, data, clue):
    with pytest.raises(tempra.Error, match=clue):
        read("f4", request_of("f4", shape, None).replace("null", data))
