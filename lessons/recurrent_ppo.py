"""After lesson 3: recurrent PPO. Remember what one observation cannot show.

Hide CartPole's velocities, and the same observation may mean a pole that is falling or one that is
swinging back. Lesson 3 cannot tell which. Here a recurrent network, a GRU, folds each observation
into a memory, and the actor and the critic read that memory in place of the observation:

    memory_t = GRU(obs_t, memory_{t-1}),  where memory is 0 at an episode's start

Samples can no longer be shuffled one by one. A minibatch is a set of whole sequences, each played
through the GRU again from the memory that it began with. Many short ones are quicker than a few
long ones, so this lesson has more environments and fewer steps of each.

    python lessons/recurrent_ppo.py
    python lessons/3_ppo.py --env-id recurrent_ppo:PositionsCartPole-v0
    diff lessons/3_ppo.py lessons/recurrent_ppo.py

Shapes: T steps in a rollout, N environments, D observation features, H memory features.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.envs.classic_control import CartPoleEnv
from torch import Tensor, nn
from torch.distributions import Categorical


def positions_cartpole(**kwargs: Any) -> gym.Env:
    """CartPole without its two velocities. One observation cannot tell which way the pole moves."""
    env = CartPoleEnv(**kwargs)
    positions = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(env, lambda obs: obs[[0, 2]], positions)


gym.register("PositionsCartPole-v0", positions_cartpole, max_episode_steps=500)


@dataclass(frozen=True)
class Args:
    env_id: str = "PositionsCartPole-v0"  # The task: any environment with discrete actions.
    seed: int = 1  # The same seed gives the same run.
    total_timesteps: int | float = 170_000  # How many actions to take in all.
    num_envs: int = 64  # Copies of the environment, played side by side.
    num_steps: int = 16  # Steps of each copy between updates. More give steadier updates.
    learning_rate: float = 3e-3  # Adam's step size at first. It falls to 0, so the policy settles.
    gamma: float = 0.98  # The discount, below 1: look about 1 / (1 - gamma) steps ahead.
    gae_lambda: float = 0.95  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    update_epochs: int = 5  # Passes over each batch. More learn more from it, and drift more.
    num_minibatches: int = 4  # Gradient steps in each pass.
    clip_coef: float = 0.2  # eps: how far from 1 the ratio may go and still gain.


def train(args: Args) -> tuple[list[int], list[float]]:
    """Gives two lists to plot: the steps taken by each episode's end, and its return."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    envs = make_envs(args)
    agent = Agent(envs)
    optimiser = torch.optim.Adam(agent.parameters())
    obs, _ = envs.reset(seed=args.seed * args.num_envs)  # Copy i gets this seed plus i.
    memory = torch.zeros(args.num_envs, agent.gru.hidden_size)  # (N, H)
    steps, returns = [], []

    batch_size = args.num_envs * args.num_steps
    for step in range(0, int(args.total_timesteps), batch_size):
        optimiser.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.total_timesteps)
        # 1. Play for a while.
        rollout, obs, memory, new_returns = collect(agent, envs, obs, memory, args.num_steps)
        # 2. Judge each action: was it better or worse than usual?
        batch = estimate(agent, rollout, args)
        # 3. Make the better actions likelier, and teach the critic what really followed.
        update(agent, optimiser, batch, args)

        steps += [step + batch_size] * len(new_returns)
        returns += new_returns
        if new_returns:
            print(f"step {steps[-1]:>7}   mean return {np.mean(returns[-100:]):.1f}")
    envs.close()
    return steps, returns


def make_envs(args: Args) -> gym.vector.VectorEnv:
    """N copies of the environment that step together. Each restarts as soon as its episode ends."""
    envs = gym.make_vec(
        args.env_id,
        args.num_envs,
        vectorization_mode="sync",
        vector_kwargs={"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP},
        wrappers=[gym.wrappers.FlattenObservation],  # Any observation becomes D numbers.
    )
    if not isinstance(envs.single_action_space, gym.spaces.Discrete):
        raise SystemExit("This lesson needs one discrete action. Lesson 4 takes continuous ones.")
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)  # Adds up each episode's rewards.
    # The critic learns best if its targets are about 1 in size, whatever the task's units. Many
    # libraries then clip, which makes all the prizes at the end of a long episode look alike.
    scaled = gym.wrappers.vector.NormalizeReward(envs, args.gamma)
    scaled.return_rms.count = 1  # Or the first rewards, all alike, are divided by almost 0.
    return scaled


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__()
        inputs = gym.spaces.flatdim(envs.single_observation_space)
        outputs = gym.spaces.flatdim(envs.single_action_space)
        self.gru = nn.GRUCell(inputs, 64)  # (observation, memory) -> new memory
        self.actor = mlp(self.gru.hidden_size, outputs)
        self.critic = mlp(self.gru.hidden_size, 1)

    def recall(self, obs: Tensor, ended: Tensor, memory: Tensor) -> Tensor:
        """The memory (T, N, H) after each of T observations, from a first memory (N, H)."""
        memories = []
        for t in range(len(obs)):
            memory = self.gru(obs[t], memory)
            memories.append(memory)
            memory = forget(memory, ended[t])
        return torch.stack(memories)

    def policy(self, memory: Tensor) -> Categorical:
        """pi(a|s): how likely the agent is to take each action, given memories (..., H)."""
        return Categorical(logits=self.actor(memory))

    def value(self, memory: Tensor) -> Tensor:
        """V(s): the discounted return that the critic expects from memories (..., H)."""
        return self.critic(memory).squeeze(-1)


