"""PPO's formulas, against values worked by hand and against torch's own versions."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppo_b_atari
import ppo_continuous
import ppo_discrete
from helpers import ON_POLICY, PPO, each, having, near, t, train


def policy_of(agent, batch):
    return agent.policy(batch.obs, *([batch.illegal] if hasattr(batch, "illegal") else []))


def summed(x):
    """One number for each sample. ppo_discrete has one for each of an action's dimensions."""
    return x.reshape(len(x), -1).sum(-1)


def compound(script):
    """Actions with several dimensions, so that a sum over them differs from a mean."""
    return {"actions": "multi" if script is ppo_discrete else "lopsided"}


@having("gae")
def test_gae_worked_values(script):
    terminated, ended = t(0, 0, 1, 0).bool(), t(0, 1, 1, 0).bool()
    adv = script.gae(t(1, 2, 3, 4), t(0.5, 1, 1.5, 2), t(1, 10, 99, 3), terminated, ended, 0.9, 0.8)
    assert near(adv, [8.6, 10, 1.5, 4.7])


def random_episodes(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 12), 3
    reward, value, next_value = rng.normal(size=(3, *shape))
    terminated = rng.random(shape) < 0.15
    ended = terminated | (rng.random(shape) < 0.15)
    next_value[:-1] = np.where(ended[:-1], next_value[:-1], value[1:])
    return [torch.as_tensor(x) for x in (reward, value, next_value, terminated, ended)]


