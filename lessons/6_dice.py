"""Lesson 6: DiCE. A team of agents that share what they find, and are kept different.

One agent explores only near what it already does. DiCE trains K of lesson 4's, with four changes:

1. Sharing (`share`). Each plays its own environments, and all learn from all that was played.
   pi_old in the ratio r is the policy of the agent that collected the sample.
2. The two-side clip (`two_side_clip`), which is safe with other agents' samples.
3. Diversity (`diversity_return`). Fed the same data, the agents would grow alike. So each has a
   second reward, for acting unlike slowly moving copies of the team's actors.
4. Fusion (`fuse_gradients`). Each reward gives a gradient, and the step goes midway between them:

    g_task = gradient of  mean(clip(r, 0, 1 + eps) * adv - beta * KL(pi_old || pi))
    g_div  = gradient of  mean(clip(r, 0, 1 + eps) * diversity return)
    direction = unit(unit(g_task) + unit(g_div)),  where unit(g) = g / |g|

KL, the Kullback-Leibler divergence, is 0 for equal distributions and grows as they part. As in the
paper, advantages are not standardised. Steps and returns are those of the whole team.

Peng, Sun and Zhou, "Non-local Policy Optimization via Diversity-regularized Collaborative
Exploration", https://arxiv.org/abs/2006.07781

    python lessons/6_dice.py
    diff lessons/4_gaussian_ppo.py lessons/6_dice.py

Shapes: T steps in a rollout, N environments, B samples, D observation features,
A action dimensions, K agents, P weights of one policy.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Independent, Normal, kl_divergence


@dataclass(frozen=True)
class Args:
    env_id: str = "Pendulum-v1"  # The task: a Gymnasium environment with continuous actions.
    seed: int = 1  # The same seed gives the same run.
    total_timesteps: int | float = 130_000  # How many actions to take in all.
    num_envs: int = 20  # Copies of the environment, played side by side.
    num_steps: int = 64  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 3e-3  # Adam's step size at first. It falls to 0, so the policy settles.
    gamma: float = 0.97  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.9  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    update_epochs: int = 4  # Passes over each batch. More learn more from it, and drift more.
    num_minibatches: int = 4  # Gradient steps in each pass.
    clip_coef: float = 0.3  # eps: how far above 1 the ratio may go and still count.
    num_agents: int = 5  # The team's size. The copies of the environment are dealt among them.
    kl_coef: float = 0.2  # beta: how hard each agent is pulled towards the samples' collectors.
    tau: float = 0.005  # How far the slow copies move towards the actors after each update.


def train(args: Args) -> tuple[list[int], list[float]]:
    """Gives two lists to plot: the steps taken by each episode's end, and its return."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    envs = make_envs(args)
    team = [Agent(envs) for _ in range(args.num_agents)]
    slow_actors = [deepcopy(agent.actor) for agent in team]
    optimisers = [torch.optim.Adam(agent.parameters()) for agent in team]
    obs, _ = envs.reset(seed=args.seed * args.num_envs)  # Copy i gets this seed plus i.
    steps, returns = [], []

    batch_size = args.num_envs * args.num_steps
    for step in range(0, int(args.total_timesteps), batch_size):
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.total_timesteps)
        # 1. Play for a while.
        rollout, obs, new_returns = collect(team, envs, obs, args.num_steps)
        # 2. Judge each action: was it better or worse than usual?
        rollouts = split(rollout, args.num_agents)
        batch = share(team, rollouts, args)
        # 3. Make the better actions likelier, and teach the critic what really followed.
        #    Each agent also favours the actions that set it apart.
        for agent, optimiser in zip(team, optimisers, strict=True):
            diversity = torch.cat([diversity_return(agent, slow_actors, x, args) for x in rollouts])
            update(agent, optimiser, batch, diversity, args)
        # 4. Let the slow copies catch up a little.
        for slow_actor, agent in zip(slow_actors, team, strict=True):
            delayed_update(slow_actor, agent.actor, args.tau)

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
    team: list[Agent], envs: gym.vector.VectorEnv, obs: np.ndarray, num_steps: int
) -> tuple[Rollout, np.ndarray, list[float]]:
    """Play on from `obs`. Gives the rollout, where it stopped, and finished episodes' returns."""
    rows, returns = [], []
    for _ in range(num_steps):
        views = as_tensor(obs).tensor_split(len(team))  # Each agent sees its own N / K copies.
        actions = [agent.policy(view).sample() for agent, view in zip(team, views, strict=True)]
        action = torch.cat(actions).numpy()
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
    old_mean: Tensor  # (B, A): pi_old is now the policy of whichever agent collected the sample.
    old_std: Tensor  # (B, A)
    old_log_prob: Tensor  # (B,): ln pi_old(a|s), from the policy as it was when it played.
    adv: Tensor  # (B,): the advantage, or how much better than usual the action turned out.
    target: Tensor  # (B,): the discounted return that the critic should have expected.


def split(rollout: Rollout, num_agents: int) -> list[Rollout]:
    """The part that each agent played: (T, N, ...) -> K of (T, N / K, ...)."""
    columns = [x.tensor_split(num_agents, dim=1) for x in rollout]
    return [Rollout(*part) for part in zip(*columns, strict=True)]


def share(team: list[Agent], rollouts: list[Rollout], args: Args) -> Batch:
    """One batch for all. Each sample is judged by its collector, whose critic knows it best."""
    batches = [estimate(agent, own, args) for agent, own in zip(team, rollouts, strict=True)]
    return Batch(*(torch.cat(column) for column in zip(*batches, strict=True)))


