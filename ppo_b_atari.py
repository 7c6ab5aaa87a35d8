# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1,<0.13", "filelock>=3.16", "gymnasium>=1.4,<2", "numpy>=2", "pillow>=11",
#     "psutil>=6", "tensorboard>=2.21", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""PPO-B, PPO with a logarithmic barrier in place of the clip, for Atari games.

Play for a while, estimate how much better than expected each action turned out (its advantage),
and make the good actions likelier. The same samples serve for several epochs, so the policy drifts
from the one that played. The ratio r = pi(a|s) / pi_old(a|s) corrects for that. Where PPO's clip
only stops paying for drift, PPO-B puts up a wall that costs ever more to approach:

    maximise  r * adv + mu * ln(delta - (sqrt(pi(a|s)) - sqrt(pi_old(a|s)))^2)

Zeng and Zhang, "A Logarithmic Barrier Method For Proximal Policy Optimization",
https://arxiv.org/abs/1812.06502. The defaults are the paper's.

    python ppo_b_atari.py --run-dir runs/pong
    python ppo_b_atari.py --evaluate runs/pong --video pong.gif
    python ppo_b_atari.py --env-id ALE/Breakout-v5 --objective clip

To learn the algorithm, start at `learn` and read down to "Parts". To use it in a project of your
own, copy all above "Plumbing", and loop over `learn`, with `make_env` and `make_games`.

Shapes: T rollout steps, N games, B samples, M actions to choose from, C stacked frames of H x W.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args, get_origin, get_type_hints

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

CORES = torch.get_num_threads()
CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()

# Kinds of setting, each with the rule that check_settings holds it to. You can skip them.
Count = Annotated[int, "a whole number from 1 up", lambda x: isinstance(x, Integral) and x >= 1]
Whole = Annotated[int, "a whole number from 0 up", lambda x: isinstance(x, Integral) and x >= 0]
Steps = Annotated[int | float, "a whole number from 1 up", lambda x: x >= 1 and x % 1 == 0]
Fraction = Annotated[float, "a number from 0 to 1", lambda x: 0 <= x <= 1]
Positive = Annotated[float, "a finite number above 0", lambda x: 0 < x < math.inf]
Weight = Annotated[float, "a finite number from 0 up", lambda x: 0 <= x < math.inf]


@dataclass(frozen=True)
class Args:
    """The settings of a run."""

    env_id: str = "ALE/Pong-v5"  # The game. PongNoFrameskip-v4 means just the same here.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For ale-py.
    sticky_actions: Fraction = 0.0  # Chance that a frame repeats the last action. Often 0.25.
    seed: Whole = 1  # The same seed and settings give the same run.
    total_timesteps: Steps = 10_000_000  # Steps of four frames, rounded down to whole rollouts.

    num_envs: Count = 16  # Games played side by side. More give a more varied rollout.
    num_steps: Count = 128  # Steps of each game in a rollout. More give steadier updates.
    update_epochs: Count = 3  # Passes over each rollout. More learn more from it, and drift more.
    num_minibatches: Count = 8  # Gradient steps in each pass.
    learning_rate: Positive = 2.5e-4  # Adam's step size.
    # Lower the step size linearly to zero, and with it the clip, or a barrier's entropy bonus.
    anneal_lr: bool = True
    max_grad_norm: Positive = 0.5  # Longer gradients are shortened to this.

    gamma: Fraction = 0.99  # Discount: the agent looks about 1 / (1 - gamma) steps ahead.
    gae_lambda: Fraction = 0.95  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    norm_adv: bool = True  # Give each rollout's advantages mean 0 and spread 1.

    # What keeps the policy near the old one: the paper's equation 15, its 14, or PPO's clip.
    objective: Literal["barrier", "kl-barrier", "clip"] = "barrier"
    barrier_mu: Weight = 1.0  # The barrier's strength. 0 takes it away.
    barrier_delta: Positive = 0.5  # How far from the old policy the wall stands.
    clip_coef: Positive = 0.1  # For clip: how far from 1 the ratio may go and still gain.
    ent_coef: Weight = 0.01  # Bonus for a random policy. More keeps exploring for longer.
    vf_coef: Weight = 1.0  # Weight of the critic's loss.
    clip_vloss: bool = False  # Keep the critic near its old values too.
    vf_clip_coef: Positive = 0.2  # With --clip-vloss: how far a value may move and still gain.

    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... auto is the GPU if there is one.
    threads: Count = CORES  # For torch and the emulators. Default: every core.
    compile: bool = True  # Compile the update: a wait at the first launch, then faster.
    # Arithmetic of the hidden layers. auto is bfloat16 on CPUs built for it, where it is faster.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    _: KW_ONLY  # Our addition to the paper, given by name only.
    motion_gain: Weight = 0.0  # Amplify what moves on the screen. Try 20 for a short run.

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return int(self.total_timesteps) // self.batch_size

    @property
    def final_step(self) -> int:
        return self.num_iterations * self.batch_size


