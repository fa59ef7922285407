"""A rough model of a matrix product's cycles under each tactic.

It only has to put the best tactic among the few that are timed. Without a GPU, its first choice is
taken. `python -m benchmarks gpu-cost-model` fits its constants to recorded timings.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tempra.backends.cuda.kernels.matmul import Tiled
from tempra.backends.cuda.kernels.ping_pong import PingPong
from tempra.backends.cuda.kernels.resident_weights import ResidentWeights
from tempra.backends.cuda.kernels.tma_convolution import TmaConvolution, best_box
from tempra.backends.cuda.kernels.tma_matmul import TmaMatmul
from tempra.backends.cuda.targets import REGISTERS, Architecture

MatmulTactic = Tiled | TmaMatmul | ResidentWeights


class MatmulProblem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    item: int  # bytes of an operand's element
    computes_operand: bool
    passes: int  # through the tensor cores for each product, or 0 if it does not use them
    pixels: list[int]  # of a convolution: its images, and their rows and columns

    @property
    def multiplications(self) -> int:
        return self.batch * self.rows * self.columns * self.depth

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * -(-self.rows // rows) * -(-self.columns // columns)


@dataclass(frozen=True)
class CostModel:
    # What one SM does in a cycle: bytes from the L2 cache, and products of each kind.
    bytes: float = 42
    warpgroup_products: float = 5800
    warp_products: float = 770
    fp32_products: float = 80
    # Cycles for a block, and for a step of its loop.
    block: float = 220
    step: float = 35
    # Cycles more for a step whose loads are not ahead of it, and one that computes its operand.
    stall: float = 150
    prologue: float = 300
    # Cycles to set up TMA descriptors, and to add up the parts of a split-K tile.
    descriptors: float = 1250
    split_k: float = 1200
    # The share of the lesser of a step's loads and products that the greater does not hide.
    exposed: float = 0.43
    tma_speedup: float = 0.85
    epilogue_results: float = 12  # in a cycle
    # The same for warp-specialized products, whose steps take at least `least_step`.
    ping_pong_start: float = 2200
    ping_pong_bytes: float = 82
    ping_pong_products: float = 2000
    ping_pong_results: float = 14
    ping_pong_tile: float = 400
    least_step: float = 290
    uneven: float = 0.1  # It reads its left operand twice.
    # And for resident weights, where a warpgroup has its `latency` for each round of loads.
    resident_start: float = 76
    resident_weight_bytes: float = 17
    resident_bytes: float = 49
    resident_results: float = 15
    latency: float = 68

    def cycles(self, tactic: MatmulTactic, problem: MatmulProblem, gpu: Architecture) -> float:
        split, area = getattr(tactic, "split", 1), tactic.rows * tactic.columns
        tiles = problem.tiles(tactic.rows, tactic.columns)
        if isinstance(tactic, TmaConvolution):
            tiles = best_box(problem.pixels, tactic.rows)[1] * -(-problem.columns // tactic.columns)
        turns = max(-(-tiles * split // gpu.processors), 1)
        steps = -(-problem.depth // (tactic.depth * split))
        if isinstance(tactic, PingPong):
            return self._in_ping_pong(tactic, problem, turns, steps)
        if isinstance(tactic, ResidentWeights):
            return self._with_resident_weights(tactic, problem, turns, steps)
        adding = (self.split_k + split * area / 9) * (split > 1)
        return adding + self._pipelined(tactic, problem, gpu, turns, steps)

    def _pipelined(
        self,
        tactic: Tiled | TmaMatmul,
        problem: MatmulProblem,
        gpu: Architecture,
        turns: int,
        steps: int,
    ) -> float:
        area, start = tactic.rows * tactic.columns, 0.0
        if not problem.passes:
            rate = self.fp32_products * min(area / 4096, 1) ** 0.5
        else:
            rate = self.warpgroup_products if tactic.rows >= 64 else self.warp_products
            # Splitting the operands of 3xTF32 takes about as long again as its three passes.
            rate *= 2 / problem.item / (1 if problem.passes == 1 else 2 * problem.passes)
        loading, multiplying = _step_bytes(tactic, problem) / self.bytes, area * tactic.depth / rate
        step = max(loading, multiplying) + self.exposed * min(loading, multiplying)
        if isinstance(tactic, TmaMatmul):
            start, blocks_per_sm = self.descriptors, tactic.blocks_per_sm
            step *= self.tma_speedup * (1 + self.uneven * (tactic.columns.bit_count() > 1))
            step *= 1 + 0.15 * (tactic.stages == 2 and blocks_per_sm <= 2 and not tactic.unrolled)
            # In 8 bits the epilogue weighs twice as much, and only a second block can hide it.
            step *= 1 + 0.3 * (problem.item == 1 and blocks_per_sm == 1)
        else:
            step += self.prologue * (problem.computes_operand and tactic.stages > 1)
            shared = tactic.stages * (tactic.rows + tactic.columns) * tactic.depth * problem.item
            registers = min(area + 60 * 32 * tactic.warps, 255 * 32 * tactic.warps)
            fitting = min(gpu.shared_bytes // (shared + 1024), REGISTERS // registers, 16)
            blocks_per_sm = max(fitting, 1)
        epilogue = area / self.epilogue_results
        # Other blocks on the same SM hide these cycles.
        hidden = epilogue + self.block + steps * (self.step + self.stall * (tactic.stages == 1))
        return start + turns * (steps * step + epilogue / 2 + hidden / min(blocks_per_sm, turns))

    def _in_ping_pong(
        self, tactic: PingPong, problem: MatmulProblem, turns: int, steps: int
    ) -> float:
        area = tactic.rows * tactic.columns
        multiplying = area * tactic.depth * problem.item / 2 / self.ping_pong_products
        multiplying *= 1 + self.uneven * (tactic.columns.bit_count() > 1)
        loading = _step_bytes(tactic, problem) / self.ping_pong_bytes
        products = steps * _about_the_largest(multiplying, loading, self.least_step)
        whole = products + area / self.ping_pong_results + self.ping_pong_tile
        later = _about_the_largest(products, whole / tactic.consumers)
        return self.ping_pong_start + whole + (turns - 1) * later

    def _with_resident_weights(
        self, tactic: ResidentWeights, problem: MatmulProblem, turns: int, steps: int
    ) -> float:
        depth, together = steps * tactic.depth * problem.item, min(tactic.blocks_per_sm, turns)
        staging = together * tactic.columns * depth / self.resident_weight_bytes
        busy = tactic.rows * (depth / self.resident_bytes + tactic.columns / self.resident_results)
        waiting = (1 + steps / tactic.stages) * self.latency
        return self.resident_start + staging + turns * (busy + waiting / together)


def _step_bytes(tactic: MatmulTactic, problem: MatmulProblem) -> int:
    edges = min(tactic.rows, problem.rows) + min(tactic.columns, problem.columns)
    return edges * tactic.depth * problem.item


def _about_the_largest(*cycles: float) -> float:
    """Of things that overlap, though never perfectly."""
    return float(sum(x**4 for x in cycles) ** 0.25)
