"""Damaged files, malformed graphs and bad feeds. Each case has exactly one fault."""

import io
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

OPSET = 18
IR_VERSION = 8
FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
WIDTH = 32
WEIGHT_BYTES = WIDTH * WIDTH * 4

Array = NDArray[Any]
Shape = Sequence[int | str]


@dataclass(frozen=True)
class Case:
    """A model file, what to feed it, and what a helpful refusal would say."""

    model: ModelProto | bytes
    mentions: Sequence[str]  # a helpful message has one of these, in lower case
    feeds: dict[str, Array] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # paths relative to the case's folder
    may_succeed: bool = False


BUILDERS: dict[str, Callable[[], Case]] = {}


def case(builder: Callable[[], Case]) -> Callable[[], Case]:
    """Register a builder under its function name."""
    BUILDERS[builder.__name__] = builder
    return builder


# Building blocks. Names are distinctive so that a message cannot contain one by accident.


def ramp(*shape: int) -> Array:
    """Distinct float32 values of the given shape."""
    return np.linspace(-1, 1, int(np.prod(shape)), dtype=np.float32).reshape(shape)


def ints(values: object) -> Array:
    """An int64 array."""
    return np.array(values, dtype=np.int64)


def value(name: str, shape: Shape, dtype: int = FLOAT) -> ValueInfoProto:
    """A graph input or output."""
    return helper.make_tensor_value_info(name, dtype, shape)


def model(
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    output: ValueInfoProto,
    **constants: Array,
) -> ModelProto:
    """An unchecked model with one output."""
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "main", inputs, [output], initializers)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)


def graph_case(
    nodes: Sequence[NodeProto],
    shapes: tuple[Sequence[int], Shape],
    mentions: Sequence[str],
    **constants: Array,
) -> Case:
    """A faulty graph from `features` to `result`, of the given shapes, with a correct feed."""
    source, target = shapes
    proto = model(nodes, [value("features", source)], value("result", target), **constants)
    return Case(proto, mentions, {"features": ramp(*source)})


def dense(rows: int = WIDTH) -> ModelProto:
    """A dense layer, valid with the default number of weight rows."""
    node = helper.make_node("MatMul", ["features", "proj_weight"], ["result"], "dense_7")
    inputs = [value("features", ["batch", WIDTH])]
    return model([node], inputs, value("result", ["batch", WIDTH]), proj_weight=ramp(rows, WIDTH))


def dense_feeds() -> dict[str, Array]:
    """A correct feed for the dense layer."""
    return {"features": ramp(2, WIDTH)}


def dense_with_external_weight(location: str) -> ModelProto:
    """The dense layer with its weight stored in another file."""
    proto = dense()
    weight = proto.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, text in (("location", location), ("offset", "0"), ("length", str(WEIGHT_BYTES))):
        weight.external_data.add(key=key, value=text)
    return proto


def conv_case(kernel: Array, mentions: Sequence[str], **attributes: Any) -> Case:
    """A convolution over an 8x8 image of four channels."""
    node = helper.make_node("Conv", ["features", "stem_w"], ["result"], "conv_7", **attributes)
    return graph_case([node], ([1, 4, 8, 8], [1, "c", "h", "w"]), mentions, stem_w=kernel)


def masked_scores() -> ModelProto:
    """A valid model of two inputs that share their symbolic dimensions."""
    node = helper.make_node("Mul", ["scores", "attention_mask"], ["result"], "mask_7")
    shape = ["batch", "seq_len"]
    inputs = [value("scores", shape), value("attention_mask", shape)]
    return model([node], inputs, value("result", shape))


def embedding() -> ModelProto:
    """A valid lookup in a table of 100 rows."""
    node = helper.make_node("Gather", ["embed_table", "input_ids"], ["result"], "lookup_7")
    inputs = [value("input_ids", [1, "seq_len"], INT64)]
    return model([node], inputs, value("result", [1, "seq_len", 8]), embed_table=ramp(100, 8))


def division_case(numerators: list[int], divisors: list[int], mentions: Sequence[str]) -> Case:
    """A valid int32 division, fed values whose quotient is undefined."""
    node = helper.make_node("Div", ["totals", "divisors"], ["result"], "ratio_7")
    inputs = [value("totals", ["n"], INT32), value("divisors", ["n"], INT32)]
    feeds = {"totals": np.array(numerators, np.int32), "divisors": np.array(divisors, np.int32)}
    return Case(model([node], inputs, value("result", ["n"], INT32)), mentions, feeds, {}, True)


