# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "cloudpickle>=3", "filelock>=3.16", "gymnasium[classic-control,mujoco]>=1.4,<2",
#     "numpy>=2", "pillow>=11", "psutil>=6", "tensorboard>=2.21", "torch>=2.11",
#     "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""DiCE: a team of PPO agents that share their experience and are kept diverse.

Each of K agents plays in environments of its own, and all learn from all that was played
(`share`). Fed the same data they would grow alike, so each also earns a reward for acting unlike
the team (`diversity_reward`), measured against slow copies of the policies (`delayed_update`).
Task and diversity each give a gradient, through a clip that is safe with other agents' samples
(`two_side_clip`). The step goes between the two (`fuse_gradients`), halfway if the weight w is 1:

    g_task = gradient of  clip(r, 0, 1 + eps) * adv - beta * KL
    g_div  = gradient of  clip(r, 0, 1 + eps) * diversity return
    direction = unit(unit(g_task) + w * unit(g_div)),  where r = pi(a|s) / pi_collector(a|s)

Peng, Sun and Zhou, "Non-local Policy Optimization via Diversity-regularized Collaborative
Exploration", https://arxiv.org/abs/2006.07781

    python dice_ppo.py --run-dir runs/team
    python dice_ppo.py --evaluate runs/team --video best.gif
    python dice_ppo.py --env-id CartPole-v1 --total-timesteps 2e5

To learn the algorithm, start at `learn` and read down to "Parts", which opens with PPO's own
formulas. To use it in a project of your own, copy all above "Plumbing", and loop over `learn`.

Shapes: K agents, T rollout steps, N environments in all (agent k has the k-th N / K of them),
B samples, D observation features, A action dimensions (or logits), P weights of one agent.
The K agents' networks run as one (`TeamMLP`), so every weight starts with the dimension K.
The slow copies are the paper's target policies, hence `target_actor`.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

# Kinds of setting, each with the rule that check_settings holds it to. You can skip them.
Count = Annotated[int, "a whole number from 1 up", lambda x: isinstance(x, Integral) and x >= 1]
Whole = Annotated[int, "a whole number from 0 up", lambda x: isinstance(x, Integral) and x >= 0]
Steps = Annotated[int | float, "a whole number from 1 up", lambda x: x >= 1 and x % 1 == 0]
Fraction = Annotated[float, "a number from 0 to 1", lambda x: 0 <= x <= 1]
Positive = Annotated[float, "a finite number above 0", lambda x: 0 < x < math.inf]
Weight = Annotated[float, "a finite number from 0 up", lambda x: 0 <= x < math.inf]
LogStd = Annotated[float | None, "a number from -20 to 20", lambda x: x is None or -20 <= x <= 20]


