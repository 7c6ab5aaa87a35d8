# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.16", "gymnasium[classic-control,mujoco]>=1.4,<2", "numpy>=2", "pillow>=11",
#     "tensorboard>=2.21", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""DiCE: a team of PPO agents that share their experience and are pushed apart.

Each of K agents plays in environments of its own, and all learn from all that was played
(`share`). Fed the same data they would grow alike, so each also earns a reward for acting unlike
the team (`diversity_reward`), measured against slow copies of the policies (`delayed_update`).
Task and diversity each give a gradient, through a clip that is safe with other agents' samples
(`two_side_clip`). The step goes between the two (`fuse_gradients`), halfway if the weight w is 1:

    g_task = gradient of  clip(r, 0, 1 + eps) * adv - beta * KL
    g_div  = gradient of  clip(r, 0, 1 + eps) * diversity return
    direction = unit(unit(g_task) + w * unit(g_div)),  where r = pi(a|s) / pi_collector(a|s)

In our tests the team ends up alike all the same: on a task with four equal goals, all its agents
go to one. With --kl-coef 0 --center-diversity they stay apart there, but they score far worse on
other tasks.

Peng, Sun and Zhou, "Non-local Policy Optimization via Diversity-regularized Collaborative
Exploration", https://arxiv.org/abs/2006.07781

    python dice_ppo.py --env-id Hopper-v5 --run-dir runs/team
    python dice_ppo.py --evaluate runs/team --video best.gif

To learn the algorithm, start at `learn` and read down to "Parts". To use it in a project of your
own, copy all above "Plumbing", and loop over `learn`.

Shapes: K agents, T rollout steps, N environments in all (agent k has the k-th N / K of them),
B samples, D observation features, A action dimensions (or logits), P weights of one agent.
The K agents' networks run as one (`TeamMLP`), so every weight starts with the dimension K.
The slow copies are the paper's target policies, hence `target_actor`.
"""

import ctypes
import math
import os
import platform
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import create_empty_array
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, Normal, kl_divergence
from torch.utils._pytree import tree_leaves, tree_map

# Kinds of number, each with the least and the most that a setting of its kind may be.
Count = Annotated[int, 1, 10**9]
Steps = Annotated[int | float, 1, 1e15]
Fraction = Annotated[float, 0, 1]
Weight = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-30, 1e30]


@dataclass(frozen=True, kw_only=True)
class Args:
    # The run.
    env_id: str = "HalfCheetah-v5"  # A Gymnasium id, or my_module:MyEnv-v0 for one of your own.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For gym.make.
    action_masks: Literal["any", "none"] = "any"  # Whether to apply a mask of legal actions.
    seed: Annotated[int, 0, 2**64] = 1  # The same seed and settings give the same run.
    total_timesteps: Steps = 1_000_000  # Steps of the whole team, rounded down to whole rollouts.
    agent: int | None = None  # Who plays in evaluation, counted from 0. Default: the best.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... For networks this small, auto is the CPU.
    threads: Annotated[int, 1, 4096] = 1  # Torch's CPU threads. More only pay for wide networks.
    compile: bool = True  # Compile the update: a wait at the first launch, then much faster.
    async_envs: bool = False  # Give each environment a process. It pays for slow simulators.
    batched: bool = False  # Step all environments in one call, if the id has a vector_entry_point.

    # The settings of DiCE's paper and of its PPO, many at values of our own.
    num_agents: Annotated[int, 1, 256] = 5  # The team's size.
    num_envs: Count = 20  # Environments of the whole team, a multiple of its size.
    num_steps: Count = 50  # Steps of each environment in a rollout. More give steadier updates.
    update_epochs: Count = 5  # Passes over each rollout. More learn more from it, and drift more.
    num_minibatches: Count = 4  # Gradient steps in each pass.
    learning_rate: Positive | None = None  # Adam's step size. Default: 7e-4, more in a short run.
    gamma: Fraction = 0.995  # Discount: the agent looks about 1 / (1 - gamma) steps ahead.
    gae_lambda: Fraction = 0.9  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    collaborate: bool = True  # Every agent learns from the whole team's samples, not just its own.
    diversity: bool = True  # Fuse the task's gradient with one that drives the agents apart.
    two_side_clip: bool = True  # Cap the ratio for bad actions too. Off gives PPO's clip.
    delayed_update: bool = True  # Measure diversity against slow copies, not the latest policies.
    tau: Fraction = 0.005  # How far the slow copies move to the policies after each rollout.
    diversity_value_network: bool = False  # Judge diversity by a critic and GAE, not by its return.
    norm_adv: bool = False  # Standardise advantages. That loses their size, which fusion uses.
    clip_coef: Positive = 0.3  # How far above 1 the ratio may go and still count.
    kl_coef: Weight = 1.0  # The first weight of the KL penalty. 0 takes the penalty away.
    max_grad_norm: Positive = 10.0  # Longer gradients are shortened to this, agent by agent.
    hidden_size: Annotated[int, 1, 8192] = 64  # Width of the networks' two hidden layers.
    activation: Literal["tanh", "relu"] = "tanh"  # What follows each hidden layer.

    # Additions that many implementations of PPO make.
    anneal_lr: bool = True  # Lower the step size linearly to zero, so that the policy settles.
    kl_target: Positive = 0.03  # The KL from the collectors that each agent's penalty adapts to.
    ent_coef: Weight = 0.0  # Bonus for a random policy. More keeps exploring for longer.
    vf_coef: Weight = 0.5  # Weight of the critic's loss. It hardly matters: Adam ignores scale.
    norm_obs: bool = True  # Give each observation feature mean 0 and spread 1.
    norm_reward: bool = True  # Scale rewards so that returns have a spread of about 1.
    clip_vloss: bool = False  # Keep the critic near its old values too.
    vf_clip_coef: Positive = 0.2  # With --clip-vloss: how far a value may move and still gain.

    # Rarer additions. Some are ours, and the manual gives the sources of the others.
    diversity_weight: Weight = 1.0  # How far diversity turns the step. The paper's bisector is 1.
    center_diversity: bool = False  # Subtract the diversity return's mean.
    stagger: bool = True  # Cut an episode of each environment short, if they all run in step.
    norm_critic: bool = True  # Give the critics LayerNorm and ReLU.
    critic_lr_scale: Positive = 3.0  # The critic's step size, as a multiple of learning_rate.
    std_lr_scale: Positive = 2.0  # The std's step size, as a multiple of learning_rate.
    bound_coef: Weight = 0.1  # Cost of aiming past an action's bounds.
    init_noise: Positive = 1.0  # The first std is this / sqrt(A), where the bounds are -1 and 1.
    init_log_std: Annotated[float, -20, 20] | None = None  # If given, it replaces init_noise.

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
        return self.learning_rate or round(7e-4 * math.sqrt(1000 / rollouts), 5)

    @classmethod
    def paper(cls, env_id: str = env_id, **changes: Any) -> "Args":
        """What --paper gives: its Tables 2 and 3, and its authors' code where those are silent."""
        own: dict[str, Any] = {"hidden_size": 256, "activation": "relu", "init_log_std": 0}
        own |= {"update_epochs": 10, "learning_rate": 1e-4, "anneal_lr": False, "kl_target": 0.01}
        own |= {"gamma": 0.99, "gae_lambda": 1, "norm_obs": False, "norm_reward": False}
        own |= {"stagger": False, "norm_critic": False, "bound_coef": 0}
        own |= {"critic_lr_scale": 1, "std_lr_scale": 1}
        if "Hopper" in env_id or "Walker2d" in env_id:
            own |= {"num_envs": 50, "num_steps": 200, "num_minibatches": 100}
            own["total_timesteps"] = 50_000_000
        else:  # Five agents cannot split its batch of 2048 into fragments of 50, so this is 2000.
            own |= {"num_envs": 40, "num_steps": 50, "num_minibatches": 31}
            own["total_timesteps"] = 20_000_000 if "Humanoid" in env_id else 5_000_000
        return cls(env_id=env_id, **own | changes)


