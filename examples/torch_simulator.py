"""Train on a simulator of your own, written in torch, that steps 1024 copies in one call.

    python examples/torch_simulator.py

A puck slides on ice, and has to come to rest at the centre. `learn` sees that the observations are
tensors, and sends the actions as tensors on the same device.
"""

from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.vector.utils import batch_space
from torch import Tensor

from ppo_continuous import Agent, Args, learn


class Pucks(gym.vector.VectorEnv):
    """The state (N, 4) holds each puck's position and velocity."""

    # A copy that ends restarts within the same call, and leaves its last state in `final_obs`.
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    single_action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.generator = num_envs, torch.Generator(device)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def starts(self) -> Tensor:
        return torch.randn(self.num_envs, 4, generator=self.generator, device=self.generator.device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self.starts()
        self.age = self.state.new_zeros(self.num_envs)
        return self.state, {}

    def step(self, actions: Tensor) -> Any:
        velocity = self.state[:, 2:] + 0.3 * actions
        last = torch.cat([self.state[:, :2] + 0.2 * velocity, velocity], dim=1)
        self.age += 1
        terminated, truncated = last.norm(dim=1) < 0.2, self.age == 50
        ended = terminated | truncated
        self.state = torch.where(ended[:, None], self.starts(), last)
        self.age[ended] = 0
        info = {"final_obs": last, "is_success": terminated}
        return self.state, -last.norm(dim=1), terminated, truncated, info


def main(num_envs: int = 1024, rollouts: int = 20, seed: int = 1, device: str = "cpu") -> None:
    """Train, and print how many pucks come to rest.

    Args:
        num_envs: The simulator's copies.
        rollouts: How many to learn from, of 24 steps of each copy.
        seed: The same seed gives the same run.
        device: Where the simulator and the agent live.
    """
    args = Args(
        seed=seed,
        total_timesteps=rollouts * 24 * num_envs,
        num_envs=num_envs,
        num_steps=24,
        update_epochs=4,
        num_minibatches=8,
        gamma=0.95,
        compile=False,
    )
    torch.manual_seed(seed)
    envs = Pucks(num_envs, device)
    for progress in learn(Agent(envs, args).to(device), envs, args):
        if progress.returns:
            successes = progress.info["is_success"]
            print(f"step {progress.steps}: {mean(successes):.0%} of {len(successes)} came to rest")


if __name__ == "__main__":
    tyro.cli(main)
