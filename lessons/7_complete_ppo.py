"""Lesson 7: a complete PPO, to copy whole. Lesson 4, and the details that harder tasks need.

Play for a while, estimate how much better than expected each action turned out (its advantage),
and make the good actions likelier, for several epochs. With r = pi(a|s) / pi_old(a|s):

    maximise  J = mean(min(r * adv, clip(r, 1 - eps, 1 + eps) * adv))

That alone swings a pendulum up. To make a robot run well, this file looks further ahead and adds
seven details, each marked "Detail" where it happens. It also logs to TensorBoard, and saves an
agent that it can play again. Its settings go by the names that CleanRL gives them.

Schulman et al., "Proximal Policy Optimization Algorithms", https://arxiv.org/abs/1707.06347

    pip install torch "gymnasium[mujoco]" tensorboard tyro
    python lessons/7_complete_ppo.py --run-dir runs/cheetah
    tensorboard --logdir=runs
    python lessons/7_complete_ppo.py --play runs/cheetah --watch
    diff lessons/4_gaussian_ppo.py lessons/7_complete_ppo.py

Shapes: T steps in a rollout, N environments, B samples, D observation features,
A action dimensions.
"""

import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Independent, Normal
from torch.utils.tensorboard import SummaryWriter


@dataclass(frozen=True)
class Args:
    env_id: str = "HalfCheetah-v5"  # The task: a Gymnasium environment with continuous actions.
    seed: int = 1  # The same seed gives the same run.
    total_timesteps: int | float = 1_000_000  # How many actions to take in all.
    num_envs: int = 16  # Copies of the environment, played side by side.
    num_steps: int = 64  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 4e-4  # Adam's step size at first. A short run wants a larger one.
    anneal_lr: bool = True  # Lower the step size linearly to 0, so that the policy settles.
    gamma: float = 0.995  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.82  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    update_epochs: int = 10  # Passes over each batch. More learn more from it, and drift more.
    num_minibatches: int = 4  # Gradient steps in each pass.
    clip_coef: float = 0.2  # eps: how far from 1 the ratio may go and still gain.
    target_kl: float | None = 0.02  # End the passes once the policy has drifted this far.
    norm_adv: bool = True  # Give each batch's advantages mean 0 and spread 1.
    ent_coef: float = 0.0  # A bonus for a random policy. More keeps exploring for longer.
    vf_coef: float = 0.5  # The weight of the critic's loss.
    max_grad_norm: float = 0.5  # Longer gradients are shortened to this.

    run_dir: str | None = None  # Where the log and the agent go. Default: a new folder in runs/.
    play: str | None = None  # Do not train, but play this folder's agent, on its own task.
    watch: bool = False  # Show that play in a window.


