"""Train one policy for all the agents of a PettingZoo parallel environment.

    pip install pettingzoo mpe2
    python examples/shared_policy.py

Each agent in each game is one copy of a batched environment. In the task, Simple Spread, three
agents are paid for covering three landmarks between them.
"""

from collections.abc import Callable
from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.vector.utils import batch_space
from mpe2 import simple_spread_v4

from ppo_discrete import Agent, Args, learn


class Seats(gym.vector.VectorEnv):
    """A copy for each agent of each game. The agents must have equal spaces, and end together."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, games: list[Any]) -> None:
        self.games, self.names = games, games[0].possible_agents
        self.num_envs = len(games) * len(self.names)
        self.single_observation_space = games[0].observation_space(self.names[0])
        self.single_action_space = games[0].action_space(self.names[0])
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def column(self, by_game: Any) -> np.ndarray:
        return np.array([by_name[name] for by_name in by_game for name in self.names])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        seeds = [None if seed is None else seed + i for i in range(len(self.games))]
        starts = [game.reset(seed=x)[0] for game, x in zip(self.games, seeds, strict=True)]
        return self.column(starts), {}

    def step(self, actions: np.ndarray) -> Any:
        rows, nothing = [], dict.fromkeys(self.names, False)
        for game, own in zip(self.games, np.split(actions, len(self.games)), strict=True):
            if game.agents:
                rows.append(game.step(dict(zip(self.names, own, strict=True)))[:4])
            else:  # The game is over, so this step only restarts it. `learn` leaves it out.
                rows.append((game.reset()[0], nothing, nothing, nothing))
        return *map(self.column, zip(*rows, strict=True)), {}


def score(choose: Callable[[Any], Any], episodes: int) -> float:
    """An agent's mean return, when all of them choose in this way."""
    game, returns = simple_spread_v4.parallel_env(), []
    for episode in range(episodes):
        obs, total = game.reset(seed=episode)[0], 0.0
        while game.agents:
            obs, rewards, *_ = game.step({name: choose(obs[name]) for name in game.agents})
            total += mean(rewards.values())
        returns.append(total)
    return mean(returns)


def main(total_timesteps: float = 100_000, episodes: int = 100, seed: int = 1) -> None:
    """Train, and compare the policy with random play.

    Args:
        total_timesteps: Steps of all the agents together.
        episodes: Games in each of the two scores.
        seed: The same seed gives the same run.
    """
    envs = Seats([simple_spread_v4.parallel_env() for _ in range(8)])
    args = Args(seed=seed, total_timesteps=total_timesteps, num_envs=envs.num_envs, gamma=0.9)
    torch.manual_seed(seed)
    agent = Agent(envs, args)
    for progress in learn(agent, envs, args):
        print(f"step {progress.steps}: return {mean(progress.returns):.1f}")
    envs.single_action_space.seed(seed)
    print(f"Random play: {score(lambda _: envs.single_action_space.sample(), episodes):.1f}")
    print(f"The shared policy: {score(agent.act, episodes):.1f}")


if __name__ == "__main__":
    tyro.cli(main)
