"""Write some nodes once more, on tensors that are held in another form: transposed, say, or as a matrix of rows."""

from typing import Generic, TypeVar

from dbb_onnx.graph import Builder, Node, Rewrite, Tensor

Held = TypeVar("Held")


class Writer(Generic[Held]):
    """A tensor is put into the form when one of the nodes first reads it, and taken out if another node does."""

    def __init__(self, build: Builder, nodes: list[Node] | None = None) -> None:
        self.build, self.nodes = build, nodes or build.replaced
        self._held, self._left = dict[Tensor, Held](), dict[Tensor, str]()
        self._made = {node.outputs[0] for node in self.nodes}

    def write(self) -> Rewrite:
        inside, results = set(self.nodes), dict[Tensor, str]()
        for node in self.nodes:
            result = node.outputs[0]
            self._held[result] = self.step(node)
            if result.protected or not inside.issuperset(result.readers):
                results |= self.hand_on(result)
        return self.build.finish(results)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._made

    def __getitem__(self, tensor: Tensor) -> Held:
        if tensor not in self._held:
            self._held[tensor] = self.enter(tensor)
        return self._held[tensor]

    def whole(self, tensor: Tensor) -> str:
        """In its usual form."""
        if tensor in self._made and tensor not in self._left:
            name = self._left[tensor] = self.leave(tensor)
            self.build[name].fact = tensor.fact  # which inference may not see through the other form
        return self._left.get(tensor, tensor.name)

    def hand_on(self, tensor: Tensor) -> dict[Tensor, str]:
        """The new values for other nodes that need this tensor."""
        return {tensor: self.whole(tensor)}

    def enter(self, tensor: Tensor) -> Held:
        raise NotImplementedError

    def step(self, node: Node) -> Held:
        raise NotImplementedError

    def leave(self, tensor: Tensor) -> str:
        raise NotImplementedError