def learn(
    team: "Team", envs: VectorEnv, args: Args, training: "Training | None" = None
) -> Iterator["Progress"]:
    """Train the team in place, and yield the progress after each rollout."""
    prepare(team, args)
    training = training or Training(team, args)  # A run that resumes brings its own.
    # The environments are seeded by the steps so far, so that a second call meets new episodes.
    simulator = Simulator(envs, team, args, training.steps or int(team.normaliser.count))
    fast_update = compiled(update) if args.compile else update

    for iteration in range(training.steps // args.batch_size, args.num_iterations):
        require(trainable(team) == training.weights, "the weights have changed. Call learn anew.")
        lr = args.first_lr * (1 - iteration / args.num_iterations if args.anneal_lr else 1)
        training.actor_adam.lr.fill_(lr)
        training.critic_adam.lr.fill_(lr * args.critic_lr_scale)

        # 1. Play for a while, and scale what the networks will see of it.
        team.eval()  # If you add dropout, it is on only in the update.
        raw = collect(team, simulator, args.num_steps)
        team.masked |= bool(raw.illegal.any())
        if first := team.normaliser.count == 0:  # The first rollout has no statistics to go by.
            team.normaliser.observe(raw.obs)
        rollout = scale(team, training, raw, args)

        # 2. Judge each action for the task, share the samples, and judge them for diversity.
        batch = estimate(team, rollout, args)

        # 3. Make the better ones likelier, with every sample used once in each epoch.
        team.train()
        cosine = torch.zeros(team.size, device=team.device)
        for _ in range(args.update_epochs):
            order = torch.randperm(batch.obs.shape[1], device=team.device)
            for rows in order.tensor_split(args.num_minibatches):
                cosine += fast_update(team, training, batch, rows, args)
        team.eval()

        # 4. Adapt and report. The normaliser has waited, so that the update saw what the team saw.
        delayed_update(team.target_actor, team.actor, args.tau if args.delayed_update else 1)
        losses = diagnose(team, batch, args)
        if not first:
            team.normaliser.observe(raw.obs)
        losses["gradient_cosine"] = cosine / (args.update_epochs * args.num_minibatches)
        if args.kl_coef > 0:
            team.kl_coef.copy_(adapt_kl_coef(team.kl_coef, losses["kl"][:, None], args.kl_target))
        check_finite(team, training.reward_scaler)
        training.steps += args.batch_size
        progress = simulator.report(training.steps, losses, lr, raw.reward)
        training.scoreboard.add(progress)
        team.best.fill_(training.scoreboard.best())
        yield progress


class Training:
    """What `learn` carries from one yield to the next, beside the team. Checkpoints hold it."""

    def __init__(self, team: "Team", args: Args) -> None:
        self.steps, self.weights = 0, trainable(team)
        actors = [*team.actor.parameters(), team.log_std]
        critics = [*team.critic.parameters(), *team.diversity_critic.parameters()]
        # Any weights that you add, such as a shared encoder's, learn from both sides' losses.
        others = [x for x in team.parameters() if x not in {*actors, *critics}]
        self.actor_adam = Adam(actors + others, {team.log_std: args.std_lr_scale})
        self.critic_adam = Adam(critics + others, {})
        self.reward_scaler = RewardScaler(args)
        self.scoreboard = TeamScoreboard(team.size)


# ---- 1. Collect ----------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, D): what the agent saw...
    illegal: Tensor  # (T, N, A): ...the discrete actions that a mask ruled out...
    action: Tensor  # (T, N, A): ...what the agent did...
    reward: Tensor  # (T, N): ...and what it got for that.
    next_obs: Tensor  # (T, N, D): where the action led.
    terminated: Tensor  # (T, N): the task itself ended, so nothing more can be earned.
    ended: Tensor  # (T, N): the episode ended, by terminating or at a time limit.
    real: Tensor  # (T, N): True, unless a batched simulator spent the step on restarting.


@torch.no_grad()
def collect(team: "Team", simulator: "Simulator", num_steps: int) -> Rollout:
    """Play on from where the last rollout stopped. For a step's info, see `Simulator.info`."""
    device, steps = team.device, []
    for _ in range(num_steps):
        obs, illegal = simulator.obs, simulator.illegal  # (N, D) and (N, A)
        seen = team.normaliser(torch.as_tensor(obs)), torch.as_tensor(illegal)
        # Each agent acts in its own environments: (N, ...) -> (K, N / K, ...).
        policy = team.policy(*(x.unflatten(0, (team.size, -1)).to(device) for x in seen))
        action = team.sample(policy).flatten(0, 1).cpu().numpy()  # (N, A), or (N,) if discrete
        reward, next_obs, terminated, ended, real = simulator.step(team.to_env(action))
        steps.append((obs, illegal, action, reward, next_obs, terminated, ended, real))
    return Rollout(*(torch.as_tensor(np.array(x)) for x in zip(*steps, strict=True)))


def scale(agent: "Team", training: Training, raw: Rollout, args: Args) -> Rollout:
    """The rollout as the networks get it: free of the task's units, and on their device."""
    obs, next_obs = agent.normaliser(raw.obs), agent.normaliser(raw.next_obs)
    reward = training.reward_scaler(raw) if args.norm_reward else raw.reward
    rollout = raw._replace(obs=obs, next_obs=next_obs, reward=reward.float())
    return Rollout(*(x.to(agent.device) for x in rollout))


# ---- 2. Estimate the advantages, of the task and of diversity ------------------------------------


class Batch(NamedTuple):
    """Samples to learn from, in one row for each agent."""

    obs: Tensor  # (K, B, D), normalised
    illegal: Tensor  # (K, B, A)
    action: Tensor  # (K, B, A), or (K, B) if discrete
    old_output: Tensor  # (K, B, A): the collector's mean or logits...
    old_std: Tensor  # (K, B, A)
    old_log_prob: Tensor  # (K, B): ...and how likely it found each action.
    adv: Tensor  # (K, B): the advantage, by the collector's critic, which knows those states best.
    target: Tensor  # (K, B): the return that the critic should have predicted.
    old_value: Tensor  # (K, B), by the learner's critic.
    diversity: Tensor  # (K, B): the diversity reward...
    diversity_adv: Tensor  # (K, B): ...and its discounted sum.
    diversity_target: Tensor  # (K, B), for a diversity critic.


@torch.no_grad()
def estimate(team: "Team", rollout: Rollout, args: Args) -> Batch:
    """Give each agent its samples, with their advantages for the task and for diversity."""
    # An agent's row holds its own environments' T steps, end to end: (T, N) -> (K, T * N / K).
    rows = Rollout(*(x.transpose(0, 1).reshape(team.size, -1, *x.shape[2:]) for x in rollout))
    for_task = judge_task(team, rows, args)
    if args.collaborate:
        rows, for_task = Rollout(*map(share, rows)), tuple(map(share, for_task))
    old_value, for_diversity = team.value(rows.obs), judge_diversity(team, rows, args)
    batch = Batch._make([rows.obs, rows.illegal, rows.action, *for_task, old_value, *for_diversity])
    batch = without_restarts(batch, rows.real)

    adv, diversity_adv = batch.adv, batch.diversity_adv
    if args.center_diversity:  # Left positive, it favours every action, which narrows the noise.
        diversity_adv = diversity_adv - diversity_adv.mean(-1, keepdim=True)
    if args.norm_adv:
        adv, diversity_adv = standardise(adv), standardise(diversity_adv)
    return batch._replace(adv=adv, diversity_adv=diversity_adv)


def judge_task(team: "Team", rows: Rollout, args: Args) -> tuple[Tensor, ...]:
    """Each agent judges the actions that it took itself. Gives Batch's old_output to target."""
    output = team.output(rows.obs)
    std = team.log_std.exp().expand(-1, output.shape[1], -1)
    log_prob = team.distribution(output, std, rows.illegal).log_prob(rows.action)
    value, next_value = team.value(rows.obs), team.value(rows.next_obs)
    adv = gae_by_row(rows, value, next_value, args.gae_lambda, args)
    return output, std, log_prob, adv, value + adv


def gae_by_row(rows: Rollout, value: Tensor, next_value: Tensor, lam: float, args: Args) -> Tensor:
    """`gae` for rows (K, B), which are cut into their environments' T steps, and joined again."""
    columns = rows.reward, value, next_value, rows.terminated, rows.ended
    by_time = (x.reshape(-1, args.num_steps).T for x in columns)
    reward, value, next_value, terminated, ended = by_time
    adv = gae(reward, value, next_value, terminated, ended, args.gamma, lam)  # (T, environments)
    return adv.T.reshape(args.num_agents, -1)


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


def share(x: Tensor) -> Tensor:
    """Collaborative exploration: every row gets all the samples, (K, B / K, ...) -> (K, B, ...)."""
    return x.flatten(0, 1).expand(len(x), -1, *x.shape[2:])


def judge_diversity(team: "Team", rows: Rollout, args: Args) -> tuple[Tensor, ...]:
    """Each agent measures itself against the slow copies. Gives Batch's last three fields.

    Diversity is a reward, so no gradient flows through it. It favours the actions that lead to
    states where the agent differs.
    """
    states = rows.obs[:1] if args.collaborate else rows.obs  # Shared rows are all alike.
    legal = ~rows.illegal  # Agents do not differ in an action that none of them may take.
    # (K learners, B, A) against (K copies, 1 or K learners, B, A) -> (K, B)
    reward = diversity_reward(team.output(rows.obs) * legal, team.target_outputs(states) * legal)
    if args.diversity_value_network:
        value, next_value = team.diversity_value(rows.obs), team.diversity_value(rows.next_obs)
        lam = args.gae_lambda
    else:  # With no baseline and lambda 1, GAE is the discounted sum, up to the rollout's end.
        value, next_value, lam = torch.zeros_like(reward), torch.zeros_like(reward), 1
    adv = gae_by_row(rows._replace(reward=reward), value, next_value, lam, args)
    return reward, adv, value + adv


def diversity_reward(mean: Tensor, target_means: Tensor) -> Tensor:
    """The mean, over the K targets and the action dimensions, of (mean - target's mean)^2.

    The targets are the slow copies of the policies. mean is (..., A), and target_means (K, ..., A)
    holds every target's at the same states.
    """
    return (mean - target_means).square().mean(-1).mean(0)


def standardise(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, correction=0, keepdim=True) + 1e-8)


