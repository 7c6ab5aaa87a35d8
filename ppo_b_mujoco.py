# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.16", "gymnasium[classic-control,mujoco]>=1.4,<2", "numpy>=2", "pillow>=11",
#     "tensorboard>=2.21", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""PPO-B, PPO with a logarithmic barrier in place of the clip, for continuous actions.

Play for a while, estimate how much better than expected each action turned out (its advantage),
and make the good actions likelier. The same samples serve for several epochs, so the policy drifts
from the one that played. The ratio r = pi(a|s) / pi_old(a|s) corrects for that. Where PPO's clip
only stops paying for drift, PPO-B puts up a wall that costs ever more to approach:

    maximise  r * adv + mu * ln(delta - (sqrt(pi(a|s)) - sqrt(pi_old(a|s)))^2)

Zeng and Zhang, "A Logarithmic Barrier Method For Proximal Policy Optimization",
https://arxiv.org/abs/1812.06502

    python ppo_b_mujoco.py --env-id Hopper-v5 --run-dir runs/hopper
    python ppo_b_mujoco.py --evaluate runs/hopper --video hopper.gif

To learn the algorithm, start at `learn` and read down to "Parts". To use it in a project of your
own, copy all above "Plumbing", and loop over `learn`.

Shapes: T rollout steps, N environments, B samples, D observation features, A action dimensions.
"""

import logging
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import create_empty_array
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal, kl_divergence
from torch.utils._pytree import tree_leaves, tree_map


@dataclass(frozen=True, kw_only=True)
class Args:
    # The run.
    env_id: str = "HalfCheetah-v5"  # A Gymnasium id, or my_module:MyEnv-v0 for one of your own.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For gym.make.
    action_range: tuple[float, float] | None = None  # Where to explore, if actions have no bounds.
    seed: int = 1  # The same seed and settings give the same run.
    total_timesteps: int | float = 1_000_000  # Environment steps, rounded down to whole rollouts.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... For networks this small, auto is the CPU.
    threads: int = 1  # Torch's CPU threads. More only pay for wide networks.
    compile: bool | None = None  # Compile the update. Default: if the run repays the wait.
    async_envs: bool = False  # Give each environment a process. It pays for slow simulators.
    batched: bool = False  # Step all environments in one call, if the id has a vector_entry_point.

    # The paper's settings, many at values of our own.
    num_envs: int = 16  # Environments played side by side. More give a more varied rollout.
    num_steps: int = 128  # Steps of each environment in a rollout. More give steadier updates.
    update_epochs: int = 10  # Passes over each rollout. More learn more from it, and drift more.
    num_minibatches: int = 8  # Gradient steps in each pass.
    learning_rate: float | None = None  # Adam's step size. Default: 4e-4, more in a short run.
    anneal_lr: bool = True  # Lower the step size linearly to zero, so that the policy settles.
    gamma: float = 0.995  # Discount: the agent looks about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.87  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    # What keeps the policy near the old one: equation 15, equation 14, our own barrier, or PPO's.
    objective: Literal["barrier", "kl-barrier", "ratio-barrier", "clip"] = "barrier"
    barrier_mu: float = 1.0  # The barrier's strength. 0 takes it away.
    barrier_delta: float = 0.5  # How far from the old policy the wall stands.
    clip_coef: float = 0.2  # For clip: how far from 1 the ratio may go and still gain.
    ent_coef: float = 0.0  # Bonus for a random policy. More keeps exploring for longer.
    vf_coef: float = 0.5  # Weight of the critic's loss.
    hidden_size: int = 64  # Width of the networks' two hidden layers.
    activation: Literal["tanh", "relu"] = "tanh"  # What follows each hidden layer.

    # Additions that many implementations make.
    max_grad_norm: float = 0.5  # Longer gradients are shortened to this.
    norm_adv: bool = True  # Give each rollout's advantages mean 0 and spread 1.
    norm_minibatch: bool = False  # Do that to each minibatch's advantages.
    norm_obs: bool = True  # Give each observation feature mean 0 and spread 1.
    norm_reward: bool = True  # Scale rewards so that returns have a spread of about 1.
    clip_vloss: bool = False  # Keep the critic near its old values too.
    vf_clip_coef: float = 0.2  # With --clip-vloss: how far a value may move and still gain.

    # Rarer additions. Some are ours, and the manual gives the sources of the others.
    recompute_adv: bool | None = None  # Estimate advantages each epoch. Default: in a short run.
    stagger: bool = True  # If episodes end together, let some environments wait while others play.
    norm_critic: bool = True  # Give the critic twice the actor's width, LayerNorm and ReLU.
    critic_lr_scale: float = 3.0  # The critic's step size, as a multiple of learning_rate.
    std_lr_scale: float = 1.0  # The std's step size, as a multiple of learning_rate.
    bound_coef: float = 0.1  # Cost of aiming past an action's bounds.
    init_noise: float = 0.7  # The first std is this / sqrt(min(A, 8)), in bounds of -1 to 1.
    init_log_std: float | None = None  # If given, it replaces init_noise.
    adam_beta2: float = 0.99  # Adam's memory. The usual 0.999 would not forget a bad start.
    steady_norm: bool = True  # Let the normalisers forget a bad start, and never outrun the policy.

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
    def recomputes(self) -> bool:
        """Fresh advantages steady a short run. In a long one they only cost time."""
        return self.num_iterations < 100 if self.recompute_adv is None else self.recompute_adv

    @property
    def first_lr(self) -> float:
        """Gradient descent does best with steps in proportion to 1 / sqrt(their number)."""
        rollouts = min(max(self.num_iterations, 16), 500)
        return self.learning_rate or round(4e-4 * math.sqrt(500 / rollouts), 5)

    @classmethod
    def paper(cls, env_id: str = env_id, **changes: Any) -> Self:
        """What --paper gives. It inherits no default that affects learning."""
        # The paper's Table 6, and its text.
        own: dict[str, Any] = {"total_timesteps": 10**7, "num_envs": 16, "num_steps": 2048}
        own |= {"update_epochs": 10, "num_minibatches": 512, "learning_rate": 3e-4}
        own |= {"gamma": 0.99, "gae_lambda": 0.95, "hidden_size": 64, "activation": "tanh"}
        own |= {"objective": "barrier", "barrier_mu": 1, "barrier_delta": 0.5, "clip_coef": 0.2}
        # Where it is silent: ppo2 in openai/baselines, which is PPO's public code.
        own |= {"anneal_lr": True, "ent_coef": 0, "vf_coef": 0.5, "max_grad_norm": 0.5}
        own |= {"norm_adv": False, "norm_minibatch": True, "norm_obs": True, "norm_reward": True}
        own |= {"clip_vloss": True, "vf_clip_coef": 0.2, "init_log_std": 0, "adam_beta2": 0.999}
        # Neither has these.
        own |= {"recompute_adv": False, "stagger": False, "norm_critic": False, "bound_coef": 0}
        own |= {"critic_lr_scale": 1, "std_lr_scale": 1, "steady_norm": False}
        return cls(env_id=env_id, **own | changes)


def learn(
    agent: "Agent", envs: VectorEnv, args: Args, training: "Training | None" = None
) -> Iterator["Progress"]:
    """Train the agent in place, and yield the progress after each rollout."""
    training = training or Training(agent, args)  # A Run brings its own, which it saves.
    prepare(agent, envs, args, training)
    simulator = Simulator(envs, agent, args, training.steps)

    for iteration in range(training.steps // args.batch_size, args.num_iterations):
        lr = args.first_lr * (1 - iteration / args.num_iterations if args.anneal_lr else 1)
        set_learning_rate(agent, training.optimizer, lr)

        # 1. Play for a while, and scale what the networks will see of it.
        raw = collect(agent, simulator, args.num_steps)
        has_statistics = agent.normaliser.count > 0
        if not has_statistics:  # A new agent's normaliser needs a first fit.
            renormalise(agent, raw)
        rollout = scale(agent, training, raw, args)
        before = behaviour(agent, raw)  # Step 4 measures the update by this.
        with torch.no_grad():
            old_log_prob = agent.policy(rollout.obs).log_prob(rollout.action)
            old_value = agent.value(rollout.obs)
        # This barrier is defined by the exact KL, so it needs the whole policy that played.
        old = deepcopy(agent).requires_grad_(False) if args.objective == "kl-barrier" else None

        for epoch in range(args.update_epochs):
            # 2. Judge each action.
            if epoch == 0 or args.recomputes:
                batch = estimate(agent, rollout, old_log_prob, old_value, args)

            # 3. Make the better ones likelier.
            update(agent, old, training, batch, args)

        # 4. Adapt and report. The normaliser has waited, so that the update saw what the agent saw.
        losses = diagnose(agent, old, batch, args)
        if has_statistics:
            renormalise(agent, raw, before)
        check_finite(agent, training.reward_scaler)
        training.steps += args.batch_size
        yield simulator.report(training.steps, losses, lr, raw.reward, raw.ended)


class Training:
    """What `learn` carries between rollouts. A Run saves its numbers, tensors and state_dicts."""

    def __init__(self, agent: "Agent", args: Args) -> None:
        check_settings(args)
        self.steps = 0
        self.task = ""  # `prepare` describes the environments here.
        self.optimizer = make_optimizer(agent, args)
        self.reward_scaler = RewardScaler(args.num_envs, args.gamma, args.steady_norm)
        self.gradient_step = Compiled(gradient_step) if args.compiles else gradient_step


def make_optimizer(agent: "Agent", args: Args) -> torch.optim.Optimizer:
    """Any torch optimiser will do. `learn` sets each group's step size, times its lr_scale."""
    groups = parameter_groups(agent, critic=args.critic_lr_scale, log_std=args.std_lr_scale)
    betas = 0.9, float(args.adam_beta2)
    return torch.optim.Adam(groups, betas=betas, eps=1e-5, fused=not args.compiles)


