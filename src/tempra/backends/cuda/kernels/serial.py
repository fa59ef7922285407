"""Running totals, scatters and suppression. None uses atomics, so results repeat exactly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import spelling
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.serial import NmsKernel, ScanKernel, ScatterKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64
from tempra.symbolic.scalar import Argument, apply

BLOCK = 1024  # elements


@dataclass(frozen=True, kw_only=True)
class RunningRows(Tactic):
    """Each block goes along its rows, and carries their totals from one tile to the next."""

    rows: int
    columns: int

    def write(self, kernel: ScanKernel, out: Writer) -> Dim:
        (rows, columns), values = kernel.result.shape, kernel.result.values
        dtype, shape = values.value.dtype, f"({self.rows}, {self.columns})"
        combined = spelling.function(kernel.function, dtype)
        row = out.tile("x", rows, f"{out.program} * {self.rows}", self.rows, "rows")
        out.wait_for_previous_kernel()
        out.launch_dependents()
        nothing = out.value(scalar.identity(kernel.function, dtype))
        carried = out.let(f"tl.broadcast_to({nothing}, ({self.rows}, 1))")
        with out.block(f"for start in range(0, {out.dim(columns)}, {self.columns})"):
            column = out.tile("y", columns, "start", self.columns, "columns")
            items = out.let(f"tl.broadcast_to({out.value(values[row, column])}, {shape})")
            scan = "cumsum" if kernel.function == "add" else "cumprod"
            running = f"tl.{scan}({items}, 1).to({spelling.type_name(dtype)})"
            out.define(total := Argument(dtype, 0), out.let(combined.format(carried, running)))
            value, at = total.to(kernel.result.buffer.dtype), [row, column]
            code = out.result(kernel.result, at, value, (self.rows, self.columns))
            out.store(kernel.result, at, code)
            whole = f"intrinsics.row_{kernel.function}({items})"
            out.line(f"{carried} = {combined.format(carried, whole)}")
        return dims.ceildiv(rows, self.rows)


@dataclass(frozen=True, kw_only=True)
class ScatterFlat(Tactic):
    """Each element of the updates has a thread. To combine, equal targets must be neighbours."""

    def write(self, kernel: ScatterKernel, out: Writer) -> Dim:
        (count, width), result = kernel.updates.shape, kernel.result
        flat = out.tile("x", count * width, f"{out.program} * {BLOCK}", BLOCK)
        number, column = out.split(flat, (count, width))
        out.wait_for_previous_kernel()
        out.launch_dependents()
        stores, row = kernel.target(number)
        if kernel.function is None:
            value = kernel.updates[number, column]
        else:
            before = kernel.targets[(dims.maximum(number - 1, 0),)]
            is_first = apply(
                "or", scalar.less(number, 1), ~apply("eq", before, kernel.targets[(number,)])
            )
            stores &= is_first
            value = self._combined(kernel, out, (number, row, column), stores, flat)
        offset, _ = result.at([row, column])
        masks = " & ".join([out.value(stores), *out.live(flat)])
        address = f"{out.pointer(result.buffer)} + {out.dim(offset)} + x * 0"
        code = out.rounded(value.to(result.buffer.dtype), result.overflow, (BLOCK,), [masks])
        out.line(f"tl.store({address}, {code}, {masks})")
        return dims.ceildiv(count * width, BLOCK)

    @staticmethod
    def _combined(
        kernel: ScatterKernel,
        out: Writer,
        at: tuple[Dim, Dim, Dim],
        leads: scalar.Scalar,
        flat: Dim,
    ) -> scalar.Scalar:
        """The first thread of each run of equal targets takes in the whole run."""
        (number, row, column), count = at, kernel.updates.shape[0]
        old, own = kernel.result.values[row, column], kernel.targets[(number,)]
        total = out.let(f"tl.broadcast_to({out.value(old)}, ({BLOCK},))")
        busy = out.let(" & ".join([out.value(leads), *out.live(flat), "(x >= 0)"]))
        out.value(own)
        out.line(f"step = tl.full((), 0, tl.{'int64' if out.wide else 'int32'})")
        with out.block(f"while tl.max({busy}.to(tl.int32), 0) > 0"):
            here = number + out.bind("step", 2 * count + 2)
            safe = dims.minimum(here, count - 1)
            is_same = scalar.less(here, count) & apply("eq", kernel.targets[(safe,)], own)
            out.line(f"{busy} = {busy} & {out.value(is_same)}")
            combined = spelling.function(kernel.function or "", old.dtype)
            new = combined.format(total, out.value(kernel.updates[safe, column]))
            out.line(f"{total} = tl.where({busy}, {new}, {total})\nstep += 1")
        out.define(result := Argument(old.dtype, 0), total)
        return result


@dataclass(frozen=True, kw_only=True)
class SuppressRow(Tactic):
    """A block holds a tile of one row's candidates, and each choice strikes out its rivals."""

    def write(self, kernel: NmsKernel, out: Writer) -> Dim:
        (rows, limit), candidates = kernel.result.shape, kernel.candidates.shape[1]
        row, rival = out.bind("row", rows, out.program), Argument(I64, 0)
        out.wait_for_previous_kernel()
        out.launch_dependents()
        chosen = out.let(f"{out.pointer(kernel.result.buffer)} + {out.dim(row * limit)}")
        most = out.dim(limit)
        out.line("count = tl.full((), 0, tl.int32)")
        with out.block(f"for start in range(0, {out.dim(candidates)}, {BLOCK})"):
            place = out.tile("y", candidates, "start", BLOCK)
            box = kernel.candidates[row, place]
            numbers = out.let(f"tl.broadcast_to({out.value(box)}, ({BLOCK},))")
            alive = out.let(
                " & ".join([f"({numbers} >= 0)", f"(count < {most})", *out.live(place)])
            )
            any_alive = f"tl.max({alive}.to(tl.int32), 0)"

            def strike(number: str) -> None:
                out.define(rival, out.let(number))
                out.line(
                    f"{alive} = {alive} & ({out.value(kernel.overlaps(row, box, rival))} == 0)"
                )

            out.line("tl.debug_barrier()")  # one thread stored the choices, and all read them
            with out.block(f"for earlier in range(0, count * {any_alive})"):
                strike(f"tl.load({chosen} + earlier)")
            with out.block(f"while ({any_alive} > 0) & (count < {most})"):
                first = out.let(f"tl.min(tl.where({alive}, y, start + {BLOCK}), 0)")
                number = out.let(f"tl.sum(tl.where(y == {first}, {numbers}, 0), 0)")
                out.line(f"tl.store({chosen} + count, {number})\ncount += 1")
                out.line(f"{alive} = {alive} & (y > {first})")
                strike(number)
        return rows


def running_tactics(kernel: ScanKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    columns = min(power_of_two_above(max(size(kernel.result.shape[1]), 32)), 4 * BLOCK)
    return [
        RunningRows(rows=max(BLOCK // columns, 1), columns=columns, warps=4 + 4 * (columns > BLOCK))
    ]


def scatter_tactics(kernel: ScatterKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    return [ScatterFlat(warps=8)]


def suppression_tactics(kernel: NmsKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    return [SuppressRow(warps=8)]
