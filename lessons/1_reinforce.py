"""Lesson 1: REINFORCE. Make rewarded actions likelier.

An agent sees an observation s of its environment, takes an action a, and gets a reward. This goes
on until the episode ends, and the sum of the episode's rewards is its return. In CartPole the agent
pushes a cart left or right, and earns 1 for each step that a pole stays up on it, 500 at most.

The policy pi(a|s) is a classifier from observations to actions, but nobody gives us labels. So we
let it play, take its own actions for labels, and weight each by its advantage `adv`: how much more
reward than usual followed it. A negative weight makes an action rarer.

    maximise  J = mean(ln pi(a|s) * adv)

It learns from one rollout at a time: a fixed number of steps, which may span several episodes.

    python lessons/1_reinforce.py

Shapes: T steps in a rollout, N environments, B samples, D observation features.
"""

from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical


@dataclass(frozen=True)
class Args:
    env_id: str = "CartPole-v1"  # The task: a Gymnasium environment with discrete actions.
    seed: int = 1  # The same seed gives the same run.
    total_timesteps: int | float = 300_000  # How many actions to take in all.
    num_envs: int = 16  # Copies of the environment, played side by side.
    num_steps: int = 128  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 3e-3  # Adam's step size at first. It falls to 0, so the policy settles.
    gamma: float = 0.98  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.


def train(args: Args) -> tuple[list[int], list[float]]:
    """Gives two lists to plot: the steps taken by each episode's end, and its return."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    envs = make_envs(args)
    agent = Agent(envs)
    optimiser = torch.optim.Adam(agent.parameters())
    obs, _ = envs.reset(seed=args.seed * args.num_envs)  # Copy i gets this seed plus i.
    steps, returns = [], []

    batch_size = args.num_envs * args.num_steps
    for step in range(0, int(args.total_timesteps), batch_size):
        optimiser.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.total_timesteps)
        # 1. Play for a while.
        rollout, obs, new_returns = collect(agent, envs, obs, args.num_steps)
        # 2. Judge each action: was it better or worse than usual?
        batch = estimate(rollout, args)
        # 3. Make the better actions likelier.
        update(agent, optimiser, batch)

        steps += [step + batch_size] * len(new_returns)
        returns += new_returns
        if new_returns:
            print(f"step {steps[-1]:>7}   mean return {np.mean(returns[-100:]):.1f}")
    envs.close()
    return steps, returns


def make_envs(args: Args) -> gym.vector.VectorEnv:
    """N copies of the environment that step together. Each restarts as soon as its episode ends."""
    envs = gym.make_vec(
        args.env_id,
        args.num_envs,
        vectorization_mode="sync",
        vector_kwargs={"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP},
        wrappers=[gym.wrappers.FlattenObservation],  # Any observation becomes D numbers.
    )
    if not isinstance(envs.single_action_space, gym.spaces.Discrete):
        raise SystemExit("This lesson needs one discrete action. Lesson 4 takes continuous ones.")
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)  # Adds up each episode's rewards.
    return envs


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__()
        inputs = gym.spaces.flatdim(envs.single_observation_space)
        outputs = gym.spaces.flatdim(envs.single_action_space)
        self.actor = mlp(inputs, outputs)

    def policy(self, obs: Tensor) -> Categorical:
        """pi(a|s): how likely the agent is to take each action, at observations (..., D)."""
        return Categorical(logits=self.actor(obs))


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, D): what the agent saw...
    action: Tensor  # (T, N): ...what it did...
    reward: Tensor  # (T, N): ...and what it got for that.
    terminated: Tensor  # (T, N): the task itself ended, so nothing more can be earned.
    ended: Tensor  # (T, N): the episode ended, by terminating or at a time limit.


@torch.no_grad()
def collect(
    agent: Agent, envs: gym.vector.VectorEnv, obs: np.ndarray, num_steps: int
) -> tuple[Rollout, np.ndarray, list[float]]:
    """Play on from `obs`. Gives the rollout, where it stopped, and finished episodes' returns."""
    rows, returns = [], []
    for _ in range(num_steps):
        action = agent.policy(as_tensor(obs)).sample().numpy()
        new_obs, reward, terminated, truncated, info = envs.step(action)
        ended = terminated | truncated  # Truncated means stopped by a time limit.
        if ended.any():
            returns += info["episode"]["r"][ended].tolist()
        rows.append((obs, action, reward, terminated, ended))
        obs = new_obs
    columns = [as_tensor(np.stack(column)) for column in zip(*rows, strict=True)]
    return Rollout(*columns), obs, returns


def as_tensor(array: np.ndarray) -> Tensor:
    """Numbers become float32, as the networks need. True and False stay as they are."""
    return torch.as_tensor(array, dtype=torch.bool if array.dtype == bool else torch.float32)


class Batch(NamedTuple):
    """B = T * N samples to learn from."""

    obs: Tensor  # (B, D)
    action: Tensor  # (B,)
    adv: Tensor  # (B,): the advantage, or how much better than usual the action turned out.


def estimate(rollout: Rollout, args: Args) -> Batch:
    """Give each action its advantage."""
    obs, action, reward, terminated, ended = rollout
    earned = discounted_return(reward, terminated, ended, args.gamma)  # (T, N)
    # Subtract the mean, a baseline. Without it, positive rewards would make every action look good.
    adv = earned - earned.mean()
    columns = obs, action, adv
    return Batch(*(x.flatten(0, 1) for x in columns))  # (T, N, ...) -> (B, ...)


def discounted_return(reward: Tensor, terminated: Tensor, ended: Tensor, gamma: float) -> Tensor:
    """What was earned from each step on, with later rewards counting less. Tensors are (T, N).

    earned_t = reward_t + gamma * (1 - terminated_t) * earned_{t+1}
    """
    # A time limit, or the rollout's end, stops us watching a task that would have gone on.
    # We guess what we missed: the average reward for ever, times 1 + gamma + gamma^2 + ...
    guess = reward.mean() / (1 - gamma)
    earned, future = torch.zeros_like(reward), guess
    for t in reversed(range(len(reward))):
        future = torch.where(ended[t], guess, future)  # Never count the next episode's rewards.
        earned[t] = reward[t] + gamma * ~terminated[t] * future
        future = earned[t]
    return earned


def compute_loss(agent: Agent, batch: Batch) -> Tensor:
    """Optimisers minimise, so the loss is minus the objective J."""
    log_prob = agent.policy(batch.obs).log_prob(batch.action)  # (B,)
    objective = log_prob * batch.adv
    return -objective.mean()


def update(agent: Agent, optimiser: torch.optim.Optimizer, batch: Batch) -> None:
    """One gradient step. After it the policy has changed, and the batch is out of date."""
    optimiser.zero_grad()
    compute_loss(agent, batch).backward()
    optimiser.step()


if __name__ == "__main__":
    steps, returns = train(tyro.cli(Args))
    print(f"Mean return of the last 100 episodes: {np.mean(returns[-100:]):.1f}")

# Things to try:
# 1. In `estimate`, take away the baseline (adv = earned). Does it still learn, and how steadily?
# 2. Run with --gamma 0.5. Can an agent that looks two steps ahead see the fall coming?
# 3. In `update`, take 100 steps on each batch instead of one. Lesson 3 is about doing that safely.