def learn(
    agent: "Agent",
    envs: VectorEnv,
    args: Args,
    *,
    steps: int = 0,
    keep: Callable | None = None,
    scoreboard: "Scoreboard | None" = None,
) -> Iterator["Progress"]:
    """Train the agent in place, and yield the progress after each rollout.

    Only `train` needs the keywords. It resumes from `steps`, and logs the scoreboard. Its `keep`
    claims the run's folder, restores what it is given from any checkpoint, and saves it later.
    """
    check_settings(args)
    _check_fit(agent, envs, args)
    torch.set_num_threads(args.threads)
    device = _device(agent)
    refuse_new_weights = _watch_weights(agent)

    adam = Adam(agent.parameters(), args.learning_rate)
    if keep:
        keep(adam=adam)
    fast_update = compiled(update, device) if args.compile else update
    alpha = torch.ones((), device=device)  # The paper's schedule, from 1 down to 0.
    scoreboard = scoreboard or Scoreboard(args.num_envs)
    # The seeds depend on how much the agent has seen, so that a second call meets new games.
    seeds: Any = np.array(_seeds(args, steps or agent.experience))
    obs, info = envs.reset(seed=seeds)
    lives = info["lives"]

    for iteration in range(steps // args.batch_size, args.num_iterations):
        refuse_new_weights()  # The caller may have edited the agent since the last yield.
        if args.anneal_lr:
            alpha.fill_(1 - iteration / args.num_iterations)
        lr = args.learning_rate * alpha.item()
        adam.lr.fill_(lr)

        # 1. Collect.
        agent.eval()  # If you add dropout, it is on only in the update.
        rollout, obs, lives = collect(agent, envs, obs, lives, args.num_steps)
        agent.experience += args.batch_size

        # 2. Estimate the advantages.
        batch = estimate(rollout, args)

        # 3. Update, on every sample once in each epoch.
        agent.train()
        for _ in range(args.update_epochs):
            order, reports = torch.randperm(args.batch_size, device=device), []
            for rows in order.tensor_split(args.num_minibatches):
                # A copy, because a CUDA graph reuses the memory of its results.
                reports.append(deepcopy(fast_update(agent, adam, batch, rows, alpha, args)))
        agent.eval()

        # 4. Report the last epoch, and the true scores of whole games.
        losses = {name: torch.stack([r[name] for r in reports]).mean() for name in reports[0]}
        losses["slack_min"] = torch.stack([r["slack_min"] for r in reports]).min()
        losses["explained_variance"] = explained_variance(batch.old_value, batch.target)
        if _holds_nan(agent):
            raise diverged(steps)
        steps += args.batch_size
        yield _report(scoreboard, steps, (rollout.score, rollout.game_over), losses, lr)


# ---- 1. Collect ----------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """What happened in T steps of N games."""

    obs: Tensor  # (T, N, H, W, C), uint8: a quarter of the memory of float32.
    action: Tensor  # (T, N)
    logits: Tensor  # (T, N, M)
    value: Tensor  # (T, N)
    next_value: Tensor  # (T, N)
    score: Tensor  # (T, N): the points won, unclipped.
    died: Tensor  # (T, N): a life was lost, or the game came to its end.
    game_over: Tensor  # (T, N): the game came to its end, or to the limit on frames.


@torch.no_grad()
@torch.autocast("cpu", enabled=False)  # So the weights are cast to bfloat16 once, not every step.
def collect(
    agent: "Agent", envs: VectorEnv, obs: np.ndarray, lives: np.ndarray, num_steps: int
) -> tuple[Rollout, np.ndarray, np.ndarray]:
    """Play on from `obs`. Returns the rollout, and the frames and lives to go on from."""
    seen = agent.see(obs)
    frames, steps = seen.new_empty(num_steps, *seen.shape), []
    policy, value = agent(seen)
    for t in range(num_steps):
        frames[t], action = seen, policy.sample()
        obs, score, terminated, truncated, info = envs.step(action.cpu().numpy())
        game_over = terminated | truncated
        # After a game over, info already counts the lives of the next game.
        died = terminated | ((info["lives"] < lives) & ~game_over)
        seen, lives = agent.see(obs), info["lives"]
        new_policy, new_value = agent(seen)
        next_value = new_value.clone()
        if truncated.any():  # There, obs is the next game's, and the true last frames are in info.
            next_value[truncated] = agent(agent.see(info["final_obs"][truncated]))[1]
        outcome = (torch.as_tensor(x, device=seen.device) for x in (score, died, game_over))
        steps.append((action, policy.logits, value, next_value, *outcome))
        policy, value = new_policy, new_value
    return Rollout(frames, *(torch.stack(x) for x in zip(*steps, strict=True))), obs, lives


# ---- 2. Estimate the advantages ------------------------------------------------------------------


class Batch(NamedTuple):
    """Samples to learn from."""

    obs: Tensor  # (B, H, W, C)
    action: Tensor  # (B,)
    old_logits: Tensor  # (B, M): the policy that collected the samples...
    old_log_prob: Tensor  # (B,): ...and how likely it found each action.
    old_value: Tensor  # (B,)
    adv: Tensor  # (B,)
    target: Tensor  # (B,): the return that the critic should have predicted.


def estimate(rollout: Rollout, args: Args) -> Batch:
    """Judge each action of the rollout with the critic."""
    obs, action, logits, value, next_value, score, died, game_over = rollout
    # Rewards of -1, 0 and 1 let one step size suit all games. A lost life counts as an ending, so
    # that the agent feels it at once, although the game plays on.
    reward, ended = score.sign(), died | game_over
    adv = gae(reward, value, next_value, died, ended, args.gamma, args.gae_lambda)
    target = value + adv
    if args.norm_adv:
        adv = (adv - adv.mean()) / (adv.std(correction=0) + 1e-8)
    columns = obs, action, logits, Categorical(logits).log_prob(action), value, adv, target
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
    """Generalised advantage estimate: how much better each action did than the critic expected.

    error_t = reward_t + gamma * (1 - terminated_t) * V(s'_t) - V(s_t)
    adv_t   = error_t + gamma * lam * (1 - ended_t) * adv_{t+1}

    V is the critic's prediction and s' the next state. `terminated` says that the task itself
    ended, and `ended` that or a time limit. Time is the first dimension of every tensor.
    """
    # Two masks, because a time limit ends the episode but leaves its last state worth V(s').
    error = reward + gamma * ~terminated * next_value - value
    adv, carry = list(error), list(gamma * lam * ~ended)  # Lists index faster than tensors.
    for t in reversed(range(len(adv) - 1)):
        adv[t] = adv[t] + carry[t] * adv[t + 1]
    return torch.stack(adv)


# ---- 3. Update -----------------------------------------------------------------------------------


def update(
    agent: "Agent", adam: "Adam", batch: Batch, rows: Tensor, alpha: Tensor, args: Args
) -> dict[str, Tensor]:
    """One gradient step on some rows of the batch. With --compile, all of it is a single graph."""
    minibatch = Batch(*(x.index_select(0, rows) for x in batch))
    loss, numbers = compute_loss(agent, minibatch, alpha, args)
    grad = adam.gradient(loss)  # Our Adam takes the gradient of all the weights as one vector.
    adam.step(clip_norm(grad, args.max_grad_norm))
    return {name: x.detach() for name, x in numbers.items()}


def compute_loss(
    agent: "Agent", batch: Batch, alpha: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """loss = -J + vf_coef * value loss - ent_coef * entropy. Also returns numbers to log.

    alpha falls from 1 to 0 over the run. As in the paper, it shrinks the clip, or else the bonus.
    """
    policy, value = agent(batch.obs)
    old = type(policy)(batch.old_logits)
    log_prob = policy.log_prob(batch.action)  # (B,)
    ratio = probability_ratio(log_prob, batch.old_log_prob)
    # The distance that the barrier bounds. With the clip, it is only logged.
    if args.objective == "kl-barrier":
        distance = policy.kl(old)  # Equation 14: KL(pi || pi_old), the reverse of PPO's order.
    else:
        distance = root_distance(log_prob, batch.old_log_prob)  # Equation 15.
    entropy = policy.entropy().mean()
    eps = cast(float, alpha * args.clip_coef)  # Really a tensor, to change without a recompile.
    if args.objective == "clip":
        objective = clipped_objective(ratio, batch.adv, eps)
        bonus = args.ent_coef * entropy
    else:
        objective = barrier_objective(
            ratio, batch.adv, distance, args.barrier_mu, args.barrier_delta
        )
        bonus = alpha * args.ent_coef * entropy
    if args.clip_vloss:
        value_loss = clipped_squared_error(value, batch.old_value, batch.target, args.vf_clip_coef)
    else:
        value_loss = squared_error(value, batch.target)
    policy_loss = -objective.mean()
    return policy_loss + args.vf_coef * value_loss - bonus, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl": old.kl(policy).mean(),
        **ratio_statistics(log_prob - batch.old_log_prob, eps),
        **slack_statistics(args.barrier_delta - distance),
    }


def probability_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """r = pi(a|s) / pi_old(a|s), capped far out, where it would overflow into NaN gradients.

    Its gradient is r * grad ln pi(a|s), so climbing r * adv makes an action likelier if adv > 0,
    and rarer if adv < 0.
    """
    return (log_prob - old_log_prob).clamp(max=20).exp()


def root_distance(log_p: Tensor, log_q: Tensor) -> Tensor:
    """(sqrt(p) - sqrt(q))^2, from the logarithms of two probabilities or densities."""
    # sqrt(p) = exp(ln p / 2), and safe_exp is exp except where that would overflow or vanish.
    return (safe_exp(log_p / 2) - safe_exp(log_q / 2)).square()


def barrier_objective(
    ratio: Tensor, adv: Tensor, distance: Tensor, mu: float, delta: float
) -> Tensor:
    """J = r * adv + mu * ln(delta - distance), for each sample (equations 14 and 15).

    A gradient step can jump the wall, where the logarithm is NaN. So close to the wall, and past
    it, the logarithm goes on along its tangent, which keeps pushing back where a clamp would not.
    """
    slack, edge = delta - distance, delta / 100
    tangent = math.log(edge) + (slack - edge) / edge
    # The clamp keeps the gradient of the unused branch finite.
    barrier = torch.where(slack > edge, slack.clamp(min=edge).log(), tangent)
    return ratio * adv + mu * barrier


def clipped_objective(ratio: Tensor, adv: Tensor, eps: float) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    The minimum is pessimistic: a big move for the better earns nothing more, while a big move for
    the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    """loss = 0.5 * mean((R - V)^2), where R is the target."""
    return 0.5 * (target - value).square().mean()


def clipped_squared_error(value: Tensor, old_value: Tensor, target: Tensor, c: float) -> Tensor:
    """loss = 0.5 * mean(max((R - V)^2, (R - V_c)^2)), where V_c = V_old + clip(V - V_old, -c, c)"""
    clipped = old_value + (value - old_value).clamp(-c, c)
    return 0.5 * torch.maximum((target - value).square(), (target - clipped).square()).mean()


# ---- The agent -----------------------------------------------------------------------------------


class Agent(nn.Module):
    """The Nature CNN (Mnih et al., 2015), with one head for the policy and one for the value."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        check_settings(args)
        self.experience = 0  # Steps that it has learned from in this process.
        assert isinstance(env.action_space, gym.spaces.Discrete) and env.observation_space.shape
        self.precision, self.motion_gain = args.precision, args.motion_gain
        self.frame_shape = env.observation_space.shape  # (C, H, W)
        self.trunk = nn.Sequential(
            nn.Conv2d(self.frame_shape[0], 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        features = self.trunk(torch.zeros(1, *self.frame_shape)).numel()
        self.trunk.extend([nn.Linear(features, 512), nn.ReLU()])
        self.actor, self.critic = nn.Linear(512, int(env.action_space.n)), nn.Linear(512, 1)
        # Orthogonal weights keep a signal's size. The tiny actor starts with all actions alike.
        gains: dict[nn.Module, float] = {self.actor: 0.01, self.critic: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                nn.init.zeros_(cast(Tensor, layer.bias))

    def forward(self, frames: Tensor) -> tuple["Categorical", Tensor]:
        """The policy and the value at uint8 frames (B, H, W, C)."""
        # Torch indexes channels first, but convolves fastest when they lie last in memory.
        x = frames.permute(0, 3, 1, 2) / 255  # (B, C, H, W)
        if self.motion_gain:  # A ball is 2 pixels of 7000, but differs from the stack's mean.
            x = x + self.motion_gain * (x - x.mean(1, keepdim=True))
        device = "cuda" if frames.is_cuda else "cpu"
        fast = self.precision == "auto" and device == "cpu" and CPU_HAS_BFLOAT16
        with torch.autocast(device, torch.bfloat16, enabled=fast or self.precision == "bfloat16"):
            hidden = self.trunk(x).float()  # (B, 512)
        return Categorical(self.actor(hidden)), self.critic(hidden).squeeze(-1)

    def see(self, obs: np.ndarray) -> Tensor:
        """From the emulator's frames (N, C, H, W) to the network's (N, H, W, C), still uint8."""
        return torch.as_tensor(np.stack(list(obs.swapaxes(0, 1)), -1), device=_device(self))

    @torch.no_grad()
    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> int:
        """From one stack of frames to an action for env.step: the likeliest, unless `sample`."""
        with _evaluating(self):
            policy, _ = self(self.see(_frames(obs, self.frame_shape)[None]))
        return int(policy.sample() if sample else policy.logits.argmax())


class Categorical(NamedTuple):
    """The policy at some states: a choice among M actions, with pi = softmax(logits)."""

    logits: Tensor  # (..., M)

    def sample(self) -> Tensor:
        """The largest logit after adding Gumbel noise is an exact draw from pi."""
        return (self.logits + gumbel(torch.rand_like(self.logits))).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        """ln pi(a)"""
        return self.logits.log_softmax(-1).gather(-1, action[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        """H = -sum over actions of pi * ln pi"""
        log_pi = self.logits.log_softmax(-1)
        return -(log_pi.exp() * log_pi).sum(-1)

    def kl(self, other: "Categorical") -> Tensor:
        """KL(self || other) = sum over actions of pi * (ln pi - ln other pi)"""
        log_pi = self.logits.log_softmax(-1)
        return (log_pi.exp() * (log_pi - other.logits.log_softmax(-1))).sum(-1)


def gumbel(uniform: Tensor) -> Tensor:
    """Gumbel noise, -ln(-ln u), from u that is uniform between 0 and 1."""
    return -torch.log(-torch.log(uniform.clamp(min=1e-10)))


# ---- Parts: the algorithm ends here, and stands on these -----------------------------------------


class Progress(NamedTuple):
    """What `learn` yields."""

    steps: int  # Environment steps so far.
    returns: list[float]  # The raw returns of the episodes that ended since the last yield.
    losses: dict[str, float]  # The losses, and other measures of the update.
    learning_rate: float
    reward: Tensor  # (T, N): the raw rewards since the last yield...
    ended: Tensor  # (T, N): ...and where episodes ended.


def _report(
    scoreboard: Any, steps: int, outcome: Sequence[Any], losses: dict[str, Tensor], lr: float
) -> Progress:
    """Count the episodes that have ended, for `Run.log` too, and make the losses plain numbers."""
    history = zip(*(x.cpu().numpy() for x in outcome if x is not None), strict=True)
    scoreboard.unlogged = rows = [list(scoreboard.record(*row)) for row in history]
    returns = [float(x) for row in rows for tag, x in row if tag == "charts/episodic_return"]
    means = {name: torch.as_tensor(x).float().mean().item() for name, x in losses.items()}
    return Progress(steps, returns, means, lr, outcome[0], outcome[1])


class Scoreboard(nn.Module):
    """Adds raw rewards up into episodes. It is a module so that checkpoints hold the scores."""

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.returns, self.lengths = np.zeros(num_envs), np.zeros(num_envs)  # Unfinished episodes.
        self.last_100 = nn.Buffer(torch.zeros(100, dtype=torch.float64))
        self.total = nn.Buffer(torch.tensor(0, dtype=torch.float64))
        self.episodes = nn.Buffer(torch.tensor(0))

    def record(self, reward: np.ndarray, ended: np.ndarray) -> Iterable[tuple[str, float]]:
        """Count one step of each environment. Yields tags and values for the episodes it ends."""
        self.returns += reward
        self.lengths += 1
        for i in ended.nonzero()[0]:
            self.last_100[int(self.episodes) % 100] = self.returns[i]
            self.total.add_(self.returns[i])
            self.episodes.add_(1)
            yield "charts/episodic_return", self.returns[i]
            yield "charts/episodic_length", self.lengths[i]
            self.returns[i] = self.lengths[i] = 0

    def recent(self) -> float | None:
        return float(self.last_100[: int(self.episodes)].mean()) if self.episodes else None

    def summary(self) -> dict[str, Any]:
        episodes = int(self.episodes)
        return {
            "reward_100": self.recent(),
            "reward_all": float(self.total) / episodes if episodes else None,
            "episodes": episodes,
        }


def ratio_statistics(log_ratio: Tensor, eps: float) -> dict[str, Tensor]:
    """KL(pi_old || pi) estimated as mean(r - 1 - ln r), and the share of r outside 1 +- eps."""
    excess = log_ratio.clamp(max=20).expm1()  # r - 1
    return {
        "approx_kl": (excess - log_ratio).mean(),
        "clipfrac": (excess.abs() > eps).float().mean(),
    }


def slack_statistics(slack: Tensor) -> dict[str, Tensor]:
    """How much room the samples have before the wall, and the share of them at or past it."""
    outside = (slack <= 0).float().mean()
    return {"slack_min": slack.min(), "slack_mean": slack.mean(), "outside_barrier": outside}


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 - Var(R - V) / Var(R): 1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


def safe_exp(x: Tensor) -> Tensor:
    """exp(x) from -10 to 10. Beyond, where it would overflow or lose its gradient, its tangent."""
    inner = x.clamp(-10, 10)
    return inner.exp() * (1 + (x - inner))


class Adam(nn.Module):
    """Adam (Kingma and Ba, 2015), written out because torch.optim's would split the compiled graph.

    weights -= lr * m / (sqrt(v) + eps), where m and v are debiased running means of g and g^2
    """

    def __init__(
        self, weights: Iterable[Tensor], lr: float, lr_scales: Mapping[Tensor, float] | None = None
    ) -> None:
        super().__init__()
        self.weights = [weight for weight in weights if weight.requires_grad and weight.numel()]
        self.lr_scales = [(lr_scales or {}).get(weight, 1) for weight in self.weights]
        self.sizes = [self._join([weight]).shape[-1] for weight in self.weights]
        self.m = nn.Buffer(torch.zeros_like(self._join(self.weights)))
        self.v = nn.Buffer(torch.zeros_like(self.m))
        self.count = nn.Buffer(torch.tensor(0))
        self.lr = nn.Buffer(torch.tensor(float(lr)))  # As a tensor it changes without a recompile.
        self.to(self.weights[0].device)  # The running means live where the weights do.

    def _join(self, tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([x.flatten() for x in tensors])

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of the loss as one vector, with zeros for weights that it does not use."""
        # The graph is kept, so that several losses can share one forward pass.
        grads = torch.autograd.grad(loss, self.weights, retain_graph=True, materialize_grads=True)
        return self._join(grads)

    @torch.no_grad()
    def step(self, grad: Tensor) -> None:
        self.count.add_(1)
        self.m.lerp_(grad, 1 - 0.9)
        self.v.lerp_(grad.square(), 1 - 0.999)
        # Both means start at 0, so early on they are too small by these factors.
        m, v = self.m / (1 - 0.9**self.count), self.v / (1 - 0.999**self.count)
        changes = (self.lr * m / (v.sqrt() + 1e-5)).split(self.sizes, -1)
        for weight, change, scale in zip(self.weights, changes, self.lr_scales, strict=True):
            weight -= scale * change.view_as(weight)


def clip_norm(grad: Tensor, max_norm: float) -> Tensor:
    """g * min(1, max_norm / |g|), with the length taken over the last dimension."""
    return grad * (max_norm / (grad.norm(dim=-1, keepdim=True) + 1e-6)).clamp(max=1)


def compiled(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The function as one compiled graph. If that fails, it says so and runs as it is."""
    print("The first update waits for the compiler. Later launches reuse its work.", flush=True)
    options: dict[str, Any] = {
        "triton.cudagraphs": device.type == "cuda",
        "cpp.use_decompose_tanh": True,  # tanh by way of exp, which is faster.
        "size_asserts": False,  # Shapes are checked on the way in, so not again inside.
    }
    # Once it has freed a block this large, Linux's malloc reuses the update's memory. Otherwise
    # it hands that back to the system at every step, which can take a third of the time.
    torch.empty(32_000_000, dtype=torch.uint8)
    torch.compiler.reset()  # Graphs of earlier runs here count towards a limit.
    torch._dynamo.config.trace_autograd_ops = True  # Lets autograd.grad into the graph.
    fast = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*arguments: Any, **keywords: Any) -> Any:
        nonlocal fast
        try:
            if fast is not function:
                return fast(*arguments, **keywords)
        except Exception as error:  # A real bug comes up again below, with its own traceback.
            reason = str(error).strip().partition("\n")[0][:100]
            print(f"Cannot compile ({reason}): running uncompiled, which is slower.", flush=True)
            fast = function
        return function(*arguments, **keywords)

    return call


def _watch_weights(agent: nn.Module) -> Callable[[], None]:
    """A check that the weights to train are still those of now, which the optimiser will know."""
    parts, known = dir(agent), {weight for weight in agent.parameters() if weight.requires_grad}

    def check() -> None:
        for name, weight in agent.named_parameters():
            if weight.requires_grad == (weight in known):
                continue
            if name.split(".")[0] in parts:
                raise RunError(f"{name} was added, replaced, frozen or unfrozen. Call learn anew.")
            _say_once(agent, f"{name.split('.')[0]} is not trained until you call learn anew.")

    return check


def _say_once(owner: Any, text: str) -> None:
    if text not in (said := vars(owner).setdefault("_said", set())):
        said.add(text)
        print(text, flush=True)


def _holds_nan(*modules: nn.Module) -> bool:
    """Whether a weight or a statistic has become NaN, or has overflowed."""
    values = (x for module in modules for x in module.state_dict().values())
    return not all((x < math.inf).all() for x in values if isinstance(x, Tensor))


@contextmanager
def _evaluating(agent: nn.Module) -> Iterator[None]:
    """Switch layers such as dropout off for a while."""
    before = agent.training
    agent.eval()
    try:
        yield
    finally:
        agent.train(before)


def _device(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


def _frames(obs: Any, shape: tuple[int, ...]) -> np.ndarray:
    frames = np.asarray(obs)
    if frames.shape != shape:
        raise RunError(f"the observation must be of shape {shape}, not {frames.shape}.")
    if frames.dtype != np.uint8 and not np.isin(frames, np.arange(256)).all():
        raise RunError("the observation must be whole numbers from 0 to 255. Do not scale it.")
    return frames.astype(np.uint8)


def make_games(args: Args, num_envs: int, **options: Any) -> ale_py.AtariVectorEnv:
    """N copies of the game, emulated in C++ threads.

    ale-py brings the usual preparation: four frames a step, grey and 84 x 84, the last four steps
    stacked, and a random wait and a press of FIRE at the start of a game.
    """
    spec = gym.registry.get(args.env_id.removeprefix("ale_py:"))
    if spec is None or "game" not in spec.kwargs:
        raise RunError(
            f"--env-id {args.env_id} is not an Atari game such as ALE/Pong-v5. "
            "For other environments, use ppo_b_mujoco.py or ppo_discrete.py."
        )
    # Below these, the emulator crashes or stands still, or the picture is too small for the CNN.
    floors = {"frameskip": 1, "stack_num": 1, "img_height": 36, "img_width": 36}
    for key, least in (floors | {"max_num_frames_per_episode": 1}).items():
        if not (isinstance(x := args.env_kwargs.get(key, least), Integral) and int(x) >= least):
            raise RunError(f"--env-kwargs {key} must be a whole number from {least} up.")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    try:
        return ale_py.AtariVectorEnv(
            spec.kwargs["game"],
            num_envs,
            num_threads=min(args.threads, num_envs),
            repeat_action_probability=args.sticky_actions,
            # The default mode spends a step on each restart, a fake transition.
            autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
            # These would hide the true score, or where a game ends. We do their work ourselves.
            reward_clipping=False,
            episodic_life=False,
            life_loss_info=False,
            continuous=False,
            batch_size=0,
            **args.env_kwargs | options,
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise RunError(
            f"--env-kwargs: {str(error).splitlines()[0]} See ale_py.AtariVectorEnv."
        ) from error


class Game(gym.Env):
    """One game, prepared just as in training, that can also show its screen."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, args: Args, render_mode: str | None = None) -> None:
        self.copies = [make_games(args, 1)]
        self.observation_space = self.copies[0].single_observation_space
        self.action_space = self.copies[0].single_action_space
        if render_mode:
            # The emulator gives one view only. A twin with the same seed and the same actions
            # plays the same game, and gives the screen in colour.
            self.copies.append(make_games(args, 1, grayscale=False, img_height=210, img_width=160))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**30))
        self.views = [game.reset(seed=seed)[0][0] for game in self.copies]
        return self.views[0], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):  # The emulator would hang.
            raise RunError(f"action {action} is not in {self.action_space}.")
        steps = [game.step(np.array([action])) for game in self.copies]
        self.views = [info.get("final_obs", obs)[0] for obs, *_, info in steps]
        _, score, terminated, truncated, _ = steps[0]
        return self.views[0], float(score[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        return self.views[-1][-1]


def make_env(args: Args, **options: Any) -> gym.Env:
    """A single game, to watch an agent play."""
    if not args.env_kwargs.get("grayscale", True):
        raise RunError("the network takes grey frames. Leave grayscale out of --env-kwargs.")
    return Game(args, **options)


def _check_fit(agent: Agent, envs: VectorEnv, args: Args) -> None:
    """Refuse what `learn` cannot work with, and point out what the user will not have meant."""
    _check_budget(args)
    if getattr(envs, "num_envs", args.num_envs) != args.num_envs:
        raise RunError("learn takes games from make_games(args, args.num_envs).")
    idle = {  # Settings that others can switch off, and whether they have.
        "barrier_mu": args.objective == "clip",
        "barrier_delta": args.objective == "clip",
        "clip_coef": args.objective != "clip",
        "vf_clip_coef": not args.clip_vloss,
    }
    for name in idle:
        if idle[name] and getattr(args, name) != getattr(Args, name):
            print(f"--{name.replace('_', '-')} does nothing with these settings. See --help.")


def _seeds(args: Args, steps: int) -> list[int]:
    """Unrelated seeds: with seed + i for environment i, runs 1 and 2 would share most of theirs."""
    generator = np.random.default_rng([args.seed, steps])
    return generator.integers(2**30, size=1 + args.num_envs)[1:].tolist()


class RunError(ValueError):
    """A problem that the user can put right. The command line shows it without a traceback."""


def check_settings(args: Args) -> None:
    """Hold each setting to its type, and to the rule that the type carries."""
    for name, kind in get_type_hints(Args, include_extras=True).items():
        value = getattr(args, name, None)
        if get_origin(kind) is Literal:
            rule, holds = f"one of {', '.join(get_args(kind))}", get_args(kind).__contains__
        elif get_origin(kind) is Annotated:
            rule, holds = kind.__metadata__
        else:
            rule, holds = _PLAIN_RULES.get(name) or _PLAIN_RULES.get(kind) or ("", lambda _: True)
        with suppress(TypeError):
            if holds(value):
                continue
        raise RunError(f"--{name.replace('_', '-')} must be {rule}, not {value!r}.")


_PLAIN_RULES: dict[Any, tuple[str, Callable[[Any], bool]]] = {
    bool: ("True or False", lambda x: x in (0, 1, None)),
    "env_id": ("text. Give a function an id with gym.register", lambda x: isinstance(x, str)),
    "env_kwargs": ("a dict", lambda x: isinstance(x, dict)),
    "run_dir": ("a path", lambda x: isinstance(x, str | os.PathLike | None)),
}


def _check_budget(args: Args) -> None:
    """Refuse settings under which nothing would be learned."""
    rollout = f"a rollout of {args.batch_size} steps (--num-envs x --num-steps)"
    if args.total_timesteps < args.batch_size:
        raise RunError(f"--total-timesteps {args.total_timesteps:.0f} must cover {rollout}.")
    if args.num_minibatches > args.batch_size:
        raise RunError(f"--num-minibatches {args.num_minibatches} is too many for {rollout}.")


def diverged(step: int) -> RunError:
    return RunError(
        f"the loss became NaN or infinite after step {step}. Any checkpoint is from before that. "
        "Try a lower --learning-rate, or smaller observations and rewards."
    )


# ---- Plumbing: run folders, checkpoints, evaluation and the command line -------------------------
# Nothing above needs any of this, so its imports stand here.
# ruff: noqa: E402

import ast
import functools
import hashlib
import io
import json
import random
import re
import shlex
import signal
import sys
import textwrap
import threading
import time
import warnings
import zipfile
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version

import filelock
import psutil
import tyro
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = "ppo_b_atari"  # Checkpoints and messages carry this name.
FORMAT = 2  # The version of what a checkpoint holds.
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
_FORMAT_1_SETTINGS: dict[str, Any] = {"motion_gain": 0.0}
# Reports tell edited copies of a script apart by the hash of its text. A notebook has no file.
_FILE = Path(__file__) if "__file__" in globals() else None
_TEXT = _FILE.read_text("utf-8").encode() if _FILE else b""
_SOURCE = _FILE and hashlib.sha256(_TEXT).hexdigest()[:12]


def train(args: Args, checkpoint: dict[str, Any] | None = None) -> tuple[Agent, dict[str, Any]]:
    """Train an agent. Returns it, and the results that the run's result.json holds."""
    with Run(args, checkpoint, auto_device="cuda" if torch.cuda.is_available() else "cpu") as run:
        agent = _build_agent(args).to(run.device)
        check_rollout(args, agent)
        envs = make_games(args, args.num_envs)
        board = Scoreboard(args.num_envs)
        keep = functools.partial(run.start, envs, board, agent=agent)
        for progress in learn(agent, envs, args, steps=run.steps, keep=keep, scoreboard=board):
            charts = {"learning_rate": progress.learning_rate}
            run.log(progress.reward, progress.ended, losses=progress.losses, charts=charts)
    return agent, run.result


def _build_agent(args: Args) -> Agent:
    with closing(make_env(args)) as env:
        return Agent(env, args)


def check_rollout(args: Args, agent: Agent) -> None:
    """Refuse a rollout that cannot work."""
    rollout = f"a rollout of {args.batch_size} steps (--num-envs x --num-steps)"
    check_memory(bytes_per_sample(agent, args) * args.batch_size, rollout)
    _check_budget(args)


def bytes_per_sample(agent: Agent, args: Args) -> float:
    """About what a sample takes at the peak, with its copies and the networks' work on it."""
    return math.prod(agent.frame_shape) * (2 + 16 / args.num_minibatches)


def check_memory(size: float, what: str) -> None:
    """Refuse to take more bytes than the machine, or the container that we run in, can give."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if size > free:
        raise RunError(
            f"{what} needs about {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            "Make it smaller."
        )


def seed_everything(seed: int) -> None:
    """Torch's generator is for the agent. The other two are for environments that rely on them."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def _handling(numbers: list[int], interrupt: bool) -> Iterator[None]:
    """Take these signals over for a while. Afterwards their own handlers get any that came."""
    held: list[int] = []
    handlers: dict[int, Any] = {}

    def hold(number: int, _: Any) -> None:
        if not interrupt or callable(handlers[number]):
            held.append(number)
        if interrupt:
            raise KeyboardInterrupt

    with suppress(ValueError):  # Only the main thread gets signals, and may set their handlers.
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:
                handlers[number] = signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


def uninterrupted() -> Any:
    """Hold Ctrl-C and SIGTERM back for a moment. Inside TensorBoard's queue they can deadlock."""
    return _handling([signal.SIGINT, signal.SIGTERM], interrupt=False)


class Run(ExitStack):
    """A run's seeds, device, folder, TensorBoard log, progress bar and checkpoints.

    After each iteration it copies the training state. However the `with` block ends (Ctrl-C, a
    crash, NaN), the last copy is saved, so a checkpoint never holds half an update.
    """

    def __init__(self, args: Args, checkpoint: dict[str, Any] | None, auto_device: str) -> None:
        super().__init__()
        check_settings(args)
        self.args, self.checkpoint = args, checkpoint or {}
        self.settings = plain_settings(args)
        self.steps, self.seconds, self.sps = self.checkpoint.get("counters", (0, 0.0, 0.0))
        if self.steps > args.total_timesteps:
            raise RunError(f"the run has taken {self.steps} steps. Raise --total-timesteps.")
        try:
            self.device = torch.device(auto_device if args.device == "auto" else args.device)
            torch.zeros(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError, TypeError):
            raise RunError(f"--device {args.device} is not available. Try --device cpu.") from None
        torch.set_num_threads(args.threads)
        self.rng = np.random.default_rng([args.seed, self.steps])
        seed_everything(int(self.rng.integers(2**31)))

    def start(self, envs: VectorEnv, scoreboard: Any, **modules: nn.Module) -> None:
        """Claim the folder. The modules are what checkpoints hold, and what resuming restores."""
        self.enter_context(_handling([signal.SIGTERM], interrupt=True))  # A cluster's Ctrl-C.
        self.callback(self.close_envs, envs)
        self.scoreboard, self.modules = scoreboard, modules | {"scoreboard": scoreboard}
        self.env_seeds = _seeds(self.args, self.steps)
        for name, state in self.checkpoint.get("state", {}).items():
            restore(self.modules[name], state)
        self.sources = [*self.checkpoint.get("sources", [])]
        self.ending = self.checkpoint.get("ending", [])  # The last tenth: (step, total, episodes).
        self.probes = _Probes(modules.get("agent"), self.checkpoint)
        self.folder = self.claim_folder()
        if self.checkpoint:  # TensorBoard orders its files by the second in which they began.
            time.sleep(1 - time.time() % 1)
        self.remember()
        with self._writing():
            self._write_files()  # First of all, so that a folder with a log can be resumed.
            self._open_writer()
            if _SOURCE:
                write_atomically(self.folder / f"script-{_SOURCE}.py", _TEXT)
        self.callback(self.save)
        print(f"Saving to {self.folder}", flush=True)
        self.bar = self.enter_context(
            tqdm(total=self.args.final_step, initial=self.steps, unit="step", disable=None)
        )
        self.started = time.perf_counter() - self.seconds
        self.steady_since: tuple[int, float] | None = None

    def _open_writer(self) -> None:
        # A failed write comes up in `_writing`, so TensorBoard's thread need not print it as well.
        hook = threading.excepthook
        self.callback(setattr, threading, "excepthook", hook)
        threading.excepthook = lambda x: None if "tensorboard" in str(type(x.thread)) else hook(x)
        # Events logged after the checkpoint that we resume from are hidden.
        self.writer = SummaryWriter(self.folder, purge_step=self.steps + 1)
        self.callback(self.close_writer)
        pairs = [*self.settings.items(), *self.args.env_kwargs.items()]
        text = "\n".join(f"{name}: {value}" for name, value in pairs if name != "env_kwargs")
        # Indented, Markdown leaves it as it is.
        self.writer.add_text("settings", textwrap.indent(text, "    "), self.steps)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with uninterrupted():
                yield
        except OSError as error:
            raise RunError(
                f"cannot write to {self.folder}: {error}. Fix that and --resume."
            ) from None

    def close_envs(self, envs: VectorEnv) -> None:
        with suppress(OSError, EOFError):  # The signal that stops us may have ended the workers.
            envs.close(**{"timeout": 1} if isinstance(envs, gym.vector.AsyncVectorEnv) else {})
        envs.closed = True  # Or Gymnasium tries again at exit, and prints a traceback.

    @uninterrupted()
    def close_writer(self) -> None:
        with suppress(OSError):  # If the disk is full, `save` has just said so.
            self.writer.close()

    def claim_folder(self) -> Path:
        name = "".join(c if c.isalnum() else "-" for c in self.args.env_id)
        fresh = f"runs/{name}_{SCRIPT}_{self.args.seed}_{time.strftime('%Y%m%d-%H%M%S')}"
        folder = Path(self.args.run_dir or f"{fresh}_{os.urandom(2).hex()}").expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise RunError(f"{folder} is in use by a live run. Stop it, or pick another.") from None
        except OSError as error:
            raise RunError(f"cannot use {folder}: {error}. Pick another --run-dir.") from None
        # Only now, under the lock, is it certain what the folder holds. A run of no steps may go.
        if (folder / "checkpoint.pt").exists():
            counters = _read(folder / "checkpoint.pt")["counters"]
            if counters[0] and counters != self.checkpoint.get("counters"):
                what = "another run, or a later state of this one" if self.checkpoint else "a run"
                raise RunError(
                    f"{folder} already holds {what}. --resume it, or pick another --run-dir."
                )
        elif (folder / "result.json").exists() or any(folder.glob("events.out.*")):
            raise RunError(f"{folder} already holds a run's logs. Pick another --run-dir.")
        return folder

    def log(self, reward: Tensor, ended: Tensor, **groups: dict[str, Any]) -> None:
        """End an iteration, given its raw rewards (T, N) and numbers to plot as group/name."""
        if "unlogged" not in vars(self.scoreboard):  # Then `learn` has not seen to these two.
            if _holds_nan(*self.modules.values()):
                raise diverged(self.steps)
            _report(self.scoreboard, self.steps, (reward, ended), {}, 0)
        with self._writing():
            self._write_curves(vars(self.scoreboard).pop("unlogged"), reward.shape[1], groups)
            self.sources += [_SOURCE] if _SOURCE and _SOURCE not in self.sources else []
            self.remember()
            recent = f"return {format_score(self.result['reward_100'])}"
            self.bar.set_postfix_str(recent, refresh=False)
            self.bar.update(reward.numel())
        if time.perf_counter() - self.saved_at > 30:
            self.save()
            if self.bar.disable:
                print(f"step {self.steps}: {recent}, {self.sps:.0f} steps/s", flush=True)

    def _write_curves(self, rows: list[list[Any]], num_envs: int, groups: dict[str, Any]) -> None:
        for events in rows:
            self.steps += num_envs
            curves = defaultdict(list)
            for tag, value in events:
                curves[tag].append(value)
            # TensorBoard shows one point a step, so episodes that end together get a step each.
            # With thousands of them, writing would take longer than training: they share a point.
            for tag, values in curves.items():
                values = values if num_envs <= 64 else [np.mean(values)]
                for step, value in enumerate(values, self.steps + 1 - len(values)):
                    self.writer.add_scalar(tag, value, step)
        if ends := [x for row in rows for tag, x in row if tag == "charts/episodic_return"]:
            kept = [x for x in self.ending if x[0] > 0.9 * self.steps]
            self.ending = [*kept, (self.steps, float(sum(ends)), len(ends))]

        # The steady speed leaves out all up to the first update, which includes compiling.
        self.seconds = time.perf_counter() - self.started
        steps, seconds = self.steady_since or (0, 0.0)
        self.sps = (self.steps - steps) / (self.seconds - seconds)
        if self.steady_since is None and groups["losses"]:
            self.steady_since = self.steps, self.seconds
        scalars = {f"{g}/{k}": x for g, group in groups.items() for k, x in group.items()}
        for tag, value in (scalars | {"charts/SPS": self.sps}).items():
            self.writer.add_scalar(tag, value, self.steps)

    def remember(self) -> None:
        state = {name: dict(module.state_dict()) for name, module in self.modules.items()}
        self.checkpoint = {
            "script": SCRIPT,
            "format": FORMAT,
            "settings": self.settings,
            "counters": (self.steps, self.seconds, self.sps),
            "state": tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), state),
            "sources": [*self.sources],
            "ending": self.ending,
        }
        total, episodes = (sum(x[i] for x in self.ending) for i in (1, 2))
        self.result = {
            "script": SCRIPT,
            "file": _FILE and _FILE.name,
            "source": "+".join(self.sources) or None,
            "run_dir": str(self.folder),
            "steps": self.steps,
            "finished": self.steps >= self.args.final_step,
            "seconds": self.seconds,
            "sps": self.sps,
            **self.scoreboard.summary(),
            "reward_last_tenth": total / episodes if episodes else None,
            "settings": self.settings,
            "versions": library_versions(),
        }

    def save(self) -> None:
        with self._writing():
            self.writer.flush()
            self._write_files()

    def _write_files(self) -> None:
        buffer = io.BytesIO()
        torch.save(self.checkpoint | self.probes.of(self.checkpoint), buffer)
        write_atomically(self.folder / "checkpoint.pt", buffer.getvalue())
        write_atomically(self.folder / "result.json", json.dumps(self.result, indent=2).encode())
        self.saved_at = time.perf_counter()


