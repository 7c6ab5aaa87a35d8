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
runs the team then stalled, so the default leans to the task.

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

import logging
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import compress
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
from torch.distributions import (
    Distribution,
    Independent,
    Normal,
    TanhTransform,
    TransformedDistribution,
)
from torch.utils._pytree import tree_leaves, tree_map


@dataclass(frozen=True, kw_only=True)
class Args:
    # The run.
    env_id: str = "HalfCheetah-v5"  # A Gymnasium id, or my_module:MyEnv-v0 for one of your own.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For gym.make.
    seed: int = 1  # The same seed and settings give the same run.
    total_timesteps: int | float = 200_000  # Steps of the whole team, cut to a multiple of N.
    agent: int | None = None  # Who plays in evaluation, counted from 0. Default: the best.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... auto is the GPU if there is one.
    threads: int = 1  # Torch's CPU threads. More only pay for wide networks.
    compile: bool | None = None  # Compile the update. Default: if the run repays the wait.
    # Arithmetic of the hidden layers. auto is bfloat16 on CPUs built for it, where it is faster.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    async_envs: bool = False  # Give each environment a process. It pays for slow simulators.
    batched: bool = False  # Step all environments in one call, if the id has a vector_entry_point.

    # The settings of DiCE's paper and of SAC, many at values of our own.
    num_agents: int = 5  # The team's size.
    num_envs: int = 5  # Environments of the whole team, a multiple of its size.
    learning_starts: int = 5000  # Steps with random actions, before learning.
    buffer_size: int | float = 1_000_000  # The latest steps that are kept.
    batch_size: int = 256  # Samples for each agent in one update.
    # Updates of each agent for a step in any environment. Default: 1 / K, one for each of its own.
    updates_per_step: float | None = None
    learning_rate: float = 1e-3  # Adam's step size.
    gamma: float = 0.99  # Discount: the agent looks about 1 / (1 - gamma) steps ahead.
    tau: float = 0.02  # How far the slow copies move to the networks after each update.
    init_alpha: float = 0.3  # The first temperature: what entropy is worth against reward.
    # Entropy to hold in each action dimension: 0.69 is uniform, and SAC's usual -1 is narrow.
    target_entropy: float = 0.0
    share: Literal["batch", "buffer"] = "batch"  # One draw from the buffers for all, or one each.
    diversity: bool = True  # Fuse SAC's gradient with one that drives the agents apart.
    hidden_size: int = 128  # Width of the networks' two hidden layers.
    activation: Literal["tanh", "relu"] = "relu"  # What follows each hidden layer.

    # Additions that many implementations make.
    norm_obs: bool = True  # Give each observation feature mean 0 and spread 1.
    norm_reward: bool = True  # Scale rewards to a spread of about 1.

    # Our addition.
    diversity_weight: float = 0.2  # How far diversity turns the step. At the paper's 1, it stalls.

    @property
    def num_steps(self) -> int:
        """Steps of each environment in the whole run."""
        return int(self.total_timesteps) // self.num_envs

    @property
    def update_rate(self) -> float:
        return self.updates_per_step or 1 / self.num_agents

    @property
    def compiles(self) -> bool:
        gradient_steps = self.total_timesteps * self.update_rate
        return gradient_steps >= 15_000 if self.compile is None else self.compile

    @classmethod
    def paper(cls, env_id: str = env_id, **changes: Any) -> Self:
        """What --paper gives. It inherits no default that affects learning."""
        # The paper's Table 4, and its text.
        own: dict[str, Any] = {"total_timesteps": 1_000_000, "learning_starts": 10_000}
        own |= {"num_agents": 5, "batch_size": 256, "learning_rate": 3e-4, "tau": 0.005}
        own |= {"share": "batch", "diversity": True, "hidden_size": 256, "activation": "relu"}
        # Where it is silent: the authors' code, on RLlib 0.8.5.
        own |= {"num_envs": 5, "updates_per_step": None, "buffer_size": 1_000_000, "gamma": 0.99}
        own |= {"init_alpha": 1, "target_entropy": -1, "norm_obs": False, "norm_reward": False}
        # Neither has these.
        own |= {"diversity_weight": 1, "precision": "float32"}
        return cls(env_id=env_id, **own | changes)


