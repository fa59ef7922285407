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
from tempra.backends.cuda.targets import Architecture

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

    def cycles(self, tactic: MatmulTactic, problem: MatmulProblem, gpu: Architecture) -> float:
        split, area = getattr(tactic, "split", 1), tactic.rows * tactic.columns
        tiles = problem.tiles(tactic.rows, tactic.columns)
        if isinstance(tactic, TmaConvolution):
            tiles = best_box(problem.pixels, tactic.rows)[1] * -(-problem.columns // tactic.columns)
        turns = max(-(-tiles * split // gpu.processors), 1)
        steps, step = -(-problem.depth // (tactic.depth * split)), self._one_step(tactic, problem)
        start = (self.split_k + split * area // 9) * (split > 1)
        if isinstance(tactic, PingPong):
            step *= self.tma_speedup * (1 + 0.1 * (tactic.columns.bit_count() > 1))
            products, epilogue = (
                steps * (step + self.step),
                area / self.epilogue_results + self.block,
            )
            each = max(products, (products + epilogue) / tactic.consumers)
            return start + products + epilogue + (turns - 1) * each
        if isinstance(tactic, ResidentWeights):
            edges = tactic.rows * problem.depth * problem.item / self.bytes
            waits = -(-steps // tactic.stages) * 500 + area / self.epilogue_results
            return turns * (edges + area / 24 + waits / min(tactic.blocks_per_sm, turns))
        if isinstance(tactic, TmaMatmul):
            start, blocks_per_sm = start + self.descriptors, tactic.blocks_per_sm
            step *= self.tma_speedup
            step *= 1 + 0.15 * (tactic.stages == 2 and blocks_per_sm <= 2 and not tactic.unrolled)
            step *= 1 + 0.1 * (tactic.columns.bit_count() > 1)  # It reads its left operand twice.
            # In 8 bits the epilogue weighs twice as much, and only a second block can hide it.
            step *= 1 + 0.3 * (problem.item == 1 and blocks_per_sm == 1)
        else:
            step += self.prologue * (problem.computes_operand and tactic.stages > 1)
            shared = tactic.stages * (tactic.rows + tactic.columns) * tactic.depth * problem.item
            registers = min(area + 60 * 32 * tactic.warps, 255 * 32 * tactic.warps)
            blocks_per_sm = max(min(gpu.shared_bytes // (shared + 1024), 65536 // registers, 16), 1)
        epilogue = area / self.epilogue_results
        # Other blocks on the same SM hide these cycles.
        hidden = epilogue + self.block + steps * (self.step + self.stall * (tactic.stages == 1))
        return start + turns * (steps * step + epilogue / 2 + hidden / min(blocks_per_sm, turns))

    def _one_step(self, tactic: MatmulTactic, problem: MatmulProblem) -> float:
        area = tactic.rows * tactic.columns
        if not problem.passes:
            rate = self.fp32_products * min(area / 4096, 1) ** 0.5
        else:
            rate = self.warpgroup_products if tactic.rows >= 64 else self.warp_products
            # Splitting the operands of 3xTF32 takes about as long again as its three passes.
            rate *= 2 / problem.item / (1 if problem.passes == 1 else 2 * problem.passes)
        edges = min(tactic.rows, problem.rows) + min(tactic.columns, problem.columns)
        loading = edges * tactic.depth * problem.item / self.bytes
        multiplying = area * tactic.depth / rate
        return max(loading, multiplying) + self.exposed * min(loading, multiplying)