# ---- 3. Update -----------------------------------------------------------------------------------


def update(team: "Team", training: Training, batch: Batch, rows: Tensor, args: Args) -> Tensor:
    """One step of every agent on the samples numbered `rows`. Returns its gradients' cosine."""
    minibatch = Batch(*(x[:, rows] for x in batch))
    grad = training.critic_adam.gradient(args.vf_coef * critic_loss(team, minibatch, args))
    training.critic_adam.step(grad, args.max_grad_norm)

    losses = actor_losses(team, minibatch, args)
    grad = training.actor_adam.gradient(losses["policy_loss"])  # (K, P)
    cosine = grad.new_zeros(team.size)
    if args.diversity:
        diversity_grad = training.actor_adam.gradient(losses["diversity_loss"])
        cosine = (unit(grad) * unit(diversity_grad)).sum(-1)
        grad = fuse_gradients(grad, diversity_grad, args.diversity_weight)
    training.actor_adam.step(grad, args.max_grad_norm)
    return cosine


def actor_losses(team: "Team", batch: Batch, args: Args) -> dict[str, Tensor]:
    """Each agent's two losses (K,), for the task and for diversity, and numbers to log."""
    policy = team.policy(batch.obs, batch.illegal)
    old = team.distribution(batch.old_output, batch.old_std, batch.illegal)
    log_prob = policy.log_prob(batch.action)  # (K, B)
    ratio = probability_ratio(log_prob, batch.old_log_prob)
    kl, entropy = kl_divergence(old, policy), policy.entropy()
    clipped = two_side_clip if args.two_side_clip else clipped_objective
    task = clipped(ratio, batch.adv, args.clip_coef) - team.kl_coef * kl + args.ent_coef * entropy
    if not team.discrete:
        # Past a bound, all samples are cut to the same action, so nothing else pulls a mean back.
        overshoot = (policy.mean.abs() - 1).clamp(min=0) * team.bounded  # (K, B, A)
        task = task - args.bound_coef * overshoot.square().sum(-1)
    diversity = clipped(ratio, batch.diversity_adv, args.clip_coef)  # This has no KL penalty.
    return {
        "policy_loss": -task.mean(-1),
        "diversity_loss": -diversity.mean(-1),
        "ratio": ratio.mean(-1),
        "kl": kl.mean(-1),
        "entropy": entropy.mean(-1),
    }


