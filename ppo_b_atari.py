# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1,<0.13", "filelock>=3.16", "gymnasium>=1.4,<2", "numpy>=2", "pillow>=11",
#     "tensorboard>=2.21", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""PPO-B, PPO with a logarithmic barrier in place of the clip, for Atari games.

Play for a while, estimate how much better than expected each action turned out (its advantage),
and make the good actions likelier. The same samples serve for several epochs, so the policy drifts
from the one that played. The ratio r = pi(a|s) / pi_old(a|s) corrects for that. Where PPO's clip
only stops paying for drift, PPO-B puts up a wall that costs ever more to approach:

    maximise  r * adv + mu * ln(delta - (sqrt(pi(a|s)) - sqrt(pi_old(a|s)))^2)

Zeng and Zhang, "A Logarithmic Barrier Method For Proximal Policy Optimization",
https://arxiv.org/abs/1812.06502

    python ppo_b_atari.py --env-id ALE/Pong-v5 --run-dir runs/pong
    python ppo_b_atari.py --evaluate runs/pong --video pong.gif

To learn the algorithm, start at `learn` and read down to "Parts". To use it in a project of your
own, copy all above "Plumbing", and loop over `learn`, with `make_env` and `make_games`.

Shapes: T rollout steps, N games, B samples, M actions to choose from, C stacked frames of H x W.
"""

import logging
import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, kl_divergence
from torch.nn.functional import interpolate

CORES = torch.get_num_threads()


@dataclass(frozen=True, kw_only=True)
class Args:
    # The run.
    env_id: str = "ALE/Pong-v5"  # The game. PongNoFrameskip-v4 means just the same here.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For ale_py.AtariVectorEnv.
    sticky_actions: float = 0.0  # Chance that a frame repeats the last action. Often 0.25.
    seed: int = 1  # The same seed and settings give the same run.
    total_timesteps: int | float = 10_000_000  # Steps of four frames, in whole rollouts.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... auto is the GPU if there is one.
    threads: int = CORES  # For torch and the emulators. Default: every core.
    compile: bool | None = None  # Compile the update. Default: if the run repays the wait.
    # Arithmetic of the hidden layers. auto is bfloat16 on CPUs built for it, where it is faster.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    # The paper's settings. A short run, of up to 3 million steps, gets other defaults for some.
    num_envs: int = 16  # Games played side by side. More give a more varied rollout.
    num_steps: int = 128  # Steps of each game in a rollout. More give steadier updates.
    update_epochs: int = 3  # Passes over each rollout. More learn more from it, and drift more.
    num_minibatches: int = 8  # Gradient steps in each pass.
    learning_rate: float | None = None  # Adam's step size. Default: 2.5e-4, short run 5e-4.
    anneal_lr: bool = True  # Lower to zero the step size, and the clip or the entropy bonus.
    gamma: float = 0.99  # Discount: the agent looks about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.95  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    # What keeps the policy near the old one: the paper's equation 15, its 14, or PPO's clip.
    objective: Literal["barrier", "kl-barrier", "clip"] = "barrier"
    barrier_mu: float = 1.0  # The barrier's strength. 0 takes it away.
    barrier_delta: float | None = None  # How far off the wall stands. Default: 0.5, short run 0.2.
    clip_coef: float = 0.1  # For clip: how far from 1 the ratio may go and still gain.
    ent_coef: float = 0.01  # Bonus for a random policy. More keeps exploring for longer.
    vf_coef: float | None = None  # Weight of the critic's loss. Default: 1, short run 4.

    # Additions that many implementations make.
    max_grad_norm: float = 0.5  # Longer gradients are shortened to this.
    norm_adv: bool = True  # Give each rollout's advantages mean 0 and spread 1.
    norm_minibatch: bool = False  # Do that to each minibatch's advantages.
    clip_vloss: bool = False  # Keep the critic near its old values too.
    vf_clip_coef: float = 0.2  # With --clip-vloss: how far a value may move and still gain.

    # Our additions. An agent keeps those that it began with, even if its run is extended.
    motion_gain: float | None = None  # Amplify what moves on the screen. Default: 0, short run 25.
    shrink_to: int | None = None  # The longest side of a frame. Default: 0 for any, short run 60.

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return int(self.total_timesteps) // self.batch_size

    @property
    def compiles(self) -> bool:
        gradient_steps = self.num_iterations * self.update_epochs * self.num_minibatches
        return gradient_steps >= 25_000 if self.compile is None else self.compile

    @property
    def is_short(self) -> bool:
        """With so few steps, the paper's setting learns little."""
        return self.total_timesteps <= 3e6

    @property
    def first_lr(self) -> float:
        return self.learning_rate or (5e-4 if self.is_short else 2.5e-4)

    @property
    def delta(self) -> float:
        """Larger steps need a nearer wall. At 0.5, most actions can never reach it."""
        return self.barrier_delta or (0.2 if self.is_short else 0.5)

    @property
    def value_weight(self) -> float:
        """The network is shared, so the critic's loss also teaches the policy where to look."""
        usual = 4.0 if self.is_short else 1.0
        return usual if self.vf_coef is None else self.vf_coef

    @classmethod
    def paper(cls, env_id: str = env_id, **changes: Any) -> Self:
        """What --paper gives. It inherits no default that affects learning."""
        # The paper's Tables 3 and 4, and its text. A vf_coef of 2 undoes our 0.5.
        own: dict[str, Any] = {"total_timesteps": 10**7, "num_envs": 16, "num_steps": 128}
        own |= {"update_epochs": 3, "num_minibatches": 8, "learning_rate": 2.5e-4}
        own |= {"anneal_lr": True, "gamma": 0.99, "gae_lambda": 0.95, "ent_coef": 0.01}
        own |= {"objective": "barrier", "barrier_mu": 1, "barrier_delta": 0.5, "clip_coef": 0.1}
        own |= {"vf_coef": 2}  # Our value loss has a factor of 0.5, so this is the paper's 1.
        # Where it is silent: ppo2 in openai/baselines, which is PPO's public code.
        own |= {"max_grad_norm": 0.5, "norm_adv": False, "norm_minibatch": True}
        own |= {"clip_vloss": True, "vf_clip_coef": 0.1}
        # Neither has these.
        own |= {"sticky_actions": 0, "precision": "float32", "motion_gain": 0, "shrink_to": 0}
        return cls(env_id=env_id, **own | changes)