@dataclass(frozen=True)
class Args:
    """The settings of a run."""

    env_id: str = "HalfCheetah-v5"  # A Gymnasium id, or my_module:MyEnv-v0 for one of your own.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For gym.make.
    seed: Whole = 1  # The same seed and settings give the same run.
    total_timesteps: Steps = 1_000_000  # Steps of the whole team, rounded down to whole rollouts.

    num_agents: Count = 5  # The team's size. A lone agent differs only from its own past.
    num_envs: Count = 20  # Environments of the whole team, a multiple of its size.
    num_steps: Count = 50  # Steps of each environment in a rollout. More give steadier updates.
    update_epochs: Count = 5  # Passes over each rollout. More learn more from it, and drift more.
    num_minibatches: Count = 4  # Gradient steps in each pass.
    learning_rate: Positive = 7e-4  # Adam's step size.
    anneal_lr: bool = True  # Lower the step size linearly to zero, so that the policy settles.
    max_grad_norm: Positive = 10.0  # Longer gradients are shortened to this, agent by agent.

    gamma: Fraction = 0.995  # Discount: the agent looks about 1 / (1 - gamma) steps ahead.
    gae_lambda: Fraction = 0.9  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    norm_adv: bool = False  # Standardise advantages. That loses their size, which fusion uses.
    norm_obs: bool = True  # Give each observation feature mean 0 and spread 1.
    norm_reward: bool = True  # Scale rewards so that returns have a spread of about 1.

    collaborate: bool = True  # Every agent learns from the whole team's samples, not just its own.
    diversity: bool = True  # Fuse the task's gradient with one that drives the agents apart.
    two_side_clip: bool = True  # Cap the ratio for bad actions too. Off gives PPO's clip.
    delayed_update: bool = True  # Measure diversity against slow copies, not the latest policies.
    tau: Fraction = 0.005  # How far the slow copies move to the policies after each rollout.
    diversity_value_network: bool = False  # Judge diversity by a critic and GAE, not by its return.
    center_diversity: bool = False  # Subtract the diversity return's mean. Ours, not the paper's.

    clip_coef: Positive = 0.3  # How far above 1 the ratio may go and still count.
    kl_coef: Weight = 1.0  # The first weight of the KL penalty. 0 takes the penalty away.
    kl_target: Positive = 0.03  # The KL from the collectors that each agent's penalty adapts to.
    ent_coef: Weight = 0.0  # Bonus for a random policy. More keeps exploring for longer.
    vf_coef: Weight = 0.5  # Weight of the critic's loss. It hardly matters: Adam ignores scale.
    clip_vloss: bool = False  # Keep the critic near its old values too.
    vf_clip_coef: Positive = 0.2  # With --clip-vloss: how far a value may move and still gain.

    hidden_size: Count = 64  # Width of the two hidden layers, in each actor and critic.
    activation: Literal["tanh", "relu"] = "tanh"  # What follows each hidden layer.
    init_log_std: LogStd = None  # The log of each dimension's first std, in place of init_noise.

    agent: int | None = None  # Who plays in evaluation, counted from 0. Default: the best.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... For networks this small, auto is the CPU.
    threads: Count = 1  # Torch's CPU threads. More only pay for wide networks.
    compile: bool = True  # Compile the update: a wait at the first launch, then much faster.
    async_envs: bool = False  # Give each environment a process. It pays for slow simulators.

    _: KW_ONLY  # Our additions to the textbook algorithm, given by name only.
    # The critics' step size, as a multiple of learning_rate. They need not stay near their past.
    critic_lr_scale: Positive = 3.0
    # How far diversity turns the step from the task's gradient. The paper's bisector is 1.
    diversity_weight: Weight = 0.7
    bound_coef: Weight = 0.1  # Cost of aiming past an action's bounds.
    norm_critic: bool = True  # Give the critics LayerNorm and ReLU.
    init_noise: Positive = 1.0  # Length of the first action noise, where the bounds are -1 and 1.
    reward_clip: Weight = 0.0  # A limit on scaled rewards, which can hide a final one. 0: none.
    constant_var: Weight = 1.0  # The variance to assume for a feature that has never varied.
    batched: bool = False  # Step all environments in one call, if the id has a vector_entry_point.
    workers: Count = 1  # Processes that share the environments, with this one. At most one a core.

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
    team: "Team",
    envs: VectorEnv,
    args: Args,
    *,
    steps: int = 0,
    keep: Callable | None = None,
    scoreboard: "TeamScoreboard | None" = None,
) -> Iterator["Progress"]:
    """Train the team in place, and yield the progress after each rollout.

    Only `train` needs the keywords. It resumes from `steps`, and logs the scoreboard. Its `keep`
    claims the run's folder, restores what it is given from any checkpoint, and saves it later.
    """
    check_settings(args)
    _check_fit(team, args)
    envs = _Batched(envs, team, args)  # One form for the environments of any simulator.
    torch.set_num_threads(args.threads)
    device = _device(team)
    refuse_new_weights = _watch_weights(team)

    actor_weights, critic_weights = _sort_weights(team)
    actor_adam = TeamAdam(actor_weights, args.learning_rate)
    critic_adam = TeamAdam(critic_weights, args.learning_rate)
    scale_rewards = RewardScaler(args.num_envs, args.gamma, args.reward_clip).to(device)
    if keep:
        keep(actor_adam=actor_adam, critic_adam=critic_adam, reward_scaler=scale_rewards)
    fast_update = compiled(update, device) if args.compile else update
    scoreboard = scoreboard or TeamScoreboard(team, args.num_envs)
    # The seeds depend on how much the team has seen, so that a second call meets new episodes.
    obs, _ = reset_envs(envs, _seeds(args, steps or int(team.normaliser.count)))

    for iteration in range(steps // args.batch_size, args.num_iterations):
        refuse_new_weights()  # The caller may have edited the team since the last yield.
        lr = args.learning_rate * (1 - iteration / args.num_iterations if args.anneal_lr else 1)
        actor_adam.lr.fill_(lr)
        critic_adam.lr.fill_(lr * args.critic_lr_scale)

        # 1. Collect. The scores come from the raw rollout, and the networks get a normalised one.
        team.eval()  # If you add dropout, it is on only in the update.
        raw, obs = collect(team, envs, obs, args.num_steps)
        real = envs.real_steps(device)  # None, unless the simulator spends steps on restarting.
        rollout = raw._replace(
            obs=team.normaliser(raw.obs),
            next_obs=team.normaliser(raw.next_obs),
            reward=scale_rewards(raw.reward, raw.ended, real) if args.norm_reward else raw.reward,
        )

        # 2. Estimate the task's advantages, share the samples, and estimate diversity on them.
        own = judge_task(team, rollout, args)
        batch = judge_diversity(team, share(own) if args.collaborate else own, args, real)

        # 3. Update, on every sample once in each epoch.
        team.train()
        cosine = torch.zeros(team.size, device=device)
        for _ in range(args.update_epochs):
            order = torch.randperm(batch.obs.shape[1], device=device)
            for rows in order.tensor_split(args.num_minibatches):
                cosine += fast_update(team, actor_adam, critic_adam, batch, rows, args)
        team.eval()

        # 4. Adapt and report. First the delayed update, in which the slow copies follow the actors.
        follow(team.target_actor, team.actor, args.tau if args.delayed_update else 1)
        team.normaliser.observe(raw.obs.flatten(0, 1))  # Only now, so the update saw what played.
        losses = diagnose(team, batch, args)
        losses["gradient_cosine"] = cosine / (args.update_epochs * args.num_minibatches)
        if args.kl_coef > 0:
            team.kl_coef.copy_(adapt_kl_coef(team.kl_coef, losses["kl"][:, None], args.kl_target))
        if _holds_nan(team, scale_rewards):
            raise diverged(steps)
        steps += args.batch_size
        progress = _report(scoreboard, steps, (raw.reward, raw.ended, real), losses, lr)
        yield envs.finish(progress)


# ---- 1. Collect ----------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    obs: Tensor  # (T, N, D)
    action: Tensor  # (T, N, A), as sampled, before `to_env` scales it and cuts it to the bounds.
    reward: Tensor  # (T, N)
    next_obs: Tensor  # (T, N, D)
    terminated: Tensor  # (T, N): the task itself ended, so nothing more can be earned.
    ended: Tensor  # (T, N): terminated, or cut off by a time limit.


@torch.no_grad()
def collect(
    team: "Team", envs: VectorEnv, obs: np.ndarray, num_steps: int
) -> tuple[Rollout, np.ndarray]:
    """Play on from `obs`. Returns the rollout, and the observations that the next starts from."""
    device, steps = _device(team), []
    for _ in range(num_steps):
        features = team.normaliser(torch.as_tensor(obs, device=device))
        policy = team.policy(features.unflatten(0, (team.size, -1)))  # Each acts in its own N / K.
        action = policy.sample().reshape(envs.num_envs, -1).cpu().numpy()  # (N, A)
        restarted_obs, _, reward, next_obs, terminated, ended = step_envs(envs, team.to_env(action))
        steps.append((obs, action, reward, next_obs, terminated, ended))
        obs = restarted_obs  # The same as next_obs, except where a new episode has begun.
    return Rollout(*_stack(steps, device)), obs


# ---- 2. Estimate the advantages, of the task and of diversity ------------------------------------


class Samples(NamedTuple):
    """Samples as their collectors judged them, in one row for each agent: B / K before `share`."""

    obs: Tensor  # (K, B, D), normalised
    next_obs: Tensor  # (K, B, D)
    terminated: Tensor  # (K, B)
    ended: Tensor  # (K, B)
    action: Tensor  # (K, B, A), or (K, B) if discrete
    old_output: Tensor  # (K, B, A): the collector's mean or logits...
    old_log_std: Tensor  # (K, B, A)
    old_log_prob: Tensor  # (K, B): ...and how likely it found each action.
    adv: Tensor  # (K, B), by the collector's critic, which knows those states best.
    target: Tensor  # (K, B): the return that the critic should have predicted.


@torch.no_grad()
def judge_task(team: "Team", rollout: Rollout, args: Args) -> Samples:
    """Each agent judges the actions that it took itself: (T, N, ...) -> (K, B / K, ...)."""
    rows = (x.transpose(0, 1).reshape(team.size, -1, *x.shape[2:]) for x in rollout)
    obs, action, reward, next_obs, terminated, ended = rows
    action = action.squeeze(-1) if team.discrete else action
    value, next_value = team.value(obs), team.value(next_obs)
    adv = gae_by_row((reward, value, next_value, terminated, ended), args.gae_lambda, args)
    policy = team.policy(obs)
    old = _as_pair(policy)  # Its mean and log std, or its logits and an empty tensor.
    old_log_prob, target = policy.log_prob(action), value + adv
    return Samples(obs, next_obs, terminated, ended, action, *old, old_log_prob, adv, target)


def gae_by_row(columns: tuple[Tensor, ...], lam: float, args: Args) -> Tensor:
    """`gae` for rows (K, B), each of which holds several environments' T steps, end to end."""
    reward, value, next_value, terminated, ended = (
        x.reshape(-1, args.num_steps).T for x in columns
    )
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

    V is the critic's prediction and s' the next state. `terminated` says that the task itself
    ended, and `ended` that or a time limit. Time is the first dimension of every tensor.
    """
    # Two masks, because a time limit ends the episode but leaves its last state worth V(s').
    error = reward + gamma * ~terminated * next_value - value
    adv, carry = list(error), list(gamma * lam * ~ended)  # Lists index faster than tensors.
    for t in reversed(range(len(adv) - 1)):
        adv[t] = adv[t] + carry[t] * adv[t + 1]
    return torch.stack(adv)


def share(own: Samples) -> Samples:
    """Collaborative exploration: every row gets all the samples, (K, B / K, ...) -> (K, B, ...).

    `judge_diversity` relies on the rows being alike, with each environment's T steps in order.
    """
    return Samples(*(x.flatten(0, 1).expand(len(x), -1, *x.shape[2:]) for x in own))


class Batch(NamedTuple):
    """What each agent learns from: the fields of Samples that it needs, and its own estimates."""

    obs: Tensor
    action: Tensor
    old_output: Tensor
    old_log_std: Tensor
    old_log_prob: Tensor
    adv: Tensor
    target: Tensor
    old_value: Tensor  # (K, B), by the learner's critic.
    diversity: Tensor  # (K, B): the diversity reward.
    diversity_adv: Tensor  # (K, B)
    diversity_target: Tensor  # (K, B)


@torch.no_grad()
def judge_diversity(
    team: "Team", samples: Samples, args: Args, real: Tensor | None = None
) -> Batch:
    """Each agent measures itself against the slow copies, at all the states that it learns from.

    Diversity is a reward, so no gradient flows through it. It favours the actions that lead to
    states where the agent differs.
    """
    obs, next_obs = samples.obs, samples.next_obs
    states = obs[:1] if args.collaborate else obs  # Shared rows are all alike: one look will do.
    # (K learners, B, A) against (K copies, 1 or K learners, B, A) -> (K, B)
    reward = diversity_reward(_centre(team.policy(obs)), team.target_outputs(states))
    if args.diversity_value_network:
        value, next_value = (team.diversity_critic(x).squeeze(-1) for x in (obs, next_obs))
        lam = args.gae_lambda
    else:  # With no baseline and lambda 1, GAE is the discounted sum, up to the rollout's end.
        value, next_value, lam = torch.zeros_like(reward), torch.zeros_like(reward), 1
    columns = reward, value, next_value, samples.terminated, samples.ended
    diversity_adv = gae_by_row(columns, lam, args)
    batch = Batch(
        obs,
        samples.action,
        samples.old_output,
        samples.old_log_std,
        samples.old_log_prob,
        samples.adv,
        samples.target,
        old_value=team.value(obs),
        diversity=reward,
        diversity_adv=diversity_adv,
        diversity_target=value + diversity_adv,
    )
    batch = _without_restarts(batch, real)

    adv, diversity_adv = batch.adv, batch.diversity_adv
    if args.center_diversity:  # Left positive, it favours every action, which narrows the noise.
        diversity_adv = diversity_adv - diversity_adv.mean(-1, keepdim=True)
    if args.norm_adv:  # The task's too, only now, so that it is over all that an agent learns from.
        adv, diversity_adv = standardise(adv), standardise(diversity_adv)
    return batch._replace(adv=adv, diversity_adv=diversity_adv)


def _centre(policy: Any) -> Tensor:
    """What diversity compares: the policy's mean or, for discrete actions, its logits."""
    return policy.logits if hasattr(policy, "logits") else policy.mean


def diversity_reward(mean: Tensor, target_means: Tensor) -> Tensor:
    """The mean, over the K targets and the action dimensions, of (mean - target's mean)^2.

    The targets are the slow copies of the policies. mean is (..., A), and target_means (K, ..., A)
    holds every target's at the same states.
    """
    return (mean - target_means).square().mean(-1).mean(0)


# ---- 3. Update -----------------------------------------------------------------------------------


def update(
    team: "Team", actor_adam: "Adam", critic_adam: "Adam", batch: Batch, rows: Tensor, args: Args
) -> Tensor:
    """One step of every agent on the samples numbered `rows`. Returns its gradients' cosine."""
    minibatch = Batch(*(x[:, rows] for x in batch))
    grad = critic_adam.gradient(args.vf_coef * critic_loss(team, minibatch, args))
    critic_adam.step(clip_norm(grad, args.max_grad_norm))

    losses = actor_losses(team, minibatch, args)
    grad = actor_adam.gradient(losses["policy_loss"])  # (K, P)
    cosine = grad.new_zeros(team.size)
    if args.diversity:
        diversity_grad = actor_adam.gradient(losses["diversity_loss"])
        cosine = (unit(grad) * unit(diversity_grad)).sum(-1)
        grad = fuse_gradients(grad, diversity_grad, args.diversity_weight)
    actor_adam.step(clip_norm(grad, args.max_grad_norm))
    return cosine


def actor_losses(team: "Team", batch: Batch, args: Args) -> dict[str, Tensor]:
    """Each agent's two losses (K,), for the task and for diversity, and numbers to log."""
    policy = team.policy(batch.obs)
    old = _from_pair(policy, batch.old_output, batch.old_log_std)  # The collectors' policies.
    log_prob = policy.log_prob(batch.action)  # (K, B)
    ratio = probability_ratio(log_prob, batch.old_log_prob)
    kl, entropy = old.kl(policy), policy.entropy()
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
        # clipfrac also counts r < 1 - eps, which the two-side clip leaves alone.
        **ratio_statistics(log_prob - batch.old_log_prob, args.clip_coef),
    }