@torch.no_grad()
def estimate(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Give each action its advantage."""
    obs, action, reward, next_obs, terminated, ended = rollout
    value, next_value = agent.value(obs), agent.value(next_obs)  # (T, N)
    adv = gae(reward, value, next_value, terminated, ended, args.gamma, args.gae_lambda)
    target = value + adv  # What the critic expected, put right by the surprises.
    old = agent.policy(obs)
    columns = obs, action, old.mean, old.stddev, old.log_prob(action), adv, target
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


@torch.no_grad()
def diversity_return(
    agent: Agent, slow_actors: list[nn.Sequential], rollout: Rollout, args: Args
) -> Tensor:
    """For each sample, the discounted sum of this agent's rewards for being unlike the team."""
    slow_means = torch.stack([actor(rollout.obs) for actor in slow_actors])  # (K, T, N / K, A)
    reward = diversity_reward(agent.actor(rollout.obs), slow_means)  # (T, N / K)
    # Diversity has no critic. With values of 0 and lambda 1, GAE is the plain discounted sum.
    zero = torch.zeros_like(reward)
    return gae(reward, zero, zero, rollout.terminated, rollout.ended, args.gamma, 1).flatten()


def diversity_reward(mean: Tensor, slow_means: Tensor) -> Tensor:
    """reward = mean, over the K slow copies and the A dimensions, of (own mean - copy's mean)^2"""
    return (mean - slow_means).square().mean(dim=(0, -1))


def compute_losses(
    agent: Agent, batch: Batch, diversity: Tensor, args: Args
) -> tuple[Tensor, Tensor, Tensor]:
    """The policy's loss for the task, its loss for diversity, and the critic's error."""
    policy = agent.policy(batch.obs)
    log_prob = policy.log_prob(batch.action)  # (B,)
    ratio = (log_prob - batch.old_log_prob).exp()
    # The KL penalty keeps the agents close enough to learn from each other's samples.
    kl = kl_divergence(Independent(Normal(batch.old_mean, batch.old_std), 1), policy)  # (B,)
    objective = two_side_clip(ratio, batch.adv, args.clip_coef) - args.kl_coef * kl
    diversity_objective = two_side_clip(ratio, diversity, args.clip_coef)
    value_loss = 0.5 * (agent.value(batch.obs) - batch.target).square().mean()
    return -objective.mean(), -diversity_objective.mean(), value_loss


def two_side_clip(ratio: Tensor, adv: Tensor, eps: float) -> Tensor:
    """J = clip(r, 0, 1 + eps) * adv, for each sample.

    The cap holds on two sides: for good actions, as in PPO, and for bad ones too. PPO lets a bad
    action with a huge ratio cost without limit, and other agents' samples often have huge ratios.
    """
    return ratio.clamp(0, 1 + eps) * adv


def update(
    agent: Agent, optimiser: torch.optim.Optimizer, batch: Batch, diversity: Tensor, args: Args
) -> None:
    """Many gradient steps. Each epoch visits every sample once, in a new order."""
    weights = [*agent.actor.parameters(), agent.log_std]  # The policy's, not the critic's.
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs)).tensor_split(args.num_minibatches):
            minibatch = Batch(*(x[rows] for x in batch))
            optimiser.zero_grad()
            losses = compute_losses(agent, minibatch, diversity[rows], args)
            task_loss, diversity_loss, value_loss = losses
            task_gradient = flat_gradient(task_loss, weights)
            diversity_gradient = flat_gradient(diversity_loss, weights)
            set_gradient(weights, fuse_gradients(task_gradient, diversity_gradient))
            value_loss.backward()
            optimiser.step()


def fuse_gradients(task: Tensor, diversity: Tensor) -> Tensor:
    """A gradient (P,) that opposes neither of the two: it halves the angle between them.

    d = unit(unit(g_task) + unit(g_div)),  p = g_task . d,  q = min(g_div . d, p)
    g = d * (p + q) / 2
    """
    if not diversity.any():  # Nothing to fuse, and the formula would halve the task's gradient.
        return task
    bisector = unit(unit(task) + unit(diversity))
    p = task @ bisector  # How far the task's gradient reaches along the bisector.
    q = torch.minimum(diversity @ bisector, p)  # Capped: diversity must not lengthen the step.
    return bisector * (p + q) / 2


def flat_gradient(output: Tensor, weights: list[nn.Parameter]) -> Tensor:
    """The gradient of one number with respect to all these weights, as one vector (P,)."""
    # The graph is kept, because a second gradient is taken through it.
    parts = torch.autograd.grad(output, weights, retain_graph=True)
    return torch.cat([part.flatten() for part in parts])


def set_gradient(weights: list[nn.Parameter], gradient: Tensor) -> None:
    """Put a vector (P,) where `backward` would have put the gradient, for the optimiser to use."""
    parts = gradient.split([weight.numel() for weight in weights])
    for weight, part in zip(weights, parts, strict=True):
        weight.grad = part.view_as(weight)


def unit(x: Tensor) -> Tensor:
    """x / |x|, and 0 for 0."""
    return nn.functional.normalize(x, dim=0)


@torch.no_grad()
def delayed_update(slow_actor: nn.Module, actor: nn.Module, tau: float) -> None:
    """slow <- (1 - tau) * slow + tau * latest, so that what to be unlike changes only slowly."""
    for slow, latest in zip(slow_actor.parameters(), actor.parameters(), strict=True):
        slow.lerp_(latest, tau)


if __name__ == "__main__":
    steps, returns = train(tyro.cli(Args))
    print(f"Mean return of the last 100 episodes: {np.mean(returns[-100:]):.1f}")

# Things to try:
# 1. Make `fuse_gradients` return `task`, and print the agents' means at one observation as they
#    learn. How alike do they grow without diversity?
# 2. Print ratio.max() here and in lesson 4, to see what the two-side clip is for.
# 3. Run with --tau 1, so that the slow copies are always the latest actors.