def learn(
    team: "Team", envs: VectorEnv, args: Args, training: "Training | None" = None
) -> Iterator["Progress"]:
    """Train the team in place, and yield the progress after every 100 steps of the environments."""
    training = training or Training(team, args)  # A Run brings its own, which it saves.
    prepare(team, envs, args, training)
    simulator = Simulator(envs, team, args, training.steps)
    # Act at random at first, unless the team comes trained: then its normaliser has seen data.
    random_until = 0 if training.steps == 0 and team.normaliser.count else args.learning_starts
    losses: dict[str, Tensor] = {}

    for start in range(training.steps // args.num_envs, args.num_steps, 100):
        set_learning_rate(team, training.optimizer, args.learning_rate)
        earlier = deepcopy(team)
        recent = []
        for _ in range(min(100, args.num_steps - start)):
            # 1. Play one step in each environment.
            training.steps += args.num_envs
            before = updates_due(training.replay, args)
            at_random = training.steps <= random_until
            obs = torch.from_numpy(simulator.obs)
            if at_random or team.normaliser.count == 0:  # There is no policy yet to disturb.
                team.normaliser.observe(obs)
            recent.append((obs, *collect(team, simulator, training, at_random)))

            # 2. Update.
            for _ in range(updates_due(training.replay, args) - before):
                losses = update(team, training, args)

        # 3. Adapt and report.
        obs, reward, ended = (torch.stack(column) for column in zip(*recent, strict=True))
        if not at_random:
            renormalise_since(team, earlier, obs)
        check_finite(team)
        progress = simulator.report(training.steps, losses, args.learning_rate, reward, ended)
        training.scoreboard.add(progress)
        team.best.fill_(training.scoreboard.best())
        yield progress


class Training:
    """What `learn` carries between yields. A Run saves its numbers, tensors and state_dicts."""

    def __init__(self, team: "Team", args: Args) -> None:
        check_settings(args)
        self.steps = 0
        self.task = ""  # `prepare` describes the environments here.
        self.optimizer = make_optimizer(team, args)
        self.replay = Replay(team, args)
        self.rewards = Normaliser(1, fades=False)
        self.scoreboard = TeamScoreboard(team.size, args.seed)
        self.gradient_step = Compiled(gradient_step) if args.compiles else gradient_step


def make_optimizer(team: "Team", args: Args) -> torch.optim.Optimizer:
    """Any torch optimiser that treats each number separately will do, as others would mix agents.

    `learn` sets each group's step size, times its lr_scale if it has one.
    """
    return torch.optim.Adam(team.parameters(), eps=1e-5, fused=not args.compiles)


# ---- 1. Collect ----------------------------------------------------------------------------------


@torch.no_grad()
def collect(team: "Team", simulator: "Simulator", training: Training, at_random: bool) -> tuple:
    """Play and store one step, and give (reward, ended). For its info, see `Simulator.info`."""
    team.eval()  # If you add dropout, it is on only in the update.
    obs = torch.from_numpy(simulator.obs)  # (N, D)
    if at_random:
        action = torch.empty(len(obs), team.num_actions).uniform_(-1, 1).numpy()  # (N, A)
    else:
        features = team.normaliser(obs).to(team.device)
        policy = team.policy(features.unflatten(0, (team.size, -1)))  # Each acts in its own N / K.
        action = policy.rsample().flatten(0, 1).cpu().numpy()
        require(np.isfinite(action).all(), "the actions became NaN. Try a lower --learning-rate.")
    reward, next_obs, terminated, ended, real = simulator.step(team.to_env(action))
    training.replay.add(np.column_stack([obs, action, reward, next_obs, terminated]), real)
    if real.any():
        training.rewards.observe(torch.as_tensor(reward[real, None]))
    return torch.as_tensor(reward), torch.as_tensor(ended)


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
        shape = team.size, capacity, sum(self.widths)
        require_memory(12 * math.prod(shape), "--buffer-size")  # Saving it takes two more copies.
        # float32 keeps only 7 digits, so each row is stored as its difference from the first.
        self.data = torch.zeros(shape)
        self.first = torch.zeros(())
        self.added = 0  # The rows added to each buffer, ever.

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


def update(team: "Team", training: Training, args: Args) -> dict[str, Tensor]:
    """Learn from one batch, and move the slow copies."""
    batch = scale_batch(team, training, training.replay.sample(args.batch_size, args.share), args)
    team.train()
    losses = training.gradient_step(team, training.optimizer, batch, args)
    team.eval()
    return losses


def scale_batch(team: "Team", training: Training, raw: Batch, args: Args) -> Batch:
    """The batch as the networks get it: free of the task's units, and with a row for each agent."""
    obs, next_obs = team.normaliser(raw.obs), team.normaliser(raw.next_obs)
    reward = raw.reward
    if args.norm_reward:  # No centring: a shift would change whether staying alive pays.
        # The floor keeps rewards that hardly vary, like 100 +- 1, from all becoming huge.
        spread = training.rewards.var.sqrt().maximum(training.rewards.mean.abs() / 5)
        reward = (reward / spread).nan_to_num(0)
    batch = raw._replace(obs=obs, next_obs=next_obs, reward=reward)
    return Batch(*(x.float().to(team.device).expand(team.size, *x.shape[1:]) for x in batch))


def gradient_step(team: "Team", optimizer: Any, batch: Batch, args: Args) -> dict[str, Tensor]:
    """One step of every agent. Fusion takes the place of backward, and sets each weight's grad."""
    optimizer.zero_grad()
    losses = compute_losses(team, batch, args)
    # Each side has all the weights but the other's, so any that you add learn from both losses.
    critics = weights_outside(team, "actor")
    actors = weights_outside(team, "critics", "log_alpha")
    # The critics and the temperature share no weights, so one sum serves them all.
    critic_loss = losses["qf_loss"] + losses["alpha_loss"] + losses.get("diversity_qf_loss", 0)
    add_to_grad(critics, gradient(critic_loss, critics))
    grad = gradient(losses["actor_loss"], actors)  # (K, P)
    if args.diversity:
        diversity_grad = gradient(losses["diversity_loss"], actors)
        losses["gradient_cosine"] = (unit(grad) * unit(diversity_grad)).sum(-1)
        grad = fuse_gradients(grad, diversity_grad, args.diversity_weight)
    add_to_grad(actors, grad)
    losses = {name: x.detach().mean() for name, x in losses.items()}
    optimizer.step()

    delayed_update(team.target_critics, team.critics, args.tau)
    if args.diversity:
        delayed_update(team.target_actor, team.actor, args.tau)
    return losses


def compute_losses(team: "Team", batch: Batch, args: Args) -> dict[str, Tensor]:
    """Each agent's losses (K,), and numbers to log. The policy draws a' and a_new.

    critics:  (Q(s, a) - y)^2,  y = reward + gamma * (min Q_slow(s', a') - alpha * ln pi(a'|s'))
    actor:    alpha * ln pi(a_new|s) - min(Q1, Q2)(s, a_new)
    """
    obs, action, reward, next_obs, terminated = batch
    alpha = team.log_alpha.detach().exp()  # (K, 1)
    target_entropy = args.target_entropy * team.num_actions

    # The critics learn the reward plus the next state's value, as their slow copies judge it.
    with torch.no_grad():
        next_policy = team.policy(next_obs)
        next_action = next_policy.rsample()
        next_log_prob = next_policy.log_prob(next_action)
        # The smaller of two estimates, because the actor seeks out whatever one critic overrates.
        next_q = team.target_critics.q(next_obs, next_action).amin(0)
        y = td_target(reward, next_q - alpha * next_log_prob, terminated, args.gamma)
    q = team.critics.q(obs, action)  # (2, K, B)
    critic_loss = (q - y).square().mean(-1).sum(0)

    # The actor learns through the critics, from the action that it would take now.
    policy = team.policy(obs)
    new_action = policy.rsample()
    log_prob = policy.log_prob(new_action)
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
        diversity = diversity_reward(policy.mean, team.target_actions(states))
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
        self.to_env = BoundedActions(action_space)
        inputs, self.num_actions = spaces.flatdim(self.space), spaces.flatdim(action_space)
        # The replay forgets nothing, so neither does the normaliser.
        self.normaliser = Normaliser(inputs, args.norm_obs, fades=False)
        self.actor = TeamMLP(inputs, 2 * self.num_actions, args, last_gain=0.01)
        self.critics = Critics(inputs + self.num_actions, args)
        self.target_actor = deepcopy(self.actor).requires_grad_(False)
        self.target_critics = deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.full((self.size, 1), math.log(args.init_alpha)))
        self.best = nn.Buffer(torch.tensor(0))  # The agent with the highest recent return.

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def policy(self, obs: Tensor, slow: bool = False) -> Distribution:
        """pi(a|s) of each agent, or of its slow copy, at its normalised observations (K, B, D)."""
        output = self.target_actor(obs) if slow else self.actor(obs)
        mean, log_std = output.chunk(2, dim=-1)
        return SquashedGaussian(mean, log_std.clamp(-20, 2).exp())

    def target_actions(self, obs: Tensor) -> Tensor:
        """Every slow copy's central action at every row: (rows, B, D) -> (K, rows, B, A)."""
        all_rows = obs.flatten(0, 1).expand(self.size, -1, -1)  # (K, rows * B, D)
        return self.policy(all_rows, slow=True).mean.unflatten(1, obs.shape[:2])

    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> Any:
        """From one raw observation to an action for env.step: the central one, unless `sample`."""
        return self.act_on_each([obs], [info], sample)[0]

    @torch.inference_mode()
    def act_on_each(self, observations: list, infos: list, sample: bool) -> np.ndarray:
        """The same for several at once. `evaluate` calls this, so an edit of `act` belongs here."""
        if self.training:
            self.eval()
        raw = np.array([flatten(self.space, obs) for obs in observations])
        features = self.normaliser(torch.from_numpy(raw)).to(self.device)
        policy = self.policy(features.expand(self.size, -1, -1))
        actions = policy.rsample() if sample else policy.mean
        player = self.best if self.args.agent is None else self.args.agent
        return self.to_env(actions[player].cpu().numpy())

    def reset(self) -> None:
        """Call this as an episode begins. Only ppo_general.py's agent has a memory to clear."""


