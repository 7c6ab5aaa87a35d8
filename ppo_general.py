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
the CNNs, H units of memory. An action is C choices, each among up to M, and then A amounts.
"""

import ctypes
import math
import os
import platform
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, Normal, kl_divergence
from torch.utils._pytree import tree_leaves, tree_map

# Kinds of number, each with the least and the most that a setting of its kind may be.
Count = Annotated[int, 1, 10**9]
Steps = Annotated[int | float, 1, 1e15]
Fraction = Annotated[float, 0, 1]
Weight = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-30, 1e30]

ACTOR, CRITIC = 0, 1  # Where each one's memory lies in a state (..., 2, H).


@dataclass(frozen=True, kw_only=True)
class Args:
    # The run.
    env_id: str = "CartPole-v1"  # A Gymnasium id, or my_module:MyEnv-v0 for one of your own.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For gym.make.
    action_masks: Literal["any", "info"] = "any"  # Where to look for a mask of legal actions.
    seed: Annotated[int, 0, 2**64] = 1  # The same seed and settings give the same run.
    total_timesteps: Steps = 100_000  # Environment steps, rounded down to whole rollouts.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... Auto is the CPU. Large images want a GPU.
    threads: Annotated[int, 1, 4096] = 1  # Torch's CPU threads. More pay for images.
    compile: bool = False  # Compile the update: a wait at the first launch, then faster.
    async_envs: bool = False  # Give each environment a process. It pays for slow simulators.
    batched: bool = False  # Step all environments in one call, if the id has a vector_entry_point.

    # What this script adds. Images and mixed actions are found from the spaces.
    memory: bool = False  # Remember the episode so far, for a task that hides some of its state.
    critic_only: tuple[str, ...] = ()  # Keys of a Dict observation that the actor never sees.

    # The paper's settings, many at values of our own.
    num_envs: Count = 16  # Environments played side by side. More give a more varied rollout.
    num_steps: Count = 64  # Steps of each environment in a rollout. More give steadier updates.
    update_epochs: Count = 10  # Passes over each rollout. More learn more from it, and drift more.
    num_minibatches: Count = 4  # Gradient steps in each pass. With memory, num_envs at most.
    learning_rate: Positive | None = None  # Adam's step size. Default: 4e-4, more in a short run.
    anneal_lr: bool = True  # Lower the step size linearly to zero, so that the policy settles.
    gamma: Fraction | None = None  # Discount. Default: 0.995, or 0.997 if all actions are discrete.
    gae_lambda: Fraction | None = None  # GAE's lambda. Default: 0.82, or 0.95 if all are discrete.
    clip_coef: Positive = 0.2  # How far from 1 the ratio may go and still gain.
    ent_coef: Weight = 0.0  # Bonus for a random policy. More keeps exploring for longer.
    vf_coef: Weight = 0.5  # Weight of the critic's loss.
    hidden_size: Annotated[int, 1, 8192] = 64  # Width of the hidden layers, and of the memory.

    # Additions that many implementations make.
    max_grad_norm: Positive = 0.5  # Longer gradients are shortened to this.
    norm_adv: bool = True  # Give each rollout's advantages mean 0 and spread 1.
    norm_obs: bool = True  # Give each feature mean 0 and spread 1. Images are always scaled.
    norm_reward: bool = True  # Scale rewards so that returns have a spread of about 1.
    max_kl: Weight = 0.02  # End the passes once the policy has drifted this far. 0: never.

    # Rarer additions. Some are ours, and the manual gives the sources of the others.
    recompute_adv: bool = True  # Estimate advantages afresh each epoch, as the critic improves.
    stagger: bool = True  # Cut an episode of each environment short, if they all run in step.
    critic_lr_scale: Positive = 3.0  # The critic's step size, as a multiple of learning_rate.
    std_lr_scale: Positive = 2.0  # The std's step size, as a multiple of learning_rate.
    bound_coef: Weight = 0.1  # Cost of aiming past an amount's bounds.
    init_noise: Positive = 1.3  # The first std is this / sqrt(A), where the bounds are -1 and 1.
    noise_memory: Fraction = 0.8  # How much early noise lingers, split among the dimensions.

    def __post_init__(self) -> None:
        keys = [self.critic_only] if isinstance(self.critic_only, str) else self.critic_only
        vars(self)["critic_only"] = tuple(keys)  # From one key alone, or from a list.

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return int(self.total_timesteps) // self.batch_size

    @property
    def first_lr(self) -> float:
        """Gradient descent does best with steps in proportion to 1 / sqrt(their number)."""
        rollouts = min(max(self.num_iterations, 16), 1000)
        return self.learning_rate or round(4e-4 * math.sqrt(1000 / rollouts), 5)


def learn(
    agent: "Agent", envs: VectorEnv, args: Args, training: "Training | None" = None
) -> Iterator["Progress"]:
    """Train the agent in place, and yield the progress after each rollout."""
    prepare(agent, args)
    training = training or Training(agent, args)  # A run that resumes brings its own.
    # The environments are seeded by the steps so far, so that a second call meets new episodes.
    simulator = Simulator(envs, agent, args, training.steps or int(agent.normaliser.count))
    fast_update = compiled(update) if args.compile else update
    start = agent.blank_state(args.num_envs)  # MEMORY: the state in which a rollout begins.

    for iteration in range(training.steps // args.batch_size, args.num_iterations):
        require(trainable(agent) == training.weights, "the weights have changed. Call learn anew.")
        lr = args.first_lr * (1 - iteration / args.num_iterations if args.anneal_lr else 1)
        training.adam.lr.fill_(lr)

        # 1. Play for a while, and scale what the networks will see of it.
        agent.eval()  # If you add dropout, it is on only in the update.
        # The noise lingers less with more amounts, and that fades out over 20 rollouts.
        lingering = args.noise_memory / max(len(agent.log_std), 1) * max(1 - iteration / 20, 0)
        raw = collect(agent, simulator, args.num_steps, start, lingering)
        agent.masked |= bool(raw.illegal.any())
        if first := agent.normaliser.count == 0:  # The first rollout has no statistics to go by.
            agent.observe(raw.obs, raw.pixels)
        rollout = scale(agent, training, raw, args)
        old = now = replay(agent, rollout, start)

        for epoch in range(args.update_epochs):
            # 2. Judge each action.
            if epoch == 0 or args.recompute_adv:
                batch = estimate(agent, training, rollout, start, old, now, args)

            # 3. Make the better ones likelier. MEMORY: a minibatch is some whole sequences.
            agent.train()
            order = torch.randperm(batch.obs.shape[1], device=agent.device)
            for sequences in order.tensor_split(min(args.num_minibatches, len(order))):
                fast_update(agent, training.adam, batch, sequences, args)
            agent.eval()
            if epoch + 1 < args.update_epochs and (args.recompute_adv or args.max_kl):
                now = replay(agent, rollout, start)
                if args.max_kl and old.policy.kl(now.policy)[rollout.real].mean() > args.max_kl:
                    break  # The policy has drifted too far to learn more from these samples.

        # 4. Adapt and report. The normalisers waited, so that the update saw what the agent saw.
        losses, start = diagnose(agent, batch, args), old.state[-1]
        if not first:
            agent.observe(raw.obs, raw.pixels)
        check_finite(agent, training.reward_scaler)
        training.steps += args.batch_size
        yield simulator.report(training.steps, losses, lr, raw.reward)


class Training:
    """What `learn` carries from one rollout to the next, beside the agent. Checkpoints hold it."""

    def __init__(self, agent: "Agent", args: Args) -> None:
        self.steps, self.weights = 0, trainable(agent)
        lr_scales = dict.fromkeys(agent.critic.parameters(), args.critic_lr_scale)
        self.adam = Adam(agent, lr_scales | {agent.log_std: args.std_lr_scale})
        # The usual values are those of ppo_continuous.py, or else of ppo_discrete.py.
        gamma, lam = (0.995, 0.82) if len(agent.log_std) else (0.997, 0.95)
        self.gamma = gamma if args.gamma is None else args.gamma
        self.lam = lam if args.gae_lambda is None else args.gae_lambda
        self.reward_scaler = RewardScaler(args.num_envs, self.gamma)


# ---- 1. Collect ----------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, D): what the agent saw...
    pixels: Tensor  # (T, N, P): ...with its IMAGES apart, a byte a value...
    first: Tensor  # (T, N): ...whether an episode began there, for the MEMORY...
    illegal: Tensor  # (T, N, C, M): ...the choices that the environment ruled out...
    action: Tensor  # (T, N, C + A): ...what the agent did, before `to_env` shaped that...
    reward: Tensor  # (T, N): ...and what it got for that.
    next_obs: Tensor  # (T, N, D): where the action led.
    next_pixels: Tensor  # (T, N, P)
    terminated: Tensor  # (T, N): the task itself ended, so nothing more can be earned.
    ended: Tensor  # (T, N): the episode ended, by terminating or at a time limit.
    real: Tensor  # (T, N): True, unless a batched simulator spent the step on restarting.


@torch.no_grad()
def collect(
    agent: "Agent", simulator: "Simulator", num_steps: int, start: Tensor, lingering: float = 0
) -> Rollout:
    """Play on from where the last rollout stopped. For a step's info, see `Simulator.info`."""
    steps, noise, state = [], None, start[:, ACTOR]  # The critic does not run here.
    for _ in range(num_steps):
        obs, pixels = agent.layout.split(simulator.obs)  # (N, D) and (N, P)
        first, illegal = simulator.length == 0, simulator.illegal
        policy, state = agent.step(obs, pixels, first, illegal, state)
        fresh = policy.amount.stddev * torch.randn_like(policy.amount.mean)
        noise = linger(noise, fresh, lingering)
        action = torch.cat([draw(policy.choice), policy.amount.mean + noise], -1).cpu().numpy()
        # MIXED: the environments of `vectorise` shape their own actions.
        reward, led_to, *flags = simulator.step(action if simulator.flat else agent.to_env(action))
        next_obs, next_pixels = agent.layout.split(led_to)
        steps.append((obs, pixels, first, illegal, action, reward, next_obs, next_pixels, *flags))
    return Rollout(*(torch.as_tensor(np.array(x)) for x in zip(*steps, strict=True)))


