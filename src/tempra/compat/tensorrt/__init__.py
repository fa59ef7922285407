"""The Python API of TensorRT 10, over Tempra. docs/tensorrt.md says what differs.

`network` writes a network out as ONNX, `building` gives that to `tempra.build`, and `execution`
wraps the engine. `plugin` is both `tensorrt.plugin` and the registry. All rest on `foundation`.
"""

# ruff: noqa: F401 - every name here is exported

from tempra import plugins as _plugins
from tempra.compat.tensorrt import plugin
from tempra.compat.tensorrt.building.algorithms import (
    IAlgorithm,
    IAlgorithmContext,
    IAlgorithmSelector,
)
from tempra.compat.tensorrt.building.builder import Builder
from tempra.compat.tensorrt.building.calibration import (
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
)
from tempra.compat.tensorrt.building.config import IBuilderConfig
from tempra.compat.tensorrt.building.profiles import IOptimizationProfile
from tempra.compat.tensorrt.building.progress import IProgressMonitor
from tempra.compat.tensorrt.building.timing_cache import ITimingCache
from tempra.compat.tensorrt.execution.allocators import (
    IGpuAllocator,
    IGpuAsyncAllocator,
    IOutputAllocator,
)
from tempra.compat.tensorrt.execution.context import IExecutionContext, IRuntimeConfig
from tempra.compat.tensorrt.execution.engine import ICudaEngine, ISerializationConfig
from tempra.compat.tensorrt.execution.inspector import EngineInspector
from tempra.compat.tensorrt.execution.kernels import EngineLayer as IAlgorithmVariant
from tempra.compat.tensorrt.execution.kernels import IAlgorithmIOInfo
from tempra.compat.tensorrt.execution.observers import IDebugListener, IProfiler, Profiler
from tempra.compat.tensorrt.execution.refitter import OnnxParserRefitter, Refitter
from tempra.compat.tensorrt.execution.runtime import Runtime
from tempra.compat.tensorrt.foundation import unsupported as _unsupported
from tempra.compat.tensorrt.foundation.enums import (
    ActivationType,
    AllocatorFlag,
    APILanguage,
    AttentionNormalizationOp,
    BoundingBoxFormat,
    BuilderFlag,
    CalibrationAlgoType,
    CumulativeOperation,
    DataType,
    DeviceType,
    ElementWiseOperation,
    EngineCapability,
    EngineStat,
    ErrorCode,
    ErrorCodeTRT,
    ExecutionContextAllocationStrategy,
    FillOperation,
    GatherMode,
    HardwareCompatibilityLevel,
    InterpolationMode,
    KVCacheMode,
    LayerInformationFormat,
    LayerType,
    LoopOutput,
    MatrixOperation,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PaddingMode,
    PluginCreatorVersion,
    PoolingType,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    ReduceOperation,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    RuntimePlatform,
    SampleMode,
    ScaleMode,
    ScatterMode,
    SeekPosition,
    SerializationFlag,
    TacticSource,
    TempfileControlFlag,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    TilingOptimizationLevel,
    TopKOperation,
    TripLimit,
    UnaryOperation,
    WeightsRole,
)
from tempra.compat.tensorrt.foundation.reporting import IErrorRecorder, ILogger, Logger
from tempra.compat.tensorrt.foundation.streams import IStreamReader, IStreamReaderV2, IStreamWriter
from tempra.compat.tensorrt.foundation.values import (
    Dims,
    DimsHW,
    IHostMemory,
    Weights,
    nptype,
    volume,
)
from tempra.compat.tensorrt.network.definition import INetworkDefinition
from tempra.compat.tensorrt.network.layers.arithmetic import (
    IActivationLayer,
    ICastLayer,
    IElementWiseLayer,
    IIdentityLayer,
    IParametricReLULayer,
    IScaleLayer,
    ISelectLayer,
    IUnaryLayer,
)
from tempra.compat.tensorrt.network.layers.attention import (
    IAttention,
    IKVCacheUpdateLayer,
    IRotaryEmbeddingLayer,
)
from tempra.compat.tensorrt.network.layers.base import ILayer
from tempra.compat.tensorrt.network.layers.conditionals import (
    IAssertionLayer,
    IConditionLayer,
    IIfConditional,
    IIfConditionalBoundaryLayer,
    IIfConditionalInputLayer,
    IIfConditionalOutputLayer,
)
from tempra.compat.tensorrt.network.layers.constants import IConstantLayer, IFillLayer, IShapeLayer
from tempra.compat.tensorrt.network.layers.indexing import (
    IGatherLayer,
    INMSLayer,
    INonZeroLayer,
    IOneHotLayer,
    IReverseSequenceLayer,
    IScatterLayer,
)
from tempra.compat.tensorrt.network.layers.loops import (
    IIteratorLayer,
    ILoop,
    ILoopBoundaryLayer,
    ILoopOutputLayer,
    IRecurrenceLayer,
    ITripLimitLayer,
)
from tempra.compat.tensorrt.network.layers.movement import (
    IConcatenationLayer,
    IPaddingLayer,
    IShuffleLayer,
    ISliceLayer,
    ISqueezeLayer,
    IUnsqueezeLayer,
)
from tempra.compat.tensorrt.network.layers.plugins import IPluginV2Layer, IPluginV3Layer
from tempra.compat.tensorrt.network.layers.quantization import (
    IDequantizeLayer,
    IDynamicQuantizeLayer,
    IQuantizeLayer,
)
from tempra.compat.tensorrt.network.layers.reductions import (
    ICumulativeLayer,
    IEinsumLayer,
    ILRNLayer,
    IMatrixMultiplyLayer,
    INormalizationLayer,
    IRaggedSoftMaxLayer,
    IReduceLayer,
    ISoftMaxLayer,
    ITopKLayer,
)
from tempra.compat.tensorrt.network.layers.sampling import IGridSampleLayer, IResizeLayer
from tempra.compat.tensorrt.network.layers.windows import (
    IConvolutionLayer,
    IDeconvolutionLayer,
    IPoolingLayer,
)
from tempra.compat.tensorrt.network.model_reader import ParserError
from tempra.compat.tensorrt.network.parser import OnnxParser, get_nv_onnx_parser_version
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.compat.tensorrt.plugin.bases import (
    InterfaceInfo,
    IPluginCapability,
    IPluginCreator,
    IPluginCreatorInterface,
    IPluginCreatorV3One,
    IPluginResource,
    IPluginV2,
    IPluginV3,
    IPluginV3OneBuild,
    IPluginV3OneBuildV2,
    IPluginV3OneCore,
    IPluginV3OneRuntime,
    IVersionedInterface,
)
from tempra.compat.tensorrt.plugin.registry import (
    IPluginRegistry,
    get_builder_plugin_registry,
    get_plugin_registry,
    init_libnvinfer_plugins,
)
from tempra.compat.tensorrt.plugin.tensors import KernelLaunchParams
from tempra.plugins import (
    DimensionOperation,
    DimsExprs,
    DynamicPluginTensorDesc,
    PluginCapabilityType,
    PluginField,
    PluginFieldCollection,
    PluginFieldType,
    PluginTensorDesc,
)

__version__ = "10.16.0"

float32, float16, int8, int32, bool, uint8, fp8, bfloat16, int64, int4, fp4, e8m0 = DataType

Dims2 = Dims3 = Dims4 = Permutation = Dims
ResizeMode, SliceMode = InterpolationMode, SampleMode
IAttentionBoundaryLayer = IAttentionInputLayer = IAttentionOutputLayer = IAttention
NodeIndices = SubGraphCollection = list
PluginFieldCollection_ = PluginFieldCollection

IDimensionExpr, IExprBuilder = _plugins.DimensionExpr, _plugins.tensors.ExprBuilder
IPluginV2Ext = IPluginV2DynamicExt = IPluginV2DynamicExtBase = IPluginV2
IPluginResourceContext, TensorRTPhase = _plugins.classes.ResourceContext, _plugins.Phase


def __getattr__(name: str) -> object:
    if name in _unsupported.REFUSED_NAMES:
        raise _unsupported.refusal(f"tensorrt.{name}", _unsupported.REFUSED_NAMES[name])
    raise AttributeError(f"module 'tensorrt' has no attribute {name!r}")
