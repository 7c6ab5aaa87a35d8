"""What reaches the update, above all at the ends of episodes."""

from pathlib import Path

import numpy as np
import pytest
import torch

import dice_ppo
import dice_sac
import ppo_b_mujoco
import ppo_discrete
import toy_envs
from helpers import ON_POLICY, PPO, VECTOR, each, fix_critic, having, near, train

PLAIN = {"gamma": 0.5, "gae_lambda": 1, "norm_obs": False, "norm_reward": False, "norm_adv": False}


@each(ON_POLICY)
@pytest.mark.parametrize(
    ("ending", "targets"),
    [
        ("truncated", [6.75, 11.5, 21] * 2),
        ("terminated", [1.75, 1.5, 1] * 2),
        ("both", [1.75, 1.5, 1] * 2),
        ("truncated", [9, 16]),
    ],
)
def test_value_targets_and_no_fake_transition(script, ending, targets, updates, monkeypatch):
    """The environment writes each observation into one array, which is the harder case."""
    fix_critic(script, monkeypatch)
    calls, steps = updates(script), len(targets)
    sizes = {"num_envs": 1, "num_steps": steps, "total_timesteps": steps}
    train(script, "Counter", {"ending": ending, "reuse": True}, **PLAIN, **sizes)
    assert near(calls[0]["batch"].target, targets)
    assert near(calls[0]["batch"].obs, [0, 1, 2, 0, 1, 2][:steps])


@each(ON_POLICY)
def test_the_last_observation_is_normalised_too(script, updates, monkeypatch):
    fix_critic(script, monkeypatch)
    calls, sizes = updates(script), {"num_envs": 1, "num_steps": 3, "total_timesteps": 6}
    train(script, "Counter", **PLAIN | {"norm_obs": True}, **sizes)
    last = (3 - 1) / np.std([0, 1, 2])
    assert near(calls[-1]["batch"].target.flatten()[2], [1 + 0.5 * 10 * (last + 1)], 1e-4)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(("ending", "last"), [("truncated", 21), ("terminated", 1), ("both", 1)])
def test_sac_stores_the_true_last_observation(reuse, ending, last, updates):
    calls, plain = updates(dice_sac), {"norm_obs": False, "norm_reward": False}
    sizes = {"num_envs": 1, "total_timesteps": 7, "learning_starts": 6, "batch_size": 200}
    train(dice_sac, "Counter", {"ending": ending, "reuse": reuse}, **sizes, **plain)
    obs, _, reward, next_obs, terminated = (x.flatten() for x in calls[0]["batch"])
    targets = dice_sac.td_target(reward, 10 * (next_obs + 1), terminated, 0.5)
    rows = set(zip(obs.tolist(), next_obs.tolist(), targets.tolist(), strict=True))
    assert rows == {(0, 1, 11), (1, 2, 16), (2, 3, last)}


@each(ON_POLICY)
@pytest.mark.parametrize(("steps", "minibatches"), [(9, 4), (4, 4), (1, 1)])
def test_each_sample_is_used_once_an_epoch(script, steps, minibatches, updates):
    calls = updates(script)
    sizes = {"num_steps": steps, "total_timesteps": steps, "num_minibatches": minibatches}
    agent, _ = train(script, num_envs=1, norm_adv=True, **sizes)
    assert len(calls) == 2 * minibatches
    for epoch in calls[:minibatches], calls[minibatches:]:
        assert sorted(torch.cat([call["rows"] for call in epoch]).tolist()) == list(range(steps))
    assert all(weight.isfinite().all() for weight in agent.parameters())


@each(PPO)
def test_advantages_are_standardised_and_only_ppo_continuous_keeps_them(script, updates):
    calls = updates(script)
    train(script, norm_adv=True)
    first, second = calls[0]["batch"], calls[1]["batch"]
    assert near(torch.stack([first.adv.mean(), first.adv.std(correction=0)]), [0, 1])
    assert torch.equal(first.old_log_prob, second.old_log_prob)
    assert torch.equal(first.old_value, second.old_value)  # What --clip-vloss stays near.
    assert torch.equal(first.adv, second.adv) == (script.__name__ == "ppo_continuous")


@each([ppo_discrete, ppo_b_mujoco])
def test_advantages_serve_for_all_epochs_on_request(script, updates):
    calls = updates(script)
    train(script, recompute_adv=False)
    assert torch.equal(calls[0]["batch"].adv, calls[1]["batch"].adv)


@pytest.mark.parametrize("asked", [None, True])
def test_a_long_run_of_ppo_b_renews_its_advantages_only_on_request(asked, updates):
    calls = updates(ppo_b_mujoco)
    small = {"num_envs": 2, "num_steps": 4, "num_minibatches": 1, "update_epochs": 2}
    train(ppo_b_mujoco, recompute_adv=asked, total_timesteps=800, **small)
    assert torch.equal(calls[0]["batch"].adv, calls[1]["batch"].adv) == (not asked)


