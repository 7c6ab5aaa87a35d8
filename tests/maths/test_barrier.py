"""PPO-B's barrier."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Independent, Normal, kl_divergence

import ppo_b_atari
import ppo_b_mujoco
from helpers import curve, each, near, t, train
from ppo_b_mujoco import barrier_distance, barrier_objective, root_distance

BOTH = [ppo_b_mujoco, ppo_b_atari]
BARRIERS = ["barrier", "kl-barrier", "ratio-barrier"]


def gaussian(mean, std):
    return Independent(Normal(mean, std), 1)


def distance_of(objective, old, new, action):
    batch = ppo_b_mujoco.Batch(None, action, old.log_prob(action), None, None, None)
    return barrier_distance(new, SimpleNamespace(policy=lambda _: old), batch, objective)


@each(BOTH)
def test_worked_value(script):
    new, old = t(0.64).log(), t(0.25).log()
    ratio, distance = script.probability_ratio(new, old), script.root_distance(new, old)
    assert near(script.barrier_objective(ratio, t(1), distance, 1, 0.5), [1.668402])
    assert near(script.barrier_objective(ratio, t(1), distance, 2, 1), [2.56 + 2 * math.log(0.91)])


def test_past_the_wall_the_logarithm_follows_its_tangent():
    distance = t(0.495, 0.5, 0.6, grad=True)
    objective = barrier_objective(t(1), t(0), distance, 1, 0.5)
    assert near(objective - math.log(0.005), [0, -1, -21], 1e-4)
    assert near(torch.autograd.grad(objective.sum(), distance)[0], [-200] * 3, 0.01)


def test_the_three_distances():
    old, new, action = gaussian(t(0), t(1)), gaussian(t(0), t(0.25)), t(0)
    density = 1 / math.sqrt(2 * math.pi)  # The new policy's is four times this.
    assert near(distance_of("barrier", old, new, action), [density])
    assert near(distance_of("ratio-barrier", old, new, action), [1])
    kl_new_from_old = math.log(4) + 1 / 32 - 0.5
    assert near(distance_of("kl-barrier", old, new, action), [kl_new_from_old])


@pytest.mark.parametrize("objective", BARRIERS)
def test_no_gradient_at_the_old_policy(objective):
    old = gaussian(torch.randn(8, 3), torch.randn(8, 3).exp())
    new = [x.clone().requires_grad_() for x in (old.mean, old.stddev)]
    distance = distance_of(objective, old, gaussian(*new), old.sample())
    barrier = barrier_objective(t(0), t(0), distance, 1, 0.5).sum()
    assert all(near(grad, [0] * 24) for grad in torch.autograd.grad(barrier, new))


@given(st.floats(-1e6, 500), st.floats(-1e3, 500), st.floats(-100, 100))
def test_finite_everywhere_and_pointing_back_from_the_wall(new, old, adv):
    log_prob, old_log_prob = t(new, grad=True), t(old)
    distance = root_distance(log_prob, old_log_prob)
    ratio = ppo_b_mujoco.probability_ratio(log_prob, old_log_prob)
    whole = barrier_objective(ratio, t(adv), distance, 1, 0.5)
    assert whole.isfinite()
    assert torch.autograd.grad(whole, log_prob, retain_graph=True)[0].isfinite()
    if distance >= 0.5:
        (push,) = torch.autograd.grad(barrier_objective(ratio, t(0), distance, 1, 0.5), log_prob)
        assert push.sign() == (old_log_prob - log_prob).sign()


@pytest.mark.parametrize("objective", BARRIERS)
@pytest.mark.parametrize("log_std", [-2, -5, -10])
@pytest.mark.parametrize("dimensions", [1, 17])
@pytest.mark.parametrize("stds_away", [4, 1000])
def test_narrow_gaussians_are_pulled_back(objective, log_std, dimensions, stds_away):
    old = gaussian(torch.zeros(dimensions), torch.full((dimensions,), math.exp(log_std)))
    mean = (stds_away * old.stddev).requires_grad_()
    distance = distance_of(objective, old, gaussian(mean, old.stddev), old.mean)
    barrier = barrier_objective(t(0), t(0), distance, 1, 0.5)
    (grad,) = torch.autograd.grad(barrier, mean)
    assert distance > 0.5
    assert barrier.isfinite() and grad.norm().isfinite()
    assert (grad < 0).all()


@pytest.mark.parametrize(
    ("script", "objective"),
    [*((ppo_b_mujoco, name) for name in BARRIERS), *((ppo_b_atari, name) for name in BARRIERS[:2])],
)
def test_the_barrier_holds_the_policy_nearer_than_no_barrier(script, objective):
    def kl(mu):
        rate = 0.02 if script is ppo_b_mujoco else 0.001
        settings = {"objective": objective, "barrier_mu": mu, "learning_rate": rate}
        if script is ppo_b_mujoco:
            settings["init_log_std"] = -2  # Equation 15 grips only where densities are large.
        _, result = train(script, total_timesteps=16, update_epochs=30, vf_coef=0, **settings)
        for tag in "slack_min", "slack_mean", "outside_barrier":
            assert len(curve(result["run_dir"], f"losses/{tag}")) == 1
        return curve(result["run_dir"], "losses/kl")[0][1]

    assert kl(mu=1) < 0.7 * kl(mu=0)


@each(BOTH)
def test_slack_statistics(script, monkeypatch):
    distance = t(0, 0.2, 0.5, 0.9).repeat(4)
    monkeypatch.setattr(script, "root_distance", lambda *_: distance)
    _, result = train(script, total_timesteps=16, update_epochs=1, barrier_delta=0.5)
    for tag, value in ("slack_min", -0.4), ("slack_mean", 0.1), ("outside_barrier", 0.5):
        assert curve(result["run_dir"], f"losses/{tag}") == [(16, pytest.approx(value))]


def test_atari_objectives_and_what_each_anneals(updates):
    calls = updates(ppo_b_atari)
    train(ppo_b_atari, learning_rate=0.001, barrier_delta=0.5)
    assert [float(call["alpha"]) for call in calls] == [1, 1, 0.5, 0.5]
    rates = [call["optimizer"].param_groups[0]["lr"] for call in calls]
    assert rates == pytest.approx([1e-3, 1e-3, 5e-4, 5e-4])
    agent, _, _, batch, _, args = calls[1].values()
    played = calls[0]["agent"]
    policy, old = agent(batch.obs)[0], played(batch.obs)[0]
    new_p, old_p = policy.log_prob(batch.action).exp(), batch.old_log_prob.exp()
    gain, entropy = new_p / old_p * batch.adv, policy.entropy().mean()
    expected = {
        "barrier": (gain + (0.5 - (new_p.sqrt() - old_p.sqrt()) ** 2).log(), 0.001),
        "kl-barrier": (gain + (0.5 - kl_divergence(policy, old)).log(), 0.001),
        "clip": (gain.minimum((new_p / old_p).clamp(0.99, 1.01) * batch.adv), 0.01),
    }
    for name, (objective, ent_coef) in expected.items():
        settings = replace(args, objective=name, vf_coef=0)
        loss, _ = ppo_b_atari.compute_loss(agent, played, batch, torch.tensor(0.1), settings)
        torch.testing.assert_close(loss, -objective.mean() - ent_coef * entropy)
