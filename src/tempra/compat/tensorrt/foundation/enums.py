"""The enumerations of TensorRT 10.16, with its numbers."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from tempra import plugins


class _Member(IntEnum):
    """A member prints as "Enum.NAME" and is true even if it is 0. Clients rely on both."""

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __format__(self, form: str) -> str:
        return format(str(self), form)

    def __bool__(self) -> bool:
        return True


class _ElementType(_Member):
    @property
    def itemsize(self) -> float:
        return 0.5 if self.name in ("INT4", "FP4") else self.dtype.itemsize

    @property
    def dtype(self) -> Any:
        return plugins.DataType(self).dtype


def _numbered(name: str, members: str | Iterable[str], base: Any = _Member, **aliases: str) -> Any:
    names = members.split() if isinstance(members, str) else list(members)
    numbers = {member: number for number, member in enumerate(names)}
    numbers |= {alias: numbers[member] for alias, member in aliases.items()}
    return base(name, numbers, module=__name__)


# Tensors
DataType = _numbered("DataType", plugins.DataType.__members__, _ElementType)
TensorFormat = _numbered("TensorFormat", plugins.TensorFormat.__members__)
TensorIOMode = _numbered("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _numbered("TensorLocation", "DEVICE HOST")
WeightsRole = _numbered("WeightsRole", "KERNEL BIAS SHIFT SCALE CONSTANT ANY")

# Messages
Severity = _numbered("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")
ErrorCodeTRT = _numbered(
    "ErrorCodeTRT",
    """SUCCESS UNSPECIFIED_ERROR INTERNAL_ERROR INVALID_ARGUMENT INVALID_CONFIG FAILED_ALLOCATION
    FAILED_INITIALIZATION FAILED_EXECUTION FAILED_COMPUTATION INVALID_STATE UNSUPPORTED_STATE""",
)
ErrorCode = _numbered(
    "ErrorCode",
    """SUCCESS INTERNAL_ERROR MEM_ALLOC_FAILED MODEL_DESERIALIZE_FAILED INVALID_VALUE INVALID_GRAPH
    INVALID_NODE UNSUPPORTED_GRAPH UNSUPPORTED_NODE UNSUPPORTED_NODE_ATTR UNSUPPORTED_NODE_INPUT
    UNSUPPORTED_NODE_DATATYPE UNSUPPORTED_NODE_DYNAMIC UNSUPPORTED_NODE_SHAPE REFIT_FAILED""",
)

# Building
BuilderFlag = _numbered(
    "BuilderFlag",
    """FP16 INT8 DEBUG GPU_FALLBACK REFIT DISABLE_TIMING_CACHE TF32 SPARSE_WEIGHTS SAFETY_SCOPE
    OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS DIRECT_IO REJECT_EMPTY_ALGORITHMS
    VERSION_COMPATIBLE EXCLUDE_LEAN_RUNTIME FP8 ERROR_ON_TIMING_CACHE_MISS BF16
    DISABLE_COMPILATION_CACHE STRIP_PLAN REFIT_IDENTICAL WEIGHT_STREAMING INT4 REFIT_INDIVIDUAL
    STRICT_NANS MONITOR_MEMORY FP4 EDITABLE_TIMING_CACHE DISTRIBUTIVE_INDEPENDENCE""",
    WEIGHTLESS="STRIP_PLAN",
)
NetworkDefinitionCreationFlag = _numbered(
    "NetworkDefinitionCreationFlag",
    "EXPLICIT_BATCH STRONGLY_TYPED PREFER_JIT_PYTHON_PLUGINS PREFER_AOT_PYTHON_PLUGINS",
)
OnnxParserFlag = _numbered(
    "OnnxParserFlag",
    """NATIVE_INSTANCENORM ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA REPORT_CAPABILITY_DLA
    ENABLE_PLUGIN_OVERRIDE ADJUST_FOR_DLA""",
)
CalibrationAlgoType = _numbered(
    "CalibrationAlgoType",
    "LEGACY_CALIBRATION ENTROPY_CALIBRATION ENTROPY_CALIBRATION_2 MINMAX_CALIBRATION",
)
DeviceType = _numbered("DeviceType", "GPU DLA")
EngineCapability = _numbered("EngineCapability", "STANDARD SAFETY DLA_STANDALONE")
HardwareCompatibilityLevel = _numbered(
    "HardwareCompatibilityLevel", "NONE AMPERE_PLUS SAME_COMPUTE_CAPABILITY"
)
MemoryPoolType = _numbered(
    "MemoryPoolType",
    "WORKSPACE DLA_MANAGED_SRAM DLA_LOCAL_DRAM DLA_GLOBAL_DRAM TACTIC_DRAM TACTIC_SHARED_MEMORY",
)
PreviewFeature = _numbered(
    "PreviewFeature",
    """PROFILE_SHARING_0806 ALIASED_PLUGIN_IO_10_03 RUNTIME_ACTIVATION_RESIZE_10_10
    MULTIDEVICE_RUNTIME_10_16""",
)
ProfilingVerbosity = _numbered("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED")
QuantizationFlag = _numbered("QuantizationFlag", "CALIBRATE_BEFORE_FUSION")
RuntimePlatform = _numbered("RuntimePlatform", "SAME_AS_BUILD WINDOWS_AMD64")
TacticSource = _numbered(
    "TacticSource", "CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS"
)
TilingOptimizationLevel = _numbered("TilingOptimizationLevel", "NONE FAST MODERATE FULL")

# Running
AllocatorFlag = _numbered("AllocatorFlag", "RESIZABLE")
EngineStat = _numbered("EngineStat", "TOTAL_WEIGHTS_SIZE STRIPPED_WEIGHTS_SIZE")
SeekPosition = _numbered("SeekPosition", "SET CUR END")
TempfileControlFlag = _numbered(
    "TempfileControlFlag", "ALLOW_IN_MEMORY_FILES ALLOW_TEMPORARY_FILES"
)
ExecutionContextAllocationStrategy = _numbered(
    "ExecutionContextAllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED"
)
LayerInformationFormat = _numbered("LayerInformationFormat", "ONELINE JSON")
SerializationFlag = _numbered(
    "SerializationFlag", "EXCLUDE_WEIGHTS EXCLUDE_LEAN_RUNTIME INCLUDE_REFIT"
)

# Plugins
APILanguage = _numbered("APILanguage", "CPP PYTHON")
PluginCreatorVersion = _numbered("PluginCreatorVersion", "V1 V1_PYTHON")

# Layers. The type ONNX is Tempra's own, for a parsed node that is like no layer of TensorRT's.
LayerType = _numbered(
    "LayerType",
    """CONVOLUTION CAST ACTIVATION POOLING LRN SCALE SOFTMAX DECONVOLUTION CONCATENATION ELEMENTWISE
    PLUGIN UNARY PADDING SHUFFLE REDUCE TOPK GATHER MATRIX_MULTIPLY RAGGED_SOFTMAX CONSTANT IDENTITY
    PLUGIN_V2 SLICE SHAPE PARAMETRIC_RELU RESIZE TRIP_LIMIT RECURRENCE ITERATOR LOOP_OUTPUT SELECT
    FILL QUANTIZE DEQUANTIZE CONDITION CONDITIONAL_INPUT CONDITIONAL_OUTPUT SCATTER EINSUM ASSERTION
    ONE_HOT NON_ZERO GRID_SAMPLE NMS REVERSE_SEQUENCE NORMALIZATION PLUGIN_V3 SQUEEZE UNSQUEEZE
    CUMULATIVE DYNAMIC_QUANTIZE ATTENTION_INPUT ATTENTION_OUTPUT ROTARY_EMBEDDING KV_CACHE_UPDATE
    MOE DIST_COLLECTIVE ONNX""",
)
ActivationType = _numbered(
    "ActivationType",
    """RELU SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID SCALED_TANH
    THRESHOLDED_RELU GELU_ERF GELU_TANH""",
)
ElementWiseOperation = _numbered(
    "ElementWiseOperation", "SUM PROD MAX MIN SUB DIV POW FLOOR_DIV AND OR XOR EQUAL GREATER LESS"
)
UnaryOperation = _numbered(
    "UnaryOperation",
    """EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR
    ERF NOT SIGN ROUND ISINF ISNAN""",
)
AttentionNormalizationOp = _numbered("AttentionNormalizationOp", "NONE SOFTMAX")
BoundingBoxFormat = _numbered("BoundingBoxFormat", "CORNER_PAIRS CENTER_SIZES")
CumulativeOperation = _numbered("CumulativeOperation", "SUM")
FillOperation = _numbered("FillOperation", "LINSPACE RANDOM_UNIFORM RANDOM_NORMAL")
GatherMode = _numbered("GatherMode", "DEFAULT ELEMENT ND")
InterpolationMode = _numbered("InterpolationMode", "NEAREST LINEAR CUBIC")
KVCacheMode = _numbered("KVCacheMode", "LINEAR")
LoopOutput = _numbered("LoopOutput", "LAST_VALUE CONCATENATE REVERSE")
MatrixOperation = _numbered("MatrixOperation", "NONE TRANSPOSE VECTOR")
PaddingMode = _numbered(
    "PaddingMode", "EXPLICIT_ROUND_DOWN EXPLICIT_ROUND_UP SAME_UPPER SAME_LOWER"
)
PoolingType = _numbered("PoolingType", "MAX AVERAGE MAX_AVERAGE_BLEND")
ReduceOperation = _numbered("ReduceOperation", "SUM PROD MAX MIN AVG NONE")
ResizeCoordinateTransformation = _numbered(
    "ResizeCoordinateTransformation", "ALIGN_CORNERS ASYMMETRIC HALF_PIXEL"
)
ResizeRoundMode = _numbered("ResizeRoundMode", "HALF_UP HALF_DOWN FLOOR CEIL")
ResizeSelector = _numbered("ResizeSelector", "FORMULA UPPER")
SampleMode = _numbered("SampleMode", "STRICT_BOUNDS WRAP CLAMP FILL REFLECT")
ScaleMode = _numbered("ScaleMode", "UNIFORM CHANNEL ELEMENTWISE")
ScatterMode = _numbered("ScatterMode", "ELEMENT ND")
TopKOperation = _numbered("TopKOperation", "MAX MIN")
TripLimit = _numbered("TripLimit", "COUNT WHILE")


class Flagged:
    """An object whose `flags` is a bit mask, with one bit for each member of an enumeration."""

    __slots__ = ()
    flags: int

    def get_flag(self, flag: int) -> bool:
        return bool(self.flags >> int(flag) & 1)

    def set_flag(self, flag: int) -> None:
        self.flags |= 1 << int(flag)  # type: ignore[misc]

    def clear_flag(self, flag: int) -> None:
        self.flags &= ~(1 << int(flag))  # type: ignore[misc]