class _Probes:
    """Raw observations and an agent's actions, by which to tell later that it is still the same."""

    def __init__(self, agent: Any, resumed: dict[str, Any]) -> None:
        self.resumed = resumed
        self.twin: Any = None  # It takes a checkpoint's weights, while the agent goes on learning.
        with suppress(Exception):  # An agent of your own may not allow this, and is then unchecked.
            self.twin, space = deepcopy(agent).cpu(), deepcopy(_raw_space(agent))
            space.seed(0)
            self.observations = [tree_map(torch.tensor, space.sample()) for _ in range(16)]
        _check_probes(self.twin, resumed)

    def of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        with suppress(Exception):
            if checkpoint["counters"] == self.resumed.get("counters"):  # We have not trained it.
                return {"probes": self.resumed["probes"]}
            self.twin.load_state_dict(checkpoint["state"]["agent"])
            return {"probes": (self.observations, _actions(self.twin, self.observations))}
        return {}


def _raw_space(agent: Any) -> gym.Space:
    return gym.spaces.Box(0, 255, agent.frame_shape, np.uint8)


def _actions(agent: Agent, observations: list[Any]) -> Tensor:
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        actions = [agent.act(tree_map(Tensor.numpy, obs)) for obs in observations]
    return torch.tensor(np.array(actions, dtype=float)).view(len(actions), -1)


