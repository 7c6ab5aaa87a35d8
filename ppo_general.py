# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.16", "gymnasium[classic-control,mujoco]>=1.4,<2", "numpy>=2", "pillow>=11",
#     "tensorboard>=2.21", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""Proximal policy optimisation (PPO) for the tasks that a flat vector and one action do not fit.

Read ppo_continuous.py first. This is the same algorithm, with four more ideas. Each is marked by
its name, in capitals, wherever it changes the code:

    MEMORY       With --memory, the actor and the critic each carry a state through an episode.
    IMAGES       Each image in the observation stays in bytes, and goes through a CNN of its own.
    MIXED        An action may be any Dict or Tuple of choices and amounts.
    CRITIC-ONLY  With --critic-only KEY, the critic is shown a part that the actor never sees.

Schulman et al., "Proximal Policy Optimization Algorithms", https://arxiv.org/abs/1707.06347

    python ppo_general.py --env-id my_env:MyEnv-v0 --memory --run-dir runs/mine
    python ppo_general.py --evaluate runs/mine --video mine.gif

To learn the algorithm, start at `learn` and read down to "Parts". To use it in a project of your
own, copy all above "Plumbing", and loop over `learn`.

Shapes: T rollout steps, N environments, D observation features, P pixel values, F features after
the CNNs, H units of memory. An action is C choices, of L options in all, and then A amounts.
"""

import logging
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal
from torch.utils._pytree import tree_leaves, tree_map

ACTOR, CRITIC = 0, 1  # Where each one's memory lies in a state (..., 2, H).


@dataclass(frozen=True, kw_only=True)
class Args:
    # The run.
    env_id: str = "CartPole-v1"  # A Gymnasium id, or my_module:MyEnv-v0 for one of your own.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For gym.make.
    action_range: tuple[float, float] | None = None  # Where to explore, if actions have no bounds.
    action_masks: Literal["any", "info"] = "any"  # Where to look for a mask of legal actions.
    seed: int = 1  # The same seed and settings give the same run.
    total_timesteps: int | float = 100_000  # Environment steps, rounded down to whole rollouts.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... Auto is the CPU. Large images want a GPU.
    threads: int = 1  # Torch's CPU threads. More pay for images.
    compile: bool | None = None  # Compile the update. Default: if the run repays the wait.
    async_envs: bool = False  # Give each environment a process. It pays for slow simulators.
    batched: bool = False  # Step all environments in one call, if the id has a vector_entry_point.

    # What this script adds. Images and mixed actions are found from the spaces.
    memory: bool = False  # Remember the episode so far, for a task that hides some of its state.
    critic_only: tuple[str, ...] = ()  # Keys of a Dict observation that the actor never sees.

    # The paper's settings, many at values of our own.
    num_envs: int = 16  # Environments played side by side. More give a more varied rollout.
    num_steps: int = 64  # Steps of each environment in a rollout. More give steadier updates.
    update_epochs: int = 10  # Passes over each rollout. More learn more from it, and drift more.
    num_minibatches: int = 4  # Gradient steps in each pass. With memory, num_envs at most.
    learning_rate: float | None = None  # Adam's step size. Default: 4e-4, more in a short run.
    anneal_lr: bool = True  # Lower the step size linearly to zero, so that the policy settles.
    gamma: float | None = None  # Discount. Default: 0.995, or 0.997 if all actions are discrete.
    gae_lambda: float | None = None  # GAE's lambda. Default: 0.88, or 0.95 if all are discrete.
    clip_coef: float = 0.2  # How far from 1 the ratio may go and still gain.
    ent_coef: float = 0.0  # Bonus for a random policy. More keeps exploring for longer.
    vf_coef: float = 0.5  # Weight of the critic's loss.
    hidden_size: int = 64  # Width of the hidden layers, and of the memory.

    # Additions that many implementations make.
    max_grad_norm: float = 0.5  # Longer gradients are shortened to this.
    norm_adv: bool = True  # Give each rollout's advantages mean 0 and spread 1.
    norm_obs: bool = True  # Give each feature mean 0 and spread 1. Images are always scaled.
    norm_reward: bool = True  # Scale rewards so that returns have a spread of about 1.
    max_kl: float = 0.02  # End the passes once the policy has drifted this far. 0: never.

    # Rarer additions. Some are ours, and the manual gives the sources of the others.
    recompute_adv: bool = True  # Estimate advantages afresh each epoch, as the critic improves.
    stagger: bool = True  # If episodes end together, let some environments wait while others play.
    critic_lr_scale: float = 3.0  # The critic's step size, as a multiple of learning_rate.
    std_lr_scale: float | None = None  # The same for the std. Default: 1 to 3, by `std_pace`.
    bound_coef: float = 0.1  # Cost of aiming past an amount's bounds.
    init_noise: float = 1.3  # The first std is this / sqrt(min(A, 8)), in bounds of -1 to 1.
    noise_memory: float = 0.8  # The chance to repeat early amounts, split among the dimensions.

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
    def first_lr(self) -> float:
        """Gradient descent does best with steps in proportion to 1 / sqrt(their number)."""
        rollouts = min(max(self.num_iterations, 16), 1000)
        return self.learning_rate or round(4e-4 * math.sqrt(1000 / rollouts), 5)

    def std_pace(self, dimensions: int) -> float:
        """The std's step size, as a multiple of learning_rate. A slow std explores for longer."""
        for_short_run = math.sqrt(1000 / self.num_iterations)  # It has little time to narrow.
        for_many_joints = dimensions / 3  # Their noise adds up.
        return self.std_lr_scale or min(max(for_short_run, for_many_joints, 1), 3)


def learn(
    agent: "Agent", envs: VectorEnv, args: Args, training: "Training | None" = None
) -> Iterator["Progress"]:
    """Train the agent in place, and yield the progress after each rollout."""
    training = training or Training(agent, args)  # A Run brings its own, which it saves.
    prepare(agent, envs, args, training)
    simulator = Simulator(envs, agent, args, training.steps)
    start = agent.blank_state(args.num_envs)  # MEMORY: the state in which a rollout begins.

    for iteration in range(training.steps // args.batch_size, args.num_iterations):
        lr = args.first_lr * (1 - iteration / args.num_iterations if args.anneal_lr else 1)
        set_learning_rate(agent, training.optimizer, lr)

        # 1. Play for a while, and scale what the networks will see of it.
        repeat = chance_to_repeat(agent, training, args)
        raw = collect(agent, simulator, args.num_steps, start, repeat)
        agent.masks.note(raw.illegal)
        has_statistics = agent.normaliser.count > 0
        if not has_statistics:  # A new agent's normaliser needs a first fit.
            renormalise(agent, raw)
        rollout = scale(agent, training, raw, args)
        before = behaviour(agent, raw)  # Step 4 measures the update by this.
        old = now = replay(agent, rollout, start)

        for epoch in range(args.update_epochs):
            # 2. Judge each action.
            if epoch == 0 or args.recompute_adv:
                batch = estimate(agent, training, rollout, start, old, now, args)

            # 3. Make the better ones likelier, until the policy has drifted too far for that.
            update(agent, training, batch, args)
            # A replay is costly, so it is made only if the next epoch has a use for it.
            if epoch + 1 < args.update_epochs and (args.recompute_adv or args.max_kl):
                now = replay(agent, rollout, start)
                if args.max_kl and drift(now, old, rollout) > args.max_kl:
                    break

        # 4. Adapt and report. The normalisers waited, so that the update saw what the agent saw.
        losses = diagnose(agent, batch, args) | {"epochs": torch.tensor(epoch + 1)}
        start = last_state(start, old.state, rollout.real)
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
        # The usual values are those of ppo_continuous.py, or else of ppo_discrete.py.
        gamma, lam = (0.995, 0.88) if len(agent.to_env.bounded) else (0.997, 0.95)
        self.gamma = gamma if args.gamma is None else args.gamma
        self.lam = lam if args.gae_lambda is None else args.gae_lambda
        self.reward_scaler = RewardScaler(args.num_envs, self.gamma)
        self.gradient_step = Compiled(gradient_step) if args.compiles else gradient_step


def make_optimizer(agent: "Agent", args: Args) -> torch.optim.Optimizer:
    """Any torch optimiser will do. `learn` sets each group's step size, times its lr_scale."""
    std_pace = args.std_pace(len(agent.bounded))
    groups = parameter_groups(agent, critic=args.critic_lr_scale, log_std=std_pace)
    # The usual second beta of 0.999 would not forget a bad start. The compiler fuses by itself.
    return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-5, fused=not args.compiles)


