"""Whatever is wrong with a model or a feed, the result is an error that names the cause."""

import random

import numpy as np
import onnx
import pytest

import tempra
from support.bad_cases import BUILDERS
from support.cases import Case, build, f32, i64, renamed
from support.interpreter import build_sources


@pytest.mark.parametrize("name", BUILDERS)
def test_the_error_names_the_cause(name, backend, tmp_path):
    case, folder = BUILDERS[name](), tmp_path / "case"
    data = case.model if isinstance(case.model, bytes) else case.model.SerializeToString()
    folder.mkdir()
    for file, content in {"model.onnx": data, **case.files}.items():
        (folder / file).write_bytes(content)
    try:
        build(folder / "model.onnx", backend).run(case.feeds)
    except tempra.Error as error:
        message = str(error).replace(str(folder), "").lower()
    else:
        message = None
    assert case.may_succeed if message is None else any(x in message for x in case.mentions), (
        message
    )


VICTIM = Case(
    """c = Conv<pads=[1,1,1,1], strides=[2,1], group=1, dilations=[1,1]>(x, w)
    p = MaxPool<kernel_shape=[2,2], strides=[1,1]>(c); t = Transpose<perm=[0,2,3,1]>(p)
    r = Reshape(t, shape); s = Slice(r, start, end, axes, steps); k, i = TopK<axis=-1>(s, count)
    j = Concat<axis=1>(k, s); e = Pad(j, pads); m = ReduceMean<keepdims=0>(e, axes)
    y = Softmax<axis=-1>(m); y1 = Gather<axis=1>(e, i)""",
    x=f32[1, 2, 6, 5], w=f32[4, 2, 3, 3].weight, shape=[-1, 4], start=[0], end=[3], axes=[1],
    steps=[1], count=[2], pads=[0, 1, 0, 1],
)  # fmt: skip


@pytest.mark.parametrize("seed", range(40))
def test_a_model_with_one_odd_number_runs_or_is_refused(seed):
    model, rng = VICTIM.model(), random.Random(seed)
    odd = rng.choice([0, -1, -7, 2, 5, 2**31, 2**62, -(2**63)])
    attributes = [a for node in model.graph.node for a in node.attribute]
    target = rng.choice([*attributes, *model.graph.initializer[1:]])
    if isinstance(target, onnx.TensorProto):
        values = onnx.numpy_helper.to_array(target).copy()
        values[rng.randrange(len(values))] = odd
        target.raw_data = values.tobytes()
    elif target.ints:
        target.ints[rng.randrange(len(target.ints))] = odd
    else:
        target.i = odd
    try:
        outputs = build(model, "cpu").run(VICTIM.feeds())
    except tempra.Error as error:
        assert "'node" in str(error) or "large" in str(error) or "memory" in str(error)  # noqa: PT017
    else:
        assert list(outputs) == ["y", "y1"]


def test_names_never_reach_generated_code(monkeypatch):
    case = Case("g = Gather(table, ids); y = Softmax(g)", table=f32[5, 3].weight, ids=i64["N"])
    model, sources = case.model(), []
    evil = 'zebra"); import os {0} %s @llvm \n../'
    renamed(model, {name: name + evil for name in ("table", "ids", "g", "y")})
    for node in model.graph.node:
        node.name += evil
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = evil

    from tempra.backends.cpu.llvm.workers import ModuleCompiler

    real = ModuleCompiler.add
    monkeypatch.setattr(
        ModuleCompiler, "add", lambda x, text: sources.append(text) or real(x, text)
    )
    engine = build(model, "cpu")
    sources += [binary.decode() for binary in build_sources(model)._program.code.binaries]
    assert len(sources) > 2
    assert not any("zebra" in source for source in sources)
    with pytest.raises(tempra.Error, match=r"(?s)zebra.*index 9 in 'idszebra"):
        engine.run({f"ids{evil}": np.array([9])})