@each(ON_POLICY)
def test_the_budget_rounds_down_to_whole_rollouts(script, updates):
    calls = updates(script)
    _, result = train(script, num_envs=4, num_steps=128, update_epochs=1, total_timesteps=1200)
    assert (len(calls), result["steps"]) == (2, 1024)


@each([*PPO[1:], dice_ppo])
def test_actions_are_clipped_for_the_env_but_not_for_the_ratio(script, updates):
    calls, sizes = updates(script), {"num_envs": 1, "num_steps": 64, "total_timesteps": 128}
    train(script, kwargs={"actions": "narrow"}, init_log_std=0, **sizes)
    assert np.abs(toy_envs.received).max() == np.float32(0.1)
    agent, batch = next(iter(calls[2].values())), calls[2]["batch"]  # Of the second rollout.
    assert batch.action.abs().max() > 1
    seen = (agent.output(batch.obs), batch.illegal) if script is dice_ppo else (batch.obs,)
    policy = agent.policy(*seen)
    assert near((policy.log_prob(batch.action) - batch.old_log_prob).exp(), [1] * 64)


def test_discrete_rollouts_draw_actions_by_their_probabilities():
    args = ppo_discrete.Args()
    agent = ppo_discrete.Agent(ppo_discrete.make_env(args), args)
    agent.actor[-1].weight.data.zero_()
    agent.actor[-1].bias.data = torch.tensor([0.2, 0.8]).log()
    simulator = ppo_discrete.Simulator(ppo_discrete.make_envs(agent, args), agent, args, 0)
    rollout = ppo_discrete.collect(agent, simulator, num_steps=300)
    assert near(rollout.action.float().mean(0), [0.8] * args.num_envs, 0.08)
    assert near(rollout.action.float().mean(), [0.8], 0.02)


@each(PPO[1:])
def test_gaussian_rollouts_draw_from_the_policy(script):
    args = script.Args(env_id="Pendulum-v1", init_log_std=-1)
    agent = script.Agent(script.make_env(args), args).requires_grad_(False)
    agent.actor[-1].weight.normal_()
    agent.normaliser.observe(1 + 2 * torch.randn(50, 3).double())
    simulator = script.Simulator(script.make_envs(agent, args), agent, args, 0)
    rollout = script.collect(agent, simulator, num_steps=200)
    policy = agent.policy(agent.normaliser(rollout.obs))
    noise = (rollout.action - policy.mean) / policy.stddev
    assert near(noise.mean(0), [0] * args.num_envs, 0.3)
    assert near(noise.std(0).mean(), [1], 0.05)


@having("FlatEnv", "Simulator", among=VECTOR)
@pytest.mark.parametrize(
    "fault", ["nan observation", "inf observation", "nan reward", "-inf reward"]
)
@pytest.mark.parametrize("at", [5, 6])  # Within an episode, and at its end.
def test_nan_from_the_env_stops_the_run_before_any_update(script, fault, at, updates):
    calls, warm_up = updates(script), {"learning_starts": 20} if script is dice_sac else {}
    with pytest.raises(script.RunError, match=f"environment gave .* {fault.split()[1]}"):
        train(script, "Faulty", {"fault": fault, "at": at}, run_dir="run", **warm_up)
    assert not calls and not Path("run/checkpoint.pt").exists()


@each(ON_POLICY)
@pytest.mark.parametrize(("anneal_lr", "shares"), [(True, [1, 2 / 3, 1 / 3]), (False, [1, 1, 1])])
def test_the_optimiser_gets_the_step_size_of_the_schedule(script, anneal_lr, shares, updates):
    calls = updates(script)
    train(script, total_timesteps=48, update_epochs=1, learning_rate=0.01, anneal_lr=anneal_lr)
    for call, share in zip(calls, shares, strict=True):
        for group in call["optimizer"].param_groups:
            assert near(100 * group["lr"], [share * group.get("lr_scale", 1)])


@each(ON_POLICY)
def test_the_update_sees_a_rollout_as_the_agent_saw_it_in_play(script, updates, monkeypatch):
    """The normaliser takes in each rollout once, and after the first only when it is learned."""
    calls, rollouts, seen, collect = updates(script), [], [], script.collect

    def watched(agent, *arguments):
        rollout = collect(agent, *arguments)
        rollouts.append(rollout.obs)
        seen.append(agent.normaliser(rollout.obs))
        return rollout

    monkeypatch.setattr(script, "collect", watched)
    agent, _ = train(script, "Shifted", num_envs=1, total_timesteps=24, update_epochs=1)
    first, obs = rollouts[0], torch.cat(rollouts)
    seen[0] = (first - first.mean()) / first.std(correction=0)
    for call, expected in zip(calls, seen, strict=True):
        assert near(call["batch"].obs, expected.flatten().tolist())
    assert agent.normaliser.count == 24 and near(agent.normaliser.mean, [obs.mean().item()])
