"""Lessons 7 and 8, which are there to be copied."""

import io
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from test_lessons import CONTINUOUS, Line, definitions, line, run_copy, same, shake
from torch.nn.utils import parameters_to_vector

import ppo_b_atari
import ppo_continuous
from helpers import curve, load_lesson

complete, atari = load_lesson("7_complete_ppo"), load_lesson("8_atari")


# ---- Lesson 7 ------------------------------------------------------------------------------------


def played(**settings):
    args = complete.Args(env_id=line("7"), num_envs=6, num_steps=12, **settings)
    envs = complete.make_envs(args)
    agent = complete.Agent(envs)
    return agent, complete.collect(agent, envs, envs.reset(seed=0)[0], 12)[0], args


def test_the_normaliser_has_the_statistics_of_all_that_it_saw():
    normalise, obs = complete.Normaliser(3), torch.randn(30_000, 3) * torch.tensor([1e-5, 5, 0])
    obs += torch.tensor([0, 1000, 24.01])
    obs[10_000:] += torch.tensor([2e-5, -30, 0])
    for part in obs.split([7000, 3000, 20_000]):
        normalise.learn(part)
    seen = normalise(obs)
    assert seen.mean(0).tolist() == pytest.approx([0, 0, 0], abs=1e-3)
    assert seen.std(0).tolist() == pytest.approx([1, 1, 0], abs=1e-3)
    assert normalise(torch.tensor([1e6, -1e6, 25.01])).tolist() == [10, -10, 1]


def test_a_loaded_normaliser_goes_on_from_all_that_it_had_seen():
    first, loaded = complete.Normaliser(1), complete.Normaliser(1)
    first.learn(torch.zeros(3, 1))
    loaded.load_state_dict(first.state_dict())
    loaded.learn(torch.full((1, 1), 4.0))
    assert (loaded.mean.item(), loaded.var.item()) == (1, 3)


def test_the_advantages_and_the_loss_are_the_scripts():
    weights = {"ent_coef": 0.03, "vf_coef": 0.7}
    agent, rollout, args = played(**weights)
    weights |= {"gamma": args.gamma, "gae_lambda": args.gae_lambda}
    their_args = ppo_continuous.Args(norm_obs=False, bound_coef=0, **weights)
    theirs = ppo_continuous.Agent(gym.make(args.env_id), their_args)
    theirs.actor, theirs.critic, theirs.log_std = agent.actor, agent.critic, agent.log_std
    with torch.no_grad():
        batch = complete.estimate(
            agent, rollout, agent.policy(rollout.obs).log_prob(rollout.action), args
        )
    their_batch = ppo_continuous.estimate(
        theirs, ppo_continuous.Rollout(*rollout, torch.ones_like(rollout.ended)), their_args
    )
    same(batch.adv, their_batch.adv)
    same(batch.target, their_batch.target)
    shake(agent)
    loss, numbers = complete.compute_loss(agent, batch, args)
    same(loss, ppo_continuous.compute_loss(theirs, None, their_batch, their_args)[0])
    measures = ppo_continuous.diagnose(theirs, None, their_batch, their_args)
    for name in "approx_kl", "clipfrac":
        assert numbers[name] > 0
        same(numbers[name], measures[name].float().mean())


@pytest.mark.parametrize(("target_kl", "epochs"), [(None, 3), (1e-9, 1)])
def test_each_epoch_has_new_advantages_and_the_old_policy_until_the_kl_stops_them(
    monkeypatch, target_kl, epochs
):
    agent, rollout, args = played(update_epochs=3, target_kl=target_kl)
    old_log_prob = agent.policy(rollout.obs).log_prob(rollout.action).flatten()
    batches, estimate = [], complete.estimate
    monkeypatch.setattr(
        complete, "estimate", lambda *x: batches.append(estimate(*x)) or batches[-1]
    )
    complete.update(agent, torch.optim.Adam(agent.parameters(), 0.01), rollout, args)
    assert len({batch.target.sum().item() for batch in batches}) == len(batches) == epochs
    same(batches[-1].old_log_prob, old_log_prob)


