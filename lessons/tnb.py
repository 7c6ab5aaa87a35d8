"""After lesson 4: the task-novelty bisector (TNB). Train agents in turn, each unlike those before.

PPO, run again, may well find the same behaviour again. In TNB the first agent is plain
PPO. Each later one has a second reward, novelty, with a critic and an advantage of its own:

    novelty = the least, over the earlier agents, of |a - that agent's mean action at s|

The two rewards give two gradients. Where they agree, the step goes midway between them. Where they
do not, it follows the task, less the part that would cost novelty. So no step gives novelty up, and
an agent could end up doing the opposite of a good one. We ask for it only up to a threshold.

Unlike lesson 6's team, the agents share no samples. The last 100 episodes are the last agent's.

Zhang, Yu and Turk, "Learning Novel Policies for Tasks", 2019. The paper measures novelty with
autoencoders of states. The simpler distance, and stopping at a threshold, are not the paper's.

    python lessons/tnb.py
    diff lessons/4_gaussian_ppo.py lessons/tnb.py

Shapes: T steps in a rollout, N environments, B samples, D observation features,
A action dimensions, K earlier agents, P weights of one policy.
"""

import math
from dataclasses import dataclass, replace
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
    total_timesteps: int | float = 320_000  # How many actions to take in all, by all the agents.
    num_envs: int = 16  # Copies of the environment, played side by side.
    num_steps: int = 64  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 3e-3  # Adam's step size at first. It falls to 0, so the policy settles.
    gamma: float = 0.95  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.9  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    update_epochs: int = 5  # Passes over each batch. More learn more from it, and drift more.
    num_minibatches: int = 4  # Gradient steps in each pass.
    clip_coef: float = 0.2  # eps: how far from 1 the ratio may go and still gain.
    num_agents: int = 2  # How many agents train in turn, each for an equal share of the steps.
    novelty_threshold: float = 0.3  # How far from the earlier agents is different enough.


def train(args: Args) -> tuple[list[int], list[float]]:
    """Gives two lists to plot: the steps taken by each episode's end, and its return."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    earlier: list[Agent] = []
    steps: list[int] = []
    returns: list[float] = []
    scores = []
    batch_size = args.num_envs * args.num_steps
    # Each agent's steps, in whole batches.
    share = batch_size * math.ceil(args.total_timesteps / args.num_agents / batch_size)
    for k in range(args.num_agents):
        print(f"Agent {k + 1} of {args.num_agents}")
        own_args = replace(args, total_timesteps=share, seed=args.seed * args.num_agents + k)
        agent, own_steps, own_returns = train_agent(earlier, own_args)
        earlier.append(agent)
        steps += [k * share + step for step in own_steps]
        returns += own_returns
        scores.append(np.mean(own_returns[-100:]))
    print(f"The agents ended at {np.round(scores, 1)}. The best is agent {np.argmax(scores) + 1}.")
    return steps, returns


def train_agent(earlier: list["Agent"], args: Args) -> tuple["Agent", list[int], list[float]]:
    """Train a new agent to do the task, and to do it unlike the earlier ones."""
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
        batch = estimate(agent, earlier, rollout, args)
        # 3. Make the better actions likelier, and teach the critic what really followed.
        update(agent, optimiser, batch, args)

        steps += [step + batch_size] * len(new_returns)
        returns += new_returns
        if new_returns:
            print(f"step {steps[-1]:>7}   mean return {np.mean(returns[-100:]):.1f}")
    envs.close()
    return agent, steps, returns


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
        self.novelty_critic = mlp(inputs, 1)

    def policy(self, obs: Tensor) -> Independent:
        """pi(a|s): how likely the agent is to take each action, at observations (..., D)."""
        normal = Normal(self.actor(obs), self.log_std.exp())  # Mean (..., A) and std (A,).
        # An action is A separate draws. Independent adds their log-probabilities into one.
        return Independent(normal, 1)

    def value(self, obs: Tensor) -> Tensor:
        """V(s): the discounted return that the critic expects from observations (..., D)."""
        return self.critic(obs).squeeze(-1)

    def novelty_value(self, obs: Tensor) -> Tensor:
        """The same, for the novelty reward."""
        return self.novelty_critic(obs).squeeze(-1)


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
    novelty_adv: Tensor  # (B,): the same two, for the novelty reward.
    novelty_target: Tensor  # (B,)


@torch.no_grad()
def estimate(agent: Agent, earlier: list[Agent], rollout: Rollout, args: Args) -> Batch:
    """Give each action its advantage."""
    obs, action, reward, next_obs, terminated, ended = rollout
    value, next_value = agent.value(obs), agent.value(next_obs)  # (T, N)
    adv = gae(reward, value, next_value, terminated, ended, args.gamma, args.gae_lambda)
    target = value + adv  # What the critic expected, put right by the surprises.
    adv = standardise(adv)
    old_log_prob = agent.policy(obs).log_prob(action)

    # The same again, for novelty. The factor keeps its discounted sum about 1 in size.
    novelty = (1 - args.gamma) * novelty_reward(earlier, obs, action)
    value, next_value = agent.novelty_value(obs), agent.novelty_value(next_obs)
    novelty_adv = gae(novelty, value, next_value, terminated, ended, args.gamma, args.gae_lambda)
    novelty_target = value + novelty_adv
    # An agent that is the first, or different enough, gets no novelty gradient: it is plain PPO.
    distance = novelty_reward(earlier, obs, agent.policy(obs).mean).mean()  # Without the noise.
    too_alike = earlier and distance < args.novelty_threshold
    novelty_adv = standardise(novelty_adv) if too_alike else torch.zeros_like(adv)

    columns = obs, action, old_log_prob, adv, target, novelty_adv, novelty_target
    return Batch(*(x.flatten(0, 1) for x in columns))  # (T, N, ...) -> (B, ...)


def novelty_reward(earlier: list[Agent], obs: Tensor, action: Tensor) -> Tensor:
    """The distance (T, N) from each action to the nearest of the earlier agents' mean actions."""
    if not earlier:
        return torch.zeros(obs.shape[:-1])
    means = torch.stack([agent.policy(obs).mean for agent in earlier])  # (K, T, N, A)
    # Actions beyond a bound all have the same effect, so going further out is nothing new.
    difference = action.clamp(-1, 1) - means.clamp(-1, 1)
    distance = difference.square().mean(dim=-1).sqrt()  # (K, T, N): from 0 to 2, whatever A is.
    return distance.amin(dim=0)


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