# ---- 1. Collect ----------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, D): what the agent saw...
    action: Tensor  # (T, N, A): ...what it chose, before `to_env` scaled that to the bounds...
    reward: Tensor  # (T, N): ...and what it got for that.
    next_obs: Tensor  # (T, N, D): where the action led.
    terminated: Tensor  # (T, N): the task itself ended, so nothing more can be earned.
    ended: Tensor  # (T, N): the episode ended, by terminating or at a time limit.
    real: Tensor  # (T, N): False where an environment spent the step on waiting or restarting.


@torch.no_grad()
def collect(agent: "Agent", simulator: "Simulator", num_steps: int) -> Rollout:
    """Play on from where the last rollout stopped. For a step's info, see `Simulator.info`."""
    agent.eval()  # If you add dropout, it is on only in the update.
    device = agent.device
    steps = []
    for _ in range(simulator.plan(num_steps)):
        # Only the actor runs here. Values and log-probabilities are cheaper later, in one batch.
        obs = simulator.obs  # (N, D)
        with torch.inference_mode():
            policy = agent.policy(agent.normaliser(torch.from_numpy(obs)).to(device))
            action = policy.rsample().cpu().numpy()  # (N, A)
        reward, next_obs, terminated, ended, real = simulator.step(agent.to_env(action))
        steps.append((obs, action, reward, next_obs, terminated, ended, real))
    columns = zip(*steps, strict=True)
    return Rollout(*(torch.as_tensor(np.array(column)) for column in columns))


def scale(agent: "Agent", training: Training, raw: Rollout, args: Args) -> Rollout:
    """The rollout as the networks get it: free of the task's units, and on their device."""
    obs, next_obs = agent.normaliser(raw.obs), agent.normaliser(raw.next_obs)
    reward = training.reward_scaler(raw) if args.norm_reward else raw.reward
    rollout = raw._replace(obs=obs, next_obs=next_obs, reward=reward.float())
    return Rollout(*(column.to(agent.device) for column in rollout))


# ---- 2. Estimate the advantages ------------------------------------------------------------------


class Batch(NamedTuple):
    """Samples to learn from."""

    obs: Tensor  # (B, D), normalised
    action: Tensor  # (B, A)
    old_log_prob: Tensor  # (B,): how likely the policy that played found each action.
    old_value: Tensor  # (B,)
    adv: Tensor  # (B,): the advantage, or how much better than expected the action turned out.
    target: Tensor  # (B,): the return that the critic should have predicted.


@torch.no_grad()
def estimate(
    agent: "Agent", rollout: Rollout, old_log_prob: Tensor, old_value: Tensor, args: Args
) -> Batch:
    """Judge each action of the rollout with the critic."""
    obs, action, reward, next_obs, terminated, ended, real = rollout
    value = agent.value(obs)  # (T, N)
    next_value = value_of_next(agent, next_obs, ended, value)
    value, next_value = value * real, next_value * real  # So only real steps have an error.
    adv = gae(reward, value, next_value, terminated, ended, args.gamma, args.gae_lambda)
    target = value + adv  # The return: what the critic expected, plus the advantage.
    if args.norm_adv:
        adv = (adv - adv[real].mean()) / (adv[real].std(correction=0) + 1e-8)
    columns = obs, action, old_log_prob, old_value, adv, target
    return Batch(*(column[real] for column in columns))  # (T, N, ...) -> (B, ...)


def value_of_next(agent: "Agent", next_obs: Tensor, ended: Tensor, value: Tensor) -> Tensor:
    """V(s') for each step. Mostly s' is the next step's s, whose value is known."""
    cut = ended.clone()
    cut[-1] = True  # Where an episode or the rollout ends, s' is not among the steps.
    next_value = value.roll(-1, 0)
    next_value[cut] = agent.value(next_obs[cut])
    return next_value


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


def update(agent: "Agent", old: Any, training: Training, batch: Batch, args: Args) -> None:
    """One pass over the batch, in shuffled minibatches."""
    agent.train()
    order = torch.randperm(len(batch.obs), device=agent.device)
    for rows in order.tensor_split(args.num_minibatches):
        training.gradient_step(agent, old, training.optimizer, batch, rows, args)
    agent.eval()


def gradient_step(
    agent: "Agent", old: Any, optimizer: Any, batch: Batch, rows: Tensor, args: Args
) -> None:
    """Learn from some rows of the batch. It compiles only with zero_grad ahead of the loss."""
    optimizer.zero_grad()
    loss, _ = compute_loss(agent, old, Batch(*(column[rows] for column in batch)), args)
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()