# ---- 1. Collect ----------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, D): what the agent saw...
    pixels: Tensor  # (T, N, P): ...with its IMAGES apart, a byte a value...
    first: Tensor  # (T, N): ...whether an episode began there, for the MEMORY...
    illegal: Tensor  # (T, N, L): ...the options that the environment ruled out...
    action: Tensor  # (T, N, C + A): ...what the agent did, before `to_env` shaped that...
    reward: Tensor  # (T, N): ...and what it got for that.
    next_obs: Tensor  # (T, N, D): where the action led.
    next_pixels: Tensor  # (T, N, P)
    terminated: Tensor  # (T, N): the task itself ended, so nothing more can be earned.
    ended: Tensor  # (T, N): the episode ended, by terminating or at a time limit.
    real: Tensor  # (T, N): False where an environment spent the step on waiting or restarting.


@torch.no_grad()
def collect(
    agent: "Agent", simulator: "Simulator", num_steps: int, start: Tensor, repeat: float = 0
) -> Rollout:
    """Play on from where the last rollout stopped. For a step's info, see `Simulator.info`."""
    agent.eval()  # If you add dropout, it is on only in the update.
    state = start[:, ACTOR]  # The critic does not run here.
    amounts = slice(len(agent.to_env.counts), None)
    steps = []
    last_played = None
    for _ in range(simulator.plan(num_steps)):
        obs, pixels = agent.layout.split(simulator.obs)  # (N, D) and (N, P)
        first, illegal = simulator.length == 0, simulator.illegal
        policy, state = agent.step(obs, pixels, first, illegal, state)
        action = policy.sample().cpu().numpy()  # (N, C + A)
        played = action.copy()
        if repeat and last_played is not None:
            again = (torch.rand(len(obs)).numpy() < repeat) & ~first
            played[again, amounts] = last_played[again, amounts]
        last_played = played
        # MIXED: the environments of `vectorise` shape their own actions.
        reward, led_to, *flags = simulator.step(played if simulator.flat else agent.to_env(played))
        next_obs, next_pixels = agent.layout.split(led_to)
        steps.append((obs, pixels, first, illegal, action, reward, next_obs, next_pixels, *flags))
    columns = zip(*steps, strict=True)
    return Rollout(*(torch.as_tensor(np.array(column)) for column in columns))


def chance_to_repeat(agent: "Agent", training: Training, args: Args) -> float:
    """Fresh noise cancels itself out, while an action that is held gets somewhere.

    To the agent it is as if its controls were sticky. It learns from the action that it drew, so
    the ratio stays true. This ends after 20 rollouts, or a fifth of a short run.
    """
    is_new = agent.normaliser.count == training.steps  # All that it has seen is from this run.
    early_steps = min(20 * args.batch_size, args.total_timesteps / 5)
    fade = max(1 - training.steps / early_steps, 0)
    return fade * args.noise_memory / max(len(agent.bounded), 1) if is_new else 0


def scale(agent: "Agent", training: Training, raw: Rollout, args: Args) -> Rollout:
    """The rollout as the networks get it: free of the task's units, and on their device."""
    obs, next_obs = agent.normaliser(raw.obs), agent.normaliser(raw.next_obs)
    reward = training.reward_scaler(raw) if args.norm_reward else raw.reward
    rollout = raw._replace(obs=obs, next_obs=next_obs, reward=reward.float())
    return Rollout(*(column.to(agent.device) for column in rollout))


# ---- 2. Estimate the advantages ------------------------------------------------------------------


class Output(NamedTuple):
    """What the networks make of T steps of N sequences."""

    policy: "Policy"
    value: Tensor  # (T, N)
    state: Tensor  # (T, N, 2, H): the actor's and the critic's MEMORY after each step.


@torch.no_grad()
def replay(agent: "Agent", rollout: Rollout, start: Tensor) -> Output:
    """MEMORY: a state depends on the weights, so it is worked out anew from the start."""
    return agent(rollout.obs, rollout.pixels, rollout.first, rollout.illegal, start)


def last_state(start: Tensor, states: Tensor, real: Tensor) -> Tensor:
    """MEMORY: each sequence's state after its last real step, as waiting must leave no trace."""
    times = torch.arange(1, len(real) + 1, device=real.device)
    last = (times[:, None] * real).amax(0)  # (N,), and 0 if it only waited.
    return torch.cat([start[None], states])[last, torch.arange(len(last))]


def drift(now: Output, old: Output, rollout: Rollout) -> Tensor:
    """The mean of r - 1 - ln r over the old policy's actions, which is KL(pi_old || pi)."""
    log_ratio = now.policy.log_prob(rollout.action) - old.policy.log_prob(rollout.action)
    return (log_ratio.clamp(max=20).expm1() - log_ratio)[rollout.real].mean()


class Batch(NamedTuple):
    """Sequences to learn from. Without memory, each of the T * N steps is a sequence of its own."""

    obs: Tensor  # (T, N, D), normalised
    pixels: Tensor  # (T, N, P)
    first: Tensor  # (T, N)
    illegal: Tensor  # (T, N, L)
    start: Tensor  # (T, N, 2, H): the state in which the sequence began, the same at each step.
    action: Tensor  # (T, N, C + A)
    old_log_prob: Tensor  # (T, N): how likely the policy that played found each action.
    old_value: Tensor  # (T, N)
    adv: Tensor  # (T, N): the advantage, or how much better than expected the action turned out.
    target: Tensor  # (T, N): the return that the critic should have predicted.
    weight: Tensor  # (T, N): 0 for a step that is not real, which must stay in its sequence.


@torch.no_grad()
def estimate(
    agent: "Agent",
    training: Training,
    rollout: Rollout,
    start: Tensor,
    old: Output,
    now: Output,
    args: Args,
) -> Batch:
    """Judge each action with the critic as it is `now`. `old` is the agent as it played."""
    obs, pixels, first, illegal, action, reward, _, _, terminated, ended, real = rollout
    value = now.value * real  # (T, N). A step that is not real then has no error to pass on.
    next_value = value_after_step(agent, rollout, now) * real
    adv = gae(reward, value, next_value, terminated, ended, training.gamma, training.lam)
    target = value + adv  # The return: what the critic expected, plus the advantage.
    if args.norm_adv:
        adv = (adv - adv[real].mean()) / (adv[real].std(correction=0) + 1e-8)
    batch = Batch(
        obs=obs,
        pixels=pixels,
        first=first,
        illegal=illegal,
        start=start.expand_as(old.state),
        action=action,
        old_log_prob=old.policy.log_prob(action),
        old_value=old.value,
        adv=adv,
        target=target,
        weight=real.float(),
    )
    if not agent.args.memory:  # The order does not matter: (T, N, ...) -> (1, T * N, ...).
        batch = Batch(*(column.flatten(0, 1)[None] for column in batch))
    if not real.all():
        has_steps = batch.weight.any(0)
        batch = Batch(*(column[:, has_steps] for column in batch))
    return batch._replace(weight=batch.weight / batch.weight.mean())


