"""Regions of a graph that can share a kernel, because only one of their values is used outside."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tempra.graph import primitives as p
from tempra.graph.value import Value

MOST_MEMBERS = 48

Route = tuple[Value, ...]  # the reshapes and transposes that lead from a product to a value


@dataclass(frozen=True)
class Epilogue:
    """A product and the pointwise work on its elements, in order, each with its route."""

    routes: Mapping[Value, Route]

    @property
    def product(self) -> Value:
        return next(iter(self.routes))

    @property
    def end(self) -> Value:
        return next(reversed(list(self.routes)))


def single_exits(
    root: Value, position: Mapping[Value, int], admits: Callable[[Value], bool]
) -> Iterator[list[Value]]:
    """Ever larger regions that start at `root`, in which only the last value is used outside."""
    members, waiting = [root], set(root.users)
    queue = sorted((position[user], user) for user in waiting)
    while queue and len(members) < MOST_MEMBERS and not members[-1].is_output:
        _, value = heapq.heappop(queue)
        if not admits(value):
            return
        members.append(value)
        if not queue:
            yield list(members)
        for user in set(value.users) - waiting:
            waiting.add(user)
            heapq.heappush(queue, (position[user], user))


def find_epilogues(products: list[Value], position: Mapping[Value, int]) -> list[Epilogue]:
    """The longest epilogue of each product. Where two meet, the later product takes the rest."""
    taken: set[Value] = set()
    epilogues = []
    for product in reversed(products):
        epilogues.append(_longest_epilogue(product, position, taken))
        taken.update(epilogues[-1].routes)
    return epilogues


def _longest_epilogue(product: Value, position: Mapping[Value, int], taken: set[Value]) -> Epilogue:
    routes: dict[Value, Route] = {product: ()}

    def admits(value: Value) -> bool:
        inner = [x for x in value.inputs if x in routes]
        route = routes[inner[0]]
        if value in taken or value.is_constant != product.is_constant:
            return False
        if isinstance(value.op, (p.Reshape, p.Transpose)):
            routes[value] = (*route, value)
        elif isinstance(value.op, p.POINTWISE) and all(
            x.shape == value.shape and routes[x] == route for x in inner
        ):
            routes[value] = route
        return value in routes

    regions = single_exits(product, position, admits)
    *_, members = [product], *(region for region in regions if not _widens_early(region[-1]))
    return Epilogue({member: routes[member] for member in members})


def _widens_early(value: Value) -> bool:
    """Whether it is a narrow tensor dequantized for users that could as well do that themselves."""
    is_dequantized = isinstance(value.op, p.Dequantize) and value.inputs[0].dtype.itemsize == 1
    is_needed = value.is_output or any(isinstance(x.op, p.PRODUCTS) for x in value.users)
    return is_dequantized and not is_needed
