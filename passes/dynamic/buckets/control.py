"""Control flow. A subgraph is padded like the graph around it, and reads the same true sizes."""

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import Graph, Node

from .nodes import pad_nodes
from .padder import Padder, demand, has_varying_contents, padding_rule, true_shape, varying_axes


@padding_rule("If")
def branch(node: Node, pad: Padder) -> Results:
    return pad.again(node, **{name: _padded(body, pad) for name, body in node.subgraphs.items()})


@padding_rule("Loop")
def loop(node: Node, pad: Padder) -> Results:
    """It runs the true number of iterations, which may leave padding in what it stacks."""
    body, trips, room = node.attrs["body"], node.optional(0), None
    stacks = [*filter(None, node.outputs[len(body.inputs) - 2 :])]
    if trips and has_varying_contents(trips):
        (count,) = trips.type.contents or ()
        pad.demand_room(count, room := pad.limit(count))
    demand(
        room is not None or not any(varying_axes(y, [0]) for y in stacks),
        "its number of iterations varies",
    )
    return pad.again(node, body=_padded(body, pad), room=room)


@padding_rule("Scan")
def scan(node: Node, pad: Padder) -> Results:
    count = node.attrs["num_scan_inputs"]
    axes = node.attrs.get("scan_input_axes") or [0] * count
    scanned = zip(node.operands[len(node.inputs) - count :], axes, strict=False)
    demand(not any(varying_axes(x, [axis]) for x, axis in scanned), "its number of steps varies")
    return pad.again(node, body=_padded(node.attrs["body"], pad))


def _padded(graph: Graph, outer: Padder) -> Graph:
    demand(not any(map(has_varying_contents, graph.inputs)), "it carries a size that varies")
    (pad := outer.for_subgraph(graph.captures)).receive(graph.inputs)
    pad_nodes(graph, pad)
    outputs = tuple(pad.conformed(pad[value], true_shape(value)) for value in graph.outputs)
    return Graph(graph.name, tuple(pad[v] for v in graph.inputs), outputs, tuple(pad.nodes))