def draw(policy: Categorical) -> Tensor:
    """As policy.sample(), but quicker: the largest logit, after adding the noise -ln(-ln u)."""
    uniform = torch.rand_like(policy.logits).clamp(min=1e-10)
    return (policy.logits - torch.log(-torch.log(uniform))).argmax(-1)


def linger(last: Tensor | None, fresh: Tensor, memory: float) -> Tensor:
    """noise = memory * last noise + sqrt(1 - memory^2) * fresh noise, which has the same spread.

    Fresh noise cancels itself out, while noise that lingers gets somewhere. But the ratio assumes
    fresh noise, so this biases the update, and is only for the first rollouts.
    """
    return fresh if last is None else memory * last + math.sqrt(1 - memory**2) * fresh


def scale(agent: "Agent", training: Training, raw: Rollout, args: Args) -> Rollout:
    """The rollout as the networks get it: free of the task's units, and on their device."""
    obs, next_obs = agent.normaliser(raw.obs), agent.normaliser(raw.next_obs)
    reward = training.reward_scaler(raw) if args.norm_reward else raw.reward
    rollout = raw._replace(obs=obs, next_obs=next_obs, reward=reward.float())
    return Rollout(*(x.to(agent.device) for x in rollout))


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


class Batch(NamedTuple):
    """Sequences to learn from. Without memory, each of the T * N steps is a sequence of its own."""

    obs: Tensor  # (T, N, D), normalised
    pixels: Tensor  # (T, N, P)
    first: Tensor  # (T, N)
    illegal: Tensor  # (T, N, C, M)
    start: Tensor  # (T, N, 2, H): the state in which the sequence began, the same at each step.
    action: Tensor  # (T, N, C + A)
    old_log_prob: Tensor  # (T, N): how likely the policy that played found each action.
    old_value: Tensor  # (T, N)
    adv: Tensor  # (T, N): the advantage, or how much better than expected the action turned out.
    target: Tensor  # (T, N): the return that the critic should have predicted.
    weight: Tensor  # (T, N): 0 for a step that only restarted, which must stay in its sequence.
    old_logits: Tensor  # (T, N, C, M): the policy that played, to measure the drift from.
    old_mean: Tensor  # (T, N, A)
    old_std: Tensor  # (T, N, A)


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
    next_value = value_of_next(agent, rollout, now)
    adv = gae(reward, now.value, next_value, terminated, ended, training.gamma, training.lam)
    target = now.value + adv  # The return: what the critic expected, plus the advantage.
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
        weight=real / real.float().mean(),  # The weights' mean is 1.
        old_logits=old.policy.choice.logits,
        old_mean=old.policy.amount.mean,
        old_std=old.policy.amount.stddev,
    )
    # Without memory the order does not matter: (T, N, ...) -> (1, T * N, ...).
    return batch if agent.args.memory else Batch(*(x.flatten(0, 1)[None] for x in batch))


def value_of_next(agent: "Agent", rollout: Rollout, now: Output) -> Tensor:
    """V(s') for each step (T, N). Mostly s' is the next step's s, whose value is known."""
    next_value, cut = now.value.roll(-1, 0), rollout.ended.clone()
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
    adv, carry = list(error), list(gamma * lam * ~ended)  # Lists index faster than tensors.
    for t in reversed(range(len(adv) - 1)):
        adv[t] = adv[t] + carry[t] * adv[t + 1]
    return torch.stack(adv)


# ---- 3. Update -----------------------------------------------------------------------------------