def _check_probes(agent: Agent, checkpoint: dict[str, Any]) -> None:
    """Say so if the agent does not act as it did. Another CPU's rounding may tip one choice."""
    if "probes" not in checkpoint:
        return
    observations, then = checkpoint["probes"]
    with suppress(Exception):  # Failing at them is acting otherwise too.
        now, slack = _actions(agent, observations), 0.03 * then.nan_to_num().std().item()
        if now.isclose(then, 0.03, slack, equal_nan=True).all(1).sum() >= len(then) - 1:
            return
    print(
        "Warning: this agent does not act as it did in training. The action bounds, the order of\n"
        "the observation's parts or the script have changed. The run's folder has its script.",
        file=sys.stderr,
    )


def plain_settings(args: Args) -> dict[str, Any]:
    """The settings as plain Python values, the only kind that a checkpoint may hold."""

    def plain(x: Any) -> Any:
        if isinstance(x, np.generic):
            return x.item()
        if type(x) is dict and not any(isinstance(key, tuple) for key in x):
            return dict(map(plain, x.items()))
        if type(x) in (list, tuple):
            return type(x)(map(plain, x))
        if x is None or type(x) in (bool, int, float, str):
            return x
        raise RunError(f"env_kwargs cannot be saved with {x!r}. Use numbers, strings and lists.")

    return plain(vars(args) | {"run_dir": None})


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in "torch", "numpy", "gymnasium", "mujoco", "ale-py", "minigrid":
        with suppress(ImportError):
            versions[name] = version(name)
    return versions