def learn(
    agent: "Agent", envs: VectorEnv, args: Args, training: "Training | None" = None
) -> Iterator["Progress"]:
    """Train the agent in place, and yield the progress after each rollout."""
    training = training or Training(agent, args)  # A Run brings its own, which it saves.
    prepare(agent, envs, args, training)
    # The games are seeded by the steps so far, so that a second call meets new ones.
    simulator = Simulator(envs, args, training.steps or agent.experience)

    for iteration in range(training.steps // args.batch_size, args.num_iterations):
        left = 1 - iteration / args.num_iterations if args.anneal_lr else 1.0
        lr = args.first_lr * left
        set_learning_rate(agent, training.optimizer, lr)
        alpha = torch.tensor(left, device=agent.device)  # The paper's schedule, from 1 down to 0.

        # 1. Play for a while.
        rollout = collect(agent, simulator, args.num_steps)
        agent.experience += args.batch_size
        # This barrier is defined by the exact KL, so it needs the whole policy that played.
        old = deepcopy(agent).requires_grad_(False) if args.objective == "kl-barrier" else None

        # 2. Judge each action.
        batch = estimate(rollout, args)

        # 3. Make the better ones likelier.
        for _ in range(args.update_epochs):
            losses = update(agent, old, training, batch, alpha, args)

        # 4. Report the last epoch, and the true scores of whole games.
        losses["slack_min"] = losses["slack_mean"].min()
        unexplained = (batch.target - batch.old_value).var(correction=0)
        losses["explained_variance"] = 1 - unexplained / (batch.target.var(correction=0) + 1e-8)
        check_finite(agent)
        training.steps += args.batch_size
        score, game_over = rollout.score.cpu(), rollout.game_over.cpu()
        yield simulator.report(training.steps, losses, lr, score, game_over)


class Training:
    """What `learn` carries between rollouts. A Run saves its numbers, tensors and state_dicts."""

    def __init__(self, agent: "Agent", args: Args) -> None:
        check_settings(args)
        self.steps = 0
        self.task = ""  # `prepare` describes the environments here.
        self.optimizer = make_optimizer(agent, args)
        self.gradient_step = Compiled(gradient_step) if args.compiles else gradient_step


def make_optimizer(agent: "Agent", args: Args) -> torch.optim.Optimizer:
    """Any torch optimiser will do. `learn` sets each group's step size, times any lr_scale."""
    return torch.optim.Adam(agent.parameters(), eps=1e-5, fused=not args.compiles)


# ---- 1. Collect ----------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """What happened in T steps of N games."""

    obs: Tensor  # (T, N, H, W, C), uint8: a quarter of the memory of float32.
    action: Tensor  # (T, N)
    log_prob: Tensor  # (T, N)
    value: Tensor  # (T, N)
    next_value: Tensor  # (T, N)
    score: Tensor  # (T, N): the points won, unclipped.
    died: Tensor  # (T, N): a life was lost, or the game came to its end.
    game_over: Tensor  # (T, N): the game came to its end, or to the limit on frames.


@torch.no_grad()
@torch.autocast("cpu", enabled=False)  # So the weights are cast to bfloat16 once, not every step.
def collect(agent: "Agent", simulator: "Simulator", num_steps: int) -> Rollout:
    """Play on from where the last rollout stopped. `simulator.info` holds the last step's info."""
    agent.eval()  # If you add dropout, it is on only in the update.
    obs = agent.see(simulator.obs)
    frames = obs.new_empty(num_steps, *obs.shape)
    steps = []
    policy, value = agent(obs)
    for t in range(num_steps):
        frames[t] = obs
        action = policy.sample()
        score, died, game_over, truncated = simulator.step(action.cpu().numpy())
        obs = agent.see(simulator.obs)
        new_policy, new_value = agent(obs)
        next_value = new_value.clone()
        if truncated.any():  # There, obs is the next game's, and the true last frames are in info.
            _, next_value[truncated] = agent(agent.see(simulator.info["final_obs"][truncated]))
        outcome = (torch.as_tensor(x, device=agent.device) for x in (score, died, game_over))
        steps.append((action, policy.log_prob(action), value, next_value, *outcome))
        policy, value = new_policy, new_value
    return Rollout(frames, *map(torch.stack, zip(*steps, strict=True)))


# ---- 2. Estimate the advantages ------------------------------------------------------------------


class Batch(NamedTuple):
    """Samples to learn from."""

    obs: Tensor  # (B, H, W, C)
    action: Tensor  # (B,)
    old_log_prob: Tensor  # (B,): how likely the policy that played found each action.
    old_value: Tensor  # (B,)
    adv: Tensor  # (B,): the advantage, or how much better than expected the action turned out.
    target: Tensor  # (B,): the return that the critic should have predicted.


def estimate(rollout: Rollout, args: Args) -> Batch:
    """Judge each action of the rollout with the critic."""
    obs, action, log_prob, value, next_value, score, died, game_over = rollout
    # Rewards of -1, 0 and 1 let one step size suit all games. A lost life counts as an ending, so
    # that the agent feels it at once, although the game plays on.
    reward, ended = score.sign(), died | game_over
    adv = gae(reward, value, next_value, died, ended, args.gamma, args.gae_lambda)
    target = value + adv  # The return: what the critic expected, plus the advantage.
    if args.norm_adv:
        adv = (adv - adv.mean()) / (adv.std(correction=0) + 1e-8)
    columns = obs, action, log_prob, value, adv, target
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
    """
    # Two masks, because a time limit ends the episode but leaves its last state worth V(s').
    error = reward + gamma * ~terminated * next_value - value
    adv = list(error)  # Lists index faster than tensors.
    carry = list(gamma * lam * ~ended)
    for t in reversed(range(len(adv) - 1)):
        adv[t] = adv[t] + carry[t] * adv[t + 1]
    return torch.stack(adv)


# ---- 3. Update -----------------------------------------------------------------------------------


def update(
    agent: "Agent", old: Any, training: Training, batch: Batch, alpha: Tensor, args: Args
) -> dict[str, Tensor]:
    """One pass over the batch, in shuffled minibatches. Gives all their numbers to log."""
    agent.train()
    reports = []
    order = torch.randperm(len(batch.obs), device=agent.device)
    for rows in order.tensor_split(args.num_minibatches):
        minibatch = Batch(*(column.index_select(0, rows) for column in batch))
        reports.append(
            training.gradient_step(agent, old, training.optimizer, minibatch, alpha, args)
        )
    agent.eval()
    return {name: torch.hstack([report[name] for report in reports]) for name in reports[0]}


def gradient_step(
    agent: "Agent", old: Any, optimizer: Any, batch: Batch, alpha: Tensor, args: Args
) -> dict[str, Tensor]:
    """Learn from a minibatch. It compiles only with zero_grad ahead of the loss."""
    optimizer.zero_grad()
    loss, numbers = compute_loss(agent, old, batch, alpha, args)
    numbers = {name: x.detach() for name, x in numbers.items()}
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    return numbers


def compute_loss(
    agent: "Agent", old: Any, batch: Batch, alpha: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """loss = -J + vf_coef * value loss - ent_coef * entropy. It also returns numbers to log.

    alpha falls from 1 to 0 over the run. As in the paper, it shrinks the clips, or else the bonus.
    """
    policy, value = agent(batch.obs)
    log_prob = policy.log_prob(batch.action)  # (B,)
    ratio = probability_ratio(log_prob, batch.old_log_prob)
    # How far the policy has moved, which the barrier bounds. With the clip, it is only logged.
    if args.objective == "kl-barrier":  # Equation 14: KL(pi || pi_old), the reverse of PPO's order.
        old_policy, _ = old(batch.obs)
        moved = kl_divergence(policy, old_policy)
    else:  # Equation 15.
        moved = root_distance(log_prob, batch.old_log_prob)
    entropy = policy.entropy().mean()
    eps = alpha * args.clip_coef
    adv = batch.adv
    if args.norm_minibatch:
        adv = (adv - adv.mean()) / (adv.std(correction=0) + 1e-8)
    if args.objective == "clip":
        objective = clipped_objective(ratio, adv, eps)
        bonus = args.ent_coef * entropy
    else:
        objective = barrier_objective(ratio, adv, moved, args.barrier_mu, args.delta)
        bonus = alpha * args.ent_coef * entropy
    if args.clip_vloss:
        reach = alpha * args.vf_clip_coef
        value_loss = clipped_squared_error(value, batch.old_value, batch.target, reach)
    else:
        value_loss = squared_error(value, batch.target)
    policy_loss = -objective.mean()
    kl = ratio - 1 - (log_prob - batch.old_log_prob)  # Its mean is KL(pi_old || pi).
    return policy_loss + args.value_weight * value_loss - bonus, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl": kl,
        "approx_kl": kl,
        "clipfrac": (ratio - 1).abs() > eps,
        "slack_mean": args.delta - moved,  # The room that is left before the wall.
        "outside_barrier": moved >= args.delta,
    }


def probability_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """r = pi(a|s) / pi_old(a|s), capped far out, where it would overflow into NaN gradients."""
    return (log_prob - old_log_prob).clamp(max=20).exp()


def root_distance(log_p: Tensor, log_q: Tensor) -> Tensor:
    """(sqrt(p) - sqrt(q))^2, where sqrt(p) = exp(ln p / 2), for two probabilities or densities."""
    return (safe_exp(log_p / 2) - safe_exp(log_q / 2)).square()


def safe_exp(x: Tensor) -> Tensor:
    """exp(x), continued along its tangent beyond +-10, so that its gradient stays of use."""
    inner = x.clamp(-10, 10)
    return inner.exp() * (1 + (x - inner))


def barrier_objective(
    ratio: Tensor, adv: Tensor, distance: Tensor, mu: float, delta: float
) -> Tensor:
    """J = r * adv + mu * ln(delta - distance), for each sample (equations 14 and 15).

    A gradient step can jump the wall, where the logarithm is NaN. So close to the wall, and past
    it, the logarithm goes on along its tangent, which keeps pushing back where a clamp would not.
    """
    slack = delta - distance
    edge = delta / 100
    tangent = math.log(edge) + (slack - edge) / edge
    # The clamp keeps the gradient of the unused branch finite.
    barrier = torch.where(slack > edge, slack.clamp(min=edge).log(), tangent)
    return ratio * adv + mu * barrier


def clipped_objective(ratio: Tensor, adv: Tensor, eps: Any) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    A big move for the better earns nothing more, while a big move for the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    """loss = 0.5 * mean((R - V)^2), where R is the target."""
    return 0.5 * (target - value).square().mean()


def clipped_squared_error(value: Tensor, old_value: Tensor, target: Tensor, c: Any) -> Tensor:
    """loss = 0.5 * mean(max((R - V)^2, (R - V_c)^2)), where V_c = V_old + clip(V - V_old, -c, c)"""
    clipped = old_value + (value - old_value).clamp(-c, c)
    return 0.5 * torch.maximum((target - value).square(), (target - clipped).square()).mean()


# ---- The agent -----------------------------------------------------------------------------------


class Agent(nn.Module):
    """The Nature CNN (Mnih et al., 2015), with one head for the policy and one for the value."""

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__()
        self.space = env.observation_space  # Of frames (C, H, W).
        channels, *size = self.space.shape
        if args.motion_gain is None:
            args = replace(args, motion_gain=25.0 if args.is_short else 0.0)
        if args.shrink_to is None:  # It halves the arithmetic. A size that the user chose stays.
            args = replace(args, shrink_to=60 if args.is_short and size == [84, 84] else 0)
        self.args = args
        self.size = tuple(min(x, args.shrink_to or x) for x in size)
        self.experience = 0  # Steps that it has learned from in this process.
        self.trunk = nn.Sequential(
            nn.Conv2d(channels, 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        features = self.trunk(torch.zeros(1, channels, *self.size)).numel()
        self.trunk.extend([nn.Linear(features, 512), nn.ReLU()])
        self.actor, self.critic = nn.Linear(512, int(env.action_space.n)), nn.Linear(512, 1)
        # Orthogonal weights keep a signal's size. The tiny actor starts with all actions alike.
        gains: dict[nn.Module, float] = {self.actor: 0.01, self.critic: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                nn.init.zeros_(layer.get_parameter("bias"))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, frames: Tensor) -> tuple[Distribution, Tensor]:
        """The policy and the value at uint8 frames (B, H, W, C)."""
        # Torch indexes channels first, but convolves fastest when they lie last in memory.
        x = frames.permute(0, 3, 1, 2) / 255  # (B, C, H, W)
        if self.args.motion_gain:  # A ball is 2 pixels of 7000, but differs from the stack's mean.
            x = x + self.args.motion_gain * (x - x.mean(1, keepdim=True))
        short = in_bfloat16(self.args.precision, x)
        with torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, enabled=short):
            hidden = self.trunk(x).float()  # (B, 512)
        return self.policy(hidden), self.critic(hidden).squeeze(-1)

    def policy(self, hidden: Tensor) -> Distribution:
        """pi(a|s), from the trunk's features. Nothing else knows it is a Categorical."""
        return Categorical(logits=self.actor(hidden), validate_args=False)

    def see(self, obs: np.ndarray | Tensor) -> Tensor:
        """From the emulator's frames (N, C, H, W) to the network's (N, H, W, C), still uint8."""
        frames = torch.as_tensor(obs)
        if frames.shape[2:] != self.size:
            frames = interpolate(frames, self.size, mode="bilinear", antialias=True)
        return torch.stack(frames.unbind(1), -1).to(self.device)

    @torch.no_grad()
    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> int:
        """From one stack of frames to an action for env.step: the likeliest, unless `sample`."""
        if self.training:
            self.eval()
        policy, _ = self(self.see(checked_frames(self.space, obs)[None]))
        return int(policy.sample() if sample else policy.mode)

    def reset(self) -> None:
        """Call this as an episode begins. An agent with a memory would clear it here."""


# ---- Parts: the algorithm ends here, and stands on these -----------------------------------------


class Progress(NamedTuple):
    """What `learn` yields."""

    steps: int  # Environment steps so far.
    returns: list[float]  # The raw returns of the episodes that ended since the last yield...
    lengths: list[int]  # ...their steps...
    info: dict[str, list[float]]  # ...and the numbers in their last infos, by key.
    losses: dict[str, float]  # The losses, and other measures of the update.
    learning_rate: float
    reward: Tensor  # (T, N): the raw rewards since the last yield...
    ended: Tensor  # (T, N): ...and where those episodes ended.


def set_learning_rate(agent: Agent, optimizer: torch.optim.Optimizer, lr: float) -> None:
    missed = {weight for weight in agent.parameters() if weight.requires_grad}
    for group in optimizer.param_groups:
        # As a tensor, it changes without a recompile.
        group["lr"] = torch.tensor(float(lr * group.get("lr_scale", 1)))
        missed -= set(group["params"])
    require(not missed, "the optimiser lacks some weights. Freeze them, or call learn anew.")


class Compiled:
    """A gradient step as torch compiles it. If that fails, it says so, and runs it as it is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        print("The first update waits for the compiler. Later launches reuse its work.", flush=True)
        torch.compiler.reset()  # Graphs of earlier runs in this process count towards a limit.
        logging.getLogger("torch._dynamo").setLevel(logging.ERROR)  # One line of ours says enough.
        settings = {"trace_autograd_ops": True, "fail_on_recompile_limit_hit": True}
        self.plain = function
        self.fast = torch._dynamo.config.patch(settings)(torch.compile(function, backend=inductor))
        self.calls = 0

    def __call__(self, agent: Agent, *rest: Any) -> Any:
        self.calls += 1
        if self.fast and self.calls > 1:  # Torch's first search for a KL formula cannot compile.
            try:
                result = self.fast(agent, *rest)
                require(any(x.grad is not None for x in agent.parameters()), "it lost the gradient")
                return result
            except Exception as error:
                cause = repr(getattr(error, "inner_exception", error))[:160]
                if "RecompileLimit" in cause:
                    cause = "it reads a value that keeps changing. Make that a tensor."
                print(f"Cannot compile, so running uncompiled and slower: {cause}")
                self.fast = None
        return self.plain(agent, *rest)  # A real bug comes up again here, with its own traceback.


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Torch's usual compiler. A compiled `backward` would skip a loss from an earlier graph."""
    for output in graph.graph.output_node().all_input_nodes:
        unfinished = getattr(output.meta.get("example_value"), "grad_fn", None)
        require(not unfinished, "a line such as print or zero_grad parts a loss from its backward")
    options = {"cpp.use_decompose_tanh": True, "size_asserts": False}  # Each saves some time.
    return torch._inductor.compile(graph, inputs, options)


CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def in_bfloat16(precision: str, x: Tensor) -> bool:
    return precision == "bfloat16" or (precision == "auto" and x.is_cpu and CPU_HAS_BFLOAT16)


class Simulator:
    """Steps the games. `obs` (N, C, H, W) holds what to act on next."""

    def __init__(self, envs: VectorEnv, args: Args, steps: int) -> None:
        self.envs, n = envs, envs.num_envs
        ours = n == args.num_envs and hasattr(envs.unwrapped, "task")
        require(ours, "learn takes its games from make_games(args, args.num_envs).")
        # With seed + i for game i, runs 1 and 2 would share most of their seeds.
        seeds: Any = np.random.default_rng([args.seed, steps]).integers(2**30, size=1 + n)[1:]
        self.obs, self.info = envs.reset(seed=seeds)
        self.score, self.length = np.zeros(n), np.zeros(n, int)  # Of the games that are running.
        self.finished: tuple[list[float], list[int], dict[str, list[float]]] = [], [], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, ...]:
        """Gives (score, died, game_over, truncated), each with N rows."""
        lives = self.info["lives"]
        self.obs, score, terminated, truncated, self.info = self.envs.step(action)
        game_over = terminated | truncated
        # After a game over, info already counts the lives of the next game.
        died = terminated | ((self.info["lives"] < lives) & ~game_over)
        self.score += score
        self.length += 1
        returns, lengths, _ = self.finished
        returns += self.score[game_over].tolist()
        lengths += self.length[game_over].tolist()
        self.score[game_over] = self.length[game_over] = 0
        return score, died, game_over, truncated

    def report(self, steps: int, losses: dict, lr: float, *outcome: Tensor) -> Progress:
        """The progress, with the episodes that have ended since the last call."""
        finished, self.finished = self.finished, ([], [], {})
        means = {name: torch.as_tensor(x).float().mean().item() for name, x in losses.items()}
        return Progress(steps, *finished, means, lr, *outcome)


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
    floors = {"frameskip": 1, "stack_num": 1, "img_height": 36, "img_width": 36, "noop_max": 0}
    floors |= {"max_num_frames_per_episode": 1, "thread_affinity_offset": -1}
    switches = {"maxpool": (True, False), "use_fire_reset": (True, False), "grayscale": (True,)}
    switches |= {"full_action_space": (True, False)}
    for key, x in args.env_kwargs.items():
        known = ", ".join([*floors, *switches])
        require(key in floors or key in switches, f"--env-kwargs takes {known}, and not {key}.")
        if key in switches:
            fits = isinstance(x, bool) and x in switches[key]
            require(fits, f"--env-kwargs {key} must be one of {switches[key]}.")
        else:
            fits = isinstance(x, int) and floors[key] <= x < 2**31
            require(fits, f"--env-kwargs {key} must be {floors[key]} or more.")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    games: Any = ale_py.AtariVectorEnv(
        spec.kwargs["game"],
        num_envs,
        num_threads=min(args.threads, num_envs),
        repeat_action_probability=args.sticky_actions,
        # The default mode spends a step on each restart, from which nothing can be learned.
        autoreset_mode=AutoresetMode.SAME_STEP,
        # These would hide the true score, or where a game ends. We do their work ourselves.
        reward_clipping=False,
        episodic_life=False,
        life_loss_info=False,
        continuous=False,
        batch_size=0,
        **args.env_kwargs | options,
    )
    games.task = describe_games(args)  # `learn` takes no others, as it would go wrong in silence.
    return games


