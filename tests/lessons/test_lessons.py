"""The lessons differ by their ideas alone, agree with the scripts, and learn."""

import ast
import re
import runpy
import shlex
import shutil
import sys
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
import tyro
from torch.distributions import kl_divergence
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import dice_ppo
import ppo_b_mujoco
import ppo_continuous
import ppo_discrete
from benchmarks.studies import lessons as benchmark
from helpers import ROOT, load_lesson, near, t

DISCRETE = ["1_reinforce", "2_actor_critic", "3_ppo", "trpo", "recurrent_ppo"]
CONTINUOUS = ["4_gaussian_ppo", "5_ppo_b", "6_dice", "tnb"]
LESSONS = {name: load_lesson(name) for name in DISCRETE + CONTINUOUS}
reinforce, actor_critic, ppo, trpo, recurrent, gaussian, ppo_b, dice, tnb = LESSONS.values()
COMPLETE = {"7_complete_ppo", "8_atari"}  # They have a file of their own.
LANGUAGE = "language_ppo"  # So has this, which has no Gymnasium task and so no row in the table.
every_lesson = pytest.mark.parametrize("name", LESSONS)


class Line(gym.Env):
    """Walk to 0 on a line. A step pays for where it starts, so an action pays off only later."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, actions, last_step=None):
        self.action_space, self.last_step = actions, last_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.choice([-1.0, 1.0]), 0
        return np.float32([self.x]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -abs(self.x)
        self.x += (np.mean(action) - 1) / 2  # Both kinds of action run from 0 to 2.
        self.steps += 1
        return np.float32([self.x]), reward, self.steps == self.last_step, False, {}


class Cue(Line):
    """The same line, but only an episode's first observation shows which side of 0 it is on."""

    def step(self, action):
        _, *rest = super().step(action)
        return np.float32([0]), *rest


for kind, actions in ("Discrete", gym.spaces.Discrete(3)), ("Box", gym.spaces.Box(0, 2, (2,))):
    gym.register(f"Lesson{kind}Limit-v0", Line, max_episode_steps=5, kwargs={"actions": actions})
    gym.register(f"Lesson{kind}End-v0", Line, kwargs={"actions": actions, "last_step": 5})
gym.register("LessonCue-v0", Cue, kwargs={"actions": gym.spaces.Discrete(3), "last_step": 5})


def line(name, ending="Limit"):
    return f"Lesson{'Discrete' if name in DISCRETE else 'Box'}{ending}-v0"


def path_of(name):
    return ROOT / "lessons" / f"{name}.py"


def run_copy(name, flags, monkeypatch):
    """Run a copy of a lesson as a program, but in this process."""
    monkeypatch.setattr(sys, "argv", ["lesson.py", *flags.split()])
    runpy.run_path(shutil.copy(path_of(name), "lesson.py"), run_name="__main__")


def play(name, ending="Limit", **settings):
    """A fresh agent (for DiCE, a team of three), 12 steps of its play, and its settings."""
    lesson = LESSONS[name]
    args = lesson.Args(env_id=line(name, ending), num_envs=6, num_steps=12, **settings)
    envs = lesson.make_envs(args)
    agent = [lesson.Agent(envs) for _ in range(3)] if lesson is dice else lesson.Agent(envs)
    memory = [torch.zeros(6, agent.gru.hidden_size)] if lesson is recurrent else []
    rollout, *_ = lesson.collect(agent, envs, envs.reset(seed=0)[0], *memory, args.num_steps)
    return agent, rollout, args


def play_both_endings(name, **settings):
    """The same, but with every other environment's episodes marked as terminated."""
    agent, rollout, args = play(name, **settings)
    terminated = rollout.ended & (torch.arange(args.num_envs) % 2 == 0)
    return agent, rollout._replace(terminated=terminated), args


@torch.no_grad()
def shake(module, size=0.1):
    for weight in module.parameters():
        weight += size * torch.randn_like(weight)


def gradient(loss, weights):
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights, retain_graph=True)])


