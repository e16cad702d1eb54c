import itertools

import nas_bench_graph
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import archferry
from archferry.core.searcher import fresh_design
from archferry.core.space import as_designs
from archferry.spaces.registry import SPACES
from archferry.spaces.restricted import RestrictedSpace

CUBE = archferry.ChoiceSpace({"a": [0, 1, 2], "b": ["x", "y"], "c": [None, True, 1, [3, 3]]})
subsets = st.sets(st.sampled_from(list(CUBE.designs())), min_size=1)


@pytest.mark.parametrize("name", SPACES)
def test_built_in_spaces_keep_the_contract_and_mutate_legally(name):
    space, rng = archferry.load_space(name), np.random.default_rng(0)
    archferry.check_space(space)
    parents = space.sample(rng, 50)
    children = space.mutate(parents, rng)
    assert all(map(space.is_legal, as_designs(children)))
    assert (children != parents).any(1).all()


def test_a_mutation_without_masks_changes_exactly_one_decision():
    rng = np.random.default_rng(0)
    parents = CUBE.sample(rng, 100)
    assert ((CUBE.mutate(parents, rng) != parents).sum(1) == 1).all()


def test_the_checker_names_a_dead_end():
    class DeadEnd(archferry.ChoiceSpace):
        def mask(self, prefixes):
            return super().mask(prefixes) & (prefixes.sum(1, keepdims=True) == 0)

    with pytest.raises(archferry.InputError, match=r"After \[1\], 'b' has no option"):
        archferry.check_space(DeadEnd({"a": [0, 1], "b": [0, 1]}))


@given(subsets, st.integers(0, 99))
def test_a_restricted_mask_reaches_the_listed_designs_and_no_others(listed, seed):
    space, rng = RestrictedSpace(CUBE, np.array(list(listed))), np.random.default_rng(seed)
    assert set(space.designs()) == listed
    assert set(as_designs(space.mutate(space.sample(rng, 20), rng))) <= listed
    assert set(as_designs(space.repair(CUBE.sample(rng, 20), rng))) <= listed


def test_the_last_free_design_is_found():
    space = archferry.load_space("nb201")
    taken = set(itertools.product(range(5), repeat=6)) - {(4, 0, 3, 1, 2, 2)}
    assert fresh_design(space, taken, np.random.default_rng(0)) == (4, 0, 3, 1, 2, 2)


@pytest.mark.parametrize("name", SPACES)
@given(text=st.text("|~+012345(),=[]' gcnone_skip", max_size=40))
def test_parsers_refuse_noise_with_an_input_error(name, text):
    with pytest.raises(archferry.InputError):
        archferry.load_space(name).parse(text)


def test_nb201_strings_are_in_the_benchmarks_edge_order():
    text = "|skip_connect~0|+|skip_connect~0|skip_connect~1|+|none~0|nor_conv_1x1~1|none~2|"
    space = archferry.load_space("nb201")
    assert space.parse(text) == (1, 1, 1, 0, 2, 0)
    assert space.choices(space.parse(text))["edge_1_3"] == "nor_conv_1x1"


def test_nb201_equivalents_share_the_cheapest_cell():
    simplest = archferry.load_space("nb201").simplest
    one_convolution = (0, 0, 0, 3, 0, 0)
    assert simplest((3, 3, 3, 3, 0, 0)) == one_convolution  # Nodes 1 and 2 lead nowhere.
    assert simplest((1, 0, 0, 0, 3, 0)) == one_convolution
    assert simplest((3, 2, 0, 0, 4, 1)) == simplest((2, 3, 0, 0, 1, 4))  # Mirror images.
    assert simplest((3, 0, 1, 0, 2, 4)) != simplest((3, 3, 0, 0, 2, 4))  # One convolution, or two.


def test_graph_designs_are_the_benchmarks():
    space = archferry.load_space("graph")
    assert len({space.canonical(design) for design in space.designs()}) == 26_206
    entry = nas_bench_graph.light_read("cora")[
        nas_bench_graph.Arch([0, 1, 0, 2], ["gin", "skip", "gat", "fc"]).valid_hash()
    ]
    design = space.canonical(space.parse("gin(0) skip(1) gat(0) fc(2)"))
    assert archferry.load_task("graph/cora").evaluate(design) == entry["valid_perf"]


@pytest.mark.parametrize(
    "options",
    [{}, {"a": []}, {"a": [1, 1.0]}, {"a": "xy"}, {"a": {1, 2}}, {"a": [len]}, {"a": range(10**9)}],
)
def test_unusable_choices_are_refused(options):
    with pytest.raises(archferry.InputError):
        archferry.ChoiceSpace(options)