def describe_games(args: Args) -> str:
    return f"{args.env_id} {args.sticky_actions} {sorted(args.env_kwargs.items())}"


def make_env(args: Args, render: bool = False) -> gym.Env:
    """A single game, to build an agent for, or to watch it play."""
    return Game(args, render)


class Game(gym.Env):
    """One game, prepared just as in training, that can also show its screen."""

    def __init__(self, args: Args, render: bool) -> None:
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self.copies = [make_games(args, 1)]
        self.observation_space = self.copies[0].single_observation_space
        self.action_space = self.copies[0].single_action_space
        if render:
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


def checked_frames(space: gym.Space, obs: Any) -> np.ndarray:
    frames = np.asarray(obs)
    require(frames.shape == space.shape, f"frames have shape {space.shape}, not {frames.shape}.")
    whole = frames.dtype == np.uint8 or np.isin(frames, np.arange(256)).all()
    require(whole, "frames must be whole numbers from 0 to 255. Do not scale them.")
    return frames.astype(np.uint8)


class RunError(ValueError):
    """A problem that the user can put right. The command line shows it without a traceback."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


# The settings that an agent is built by, and keeps.
AGENT_SETTINGS = {"motion_gain", "shrink_to"}


def prepare(agent: Agent, envs: Any, args: Args, training: Training) -> None:
    """Refuse what `learn` cannot work with, and point out what the user will not have meant."""
    check_settings(args)
    built_with = {name: getattr(agent.args, name) for name in AGENT_SETTINGS | {"precision"}}
    for name, value in built_with.items():
        kept = getattr(args, name) in (value, getattr(Args, name))
        require(kept, f"the agent was built with another {name}. Give the same, or leave it out.")
    agent.args = replace(args, **built_with)  # So that an edit may read any setting there.
    check_memory(args, math.prod(agent.space.shape))
    torch.set_num_threads(args.threads)
    training.task = getattr(envs.unwrapped, "task", "")
    point_out_idle(args, "barrier_mu", args.objective == "clip")
    point_out_idle(args, "barrier_delta", args.objective == "clip")
    point_out_idle(args, "clip_coef", args.objective != "clip")
    point_out_idle(args, "vf_clip_coef", not args.clip_vloss)


def point_out_idle(args: Args, name: str, is_idle: Any) -> None:
    if is_idle and getattr(args, name) != getattr(Args, name):
        print(f"--{name.replace('_', '-')} does nothing with these settings. See --help.")


def check_settings(args: Args) -> None:
    """Refuse settings that cannot work."""
    check_range(args, "num_steps update_epochs num_minibatches", 1, 10**9, whole=True)
    check_range(args, "threads num_envs", 1, 8192, whole=True)
    check_range(args, "shrink_to", 36 if args.shrink_to else 0, 10**9, whole=True)
    check_range(args, "seed", 0, 2**64, whole=True)
    check_range(args, "total_timesteps", 1, 1e15)
    check_range(args, "gamma gae_lambda sticky_actions", 0, 1)
    check_range(args, "ent_coef vf_coef barrier_mu motion_gain", 0, 1e30)
    check_range(args, "learning_rate max_grad_norm", 1e-30, 1e30)
    check_range(args, "clip_coef vf_clip_coef barrier_delta", 1e-30, 1e30)
    check_choices(args, objective=("barrier", "kl-barrier", "clip"))
    check_choices(args, precision=("auto", "float32", "bfloat16"))
    rollout = f"a rollout of {args.batch_size} steps (--num-envs x --num-steps)"
    require(args.num_iterations, f"--total-timesteps {args.total_timesteps} must cover {rollout}.")
    require(args.num_minibatches <= args.batch_size, f"--num-minibatches must fit {rollout}.")


def check_range(args: Args, names: str, least: float, most: float, whole: bool = False) -> None:
    wanted = f"{'a whole number' if whole else 'a number'} from {least:g} to {most:g}"
    for name in names.split():
        value = getattr(args, name)
        is_number = isinstance(value, Integral if whole else Real)
        fits = is_number and least <= value <= most
        left_out = value is None and getattr(Args, name) is None
        require(fits or left_out, f"--{name.replace('_', '-')} must be {wanted}, not {value!r}.")


def check_choices(args: Args, **choices: tuple[Any, ...]) -> None:
    """Also of each switch, for which text such as "no" would count as true."""
    switches = {name: (True, False) for name, x in vars(Args).items() if isinstance(x, bool)}
    for name, allowed in (switches | choices | {"compile": (True, False, None)}).items():
        value = getattr(args, name)
        flag = "--" + name.replace("_", "-")
        require(value in allowed, f"{flag} must be one of {allowed}, not {value!r}.")


def check_memory(args: Args, features: int) -> None:
    """A rollout holds a byte for each value of its frames, and a minibatch takes about 30."""
    frames = float(args.batch_size) * (features + 100)
    require_memory(frames * (1 + 30 / args.num_minibatches), "--num-envs or --num-steps")


def require_memory(size: float, flags: str) -> None:
    try:
        np.empty(int(size), np.uint8)  # Memory that is never written costs nothing.
    except (MemoryError, ValueError):
        raise RunError(f"memory has no room for {size / 1e9:,.1f} GB. Lower {flags}.") from None


def check_finite(*modules: nn.Module) -> None:
    for module in modules:
        finite = all(x.isfinite().all() for x in (*module.parameters(), *module.buffers()))
        require(finite, "the loss became NaN or infinite. Try a lower --learning-rate.")


# ---- Plumbing: run folders, checkpoints, evaluation and the command line -------------------------
# Nothing above needs any of this, so its imports stand here.
# ruff: noqa: E402

import ast
import errno
import hashlib
import io
import json
import os
import random
import re
import shlex
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from typing import Annotated

import filelock
import tyro
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT, FORMAT = "ppo_b_atari", 4  # A checkpoint says who wrote it, and in which layout.
FILE = Path(globals().get("__file__", os.devnull))  # A notebook has no file.
TEXT = FILE.read_text("utf-8").encode()
SOURCE = hashlib.sha256(TEXT).hexdigest()[:12]  # Reports tell edited copies apart by this.
FREE_SETTINGS = {"run_dir", "total_timesteps", "device", "threads", "compile"}
NEW_RUN: dict[str, Any] = {"counters": (0, 0.0, 0.0), "state": {}, "numbers": {}}
NEW_RUN |= {"sources": [], "ending": []}
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
OLDER_SETTINGS: dict[str, Any] = {"motion_gain": 0.0, "shrink_to": 0, "norm_minibatch": False}


def train(args: Args, checkpoint: dict[str, Any] = NEW_RUN) -> tuple[Agent, dict[str, Any]]:
    """Train an agent. Returns it, and the results that the run's result.json holds."""
    agent = agent_to_train(args, checkpoint)
    envs = make_games(args, args.num_envs)
    with closing(envs), Run(agent, args, checkpoint) as run:
        for progress in learn(agent, envs, args, run.training):
            run.log(progress)
        return agent, run.save()


