"""What lets the defaults learn a task of any scale: each piece, with worked values."""

import math
from dataclasses import replace

import gymnasium as gym
import pytest
import torch

import dice_ppo
import ppo_continuous
import ppo_discrete
from helpers import BOX, ON_POLICY, curve, each, having, near, t, tiny, train
from toy_envs import Counter


def test_noise_that_lingers_keeps_its_spread():
    assert near(ppo_continuous.linger(t(1, 0), t(0, 1), 0.8), [0.8, 0.6])
    assert near(ppo_continuous.linger(None, t(3), 0.8), [3])


def test_noise_lingers_less_with_more_actions_and_is_fresh_after_twenty_rollouts(monkeypatch):
    memories, collect = [], ppo_continuous.collect
    monkeypatch.setattr(ppo_continuous, "collect", lambda *x: memories.append(x[3]) or collect(*x))
    train(ppo_continuous, kwargs={"actions": "lopsided"}, total_timesteps=22 * 16)
    assert memories == pytest.approx([0.4 * max(1 - i / 20, 0) for i in range(22)])


@pytest.mark.parametrize("memory", [0, 0.8])
def test_the_actions_of_a_rollout_are_as_alike_as_the_memory_says(memory):
    args = ppo_continuous.Args(**tiny(ppo_continuous))
    agent = ppo_continuous.Agent(ppo_continuous.make_env(args), args)
    envs = ppo_continuous.vectorise(lambda: ppo_continuous.make_env(args), agent, args)
    simulator = ppo_continuous.Simulator(envs, agent, args, 0)
    action = ppo_continuous.collect(agent, simulator, 1000, memory).action
    pairs = torch.stack([action[1:].flatten(), action[:-1].flatten()])
    assert pairs.corrcoef()[0, 1].item() == pytest.approx(memory, abs=0.06)
    assert action.std().item() == pytest.approx(1.3, abs=0.1)


@pytest.mark.parametrize(
    ("rollouts", "rate"), [(5000, 4e-4), (1000, 4e-4), (250, 8e-4), (2, 4e-4 * math.sqrt(62.5))]
)
def test_a_short_run_takes_larger_steps_unless_told_otherwise(rollouts, rate):
    size = {"total_timesteps": rollouts * 1024}
    assert ppo_continuous.Args(**size).first_lr == pytest.approx(rate, abs=5e-6)
    assert ppo_continuous.Args(**size, learning_rate=0.1).first_lr == 0.1


def test_settings_that_get_a_new_budget_get_its_step_size():
    short = replace(ppo_continuous.Args(), total_timesteps=2e4)
    assert short.first_lr == 0.0029
    assert replace(short, total_timesteps=1e6).first_lr == 0.0004


@pytest.mark.parametrize(("given", "rate"), [(None, 0.00283), (0.01, 0.01)])
def test_a_run_that_is_extended_steps_as_a_fresh_run_with_that_budget(given, rate, command):
    train(ppo_continuous, run_dir="run", learning_rate=given)
    assert command(ppo_continuous, "--resume", "run", "--total-timesteps", 16 * 20)[0] == 0
    rates = [x for _, x in curve("run", "charts/learning_rate")]
    assert rates[0] == pytest.approx(given or 0.00316)
    assert rates[2:] == pytest.approx([rate * (1 - i / 20) for i in range(2, 20)])


def test_the_discrete_critic_takes_larger_steps_than_the_actor(updates):
    calls = updates(ppo_discrete)
    train(ppo_discrete, learning_rate=0.01)
    before, after = (call["agent"] for call in calls[:2])
    for part, step in ("actor", 0.01), ("critic", 0.03):  # Adam's first step is its step size.
        moved = getattr(after, part)[-1].bias - getattr(before, part)[-1].bias
        assert moved.abs().max().item() == pytest.approx(step, rel=0.05)