def test_a_long_gradient_is_shortened():
    agent, rollout, args = played(update_epochs=1, num_minibatches=1, max_grad_norm=0.05)
    before = parameters_to_vector(agent.parameters())
    complete.update(agent, torch.optim.SGD(agent.parameters(), 1), rollout, args)
    same((parameters_to_vector(agent.parameters()) - before).norm(), torch.tensor(0.05))


def test_it_learns_logs_and_saves_an_agent_that_plays():
    """On the line, standing still earns -5, and the best play -1.5."""
    args = complete.Args(
        line("7"), total_timesteps=4000, num_envs=20, num_steps=10, gamma=0.9, run_dir="run"
    )
    _, returns = complete.train(args)
    assert np.mean(returns[:40]) < -4 < -3.3 < np.mean(returns[-100:])
    assert len(curve("run", "charts/episodic_return")) == len(curve("run", "losses/entropy")) == 20
    scores = complete.play("run", episodes=3)
    assert len(scores) == 3 and min(scores) > -3
    saved = Path("run/agent.pt").read_bytes()
    assert torch.load(io.BytesIO(saved))["agent"]["normalise.var"] != 1
    with pytest.raises(SystemExit, match="run is in use"):
        complete.train(args)
    assert Path("run/agent.pt").read_bytes() == saved


@pytest.mark.parametrize("name", [*CONTINUOUS, "7_complete_ppo"])
@pytest.mark.parametrize(
    "actions",
    [
        gym.spaces.Box(np.float32([[0, 1], [2, 3]]), 4),
        gym.spaces.Box(0, 2, ()),
        gym.spaces.Box(0.1, 0.7, (2,), np.float64),
        gym.spaces.Box(0.1, 0.7, (2,)),
    ],
    ids=["matrix", "scalar", "float64", "float32"],
)
def test_actions_of_any_shape_reach_their_bounds_and_never_pass_them(name, actions, monkeypatch):
    lesson, seen = load_lesson(name), []
    spec = gym.envs.registration.EnvSpec("Odd-v0", lambda: Line(actions, last_step=5))
    monkeypatch.setitem(gym.registry, "Odd-v0", spec)
    step = Line.step  # It rejects an action outside its space.
    monkeypatch.setattr(Line, "step", lambda env, x: seen.append(x) or step(env, np.asarray(x)))
    args = lesson.Args("Odd-v0", num_envs=5, num_steps=8, total_timesteps=40, update_epochs=1)
    assert lesson.train(args)[1]
    envs = lesson.make_envs(args)
    envs.reset(seed=0)
    for drawn, bound in (-9, actions.low), (9, actions.high):
        envs.step(np.full((5, bound.size), drawn, np.float32))
        assert seen[-1] == pytest.approx(bound)


def test_play_ends_on_a_task_that_does_not(monkeypatch, capsys):
    spec = gym.envs.registration.EnvSpec("Endless-v0", lambda: Line(gym.spaces.Box(0, 2, (2,))))
    monkeypatch.setitem(gym.registry, "Endless-v0", spec)
    monkeypatch.setattr(Line, "step", lambda *_: (np.float32([0]), -2, False, False, {}))
    complete.train(complete.Args("Endless-v0", num_steps=4, total_timesteps=64, run_dir="run"))
    assert complete.play("run", limit=50) == [-100]
    assert "not ended in 50 steps" in capsys.readouterr().out


def test_a_copy_takes_cleanrls_flags_and_shows_its_agent_in_a_window(monkeypatch, capsys):
    flags = """--env-id Pendulum-v1 --seed 2 --total-timesteps 4e2 --learning-rate 3e-4 --num-envs 1
    --num-steps 200 --no-anneal-lr --gamma 0.99 --gae-lambda 0.95 --num-minibatches 2 --no-norm-adv
    --update-epochs 2 --clip-coef 0.1 --ent-coef 0.01 --vf-coef 1 --max-grad-norm 1
    --target-kl None"""
    run_copy("7_complete_ppo", flags, monkeypatch)
    assert "Mean return of the last 2 episodes: -" in capsys.readouterr().out
    (folder,), modes = Path("runs").iterdir(), []
    pendulum = "gymnasium.envs.classic_control.PendulumEnv"
    monkeypatch.setattr(f"{pendulum}.render", lambda env: modes.append(env.render_mode))
    complete.play(folder, True, 1)
    assert modes.count("human") > 200