def agent_to_train(args: Args, checkpoint: dict[str, Any]) -> Agent:
    """Seed the run, and put its agent on its device."""
    check_settings(args)
    check_memory(args, features=0)
    steps = checkpoint["counters"][0]
    require(steps <= args.total_timesteps, f"the run has {steps} steps. Raise --total-timesteps.")
    torch.set_num_threads(args.threads)
    seed_everything(int(np.random.default_rng([args.seed, steps]).integers(2**31)))
    return make_agent(args, checkpoint).to(best_device() if args.device == "auto" else args.device)


def best_device() -> str:
    """The GPU, if there is one and this torch has kernels for it."""
    try:
        return "cuda" if torch.cuda.is_available() and torch.ones(1).cuda().add(1).item() else "cpu"
    except RuntimeError:
        return "cpu"


def seed_everything(seed: int) -> None:
    """Torch's generator is for the agent. The other two are for environments that rely on them."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def make_agent(args: Args, checkpoint: dict[str, Any]) -> Agent:
    """A new agent, or the checkpoint's, which must act as it did when it was saved."""
    with closing(make_env(args)) as env:
        agent = Agent(env, args).eval()
    try:
        agent.load_state_dict(checkpoint["state"].get("agent", agent.state_dict()))
    except RuntimeError as error:
        raise RunError(misfit("the networks do not fit this script or task", checkpoint)) from error
    if "probes" in checkpoint and not any(acts_as_before(x, checkpoint) for x in twins(agent)):
        fault = "the agent does not act as it did: a space or the script has changed"
        saved = checkpoint["settings"]
        harmless = {"max_episode_steps": None, "render_mode": None}
        same_options = args.env_kwargs | harmless == saved["env_kwargs"] | harmless
        require(args.env_id != saved["env_id"] or not same_options, misfit(fault, checkpoint))
        print(f"Warning: {fault}.", file=sys.stderr)  # The user has asked for another task.
    return agent


