"""Decide which tensors are stored, and so which kernels there are.

Values are visited in order, and each is inlined into its users unless that would repeat work.
Each product is emitted at the end of its epilogue.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.serial import Serial
from tempra.graph.value import Value
from tempra.lowering.caches import cache_updates, in_cache_layout
from tempra.lowering.concat import MOST_FUSED_PIECES, concat_in_groups, concat_in_place
from tempra.lowering.constraints import Constraints
from tempra.lowering.formulas import quantized  # noqa: F401 - importing it registers its bodies
from tempra.lowering.formulas.bodies import body_of
from tempra.lowering.formulas.constants import constant_formula
from tempra.lowering.formulas.encoded import EncodedWeight
from tempra.lowering.formulas.lazy import Lazy, inverse, stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph, SharedBuffers
from tempra.lowering.kernels import LoopKernel, MatmulKernel, Store
from tempra.lowering.packing import encoded_weight, stays_encoded
from tempra.lowering.products import has_template, product_kernel, result_order
from tempra.lowering.reductions import (
    FEW_RESULTS,
    LANES,
    LONGEST_ROW,
    is_slow_in_one_kernel,
    split_reduction,
)
from tempra.lowering.regions import Epilogue, Route, find_epilogues, single_exits
from tempra.lowering.serial import emit_serial
from tempra.precision.formats import TYPES
from tempra.program.records import Cache
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import I32, DType, computed_as
from tempra.symbolic.scalar import Argument

CHEAP = 5  # up to this cost, computing an element again beats storing it and loading it
CHEAP_FOR_A_ROW = 16  # normalizations read a row three times, but from the cache
MOST_PARTS = 160  # of an inlined formula; it bounds compile time and the depth of recursion
MOST_DIVISIONS, MOST_TERMS = 24, 256  # in the offsets of a view; each further view rewrites them
OPTIONAL = ("cache_in_place", "fuse_epilogues", "split_reductions")  # for `skip_rewrites`


def lower(
    graph: Graph,
    narrow: Mapping[Value, DType] = MappingProxyType({}),
    precisions: Mapping[Value, str] = MappingProxyType({}),
    constraints: Constraints | None = None,
    buffers: SharedBuffers | None = None,
    skipped: Collection[str] = (),
    caches: Sequence[Cache] = (),
) -> KernelGraph:
    """`narrow` has the types to store some values as, and `precisions` is for products."""
    if constraints is None or "split_reductions" in skipped:
        constraints = Constraints()
    builder = KernelBuilder(buffers)
    return _Fusion(graph, narrow, precisions, builder, constraints, skipped, caches).run()


def interface_buffer(role: Role, name: str, value: Value) -> Buffer:
    return Buffer(role, name, value.dtype, value.size)


class _Fusion:
    def __init__(
        self,
        graph: Graph,
        narrow: Mapping[Value, DType],
        precisions: Mapping[Value, str],
        builder: KernelBuilder,
        constraints: Constraints,
        skipped: Collection[str],
        caches: Sequence[Cache],
    ) -> None:
        self.graph, self.narrow, self.precisions = graph, narrow, precisions
        self.builder, self.skipped = builder, skipped
        self.blocks, self.fallback_blocks = constraints.blocks, constraints.fallback_blocks
        self.position = {value: place for place, value in enumerate(graph)}
        self.formulas: dict[Value, Lazy] = {}
        self.code_layout = constraints.code_layout
        self.encoded: dict[Value, EncodedWeight] = {}
        self.pasts = {graph.inputs[cache.past.buffer.name]: cache for cache in caches}
        self.presents = {graph.outputs[cache.present.buffer.name]: cache for cache in caches}

    def run(self) -> KernelGraph:
        products = [value for value in self.position if has_template(value)]
        if "fuse_epilogues" in self.skipped:
            epilogues = [Epilogue({product: ()}) for product in products]
        else:
            epilogues = find_epilogues(products, self.position)
        ends = {epilogue.end: epilogue for epilogue in epilogues}
        absorbed = {member for epilogue in epilogues for member in epilogue.routes}
        for value in self.position:
            if value in self.presents:
                self.formulas[value] = self.update_cache(value)
                continue
            outputs = self.output_buffers(value)
            if value in ends:
                self.formulas[value] = self.emit_product(ends[value], outputs)
            elif isinstance(value.op, Serial):
                operands = [self.without_reductions(value, x) for x in value.inputs]
                self.formulas[value] = emit_serial(value, operands, self.builder, self.blocks)
            elif stays_encoded(value):
                parts = [self.without_reductions(value, x) for x in value.inputs]
                self.encoded[value] = encoded_weight(value, parts, self.builder, self.code_layout)
                self.formulas[value] = self.encoded[value].decoded
            elif value not in absorbed:
                self.formulas[value] = self.inline(value)
                if not outputs and self.is_worth_storing(value):
                    self.store(value)
            for buffer in outputs:
                self.write_output(value, buffer)
        tensors = {x.name: lazy for x, lazy in self.formulas.items() if x.name and lazy.access}
        kernels, caches = tuple(self.builder.kernels), tuple(self.presents.values())
        return KernelGraph(kernels, tensors, self.graph.guards, caches)

    # Loops

    def inline(self, value: Value) -> Lazy:
        match value.op:
            case p.Input() if cache := self.pasts.get(value):
                return in_cache_layout(cache, cache.past)
            case p.Input(name=name):
                return stored_in(interface_buffer(Role.INPUT, name, value), value.shape)
            case p.Weight(name=name):
                buffer = Buffer(Role.WEIGHT, name, self.graph.weights[name].dtype, value.size)
                return stored_in(buffer, value.shape)
            case p.Constant():
                return constant_formula(value.op, self.builder)
        operands = [self.operand(value, x) for x in value.inputs]
        if special := self.in_several_kernels(value, operands):
            return special
        lazy = self.body(value, operands)
        if lazy.repeats_reductions:
            lazy = self.body(value, [self.without_reductions(value, x) for x in value.inputs])
        return lazy

    def in_several_kernels(self, value: Value, operands: list[Lazy]) -> Lazy | None:
        """The formula of a value for which kernels of its own beat one fused formula."""
        if isinstance(value.op, p.Concat):
            is_skipped = "write_in_place" in self.skipped
            lazy = None if is_skipped else concat_in_place(value, operands, self.builder)
            if lazy is None and len(operands) > MOST_FUSED_PIECES:
                return concat_in_groups(value, operands, self.builder)
            return lazy
        if not isinstance(value.op, (p.Reduce, p.Softmax, p.Normalize)):
            return None
        blocks = self.blocks
        if self.fallback_blocks and is_slow_in_one_kernel(value, operands[0]):
            blocks = self.fallback_blocks
        if lazy := split_reduction(value, operands[0], self.builder, blocks):
            nodes = _joined(lazy.nodes, value.nodes)
            return replace(lazy, nodes=nodes, dtype=self.narrow.get(value, lazy.dtype))
        return None

    def body(self, value: Value, operands: list[Lazy]) -> Lazy:
        if isinstance(value.op, (p.MatMul, p.Conv)) and value.dtype == I32:
            operands = [replace(x, value=x.value.to(I32)) for x in operands]
        lazy = body_of(value, operands)
        nodes = _joined(*(operand.nodes for operand in operands), value.nodes)
        return replace(lazy, nodes=nodes, dtype=self.narrow.get(value, lazy.dtype))

    def operand(self, user: Value, value: Value) -> Lazy:
        """The formula of `value`, stored first if inlining it into `user` would repeat work."""
        lazy = self.formulas[value]
        if lazy.access or (not lazy.loads and not lazy.reductions and lazy.cost <= CHEAP):
            return lazy
        if value in self.encoded and isinstance(user.op, p.Gather):
            return lazy
        if value.is_constant and not user.is_constant:
            return self.store(value)
        match user.op:
            case p.Gather() | p.Update() | p.Pool() | p.MatMul() | p.Conv() | p.Attention():
                repeats = not _is_cheap(lazy)
            case p.Softmax() | p.Normalize():
                repeats = lazy.cost > CHEAP_FOR_A_ROW
            case p.Map() | p.Broadcast() | p.Quantize() | p.Dequantize():
                repeats = value.size != user.size and not _is_cheap(lazy)
                repeats &= not lazy.reductions or self.has_too_few_rows(value, user)
            case p.Concat() | p.Pad():
                repeats = bool(lazy.reductions)
            case _:
                repeats = False
        return self.store(value) if repeats else lazy

    def has_too_few_rows(self, value: Value, user: Value) -> bool:
        """A kernel computes a reduction once for all that it is broadcast to, but in one block."""
        rows, size = dims.typical(value.size), dims.typical(user.size)
        enough = FEW_RESULTS if self.fallback_blocks else self.blocks * LANES
        return rows < enough and size > rows * LONGEST_ROW

    def without_reductions(self, user: Value, value: Value) -> Lazy:
        return self.store(value) if self.formulas[value].reductions else self.operand(user, value)

    def is_worth_storing(self, value: Value) -> bool:
        lazy = self.formulas[value]
        if len(lazy.parts) > MOST_PARTS or lazy.repeats_reductions:
            return True
        if isinstance(value.op, p.VIEWS) and _has_long_offsets(lazy):
            return True
        if len(set(value.users)) < 2 or _is_cheap(lazy):
            return False
        meets_again = single_exits(value, self.position, lambda user: not has_template(user))
        return next(meets_again, None) is None

    def store(self, value: Value) -> Lazy:
        self.formulas[value] = self.builder.store(self.formulas[value])
        return self.formulas[value]

    # Outputs

    def output_buffers(self, value: Value) -> list[Buffer]:
        names = [name for name, output in self.graph.outputs.items() if output is value]
        return [interface_buffer(Role.OUTPUT, name, value) for name in names]

    def write_output(self, value: Value, buffer: Buffer) -> None:
        lazy, written = self.formulas[value], stored_in(buffer, value.shape)
        if lazy.value is not written.value:
            self.builder.add(LoopKernel(Store.strided(buffer, strides_of(value.shape), lazy)))
        if not lazy.access and not value.is_constant:
            self.formulas[value] = written

    def update_cache(self, value: Value) -> Lazy:
        cache, formulas = self.presents[value], self.formulas
        operands = [self.store(x) if formulas[x].reductions else formulas[x] for x in value.inputs]
        for store in cache_updates(cache, value, operands):
            self.builder.add(LoopKernel(store))
        return in_cache_layout(cache, cache.present)

    # Products

    def emit_product(self, epilogue: Epilogue, outputs: list[Buffer]) -> Lazy:
        """Add the kernel, and give the formula of the epilogue's end as a view of its result."""
        product, end, route = epilogue.product, epilogue.end, epilogue.routes[epilogue.end]
        factors = 3 if isinstance(product.op, p.Attention) else 2
        operands = [self.formulas[x] for x in product.inputs[:factors]]
        operands += [self.without_reductions(product, x) for x in product.inputs[factors:]]
        values = self.epilogue_formula(epilogue)
        if outputs and not end.is_constant:
            store = Store.strided(outputs[0], strides_of(end.shape), values)
            result = stored_in(outputs[0], end.shape)
            store = store.viewed(lambda lazy: _back_along(route, lazy))
        else:
            buffer = self.builder.buffer(values.dtype, product.size, constant=end.is_constant)
            strides = strides_of(product.shape, result_order(product))
            store = Store.strided(buffer, strides, _back_along(route, values))
            result = stored_in(buffer, product.shape, strides)
            for view in route:
                result = body_of(view, [result])
        chosen = self.precisions.get(product)
        precision = TYPES[chosen] if chosen else product.inputs[0].dtype
        kernel = product_kernel(product.op, operands, store, precision)
        if any(x.repeats_reductions for x in kernel.operands):  # joining axes can hide sharing
            operands = [self.without_reductions(product, x) for x in product.inputs]
            kernel = product_kernel(product.op, operands, store, precision)
        if isinstance(kernel, MatmulKernel):
            kernel = replace(kernel, encoded=self.encoded.get(product.inputs[1]))
        self.builder.add(replace(kernel, tf32=chosen == "tf32"))
        return result

    def epilogue_formula(self, epilogue: Epilogue) -> Lazy:
        product, *members = epilogue.routes
        total = Argument(computed_as(product.dtype), 0)
        dtype = self.narrow.get(product, product.dtype)
        inner = {product: Lazy(product.shape, total, dtype, product.nodes)}
        for member in members:
            operands = [inner.get(x) or self.without_reductions(member, x) for x in member.inputs]
            inner[member] = self.body(member, operands)
        return inner[epilogue.end]


def _back_along(route: Route, lazy: Lazy) -> Lazy:
    """Undo reshapes and transposes, to see a tensor in the shape of the product behind it."""
    for view in reversed(route):
        if isinstance(view.op, p.Transpose):
            lazy = lazy.transposed(*inverse(view.op.perm))
        else:
            lazy = lazy.reshaped(*view.inputs[0].shape)
    return lazy


def _has_long_offsets(lazy: Lazy) -> bool:
    """Sizes do not count, since the host works them out."""
    offsets = [load.offset for load in lazy.loads]
    parts = dims.walk(*offsets, skip=lambda part: isinstance(part, dims.Expr) and part.is_size)
    calls = [part for part in parts if isinstance(part, dims.Call) and not part.dim.is_size]
    return len(calls) > MOST_DIVISIONS or any(len(dims.terms(x)) > MOST_TERMS for x in offsets)


def _is_cheap(lazy: Lazy) -> bool:
    return not lazy.reductions and lazy.cost <= CHEAP and len(lazy.parts) <= MOST_PARTS // 4


def _joined(*groups: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node for group in groups for node in group))
