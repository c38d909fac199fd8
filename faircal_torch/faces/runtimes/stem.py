"""Running a network's first layers on two crops at a time, on the CPU.

Their outputs take megabytes for each crop. Those of a whole chunk would leave the cache, and the C
library would hand that memory back to the system after each chunk, only to ask for it again.
"""

import torch
from torch import Tensor, fx, nn

LARGE = 1 << 20  # bytes of a layer's output for one crop
STEM_CROPS = 2


class InSlices(nn.Module):
    """A module that takes its rows `STEM_CROPS` at a time."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([self.module(part) for part in rows.split(STEM_CROPS)])


def slice_stem(model: fx.GraphModule, crop: Tensor) -> None:
    """Put the layers with large outputs, for this `[1, 3, H, W]` input, into an `InSlices`."""
    if (last := _end_of_stem(model, crop)) is None:
        return
    first, *nodes = (node for node in model.graph.nodes if node <= last)
    graph = fx.Graph()
    copies = {first: graph.placeholder("pixels")}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[last])
    model.add_submodule("sliced_stem", InSlices(fx.GraphModule(model, graph)))
    with model.graph.inserting_after(last):
        last.replace_all_uses_with(model.graph.call_module("sliced_stem", (first,)))
    for node in reversed(nodes):
        model.graph.erase_node(node)
    model.recompile()


def _end_of_stem(model: fx.GraphModule, crop: Tensor) -> fx.Node | None:
    """The first image after the large ones that is all that the rest of the model needs."""
    run = fx.Interpreter(model, garbage_collect_values=False)
    run.run(crop)
    images = {node: x for node, x in run.env.items() if isinstance(x, Tensor) and x.ndim == 4}
    large = [node for node, x in images.items() if x.nbytes > LARGE and node.op != "get_attr"]
    if not large or [*images][:1] != model.graph.find_nodes(op="placeholder"):
        return None  # it may take `*args`, or further arguments
    needed = set[fx.Node]()
    for node in model.graph.nodes:
        needed = {each for each in (*needed, node) if any(user > node for user in each.users)}
        if node > large[-1] and needed == {node} and node in images and len(images[node]) == 1:
            return node
    return None
