"""Lesson 2: actor-critic. Judge each action against what a critic expected.

Lesson 1 compares every action with one average, so a good move in a hopeless state looks bad. Here
a second network, the critic, learns V(s): the discounted return to expect from each state. With s'
the next state, a step's surprise is delta, and the advantage is a fading sum of the surprises from
that step on. This is the generalised advantage estimate, GAE:

    delta_t = reward_t + gamma * V(s'_t) - V(s_t)
    adv_t   = delta_t + gamma * lambda * adv_{t+1}

V(s') also replaces lesson 1's guess at what comes after a time limit or a rollout's end. Filling
in the future with one's own estimate is called bootstrapping.

    python lessons/2_actor_critic.py
    diff lessons/1_reinforce.py lessons/2_actor_critic.py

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
    total_timesteps: int | float = 400_000  # How many actions to take in all.
    num_envs: int = 16  # Copies of the environment, played side by side.
    num_steps: int = 128  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 3e-3  # Adam's step size at first. It falls to 0, so the policy settles.
    gamma: float = 0.98  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.95  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    critic_steps: int = 20  # Gradient steps of the critic on each batch.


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
        batch = estimate(agent, rollout, args)
        # 3. Make the better actions likelier.
        update(agent, optimiser, batch)
        # 4. Teach the critic what really followed.
        update_critic(agent, optimiser, batch, args)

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
    # The critic learns best if its targets are about 1 in size, whatever the task's units. Many
    # libraries then clip, which makes all the prizes at the end of a long episode look alike.
    scaled = gym.wrappers.vector.NormalizeReward(envs, args.gamma)
    scaled.return_rms.count = 1  # Or the first rewards, all alike, are divided by almost 0.
    return scaled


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
        self.critic = mlp(inputs, 1)

    def policy(self, obs: Tensor) -> Categorical:
        """pi(a|s): how likely the agent is to take each action, at observations (..., D)."""
        return Categorical(logits=self.actor(obs))

    def value(self, obs: Tensor) -> Tensor:
        """V(s): the discounted return that the critic expects from observations (..., D)."""
        return self.critic(obs).squeeze(-1)


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, D): what the agent saw...
    action: Tensor  # (T, N): ...what it did...
    reward: Tensor  # (T, N): ...and what it got for that.
    next_obs: Tensor  # (T, N, D): where the action led.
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
        next_obs = new_obs.copy()
        if ended.any():
            # A copy that ended has restarted, so its new_obs is not where the action led.
            next_obs[ended] = np.stack(info["final_obs"][ended])
            returns += info["episode"]["r"][ended].tolist()
        rows.append((obs, action, reward, next_obs, terminated, ended))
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
    target: Tensor  # (B,): the discounted return that the critic should have expected.


@torch.no_grad()
def estimate(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Give each action its advantage."""
    obs, action, reward, next_obs, terminated, ended = rollout
    value, next_value = agent.value(obs), agent.value(next_obs)  # (T, N)
    adv = gae(reward, value, next_value, terminated, ended, args.gamma, args.gae_lambda)
    target = value + adv  # What the critic expected, put right by the surprises.
    adv = standardise(adv)
    columns = obs, action, adv, target
    return Batch(*(x.flatten(0, 1) for x in columns))  # (T, N, ...) -> (B, ...)


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    ended: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """How much better each action did than the critic expected. Tensors are (T, N).

    delta_t = reward_t + gamma * (1 - terminated_t) * V(s'_t) - V(s_t)
    adv_t   = delta_t + gamma * lam * (1 - ended_t) * adv_{t+1}
    """
    # Two masks: a time limit ends the episode, but the state it stopped in is still worth V(s').
    delta = reward + gamma * ~terminated * next_value - value
    adv = delta.clone()
    for t in reversed(range(len(delta) - 1)):
        adv[t] += gamma * lam * ~ended[t] * adv[t + 1]
    return adv


def standardise(adv: Tensor) -> Tensor:
    """Mean 0 and spread 1, so that the policy keeps learning as the critic's surprises shrink."""
    return (adv - adv.mean()) / (adv.std(correction=0) + 1e-8)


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


def update_critic(agent: Agent, optimiser: torch.optim.Optimizer, batch: Batch, args: Args) -> None:
    """Plain regression. It takes many steps, because a critic that lags misleads the actor."""
    for _ in range(args.critic_steps):
        value_loss = 0.5 * (agent.value(batch.obs) - batch.target).square().mean()
        optimiser.zero_grad()
        value_loss.backward()
        optimiser.step()


if __name__ == "__main__":
    steps, returns = train(tyro.cli(Args))
    print(f"Mean return of the last 100 episodes: {np.mean(returns[-100:]):.1f}")

# Things to try:
# 1. Run with --gae-lambda 0, which trusts the critic alone, and with 1, which trusts the rewards.
# 2. In `gae`, use `ended` for both masks. What does the critic now learn about a time limit?
# 3. Run with --learning-rate 0.01. Nothing here limits how far one update can move the policy.
