"""Run a model with nine outputs of mixed types: blocking, on a stream, and from asyncio.

    python examples/nine_outputs.py [--device cpu]

The model is a small classifier with random weights, which also reports on its own scores.
"""

import argparse
import asyncio

import numpy as np
import onnx.parser

import tempra

MODEL = """
<ir_version: 10, opset_import: ["": 21]>
nine_outputs (float[batch, 16] features) => (
    float[batch, 4] scores, float16[batch, 4] chances, int64[batch] best, int32[batch] worst,
    bool[batch] is_sure, uint8[batch, 4] percent, int8[batch, 4] signs, double[batch] confidence,
    float[4] mean_scores
) <float half = {0.5}, float hundred = {100}, int64[1] rows = {0}, int64[1] classes = {1}> {
    scores = MatMul(features, weights)
    exact = Softmax(scores)
    chances = Cast<to = 10>(exact)
    best = ArgMax<axis = 1, keepdims = 0>(scores)
    lowest = ArgMin<axis = 1, keepdims = 0>(scores)
    worst = Cast<to = 6>(lowest)
    top = ReduceMax<keepdims = 0>(exact, classes)
    is_sure = Greater(top, half)
    scaled = Mul(exact, hundred)
    percent = Cast<to = 2>(scaled)
    sign = Sign(scores)
    signs = Cast<to = 3>(sign)
    confidence = Cast<to = 11>(top)
    mean_scores = ReduceMean<keepdims = 0>(scores, rows)
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="cpu or cuda; default: a GPU if one is usable")
    random, model = np.random.default_rng(0), onnx.parser.parse_model(MODEL)
    weights = random.standard_normal((16, 4), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    profiles = [{"batch": (1, 4, 8)}]
    engine = tempra.build(model, device=parser.parse_args().device, profiles=profiles)
    batches = [random.standard_normal((size, 16), np.float32) for size in (2, 5, 8)]

    print(f"Blocking, on {engine.device}, by index:")
    results = engine.run({"features": batches[0]})
    outputs = engine.outputs_for({"features": batches[0].shape})
    for index in range(len(outputs)):
        binding = outputs[index]
        described = f"{binding.dtype}{list(binding.shape)}, {binding.nbytes} bytes"
        print(f"  {index} {binding.name:12} {described:24} starts {results[binding.name].flat[0]}")

    print("On a stream, by name:")
    with tempra.Stream() as stream:
        futures = [engine.run_async({"features": x}, stream=stream) for x in batches]
    for features, future in zip(batches, futures, strict=True):
        best = future.result()["best"]
        assert (best == (features @ weights).argmax(1)).all()
        print(f"  batch of {len(features)}: best = {best}")

    print("On a stream, through the caller's own device tensors:")
    with tempra.Stream() as stream, engine.context() as context:
        features = tempra.Tensor(batches[1].shape, "float32", engine.device)
        binding = engine.outputs_for({"features": features.shape})["percent"]
        there = tempra.Tensor(binding.shape, binding.dtype, engine.device)
        here = tempra.Tensor(binding.shape, binding.dtype, pinned=True)
        queued = [
            stream.copy(features, batches[1]),
            context.run_async({"features": features}, {"percent": there}, stream=stream),
            stream.copy(here, there),
        ]
        for step in queued:
            step.result()
    print(f"  percent = {here.numpy().tolist()}")

    async def is_sure(features: np.ndarray) -> np.ndarray:
        return (await engine.run_async({"features": features}))["is_sure"]

    print(f"From asyncio: is_sure = {asyncio.run(is_sure(batches[2]))}")


if __name__ == "__main__":
    main()