def compute_loss(agent: "Agent", old: Any, batch: Batch, args: Args) -> tuple[Tensor, dict]:
    """loss = -J + vf_coef * value loss - ent_coef * entropy. It also returns numbers to log."""
    policy = agent.policy(batch.obs)
    ratio = probability_ratio(policy.log_prob(batch.action), batch.old_log_prob)  # (B,)
    adv = batch.adv
    if args.norm_minibatch:
        adv = (adv - adv.mean()) / (adv.std(correction=0) + 1e-8)
    if args.objective == "clip":
        objective = clipped_objective(ratio, adv, args.clip_coef)
    else:
        moved = barrier_distance(policy, old, batch, args.objective)
        objective = barrier_objective(ratio, adv, moved, args.barrier_mu, args.barrier_delta)
    value = agent.value(batch.obs)
    if args.clip_vloss:
        value_loss = clipped_squared_error(value, batch.old_value, batch.target, args.vf_clip_coef)
    else:
        value_loss = squared_error(value, batch.target)
    policy_loss = -objective.mean()
    entropy = policy.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    # Past a bound, all samples are cut to the same action, and nothing else would pull a mean back.
    overshoot = (policy.mean.abs() - 1).clamp(min=0) * agent.bounded  # (B, A)
    loss = loss + args.bound_coef * overshoot.square().sum(-1).mean()
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def probability_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """r = pi(a|s) / pi_old(a|s), capped far out, where it would overflow into NaN gradients."""
    return (log_prob - old_log_prob).clamp(max=20).exp()


def clipped_objective(ratio: Tensor, adv: Tensor, eps: Any) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    A big move for the better earns nothing more, while a big move for the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


def barrier_distance(policy: Distribution, old: Any, batch: Batch, objective: str) -> Tensor:
    """How far the policy has moved at each sample, by the measure that the barrier bounds."""
    if objective == "kl-barrier":  # Equation 14: KL(pi || pi_old), the reverse of PPO's order.
        return kl_divergence(policy, old.policy(batch.obs))
    log_prob = policy.log_prob(batch.action)
    if objective == "ratio-barrier":  # (sqrt(r) - 1)^2. Ours: it is blind to a density's scale.
        return root_distance(log_prob - batch.old_log_prob, torch.zeros_like(log_prob))
    return root_distance(log_prob, batch.old_log_prob)  # Equation 15.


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


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    """loss = 0.5 * mean((R - V)^2), where R is the target."""
    return 0.5 * (target - value).square().mean()


def clipped_squared_error(value: Tensor, old_value: Tensor, target: Tensor, c: Any) -> Tensor:
    """loss = 0.5 * mean(max((R - V)^2, (R - V_c)^2)), where V_c = V_old + clip(V - V_old, -c, c)"""
    clipped = old_value + (value - old_value).clamp(-c, c)
    return 0.5 * torch.maximum((target - value).square(), (target - clipped).square()).mean()


# ---- The agent -----------------------------------------------------------------------------------


class Agent(nn.Module):
    """An actor that chooses actions and a critic that predicts returns, with no shared weights."""

    def __init__(self, env: gym.Env | VectorEnv, args: Args) -> None:
        super().__init__()
        self.args = args
        self.space, action_space = spaces_of(env)
        self.to_env = BoxActions(action_space, args.action_range)
        self.bounded = nn.Buffer(torch.tensor(self.to_env.bounded).flatten(), persistent=False)
        inputs, outputs = spaces.flatdim(self.space), spaces.flatdim(action_space)
        self.normaliser = Normaliser(inputs, args.norm_obs, fades=args.steady_norm)
        # The last layer is tiny, so that the first policy has no opinions to unlearn.
        self.actor = mlp(inputs, args.hidden_size, outputs, args.activation, last_gain=0.01)
        # std = init_noise / sqrt(A), so that a body with more joints is shaken no harder.
        # A counts only up to 8, or the density would be so high that the barrier froze the policy.
        usual = math.log(args.init_noise / math.sqrt(min(outputs, 8)))
        log_std = usual if args.init_log_std is None else args.init_log_std
        self.log_std = nn.Parameter(log_std * torch.ones(outputs))
        if args.norm_critic:  # LayerNorm helps to follow targets that move (arXiv 2402.18762).
            self.critic = mlp(inputs, 2 * args.hidden_size, 1, "relu", layer_norm=True)
        else:
            self.critic = mlp(inputs, args.hidden_size, 1, args.activation)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def policy(self, obs: Tensor) -> Distribution:
        """pi(a|s), at normalised observations (..., D). Nothing else knows it is a Gaussian."""
        each = Normal(self.actor(obs), self.log_std.exp(), validate_args=False)  # (..., A)
        # An action is A separate draws. Independent adds their log-probabilities into one.
        return Independent(each, 1, validate_args=False)

    def value(self, obs: Tensor) -> Tensor:
        """V(s): the return that the critic expects from normalised observations (..., D)."""
        return self.critic(obs).squeeze(-1)

    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> Any:
        """From one raw observation to an action for env.step: the mean, unless `sample`."""
        return self.act_on_each([obs], [info], sample)[0]

    @torch.inference_mode()
    def act_on_each(self, observations: list, infos: list, sample: bool) -> np.ndarray:
        """The same for several at once. `evaluate` calls this, so an edit of `act` belongs here."""
        if self.training:
            self.eval()
        raw = np.array([flatten(self.space, obs) for obs in observations])
        features = self.normaliser(torch.from_numpy(raw)).to(self.device)
        policy = self.policy(features)
        action = policy.rsample() if sample else policy.mean
        return self.to_env(action.cpu().numpy())

    def reset(self) -> None:
        """Call this as an episode begins. Only ppo_general.py's agent has a memory to clear."""


def mlp(
    inputs: int, width: int, outputs: int, kind: str, last_gain: float = 1, layer_norm: bool = False
) -> nn.Sequential:
    """Two hidden layers. Orthogonal weights keep a signal's size from one layer to the next."""
    first, second = nn.Linear(inputs, width), nn.Linear(width, width)
    last = nn.Linear(width, outputs)
    for layer, gain in (first, math.sqrt(2)), (second, math.sqrt(2)), (last, last_gain):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    nn.init.normal_(first.bias, std=0.01)  # With none, inputs of 0 would give no gradient.
    norm = [nn.LayerNorm(width, elementwise_affine=False)] if layer_norm else []
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU}[kind]
    return nn.Sequential(first, *norm, activation(), second, *norm, activation(), last)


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


