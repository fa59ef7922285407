"""Warp-specialized products, in Gluon, for Hopper."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cuda.kernels.matmul import PackedMatmul, finished
from tempra.backends.cuda.kernels.tma_convolution import TmaConvolution
from tempra.backends.cuda.kernels.tma_matmul import (
    Tile,
    TmaMatmul,
    descriptor,
    matrix_map,
    tma_addends,
    written_by,
)
from tempra.backends.cuda.targets import REGISTERS
from tempra.backends.cuda.triton.spelling import type_name
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import Lazy
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import U8

WARPGROUP = 128  # threads
PRODUCER_REGISTERS, MOST_REGISTERS = 32, 240  # of a thread
SCRATCH_REGISTERS = 56  # that an epilogue needs beside its sums and what it has loaded


@dataclass(frozen=True, kw_only=True)
class PingPong(TmaMatmul):
    """One warp, the producer, keeps a ring of `stages` filled with operands.

    The `consumers` are warpgroups that take a block's tiles in turn. One has the tensor cores while
    the others run their epilogues. The first stages get their weights before the previous kernel
    ends, which is what a product with one tile for each block gains.
    """

    consumers: int
    is_gluon = True

    @property
    def registers(self) -> int:
        """The producer's warp is one of a whole warpgroup, which gives up most of its share."""
        return REGISTERS // (self.blocks_per_sm * (self.consumers + 1) * WARPGROUP) // 8 * 8

    @property
    def consumer_registers(self) -> int:
        spare = self.registers * (self.consumers + 1) - PRODUCER_REGISTERS
        return min(spare // self.consumers // 8 * 8, MOST_REGISTERS)

    def write(self, kernel: PackedMatmul, out: Writer) -> Dim:
        assert self.split == 1
        rings = {"lefts": (self.left_map(kernel), self.stages)}
        rings |= {f"{x}_rights": (b, self.stages) for x, b in self.right_maps(kernel).items()}
        for view, ring in staging_rings(kernel):
            box = self.rows_map(kernel, view, self.width(kernel))
            rings.setdefault(ring, (box, self.consumers * self.pieces))
        barriers = dict.fromkeys(("full", "empty"), self.stages)
        barriers |= dict.fromkeys(("turns", "fetched"), self.consumers)
        for name, (box, count) in rings.items():
            out.line(f"{name} = hopper.tiles({descriptor(out, box)}, {count})")
        for name, count in barriers.items():
            out.line(f"{name} = hopper.barriers({count})")
        with out.function("produce", [*rings, *barriers]):
            self._produce(out, kernel)
        with out.function("consume", [*rings, *barriers, "consumer"]):
            self._consume(out, kernel)
        shared, others = ", ".join([*out.everywhere, *rings, *barriers]), self.consumers - 1
        consumers = ", ".join(f"(consume, ({shared}, {n}))" for n in range(self.consumers))
        warps = [*[self.warps] * others, 1]
        registers = [*[self.consumer_registers] * others, PRODUCER_REGISTERS]
        out.line(
            f"hopper.warp_specialize([{consumers}, (produce, ({shared}))], {warps}, {registers})"
        )
        return self.blocks(out, kernel)

    def _produce(self, out: Writer, kernel: PackedMatmul) -> None:
        steps, count = self.steps(out, kernel), out.dim(self.tiles(kernel))
        size = (self.rows + self.columns) * self.depth * kernel.precision.itemsize

        def claim_and_fetch_rights(tile: Tile, step: Dim, use: str) -> None:
            out.line(f"hopper.wait(empty, {use} - {self.stages})")
            out.line(f"hopper.expect(full, {use}, {size})")
            for total, box in self.right_maps(kernel).items():
                source = f"{descriptor(out, box)}, {self.right(out, tile, total, step)}"
                out.line(f"hopper.fetch({source}, {total}_rights, {use}, full, {use})")

        early = out.dim(dims.minimum(steps, self.stages) * kernel.b.is_constant)
        first = self.tile_at(out, kernel, "tl.program_id(0)")
        with out.block(f"for step in range({early})"):
            claim_and_fetch_rights(first, out.bind("step", steps), "step")
        out.wait_for_previous_kernel()
        out.line("use = 0")
        with out.block(f"for turn in range(tl.program_id(0), {count}, tl.num_programs(0))"):
            tile = self.tile_at(out, kernel, "turn")
            with out.block(f"for step in range({out.dim(steps)})"):
                step = out.bind("step", steps)
                with out.block(f"if use >= {early}"):
                    claim_and_fetch_rights(tile, step, "use")
                box, place = self.left_map(kernel), self.left(out, kernel, tile, step)
                out.line(f"hopper.fetch({descriptor(out, box)}, {place}, lefts, use, full, use)")
                out.line("use += 1")

    def _consume(self, out: Writer, kernel: PackedMatmul) -> None:
        """`number` counts the block's tiles."""
        count, blocks = out.dim(self.tiles(kernel)), "tl.num_programs(0)"
        out.line("number = consumer + 0")
        turns = f"tl.program_id(0) + consumer * {blocks}, {count}, {self.consumers} * {blocks}"
        with out.block(f"for turn in range({turns})"):
            tile = self.tile_at(out, kernel, "turn")
            positions = self.positions(out, kernel, tile)
            for piece, at in enumerate(positions):
                for n, addend in enumerate(tma_addends(kernel)):
                    out.define(addend[at].to(addend.dtype), f"addend{n}_{piece}")
            early = self._to_preload(kernel, positions)
            for value in early:
                out.preload(value, weights_only=True)
            out.wait_for_previous_kernel()
            self._fetch_addends(out, kernel, tile)
            for value in early:
                out.preload(value, weights_only=False)
            self._multiply(out, kernel)
            with out.block(f"if turn + {blocks} >= {count}"):
                out.launch_dependents()
            self._finish(out, kernel, tile, positions)
            out.line(f"number += {self.consumers}")
        out.line("hopper.wait_for_stores()")

    def _to_preload(self, kernel: PackedMatmul, positions: list[list[Dim]]) -> list[scalar.Scalar]:
        """The epilogue's formulas, if what they load can wait in registers."""
        values, (_, down, across) = kernel.result.values, kernel.result.values.axes
        rows, columns = self.rows // 32, self.columns // kernel.gates // 4  # of a thread
        held = sum(
            rows ** (down in load.variables) * columns ** (across in load.variables)
            for load in values.loads
        )
        held += rows * (self.columns // 4 - columns * len(tma_addends(kernel)))
        fits = held + SCRATCH_REGISTERS <= self.consumer_registers
        return [values[at] for at in positions] * fits

    def _fetch_addends(self, out: Writer, kernel: PackedMatmul, tile: Tile) -> None:
        if not (addends := tma_addends(kernel)):
            return
        size = self.rows * self.columns // kernel.gates * sum(x.dtype.itemsize for x in addends)
        out.line(f"hopper.wait_for_stores()\nhopper.expect(fetched, number, {size})")
        for piece in range(self.pieces):
            for view, ring in staging_rings(kernel)[: len(addends)]:
                slot = self._slot(out, kernel, view, ring, tile, piece)
                out.line(f"hopper.fetch({slot}, fetched, number)")

    def _multiply(self, out: Writer, kernel: PackedMatmul) -> None:
        """A stage is released once the next one's products have started."""
        steps, totals = out.dim(self.steps(out, kernel)), ", ".join(self.parts)
        multiply = "multiply_unsigned" if kernel.precision == U8 else "multiply"
        if self.consumers > 1:
            out.line("hopper.wait(turns, number - 1)")
        for total, (_, width) in self.parts.items():
            zeros = f"hopper.zeros({self.rows}, {width}, {type_name(kernel.total.dtype)}, lefts)"
            out.line(f"{total}_so_far = hopper.start({zeros})")
        sums = f"({''.join(f'{total}_so_far,' for total in self.parts)})"
        with out.block(f"for step in range({steps})"):
            out.line(f"use = number * {steps} + step\nhopper.wait(full, use)")
            for x in self.parts:
                out.line(f"{x}_so_far = hopper.{multiply}(lefts, {x}_rights, use, {x}_so_far)")
            out.line(f"{totals} = hopper.finished({sums}, {len(self.parts)})")
            for total in self.parts:
                out.line(f"{total}_so_far = hopper.start({total})")
            out.line("hopper.signal(empty, use - 1, step > 0)")
        if self.consumers > 1:
            out.line("hopper.signal(turns, number, True)")
        out.line(f"{totals} = hopper.finished({sums}, 0)")
        out.line(f"hopper.signal(empty, (number + 1) * {steps} - 1, True)")

    def _finish(
        self, out: Writer, kernel: PackedMatmul, tile: Tile, positions: list[list[Dim]]
    ) -> None:
        columns, rings = self.columns // self.pieces, staging_rings(kernel)
        addends, results = rings[: len(tma_addends(kernel))], rings[len(tma_addends(kernel)) :]
        out.line("hopper.wait(fetched, number)" if addends else "hopper.wait_for_stores()")
        for piece, (at, sums) in enumerate(zip(positions, self.sums(out, kernel), strict=True)):
            for n, (_, ring) in enumerate(addends):
                slot = f"consumer * {self.pieces} + {piece}"
                out.line(f"addend{n}_{piece} = hopper.read({ring}, {slot}, {sums})")
            ((store, code),) = finished(out, kernel, at, sums, self.rows, columns)
            if results:
                out.line(
                    f"hopper.store({self._slot(out, kernel, *results[0], tile, piece)}, {code})"
                )
            else:
                out.store(store, at, code)

    def _slot(
        self, out: Writer, kernel: PackedMatmul, view: Lazy, ring: str, tile: Tile, piece: int
    ) -> str:
        """The two ends of a piece's copy: a descriptor and a place, and a ring and a slot."""
        box = descriptor(out, self.rows_map(kernel, view, self.width(kernel)))
        place = self.place(out, kernel, tile, piece)
        return f"{box}, {place}, {ring}, consumer * {self.pieces} + {piece}"


@dataclass(frozen=True, kw_only=True)
class PingPongConvolution(PingPong, TmaConvolution):
    """With a convolution's boxes of pixels for rows."""


def staging_rings(kernel: PackedMatmul) -> list[tuple[Lazy, str]]:
    """The addends, and then the result if TMA can store it, each with its place in shared memory.

    The result takes that of an addend of its own type.
    """
    rings = [(addend, f"addends{n}") for n, addend in enumerate(tma_addends(kernel))]
    if matrix_map(written := written_by(kernel)):
        alike = (ring for addend, ring in rings if addend.dtype == kernel.result.buffer.dtype)
        rings.append((written, next(alike, "results")))
    return rings