def probability_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """r = pi(a|s) / pi_old(a|s), capped far out, where it would overflow into NaN gradients.

    Its gradient is r * grad ln pi(a|s), so climbing r * adv makes an action likelier if adv > 0,
    and rarer if adv < 0.
    """
    return (log_prob - old_log_prob).clamp(max=20).exp()


def two_side_clip(ratio: Tensor, adv: Tensor, eps: float) -> Tensor:
    """J = clip(r, 0, 1 + eps) * adv, for each sample.

    The two sides are good and bad actions. PPO lets a bad action with a huge ratio cost without
    limit, and other agents' samples often have huge ratios.
    """
    return ratio.clamp(0, 1 + eps) * adv


def fuse_gradients(task: Tensor, diversity: Tensor, weight: float = 1) -> Tensor:
    """For each agent, one gradient (K, P) from its two: the paper's feasible direction.

    d = unit(unit(g_task) + w * unit(g_div)),  p = g_task . d,  q = clip(g_div . d, 0, p)
    g = d * (p + q) / 2

    The paper has w = 1, where d is the bisector and opposes neither. A smaller w leans to the task.
    p and q are how far each gradient reaches along d. The cap on q keeps a long diversity gradient
    from lengthening the step. Negating both inputs negates g, so gradients of losses work too.

    A w above 1 leans to diversity, and d may oppose the task. Then q = p < 0, which turns g round.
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
        diversity_value = team.diversity_critic(batch.obs).squeeze(-1)
        loss = loss + squared_error(diversity_value, batch.diversity_target)
    return team.size * loss


# ---- 4. Adapt ------------------------------------------------------------------------------------


@torch.no_grad()
def follow(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Move a slow copy's weights a little towards the network's."""
    for slow, latest in zip(target.parameters(), network.parameters(), strict=True):
        slow.copy_(delayed_update(slow, latest, tau))


def delayed_update(target: Tensor, latest: Tensor, tau: float) -> Tensor:
    """target <- (1 - tau) * target + tau * latest"""
    return target.lerp(latest, tau)


def adapt_kl_coef(beta: Tensor, kl: Tensor, target: float) -> Tensor:
    """Double beta if KL > 1.5 * target, and halve it if KL < target / 1.5."""
    factor = torch.where(kl > 1.5 * target, 2.0, torch.where(kl < target / 1.5, 0.5, 1.0))
    # The bounds let beta come back: a long run of halvings would otherwise leave it at 0.
    return (beta * factor).clamp(1e-4, 1e4)


# ---- The team ------------------------------------------------------------------------------------


class Team(nn.Module):
    """K agents, each with an actor, a slow copy of it and a critic. They share the normaliser."""

    def __init__(self, env: gym.Env | VectorEnv, args: Args) -> None:
        super().__init__()
        _check_members(args)
        self.size, self.player = args.num_agents, args.agent
        observations = getattr(env, "single_observation_space", None) or env.observation_space
        space = getattr(env, "single_action_space", None) or env.action_space
        self.discrete = isinstance(space, gym.spaces.Discrete)
        self.to_env = DiscreteActions(space) if self.discrete else BoxActions(space)
        if isinstance(self.to_env, BoxActions):
            self.bounded = nn.Buffer(torch.tensor(self.to_env.bounded).flatten(), persistent=False)
        self.features = features_of(observations)
        inputs, outputs = self.features.size, gym.spaces.flatdim(space)
        self.normaliser = Normaliser(inputs, args.norm_obs, args.constant_var)
        # Actors give a Gaussian's mean or, for discrete actions, logits.
        self.actor = TeamMLP(inputs, outputs, args, last_gain=0.01)
        self.target_actor = deepcopy(self.actor).requires_grad_(False)
        std_shape = (self.size, 1, 0) if self.discrete else (self.size, 1, outputs)
        log_std = first_log_std(outputs, args, args.init_noise)
        self.log_std = nn.Parameter(torch.full(std_shape, log_std))
        critic = _TeamNormMLP if args.norm_critic else TeamMLP
        self.critic = critic(inputs, 1, args, last_gain=1.0)
        if args.diversity_value_network:
            self.diversity_critic = critic(inputs, 1, args, last_gain=0.01)
        self.kl_coef = nn.Buffer(torch.full((self.size, 1), float(args.kl_coef)))
        self.best = nn.Buffer(torch.tensor(0))  # The agent with the highest recent return.

    def distribution(self, out: Tensor, log_std: Tensor) -> Any:
        """The Categorical or the Gaussian that the actors' outputs (K, B, A) stand for."""
        return Categorical(out) if self.discrete else Gaussian(out, log_std.expand_as(out))

    def policy(self, obs: Tensor) -> Any:
        """Each agent's action distribution at its normalised observations (K, B, D)."""
        return self.distribution(self.actor(obs), self.log_std)

    def forward(self, obs: Tensor) -> Any:
        """For _slow_policy, which runs this with the slow copies' weights."""
        return self.policy(obs)

    def value(self, obs: Tensor) -> Tensor:
        """The return (K, B) that each agent expects from its normalised observations."""
        return self.critic(obs).squeeze(-1)

    def target_outputs(self, obs: Tensor) -> Tensor:
        """Every slow copy's mean or logits at every row: (rows, B, D) -> (K, rows, B, A)."""
        all_rows = obs.flatten(0, 1).expand(self.size, -1, -1)  # (K, rows * B, D)
        return _centre(_slow_policy(self, all_rows)).unflatten(1, obs.shape[:2])

    @torch.no_grad()
    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> Any:
        """From one raw observation to an action for env.step: the likeliest, unless `sample`."""
        with _evaluating(self):
            policy = self.policy(self.normaliser(_see(self, obs)).expand(self.size, 1, -1))
        likeliest = policy.logits.argmax(-1) if self.discrete else policy.mean
        actions = (policy.sample() if sample else likeliest).view(self.size, -1)
        return self.to_env(actions[self.best if self.player is None else self.player].cpu().numpy())


Agent = Team  # As in the other scripts.


# ---- Parts: the algorithm ends here, and stands on these -----------------------------------------
# First come PPO's own formulas and distributions, as in ppo_continuous.py and ppo_discrete.py.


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


class Gaussian(NamedTuple):
    """The policy at some states: an independent normal distribution for each action dimension."""

    mean: Tensor  # (..., A)
    log_std: Tensor  # (..., A)

    def sample(self) -> Tensor:
        """a = mean + std * noise"""
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def log_prob(self, action: Tensor) -> Tensor:
        """ln pi(a) = sum over dimensions of -((a - mean) / std)^2 / 2 - ln std - ln(2 pi) / 2"""
        z = (action - self.mean) / self.log_std.exp()
        return (-0.5 * z.square() - (self.log_std + 0.5 * math.log(2 * math.pi))).sum(-1)

    def entropy(self) -> Tensor:
        """H = sum over dimensions of ln std + ln(2 pi e) / 2"""
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self || other) = sum over dimensions of (v - ln v - 1 + z^2) / 2

        Here v = (std / other std)^2 and z = (mean - other mean) / other std.
        """
        log_v = 2 * (self.log_std - other.log_std)
        z = (self.mean - other.mean) / other.log_std.exp()
        return 0.5 * (log_v.exp() - log_v - 1 + z.square()).sum(-1)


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


def first_log_std(dimensions: int, args: Args, length: float = 1) -> float:
    """By default std = length / sqrt(A), so that a body with more joints is shaken no harder."""
    if args.init_log_std is not None:
        return float(args.init_log_std)
    return math.log(length) - 0.5 * math.log(dimensions)


def _as_pair(policy: Any) -> tuple[Tensor, Tensor]:
    """Copies of a distribution's two parameters. If it has only one, the second is empty."""
    first, second = _snapshot(policy) if len(policy) > 1 else (policy[0], policy[0][..., :0])
    return first, second


def _from_pair(like: Any, first: Tensor, second: Tensor) -> Any:
    return type(like)(*(first, second)[: len(like)])


def standardise(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, correction=0, keepdim=True) + 1e-8)


class TeamMLP(nn.Module):
    """K separate networks with two hidden layers, run as one: (K, B, inputs) -> (K, B, outputs)."""

    def __init__(self, inputs: int, outputs: int, args: Args, last_gain: float) -> None:
        super().__init__()
        self.activation = {"tanh": quick_tanh, "relu": torch.relu}[args.activation]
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
        x = self.activation(self._hidden(0, x))
        x = self.activation(self._hidden(1, x))
        # b + x @ w again, transposed: with few outputs that is faster.
        return self.biases[2] + (self.weights[2].mT @ x.mT).mT

    def _hidden(self, layer: int, x: Tensor) -> Tensor:
        return torch.baddbmm(self.biases[layer], x, self.weights[layer])  # b + x @ w, each agent's