def probability_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """r = pi(a|s) / pi_old(a|s), capped far out, where it would overflow into NaN gradients."""
    return (log_prob - old_log_prob).clamp(max=20).exp()


def two_side_clip(ratio: Tensor, adv: Tensor, eps: float) -> Tensor:
    """J = clip(r, 0, 1 + eps) * adv, for each sample.

    The two sides are good and bad actions. PPO's clip, below, lets a bad action with a huge ratio
    cost without limit, and other agents' samples often have huge ratios.
    """
    return ratio.clamp(0, 1 + eps) * adv


def clipped_objective(ratio: Tensor, adv: Tensor, eps: Any) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    A big move for the better earns nothing more, while a big move for the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


def fuse_gradients(task: Tensor, diversity: Tensor, weight: float = 1) -> Tensor:
    """For each agent, one gradient (K, P) from its two: the paper's feasible direction.

    d = unit(unit(g_task) + w * unit(g_div)),  p = g_task . d,  q = clip(g_div . d, 0, p)
    g = d * (p + q) / 2

    The paper has w = 1, where d is the bisector and opposes neither. A smaller w leans to the task.
    p and q are how far each gradient reaches along d. The cap on q keeps a long diversity gradient
    from lengthening the step. Negating both inputs negates g, so gradients of losses work too.

    If w > 1, d may oppose the task. Then q = p < 0, so g points against d and still helps the task.
    """
    middle = unit(task) + weight * unit(diversity)
    # Opposite gradients have no bisector: all that is left of their sum is rounding error.
    direction = unit(middle) * (middle.norm(dim=-1, keepdim=True) > 1e-3)
    p = (task * direction).sum(-1, keepdim=True)
    q = (diversity * direction).sum(-1, keepdim=True).clamp(min=0).minimum(p)
    # With no diversity gradient there is nothing to fuse, and the formula would halve the task's.
    return torch.where(diversity.abs().sum(-1, keepdim=True) > 0, direction * (p + q) / 2, task)


