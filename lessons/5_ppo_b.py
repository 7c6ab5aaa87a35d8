"""Lesson 5: PPO-B. Keep the policy near the old one with a logarithmic barrier.

PPO's clip only stops rewarding a move. All samples move the same weights, so others can carry an
action's ratio further still, and nothing pushes back. A barrier does. It puts a wall at a distance
delta from the old policy, and adds the logarithm of the room left, which is -inf at the wall:

    maximise  J = mean(r * adv + mu * ln(delta - distance))
    distance = (sqrt(pi(a|s)) - sqrt(pi_old(a|s)))^2

This delta is the paper's name for the limit, and has nothing to do with the surprise in `gae`.

Zeng and Zhang, "A Logarithmic Barrier Method For Proximal Policy Optimization",
https://arxiv.org/abs/1812.06502

    python lessons/5_ppo_b.py
    diff lessons/4_gaussian_ppo.py lessons/5_ppo_b.py

Shapes: T steps in a rollout, N environments, B samples, D observation features,
A action dimensions.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Independent, Normal


@dataclass(frozen=True)
class Args:
    env_id: str = "Pendulum-v1"  # The task: a Gymnasium environment with continuous actions.
    seed: int = 1  # The same seed gives the same run.
    total_timesteps: int | float = 200_000  # How many actions to take in all.
    num_envs: int = 16  # Copies of the environment, played side by side.
    num_steps: int = 64  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 1e-3  # Adam's step size at first. It falls to 0, so the policy settles.
    gamma: float = 0.98  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.95  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    update_epochs: int = 10  # Passes over each batch. More learn more from it, and drift more.
    num_minibatches: int = 4  # Gradient steps in each pass.
    barrier_mu: float = 1.0  # The barrier's strength. 0 takes it away.
    barrier_delta: float = 0.05  # How far off the wall stands. The paper's 0.5 needs big batches.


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
        # 3. Make the better actions likelier, and teach the critic what really followed.
        update(agent, optimiser, batch, args)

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
    if not isinstance(envs.single_action_space, gym.spaces.Box):
        raise SystemExit("This lesson needs continuous actions. Lesson 3 takes discrete ones.")
    # The agent's -1 to 1 is stretched to the task's own bounds. A Gaussian has no bounds, so the
    # environment clips what it is given. The rollout keeps the action as it was drawn.
    # Read upwards: reshape, clip, stretch, and clip again, as stretching can round past a bound.
    box = envs.single_action_space
    envs = gym.wrappers.vector.TransformAction(envs, lambda x: x.clip(box.low, box.high))
    envs = gym.wrappers.vector.RescaleAction(envs, *np.array([-1, 1], dtype=box.dtype))
    envs = gym.wrappers.vector.ClipAction(envs)
    envs = gym.wrappers.vector.TransformAction(envs, lambda x: x.reshape(-1, *box.shape))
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
        # The std is learned too, as a logarithm so that it stays positive. It starts at 0.6.
        self.log_std = nn.Parameter(torch.full((outputs,), -0.5))
        self.critic = mlp(inputs, 1)

    def policy(self, obs: Tensor) -> Independent:
        """pi(a|s): how likely the agent is to take each action, at observations (..., D)."""
        normal = Normal(self.actor(obs), self.log_std.exp())  # Mean (..., A) and std (A,).
        # An action is A separate draws. Independent adds their log-probabilities into one.
        return Independent(normal, 1)

    def value(self, obs: Tensor) -> Tensor:
        """V(s): the discounted return that the critic expects from observations (..., D)."""
        return self.critic(obs).squeeze(-1)


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, D): what the agent saw...
    action: Tensor  # (T, N, A): ...what it did...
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
    action: Tensor  # (B, A)
    old_log_prob: Tensor  # (B,): ln pi_old(a|s), from the policy as it was when it played.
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
    old_log_prob = agent.policy(obs).log_prob(action)
    columns = obs, action, old_log_prob, adv, target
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


def compute_loss(agent: Agent, batch: Batch, args: Args) -> Tensor:
    """Optimisers minimise, so the loss is minus the objective J, plus the critic's error."""
    log_prob = agent.policy(batch.obs).log_prob(batch.action)  # (B,)
    ratio = (log_prob - batch.old_log_prob).exp()
    distance = root_distance(log_prob, batch.old_log_prob)
    objective = barrier_objective(ratio, batch.adv, distance, args.barrier_mu, args.barrier_delta)
    value_loss = 0.5 * (agent.value(batch.obs) - batch.target).square().mean()
    return -objective.mean() + value_loss


def root_distance(log_p: Tensor, log_q: Tensor) -> Tensor:
    """(sqrt(p) - sqrt(q))^2, from the logarithms of two densities."""
    return ((log_p / 2).exp() - (log_q / 2).exp()).square()


def barrier_objective(
    ratio: Tensor, adv: Tensor, distance: Tensor, mu: float, delta: float
) -> Tensor:
    """J = r * adv + mu * ln(delta - distance), for each sample.

    A gradient step can jump the wall, where the logarithm is NaN. So from just short of the wall
    we follow its tangent instead, which keeps pushing back where a clamp would not.
    """
    slack = delta - distance  # The room that is left before the wall.
    edge = delta / 100  # With less room than this, the tangent takes over.
    logarithm = slack.clamp(min=edge).log()  # The clamp keeps NaN out of the unused branch.
    tangent = math.log(edge) + (slack - edge) / edge
    return ratio * adv + mu * torch.where(slack > edge, logarithm, tangent)


def update(agent: Agent, optimiser: torch.optim.Optimizer, batch: Batch, args: Args) -> None:
    """Many gradient steps. Each epoch visits every sample once, in a new order."""
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs)).tensor_split(args.num_minibatches):
            minibatch = Batch(*(x[rows] for x in batch))
            optimiser.zero_grad()
            compute_loss(agent, minibatch, args).backward()
            optimiser.step()


if __name__ == "__main__":
    steps, returns = train(tyro.cli(Args))
    print(f"Mean return of the last 100 episodes: {np.mean(returns[-100:]):.1f}")

# Things to try:
# 1. Run with --barrier-mu 0, which takes the barrier away.
# 2. Run with the paper's --barrier-delta 0.5. Then add --num-steps 128 --update-epochs 4. Why does
#    a wall that is further off need larger batches and fewer passes?
# 3. Print the share of samples with distance > delta. How often is the wall jumped?
