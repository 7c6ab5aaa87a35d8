"""Train on EnvPool, which steps its environments in C++ threads.

    pip install envpool
    python examples/with_envpool.py --env-id Acrobot-v1

Its environments are a Gymnasium VectorEnv, so they go to `learn` as they are.
"""

from collections import deque
from contextlib import closing
from statistics import mean
from typing import Any

import gymnasium as gym
import torch
import tyro

import ppo_continuous
import ppo_discrete


def main(env_id: str = "CartPole-v1", total_timesteps: float = 100_000, seed: int = 1) -> None:
    """Train with the default settings, and print the mean return of the last 20 episodes.

    Args:
        env_id: One of envpool.list_all_envs().
        total_timesteps: Environment steps.
        seed: The same seed gives the same run.
    """
    import envpool

    # EnvPool takes its seed here, and warns that it ignores the one that `learn` gives to reset.
    with closing(envpool.make_gymnasium(env_id, num_envs=16, seed=seed)) as envs:
        continuous = isinstance(envs.single_action_space, gym.spaces.Box)
        script: Any = ppo_continuous if continuous else ppo_discrete
        args = script.Args(seed=seed, total_timesteps=total_timesteps, num_envs=envs.num_envs)
        torch.manual_seed(seed)
        recent: deque[float] = deque(maxlen=20)
        for progress in script.learn(script.Agent(envs, args), envs, args):
            recent.extend(progress.returns)
            if progress.returns:
                print(f"step {progress.steps}: return {mean(recent):.1f}")


if __name__ == "__main__":
    tyro.cli(main)
