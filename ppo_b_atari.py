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

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor, nn
from torch.distributions import Categorical, kl_divergence

CORES = torch.get_num_threads()

# Kinds of number, each with the least and the most that a setting of its kind may be.
Count = Annotated[int, 1, 10**9]
Steps = Annotated[int | float, 1, 1e15]
Fraction = Annotated[float, 0, 1]
Weight = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-30, 1e30]


@dataclass(frozen=True, kw_only=True)
class Args:
    # The run.
    env_id: str = "ALE/Pong-v5"  # The game. PongNoFrameskip-v4 means just the same here.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # For ale_py.AtariVectorEnv.
    sticky_actions: Fraction = 0.0  # Chance that a frame repeats the last action. Often 0.25.
    seed: Annotated[int, 0, 2**64] = 1  # The same seed and settings give the same run.
    total_timesteps: Steps = 10_000_000  # Steps of four frames, rounded down to whole rollouts.
    run_dir: str | Path | None = None  # Where the run is saved. Default: a new folder under runs/.
    device: str = "auto"  # cpu, cuda, cuda:1... auto is the GPU if there is one.
    threads: Annotated[int, 1, 4096] = CORES  # For torch and the emulators. Default: every core.
    compile: bool = True  # Compile the update: a wait at the first launch, then much faster.
    # Arithmetic of the hidden layers. auto is bfloat16 on CPUs built for it, where it is faster.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    # The paper's settings, at its values. It has none of the additions below, and no bfloat16.
    num_envs: Count = 16  # Games played side by side. More give a more varied rollout.
    num_steps: Count = 128  # Steps of each game in a rollout. More give steadier updates.
    update_epochs: Count = 3  # Passes over each rollout. More learn more from it, and drift more.
    num_minibatches: Count = 8  # Gradient steps in each pass.
    learning_rate: Positive = 2.5e-4  # Adam's step size.
    anneal_lr: bool = True  # Lower to zero the step size, and the clip or the entropy bonus.
    gamma: Fraction = 0.99  # Discount: the agent looks about 1 / (1 - gamma) steps ahead.
    gae_lambda: Fraction = 0.95  # 0 trusts the critic (biased), 1 trusts the rewards (noisy).
    # What keeps the policy near the old one: the paper's equation 15, its 14, or PPO's clip.
    objective: Literal["barrier", "kl-barrier", "clip"] = "barrier"
    barrier_mu: Weight = 1.0  # The barrier's strength. 0 takes it away.
    barrier_delta: Positive = 0.5  # How far from the old policy the wall stands.
    clip_coef: Positive = 0.1  # For clip: how far from 1 the ratio may go and still gain.
    ent_coef: Weight = 0.01  # Bonus for a random policy. More keeps exploring for longer.
    vf_coef: Weight = 1.0  # Weight of the critic's loss. Ours has a 0.5, so the paper's 1 is 2.

    # Additions that many implementations make.
    max_grad_norm: Positive = 0.5  # Longer gradients are shortened to this.
    norm_adv: bool = True  # Give each rollout's advantages mean 0 and spread 1.
    clip_vloss: bool = False  # Keep the critic near its old values too.
    vf_clip_coef: Positive = 0.2  # With --clip-vloss: how far a value may move and still gain.

    # Our addition.
    motion_gain: Weight = 0.0  # Amplify what moves on the screen. Try 20 for a short run.

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return int(self.total_timesteps) // self.batch_size

    @classmethod
    def paper(cls, env_id: str = env_id, **changes: Any) -> "Args":
        """What --paper gives: its Table 4, no additions, and a vf_coef that undoes our 0.5."""
        own: dict[str, Any] = {"vf_coef": 2, "norm_adv": False, "max_grad_norm": 1e30}
        own["precision"] = "float32"
        return cls(env_id=env_id, **own | changes)