def train(args: Args) -> tuple[list[int], list[float]]:
    """Gives two lists to plot: the steps taken by each episode's end, and its return."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    envs = make_envs(args)
    agent = Agent(envs)
    optimiser = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    obs, _ = envs.reset(seed=args.seed * args.num_envs)  # Copy i gets this seed plus i.
    steps, returns = [], []
    folder = new_folder(args)
    writer = SummaryWriter(folder)
    writer.add_text("settings", f"    {args}")  # Indented, so that it is not read as Markdown.

    batch_size = args.num_envs * args.num_steps
    for step in range(0, int(args.total_timesteps), batch_size):
        if args.anneal_lr:
            optimiser.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.total_timesteps)
        # 1. Play for a while.
        rollout, obs, new_returns = collect(agent, envs, obs, args.num_steps)
        # 2. Judge each action, 3. make the better ones likelier, and repeat.
        numbers = update(agent, optimiser, rollout, args)
        # Only now may the scaling move: the update needed the very policy that played.
        agent.normalise.learn(rollout.obs.flatten(0, 1))

        save(agent, args, folder)
        steps += [step + batch_size] * len(new_returns)
        returns += new_returns
        for name, number in numbers.items():
            writer.add_scalar(f"losses/{name}", number, step + batch_size)
        if new_returns:
            writer.add_scalar("charts/episodic_return", np.mean(new_returns), steps[-1])
            print(f"step {steps[-1]:>7}   mean return {np.mean(returns[-100:]):.1f}")
    envs.close()
    writer.close()
    return steps, returns


def make_envs(args: Args, render_mode: str | None = None) -> gym.vector.VectorWrapper:
    """N copies of the environment that step together. Each restarts as soon as its episode ends."""
    envs = gym.make_vec(
        args.env_id,
        args.num_envs,
        vectorization_mode="sync",
        vector_kwargs={"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP},
        wrappers=[gym.wrappers.FlattenObservation],  # Any observation becomes D numbers.
        **{"render_mode": render_mode} if render_mode else {},
    )
    if not isinstance(envs.single_action_space, gym.spaces.Box):
        raise SystemExit("This lesson needs continuous actions. Lesson 3 takes discrete ones.")
    if not envs.single_action_space.is_bounded():
        raise SystemExit("This lesson needs bounds on its actions. ppo_continuous.py needs none.")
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


class Normaliser(nn.Module):
    """Detail 1: give each feature mean 0 and spread 1, or an angle drowns beside a velocity.

    Its statistics are buffers, and so are saved with the weights, which are useless without them.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.mean, self.var = nn.Buffer(torch.zeros(features)), nn.Buffer(torch.ones(features))
        self.count = nn.Buffer(torch.tensor(0))

    def learn(self, obs: Tensor) -> None:
        """Become the mean and the variance of all that was seen so far and of obs (B, D)."""
        self.count.add_(len(obs))
        var, mean = torch.var_mean(obs, dim=0, correction=0)
        share, shift = len(obs) / int(self.count), mean - self.mean
        self.mean.add_(share * shift)
        # The variance within the two groups, plus that between them.
        self.var.lerp_(var, share).add_(share * (1 - share) * shift.square())

    def forward(self, obs: Tensor) -> Tensor:
        std = torch.where(self.var > 0, self.var.sqrt(), 1)  # A feature may never have varied.
        return ((obs - self.mean) / std).clamp(-10, 10)


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """Detail 2: orthogonal first weights, which pass a signal on at `gain` times its size."""
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def make_actor(inputs: int, outputs: int) -> nn.Sequential:
    """The last layer is tiny, so that the first policy has no opinions to unlearn."""
    last = linear(64, outputs, gain=0.01)
    return nn.Sequential(linear(inputs, 64), nn.Tanh(), linear(64, 64), nn.Tanh(), last)


def make_critic(inputs: int) -> nn.Sequential:
    """Detail 3: a stronger critic. Its targets keep moving, and LayerNorm helps it to follow."""
    first = linear(inputs, 128), nn.LayerNorm(128), nn.ReLU()
    second = linear(128, 128), nn.LayerNorm(128), nn.ReLU()
    return nn.Sequential(*first, *second, linear(128, 1, gain=1))


class Agent(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__()
        inputs = gym.spaces.flatdim(envs.single_observation_space)
        outputs = gym.spaces.flatdim(envs.single_action_space)
        self.normalise = Normaliser(inputs)
        self.actor = make_actor(inputs, outputs)
        # The std is learned too, as a logarithm so that it stays positive.
        # Detail 4: std = 1.1 / sqrt(A), as the noise of many joints adds up to knock a robot over.
        self.log_std = nn.Parameter(torch.full((outputs,), math.log(1.1 / math.sqrt(outputs))))
        self.critic = make_critic(inputs)

    def policy(self, obs: Tensor) -> Independent:
        """pi(a|s): how likely the agent is to take each action, at observations (..., D)."""
        mean = self.actor(self.normalise(obs))
        normal = Normal(mean, self.log_std.exp())  # Mean (..., A) and std (A,).
        # An action is A separate draws. Independent adds their log-probabilities into one.
        return Independent(normal, 1)

    def value(self, obs: Tensor) -> Tensor:
        """V(s): the discounted return that the critic expects from observations (..., D)."""
        return self.critic(self.normalise(obs)).squeeze(-1)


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
def estimate(agent: Agent, rollout: Rollout, old_log_prob: Tensor, args: Args) -> Batch:
    """Give each action its advantage."""
    obs, action, reward, next_obs, terminated, ended = rollout
    value, next_value = agent.value(obs), agent.value(next_obs)  # (T, N)
    adv = gae(reward, value, next_value, terminated, ended, args.gamma, args.gae_lambda)
    target = value + adv  # What the critic expected, put right by the surprises.
    if args.norm_adv:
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


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """loss = -J + vf_coef * the critic's error - ent_coef * entropy. Also gives numbers to log."""
    policy = agent.policy(batch.obs)
    log_ratio = policy.log_prob(batch.action) - batch.old_log_prob  # (B,)
    ratio = log_ratio.exp()
    policy_loss = -clipped_objective(ratio, batch.adv, args.clip_coef).mean()
    value_loss = 0.5 * (agent.value(batch.obs) - batch.target).square().mean()
    entropy = policy.entropy().mean()
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),  # On average, this is KL(pi_old || pi).
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
    }