Agent = Team  # As in the other scripts.


class SquashedGaussian(TransformedDistribution):
    """u is Gaussian,  a = tanh(u),  ln pi(a) = sum over dimensions of ln N(u) - ln(1 - a^2)"""

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        gaussian = Independent(Normal(mean, std, validate_args=False), 1, validate_args=False)
        # The cache keeps the last draw's u, which atanh could not recover once a rounds to 1.
        super().__init__(gaussian, TanhTransform(cache_size=1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        """The action with no noise, which stands in for the true mean."""
        return self.base_dist.mean.tanh()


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

        nn.init.normal_(self.biases[0], std=0.01)  # With none, inputs of 0 would give no gradient.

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

    def __init__(self, size: int, seed: int) -> None:
        super().__init__()
        self.boards = [Scoreboard() for _ in range(size)]
        self.saved = nn.ModuleList(self.boards)
        self.order = np.random.default_rng(seed).permutation(size).tolist()  # It breaks ties.

    def split(self, progress: Progress) -> Iterator[Progress]:
        """The progress of each agent, with only the episodes of its own environments."""
        envs = progress.ended.shape[1]
        owner = torch.arange(envs) * len(self.boards) // envs
        for k in range(len(self.boards)):
            ended = progress.ended & (owner == k)
            is_own = ended[progress.ended].tolist()
            returns = list(compress(progress.returns, is_own))
            lengths = list(compress(progress.lengths, is_own))
            yield progress._replace(returns=returns, lengths=lengths, ended=ended)

    def add(self, progress: Progress) -> None:
        for board, own in zip(self.boards, self.split(progress), strict=True):
            board.add(own.returns)

    def best(self) -> int:
        scores = [board.summary()["reward_100"] for board in self.boards]
        return max(self.order, key=lambda k: -math.inf if scores[k] is None else scores[k])

    def summary(self) -> dict[str, Any]:
        agents = [board.summary() for board in self.boards]
        scores = [agent["reward_100"] for agent in agents if agent["episodes"]]
        mean = sum(scores) / len(scores) if scores else None
        best = self.best()
        return agents[best] | {"best_agent": best, "mean_reward_100": mean, "agents": agents}


def weights_outside(team: Team, *parts: str) -> list[nn.Parameter]:
    """The weights that learn, apart from those in these parts of the team."""
    weights = [x for name, x in team.named_parameters() if name.split(".")[0] not in parts]
    return [weight for weight in weights if weight.requires_grad and weight.numel()]


def gradient(losses: Tensor, weights: list[nn.Parameter]) -> Tensor:
    """Each agent's gradient (K, P). Their losses can be added, as they share no weights."""
    # The graph is kept, so that several losses can share one forward pass.
    grads = torch.autograd.grad(losses.sum(), weights, retain_graph=True, materialize_grads=True)
    return torch.cat([grad.reshape(len(grad), -1) for grad in grads], dim=1)


def add_to_grad(weights: list[nn.Parameter], grad: Tensor) -> None:
    """As `backward` would, from each agent's gradient (K, P)."""
    parts = grad.split([weight[0].numel() for weight in weights], dim=1)
    for weight, part in zip(weights, parts, strict=True):
        part = part.reshape_as(weight).contiguous()
        weight.grad = part if weight.grad is None else weight.grad + part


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


@torch.no_grad()
def renormalise_since(team: Team, earlier: Team, obs: Tensor) -> None:
    """Fit the normaliser to raw obs, but let that move the policy no more than the updates did."""

    def behaviour(team: Team) -> Tensor:
        features = team.normaliser(obs[::4]).flatten(0, 1).to(team.device)
        return team.eval().policy(features.expand(team.size, -1, -1)).mean

    now = behaviour(team)
    allowed = (now - behaviour(earlier)).square().mean()
    team.normaliser.observe(obs)
    for share in 0.99, 0.5, 0.2, 0.05, 0:
        if (behaviour(team) - now).square().mean() <= allowed:
            break
        team.normaliser.follow(share)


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

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None and self.own_process:
            seed_everything(seed)  # Or all processes would draw the same global random numbers.
        obs, _ = self.env.reset(seed=seed, options=options)
        obs, *_, info = self.checked(obs, 0.0, False, False, {})
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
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

    def step(self, action: np.ndarray) -> tuple[np.ndarray, ...]:
        """Gives (reward, next_obs, terminated, ended, real), each with N rows."""
        before = self.obs
        obs, reward, terminated, truncated, info = self.envs.step(as_given(action, self.first))
        self.see(obs, info)
        if not self.flat:
            terminated = numbers(terminated, (self.n,), "flag") != 0
            truncated = numbers(truncated, (self.n,), "flag") != 0
        real = ~self.restarting
        reward = numbers(reward, (self.n,), "reward") * real
        ended = (terminated | truncated) & real
        self.restarting = ended & self.late
        self.last = info, ended
        self.score += reward
        self.length += real
        next_obs = self.obs.copy()
        if ended.any():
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


class BoundedActions:
    """Turns the policy's actions, where -1 and 1 stand for the bounds, into the environment's."""

    def __init__(self, space: Any) -> None:
        remedy = "Use ppo_discrete.py for discrete ones, and ppo_general.py for a Dict or a Tuple."
        require(isinstance(space, spaces.Box), f"this script takes no actions in {space}. {remedy}")
        low, high = np.array([space.low, space.high], dtype=np.float64).clip(-1e30, 1e30)
        self.space = space
        self.bounded = high - low < 1e9  # Huge bounds stand for none.
        remedy = "Give the space finite bounds, less than 1e9 apart, or use ppo_continuous.py."
        require(self.bounded.all(), f"SAC cannot squash actions into {space}. {remedy}")
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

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
AGENT_SETTINGS = {"activation", "hidden_size", "norm_obs", "num_agents", "init_alpha"}


def prepare(agent: Agent, envs: Any, args: Args, training: Training) -> None:
    """Refuse what `learn` cannot work with. A run that resumes goes on with the task it had."""
    check_settings(args)
    built_with = {name: getattr(agent.args, name) for name in AGENT_SETTINGS | {"precision"}}
    for name, value in built_with.items():
        kept = getattr(args, name) in (value, getattr(Args, name))
        require(kept, f"the agent was built with another {name}. Give the same, or leave it out.")
    agent.args = replace(args, **built_with)  # So that an edit may read any setting there.
    require(args.num_agents == agent.size, f"give num_agents={agent.size}, the team's size.")
    fits = all(weight.shape[:1] == (agent.size,) for weight in weights_outside(agent))
    require(fits, f"every weight needs a first dimension of {agent.size}, as in TeamMLP.")
    check_memory(args, len(agent.normaliser.mean))
    torch.set_num_threads(args.threads)
    training.task = describe(envs)
    if training.steps == 0:
        remedy = "Take NormalizeObservation off, as the agent standardises by itself."
        require(not normalises(envs), f"a wrapper's statistics are not saved. {remedy}")
    if any(np.ndim(x) > 3 for x in tree_leaves(create_empty_array(agent.space))):
        print("This script flattens images. ppo_general.py has a CNN, which learns them faster.")
    point_out_idle(args, "diversity_weight", not args.diversity)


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
    check_range(args, "num_envs batch_size", 1, 10**6, whole=True)
    check_range(args, "threads hidden_size", 1, 8192, whole=True)
    check_range(args, "num_agents", 1, 256, whole=True)
    check_range(args, "agent", 0, args.num_agents - 1, whole=True)
    check_range(args, "seed learning_starts", 0, 2**64, whole=True)
    check_range(args, "total_timesteps", 1, 1e15)
    check_range(args, "buffer_size", args.num_envs, 1e8)
    check_range(args, "gamma tau", 0, 1)
    check_range(args, "diversity_weight", 0, 1e30)
    check_range(args, "learning_rate updates_per_step init_alpha", 1e-30, 1e30)
    check_range(args, "target_entropy", -20, 0.69)
    check_choices(args, activation=("tanh", "relu"), share=("batch", "buffer"))
    check_choices(args, precision=("auto", "float32", "bfloat16"))
    require(
        args.update_rate * (args.num_steps * args.num_envs - args.learning_starts) >= 1,
        f"--total-timesteps {args.total_timesteps} leaves no update after "
        f"--learning-starts {args.learning_starts}. Raise the first or lower the second.",
    )
    require(not args.async_envs or args.num_envs <= 1024, "--async-envs takes 1024 at most.")
    require(args.num_envs % args.num_agents == 0, "--num-envs must be a multiple of --num-agents.")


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
    networks = 200 * args.hidden_size * (args.hidden_size + features)
    batch = args.batch_size * (100 * args.hidden_size + 32 * features)
    require_memory(args.num_agents * (networks + batch), "--hidden-size or --batch-size")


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

SCRIPT, FORMAT = "dice_sac", 4  # A checkpoint says who wrote it, and in which layout.
FILE = Path(globals().get("__file__", os.devnull))  # A notebook has no file.
TEXT = FILE.read_text("utf-8").encode()
SOURCE = hashlib.sha256(TEXT).hexdigest()[:12]  # Reports tell edited copies apart by this.
FREE_SETTINGS = {"run_dir", "total_timesteps", "device", "threads", "compile", "async_envs"}
NEW_RUN: dict[str, Any] = {"counters": (0, 0.0, 0.0), "state": {}, "numbers": {}}
NEW_RUN |= {"sources": [], "ending": []}
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
OLDER_SETTINGS: dict[str, Any] = {"batched": False, "norm_obs": False, "norm_reward": False}
OLDER_SETTINGS |= {"diversity_weight": 1.0}
RETIRED = {"workers", "diversity_batch_size", "constant_var"}  # Former settings.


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
    return make_agent(args, checkpoint).to(best_device() if args.device == "auto" else args.device)


def best_device() -> str:
    """The GPU, if there is one and this torch has kernels for it."""
    try:
        return "cuda" if torch.cuda.is_available() and torch.ones(1).cuda().add(1).item() else "cpu"
    except RuntimeError:
        return "cpu"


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
    agent = deepcopy(agent)  # The probes are of the member that played then.
    agent.args = replace(agent.args, agent=checkpoint["settings"]["agent"])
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
        self.scoreboard = self.training.scoreboard
        restore(self.parts, checkpoint)
        for name, number in checkpoint["numbers"].items():
            setattr(self.training, name, number)
        self.steps, self.seconds, self.sps = checkpoint["counters"]
        self.training.steps = self.steps
        self.last_step = args.num_steps * args.num_envs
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
        return own | {"agent": self.agent}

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
        for k, own in enumerate(self.scoreboard.split(progress)):
            log_episodes(self.writer, f"agent_{k}", own, self.steps)
        scores = self.scoreboard.summary()
        if progress.returns:
            self.ending = [x for x in self.ending if x[0] > 0.9 * progress.steps]
            self.ending.append((int(progress.steps), sum(progress.returns), len(progress.returns)))
        self.bar.set_postfix(reward_100=scores["reward_100"], refresh=False)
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
        if scores["episodes"]:
            curves["charts/best_reward_100"] = scores["reward_100"]
            curves["charts/mean_reward_100"] = scores["mean_reward_100"]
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
    """Formats 1 to 3 hold two Adams, each of whose means is one long row for each agent."""
    critics = [*agent.critics.parameters(), agent.log_alpha]
    weights = list(agent.actor.parameters()) if name == "actor_adam" else critics
    for old, new in ("m", "exp_avg"), ("v", "exp_avg_sq"):
        parts = state[name][old].split([weight[0].numel() for weight in weights], dim=1)
        for weight, part in zip(weights, parts, strict=True):
            mean = part.reshape_as(weight).contiguous()
            optimizer.state[weight][new] = mean.to(weight, copy=True)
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
    if settings.get("diversity_batch_size"):  # So few samples acted as a smaller weight.
        share = min(settings["diversity_batch_size"] / settings["batch_size"], 1)
        settings["diversity_weight"] *= math.sqrt(share)
    if "normaliser.var" not in state:  # The teams of format 1 saw raw observations.
        state |= Normaliser(state["actor.weights.0"].shape[1]).state_dict(prefix="normaliser.")
        state["normaliser.count"] += 1
    elif checkpoint["format"] < 3:  # Its normaliser added these to each variance.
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
