# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.16", "gymnasium[classic-control,mujoco]>=1.4,<2", "numpy>=2", "pillow>=11",
#     "tensorboard>=2.21", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""DiCE-SAC: a team of soft actor-critic agents that share their experience and are pushed apart.

A SAC agent keeps what it has played in a replay buffer. Two critics learn from it what an action is
worth, Q(s, a), and the actor climbs Q while staying as random as it can afford to:

    maximise  min(Q1(s, a), Q2(s, a)) - alpha * ln pi(a|s),  with a drawn from pi

DiCE runs K such agents, each in environments of its own, and all learn from all the buffers
(`Replay.sample`). Fed the same data they would grow alike, so each also earns a reward for acting
unlike the team (`diversity_reward`), measured against slow copies of the policies
(`delayed_update`). A third critic learns that reward's return, with the same bonus for entropy, and
the actor steps between the two gradients (`fuse_gradients`). The paper steps halfway, but in our
runs the team then stalled, so the default leans to the task. It keeps up with SAC, and no more.

Peng, Sun and Zhou, "Non-local Policy Optimization via Diversity-regularized Collaborative
Exploration", https://arxiv.org/abs/2006.07781. SAC: Haarnoja et al., arXiv 1812.05905.

    python dice_sac.py --env-id Pendulum-v1 --total-timesteps 3e4 --run-dir runs/team
    python dice_sac.py --evaluate runs/team --video best.gif
    python dice_sac.py --num-agents 1 --num-envs 1 --no-diversity    # plain SAC

To learn the algorithm, start at `learn` and read down to "Parts". To use it in a project of your
own, copy all above "Plumbing", and loop over `learn`.

Shapes: K agents, N environments in all (agent k has the k-th N / K of them), B samples,
D observation features, A action dimensions, P weights of one agent.
The K agents' networks run as one (`TeamMLP`), so every weight starts with the dimension K.
The slow copies are the paper's target policies, hence `target_actor`.
"""

import math
import os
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
    seed: Annotated[int, 0, 2**64] = 1  # The same seed and settings give the same run.
    total_timesteps: Steps = 200_000  # Steps of the whole team, rounded down to a multiple of N.
    agent: int | None = None  # Who plays in evaluation, counted from 0. Default: the best.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... auto is the GPU if there is one.
    threads: Annotated[int, 1, 4096] = 1  # Torch's CPU threads. More only pay for wide networks.
    compile: bool = True  # Compile the update: a wait at the first launch, then much faster.
    # Arithmetic of the hidden layers. auto is bfloat16 on CPUs built for it, where it is faster.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    async_envs: bool = False  # Give each environment a process. It pays for slow simulators.
    batched: bool = False  # Step all environments in one call, if the id has a vector_entry_point.

    # The settings of DiCE's paper and of SAC, many at values of our own.
    num_agents: Annotated[int, 1, 256] = 5  # The team's size.
    num_envs: Count = 5  # Environments of the whole team, a multiple of its size.
    learning_starts: Annotated[int, 0, 10**9] = 5000  # Steps with random actions, before learning.
    buffer_size: Annotated[int | float, 1, 1e8] = 1_000_000  # The latest steps that are kept.
    batch_size: Annotated[int, 1, 10**6] = 256  # Samples for each agent in one update.
    # Updates of each agent for a step in any environment. Default: 1 / K, one for each of its own.
    updates_per_step: Positive | None = None
    learning_rate: Positive = 1e-3  # Adam's step size.
    gamma: Fraction = 0.99  # Discount: the agent looks about 1 / (1 - gamma) steps ahead.
    tau: Fraction = 0.02  # How far the slow copies move to the networks after each update.
    init_alpha: Positive = 0.3  # The first temperature: what entropy is worth against reward.
    # Entropy to hold in each action dimension: 0.69 is uniform, and SAC's usual -1 is narrow.
    target_entropy: Annotated[float, -20, 0.69] = 0.0
    share: Literal["batch", "buffer"] = "batch"  # One draw from the buffers for all, or one each.
    diversity: bool = True  # Fuse SAC's gradient with one that drives the agents apart.
    hidden_size: Annotated[int, 1, 8192] = 128  # Width of the networks' two hidden layers.
    activation: Literal["tanh", "relu"] = "relu"  # What follows each hidden layer.

    # Additions that many implementations make.
    norm_obs: bool = True  # Give each observation feature mean 0 and spread 1.
    norm_reward: bool = True  # Scale rewards to a spread of about 1.

    # Our addition.
    diversity_weight: Weight = 0.2  # How far diversity turns the step. At the paper's 1, it stalls.

    @property
    def num_steps(self) -> int:
        """Steps of each environment in the whole run."""
        return int(self.total_timesteps) // self.num_envs

    @property
    def update_rate(self) -> float:
        return self.updates_per_step or 1 / self.num_agents

    @classmethod
    def paper(cls, env_id: str = env_id, **changes: Any) -> "Args":
        """What --paper gives: its Table 4, SAC's usual temperature, and none of the additions."""
        own: dict[str, Any] = {"total_timesteps": 1_000_000, "learning_starts": 10_000}
        own |= {"learning_rate": 3e-4, "tau": 0.005, "hidden_size": 256, "diversity_weight": 1}
        own |= {"init_alpha": 1, "target_entropy": -1, "norm_obs": False, "norm_reward": False}
        own["precision"] = "float32"
        return cls(env_id=env_id, **own | changes)