@each([script for script in BOX if script in ON_POLICY])
@pytest.mark.parametrize("actions", ["box", "unbounded"])
def test_actions_that_are_not_scaled_are_pointed_out(script, actions, capsys):
    train(script, kwargs={"actions": actions})
    assert ("no bounds are not scaled" in capsys.readouterr().out) == (actions == "unbounded")


def in_step(script, length, **changes):
    """Four copies whose episodes all last `length` steps, for 20 rollouts of 8 steps."""
    args = script.Args(**tiny(script, num_envs=4, total_timesteps=640, **changes))

    def make():
        return gym.wrappers.TimeLimit(Counter(args.env_kwargs["actions"], ending=None), length)

    agent = script.Agent(make(), args)
    return list(script.learn(agent, script.vectorise(make, agent, args), args))


@having("Simulator", among=ON_POLICY)
def test_copies_in_step_are_spread_over_the_episode_and_the_cut_ones_are_not_scored(script):
    progress = in_step(script, 20)
    ended = torch.cat([x.ended for x in progress])
    ends = [(1 + column.nonzero().flatten()).tolist()[:3] for column in ended.T]
    assert ends == [[20, 40, 60], [20, 45, 65], [20, 50, 70], [20, 55, 75]]
    assert {x for step in progress for x in step.returns + step.lengths} == {20}
    assert sum(len(x.returns) for x in progress) == ended.sum()


@pytest.mark.parametrize(("length", "changes"), [(20, {"stagger": False}), (7, {}), (50, {})])
def test_episodes_that_fit_a_rollout_or_are_too_few_stay_in_step(length, changes):
    ended = torch.cat([x.ended for x in in_step(ppo_continuous, length, **changes)])
    assert ended.sum() == 4 * (160 // length) and (ended.all(1) == ended.any(1)).all()


def test_a_cut_is_a_time_limit_and_not_a_death(monkeypatch):
    rollouts, collect = [], ppo_continuous.collect
    monkeypatch.setattr(
        ppo_continuous, "collect", lambda *x: rollouts.append(collect(*x)) or rollouts[-1]
    )
    in_step(ppo_continuous, 20)
    cut = rollouts[3]  # Copy 1 is cut at its 25th step, 5 steps into its second episode.
    assert cut.ended[0, 1] and not cut.terminated.any()
    assert (cut.next_obs[0, 1], cut.obs[1, 1]) == (5, 0)


def test_a_simulator_that_restarts_by_itself_is_never_cut():
    args = ppo_continuous.Args(**tiny(ppo_continuous, num_envs=4, total_timesteps=640))
    makers = [lambda: gym.wrappers.TimeLimit(Counter(ending=None), 20)] * 4
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
    progress = list(ppo_continuous.learn(ppo_continuous.Agent(envs, args), envs, args))
    assert [x for step in progress for x in step.lengths] == [20] * 32


def test_a_terrible_start_fades_from_the_statistics():
    normaliser = ppo_continuous.Normaliser(1)
    for rollout in range(100):
        normaliser.observe(torch.randn(1000, 1).double() * (50 if rollout < 3 else 1))
    assert normaliser.var.sqrt() < 2  # With equal shares it would be 8.7.


def test_only_a_feature_whose_spread_has_halved_fades():
    normaliser = ppo_continuous.Normaliser(2)
    normaliser.observe(t([-3, -1.5], [3, 1.5]).double())
    normaliser.observe(t([3, 3], [5, 5]).double())  # Shares of 3 / 4 and of 1 / 2.
    assert near(normaliser.mean, [3, 2])
    assert near(normaliser.var, [9 / 4 + 3 / 4 + 3, 2.25 / 2 + 1 / 2 + 4])


def test_a_teams_std_takes_larger_steps_than_its_actors(updates):
    calls = updates(dice_ppo)
    train(dice_ppo, learning_rate=0.01, diversity=False)
    before, after = (call["team"] for call in calls[:2])
    assert (after.log_std - before.log_std).abs().max().item() == pytest.approx(0.02, rel=0.05)
    moved = after.actor.biases[2] - before.actor.biases[2]
    assert moved.abs().max().item() == pytest.approx(0.01, rel=0.05)