def twins(agent: Agent) -> Iterator[Agent]:
    """The agent, and then its copy in each precision, as another machine may have played it."""
    yield agent
    for precision in "float32", "bfloat16":
        args = replace(agent.args, precision=precision)
        yield make_agent(args, NEW_RUN | {"state": {"agent": agent.state_dict()}})


def misfit(fault: str, checkpoint: dict[str, Any]) -> str:
    source = checkpoint["sources"][-1] if checkpoint["sources"] else "*"
    return f"{fault}. If an edited copy trained it, use script-{source}.py in the run's folder."


def take_probes(agent: Agent) -> tuple[list[Tensor], Tensor]:
    """Some frames, and the agent's actions at them, by which to tell later that it is the same."""
    space = deepcopy(agent.space)
    drawn = [torch.tensor(space.sample()) for _ in range(16)]
    return drawn, probe(agent, drawn)


def probe(agent: Agent, observations: list[Any]) -> Tensor:
    return torch.tensor([[agent.act(obs)] for obs in observations]).double()


def acts_as_before(agent: Agent, checkpoint: dict[str, Any]) -> bool:
    observations, then = checkpoint["probes"]
    with suppress(ValueError, RuntimeError):  # Failing at them is acting otherwise too.
        same = probe(agent, observations) == then
        return int(same.all(1).sum()) >= len(then) - 1  # Another CPU's rounding may tip one choice.
    return False


