"""Normalizations. Their statistics are never in half precision, whatever `stash_type` says."""

from __future__ import annotations

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import Ints, element_type, importer
from tempra.importer.standard.math.reductions import lp_norm
from tempra.symbolic import dims
from tempra.symbolic.dtypes import computed_as


@importer("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    axes, stash = tuple(range(x.axis(axis), x.rank)), element_type(stash_type or 1)
    scaled = x.apply(p.Normalize(axes, epsilon)) * scale
    mean, variance = _moments(x, axes)
    factor = 1 / (variance + epsilon).map("sqrt")
    result = scaled if bias is None else scaled + bias
    return result.no_larger_than(x), mean.cast(stash), factor.cast(stash)


@importer("RMSNormalization", since=23)
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes = tuple(range(x.axis(axis), x.rank))
    unit = x.apply(p.Normalize(axes, epsilon, centred=False))
    return (unit.cast(scale.dtype) * scale).no_larger_than(x)


@importer("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    unit = x.apply(p.Normalize(tuple(range(x.axis(2), x.rank)), epsilon))
    return _affine(unit, scale, bias)


@importer("GroupNormalization", since=21)
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    groups = _in_groups(x, num_groups)
    unit = groups.apply(p.Normalize(tuple(range(2, groups.rank)), epsilon)).reshape(*x.shape)
    return _affine(unit, scale, bias)


@importer("GroupNormalization", since=18)
def group_norm_18(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """The scale and the bias are for each group, not for each channel."""
    return instance_norm(_in_groups(x, num_groups), scale, bias, epsilon=epsilon).reshape(*x.shape)


@importer("BatchNormalization")
def batch_norm_7(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    outputs: int,
) -> Value:
    if outputs > 1:
        raise ModelError("training mode is not supported", hint="export the model in eval mode")
    rows = x if spatial else x.reshape(*x.shape[:1], dims.product(x.shape[1:]))
    return batch_norm(rows, scale, bias, mean, variance, epsilon=epsilon)[0].reshape(*x.shape)


@importer("BatchNormalization", since=14)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    wide, axis = computed_as(x.dtype), x.axis(min(1, x.rank - 1))
    statistics, running = [mean, variance], []
    if training_mode:
        moments = _moments(x, tuple(n for n in range(x.rank) if n != axis))
        statistics = [moment.reshape(moment.size) for moment in moments]
        for old, new in zip((mean, variance), statistics, strict=True):
            running.append(old * momentum + (new * (1 - momentum)).cast(old.dtype))
    scale, bias, mean, variance = (v.cast(wide) for v in (scale, bias, *statistics))
    factor = scale / (variance + epsilon).map("sqrt")
    shift = bias - mean * factor
    return [_affine(x.cast(wide), factor, shift, axis).cast(x.dtype), *running]


@importer("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = _moments(x, axes or tuple(range(x.rank)))
    return ((x.cast(mean.dtype) - mean) / (variance.map("sqrt") + epsilon)).cast(x.dtype)


@importer("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = lp_norm(x, p, lambda terms: terms.reduce("add", [axis]))
    return norm.map("eq", 0).select(0, x.cast(norm.dtype) / norm).cast(x.dtype)


@importer("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size < 1:
        raise ModelError(f"size = {size} must be positive")
    wide = x.cast(computed_as(x.dtype))
    window = p.Window(size, 1, 1, (size - 1) // 2, x.shape[x.axis(1)])
    lines = (wide * wide).reshape(*x.shape[:2], dims.product(x.shape[2:])).swap_last()
    energy = lines.apply(p.Pool("add", (window,))).swap_last().reshape(*x.shape)
    return (wide * ((energy * (alpha / size) + bias).map("log") * -beta).map("exp")).cast(x.dtype)


def _affine(x: Value, scale: Value, bias: Value, axis: int = 1) -> Value:
    return (x * scale.along(axis, x.rank) + bias.along(axis, x.rank)).no_larger_than(x)


def _moments(x: Value, axes: Ints) -> tuple[Value, Value]:
    wide = x.cast(computed_as(x.dtype))
    mean = wide.mean(axes)
    return mean, ((wide - mean) * (wide - mean)).mean(axes)


def _in_groups(x: Value, count: int) -> Value:
    return x.unflattened(1, count, x.shape[x.axis(1)] // max(count, 1))