class _TeamNormMLP(TeamMLP):
    """LayerNorm keeps a network able to learn while its targets move (arXiv 2402.18762)."""

    def __init__(self, inputs: int, outputs: int, args: Args, last_gain: float) -> None:
        super().__init__(inputs, outputs, args, last_gain)
        self.activation = torch.relu

    def _hidden(self, layer: int, x: Tensor) -> Tensor:
        x = super()._hidden(layer, x)
        return nn.functional.layer_norm(x, x.shape[-1:])


def quick_tanh(x: Tensor) -> Tensor:
    """tanh(x) = 2 * sigmoid(2x) - 1. On large tensors, torch's own takes a CPU much longer."""
    return 2 * torch.sigmoid(2 * x) - 1


def _slow_policy(team: Team, obs: Tensor) -> Any:
    """team.policy(obs), with the slow copies' weights in the place of the actors'."""
    slow: dict[str, Any] = dict(team.target_actor.named_parameters(prefix="actor"))
    return torch.func.functional_call(team, slow, obs)


def _sort_weights(team: Team) -> tuple[list[Tensor], list[Tensor]]:
    """The actors' weights and the critics', by what uses them. Any others go to both lists."""
    # Checkpoints hold Adam's means in this order: the networks' weights, then the team's own.
    named = sorted(team.named_parameters(), key=lambda pair: "." not in pair[0])
    weights: list[Tensor] = [weight for _, weight in named if weight.requires_grad]
    for name, weight in named:
        if weight.requires_grad and weight.shape[:1] != (team.size,):
            raise RunError(f"{name} needs a first dimension of {team.size}, as in TeamMLP.")

    def used_by(outputs: Iterable[Tensor]) -> set[int]:
        total = sum((x.sum() for x in outputs), torch.zeros((), requires_grad=True))
        grads = torch.autograd.grad(total, weights, allow_unused=True)
        return {id(x) for x, grad in zip(weights, grads, strict=True) if grad is not None}

    obs = torch.zeros(team.size, 2, team.features.size, device=_device(team))
    with _evaluating(team):
        acting, judging = used_by(team.policy(obs)), used_by(_critic_outputs(team, obs))
    return (
        [x for x in weights if id(x) not in judging - acting],
        [x for x in weights if id(x) not in acting - judging],
    )


def _critic_outputs(team: Team, obs: Tensor) -> list[Tensor]:
    extra = [team.diversity_critic(obs)] if hasattr(team, "diversity_critic") else []
    return [team.value(obs), *extra]


class _Progress(NamedTuple):
    steps: int  # Environment steps so far.
    returns: list[float]  # The raw returns of the episodes that ended since the last yield.
    losses: dict[str, float]  # The losses, and other measures of the update.
    learning_rate: float
    reward: Tensor  # (T, N): the raw rewards since the last yield...
    ended: Tensor  # (T, N): ...and where episodes ended.


class Progress(_Progress):
    """What `learn` yields. `info` stands apart from the six fields, which programs unpack."""

    info: Mapping[str, list[float]] = {}  # The numbers in the last infos of those episodes, by key.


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

    def record(self, reward: np.ndarray, ended: np.ndarray, real: Any = True) -> Iterable[tuple]:
        """Count one step of each environment. Yields tags and values for the episodes it ends."""
        self.returns[:] += reward
        self.lengths[:] += real
        if not ended.any():
            return
        # For one number at a time, NumPy is many times quicker than torch.
        last_100, total, episodes = self.last_100.numpy(), self.total.numpy(), self.episodes.numpy()
        for i in ended.nonzero()[0]:
            last_100[episodes % 100] = self.returns[i]
            total += self.returns[i]
            episodes += 1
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


