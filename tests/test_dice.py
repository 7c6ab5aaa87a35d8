"""DiCE: its formulas, its batched team, and how the team shares."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dice_ppo
import dice_sac
import ppo_continuous
import toy_envs
from helpers import DICE, curve, each, near, same_state, t, tiny, train


def test_two_side_clip_worked_values():
    assert near(dice_ppo.two_side_clip(t(5, 0.5, 5), t(-1, -1, 1), 0.2), [-1.2, -0.5, 1.2])


@each(DICE)
def test_worked_values(script):
    assert near(script.diversity_reward(t(1, 0), t([1, 0], [0, 2])), [1.25])
    assert near(script.delayed_update(t(1), t(3), 0.005), [1.01])
    task, diversity = (
        t([1, 0], [2, 0], [1, 2], [1, 2], [0, 0]),
        t([0, 3], [0, 1], [0, 0], [-2, -4], [1, 1]),
    )
    assert near(script.fuse_gradients(task, diversity), [0.5, 0.5, 0.75, 0.75, 1, 2, 0, 0, 0, 0])


@given(st.integers(0, 10**6), st.floats(-8, 8), st.sampled_from([0, 1, -1, -1e3, -1e8]))
def test_the_fused_gradient_opposes_neither(seed, log_scale, likeness):
    task, noise = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(seed))
    diversity = 10**log_scale * (noise + likeness * task)
    fused = dice_ppo.fuse_gradients(task, diversity)
    assert fused.isfinite().all()
    for gradient in task, diversity:
        assert ((fused * dice_ppo.unit(gradient)).sum(-1) >= -1e-6 * task.norm(dim=-1)).all()


@pytest.mark.parametrize("network", [dice_ppo.TeamMLP, dice_sac.MixedMLP])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_the_batched_team_equals_separate_networks(network, activation):
    args = dice_sac.Args(num_agents=3, hidden_size=8, precision="float32", activation=activation)
    team = network(4, 2, args, last_gain=1)
    singles = [ppo_continuous.mlp(4, 2, args, last_gain=1) for _ in range(3)]
    for k, single in enumerate(singles):
        for layer, weight in zip(single[::2], team.weights, strict=True):
            layer.weight.data = weight[k].T.detach().clone()
    adam = dice_ppo.TeamAdam(team.parameters(), 0.01)
    references = [torch.optim.Adam(single.parameters(), 0.01, eps=1e-5) for single in singles]
    for _ in range(4):
        x = torch.randn(3, 5, 4) * t(0.01, 1, 100).view(3, 1, 1)  # Only some get clipped.
        separate = torch.stack([single(x[k]) for k, single in enumerate(singles)])
        torch.testing.assert_close(team(x), separate, rtol=1e-4, atol=1e-4)
        adam.step(dice_ppo.clip_norm(adam.gradient(team(x).square().mean((1, 2))), 0.5))
        for k, (single, reference) in enumerate(zip(singles, references, strict=True)):
            reference.zero_grad()
            single(x[k]).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(single.parameters(), 0.5)
            reference.step()


def team_and_rollout(**changes):
    args = dice_ppo.Args(**tiny(dice_ppo, num_envs=4, **changes))
    team = dice_ppo.Team(dice_ppo.make_env(args), args)
    envs = dice_ppo.make_envs(args, lambda env: dice_ppo.FlatEnv(env, team.features))
    return team, dice_ppo.collect(team, envs, envs.reset(seed=0)[0], args.num_steps)[0], args


def estimate(team, rollout, args):
    own = dice_ppo.judge_task(team, rollout, args)
    return dice_ppo.judge_diversity(team, dice_ppo.share(own) if args.collaborate else own, args)


def learn(team, rollout, args, steps=3):
    team = deepcopy(team)
    actor_adam = dice_ppo.TeamAdam([*team.actor.parameters(), team.log_std], 0.003)
    critic_adam = dice_ppo.TeamAdam(team.critic.parameters(), 0.003)
    batch = estimate(team, rollout, args)
    for _ in range(steps):
        dice_ppo.update(
            team, actor_adam, critic_adam, batch, torch.arange(batch.adv.shape[1]), args
        )
    return team


@pytest.mark.parametrize("collaborate", [False, True])
def test_only_collaboration_lets_one_agents_data_move_another(collaborate):
    settings = {"collaborate": collaborate, "diversity": False, "max_grad_norm": 0.01}
    team, rollout, args = team_and_rollout(norm_adv=True, **settings)
    other = rollout._replace(reward=rollout.reward * t(1, 1, -50, -50))  # Agent 1's environments.
    a, b = learn(team, rollout, args), learn(team, other, args)
    first, second = (
        [torch.equal(x[k], y[k]) for x, y in zip(a.parameters(), b.parameters(), strict=True)]
        for k in (0, 1)
    )
    assert not all(second)
    assert all(first) != collaborate


def test_a_shared_sample_keeps_its_collectors_log_prob_and_advantage():
    team, rollout, args = team_and_rollout()
    team.log_std.data[1] += 1
    batch = estimate(team, rollout, args)
    for n in range(4):
        k, rows = n // 2, slice(8 * n, 8 * n + 8)
        obs, action, reward, next_obs, terminated, ended = (x[:, n] for x in rollout)
        value, next_value = (team.critic(x.expand(2, -1, -1))[k, :, 0] for x in (obs, next_obs))
        adv = dice_ppo.gae(
            reward, value, next_value, terminated, ended, args.gamma, args.gae_lambda
        )
        log_prob = team.policy(obs.expand(2, -1, -1)).log_prob(action)[k]
        for learner in range(2):
            torch.testing.assert_close(batch.obs[learner, rows], obs)
            torch.testing.assert_close(batch.old_log_prob[learner, rows], log_prob)
            torch.testing.assert_close(batch.adv[learner, rows], adv)


@pytest.mark.parametrize("collaborate", [True, False])
def test_diversity_return_is_cut_at_episode_ends(collaborate):
    team, rollout, args = team_and_rollout(env="Counter", gamma=0.5, collaborate=collaborate)
    for network, means in (team.actor, t(1, 4)), (team.target_actor, t(1, 3)):
        network.weights[2].data.zero_()
        network.biases[2].data = means.view(2, 1, 1)
    batch = estimate(team, rollout, args)
    sums = t(1.75, 1.5, 1, 1.75, 1.5, 1, 1.5, 1).repeat(4 if collaborate else 2)
    torch.testing.assert_close(batch.diversity_adv, t([2], [5]) * sums)
    centred = estimate(team, rollout, replace(args, center_diversity=True))
    torch.testing.assert_close(centred.diversity_adv, t([2], [5]) * (sums - sums.mean()))


def test_the_two_losses_worked_values():
    team, rollout, args = team_and_rollout(clip_coef=0.2, kl_coef=3)
    batch = estimate(team, rollout, args)
    policy, ones = team.policy(batch.obs), torch.ones_like(batch.adv)
    batch = batch._replace(
        old_output=policy.mean + policy.log_std.exp(),  # A KL of 0.5.
        old_log_prob=policy.log_prob(batch.action) - math.log(5),  # A ratio of 5.
        adv=-ones,
        diversity_adv=2 * ones,
    )
    losses = dice_ppo.actor_losses(team, batch, args)
    assert near(losses["policy_loss"], [1.2 + 1.5] * 2)
    assert near(losses["diversity_loss"], [-2.4] * 2)
    losses = dice_ppo.actor_losses(team, batch, replace(args, two_side_clip=False))
    assert near(losses["policy_loss"], [5 + 1.5] * 2)


@pytest.mark.parametrize(("actions", "cost"), [("lopsided", 0.5**2 + 2**2), ("unbounded", 0)])
def test_only_the_task_of_an_agent_that_aims_past_a_bound_pays(actions, cost):
    team, rollout, args = team_and_rollout(kwargs={"actions": actions})
    team.actor.weights[2].data.zero_()
    team.actor.biases[2].data[:, 0] = t([0.9, -1], [1.5, -3])
    batch = estimate(team, rollout, args)
    off, on = (dice_ppo.actor_losses(team, batch, replace(args, bound_coef=x)) for x in (0, 2))
    assert near(on["policy_loss"] - off["policy_loss"], [0, 2 * cost], 1e-4)
    assert torch.equal(on["diversity_loss"], off["diversity_loss"])


def test_the_normed_critics_equal_separate_ones_of_ppo():
    team, _, _ = team_and_rollout(diversity_value_network=True)
    obs = torch.randn(2, 5, 1)
    for critic in team.critic, team.diversity_critic:
        for k in range(2):
            single = ppo_continuous._norm_mlp(1, 1, ppo_continuous.Args(hidden_size=4), 1)
            for layer, weight, bias in zip(single[::3], critic.weights, critic.biases, strict=True):
                layer.weight.data, layer.bias.data = weight[k].T, bias.data[k, 0].normal_()
            torch.testing.assert_close(critic(obs)[k], single(obs[k]))


def test_the_critics_step_by_their_multiple(updates):
    calls = updates(dice_ppo)
    one_step = {"total_timesteps": 16, "update_epochs": 1, "learning_rate": 0.01}
    team, _ = train(dice_ppo, critic_lr_scale=4, **one_step)
    # Adam's first step is as long as its step size, wherever the gradient is not tiny.
    for name, size in ("actor", 0.01), ("critic", 0.04):
        new, old = (getattr(x, name).biases[2] for x in (team, calls[0]["team"]))
        assert (new - old).abs().max().item() == pytest.approx(size, rel=0.02)


def test_each_agent_starts_with_noise_of_the_given_length():
    team, _, _ = team_and_rollout(kwargs={"actions": "matrix"}, init_noise=2)
    assert near(team.log_std.exp().norm(dim=-1), [2, 2])


class Walk(toy_envs.Counter):
    """Two steps, of which the first chooses where the second is. It never pays."""

    def step(self, action):
        self.steps += 1
        return np.float32(action), 0, self.steps == 2, False, {}


def test_the_diversity_gradient_moves_two_close_agents_apart():
    args = dice_ppo.Args(
        **tiny(dice_ppo, num_envs=40, num_steps=200, init_log_std=-0.5, center_diversity=True)
    )
    team = dice_ppo.Team(Walk(), args)
    envs = dice_ppo.make_envs(args, lambda _: dice_ppo.FlatEnv(Walk(), team.features))
    # The agents agree in states below 0 and differ a little above, so diversity lies that way.
    for weight in team.actor.weights:
        weight.data.zero_()
    team.actor.weights[0].data[:, 0, 0], team.actor.biases[0].data[:, 0, 0] = 3, -1
    team.actor.weights[1].data[:, 0, 0], team.actor.weights[2].data[:, 0, 0] = 1, t(0.05, -0.05)
    team.actor.biases[2].data[:, 0, 0] = t(0.05, -0.05) * math.tanh(1)
    dice_ppo.follow(team.target_actor, team.actor, 1)

    def play():
        rollout, _ = dice_ppo.collect(team, envs, envs.reset(seed=0)[0], args.num_steps)
        means = team.actor(rollout.obs.view(1, -1, 1).expand(2, -1, -1))
        return (means[0] - means[1]).square().mean(), estimate(team, rollout, args)

    before, batch = play()
    adam = dice_ppo.TeamAdam([team.actor.biases[2]], 0.05)
    for _ in range(6):
        adam.step(adam.gradient(dice_ppo.actor_losses(team, batch, args)["diversity_loss"]))
    assert play()[0] > 1.2 * before


@each(DICE)
def test_the_update_steps_along_the_fused_gradient(script, updates):
    calls = updates(script)
    train(script, **{"max_grad_norm": 1e9} if script is dice_ppo else {})
    team, adam, _, batch, extra, args = call = list(calls[-1].values())
    if script is dice_ppo:
        losses = script.actor_losses(team, batch, args)
    else:
        losses = script.compute_losses(team, batch, extra, args)
    task = adam.gradient(losses["policy_loss" if script is dice_ppo else "actor_loss"])
    diversity = adam.gradient(losses["diversity_loss"])
    fused = script.fuse_gradients(task, diversity, args.diversity_weight)
    adam.m.zero_()
    script.update(*call)
    torch.testing.assert_close(10 * adam.m, fused, rtol=1e-3, atol=1e-7)
    assert not torch.allclose(fused, task)


@pytest.mark.parametrize("delayed", [True, False])
def test_targets_move_once_a_rollout(delayed, updates):
    calls = updates(dice_ppo)
    team, _ = train(
        dice_ppo, total_timesteps=16, tau=0.25, delayed_update=delayed, learning_rate=0.1
    )
    first, share = calls[0]["team"].actor.weights[0], 0.25 if delayed else 1
    expected = first + share * (team.actor.weights[0] - first)
    torch.testing.assert_close(team.target_actor.weights[0], expected)


def by_hand(team, raw, args):
    """Each agent's first gradient, from the paper's formulas, sample by sample in plain loops."""
    size, steps, share = team.size, args.num_steps, args.num_envs // team.size

    def at(network, k, obs):
        return network(obs.expand(size, -1, -1))[k]

    def policy(k, obs):
        out = at(team.actor, k, obs)
        if team.discrete:
            return torch.distributions.Categorical(logits=out)
        normal = torch.distributions.Normal(out, team.log_std[k].exp())
        return torch.distributions.Independent(normal, 1)

    def advantage(reward, critic, k, n, lam):
        value, later = (
            at(critic, k, x[:, n])[:, 0] if critic else 0 * reward for x in (raw.obs, raw.next_obs)
        )
        total, found = 0, []
        for i in reversed(range(steps)):
            delta = reward[i] + args.gamma * later[i] * (not raw.terminated[i, n]) - value[i]
            total = delta + args.gamma * lam * total * (not raw.ended[i, n])
            found.insert(0, total)
        return torch.stack(found).detach()

    gradients = []
    for k in range(size):
        columns = []
        for n in range(args.num_envs) if args.collaborate else range(k * share, (k + 1) * share):
            obs, collector = raw.obs[:, n], n // share
            action = raw.action[:, n, 0] if team.discrete else raw.action[:, n]
            with torch.no_grad():
                old = policy(collector, obs)
                gaps = [at(team.actor, k, obs) - at(team.target_actor, j, obs) for j in range(size)]
            reward = torch.stack(gaps).square().mean((0, 2))
            critic = getattr(team, "diversity_critic", None)
            columns.append(
                [
                    (policy(k, obs).log_prob(action) - old.log_prob(action)).exp(),
                    torch.distributions.kl_divergence(old, policy(k, obs)),
                    advantage(raw.reward[:, n], team.critic, collector, n, args.gae_lambda),
                    advantage(reward, critic, k, n, args.gae_lambda if critic else 1),
                ]
            )
        ratio, kl, *advs = map(torch.cat, zip(*columns, strict=True))
        if args.center_diversity:
            advs[1] = advs[1] - advs[1].mean()
        if args.norm_adv:
            advs = [(x - x.mean()) / x.std(correction=0) for x in advs]
        gains = [ratio.clamp(max=1 + args.clip_coef) * adv for adv in advs]
        if not args.two_side_clip:
            clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            gains = [(ratio * adv).minimum(clipped * adv) for adv in advs]
        adam = dice_ppo.TeamAdam([*team.actor.parameters(), team.log_std], 0)
        task, diversity = (adam.gradient(-x.mean())[k] for x in (gains[0] - kl, gains[1]))
        fused = dice_ppo.fuse_gradients(task, diversity, args.diversity_weight)
        gradients.append(fused if args.diversity else task)
    return torch.stack(gradients)


@pytest.mark.parametrize(
    "ablation",
    [
        {},
        {"collaborate": False},
        {"diversity": False},
        {"two_side_clip": False},
        {"norm_adv": True},
        {"diversity_value_network": True},
        {"center_diversity": True},
        {"diversity_weight": 1},
        {"num_agents": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("actions", ["box", "offset"])
def test_every_ablation_takes_the_step_that_its_formulas_give(ablation, actions, monkeypatch):
    settings = {"norm_obs": False, "norm_reward": False, "max_grad_norm": 1e9, "clip_coef": 0.05}
    settings |= {"bound_coef": 0.0, "total_timesteps": 32, "kwargs": {"actions": actions}}
    team, _, args = team_and_rollout(**settings | ablation)
    for weight in team.parameters():  # So that the agents and their slow copies all differ.
        weight.data += 0.2 * torch.randn_like(weight)
    first, rollouts, steps, collect = deepcopy(team), [], [], dice_ppo.collect
    monkeypatch.setattr(dice_ppo, "collect", lambda *x: rollouts.append(collect(*x)) or rollouts[0])
    monkeypatch.setattr(dice_ppo.TeamAdam, "step", lambda _, grad: steps.append(grad))
    next(
        dice_ppo.learn(team, dice_ppo.vectorise(lambda: dice_ppo.make_env(args), team, args), args)
    )
    expected = by_hand(first, rollouts[0][0], args)
    torch.testing.assert_close(steps[1], expected, rtol=1e-3, atol=1e-5)  # The critics' is first.


@each(DICE)
def test_the_diversity_weight(script, updates):
    task, diversity = t([1, 0], [1, 0]), t([0, 3], [-4, 3])
    # In the second row, d is (0.84, 0.12) / 0.8485, and diversity's reach along it counts as 0.
    assert near(script.fuse_gradients(task, diversity, 0.2), [0.76923, 0.15385, 0.49, 0.07])
    weights = [train(script, diversity_weight=w)[0].actor.state_dict() for w in (1, 0.2)]
    assert not same_state(*weights)


@each(DICE)
def test_a_weight_above_1_never_steps_against_the_task(script):
    # d is along (-0.2, 0.9), so p < 0, and g is the task's projection on that line.
    assert near(script.fuse_gradients(t(1, 0), t(-4, 3), 1.5), [0.04 / 0.85, -0.18 / 0.85])


@each(DICE)
def test_the_best_agent_is_reported_and_plays(script):
    team, result = train(script, "Counter", {"pay_by_copy": True})
    assert [agent["reward_100"] for agent in result["agents"]] == [3, 6]
    assert (result["best_agent"], result["reward_100"], result["mean_reward_100"]) == (1, 6, 4.5)
    folder = result["run_dir"]
    for tag, value in (
        ("agent_0/episodic_return", 3),
        ("charts/best_reward_100", 6),
        ("charts/mean_reward_100", 4.5),
    ):
        assert curve(folder, tag)[-1][1] == value
    assert all(
        curve(folder, f"losses/{tag}") for tag in ("entropy", "diversity", "gradient_cosine")
    )
    best, first, second = (script.load(folder, agent=k).act(np.ones(1)) for k in (None, 0, 1))
    assert team.act(np.ones(1)) == best == second != first


def filled_replay(agents=5, steps=50, **changes):
    """Observation and reward name the buffer and the step."""
    args = dice_sac.Args(
        **tiny(dice_sac, num_agents=agents, num_envs=agents, total_timesteps=1000, **changes)
    )
    replay = dice_sac.Replay(dice_sac.Team(dice_sac.make_env(args), args), args)
    for step in range(steps):
        zeros = np.zeros(agents)
        replay.add(np.arange(agents), zeros, zeros + step + 1, zeros, zeros)
    return replay


@pytest.mark.parametrize("share", ["batch", "buffer"])
def test_sharing_draws_evenly_and_only_share_batch_gives_one_batch(share):
    batch = filled_replay().sample(256, share)
    for obs in batch.obs:
        assert sorted(obs.flatten().long().bincount().tolist()) == [51, 51, 51, 51, 52]
    assert batch.reward.min() >= 1  # No empty slot.
    assert [torch.equal(batch.reward[0], row) for row in batch.reward[1:]] == [share == "batch"] * 4


def test_replay_is_a_float32_ring():
    replay = filled_replay(agents=2, steps=7, buffer_size=6)
    assert (replay.data.dtype, replay.data.shape) == (torch.float32, (2, 3, 5))
    assert set(replay.sample(100, "batch").reward.flatten().tolist()) == {5, 6, 7}


def test_sac_log_probability_worked_values():
    mean = t([0], [0], [0], grad=True)
    action, log_prob = dice_sac.squash(mean, torch.zeros(3, 1), t([0], [1], [20]))
    assert near(action, [0, math.tanh(1), 1])
    assert near(log_prob, [-0.9189, -0.5514, -162.305], 1e-3)
    assert torch.autograd.grad(log_prob.sum(), mean)[0].isfinite().all()


def test_temperature_rises_only_below_the_target_entropy():
    log_alpha = t([0], [0], grad=True)
    loss = dice_sac.temperature_loss(log_alpha, t([3], [-0.5]), target_entropy=-1)
    assert near(torch.autograd.grad(loss.sum(), log_alpha)[0], [-2, 1.5])


def test_sac_losses_worked_values():
    """Every network is a constant, and the noise is 0, so ln pi is -0.9189."""
    args = dice_sac.Args(**tiny(dice_sac, gamma=0.5, init_alpha=2, target_entropy=-1))
    team = dice_sac.Team(dice_sac.make_env(args), args)
    constants = {
        team.actor: 0,
        team.target_actor: math.atanh(0.5),
        **dict(zip([*team.critics.twins, team.critics.diversity], [3, 1, 2], strict=True)),
        **dict(
            zip([*team.target_critics.twins, team.target_critics.diversity], [4, 6, 8], strict=True)
        ),
    }
    for network, value in constants.items():
        network.weights[2].data.zero_()
        network.biases[2].data.fill_(value)
    x = torch.zeros(2, 1, 1)
    batch = dice_sac.Batch(x, x, torch.ones(2, 1), x, terminated=t([0], [1]))
    losses = dice_sac.compute_losses(team, batch, torch.zeros(2, 2, 1, 1), args)
    targets = [1 + 0.5 * (4 + 2 * 0.9189), 1]
    assert near(losses["qf_loss"], [(3 - y) ** 2 + (1 - y) ** 2 for y in targets], 1e-3)
    assert near(losses["actor_loss"], [-2 * 0.9189 - 1] * 2, 1e-3)
    assert near(losses["alpha_loss"], [math.log(2) * (0.9189 + 1)] * 2, 1e-3)
    targets = [0.25 + 0.5 * (8 + 2 * 0.9189), 0.25]
    assert near(losses["diversity_qf_loss"], [(2 - y) ** 2 for y in targets], 1e-3)
    assert near(losses["diversity_loss"], [-2 * 0.9189 - 2] * 2, 1e-3)


@pytest.mark.parametrize(("size", "used"), [(2, 2), (5, 5), (100, 5)])
def test_sac_takes_only_the_actors_diversity_gradient_from_a_few_samples(size, used):
    args = dice_sac.Args(**tiny(dice_sac, diversity_batch_size=size))
    team = dice_sac.Team(dice_sac.make_env(args), args)
    obs, zeros = torch.randn(2, 5, 1, requires_grad=True), torch.zeros(2, 5)
    batch = dice_sac.Batch(obs, zeros[..., None], zeros, obs.detach(), terminated=zeros)
    losses = dice_sac.compute_losses(team, batch, torch.randn(2, 2, 5, 1), args)
    for name, count in ("diversity_loss", used), ("diversity_qf_loss", 5), ("actor_loss", 5):
        (grad,) = torch.autograd.grad(losses[name].sum(), obs, retain_graph=True)
        assert (grad != 0).any(0).flatten().tolist() == [i < count for i in range(5)]


def test_sac_slow_copies_follow_after_each_update(updates):
    calls = updates(dice_sac)
    train(dice_sac, tau=0.25, learning_rate=0.1)
    before, after = calls[0]["team"].state_dict(), calls[1]["team"].state_dict()
    for name in (name for name in after if name.startswith("target_")):
        expected = 0.75 * before[name] + 0.25 * after[name.removeprefix("target_")]
        torch.testing.assert_close(after[name], expected)


@pytest.mark.parametrize(("rate", "count"), [(None, 12), (2, 48), (0.25, 6)])
def test_sac_updates_per_step(rate, count, updates):
    calls = updates(dice_sac)
    train(dice_sac, updates_per_step=rate)
    assert len(calls) == count


@each(DICE)
def test_what_a_checkpoint_holds_does_not_depend_on_the_device(script):
    args = script.Args(**tiny(script))
    teams = [script.Team(script.make_env(args), args).to(device) for device in ("cpu", "meta")]
    on_cpu, elsewhere = (script.TeamScoreboard(team, 2).state_dict().keys() for team in teams)
    assert on_cpu == elsewhere
