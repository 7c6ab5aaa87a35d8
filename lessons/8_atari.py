"""Lesson 8: PPO and PPO-B on Atari. Learn from pixels.

The agent sees only the screen: the last four frames, small and grey, so that it can tell where
things are going. One convolutional network reads them, for the actor and the critic both. In Pong,
a game ends when one side has 21 points, so -21 is random play and 21 is perfect.

The algorithm is lesson 3's, with a bonus for entropy and a limit on the gradient. A flag swaps its
clip for the barrier of lesson 5, where pi(a|s) is now a probability and no longer a density:

    clip:     J = mean(min(r * adv, clip(r, 1 - eps, 1 + eps) * adv))
    barrier:  J = mean(r * adv + mu * ln(delta - (sqrt(pi(a|s)) - sqrt(pi_old(a|s)))^2))

The network is that of Mnih et al., "Human-level control through deep reinforcement learning", 2015.
Nothing is saved here: lesson 7 shows how.

    pip install torch gymnasium ale-py tyro
    python lessons/8_atari.py
    python lessons/8_atari.py --objective barrier
    diff lessons/3_ppo.py lessons/8_atari.py

Shapes: T steps in a rollout, N environments, B samples, C stacked frames of H x W pixels.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical

RECENT = 16  # Games are long, so the score is the mean of only this many.


@dataclass(frozen=True)
class Args:
    env_id: str = "ALE/Pong-v5"  # The task: an Atari game.
    seed: int = 1  # The same seed gives the same run, on the same number of cores.
    total_timesteps: int | float = 300_000  # How many actions to take in all.
    num_envs: int = 16  # Copies of the environment, played side by side.
    num_steps: int = 64  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 5e-4  # Adam's step size at first. It falls to 0, so the policy settles.
    gamma: float = 0.99  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.95  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    update_epochs: int = 3  # Passes over each batch. More learn more from it, and drift more.
    num_minibatches: int = 4  # Gradient steps in each pass.
    objective: Literal["clip", "barrier"] = "clip"  # What keeps the policy near the old one.
    clip_coef: float = 0.2  # eps: how far from 1 the ratio may go and still gain.
    barrier_mu: float = 1.0  # The barrier's strength. 0 takes it away.
    barrier_delta: float = 0.2  # How far off the wall stands. The paper has 0.5.
    ent_coef: float = 0.01  # A bonus for a random policy, so that it does not settle too soon.
    vf_coef: float = 4.0  # Weight of the critic's loss, which also teaches the trunk to see.
    motion_gain: float = 30.0  # How much to amplify what moves on the screen.


def train(args: Args) -> tuple[list[int], list[float]]:
    """Gives two lists to plot: the steps taken by each episode's end, and its return."""
    torch.manual_seed(args.seed)
    envs = make_envs(args)
    agent = Agent(envs, args.motion_gain)
    optimiser = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
    obs, _ = envs.reset(seed=args.seed * args.num_envs)  # Copy i gets this seed plus i.
    steps, returns = [], []

    batch_size = args.num_envs * args.num_steps
    for step in range(0, int(args.total_timesteps), batch_size):
        optimiser.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.total_timesteps)
        # 1. Play for a while.
        rollout, obs, new_returns = collect(agent, envs, obs, args.num_steps)
        # 2. Judge each action: was it better or worse than usual?
        batch = estimate(rollout, args)
        # 3. Make the better actions likelier, and teach the critic what really followed.
        update(agent, optimiser, batch, args)

        steps += [step + batch_size] * len(new_returns)
        returns += new_returns
        if new_returns:
            print(f"step {steps[-1]:>7}   mean return {np.mean(returns[-RECENT:]):.1f}")
    envs.close()
    return steps, returns


def make_envs(args: Args) -> gym.vector.VectorEnv:
    """N copies of the game, emulated in C++. Each action is held for four frames."""
    if "game" not in gym.spec(args.env_id).kwargs:
        raise SystemExit("This lesson needs an Atari game, such as ALE/Pong-v5.")
    envs = ale_py.AtariVectorEnv(
        gym.spec(args.env_id).kwargs["game"],
        args.num_envs,
        img_height=60,  # The usual 84 x 84 takes over twice the arithmetic.
        img_width=60,
        repeat_action_probability=0,  # "Sticky actions". The v5 benchmark has 0.25: harder.
        reward_clipping=False,  # We want to see the true score.
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )
    return gym.wrappers.vector.RecordEpisodeStatistics(envs)  # Adds up each episode's rewards.