def compute_losses(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The policy's loss for the task, its loss for novelty, and the two critics' error."""
    log_prob = agent.policy(batch.obs).log_prob(batch.action)  # (B,)
    ratio = (log_prob - batch.old_log_prob).exp()
    objective = clipped_objective(ratio, batch.adv, args.clip_coef)
    novelty_objective = clipped_objective(ratio, batch.novelty_adv, args.clip_coef)
    value_loss = 0.5 * (agent.value(batch.obs) - batch.target).square().mean()
    value_loss += 0.5 * (agent.novelty_value(batch.obs) - batch.novelty_target).square().mean()
    return -objective.mean(), -novelty_objective.mean(), value_loss


def clipped_objective(ratio: Tensor, adv: Tensor, eps: float) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    The minimum is pessimistic: a big move for the better earns nothing more, while a big move for
    the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


def update(agent: Agent, optimiser: torch.optim.Optimizer, batch: Batch, args: Args) -> None:
    """Many gradient steps. Each epoch visits every sample once, in a new order."""
    weights = [*agent.actor.parameters(), agent.log_std]  # The policy's, not the critics'.
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs)).tensor_split(args.num_minibatches):
            minibatch = Batch(*(x[rows] for x in batch))
            optimiser.zero_grad()
            task_loss, novelty_loss, value_loss = compute_losses(agent, minibatch, args)
            task_gradient = flat_gradient(task_loss, weights)
            novelty_gradient = flat_gradient(novelty_loss, weights)
            set_gradient(weights, task_novelty_bisector(task_gradient, novelty_gradient))
            value_loss.backward()
            optimiser.step()


def task_novelty_bisector(task: Tensor, novelty: Tensor) -> Tensor:
    """One gradient (P,) from two.

    Agreeing: g = d * (g_task . d + g_nov . d) / 2,  where d = unit(unit(g_task) + unit(g_nov))
    Opposed:  g = g_task - (g_task . n) * n,         where n = unit(g_nov)
    """
    if task @ novelty > 0:
        bisector = unit(unit(task) + unit(novelty))
        return bisector * (task @ bisector + novelty @ bisector) / 2
    # Follow the task, without the part of it that would cost novelty.
    return task - (task @ unit(novelty)) * unit(novelty)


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


if __name__ == "__main__":
    steps, returns = train(tyro.cli(Args))
    print(f"Mean return of the last 100 episodes: {np.mean(returns[-100:]):.1f}")

# Things to try:
# 1. Print each agent's mean action with the pendulum hanging still, at obs (-1, 0, 0). Do they all
#    start the swing the same way?
# 2. Run with --novelty-threshold 2, so that no agent is ever different enough, on a few seeds.
#    Print `distance` in `estimate`. What happens to it, and to the second agent's return?
