"""Which models' requests may be joined, and which requests."""

import asyncio

import numpy as np
import onnxruntime
import pytest
from serving import LOOKUP, check_lookup

import tempra
from support.commands import model_of
from tempra.serve.batcher import Batcher
from tempra.serve.memory import BoundedEngine
from tempra.serve.refusals import RefusalError
from tempra.serve.samples import find_samples
from tempra.serve.settings import Settings

CONSTANTS = """<float[4, 4] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 8, 7, 6, 5, 4, 3, 2},
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] minus = {-1}, int64[1] far = {-99999},
    int64[2] rows = {-1, 4}, int64[3] back = {-1, 4, 4}, int64[3] turned = {4, -1, 4},
    int64 s0 = {0}, int64 s1 = {1}, int64[1] four = {4}, int64[2] inner = {1, 2}>"""
COUNT = "s = Shape(x)  n = Gather(s, s0)"

# Each maps x[batch, 4, 4] to a y of that shape.
INDEPENDENT = {
    "summed within a sample": "y = CumSum(x, s1)",
    "sorted within a sample": "y, i = TopK<axis = 1>(x, four)",
    "a product": "y = MatMul(x, w)",
    "softmax within a sample": "y = Softmax<axis = 1>(x)",
    "flattened into rows": "r = Reshape(x, rows)  m = MatMul(r, w)  y = Reshape(m, back)",
    "time first, then flattened": """t = Transpose<perm = [1, 0, 2]>(x)  r = Reshape(t, rows)
        m = MatMul(r, w)  u = Reshape(m, turned)  y = Transpose<perm = [1, 0, 2]>(u)""",
    "attention": """t = Transpose<perm = [0, 2, 1]>(x)  m = MatMul(x, t)  a = Softmax(m)
        y = MatMul(a, x)""",
    "gathered by its own number": f"{COUNT}  i = Range(s0, n, s1)  y = Gather(x, i)",
    "a constant for each sample": "s = Shape(x)  e = Expand(w, s)  y = Add(x, e)",
}
DEPENDENT = {
    "softmax across samples": "y = Softmax<axis = 0>(x)",
    "scaled by the largest": "m = ReduceMax(x)  y = Div(x, m)",
    "summed along the samples": "y = CumSum(x, s0)",
    "sorted across samples": "s = Shape<end = 1>(x)  y, i = TopK<axis = 0>(x, s)",
    "reversed": "y = Slice(x, minus, far, zero, minus)",
    "less the first": "f = Slice(x, zero, one, zero)  y = Sub(x, f)",
    "reshaped, not transposed": "r = Reshape(x, turned)  y = Transpose<perm = [1, 0, 2]>(r)",
    "divided by the count": f"{COUNT}  f = Cast<to = 1>(n)  y = Div(x, f)",
    "a sum of ones": """s = Shape(x)  e = Expand(w, s)  t = ReduceSum(e, zero)  y = Add(x, t)""",
    "plus its own number": f"""{COUNT}  i = Range(s0, n, s1)  f = Cast<to = 1>(i)
        u = Unsqueeze(f, inner)  y = Add(x, u)""",
    "attention across samples": """q = Transpose<perm = [1, 0, 2]>(x)
        k = Transpose<perm = [1, 2, 0]>(x)  m = MatMul(q, k)  a = Softmax(m)
        o = MatMul(a, q)  y = Transpose<perm = [1, 0, 2]>(o)""",
    "gathered by data": """m = ReduceMax<keepdims = 0>(x, inner)  i = Cast<to = 7>(m)
        y = Gather(x, i)""",
}


@pytest.mark.parametrize("name", INDEPENDENT | DEPENDENT)
def test_the_proof_agrees_with_running_samples_apart(name):
    body = (INDEPENDENT | DEPENDENT)[name]
    model = model_of(f"g (float[batch, 4, 4] x) => (float[batch, 4, 4] y) {CONSTANTS} {{{body}}}")
    onnxruntime.set_default_logger_severity(3)  # it would list each constant that is not used
    session = onnxruntime.InferenceSession(model.SerializeToString())
    x = np.random.default_rng(0).random((3, 4, 4), np.float32)
    apart = np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])
    assert np.allclose(session.run(None, {"x": x})[0], apart, atol=1e-5) == (name in INDEPENDENT)

    samples, reason = find_samples(tempra.build(model, device="cpu"), None, None)
    assert (samples is not None) == (name in INDEPENDENT), reason


def run_together(engine, requests, declared=None, max_batch=None, max_memory=2**30, outputs=None):
    """The answers to requests that all wait at once, and how many shared each run."""
    runs = []
    samples, _ = find_samples(engine, declared, max_batch)
    settings = Settings(max_wait_ms=60_000)
    bounded = BoundedEngine(engine, max_memory)
    batcher = Batcher(bounded, samples, settings, lambda count, seconds: runs.append(count))
    names = outputs or [[x.name for x in engine.outputs]] * len(requests)

    async def submit_all():
        with batcher._changed:
            answers = [*map(batcher.submit, requests, names)]
        batcher.close()
        with pytest.raises(RefusalError, match="shutting down"):
            batcher.submit(requests[0], names[0])
        await asyncio.gather(*answers, return_exceptions=True)
        return answers

    return asyncio.run(submit_all()), runs


