"""A tensor whose values go unread can only go once no Shape reads it."""

from collections.abc import Sequence

from dbb_onnx.graph import Builder, Node, Tensor


def only_data_reader(tensor: Tensor) -> Node | None:
    """As `Tensor.only_reader`, with Shapes set aside."""
    readers = [reader for reader in tensor.readers if reader.op != "Shape" or reader.in_call]
    return readers[0] if len(readers) == 1 and not tensor.protected else None


def shape_readers(nodes: Sequence[Node]) -> list[Node]:
    return [reader for node in nodes for tensor in node.outputs for reader in tensor.readers if reader.op == "Shape"]


def shapes_anew(tensor: Tensor, sources: Sequence[tuple[str, int]], build: Builder) -> dict[Tensor, str]:
    """New values for the Shapes that read it. For each of its axes, `sources` has another tensor's of that size."""
    sizes = [size if isinstance(size, int) else source for size, source in zip(tensor.fact.dims, sources, strict=True)]
    shapes = (reader for reader in tensor.readers if reader.op == "Shape")
    return {
        shape.outputs[0]: build.sizes(sizes[shape.attributes.get("start") : shape.attributes.get("end")])
        for shape in shapes
    }
