"""Where the windows of convolutions and pools lie."""

from __future__ import annotations

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import Ints, one_of
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape


def sliding_windows(
    x: Value,
    kernel: Shape,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str,
    ceil_mode: int,
) -> tuple[tuple[p.Window, ...], Shape]:
    """The window along each spatial axis, and the padding after each.

    For a free size of the kernel, the window's `size` is only the typical one.
    """
    rank = x.rank - 2
    if rank < 1 or len(kernel) != rank:
        raise ShapeError(f"a kernel of {list(kernel)} does not fit the axes of {x.type}")
    for taps in kernel:
        x.graph.require(dims.is_at_most(1, taps), "kernel = {} must be positive", kernel)
    strides, dilations = per_axis("strides", strides, rank), per_axis("dilations", dilations, rank)
    pads = per_axis("pads", pads, 2 * rank, 0)
    odd_pad_first = one_of(
        "auto_pad",
        auto_pad or "NOTSET",
        {"NOTSET": None, "VALID": None, "SAME_UPPER": 0, "SAME_LOWER": 1},
    )
    windows, pads_after = [], []
    for axis, size in enumerate(x.shape[2:]):
        taps, stride = dims.typical(kernel[axis]), strides[axis]
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before: Dim
        after: Dim
        if odd_pad_first is None:
            before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
            room = size + before + after - span
            outputs = room // stride + 1
            if ceil_mode:  # The last window may overhang, but must not start in the end padding.
                outputs = dims.minimum(
                    dims.ceildiv(room, stride) + 1, dims.ceildiv(size + before, stride)
                )
            name = f"a window of {span}" if isinstance(span, int) else "the kernel"
            message = f"{name} does not fit axis {axis + 2} of {{}}"
            x.graph.require(dims.is_at_most(1, outputs), message, x.shape)
        else:
            outputs = dims.ceildiv(size, stride)
            padding = dims.maximum((outputs - 1) * stride + span - size, 0)
            before = (padding + odd_pad_first) // 2
            after = padding - before
        windows.append(p.Window(taps, stride, dilations[axis], before, outputs))
        pads_after.append(after)
    return tuple(windows), tuple(pads_after)


def tap_positions(x: Value, window: p.Window) -> Value:
    """The position that each tap of each output reads, as [outputs, taps]."""
    starts = x.graph.iota(window.outputs).along(0, 2) * window.stride - window.before
    return starts + x.graph.iota(window.size) * window.dilation


def spread(table: Value, axis: int, rank: int) -> Value:
    """One axis' [outputs, taps], shaped to broadcast in [*outputs, *taps] of all the axes."""
    outputs, taps = (p.replaced((1,) * rank, axis, size) for size in table.shape)
    return table.reshape(*outputs, *taps)


def per_axis(name: str, given: Ints, rank: int, default: int = 1) -> Ints:
    if given and len(given) != rank:
        raise ShapeError(f"{name} = {list(given)} must have {rank} elements")
    if default and min(given, default=1) < 1:
        raise ModelError(f"{name} = {list(given)} must be positive")
    return given or (default,) * rank
