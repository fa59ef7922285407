"""A depthwise convolution and the products on either side of it, run depth-first."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tempra.backends.cpu.kernels.depthwise import Depthwise
from tempra.backends.cpu.kernels.matmul import TiledProduct
from tempra.backends.cpu.kernels.tiles import RowBlocks
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.backends.cpu.machines import Machine
from tempra.lowering.formulas.lazy import Lazy, flatten, position_in, stored_in
from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Kernel, Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import F32, I64


@dataclass(frozen=True)
class Chain(Task):
    """project(middle(expand(x))), a row of the image at a time, so wide tensors are never stored.

    Expanded rows go round a ring in scratch memory, which holds one window's worth. A thread that
    carries on from its last row finds most of the window there; otherwise it computes all of it.
    Either product may be missing.
    """

    kind = "depthwise chain"

    expand: TiledProduct | None
    middle: Depthwise
    project: TiledProduct | None

    @property
    def operands(self) -> tuple[Lazy, ...]:
        stages = (stage for stage in (self.expand, self.middle, self.project) if stage)
        return tuple(x for stage in stages for x in (*stage.operands, stage.result.values))

    @property
    def multiplications(self) -> Dim:
        stages = (self.expand, self.middle, self.project)
        return dims.total(stage.multiplications for stage in stages if stage)

    def emit(self, f: Routine) -> None:
        middle, window = self.middle, self.middle.windows[0]
        images, height, width, channels = middle.result.shape
        _, in_height, in_width, _ = middle.x.shape
        span = window.dilation * (window.size - 1) + 1
        slots = 1 << (span - 1).bit_length()
        ring = f.scratch(slots * in_width * channels if self.expand else 0)
        line = f.scratch(width * channels if self.project else 0)
        _, y, x, c = position_in(middle.x.shape)
        if self.expand:
            in_ring = scalar.load(ring, (y % slots * in_width + x) * channels + c)
            middle = replace(middle, x=replace(middle.x, value=in_ring))
        if self.project:
            offset = flatten(position_in(middle.result.shape)[2:], (width, channels))
            middle = replace(middle, result=_redirected(middle.result, line, offset))

        for (image,), start, stop in f.share((images,), height, width * channels * 4):
            for y in f.loop(stop, start):
                if self.expand:
                    top, key = window.source(y, 0), image * (height + 1) + y
                    kept = f.let(f.last_was(key) * max(span - window.stride, 0))
                    f.remember(key + 1)
                    first = f.let(dims.maximum(top + kept, 0))
                    for row in f.loop(dims.minimum(top + span, in_height), first):
                        pixel = f.let((image * in_height + row) * in_width)
                        _, m, n = position_in(self.expand.result.shape)
                        offset = (f.let(row % slots * in_width) + m - pixel) * channels + n
                        result = _redirected(self.expand.result, ring, offset)
                        _emit_pixels(f, replace(self.expand, result=result), pixel, in_width)
                middle.emit_row(f, (image, y), 0, None)
                if self.project:
                    pixel = f.let((image * height + y) * width)
                    _, m, k = position_in(self.project.left.shape)
                    in_line = scalar.load(line, (m - pixel) * channels + k)
                    left = replace(self.project.left, value=in_line)
                    _emit_pixels(f, replace(self.project, left=left), pixel, width)


def _redirected(store: Store, buffer: Buffer, offset: Dim) -> Store:
    return Store(buffer, Lazy(store.shape, scalar.index(offset), I64), store.values)


def _emit_pixels(f: Routine, product: TiledProduct, first: Dim, count: Dim) -> None:
    blocks = RowBlocks(count, product.most_rows(f.machine), product.tile)
    for number in f.loop(blocks.count):
        rows = blocks.block(f, number)
        product.emit_block(f, 0, replace(rows, first=f.let(first + rows.first)), 0, None)


def chained(graph: KernelGraph, machine: Machine) -> list[Kernel]:
    """Join neighbours around each depthwise convolution whose image would overflow the cache."""

    def feeds(source: Kernel, view: Lazy, reader: Kernel, product: Kernel) -> bool:
        """Whether all that reads the source's result is `view`, which takes it as it lies."""
        buffer = source.result.buffer
        return (
            isinstance(product, TiledProduct)
            and product.fits_cache(machine)
            and not product.staged
            and product.result.shape[0] == 1
            and (buffer.role, buffer.dtype) == (Role.ACTIVATION, F32)
            and len(graph.readers.get(buffer, ())) == 1
            and view.value is stored_in(buffer, view.shape).value
            and buffer.size == dims.product(view.shape)
            and view.shape[-1] == source.result.shape[-1]
            and _is_dense(source.result)
            and all(load.buffer != buffer for load in reader.result.values.loads)
        )

    done: list[Kernel] = []
    for task in (kernel for kernel in graph.kernels if not kernel.runs_at_load):
        last = done[-1] if done else None
        if isinstance(last, TiledProduct) and isinstance(task, Depthwise):
            if _is_large(task.x.shape, machine) and feeds(last, task.x, task, last):
                done.pop()
                task = Chain(task.result, last, task, None)
        elif isinstance(task, TiledProduct) and isinstance(last, (Chain, Depthwise)):
            chain = last if isinstance(last, Chain) else Chain(last.result, None, last, None)
            is_worth = not chain.project and _is_large(chain.result.shape, machine)
            if is_worth and len(task.left.shape) == 3 and feeds(last, task.left, task, task):
                done.pop()
                task = replace(chain, result=task.result, project=task)
        done.append(task)
    return [*(kernel for kernel in graph.kernels if kernel.runs_at_load), *done]


def _is_dense(store: Store) -> bool:
    position = position_in(store.shape)
    return store.at(position)[0] == flatten(position, store.shape)


def _is_large(shape: Shape, machine: Machine) -> bool:
    """Whether these are images that overflow the cache, with rows that fill a few tiles."""
    is_wide = len(shape) == 4 and dims.typical(shape[2]) >= 16
    return is_wide and 4 * dims.typical(dims.product(shape)) > machine.cache // 2
