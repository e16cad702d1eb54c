"""Records a network's graph by running its own modules on symbols in place of tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from archferry.networks.fused.graph import (
    Filter,
    Gate,
    Graph,
    Map,
    RunningStatistics,
    Shape,
    Sum,
    Term,
)
from archferry.networks.operations import DropPath


@dataclass
class Symbol:
    """A sum of terms that is written to a map only once a layer must read it.

    The methods without an underscore answer to the torch functions of the same name, for the
    arguments that the cell networks give them.
    """

    graph: Graph
    shape: Shape
    terms: tuple[Term, ...]
    rectified: bool = False
    offset: int = 0
    """How many pixels up and left the content has been moved."""

    is_cpu = requires_grad = False

    @classmethod
    def _of(cls, graph: Graph, source: Map) -> "Symbol":
        return cls(graph, source.shape, (Term(source),))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> "Symbol":
        return getattr(cls, function.__name__)(*args, **kwargs or {})

    def dim(self) -> int:
        return len(self.shape)

    def relu(self, inplace: bool = False) -> "Symbol":
        return replace(self._of(self.graph, self._stored()), rectified=True)

    def pad(self, sides: tuple[int, ...], **_: Any) -> "Symbol":
        assert sides == (-1, 1, -1, 1)
        return replace(self, offset=self.offset + 1)

    def conv2d(
        self,
        weight: Tensor,
        bias: None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int] = (1,),
        groups: int = 1,
    ) -> "Symbol":
        assert bias is None
        kind = "dense" if groups == 1 else "depthwise"
        return self._filtered(kind, weight.shape[-1], stride[0], padding[0], dilation[0], weight)

    def max_pool2d(self, kernel: int, stride: int, padding: int, **_: Any) -> "Symbol":
        return self._filtered("max", kernel, stride, padding)

    def avg_pool2d(self, kernel: int, stride: int, padding: int, *_: Any, **__: Any) -> "Symbol":
        return self._filtered("mean", kernel, stride, padding)

    def batch_norm(
        self,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | Gate | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> "Symbol":
        assert training
        source = self._plain()
        if self.graph.exclusive and (pool := self._pooling_of(source)):
            # A pooling that edges share would have to run whatever was drawn.
            source = Map(source.shape)
            self.graph.layers.append(replace(pool, target=source))
        if running_mean is not None and running_var is not None:
            statistics = RunningStatistics(source, running_mean, running_var, momentum)
            self.graph.running.append(statistics)
        return replace(self, terms=(Term(source, True, weight, bias),))

    def add(self, other: "Symbol") -> "Symbol":
        assert not (self.rectified or other.rectified)
        if len(other.terms) > 1:  # Or chains of skip connections would multiply the terms.
            other._stored()
        return replace(self, terms=self.terms + other.terms)

    __add__ = add

    def __mul__(self, gate: Gate) -> "Symbol":
        return replace(self, terms=(Term(self._plain(), scale=gate),))

    @staticmethod
    def drop_images(module: DropPath, x: "Symbol") -> "Symbol":
        (term,) = x.terms
        x.graph.drop_paths.append(module)
        return replace(x, terms=(replace(term, drop=len(x.graph.drop_paths) - 1),))

    def __getitem__(self, index: tuple[slice, ...]) -> "Symbol":
        """Only the shape of a slice is ever used, by `zeros_like`."""
        sizes = (len(range(size)[part]) for size, part in zip(self.shape, index, strict=True))
        return Symbol(self.graph, Shape(*sizes), ())

    def zeros_like(self) -> "Symbol":
        return Symbol(self.graph, self.shape, ())

    @staticmethod
    def cat(parts: Sequence["Symbol"], dim: int) -> "Symbol":
        """Costs nothing: each part is written straight into its channels of the whole."""
        graph = parts[0].graph
        whole = Map(parts[0].shape._replace(channels=sum(part.shape.channels for part in parts)))
        start = 0
        for part in parts:
            source = part._plain()
            if source.whole:
                graph.layers.append(Sum(source := Map(source.shape), part.terms))
            source.whole, source.start = whole, start
            start += source.shape.channels
        return Symbol._of(graph, whole)

    def _stored(self) -> Map:
        """The map that holds the sum, before any ReLU."""
        if len(self.terms) != 1 or not self.terms[0].is_plain:
            self.graph.layers.append(Sum(target := Map(self.shape), self.terms))
            self.terms = (Term(target),)
        return self.terms[0].source

    def _plain(self) -> Map:
        assert not (self.rectified or self.offset)
        return self._stored()

    def _pooling_of(self, source: Map) -> Filter | None:
        layer = next((item for item in reversed(self.graph.layers) if item.target is source), None)
        return layer if isinstance(layer, Filter) and layer.weight is None else None

    def _filtered(
        self,
        kind: Any,
        kernel: int,
        stride: int,
        padding: int,
        dilation: int = 1,
        weight: Tensor | None = None,
    ) -> "Symbol":
        """Every filter of ours is padded or rounded so that only its stride changes the size."""
        batch, channels, height, width = self.shape
        channels = channels if weight is None else len(weight)
        target = Map(Shape(batch, channels, -(-height // stride), -(-width // stride)))
        source = self._plain() if weight is None else self._stored()
        geometry = kernel, stride, padding - self.offset, dilation
        self.graph.layers.append(Filter(target, source, kind, *geometry, weight, self.rectified))
        return self._of(self.graph, target)


def trace(
    network: Callable[[Any], Sequence[Any]], shape: Sequence[int], exclusive: bool
) -> tuple[Graph, list[bool]]:
    """The graph of `network`, and whether each of its outputs still needs a ReLU."""
    graph = Graph(Map(Shape(*shape)), exclusive)
    outputs = network(Symbol._of(graph, graph.input))
    graph.outputs = [output._stored() for output in outputs]
    return graph, [output.rectified for output in outputs]