def applied_gradient(lesson, agent, weights, *arguments):
    """What the lesson's own update hands to its optimiser: SGD at rate 1 moves by just that."""
    before = parameters_to_vector(weights).detach()
    lesson.update(agent, torch.optim.SGD(agent.parameters(), lr=1), *arguments)
    return before - parameters_to_vector(weights).detach()


def same(a, b):
    assert_close(a, b, atol=1e-5, rtol=1e-4)


ONE_STEP = {"update_epochs": 1, "num_minibatches": 1}


# ---- One idea a file -----------------------------------------------------------------------------

# For each lesson: the one it builds on, and the functions and classes that it changes. All others
# that both have must be identical, so an edit to one fails here until it is made in every lesson.
CHANGES = {
    ("1_reinforce", "2_actor_critic"): "Args train make_envs Agent Rollout collect Batch estimate",
    ("2_actor_critic", "3_ppo"): "Args train Batch estimate compute_loss update",
    ("3_ppo", "4_gaussian_ppo"): "Args make_envs Agent Rollout Batch",
    ("4_gaussian_ppo", "5_ppo_b"): "Args compute_loss",
    ("4_gaussian_ppo", "6_dice"): "Args train collect Batch estimate update",
    ("4_gaussian_ppo", "7_complete_ppo"): (
        "Args train make_envs Agent estimate compute_loss update __main__"
    ),
    ("3_ppo", "8_atari"): (
        "Args train make_envs Agent Rollout collect Batch estimate compute_loss update __main__"
    ),
    ("2_actor_critic", "trpo"): "Args train update",
    ("4_gaussian_ppo", "tnb"): "Args train Agent Batch estimate update",
    ("3_ppo", "recurrent_ppo"): (
        "Args train Agent Rollout collect Batch estimate compute_loss update"
    ),
    ("3_ppo", LANGUAGE): "Args train Batch estimate compute_loss __main__",
}


def definitions(name):
    source = path_of(name).read_text()
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(x.lineno for x in [node, *node.decorator_list])
            found[node.name] = lines[first - 1 : node.end_lineno]
        elif isinstance(node, ast.If):
            found["__main__"] = lines[node.lineno - 1 : node.end_lineno]
    return found


@pytest.mark.parametrize(("parent", "child"), CHANGES)
def test_shared_definitions_are_identical(parent, child):
    before, after = definitions(parent), definitions(child)
    changed = {name for name in before.keys() & after.keys() if before[name] != after[name]}
    assert changed == set(CHANGES[parent, child].split())


@every_lesson
def test_a_budget_may_be_typed_as_the_manual_does_and_the_wrong_actions_get_a_line(name):
    lesson, sizes = LESSONS[name], ["--total-timesteps", "1e2", "--num-steps", "8"]
    assert lesson.train(tyro.cli(lesson.Args, args=["--env-id", line(name), *sizes]))[1]
    with pytest.raises(SystemExit, match="This lesson needs"):
        lesson.train(lesson.Args("Pendulum-v1" if name in DISCRETE else "CartPole-v1"))


@pytest.mark.parametrize("name", [*LESSONS][1:])
def test_the_first_rewards_are_not_blown_up(name):
    assert 1 < play(name)[1].reward.abs().max() < 5


@pytest.mark.parametrize("helper", ["flat_gradient", "set_gradient", "unit"])
def test_dice_and_tnb_share_their_helpers(helper):
    assert definitions("6_dice")[helper] == definitions("tnb")[helper]


def test_no_lesson_is_left_out():
    files = {path.stem for path in (ROOT / "lessons").glob("*.py")}
    assert files == {*LESSONS, *COMPLETE, LANGUAGE}
    assert files == {"1_reinforce"} | {child for _, child in CHANGES}
    assert files == {job.variant for job in benchmark.LESSONS.jobs} | {LANGUAGE}


# ---- The same algorithms as the scripts ----------------------------------------------------------


def weights_of(agent):
    log_std = [agent.log_std] if hasattr(agent, "log_std") else []
    return [*agent.actor.parameters(), *log_std, *agent.critic.parameters()]


@torch.no_grad()
def copy_weights(source, destination):
    for ours, theirs in zip(weights_of(source), weights_of(destination), strict=True):
        theirs.copy_(ours)


