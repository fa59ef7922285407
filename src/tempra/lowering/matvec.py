"""Products with a single row, as loops: each result is a sum over one column of the weights."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.graph.encoded import CodeFormat
from tempra.lowering.formulas.encoded import CodeLayout
from tempra.lowering.kernels import Kernel, MatmulKernel
from tempra.symbolic import scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, DType
from tempra.symbolic.scalar import Apply, Reduction, Scalar


@dataclass(frozen=True)
class MatvecKernel(Kernel):
    """A loop over one axis, whose sums have fixed lengths and read weights that nothing reuses."""


@dataclass(frozen=True, eq=False)
class PackedWeight(Scalar):
    """An encoded weight that is left for the template to decode, a run of codes at a time.

    It is the second factor of a sum's terms, and that sum's axis picks its code. The codes of a run
    share a scale, a zero and an offset, and the few words that start at `first_word`.
    """

    format: CodeFormat
    layout: CodeLayout
    precision: DType  # of the first factor
    first_word: Scalar
    parameters: tuple[Scalar, ...]

    @property
    def run(self) -> int:
        return self.layout.run(self.format.per_word)

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.first_word, *self.parameters

    def rebuilt(self, *operands: Scalar) -> Scalar:
        return PackedWeight(
            F32, self.format, self.layout, self.precision, operands[0], operands[1:]
        )


def column_sum(product: MatmulKernel, column: Dim) -> Scalar:
    """The product's one row times a column of its weights."""
    row = product.a.reshaped(product.a.shape[2])
    return scalar.reduce("add", row.shape[0], lambda k: row[(k,)] * _weight(product, k, column))


def packed_factors(part: Scalar) -> tuple[Scalar, PackedWeight] | None:
    """The factors of the terms, if this is a sum over packed weights."""
    match part:
        case Reduction(body=Apply(function="mul", arguments=(x, PackedWeight() as weight))):
            return x, weight
    return None


def _weight(product: MatmulKernel, k: Dim, column: Dim) -> Scalar:
    weight = product.encoded
    if weight and (panels := weight.panels) and (layout := panels.layout).columns == 1:
        format, is_one_block = weight.format, weight.scales.shape[0] == 1
        run = layout.run(format.per_word)
        if is_one_block or format.block % run == 0:
            word, block = k // run * layout.words, 0 if is_one_block else k // format.block
            parameters = tuple(x[column, block, 0].to(F32) for x in panels.parameters)
            first_word = panels.words[column, word, 0]
            return PackedWeight(F32, format, layout, product.precision, first_word, parameters)
    return product.b[0, k, column]