class Run(ExitStack):
    """A run's folder, with its curves, checkpoint and result. `train` shows how to use it."""

    def __init__(self, agent: Agent, args: Args, checkpoint: dict = NEW_RUN) -> None:
        super().__init__()
        self.agent, self.args = agent, args
        self.training = Training(agent, args)
        self.settings = settings_to_save(agent, args)
        self.scoreboard = Scoreboard()
        restore(self.parts, checkpoint)
        for name, number in checkpoint["numbers"].items():
            setattr(self.training, name, number)
        self.steps, self.seconds, self.sps = checkpoint["counters"]
        self.training.steps = self.steps
        self.last_step = args.num_iterations * args.batch_size
        self.sources = checkpoint["sources"]  # Each text that has trained the run.
        self.ending = checkpoint["ending"]  # The latest episodes, as (steps, total, count).

        self.folder = self.claim_folder(checkpoint)
        write_atomically(self.folder / f"script-{SOURCE}.py", TEXT)
        if self.steps:  # TensorBoard orders its files by the second in which they began.
            time.sleep(1 - time.time() % 1)
        # purge_step hides any curves that were logged after the checkpoint.
        self.writer = SummaryWriter(self.folder, purge_step=self.steps + 1, flush_secs=1)
        self.callback(self.writer.close)
        print(f"Saving to {self.folder}", flush=True)
        pause = 0.1 if sys.stderr.isatty() else 30  # A log file gets a line only now and then.
        bar = tqdm(total=self.last_step, initial=self.steps, mininterval=pause, delay=pause)
        self.bar = self.enter_context(bar)
        self.started = time.perf_counter() - self.seconds
        self.next_save = 0.0
        self.warm: tuple[int, float] | None = None  # The steps and seconds after the first update.

    @property
    def parts(self) -> dict[str, Any]:
        own = {name: x for name, x in vars(self.training).items() if hasattr(x, "state_dict")}
        return own | {"agent": self.agent, "scoreboard": self.scoreboard}

    def claim_folder(self, checkpoint: dict[str, Any]) -> Path:
        """Lock the run's folder, which must hold no training, or this very checkpoint."""
        task = re.sub(r"\W", "-", self.args.env_id)
        name = f"{task}_{SCRIPT}_{self.args.seed}_{time.strftime('%Y%m%d-%H%M%S')}"
        folder = Path(self.args.run_dir or f"runs/{name}_{os.urandom(2).hex()}").expanduser()
        try:
            self.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise RunError(f"{folder} is in use by a live run. Stop it, or pick another.") from None
        if (folder / "checkpoint.pt").exists():
            same = read_checkpoint(folder)["counters"] == checkpoint["counters"]
            free = same and checkpoint is not NEW_RUN
        else:  # Logs beside a copy of a script are those of a run that never got going.
            foreign = any(folder.glob("events.out.*")) and not any(folder.glob("script-*.py"))
            free = not foreign and not (folder / "result.json").exists()
        require(free, f"{folder} already holds a run. --resume it, or pick another --run-dir.")
        return folder

    def log(self, progress: Progress) -> None:
        """Write the curves. Saving about once a second leaves nothing to do on Ctrl-C."""
        require(progress.steps == self.training.steps, "give run.training to learn.")
        if not self.next_save:
            self.record_settings()
        log_episodes(self.writer, "charts", progress, self.steps)
        self.scoreboard.add(progress.returns)
        if progress.returns:
            self.ending = [x for x in self.ending if x[0] > 0.9 * progress.steps]
            self.ending.append((int(progress.steps), sum(progress.returns), len(progress.returns)))
        self.bar.set_postfix(reward_100=self.scoreboard.summary()["reward_100"], refresh=False)
        self.bar.update(progress.steps - self.steps)
        now = time.perf_counter()
        self.steps, self.seconds = int(progress.steps), now - self.started
        steps, seconds = self.warm or (0, 0.0)  # The speed leaves out the wait for the compiler.
        self.sps = (self.steps - steps) / (self.seconds - seconds)
        if progress.losses and not self.warm:
            self.warm = self.steps, self.seconds
        curves = {"charts/SPS": self.sps, "charts/learning_rate": progress.learning_rate}
        curves |= {f"losses/{name}": x for name, x in progress.losses.items()}
        curves |= {f"info/{name}": np.mean(x) for name, x in progress.info.items()}
        for tag, value in curves.items():
            self.writer.add_scalar(tag, value, self.steps)
        if now > self.next_save:
            self.save()
            self.next_save = now + max(1, 20 * (time.perf_counter() - now))  # 5% of the time.

    def record_settings(self) -> None:
        same = self.training.task == describe_games(self.args)
        require(same, "the games were made from other settings than the Run's. Give both the same.")
        self.writer.add_text("settings", f"    {self.settings}", self.steps)  # Not as Markdown.
        self.sources = [x for x in self.sources if x != SOURCE] + [SOURCE]

    def save(self) -> dict[str, Any]:
        """Write the checkpoint and the result, and return the result."""
        plain = {k: x for k, x in vars(self.training).items() if isinstance(x, Real | Tensor)}
        checkpoint = {
            "script": SCRIPT,
            "format": FORMAT,
            "settings": self.settings,
            "counters": (self.steps, self.seconds, self.sps),
            "state": {name: part.state_dict() for name, part in self.parts.items()},
            "numbers": tree_map_only(np.generic, np.generic.item, plain),
            "optimizer": type(self.training.optimizer).__name__,
            "sources": self.sources,
            "ending": self.ending,
        }
        with suppress(OverflowError, RunError):  # Some spaces have bounds too wide to draw from.
            checkpoint["probes"] = take_probes(self.agent)
        names = {"torch", "numpy", "gymnasium", "mujoco", "ale_py", "minigrid"} & sys.modules.keys()
        result = self.scoreboard.summary() | {
            "reward_last_tenth": last_tenth(self.ending, self.steps, self.args.num_envs),
            "last_episode_step": self.ending[-1][0] if self.ending else None,
            "script": SCRIPT,
            "file": FILE.name,
            "source": "+".join(self.sources) or None,
            "run_dir": str(self.folder),
            "steps": self.steps,
            "finished": bool(self.steps >= self.last_step),
            "seconds": self.seconds,
            "sps": self.sps,
            "settings": self.settings,
            "versions": {name: str(sys.modules[name].__version__) for name in sorted(names)},
        }
        self.writer.flush()
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(self.folder / "checkpoint.pt", buffer.getvalue())
        write_atomically(self.folder / "result.json", json.dumps(result, indent=2).encode())
        return result