def clipped_objective(ratio: Tensor, adv: Tensor, eps: float) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    The minimum is pessimistic: a big move for the better earns nothing more, while a big move for
    the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


def update(
    agent: Agent, optimiser: torch.optim.Optimizer, rollout: Rollout, args: Args
) -> dict[str, float]:
    """Many gradient steps. Each epoch visits every sample once, in a new order."""
    old_log_prob = agent.policy(rollout.obs).log_prob(rollout.action).detach()  # (T, N)
    for _ in range(args.update_epochs):
        # Detail 5: the critic has just improved, so ask it again.
        batch = estimate(agent, rollout, old_log_prob, args)
        for rows in torch.randperm(len(batch.obs)).tensor_split(args.num_minibatches):
            minibatch = Batch(*(x[rows] for x in batch))
            loss, numbers = compute_loss(agent, minibatch, args)
            optimiser.zero_grad()
            loss.backward()
            # Detail 6: one odd minibatch must not outweigh many usual ones.
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimiser.step()
        # Detail 7: the clip only takes away the gain from drifting. If it goes on anyway, stop.
        if args.target_kl is not None and numbers["approx_kl"] > args.target_kl:
            break
    return {name: x.item() for name, x in numbers.items()}  # Those of the last minibatch.


def new_folder(args: Args) -> Path:
    """Where this run goes. It never overwrites another."""
    folder = Path(args.run_dir or f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S-%f}_seed{args.seed}")
    if any(folder.glob("*")):
        raise SystemExit(f"{folder} is in use. Choose another --run-dir.")
    return folder


def save(agent: Agent, args: Args, folder: Path) -> None:
    """By way of a draft, so that Ctrl-C never leaves half a file."""
    torch.save({"args": vars(args), "agent": agent.state_dict()}, folder / "draft.pt")
    (folder / "draft.pt").replace(folder / "agent.pt")


@torch.no_grad()
def play(folder: str, watch: bool = False, episodes: int = 10, limit: int = 100_000) -> list[float]:
    """The returns of a saved agent. It takes its mean action, since it has done exploring."""
    saved = torch.load(Path(folder) / "agent.pt")
    envs = make_envs(Args(saved["args"]["env_id"], num_envs=1), "human" if watch else None)
    agent = Agent(envs)
    agent.load_state_dict(saved["agent"])
    obs, _ = envs.reset(seed=0)
    returns: list[float] = []
    counts: Any = envs.env  # The wrapper that adds up each episode's rewards.
    while len(returns) < episodes:
        obs, _, _, _, info = envs.step(agent.policy(as_tensor(obs)).mean.numpy())
        if "episode" in info:
            returns += info["episode"]["r"].tolist()
        elif counts.episode_lengths[0] >= limit:  # A task may have no time limit of its own.
            print(f"An episode has not ended in {limit} steps. It is cut there, and is the last.")
            returns += counts.episode_returns.tolist()
            break
    envs.close()
    return returns


if __name__ == "__main__":
    args = tyro.cli(Args)
    if args.watch and not args.play:
        raise SystemExit("To use --watch, also give --play FOLDER.")
    returns = play(args.play, args.watch) if args.play else train(args)[1]
    if returns := returns[-100:]:  # With no time limit, training may see no episode end.
        print(f"Mean return of the last {len(returns)} episodes: {np.mean(returns):.1f}")

# Things to try:
# 1. Run with --env-id Hopper-v5, where a fall ends the episode.
# 2. Take out one detail, and run with --total-timesteps 2e5. Which would you miss the most?