def format_score(score: float | None) -> str:
    return "unknown (no episode has ended)" if score is None else f"{score:.2f}"


def write_atomically(path: Path, data: bytes) -> None:
    """Whenever the process dies, the file is either all old or all new."""
    draft = path.with_suffix(".tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> dict[str, Any]:
    """A checkpoint of this script, in today's format."""
    try:
        data = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}. Give the folder of a run.") from None
    try:
        if zipfile.ZipFile(data).testzip():  # torch.load does not look at the checksums.
            raise zipfile.BadZipFile
        data.seek(0)
        checkpoint = torch.load(data, map_location="cpu", weights_only=True)
        script, saved_format = checkpoint["script"], int(checkpoint["format"])
        if saved_format <= FORMAT and not checkpoint.keys() >= {"settings", "counters", "state"}:
            raise KeyError
    except Exception as error:
        raise RunError(f"{path} is damaged or not one of ours. Use a copy, or retrain.") from error
    if script != SCRIPT:
        raise RunError(f"{path} was written by {script}.py. Open it with that script.")
    if saved_format > FORMAT:
        raise RunError(
            f"{path} has format {saved_format}, newer than {FORMAT}. Update {SCRIPT}.py."
        )
    return checkpoint | {"settings": _FORMAT_1_SETTINGS | checkpoint["settings"]}


