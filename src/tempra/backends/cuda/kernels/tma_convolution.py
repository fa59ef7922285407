"""Convolutions whose patches TMA gathers, padding and all."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from tempra.backends.cuda.kernels.matmul import PackedMatmul
from tempra.backends.cuda.kernels.tma_matmul import (
    Tile,
    TmaMatmul,
    coordinates,
    matrix_map,
    tensor_map,
    tma_addends,
    written_by,
)
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import Lazy, flatten, pointwise, unflatten
from tempra.lowering.kernels import ConvKernel
from tempra.program.records import TensorMap
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.scalar import Scalar


@dataclass(frozen=True, kw_only=True)
class TmaConvolution(TmaMatmul):
    """A tile's rows are a `box` of images, rows and columns. Each tap reads that box, shifted."""

    box: tuple[int, ...]

    def row_tiles(self, kernel: PackedMatmul) -> Dim:
        return dims.product(self._grid(kernel))

    def corner(self, out: Writer, kernel: PackedMatmul, number: str) -> list[str]:
        (_, down, across), number = map(out.dim, self._grid(kernel)), out.let(number)
        places = (
            f"{number} // {across} // {down}",
            f"{number} // {across} % {down}",
            f"{number} % {across}",
        )
        return [out.let(f"{at} * {side}") for at, side in zip(places, self.box, strict=True)]

    def rows_map(self, kernel: PackedMatmul, matrices: Lazy, width: int) -> TensorMap | None:
        return tensor_map(matrices.reshaped(*_image(kernel).result.shape), (*self.box, width))

    def row_axis(self, out: Writer, kernel: PackedMatmul, tile: Tile) -> Dim:
        """Pixels beyond the image repeat its last ones, so the epilogue's loads need no masks."""
        pixels = _image(kernel).result.shape[:-1]
        position, corner = [], tile.corner
        for n, (start, side, extent) in enumerate(zip(corner, self.box, pixels, strict=True)):
            step = f"tl.arange(0, {self.rows})[:, None] // {math.prod(self.box[n + 1 :])} % {side}"
            code = f"tl.minimum({start} + {step}, {out.dim(extent - 1)})" if side > 1 else start
            position.append(0 if extent == 1 else out.bind(f"pixel{n}", extent, code))
        return flatten(position, pixels)

    def left_map(self, kernel: PackedMatmul) -> TensorMap | None:
        conv, (images, height, width) = _image(kernel), self.box
        phase = [1] * (conv.windows[0].stride > 1)
        return tensor_map(_by_phases(conv), (images, height, *phase, width, self.depth))

    def left(self, out: Writer, kernel: PackedMatmul, tile: Tile, step: Dim) -> str:
        conv, corner = _image(kernel), tile.corner
        (down, across), channels = conv.windows, conv.x.shape[3]
        *tap, part = unflatten(step, (down.size, across.size, channels // self.depth))
        y, x = down.source(0, tap[0]), across.source(0, tap[1])
        pixel = _pixel_stride(conv)
        phase = [out.dim(y % down.stride)] if down.stride > 1 else []
        place = [
            corner[0],
            f"{corner[1]} + {out.dim(y // down.stride)}",
            *phase,
            f"{corner[2]} + {out.dim(x // across.stride)}",
            out.dim(x % across.stride * pixel + part * self.depth),
        ]
        return coordinates(out, *place)

    def _grid(self, kernel: PackedMatmul) -> Shape:
        return tuple(map(dims.ceildiv, _image(kernel).result.shape, self.box))


def can_gather_with_tma(kernel: PackedMatmul) -> bool:
    conv = kernel.image
    if (
        not conv
        or kernel.chunk_sums
        or conv.groups > 1
        or len(conv.windows) != 2
        or conv.x.shape[3] % 32 != 0
    ):
        return False
    if not conv.x.access or not isinstance(conv.x.stride(2), int) or conv.x.stride(3) != 1:
        return False
    if any(size % w.stride != 0 for size, w in zip(conv.x.shape[1:], conv.windows, strict=False)):
        return False
    matrices = (written_by(kernel), *tma_addends(kernel))
    images = (x.reshaped(*conv.result.shape) for x in matrices)
    return (
        kernel.result.shape[1] != 1
        and all(map(tensor_map, (_by_phases(conv), *images)))
        and matrix_map(kernel.b.transposed(0, 2, 1)) is not None
    )


def best_box(pixels: list[int], rows: int) -> tuple[tuple[int, ...], int]:
    """The box of that many pixels that covers [images, height, width] in the fewest tiles."""

    def tiles(box: tuple[int, ...]) -> int:
        return math.prod(-(-size // side) for size, side in zip(pixels, box, strict=True))

    sides = [2**n for n in range(rows.bit_length())]
    boxes = (box for box in itertools.product(sides, repeat=3) if math.prod(box) == rows)
    box = min(boxes, key=lambda box: (tiles(box), -box[2], -box[1]))
    return box, tiles(box)


def _image(kernel: PackedMatmul) -> ConvKernel:
    assert kernel.image is not None
    return kernel.image


def _pixel_stride(conv: ConvKernel) -> int:
    return dims.typical(conv.x.stride(2) or conv.x.shape[3])


def _by_phases(conv: ConvKernel) -> Lazy:
    """The input with each stride as an axis of its own, so that a box takes every other pixel.

    The last axis runs through the pixels of one stride, and through any gaps between them.
    """
    (images, height, width, channels), (down, across) = conv.x.shape, conv.windows
    rows = (height // down.stride, down.stride) if down.stride > 1 else (height,)
    x = conv.x.reshaped(images, *rows, width // across.stride, across.stride, channels)
    span = (across.stride - 1) * _pixel_stride(conv) + channels
    (access,) = x.loads

    def element(at: tuple[Dim, ...]) -> Scalar:
        start: dims.Substitution = dict(zip(x.axes, (*at[:-1], 0, 0), strict=True))
        return scalar.load(access.buffer, dims.substitute(access.offset, start) + at[-1])

    return pointwise((*x.shape[:-2], span), element)