def forget(memory: Tensor, ended: Tensor) -> Tensor:
    """Wipe the memory (N, H) wherever an episode ended (N,): the next has nothing to do with it."""
    return memory * ~ended[:, None]


class Rollout(NamedTuple):
    """What happened in T steps of N environments."""

    memory: Tensor  # (T, N, H): what the agent remembered, before it looked.
    obs: Tensor  # (T, N, D): what the agent saw...
    action: Tensor  # (T, N): ...what it did...
    reward: Tensor  # (T, N): ...and what it got for that.
    next_obs: Tensor  # (T, N, D): where the action led.
    terminated: Tensor  # (T, N): the task itself ended, so nothing more can be earned.
    ended: Tensor  # (T, N): the episode ended, by terminating or at a time limit.


@torch.no_grad()
def collect(
    agent: Agent, envs: gym.vector.VectorEnv, obs: np.ndarray, memory: Tensor, num_steps: int
) -> tuple[Rollout, np.ndarray, Tensor, list[float]]:
    """Play on from `obs`. Gives the rollout, where it stopped, and finished episodes' returns."""
    rows, returns = [], []
    for _ in range(num_steps):
        new_memory = agent.gru(as_tensor(obs), memory)
        action = agent.policy(new_memory).sample().numpy()
        new_obs, reward, terminated, truncated, info = envs.step(action)
        ended = terminated | truncated  # Truncated means stopped by a time limit.
        next_obs = new_obs.copy()
        if ended.any():
            # A copy that ended has restarted, so its new_obs is not where the action led.
            next_obs[ended] = np.stack(info["final_obs"][ended])
            returns += info["episode"]["r"][ended].tolist()
        rows.append((memory.numpy(), obs, action, reward, next_obs, terminated, ended))
        obs = new_obs
        memory = forget(new_memory, as_tensor(ended))
    columns = [as_tensor(np.stack(column)) for column in zip(*rows, strict=True)]
    return Rollout(*columns), obs, memory, returns


def as_tensor(array: np.ndarray) -> Tensor:
    """Numbers become float32, as the networks need. True and False stay as they are."""
    return torch.as_tensor(array, dtype=torch.bool if array.dtype == bool else torch.float32)


class Batch(NamedTuple):
    """N sequences of T samples to learn from. They stay in order, to rebuild the memory from."""

    memory: Tensor  # (T, N, H): only the first is used, as the rest are rebuilt from it.
    ended: Tensor  # (T, N)
    obs: Tensor  # (T, N, D)
    action: Tensor  # (T, N)
    old_log_prob: Tensor  # (T, N): ln pi_old(a|s), from the policy as it was when it played.
    adv: Tensor  # (T, N): the advantage, or how much better than usual the action turned out.
    target: Tensor  # (T, N): the discounted return that the critic should have expected.


@torch.no_grad()
def estimate(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Give each action its advantage."""
    memory, obs, action, reward, next_obs, terminated, ended = rollout
    now = agent.recall(obs, ended, memory[0])  # (T, N, H)
    # V(s') needs the memory after next_obs. Nothing is wiped: it is in the same episode as obs.
    after = agent.gru(next_obs.flatten(0, 1), now.flatten(0, 1)).view_as(now)
    value, next_value = agent.value(now), agent.value(after)  # (T, N)
    adv = gae(reward, value, next_value, terminated, ended, args.gamma, args.gae_lambda)
    target = value + adv  # What the critic expected, put right by the surprises.
    adv = standardise(adv)
    old_log_prob = agent.policy(now).log_prob(action)
    return Batch(memory, ended, obs, action, old_log_prob, adv, target)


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


def compute_loss(agent: Agent, batch: Batch, args: Args) -> Tensor:
    """Optimisers minimise, so the loss is minus the objective J, plus the critic's error."""
    # Play the sequences through the GRU again, so that the gradient teaches it what to remember.
    now = agent.recall(batch.obs, batch.ended, batch.memory[0])
    log_prob = agent.policy(now).log_prob(batch.action)  # (T, N)
    ratio = (log_prob - batch.old_log_prob).exp()
    objective = clipped_objective(ratio, batch.adv, args.clip_coef)
    value_loss = 0.5 * (agent.value(now) - batch.target).square().mean()
    return -objective.mean() + value_loss


def clipped_objective(ratio: Tensor, adv: Tensor, eps: float) -> Tensor:
    """J = min(r * adv, clip(r, 1 - eps, 1 + eps) * adv), for each sample.

    The minimum is pessimistic: a big move for the better earns nothing more, while a big move for
    the worse costs in full.
    """
    return torch.minimum(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)


def update(agent: Agent, optimiser: torch.optim.Optimizer, batch: Batch, args: Args) -> None:
    """Many gradient steps. Each epoch visits every sample once, in a new order."""
    for _ in range(args.update_epochs):
        for sequences in torch.randperm(args.num_envs).tensor_split(args.num_minibatches):
            minibatch = Batch(*(x[:, sequences] for x in batch))
            optimiser.zero_grad()
            compute_loss(agent, minibatch, args).backward()
            optimiser.step()


if __name__ == "__main__":
    steps, returns = train(tyro.cli(Args))
    print(f"Mean return of the last 100 episodes: {np.mean(returns[-100:]):.1f}")

# Things to try:
# 1. Run with --num-steps 1 --num-envs 1024. The memory still carries over, but the gradient reaches
#    no earlier step. Is that enough to learn what to remember?
# 2. Make `forget` return the memory as it is. What does the agent believe as an episode starts?