def read_checkpoint(run_dir: str | Path, **changes: Any) -> tuple[Args, dict[str, Any]]:
    """A run's settings, with any changes made, and its checkpoint."""
    checkpoint = _read(Path(run_dir, "checkpoint.pt").expanduser())
    settings = checkpoint["settings"] | changes | {"run_dir": run_dir}
    if unknown := settings.keys() - vars(Args()):
        raise RunError(
            f"{SCRIPT}.py has no setting {', '.join(sorted(unknown))}. "
            "Check the spelling, or use the copy of the script that made the run."
        )
    check_settings(args := Args(**settings))
    if args.env_id == checkpoint["settings"]["env_id"]:  # Another task has options of its own.
        args = replace(args, env_kwargs=checkpoint["settings"]["env_kwargs"] | args.env_kwargs)
    return args, checkpoint


def _refuse_changes(args: Args, checkpoint: dict[str, Any], names: Iterable[str]) -> None:
    for name, value in vars(args).items():
        if name in names and value != checkpoint["settings"].get(name, value):
            raise RunError(f"--{name.replace('_', '-')} cannot change in a run. Leave it out.")


def restore(module: nn.Module, state: dict[str, Tensor]) -> None:
    try:
        module.load_state_dict(state)
    except (RuntimeError, KeyError, ValueError) as error:
        raise RunError("the saved networks do not fit. Keep the run's spaces and sizes.") from error