def update(agent: "Agent", adam: "Adam", batch: Batch, sequences: Tensor, args: Args) -> None:
    """One gradient step on some of the batch's sequences."""
    grad, samples = torch.zeros_like(adam.m), len(batch.obs) * len(sequences)
    # Many thousands of samples go in a few pieces, which fit the CPU's cache. Usually there is one.
    for piece in sequences.tensor_split(min(1 + samples // 8192, 8, len(sequences))):
        loss, _ = compute_loss(agent, Batch(*(x.index_select(1, piece) for x in batch)), args)
        grad += adam.gradient(loss) * (len(piece) / len(sequences))
    adam.step(grad, args.max_grad_norm)


def compute_loss(agent: "Agent", batch: Batch, args: Args) -> tuple[Tensor, dict[str, Any]]:
    """loss = -J + vf_coef * value loss - ent_coef * entropy. It also returns what to log."""
    policy, value, _ = agent(batch.obs, batch.pixels, batch.first, batch.illegal, batch.start[0])
    ratio = probability_ratio(policy.log_prob(batch.action), batch.old_log_prob)  # (T, N)
    policy_loss, entropy = -clipped_objective(ratio, batch.adv, args.clip_coef), policy.entropy()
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
    """MIXED: an action's parts are drawn separately, so their log-probabilities add.

    So do their entropies and KLs. There may be no choices, or no amounts: an empty sum is 0.
    """

    choice: Categorical  # Of logits (..., C, M).
    amount: Independent  # Of means (..., A).

    def log_prob(self, action: Tensor) -> Tensor:
        choices = self.choice.logits.shape[-2]
        choice, amount = action[..., :choices], action[..., choices:]
        return self.choice.log_prob(choice).sum(-1) + self.amount.base_dist.log_prob(amount).sum(-1)

    def entropy(self) -> Tensor:
        return self.choice.entropy().sum(-1) + self.amount.base_dist.entropy().sum(-1)

    def kl(self, other: "Policy") -> Tensor:
        of_amounts = kl_divergence(self.amount.base_dist, other.amount.base_dist)
        return kl_divergence(self.choice, other.choice).sum(-1) + of_amounts.sum(-1)


class Agent(nn.Module):
    """An actor that chooses actions and a critic that predicts returns. They share only CNNs."""

    def __init__(self, env: gym.Env | VectorEnv, args: Args) -> None:
        super().__init__()
        self.args, width = args, args.hidden_size
        self.space, action_space = spaces_of(env)
        self.layout, self.to_env = Layout(self.space, args.critic_only), MixedActions(action_space)
        self.absent = nn.Buffer(torch.tensor(self.to_env.absent))  # (C, M): padding, not choices.
        self.bounded = nn.Buffer(torch.tensor(self.to_env.bounded), persistent=False)  # (A,)
        self.masks = Masks(self.to_env, args.action_masks)
        self.masked = False  # Whether it has learned with a mask, and so needs one to act.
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
        outputs = self.absent.numel() + amounts
        self.actor = mlp(self.actor_memory.outputs, width, outputs, "tanh", last_gain=0.01)
        # std = init_noise / sqrt(A), so that a body with more joints is shaken no harder.
        log_std = math.log(args.init_noise / math.sqrt(max(amounts, 1)))
        self.log_std: nn.Parameter = nn.Parameter(log_std * torch.ones(amounts))
        # LayerNorm helps to follow targets that move (arXiv 2402.18762).
        critic_inputs = self.critic_memory.outputs
        self.critic: nn.Module = mlp(critic_inputs, 2 * width, 1, "relu", layer_norm=True)
        self.state: Tensor = torch.zeros(self.actor_memory.size)  # MEMORY: what `act` carries.
        self.fresh: bool = True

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
        logits, mean = self.actor(x).split([self.absent.numel(), len(self.log_std)], -1)
        # This gives a probability of exactly 0, as -inf would, but without 0 * inf in the entropy.
        logits = logits.reshape(illegal.shape).masked_fill(illegal | self.absent, -1e9)
        choice = Categorical(logits=logits, validate_args=False)
        return Policy(choice, gaussian(mean, self.log_std.exp())), state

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
        self.eval()
        seen = self.layout.split(self.layout.for_actor(obs))
        illegal, state = self.masks.given(obs, info, self.masked), self.state.to(self.device)
        (choice, amount), self.state = self.step(*seen, self.fresh, illegal, state)
        self.fresh = False
        parts = (draw(choice), amount.sample()) if sample else (choice.mode, amount.mean)
        return self.to_env(torch.cat(parts, -1).cpu().numpy())

    def reset(self) -> None:
        """MEMORY: have `act` forget. Call this as each episode begins."""
        self.fresh = True

    def blank_state(self, n: int) -> Tensor:
        return torch.zeros(n, 2, self.actor_memory.size, device=self.device)

    def observe(self, obs: Tensor, pixels: Tensor) -> None:
        """Move the statistics that standardise the features and the images."""
        if obs.numel():
            self.normaliser.observe(obs)
        else:  # There are only pixels, but `learn` goes by this count.
            self.normaliser.count.add_(obs.shape[:2].numel())
        for eye, images in zip(self.eyes, self.layout.unpack(pixels.flatten(0, 1)), strict=True):
            cast(Eye, eye).observe(images)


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
        news, keep = self.news(x).tanh(), self.gate(x).sigmoid() * ~first[..., None]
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
        self.normaliser = Normaliser(math.prod(shape))
        # Torch indexes channels first, but computes fastest when they lie last in memory.
        blank = torch.zeros(*shape[1:], shape[0]).permute(2, 0, 1)
        self.usual, self.gain = nn.Buffer(blank), nn.Buffer(blank.clone())
        self.peak = nn.Buffer(torch.zeros(shape[0], 1, 1))
        # Strides shrink the picture until it has at most 144 cells. A small one needs none.
        x, layers = self.usual[None], list[nn.Module]()
        while (cells := x[0, 0].numel()) > 144 or not layers:
            stride = 2 if cells > 144 else 1
            if not layers and cells >= 32 * 32:  # A large one begins with a longer stride.
                stride = 4
            kernel, width = max(2 * stride, 3), 32 if layers else 16
            # Just enough padding that no pixel at an edge is left out.
            rows, columns = (max(-side % stride, kernel - side, 0) for side in x.shape[2:])
            padding = ((rows + 1) // 2, (columns + 1) // 2) if stride > 1 else (1, 1)
            layers += [nn.Conv2d(x.shape[1], width, kernel, stride, padding), nn.ReLU()]
            x = layers[-2](x)
        self.cnn, found = nn.Sequential(*layers, nn.Flatten()), x.numel()
        self.head = nn.Sequential(nn.Linear(found, outputs), nn.LayerNorm(outputs), nn.ReLU())

    def observe(self, images: Tensor) -> None:
        """Learn the usual picture, and how far each channel strays from it."""
        some = images[:: len(images) // 256 | 1]  # An odd stride meets all the environments.
        self.normaliser.observe(some.flatten(1).double())
        self.usual.copy_(self.normaliser.mean.view_as(self.usual))
        spread = self.normaliser.var.view_as(self.usual).mean((1, 2), keepdim=True).sqrt()
        # In a nearly empty picture, every object would pass the limit of 10, and so look alike.
        furthest = (some.to(self.usual) - self.usual).abs().amax((0, 2, 3)).view_as(self.peak)
        self.peak.copy_(self.peak.maximum(furthest))
        gain = 1 / spread.to(self.peak).maximum(self.peak / 10)
        self.gain.copy_(gain.nan_to_num(0, 0))  # A channel that never varied counts as 0.

    def forward(self, images: Tensor) -> Tensor:
        """With the usual picture taken away, what moves stands out, in any units."""
        x = images.reshape(-1, *self.usual.shape).contiguous(memory_format=torch.channels_last)
        x = x.float().sub(self.usual).mul_(self.gain).clamp_(-10, 10)
        return self.head(self.cnn(x)).reshape(*images.shape[:-3], -1)


def gaussian(mean: Tensor, std: Tensor) -> Independent:
    """An action is A separate draws. Independent adds their log-probabilities into one."""
    return Independent(Normal(mean, std, validate_args=False), 1, validate_args=False)


def mlp(
    inputs: int, width: int, outputs: int, kind: str, last_gain: float = 1, layer_norm: bool = False
) -> nn.Sequential:
    """Two hidden layers. Orthogonal weights keep a signal's size from one layer to the next."""
    first, second = nn.Linear(inputs, width), nn.Linear(width, width)
    last = nn.Linear(width, outputs)
    for layer, gain in (first, math.sqrt(2)), (second, math.sqrt(2)), (last, last_gain):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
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
def diagnose(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Where the update has left things, measured on the batch. Each is logged as its mean."""
    stride = batch.weight.numel() // 4096 | 1  # A part will do. An odd stride meets all copies.
    batch = Batch(*(x[:, ::stride] for x in batch))
    parts, real = compute_loss(agent, batch, args)[1], batch.weight > 0
    choice = Categorical(logits=batch.old_logits, validate_args=False)
    old, ratio = Policy(choice, gaussian(batch.old_mean, batch.old_std)), parts.pop("ratio")
    parts["kl"] = old.kl(policy := parts.pop("policy"))
    parts["approx_kl"] = ratio - 1 - ratio.clamp(min=1e-30).log()
    parts["clipfrac"] = (ratio - 1).abs() > args.clip_coef
    unexplained = (batch.target - batch.old_value)[real].var(correction=0)
    explained = 1 - unexplained / (batch.target[real].var(correction=0) + 1e-8)
    amount = policy.amount.mean.clamp(-1, 1).where(agent.bounded, policy.amount.mean)[real]
    aim = torch.cat([policy.choice.mode[real], amount], -1)  # (samples, C + A)
    at_bound = nn.functional.pad(amount.mean(0).abs() * agent.bounded, (0, 1))  # A may be 0.
    return {name: x[real] for name, x in parts.items()} | {
        "action_spread": aim.std(0, correction=0).max(),
        "action_at_bound": at_bound.max(),
        "explained_variance": explained,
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

    def __init__(self, space: Any, critic_only: tuple[str, ...]) -> None:
        keys = list(space) if isinstance(space, spaces.Dict) and not is_minigrid(space) else []
        for key in critic_only:
            known = f"Its keys are {keys}." if keys else f"It needs a Dict, and this is {space}."
            require(key in keys, f"--critic-only {key}: the observation has no such part. {known}")
        require(not keys or {*keys} - {*critic_only}, "--critic-only leaves the actor nothing.")
        self.space, self.critic_only, self.images = space, critic_only, list[Picture]()
        is_pixel, shown = [], []
        self.dtype: Any = np.uint8  # Of the pixels.
        for path, part in leaves(space):
            name = "".join(f"[{key!r}]" for key in path)
            arrays = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
            usable = is_minigrid(part) or isinstance(part, (*arrays, spaces.Text, spaces.OneOf))
            remedy = "Wrap the environment to leave that out, as FilterObservation does."
            require(usable, f"this script cannot take observation{name}, in {part}. {remedy}")
            stored, visible = image_shape(part), not (path and path[0] in critic_only)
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
            yield pixels[..., begin:end].unflatten(-1, image.stored).movedim(-1, -3).flatten(-4, -3)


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
    """Standardises by the mean and variance of what it was shown. Only `observe` moves them.

    It has no epsilon, and works in float64, so a reading of 1e8 +- 1e-3 is as good as any other.
    """

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.mean, self.var = (nn.Buffer(torch.zeros(size).double()) for _ in range(2))
        self.enabled, self.count = enabled, nn.Buffer(torch.tensor(0))

    def observe(self, x: Tensor) -> None:
        """Merge in the t-th samples x (..., size). A share of 1 / t gives the plain statistics."""
        x = x.flatten(0, -2)
        var, mean = torch.var_mean(x, dim=0, correction=0)
        t = int(self.count.add_(len(x))) / len(x)
        # A bad start, whose spread was over twice today's, fades faster. If all faded so, the mean
        # would follow the agent wherever it drifts, and the policy would lose its fixed point.
        share, gap = torch.where(self.var > 4 * var, 3 / (t + 2), 1 / t).to(var), mean - self.mean
        self.var.lerp_(var + (1 - share) * gap.square(), share)
        self.mean.add_(share * gap)

    def forward(self, x: Tensor) -> Tensor:
        if self.enabled:  # A feature that has never varied is divided by 0, and then counts as 0.
            x = ((x - self.mean) / self.var.sqrt()).nan_to_num(0, 0, 0).clamp(-10, 10)
        return x.float()

    def _apply(self, *_: Any, **__: Any) -> Any:
        return self  # agent.to(device) leaves this on the CPU, as not every device has float64.


class RewardScaler(nn.Module):
    """Divides rewards by the spread of the discounted return, so one step size suits any task."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma, self.returns, self.running = gamma, Normaliser(1), np.zeros(num_envs)

    def forward(self, rollout: Rollout) -> Tensor:
        returns = rollout.reward.numpy().copy()  # NumPy is quicker than torch at small steps.
        for so_far, ended in zip(returns, rollout.ended.numpy(), strict=True):
            so_far += self.gamma * self.running
            self.running[:] = so_far * ~ended
        self.returns.observe(torch.as_tensor(returns)[rollout.real][:, None])
        # The floor keeps rewards that hardly vary, like 100 +- 1, from all becoming huge.
        spread = self.returns.var.sqrt().maximum(self.returns.mean.abs() / 5)
        # No centring: a shift in the rewards would change whether staying alive pays.
        return (rollout.reward / spread).nan_to_num(0)


class Adam(nn.Module):
    """Adam (Kingma and Ba, 2015), written out because torch.optim's would split the compiled graph.

    weights -= lr * m / (sqrt(v) + eps), where m and v are debiased running means of g and g^2
    """

    def __init__(self, agent: Agent, lr_scales: dict[nn.Parameter, float]) -> None:
        super().__init__()
        self.weights = [x for x in agent.parameters() if x.requires_grad]
        self.lr_scales = [lr_scales.get(x, 1) for x in self.weights]
        self.sizes = [x.numel() for x in self.weights]
        self.m, self.v = (nn.Buffer(torch.zeros(sum(self.sizes))) for _ in range(2))
        self.count = nn.Buffer(torch.tensor(0))
        self.lr = nn.Buffer(torch.tensor(0.0))  # As a tensor it changes without a recompile.
        self.to(self.weights[0].device)

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of the loss for all the weights, as one vector."""
        grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        return torch.cat([x.flatten() for x in grads])

    def step(self, grad: Tensor, max_grad_norm: float) -> None:
        grad = grad * (max_grad_norm / (grad.norm(dim=-1, keepdim=True) + 1e-6)).clamp(max=1)
        self.count.add_(1)
        self.m.lerp_(grad, 1 - 0.9)
        self.v.lerp_(grad.square(), 1 - 0.99)  # The usual 0.999 would not forget a bad start.
        # Both means start at 0, so early on they are too small by these factors.
        m, v = self.m / (1 - 0.9**self.count), self.v / (1 - 0.99**self.count)
        changes = (self.lr * m / (v.sqrt() + 1e-5)).split(self.sizes, dim=-1)
        with torch.no_grad():
            for weight, change, scale in zip(self.weights, changes, self.lr_scales, strict=True):
                weight.sub_(scale * change.view_as(weight))


def trainable(agent: Agent) -> set[nn.Parameter]:
    return {weight for weight in agent.parameters() if weight.requires_grad}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as one compiled graph. If that fails, it says so and runs as it is."""
    print("The first update waits for the compiler. Later launches reuse its work.", flush=True)
    torch.compiler.reset()  # Graphs of earlier runs here count towards a limit.
    torch._dynamo.config.trace_autograd_ops = True  # This lets the gradient into the graph.
    options: Any = {"cpp.use_decompose_tanh": True, "size_asserts": False}  # Each saves some time.
    options["triton.cudagraphs"] = torch.cuda.is_initialized()
    # The first call is plain, as the compiler cannot follow torch's first search for a KL formula.
    now, fast = function, torch.compile(function, fullgraph=True, options=options)

    def call(*arguments: Any) -> Any:
        nonlocal now, fast
        try:
            chosen, now = now, fast
            return chosen(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            print(f"Cannot compile, so running uncompiled and slower: {repr(error)[:100]}")
            now = fast = function
        return function(*arguments)  # A real bug comes up again here, with its own traceback.

    return call


def vectorise(make: Callable[[], gym.Env], agent: Agent, args: Args) -> VectorEnv:
    """N environments from make(), for `learn`. They take and give flat arrays."""
    space, masks, trainer = agent.space, agent.masks, os.getpid()  # No network is sent along.
    to_env, flat = masks.actions, spaces.Box(-np.inf, np.inf, (masks.actions.size,))
    shaping = gym.wrappers.TransformAction
    makers = [lambda: FlatEnv(shaping(make(), to_env, flat), space, trainer, masks)] * args.num_envs
    # The default mode spends a step on each restart, from which nothing can be learned.
    if args.async_envs:
        return AsyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    envs = SideBySide(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    instances = {id(env.unwrapped) for env in envs.envs}
    require(len(instances) == args.num_envs, "the environments are one instance. Make each anew.")
    return envs


class SideBySide(SyncVectorEnv):
    def step(self, actions: Any) -> Any:
        """As Gymnasium's step, but faster, because observations here are always flat."""
        rows, info = [], dict[str, Any]()
        for i, env in enumerate(self.envs):
            obs, reward, terminated, truncated, own = env.step(actions[i])
            if terminated or truncated:
                self._add_info(info, {"final_obs": obs, "final_info": own}, i)
                obs, own = env.reset()
            self._add_info(info, own, i)
            rows.append((obs, reward, bool(terminated), bool(truncated)))
        return *map(np.array, zip(*rows, strict=True)), info


class FlatEnv(gym.Wrapper):
    """Flattens, and so copies, each observation before a restart can overwrite it."""

    def __init__(self, env: gym.Env, space: gym.Space, trainer: int, masks: "Masks") -> None:
        super().__init__(env)
        self.space, self.trainer, self.metadata = space, trainer, env.metadata | {"flat": True}
        self.observation_space = spaces.Box(-np.inf, np.inf, (count_features(space),), np.float64)
        self.masks, self.method = masks, mask_method(env)
        self.steps_to_cut = 0  # The Simulator sets this, to stagger the copies.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None and os.getpid() != self.trainer:
            seed_everything(seed)  # Or all processes would draw the same global random numbers.
            vars(sys.modules[__name__])["RunError"] = RunError  # Or it could not be sent back.
        self.steps_to_cut = self.steps_to_cut if seed is None else 0  # A seed starts a new run.
        obs, info = self.env.reset(seed=seed, options=options)
        return flatten(self.space, obs), self.mask(obs, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, self.last_info = self.env.step(action)
        self.steps_to_cut -= 1
        truncated = truncated or self.steps_to_cut == 0
        reward = reward if isinstance(reward, float) else numbers(reward, (), "reward")
        # Gathering infos is slow, so only the mask or an episode's last numbers are passed on.
        items = self.last_info.items() if terminated or truncated else ()
        info = {key: float(x) for key, x in items if isinstance(x, Real | np.bool_)}
        info = info if terminated or truncated else self.mask(obs, self.last_info)
        return flatten(self.space, obs), reward, terminated, truncated, info

    def mask(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = self.masks.find(obs, info, self.method)
        return {} if mask is None else {"illegal": self.masks.read(mask)}


class Simulator:
    """Steps any VectorEnv, however it restarts. `obs` (N, D) holds what to act on next."""

    def __init__(self, envs: Any, agent: Agent, args: Args, steps: int) -> None:
        self.envs, self.n, mode = envs, envs.num_envs, envs.metadata.get("autoreset_mode")
        self.late = mode in (AutoresetMode.NEXT_STEP, "NextStep")  # A restart takes a step.
        known = self.late or mode in (AutoresetMode.SAME_STEP, "SameStep")
        require(known, 'give the simulator its own metadata, and set metadata["autoreset_mode"].')
        require(args.num_steps > self.late, "--num-steps must be 2 or more, as restarts take one.")
        require(self.n == args.num_envs, f"num_envs is {args.num_envs}, but there are {self.n}.")
        self.flat = envs.metadata.get("flat", False)  # Whether they come from `vectorise`.
        own = envs.single_observation_space  # Equal Dicts can differ in order. The agent's counts.
        self.space = agent.space if own == agent.space else own
        self.masks, self.method = agent.masks, None if self.flat else mask_method(envs)
        # With seed + i for environment i, runs 1 and 2 would share most of their seeds.
        seeds = np.random.default_rng([args.seed, steps]).integers(2**30, size=1 + self.n)[1:]
        takes_list = self.flat or isinstance(envs, SyncVectorEnv | AsyncVectorEnv)
        self.first, info = envs.reset(seed=seeds.tolist() if takes_list else int(seeds[0]))
        self.obs, self.restarting = flatten(self.space, self.first, self.n), np.zeros(self.n, bool)
        self.illegal = self.read_masks(self.first, info)
        self.score, self.length = np.zeros(self.n), np.zeros(self.n, int)  # Of running episodes.
        self.finished: tuple[list[float], list[int], dict[str, list[float]]] = [], [], {}
        self.scored: list[np.ndarray] = []  # Where episodes ended that were not cut short.
        # A shorter episode fits in a rollout, and of a longer one the run has too few to spare.
        longest = args.num_iterations * args.num_steps // 4 if args.stagger and self.flat else 0
        self.worth_staggering = range(args.num_steps + 1, longest)
        self.steps_to_cut = np.zeros(self.n, int)  # Each copy cuts its episode when this hits 0.

    def step(self, action: np.ndarray) -> tuple[np.ndarray, ...]:
        """Gives (reward, next_obs, terminated, ended, real), each with N rows."""
        obs, reward, terminated, truncated, info = self.envs.step(as_given(action, self.first))
        reward = numbers(reward, (self.n,), "reward")
        if not self.flat:
            flags = (numbers(x, (self.n,), "flag") != 0 for x in (terminated, truncated))
            terminated, truncated = flags
        before, self.obs, real = self.obs, flatten(self.space, obs, self.n), ~self.restarting
        self.illegal = self.read_masks(obs, info)
        reward, ended = reward * real, (terminated | truncated) & real
        self.score += reward
        self.length += real
        self.last, self.restarting, next_obs = (info, ended), ended & self.late, self.obs.copy()
        self.steps_to_cut -= 1
        self.scored.append(ended & (self.steps_to_cut != 0))
        if ended.any():
            # Stagger copies that run in step, or each update sees just one stretch of the episode.
            if ended.mean() > 0.5 and int(self.length.max()) in self.worth_staggering:
                self.steps_to_cut = self.length * np.arange(self.n) // self.n
                self.envs.unwrapped.set_attr("steps_to_cut", self.steps_to_cut.tolist())
            self.finish(self.scored[-1], info.get("final_info", info))
            self.score[ended] = self.length[ended] = 0
        if ended.any() and not self.late:  # There, obs already belongs to the next episode.
            final = info.get("final_obs", info.get("final_observation"))
            if final is None:
                warnings.warn("No final_obs: bootstrapping from the step before.", stacklevel=1)
                next_obs[ended] = before[ended]
            elif isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
                next_obs[ended] = [flatten(self.space, final[i]) for i in ended.nonzero()[0]]
            else:
                rows = tree_map(lambda x: x[ended], final)
                next_obs[ended] = flatten(self.space, rows, ended.sum())
        return reward, next_obs, terminated, ended, real

    def info(self, key: str) -> np.ndarray:
        """A number (N,) from the last step's info, such as a cost. It is 0 where none was given."""
        if self.flat:
            infos = self.envs.unwrapped.get_attr("last_info")
            return numbers([info.get(key, 0) for info in infos], (self.n,), key).astype(np.float32)
        info, ended = self.last
        infos = info.get("final_info", info), info  # Where an episode ended, and elsewhere.
        final, usual = (numbers(x.get(key, np.zeros(self.n)), (self.n,), key) for x in infos)
        return np.where(ended, final, usual).astype(np.float32)

    def read_masks(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        """The illegal choices of the N environments, which are all False if there is no mask."""
        if self.flat and "illegal" in info:
            return info["illegal"]
        return self.masks.read(self.masks.find(obs, info, self.method), self.n)

    def finish(self, ended: np.ndarray, info: dict[str, Any]) -> None:
        returns, lengths, infos = self.finished
        returns += self.score[ended].tolist()
        lengths += self.length[ended].tolist()
        for key, column in info.items():  # Gymnasium marks under _key which environments gave key.
            if getattr(column, "shape", None) == ended.shape and not str(key).startswith("_"):
                for x in column[ended & np.asarray(info.get(f"_{key}", True))].tolist():
                    if isinstance(x, Real | np.bool_):
                        infos.setdefault(key, []).append(float(x))

    def report(self, steps: int, losses: dict, lr: float, reward: Tensor) -> Progress:
        """The progress, with the episodes that have ended since the last call."""
        finished, self.finished = self.finished, ([], [], {})
        means = {name: x.float().mean().item() for name, x in losses.items()}
        ended, self.scored = torch.as_tensor(np.array(self.scored)), []
        return Progress(steps, *finished, means, lr, reward, ended)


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
        index = (numbers(obs, n + (space.shape or ()), "observation") - space.start).reshape(*n, -1)
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        hot = np.concatenate([index[..., [i]] == np.arange(m) for i, m in enumerate(counts)], -1)
        if hot.sum() == index.size:
            return hot.astype(float)
    elif is_minigrid(space):
        return flatten_grid(space, obs, *n)
    elif isinstance(space, spaces.Dict):
        if isinstance(obs, Mapping) and {*space} <= {*obs} <= {*space, "action_mask"}:
            return np.concatenate([flatten(space[key], obs[key], *n) for key in space], -1)
    elif isinstance(space, spaces.Tuple):
        return np.concatenate([flatten(*part, *n) for part in zip(space, obs, strict=True)], -1)
    else:  # The rare spaces, such as Text and OneOf.
        rows = [spaces.flatten(space, x) for x in obs] if n else spaces.flatten(space, obs)
        return numbers(rows, (*n, spaces.flatdim(space)), "observation")
    raise RunError(f"the environment gave the observation {obs}, which is not in {space}.")


def count_features(space: Any) -> int:
    return spaces.flatdim(space["image"]) // 3 * 20 if is_minigrid(space) else spaces.flatdim(space)


def is_minigrid(space: Any) -> bool:
    """Whether observations are MiniGrid's cell codes, and not the pixels of one of its wrappers."""
    mission = isinstance(space, spaces.Dict) and type(space.get("mission")).__name__
    shape = space["image"].shape if mission == "MissionSpace" else ()
    return shape[2:] == (3,) and max(shape) < 24


def flatten_grid(space: Any, obs: Any, *n: int) -> np.ndarray:
    """Each cell's 11 objects, 6 colours and 3 states one-hot, and no mission text."""
    cells = numbers(obs["image"], n + space["image"].shape, "image").reshape(*n, -1, 3)
    hots = [cells[..., [i]] == np.arange(kinds) for i, kinds in enumerate((11, 6, 3))]
    features = np.concatenate([hot.reshape(*n, -1) for hot in hots], -1, dtype=float)
    require(features.sum() == cells.size, "the image must hold MiniGrid's cell codes.")
    return features


def numbers(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """A checked float64 copy. An environment may write its next step into the same array."""
    x = np.array(value.detach().cpu().double().numpy() if torch.is_tensor(value) else value, float)
    if x.shape != shape and x.squeeze().shape != tuple(size for size in shape if size != 1):
        raise RunError(f"the environment's {name} must have shape {shape}, not {x.shape}.")
    if not math.isfinite(np.vdot(x, x)):  # The sum of squares is the quickest check.
        raise RunError(f"the environment gave a NaN or infinite {name}. Check its step and reset.")
    return x.reshape(shape)


class MixedActions:
    """Turns the policy's actions (..., C + A) into the environment's, however those are nested."""

    def __init__(self, space: Any) -> None:
        self.space, self.choices, self.amounts = space, {}, {}
        for path, part in leaves(space):
            if isinstance(part, spaces.Box):
                self.amounts[path] = BoxActions(part)
            else:
                name = "".join(f"[{key!r}]" for key in path)
                known = isinstance(
                    part, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
                )
                require(known, f"this script cannot take action{name}, in {part}.")
                self.choices[path] = DiscreteActions(part)
        self.columns, self.size = {}, 0  # Where each part lies in the policy's action.
        for path, part in (self.choices | self.amounts).items():
            begin, self.size = self.size, self.size + math.prod(part.space.shape)
            self.columns[path] = slice(begin, self.size)
        # All choices get M logits, so those with fewer options have some that stand for nothing.
        counts = np.array([n for part in self.choices.values() for n in part.counts], int)
        self.absent = np.arange(counts.max(initial=1)) >= counts[:, None]  # (C, M)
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

    def __init__(self, space: Any) -> None:
        remedy = "Use ppo_discrete.py for discrete ones, and ppo_general.py for a Dict or a Tuple."
        require(isinstance(space, spaces.Box), f"this script takes no actions in {space}. {remedy}")
        low, high = np.array([space.low, space.high], dtype=np.float64).clip(-1e30, 1e30)
        self.space, self.bounded = space, high - low < 1e9  # Huge bounds stand for none.
        self.centre = np.where(self.bounded, (high + low) / 2, np.clip(0, low, high))
        self.radius = np.where(self.bounded, (high - low) / 2, 1)

    def __call__(self, action: np.ndarray) -> np.ndarray:
        action = self.centre + self.radius * action.reshape(action.shape[:-1] + self.space.shape)
        action = action if self.space.dtype.kind == "f" else action.round()
        return np.asarray(action.clip(self.space.low, self.space.high), dtype=self.space.dtype)


class DiscreteActions:
    """Turns the policy's choices, which count from 0, into those of one discrete space."""

    def __init__(self, space: Any) -> None:
        self.space, self.start = space, np.broadcast_to(getattr(space, "start", 0), space.shape)
        if isinstance(space, spaces.MultiBinary):
            self.counts = np.full(self.start.size, 2)
        else:
            self.counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)

    def __call__(self, choice: np.ndarray) -> np.ndarray:
        shaped = choice.astype(int).reshape(choice.shape[:-1] + self.start.shape)
        return (self.start + shaped).astype(self.space.dtype)


class Masks:
    """Finds the environment's mask of legal actions, and turns it into the illegal choices."""

    def __init__(self, actions: MixedActions, where: str) -> None:
        self.actions, self.absent, self.where = actions, actions.absent, where

    def find(self, obs: Any, info: dict[str, Any], method: Callable | None = None) -> Any:
        """The first mask that there is: in info, in obs, or from env.action_masks()."""
        if info.get("action_mask") is not None or self.where == "info":
            return info.get("action_mask")
        if isinstance(obs, dict) and "action_mask" in obs:
            return obs["action_mask"]
        return method() if method else info.get("action_masks")

    def given(self, obs: Any, info: dict[str, Any] | None, needed: bool) -> np.ndarray:
        """The illegal choices, from what `act` was given. An action_mask of None allows all."""
        mask = self.find(obs, info or {})
        found = mask is not None or "action_mask" in (info or {})
        remedy = 'Call act(obs, info), or act(obs, {"action_mask": mask}).'
        require(found or not needed, f"this agent learned with a mask, and got none. {remedy}")
        return self.read(mask)

    def read(self, mask: Any, *n: int) -> np.ndarray:
        """The illegal choices (C, M), or (n, C, M), from masks as action_space.sample takes."""
        legal = np.zeros(n + self.absent.shape, bool)
        if mask is None or not self.actions.choices:
            return legal
        flags = self.flags(mask, self.actions.space, (), *n)
        fits = flags.shape[-1] == np.count_nonzero(~self.absent)
        require(fits, "the action_mask does not fit the actions. Give one flag for each choice.")
        legal[..., ~self.absent] = flags
        # Some action has to be sent, so a dimension with no legal choice may take any.
        return ~legal & legal.any(-1, keepdims=True)

    def flags(self, mask: Any, space: Any, path: tuple[Any, ...], *n: int) -> np.ndarray:
        """A flag for each choice in `space`, the part of the action that `path` leads to."""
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
        require((flags >= 0).all(), "an action_mask has 1 for a legal choice, and 0 for others.")
        if isinstance(space, spaces.MultiBinary) and flags.shape[-1] == math.prod(space.shape):
            flags = np.stack([flags != 1, flags != 0], -1).reshape(*n, -1)  # 2 leaves a bit free.
        return flags


def has_rows(mask: Any) -> bool:
    """Whether a batch of masks holds one for each environment, and not a batch for each part."""
    if isinstance(mask, tuple):
        return getattr(mask[0], "ndim", 0) == 1 and not has_rows(mask[0])
    return isinstance(mask, list) or getattr(mask, "dtype", None) == np.dtype(object)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """What gives the masks, if the environment, a wrapper or each copy has `action_masks`."""
    if hasattr(env, "action_masks"):
        return lambda: masks() if callable(masks := env.action_masks) else masks
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        has_masks = all(env.call("has_wrapper_attr", "action_masks"))
        return (lambda: list(env.call("action_masks"))) if has_masks else None
    return mask_method(env.env) if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else None


def spaces_of(env: Any) -> tuple[gym.Space, gym.Space]:
    """The observations and the actions of one copy."""
    inherited = isinstance(env, gym.Env) and env.has_wrapper_attr("obs_rms")
    if inherited or "NormalizeObservation" in str(env):
        print("NormalizeObservation's statistics are not saved with the agent.")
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
AGENT_SETTINGS = {"memory", "critic_only", "hidden_size", "norm_obs", "init_noise"}


def prepare(agent: Agent, args: Args) -> None:
    """Refuse what `learn` cannot work with, and point out what the user will not have meant."""
    check_settings(args)
    for name in AGENT_SETTINGS | {"action_masks"}:
        kept = getattr(args, name) in (getattr(agent.args, name), getattr(Args, name))
        require(kept, f"the agent was built with another {name}. Give the same, or leave it out.")
    torch.set_num_threads(args.threads)
    if (args.batch_size > 8192 or agent.eyes) and platform.libc_ver()[0] == "glibc":
        # Linux's malloc hands large tensors back to the system, and that is slow.
        for option, value in (-4, 0), (-1, 2**31 - 1):  # M_MMAP_MAX and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)
    if not agent.bounded.all():
        print("Actions with no bounds are not scaled, so the agent tries only values near 0.")


def check_settings(args: Args) -> None:
    """Hold each setting to its kind, and refuse sizes that cannot work."""
    for name, kind in get_type_hints(Args, include_extras=True).items():
        x, flag = getattr(args, name), "--" + name.replace("_", "-")
        vars(args)[name] = x = x.item() if isinstance(x, np.generic) else x  # From NumPy's kinds.
        kind = get_args(kind)[0] if type(None) in get_args(kind) and x is not None else kind
        if kind is bool or get_origin(kind) is Literal:
            choices = get_args(kind) or (True, False)
            require(x in choices, f"{flag} must be one of {choices}, not {x!r}.")
        elif get_origin(kind) is Annotated:
            number, least, most = get_args(kind)
            fits = isinstance(x, Integral if number is int else Real) and least <= x <= most
            noun = "a whole number" if number is int else "a number"
            require(fits, f"{flag} must be {noun} from {least:g} to {most:g}, not {x!r}.")
    rollout = f"a rollout of {args.batch_size} steps (--num-envs x --num-steps)"
    require(args.num_iterations, f"--total-timesteps {args.total_timesteps} must cover {rollout}.")
    require(args.batch_size <= 2e7, f"{rollout} is over the limit of 20 million.")
    require(args.num_minibatches <= args.batch_size, f"--num-minibatches must fit {rollout}.")
    require(not args.async_envs or args.num_envs <= 1024, "--async-envs takes 1024 at most.")


def check_finite(*modules: nn.Module) -> None:
    finite = all(x.isfinite().all() for m in modules for x in (*m.parameters(), *m.buffers()))
    require(finite, "the loss became NaN or infinite. Try a lower --learning-rate.")


# ---- Plumbing: run folders, checkpoints, evaluation and the command line -------------------------
# Nothing above needs any of this, so its imports stand here.
# ruff: noqa: E402

import ast
import hashlib
import importlib
import io
import json
import re
import shlex
import time
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from dataclasses import replace
from importlib.machinery import PathFinder

import filelock
import tyro
from PIL import Image
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT, FORMAT = "ppo_general", 3  # A checkpoint says who wrote it, and in which layout.
FILE = Path(globals().get("__file__", os.devnull))  # A notebook has no file.
TEXT = FILE.read_text("utf-8").encode()
SOURCE = hashlib.sha256(TEXT).hexdigest()[:12]  # Reports tell edited copies apart by this.
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
OLDER_SETTINGS: dict[str, Any] = {}
FREE_SETTINGS = {"run_dir", "total_timesteps", "device", "threads", "compile", "async_envs"}


def train(args: Args, checkpoint: dict[str, Any] | None = None) -> tuple[Agent, dict[str, Any]]:
    """Train an agent. Returns it, and the results that the run's result.json holds."""
    checkpoint = {"counters": (0, 0.0, 0.0), "state": {}} | (checkpoint or {})
    check_settings(args)
    steps = checkpoint["counters"][0]
    require(steps <= args.total_timesteps, f"the run has {steps} steps. Raise --total-timesteps.")
    torch.set_num_threads(args.threads)
    seed_everything(int(np.random.default_rng([args.seed, steps]).integers(2**31)))
    agent = make_agent(args, checkpoint).to("cpu" if args.device == "auto" else args.device)
    training = Training(agent, args)
    with closing(make_envs(agent, args)) as envs, Run(args, checkpoint, agent, training) as run:
        for progress in learn(agent, envs, args, training):
            run.log(progress)
        return agent, run.save()


def make_agent(args: Args, checkpoint: dict[str, Any]) -> Agent:
    """A new agent, or the checkpoint's, which must act as it did when it was saved."""
    with closing(make_env(args)) as env:
        inner = env
        while hasattr(inner, "env") and not hasattr(inner, "obs_rms"):
            inner = inner.env
        fault = "NormalizeObservation's statistics are not saved. Drop it, and use --norm-obs."
        require("settings" in checkpoint or not hasattr(inner, "obs_rms"), fault)
        agent = Agent(env, args).eval()
    source = ["*", *checkpoint.get("sources", [])][-1]
    own = f"If an edited copy trained it, use script-{source}.py in the run's folder."
    try:
        agent.load_state_dict(checkpoint["state"].get("agent", agent.state_dict()))
    except RuntimeError as error:
        raise RunError(f"the saved networks do not fit this script or task. {own}") from error
    if checkpoint.get("masked"):  # Another task may have no masks.
        agent.masked = args.env_id == checkpoint["settings"]["env_id"]
    if "probes" in checkpoint and not acts_as_before(agent, checkpoint):
        fault = "the agent does not act as it did: a space or the script has changed."
        saved, harmless = checkpoint["settings"], {"max_episode_steps": 0, "render_mode": 0}
        asked = args.env_kwargs | harmless != saved["env_kwargs"] | harmless
        asked |= (args.env_id, args.action_masks) != (saved["env_id"], saved["action_masks"])
        require(asked, f"{fault} {own}")
        print(f"Warning: {fault}", file=sys.stderr)
    return agent


def acts_as_before(agent: Agent, checkpoint: dict[str, Any]) -> bool:
    observations, then, features = checkpoint["probes"]
    if checkpoint["sources"][-1:] == [SOURCE]:  # Its draws may depend on more than is saved.
        observations, then = observations[:16], then[:16]
    with suppress(ValueError, RuntimeError):  # Failing at them is acting otherwise too.
        if features != flatten(agent.space, observations[0]).tolist():
            return False  # The parts of an observation come in another order.
        size = (then - then[:16].mean(0)).abs()
        slack = 0.01 * (size + size[:16].amax(0)) + 1e-5 * then.abs()
        same = (probe(agent, observations) - then).abs() <= slack
        return int(same.all(1).sum()) >= len(then) - 1  # Another CPU's rounding may tip one choice.
    return False


@torch.random.fork_rng(devices=[])
def probe(agent: Agent, observations: list[Any]) -> Tensor:
    """The agent's likeliest actions at 16 raw observations, and seeded draws at any more."""
    torch.default_generator.manual_seed(0)
    raw = enumerate(tree_map_only(Tensor, Tensor.numpy, observations))
    agent.reset()
    actions = [agent.act(obs, {"action_mask": None}, sample=i >= 16) for i, obs in raw]
    agent.reset()
    return torch.tensor(np.array([np.concatenate(tree_leaves(x), None) for x in actions], float))


def make_env(args: Args, num_envs: int = 1, render: bool = False) -> Any:
    """One environment or, if it is batched, a VectorEnv of `num_envs` copies."""
    module, _, name = args.env_id.rpartition(":")
    # These families exist only once their package is imported.
    packages = {"ALE": "ale_py", "BabyAI": "minigrid", "MiniGrid": "minigrid"}
    if module := module or packages.get(re.split("[-/]", name)[0], ""):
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


def make_envs(agent: Agent, args: Args) -> VectorEnv:
    """The environments that `train` learns in. ppolab puts its workers in this place."""
    if not isinstance(env := make_env(args, args.num_envs), gym.Env):
        return env
    env.close()
    return vectorise(lambda: make_env(args), agent, args)


class Run(ExitStack):
    """A run's folder, with its curves, checkpoint and result. ppolab extends `log`."""

    def __init__(self, args: Args, checkpoint: dict, agent: Agent, training: Training) -> None:
        super().__init__()
        self.settings = tree_map_only(np.generic, np.generic.item, vars(args) | {"run_dir": None})
        leaves = tree_leaves(self.settings, lambda x: type(x) not in (dict, list, tuple))
        plain = {*map(type, leaves)} <= {bool, int, float, str, type(None)}
        require(plain, "a checkpoint cannot hold these env_kwargs. Use numbers, text and lists.")
        self.args, self.agent, self.scoreboard = args, agent, Scoreboard()
        self.parts = {name: x for name, x in vars(training).items() if hasattr(x, "state_dict")}
        self.parts |= {"agent": agent, "scoreboard": self.scoreboard}
        for name in checkpoint["state"].keys() - {"agent"}:
            self.parts[name].load_state_dict(checkpoint["state"][name])
        self.steps, self.seconds, self.sps = checkpoint["counters"]
        training.steps = self.steps
        self.sources = checkpoint.get("sources", [])  # Each text that has trained the run.
        self.ending = checkpoint.get("ending", [])  # The last tenth: (steps, total, episodes).

        self.folder = self.claim_folder(checkpoint)
        write_atomically(self.folder / f"script-{SOURCE}.py", TEXT)
        if self.steps:  # TensorBoard orders its files by the second in which they began.
            time.sleep(1 - time.time() % 1)
        # purge_step hides any curves that were logged after the checkpoint.
        self.writer = SummaryWriter(self.folder, purge_step=self.steps + 1, flush_secs=1)
        self.callback(self.writer.close)
        self.writer.add_text("settings", f"    {self.settings}", self.steps)  # Not as Markdown.
        print(f"Saving to {self.folder}", flush=True)
        self.last_step = args.num_iterations * args.batch_size
        pause = 0.1 if sys.stderr.isatty() else 30  # A log file gets a line only now and then.
        bar = tqdm(total=self.last_step, initial=self.steps, mininterval=pause, delay=pause)
        self.bar = self.enter_context(bar)
        self.started, self.next_save = time.perf_counter() - self.seconds, -math.inf
        self.warm: tuple[int, float] | None = None  # The steps and seconds after the first update.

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
            free = read_checkpoint(folder)["counters"] == checkpoint["counters"]
        else:  # Logs beside a copy of a script are those of a run that never got going.
            foreign = any(folder.glob("events.out.*")) and not any(folder.glob("script-*.py"))
            free = not foreign and not (folder / "result.json").exists()
        require(free, f"{folder} already holds a run. --resume it, or pick another --run-dir.")
        return folder

    def log(self, progress: Progress) -> None:
        # TensorBoard shows one point a step, so each episode goes to the step at which it ended.
        ends = self.steps + 1 + np.flatnonzero(progress.ended.numpy())
        if self.args.num_envs > 64:  # So many would be slow to write: they share the last step.
            ends += -ends % self.args.num_envs
        places, point, counts = np.unique(ends, return_inverse=True, return_counts=True)
        for tag, x in ("return", progress.returns), ("length", progress.lengths):
            for step, mean in zip(places, np.bincount(point, x) / counts, strict=True):
                self.writer.add_scalar(f"charts/episodic_{tag}", mean, step)
        self.scoreboard.add(progress.returns)
        if progress.returns:
            self.ending = [x for x in self.ending if x[0] > 0.9 * progress.steps]
            self.ending.append((progress.steps, sum(progress.returns), len(progress.returns)))
        self.sources = [*dict.fromkeys([*self.sources, SOURCE])]

        self.bar.set_postfix(reward_100=self.scoreboard.summary()["reward_100"], refresh=False)
        self.bar.update(progress.steps - self.steps)
        self.steps, self.seconds = progress.steps, time.perf_counter() - self.started
        steps, seconds = self.warm or (0, 0.0)  # The speed leaves out the wait for the compiler.
        self.sps = (self.steps - steps) / (self.seconds - seconds)
        if progress.losses and not self.warm:
            self.warm = self.steps, self.seconds
        curves = {"charts/SPS": self.sps, "charts/learning_rate": progress.learning_rate}
        curves |= {f"losses/{name}": x for name, x in progress.losses.items()}
        curves |= {f"info/{name}": np.mean(x) for name, x in progress.info.items()}
        for tag, value in curves.items():
            self.writer.add_scalar(tag, value, self.steps)
        # Saving this often, and only between updates, leaves nothing to do on Ctrl-C or a crash.
        if (now := time.perf_counter()) > self.next_save:
            self.save()
            self.next_save = now + max(1, 20 * (time.perf_counter() - now))  # 5% of the time.

    def save(self) -> dict[str, Any]:
        """Write the checkpoint and the result, and return the result."""
        checkpoint = {
            "script": SCRIPT,
            "format": FORMAT,
            "settings": self.settings,
            "counters": (self.steps, self.seconds, self.sps),
            "state": {name: part.state_dict() for name, part in self.parts.items()},
            "masked": self.agent.masked,
            "sources": self.sources,
            "ending": self.ending,
        }
        with suppress(OverflowError, RunError):  # Some spaces have bounds too wide to draw from.
            space, arrays = deepcopy(self.agent.space), (np.ndarray, np.number)
            count = 32 if self.agent.device.type == "cpu" else 16  # A GPU draws other noise.
            drawn = tree_map_only(arrays, torch.tensor, [space.sample() for _ in range(count)])
            for obs in drawn if is_minigrid(space) else []:
                obs["image"] %= 3  # Its space allows far more than its cell codes.
            features = flatten(space, drawn[0]).tolist()
            checkpoint["probes"] = drawn, probe(self.agent, drawn), features
        names = {"torch", "numpy", "gymnasium", "mujoco", "ale_py", "minigrid"} & sys.modules.keys()
        result = self.scoreboard.summary() | {
            "reward_last_tenth": last_tenth(self.ending),
            "script": SCRIPT,
            "file": FILE.name,
            "source": "+".join(self.sources) or None,
            "run_dir": str(self.folder),
            "steps": self.steps,
            "finished": self.steps >= self.last_step,
            "seconds": self.seconds,
            "sps": self.sps,
            "settings": self.settings,
            "versions": {name: str(sys.modules[name].__version__) for name in sorted(names)},
        }
        self.writer.flush()
        torch.save(checkpoint, buffer := io.BytesIO())
        write_atomically(self.folder / "checkpoint.pt", buffer.getvalue())
        write_atomically(self.folder / "result.json", json.dumps(result, indent=2).encode())
        return result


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


def last_tenth(ending: list[tuple[int, float, int]]) -> float | None:
    return sum(x[1] for x in ending) / sum(x[2] for x in ending) if ending else None


def write_atomically(path: Path, data: bytes) -> None:
    """Whenever the process or the machine dies, the file is either all old or all new."""
    with path.with_suffix(".tmp").open("wb") as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
    for _ in range(100):  # Windows refuses while another process is reading the file.
        with suppress(PermissionError):
            return os.replace(draft.name, path)
        time.sleep(0.05)
    os.replace(draft.name, path)


def read_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    path = Path(run_dir, "checkpoint.pt").expanduser()
    # torch.load does not look at the checksums.
    whole = zipfile.is_zipfile(path) and not zipfile.ZipFile(path).testzip()
    require(whole, f"{path} is missing or damaged. Give the folder of a run.")
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    script = checkpoint.get("script", "another program")
    require(script == SCRIPT, f"{path} was written by {script}. Open it with that.")
    require(checkpoint["format"] <= FORMAT, f"{path} needs a newer {SCRIPT}.py.")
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
    # An id can name a module, and importing that runs its code.
    module, places = args.env_id.rpartition(":")[0], sys.path
    if module and module not in sys.modules and "env_id" not in changes:
        for part in module.split("."):  # Find each package on the way, and import none.
            spec = PathFinder.find_spec(part, places)
            parents = Path(spec.origin).resolve().parents if spec and spec.origin else []
            inside = Path(run_dir).expanduser().resolve() in parents
            require(not inside, f"to trust its code, add --env-id {shlex.quote(args.env_id)}")
            places = list(spec.submodule_search_locations or []) if spec else []
        print(f"Importing the module {module!r}, which the run names.", file=sys.stderr, flush=True)
    return args, checkpoint


def merge(old: Any, new: Any) -> Any:
    """old | new, and the same again for the dicts inside them."""
    both = isinstance(old, dict) and isinstance(new, dict)
    return old | {key: merge(old.get(key), x) for key, x in new.items()} if both else new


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
    if video := video and Path(video).expanduser():
        new = video.suffix.lower() == ".gif" and video.parent.is_dir() and not video.exists()
        require(new, f"--video must name a new .gif file in a folder that exists, not {video}.")
    args, checkpoint = reopen(run_dir, changes, AGENT_SETTINGS)
    with ExitStack() as stack, torch.random.fork_rng(range(torch.cuda.is_initialized())):
        stack.callback(np.random.set_state, np.random.get_state())  # The caller gets these back.
        stack.callback(random.setstate, random.getstate())
        agent = make_agent(args, checkpoint)
        seed_everything(args.seed)
        env = stack.enter_context(closing(make_env(args, render=bool(video))))
        first = play(agent, env, sample, args.seed)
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
        if (mask := agent.masks.find(obs, info or {}, method)) is not None:
            info = {"action_mask": mask}
        action = agent.act(obs, info, sample)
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
    fps, frames = env.metadata.get("render_fps") or 30, []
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
    kwargs, rest = {}, iter(words)
    names = {"true": "True", "false": "False", "none": "None", "null": "None"}
    names |= {"inf": "1e999", "-inf": "-1e999"}
    for word in rest:
        key, equals, text = word.partition("=")
        text = text if equals else next(rest, "")
        require(key.isidentifier() and (equals or text), f"--env-kwargs needs key=value: {word}")
        try:  # In brackets, so that a # starts no comment, and a comma makes no tuple.
            [kwargs[key]] = ast.literal_eval(f"[{names.get(text.lower(), text)}]")
        except (SyntaxError, ValueError):
            # As text, "no" would count as true, and a list or a second pair would be lost.
            unclear = re.search(r"(?i)^(n|no|off|disabled?)$|^[\[({]|[,;]| \w+=", text)
            remedy = f"Give true, false, a Python literal, or text as \"{key}='...'\"."
            require(not unclear, f"--env-kwargs cannot read {key}={text}. {remedy}")
            kwargs[key] = text
    return kwargs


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


def run_command(command: Command) -> None:
    require(not (command.resume and command.evaluate), "give --resume or --evaluate, not both.")
    require(command.evaluate or not command.video, "--video needs --evaluate.")
    if folder := command.resume or command.evaluate:
        stays = Path(command.args.run_dir or folder) == folder
        require(stays, f"the run stays in {folder}. Leave --run-dir out.")
        # Read the flags again, with the run's settings as defaults. An empty id was not typed.
        saved, checkpoint = reopen(folder, {"env_id": "", "env_kwargs": {}}, set())
        command = tyro.cli(Command, default=Command(saved))
    args = replace(command.args, env_kwargs=parse_env_kwargs(tree_leaves(command.env_kwargs)))
    changes = {name: x for name, x in vars(args).items() if name != "run_dir" and x != ""}
    if command.evaluate:
        options = command.episodes, command.video, command.sample
        scores = evaluate(command.evaluate, *options, **changes)
        print(f"Return over {len(scores)} episodes: {np.mean(scores):.6g} +- {np.std(scores):.3g}")
        if not command.sample and (score := last_tenth(checkpoint.get("ending", []))) is not None:
            print(f"Training ended at {score:.6g}. To draw actions as it did, add --sample.")
        return
    agent, result = resume(command.resume, **changes) if command.resume else train(args)
    print(f"{result['steps']} steps in {result['seconds']:.0f} s, {result['sps']:.0f} steps/s.")
    if (score := result["reward_last_tenth"]) is not None:
        print(f"Mean return in the run's last tenth: {score:.6g}")
    launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    video = str(Path(result["run_dir"], f"step-{result['steps']}.gif"))
    words = [*launcher, "--evaluate", result["run_dir"]]
    with closing(make_env(agent.args)) as env:
        words += ["--video", video] if "rgb_array" in env.metadata.get("render_modes", []) else []
    print("Watch it:" if video in words else "Test it:", shlex.join(words))


def main() -> None:
    sys.path.append(os.getcwd())  # So that an installed command finds my_module:MyEnv-v0 too.
    try:
        run_command(tyro.cli(Command))
    except gym.error.UnregisteredEnv as error:
        sys.exit(f"error: {error} For an id from a package or a file, give --env-id module:Id.")
    except (RunError, gym.error.Error, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. To go on with a run, give its folder to --resume.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