def unit(x: Tensor) -> Tensor:
    """x / |x| over the last dimension, and 0 for 0."""
    return nn.functional.normalize(x, dim=-1, eps=1e-20)


def critic_loss(team: "Team", batch: Batch, args: Args) -> Tensor:
    """The sum of the agents' value losses, which is K times the mean over all of them."""
    value = team.value(batch.obs)
    if args.clip_vloss:
        loss = clipped_squared_error(value, batch.old_value, batch.target, args.vf_clip_coef)
    else:
        loss = squared_error(value, batch.target)
    if args.diversity_value_network:
        loss = loss + squared_error(team.diversity_value(batch.obs), batch.diversity_target)
    return team.size * loss


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    """loss = 0.5 * mean((R - V)^2), where R is the target."""
    return 0.5 * (target - value).square().mean()


def clipped_squared_error(value: Tensor, old_value: Tensor, target: Tensor, c: float) -> Tensor:
    """loss = 0.5 * mean(max((R - V)^2, (R - V_c)^2)), where V_c = V_old + clip(V - V_old, -c, c)"""
    clipped = old_value + (value - old_value).clamp(-c, c)
    return 0.5 * torch.maximum((target - value).square(), (target - clipped).square()).mean()


# ---- 4. Adapt ------------------------------------------------------------------------------------


@torch.no_grad()
def delayed_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """target <- (1 - tau) * target + tau * network, for each weight of a slow copy."""
    for slow, latest in zip(target.parameters(), network.parameters(), strict=True):
        slow.lerp_(latest, tau)


def adapt_kl_coef(beta: Tensor, kl: Tensor, target: float) -> Tensor:
    """Double beta if KL > 1.5 * target, and halve it if KL < target / 1.5."""
    factor = torch.where(kl > 1.5 * target, 2.0, torch.where(kl < target / 1.5, 0.5, 1.0))
    return (beta * factor).clamp(1e-4, 1e4)  # These limits let beta recover quickly.


# ---- The team ------------------------------------------------------------------------------------


class Team(nn.Module):
    """K agents, each with an actor, a slow copy of it and a critic. They share the normaliser."""

    def __init__(self, env: gym.Env | VectorEnv, args: Args) -> None:
        super().__init__()
        self.args, self.size = args, args.num_agents
        self.space, action_space = spaces_of(env)
        self.discrete = isinstance(action_space, spaces.Discrete)
        self.to_env = DiscreteActions(action_space) if self.discrete else BoxActions(action_space)
        if isinstance(self.to_env, BoxActions):
            self.bounded = nn.Buffer(torch.tensor(self.to_env.bounded).flatten(), persistent=False)
        inputs, outputs = count_features(self.space), spaces.flatdim(action_space)
        self.masks = Masks(outputs, self.discrete and args.action_masks == "any")
        self.masked = False  # Whether it has learned with a mask, and so needs one to act.
        self.normaliser = Normaliser(inputs, args.norm_obs)
        # The last layer is tiny, so that the first policies have no opinions to unlearn.
        self.actor = TeamMLP(inputs, outputs, args, last_gain=0.01)
        self.target_actor = deepcopy(self.actor).requires_grad_(False)
        # std = init_noise / sqrt(A), so that a body with more joints is shaken no harder.
        usual = math.log(args.init_noise / math.sqrt(outputs))
        log_std = usual if args.init_log_std is None else args.init_log_std
        stds = 0 if self.discrete else outputs  # Discrete actions have none.
        self.log_std = nn.Parameter(log_std * torch.ones(self.size, 1, stds))
        self.critic = TeamMLP(inputs, 1, args, last_gain=1, layer_norm=args.norm_critic)
        self.diversity_critic = nn.Module()  # It stays empty, except in that ablation.
        if args.diversity_value_network:
            self.diversity_critic = TeamMLP(inputs, 1, args, 0.01, layer_norm=args.norm_critic)
        self.kl_coef = nn.Buffer(torch.full((self.size, 1), float(args.kl_coef)))
        self.best = nn.Buffer(torch.tensor(0))  # The agent with the highest recent return.

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def output(self, obs: Tensor, slow: bool = False) -> Tensor:
        """Each agent's mean or logits (K, B, A) at its normalised observations (K, B, D)."""
        return self.target_actor(obs) if slow else self.actor(obs)

    def target_outputs(self, obs: Tensor) -> Tensor:
        """Every slow copy's output at every row: (rows, B, D) -> (K, rows, B, A)."""
        all_rows = obs.flatten(0, 1).expand(self.size, -1, -1)  # (K, rows * B, D)
        return self.output(all_rows, slow=True).unflatten(1, obs.shape[:2])

    def policy(self, obs: Tensor, illegal: Tensor) -> Any:
        """pi(a|s): how likely each agent is to take each action."""
        return self.distribution(self.output(obs), self.log_std.exp(), illegal)

    def distribution(self, output: Tensor, std: Tensor, illegal: Tensor) -> Any:
        if self.discrete:  # A logit of -1e9 gives a probability of exactly 0.
            return Categorical(logits=output.masked_fill(illegal, -1e9), validate_args=False)
        return gaussian(output, std)

    def sample(self, policy: Any) -> Tensor:
        if self.discrete:
            return draw(policy)
        return policy.mean + policy.stddev * torch.randn_like(policy.mean)

    def value(self, obs: Tensor) -> Tensor:
        """V(s): the return (K, B) that each agent expects from its normalised observations."""
        return self.critic(obs).squeeze(-1)

    def diversity_value(self, obs: Tensor) -> Tensor:
        return self.diversity_critic(obs).squeeze(-1)

    @torch.no_grad()
    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> Any:
        """From one raw observation to an action for env.step: the likeliest, unless `sample`."""
        self.eval()
        features = self.normaliser(torch.as_tensor(flatten(self.space, obs))).to(self.device)
        illegal = torch.as_tensor(self.masks.given(obs, info, self.masked), device=self.device)
        policy = self.policy(features.expand(self.size, 1, -1), illegal)
        actions = self.sample(policy) if sample else policy.mode
        player = self.best if self.args.agent is None else self.args.agent
        return self.to_env(actions[player][0].cpu().numpy())