def resume(run_dir: str | Path, **changes: Any) -> tuple[Agent, dict[str, Any]]:
    """Go on with a run from its checkpoint. A larger total_timesteps extends a finished one."""
    args, checkpoint = read_checkpoint(run_dir, **changes)
    free = {"run_dir", "total_timesteps", "device", "threads", "compile"}
    _refuse_changes(args, checkpoint, vars(args).keys() - free)
    return train(args, checkpoint)


def load(run_dir: str | Path, **changes: Any) -> Agent:
    """The agent of a run, on the CPU, ready for agent.act(observation) or for `learn`."""
    args, checkpoint = read_checkpoint(run_dir, **changes)
    agent = _build_agent(args)
    restore(agent, checkpoint["state"]["agent"])
    vars(agent).update(masked=False)  # For programs that open ppo_discrete.py's agents too.
    _check_probes(agent, checkpoint)
    return agent.eval()


def evaluate(
    run_dir: str | Path,
    episodes: int = 10,
    video: str | Path | None = None,
    sample: bool = False,
    **changes: Any,
) -> list[float]:
    """The raw returns of a saved agent. `video` names a GIF file for its first episode."""
    if not isinstance(episodes, Integral) or episodes < 1:
        raise RunError(f"--episodes must be a whole number from 1 up, not {episodes!r}.")
    gif = Path(video).expanduser() if video else None
    if gif and (gif.suffix.lower() != ".gif" or gif.is_dir() or not gif.parent.is_dir()):
        raise RunError(f"--video must name a .gif file in a folder that exists, not {video}.")
    args, _ = read_checkpoint(run_dir, **changes)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as stack, torch.random.fork_rng(gpus):
        # The caller gets its random state and its threads back.
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        agent = load(run_dir, **changes)
        torch.set_num_threads(args.threads)
        seed_everything(args.seed)
        env = stack.enter_context(make_evaluation_env(args, render=bool(gif)))
        returns = [_play(agent, env, sample, args.seed, gif)]
        returns += [_play(agent, env, sample, None, None) for _ in range(episodes - 1)]
    return returns


