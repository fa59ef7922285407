"""A depthwise convolution that also sums each channel of its result, as squeeze-excite needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.depthwise import Patches, depthwise_tactics, patch_instructions
from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import position_in, unflatten
from tempra.lowering.kernels import TOTAL, ConvKernel, LoopKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32

MOST_PIXELS = 256  # A block takes a whole image, so a larger one would leave it too few channels.


@dataclass(frozen=True)
class PooledDepthwise(ConvKernel):
    """Its other result is [image, channel], in whose formula TOTAL is the sum over the pixels."""


def with_pooling(conv: ConvKernel, loop: LoopKernel) -> PooledDepthwise | None:
    """Both in one kernel, if the loop is such a formula, and images are small enough."""
    images, *space, channels = conv.result.shape
    if not isinstance(pixels := dims.product(space), int) or not 0 < pixels <= MOST_PIXELS:
        return None
    if not conv.is_depthwise or len(loop.results) > 1:
        return None
    if dims.product(loop.result.shape) != images * channels:
        return None
    pooled = loop.result.viewed(lambda lazy: lazy.reshaped(images, channels))
    image, channel = position_in(pooled.shape)
    match pooled.values.reductions, [x for x in pooled.values.loads if not x.buffer.is_constant]:
        case [total], [_] if total.function == "add" and total.axis.extent == pixels:
            offset, _ = conv.result.at([image, *unflatten(total.axis.dim, tuple(space)), channel])
            if total.body is scalar.load(conv.result.buffer, offset).to(F32):
                return PooledDepthwise(
                    conv.result,
                    conv.x,
                    conv.weights,
                    conv.windows,
                    conv.groups,
                    other_results=(pooled.replacing({total: TOTAL}),),
                    precision=conv.precision,
                )
    return None


@dataclass(frozen=True, kw_only=True)
class WholeImages(Patches):
    """Each block takes all the patches of one image, for that many `channels`."""

    channels: int

    def write(self, kernel: ConvKernel, out: Writer) -> Dim:
        images, *space, channels = kernel.result.shape
        grid = tuple(map(dims.ceildiv, space, self.patch))
        count, at_once = dims.product(grid), self.length // self.channels
        blocks = images, channels // self.channels
        image, part = unflatten(out.bind("block", dims.product(blocks), out.program), blocks)
        out.line(f"x = tl.arange(0, {self.length})\nfirst = {out.dim(part * self.channels)}")
        channel = out.bind("channel", channels, f"first + x % {self.channels}")
        number = out.bind("number", at_once, f"x // {self.channels}")
        patch = out.bind("patch", count, f"tl.minimum(number, {count} - 1)")
        position = [image, *unflatten(patch, grid), channel]
        terms = [
            f"tl.where({out.value(inside)}, {code}.to(tl.float32), 0)"
            for code, inside in self.write_patch(kernel, out, position, scalar.less(number, count))
        ]
        sums = f"({' + '.join(terms)}).reshape({at_once}, {self.channels})"
        out.define(TOTAL, out.let(f"tl.sum({sums}, 0)"))
        at = [image, out.tile("own", channels, "first", self.channels, ragged=False)]
        (store,) = kernel.other_results
        out.store(store, at, out.result(store, at, store.at(at)[1], (self.channels,)))
        return dims.product(blocks)


def pooled_tactics(kernel: PooledDepthwise, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    images, *space, channels = map(size, kernel.result.shape)

    def tactics_for(x: Patches) -> Iterator[WholeImages]:
        at_once = power_of_two_above(x.count_in(space))
        for warps in (1, 2, 4, 8):
            width = min(32 * warps * x.vector // at_once, channels & -channels)
            if width >= x.vector:
                yield WholeImages(patch=x.patch, vector=x.vector, channels=width, warps=warps)

    def cost(tactic: WholeImages) -> float:
        """As for patches alone, with penalties for partly read sectors and for large blocks."""
        waves = -(-images * channels // (tactic.channels * gpu.processors)) * tactic.warps / 4
        penalty = 1 + 8 / tactic.channels + tactic.warps / 32
        return patch_instructions(kernel, tactic) * (waves + 3) * penalty

    return sorted(
        (y for x in depthwise_tactics(kernel, size, gpu) for y in tactics_for(x)), key=cost
    )
