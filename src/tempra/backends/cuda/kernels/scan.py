"""Running totals along rows. Lowering has cut a long row into chunks that run side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import spelling
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.serial import ScanKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.scalar import Argument

BLOCK = 1024  # elements


@dataclass(frozen=True, kw_only=True)
class ScanRows(Tactic):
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


def scan_tactics(kernel: ScanKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    columns = min(power_of_two_above(max(size(kernel.result.shape[1]), 32)), 4 * BLOCK)
    return [
        ScanRows(rows=max(BLOCK // columns, 1), columns=columns, warps=4 + 4 * (columns > BLOCK))
    ]
