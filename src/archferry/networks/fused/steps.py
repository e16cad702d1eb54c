"""Turns a graph into the steps of its forward and backward pass, each a row for some kernel."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from archferry.networks.fused.graph import Filter, Gate, Graph, Map, Shape, Sum, Term
from archferry.networks.fused.rows import Field, Mode
from archferry.networks.fused.weights import ALIGNMENT, WeightLayout


class Choice(NamedTuple):
    """Work that is done only if `gate`'s option is drawn. Cells share gates, but not nodes."""

    node: Map
    gate: Gate


class Wanted(NamedTuple):
    """Which gradients."""

    input: bool
    gates: bool
    weights: bool


@dataclass(frozen=True, eq=False)
class Sums:
    """Two totals per channel."""

    offset: int


Row = dict[Field, int | Map | Sums]


@dataclass(eq=False)
class Step:
    kernel: str
    row: Row
    writes: list[Map | Sums]
    choice: Choice | None
    terms: list[tuple[Row, Choice | None]] = field(default_factory=list)
    flags: tuple[tuple[str, bool], ...] = ()
    """What the kernel has compiled in."""


_WINDOW_MODES = {"depthwise": Mode.DEPTHWISE, "mean": Mode.MEAN, "max": Mode.MAX}


class Passes:
    """Layers that no output depends on, such as a cell's dead edges, are left out."""

    def __init__(self, graph: Graph, weights: WeightLayout, wanted: Wanted) -> None:
        self._graph, self._weights, self._wanted = graph, weights, wanted
        self.forward: list[Step] = []
        self.backward: list[Step] = []
        self.sums_size = ALIGNMENT  # An offset of 0 means that there are none.
        self.statistics: dict[Map, Sums] = {}
        self._maxima: dict[Filter, Map] = {}
        self._choices = self._live_layers()
        self._add_forward_pass()
        self.output_gradients = [Map(output.shape) for output in graph.outputs]
        self._shares: dict[Map, list[tuple[Map, Choice | None]]] = defaultdict(list)
        if any(wanted):
            self._add_backward_pass()
        self.input_gradient = self._gradient(graph.input, None) if wanted.input else None

    def _live_layers(self) -> dict[Sum | Filter, Choice | None]:
        """Last first, each with the choice that all its readers depend on, if there is one."""
        readers: dict[Map, set[Choice | None]] = defaultdict(set)
        for output in self._graph.outputs:
            readers[output].add(None)
        choices = {}
        for layer in reversed(self._graph.layers):
            if served := readers[layer.target] | readers[layer.target.root]:
                choices[layer] = choice = served.pop() if len(served) == 1 else None
                if isinstance(layer, Filter):
                    readers[layer.source].add(choice)
                else:
                    for term in layer.terms:
                        readers[term.source].add(self._term_choice(layer, term, choice))
        return choices

    def _term_choice(self, layer: Sum, term: Term, otherwise: Choice | None) -> Choice | None:
        if self._graph.exclusive and isinstance(term.scale, Gate):
            return Choice(layer.target, term.scale)
        return otherwise

    def _add_forward_pass(self) -> None:
        for layer in self._choices:
            for term in layer.terms if isinstance(layer, Sum) else ():
                if term.normalised and term.source not in self.statistics:
                    self.statistics[term.source] = self._new_sums(term.source)
        counted = {
            layer.target.root
            for layer in self._choices
            if isinstance(layer, Filter) and layer.kind == "dense"
        }
        for layer, choice in reversed(self._choices.items()):
            if isinstance(layer, Filter):
                self.forward.append(self._filter_step(layer, choice))
                continue
            terms = []
            for term in layer.terms:
                source, term_choice = term.source, self._term_choice(layer, term, choice)
                if term.normalised and source not in counted:
                    counted.add(source)
                    sums = self.statistics[source]
                    row = _walk(source.shape) | {Field.SOURCE: source, Field.OTHER: source}
                    row[Field.MOMENTS] = sums
                    self.forward.append(Step("moments", row, [sums], term_choice))
                row = self._term_row(term) | {Field.SOURCE: source}
                terms.append((row, None if term_choice == choice else term_choice))
            self.forward.append(_sum_step(layer.target, terms, choice))

    def _filter_step(self, layer: Filter, choice: Choice | None) -> Step:
        target = layer.target
        row = self._filter_row(layer, target)
        if layer.kind == "dense":
            if sums := self.statistics.get(target.root):
                row[Field.STATISTICS] = sums.offset + target.start
                row[Field.GAP] = target.root.shape.channels
            return Step("dense", row, [target], choice, flags=(("RECTIFIED", layer.rectified),))
        writes: list[Map | Sums] = [target]
        if layer.kind == "max":
            row[Field.OTHER] = self._maxima[layer] = maxima = Map(target.shape)
            writes.append(maxima)
        return Step("window", row, writes, choice, flags=(("BACKWARD", False),))

    def _add_backward_pass(self) -> None:
        for output, gradient in zip(self._graph.outputs, self.output_gradients, strict=True):
            self._shares[output].append((gradient, None))
        for layer, choice in self._choices.items():
            if isinstance(layer, Filter):
                self._undo_filter(layer, self._gradient(layer.target, choice), choice)
            elif layer.terms:
                gradient = self._gradient(layer.target, choice)
                for term in layer.terms:
                    self._undo_term(term, gradient, self._term_choice(layer, term, choice))

    def _gradient(self, value: Map, choice: Choice | None) -> Map:
        """The sum of what each reader of `value`, or of the map it is part of, has handed back."""
        shares = self._shares[value]
        if value.whole:
            shares = shares + [
                (share.part(value.start, value.shape.channels), needs)
                for share, needs in self._shares[value.whole]
            ]
        if len(shares) == 1 and shares[0][1] == choice:
            return shares[0][0]
        terms: list[tuple[Row, Choice | None]] = [
            ({Field.MODE: Mode.PLAIN, Field.SOURCE: share}, None if needs == choice else needs)
            for share, needs in shares
        ]
        self.backward.append(_sum_step(total := Map(value.shape), terms, choice))
        return total

    def _undo_term(self, term: Term, gradient: Map, choice: Choice | None) -> None:
        share = gradient
        if not term.is_plain:
            sums, share = self._new_sums(term.source), Map(gradient.shape)
            row = self._term_row(term) | {Field.SOURCE: gradient, Field.OTHER: term.source}
            row[Field.MOMENTS] = sums
            if term.normalised or term.scale is not None:
                self.backward.append(Step("moments", row, [sums], choice))
            self.backward.append(Step("distribute", row | {Field.TARGET: share}, [share], choice))
        self._shares[term.source].append((share, choice))

    def _undo_filter(self, layer: Filter, gradient: Map, choice: Choice | None) -> None:
        source, is_dense = layer.source, layer.kind == "dense"
        if self._wanted.weights and layer.weight is not None:
            flags = (("RECTIFIED", layer.rectified),) if is_dense else ()
            kernel = "dense_weights" if is_dense else "window_weights"
            row = self._filter_row(layer, gradient)
            self.backward.append(Step(kernel, row, [], choice, flags=flags))
        if source is self._graph.input and not self._wanted.input:
            return
        share = Map(source.shape)
        row = _reading(gradient, share, layer) | {
            Field.DOWN: layer.stride - 1,
            Field.ORIGIN: layer.padding,
            Field.STEP: -layer.dilation,
            Field.MASKED: layer.rectified,
        }
        if layer.weight is not None:
            row[Field.WEIGHT] = self._weights.filter(layer.weight, transposed=is_dense)
        if layer.rectified or layer.kind == "max":
            row[Field.OTHER] = self._maxima.get(layer, source)
        kernel, flag = (
            ("dense", ("RECTIFIED", False)) if is_dense else ("window", ("BACKWARD", True))
        )
        self.backward.append(Step(kernel, row, [share], choice, flags=(flag,)))
        self._shares[source].append((share, choice))

    def _filter_row(self, layer: Filter, target: Map) -> Row:
        return _reading(layer.source, target, layer) | {
            Field.UP: layer.stride - 1,
            Field.ORIGIN: -layer.padding,
            Field.STEP: layer.dilation,
            Field.RECTIFIED: layer.rectified,
            Field.WEIGHT: 0 if layer.weight is None else self._weights.filter(layer.weight),
        }

    def _term_row(self, term: Term) -> Row:
        if term.is_plain:
            return {Field.MODE: Mode.PLAIN}
        shape = term.source.shape
        return _walk(shape) | {
            Field.MODE: Mode.SCALED,
            Field.STATISTICS: self.statistics[term.source] if term.normalised else 0,
            Field.SCALE: self._weights.scale(term.scale, shape.channels),
            Field.SHIFT: self._weights.shift(term.shift, shape.channels),
            Field.KEEP: 0 if term.drop is None else 1 + term.drop * shape.batch,
        }

    def _new_sums(self, value: Map) -> Sums:
        sums = Sums(self.sums_size)
        self.sums_size += -(-2 * value.shape.channels // ALIGNMENT) * ALIGNMENT
        return sums


def _walk(shape: Shape) -> Row:
    return {
        Field.PIXELS: shape.pixels,
        Field.CHANNELS: shape.channels,
        Field.HEIGHT: shape.height,
        Field.WIDTH: shape.width,
    }


def _reading(source: Map, target: Map, layer: Filter) -> Row:
    return _walk(target.shape) | {
        Field.TARGET: target,
        Field.SOURCE: source,
        Field.SOURCE_CHANNELS: source.shape.channels,
        Field.SOURCE_HEIGHT: source.shape.height,
        Field.SOURCE_WIDTH: source.shape.width,
        Field.KERNEL: layer.kernel,
        Field.MODE: _WINDOW_MODES.get(layer.kind, 0),
    }


def _sum_step(target: Map, terms: list[tuple[Row, Choice | None]], choice: Choice | None) -> Step:
    return Step("combine", _walk(target.shape) | {Field.TARGET: target}, [target], choice, terms)