def script_args(script, args, *names, **settings):
    """The lesson's settings. Its loss has no entropy bonus and no weight on the critic."""
    settings |= {name: getattr(args, name) for name in ("gamma", "gae_lambda", *names)}
    plain = {"vf_coef": 1.0, "ent_coef": 0.0, "clip_vloss": False, "norm_obs": False}
    plain |= {"norm_critic": False} | ({} if script is ppo_discrete else {"bound_coef": 0.0})
    return script.Args(hidden_size=64, activation="tanh", **plain, **settings)


@pytest.mark.parametrize(
    ("name", "script", "objective", "flags"),
    [
        ("3_ppo", ppo_discrete, "clip", ["clip_coef"]),
        ("4_gaussian_ppo", ppo_continuous, "clip", ["clip_coef"]),
        ("5_ppo_b", ppo_b_mujoco, "barrier", ["barrier_mu", "barrier_delta"]),
    ],
)
def test_advantages_loss_and_gradient_are_the_scripts(name, script, objective, flags):
    lesson = LESSONS[name]
    agent, rollout, args = play_both_endings(name, **ONE_STEP)
    their_args = script_args(script, args, *flags, objective=objective, norm_adv=True)
    theirs = script.Agent(gym.make(args.env_id), their_args)
    copy_weights(agent, theirs)

    columns, old = rollout._asdict() | {"real": torch.ones_like(rollout.ended)}, ()
    if script is ppo_discrete:  # Its actions have parts, and some choices may be illegal.
        illegal = torch.zeros(*rollout.action.shape, 1, 3, dtype=torch.bool)
        columns |= {"illegal": illegal, "action": rollout.action.long()[..., None]}
        log_prob = theirs.policy(rollout.obs, illegal).log_prob(columns["action"])
        old = log_prob, theirs.value(rollout.obs)
    if script is ppo_b_mujoco:
        old = theirs.policy(rollout.obs).log_prob(rollout.action), theirs.value(rollout.obs)
    their_batch = script.estimate(theirs, script.Rollout(**columns), *old, their_args)
    batch = lesson.estimate(agent, rollout, args)
    for field in "adv", "target", "old_log_prob":
        same(getattr(batch, field), getattr(their_batch, field))

    shake(agent)  # Away from r = 1, where no clip or barrier acts.
    copy_weights(agent, theirs)
    log_prob = agent.policy(batch.obs).log_prob(batch.action)
    ratio = (log_prob - batch.old_log_prob).exp()
    assert ratio.min() < 0.8 and ratio.max() > 1.2
    if lesson is ppo_b:
        outside = ppo_b.root_distance(log_prob, batch.old_log_prob) > args.barrier_delta
        assert outside.any() and not outside.all()
    their_loss, _ = script.compute_loss(theirs, None, their_batch, their_args)
    same(lesson.compute_loss(agent, batch, args), their_loss)
    ours = applied_gradient(lesson, agent, weights_of(agent), batch, args)
    expected = gradient(their_loss, weights_of(theirs))
    same(ours / expected.norm(), expected / expected.norm())


@torch.no_grad()
def copy_networks(networks, team_mlp):
    """The script keeps a layer of all K networks in one tensor, with its matrices transposed."""
    for k, network in enumerate(networks):
        for i, layer in enumerate(network[::2]):
            team_mlp.weights[i][k] = layer.weight.T
            team_mlp.biases[i][k] = layer.bias


@torch.no_grad()
def copy_team(team, theirs):
    copy_networks([agent.actor for agent in team], theirs.actor)
    copy_networks([agent.critic for agent in team], theirs.critic)
    theirs.log_std[:, 0] = torch.stack([agent.log_std for agent in team])


