"""ONNX Runtime's Python inference API, on Tempra.

    from tempra.compat import onnxruntime

    session = onnxruntime.InferenceSession("model.onnx")

After `onnxruntime.install()`, libraries that `import onnxruntime` get it too.
"""

from tempra.compat.onnxruntime.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtDeviceVendorId,
    OrtMemType,
)
from tempra.compat.onnxruntime.environment import (
    OrtArenaCfg,
    __version__,
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from tempra.compat.onnxruntime.installation import install, real_package
from tempra.compat.onnxruntime.io_binding import IOBinding
from tempra.compat.onnxruntime.model_file import ModelMetadata, NodeArg
from tempra.compat.onnxruntime.options import RunOptions, SessionOptions
from tempra.compat.onnxruntime.providers import (
    get_all_providers,
    get_available_providers,
    get_device,
)
from tempra.compat.onnxruntime.session import InferenceSession
from tempra.compat.onnxruntime.values import (
    OrtDevice,
    OrtMemoryInfo,
    OrtValue,
    SparseTensor,
    copy_tensors,
)

# Tempra's own comparisons look for this, and use what it returns in the stand-in's place.
__tempra_real_package__ = real_package

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "SparseTensor",
    "__version__",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
