"""Mixtures of experts, in which each token goes through its few best experts and no others.

The tokens are sorted by expert into blocks of one size, and one stage is repeated for each block.
A block is as large as an expert's average share, so padding at most doubles the arithmetic, and
a lone token reads only the weights of its own experts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.encoded import unpacked
from tempra.graph.quantized import dequantize
from tempra.graph.value import Value
from tempra.importer.flow.loops import scan_rows
from tempra.importer.items import Item
from tempra.importer.registry import importer, one_of
from tempra.importer.standard.math.ordering import running, top_k_1
from tempra.importer.standard.math.pointwise import gelu, relu, swish
from tempra.importer.standard.quantized.conversions import spread
from tempra.importer.standard.tensor.indexing import gather_elements
from tempra.importer.standard.tensor.scatters import scattered
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I64

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": relu,
    "gelu": functools.partial(gelu, approximate="tanh"),
    "silu": swish,
}


@dataclass(frozen=True)
class _ExpertLayer:
    """One linear layer of every expert, with weights of [experts, outputs, inputs]."""

    weights: Value
    bias: Value | None
    scales: Value | None = None  # If there are any, the weights are packed codes.
    zeros: Value | None = None
    bits: int = 0

    def __call__(self, x: Value, expert: Value) -> Value:
        self.weights.require_rank(3)
        result = x @ self._matrix(expert).cast(x.dtype).swap_last()
        return result if self.bias is None else result + self.bias.gather(0, expert)

    def _matrix(self, expert: Value) -> Value:
        matrix = self.weights.gather(0, expert)
        if self.scales is None:
            return matrix
        one_of("bits", self.bits, dict.fromkeys((2, 4, 8)))
        codes, scales = unpacked(matrix, self.bits), self.scales.gather(0, expert)
        if scales.shape[:1] != codes.shape[:1]:
            raise ModelError(
                f"weights of {self.weights.type} do not fit scales of {self.scales.type}",
                hint="if they were prepacked for CUDA, export with qmoe_weights_prepacked=0",
            )
        zeros = self.zeros and unpacked(self.zeros.gather(0, expert), self.bits, scales.shape[-1])
        outputs, inputs = codes.shape
        blocks = scales.size // outputs
        block_size = dims.typical(dims.ceildiv(inputs, blocks))

        def for_each_code(x: Value) -> Value:
            return spread(x.reshape(outputs, blocks), codes, 1, block_size)

        zero = codes.like(2 ** (self.bits - 1)) if zeros is None else for_each_code(zeros)
        return dequantize(codes, for_each_code(scales), zero)


@dataclass(frozen=True)
class _FeedForward:
    """The network of every expert. `up` multiplies the activation of `gate`, if there is one."""

    gate: _ExpertLayer
    down: _ExpertLayer
    up: _ExpertLayer | None
    activation: str
    fusion: int  # With no `up`, SwiGLU's two halves are interleaved, or side by side if this is 2.
    alpha: float
    beta: float
    limit: float

    def __call__(self, x: Value, expert: Value) -> Value:
        gate, up = self.gate(x, expert), None if self.up is None else self.up(x, expert)
        activation = one_of("activation_type", self.activation, {**_ACTIVATIONS, "swiglu": None})
        if activation is not None:
            return self.down(activation(gate) if up is None else activation(gate) * up, expert)
        if up is None:
            one_of("swiglu_fusion", self.fusion, dict.fromkeys(range(3)))
            half = gate.shape[1] // 2
            pairs = gate.unflattened(1, 2, half).swap_last() if self.fusion == 2 else gate
            gate, up = pairs.reshape(gate.shape[0], half, 2).unstacked(2, 2)
        gated = swish(gate.map("min", self.limit), alpha=self.alpha)
        return self.down(gated * (up.clip(-self.limit, self.limit) + self.beta), expert)


@importer("com.microsoft.MoE")
def mixture_of_experts(
    x: Value,
    logits: Value,
    w1: Value,
    b1: Value | None = None,
    w2: Value | None = None,
    b2: Value | None = None,
    w3: Value | None = None,
    b3: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    one_of("swiglu_limit_after_activation", swiglu_limit_after_activation, {0: None})
    one_of("use_sparse_mixer", use_sparse_mixer, {0: None})
    if w2 is None:
        raise ModelError("it needs fc2_experts_weights")
    layers = (
        _ExpertLayer(w1, b1),
        _ExpertLayer(w2, b2),
        None if w3 is None else _ExpertLayer(w3, b3),
    )
    network = _FeedForward(
        *layers, activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    )
    return _mixed(x, logits, None, network, k, bool(normalize_routing_weights))


@importer("com.microsoft.QMoE")
def quantized_mixture_of_experts(
    x: Value,
    logits: Value,
    w1: Value,
    scales1: Value,
    b1: Value | None = None,
    w2: Value | None = None,
    scales2: Value | None = None,
    b2: Value | None = None,
    w3: Value | None = None,
    scales3: Value | None = None,
    b3: Value | None = None,
    zeros1: Value | None = None,
    zeros2: Value | None = None,
    zeros3: Value | None = None,
    router_weights: Value | None = None,
    *,
    accuracy_level: int = 0,  # It permits rounding the activations, which is never done here.
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,  # The shape of the scales tells it too.
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Value:
    one_of("swiglu_limit_after_activation", swiglu_limit_after_activation, {0: None})
    one_of("use_sparse_mixer", use_sparse_mixer, {0: None})
    one_of("quant_type", quant_type, {"int": None})
    one_of("weights_prepacked", weights_prepacked, dict.fromkeys((-1, 0)))
    if w2 is None or scales2 is None or (w3 is not None and scales3 is None):
        raise ModelError("it needs fc2_experts_weights, and scales for all weights")
    up_bits = fc3_expert_weight_bits or expert_weight_bits
    layers = (
        _ExpertLayer(w1, b1, scales1, zeros1, fc1_expert_weight_bits or expert_weight_bits),
        _ExpertLayer(w2, b2, scales2, zeros2, fc2_expert_weight_bits or expert_weight_bits),
        None if w3 is None else _ExpertLayer(w3, b3, scales3, zeros3, up_bits),
    )
    network = _FeedForward(
        *layers, activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    )
    return _mixed(x, logits, router_weights, network, k, bool(normalize_routing_weights))


def _mixed(
    x: Value, logits: Value, shares: Value | None, network: _FeedForward, k: int, normalizes: bool
) -> Value:
    """`logits` choose the experts. Their softmax mixes the results, unless `shares` are given."""
    x.require_rank(2, 3)
    tokens = x.reshape(dims.product(x.shape[:-1]), x.shape[-1])
    count, experts = tokens.shape[0], network.gate.weights.shape[0]
    logits = logits.reshape(count, experts).cast(F32)
    chosen = top_k_1(logits, k=k)[1]
    shares = logits.apply(p.Softmax(1)) if shares is None else shares.reshape(count, experts)
    shares = gather_elements(shares.cast(F32), chosen, axis=1)
    shares = shares / shares.reduce("add", [1]) if normalizes else shares

    block = dims.sealed(dims.maximum(dims.ceildiv(count * k, experts), 1))
    slots, owners = _sorted_into_blocks(chosen.reshape(count * k), experts, block)
    empty = slots.like(0).broadcast_to(owners.size * block)  # Spare slots repeat the first token.
    sources = scattered(empty, [slots], x.graph.iota(count * k) / max(k, 1))

    def one_block(rows: Value, expert: Value) -> list[Item]:
        return [network(rows, expert)]

    blocks = tokens.gather(0, sources.reshape(owners.size, block))
    (results,) = scan_rows([], [blocks, owners], one_block)
    slots = slots.reshape(count, k)
    terms = results.gather(0, slots / block, slots.map("rem", block)).cast(F32)
    return (terms * shares.stacked(2)).reduce("add", [1]).reshape(*x.shape).cast(x.dtype)


def _sorted_into_blocks(chosen: Value, experts: Dim, block: Dim) -> tuple[Value, Value]:
    """The slot that each choice of an expert gets, and the expert that owns each block of slots."""
    graph = chosen.graph
    is_own = graph.iota(experts).along(0, 2).map("eq", chosen).cast(I64)
    needed = (is_own.reduce("add", [1]).reshape(experts) + (block - 1)) / block
    ends = running(needed, "add", 0)
    rank = running(is_own, "add", 1).gather(0, chosen, graph.iota(chosen.size)) - 1
    most = dims.minimum((chosen.size + experts * (block - 1)) // block, chosen.size)
    owners = (ends <= graph.iota(most).along(0, 2)).cast(I64).reduce("add", [1]).reshape(most)
    return (ends - needed).gather(0, chosen) * block + rank, owners.map("min", experts - 1)