def settings_to_save(agent: Agent, args: Args) -> dict[str, Any]:
    settings = vars(args) | {name: getattr(agent.args, name) for name in AGENT_SETTINGS}
    settings = tree_map_only(np.generic, np.generic.item, settings | {"run_dir": None})
    leaves = tree_leaves(settings, is_leaf=lambda x: type(x) not in (dict, list, tuple))
    plain = all(x is None or type(x) in (bool, int, float, str) for x in leaves)
    require(plain, "a checkpoint cannot hold these env_kwargs. Use numbers, text and lists.")
    return settings


def restore(parts: dict[str, Any], checkpoint: dict[str, Any]) -> None:
    """Give each part of a run its saved state."""
    optimizer = parts["optimizer"]
    kind = checkpoint.get("optimizer", type(optimizer).__name__)
    require(kind == type(optimizer).__name__, misfit(f"the run's optimiser is {kind}", checkpoint))
    groups = list(optimizer.param_groups)  # Loading puts the saved ones in their place.
    try:
        for name, state in checkpoint["state"].items():
            if name.endswith("adam"):
                split_adam(name, parts["agent"], optimizer, checkpoint["state"])
            else:
                parts[name].load_state_dict(state)
    except (KeyError, ValueError, RuntimeError) as error:
        raise RunError(misfit(f"the run's {name} does not fit this script", checkpoint)) from error
    # These two follow --compile and the budget, which may change in a run.
    for group, fresh in zip(optimizer.param_groups, groups, strict=True):
        group.update({key: fresh[key] for key in ("fused", "lr_scale") if key in fresh})