def learn(
    team: "Team", envs: VectorEnv, args: Args, training: "Training | None" = None
) -> Iterator["Progress"]:
    """Train the team in place, and yield the progress after every 100 steps of the environments."""
    prepare(team, args)
    training = training or Training(team, args)  # A run that resumes brings its own.
    # The environments are seeded by the steps so far, so that a second call meets new episodes.
    simulator = Simulator(envs, team, args, training.steps or int(team.normaliser.count))
    fast_update = compiled(update) if args.compile else update
    team.eval()
    losses: dict[str, Tensor] = {}
    recent = []
    # Act at random at first, unless the team comes trained: then its normaliser has seen data.
    random_until = 0 if training.steps == 0 and team.normaliser.count else args.learning_starts

    for step in range(training.steps // args.num_envs + 1, args.num_steps + 1):
        # 1. Play one step in each environment.
        training.steps += args.num_envs
        before = updates_due(training.replay, args)
        recent.append(collect(team, simulator, training, at_random=training.steps <= random_until))

        # 2. Update.
        for _ in range(updates_due(training.replay, args) - before):
            batch = scale(team, training, training.replay.sample(args.batch_size, args.share), args)
            noise = torch.randn(2, *batch.action.shape, device=team.device)
            team.train()  # If you add dropout, it is on only in the update.
            losses = fast_update(team, training, batch, noise, args)
            team.eval()

        # 3. Report, now and then.
        if step % 100 == 0 or step == args.num_steps:
            check_finite(team, training.actor_adam, training.critic_adam)
            reward, ended = (torch.tensor(np.array(x)) for x in zip(*recent, strict=True))
            recent.clear()
            progress = simulator.report(training.steps, losses, args.learning_rate, reward, ended)
            training.scoreboard.add(progress)
            team.best.fill_(training.scoreboard.best())
            yield progress
            same = trainable(team.eval()) == training.weights  # The caller may have edited it.
            require(same, "the weights have changed. Call learn anew.")


class Training:
    """What `learn` carries from one yield to the next, beside the team. Checkpoints hold it."""

    def __init__(self, team: "Team", args: Args) -> None:
        self.steps, self.weights = 0, trainable(team)
        actors = [*team.actor.parameters()]
        critics = [*team.critics.parameters(), team.log_alpha]
        # Any weights that you add, such as a shared encoder's, learn from both sides' losses.
        others = [x for x in team.parameters() if x not in {*actors, *critics}]
        self.actor_adam = Adam(actors + others, args.learning_rate)
        self.critic_adam = Adam(critics + others, args.learning_rate)
        self.replay, self.rewards = Replay(team, args), Normaliser(1)
        self.scoreboard = TeamScoreboard(team.size)


# ---- 1. Collect ----------------------------------------------------------------------------------


@torch.no_grad()
def collect(team: "Team", simulator: "Simulator", training: Training, at_random: bool) -> tuple:
    """Play and store one step, and give (reward, ended). For its info, see `Simulator.info`."""
    obs = torch.as_tensor(simulator.obs)  # (N, D)
    team.normaliser.observe(obs)
    if at_random:
        action = torch.empty(len(obs), team.num_actions).uniform_(-1, 1).numpy()  # (N, A)
    else:
        features = team.normaliser(obs).to(team.device)
        policy = team.policy(features.unflatten(0, (team.size, -1)))  # Each acts in its own N / K.
        action = policy.sample().flatten(0, 1).cpu().numpy()
        require(np.isfinite(action).all(), "the actions became NaN. Try a lower --learning-rate.")
    reward, next_obs, terminated, ended, real = simulator.step(team.to_env(action))
    training.replay.add(np.column_stack([obs, action, reward, next_obs, terminated]), real)
    if real.any():
        training.rewards.observe(torch.as_tensor(reward[real, None]))
    return reward, ended


class Batch(NamedTuple):
    """Samples to learn from, in one row for each agent."""

    obs: Tensor  # (K, B, D)
    action: Tensor  # (K, B, A), from -1 to 1 whatever the environment's bounds.
    reward: Tensor  # (K, B)
    next_obs: Tensor  # (K, B, D)
    terminated: Tensor  # (K, B): 1 where the task itself ended, and 0 at a time limit.


class Replay:
    """The K replay buffers: rings of raw transitions, on the CPU."""

    def __init__(self, team: "Team", args: Args) -> None:
        features = len(team.normaliser.mean)
        self.widths = [features, team.num_actions, 1, features, 1]  # Of the fields of Batch.
        capacity = int(min(args.buffer_size, args.total_timesteps)) // team.size
        # float32 keeps only 7 digits, so each row is stored as its difference from the first.
        self.data = torch.zeros(team.size, capacity, sum(self.widths))
        self.first, self.added = torch.zeros(()), 0  # The rows added to each buffer, ever.

    def add(self, step: np.ndarray, real: np.ndarray) -> None:
        """Store the N environments' rows, with the fields of Batch, in their agents' buffers."""
        agents, capacity, width = self.data.shape
        self.first = self.first if self.added else torch.tensor(step[0])
        rows = (torch.as_tensor(step) - self.first).view(agents, -1, width)
        for agent, i in np.argwhere(~real.reshape(agents, -1)).tolist():
            # A batched simulator spent this step on restarting. An earlier one takes its place.
            earlier = self.data[agent, : self.added]
            rows[agent, i] = earlier[int(torch.randint(len(earlier), ()))]
        for row in rows.unbind(1):  # (K, width)
            self.data[:, self.added % capacity] = row
            self.added += 1

    def sample(self, batch_size: int, share: str) -> Batch:
        """Collaborative exploration: one batch for all or one for each, from all the buffers."""
        agents, capacity, _ = self.data.shape
        draws = 1 if share == "batch" else agents
        # The buffers give samples in turn. Where K does not divide B, a random start keeps it fair.
        buffer = (torch.randint(agents, (draws, 1)) + torch.arange(batch_size)) % agents
        slot = torch.randint(min(self.added, capacity), buffer.shape)  # (draws, B)
        rows = self.first + self.data[buffer, slot]
        obs, action, reward, next_obs, terminated = rows.split(self.widths, dim=-1)
        return Batch(obs, action, reward.squeeze(-1), next_obs, terminated.squeeze(-1))

    def state_dict(self) -> dict[str, Any]:
        filled = self.data[:, : self.added].clone()  # A slice would be saved with all the rest.
        return {"data": filled, "first": self.first, "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first, self.added = state["first"], state["added"]
        self.data[:, : self.added] = state["data"]


# ---- 2. Update -----------------------------------------------------------------------------------


def updates_due(replay: Replay, args: Args) -> int:
    """So far: update_rate for each step that the team has stored after learning_starts."""
    return max(0, int(args.update_rate * (args.num_agents * replay.added - args.learning_starts)))


def scale(team: "Team", training: Training, raw: Batch, args: Args) -> Batch:
    """The batch as the networks get it: free of the task's units, and with a row for each agent."""
    obs, next_obs = team.normaliser(raw.obs), team.normaliser(raw.next_obs)
    reward = training.rewards.shrink(raw.reward) if args.norm_reward else raw.reward
    batch = raw._replace(obs=obs, next_obs=next_obs, reward=reward)
    return Batch(*(x.float().to(team.device).expand(team.size, *x.shape[1:]) for x in batch))


def update(
    team: "Team", training: Training, batch: Batch, noise: Tensor, args: Args
) -> dict[str, Tensor]:
    """One gradient step of every agent. With --compile, all of it is a single graph."""
    losses = compute_losses(team, batch, noise, args)
    # The critics and the temperature share no weights, so one sum and one Adam serve them all.
    critic_loss = losses["qf_loss"] + losses["alpha_loss"] + losses.get("diversity_qf_loss", 0)
    critic_grad = training.critic_adam.gradient(critic_loss)
    grad = training.actor_adam.gradient(losses["actor_loss"])  # (K, P)
    if args.diversity:
        diversity_grad = training.actor_adam.gradient(losses["diversity_loss"])
        losses["gradient_cosine"] = (unit(grad) * unit(diversity_grad)).sum(-1)
        grad = fuse_gradients(grad, diversity_grad, args.diversity_weight)
    training.actor_adam.step(grad)
    training.critic_adam.step(critic_grad)

    delayed_update(team.target_critics, team.critics, args.tau)
    if args.diversity:
        delayed_update(team.target_actor, team.actor, args.tau)
    return {name: x.detach().mean() for name, x in losses.items()}


def compute_losses(team: "Team", batch: Batch, noise: Tensor, args: Args) -> dict[str, Tensor]:
    """Each agent's losses (K,), and numbers to log. noise (2, K, B, A) draws a' and a_new.

    critics:  (Q(s, a) - y)^2,  y = reward + gamma * (min Q_slow(s', a') - alpha * ln pi(a'|s'))
    actor:    alpha * ln pi(a_new|s) - min(Q1, Q2)(s, a_new)
    """
    obs, action, reward, next_obs, terminated = batch
    alpha = team.log_alpha.detach().exp()  # (K, 1)
    target_entropy = args.target_entropy * team.num_actions

    # The critics learn the reward plus the next state's value, as their slow copies judge it.
    with torch.no_grad():
        next_action, next_log_prob = team.policy(next_obs).draw(noise[0])
        # The smaller of two estimates, because the actor seeks out whatever one critic overrates.
        next_q = team.target_critics.q(next_obs, next_action).amin(0)
        y = td_target(reward, next_q - alpha * next_log_prob, terminated, args.gamma)
    q = team.critics.q(obs, action)  # (2, K, B)
    critic_loss = (q - y).square().mean(-1).sum(0)

    # The actor learns through the critics, from the action that it would take now.
    policy = team.policy(obs)
    new_action, log_prob = policy.draw(noise[1])
    actor_loss = (alpha * log_prob - team.critics.q(obs, new_action).amin(0)).mean(-1)
    losses = {
        "qf_loss": critic_loss,
        "actor_loss": actor_loss,
        "alpha_loss": temperature_loss(team.log_alpha, log_prob, target_entropy),
        "qf1_values": q[0].mean(-1),
        "entropy": -log_prob.mean(-1),
        "alpha": alpha.squeeze(-1),
    }
    if not args.diversity:
        return losses

    # The same again, with diversity for the reward and a single critic. The entropy bonus stays in,
    # as in the authors' code, which keeps this objective from driving actions to their bounds.
    with torch.no_grad():
        states = obs[:1] if args.share == "batch" else obs  # A shared batch needs one look only.
        # (K learners, B, A) against (K copies, 1 or K learners, B, A) -> (K, B)
        diversity = diversity_reward(policy.centre(), team.target_actions(states))
        next_q = team.target_critics.q_diversity(next_obs, next_action)
        y = td_target(diversity, next_q - alpha * next_log_prob, terminated, args.gamma)
    return losses | {
        "diversity_qf_loss": (team.critics.q_diversity(obs, action) - y).square().mean(-1),
        "diversity_loss": (alpha * log_prob - team.critics.q_diversity(obs, new_action)).mean(-1),
        "diversity": diversity.mean(-1),
    }


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """y = reward + gamma * (1 - terminated) * V(s'). A time limit is no termination."""
    return reward + gamma * (1 - terminated) * next_value


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """loss = ln alpha * (entropy - target): alpha rises while the policy is too sure of itself."""
    return (log_alpha * (-log_prob.detach() - target_entropy)).mean(-1)


def diversity_reward(mean: Tensor, target_means: Tensor) -> Tensor:
    """The mean, over the K targets and the action dimensions, of (mean - target's mean)^2.

    The targets are the slow copies of the policies. mean is (..., A), and target_means (K, ..., A)
    holds every target's at the same states.
    """
    return (mean - target_means).square().mean(-1).mean(0)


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


@torch.no_grad()
def delayed_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """target <- (1 - tau) * target + tau * network, for each weight of a slow copy."""
    for slow, latest in zip(target.parameters(), network.parameters(), strict=True):
        slow.lerp_(latest, tau)


# ---- The team ------------------------------------------------------------------------------------


class Team(nn.Module):
    """K agents, each with an actor, critics, slow copies of both and a temperature."""

    def __init__(self, env: gym.Env | VectorEnv, args: Args) -> None:
        super().__init__()
        self.args, self.size = args, args.num_agents
        self.space, action_space = spaces_of(env)
        self.to_env = BoxActions(action_space)
        inputs, self.num_actions = spaces.flatdim(self.space), spaces.flatdim(action_space)
        self.normaliser = Normaliser(inputs, args.norm_obs)
        self.actor = TeamMLP(inputs, 2 * self.num_actions, args, last_gain=0.01)
        self.critics = Critics(inputs + self.num_actions, args)
        self.target_actor = deepcopy(self.actor).requires_grad_(False)
        self.target_critics = deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.full((self.size, 1), math.log(args.init_alpha)))
        self.best = nn.Buffer(torch.tensor(0))  # The agent with the highest recent return.

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def policy(self, obs: Tensor, slow: bool = False) -> "SquashedGaussian":
        """pi(a|s) of each agent, or of its slow copy, at its normalised observations (K, B, D)."""
        output = self.target_actor(obs) if slow else self.actor(obs)
        mean, log_std = output.chunk(2, dim=-1)
        return SquashedGaussian(mean, log_std.clamp(-20, 2))

    def target_actions(self, obs: Tensor) -> Tensor:
        """Every slow copy's central action at every row: (rows, B, D) -> (K, rows, B, A)."""
        all_rows = obs.flatten(0, 1).expand(self.size, -1, -1)  # (K, rows * B, D)
        return self.policy(all_rows, slow=True).centre().unflatten(1, obs.shape[:2])

    @torch.no_grad()
    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> Any:
        """From one raw observation to an action for env.step: the central one, unless `sample`."""
        self.eval()
        features = self.normaliser(torch.as_tensor(flatten(self.space, obs))).to(self.device)
        policy = self.policy(features.expand(self.size, 1, -1))
        actions = policy.sample() if sample else policy.centre()
        player = self.best if self.args.agent is None else self.args.agent
        return self.to_env(actions[player][0].cpu().numpy())


Agent = Team  # As in the other scripts.


class SquashedGaussian(NamedTuple):
    """The policy at some states: a normal distribution, squashed into (-1, 1) by tanh."""

    mean: Tensor  # (..., A), before squashing
    log_std: Tensor  # (..., A)

    def draw(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action for this standard normal noise, and its log-probability."""
        return squash(self.mean, self.log_std, noise)

    def sample(self) -> Tensor:
        return self.draw(torch.randn_like(self.mean))[0]

    def centre(self) -> Tensor:
        """The action with no noise."""
        return self.draw(torch.zeros_like(self.mean))[0]


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action in (-1, 1) and its log-probability, both differentiable in the mean and the std.

    u = mean + std * noise,  a = tanh(u),  ln pi(a) = sum over dimensions of ln N(u) - ln(1 - a^2)
    """
    u = mean + log_std.exp() * noise
    # ln N(u), by way of the noise: for a narrow policy, u - mean would be all rounding error.
    log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    # This equals ln(1 - tanh(u)^2), and stays finite where tanh(u) rounds to 1.
    log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
    return u.tanh(), (log_normal - log_slope).sum(-1)


class Critics(nn.Module):
    """Each agent's twin critics and, if the team seeks diversity, its diversity critic."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.twins = nn.ModuleList(TeamMLP(inputs, 1, args, last_gain=0.1) for _ in range(2))
        if args.diversity:
            self.diversity = TeamMLP(inputs, 1, args, last_gain=0.1)

    def q(self, obs: Tensor, action: Tensor) -> Tensor:
        """Both estimates (2, K, B) of the task's return, at normalised observations."""
        x = torch.cat([obs, action], -1)
        return torch.stack([twin(x) for twin in self.twins]).squeeze(-1)

    def q_diversity(self, obs: Tensor, action: Tensor) -> Tensor:
        """The estimate (K, B) of the diversity return, with its entropy bonus."""
        return self.diversity(torch.cat([obs, action], -1)).squeeze(-1)


class TeamMLP(nn.Module):
    """K separate networks with two hidden layers, run as one: (K, B, inputs) -> (K, B, outputs)."""

    def __init__(self, inputs: int, outputs: int, args: Args, last_gain: float) -> None:
        super().__init__()
        self.activation = {"tanh": torch.tanh, "relu": torch.relu}[args.activation]
        self.precision = args.precision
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
        x = self.activation(x @ self.weights[0] + self.biases[0])
        # Most of the work is in the middle layer, so that may use bfloat16. The others must not:
        # bfloat16 would round a value near 1000 to a multiple of 4.
        dtype = torch.bfloat16 if in_bfloat16(self.precision, x) else torch.float32
        x = self.activation((x.to(dtype) @ self.weights[1].to(dtype)).float() + self.biases[1])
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


class Normaliser(nn.Module):
    """Standardises by the mean and variance of all that it was shown. Only `observe` moves them.

    It has no epsilon, and works in float64, so a reading of 1e8 +- 1e-3 is as good as any other.
    """

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.mean, self.var = (nn.Buffer(torch.zeros(size).double()) for _ in range(2))
        self.enabled, self.count = enabled, nn.Buffer(torch.tensor(0))

    def observe(self, x: Tensor) -> None:
        """Merge the samples x (..., size) into the statistics."""
        x = x.flatten(0, -2)
        var, mean = torch.var_mean(x, dim=0, correction=0)
        share, gap = len(x) / int(self.count.add_(len(x))), mean - self.mean
        self.var.lerp_(var + (1 - share) * gap.square(), share)
        self.mean.add_(share * gap)

    def forward(self, x: Tensor) -> Tensor:
        if self.enabled:  # A feature that has never varied is divided by 0, and then counts as 0.
            x = ((x - self.mean) / self.var.sqrt()).nan_to_num(0, 0, 0).clamp(-10, 10)
        return x.float()

    def shrink(self, reward: Tensor) -> Tensor:
        """Divide by the spread. No centring: a shift would change whether staying alive pays."""
        # The floor keeps rewards that hardly vary, like 100 +- 1, from all becoming huge.
        return (reward / self.var.sqrt().maximum(self.mean.abs() / 5)).nan_to_num(0)

    def _apply(self, *_: Any, **__: Any) -> Any:
        return self  # agent.to(device) leaves this on the CPU, as not every device has float64.


class Adam(nn.Module):
    """Adam (Kingma and Ba, 2015), written out because torch.optim's would split the compiled graph.

    weights -= lr * m / (sqrt(v) + eps), where m and v are debiased running means of g and g^2
    """

    def __init__(self, weights: list[nn.Parameter], lr: float = 0) -> None:
        super().__init__()
        self.weights = [x for x in weights if x.requires_grad and x.numel()]
        agents = len(weights[0])
        fits = all(x.shape[:1] == (agents,) for x in self.weights)
        require(fits, f"every weight needs a first dimension of {agents}, as in TeamMLP.")
        self.sizes = [x.numel() // agents for x in self.weights]
        self.m, self.v = (nn.Buffer(torch.zeros(agents, sum(self.sizes))) for _ in range(2))
        self.count = nn.Buffer(torch.tensor(0))
        self.lr = nn.Buffer(torch.tensor(float(lr)))  # As a tensor it changes without a recompile.
        self.to(self.weights[0].device)

    def gradient(self, losses: Tensor) -> Tensor:
        """Each agent's gradient (K, P). Their losses can be added, as they share no weights."""
        # The graph is kept, so that several losses can share one forward pass.
        total = losses.sum()
        grads = torch.autograd.grad(total, self.weights, retain_graph=True, materialize_grads=True)
        return torch.cat([x.reshape(len(x), -1) for x in grads], dim=1)

    def step(self, grad: Tensor) -> None:
        self.count.add_(1)
        self.m.lerp_(grad, 1 - 0.9)
        self.v.lerp_(grad.square(), 1 - 0.999)
        # Both means start at 0, so early on they are too small by these factors.
        m, v = self.m / (1 - 0.9**self.count), self.v / (1 - 0.999**self.count)
        changes = (self.lr * m / (v.sqrt() + 1e-5)).split(self.sizes, dim=-1)
        with torch.no_grad():
            for weight, change in zip(self.weights, changes, strict=True):
                weight.sub_(change.view_as(weight))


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


CPU_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def in_bfloat16(precision: str, x: Tensor) -> bool:
    return precision == "bfloat16" or (precision == "auto" and x.is_cpu and CPU_HAS_BFLOAT16)


def vectorise(make: Callable[[], gym.Env], agent: Agent, args: Args) -> VectorEnv:
    """N environments from make(), for `learn`."""
    space, trainer = agent.space, os.getpid()  # Another process gets these, and no network.
    makers = [lambda: FlatEnv(make(), space, trainer)] * args.num_envs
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
            rows.append((obs, reward, bool(terminated), bool(truncated)))
        return *map(np.array, zip(*rows, strict=True)), info


class FlatEnv(gym.Wrapper):
    """Flattens, and so copies, each observation before a restart can overwrite it."""

    def __init__(self, env: gym.Env, space: gym.Space, trainer: int) -> None:
        super().__init__(env)
        self.space, self.trainer, self.metadata = space, trainer, env.metadata | {"flat": True}
        self.observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None and os.getpid() != self.trainer:
            seed_everything(seed)  # Or all processes would draw the same global random numbers.
            vars(sys.modules[__name__])["RunError"] = RunError  # Or it could not be sent back.
        obs, _ = self.env.reset(seed=seed, options=options)
        return flatten(self.space, obs), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, self.last_info = self.env.step(action)
        reward = reward if isinstance(reward, float) else numbers(reward, (), "reward")
        # Gathering infos is slow, so only the numbers in an episode's last one are passed on.
        items = self.last_info.items() if terminated or truncated else ()
        info = {key: float(x) for key, x in items if isinstance(x, Real | np.bool_)}
        return flatten(self.space, obs), reward, terminated, truncated, info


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
        # With seed + i for environment i, runs 1 and 2 would share most of their seeds.
        seeds = np.random.default_rng([args.seed, steps]).integers(2**30, size=1 + self.n)[1:]
        takes_list = self.flat or isinstance(envs, SyncVectorEnv | AsyncVectorEnv)
        self.first, _ = envs.reset(seed=seeds.tolist() if takes_list else int(seeds[0]))
        self.obs, self.restarting = flatten(self.space, self.first, self.n), np.zeros(self.n, bool)
        self.score, self.length = np.zeros(self.n), np.zeros(self.n, int)  # Of running episodes.
        self.finished: tuple[list[float], list[int], dict[str, list[float]]] = [], [], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, ...]:
        """Gives (reward, next_obs, terminated, ended, real), each with N rows."""
        obs, reward, terminated, truncated, info = self.envs.step(as_given(action, self.first))
        reward = numbers(reward, (self.n,), "reward")
        if not self.flat:
            flags = (numbers(x, (self.n,), "flag") != 0 for x in (terminated, truncated))
            terminated, truncated = flags
        before, self.obs, real = self.obs, flatten(self.space, obs, self.n), ~self.restarting
        reward, ended = reward * real, (terminated | truncated) & real
        self.score += reward
        self.length += real
        self.last, self.restarting, next_obs = (info, ended), ended & self.late, self.obs.copy()
        if ended.any():
            self.finish(ended, info.get("final_info", info))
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
        means = {name: x.float().mean().item() for name, x in losses.items()}
        return Progress(steps, *finished, means, lr, *outcome)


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
    elif isinstance(space, spaces.Dict):
        if isinstance(obs, Mapping) and {*obs} == {*space}:
            return np.concatenate([flatten(space[key], obs[key], *n) for key in space], -1)
    elif isinstance(space, spaces.Tuple):
        return np.concatenate([flatten(*part, *n) for part in zip(space, obs, strict=True)], -1)
    else:  # The rare spaces, such as Text and OneOf.
        rows = [spaces.flatten(space, x) for x in obs] if n else spaces.flatten(space, obs)
        return numbers(rows, (*n, spaces.flatdim(space)), "observation")
    raise RunError(f"the environment gave the observation {obs}, which is not in {space}.")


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
        remedy = "Give the space finite bounds, less than 1e9 apart, or use ppo_continuous.py."
        require(self.bounded.all(), f"SAC cannot squash actions into {space}. {remedy}")
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def __call__(self, action: np.ndarray) -> np.ndarray:
        action = self.centre + self.radius * action.reshape(action.shape[:-1] + self.space.shape)
        action = action if self.space.dtype.kind == "f" else action.round()
        return np.asarray(action.clip(self.space.low, self.space.high), dtype=self.space.dtype)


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
AGENT_SETTINGS = {"activation", "hidden_size", "norm_obs", "num_agents", "init_alpha"}


def prepare(agent: Agent, args: Args) -> None:
    """Refuse what `learn` cannot work with, and point out what the user will not have meant."""
    check_settings(args)
    for name in AGENT_SETTINGS | {"precision"}:
        kept = getattr(args, name) in (getattr(agent.args, name), getattr(Args, name))
        require(kept, f"the agent was built with another {name}. Give the same, or leave it out.")
    require(args.num_agents == agent.size, f"give num_agents={agent.size}, the team's size.")
    torch.set_num_threads(args.threads)
    images = [x for x in tree_leaves(create_empty_array(agent.space)) if np.ndim(x) > 3]
    if images and "Conv2d" not in str(agent):
        print("Flattening an image, which learns poorly. For a CNN, use ppo_general.py.")
    if not args.diversity and args.diversity_weight != Args.diversity_weight:
        print("--diversity-weight does nothing with these settings. See --help.")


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
    require(
        args.update_rate * (args.num_steps * args.num_envs - args.learning_starts) >= 1,
        f"--total-timesteps {args.total_timesteps} leaves no update after "
        f"--learning-starts {args.learning_starts}. Raise the first or lower the second.",
    )
    require(args.buffer_size >= args.num_envs, "--buffer-size must be at least --num-envs.")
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
from itertools import chain

import filelock
import tyro
from PIL import Image
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT, FORMAT = "dice_sac", 3  # A checkpoint says who wrote it, and in which layout.
FILE = Path(globals().get("__file__", os.devnull))  # A notebook has no file.
TEXT = FILE.read_text("utf-8").encode()
SOURCE = hashlib.sha256(TEXT).hexdigest()[:12]  # Reports tell edited copies apart by this.
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
OLDER_SETTINGS: dict[str, Any] = {"batched": False, "norm_obs": False, "norm_reward": False}
OLDER_SETTINGS |= {"diversity_weight": 1.0}
FREE_SETTINGS = {"run_dir", "total_timesteps", "device", "threads", "compile", "async_envs"}


def train(args: Args, checkpoint: dict[str, Any] | None = None) -> tuple[Agent, dict[str, Any]]:
    """Train an agent. Returns it, and the results that the run's result.json holds."""
    checkpoint = {"counters": (0, 0.0, 0.0), "state": {}} | (checkpoint or {})
    check_settings(args)
    steps = checkpoint["counters"][0]
    require(steps <= args.total_timesteps, f"the run has {steps} steps. Raise --total-timesteps.")
    torch.set_num_threads(args.threads)
    seed_everything(int(np.random.default_rng([args.seed, steps]).integers(2**31)))
    best_device = "cuda" if torch.cuda.is_available() else "cpu"
    agent = make_agent(args, checkpoint).to(best_device if args.device == "auto" else args.device)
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
    # Another machine may have played in the other precision.
    kinds = (replace(args, precision=x) for x in ("float32", "bfloat16"))
    twins = chain([agent], (make_agent(x, {"state": checkpoint["state"]}) for x in kinds))
    if "probes" in checkpoint and not any(acts_as_before(x, checkpoint) for x in twins):
        fault = "the agent does not act as it did: a space or the script has changed."
        saved, harmless = checkpoint["settings"], {"max_episode_steps": 0, "render_mode": 0}
        asked = args.env_kwargs | harmless != saved["env_kwargs"] | harmless
        asked |= args.env_id != saved["env_id"]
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
        size = (then - torch.tensor(agent.to_env.centre).flatten()).abs()
        slack = 0.03 * (size + size[:16].max()) + 1e-6 * then.abs()
        same = (probe(agent, observations) - then).abs() <= slack
        return int(same.all(1).sum()) >= len(then) - 1  # Another CPU's rounding may tip one choice.
    return False


@torch.random.fork_rng(devices=[])
def probe(agent: Agent, observations: list[Any]) -> Tensor:
    """The agent's likeliest actions at 16 raw observations, and seeded draws at any more."""
    torch.default_generator.manual_seed(0)
    raw = enumerate(tree_map_only(Tensor, Tensor.numpy, observations))
    actions = [agent.act(obs, sample=i >= 16) for i, obs in raw]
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
        self.last_step = args.num_steps * args.num_envs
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
            "sources": self.sources,
            "ending": self.ending,
        }
        with suppress(OverflowError, RunError):  # Some spaces have bounds too wide to draw from.
            space, arrays = deepcopy(self.agent.space), (np.ndarray, np.number)
            count = 32 if self.agent.device.type == "cpu" else 16  # A GPU draws other noise.
            drawn = tree_map_only(arrays, torch.tensor, [space.sample() for _ in range(count)])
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
    settings = OLDER_SETTINGS | checkpoint["settings"]
    settings.pop("workers", None)  # Older runs have this, which is ppolab's now.
    if few := settings.pop("diversity_batch_size", 0):  # So few samples acted as a smaller weight.
        settings["diversity_weight"] *= math.sqrt(min(few / settings["batch_size"], 1))
    if checkpoint["format"] < 3:  # Its normaliser added these to each variance.
        state = checkpoint["state"]["agent"]
        if "normaliser.var" not in state:  # The teams of format 1 saw raw observations.
            state |= Normaliser(state["actor.weights.0"].shape[1]).state_dict(prefix="normaliser.")
            state["normaliser.count"] += 1
        mean, var = state["normaliser.mean"], state["normaliser.var"]
        var += 1e-8 + settings.pop("constant_var", 0) * (var <= (1e-6 * mean) ** 2)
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
    yield 0.0
    # With no time limit, an agent that goes round in circles would never be done.
    limits = env.spec.max_episode_steps, env.spec.kwargs.get("max_episode_steps"), 100_000
    for _ in range(int(max(x or 0 for x in limits))):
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