def team_gradient(loss, team_mlp, *more):
    """The script's gradient (K, P), in the order of a lesson's weights."""
    parts = []
    for weight, bias in zip(team_mlp.weights, team_mlp.biases, strict=True):
        of_weight, of_bias = torch.autograd.grad(loss.sum(), [weight, bias], retain_graph=True)
        parts += [of_weight.mT, of_bias]
    parts += [torch.autograd.grad(loss.sum(), x, retain_graph=True)[0] for x in more]
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def test_dice_gives_the_scripts_advantages_losses_and_fused_gradient():
    team, rollout, args = play_both_endings("6_dice", num_agents=3, **ONE_STEP)
    slow_actors = [deepcopy(agent.actor) for agent in team]
    for actor in slow_actors:
        shake(actor)
    flags = "num_agents", "num_envs", "num_steps", "num_minibatches", "clip_coef", "kl_coef"
    paper = {"norm_adv": False, "center_diversity": False, "diversity_value_network": False}
    their_args = script_args(dice_ppo, args, *flags, **paper)
    theirs = dice_ppo.Team(gym.make(args.env_id), their_args)
    copy_team(team, theirs)
    copy_networks(slow_actors, theirs.target_actor)

    illegal = torch.zeros_like(rollout.action, dtype=torch.bool)
    columns = rollout._asdict() | {"illegal": illegal, "real": torch.ones_like(rollout.ended)}
    their_batch = dice_ppo.estimate(theirs, dice_ppo.Rollout(**columns), their_args)
    rollouts = dice.split(rollout, 3)
    batch = dice.share(team, rollouts, args)
    diversities = [
        torch.cat([dice.diversity_return(agent, slow_actors, x, args) for x in rollouts])
        for agent in team
    ]
    # Within an agent's part, the lesson lists samples by step, and the script by environment.
    order = torch.arange(72).view(3, 12, 2).mT.flatten()
    for k in range(3):
        same(diversities[k][order], their_batch.diversity_adv[k])
        for field in "adv", "target", "old_log_prob":
            same(getattr(batch, field)[order], getattr(their_batch, field)[k])

    for agent in team:
        shake(agent)
    copy_team(team, theirs)
    losses = dice_ppo.actor_losses(theirs, their_batch, their_args)
    critic_loss = dice_ppo.critic_loss(theirs, their_batch, their_args)
    fused = dice_ppo.fuse_gradients(
        team_gradient(losses["policy_loss"], theirs.actor, theirs.log_std),
        team_gradient(losses["diversity_loss"], theirs.actor, theirs.log_std),
    )
    expected = torch.cat([fused, team_gradient(critic_loss, theirs.critic)], dim=1)
    value_losses = []
    for k, agent in enumerate(team):
        task, diversity, value_loss = dice.compute_losses(agent, batch, diversities[k], args)
        same(task, losses["policy_loss"][k])
        same(diversity, losses["diversity_loss"][k])
        value_losses.append(value_loss)
        ours = applied_gradient(dice, agent, weights_of(agent), batch, diversities[k], args)
        same(ours, expected[k])
    same(sum(value_losses), critic_loss)


def test_each_of_the_team_plays_its_own_environments():
    team, _, args = play("6_dice")
    with torch.no_grad():
        for k, agent in enumerate(team):
            agent.actor[-1].weight.zero_()
            agent.actor[-1].bias.fill_(k)
            agent.log_std.fill_(-20)
    envs = dice.make_envs(args)
    rollout, *_ = dice.collect(team, envs, envs.reset(seed=0)[0], 2)
    for k, own in enumerate(dice.split(rollout, 3)):
        same(own.action, torch.full((2, 2, 2), float(k)))


def test_the_slow_copies_follow_their_actors_once_an_iteration(monkeypatch):
    moves, delayed_update = [], dice.delayed_update

    def spy(slow, actor, tau):
        before, latest = (parameters_to_vector(x.parameters()) for x in (slow, actor))
        delayed_update(slow, actor, tau)
        moves.append((parameters_to_vector(slow.parameters()) - before, latest - before))

    monkeypatch.setattr(dice, "delayed_update", spy)
    small = {"num_agents": 2, "num_envs": 2, "num_steps": 8, "total_timesteps": 32}
    dice.train(dice.Args(env_id=line("6_dice"), tau=0.25, **small))
    assert len(moves) == 4
    for move, gap in moves:
        assert gap.abs().max() > 1e-3
        same(move, 0.25 * gap)


