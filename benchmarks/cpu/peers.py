"""ONNX Runtime and OpenVINO at their best: shapes fixed, all optimizations on, free to spin."""

from benchmarks.measuring.cases import Case
from benchmarks.measuring.rounds import Runner


def onnx_runtime(case: Case) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    for dimension, size in case.sizes.items():
        options.add_free_dimension_override_by_name(dimension, size)
    session = onnxruntime.InferenceSession(case.path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def open_vino(case: Case, precision: str = "f32") -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(case.path)
    model.reshape({name: list(array.shape) for name, array in case.feeds().items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # Otherwise it computes in bfloat16 wherever the processor can.
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": case.threads,
    }
    compiled = core.compile_model(model, "CPU", settings)
    if compiled.get_property("INFERENCE_NUM_THREADS") < case.threads:
        # Latency mode stops at one thread for each physical core.
        compiled = core.compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
    request = compiled.create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)


PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
