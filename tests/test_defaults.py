"""What lets the defaults learn a task of any scale: each piece, with worked values."""

import math
from dataclasses import replace

import pytest
import torch

import ppo_continuous
import ppo_discrete
from helpers import BOX, ON_POLICY, curve, each, near, t, tiny, train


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