def test_one_step_of_lesson_3_moves_the_actor_as_lesson_2_does():
    agent, rollout, args = play_both_endings("3_ppo", **ONE_STEP)
    loss = actor_critic.compute_loss(agent, actor_critic.estimate(agent, rollout, args))
    weights = list(agent.actor.parameters())
    expected = gradient(loss, weights)
    batch = ppo.estimate(agent, rollout, args)
    same(applied_gradient(ppo, agent, weights, batch, args), expected)


# ---- Worked values -------------------------------------------------------------------------------

TERMINATED = torch.tensor([False, False, True, False])
ENDED = torch.tensor([False, True, True, False])


def test_discounted_return():
    # The guess is 2.5 / (1 - 0.9) = 25. It follows the time limit and the rollout's last step.
    earned = reinforce.discounted_return(t(1, 2, 3, 4), TERMINATED, ENDED, 0.9)
    assert near(earned, [1 + 0.9 * 24.5, 24.5, 3, 26.5], 1e-4)


def test_lesson_1_measures_against_the_mean():
    _, rollout, args = play("1_reinforce", "End", gamma=0.0)
    same(reinforce.estimate(rollout, args).adv, (rollout.reward - rollout.reward.mean()).flatten())


def test_gae():
    value, next_value = t(0.5, 1, 1.5, 2), t(1, 10, 7, 3)
    adv = actor_critic.gae(t(1, 2, 3, 4), value, next_value, TERMINATED, ENDED, 0.9, 0.8)
    assert near(adv, [8.6, 10, 1.5, 4.7])


def test_lesson_2_fits_its_critic_to_the_targets_and_leaves_the_actor():
    agent, rollout, args = play("2_actor_critic", critic_steps=100)
    batch = actor_critic.estimate(agent, rollout, args)
    batch = batch._replace(target=batch.obs[:, 0].abs())
    optimiser = torch.optim.Adam(agent.parameters(), 0.01)
    actor_critic.update(agent, optimiser, batch)
    before = parameters_to_vector(agent.actor.parameters())
    actor_critic.update_critic(agent, optimiser, batch, args)
    assert (agent.value(batch.obs) - batch.target).square().mean() < batch.target.var() / 10
    assert torch.equal(parameters_to_vector(agent.actor.parameters()), before)


def test_the_barrier_inside_and_past_the_wall():
    distance = ppo_b.root_distance(t(0.64).log(), t(0.25).log())
    assert near(ppo_b.barrier_objective(t(2.56), t(1), distance, 1, 0.5), [1.668402])
    past = t(0.5, 0.7, grad=True)
    assert near(gradient(ppo_b.barrier_objective(1, 1, past, 1, 0.5).sum(), past), [-200, -200])


@pytest.mark.parametrize(
    ("task", "other", "by_tnb", "by_dice"),
    [
        ((5, 0), (6, 8), [6, 3], [4, 2]),
        ((5, 0), (-6, 8), [3.2, 2.4], [1, 2]),
        ((2, 0), (0, 1), [2, 0], [0.75, 0.75]),
        ((5, 0), (0, 0), [5, 0], [5, 0]),
        ((5, 0), (-1, 0), [0, 0], [0, 0]),
    ],
)
def test_the_two_bisectors(task, other, by_tnb, by_dice):
    assert near(tnb.task_novelty_bisector(t(*task), t(*other)), by_tnb)
    assert near(dice.fuse_gradients(t(*task), t(*other)), by_dice)


# ---- TRPO ----------------------------------------------------------------------------------------


def test_the_natural_step():
    assert near(trpo.natural_step(lambda x: t(2, 8) * x, t(2, 4), 0.02), [0.1, 0.05])
    assert near(trpo.natural_step(lambda x: t(2, 8) * x, t(0, 0), 0.02), [0, 0])