@given(st.integers(0, 10**6), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_weighted_sum_of_td_errors(seed, gamma, lam):
    reward, value, next_value, terminated, ended = episodes = random_episodes(seed)
    adv = ppo_continuous.gae(*episodes, gamma, lam)
    for start, n in np.ndindex(adv.shape):
        total = 0
        for i in range(start, len(adv)):
            future = 0 if terminated[i, n] else gamma * next_value[i, n]
            total += (gamma * lam) ** (i - start) * (reward[i, n] + future - value[i, n])
            if ended[i, n]:
                break
        assert near(adv[start, n], [float(total)])


def test_lambda_1_is_the_return_minus_a_baseline_and_0_is_one_step():
    reward, value, next_value, last = t(1, 2, 4), t(5, 6, 7), t(6, 7, 8), t(0, 0, 1).bool()
    columns = reward, value, next_value, last, last
    assert near(ppo_continuous.gae(*columns, 0.5, 1), [3 - 5, 4 - 6, 4 - 7])
    assert near(ppo_continuous.gae(*columns, 0.5, 0), [1 + 3 - 5, 2 + 3.5 - 6, 4 - 7])


@having("clipped_objective")
def test_clip_worked_values(script):
    objective = script.clipped_objective(t(1.5, 1.5, 0.5, 0.5), t(2, -2, -2, 2), 0.2)
    assert near(objective, [2.4, -3, -1.6, 1])


@having("clipped_squared_error")
@pytest.mark.parametrize(("target", "loss", "gradient"), [(2, 1.62, 0), (0.5, 0.125, 0.5)])
def test_value_clip_worked_values(script, target, loss, gradient):
    value = t(1, grad=True)
    result = script.clipped_squared_error(value, t(0), t(target), 0.2)
    assert near(result, [loss])
    assert near(torch.autograd.grad(result, value)[0], [gradient])
    assert near(script.squared_error(value, t(target)), [0.5 * (target - 1) ** 2])


def test_kl_penalty_and_its_adaptation():
    assert near(ppo_continuous.kl_penalty_objective(t(1.5), t(2), t(0.1), t(4)), [2.6])
    beta = ppo_continuous.adapt_kl_coef(t(1, 1, 1, 1), t(0.016, 0.014, 0.007, 0.006), 0.01)
    assert near(beta, [2, 1, 1, 0.5])


@each(PPO)
def test_diagnostics_worked_values(script, updates):
    calls = updates(script)
    train(script, total_timesteps=16)
    agent, _, batch, _, args = calls[0].values()
    batch = script.Batch(*(x[:2] for x in batch))
    old_log_prob = batch.old_log_prob - t(2, 1).log()  # Ratios of 2 and 1.
    batch = batch._replace(old_log_prob=old_log_prob, old_value=t(0, 1), target=t(0, 2))
    numbers = script.diagnose(agent, batch, args)
    assert near(numbers["approx_kl"], [1 - math.log(2), 0])
    assert numbers["clipfrac"].tolist() == [True, False]
    assert near(numbers["explained_variance"], [0.75])


def test_drift_is_the_kl_from_the_old_policy_to_the_new():
    old = SimpleNamespace(old_mean=t(0, 0), old_std=t(1, 1), old_logits=t([0.5, 0.5]).log())
    new = ppo_continuous.gaussian(t(0, 1), t(2, 1))
    assert near(ppo_continuous.drift(new, old), [math.log(2) + 1 / 8 - 0.5 + 0.5])
    new = torch.distributions.Categorical(t([0.1, 0.9], [0.5, 0.5]))
    assert near(ppo_discrete.drift(new, old), [0.5 * math.log(5) + 0.5 * math.log(5 / 9)])


@having("draw")
def test_choices_are_drawn_by_their_probabilities(script):
    draws = script.draw(torch.distributions.Categorical(t(0.1, 0.2, 0.7).expand(50_000, 3)))
    assert near(draws.bincount() / 50_000, [0.1, 0.2, 0.7], 0.007)


@having("Adam", among=[*PPO, ppo_b_atari])
def test_clipping_and_adam_agree_with_torch(script):
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    adam = script.Adam(ours) if script is ppo_b_atari else script.Adam(ours, {})
    adam.lr.fill_(0.01)
    betas = 0.9, 0.999 if script is ppo_b_atari else 0.99
    reference = torch.optim.Adam(theirs.parameters(), 0.01, betas, eps=1e-5)
    for scale in [0.01, 10, 0.1, 3] * 5:  # Some gradients are clipped, and some are not.
        x = torch.randn(4, 3)
        adam.step(adam.gradient(scale * ours(x).square().mean()), 0.5)
        reference.zero_grad()
        (scale * theirs(x).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@each(PPO)
def test_one_epoch_on_one_minibatch_is_a2c(script, updates):
    calls = updates(script)
    train(script, kwargs=compound(script), update_epochs=1, ent_coef=0.1, vf_coef=0.3)
    agent, adam, batch, _, args = calls[1].values()
    policy = policy_of(agent, batch)
    actor_loss = -(summed(policy.log_prob(batch.action)) * batch.adv).mean()
    critic_loss = 0.5 * (agent.value(batch.obs) - batch.target).square().mean()
    a2c = adam.gradient(actor_loss + 0.3 * critic_loss - 0.1 * summed(policy.entropy()).mean())
    torch.testing.assert_close(adam.gradient(script.compute_loss(agent, batch, args)[0]), a2c)


@each([ppo_discrete, ppo_continuous])
def test_the_loss_uses_the_chosen_objective_and_value_clip(script, updates):
    calls = updates(script)
    train(script, kwargs=compound(script), learning_rate=0.1)
    agent, _, batch, _, args = calls[1].values()
    policy = policy_of(agent, batch)
    kl = summed(torch.distributions.kl_divergence(policy_of(calls[0]["agent"], batch), policy))
    agent.kl_coef.fill_(3)
    ratio = (summed(policy.log_prob(batch.action)) - batch.old_log_prob).exp()

    def part(name, **changes):
        return script.compute_loss(agent, batch, replace(args, **changes))[1][name]

    penalised = ratio * batch.adv - 3 * kl
    torch.testing.assert_close(part("policy_loss", objective="kl-penalty"), -penalised.mean())
    clipped = script.clipped_objective(ratio, batch.adv, 0.01)
    torch.testing.assert_close(part("policy_loss", clip_coef=0.01), -clipped.mean())
    batch = batch._replace(old_value=batch.target - 100)
    assert near(part("value_loss", clip_vloss=True, vf_clip_coef=10), [0.5 * 90**2], 0.1)
    assert part("value_loss") < 100


@each([ppo_discrete, ppo_continuous])
@pytest.mark.parametrize(("target", "beta"), [(1e-12, 4), (100, 0.25)])
def test_beta_adapts_after_each_rollout(script, target, beta):
    agent, _ = train(script, objective="kl-penalty", kl_target=target, learning_rate=0.01)
    assert agent.kl_coef == beta


@having("Normaliser")
def test_normaliser_equals_the_statistics_of_all_its_samples(script):
    normaliser, samples = script.Normaliser(2), 1000 + 10 * torch.randn(100, 2).double()
    for chunk in samples.split([1, 30, 69]):
        normaliser.observe(chunk)
    torch.testing.assert_close(normaliser.mean, samples.mean(0))
    torch.testing.assert_close(normaliser.var, samples.var(0, correction=0))
    assert near(normaliser(samples).std(0, correction=0), [1, 1])
    assert near(normaliser(t(0, 2000)), [-10, 10])


def rewards(reward, ended):
    """As much of a rollout as a reward scaler reads."""
    ended = ended.bool().view_as(reward)
    return SimpleNamespace(reward=reward.double(), ended=ended, real=torch.ones_like(ended))


@having("RewardScaler")
def test_reward_scaler_restarts_its_return_with_each_episode(script):
    sizes = (1, 0.5) if script.SCRIPT == "ppo_general" else [script.Args(num_envs=1, gamma=0.5)]
    scaler = script.RewardScaler(*sizes)
    scaler(rewards(torch.ones(2, 1), t(0, 0)))  # The return runs on into the next rollout.
    scaled = scaler(rewards(torch.ones(2, 1), t(1, 0)))
    returns = np.array([1, 1.5, 1.75, 1])
    assert near(scaler.returns.mean, [returns.mean()])
    assert near(scaled, [1 / returns.std()] * 2)


def test_reward_scaler_keeps_small_differences_between_large_rewards():
    scaler = ppo_continuous.RewardScaler(ppo_continuous.Args(num_envs=1))
    assert near(scaler(rewards(t([99], [101]), t(1, 1))), [4.95, 5.05])


@each(ON_POLICY)
def test_rewards_that_come_only_at_the_end_stay_apart(script):
    reward = torch.zeros(400, 2)
    reward[-1] = t(100, 80)
    rollout, args = rewards(reward, reward > 0), script.Args(num_envs=2, gamma=0.99)
    high, low = script.RewardScaler(args)(rollout)[-1]
    assert high / low == pytest.approx(1.25) and low > 10


@each(PPO)
@pytest.mark.parametrize(("size", "pieces"), [(8191, 1), (20_000, 3), (100_001, 8)])
def test_a_minibatch_in_pieces_gives_the_step_of_the_whole(
    script, size, pieces, updates, monkeypatch
):
    update, compute_loss, calls, sizes = script.update, script.compute_loss, updates(script), []
    train(script, total_timesteps=16, learning_rate=0.01, max_grad_norm=1e9)
    agent, adam, batch, _, args = calls[1].values()
    rows = torch.randint(16, (size,)).sort().values  # Sorted, so that the pieces differ.
    whole = adam.gradient(compute_loss(agent, script.Batch(*(x[rows] for x in batch)), args)[0])
    monkeypatch.setattr(
        script, "compute_loss", lambda *x: sizes.append(len(x[1].obs)) or compute_loss(*x)
    )
    adam.m.zero_()
    update(agent, adam, batch, rows, args)
    assert (len(sizes), sum(sizes), adam.count) == (pieces, size, 2)
    torch.testing.assert_close(10 * adam.m, whole, rtol=1e-2, atol=2e-4)