# ---- Lesson 8 ------------------------------------------------------------------------------------


class Short(gym.Env):
    """A screen that shows the step. Each pays 10, and the second is the last."""

    observation_space = gym.spaces.Box(0, 255, (4, 60, 60), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, **_):
        self.steps = 0
        return np.zeros((4, 60, 60), np.uint8), {}

    def step(self, action):
        self.steps += 1
        over, frames = self.steps == 2, np.full((4, 60, 60), 100 * self.steps, np.uint8)
        return frames, 10, over and self.terminates, over and not self.terminates, {}


class DenseFinalObs(gym.vector.VectorWrapper):
    """As ale-py gives it: one array, and not an array of arrays."""

    def step(self, actions):
        *rest, info = super().step(actions)
        return *rest, info | {key: np.stack(x) for key, x in info.items() if key == "final_obs"}


def test_atari_learns_from_signs_bootstraps_at_a_time_limit_and_reports_true_scores():
    games = [lambda: Short(True), lambda: Short(False)]
    envs = DenseFinalObs(gym.vector.SyncVectorEnv(games, autoreset_mode="SameStep"))
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    agent = atari.Agent(envs, 20)
    shake(agent)
    rollout, _, returns = atari.collect(agent, envs, envs.reset()[0], 4)
    assert returns == [20] * 4 and rollout.obs.dtype == torch.uint8
    batch = atari.estimate(rollout, atari.Args(gamma=0.5, gae_lambda=1))
    last = agent(torch.full((1, 4, 60, 60), 200))[1].item()
    same(batch.target.float(), torch.tensor([1.5, 1.5 + last / 4, 1, 1 + last / 2] * 2))
    same(batch.old_log_prob, agent(batch.obs)[0].log_prob(batch.action))


@pytest.mark.parametrize("objective", ["clip", "barrier"])
def test_ataris_network_and_loss_are_the_scripts(objective):
    names = "objective", "clip_coef", "barrier_mu", "barrier_delta", "ent_coef", "motion_gain"
    names += ("vf_coef",)
    args = atari.Args(objective=objective, num_envs=1)
    their_args = ppo_b_atari.Args(precision="float32", **{x: getattr(args, x) for x in names})
    theirs = ppo_b_atari.Agent(Short(True), their_args)
    shake(theirs.actor, 0.02)
    ours = atari.Agent(gym.vector.SyncVectorEnv([lambda: Short(True)]), args.motion_gain)
    ours.load_state_dict(theirs.state_dict())
    obs, action = torch.randint(256, (32, 4, 60, 60), dtype=torch.uint8), torch.randint(3, (32,))
    old_logits, (adv, target) = torch.randn(32, 3), torch.randn(2, 32)
    old_log_prob = ppo_b_atari.Categorical(logits=old_logits).log_prob(action)
    batch = ppo_b_atari.Batch(obs.permute(0, 2, 3, 1), action, old_log_prob, target, adv, target)
    loss = atari.compute_loss(ours, atari.Batch(obs, action, old_log_prob, adv, target), args)
    same(loss, ppo_b_atari.compute_loss(theirs, None, batch, torch.tensor(1.0), their_args)[0])


def test_ataris_barrier_is_lesson_5s():
    for name in "root_distance", "barrier_objective":
        assert definitions("8_atari")[name] == definitions("5_ppo_b")[name]


def test_a_copy_plays_a_real_game_and_refuses_other_tasks(monkeypatch, capsys):
    flags = "--env-id ALE/Breakout-v5 --total-timesteps 4e2 --num-envs 1 --num-steps 200"
    run_copy("8_atari", f"{flags} --update-epochs 1", monkeypatch)
    assert 0 <= float(capsys.readouterr().out.split()[-1]) < 10
    with pytest.raises(SystemExit, match="This lesson needs an Atari game"):
        atari.train(atari.Args("CartPole-v1"))