def value_after_step(agent: "Agent", rollout: Rollout, now: Output) -> Tensor:
    """V(s') for each step (T, N). Mostly s' is the next step's s, whose value is known."""
    next_value = now.value.roll(-1, 0)
    cut = rollout.ended.clone()
    cut[-1] = True  # Where an episode or the rollout ends, s' is not among the steps.
    features = agent.see(rollout.next_obs[cut], rollout.next_pixels[cut])[None]
    # MEMORY: s' belongs to the episode that led to it, so it goes on from that step's state.
    begins = torch.zeros_like(features[..., 0], dtype=torch.bool)
    value, _ = agent.value(features, begins, now.state[cut][:, CRITIC])
    next_value[cut] = value[0]  # They were sequences of one step.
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


def update(agent: "Agent", training: Training, batch: Batch, args: Args) -> None:
    """One pass over the batch, in shuffled minibatches. MEMORY: each is some whole sequences."""
    agent.train()
    order = torch.randperm(batch.obs.shape[1], device=agent.device)
    for sequences in order.tensor_split(min(args.num_minibatches, len(order))):
        training.gradient_step(agent, training.optimizer, batch, sequences, args)
    agent.eval()


def gradient_step(
    agent: "Agent", optimizer: Any, batch: Batch, sequences: Tensor, args: Args
) -> None:
    """Learn from some sequences of the batch. It compiles only with zero_grad ahead of the loss."""
    minibatch = Batch(*(column.index_select(1, sequences) for column in batch))
    optimizer.zero_grad()
    loss, _ = compute_loss(agent, minibatch, args)
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()


def compute_loss(agent: "Agent", batch: Batch, args: Args) -> tuple[Tensor, dict[str, Any]]:
    """loss = -J + vf_coef * value loss - ent_coef * entropy. It also returns what to log."""
    policy, value, _ = agent(batch.obs, batch.pixels, batch.first, batch.illegal, batch.start[0])
    ratio = probability_ratio(policy.log_prob(batch.action), batch.old_log_prob)  # (T, N)
    policy_loss = -clipped_objective(ratio, batch.adv, args.clip_coef)
    entropy = policy.entropy()
    value_loss = 0.5 * (batch.target - value).square()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    # Past a bound, all samples are cut to the same amount, and nothing else would pull a mean back.
    overshoot = (policy.amount.mean.abs() - 1).clamp(min=0) * agent.bounded  # (T, N, A)
    loss = loss + args.bound_coef * overshoot.square().sum(-1)
    parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    return (batch.weight * loss).mean(), parts | {"ratio": ratio, "policy": policy}


def probability_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """r = pi(a|s) / pi_old(a|s), capped far out, where it would overflow into NaN gradients."""
    return (log_prob - old_log_prob).clamp(max=20).exp()


def clipped_objective(ratio: Tensor, adv: Tensor, eps: Any) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    A big move for the better earns nothing more, while a big move for the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


# ---- The agent -----------------------------------------------------------------------------------