def test_conjugate_gradients_solve_in_as_many_steps_as_there_are_unknowns():
    root, g = torch.randn(5, 5, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
    matrix = root @ root.T + torch.eye(5)
    same(matrix @ trpo.conjugate_gradients(lambda x: matrix @ x, g, iterations=5), g)


@pytest.mark.parametrize(
    ("peak", "max_kl", "expected"),
    [(8, 100, 8), (8, 5, 2), (0.75, 100, 1), (-1, 100, 0)],
    ids=["whole step", "over the limit", "past the peak", "no gain"],
)
def test_the_line_search(peak, max_kl, expected):
    x = torch.nn.Parameter(t(0))
    trpo.line_search([x], t(8), lambda: (-((x - peak) ** 2), x**2), max_kl)
    assert near(x, [expected])


def test_trpo_steps_along_the_natural_gradient_up_to_the_limit():
    agent, rollout, args = play("trpo", max_kl=1e-3)
    agent.actor = torch.nn.Linear(1, 3)  # Small enough to write F down.
    batch, weights = trpo.estimate(agent, rollout, args), list(agent.actor.parameters())
    policy, old = agent.policy(batch.obs), deepcopy(agent).policy(batch.obs)
    g = gradient((policy.log_prob(batch.action) * batch.adv).mean(), weights)
    # F is also the mean of pi * (grad ln pi)(grad ln pi)^T, which needs no second derivative.
    scores = torch.stack([gradient(x, weights) for x in policy.logits.flatten()])
    fisher = scores.T @ (policy.probs.flatten()[:, None] * scores) / len(batch.obs)
    fisher = fisher.detach() + args.damping * torch.eye(6)
    x = torch.linalg.solve(fisher, g)

    before = parameters_to_vector(weights)
    trpo.update(agent, batch, args)
    same(parameters_to_vector(weights) - before, x * (2 * args.max_kl / (x @ fisher @ x)).sqrt())
    assert 0 < kl_divergence(old, agent.policy(batch.obs)).mean() <= args.max_kl


# ---- TNB -----------------------------------------------------------------------------------------


def test_novelty_is_the_distance_to_the_nearest_earlier_agent():
    earlier = [play("tnb")[0] for _ in range(2)]
    with torch.no_grad():
        for agent, mean in zip(earlier, [t(0, 0), t(3, 1)], strict=True):
            agent.actor[-1].weight.zero_()
            agent.actor[-1].bias.copy_(mean)
    action = torch.stack([t(0.3, -0.4), t(1, 0.8), t(9, 9)])
    novelty = tnb.novelty_reward(earlier, torch.zeros(3, 1), action)
    assert near(novelty * 2**0.5, [0.5, 0.2, 0])  # A root mean square, over two dimensions.


@pytest.mark.parametrize(("offset", "seeks_novelty"), [(0.39, True), (0.41, False)])
def test_tnb_seeks_novelty_only_while_its_mean_action_is_too_alike(offset, seeks_novelty):
    agent, rollout, args = play("tnb", novelty_threshold=0.4)
    first = deepcopy(agent)
    with torch.no_grad():
        for who, mean in (first, 0), (agent, offset):
            who.actor[-1].weight.zero_()
            who.actor[-1].bias.fill_(mean)
    assert tnb.estimate(agent, [first], rollout, args).novelty_adv.any() == seeks_novelty


def test_the_first_agent_of_tnb_is_plain_ppo():
    agent, rollout, args = play_both_endings("tnb", **ONE_STEP)
    batch, plain = tnb.estimate(agent, [], rollout, args), gaussian.estimate(agent, rollout, args)
    shake(agent)
    expected = gradient(gaussian.compute_loss(agent, plain, args), weights_of(agent))
    same(applied_gradient(tnb, agent, weights_of(agent), batch, args), expected)


def test_a_later_agent_of_tnb_bisects_two_ppo_gradients():
    earlier = [play("tnb")[0]]
    agent, rollout, args = play_both_endings("tnb", novelty_threshold=2, **ONE_STEP)
    batch = tnb.estimate(agent, earlier, rollout, args)
    # Lesson 4, given the novelty reward and the novelty critic, is the reference for that half.
    twin = deepcopy(agent)
    twin.critic = twin.novelty_critic
    novelty = (1 - args.gamma) * tnb.novelty_reward(earlier, rollout.obs, rollout.action).detach()
    losses = [
        gaussian.compute_loss(who, gaussian.estimate(who, played, args), args)
        for who, played in [(agent, rollout), (twin, rollout._replace(reward=novelty))]
    ]
    weights, twin_weights = ([*x.actor.parameters(), x.log_std] for x in (agent, twin))
    expected = [
        tnb.task_novelty_bisector(gradient(losses[0], weights), gradient(losses[1], twin_weights)),
        gradient(losses[0], list(agent.critic.parameters())),
        gradient(losses[1], list(twin.critic.parameters())),
    ]
    weights += [*agent.critic.parameters(), *agent.novelty_critic.parameters()]
    same(applied_gradient(tnb, agent, weights, batch, args), torch.cat(expected))


def test_tnb_shares_the_steps_among_agents_that_each_know_all_before_them(monkeypatch):
    known, novelty_reward = [], tnb.novelty_reward

    def spy(earlier, *rest):
        known.append(len(earlier))
        return novelty_reward(earlier, *rest)

    monkeypatch.setattr(tnb, "novelty_reward", spy)
    small = {"num_agents": 3, "num_envs": 1, "num_steps": 5, "total_timesteps": 28}
    steps, _ = tnb.train(tnb.Args(env_id=line("tnb"), **small, **ONE_STEP))
    assert known == [0] * 4 + [1] * 4 + [2] * 4  # Two batches each, and two calls a batch.
    assert steps == [5, 10, 15, 20, 25, 30]


# ---- Memory --------------------------------------------------------------------------------------


def test_memory_is_wiped_when_an_episode_ends_and_only_then():
    _, rollout, _ = play("recurrent_ppo")
    empty = (rollout.memory == 0).all(dim=(1, 2))
    assert empty.nonzero().flatten().tolist() == [0, 5, 10]


def test_the_update_rebuilds_the_memory_that_played_even_from_mid_episode():
    agent, whole, args = play("recurrent_ppo")
    rollout = recurrent.Rollout(*(x[2:] for x in whole))
    batch = recurrent.estimate(agent, rollout, args)
    played = torch.stack([agent.gru(*x) for x in zip(rollout.obs, rollout.memory, strict=True)])
    same(batch.old_log_prob, agent.policy(played).log_prob(rollout.action))
    # So every ratio starts at 1, the objective is the advantages' mean of 0, and this is left.
    value_loss = 0.5 * (agent.value(played) - batch.target).square().mean()
    same(recurrent.compute_loss(agent, batch, args), value_loss)


def test_the_gradient_reaches_back_to_the_episodes_start_and_no_further():
    agent, rollout, _ = play("recurrent_ppo")
    obs = rollout.obs.requires_grad_()
    agent.recall(obs, rollout.ended, rollout.memory[0])[8].sum().backward()
    assert obs.grad.any(dim=(1, 2)).nonzero().flatten().tolist() == [5, 6, 7, 8]


def test_cartpole_without_velocities_is_cartpole():
    hidden, whole = gym.make("PositionsCartPole-v0"), gym.make("CartPole-v1")
    hidden.reset(seed=0)
    whole.reset(seed=0)
    position, _, angle, _ = whole.step(1)[0]
    assert hidden.step(1)[0].tolist() == [position, angle]
    assert hidden.spec.max_episode_steps == whole.spec.max_episode_steps


# ---- Every lesson --------------------------------------------------------------------------------


@pytest.mark.parametrize("ending", ["Limit", "End"])
@every_lesson
def test_a_time_limit_bootstraps_and_a_true_end_does_not(name, ending):
    lesson = LESSONS[name]
    agent, rollout, args = play(name, ending)
    assert rollout.ended.all(1).nonzero().flatten().tolist() == [4, 9]
    if lesson is reinforce:
        columns = rollout.reward, rollout.terminated, rollout.ended
        target = lesson.discounted_return(*columns, args.gamma)
        future = rollout.reward.mean() / (1 - args.gamma)
    else:
        agent = agent[0] if lesson is dice else agent
        earlier = [[]] if lesson is tnb else []
        target = lesson.estimate(agent, *earlier, rollout, args).target.view(12, 6)
        # Work out where the last action led, since the environment has restarted by then.
        action = rollout.action[4, :, None] - 1 if name in DISCRETE else rollout.action[4]
        last = rollout.obs[4] + action.clamp(-1, 1).mean(-1, keepdim=True) / 2
        if lesson is recurrent:
            last = agent.gru(last, agent.gru(rollout.obs[4], rollout.memory[4]))
        future = agent.value(last)
    same(target[4], rollout.reward[4] + (args.gamma * future if ending == "Limit" else 0))


@every_lesson
def test_it_learns(name):
    """On the line, standing still or walking at random earns about -5, and the best play -1.5."""
    lesson = LESSONS[name]
    settings = {"env_id": line(name), "total_timesteps": 4000, "num_envs": 20, "num_steps": 10}
    if hasattr(lesson.Args, "update_epochs"):
        settings |= {"num_minibatches": 1}
    else:  # One step a batch, and only 20 batches.
        settings |= {"learning_rate": 0.005}
    if hasattr(lesson.Args, "num_agents"):
        settings |= {"num_agents": 2, "total_timesteps": 8000, "seed": 100}
    if lesson is recurrent:
        settings |= {"env_id": "LessonCue-v0"}
    goal = -2.7 if lesson is recurrent else -3.3  # Without memory, the cue allows -3 at best.
    steps, returns = lesson.train(lesson.Args(gamma=0.9, **settings))
    assert len(steps) == len(returns) == settings["total_timesteps"] / 5
    assert np.mean(returns[:40]) < -4
    assert np.mean(returns[-100:]) > goal


@pytest.mark.parametrize("name", [*LESSONS, *sorted(COMPLETE)])
def test_it_imports_nothing_of_ours(name):
    code = path_of(name).read_text().split('"""', 2)[2]
    imported = set(re.findall(r"^(?:from|import) (\w+)", code, re.M)) - sys.stdlib_module_names
    assert imported <= {"ale_py", "gymnasium", "numpy", "torch", "tyro"}


@every_lesson
def test_it_runs_alone_and_repeats_itself(name, monkeypatch, capsys):
    flags = f"--env-id {line(name)} --seed 7 --total-timesteps 200 --num-envs 5 --num-steps 10"
    flags += " --update-epochs 2" * hasattr(LESSONS[name].Args, "update_epochs")
    monkeypatch.delitem(gym.registry, "PositionsCartPole-v0")  # The copy may register it again.
    run_copy(name, flags, monkeypatch)
    *progress, last = capsys.readouterr().out.splitlines()
    assert sum(text.startswith("step ") for text in progress) == 4

    _, returns = LESSONS[name].train(tyro.cli(LESSONS[name].Args, args=flags.split()))
    assert last == f"Mean return of the last 100 episodes: {np.mean(returns):.1f}"


def test_lesson_3_runs_without_velocities_from_the_command_line(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "lessons")  # As Python does for the file that it runs.
    monkeypatch.delitem(gym.registry, "PositionsCartPole-v0")
    flags = "--env-id recurrent_ppo:PositionsCartPole-v0 --total-timesteps 2e2 --num-envs 1"
    run_copy("3_ppo", flags, monkeypatch)
    assert 8 < float(capsys.readouterr().out.split()[-1]) < 100


# ---- The guide -----------------------------------------------------------------------------------


def test_the_commands_in_the_guide_and_the_lessons_parse():
    guide = (ROOT / "docs/lessons.md").read_text(encoding="utf-8")
    commands = re.findall(r"^python lessons/(\w+)\.py(.*)", guide, re.M)
    assert {name for name, _ in commands} == {*LESSONS, *COMPLETE, LANGUAGE}
    for name in [*LESSONS, *COMPLETE, LANGUAGE]:
        source = path_of(name).read_text()
        commands += re.findall(r"python lessons/(\w+)\.py(.*)", source)
        commands += [(name, flag) for flag in re.findall(r"--[a-z-]+ [\w:.-]*\w", source)]
    for name, flags in commands:
        tyro.cli(load_lesson(name).Args, args=shlex.split(flags, comments=True))