def submessage(number: int, payload: bytes) -> bytes:
    """Encode a protobuf field by hand, for nesting deeper than the library will serialise."""
    encoded, size = bytearray([number << 3 | 2]), len(payload)
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(encoded) + bytes([size]) + payload


# Files that are not, or are no longer, a whole model.


@case
def file_empty() -> Case:
    """A download that wrote nothing."""
    return Case(b"", ["empty", "0 bytes", "no graph", "not have a graph"])


@case
def file_truncated() -> Case:
    """A download that stopped halfway through the weights."""
    whole = dense().SerializeToString()
    return Case(
        whole[: len(whole) // 2], ["truncated", "incomplete", "corrupt", "parse", "parsing"]
    )


@case
def file_lfs_pointer() -> Case:
    """A repository cloned without Git LFS, leaving the pointer in place of the model."""
    text = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 102400000\n"
    return Case(text.encode(), ["lfs"])


@case
def file_html_page() -> Case:
    """The web page about a model, saved in place of the model."""
    page = b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head><body></body></html>\n"
    return Case(page, ["html", "web page"])


@case
def file_torch_checkpoint() -> Case:
    """A zip archive laid out like a PyTorch checkpoint and renamed to .onnx."""
    buffer = io.BytesIO()
    members = {"data.pkl": b"\x80\x02}.", "data/0": ramp(16).tobytes(), "version": b"3\n"}
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
    return Case(buffer.getvalue(), ["zip", "checkpoint"])


@case
def external_data_missing() -> Case:
    """The model was copied without its weights file."""
    return Case(dense_with_external_weight("weights.bin"), ["weights.bin"], dense_feeds())


@case
def external_data_short() -> Case:
    """The weights file holds a quarter of the bytes that the model declares."""
    files = {"weights.bin": bytes(WEIGHT_BYTES // 4)}
    proto = dense_with_external_weight("weights.bin")
    return Case(proto, ["weights.bin", "proj_weight"], dense_feeds(), files)


@case
def external_data_leaves_folder() -> Case:
    """The weights file exists and fits, but lies outside the model's folder."""
    files = {"../outside.bin": ramp(WIDTH, WIDTH).tobytes()}
    proto = dense_with_external_weight("../outside.bin")
    return Case(proto, ["outside", "proj_weight"], dense_feeds(), files)


@case
def initializer_wrong_size() -> Case:
    """An initializer holds fewer bytes than its dimensions need."""
    proto = dense()
    proto.graph.initializer[0].raw_data = bytes(WEIGHT_BYTES // 4)
    return Case(proto, ["proj_weight"], dense_feeds())


# Graphs that break the rules of ONNX.


@case
def graph_cycle() -> Case:
    """Two nodes each wait for the other's output."""
    nodes = [
        helper.make_node("Add", ["features", "fed_back"], ["result"], "add_7"),
        helper.make_node("Relu", ["result"], ["fed_back"], "relu_8"),
    ]
    return graph_case(nodes, ([2, 4], [2, 4]), ["cycle", "cyclic", "fed_back"])


@case
def graph_undefined_input() -> Case:
    """A node reads a tensor that nothing produces."""
    node = helper.make_node("Add", ["features", "lost_bias"], ["result"], "add_7")
    return graph_case([node], ([2, 4], [2, 4]), ["lost_bias"])


@case
def graph_duplicate_name() -> Case:
    """Two nodes produce a tensor of the same name."""
    nodes = [
        helper.make_node("Relu", ["features"], ["hidden_3"], "relu_7"),
        helper.make_node("Tanh", ["features"], ["hidden_3"], "tanh_8"),
        helper.make_node("Neg", ["hidden_3"], ["result"], "neg_9"),
    ]
    return graph_case(nodes, ([2, 4], [2, 4]), ["hidden_3"])


@case
def graph_unknown_operator() -> Case:
    """A custom operator that the engine has never heard of."""
    node = helper.make_node("FancyNorm", ["features"], ["result"], "norm_7")
    return graph_case([node], ([2, 4], [2, 4]), ["fancynorm"])


@case
def graph_future_opset() -> Case:
    """An opset whose meaning has not been defined yet."""
    proto = dense()
    proto.opset_import[0].version = 99
    return Case(proto, ["opset", "operator set"], dense_feeds())


@case
def graph_nested_200_deep() -> Case:
    """If nodes nested 200 deep: legal, but beyond the recursion limit of most parsers."""

    def leaf(name: str) -> GraphProto:
        node = helper.make_node("Relu", ["features"], [name])
        return helper.make_graph([node], name, [], [value(name, [2, 4])])

    graph = leaf("then_200").SerializeToString()
    for depth in reversed(range(200)):
        name = f"then_{depth}" if depth else "result"
        branch = AttributeProto(name="then_branch", type=AttributeProto.GRAPH).SerializeToString()
        branch += submessage(AttributeProto.G_FIELD_NUMBER, graph)
        other = leaf(f"else_{depth}")
        node = helper.make_node("If", ["flag"], [name], else_branch=other).SerializeToString()
        node += submessage(NodeProto.ATTRIBUTE_FIELD_NUMBER, branch)
        inputs = [] if depth else [value("features", [2, 4]), value("flag", [], TensorProto.BOOL)]
        graph = helper.make_graph([], name, inputs, [value(name, [2, 4])]).SerializeToString()
        graph += submessage(GraphProto.NODE_FIELD_NUMBER, node)
    header = ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
    data = header.SerializeToString() + submessage(ModelProto.GRAPH_FIELD_NUMBER, graph)
    feeds = {"features": ramp(2, 4), "flag": np.array(True)}
    return Case(data, ["nested", "nesting", "deep", "depth", "recursion"], feeds, may_succeed=True)


@case
def graph_recursive_function() -> Case:
    """A local function that calls itself."""
    call = helper.make_node("EndlessBlock", ["features"], ["result"], "call_7", domain="local")
    proto = model([call], [value("features", [2, 4])], value("result", [2, 4]))
    proto.opset_import.append(helper.make_opsetid("local", 1))
    body = [helper.make_node("EndlessBlock", ["x"], ["y"], domain="local")]
    opsets = list(proto.opset_import)
    proto.functions.append(
        helper.make_function("local", "EndlessBlock", ["x"], ["y"], body, opsets)
    )
    return Case(proto, ["endlessblock", "recursive", "recursion"], {"features": ramp(2, 4)})


# Nodes whose shapes or attributes cannot work.


@case
def node_matmul_mismatch() -> Case:
    """A MatMul whose inner dimensions differ."""
    return Case(dense(rows=WIDTH - 8), ["dense_7", "proj_weight"], dense_feeds())


@case
def node_conv_channel_mismatch() -> Case:
    """A kernel for three channels over an image of four."""
    return conv_case(ramp(6, 3, 3, 3), ["conv_7", "stem_w", "channel"])


@case
def node_conv_zero_stride() -> Case:
    """A convolution with a stride of zero."""
    return conv_case(ramp(6, 4, 3, 3), ["conv_7", "stride"], strides=[0, 0])


@case
def node_conv_bad_group() -> Case:
    """Three groups over four input channels."""
    return conv_case(ramp(6, 1, 3, 3), ["conv_7", "group"], group=3)


@case
def node_concat_mismatch() -> Case:
    """A Concat of tensors that differ off the joining axis."""
    node = helper.make_node("Concat", ["features", "prefix_w"], ["result"], "join_7", axis=0)
    return graph_case([node], ([2, 4], [5, 4]), ["join_7", "prefix_w"], prefix_w=ramp(3, 5))


@case
def node_broadcast_mismatch() -> Case:
    """An Add of shapes that do not broadcast."""
    node = helper.make_node("Add", ["features", "bias_w"], ["result"], "add_7")
    return graph_case([node], ([2, 4], [2, 4]), ["add_7", "bias_w", "broadcast"], bias_w=ramp(3))


@case
def node_axis_out_of_range() -> Case:
    """A Softmax over axis 5 of a matrix."""
    node = helper.make_node("Softmax", ["features"], ["result"], "probs_7", axis=5)
    return graph_case([node], ([2, 4], [2, 4]), ["probs_7", "axis"])


@case
def node_transpose_bad_perm() -> Case:
    """A Transpose whose perm names one axis twice."""
    node = helper.make_node("Transpose", ["features"], ["result"], "swap_7", perm=[0, 2, 2])
    return graph_case([node], ([2, 3, 4], ["a", "b", "c"]), ["swap_7", "perm"])


@case
def node_reshape_wrong_count() -> Case:
    """A Reshape of 8 elements to a constant shape of 15."""
    node = helper.make_node("Reshape", ["features", "new_dims"], ["result"], "view_7")
    return graph_case([node], ([2, 4], [3, 5]), ["view_7", "new_dims"], new_dims=ints([3, 5]))


@case
def node_constant_absurd_size() -> Case:
    """A ConstantOfShape of four pebibytes, which constant folding must not attempt."""
    nodes = [
        helper.make_node("ConstantOfShape", ["fill_dims"], ["filled"], "fill_7"),
        helper.make_node("Add", ["features", "filled"], ["result"], "add_8"),
    ]
    mentions = ["fill_7", "add_8", "too large", "out of memory", "allocate"]
    return graph_case(nodes, ([1], ["a", "b"]), mentions, fill_dims=ints([2**25, 2**25]))


@case
def node_expand_absurd_size() -> Case:
    """An Expand whose element count does not fit in 64 bits."""
    node = helper.make_node("Expand", ["features", "wide_dims"], ["result"], "widen_7")
    mentions = ["widen_7", "too large", "out of memory", "allocate", "overflow"]
    return graph_case([node], ([1], ["a", "b", "c"]), mentions, wide_dims=ints([2**30, 2**30, 16]))


# Valid models, fed wrongly.


@case
def feed_missing_input() -> Case:
    """One of two inputs is left out."""
    return Case(masked_scores(), ["attention_mask"], {"scores": ramp(2, 8)})


@case
def feed_misspelt_name() -> Case:
    """An input is given under a misspelt name."""
    feeds = {"scores": ramp(2, 8), "atention_mask": ramp(2, 8)}
    return Case(masked_scores(), ["atention_mask", "attention_mask"], feeds)


@case
def feed_wrong_rank() -> Case:
    """The batch axis is forgotten."""
    return Case(dense(), ["features", "rank"], {"features": ramp(WIDTH)})


@case
def feed_wrong_static_dim() -> Case:
    """An input is narrower than its fixed dimension."""
    return Case(dense(), ["features"], {"features": ramp(2, WIDTH - 8)})


@case
def feed_symbolic_dim_conflict() -> Case:
    """Two inputs disagree on the sequence length that they share."""
    feeds = {"scores": ramp(2, 8), "attention_mask": ramp(2, 5)}
    return Case(masked_scores(), ["seq_len", "attention_mask", "mask_7"], feeds)


@case
def feed_lossy_dtype() -> Case:
    """Fractional floats are given for int64 token ids."""
    feeds = {"input_ids": np.array([[1.5, 2.25, 7.75]], np.float32)}
    return Case(embedding(), ["input_ids", "int64"], feeds)


@case
def feed_gather_out_of_range() -> Case:
    """A token id from a larger vocabulary than the model's."""
    feeds = {"input_ids": ints([[1, 50256, 7]])}
    return Case(embedding(), ["lookup_7", "input_ids", "50256"], feeds)


@case
def feed_gather_elements_out_of_range() -> Case:
    """The padding label -100 is used as an index into rows of four."""
    node = helper.make_node("GatherElements", ["features", "labels"], ["result"], "pick_7", axis=1)
    inputs = [value("features", [2, 4]), value("labels", [2, 1], INT64)]
    feeds = {"features": ramp(2, 4), "labels": ints([[3], [-100]])}
    return Case(model([node], inputs, value("result", [2, 1])), ["pick_7", "labels", "-100"], feeds)


@case
def feed_scatter_nd_out_of_range() -> Case:
    """A write to a position far past the end of a cache."""
    node = helper.make_node("ScatterND", ["cache", "slot_ids", "update"], ["result"], "store_7")
    inputs = [value("cache", [16, 8]), value("slot_ids", [1, 1], INT64), value("update", [1, 8])]
    feeds = {"cache": ramp(16, 8), "slot_ids": ints([[10_000_000]]), "update": ramp(1, 8)}
    mentions = ["store_7", "slot_ids", "10000000"]
    return Case(model([node], inputs, value("result", [16, 8])), mentions, feeds)


@case
def feed_reshape_does_not_fit() -> Case:
    """A Reshape target, given at run time, of 15 elements for a tensor of 8."""
    node = helper.make_node("Reshape", ["features", "new_dims"], ["result"], "view_7")
    inputs = [value("features", [2, 4]), value("new_dims", [2], INT64)]
    feeds = {"features": ramp(2, 4), "new_dims": ints([3, 5])}
    return Case(model([node], inputs, value("result", ["a", "b"])), ["view_7", "new_dims"], feeds)


@case
def feed_division_by_zero() -> Case:
    """An integer division by zero, which traps on x86."""
    return division_case([6, 7, 8], [2, 0, 4], ["ratio_7", "divisors", "by zero"])


@case
def feed_division_overflow() -> Case:
    """The smallest int32 divided by -1, which also traps on x86."""
    return division_case([6, -(2**31), 8], [2, -1, 4], ["ratio_7", "divisors", "overflow"])
