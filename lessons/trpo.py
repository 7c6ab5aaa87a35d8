"""After lesson 2: trust region policy optimisation (TRPO). Take the longest step that is safe.

A learning rate limits how far the weights move, but what can ruin an agent is how far its policy
moves. TRPO limits that, measured by the KL divergence, which is 0 for equal distributions and grows
as they part. With pi_old the policy that played, and the ratio r = pi(a|s) / pi_old(a|s):

    maximise  J = mean(r * adv)   subject to   mean(KL(pi_old || pi)) <= delta

A small step in the weights raises J by the dot product g . step, where g is lesson 2's gradient.
The KL starts at its minimum, so it has no slope and grows as step . F step / 2, where F is its
matrix of second derivatives. The most gain for a given KL is then along F^-1 g. Conjugate gradients
find that direction, and a line search checks the step's length. (This delta is not `gae`'s.)

Schulman et al., "Trust Region Policy Optimization", https://arxiv.org/abs/1502.05477

    python lessons/trpo.py
    diff lessons/2_actor_critic.py lessons/trpo.py

Shapes: T steps in a rollout, N environments, B samples, D observation features,
P weights of the actor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical, kl_divergence
from torch.nn.utils import parameters_to_vector, vector_to_parameters


@dataclass(frozen=True)
class Args:
    env_id: str = "CartPole-v1"  # The task: a Gymnasium environment with discrete actions.
    seed: int = 1  # The same seed gives the same run.
    total_timesteps: int | float = 120_000  # How many actions to take in all.
    num_envs: int = 16  # Copies of the environment, played side by side.
    num_steps: int = 128  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 3e-3  # Adam's step size at first. Only the critic uses it.
    gamma: float = 0.98  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.95  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    critic_steps: int = 20  # Gradient steps of the critic on each batch.
    max_kl: float = 0.01  # delta: how far one update may move the policy.
    damping: float = 0.1  # Added to F's diagonal. More gives a safer step, nearer the gradient.


def train(args: Args) -> tuple[list[int], list[float]]:
    """Gives two lists to plot: the steps taken by each episode's end, and its return."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    envs = make_envs(args)
    agent = Agent(envs)
    optimiser = torch.optim.Adam(agent.critic.parameters())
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
        update(agent, batch, args)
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


def update(agent: Agent, batch: Batch, args: Args) -> None:
    """One step, as long as the KL limit allows."""
    weights = list(agent.actor.parameters())
    with torch.no_grad():
        old = agent.policy(batch.obs)

    def measure() -> tuple[Tensor, Tensor]:
        """mean(r * adv) and mean KL(pi_old || pi), at the actor's present weights."""
        policy = agent.policy(batch.obs)
        ratio = (policy.log_prob(batch.action) - old.log_prob(batch.action)).exp()  # (B,)
        return (ratio * batch.adv).mean(), kl_divergence(old, policy).mean()

    objective, kl = measure()
    gradient = flat_gradient(objective, weights)
    kl_gradient = flat_gradient(kl, weights, create_graph=True)

    def curvature(x: Tensor) -> Tensor:
        """F x, as the gradient of (the KL's gradient . x). F itself, (P, P), is never built."""
        return flat_gradient(kl_gradient @ x, weights) + args.damping * x

    step = natural_step(curvature, gradient, args.max_kl)
    line_search(weights, step, measure, args.max_kl)


def flat_gradient(
    output: Tensor, weights: list[nn.Parameter], create_graph: bool = False
) -> Tensor:
    """The gradient of one number with respect to all these weights, as one vector (P,).

    With `create_graph`, the gradient can be differentiated in its turn.
    """
    # The graph is kept, because more gradients are taken through it.
    parts = torch.autograd.grad(output, weights, retain_graph=True, create_graph=create_graph)
    return torch.cat([part.flatten() for part in parts])


def natural_step(curvature: Callable[[Tensor], Tensor], gradient: Tensor, max_kl: float) -> Tensor:
    """The step that gains most within the limit, if J were linear and KL = step . F step / 2.

    step = x * sqrt(2 * delta / (x . F x)),  where F x = g
    """
    x = conjugate_gradients(curvature, gradient)
    return x * (2 * max_kl / (x @ curvature(x) + 1e-12)).sqrt()


def conjugate_gradients(
    curvature: Callable[[Tensor], Tensor], gradient: Tensor, iterations: int = 10
) -> Tensor:
    """Solve F x = g approximately, using F only to multiply vectors."""
    x = torch.zeros_like(gradient)
    residual = gradient  # g - F x: what is still unsolved.
    direction = gradient
    for _ in range(iterations):
        error = residual @ residual
        if error < 1e-12:
            break
        # Go as far along this direction as helps...
        product = curvature(direction)
        length = error / (direction @ product)
        x = x + length * direction
        residual = residual - length * product
        # ...then choose a new one that will not undo the moves so far.
        direction = residual + (residual @ residual) / error * direction
    return x


@torch.no_grad()
def line_search(
    weights: list[nn.Parameter],
    step: Tensor,
    measure: Callable[[], tuple[Tensor, Tensor]],
    max_kl: float,
) -> None:
    """The step came from approximations. Halve it until it truly gains, and keeps to the limit."""
    start = parameters_to_vector(weights)
    old_objective, _ = measure()
    for halvings in range(10):
        vector_to_parameters(start + step / 2**halvings, weights)
        objective, kl = measure()
        if objective > old_objective and kl <= max_kl:
            return
    vector_to_parameters(start, weights)  # None would do, so the policy stays as it was.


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
# 1. Run with --max-kl 0.001 and with --max-kl 1.
# 2. Print `halvings` in `line_search`. How often is the approximation too hopeful?
# 3. In `natural_step`, set x = gradient. The limit still holds: what was F^-1 worth?