@torch.no_grad()
def diagnose(agent: Agent, old: Any, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Where the update has left things, measured on the batch. Each is logged as its mean."""
    rows = torch.randperm(len(batch.obs))[:4096]  # Of a large batch, a part will do.
    batch = Batch(*(column[rows] for column in batch))
    policy = agent.policy(batch.obs)
    ratio = probability_ratio(policy.log_prob(batch.action), batch.old_log_prob)
    aim = policy.mean.clamp(-1, 1).where(agent.bounded, policy.mean)  # (B, A)
    unexplained = (batch.target - batch.old_value).var(correction=0)
    kl = ratio - 1 - ratio.clamp(min=1e-30).log()  # Its mean is KL(pi_old || pi).
    slack = args.barrier_delta - barrier_distance(policy, old, batch, args.objective)
    _, losses = compute_loss(agent, old, batch, args)
    return losses | {
        "kl": kl_divergence(old.policy(batch.obs), policy).mean() if old else kl,
        "approx_kl": kl,
        "clipfrac": (ratio - 1).abs() > args.clip_coef,
        "action_spread": aim.std(0, correction=0).max(),
        "action_at_bound": (aim.mean(0).abs() * agent.bounded).max(),
        "explained_variance": 1 - unexplained / (batch.target.var(correction=0) + 1e-8),
        "slack_min": slack.min(),
        "slack_mean": slack,
        "outside_barrier": slack <= 0,
    }


class Normaliser(nn.Module):
    """z = (x - centre) * gain, which follow the mean and variance of what `observe` was shown.

    Until then it passes values on. In float64, a reading of 1e8 +- 1e-3 is as good as any other.
    """

    def __init__(self, size: int, enabled: bool = True, fades: bool = True) -> None:
        super().__init__()
        self.enabled, self.fades = enabled, fades
        self.mean, self.var = (nn.Buffer(torch.zeros(size).double()) for _ in range(2))
        self.floor, self.centre = (nn.Buffer(torch.zeros(size).double()) for _ in range(2))
        self.gain = nn.Buffer(torch.ones(size).double())
        self.count = nn.Buffer(torch.tensor(0))
        self.tail = nn.Buffer(torch.tensor(1.0))  # 0 would clamp large values.

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x.float()
        z = ((x - self.centre) * self.gain).float()
        clamped = z.clamp(-10, 10)
        if not torch.compiler.is_compiling() and clamped.equal(z):  # A graph cannot branch.
            return z
        # Beyond 10, z grows only by its logarithm. A clamp would make rare large values look alike.
        excess = (z.abs() / 10).clamp(1.0, 1e30).log()
        return clamped * (1 + self.tail * excess)

    def observe(self, x: Tensor) -> None:
        """Merge in the t-th samples x (..., size). A share of 1 / t gives the plain statistics."""
        x = x.flatten(0, -2).double()
        mean = x[0] + (x - x[0]).mean(0)  # Of a constant, this is exact.
        var = (x - mean).square().mean(0)
        self.count.add_(len(x))
        t = int(self.count) / len(x)
        share = torch.full_like(var, 1 / t)
        if self.fades:  # A bad start, whose spread was over ten times today's, is forgotten sooner.
            share[self.var > 100 * var] = 3 / (t + 2)
        gap = mean - self.mean
        self.var.lerp_(var + (1 - share) * gap.square(), share)
        self.mean.add_(share * gap)
        # A feature that is seldom far from its mean has a tiny variance. A floor under its spread
        # keeps its peaks to 10, or to 4 if they come in sizes that a network must tell apart.
        peak = (x - mean).abs().amax(0)
        has_sizes = ((x > x.amin(0)) & (x < x.amax(0))).any(0)
        floor = (peak / torch.where(has_sizes, 4, 10)).maximum(0.99 * self.floor)
        self.floor.copy_(floor.where(peak >= 10 * var.sqrt(), self.floor / 2))
        spread = self.var.sqrt().maximum(self.floor)
        # A feature that varies only by the rounding of its float32 or float64 counts as 0.
        is_float32 = (x == x.float()).all(0) & (self.mean.abs() < 1e5)
        rounding = self.mean.abs() * torch.where(is_float32, 1.5e-7, 1e-14)
        self.spread = spread.where(self.var.sqrt() > rounding, math.inf)
        self.start = self.centre.clone(), self.gain.clone()  # `follow` moves on from these.
        self.follow(1)

    def follow(self, share: float) -> None:
        """Let z make only this share of the change that the last `observe` has called for."""
        centre, gain = self.start
        self.gain.copy_(gain.lerp(1 / self.spread, share))
        weight = (share / self.spread / self.gain).nan_to_num(1)  # The new gain's part of the mix.
        self.centre.copy_(centre.lerp(self.mean, weight))

    def _apply(self, *_: Any, **__: Any) -> Any:
        return self  # agent.to(device) leaves this on the CPU, as not every device has float64.

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if prefix + "var" in state and prefix + "gain" not in state:  # Formats 1 to 3 clamped.
            state[prefix + "centre"] = state[prefix + "mean"]
            state[prefix + "gain"] = state[prefix + "var"].rsqrt().nan_to_num(posinf=0)
            state[prefix + "floor"] = torch.zeros_like(self.floor)
            state[prefix + "tail"] = torch.tensor(0.0)
        super()._load_from_state_dict(state, prefix, *rest)


def renormalise(agent: Agent, raw: Rollout, before: Tensor | None = None) -> None:
    """Fit the normaliser to a rollout, but let that move the policy no more than the update did.

    `before` is the behaviour before the update. The first fit comes before any, and may change
    the behaviour by a little, which is all that it does to an agent with no opinions yet.
    """
    now = behaviour(agent, raw)
    allowed = 0.05**2 if before is None else (now - before).square().mean()
    agent.normaliser.observe(raw.obs[raw.real])
    if not agent.args.steady_norm:
        return
    for share in 0.99, 0.5, 0.2, 0.05, 0:
        if (behaviour(agent, raw) - now).square().mean() <= allowed:
            break
        agent.normaliser.follow(share)


@torch.no_grad()
def behaviour(agent: Agent, raw: Rollout) -> Tensor:
    """The agent's mean actions at some of a rollout's raw observations."""
    return agent.policy(agent.normaliser(raw.obs[::4, :64]).to(agent.device)).mean


class RewardScaler(nn.Module):
    """Divides rewards by the spread of the discounted return, so one step size suits any task."""

    def __init__(self, num_envs: int, gamma: float, fades: bool = True) -> None:
        super().__init__()
        self.gamma = gamma
        self.returns = Normaliser(1, fades=fades)
        self.running = np.zeros(num_envs)

    def forward(self, rollout: Rollout) -> Tensor:
        reward, ended, real = rollout.reward.numpy(), rollout.ended.numpy(), rollout.real.numpy()
        returns = np.zeros_like(reward)
        for t in range(len(reward)):
            returns[t] = np.where(real[t], reward[t] + self.gamma * self.running, self.running)
            self.running = returns[t] * ~ended[t]
        self.returns.observe(torch.as_tensor(returns[real, None]))
        # The floor keeps rewards that hardly vary, like 100 +- 1, from all becoming huge.
        spread = self.returns.var.sqrt().maximum(self.returns.mean.abs() / 5)
        # A shift would change whether staying alive pays, and a clip could hide a final reward.
        return (rollout.reward / spread).nan_to_num(0)


def parameter_groups(agent: Agent, **lr_scales: float) -> list[dict[str, Any]]:
    """A group for each of the agent's parts that has an lr_scale, and one for all other weights."""
    groups: dict[str, list[nn.Parameter]] = {}
    for name, weight in agent.named_parameters():
        part = name.split(".")[0]
        groups.setdefault(part if part in lr_scales else "others", []).append(weight)
    scales = {part: {"lr_scale": float(x)} for part, x in lr_scales.items()}
    return [{"params": weights} | scales.get(part, {}) for part, weights in groups.items()]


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


def vectorise(make: Callable[[], gym.Env], agent: Agent, args: Args) -> VectorEnv:
    """N environments from make(), for `learn`."""
    space, own_process = agent.space, args.async_envs  # Another process gets these, and no network.
    makers = [lambda: FlatEnv(make, space, own_process)] * args.num_envs
    # The default mode spends a step on each restart, from which nothing can be learned.
    if args.async_envs:
        return AsyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    envs = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
    instances = {id(env.unwrapped) for env in envs.envs}
    require(len(instances) == args.num_envs, "the environments are one instance. Make each anew.")
    return envs


class FlatEnv(gym.Wrapper):
    """Checks and flattens, and so copies, each observation before a restart can overwrite it."""

    def __init__(self, make: Callable[[], gym.Env], space: gym.Space, own_process: bool) -> None:
        if own_process:
            torch.set_num_threads(1)  # More would hang in a forked process.
        super().__init__(make())
        self.space, self.own_process = space, own_process
        self.metadata = self.env.metadata | {"flat": describe(self.env)}
        self.obs = np.zeros(spaces.flatdim(space))
        self.observation_space = spaces.Box(-np.inf, np.inf, self.obs.shape, np.float64)
        self.turns = math.inf  # Steps that it may take before it waits. The Simulator sets this.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None and self.own_process:
            seed_everything(seed)  # Or all processes would draw the same global random numbers.
        obs, _ = self.env.reset(seed=seed, options=options)
        obs, *_, info = self.checked(obs, 0.0, False, False, {})
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        self.turns -= 1
        if self.turns < 0:
            self.last_info: dict[str, Any] = {}
            return self.obs, 0.0, False, False, {}
        obs, reward, terminated, truncated, self.last_info = self.env.step(action)
        return self.checked(obs, reward, terminated, truncated, self.last_info)

    def checked(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: dict) -> Any:
        try:
            self.obs = flatten(self.space, obs)
            reward = reward if isinstance(reward, float) else numbers(reward, (), "reward")
        except RunError as error:  # It goes as text, as not every process can send our class.
            return self.obs, 0.0, False, False, {"run_error": str(error)}
        # Gathering infos is slow, so only the numbers in an episode's last one are passed on.
        items = info.items() if terminated or truncated else ()
        last = {key: float(x) for key, x in items if isinstance(x, Real | np.bool_)}
        return self.obs, reward, terminated, truncated, last


class Simulator:
    """Steps any VectorEnv, however it restarts. `obs` (N, D) holds what to act on next."""

    def __init__(self, envs: Any, agent: Agent, args: Args, steps: int) -> None:
        self.envs, self.n = envs, envs.num_envs
        self.flat = "flat" in envs.metadata  # Whether they come from `vectorise`.
        mode = envs.metadata.get("autoreset_mode")
        self.late = mode in (AutoresetMode.NEXT_STEP, "NextStep")  # A restart takes a step.
        known = self.late or mode in (AutoresetMode.SAME_STEP, "SameStep")
        require(known, 'give the simulator its own metadata, and set metadata["autoreset_mode"].')
        require(args.num_steps > self.late, "--num-steps must be 2 or more, as restarts take one.")
        require(self.n == args.num_envs, f"num_envs is {args.num_envs}, but there are {self.n}.")
        own = envs.single_observation_space  # Equal Dicts can differ in order. The agent's counts.
        self.space = agent.space if own == agent.space else own
        # The seeds depend on the steps so far, so that a second call of `learn` meets new episodes.
        rng = np.random.default_rng([args.seed, steps or int(agent.normaliser.count)])
        seeds = rng.integers(2**30, size=1 + self.n)[1:].tolist()
        self.first, info = envs.reset(seed=seeds if has_copies(envs) else seeds[0])
        self.see(self.first, info)
        self.restarting = np.zeros(self.n, bool)
        self.score, self.length = np.zeros(self.n), np.zeros(self.n, int)  # Of running episodes.
        self.finished: tuple[list[float], list[int], dict[str, list[float]]] = [], [], {}
        # A shorter episode fits in a rollout, and of a longer one the run has too few to spare.
        longest = args.num_iterations * args.num_steps // 4 if args.stagger and self.flat else 0
        self.worth_staggering = range(args.num_steps + 1, longest)
        self.lead = np.zeros(self.n, int)  # The steps that each copy has yet to gain, or to lose.

    def plan(self, num_steps: int) -> int:
        """The next rollout's length. What some copies spend on waiting, others play in addition."""
        extra = self.lead.clip(-num_steps, num_steps)
        self.lead -= extra
        self.turns = num_steps + extra
        if self.flat:
            self.envs.unwrapped.set_attr("turns", self.turns.tolist())
        return int(self.turns.max())

    def step(self, action: np.ndarray) -> tuple[np.ndarray, ...]:
        """Gives (reward, next_obs, terminated, ended, real), each with N rows."""
        before = self.obs
        obs, reward, terminated, truncated, info = self.envs.step(as_given(action, self.first))
        self.see(obs, info)
        if not self.flat:
            terminated = numbers(terminated, (self.n,), "flag") != 0
            truncated = numbers(truncated, (self.n,), "flag") != 0
        real = (self.turns > 0) & ~self.restarting
        self.turns -= 1
        reward = numbers(reward, (self.n,), "reward") * real
        ended = (terminated | truncated) & real
        self.restarting = ended & self.late
        self.last = info, ended
        self.score += reward
        self.length += real
        next_obs = self.obs.copy()
        if ended.any():
            # If the copies run in step, each update sees just one stretch of the episode.
            if ended.mean() > 0.5 and int(self.length.max()) in self.worth_staggering:
                places = (np.arange(self.n) - (self.n - 1) / 2) / self.n  # Each has its opposite.
                self.lead = (places * self.length.max()).astype(int)
            self.finish(ended, info.get("final_info", info))
            if not self.late:  # obs already belongs to the next episode.
                next_obs[ended] = self.final_obs(info, ended, before)
        return reward, next_obs, terminated, ended, real

    def see(self, obs: Any, info: dict[str, Any]) -> None:
        if "run_error" in info:
            raise RunError(next(text for text in info["run_error"] if text))
        self.obs = obs.copy() if self.flat else flatten(self.space, obs, self.n)

    def final_obs(self, info: dict[str, Any], ended: np.ndarray, before: np.ndarray) -> Any:
        final = info.get("final_obs", info.get("final_observation"))
        if final is None:
            warnings.warn("No final_obs: bootstrapping from the step before.", stacklevel=1)
            return before[ended]
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            return [flatten(self.space, final[i]) for i in np.flatnonzero(ended)]
        return flatten(self.space, tree_map(lambda x: x[ended], final), ended.sum())

    def info(self, key: str) -> np.ndarray:
        """A number (N,) from the last step's info, such as a cost. It is 0 where none was given."""
        if self.flat:
            infos = self.envs.unwrapped.get_attr("last_info")
            return numbers([info.get(key, 0) for info in infos], (self.n,), key).astype(np.float32)
        info, ended = self.last
        usual = numbers(info.get(key, np.zeros(self.n)), (self.n,), key)
        final = numbers(info.get("final_info", info).get(key, np.zeros(self.n)), (self.n,), key)
        return np.where(ended, final, usual).astype(np.float32)

    def finish(self, ended: np.ndarray, info: dict[str, Any]) -> None:
        returns, lengths, infos = self.finished
        returns += self.score[ended].tolist()
        lengths += self.length[ended].tolist()
        self.score[ended] = self.length[ended] = 0
        for key, column in info.items():  # Gymnasium marks under _key which environments gave key.
            if getattr(column, "shape", None) == ended.shape and not str(key).startswith("_"):
                for x in column[ended & np.asarray(info.get(f"_{key}", True))].tolist():
                    if isinstance(x, Real | np.bool_):
                        infos.setdefault(key, []).append(float(x))

    def report(self, steps: int, losses: dict, lr: float, *outcome: Tensor) -> Progress:
        """The progress, with the episodes that have ended since the last call."""
        finished, self.finished = self.finished, ([], [], {})
        means = {name: torch.as_tensor(x).float().mean().item() for name, x in losses.items()}
        return Progress(steps, *finished, means, lr, *outcome)


def has_copies(envs: Any) -> bool:
    """Whether a VectorEnv holds separate environments, and is no batched simulator."""
    return "flat" in envs.metadata or isinstance(envs, SyncVectorEnv | AsyncVectorEnv)


def describe(env: Any) -> str:
    """An environment's wrappers, class, options and time limit, by which to tell it from others."""
    if "flat" in env.metadata and not isinstance(env, VectorWrapper):
        return env.metadata["flat"]
    env = env.envs[0] if isinstance(env, SyncVectorEnv) else env
    spec = getattr(env, "spec", None)
    options = spec and (sorted(map(str, spec.kwargs.items())), spec.max_episode_steps)
    return f"{env} {options}".replace("<PassiveEnvChecker", "").replace(">", "")


def as_given(action: Any, obs: Any) -> Any:
    """A batched simulator that gives tensors gets its actions as tensors, on its device."""
    like = obs if isinstance(obs, np.ndarray) else tree_leaves(obs)[0]
    if not isinstance(like, Tensor):
        return action
    return tree_map(lambda x: torch.as_tensor(x, device=like.device), action)


def flatten(space: Any, obs: Any, *n: int) -> np.ndarray:
    """An observation as features (D,), or n of them as (n, D), with anything discrete one-hot.

    Gymnasium's flatten checks nothing: it cuts 0.9 to 0, and takes -1 for the last choice.
    """
    if isinstance(space, (spaces.Box, spaces.MultiBinary)):
        return numbers(obs, n + space.shape, "observation").reshape(*n, -1)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        index = numbers(obs, n + (space.shape or ()), "observation") - space.start
        index = index.reshape(*n, -1)
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        hot = np.concatenate([index[..., [i]] == np.arange(m) for i, m in enumerate(counts)], -1)
        if hot.sum() == index.size:
            return hot.astype(float)
    elif isinstance(space, spaces.Dict):
        if isinstance(obs, Mapping) and set(obs) == set(space):
            return np.concatenate([flatten(space[key], obs[key], *n) for key in space], -1)
    elif isinstance(space, spaces.Tuple):
        return np.concatenate([flatten(*part, *n) for part in zip(space, obs, strict=True)], -1)
    else:  # The rare spaces, such as Text and OneOf.
        rows = [spaces.flatten(space, x) for x in obs] if n else spaces.flatten(space, obs)
        return numbers(rows, (*n, spaces.flatdim(space)), "observation")
    raise RunError(f"the environment gave the observation {obs}, which is not in {space}.")


def numbers(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """A checked float64 copy. An environment may write its next step into the same array."""
    if torch.is_tensor(value):
        value = value.detach().cpu().double().numpy()
    x = np.array(value, float)
    if x.shape != shape and x.squeeze().shape != tuple(size for size in shape if size != 1):
        raise RunError(f"the environment's {name} must have shape {shape}, not {x.shape}.")
    if not math.isfinite(np.vdot(x, x)):  # The sum of squares is the quickest check.
        raise RunError(f"the environment gave a NaN or infinite {name}. Check its step and reset.")
    return x.reshape(shape)


class BoxActions:
    """Turns the policy's actions, where -1 and 1 stand for the bounds, into the environment's."""

    def __init__(self, space: Any, action_range: tuple[float, float] | None) -> None:
        remedy = "Use ppo_discrete.py for discrete ones, and ppo_general.py for a Dict or a Tuple."
        require(isinstance(space, spaces.Box), f"this script takes no actions in {space}. {remedy}")
        low, high = np.array([space.low, space.high], dtype=np.float64).clip(-1e30, 1e30)
        least, most = action_range or (-1, 1)
        require(-1e30 < least < most < 1e30, "--action-range needs a low and then a high number.")
        self.space = space
        self.bounded = high - low < 1e9  # Huge bounds stand for none.
        self.centre = np.where(self.bounded, (high + low) / 2, (least + most) / 2).clip(low, high)
        self.radius = np.where(self.bounded, (high - low) / 2, (most - least) / 2)

    def __call__(self, action: np.ndarray) -> np.ndarray:
        action = self.centre + self.radius * action.reshape(action.shape[:-1] + self.space.shape)
        action = action if self.space.dtype.kind == "f" else action.round()
        return np.asarray(action.clip(self.space.low, self.space.high), dtype=self.space.dtype)


def spaces_of(env: Any) -> tuple[gym.Space, gym.Space]:
    """The observations and the actions of one copy."""
    if hasattr(env, "single_action_space"):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def seed_everything(seed: int) -> None:
    """Torch's generator is for the agent. The other two are for environments that rely on them."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class RunError(ValueError):
    """A problem that the user can put right. The command line shows it without a traceback."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


# The settings that an agent is built by, and keeps.
AGENT_SETTINGS = {"activation", "hidden_size", "norm_critic", "norm_obs"}
AGENT_SETTINGS |= {"action_range", "init_noise", "init_log_std", "steady_norm"}


def prepare(agent: Agent, envs: Any, args: Args, training: Training) -> None:
    """Refuse what `learn` cannot work with. A run that resumes goes on with the task it had."""
    check_settings(args)
    built_with = {name: getattr(agent.args, name) for name in AGENT_SETTINGS}
    for name, value in built_with.items():
        kept = getattr(args, name) in (value, getattr(Args, name))
        require(kept, f"the agent was built with another {name}. Give the same, or leave it out.")
    agent.args = replace(args, **built_with)  # So that an edit may read any setting there.
    check_memory(args, len(agent.normaliser.mean))
    torch.set_num_threads(args.threads)
    training.task = describe(envs)
    if training.steps == 0:
        remedy = "Take NormalizeObservation off, as the agent standardises by itself."
        require(not normalises(envs), f"a wrapper's statistics are not saved. {remedy}")
        remedy = "Take ClipAction off, or say where to explore: --action-range LOW HIGH."
        has_range = agent.bounded.all() or agent.args.action_range
        require(has_range or agent.normaliser.count, f"the actions have no bounds. {remedy}")
    if any(np.ndim(x) > 3 for x in tree_leaves(create_empty_array(agent.space))):
        print("This script flattens images. ppo_general.py has a CNN, which learns them faster.")
    point_out_idle(args, "barrier_mu", args.objective == "clip")
    point_out_idle(args, "barrier_delta", args.objective == "clip")
    point_out_idle(args, "clip_coef", args.objective != "clip")
    point_out_idle(args, "vf_clip_coef", not args.clip_vloss)
    point_out_idle(args, "init_noise", args.init_log_std is not None)
    point_out_idle(args, "action_range", agent.bounded.all())


def point_out_idle(args: Args, name: str, is_idle: Any) -> None:
    if is_idle and getattr(args, name) != getattr(Args, name):
        print(f"--{name.replace('_', '-')} does nothing with these settings. See --help.")


def normalises(envs: Any) -> bool:
    """Whether NormalizeObservation is among the wrappers of a VectorEnv, or of its copies."""
    if isinstance(envs, VectorWrapper):
        return hasattr(envs, "obs_rms") or normalises(envs.env)
    return has_copies(envs) and any(envs.call("has_wrapper_attr", "obs_rms"))


def check_settings(args: Args) -> None:
    """Refuse settings that cannot work."""
    check_range(args, "num_envs num_steps update_epochs num_minibatches", 1, 10**9, whole=True)
    check_range(args, "threads hidden_size", 1, 8192, whole=True)
    check_range(args, "seed", 0, 2**64, whole=True)
    check_range(args, "total_timesteps", 1, 1e15)
    check_range(args, "gamma gae_lambda", 0, 1)
    check_range(args, "adam_beta2", 0, 0.999999)
    check_range(args, "ent_coef vf_coef barrier_mu bound_coef", 0, 1e30)
    check_range(args, "learning_rate critic_lr_scale std_lr_scale max_grad_norm", 1e-30, 1e30)
    check_range(args, "clip_coef vf_clip_coef barrier_delta init_noise", 1e-30, 1e30)
    check_range(args, "init_log_std", -20, 20)
    objectives = "barrier", "kl-barrier", "ratio-barrier", "clip"
    check_choices(args, objective=objectives, activation=("tanh", "relu"))
    check_choices(args, recompute_adv=(True, False, None))
    rollout = f"a rollout of {args.batch_size} steps (--num-envs x --num-steps)"
    require(args.num_iterations, f"--total-timesteps {args.total_timesteps} must cover {rollout}.")
    require(args.num_minibatches <= args.batch_size, f"--num-minibatches must fit {rollout}.")
    require(not args.async_envs or args.num_envs <= 1024, "--async-envs takes 1024 at most.")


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
    """The bytes are rough counts, with gradients, Adam's means and passing copies."""
    networks = 160 * args.hidden_size * (args.hidden_size + features)
    rollout = float(args.batch_size) * (32 * args.hidden_size + 64 * features + 200)
    require_memory(networks + rollout, "--hidden-size, --num-envs or --num-steps")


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
import importlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from importlib.machinery import PathFinder
from typing import Annotated

import filelock
import tyro
from PIL import Image
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT, FORMAT = "ppo_b_mujoco", 4  # A checkpoint says who wrote it, and in which layout.
FILE = Path(globals().get("__file__", os.devnull))  # A notebook has no file.
TEXT = FILE.read_text("utf-8").encode()
SOURCE = hashlib.sha256(TEXT).hexdigest()[:12]  # Reports tell edited copies apart by this.
FREE_SETTINGS = {"run_dir", "total_timesteps", "device", "threads", "compile", "async_envs"}
NEW_RUN: dict[str, Any] = {"counters": (0, 0.0, 0.0), "state": {}, "numbers": {}}
NEW_RUN |= {"sources": [], "ending": []}
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
OLDER_SETTINGS: dict[str, Any] = {"batched": False, "stagger": False, "norm_critic": False}
OLDER_SETTINGS |= {"critic_lr_scale": 1.0, "std_lr_scale": 1.0, "bound_coef": 0.0}
OLDER_SETTINGS |= {"action_range": None, "adam_beta2": 0.99, "steady_norm": True}
OLDER_SETTINGS |= {"norm_minibatch": False}
RETIRED = {"workers", "reward_clip", "constant_var", "max_kl"}  # Only older checkpoints have these.


def train(args: Args, checkpoint: dict[str, Any] = NEW_RUN) -> tuple[Agent, dict[str, Any]]:
    """Train an agent. Returns it, and the results that the run's result.json holds."""
    agent = agent_to_train(args, checkpoint)
    envs = make_envs(agent, args)
    with closing(envs), Run(agent, args, checkpoint, check_task=False) as run:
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
    return make_agent(args, checkpoint).to("cpu" if args.device == "auto" else args.device)


def make_agent(args: Args, checkpoint: dict[str, Any]) -> Agent:
    """A new agent, or the checkpoint's, which must act as it did when it was saved."""
    with closing(make_env(args)) as env:
        agent = Agent(env, args).eval()
    try:
        agent.load_state_dict(checkpoint["state"].get("agent", agent.state_dict()))
    except RuntimeError as error:
        raise RunError(misfit("the networks do not fit this script or task", checkpoint)) from error
    if "probes" in checkpoint and not acts_as_before(agent, checkpoint):
        fault = "the agent does not act as it did: a space or the script has changed"
        saved = checkpoint["settings"]
        harmless = {"max_episode_steps": None, "render_mode": None}
        same_options = args.env_kwargs | harmless == saved["env_kwargs"] | harmless
        require(args.env_id != saved["env_id"] or not same_options, misfit(fault, checkpoint))
        print(f"Warning: {fault}.", file=sys.stderr)  # The user has asked for another task.
    return agent


def misfit(fault: str, checkpoint: dict[str, Any]) -> str:
    source = checkpoint["sources"][-1] if checkpoint["sources"] else "*"
    return f"{fault}. If an edited copy trained it, use script-{source}.py in the run's folder."


def take_probes(agent: Agent) -> tuple[list[Any], Tensor, list[float]]:
    """Some raw observations, the agent's actions at them, and the first one's features."""
    space = deepcopy(agent.space)
    count = 32 if agent.device.type == "cpu" else 16  # A GPU draws other noise.
    drawn = [space.sample() for _ in range(count)]
    drawn = tree_map_only((np.ndarray, np.number), torch.tensor, drawn)
    return drawn, probe(agent, drawn), flatten(space, drawn[0]).tolist()


@torch.random.fork_rng(devices=[])
def probe(agent: Agent, observations: list[Any]) -> Tensor:
    """The agent's likeliest actions at 16 raw observations, and seeded draws at any more."""
    torch.default_generator.manual_seed(0)
    observations = tree_map_only(Tensor, Tensor.numpy, observations)
    actions = [agent.act(obs, sample=i >= 16) for i, obs in enumerate(observations)]
    return torch.tensor(np.array(actions, float)).view(len(actions), -1)


def acts_as_before(agent: Agent, checkpoint: dict[str, Any]) -> bool:
    observations, then, *features = checkpoint["probes"]
    if checkpoint["sources"][-1:] == [SOURCE]:  # Its draws may depend on more than is saved.
        observations, then = observations[:16], then[:16]
    with suppress(ValueError, RuntimeError):  # Failing at them is acting otherwise too.
        if features and features[0] != flatten(agent.space, observations[0]).tolist():
            return False  # The parts of an observation come in another order.
        size = (then - then[:16].mean(0)).abs()
        slack = 0.03 * (size + size[:16].amax(0)) + 1e-4 * then.abs()
        same = (probe(agent, observations) - then).abs() <= slack
        return int(same.all(1).sum()) >= len(then) - 1  # Another CPU's rounding may tip one choice.
    return False


def make_env(args: Args, num_envs: int = 1, render: bool = False) -> Any:
    """One environment or, if it is batched, a VectorEnv of `num_envs` copies."""
    require(args.env_id, "the run names no task. Give --env-id, or env_id in Python.")
    module, _, name = args.env_id.rpartition(":")
    # These families exist only once their package is imported.
    packages = {"ALE": "ale_py", "BabyAI": "minigrid", "MiniGrid": "minigrid"}
    module = module or packages.get(re.split("[-/]", name)[0], "")
    if module:
        importlib.import_module(module)
    if name.startswith("HalfCheetah"):  # Each copy would warn, and write that to a file.
        mujoco = importlib.import_module("mujoco")
        mujoco.set_mju_user_warning(lambda x: None if "settotalmass" in x else print(x))
    options: dict[str, Any] = ({"render_mode": "rgb_array"} if render else {}) | args.env_kwargs
    spec = gym.registry.get(name)
    if render and spec and str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        options.setdefault("camera_name", None if "camera_id" in options else "track")
    if args.batched or (spec and spec.entry_point is None):
        return gym.make_vec(name, num_envs, "vector_entry_point", **options)
    options.setdefault("disable_env_checker", True)  # It checks one step, and `flatten` them all.
    return gym.make(name, **options)


def make_envs(agent: Agent, args: Args, vectorise: Callable = vectorise) -> VectorEnv:
    """The environments that `train` learns in."""
    env = make_env(args, args.num_envs)
    if not isinstance(env, gym.Env):  # It is a batched simulator.
        return env
    env.close()
    return vectorise(lambda: make_env(args), agent, args)


class Run(ExitStack):
    """A run's folder, with its curves, checkpoint and result. `train` shows how to use it."""

    def __init__(
        self, agent: Agent, args: Args, checkpoint: dict = NEW_RUN, check_task: bool = True
    ) -> None:
        super().__init__()
        self.agent, self.args, self.check_task = agent, args, check_task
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
        task = "own" if self.check_task else re.sub(r"\W", "-", self.args.env_id)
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
        is_named = not self.check_task
        if self.check_task:
            with suppress(Exception), closing(make_env(self.args, self.args.num_envs)) as env:
                is_named = describe(env) == self.training.task
        if not is_named:
            print("args.env_id and env_kwargs do not make these environments: no task is recorded.")
            self.settings |= {"env_id": "", "env_kwargs": {}}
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
    state, settings = checkpoint["state"]["agent"], OLDER_SETTINGS | checkpoint["settings"]
    if checkpoint["format"] < 3:  # Its normaliser added these to each variance.
        is_constant = state["normaliser.var"] <= (1e-6 * state["normaliser.mean"]) ** 2
        state["normaliser.var"] += 1e-8 + settings.get("constant_var", 0) * is_constant
    return checkpoint | {"settings": {k: x for k, x in settings.items() if k not in RETIRED}}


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
        unnamed = name in ("env_id", "env_kwargs") and not saved["env_id"]
        require(unnamed or getattr(args, name) == saved[name], f"{name} cannot change in a run.")
    # An id can name a module, and importing that runs its code.
    module = args.env_id.rpartition(":")[0]
    if module and module not in sys.modules and "env_id" not in changes:
        places = sys.path
        for part in module.split("."):  # Find each package on the way, and import none.
            spec = PathFinder.find_spec(part, places)
            parents = Path(spec.origin).resolve().parents if spec and spec.origin else []
            inside = Path(run_dir).expanduser().resolve() in parents
            require(not inside, f"to trust its code, add {quote('--env-id', args.env_id)}")
            places = list(spec.submodule_search_locations or []) if spec else []
        print(f"Importing the module {module!r}, which the run names.", file=sys.stderr, flush=True)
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
        envs = [env, *more_copies(env, args, episodes - 2, stack)]
        while len(returns) < episodes:
            rewards = play_together(agent, envs[: episodes - len(returns)], sample)
            returns += sum(rewards, np.zeros(1)).tolist()
        return returns


def more_copies(env: Any, args: Args, most: int, stack: ExitStack) -> list[gym.Env]:
    """Copies to play beside env, so that one call of the network serves them all."""
    if not isinstance(env, gym.Env) or "render_mode" in args.env_kwargs:
        return []
    copies, starts = [], set()
    for i in range(min(most, args.num_envs - 1, 15)):
        copies.append(stack.enter_context(closing(make_env(args))))
        obs, _ = copies[i].reset(seed=int(args.seed) + 1 + i)
        starts.add(flatten(env.observation_space, obs).tobytes())
        copies[i].np_random = env.np_random  # So they meet the starts that env would meet in turn.
    # Copies that all start alike might each be playing the same list of episodes.
    return copies if len(starts) > 1 else []


def play(agent: Agent, env: Any, sample: bool, seed: int | None = None) -> Iterator[float]:
    """Play one episode. It yields 0 after the reset, and each step's reward after that step."""
    return (rewards.item() for rewards in play_together(agent, [env], sample, seed))


def play_together(agent: Agent, envs: list, sample: bool, seed: Any = None) -> Iterator[np.ndarray]:
    """The same in several copies. One whose episode has ended gets rewards of 0."""
    running = {i: env.reset(seed=seed) for i, env in enumerate(envs)}  # Each (obs, info).
    agent.reset()
    yield np.zeros(len(envs))
    # With no time limit, an agent that goes round in circles would never be done.
    limits = envs[0].spec.max_episode_steps, envs[0].spec.kwargs.get("max_episode_steps"), 100_000
    for _ in range(int(max(x or 0 for x in limits))):
        observations = [obs for obs, _ in running.values()]
        infos = [info for _, info in running.values()]
        actions = agent.act_on_each(observations, infos, sample)
        rewards = np.zeros(len(envs))
        for i, action in zip(list(running), actions, strict=True):
            if not isinstance(envs[i], gym.Env):  # It is a batched simulator with one copy.
                action = as_given(np.array([action]), observations[0])
            obs, reward, terminated, truncated, info = envs[i].step(action)
            rewards[i] = numbers(reward, (), "reward")
            running[i] = obs, info
            if terminated or truncated:
                flatten(agent.space, obs)  # Nothing acts on it, but a fault in it is still a fault.
                del running[i]
        yield rewards
        if not running:
            return
    print("Cut at 100,000 steps. For more, give --env-kwargs max_episode_steps=N.")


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
    try:
        frame = np.squeeze(env.render())
    except Exception as error:
        if not hasattr(env.unwrapped, "mujoco_renderer"):
            raise
        raise RunError(f"{error}\nWith no screen, set MUJOCO_GL=egl or MUJOCO_GL=osmesa.") from None
    fault = f"render must give a frame of uint8, not {frame.dtype} of shape {frame.shape}."
    require(frame.dtype == np.uint8 and frame.ndim in (2, 3), fault)
    return Image.fromarray(frame)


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
    # Estimate advantages afresh in each epoch. By default, a run of under 100 rollouts does.
    recompute_adv: tyro.conf.DisallowNone[bool | None] = None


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
    sys.path.append(os.getcwd())  # So that an installed command finds my_module:MyEnv-v0 too.
    # TensorBoard's thread would print an error of the disk that it also passes on to this one.
    usual = threading.excepthook
    threading.excepthook = lambda x: None if isinstance(x.exc_value, OSError) else usual(x)
    try:
        run_command(*parse_command(sys.argv[1:]))
    except gym.error.UnregisteredEnv as error:
        sys.exit(f"error: {error} For an id from a package or a file, give --env-id module:Id.")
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