class TeamScoreboard(nn.Module):
    """A scoreboard for each agent. It tells the team which one is the best."""

    def __init__(self, team: Team, num_envs: int) -> None:
        super().__init__()
        self.best = nn.Buffer(team.best, persistent=False)  # The very memory of the team's own.
        self.boards = [Scoreboard(num_envs // team.size) for _ in range(team.size)]
        self.saved = nn.ModuleList(self.boards)

    def record(self, reward: np.ndarray, ended: np.ndarray, real: Any = True) -> Iterable[tuple]:
        """Count one step of each environment. Yields tags and values for the episodes it ends."""
        rows = [x.reshape(len(self.boards), -1) for x in np.broadcast_arrays(reward, ended, real)]
        for k, board in enumerate(self.boards):
            for tag, value in board.record(*(x[k] for x in rows)):
                yield tag, value
                yield tag.replace("charts", f"agent_{k}"), value
        if ended.any():
            scores = {
                k: x for k, board in enumerate(self.boards) if (x := board.recent()) is not None
            }
            self.best.fill_(max(scores, key=scores.__getitem__))
            yield "charts/best_reward_100", max(scores.values())
            yield "charts/mean_reward_100", sum(scores.values()) / len(scores)

    def summary(self) -> dict[str, Any]:
        agents, best = [board.summary() for board in self.boards], int(self.best)
        scores = [agent["reward_100"] for agent in agents if agent["episodes"]]
        mean = sum(scores) / len(scores) if scores else None
        return agents[best] | {"best_agent": best, "mean_reward_100": mean, "agents": agents}


@torch.no_grad()
def diagnose(team: Team, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Where the update has left the team, measured on the whole batch."""
    return {
        **actor_losses(team, batch, args),
        "value_loss": critic_loss(team, batch, args) / team.size,
        "explained_variance": explained_variance(batch.old_value, batch.target),
        "diversity": batch.diversity,
        "kl_coef": team.kl_coef,
    }


def ratio_statistics(log_ratio: Tensor, eps: float) -> dict[str, Tensor]:
    """KL(pi_old || pi) estimated as mean(r - 1 - ln r), and the share of r outside 1 +- eps."""
    excess = log_ratio.clamp(max=20).expm1()  # r - 1
    return {
        "approx_kl": (excess - log_ratio).mean(),
        "clipfrac": (excess.abs() > eps).float().mean(),
    }


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 - Var(R - V) / Var(R): 1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


class Normaliser(nn.Module):
    """Standardises by the mean and variance of all that it was shown. Only `observe` moves them."""

    def __init__(self, size: int, enabled: bool, constant_var: float = 0) -> None:
        super().__init__()
        self.enabled, self.constant_var = enabled, constant_var
        self.mean = nn.Buffer(torch.zeros(size))
        self.var = nn.Buffer(torch.ones(size))
        self.count = nn.Buffer(torch.tensor(0))

    def observe(self, x: Tensor) -> None:
        """Merge the samples x (B, size) into the statistics."""
        self.count.add_(len(x))
        share, gap = len(x) / self.count, x.mean(0) - self.mean
        self.var.lerp_(x.var(0, correction=0) + (1 - share) * gap.square(), share)
        self.mean.add_(share * gap)

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        constant = self.var <= (1e-6 * self.mean).square()  # It has varied by rounding at most.
        var = self.var.add(constant, alpha=self.constant_var)
        return ((x - self.mean) / (var + 1e-8).sqrt()).clamp(-10, 10)


class RewardScaler(nn.Module):
    """Divides rewards by the spread of the discounted return, so one step size suits any task."""

    def __init__(self, num_envs: int, gamma: float, clip: float = 0) -> None:
        super().__init__()
        self.gamma, self.clip = gamma, clip or math.inf
        self.returns = Normaliser(1, enabled=True)
        self.running = nn.Buffer(torch.zeros(num_envs), persistent=False)

    def forward(self, reward: Tensor, ended: Tensor, real: Tensor | None = None) -> Tensor:
        """Take the rewards (T, N) of the next rollout into the statistics, and scale them."""
        returns, running = [], self.running
        for reward_t, carry_t in zip(reward, self.gamma * ~ended, strict=True):
            returns.append(running + reward_t)
            running = carry_t * returns[-1]
        self.running.copy_(running)
        self.returns.observe(torch.stack(returns)[... if real is None else real].view(-1, 1))
        # The floor keeps rewards that hardly vary, like 100 +- 1, from all becoming huge.
        spread = (self.returns.var + 1e-8).sqrt().maximum(self.returns.mean.abs() / 5)
        # No centring: a shift in the rewards would change whether staying alive pays.
        return (reward / spread).clamp(-self.clip, self.clip)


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


class TeamAdam(Adam):
    """Adam for weights that start with the dimension K. Gradients have a row for each agent."""

    def _join(self, tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([x.reshape(len(x), -1) for x in tensors], dim=1)

    def gradient(self, losses: Tensor) -> Tensor:
        """Each agent's gradient (K, P). Their losses can be added, as they share no weights."""
        return super().gradient(losses.sum())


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


def _snapshot(policy: Any) -> Any:
    """A copy of a distribution, which the update's changes to the weights do not reach."""
    return type(policy)(*(x.clone() for x in policy))


def _stack(steps: list[Any], device: torch.device) -> list[Tensor]:
    """From T tuples of arrays to a tensor (T, ...) for each place in the tuple."""
    return [torch.as_tensor(np.array(x), device=device) for x in zip(*steps, strict=True)]


def _without_restarts(batch: Batch, real: Tensor | None) -> Batch:
    """Each step that only restarted gives way to a random real one, so that B never changes."""
    if real is None:
        return batch
    agents, places = (torch.arange(n, device=real.device) for n in batch.adv.shape)
    real = real.T.reshape(-1, len(places)).expand_as(batch.adv)  # (T, N) -> (K, B)
    spare = torch.multinomial(real.float(), len(places), replacement=True)
    return Batch(*(x[agents[:, None], places.where(real, spare)] for x in batch))


class Features:
    """Turns a raw observation into a new float32 vector, with anything discrete one-hot."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        try:
            self.size = gym.spaces.flatdim(space)
        except (ValueError, NotImplementedError):
            raise RunError(
                f"observations in {space} have no fixed size. Wrap the environment so that it "
                "gives a Box or a Discrete, or a Dict or Tuple of them."
            ) from None

    def __call__(self, obs: Any) -> np.ndarray:
        # Always a copy: an environment may write its next observation into the same array.
        return np.array(_flatten(self.space, obs), dtype=np.float32)


def _flatten(space: gym.Space, obs: Any, *n: int) -> Any:
    """One observation (D,), or n of them (n, D). Gymnasium's would silently cut 0.9 to 0."""
    if isinstance(space, (gym.spaces.Box, gym.spaces.MultiBinary)):
        return _numbers(obs, n + space.shape, "observation").reshape(*n, -1)
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        values = _numbers(obs, n + (space.shape or ()), "observation").reshape(*n, -1)
        counts = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        parts = zip(values.T[..., None], space.start.flat, counts.flat, strict=True)
        one_hot = np.concatenate([start + np.arange(m) == x for x, start, m in parts], -1)
        if np.count_nonzero(one_hot) == values.size:
            return one_hot
    elif isinstance(space, gym.spaces.Dict):
        if isinstance(obs, Mapping) and {*space} <= {*obs} <= {*space, "action_mask"}:
            return np.concatenate([_flatten(space[key], obs[key], *n) for key in space], -1)
    elif isinstance(space, gym.spaces.Tuple):
        if np.iterable(obs) and len([*obs]) == len(space):
            return np.concatenate([_flatten(*x, *n) for x in zip(space, obs, strict=True)], -1)
    elif n:
        return np.array([_flatten(space, x) for x in obs])
    elif isinstance(space, gym.spaces.OneOf) and obs[0] in range(len(space)):
        _flatten(space[obs[0]], obs[1])
        return gym.spaces.flatten(space, obs)
    elif space.contains(obs):
        return gym.spaces.flatten(space, obs)
    raise _misfit("observation", f"in {space}", obs)


def _numbers(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """The value as an array of this shape, give or take dimensions of size 1."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype.kind in "biuf":
        return value
    try:
        x = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
        x = x.astype(float) if x.dtype.kind == "O" and value is not None else x
    except (TypeError, ValueError):
        x = np.asarray(None)
    if x.dtype.kind not in "biuf":
        raise _misfit(name, "real numbers" if shape else "one number", repr(value))
    if x.shape != shape and x.squeeze().shape != tuple(n for n in shape if n != 1):
        raise _misfit(name, f"of shape {shape}" if shape else "one number", f"shape {x.shape}")
    return x


def _misfit(name: str, rule: str, value: Any) -> "RunError":
    rule, value = (" ".join(str(x).split())[:200] for x in (rule, value))
    return RunError(f"the {name} must be {rule}, but the environment gave {value}. Mend it there.")


def _see(agent: Agent, obs: Any) -> Tensor:
    """The features (D,) of one raw observation."""
    check_finite("observation", features := agent.features(obs))
    return torch.as_tensor(features, device=_device(agent))


class GridFeatures(Features):
    """MiniGrid's view, with each cell's object, colour and state one-hot, and no mission text."""

    def __init__(self, space: gym.spaces.Dict) -> None:
        self.codes = [np.arange(kinds) for kinds in (11, 6, 3)]
        self.size = gym.spaces.flatdim(space["image"]) // 3 * (11 + 6 + 3)
        self.shape = space["image"].shape or ()

    def __call__(self, obs: Any) -> np.ndarray:
        cells = _numbers(obs.get("image"), self.shape, "image").reshape(-1, 3)
        one_hots = [cells[:, i, None] == codes for i, codes in enumerate(self.codes)]
        if sum(map(np.count_nonzero, one_hots)) < cells.size:
            raise _misfit("image", "MiniGrid's cell codes", np.unique(cells))
        return np.concatenate(one_hots, axis=None, dtype=np.float32)


def features_of(space: gym.Space) -> Features:
    if isinstance(space, gym.spaces.Dict) and type(space.get("mission")).__name__ == "MissionSpace":
        *sides, channels = space["image"].shape or (0,)
        if channels == 3 and max(sides) < 24:  # MiniGrid's cell codes, and not a wrapper's pixels.
            return GridFeatures(space)
    return Features(space)


class DiscreteActions:
    """Turns the policy's choices (..., A), each counted from 0, into the environment's actions."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        if isinstance(space, gym.spaces.Discrete):
            counts, self.start = np.array([space.n]), np.array(space.start)
        elif isinstance(space, gym.spaces.MultiDiscrete):
            counts, self.start = space.nvec.ravel(), space.start
        elif isinstance(space, gym.spaces.MultiBinary):
            counts, self.start = np.full(math.prod(space.shape), 2), np.zeros(space.shape, int)
        else:
            raise unsupported_actions(space)
        # All dimensions get M logits, so those with fewer choices have some that stand for nothing.
        self.absent = np.arange(int(counts.max())) >= counts[:, None]  # (A, M)

    def __call__(self, choice: np.ndarray) -> np.ndarray:
        action = self.start + choice.reshape(choice.shape[:-1] + self.start.shape)
        return action.astype(self.space.dtype)


class BoxActions:
    """Turns the policy's actions, where -1 and 1 stand for the bounds, into the environment's."""

    def __init__(self, space: gym.Space) -> None:
        if not isinstance(space, gym.spaces.Box):
            raise unsupported_actions(space)
        self.space, self.size = space, math.prod(space.shape)
        low, high = np.array([space.low, space.high], dtype=np.float64).clip(-1e30, 1e30)
        # A dimension with no bounds, or with huge ones that stand for none, is left unscaled.
        self.bounded = high - low < 1e9
        self.centre = np.where(self.bounded, (high + low) / 2, np.clip(0, low, high))
        self.radius = np.where(self.bounded, (high - low) / 2, 1)

    def __call__(self, action: np.ndarray) -> np.ndarray:
        action = self.centre + self.radius * action.reshape(action.shape[:-1] + self.space.shape)
        if self.space.dtype.kind != "f":
            action = action.round()
        return np.asarray(action.clip(self.space.low, self.space.high), dtype=self.space.dtype)


def vectorise(
    make: Callable[[], gym.Env], agent: Agent, args: Args, *, spread: Callable | None = None
) -> VectorEnv:
    """N environments from make(), for `learn`. To use more processes, give spread=Workers."""
    features = agent.features  # A worker gets this, and no network.

    def wrapped() -> gym.Env:
        return FlatEnv(make(), features)

    if min(args.workers, args.num_envs) > 1 or args.async_envs:
        if spread:
            return spread(wrapped, args)
        print("All environments stay in this process, as vectorise was given no spread=Workers.")
    return _SideBySide(wrapped, args.num_envs)


class _SideBySide(SyncVectorEnv):
    """Environments that step together, and restart by themselves."""

    def __init__(self, make: Callable[[], gym.Env], count: int) -> None:
        # The default mode spends a step on each restart: a fake transition, to be learned from.
        super().__init__([make] * count, autoreset_mode="SameStep")
        if len({id(env.unwrapped) for env in self.envs}) < count:
            raise RunError("the environments are one instance. Make each anew, or use only one.")

    def step(self, actions: Any) -> Any:
        """As Gymnasium's, which takes as long as a small environment by allowing for any space."""
        rows = []
        info: dict[str, Any] = {}
        for i, env in enumerate(self.envs):
            obs, reward, terminated, truncated, own_info = env.step(actions[i])
            if terminated or truncated:
                self._add_info(info, {"final_obs": obs, "final_info": _numbers_in(own_info)}, i)
                obs, own_info = env.reset()
            if own_info:
                self._add_info(info, own_info, i)
            rows.append((obs, reward, terminated, truncated))
        return *map(np.array, zip(*rows, strict=True)), info


class FlatEnv(gym.Wrapper):
    """Checks all that reset and step give, and turns observations into features, if given any."""

    _OLD_GYM = (
        "the environment has the old Gym interface, or none. Make reset(seed, options) return\n"
        "(obs, info), and step return (obs, reward, terminated, truncated, info), with info a dict."
    )

    def __init__(self, env: gym.Env, features: Features | None) -> None:
        super().__init__(env)
        self.features, self.has_masks = features, env.has_wrapper_attr("action_masks")
        if features:
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, (features.size,))
            self.metadata = env.metadata | {"gives_features": True, "wrappers": str(env)}
        # The checker of gym.make would trip over a fault first, and it looks only at the start.
        for done in "checked_reset", "checked_step", "checked_data_reuse":
            env.set_wrapper_attr(done, True, force=False)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        try:
            match self.env.reset(**kwargs):
                case [obs, dict() | None as info]:
                    return self._translate(obs, info or {}, ended=False)
        except TypeError as error:
            if "reset() got an unexpected keyword" not in str(error):
                raise
        raise RunError(self._OLD_GYM)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            if "(expected 5, got 4)" not in str(error):
                raise
            raise RunError(self._OLD_GYM) from error
        if not isinstance(reward, float):
            reward = float(_numbers(reward, (), "reward").item())
        if type(terminated) is not bool or type(truncated) is not bool:
            flags = (0 if x is None else x for x in (terminated, truncated))
            terminated, truncated = (bool(_numbers(x, (), "flag of an ending")) for x in flags)
        obs, info = self._translate(obs, info or {}, terminated or truncated)
        return obs, reward, terminated, truncated, info

    def _translate(self, obs: Any, info: dict[str, Any], ended: bool) -> tuple[Any, dict[str, Any]]:
        """With features, `info` is dropped, as it is slow to gather, but for its last numbers."""
        if not self.features:
            return obs, info
        mask = {"unused_mask": None} if self.has_masks or _has_mask(obs, info) else {}
        return self.features(obs), _numbers_in(info) if ended else mask


def _has_mask(obs: Any, info: dict[str, Any]) -> bool:
    in_obs = isinstance(obs, dict) and "action_mask" in obs
    return in_obs or "action_mask" in info or "action_masks" in info


def _numbers_in(info: dict[Any, Any]) -> dict[str, float]:
    plain = {key: x.item() if getattr(x, "ndim", None) == 0 else x for key, x in info.items()}
    return {str(key): float(x) for key, x in plain.items() if isinstance(x, Real)}


class _Batched(gym.vector.VectorWrapper):
    """Any VectorEnv in the one form that `step_envs` takes. It notes restarts and last infos."""

    def __init__(self, envs: VectorEnv, agent: Agent, args: Args) -> None:
        super().__init__(envs)
        if (count := envs.num_envs) != args.num_envs:
            raise RunError(f"there are {count} environments, but num_envs is {args.num_envs}.")
        mode = envs.metadata.get("autoreset_mode", getattr(envs.unwrapped, "autoreset_mode", None))
        if (mode := getattr(mode, "value", mode)) not in ("NextStep", "SameStep"):
            raise RunError(
                "the environments must restart by themselves, and say when. Set their "
                'metadata["autoreset_mode"] to gym.vector.AutoresetMode.NEXT_STEP or SAME_STEP.'
            )
        self.late = mode == "NextStep"  # Then restarting takes a step of its own.
        if self.late and args.num_steps == 1:
            raise RunError("--num-steps must be 2 or more, or a rollout could hold only restarts.")
        wrappers = envs, envs.metadata.get("wrappers"), getattr(envs.unwrapped, "envs", None)
        if "NormalizeObservation" in str(wrappers):
            print("NormalizeObservation's statistics are not saved. Drop it, and use --norm-obs.")
        # Some give features already, as those from `vectorise` do.
        flat = gym.spaces.Box(-np.inf, np.inf, (agent.features.size,))
        space = getattr(envs, "single_observation_space", flat)
        changed = space != getattr(agent.features, "space", None) and space.shape == flat.shape
        self.ready = changed or envs.metadata.get("gives_features")
        self.features = Features(flat) if self.ready else agent.features
        self.infos: dict[str, list[float]] = {}
        self.were_real: list[np.ndarray] = []

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        takes_list = self.ready or type(self.env) in (SyncVectorEnv, AsyncVectorEnv)
        self.first, _ = self.env.reset(seed=seed if takes_list else seed[0])
        self.obs, self.real = self._features(self.first), np.ones(self.num_envs, dtype=bool)
        return self.obs, {}

    def step(self, action: Any) -> Any:
        obs, *outcome, info = self.env.step(_as_given(action, self.first))
        reward, *flags = (_numbers(x, self.real.shape, "reward or flag").ravel() for x in outcome)
        terminated, ended = np.logical_and(flags[0], self.real), np.logical_or(*flags) & self.real
        before, self.obs, news = self.obs, self._features(obs), {}
        if "unused_mask" in info or _has_mask(obs, info):
            _say_once(self, "The action mask is not applied. ppo_discrete.py would apply it.")
        if ended.any():
            self._keep(info.get("final_info", info), ended)
            news["final_obs"] = self.obs if self.late else self._last(before, info, ended)
        if self.late:
            self.were_real.append(self.real)
            reward, self.real = np.where(self.real, reward, 0), ~ended
        return self.obs, reward, terminated, ended, news

    def _features(self, obs: Any, count: int = 0) -> np.ndarray:
        if type(self.features) is Features:
            return _flatten(self.features.space, obs, count or self.num_envs).astype(np.float32)
        return np.array([self.features(x) for x in iterate(self.observation_space, obs)])

    def _last(self, before: np.ndarray, info: dict[str, Any], ended: np.ndarray) -> np.ndarray:
        final, last = info.get("final_obs", info.get("final_observation")), before.copy()
        if final is None:
            _say_once(self, "No info['final_obs']: a time limit bootstraps from the step before.")
        elif isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            last[ended] = [self.features(final[i]) for i in ended.nonzero()[0]]
        else:
            last[ended] = self._features(tree_map(lambda x: x[ended], final), int(ended.sum()))
        return last

    def _keep(self, info: dict[str, Any], ended: np.ndarray) -> None:
        for key, column in info.items():
            if getattr(column, "shape", None) == ended.shape and str(key)[:1] != "_":
                given = _numbers(info.get(f"_{key}", ended), ended.shape, "mask of an info") != 0
                for x in _numbers_in(dict(enumerate(column[ended & given].tolist()))).values():
                    self.infos.setdefault(str(key), []).append(x)

    def real_steps(self, device: torch.device) -> Tensor | None:
        """(T, N): False where a step only restarted an environment. None if no step ever does."""
        return torch.as_tensor(np.array(self.were_real), device=device) if self.late else None

    def finish(self, progress: Progress) -> Progress:
        """Hand over the infos that were noted, and begin anew."""
        if np.abs(self.obs).max() >= 1e6:
            _say_once(self, "Observations pass a million, and float32 keeps 7 digits. Centre them.")
        progress.info, self.infos, self.were_real = self.infos, {}, []
        return progress


def _as_given(action: np.ndarray, obs: Any) -> Any:
    """A simulator that gives tensors gets its actions as tensors, on its device."""
    like = obs if isinstance(obs, np.ndarray) else tree_leaves(obs)[0]
    return torch.as_tensor(action, device=like.device) if isinstance(like, Tensor) else action


def _say_once(owner: Any, text: str) -> None:
    if text not in (said := vars(owner).setdefault("_said", set())):
        said.add(text)
        print(text, flush=True)


def _check_fit(agent: Agent, args: Args) -> None:
    """Refuse what `learn` cannot work with, and point out what the user will not have meant."""
    _check_budget(args)
    if not (agent.discrete or agent.bounded.all()):
        print("Actions with no bounds are not scaled, so the agent tries only values near 0.")
    convolves = any(isinstance(layer, nn.Conv2d) for layer in agent.modules())
    if _holds_image(getattr(agent.features, "space", None)) and not convolves:
        print("Flattening an image, which learns poorly. For a CNN, see examples/pixels.py.")
    idle = {  # Settings that others can switch off, and whether they have.
        "workers": args.batched,
        "diversity_weight": not args.diversity,
        "tau": not (args.diversity and args.delayed_update),
        "kl_target": args.kl_coef == 0,
        "vf_clip_coef": not args.clip_vloss,
        "init_noise": args.init_log_std is not None,
    }
    for name in idle:
        if idle[name] and getattr(args, name) != getattr(Args, name):
            print(f"--{name.replace('_', '-')} does nothing with these settings. See --help.")


def _seeds(args: Args, steps: int) -> list[int]:
    """Unrelated seeds: with seed + i for environment i, runs 1 and 2 would share most of theirs."""
    generator = np.random.default_rng([args.seed, steps])
    return generator.integers(2**30, size=1 + args.num_envs)[1:].tolist()


def _holds_image(space: gym.Space | None) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        return any(map(_holds_image, parts))
    return isinstance(space, gym.spaces.Box) and len(space.shape) >= 3 - (space.dtype == np.uint8)


def reset_envs(envs: VectorEnv, seeds: Any) -> tuple[np.ndarray, dict[str, Any]]:
    obs, info = envs.reset(seed=seeds)
    check_finite("observation", obs)
    return obs, info


def step_envs(envs: VectorEnv, action: np.ndarray) -> tuple[Any, ...]:
    """One step of all: (what to act on next, info, reward, true next state, terminated, ended)."""
    obs, reward, terminated, truncated, info = envs.step(action)
    ended = terminated | truncated
    next_obs = obs
    if "final_obs" in info:  # Where an episode ended, obs already belongs to the next one.
        next_obs = obs.copy()
        next_obs[ended] = np.stack(info["final_obs"][ended])
        check_finite("observation", next_obs)
    reward = reward.astype(np.float32)
    check_finite("observation", obs)
    check_finite("reward", reward)
    return obs, info, reward, next_obs, terminated, ended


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
    if not args.collaborate and args.num_minibatches > args.batch_size / args.num_agents:
        raise RunError("--num-minibatches is more than one agent has samples. Lower it.")


def _check_members(args: Args) -> None:
    check_settings(args)
    if args.num_envs % args.num_agents:
        raise RunError(
            f"--num-envs {args.num_envs} must be a multiple of --num-agents {args.num_agents}."
        )
    if args.agent is not None and args.agent not in range(args.num_agents):
        raise RunError(f"--agent must be from 0 to {args.num_agents - 1}, not {args.agent!r}.")


def diverged(step: int) -> RunError:
    return RunError(
        f"the loss became NaN or infinite after step {step}. Any checkpoint is from before that. "
        "Try a lower --learning-rate, or smaller observations and rewards."
    )


def check_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise RunError(f"the environment gave a NaN or infinite {name}. Check its step and reset.")


SCRIPT = "dice_ppo"  # Checkpoints and messages carry this name.


def unsupported_actions(space: gym.Space) -> RunError:
    discrete = gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary
    remedy = "Use ppo_discrete.py." if isinstance(space, discrete) else "Wrap them into a Box."
    return RunError(f"{SCRIPT}.py does not take actions in {space}. {remedy}")


# ---- Plumbing: run folders, checkpoints, evaluation, workers and the command line ----------------
# Nothing above needs any of this, so its imports stand here.
# ruff: noqa: E402

import ast
import functools
import hashlib
import importlib
import inspect
import io
import json
import multiprocessing
import random
import re
import shlex
import signal
import sys
import textwrap
import threading
import time
import traceback
import warnings
import zipfile
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.metadata import version

import cloudpickle
import filelock
import psutil
import tyro
from gymnasium.vector.utils import batch_space
from PIL import Image
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

FORMAT = 2  # The version of what a checkpoint holds.
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
_FORMAT_1_SETTINGS: dict[str, Any] = {
    "workers": 1,
    "batched": False,
    "diversity_weight": 1.0,
    "critic_lr_scale": 1.0,
    "norm_critic": False,
    "bound_coef": 0.0,
    "init_noise": 1.0,
    "constant_var": 0.0,
    "reward_clip": 10.0,
}
# Reports tell edited copies of a script apart by the hash of its text. A notebook has no file.
_FILE = Path(__file__) if "__file__" in globals() else None
_TEXT = _FILE.read_text("utf-8").encode() if _FILE else b""
_SOURCE = _FILE and hashlib.sha256(_TEXT).hexdigest()[:12]


def train(args: Args, checkpoint: dict[str, Any] | None = None) -> tuple[Agent, dict[str, Any]]:
    """Train a team. Returns it, and the results that the run's result.json holds."""
    with Run(args, checkpoint, auto_device="cpu") as run:
        check_team(args)
        agent = _build_agent(args).to(run.device)
        check_rollout(args, agent)
        envs = _open_envs(agent, args)
        board = TeamScoreboard(agent, args.num_envs)
        keep = functools.partial(run.start, envs, board, agent=agent)
        for progress in learn(agent, envs, args, steps=run.steps, keep=keep, scoreboard=board):
            *_, losses, lr, reward, ended = progress
            info = {key: np.mean(values) for key, values in progress.info.items()}
            run.log(reward, ended, losses=losses, charts={"learning_rate": lr}, info=info)
    return agent, run.result


def _build_agent(args: Args) -> Agent:
    check_memory(100 * args.hidden_size**2, f"--hidden-size {args.hidden_size}")
    with closing(make_env(args)) as env:
        return Agent(env, args)


def check_rollout(args: Args, agent: Agent) -> None:
    """Refuse a rollout that cannot work."""
    rollout = f"a rollout of {args.batch_size} steps (--num-envs x --num-steps)"
    check_memory(bytes_per_sample(agent, args) * args.batch_size, f"{rollout} at this --num-agents")
    _check_budget(args)


def check_team(args: Args) -> None:
    _check_members(args)
    check_memory(
        250 * args.num_agents * args.hidden_size**2, "a team of this --num-agents and --hidden-size"
    )


def bytes_per_sample(agent: Agent, args: Args) -> float:
    """About what a sample takes at the peak, with its copies and the networks' work on it."""
    # Diversity compares every agent with every slow copy, so that grows with the team's square.
    pairs = 10 * agent.size**2 * gym.spaces.flatdim(agent.to_env.space)
    return 400 + 24 * agent.size * (agent.features.size + args.hidden_size) + pairs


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


def make_env(args: Args, **options: Any) -> gym.Env:
    """gym.make, with a plain message for a wrong id or option."""
    # These families exist only once their package is imported, which a prefix asks gym.make to do.
    packages = {"ALE": "ale_py:", "BabyAI": "minigrid:", "MiniGrid": "minigrid:"}
    prefix = packages.get(args.env_id.replace("/", "-").split("-")[0], "")
    try:
        if args.env_id.startswith("HalfCheetah"):  # Each copy would warn, and write that to a file.
            import mujoco

            mujoco.set_mju_user_warning(lambda x: None if "settotalmass" in x else print(x))
        module, _, name = (prefix + args.env_id).rpartition(":")
        if module:
            importlib.import_module(module)
        if _is_batched(args):
            size, mode = options.pop("num_envs", 1), "vector_entry_point"
            return _FirstCopy(gym.make_vec(name, size, mode, **args.env_kwargs | options))
        return gym.make(name, **args.env_kwargs | options)
    except Exception as error:
        frames = traceback.walk_tb((error.__context__ or error).__traceback__)
        culprits = {frame.f_globals["__name__"].split(".")[0] for frame, _ in frames}
        ours = {__name__, "ale_py", "gymnasium", "importlib", "minigrid", "mujoco"}
        if culprits - ours and not isinstance(error, ModuleNotFoundError):
            raise  # It came through the user's own code: a bug, which needs its traceback.
        raise RunError(
            f"cannot make {args.env_id}: {error}\n"
            "Check --env-id and --env-kwargs, and pip install any package named above."
        ) from error


def _is_batched(args: Args) -> bool:
    spec = gym.registry.get(args.env_id.rpartition(":")[2])
    return args.batched or (spec is not None and spec.entry_point is None)


def _open_envs(agent: Agent, args: Args) -> VectorEnv:
    if _is_batched(args):
        return make_env(args, num_envs=args.num_envs).get_wrapper_attr("envs")
    return vectorise(functools.partial(make_env, args), agent, args, spread=Workers)


class _FirstCopy(gym.Env):
    """A batched simulator's first copy as an ordinary environment, for evaluation."""

    def __init__(self, envs: Any) -> None:
        self.envs, self.metadata, self.spec = envs, envs.metadata, envs.spec
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.first, info = self.envs.reset(seed=seed)
        return self._own((self.first, info))

    def step(self, action: Any) -> Any:
        return self._own(self.envs.step(_as_given(np.array([action]), self.first)))

    def _own(self, result: Any) -> Any:
        return tree_map(lambda x: x[0] if getattr(x, "shape", ())[:1] == (1,) else x, result)

    def render(self) -> Any:
        return self.envs.render()[0]

    def close(self) -> None:
        self.envs.close()


def seed_everything(seed: int) -> None:
    """Torch's generator is for the agent. The other two are for environments that rely on them."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class Workers(VectorEnv):
    """Environments shared out among processes. With --workers, this process steps a share too."""

    autoreset_mode = gym.vector.AutoresetMode.SAME_STEP

    def __init__(self, make: Callable[[], gym.Env], args: Args) -> None:
        count = args.num_envs if args.async_envs else min(args.workers, args.num_envs)
        self.num_envs, self.shares = args.num_envs, np.array_split(range(args.num_envs), count)
        sizes, away = [*map(len, self.shares)], count if args.async_envs else max(count - 1, 1)
        groups = [functools.partial(_Group, make, i) for i in range(away)]
        try:
            self.pool = AsyncVectorEnv(groups, shared_memory=False)
        except (EOFError, ConnectionError):
            guard = 'if __name__ == "__main__":'
            raise RunError(f"a worker could not start. Put your program under {guard}") from None
        self.own: list[VectorEnv] = []
        self.owed = False  # Whether answers are on their way.
        # A worker that is not a fork lacks the ids that were registered under the main guard.
        ids = {} if multiprocessing.get_start_method() == "fork" else gym.registry
        starts = [{"count": n, "seed": random.getrandbits(31), "ids": ids} for n in sizes[:away]]
        try:
            self._ask("start", starts)
            self.own += [_SideBySide(make, size) for size in sizes[away:]]
        except BaseException:
            self.close()
            raise
        self.metadata = self.get_attr("metadata")[0] | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = self.get_attr("render_mode")[0]
        self.single_observation_space = self.get_attr("observation_space")[0]
        self.single_action_space = self.get_attr("action_space")[0]
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if not isinstance(seed, list):
            seed = [None if seed is None else seed + i for i in range(self.num_envs)]
        return self.call("reset", [{"seed": x, "options": options} for x in self._split(seed)])

    def step(self, actions: Any) -> Any:
        return self.call("step", [{"actions": np.asarray(actions)[x]} for x in self.shares])

    def render(self) -> Any:
        return sum(self._ask("render", [{}] * len(self.shares)), ())

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return sum(self._ask("get_attr", [{"name": name}] * len(self.shares)), ())

    def set_attr(self, name: str, values: Any) -> None:
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        self._ask("set_attr", [{"name": name, "values": x} for x in self._split(values)])

    def call(self, method: str, keywords: list[dict[str, Any]]) -> Any:
        """Call a method of every share at once, and join the arrays and infos that they give."""
        *columns, infos = zip(*self._ask(method, keywords), strict=True)
        return *map(np.concatenate, columns), self._join(infos)

    def _join(self, infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
        joined: dict[str, Any] = {}
        for share, info in zip(self.shares, infos, strict=True):
            for key, x in info.items():
                if isinstance(x, dict):
                    joined[key] = self._join([other.get(key, {}) for other in infos])
                else:
                    blank = np.zeros((self.num_envs, *x.shape[1:]), x.dtype)
                    joined.setdefault(key, blank)[share] = x
        return joined

    def _split(self, values: Any) -> list[list[Any]]:
        if len(values) != self.num_envs:
            raise RunError(f"give {self.num_envs} values, one an environment, not {len(values)}.")
        return [[values[i] for i in share] for share in self.shares]

    def _ask(self, method: str, keywords: list[dict[str, Any]]) -> list[Any]:
        """What a method of each share gives, for that share's keywords."""
        self._answers()  # A Ctrl-C may have left some of the last call's behind.
        # Half a message would spoil all that follow it. If a worker is gone, `_answers` says so.
        with uninterrupted(), suppress(ConnectionError):
            request, self.owed = cloudpickle.dumps(keywords), True
            self.pool.call_async("answer", method, request)
        own = [getattr(envs, method)(**keywords[-1]) for envs in self.own]
        answers = [*map(cloudpickle.loads, self._answers()), *own]
        for error in (x for x in answers if isinstance(x, Exception)):
            # A class of __main__ may arrive as a twin of itself.
            raise RunError(*error.args) if type(error).__name__ == "RunError" else error
        return answers

    def _answers(self, patience: float = math.inf) -> tuple[bytes, ...]:
        if not self.owed:
            return ()
        deadline = time.perf_counter() + patience
        with suppress(EOFError, ConnectionError, gym.error.NoAsyncCallError):
            while time.perf_counter() < deadline and all(x.is_alive() for x in self.pool.processes):
                if all(pipe.poll(0.5) for pipe in self.pool.parent_pipes):
                    with uninterrupted():
                        answers, self.owed = self.pool.call_wait(), False
                    return answers
        raise RunError("a worker was killed or crashed. Check the memory and the simulator.")

    def close_extras(self, **kwargs: Any) -> None:
        """Close every environment. If a worker is dead, or stuck in a step, all are killed."""
        with suppress(RunError, EOFError, ConnectionError):
            self._answers(patience=3)
            self.pool.close()
        for process in self.pool.processes:
            process.kill()
            process.join()
        self.pool.closed = True
        for envs in self.own:
            envs.close()


class _Group(gym.Env):
    """A worker's environments. AsyncVectorEnv takes them for one, and only passes calls on."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, make: Callable[[], gym.Env], index: int) -> None:
        self.make, self.index = make, index
        self.envs: VectorEnv | None = None

    def start(self, count: int, seed: int, ids: dict[str, Any]) -> None:
        _become_worker(seed)
        gym.registry.update(ids)
        warnings.filterwarnings("ignore", ".*Overriding environment")
        self.envs = _SideBySide(self.make, count)

    def answer(self, method: str, keywords: bytes) -> bytes:
        """A method's result, or its exception, which AsyncVectorEnv itself might lose."""
        try:
            own = cloudpickle.loads(keywords)[self.index]
            return cloudpickle.dumps(getattr(self.envs or self, method)(**own))
        except BaseException as error:
            failure: Any = RuntimeError(repr(error))
            with suppress(Exception):  # Not every exception survives the way to another process.
                if isinstance(error, Exception):
                    failure = cloudpickle.loads(cloudpickle.dumps(error))
            failure.add_note(f"In a worker process:\n{traceback.format_exc()}")
            return cloudpickle.dumps(failure)

    def close(self) -> None:
        if self.envs:
            self.envs.close()


def _become_worker(seed: int) -> None:
    """Leave Ctrl-C to the trainer, and end if the trainer is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # So that a simulator may start processes.
    trainer: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: trainer.join() or os._exit(1), daemon=True).start()
    torch.set_num_threads(1)  # More would hang in a forked process.
    seed_everything(seed)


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
    return agent.features.space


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


def _announce_import(env_id: str, run_dir: str | Path) -> None:
    """An id in a checkpoint can name a module, and importing that runs its code."""
    module, colon, _ = env_id.partition(":")
    if not colon or module in sys.modules:
        return
    folder, places = Path(run_dir).expanduser().resolve(), sys.path
    for part in module.split("."):  # Find each package on the way, and import none.
        spec = PathFinder.find_spec(part, places)
        if spec and spec.origin and Path(spec.origin).parent.resolve().is_relative_to(folder):
            raise RunError(
                f"the run would import {spec.origin}, from its own folder. "
                f"If you trust that code, add --env-id {shlex.quote(env_id)}."
            )
        places = list(spec.submodule_search_locations or []) if spec else []
    print(f"Importing the module {module!r}, which the run names.", file=sys.stderr, flush=True)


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
    free = {"run_dir", "total_timesteps", "device", "threads", "compile", "async_envs", "workers"}
    _refuse_changes(args, checkpoint, vars(args).keys() - free)
    if "env_id" not in changes:
        _announce_import(args.env_id, run_dir)
    return train(args, checkpoint)


def load(run_dir: str | Path, **changes: Any) -> Agent:
    """The agent of a run, on the CPU, ready for agent.act(observation) or for `learn`."""
    args, checkpoint = read_checkpoint(run_dir, **changes)
    of_the_team = "activation", "hidden_size", "norm_critic", "norm_obs", "num_agents"
    _refuse_changes(args, checkpoint, of_the_team)
    if "env_id" not in changes:
        _announce_import(args.env_id, run_dir)
    agent = _build_agent(args)
    restore(agent, checkpoint["state"]["agent"])
    vars(agent).update(masked=False)  # For programs that open ppo_discrete.py's agents too.
    if args.agent == checkpoint["settings"]["agent"]:  # Another member acts otherwise.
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
    score, steps, terminated, truncated = 0.0, 0, False, False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, info = env.step(agent.act(obs, info, sample))
        check_finite("reward", np.asarray(reward))
        score, steps = score + float(reward), steps + 1
        if film:
            film.shoot()
    if steps == 10_000 and not terminated:
        _say_once(agent, "Cut at 10,000 steps. For more, give --env-kwargs max_episode_steps=N.")
    _see(agent, obs)  # Nothing acts on the last observation, but a fault in it is still a fault.
    if film:
        film.save()
    return score


def make_evaluation_env(args: Args, render: bool) -> gym.Env:
    env = make_env(args)
    if render:
        env.close()
        if "rgb_array" not in env.metadata.get("render_modes", []):
            raise RunError(f"--video needs the render mode rgb_array. Add it to {args.env_id}.")
        # Gymnasium's own MuJoCo camera stands still, and a good runner leaves the picture.
        stock = type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco")
        chosen = {"camera_id", "camera_name"} & args.env_kwargs.keys()
        camera = {"camera_name": "track"} if stock and not chosen else {}
        env = make_env(args, render_mode="rgb_array", **camera)
    if env.spec and env.spec.max_episode_steps is None:
        # With no time limit, an agent that goes round in circles would never be done.
        env = gym.wrappers.TimeLimit(env, max_episode_steps=10_000)
    return FlatEnv(env, features=None)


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


def _refuse_text_for_a_switch(args: Args, key: str) -> None:
    """To Python, the text "no" is true. For an option that takes text, it is just text."""
    with closing(make_env(args)) as env:
        maker = env.spec.entry_point if env.spec else None
        options = inspect.signature(maker if callable(maker) else type(env.unwrapped)).parameters
    if key in options and isinstance(options[key].default, bool):
        raise RunError(f"--env-kwargs {key} is a switch. Give it true or false.")
    print(f"--env-kwargs {key} counts as true. If it is a switch, give it false.")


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
        # Read the flags again, now with the run's settings as their defaults. An id that stays
        # empty was not typed.
        saved, _ = read_checkpoint(folder)
        command = parse(default=Command(replace(saved, env_id="", env_kwargs={})))
    typed = parse_env_kwargs(command.env_kwargs)
    args = replace(command.args, env_kwargs=saved.env_kwargs | typed)
    noes = re.compile(r"\W*(n|no|nope|off|disabled?|f|false|0)\W*", re.IGNORECASE)
    for key in (key for key, x in typed.items() if x and noes.fullmatch(str(x))):
        if folder and not args.env_id:
            _announce_import(saved.env_id, folder)
        _refuse_text_for_a_switch(replace(args, env_id=args.env_id or saved.env_id), key)
    changes = {name: x for name, x in vars(args).items() if name != "run_dir" and x != ""}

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


def make_envs(args: Args, wrap: Callable[[gym.Env], gym.Env]) -> VectorEnv:
    """N wrapped environments that step together, and restart by themselves. See `vectorise`."""
    trainer = os.getpid()

    def make(seed: int) -> gym.Env:
        if os.getpid() != trainer:
            _become_worker(seed)
        return wrap(make_env(args))

    makers = [functools.partial(make, random.getrandbits(31)) for _ in range(args.num_envs)]
    vector_env = AsyncVectorEnv if args.async_envs else SyncVectorEnv
    return vector_env(makers, autoreset_mode="SameStep")


if __name__ == "__main__":
    main()
