"""What lets the defaults learn a task of any scale: each piece, with worked values."""

import math

import pytest
import torch

import ppo_continuous
import ppo_discrete
from helpers import BOX, ON_POLICY, VECTOR, each, near, t, tiny, train


@each(ON_POLICY)
def test_rewards_that_come_only_at_the_end_stay_apart(script):
    reward, ended = torch.zeros(400, 2), torch.zeros(400, 2, dtype=torch.bool)
    reward[-1], ended[-1] = t(100, 80), True
    high, low = script.RewardScaler(2, 0.99, script.Args().reward_clip)(reward, ended)[-1]
    assert high / low == pytest.approx(1.25) and low > 10
    assert near(script.RewardScaler(2, 0.99, clip=10)(reward, ended)[-1], [10, 10])


@each(VECTOR)
def test_a_feature_that_never_varied_is_not_magnified(script):
    seen = t([24, 1], [24, 5])
    for constant_var, expected in (script.Args().constant_var, 0.01), (0, 10):
        normaliser = script.Normaliser(2, True, constant_var)
        normaliser.observe(seen)
        assert near(normaliser(t(24.01, 7)), [expected, 2], 1e-4)


def test_noise_that_lingers_keeps_its_spread():
    assert near(ppo_continuous._linger(t(1, 0), t(0, 1), 0.8), [0.8, 0.6])
    assert near(ppo_continuous._linger(None, t(3), 0.8), [3])


def test_noise_lingers_less_with_more_actions_and_is_fresh_after_twenty_rollouts(monkeypatch):
    memories, collect = [], ppo_continuous.collect
    monkeypatch.setattr(ppo_continuous, "collect", lambda *x: memories.append(x[4]) or collect(*x))
    train(ppo_continuous, kwargs={"actions": "lopsided"}, total_timesteps=22 * 16)
    assert memories == pytest.approx([0.4 * max(1 - i / 20, 0) for i in range(22)])


@pytest.mark.parametrize("memory", [0, 0.8])
def test_the_actions_of_a_rollout_are_as_alike_as_the_memory_says(memory):
    args = ppo_continuous.Args(**tiny(ppo_continuous))
    agent = ppo_continuous.Agent(ppo_continuous.make_env(args), args)
    envs = ppo_continuous.vectorise(lambda: ppo_continuous.make_env(args), agent, args)
    action = ppo_continuous.collect(agent, envs, envs.reset(seed=0)[0], 1000, memory)[0].action
    pairs = torch.stack([action[1:].flatten(), action[:-1].flatten()])
    assert pairs.corrcoef()[0, 1].item() == pytest.approx(memory, abs=0.06)
    assert action.std().item() == pytest.approx(1.3, abs=0.1)


@pytest.mark.parametrize(
    ("rollouts", "rate"), [(5000, 4e-4), (1000, 4e-4), (250, 8e-4), (2, 4e-4 * math.sqrt(62.5))]
)
def test_a_short_run_takes_larger_steps_unless_told_otherwise(rollouts, rate):
    size = {"total_timesteps": rollouts * 1024}
    assert ppo_continuous.Args(**size).learning_rate == pytest.approx(rate, abs=5e-6)
    assert ppo_continuous.Args(**size, learning_rate=0.1).learning_rate == 0.1


def test_a_run_that_is_extended_keeps_its_step_size(command):
    _, first = train(ppo_continuous, run_dir="run")
    assert command(ppo_continuous, "--resume", "run", "--total-timesteps", 16 * 20)[0] == 0
    args, _ = ppo_continuous.read_checkpoint("run")
    assert args.learning_rate == first["settings"]["learning_rate"]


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