@pytest.fixture(scope="module")
def lookup():
    profiles = [
        {"batch": (1, 1, 4), "length": (1, 1, 8)},
        {"batch": (7, 7, 8), "length": (1, 1, 2)},
    ]
    return tempra.build(model_of(LOOKUP), device="cpu", profiles=profiles)


def request(number, batch, length, gains=None):
    ids = np.random.default_rng(number).integers(0, 4, (batch, length))
    return {"ids": ids, "gain": np.arange(gains or batch, dtype=np.float32) + 10 * number}


JOINS = {
    "up to the maximum": ([(1, 5)] * 9, None, [4, 4, 1]),
    "the user's maximum": ([(1, 5)] * 3 + [(4, 5)], 2, [2, 1, 1]),
    "only equal lengths, oldest first": ([(1, 5), (1, 3), (2, 5), (1, 3), (1, 5)], None, [3, 2]),
    "a larger profile": ([(2, 2)] * 4, None, [4]),
    "never between profiles": ([(2, 2)] * 3, None, [2, 1]),
}


@pytest.mark.parametrize(("shapes", "max_batch", "expected"), JOINS.values(), ids=JOINS)
def test_requests_are_joined(lookup, shapes, max_batch, expected):
    requests = [request(number, *shape) for number, shape in enumerate(shapes)]
    answers, runs = run_together(lookup, requests, max_batch=max_batch)
    assert runs == expected
    for feeds, answer in zip(requests, answers, strict=True):
        check_lookup(feeds, answer.result())


def test_two_wrong_requests_do_not_make_a_right_one(lookup):
    requests = [request(0, 1, 2, gains=2), request(1, 2, 2, gains=1), request(2, 1, 2)]
    (first, second, good), _ = run_together(lookup, requests)
    assert "must agree" in str(first.exception())
    assert "must agree" in str(second.exception())
    check_lookup(requests[2], good.result())


def test_joined_requests_get_only_the_outputs_that_each_names(lookup):
    requests = [request(number, 1, 2) for number in range(2)]
    (first, second), runs = run_together(lookup, requests, outputs=[["total"], ["rows", "total"]])
    assert (runs, list(first.result())) == ([2], ["total"])
    check_lookup(requests[1], second.result())


def test_a_batch_is_cut_to_fit_the_memory_limit_and_a_request_above_it_is_refused():
    engine = tempra.build(model_of(LOOKUP), device="cpu")
    requests = [request(number, 1, 1000) for number in range(4)] + [request(4, 1, 9000)]
    limit = engine.memory_for({"ids": (2, 1000), "gain": (2,)})
    (*answers, large), runs = run_together(engine, requests, max_memory=limit)
    assert runs == [2, 2]
    assert (large.exception().status, f"{limit:,}" in large.exception().message) == (413, True)
    for feeds, answer in zip(requests, answers, strict=False):
        check_lookup(feeds, answer.result())


def test_samples_may_lie_on_any_axis_and_inputs_without_any_must_be_equal():
    graph = "g (float[2, n] x, float k) => (float[n, 2] y) { t = Transpose(x)  y = Mul(t, k) }"
    engine = tempra.build(model_of(graph), device="cpu")
    x = np.float32([[1, 2], [3, 4]])
    requests = [{"x": x + n, "k": np.array(k, "f4")} for n, k in enumerate([2, 3, 2])]
    answers, runs = run_together(engine, requests)
    assert runs == [2, 1]
    for feeds, answer in zip(requests, answers, strict=True):
        np.testing.assert_array_equal(answer.result()["y"], feeds["x"].T * feeds["k"])


@pytest.mark.parametrize(("second", "expected"), [("Abs(b)", [2, 1]), ("Softmax(b)", [1, 1, 1])])
def test_towers_that_nothing_ties_are_joined_together(second, expected):
    graph = f"g (float[n] a, float[n] b) => (float[n] x, float[n] y) {{ x = Neg(a)  y = {second} }}"
    engine = tempra.build(model_of(graph), device="cpu")
    lists = [([1], [2]), ([3, 4], [5, 6]), ([7], [8, 9])]
    requests = [{"a": np.float32(a), "b": np.float32(b)} for a, b in lists]
    answers, runs = run_together(engine, requests)
    assert runs == expected
    for feeds, answer in zip(requests, answers, strict=True):
        np.testing.assert_equal(answer.result(), engine.run(feeds))


def test_a_declaration_stands_in_for_the_proof():
    graph = """g (float[n] x) => (float[n] y) <float z = {0}>
        { m = ReduceMax(x)  none = Mul(m, z)  y = Add(x, none) }"""
    engine = tempra.build(model_of(graph), device="cpu")
    requests = [{"x": np.float32([n])} for n in range(3)]
    assert run_together(engine, requests)[1] == [1, 1, 1]
    answers, runs = run_together(engine, requests, declared="n")
    assert (runs, [answer.result()["y"] for answer in answers]) == ([3], [0, 1, 2])


def test_a_size_that_an_inputs_value_decides_is_no_batch():
    graph = "g (float[1] x, int64[1] k) => (float[n] y) { y = Expand(x, k) }"
    engine = tempra.build(model_of(graph), device="cpu", profiles=[{"k": ([2], [3], [8])}])
    with pytest.raises(tempra.Error, match="cannot be parted along"):
        find_samples(engine, "k(0)", None)
