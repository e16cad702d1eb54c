"""A level's steps run at once on a GPU but in turn in Triton's interpreter, which hides races.

These tests follow the arena's contents through both passes, for any cell and any draw.
"""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from archferry.networks.fused.graph import Map
from archferry.networks.fused.run import _symbols
from archferry.networks.fused.schedule import Arena, levels
from archferry.networks.fused.steps import Passes, Wanted
from archferry.networks.fused.trace import trace
from archferry.networks.fused.weights import WeightLayout
from archferry.networks.genotype import OPERATIONS
from archferry.networks.relaxation import EDGES
from archferry.networks.supernet import Supernet
from archferry.spaces.architecture import Architecture
from archferry.spaces.registry import load_space

SUPERNET_EDGES = 2 * len(EDGES)


class Memory:
    """Which map holds each channel of each block of the arena."""

    def __init__(self, network, shape, exclusive, wanted):
        self.graph, _ = trace(network, shape, exclusive)
        weights = WeightLayout(SUPERNET_EDGES * len(OPERATIONS), len(OPERATIONS))
        self.passes = Passes(self.graph, weights, wanted)
        self.forward, self.backward = levels(self.passes.forward), levels(self.passes.backward)
        self.arena = Arena(self.graph, self.passes, self.forward, self.backward)

    def follow(self, chosen=()):
        def runs(choice):
            return choice is None or chosen[choice.gate.edge] == choice.gate.option

        def run(level):
            steps = [step for step in level if runs(step.choice)]
            read = [
                value
                for step in steps
                for row in (step.row, *(term for term, choice in step.terms if runs(choice)))
                for value in row.values()
                if isinstance(value, Map) and value not in step.writes
            ]
            written = [value for step in steps for value in step.writes if isinstance(value, Map)]
            self._require(read)
            self._write(written)
            self._require(read + written)

        self._holders = {}
        self._write([self.graph.input])
        for level in self.forward:
            run(level)
        self._require(self.graph.outputs)
        self._write(self.passes.output_gradients)
        for level in self.backward:
            run(level)
        self._require(filter(None, [self.passes.input_gradient]))

    def _channels(self, value):
        return set(range(value.start, value.start + value.shape.channels))

    def _write(self, maps):
        for value in maps:
            block, _ = self.arena.place(value.root)
            holder, channels = self._holders.get(block, (None, None))
            before = channels if holder is value.root else set()
            assert not before & self._channels(value), "two steps write the same channels"
            self._holders[block] = value.root, before | self._channels(value)

    def _require(self, maps):
        for value in maps:
            holder, channels = self._holders[self.arena.place(value.root)[0]]
            assert holder is value.root
            assert self._channels(value) <= channels


@pytest.mark.parametrize("space", ["nb201", "darts"])
@given(seed=st.integers(0, 10**6))
def test_no_map_of_a_cell_network_is_overwritten_before_its_last_reader(space, seed):
    designs = load_space(space)
    text = designs.format(designs.sample(np.random.default_rng(seed), 1)[0])
    architecture = Architecture.parse(text)
    with torch.device("meta"):
        backbone = architecture.backbone(architecture.size("quick", 3, 4), 3)
    Memory(backbone, (2, 3, 8, 8), False, Wanted(False, False, True)).follow()


@pytest.mark.parametrize("wanted", [Wanted(True, False, True), Wanted(False, True, False)])
def test_nor_is_one_of_the_supernet_whatever_is_drawn(wanted):
    gates = _symbols((2, len(EDGES), len(OPERATIONS)))
    supernet = Supernet(3, 4, 3, 8, 8)

    def network(x):
        return supernet._maps(x, gates)

    Memory(network, (2, 12, 8, 8), False, wanted).follow()
    memory = Memory(network, (2, 12, 8, 8), True, wanted)
    for option in range(len(OPERATIONS)):
        memory.follow([option] * SUPERNET_EDGES)
    for chosen in np.random.default_rng(0).integers(len(OPERATIONS), size=(30, SUPERNET_EDGES)):
        memory.follow(chosen)