def split_adam(name: str, agent: Agent, optimizer: Any, state: dict[str, Any]) -> None:
    """Formats 1 to 3 hold each of Adam's two means as one vector, in the order of the weights."""
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    for old, new in ("m", "exp_avg"), ("v", "exp_avg_sq"):
        parts = state[name][old].split([weight.numel() for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            optimizer.state[weight][new] = part.view_as(weight).to(weight, copy=True)
            optimizer.state[weight]["step"] = state[name]["count"].to(weight)


def log_episodes(writer: SummaryWriter, group: str, progress: Progress, start: int) -> None:
    """TensorBoard shows one point a step, so each episode goes to the step at which it ended."""
    ended = progress.ended.numpy()
    times, copies = ended.nonzero()
    if ended.shape[1] > 64:  # So many points would be slow to write, so each time step gets one.
        copies = ended.shape[1] - 1
    place = times * ended.shape[1] + copies + 1
    steps = start + np.ceil(place * (progress.steps - start) / ended.size).astype(int)
    steps, point, counts = np.unique(steps, return_inverse=True, return_counts=True)
    for tag, values in ("return", progress.returns), ("length", progress.lengths):
        for step, mean in zip(steps, np.bincount(point, values) / counts, strict=True):
            writer.add_scalar(f"{group}/episodic_{tag}", mean, step)


class Scoreboard(nn.Module):
    """The returns of the episodes so far. It is a module so that checkpoints hold them."""

    def __init__(self) -> None:
        super().__init__()
        self.last_100 = nn.Buffer(torch.zeros(100, dtype=torch.float64))
        self.total = nn.Buffer(torch.tensor(0, dtype=torch.float64))
        self.episodes = nn.Buffer(torch.tensor(0))

    def add(self, returns: list[float]) -> None:
        places = (int(self.episodes) + np.arange(len(returns))) % 100
        self.last_100.numpy()[places] = returns
        self.total.add_(sum(returns))
        self.episodes.add_(len(returns))

    def summary(self) -> dict[str, Any]:
        count = int(self.episodes)
        return {
            "reward_100": float(self.last_100[:count].mean()) if count else None,
            "reward_all": float(self.total) / count if count else None,
            "episodes": count,
        }


def last_tenth(ending: list[tuple[int, float, int]], steps: int, num_envs: int) -> float | None:
    """The mean return in a run's last tenth. Failing that, of a recent episode of every copy."""
    episodes = [x for x in ending if x[0] > 0.9 * steps]
    if not episodes and sum(x[2] for x in ending) >= num_envs and ending[-1][0] > 2 / 3 * steps:
        episodes = ending
    return sum(x[1] for x in episodes) / sum(x[2] for x in episodes) if episodes else None


def write_atomically(path: Path, data: bytes) -> None:
    """Whenever the process or the machine dies, the file is either all old or all new."""
    draft = path.with_suffix(".tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for _ in range(100):  # Windows refuses while another process is reading the file.
            with suppress(PermissionError):
                return os.replace(draft, path)
            time.sleep(0.05)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    path = Path(run_dir, "checkpoint.pt").expanduser()
    # torch.load does not look at the checksums.
    whole = zipfile.is_zipfile(path) and not zipfile.ZipFile(path).testzip()
    require(whole, f"{path} is missing or damaged. Give the folder of a run.")
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    script = checkpoint.get("script", "another program")
    require(script == SCRIPT, f"{path} was written by {script}. Open it with that.")
    require(checkpoint["format"] <= FORMAT, f"{path} needs a newer {SCRIPT}.py.")
    checkpoint = NEW_RUN | {"optimizer": "Adam"} | checkpoint
    return checkpoint | {"settings": OLDER_SETTINGS | checkpoint["settings"]}


def reopen(run_dir: str | Path, changes: dict[str, Any], fixed: set[str]) -> tuple[Args, dict]:
    """A run's settings, with changes that must spare those in `fixed`, and its checkpoint."""
    checkpoint = read_checkpoint(run_dir)
    saved = checkpoint["settings"]
    unknown = ", ".join((saved | changes).keys() - vars(Args()).keys())
    require(not unknown, f"{FILE.name} has no setting {unknown}. Try the run's own script-*.py.")
    args = Args(**saved | {"env_kwargs": {}} | changes | {"run_dir": run_dir})
    if args.env_id == saved["env_id"]:  # Another task has options of its own.
        args = replace(args, env_kwargs=merge(saved["env_kwargs"], args.env_kwargs))
    check_settings(args)
    for name in fixed & saved.keys():
        require(getattr(args, name) == saved[name], f"{name} cannot change in a run.")
    return args, checkpoint


def merge(old: Any, new: Any) -> Any:
    """old | new, and the same again for the dicts inside them."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: merge(old.get(key), x) for key, x in new.items()}


def resume(run_dir: str | Path, **changes: Any) -> tuple[Agent, dict[str, Any]]:
    """Go on with a run from its checkpoint. A larger total_timesteps extends a finished one."""
    return train(*reopen(run_dir, changes, vars(Args()).keys() - FREE_SETTINGS))


def load(run_dir: str | Path, **changes: Any) -> Agent:
    """The agent of a run, on the CPU, ready for agent.act(observation) or for `learn`."""
    return make_agent(*reopen(run_dir, changes, AGENT_SETTINGS))


def evaluate(
    run_dir: str | Path, episodes: int = 10, video: Any = None, sample: bool = False, **changes: Any
) -> list[float]:
    """The raw returns of a saved agent. `video` names a GIF file for its first episode."""
    require(1 <= episodes <= 10**6, f"--episodes must be from 1 to a million, not {episodes}.")
    if video:
        video = Path(video).expanduser()
        new = video.suffix.lower() == ".gif" and video.parent.is_dir() and not video.exists()
        require(new, f"--video must name a new .gif file in a folder that exists, not {video}.")
    args, checkpoint = reopen(run_dir, changes, AGENT_SETTINGS)
    with ExitStack() as stack, torch.random.fork_rng([0] if torch.cuda.is_initialized() else []):
        stack.callback(np.random.set_state, np.random.get_state())  # The caller gets these back.
        stack.callback(random.setstate, random.getstate())
        agent = make_agent(args, checkpoint)
        seed_everything(args.seed)
        env = stack.enter_context(closing(make_env(args, render=bool(video))))
        first = play(agent, env, sample, int(args.seed))
        returns = [sum(film(first, env, video) if video else first)]
        return returns + [sum(play(agent, env, sample)) for _ in range(episodes - 1)]


def play(agent: Agent, env: Any, sample: bool, seed: int | None = None) -> Iterator[float]:
    """Play one game. It yields 0 after the reset, and the score of each step after that step."""
    obs, info = env.reset(seed=seed)
    agent.reset()
    terminated = truncated = False
    yield 0.0
    while not (terminated or truncated):
        obs, score, terminated, truncated, info = env.step(agent.act(obs, info, sample))
        yield score


def film(rewards: Iterator[float], env: Any, path: Path) -> Iterator[float]:
    """Pass an episode's rewards on, and save up to 2000 of its frames as a GIF."""
    fps = env.metadata.get("render_fps") or 30
    frames = []
    stride = math.ceil(fps / 30)  # GIF players cannot keep up with more frames than this.
    for step, reward in enumerate(rewards):
        if step % stride == 0 and step < 2000 * stride:
            frames.append(picture(env).quantize())
        yield reward
    pace = round(1000 * stride / fps, -1)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=pace, loop=0)


def picture(env: Any) -> Image.Image:
    return Image.fromarray(env.render())


def parse_env_kwargs(words: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` or `key value` pairs. A value is a Python literal, or else text."""
    kwargs = {}
    names = {"true": "True", "false": "False", "none": "None", "null": "None"}
    names |= {"inf": "1e999", "-inf": "-1e999"}
    rest = (word.strip() for word in words)
    for word in rest:
        key, equals, text = word.partition("=")
        text = text.strip() if equals else next(rest, "")
        require(key.isidentifier() and (equals or text), f"--env-kwargs needs key=value: {word}")
        try:  # In brackets, so that a # starts no comment, and a comma makes no tuple.
            [kwargs[key]] = ast.literal_eval(f"[{names.get(text.lower(), text)}]")
        except (SyntaxError, ValueError):
            # As text, "no" would count as true, and a list or a second pair would be lost.
            means_no = re.fullmatch(r"(?i)\W*(f|false|n|no|off|disabled?)\W*", text)
            unclear = means_no or re.search(r"^[\[({]|[,;]|\s\w+=", text)
            remedy = f"Give true, false, a Python literal, or text as \"{key}='...'\"."
            require(not unclear, f"--env-kwargs cannot read {key}={text}. {remedy}")
            kwargs[key] = text
    return kwargs


@dataclass(frozen=True, kw_only=True)
class Flags(Args):
    # Compile the update, or never. By default, a run compiles if it repays the wait.
    compile: tyro.conf.DisallowNone[bool | None] = None


@dataclass(frozen=True)
class Command:
    """Train an agent, go on with a run, or watch a trained agent play."""

    args: Annotated[Flags, tyro.conf.arg(name="")]
    # For the environment: key=value key=value
    env_kwargs: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
    paper: bool = False  # Start a new run from the paper's setting. Other flags override it.
    resume: Path | None = None  # Go on with the run in this folder, with its settings.
    evaluate: Path | None = None  # Play the agent in this folder, with its settings.
    episodes: int | None = None  # With --evaluate: how many episodes to play. Default: 10.
    video: Path | None = None  # With --evaluate: a GIF file for the first episode.
    sample: bool = False  # With --evaluate: draw actions as in training, not the likeliest.


def parse_command(words: list[str]) -> tuple[Command, dict[str, Any]]:
    """The command, and the settings that it gives: those of a new run, or a stored run's."""
    command = tyro.cli(Command, args=words)
    require(not (command.resume and command.evaluate), "give --resume or --evaluate, not both.")
    watching = command.video or command.sample or command.episodes is not None
    require(command.evaluate or not watching, "--episodes, --sample and --video need --evaluate.")
    folder = command.resume or command.evaluate
    if command.paper and not folder:  # Read the flags again, with the paper's settings as defaults.
        command = tyro.cli(Command, args=words, default=Command(Flags.paper(command.args.env_id)))
    if folder:
        stays = Path(command.args.run_dir or folder) == folder
        require(stays, f"the run stays in {folder}. Leave --run-dir out.")
        # Read the flags again, with the run's settings as defaults. An empty id was not typed.
        saved, _ = reopen(folder, {"env_id": "", "env_kwargs": {}}, set())
        command = tyro.cli(Command, args=words, default=Command(Flags(**vars(saved))))
    env_kwargs = parse_env_kwargs(tree_leaves(command.env_kwargs))
    settings = vars(command.args) | {"env_kwargs": env_kwargs}
    if folder:
        settings = {name: x for name, x in settings.items() if name != "run_dir" and x != ""}
    return command, settings


def run_command(command: Command, settings: dict[str, Any]) -> None:
    if command.evaluate:
        episodes = 10 if command.episodes is None else command.episodes
        scores = evaluate(command.evaluate, episodes, command.video, command.sample, **settings)
        print(f"Return over {len(scores)} episodes: {np.mean(scores):.6g} +- {np.std(scores):.3g}")
        print("The +- is their std. To rank agents, on equal starts, use ppolab evaluate.")
        if not command.sample:
            print("Training drew its actions, and so may have scored otherwise. --sample does too.")
        return
    agent, result = (
        resume(command.resume, **settings) if command.resume else train(Args(**settings))
    )
    print(f"{result['steps']} steps in {result['seconds']:.0f} s, {result['sps']:.0f} steps/s.")
    if result["reward_last_tenth"] is not None:
        print(f"Mean return at the end of the run: {result['reward_last_tenth']:.6g}")
    launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]  # Such as: python x.py
    words = [*launcher, "--evaluate", result["run_dir"]]
    with closing(make_env(agent.args)) as env:
        if "rgb_array" in env.metadata.get("render_modes", []):
            words += ["--video", str(Path(result["run_dir"], f"step-{result['steps']}.gif"))]
    print("Test it:", quote(*words))


def quote(*words: str) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def main() -> None:
    # TensorBoard's thread would print an error of the disk that it also passes on to this one.
    usual = threading.excepthook
    threading.excepthook = lambda x: None if isinstance(x.exc_value, OSError) else usual(x)
    try:
        run_command(*parse_command(sys.argv[1:]))
    except (RunError, gym.error.Error, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        sys.exit(f"error: the disk is full ({error.strerror}). Make room, and then --resume.")
    except KeyboardInterrupt:
        print("Stopped. To go on with a run, give its folder to --resume.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