class Policy(NamedTuple):
    """MIXED: an action's parts are drawn separately, so their log-probabilities and entropies add.

    There may be no choices, or no amounts: an empty sum is 0.
    """

    choice: "Choices"  # A Categorical for each of the C choices.
    amount: Distribution  # (..., A)

    @property
    def mode(self) -> Tensor:
        return torch.cat([self.choice.mode, self.amount.mean], -1)

    def sample(self) -> Tensor:
        return torch.cat([self.choice.sample(), self.amount.rsample()], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        choice, amount = action.tensor_split([self.choice.count], -1)
        return self.choice.log_prob(choice) + self.amount.log_prob(amount).sum(-1)

    def entropy(self) -> Tensor:
        return self.choice.entropy() + self.amount.entropy().sum(-1)


class Agent(nn.Module):
    """An actor that chooses actions and a critic that predicts returns. They share only CNNs."""

    def __init__(self, env: gym.Env | VectorEnv, args: Args) -> None:
        super().__init__()
        self.args = args
        width = args.hidden_size
        self.space, action_space = spaces_of(env)
        self.layout = Layout(self.space, args.critic_only)
        self.to_env = MixedActions(action_space, args.action_range)
        self.bounded = nn.Buffer(torch.tensor(self.to_env.bounded), persistent=False)  # (A,)
        self.masks = Masks(self.to_env, args.action_masks)
        self.normaliser = Normaliser(len(self.layout.shown), args.norm_obs)
        self.eyes = nn.ModuleList(Eye(image.shape, 2 * width) for image in self.layout.images)
        # A few readings would drown among a CNN's many features, so they are scaled up until
        # their variances add up to the CNNs'. Each of those has 2 * width, half of them 0 by ReLU.
        self.emphasis = math.sqrt(max(width * len(self.eyes) / max(len(self.layout.shown), 1), 1))

        # CRITIC-ONLY: the critic gets all F features, and the actor only these columns of them.
        shown = self.layout.shown.tolist()  # A flag for each feature.
        for image in self.layout.images:
            shown += [image.shown] * (2 * width)
        self.actor_columns = nn.Buffer(torch.tensor(np.flatnonzero(shown)))
        inputs, amounts = len(shown), len(self.bounded)
        self.actor_memory = Memory(len(self.actor_columns), width if args.memory else 0)
        self.critic_memory = Memory(inputs, width if args.memory else 0)
        # The last layer is tiny, so that the first policy has no opinions to unlearn.
        outputs = sum(self.to_env.counts) + amounts
        self.actor = mlp(self.actor_memory.outputs, width, outputs, "tanh", last_gain=0.01)
        # std = init_noise / sqrt(A), so that a body with more joints is shaken no harder.
        # A counts only up to 8, or such a body would explore too little.
        log_std = math.log(args.init_noise / math.sqrt(np.clip(amounts, 1, 8)))
        self.log_std: nn.Parameter = nn.Parameter(log_std * torch.ones(amounts))
        # LayerNorm helps to follow targets that move (arXiv 2402.18762).
        critic_inputs = self.critic_memory.outputs
        self.critic: nn.Module = mlp(critic_inputs, 2 * width, 1, "relu", layer_norm=True)
        self.state: Tensor = torch.zeros(self.actor_memory.size)  # MEMORY: what `act` carries.
        self.fresh: bool = True
        self.register_load_state_dict_pre_hook(upgrade_weights)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(
        self, obs: Tensor, pixels: Tensor, first: Tensor, illegal: Tensor, start: Tensor
    ) -> Output:
        """Both networks on T steps of N sequences, which begin in the states `start` (N, 2, H)."""
        features = self.see(obs, pixels)
        policy, actor_state = self.policy(features, first, illegal, start[:, ACTOR])
        value, critic_state = self.value(features, first, start[:, CRITIC])
        return Output(policy, value, torch.stack([actor_state, critic_state], -2))

    def see(self, obs: Tensor, pixels: Tensor) -> Tensor:
        """IMAGES: the features (..., F) are the normalised obs, and what each CNN makes out."""
        images = zip(self.eyes, self.layout.unpack(pixels), strict=True)
        return torch.cat([self.emphasis * obs, *(eye(image) for eye, image in images)], -1)

    def policy(
        self, features: Tensor, first: Tensor, illegal: Tensor, start: Tensor
    ) -> tuple[Policy, Tensor]:
        """pi(a|s) at features (T, N, F), and the actor's state after each step."""
        x, state = self.actor_memory(features.index_select(-1, self.actor_columns), first, start)
        logits, mean = self.actor(x).tensor_split([illegal.shape[-1]], -1)  # (..., L) and (..., A)
        # This gives a probability of exactly 0, as -inf would, but without 0 * inf in the entropy.
        choice = Choices(logits.masked_fill(illegal, -1e9), self.to_env.shapes)
        amount = Normal(mean, self.log_std.exp(), validate_args=False)
        return Policy(choice, amount), state

    def value(self, features: Tensor, first: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """V(s) at features (T, N, F), and the critic's state after each step."""
        x, state = self.critic_memory(features, first, start)
        return self.critic(x).squeeze(-1), state

    def step(
        self, obs: Any, pixels: Any, first: Any, illegal: Any, state: Tensor
    ) -> tuple[Policy, Tensor]:
        """The actor alone, for one step of N raw observations. Gives its next state (N, H) too."""
        seen = self.normaliser(torch.as_tensor(obs)), pixels, first, illegal
        obs, pixels, first, illegal = (torch.as_tensor(x).to(self.device) for x in seen)
        return self.policy(self.see(obs, pixels), first, illegal, state)

    @torch.no_grad()
    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> Any:
        """From one raw observation to an action for env.step: the likeliest, unless `sample`."""
        if self.training:
            self.eval()
        seen = self.layout.split(self.layout.for_actor(obs))
        illegal = self.masks.given(obs, info)
        policy, self.state = self.step(*seen, self.fresh, illegal, self.state.to(self.device))
        self.fresh = False
        action = policy.sample() if sample else policy.mode
        return self.to_env(action.cpu().numpy())

    def reset(self) -> None:
        """MEMORY: have `act` forget. Call this as each episode begins."""
        self.fresh = True

    def blank_state(self, n: int) -> Tensor:
        return torch.zeros(n, 2, self.actor_memory.size, device=self.device)

    def observe(self, obs: Tensor, pixels: Tensor) -> None:
        """Fit the normalisers to some raw features (B, D), and to their pixels (B, P)."""
        self.normaliser.observe(obs)
        for eye, images in zip(self.eyes, self.layout.unpack(pixels), strict=True):
            cast(Eye, eye).observe(images)

    def follow(self, share: float) -> None:
        for part in self.normaliser, *self.eyes:
            cast(Any, part).follow(share)


class Memory(nn.Module):
    """MEMORY: each of H units holds a running mean of some news, and learns when to move it.

    news_t = tanh(W x_t),  keep_t = sigmoid(U x_t + b), but 0 as an episode begins
    h_t    = keep_t * h_{t-1} + (1 - keep_t) * news_t

    This is the minimal GRU (Feng et al., arXiv 2410.01201). Its gates do not read h, so the loop
    over time holds no matrix product, which makes it many times faster to train than an LSTM.
    """

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.outputs = size, inputs + 2 * size
        if size:
            self.news, self.gate = nn.Linear(inputs, size), nn.Linear(inputs, size)
            # From the start, some units remember for a step, and some for hundreds.
            self.gate.bias.data = torch.linspace(-1, 6, size)

    def forward(self, x: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """x with what is remembered, and the states. It takes T steps (T, N, F), or just one."""
        if not self.size:
            return x, x[..., :0]
        news = self.news(x).tanh()
        keep = self.gate(x).sigmoid() * ~first[..., None]
        if x.dim() == 3:
            states = []
            for news_t, keep_t in zip(news, keep, strict=True):
                state = news_t.lerp(state, keep_t)
                states.append(state)
            state = torch.stack(states)
        else:
            state = news.lerp(state, keep)
        # The gap between the news and its running mean tells how fast things change. It is small,
        # and the factor brings it to about the size of the other features.
        return torch.cat([x, state, 4 * (news - state)], -1), state


class Eye(nn.Module):
    """IMAGES: a small CNN, from images (..., channels, height, width) to features."""

    def __init__(self, shape: tuple[int, int, int], outputs: int) -> None:
        super().__init__()
        self.normaliser = PixelNormaliser(shape)
        # These are its centre and gain, as float32 on the device. Torch indexes channels first,
        # but computes fastest when they lie last in memory.
        blank = torch.zeros(*shape[1:], shape[0]).permute(2, 0, 1)
        self.usual, self.gain = nn.Buffer(blank), nn.Buffer(blank + 1 / 25.5)  # 255 becomes 10.
        self.normaliser.gain.copy_(self.gain.flatten())
        # Strides shrink the picture until it has at most 144 cells. A small one needs none.
        x = self.usual[None]
        layers: list[nn.Module] = []
        while x[0, 0].numel() > 144 or not layers:
            cells = x[0, 0].numel()
            stride = 2 if cells > 144 else 1
            if not layers and cells >= 32 * 32:  # A large one begins with a longer stride.
                stride = 4
            kernel, width = max(2 * stride, 3), 32 if layers else 16
            # Just enough padding that no pixel at an edge is left out.
            rows, columns = (max(-side % stride, kernel - side, 0) for side in x.shape[2:])
            padding = ((rows + 1) // 2, (columns + 1) // 2) if stride > 1 else (1, 1)
            layers += [nn.Conv2d(x.shape[1], width, kernel, stride, padding), nn.ReLU()]
            x = layers[-2](x)
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.head = nn.Sequential(nn.Linear(x.numel(), outputs), nn.LayerNorm(outputs), nn.ReLU())

    def observe(self, images: Tensor) -> None:
        rows = torch.randperm(len(images))[:256]  # Some will do.
        self.normaliser.observe(images[rows].flatten(1))
        self.follow(1)

    def follow(self, share: float) -> None:
        self.normaliser.follow(share)
        self.usual.copy_(self.normaliser.centre.view_as(self.usual))
        self.gain.copy_(self.normaliser.gain.view_as(self.gain))

    def forward(self, images: Tensor) -> Tensor:
        """With the usual picture taken away, what moves stands out, in any units."""
        x = images.reshape(-1, *self.usual.shape).contiguous(memory_format=torch.channels_last)
        x = x.to(torch.float32, copy=True).sub_(self.usual).mul_(self.gain).clamp_(-10, 10)
        return self.head(self.cnn(x)).reshape(*images.shape[:-3], -1)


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


class Choices:
    """C separate Categoricals, whose log-probabilities add, as do their entropies.

    The logits (..., L) hold the options of one choice after another. Neighbours with equally many
    options are worked out together, and `shapes` has (choices, options) for each such group.
    """

    def __init__(self, logits: Tensor, shapes: list[tuple[int, int]]) -> None:
        self.sizes = [choices for choices, _ in shapes]
        self.count = sum(self.sizes)
        pieces = logits.split([choices * options for choices, options in shapes], -1)
        self.groups = [
            Categorical(logits=piece.reshape(*logits.shape[:-1], *shape), validate_args=False)
            for piece, shape in zip(pieces, shapes, strict=True)
        ]

    @property
    def mode(self) -> Tensor:
        return torch.cat([group.logits.argmax(-1) for group in self.groups], -1)

    def sample(self) -> Tensor:
        if not self.count:
            return self.mode
        return torch.cat([group.sample() for group in self.groups], -1)

    def log_prob(self, choice: Tensor) -> Any:
        pieces = choice.split(self.sizes, -1)
        return sum(x.log_prob(piece).sum(-1) for x, piece in zip(self.groups, pieces, strict=True))

    def entropy(self) -> Any:
        return sum(group.entropy().sum(-1) for group in self.groups)


def upgrade_weights(agent: Any, state: dict[str, Tensor], prefix: str = "", *_: Any) -> None:
    """Format 3 gave all choices equally many logits, and kept an image's gain in the Eye alone."""
    if prefix + "absent" not in state:
        return
    spare = state.pop(prefix + "absent").flatten()
    for kind in ("weight", "bias") if spare.any() else ():
        name = f"{prefix}actor.{len(agent.actor) - 1}.{kind}"
        state[name] = torch.cat([state[name][: len(spare)][~spare], state[name][len(spare) :]])
    for eye in [name.removesuffix("peak") for name in state if name.endswith(".peak")]:
        usual = state[eye + "usual"]
        state[eye + "normaliser.centre"] = usual.flatten()
        state[eye + "normaliser.gain"] = state[eye + "gain"].flatten()
        state[eye + "normaliser.floor"] = state.pop(eye + "peak").expand_as(usual).flatten() / 10
        state[eye + "normaliser.tail"] = torch.tensor(0.0)


@torch.no_grad()
def diagnose(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Where the update has left things, measured on the batch. Each is logged as its mean."""
    some = torch.randperm(batch.obs.shape[1])[: 1 + 4096 // len(batch.obs)]  # A part will do.
    batch = Batch(*(column[:, some] for column in batch))
    real = batch.weight > 0
    _, parts = compute_loss(agent, batch, args)
    policy, ratio = parts.pop("policy"), parts.pop("ratio")
    parts["kl"] = parts["approx_kl"] = ratio - 1 - ratio.clamp(min=1e-30).log()
    parts["clipfrac"] = (ratio - 1).abs() > args.clip_coef
    unexplained = (batch.target - batch.old_value)[real].var(correction=0)
    amount = policy.amount.mean.clamp(-1, 1).where(agent.bounded, policy.amount.mean)[real]
    aim = torch.cat([policy.choice.mode[real], amount], -1)  # (samples, C + A)
    at_bound = nn.functional.pad(amount.mean(0).abs() * agent.bounded, (0, 1))  # A may be 0.
    return {name: x[real] for name, x in parts.items()} | {
        "action_spread": aim.std(0, correction=0).max(),
        "action_at_bound": at_bound.max(),
        "explained_variance": 1 - unexplained / (batch.target[real].var(correction=0) + 1e-8),
    }


class Picture(NamedTuple):
    """One image of the observation."""

    stored: tuple[int, int, int, int]  # Its values lie in the order frames, height, width, colours.
    shown: bool  # Whether the actor sees it.

    @property
    def shape(self) -> tuple[int, int, int]:
        frames, height, width, colours = self.stored
        return frames * colours, height, width


class Layout:
    """Which values of a flat observation are pixels, and which the actor may see."""

    def __init__(self, space: Any, critic_only: str | tuple[str, ...]) -> None:
        critic_only = (critic_only,) if isinstance(critic_only, str) else tuple(critic_only)
        keys = list(space) if isinstance(space, spaces.Dict) and not is_minigrid(space) else []
        for key in critic_only:
            known = f"Its keys are {keys}." if keys else f"It needs a Dict, and this is {space}."
            require(key in keys, f"--critic-only {key}: the observation has no such part. {known}")
        require(not keys or set(keys) - set(critic_only), "--critic-only leaves the actor nothing.")
        self.space, self.critic_only = space, critic_only
        self.images: list[Picture] = []
        is_pixel, shown = [], []
        self.dtype: Any = np.uint8  # Of the pixels.
        for path, part in leaves(space):
            name = "".join(f"[{key!r}]" for key in path)
            arrays = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
            usable = is_minigrid(part) or isinstance(part, (*arrays, spaces.Text, spaces.OneOf))
            remedy = "Wrap the environment to leave that out, as FilterObservation does."
            remedy = MINIGRID_HINT if path == ("mission",) else remedy
            require(usable, f"this script cannot take observation{name}, in {part}. {remedy}")
            stored = image_shape(part)
            visible = not (path and path[0] in critic_only)
            is_pixel += [bool(stored)] * count_features(part)
            shown += [visible] * count_features(part)
            if stored:
                self.images.append(Picture(stored, visible))
                self.dtype = self.dtype if part.dtype in (np.uint8, bool) else np.float32
        self.is_pixel, self.all_shown = np.array(is_pixel), np.array(shown)
        self.shown = self.all_shown[~self.is_pixel]  # (D,)

    def for_actor(self, obs: Any) -> np.ndarray:
        """A flat observation, with 0 for the critic's own parts, which need not be there."""
        if not (self.critic_only and isinstance(obs, Mapping)):
            return flatten(self.space, obs)
        space = spaces.Dict([x for x in self.space.items() if x[0] not in self.critic_only])
        flat = np.zeros(len(self.all_shown))
        flat[self.all_shown] = flatten(space, {x: obs[x] for x in obs if x not in self.critic_only})
        return flat

    def split(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Flat observations as their features (..., D) and their pixels (..., P)."""
        values = flat.compress(self.is_pixel, -1)
        pixels = values.astype(self.dtype)
        whole = self.dtype != np.uint8 or np.array_equal(pixels, values)
        require(whole, "an image in a Box of uint8 must hold whole numbers from 0 to 255.")
        return flat.compress(~self.is_pixel, -1), pixels

    def unpack(self, pixels: Tensor) -> Iterator[Tensor]:
        """Pixels (..., P) as each of the images, (..., channels, height, width)."""
        end = 0
        for image in self.images:
            begin, end = end, end + math.prod(image.stored)
            frames = pixels[..., begin:end].unflatten(-1, image.stored)
            yield frames.movedim(-1, -3).flatten(-4, -3)  # Each frame's colours become channels.


def image_shape(space: Any) -> tuple[int, int, int, int] | None:
    """If a space holds images, their shape as (frames, height, width, colours)."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) not in (2, 3, 4):
        return None
    if len(space.shape) == 2:  # A grey picture, unless it looks more like a table of readings.
        least = 5 if space.dtype in (np.uint8, np.int8, bool) else 32
        return (1, space.shape[0], space.shape[1], 1) if min(space.shape) >= least else None
    *frames, a, b, c = space.shape
    # Two equal sides are the picture's. Failing that, the channels are at the shorter end.
    channels_last = a == b or (b != c and c <= a)
    shape = (math.prod(frames), a, b, c) if channels_last else (math.prod(frames) * a, b, c, 1)
    return shape if min(shape[1:3]) >= 5 else None


def leaves(space: Any, *path: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The innermost parts of a space, in its order, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and not is_minigrid(space):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, *path, key)
    else:
        yield path, space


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


class PixelNormaliser(Normaliser):
    """A CNN wants one scale for a whole channel, so only a pixel that is far from it gets its own.

    That keeps one bad pixel, or a table's one large column, from drowning all the others.
    """

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__(math.prod(shape))
        self.channels = shape[0]

    def observe(self, x: Tensor) -> None:
        super().observe(x)
        own = self.spread.view(self.channels, -1)
        own = own.where(own.isfinite(), math.nan)  # Such a pixel has never varied.
        typical = own.nanmedian(-1, keepdim=True).values
        self.spread = typical.fmax(own).fmin(4 * own).flatten().nan_to_num(math.inf)
        self.follow(1)


def renormalise(agent: Agent, raw: Rollout, before: Tensor | None = None) -> None:
    """Fit the normaliser to a rollout, but let that move the policy no more than the update did.

    `before` is the behaviour before the update. The first fit comes before any, and may change
    the behaviour by a little, which is all that it does to an agent with no opinions yet.
    """
    now = behaviour(agent, raw)
    allowed = 0.05**2 if before is None else (now - before).square().mean()
    agent.observe(raw.obs[raw.real], raw.pixels[raw.real])
    for share in 0.99, 0.5, 0.2, 0.05, 0:
        if (behaviour(agent, raw) - now).square().mean() <= allowed:
            break
        agent.follow(share)


@torch.no_grad()
def behaviour(agent: Agent, raw: Rollout) -> Tensor:
    """At some of a rollout's raw steps: the mean amounts, and how likely the choices are."""
    some = Rollout(*(column[::8, :64] for column in raw))
    state = agent.blank_state(some.obs.shape[1])[:, ACTOR]
    policy, _ = agent.step(some.obs, some.pixels, some.first, some.illegal, state)
    choice = some.action[..., : policy.choice.count].to(agent.device)
    likely = (policy.choice.log_prob(choice) / max(policy.choice.count, 1)).exp()
    return torch.cat([policy.amount.mean, likely[..., None]], -1)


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
    space, masks = agent.space, agent.masks  # Another process gets these, and no network.
    own_process = args.async_envs
    makers = [lambda: FlatEnv(make, space, masks, own_process)] * args.num_envs
    # The default mode spends a step on each restart, from which nothing can be learned.
    if args.async_envs:
        return AsyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    envs = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
    instances = {id(env.unwrapped) for env in envs.envs}
    require(len(instances) == args.num_envs, "the environments are one instance. Make each anew.")
    return envs


class FlatEnv(gym.Wrapper):
    """Checks and flattens, and so copies, each observation before a restart can overwrite it."""

    def __init__(self, make: Callable, space: gym.Space, masks: "Masks", own_process: bool) -> None:
        if own_process:
            torch.set_num_threads(1)  # More would hang in a forked process.
        super().__init__(make())
        self.action_space = spaces.Box(-np.inf, np.inf, (masks.actions.size,))  # MIXED: it is flat.
        self.space, self.own_process = space, own_process
        self.metadata = self.env.metadata | {"flat": describe(self.env)}
        self.masks, self.method = masks, mask_method(self.env)
        self.mask: dict[str, Any] = {}  # The illegal options, as an info.
        self.stacked = self.has_wrapper_attr("stack_size")
        self.obs = np.zeros(count_features(space))
        self.observation_space = spaces.Box(-np.inf, np.inf, self.obs.shape, np.float64)
        self.turns = math.inf  # Steps that it may take before it waits. The Simulator sets this.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None and self.own_process:
            seed_everything(seed)  # Or all processes would draw the same global random numbers.
        obs, info = self.env.reset(seed=seed, options=options)
        obs, *_, info = self.checked(obs, 0.0, False, False, info)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        self.turns -= 1
        if self.turns < 0:
            self.last_info: dict[str, Any] = {}
            return self.obs, 0.0, False, False, self.mask
        action = self.masks.actions(action)  # MIXED: this gives it the shape of its space.
        obs, reward, terminated, truncated, self.last_info = self.env.step(action)
        return self.checked(obs, reward, terminated, truncated, self.last_info)

    def checked(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: dict) -> Any:
        try:
            self.obs = flatten(self.space, obs)
            reward = reward if isinstance(reward, float) else numbers(reward, (), "reward")
            if not (terminated or truncated):
                self.mask = self.read_mask(obs, info)
                return self.obs, reward, False, False, self.mask
        except RunError as error:  # It goes as text, as not every process can send our class.
            return self.obs, 0.0, False, False, {"run_error": str(error)}
        # Gathering infos is slow, so only the mask or an episode's last numbers are passed on.
        last = {key: float(x) for key, x in info.items() if isinstance(x, Real | np.bool_)}
        return self.obs, reward, terminated, truncated, last

    def read_mask(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = self.masks.find(obs, info, self.method)
        if mask is None:
            return {}
        stacked = self.stacked and isinstance(obs, dict) and mask is obs.get("action_mask")
        remedy = 'Give the newest as info["action_mask"] too.'
        require(not stacked, f"FrameStackObservation has stacked the action_mask. {remedy}")
        return {"illegal": self.masks.read(mask)}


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
        self.masks = agent.masks
        self.method = None if self.flat else mask_method(envs)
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
        if self.flat and "illegal" in info:
            self.illegal = info["illegal"]
        else:  # They are all False if there is no mask.
            self.illegal = self.masks.read(self.masks.find(obs, info, self.method), self.n)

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
    elif is_minigrid(space):
        return flatten_grid(space, obs, *n)
    elif isinstance(space, spaces.Dict):
        if isinstance(obs, Mapping) and set(space) <= set(obs) <= {*space, "action_mask"}:
            return np.concatenate([flatten(space[key], obs[key], *n) for key in space], -1)
    elif isinstance(space, spaces.Tuple):
        return np.concatenate([flatten(*part, *n) for part in zip(space, obs, strict=True)], -1)
    else:  # The rare spaces, such as Text and OneOf.
        rows = [spaces.flatten(space, x) for x in obs] if n else spaces.flatten(space, obs)
        return numbers(rows, (*n, spaces.flatdim(space)), "observation")
    raise RunError(f"the environment gave the observation {obs}, which is not in {space}.")


def count_features(space: Any) -> int:
    if is_minigrid(space):
        return spaces.flatdim(space["image"]) // 3 * 20
    text = "MissionSpace" in str(space)
    require(not text, f"the observation's mission is text, which we cannot read. {MINIGRID_HINT}")
    return spaces.flatdim(space)


MINIGRID_HINT = "First wrap it in DictObservationSpaceWrapper, or last in ImgObsWrapper."


def is_minigrid(space: Any) -> bool:
    """Whether observations are MiniGrid's cell codes, and not the pixels of one of its wrappers."""
    if not isinstance(space, spaces.Dict) or type(space.get("mission")).__name__ != "MissionSpace":
        return False
    shape = space["image"].shape or ()
    return shape[2:] == (3,) and max(shape) < 32


def flatten_grid(space: Any, obs: Any, *n: int) -> np.ndarray:
    """Each cell's 11 objects, 6 colours and 3 states one-hot. FullyObsWrapper's fourth is all 0."""
    cells = numbers(obs["image"], n + space["image"].shape, "image").reshape(*n, -1, 3)
    hots = [cells[..., [i]] == np.arange(kinds) for i, kinds in enumerate((11, 6, 3))]
    features = np.concatenate([hot.reshape(*n, -1) for hot in hots], -1, dtype=float)
    if features.sum() + np.sum(cells[..., 2] == 3) != cells.size:
        raise RunError(f"the image does not hold MiniGrid's cell codes. {MINIGRID_HINT}")
    others = obs.keys() - {"image", "direction", "mission", "action_mask"}
    if others:
        raise RunError(f"MiniGrid's {others} would be lost. Drop the mission by FilterObservation.")
    return features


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


class MixedActions:
    """Turns the policy's actions (..., C + A) into the environment's, however those are nested."""

    def __init__(self, space: Any, action_range: tuple[float, float] | None = None) -> None:
        self.space, self.choices, self.amounts = space, {}, {}
        for path, part in leaves(space):
            if isinstance(part, spaces.Box):
                self.amounts[path] = BoxActions(part, action_range)
            elif isinstance(part, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
                self.choices[path] = DiscreteActions(part)
            else:
                name = "".join(f"[{key!r}]" for key in path)
                raise RunError(f"this script cannot take action{name}, in {part}.")
        self.columns = {}  # Where each part lies in the policy's action.
        self.size = 0
        for path, part in (self.choices | self.amounts).items():
            self.columns[path] = slice(self.size, self.size + math.prod(part.space.shape))
            self.size = self.columns[path].stop
        self.counts = [int(options) for part in self.choices.values() for options in part.counts]
        self.shapes = [(len(list(group)), n) for n, group in groupby(self.counts)] or [(0, 1)]
        self.bounded = np.array([x for y in self.amounts.values() for x in y.bounded.flat], bool)

    def __call__(self, action: np.ndarray) -> Any:
        parts = self.choices | self.amounts
        return nest(self.space, {x: parts[x](action[..., self.columns[x]]) for x in parts})


def nest(space: Any, parts: dict[tuple[Any, ...], Any], *path: Any) -> Any:
    """The value of a space, from those of its leaves."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, parts, *path, key) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, parts, *path, i) for i, part in enumerate(space))
    return parts[path]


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


class DiscreteActions:
    """Turns the policy's choices, which count from 0, into those of one discrete space."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.start = np.broadcast_to(getattr(space, "start", 0), space.shape)
        if isinstance(space, spaces.MultiBinary):
            self.counts = np.full(self.start.size, 2)
        else:
            self.counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)

    def __call__(self, choice: np.ndarray) -> np.ndarray:
        shaped = choice.astype(int).reshape(choice.shape[:-1] + self.start.shape)
        return (self.start + shaped).astype(self.space.dtype)


class Masks(nn.Module):
    """Finds the environment's mask of legal actions, and turns it into the illegal options."""

    def __init__(self, actions: MixedActions, where: str) -> None:
        super().__init__()
        self.actions, self.where = actions, where
        self.needed = False  # Whether the agent has learned with a mask, and so needs one to act.

    def find(self, obs: Any, info: dict[str, Any], method: Callable | None = None) -> Any:
        """The first mask that there is: in info, in obs, or from env.action_masks()."""
        if info.get("action_mask") is not None or self.where == "info":
            return info.get("action_mask")
        if isinstance(obs, dict) and "action_mask" in obs:
            return obs["action_mask"]
        return method() if method else info.get("action_masks")

    def given(self, obs: Any, info: dict[str, Any] | None) -> np.ndarray:
        """The illegal options, from what `act` was given. An action_mask of None allows all."""
        mask = self.find(obs, info or {})
        found = mask is not None or "action_mask" in (info or {})
        remedy = 'Call act(obs, info), or act(obs, {"action_mask": mask}).'
        require(found or not self.needed, f"this agent learned with a mask, and got none. {remedy}")
        return self.read(mask)

    def read(self, mask: Any, *n: int) -> np.ndarray:
        """The illegal options (L,), or (n, L), from masks as action_space.sample takes."""
        counts = self.actions.counts
        if mask is None or not counts:
            return np.zeros((*n, sum(counts)), bool)
        legal = self.flags(mask, self.actions.space, (), *n) != 0
        fits = legal.shape[-1] == sum(counts)
        require(fits, "the action_mask does not fit. Give a flag for each option, and no stack.")
        # Some action has to be sent, so a choice with no legal option may take any.
        has_legal = np.logical_or.reduceat(legal, np.cumsum(counts) - counts, axis=-1)
        return ~legal & has_legal.repeat(counts, axis=-1)

    def flags(self, mask: Any, space: Any, path: tuple[Any, ...], *n: int) -> np.ndarray:
        """A flag for each option in `space`, the part of the action that `path` leads to."""
        inside = [x for key, x in self.actions.choices.items() if key[: len(path)] == path]
        if mask is None or not inside:
            return np.ones((*n, sum(x.counts.sum() for x in inside)))
        if n and has_rows(mask):
            return np.stack([self.flags(row, space, path) for row in mask])
        listed = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
        if isinstance(mask, Mapping) or (listed and isinstance(space, spaces.Tuple)):
            found = []
            for key, part in space.items() if isinstance(space, Mapping) else enumerate(space):
                there = key in mask if isinstance(mask, Mapping) else key < len(mask)
                remedy = "Nest it as the actions are, with None where all is legal."
                fine = there or isinstance(part, spaces.Box)
                require(fine, f"the action_mask has no part {key!r}. {remedy}")
                found.append(self.flags(mask[key] if there else None, part, (*path, key), *n))
            return np.concatenate(found, -1)
        arrays = (x.cpu() if torch.is_tensor(x) else x for x in tree_leaves(mask))
        flags = np.concatenate([np.asarray(x).reshape(*n, -1) for x in arrays], -1)
        return option_flags(flags, space)

    def note(self, illegal: Tensor) -> None:
        """Remember that a rollout had a mask. The first must leave switches some freedom."""
        if not self.needed and illegal.any():
            parts = self.actions.choices.values()
            pieces = illegal.split([int(part.counts.sum()) for part in parts], -1)
            forced = any(
                isinstance(x.space, spaces.MultiBinary)
                and piece.unflatten(-1, (-1, 2)).any(-1).all()
                for x, piece in zip(parts, pieces, strict=True)
            )
            remedy = "Give booleans, for may be on. Of numbers, 1 forces it on and 2 frees it."
            require(not forced, f"the action_mask never leaves a switch free. {remedy}")
            self.needed = True

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.needed)

    def _load_from_state_dict(self, state: Any, prefix: str, *_: Any) -> None:
        self.needed = bool(state.get(prefix + "_extra_state", self.needed))  # Older files lack it.


def has_rows(mask: Any) -> bool:
    """Whether a batch of masks holds one for each environment, and not a batch for each part."""
    if isinstance(mask, tuple):
        return getattr(mask[0], "ndim", 0) == 1 and not has_rows(mask[0])
    return isinstance(mask, list) or getattr(mask, "dtype", None) == np.dtype(object)


def option_flags(flags: np.ndarray, space: Any) -> np.ndarray:
    """A flag for each option. A switch may come with one flag, and has two options: off and on."""
    require((flags >= 0).all(), "an action_mask has 1 for a legal option, and 0 for others.")
    if not isinstance(space, spaces.MultiBinary) or flags.shape[-1] != math.prod(space.shape):
        return flags
    # True means that it may be on. Among Gymnasium's numbers, 1 forces it on and 2 leaves it free.
    may_be_off = np.ones_like(flags) if flags.dtype == bool else flags != 1
    return np.stack([may_be_off, flags != 0], -1).reshape(*flags.shape[:-1], -1)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """What gives the masks, if the environment, a wrapper or each copy has `action_masks`."""
    if hasattr(env, "action_masks"):
        return lambda: env.action_masks() if callable(env.action_masks) else env.action_masks
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        has_masks = all(env.call("has_wrapper_attr", "action_masks"))
        return (lambda: list(env.call("action_masks"))) if has_masks else None
    return mask_method(env.env) if isinstance(env, gym.Wrapper | VectorWrapper) else None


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
AGENT_SETTINGS = {"memory", "critic_only", "hidden_size", "norm_obs", "init_noise", "action_range"}


def prepare(agent: Agent, envs: Any, args: Args, training: Training) -> None:
    """Refuse what `learn` cannot work with. A run that resumes goes on with the task it had."""
    check_settings(args)
    built_with = {name: getattr(agent.args, name) for name in AGENT_SETTINGS | {"action_masks"}}
    for name, value in built_with.items():
        kept = getattr(args, name) in (value, getattr(Args, name))
        require(kept, f"the agent was built with another {name}. Give the same, or leave it out.")
    agent.args = replace(args, **built_with)  # So that an edit may read any setting there.
    check_memory(args, len(agent.normaliser.mean) + agent.layout.is_pixel.sum() // 10)
    torch.set_num_threads(args.threads)
    training.task = describe(envs)
    if training.steps == 0:
        remedy = "Take NormalizeObservation off, as the agent standardises by itself."
        require(not normalises(envs), f"a wrapper's statistics are not saved. {remedy}")
        remedy = "Take ClipAction off, or say where to explore: --action-range LOW HIGH."
        has_range = agent.bounded.all() or agent.args.action_range
        require(has_range or agent.normaliser.count, f"the actions have no bounds. {remedy}")
        check_game(envs, agent.space)
    point_out_idle(args, "action_range", agent.bounded.all())


def check_game(envs: Any, space: Any) -> None:
    """Refuse the forms of MiniGrid and of Atari in which something would be lost."""
    if is_minigrid(space):  # We show the agent only its image.
        varies = space["mission"].ordered_placeholders
        require(not varies, f"the mission is text that varies, and would be lost. {MINIGRID_HINT}")
    if type(envs.unwrapped).__name__ == "AtariVectorEnv":
        clips = not envs.spec or envs.spec.kwargs.get("reward_clipping", True)
        remedy = "Give --env-kwargs reward_clipping=false."
        require(not clips, f"ale-py clips the game's score. {remedy}")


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
    check_range(args, "gamma gae_lambda noise_memory", 0, 1)
    check_range(args, "ent_coef vf_coef max_kl bound_coef", 0, 1e30)
    check_range(args, "learning_rate critic_lr_scale std_lr_scale max_grad_norm", 1e-30, 1e30)
    check_range(args, "clip_coef init_noise", 1e-30, 1e30)
    check_choices(args, action_masks=("any", "info"))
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

import argparse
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
from copy import deepcopy
from importlib.machinery import PathFinder
from typing import Annotated

import filelock
import tyro
from PIL import Image
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT, FORMAT = "ppo_general", 4  # A checkpoint says who wrote it, and in which layout.
FILE = Path(globals().get("__file__", os.devnull))  # A notebook has no file.
TEXT = FILE.read_text("utf-8").encode()
SOURCE = hashlib.sha256(TEXT).hexdigest()[:12]  # Reports tell edited copies apart by this.
FREE_SETTINGS = {"run_dir", "total_timesteps", "device", "threads", "compile", "async_envs"}
NEW_RUN: dict[str, Any] = {"counters": (0, 0.0, 0.0), "state": {}, "numbers": {}}
NEW_RUN |= {"sources": [], "ending": []}
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
OLDER_SETTINGS: dict[str, Any] = {"action_range": None}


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
        same_task = (args.env_id, args.action_masks) == (saved["env_id"], saved["action_masks"])
        require(not (same_task and same_options), misfit(fault, checkpoint))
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
    if is_minigrid(space):
        for obs in drawn:
            obs["image"] %= 3  # Its space allows far more than its cell codes.
    drawn = tree_map_only((np.ndarray, np.number), torch.tensor, drawn)
    return drawn, probe(agent, drawn), flatten(space, drawn[0]).tolist()


@torch.random.fork_rng(devices=[])
def probe(agent: Agent, observations: list[Any]) -> Tensor:
    """The agent's likeliest actions at 16 raw observations, and seeded draws at any more."""
    torch.default_generator.manual_seed(0)
    observations = tree_map_only(Tensor, Tensor.numpy, observations)
    unmasked = {"action_mask": None}
    agent.reset()
    actions = [agent.act(obs, unmasked, sample=i >= 16) for i, obs in enumerate(observations)]
    agent.reset()
    return torch.tensor(np.array([np.concatenate(tree_leaves(x), None) for x in actions], float))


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
    """Format 3 holds each of Adam's two means as one vector, in the order of the weights."""
    weights = {key: weight for key, weight in agent.named_parameters() if weight.requires_grad}
    saved = state["agent"]
    for old, new in ("m", "exp_avg"), ("v", "exp_avg_sq"):
        parts = state[name][old].split([saved[key].numel() for key in weights])
        means = {key: x.view_as(saved[key]) for key, x in zip(weights, parts, strict=True)}
        means["absent"] = saved["absent"]
        upgrade_weights(agent, means)
        for key, weight in weights.items():
            optimizer.state[weight][new] = means[key].to(weight, copy=True)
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
    if checkpoint["format"] < 4:
        state["masks._extra_state"] = torch.tensor(checkpoint.get("masked", False))
        if "probes" in checkpoint:  # Its seeded draws took other random numbers.
            observations, actions, *features = checkpoint["probes"]
            checkpoint["probes"] = observations[:16], actions[:16], *features
    return checkpoint | {"settings": settings}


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
        if args.env_id != checkpoint["settings"]["env_id"]:  # Another task may have no masks.
            agent.masks.needed = False
        seed_everything(args.seed)
        env = stack.enter_context(closing(make_env(args, render=bool(video))))
        first = play(agent, env, sample, int(args.seed))
        returns = [sum(film(first, env, video) if video else first)]
        return returns + [sum(play(agent, env, sample)) for _ in range(episodes - 1)]


def play(agent: Agent, env: Any, sample: bool, seed: int | None = None) -> Iterator[float]:
    """Play one episode. It yields 0 after the reset, and each step's reward after that step."""
    obs, info = env.reset(seed=seed)
    method = mask_method(env)
    agent.reset()
    yield 0.0
    # With no time limit, an agent that goes round in circles would never be done.
    limits = env.spec.max_episode_steps, env.spec.kwargs.get("max_episode_steps"), 100_000
    for _ in range(int(max(x or 0 for x in limits))):
        mask = agent.masks.find(obs, info or {}, method)
        action = agent.act(obs, info if mask is None else {"action_mask": mask}, sample)
        if not isinstance(env, gym.Env):  # It is a batched simulator with one copy.
            action = as_given(tree_map(lambda x: np.array([x]), action), obs)
        obs, reward, terminated, truncated, info = env.step(action)
        yield numbers(reward, (), "reward").item()
        if terminated or truncated:
            flatten(agent.space, obs)  # Nothing acts on it, but a fault in it is still a fault.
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


@dataclass(frozen=True)
class Command:
    """Train an agent, go on with a run, or watch a trained agent play."""

    args: Annotated[Flags, tyro.conf.arg(name="")]
    # For the environment: key=value key=value
    env_kwargs: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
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
    # Of a flag that is given twice, tyro keeps only the last, and the actor would see the first.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--critic-only", "--critic_only", nargs="*", action="extend")
    hidden = parser.parse_known_args(words)[0].critic_only
    return command, settings | ({"critic_only": tuple(hidden)} if hidden else {})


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
