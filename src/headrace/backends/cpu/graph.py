"""A recorded forward pass, and the two passes that turn it into a list of native operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from headrace._native import Buffer, Extent, ReadoutRows

if TYPE_CHECKING:
    from headrace._native import _Operation

Build: TypeAlias = Callable[..., "_Operation"]  # takes the buffers of the inputs, then that of the output
FreeBuffers: TypeAlias = defaultdict[tuple[int, Extent], list[Buffer]]  # by width and extent


@dataclass(eq=False)
class Node:
    """An operation and the activation that it makes."""

    build: Build
    inputs: tuple[Node, ...]
    width: int
    extent: Extent
    row_wise: bool = False  # it has no effect but its output, and a row of that needs only the same row of each input
    in_place: bool = False  # the output may take over the buffer of the last input


def readout_rows(x: Node) -> Node:
    return Node(ReadoutRows, (x,), x.width, Extent.logits_requests)


def narrow(nodes: list[Node], result: Node) -> tuple[list[Node], Node]:
    """Drop rows as early as possible: what feeds only the readout rows is computed for those alone.

    Most of a model's last layer then runs for one token of a prompt. Returns the new nodes and result.
    """
    needed_whole = _needed_whole(nodes)
    kept: list[Node] = []
    narrowed: dict[Node, Node] = {}

    def narrowed_form(node: Node) -> Node:
        if node not in narrowed:
            if node.extent is Extent.logits_requests:
                return node
            narrowed[node] = readout_rows(node)
            kept.append(narrowed[node])
        return narrowed[node]

    for node in nodes:
        if node in needed_whole:
            kept.append(node)
        elif node.build is ReadoutRows:
            narrowed[node] = narrowed_form(node.inputs[0])
        else:
            inputs = tuple(map(narrowed_form, node.inputs))
            narrowed[node] = replace(node, inputs=inputs, extent=Extent.logits_requests)
            kept.append(narrowed[node])
    return kept, narrowed_form(result)


def _needed_whole(nodes: list[Node]) -> set[Node]:
    whole: set[Node] = set()
    for node in reversed(nodes):
        if node in whole or not (node.row_wise or node.build is ReadoutRows):
            whole.update((node, *node.inputs))
    return whole


def lower(nodes: list[Node], result: Node, capacity: int, free: FreeBuffers) -> tuple[list[_Operation], Buffer]:
    """Give each node a buffer, reusing those whose last reader has run. Returns the operations and the result's.

    Passes that take turns can share `free`, and with it their buffers.
    """
    last_reader = {source: node for node in nodes for source in node.inputs if source is not result}
    buffers: dict[Node, Buffer] = {}
    operations = []
    for node in nodes:
        dying = [source for source in dict.fromkeys(node.inputs) if last_reader.get(source) is node]
        if node.in_place and node.inputs[-1] in dying and node.inputs[-1] not in node.inputs[:-1]:
            buffers[node] = buffers[dying.pop()]
        else:
            spare = free[node.width, node.extent]
            buffers[node] = spare.pop() if spare else Buffer(capacity, node.width, node.extent)
        operations.append(node.build(*(buffers[source] for source in node.inputs), buffers[node]))
        for source in dying:
            free[source.width, source.extent].append(buffers[source])
    free[result.width, result.extent].append(buffers[result])
    return operations, buffers[result]
