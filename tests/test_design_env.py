import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import archferry
from archferry.envs.design import DesignVectorEnv

ID = "archferry:archferry/Design-v0"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["nb201/cifar100", "graph/proteins"])
def test_gymnasiums_checker_passes(task):
    check_env(gymnasium.make(ID, task=task).unwrapped)


def test_it_is_registered_when_archferry_is_imported_first():
    code = "import archferry, gymnasium; print(gymnasium.spec('archferry/Design-v0').id)"
    assert "Design-v0" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_reward_comes_at_the_end_and_z_is_zero():
    env = gymnasium.make(ID, task="nb201/cifar100")
    assert not env.reset()[0][:10].any()
    steps = [env.step(action) for action in (1, 1, 1, 0, 2, 0)]
    assert [step[2] for step in steps] == [False] * 5 + [True]
    assert [step[1] for step in steps] == pytest.approx([0] * 5 + [(62.06 + 62.14 + 60.84) / 3])


def test_an_observation_is_z_prefix_step_and_mask():
    env = DesignVectorEnv(archferry.ChoiceSpace({"a": [1, 2, 3], "b": [1, 2]}), 2)
    env.reset(options={"z": np.arange(20).reshape(2, 10)})
    observations = env.step(np.array([0, 2]))[0]
    assert observations[1].tolist() == [*range(10, 20), 0, 0, 1, 0, 0, 0, 1, 1, 1, 0]
    env.step(np.array([2, 0]))
    assert env.designs.tolist() == [[0, 1], [2, 0]]  # The masked 2 became the nearest option.