def _play(agent: Agent, env: gym.Env, sample: bool, seed: int | None, gif: Path | None) -> float:
    """The raw return of one episode."""
    obs, info = env.reset(seed=seed)
    film = Film(env, gif) if gif else None
    score, terminated, truncated = 0.0, False, False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, info = env.step(agent.act(obs, info, sample))
        score += float(reward)
        if film:
            film.shoot()
    if film:
        film.save()
    return score


def make_evaluation_env(args: Args, render: bool) -> gym.Env:
    return make_env(args, render_mode="rgb_array" if render else None)


class Film:
    """A GIF of up to 2000 frames, at the environment's own pace."""

    def __init__(self, env: gym.Env, path: str | Path) -> None:
        self.env, self.path, self.steps = env, path, 0
        fps = env.metadata.get("render_fps") or 30
        self.stride = math.ceil(fps / 30)  # GIF players cannot keep up with more frames than this.
        self.milliseconds = round(1000 * self.stride / fps, -1)
        self.frames: list[Image.Image] = []
        self.shoot()

    def shoot(self) -> None:
        if self.steps % self.stride == 0 and len(self.frames) < 2000:
            try:
                self.frames.append(Image.fromarray(np.asarray(self.env.render())).quantize())
            except Exception as error:
                raise RunError(
                    f"cannot render rgb_array frames for --video: {error!r}\n"
                    "For MuJoCo without a screen, set MUJOCO_GL=egl or MUJOCO_GL=osmesa."
                ) from error
        self.steps += 1

    def save(self) -> None:
        first, *rest = self.frames
        options = {"save_all": True, "append_images": rest, "duration": self.milliseconds}
        try:
            first.save(self.path, "GIF", loop=0, **options)
        except OSError as error:
            raise RunError(f"cannot write the video: {error}. Pick another --video.") from None


def parse_env_kwargs(words: list[Any]) -> dict[str, Any]:
    """Read `key=value` or `key value` pairs, from a list of words or from several such lists."""
    kwargs, rest = {}, tree_leaves(words)
    while rest:
        key, equals, text = (word := rest.pop(0)).partition("=")
        text = text if equals or not rest else rest.pop(0)
        if not key.isidentifier() or not (equals or text) or (rest and text[1:].endswith(",")):
            raise RunError(f"--env-kwargs takes key=value pairs with no commas, not {word}")
        try:
            tree = ast.parse(text, mode="eval").body
            if text.count("#") > ast.unparse(tree).count("#"):  # Python saw a comment.
                raise ValueError
            value = literal(tree)
            # Python reads some letters as others, and finds kinds of value that were not meant.
            as_typed = isinstance(tree, ast.Name) and isinstance(value, str)
            kwargs[key] = text if as_typed or value is ... or type(value) is complex else value
        except (SyntaxError, TypeError, ValueError):
            if re.match(r"[\[({]|[^\s=]*[,; ] *\w+=", text):
                raise RunError(
                    f"--env-kwargs cannot read {key}={text}. Part the pairs with spaces alone. "
                    "Put a list in quotes, and text in two pairs of them."
                ) from None
            kwargs[key] = text
    return kwargs


def literal(tree: ast.expr) -> Any:
    """A Python literal, in which bare words are text, except for true, false and the like."""
    words = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf}

    class Words(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant(words.get(node.id.lower(), node.id))

    return ast.literal_eval(Words().visit(tree))


@dataclass(frozen=True)
class Command:
    """Train an agent, go on with a run, or watch a trained agent play."""

    args: Annotated[Args, tyro.conf.arg(name="")]
    # For the environment: key=value key=value
    env_kwargs: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
    resume: Path | None = None  # Go on with the run in this folder, with its settings.
    evaluate: Path | None = None  # Play the agent in this folder, with its settings.
    episodes: int = 10  # With --evaluate: how many episodes to play.
    video: Path | None = None  # With --evaluate: a GIF file for the first episode.
    sample: bool = False  # With --evaluate: draw actions as in training, not the likeliest.


def run_command() -> None:
    examples = [line.strip() for line in (__doc__ or "").splitlines() if "    python " in line]
    everyday = "Everyday flags: --env-id --total-timesteps --seed --run-dir --resume --evaluate"
    parse = functools.partial(tyro.cli, Command, description="\n\n".join([*examples, everyday]))
    command = parse()
    if command.resume and command.evaluate:
        raise RunError("--resume and --evaluate do not go together. Run one, then the other.")
    if command.video and not command.evaluate:
        raise RunError("--video needs --evaluate DIR. Train first, then film the run.")
    saved = Args(env_id=command.args.env_id)
    if folder := command.resume or command.evaluate:
        if command.args.run_dir and Path(command.args.run_dir) != folder:
            raise RunError(f"the run stays in {folder}. Leave --run-dir out.")
        # Read the flags again, now with the run's settings as their defaults.
        saved, _ = read_checkpoint(folder)
        command = parse(default=Command(replace(saved, env_kwargs={})))
    typed = parse_env_kwargs(command.env_kwargs)
    args = replace(command.args, env_kwargs=saved.env_kwargs | typed)
    changes = {name: x for name, x in vars(args).items() if name != "run_dir"}

    if command.evaluate:
        scores = evaluate(
            command.evaluate, command.episodes, command.video, command.sample, **changes
        )
        print(f"Return over {len(scores)} episodes: {np.mean(scores):.2f} +- {np.std(scores):.2f}")
        return
    _, result = resume(command.resume, **changes) if command.resume else train(args)
    print(f"{result['steps']} steps in {result['seconds']:.0f} s, {result['sps']:.0f} steps/s.")
    print(f"Mean return of the last 100 episodes: {format_score(result['reward_100'])}")
    print(f"Mean return in the run's last tenth: {format_score(result['reward_last_tenth'])}")
    launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    watch = [*launcher, "--evaluate", result["run_dir"], "--video", "agent.gif"]
    print("Watch it:", shlex.join(watch))


def main() -> None:
    sys.path.append(os.getcwd())  # So that an installed command finds my_module:MyEnv-v0 too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cluster's stop is a Ctrl-C.
    try:
        run_command()
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. To go on with a run, give its folder to --resume.", file=sys.stderr)
        sys.exit(130)


# ---- Released names that the script itself no longer uses ----------------------------------------


def check_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise RunError(f"the environment gave a NaN or infinite {name}. Check its step and reset.")


if __name__ == "__main__":
    main()