class Agent(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv, motion_gain: float) -> None:
        super().__init__()
        self.motion_gain = motion_gain
        self.trunk = nn.Sequential(
            nn.Conv2d(4, 32, kernel_size=8, stride=4),  # (B, 4, 60, 60) -> (B, 32, 14, 14)
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),  # -> (B, 64, 6, 6)
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3),  # -> (B, 64, 4, 4)
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 4 * 4, 512),
            nn.ReLU(),
        )
        self.actor = nn.Linear(512, gym.spaces.flatdim(envs.single_action_space))
        self.critic = nn.Linear(512, 1)
        # Orthogonal weights keep a signal's size. The tiny actor starts with all actions alike.
        gains: dict[nn.Module, float] = {self.actor: 0.01, self.critic: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                nn.init.zeros_(layer.get_parameter("bias"))
        # This is the layout in which a CPU convolves fastest.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor) -> tuple[Categorical, Tensor]:
        """pi(a|s) and V(s) at frames (B, C, H, W), whose pixels run from 0 to 255."""
        x = obs / 255
        # The ball is a pixel or two in a still picture. Make all that moves stand out.
        x = x + self.motion_gain * (x - x.mean(dim=1, keepdim=True))
        features = self.trunk(x)  # (B, 512)
        return Categorical(logits=self.actor(features)), self.critic(features).squeeze(-1)


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, C, H, W): what the agent saw, as bytes, to save memory...
    action: Tensor  # (T, N): ...what it did...
    reward: Tensor  # (T, N): ...and what it got for that.
    terminated: Tensor  # (T, N): the task itself ended, so nothing more can be earned.
    ended: Tensor  # (T, N): the episode ended, by terminating or at a time limit.
    # This network is costly, so we keep what it said as it played.
    log_prob: Tensor  # (T, N): ln pi(a|s)
    value: Tensor  # (T, N): V(s)
    next_value: Tensor  # (T, N): V(s'), where the action led.


@torch.no_grad()
def collect(
    agent: Agent, envs: gym.vector.VectorEnv, obs: np.ndarray, num_steps: int
) -> tuple[Rollout, np.ndarray, list[float]]:
    """Play on from `obs`. Gives the rollout, where it stopped, and finished episodes' returns."""
    rows, returns = [], []
    policy, value = agent(torch.as_tensor(obs))
    for _ in range(num_steps):
        action = policy.sample()
        new_obs, reward, terminated, truncated, info = envs.step(action.numpy())
        ended = terminated | truncated  # Truncated means stopped by a time limit.
        new_policy, new_value = agent(torch.as_tensor(new_obs))
        next_value = new_value.clone()
        if ended.any():
            # A copy that ended has restarted, so its new_obs is not where the action led.
            next_value[ended] = agent(torch.as_tensor(info["final_obs"][ended]))[1]
            returns += info["episode"]["r"][ended].tolist()
        row = obs, action, reward, terminated, ended, policy.log_prob(action), value, next_value
        rows.append([torch.as_tensor(x) for x in row])
        obs, policy, value = new_obs, new_policy, new_value
    columns = [torch.stack(column) for column in zip(*rows, strict=True)]
    return Rollout(*columns), obs, returns


class Batch(NamedTuple):
    """B = T * N samples to learn from."""

    obs: Tensor  # (B, C, H, W)
    action: Tensor  # (B,)
    old_log_prob: Tensor  # (B,): ln pi_old(a|s), from the policy as it was when it played.
    adv: Tensor  # (B,): the advantage, or how much better than usual the action turned out.
    target: Tensor  # (B,): the discounted return that the critic should have expected.


def estimate(rollout: Rollout, args: Args) -> Batch:
    """Give each action its advantage."""
    obs, action, reward, terminated, ended, old_log_prob, value, next_value = rollout
    reward = reward.sign()  # One game pays 1 and another 1000. So one setting serves them all.
    adv = gae(reward, value, next_value, terminated, ended, args.gamma, args.gae_lambda)
    target = value + adv  # What the critic expected, put right by the surprises.
    adv = standardise(adv)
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
    policy, value = agent(batch.obs)
    log_prob = policy.log_prob(batch.action)  # (B,)
    ratio = (log_prob - batch.old_log_prob).exp()
    if args.objective == "clip":
        objective = clipped_objective(ratio, batch.adv, args.clip_coef)
    else:
        distance = root_distance(log_prob, batch.old_log_prob)
        objective = barrier_objective(
            ratio, batch.adv, distance, args.barrier_mu, args.barrier_delta
        )
    value_loss = 0.5 * (value - batch.target).square().mean()
    return -objective.mean() + args.vf_coef * value_loss - args.ent_coef * policy.entropy().mean()


def clipped_objective(ratio: Tensor, adv: Tensor, eps: float) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    The minimum is pessimistic: a big move for the better earns nothing more, while a big move for
    the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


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
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)  # Past the wall, it is very steep.
            optimiser.step()


if __name__ == "__main__":
    steps, returns = train(tyro.cli(Args))
    print(f"Mean return of the last {RECENT} games: {np.mean(returns[-RECENT:]):.1f}")

# Things to try:
# 1. Run with --objective barrier.
# 2. Run with --motion-gain 0, which is how most agents see the screen.
