import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from archferry import InputError
from archferry.networks.genotype import OPERATIONS, PARAMETER_FREE, PUBLISHED, Genotype
from archferry.networks.relaxation import EDGES, ArchitectureParameters
from archferry.spaces.check import check_space
from archferry.spaces.registry import load_space

SPACE = load_space("darts")
V2 = str(PUBLISHED["darts-v2"])
seeds = st.integers(0, 2**31)


def test_the_space_keeps_the_contract_of_spaces():
    check_space(SPACE)


@given(seeds)
def test_designs_survive_text_and_read_two_different_earlier_nodes(seed):
    design = tuple(SPACE.sample(np.random.default_rng(seed), 1)[0].tolist())
    genotype = Genotype.parse(SPACE.format(design))
    assert SPACE.parse(str(genotype)) == design
    for cell in (genotype.normal, genotype.reduce):
        for node in range(4):
            assert 0 <= cell[2 * node][1] < cell[2 * node + 1][1] < node + 2


def test_every_pair_of_inputs_is_reachable():
    designs = SPACE.sample(np.random.default_rng(0), 2000)
    pairs = [len(np.unique(designs[:, [4 * node, 4 * node + 2]], axis=0)) for node in range(4)]
    assert pairs == [1, 3, 6, 10]


def test_the_order_of_a_nodes_edges_does_not_matter():
    swapped = V2.replace(
        "('sep_conv_3x3', 1), ('skip_connect', 0)", "('skip_connect', 0), ('sep_conv_3x3', 1)"
    )
    assert swapped != V2
    assert SPACE.parse(swapped) == SPACE.parse(V2)


def test_text_as_the_darts_search_prints_it():
    assert Genotype.parse(V2.replace("[2, 3, 4, 5]", "range(2, 6)")) == PUBLISHED["darts-v2"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dil_conv_3x3", "conv_9x9", "unknown operation 'conv_9x9'"),
        ("('dil_conv_3x3', 2)", "('dil_conv_3x3', 5)", "Node 5 of the normal cell reads node 5"),
        (", ('dil_conv_3x3', 2)", "", "7 edges"),
        ("normal_concat=[2, 3, 4, 5]", "normal_concat=[2, 9]", "normal_concat"),
        ("reduce_concat", "other", "Cannot read"),
    ],
)
def test_a_wrong_genotype_is_explained(old, new, message):
    with pytest.raises(InputError, match=message):
        Genotype.parse(V2.replace(old, new))


def test_text_is_never_evaluated(tmp_path):
    with pytest.raises(InputError):
        Genotype.parse(V2.replace("[2, 3, 4, 5]", f"open('{tmp_path}/made', 'w')"))
    assert not (tmp_path / "made").exists()


@given(st.integers(0, len(V2)), st.integers(1, 9), st.text("[](),'=01x-. ", max_size=4))
def test_damaged_text_is_read_or_refused_but_never_crashes(start, length, insert):
    try:
        genotype = Genotype.parse(V2[:start] + insert + V2[start + length :])
    except InputError:
        return
    assert Genotype.parse(str(genotype)) == genotype


def parameters_with(preferences):
    parameters = ArchitectureParameters().requires_grad_(False)
    parameters.logits.zero_()
    for (source, node, name), logit in preferences.items():
        parameters.logits[:, EDGES.index((source, node)), OPERATIONS.index(name)] = logit
    return parameters


def test_a_node_keeps_its_two_strongest_edges_and_never_none():
    # Softmax weights: 0.17 for edge 0's best other than none, and 0.74, 0.61, 0.28 for the rest.
    parameters = parameters_with(
        {(0, 3, "none"): 5, (0, 3, "sep_conv_3x3"): 3.5, (1, 3, "max_pool_3x3"): 1}
        | {(2, 3, "dil_conv_5x5"): 3, (2, 3, "sep_conv_5x5"): 2}
    )
    assert parameters.genotype().normal[2:4] == (("max_pool_3x3", 1), ("dil_conv_5x5", 2))


def test_the_guard_keeps_the_strongest_skips_of_a_collapsed_cell():
    skips = {(*edge, "skip_connect"): 3 + index / 10 for index, edge in enumerate(EDGES)}
    parameters = parameters_with(skips | {(*edge, "sep_conv_3x3"): 1 for edge in EDGES})
    assert parameters.genotype().parameter_free_share == 1
    guarded = parameters.genotype(max_parameter_free=2).normal
    assert [name for name, _ in guarded] == ["sep_conv_3x3"] * 6 + ["skip_connect"] * 2


@given(seeds, st.integers(0, 8))
def test_any_logits_give_a_design_of_the_space_within_the_guard(seed, limit):
    parameters = ArchitectureParameters()
    parameters.logits.data.normal_(0, 3, generator=torch.Generator().manual_seed(seed))
    genotype = parameters.genotype(limit)
    assert SPACE.format(SPACE.parse(str(genotype))) == str(genotype)
    assert sum(name in PARAMETER_FREE for name, _ in genotype.normal) <= limit


def test_operations_are_drawn_with_their_softmax_probability():
    parameters = parameters_with({(*edge, "skip_connect"): np.log(7) for edge in EDGES})
    torch.manual_seed(0)
    edges = [edge for _ in range(200) for cell in parameters.sample(10.0).edges() for edge in cell]
    assert np.mean([edge == [("skip_connect", None)] for edge in edges]) == pytest.approx(0.5, 0.05)
    assert np.mean([edge == [] for edge in edges]) == pytest.approx(1 / 14, 0.15)


def test_a_gate_is_one_and_has_the_gumbel_softmax_gradient():
    parameters, temperature = ArchitectureParameters(), 2.0
    torch.manual_seed(1)
    noise = -torch.rand(2, 14, 8).log().neg().log()
    relaxed = ((parameters.logits.detach().log_softmax(-1) + noise) / temperature).softmax(-1)[0, 0]
    torch.manual_seed(1)
    ((name, gate),) = parameters.sample(temperature).edges()[0][0]
    gate.backward()
    chosen = OPERATIONS.index(name)
    assert (gate.item(), chosen) == (1, relaxed.argmax())
    expected = relaxed[chosen] * (torch.eye(8)[chosen] - relaxed) / temperature
    torch.testing.assert_close(parameters.logits.grad[0, 0], expected)
