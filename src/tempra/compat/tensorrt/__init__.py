"""The Python API of TensorRT 10, over Tempra. docs/migrating.md says what differs."""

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
from tempra.compat.tensorrt.execution.context import (
    IDebugListener,
    IExecutionContext,
    IOutputAllocator,
    IProfiler,
)
from tempra.compat.tensorrt.execution.engine import ICudaEngine, ISerializationConfig
from tempra.compat.tensorrt.execution.inspector import EngineInspector
from tempra.compat.tensorrt.execution.refitter import OnnxParserRefitter, Refitter
from tempra.compat.tensorrt.execution.runtime import IStreamReader, IStreamReaderV2, Runtime
from tempra.compat.tensorrt.foundation.enums import (
    ActivationType,
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    DeviceType,
    ElementWiseOperation,
    EngineCapability,
    ErrorCode,
    ErrorCodeTRT,
    ExecutionContextAllocationStrategy,
    GatherMode,
    HardwareCompatibilityLevel,
    InterpolationMode,
    LayerInformationFormat,
    LayerType,
    MatrixOperation,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PaddingMode,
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
    SerializationFlag,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    TilingOptimizationLevel,
    TopKOperation,
    UnaryOperation,
    WeightsRole,
)
from tempra.compat.tensorrt.foundation.reporting import IErrorRecorder, ILogger, Logger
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
    IDequantizeLayer,
    IElementWiseLayer,
    IIdentityLayer,
    IQuantizeLayer,
    IScaleLayer,
    ISelectLayer,
    IUnaryLayer,
)
from tempra.compat.tensorrt.network.layers.base import ILayer
from tempra.compat.tensorrt.network.layers.movement import (
    IConcatenationLayer,
    IConstantLayer,
    IGatherLayer,
    IResizeLayer,
    IShapeLayer,
    IShuffleLayer,
    ISliceLayer,
)
from tempra.compat.tensorrt.network.layers.plugins import IPluginV2Layer, IPluginV3Layer
from tempra.compat.tensorrt.network.layers.reductions import (
    IMatrixMultiplyLayer,
    INormalizationLayer,
    IReduceLayer,
    ISoftMaxLayer,
    ITopKLayer,
)
from tempra.compat.tensorrt.network.layers.windows import (
    IConvolutionLayer,
    IDeconvolutionLayer,
    IPoolingLayer,
)
from tempra.compat.tensorrt.network.parser import OnnxParser, ParserError
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.compat.tensorrt.plugin.registry import (
    IPluginCreator,
    IPluginCreatorV3One,
    IPluginRegistry,
    get_plugin_registry,
    init_libnvinfer_plugins,
)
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
ResizeMode, SliceMode, Profiler = InterpolationMode, SampleMode, IProfiler
PluginFieldCollection_ = PluginFieldCollection

IDimensionExpr, IExprBuilder = _plugins.DimensionExpr, _plugins.tensors.ExprBuilder
IPluginV2 = IPluginV2Ext = IPluginV2DynamicExt = _plugins.PluginV2
IPluginV3, IPluginV3OneCore = _plugins.PluginV3, _plugins.PluginV3Core
IPluginV3OneBuild = IPluginV3OneBuildV2 = _plugins.PluginV3Build
IPluginV3OneRuntime, TensorRTPhase = _plugins.PluginV3Runtime, _plugins.Phase
IPluginResourceContext = _plugins.classes.ResourceContext


class ILoop:
    """Tools test layers' attributes against it. A parsed Loop is one layer, so there are none."""