def learn(
    agent: "Agent", envs: VectorEnv, args: Args, training: "Training | None" = None
) -> Iterator["Progress"]:
    """Train the agent in place, and yield the progress after each rollout."""
    prepare(agent, args)
    training = training or Training(agent, args)  # A run that resumes brings its own.
    # The games are seeded by the steps so far, so that a second call meets new ones.
    simulator = Simulator(envs, args, training.steps or agent.experience)
    fast_update = compiled(update) if args.compile else update

    for iteration in range(training.steps // args.batch_size, args.num_iterations):
        require(trainable(agent) == training.weights, "the weights have changed. Call learn anew.")
        # The paper's schedule, from 1 down to 0. As a tensor it changes without a recompile.
        left = 1 - iteration / args.num_iterations if args.anneal_lr else 1.0
        alpha, lr = torch.tensor(left, device=agent.device), args.learning_rate * left
        training.adam.lr.fill_(lr)

        # 1. Play for a while.
        agent.eval()  # If you add dropout, it is on only in the update.
        rollout = collect(agent, simulator, args.num_steps)
        agent.experience += args.batch_size

        # 2. Judge each action.
        batch = estimate(rollout, args)

        # 3. Make the better ones likelier, with every sample used once in each epoch.
        agent.train()
        for _ in range(args.update_epochs):
            order, reports = torch.randperm(args.batch_size, device=agent.device), []
            for rows in order.tensor_split(args.num_minibatches):
                report = fast_update(agent, training.adam, batch, rows, alpha, args)
                reports.append(deepcopy(report))  # A CUDA graph reuses the memory of its results.
        agent.eval()

        # 4. Report the last epoch, and the true scores of whole games.
        losses = {name: torch.hstack([x[name] for x in reports]) for name in reports[0]}
        losses["slack_min"] = losses["slack_mean"].min()
        unexplained = (batch.target - batch.old_value).var(correction=0)
        losses["explained_variance"] = 1 - unexplained / (batch.target.var(correction=0) + 1e-8)
        check_finite(agent)
        training.steps += args.batch_size
        score, game_over = rollout.score.cpu(), rollout.game_over.cpu()
        yield simulator.report(training.steps, losses, lr, score, game_over)


class Training:
    """What `learn` carries from one rollout to the next, beside the agent. Checkpoints hold it."""

    def __init__(self, agent: "Agent", args: Args) -> None:
        self.steps, self.weights = 0, trainable(agent)
        self.adam = Adam(agent)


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
def collect(agent: "Agent", simulator: "Simulator", num_steps: int) -> Rollout:
    """Play on from where the last rollout stopped. `simulator.info` holds the last step's info."""
    obs = agent.see(simulator.obs)
    frames, steps = obs.new_empty(num_steps, *obs.shape), []
    policy, value = agent(obs)
    for t in range(num_steps):
        frames[t], action = obs, draw(policy)
        score, died, game_over, truncated = simulator.step(action.cpu().numpy())
        obs = agent.see(simulator.obs)
        new_policy, new_value = agent(obs)
        next_value = new_value.clone()
        if truncated.any():  # There, obs is the next game's, and the true last frames are in info.
            _, next_value[truncated] = agent(agent.see(simulator.info["final_obs"][truncated]))
        outcome = (torch.as_tensor(x, device=agent.device) for x in (score, died, game_over))
        steps.append((action, policy.logits, value, next_value, *outcome))
        policy, value = new_policy, new_value
    return Rollout(frames, *map(torch.stack, zip(*steps, strict=True)))


def draw(policy: Categorical) -> Tensor:
    """As policy.sample(), but quicker: the largest logit, after adding the noise -ln(-ln u)."""
    uniform = torch.rand_like(policy.logits).clamp(min=1e-10)
    return (policy.logits - torch.log(-torch.log(uniform))).argmax(-1)


# ---- 2. Estimate the advantages ------------------------------------------------------------------


class Batch(NamedTuple):
    """Samples to learn from."""

    obs: Tensor  # (B, H, W, C)
    action: Tensor  # (B,)
    old_logits: Tensor  # (B, M): the policy that collected the samples...
    old_log_prob: Tensor  # (B,): ...and how likely it found each action.
    old_value: Tensor  # (B,)
    adv: Tensor  # (B,): the advantage, or how much better than expected the action turned out.
    target: Tensor  # (B,): the return that the critic should have predicted.


def estimate(rollout: Rollout, args: Args) -> Batch:
    """Judge each action of the rollout with the critic."""
    obs, action, logits, value, next_value, score, died, game_over = rollout
    # Rewards of -1, 0 and 1 let one step size suit all games. A lost life counts as an ending, so
    # that the agent feels it at once, although the game plays on.
    reward, ended = score.sign(), died | game_over
    adv = gae(reward, value, next_value, died, ended, args.gamma, args.gae_lambda)
    target = value + adv  # The return: what the critic expected, plus the advantage.
    if args.norm_adv:
        adv = (adv - adv.mean()) / (adv.std(correction=0) + 1e-8)
    log_prob = Categorical(logits=logits, validate_args=False).log_prob(action)
    columns = obs, action, logits, log_prob, value, adv, target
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
    adam.step(adam.gradient(loss), args.max_grad_norm)
    return {name: x.detach() for name, x in numbers.items()}


def compute_loss(
    agent: "Agent", batch: Batch, alpha: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """loss = -J + vf_coef * value loss - ent_coef * entropy. It also returns numbers to log.

    alpha falls from 1 to 0 over the run. As in the paper, it shrinks the clip, or else the bonus.
    """
    policy, value = agent(batch.obs)
    old = Categorical(logits=batch.old_logits, validate_args=False)
    log_prob = policy.log_prob(batch.action)  # (B,)
    ratio = probability_ratio(log_prob, batch.old_log_prob)
    # How far the policy has moved, which the barrier bounds. With the clip, it is only logged.
    if args.objective == "kl-barrier":  # Equation 14: KL(pi || pi_old), the reverse of PPO's order.
        moved = kl_divergence(policy, old)
    else:  # Equation 15.
        moved = root_distance(log_prob, batch.old_log_prob)
    entropy, eps = policy.entropy().mean(), alpha * args.clip_coef
    if args.objective == "clip":
        objective = clipped_objective(ratio, batch.adv, eps)
        bonus = args.ent_coef * entropy
    else:
        objective = barrier_objective(ratio, batch.adv, moved, args.barrier_mu, args.barrier_delta)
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
        "kl": kl_divergence(old, policy),
        "approx_kl": ratio - 1 - (log_prob - batch.old_log_prob),
        "clipfrac": (ratio - 1).abs() > eps,
        "slack_mean": args.barrier_delta - moved,  # The room that is left before the wall.
        "outside_barrier": moved >= args.barrier_delta,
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
    slack, edge = delta - distance, delta / 100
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


def clipped_squared_error(value: Tensor, old_value: Tensor, target: Tensor, c: float) -> Tensor:
    """loss = 0.5 * mean(max((R - V)^2, (R - V_c)^2)), where V_c = V_old + clip(V - V_old, -c, c)"""
    clipped = old_value + (value - old_value).clamp(-c, c)
    return 0.5 * torch.maximum((target - value).square(), (target - clipped).square()).mean()


# ---- The agent -----------------------------------------------------------------------------------


class Agent(nn.Module):
    """The Nature CNN (Mnih et al., 2015), with one head for the policy and one for the value."""

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__()
        self.args, self.space = args, env.observation_space  # Of frames (C, H, W).
        self.experience = 0  # Steps that it has learned from in this process.
        self.trunk = nn.Sequential(
            nn.Conv2d(self.space.shape[0], 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        features = self.trunk(torch.zeros(1, *self.space.shape)).numel()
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

    def forward(self, frames: Tensor) -> tuple[Categorical, Tensor]:
        """The policy and the value at uint8 frames (B, H, W, C)."""
        # Torch indexes channels first, but convolves fastest when they lie last in memory.
        x = frames.permute(0, 3, 1, 2) / 255  # (B, C, H, W)
        if self.args.motion_gain:  # A ball is 2 pixels of 7000, but differs from the stack's mean.
            x = x + self.args.motion_gain * (x - x.mean(1, keepdim=True))
        short = in_bfloat16(self.args.precision, x)
        with torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, enabled=short):
            hidden = self.trunk(x).float()  # (B, 512)
        policy = Categorical(logits=self.actor(hidden), validate_args=False)
        return policy, self.critic(hidden).squeeze(-1)

    def see(self, obs: np.ndarray) -> Tensor:
        """From the emulator's frames (N, C, H, W) to the network's (N, H, W, C), still uint8."""
        return torch.as_tensor(np.stack(list(obs.swapaxes(0, 1)), -1), device=self.device)

    @torch.no_grad()
    def act(self, obs: Any, info: dict[str, Any] | None = None, sample: bool = False) -> int:
        """From one stack of frames to an action for env.step: the likeliest, unless `sample`."""
        self.eval()
        policy, _ = self(self.see(checked_frames(self.space, obs)[None]))
        return int(draw(policy) if sample else policy.logits.argmax())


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


class Adam(nn.Module):
    """Adam (Kingma and Ba, 2015), written out because torch.optim's would split the compiled graph.

    weights -= lr * m / (sqrt(v) + eps), where m and v are debiased running means of g and g^2
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.weights = [x for x in agent.parameters() if x.requires_grad]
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


class Simulator:
    """Steps the games. `obs` (N, C, H, W) holds what to act on next."""

    def __init__(self, envs: VectorEnv, args: Args, steps: int) -> None:
        self.envs, n = envs, envs.num_envs
        ours = n == args.num_envs and hasattr(envs.unwrapped, "from_make_games")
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
        means = {name: x.float().mean().item() for name, x in losses.items()}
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
    require(args.env_kwargs.get("grayscale", True), "leave grayscale out of --env-kwargs.")
    # Below these, the emulator crashes or stands still, or the picture is too small for the CNN.
    floors = {"frameskip": 1, "stack_num": 1, "img_height": 36, "img_width": 36}
    for key, least in (floors | {"max_num_frames_per_episode": 1}).items():
        x = args.env_kwargs.get(key, least)
        require(isinstance(x, int) and x >= least, f"--env-kwargs {key} must be {least} or more.")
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
    games.from_make_games = True  # With other options, `learn` would go wrong in silence.
    return games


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
AGENT_SETTINGS = {"motion_gain"}


def prepare(agent: Agent, args: Args) -> None:
    """Refuse what `learn` cannot work with, and point out what the user will not have meant."""
    check_settings(args)
    for name in AGENT_SETTINGS | {"precision"}:
        kept = getattr(args, name) in (getattr(agent.args, name), getattr(Args, name))
        require(kept, f"the agent was built with another {name}. Give the same, or leave it out.")
    torch.set_num_threads(args.threads)
    idle = {  # Settings that others can switch off, and whether they have.
        "barrier_mu": args.objective == "clip",
        "barrier_delta": args.objective == "clip",
        "clip_coef": args.objective != "clip",
        "vf_clip_coef": not args.clip_vloss,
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
    require(args.batch_size <= 1e6, f"{rollout} is over the limit of a million.")
    require(args.num_minibatches <= args.batch_size, f"--num-minibatches must fit {rollout}.")


def check_finite(*modules: nn.Module) -> None:
    finite = all(x.isfinite().all() for m in modules for x in (*m.parameters(), *m.buffers()))
    require(finite, "the loss became NaN or infinite. Try a lower --learning-rate.")


# ---- Plumbing: run folders, checkpoints, evaluation and the command line -------------------------
# Nothing above needs any of this, so its imports stand here.
# ruff: noqa: E402

import ast
import hashlib
import io
import json
import os
import random
import re
import shlex
import sys
import time
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain

import filelock
import tyro
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT, FORMAT = "ppo_b_atari", 3  # A checkpoint says who wrote it, and in which layout.
FILE = Path(globals().get("__file__", os.devnull))  # A notebook has no file.
TEXT = FILE.read_text("utf-8").encode()
SOURCE = hashlib.sha256(TEXT).hexdigest()[:12]  # Reports tell edited copies apart by this.
# Settings that an older checkpoint may lack, with the values that give the behaviour that it had.
OLDER_SETTINGS: dict[str, Any] = {"motion_gain": 0.0}
FREE_SETTINGS = {"run_dir", "total_timesteps", "device", "threads", "compile"}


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
    envs = make_games(args, args.num_envs)
    with closing(envs), Run(args, checkpoint, agent, training) as run:
        for progress in learn(agent, envs, args, training):
            run.log(progress)
        return agent, run.save()


def seed_everything(seed: int) -> None:
    """Torch's generator is for the agent. The other two are for environments that rely on them."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def make_agent(args: Args, checkpoint: dict[str, Any]) -> Agent:
    """A new agent, or the checkpoint's, which must act as it did when it was saved."""
    with closing(make_env(args)) as env:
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
    observations, then = checkpoint["probes"]
    with suppress(ValueError, RuntimeError):  # Failing at them is acting otherwise too.
        same = probe(agent, observations) == then
        return int(same.all(1).sum()) >= len(then) - 1  # Another CPU's rounding may tip one choice.
    return False


def probe(agent: Agent, observations: list[Any]) -> Tensor:
    """The agent's actions at some raw observations, by which to tell later that it is the same."""
    actions = [agent.act(obs) for obs in observations]
    return torch.tensor(np.array(actions, float)).view(len(actions), -1)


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
            "sources": self.sources,
            "ending": self.ending,
        }
        with suppress(OverflowError, RunError):  # Some spaces have bounds too wide to draw from.
            space, arrays = deepcopy(self.agent.space), (np.ndarray, np.number)
            drawn = tree_map_only(arrays, torch.tensor, [space.sample() for _ in range(16)])
            checkpoint["probes"] = drawn, probe(self.agent, drawn)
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
    """Play one game. It yields 0 after the reset, and the score of each step after that step."""
    (obs, info), terminated, truncated = env.reset(seed=seed), False, False
    yield 0.0
    while not (terminated or truncated):
        obs, score, terminated, truncated, info = env.step(agent.act(obs, info, sample))
        yield score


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
    return Image.fromarray(env.render())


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
    _, result = resume(command.resume, **changes) if command.resume else train(args)
    print(f"{result['steps']} steps in {result['seconds']:.0f} s, {result['sps']:.0f} steps/s.")
    if (score := result["reward_last_tenth"]) is not None:
        print(f"Mean return in the run's last tenth: {score:.6g}")
    launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    video = str(Path(result["run_dir"], f"step-{result['steps']}.gif"))
    words = [*launcher, "--evaluate", result["run_dir"]]
    print("Watch it:", shlex.join([*words, "--video", video]))


def main() -> None:
    sys.path.append(os.getcwd())  # So that an installed command finds my_module:MyEnv-v0 too.
    try:
        run_command(tyro.cli(Command))
    except (RunError, gym.error.Error, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. To go on with a run, give its folder to --resume.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
