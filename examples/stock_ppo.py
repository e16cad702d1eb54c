"""RLlib's own PPO, unchanged, learns to design NAS-Bench-201 cells on remote env runners.

python examples/stock_ppo.py --iterations 10
"""

import argparse
import logging
import warnings

from ray.rllib.algorithms.ppo import PPOConfig

import archferry


def train(task="nb201/cifar100", iterations=10, runners=2):
    """Yield the mean reward of each iteration's designs."""
    config = (
        PPOConfig()
        .environment("archferry:archferry/Design-v0", env_config={"task": task})
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=10)
        .fault_tolerance(restart_failed_env_runners=False)
        # Rewards are accuracies in percent, far above the default cap on the value loss.
        .training(train_batch_size_per_learner=1200, minibatch_size=300, num_epochs=6, lr=3e-3)
        .training(gamma=1.0, vf_clip_param=float("inf"))
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
        .reporting(metrics_num_episodes_for_smoothing=200)
        .debugging(seed=0, log_level="ERROR")
    )
    with archferry.local_ray(cpus=runners):
        algorithm = config.build_algo()
        try:
            for _ in range(iterations):
                yield algorithm.train()["env_runners"]["episode_return_mean"]
        finally:
            algorithm.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="nb201/cifar100")
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--runners", type=int, default=2)
    # RLlib reports on its own use of deprecated interfaces.
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="ray|gymnasium")
    for iteration, reward in enumerate(train(**vars(parser.parse_args())), start=1):
        print(f"Iteration {iteration}: mean reward {reward:.2f}")