Agent = Team  # As in the other scripts.


def gaussian(mean: Tensor, std: Tensor) -> Independent:
    """An action is A separate draws. Independent adds their log-probabilities into one."""
    return Independent(Normal(mean, std, validate_args=False), 1, validate_args=False)


def draw(policy: Categorical) -> Tensor:
    """As policy.sample(), but quicker: the largest logit, after adding the noise -ln(-ln u)."""
    uniform = torch.rand_like(policy.logits).clamp(min=1e-10)
    return (policy.logits - torch.log(-torch.log(uniform))).argmax(-1)


class TeamMLP(nn.Module):
    """K separate networks with two hidden layers, run as one: (K, B, inputs) -> (K, B, outputs)."""

    def __init__(
        self, inputs: int, outputs: int, args: Args, last_gain: float, layer_norm: bool = False
    ) -> None:
        super().__init__()
        # LayerNorm and ReLU help a critic to follow targets that move (arXiv 2402.18762).
        self.layer_norm, self.relu = layer_norm, layer_norm or args.activation == "relu"
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        sizes = inputs, args.hidden_size, args.hidden_size, outputs
        for i, gain in enumerate([math.sqrt(2), math.sqrt(2), last_gain]):
            # Orthogonal weights keep a signal's size from one layer to the next.
            weights = torch.empty(args.num_agents, sizes[i], sizes[i + 1])
            for weight in weights:
                nn.init.orthogonal_(weight, gain)
            self.weights.append(weights)
            self.biases.append(torch.zeros(args.num_agents, 1, sizes[i + 1]))

    def forward(self, x: Tensor) -> Tensor:
        for i in 0, 1:
            x = torch.baddbmm(self.biases[i], x, self.weights[i])  # b + x @ w, for each agent.
            if self.layer_norm:
                x = nn.functional.layer_norm(x, x.shape[-1:])
            # tanh(x) = 2 * sigmoid(2x) - 1, and torch's own tanh takes a CPU much longer.
            x = x.relu() if self.relu else 2 * torch.sigmoid(2 * x) - 1
        # b + x @ w again, transposed: with few outputs that is faster.
        return self.biases[2] + (self.weights[2].mT @ x.mT).mT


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


class TeamScoreboard(nn.Module):
    """A scoreboard for each agent."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.boards = [Scoreboard() for _ in range(size)]
        self.saved = nn.ModuleList(self.boards)

    def players(self, progress: Progress) -> np.ndarray:
        """The agent that played each of the episodes that ended."""
        _, environments = progress.ended.numpy().nonzero()
        return environments * len(self.boards) // progress.ended.shape[1]

    def add(self, progress: Progress) -> None:
        returns, players = np.array(progress.returns), self.players(progress)
        for k, board in enumerate(self.boards):
            board.add(returns[players == k].tolist())

    def best(self) -> int:
        scores = [board.summary()["reward_100"] for board in self.boards]
        return int(np.argmax([-math.inf if x is None else x for x in scores]))

    def summary(self) -> dict[str, Any]:
        agents, best = [board.summary() for board in self.boards], self.best()
        scores = [agent["reward_100"] for agent in agents if agent["episodes"]]
        mean = sum(scores) / len(scores) if scores else None
        return agents[best] | {"best_agent": best, "mean_reward_100": mean, "agents": agents}


@torch.no_grad()
def diagnose(team: Team, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Where the update has left things, measured on the batch. Each is logged as its mean."""
    policy = team.policy(batch.obs, batch.illegal)
    log_ratio, aim = policy.log_prob(batch.action) - batch.old_log_prob, policy.mode.float()
    bounded = torch.tensor(False, device=aim.device) if team.discrete else team.bounded
    aim = aim.clamp(-1, 1).where(bounded, aim)  # (K, B, A), or (K, B) if discrete
    unexplained = (batch.target - batch.old_value).var(correction=0)
    return actor_losses(team, batch, args) | {
        "approx_kl": log_ratio.clamp(max=20).expm1() - log_ratio,  # r - 1 - ln r
        "clipfrac": log_ratio.expm1().abs() > args.clip_coef,
        "action_spread": aim.std(1, correction=0).max(),
        "action_at_bound": (aim.mean(1).abs() * bounded).mean(0).max(),
        "explained_variance": 1 - unexplained / (batch.target.var(correction=0) + 1e-8),
        "value_loss": critic_loss(team, batch, args) / team.size,
        "diversity": batch.diversity,
        "kl_coef": team.kl_coef,
    }


