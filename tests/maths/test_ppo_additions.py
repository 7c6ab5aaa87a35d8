"""What the Gaussian scripts add to the PPO paper: each does its job, and its flag turns it off."""

import importlib
import math

import gymnasium as gym
import pytest
import torch

import ppo_b_mujoco
import ppo_continuous
import ppo_general
from helpers import each, near, t, tiny, train

GAUSSIAN = [ppo_continuous, ppo_b_mujoco]


def agent_for(script, actions="box", **changes):
    args = script.Args(**tiny(script, kwargs={"actions": actions}, **changes))
    return script.Agent(script.make_env(args), args), args


@each([ppo_continuous])
def test_epochs_stop_after_the_first_that_passes_max_kl(script, updates):
    calls = updates(script)
    settings = {"total_timesteps": 16, "update_epochs": 6, "learning_rate": 0.01}
    train(script, max_kl=0, **settings)
    assert len(calls) == 6
    drift = [script.drift(x["agent"], x["batch"]).mean().item() for x in calls[1:]]
    assert drift == sorted(drift)
    for max_kl, epochs in (drift[0] / 2, 1), ((drift[2] + drift[3]) / 2, 4), (1e9, 6):
        calls.clear()
        train(script, max_kl=max_kl, **settings)
        assert len(calls) == epochs


@each(GAUSSIAN)
def test_the_critic_and_the_std_step_by_their_multiples(script, updates):
    calls = updates(script)
    scales = {"critic_lr_scale": 4, "std_lr_scale": 0.5}
    agent, _ = train(script, total_timesteps=16, update_epochs=1, learning_rate=0.01, **scales)
    before = dict(calls[0]["agent"].named_parameters())
    # Adam's first step is as long as its step size, wherever the gradient is not tiny.
    longest = {}
    for name, weight in agent.named_parameters():
        part = name.partition(".")[0]
        longest[part] = max(longest.get(part, 0), (weight - before[name]).abs().max().item())
    assert longest == pytest.approx({"actor": 0.01, "critic": 0.04, "log_std": 0.005}, rel=0.02)


@each([ppo_continuous, ppo_general])
@pytest.mark.parametrize(
    ("rollouts", "joints", "multiple"),
    [(1, 1, 3), (250, 1, 2), (1000, 3, 1), (9000, 1, 1), (9000, 6, 2), (250, 6, 2), (9000, 17, 3)],
)
def test_the_std_takes_larger_steps_in_a_short_run_or_on_many_joints(
    script, rollouts, joints, multiple
):
    env = gym.Env()
    env.observation_space = env.action_space = gym.spaces.Box(-1, 1, (joints,))
    args = script.Args(num_envs=4, num_steps=4, total_timesteps=16 * rollouts)
    agent = script.Agent(env, args)
    optimizer = script.make_optimizer(agent, args)
    script.set_learning_rate(agent, optimizer, 0.01)
    [group] = [x for x in optimizer.param_groups if agent.log_std in set(x["params"])]
    assert group["lr"].item() == pytest.approx(0.01 * multiple)


@each(GAUSSIAN)
@pytest.mark.parametrize(
    ("actions", "means", "cost"),
    [
        ("lopsided", (0.9, -1), 0),
        ("lopsided", (1.5, -3), 0.5**2 + 2**2),
        ("unbounded", (1.5, -3), 0),
    ],
)
def test_only_a_mean_past_a_bound_costs(script, actions, means, cost, updates):
    calls = updates(script)
    train(script, kwargs={"actions": actions}, total_timesteps=16, action_range=(-1, 1))
    agent, batch = calls[0]["agent"], calls[0]["batch"]
    agent.actor[-1].weight.data.zero_()
    agent.actor[-1].bias.data = t(*means)
    batch = batch._replace(adv=0 * batch.adv)
    off, on = (
        script.compute_loss(agent, None, batch, script.Args(objective="clip", bound_coef=x))[0]
        for x in (0, 2)
    )
    assert near(on - off, [2 * cost], 1e-4)


@each(GAUSSIAN)
def test_the_normed_critic_ignores_the_size_of_its_hidden_weights(script):
    obs = torch.randn(50, 1) + 3
    for norm_critic in True, False:
        agent, _ = agent_for(script, norm_critic=norm_critic)
        first, second, _ = (x for x in agent.critic if isinstance(x, torch.nn.Linear))
        assert second.weight.shape == ((16, 16) if norm_critic else (8, 8))
        before = agent.value(obs)
        first.weight.data *= 10
        first.bias.data *= 10
        second.weight.data *= 10
        assert torch.allclose(agent.value(obs), before, atol=1e-3) == norm_critic


@each(GAUSSIAN)
def test_a_run_keeps_its_kind_of_critic(script):
    train(script, norm_critic=True, run_dir="run")
    for reopen in script.load, script.resume:
        with pytest.raises(script.RunError, match=r"norm.critic"):
            reopen("run", norm_critic=False)


@each(GAUSSIAN)
def test_the_first_noise_has_the_given_length_unless_a_std_is_given(script):
    assert near(agent_for(script, "matrix", init_noise=2)[0].log_std.exp().norm(), [2])
    assert near(agent_for(script, "matrix", init_noise=2, init_log_std=-1)[0].log_std, [-1] * 6)


@pytest.mark.parametrize("name", ["ppo_continuous", "ppo_general", "ppo_b_mujoco"])
@pytest.mark.parametrize(("joints", "std"), [(4, 1), (8, 0.5**0.5), (17, 0.5**0.5)])
def test_the_first_std_narrows_only_up_to_eight_joints(name, joints, std):
    script, env = importlib.import_module(name), gym.Env()
    env.observation_space, env.action_space = (gym.spaces.Box(-1, 1, (n,)) for n in (3, joints))
    assert near(script.Agent(env, script.Args(init_noise=2)).log_std.exp(), [std] * joints)


@pytest.mark.parametrize("joints", [1, 8, 17, 60])
def test_the_barrier_leaves_a_first_policy_room_to_move_however_many_joints_it_has(joints):
    env = gym.Env()
    env.observation_space, env.action_space = (gym.spaces.Box(-1, 1, (n,)) for n in (3, joints))
    args = ppo_b_mujoco.Args()
    # The log-density of a typical action is minus the entropy.
    typical = -ppo_b_mujoco.Agent(env, args).policy(torch.zeros(1, 3)).entropy()
    assert ppo_b_mujoco.root_distance(typical + math.log(2), typical) < args.barrier_delta


@pytest.mark.parametrize("name", ["ppo_continuous", "ppo_general"])
def test_a_run_can_be_extended_to_a_budget_that_gives_the_std_another_pace(name):
    script = importlib.import_module(name)
    small = {"num_envs": 2, "num_steps": 4, "update_epochs": 1, "num_minibatches": 1}
    args = script.Args(env_id="Pendulum-v1", total_timesteps=880, run_dir="run", **small)
    assert args.std_pace(1) == args.critic_lr_scale
    script.train(args)
    assert script.resume("run", total_timesteps=960)[1]["steps"] == 960
    groups = script.read_checkpoint("run")["state"]["optimizer"]["param_groups"]
    scales = sorted(group.get("lr_scale", 1) for group in groups)
    assert scales == pytest.approx([1, math.sqrt(1000 / 120), 3])  # The actor, std and critic.
