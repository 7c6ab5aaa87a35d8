"""PPO's formulas, against values worked by hand and against torch's own versions."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

import ppo_continuous
import ppo_discrete
from helpers import PPO, each, having, near, t, train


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


def test_diagnostics_worked_values():
    numbers = ppo_continuous.ratio_statistics(t(2, 1).log(), 0.2)
    assert near(numbers["approx_kl"], [(1 - math.log(2)) / 2])
    assert near(numbers["clipfrac"], [0.5])
    assert near(ppo_continuous.explained_variance(t(0, 1), t(0, 2)), [0.75])


def test_gaussian_agrees_with_torch():
    p, q = (ppo_continuous.Gaussian(torch.randn(5, 3), torch.randn(5, 3) / 2) for _ in range(2))
    torch_p, torch_q = (distributions.Normal(x.mean, x.log_std.exp()) for x in (p, q))
    action = p.sample()
    torch.testing.assert_close(p.log_prob(action), torch_p.log_prob(action).sum(-1))
    torch.testing.assert_close(p.entropy(), torch_p.entropy().sum(-1))
    torch.testing.assert_close(p.kl(q), distributions.kl_divergence(torch_p, torch_q).sum(-1))
    draws = ppo_continuous.Gaussian(t(3).expand(20_000, 1), t(0.5).log()).sample()
    assert near(torch.stack([draws.mean(), draws.std()]), [3, 0.5], 0.02)


def test_categorical_agrees_with_torch():
    p, q = (ppo_discrete.Categorical(torch.randn(5, 3)) for _ in range(2))
    torch_p, torch_q = (distributions.Categorical(logits=x.logits) for x in (p, q))
    action = p.sample()
    torch.testing.assert_close(p.log_prob(action), torch_p.log_prob(action))
    torch.testing.assert_close(p.entropy(), torch_p.entropy())
    torch.testing.assert_close(p.kl(q), distributions.kl_divergence(torch_p, torch_q))
    draws = ppo_discrete.Categorical(t(0.1, 0.2, 0.7).log().expand(50_000, 3)).sample()
    assert near(draws.bincount() / 50_000, [0.1, 0.2, 0.7], 0.007)


def test_clipping_and_adam_agree_with_torch():
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    adam = ppo_continuous.Adam(ours.parameters(), 0.01)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5)
    for scale in [0.01, 10, 0.1, 3] * 5:  # Some gradients are clipped, and some are not.
        x = torch.randn(4, 3)
        adam.step(ppo_continuous.clip_norm(adam.gradient(scale * ours(x).square().mean()), 0.5))
        reference.zero_grad()
        (scale * theirs(x).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@each(PPO)
def test_one_epoch_on_one_minibatch_is_a2c(script, updates):
    calls = updates(script)
    train(script, update_epochs=1, num_minibatches=1, ent_coef=0.1, vf_coef=0.3)
    agent, adam, batch, _, args = calls[1].values()
    policy = agent.policy(batch.obs, *([batch.illegal] if script is ppo_discrete else []))
    actor_loss = -(policy.log_prob(batch.action).flatten() * batch.adv).mean()
    critic_loss = 0.5 * (agent.value(batch.obs) - batch.target).square().mean()
    a2c = adam.gradient(actor_loss + 0.3 * critic_loss - 0.1 * policy.entropy().mean())
    torch.testing.assert_close(adam.gradient(script.compute_loss(agent, batch, args)[0]), a2c)


@each([ppo_discrete, ppo_continuous])
def test_the_loss_uses_the_chosen_objective_and_value_clip(script, updates):
    calls = updates(script)
    train(script, learning_rate=0.1)
    agent, _, batch, _, args = calls[1].values()
    policy = agent.policy(batch.obs, *([batch.illegal] if script is ppo_discrete else []))
    old = type(policy)(*([batch.old_logits] if script is ppo_discrete else batch[2:4]))
    ratio = (policy.log_prob(batch.action).flatten() - batch.old_log_prob).exp()

    def part(name, **changes):
        return script.compute_loss(agent, batch, replace(args, **changes))[1][name]

    penalised = ratio * batch.adv - old.kl(policy).flatten()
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


def test_normaliser_equals_the_statistics_of_all_its_samples():
    normaliser, samples = ppo_continuous.Normaliser(2, True), 1000 + 10 * torch.randn(100, 2)
    for chunk in samples.split([1, 30, 69]):
        normaliser.observe(chunk)
    torch.testing.assert_close(normaliser.mean, samples.mean(0))
    torch.testing.assert_close(normaliser.var, samples.var(0, correction=0), rtol=1e-4, atol=0)
    assert near(normaliser(samples).std(0, correction=0), [1, 1], 1e-3)


def test_reward_scaler_restarts_its_return_with_each_episode():
    scaler, ended = ppo_continuous.RewardScaler(1, 0.5), t(0, 0, 1, 0, 0, 1).bool()[:, None]
    scaler(torch.ones(2, 1), ended[:2])  # The return runs on from one rollout into the next.
    scaled = scaler(torch.ones(4, 1), ended[2:])
    returns = np.array([1, 1.5, 1.75] * 2)
    assert near(scaler.returns.mean, [returns.mean()])
    assert near(scaled, [1 / returns.std()] * 4)


def test_reward_scaler_keeps_small_differences_between_large_rewards():
    scaled = ppo_continuous.RewardScaler(1, 0.99)(t([99], [101]), t([1], [1]).bool())
    assert near(scaled, [4.95, 5.05])