def without_restarts(batch: Batch, real: Tensor) -> Batch:
    """Each step that only restarted gives way to a random real one, so rows stay equally long."""
    if real.all():
        return batch
    agents, places = (torch.arange(n, device=real.device) for n in real.shape)
    spare = torch.multinomial(real.float(), len(places), replacement=True)
    return Batch(*(x[agents[:, None], places.where(real, spare)] for x in batch))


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

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.gamma, self.returns, self.running = args.gamma, Normaliser(1), np.zeros(args.num_envs)

    def forward(self, rollout: Rollout) -> Tensor:
        returns = rollout.reward.numpy().copy()  # NumPy is quicker than torch at small steps.
        for so_far, ended in zip(returns, rollout.ended.numpy(), strict=True):
            so_far += self.gamma * self.running
            self.running[:] = so_far * ~ended
        self.returns.observe(torch.as_tensor(returns)[rollout.real][:, None])
        # The floor keeps rewards that hardly vary, like 100 +- 1, from all becoming huge.
        spread = self.returns.var.sqrt().maximum(self.returns.mean.abs() / 5)
        # A shift would change whether staying alive pays, and a clip could hide a final reward.
        return (rollout.reward / spread).nan_to_num(0)


class Adam(nn.Module):
    """Adam (Kingma and Ba, 2015), written out because torch.optim's would split the compiled graph.

    weights -= lr * m / (sqrt(v) + eps), where m and v are debiased running means of g and g^2
    """

    def __init__(self, weights: list[nn.Parameter], lr_scales: dict[nn.Parameter, float]) -> None:
        super().__init__()
        self.weights = [x for x in weights if x.requires_grad and x.numel()]
        self.lr_scales, agents = [lr_scales.get(x, 1) for x in self.weights], len(weights[0])
        fits = all(x.shape[:1] == (agents,) for x in self.weights)
        require(fits, f"every weight needs a first dimension of {agents}, as in TeamMLP.")
        self.sizes = [x.numel() // agents for x in self.weights]
        self.m, self.v = (nn.Buffer(torch.zeros(agents, sum(self.sizes))) for _ in range(2))
        self.count = nn.Buffer(torch.tensor(0))
        self.lr = nn.Buffer(torch.tensor(0.0))  # As a tensor it changes without a recompile.
        self.to(self.weights[0].device)

    def gradient(self, losses: Tensor) -> Tensor:
        """Each agent's gradient (K, P). Their losses can be added, as they share no weights."""
        # The graph is kept, so that several losses can share one forward pass.
        total = losses.sum()
        grads = torch.autograd.grad(total, self.weights, retain_graph=True, materialize_grads=True)
        return torch.cat([x.reshape(len(x), -1) for x in grads], dim=1)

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
    """N environments from make(), for `learn`."""
    space, masks, trainer = agent.space, agent.masks, os.getpid()  # No network is sent along.
    makers = [lambda: FlatEnv(make(), space, trainer, masks)] * args.num_envs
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


def as_given(action: np.ndarray, obs: Any) -> Any:
    """A batched simulator that gives tensors gets its actions as tensors, on its device."""
    like = obs if isinstance(obs, np.ndarray) else tree_leaves(obs)[0]
    return torch.as_tensor(action, device=like.device) if isinstance(like, Tensor) else action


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
    """Turns the policy's choices, which count from 0, into the environment's actions."""

    def __init__(self, space: Any) -> None:
        self.space = space

    def __call__(self, choice: np.ndarray) -> np.ndarray:
        return (self.space.start + choice).astype(self.space.dtype)


class Masks:
    """Finds the environment's mask of legal actions, and turns it into the illegal choices."""

    def __init__(self, choices: int, enabled: bool) -> None:
        self.choices, self.enabled = choices, enabled

    def find(self, obs: Any, info: dict[str, Any], method: Callable | None = None) -> Any:
        """The first mask that there is: in info, in obs, or from env.action_masks()."""
        if not self.enabled:
            return None
        if info.get("action_mask") is not None:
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
        """The illegal choices (A,) from one mask, or (n, A) from n of them."""
        legal = np.zeros((*n, self.choices), bool)
        if mask is None:
            return legal
        # There may be one array for each environment, and one for each dimension.
        parts = tree_leaves(mask if getattr(mask, "dtype", None) != np.dtype(object) else [*mask])
        flags = np.concatenate([x.cpu() if torch.is_tensor(x) else x for x in parts], None)
        require((flags >= 0).all(), "an action_mask has 1 for a legal choice, and 0 for others.")
        require(flags.size == legal.size, "the action_mask needs one flag for each action.")
        legal = flags.reshape(legal.shape) != 0
        # Some action has to be sent, so if none is legal, any may be taken.
        return ~legal & legal.any(-1, keepdims=True)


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
AGENT_SETTINGS = {"activation", "hidden_size", "norm_critic", "norm_obs"}
AGENT_SETTINGS |= {"init_noise", "init_log_std", "num_agents", "diversity_value_network"}


def prepare(agent: Agent, args: Args) -> None:
    """Refuse what `learn` cannot work with, and point out what the user will not have meant."""
    check_settings(args)
    for name in AGENT_SETTINGS | {"action_masks"}:
        kept = getattr(args, name) in (getattr(agent.args, name), getattr(Args, name))
        require(kept, f"the agent was built with another {name}. Give the same, or leave it out.")
    require(args.num_agents == agent.size, f"give num_agents={agent.size}, the team's size.")
    torch.set_num_threads(args.threads)
    if args.batch_size > 8192 and platform.libc_ver()[0] == "glibc":
        # Linux's malloc hands large tensors back to the system, and that is slow.
        for option, value in (-4, 0), (-1, 2**31 - 1):  # M_MMAP_MAX and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)
    if not (agent.discrete or agent.bounded.all()):
        print("Actions with no bounds are not scaled, so the agent tries only values near 0.")
    images = [x for x in tree_leaves(create_empty_array(agent.space)) if np.ndim(x) > 3]
    if images and "Conv2d" not in str(agent) and not is_minigrid(agent.space):
        print("Flattening an image, which learns poorly. For a CNN, use ppo_general.py.")
    idle = {  # Settings that others can switch off, and whether they have.
        "diversity_weight": not args.diversity,
        "tau": not (args.diversity and args.delayed_update),
        "kl_target": args.kl_coef == 0,
        "vf_clip_coef": not args.clip_vloss,
        "init_noise": args.init_log_std is not None,
    }
    for name in idle:
        if idle[name] and getattr(args, name) != getattr(Args, name):
            print(f"--{name.replace('_', '-')} does nothing with these settings. See --help.")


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
    samples = args.batch_size if args.collaborate else args.batch_size // args.num_agents
    require(args.num_minibatches <= samples, f"--num-minibatches must fit {rollout}.")
    require(not args.async_envs or args.num_envs <= 1024, "--async-envs takes 1024 at most.")
    require(args.num_envs % args.num_agents == 0, "--num-envs must be a multiple of --num-agents.")
    last = args.num_agents - 1
    require(args.agent is None or 0 <= args.agent <= last, f"--agent must be from 0 to {last}.")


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
from dataclasses import replace
from importlib.machinery import PathFinder

import filelock
import tyro
from PIL import Image
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT, FORMAT = "dice_ppo", 3  # A checkpoint says who wrote it, and in which layout.
FILE = Path(globals().get("__file__", os.devnull))  # A notebook has no file.
TEXT = FILE.read_text("utf-8").encode()
SOURCE = hashlib.sha256(TEXT).hexdigest()[:12]  # Reports tell edited copies apart by this.
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
OLDER_SETTINGS: dict[str, Any] = {"batched": False, "stagger": False, "norm_critic": False}
OLDER_SETTINGS |= {"critic_lr_scale": 1.0, "std_lr_scale": 1.0, "bound_coef": 0.0}
OLDER_SETTINGS |= {"init_noise": 1.0, "diversity_weight": 1.0, "action_masks": "none"}
RETIRED = {"workers", "reward_clip"}  # Settings that only an older checkpoint has.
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
    agent = deepcopy(agent)  # The probes are of the member that played then.
    agent.args = replace(agent.args, agent=checkpoint["settings"]["agent"])
    observations, then, *features = checkpoint["probes"]
    if checkpoint["sources"][-1:] == [SOURCE]:  # Its draws may depend on more than is saved.
        observations, then = observations[:16], then[:16]
    with suppress(ValueError, RuntimeError):  # Failing at them is acting otherwise too.
        if features and features != [flatten(agent.space, observations[0]).tolist()]:
            return False  # The parts of an observation come in another order.
        centre = then if agent.discrete else torch.tensor(vars(agent.to_env)["centre"]).flatten()
        size = (then - centre).abs()
        slack = 0.03 * (size + size[:16].max()) + 1e-6 * then.abs()
        same = (probe(agent, observations) - then).abs() <= slack
        return int(same.all(1).sum()) >= len(then) - 1  # Another CPU's rounding may tip one choice.
    return False


@torch.random.fork_rng(devices=[])
def probe(agent: Agent, observations: list[Any]) -> Tensor:
    """The agent's likeliest actions at 16 raw observations, and seeded draws at any more."""
    torch.default_generator.manual_seed(0)
    raw = enumerate(tree_map_only(Tensor, Tensor.numpy, observations))
    actions = [agent.act(obs, {"action_mask": None}, sample=i >= 16) for i, obs in raw]
    return torch.tensor(np.array(actions, float)).view(len(actions), -1)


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
        self.args, self.agent, self.scoreboard = args, agent, training.scoreboard
        self.parts = {name: x for name, x in vars(training).items() if hasattr(x, "state_dict")}
        self.parts |= {"agent": agent}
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
        players = self.scoreboard.players(progress)
        groups = {f"agent_{k}": players == k for k in range(self.args.num_agents)}
        for group, own in (groups | {"charts": players >= 0}).items():
            places, point, counts = np.unique(ends[own], return_inverse=True, return_counts=True)
            for tag, x in ("return", progress.returns), ("length", progress.lengths):
                means = np.bincount(point, np.array(x)[own]) / counts
                for step, mean in zip(places, means, strict=True):
                    self.writer.add_scalar(f"{group}/episodic_{tag}", mean, step)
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
        if (scores := self.scoreboard.summary())["episodes"]:
            curves["charts/best_reward_100"] = scores["reward_100"]
            curves["charts/mean_reward_100"] = scores["mean_reward_100"]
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
    if checkpoint["format"] < 3:  # Its normaliser added these to each variance.
        state = checkpoint["state"]["agent"]
        mean, var = state["normaliser.mean"], state["normaliser.var"]
        var += 1e-8 + checkpoint["settings"].pop("constant_var", 0) * (var <= (1e-6 * mean) ** 2)
    settings = {name: x for name, x in checkpoint["settings"].items() if name not in RETIRED}
    return checkpoint | {"settings": OLDER_SETTINGS | settings}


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
    yield 0.0
    # With no time limit, an agent that goes round in circles would never be done.
    limits = env.spec.max_episode_steps, env.spec.kwargs.get("max_episode_steps"), 100_000
    for _ in range(int(max(x or 0 for x in limits))):
        if (mask := agent.masks.find(obs, info or {}, method)) is not None:
            info = {"action_mask": mask}
        action = agent.act(obs, info, sample)
        if not isinstance(env, gym.Env):  # It is a batched simulator with one copy.
            action = as_given(np.array([action]), obs)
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
    paper: bool = False  # Start a new run from the paper's setting. Other flags override it.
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
    elif command.paper:  # The same, with the paper's.
        command = tyro.cli(Command, default=Command(Args.paper(command.args.env_id)))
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
