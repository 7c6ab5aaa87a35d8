"""Any VectorEnv trains rightly, and what its episodes report is logged."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import dice_ppo
import dice_sac
import ppo_continuous
import ppo_discrete
import toy_envs
from benchmarks.studies import flags
from helpers import ON_POLICY, VECTOR, curve, each, having, same_state, tiny, train
from test_rollouts import PLAIN, fix_critic
from toy_simulators import Counters

FORMS = [
    ({"restart": "next"}, 21),
    ({"restart": "next", "reuse": True, "stagger": 1}, 21),
    ({"restart": "next", "give": "tensor"}, 21),
    ({"restart": "objects", "give": np.float64}, 21),
    ({"restart": "dense", "reuse": True, "stagger": 1}, 21),
    ({"restart": "dense", "give": "tensor"}, 21),
    ({"restart": "none", "reuse": True}, 16),
]


def counters(script, **form):
    return Counters(actions="discrete" if script is ppo_discrete else "box", **form)


def learn(script, envs, **changes):
    torch.manual_seed(0)
    args = script.Args(**tiny(script, **changes))
    agent = script.Agent(envs, args)
    return agent, list(script.learn(agent, envs, args))


@each(ON_POLICY)
@pytest.mark.parametrize(("form", "last"), FORMS, ids=str)
def test_value_targets(script, form, last, updates, monkeypatch, capsys):
    fix_critic(script, monkeypatch)
    calls, steps = updates(script), 12
    _, history = learn(
        script, counters(script, **form), **PLAIN, num_steps=steps, total_timesteps=48
    )
    whole = {(0, 1.5 + last / 4), (1, 1 + last / 2), (2, last)}  # 6.75, 11.5 and 21.
    for call in calls:
        batch = call["batch"]
        pairs = set(zip(batch.obs.flatten().tolist(), batch.target.flatten().tolist(), strict=True))
        # A staggered copy is cut by the rollout's end, one step into an episode.
        assert pairs - ({(0, 11)} if form.get("stagger") else set()) == whole
    assert history[1].returns == [3] * len(history[1].returns) != []
    assert capsys.readouterr().out.count("final_obs") == (last == 16)


@pytest.mark.parametrize(("form", "last"), FORMS, ids=str)
def test_sac_stores_only_real_steps(form, last, updates):
    calls = updates(dice_sac)
    learn(dice_sac, Counters(**form), batch_size=300)
    obs, _, reward, next_obs, terminated = (x.flatten() for x in calls[-1]["batch"])
    targets = dice_sac.td_target(reward, 10 * (next_obs + 1), terminated, 0.5)
    assert set(zip(obs.tolist(), targets.tolist(), strict=True)) == {(0, 11), (1, 16), (2, last)}


@each(ON_POLICY)
def test_a_restart_is_in_no_statistic(script, updates):
    calls, kept = updates(script), {}
    args = script.Args(**tiny(script, gamma=0.5, norm_adv=True, total_timesteps=16))
    envs = counters(script)
    list(script.learn(script.Agent(envs, args), envs, args, keep=lambda **x: kept.update(x)))
    returns, adv = kept["reward_scaler"].returns, calls[0]["batch"].adv
    assert (returns.count, returns.mean.item()) == (12, pytest.approx((1 + 1.5 + 1.75) / 3))
    assert (adv.mean().item(), adv.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-4)


def test_lone_agents_keep_to_their_own_real_steps(updates):
    calls = updates(dice_ppo)
    learn(dice_ppo, Counters(stagger=1), collaborate=False, **PLAIN)
    assert [set(row.flatten().tolist()) for row in calls[0]["batch"].obs] == [{0, 1, 2}] * 2
    first, second = (set(row.flatten().tolist()) for row in calls[0]["batch"].action)
    assert not first & second


@having("_Batched")
def test_what_cannot_work_is_refused(script):
    for mode in None, AutoresetMode.DISABLED:
        envs = counters(script)
        envs.metadata = {"autoreset_mode": mode} if mode else {}
        with pytest.raises(script.RunError, match=r'metadata\["autoreset_mode"\]'):
            learn(script, envs)
    with pytest.raises(script.RunError, match=r"6 environments.* 2"):
        learn(script, counters(script, num_envs=6))
    with pytest.raises(script.RunError, match="--num-steps"):
        learn(script, counters(script), num_steps=1)
    with pytest.raises(script.RunError, match="NaN or infinite observation"):
        learn(script, counters(script, give=lambda x: x + np.nan))
    with pytest.raises(script.RunError, match=r"\(2, 1\).*\(4, 1\)"):
        learn(script, counters(script, give=lambda x: np.tile(x, (2, 1))))


def both_ways(script, make, **changes):
    """Agents trained on a plain SyncVectorEnv, and through `vectorise`."""
    plain = SyncVectorEnv([make] * 2, autoreset_mode="SameStep", copy=False)
    batched, _ = learn(script, plain, **changes)
    torch.manual_seed(0)
    args = script.Args(**tiny(script, **changes))
    agent = script.Agent(make(), args)
    list(script.learn(agent, script.vectorise(make, agent, args), args))
    return batched.state_dict(), agent.state_dict()


@having("_flatten")
@pytest.mark.parametrize(
    "name", ["offset", "multi-matrix", "binary", "scalar", "dict", "nested", "one-of", "text"]
)
def test_any_observations_give_the_run_that_vectorise_gives(script, name):
    actions = "discrete" if script is ppo_discrete else "box"
    assert same_state(*both_ways(script, lambda: toy_envs.Probe(name, actions)))


@pytest.mark.parametrize("task", ["info", "method", "obs", "Taxi-v4", "MiniGrid-Empty-5x5-v0"])
def test_masks_and_grids_give_the_run_that_vectorise_gives(task):
    def make():
        args = ppo_discrete.Args(task, {"max_episode_steps": 5})
        return ppo_discrete.make_env(args) if "-v" in task else toy_envs.Gated(task)

    assert same_state(*both_ways(ppo_discrete, make))


def test_masks_hold_when_restarting_takes_a_step_and_a_team_says_that_it_has_none(capsys):
    agent, history = learn(ppo_discrete, SyncVectorEnv([toy_envs.Gated] * 2), total_timesteps=64)
    assert agent.masked and [x for progress in history for x in progress.returns] == [10] * 6
    learn(dice_ppo, SyncVectorEnv([toy_envs.Gated] * 2))
    assert capsys.readouterr().out.count("mask is not applied") == 1


@each(VECTOR)
@pytest.mark.parametrize("give", ["float32", "tensor"])
def test_an_id_with_only_a_batched_form_trains_resumes_and_evaluates(script, give, command):
    settings = tiny(script, env_id="toy_simulators:Counters-v0", run_dir="run")
    settings["env_kwargs"] |= {"give": give} if give == "tensor" else {}
    assert command(script, *flags(settings))[0] == 0
    assert script.resume("run", total_timesteps=64)[1]["reward_all"] == 3
    assert {x for _, x in curve("run", "charts/episodic_length")} == {3}
    assert {x for _, x in curve("run", "info/cost")} == {6}
    assert "3.00 +- 0.00" in command(script, "--evaluate", "run")[1]


def test_batched_picks_an_ids_batched_form(monkeypatch, command):
    monkeypatch.setattr(gym, "make", None)
    settings = tiny(ppo_discrete, env_id="CartPole-v1", env_kwargs={}, batched=True)
    ppo_discrete.train(ppo_discrete.Args(**settings, run_dir="run"))
    assert min(ppo_discrete.evaluate("run", episodes=2, video="a.gif")) >= 8
    code, said = command(ppo_discrete, "--env-id", "Acrobot-v1", "--batched")
    assert code and "vector entry point" in said


class Reports(toy_envs.Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        numbers = {"is_success": np.bool_(self.steps == 3), "illegal": self.steps}
        return *outcome, numbers | {"name": "a", "pose": np.zeros(2), "more": {"x": 1}, "f": print}


@having("_Batched")
@pytest.mark.parametrize("how", ["vectorise", "workers", "NextStep", "SameStep"])
def test_the_numbers_of_an_episodes_last_info_reach_the_caller(script, how):
    def make():
        return Reports("discrete" if script is ppo_discrete else "box")

    args = script.Args(**tiny(script, workers=2 if how == "workers" else 1))
    agent = script.Agent(make(), args)
    if how.endswith("Step"):
        envs = SyncVectorEnv([make] * 2, autoreset_mode=how)
    else:
        envs = script.vectorise(make, agent, args, spread=script.Workers)
    for progress in script.learn(agent, envs, args):
        count = len(progress.returns)
        assert progress.info == {"is_success": [1] * count, "illegal": [3] * count}
        assert count >= 4 and len(progress) == 6
    envs.close()


def test_a_single_environments_info_is_logged(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Reports-v0", Reports)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    train(ppo_continuous, env_id=spec.id, run_dir="run")
    assert curve("run", "info/is_success") == [(16, 1), (32, 1)]


def test_hundreds_of_episodes_that_end_together_are_all_counted_and_share_a_point():
    sizes = {"num_envs": 300, "total_timesteps": 2400}
    _, result = train(ppo_continuous, env_id="toy_simulators:Counters-v0", run_dir="run", **sizes)
    assert (result["episodes"], result["reward_100"]) == (600, 3)
    assert curve("run", "charts/episodic_return") == [(900, 3), (2100, 3)]
    board = ppo_continuous.Scoreboard(250)
    list(board.record(np.arange(250), np.ones(250, bool)))
    assert board.summary() == {"reward_100": 199.5, "reward_all": 124.5, "episodes": 250}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("wrapper", ["ours", "theirs"])
def test_features_are_made_once_and_copied(mode, wrapper, updates):
    class Tenth(ppo_continuous.Features):
        def __call__(self, obs):
            return super().__call__(obs) / 10

    args = ppo_continuous.Args(**tiny(ppo_continuous, **PLAIN))
    agent, calls = ppo_continuous.Agent(toy_envs.Counter(), args), updates(ppo_continuous)
    agent.features = Tenth(agent.features.space)

    def make():
        if wrapper == "ours":
            return ppo_continuous.FlatEnv(toy_envs.Counter(), agent.features)
        space = gym.spaces.Box(-9, 9, (1,))
        return gym.wrappers.TransformObservation(toy_envs.Counter(), agent.features, space)

    next(
        ppo_continuous.learn(
            agent, SyncVectorEnv([make] * 2, copy=False, autoreset_mode=mode), args
        )
    )
    assert calls[0]["batch"].obs.unique().tolist() == pytest.approx([0, 0.1, 0.2])


class OnlyOne(Counters):
    def action_masks(self):
        return np.tile([False, True], (self.num_envs, 1))

    def step(self, actions):
        assert (actions == 1).all()
        return super().step(actions)


def test_a_simulators_mask_method_holds_under_a_wrapper_and_in_evaluation(monkeypatch):
    learn(ppo_discrete, gym.vector.VectorWrapper(OnlyOne(actions="discrete")))
    spec = gym.envs.registration.EnvSpec("OnlyOne-v0", vector_entry_point=OnlyOne)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    train(ppo_discrete, env_id=spec.id, run_dir="run")
    assert ppo_discrete.evaluate("run", sample=True) == [3] * 10


def test_the_logs_of_a_large_batch_draw_on_every_copy(monkeypatch):
    seen, loss = [], ppo_continuous.compute_loss
    monkeypatch.setattr(
        ppo_continuous, "compute_loss", lambda *x: seen.append(x[1].obs) or loss(*x)
    )
    sizes = {"num_envs": 2, "num_steps": 4096, "total_timesteps": 8192, "update_epochs": 1}
    envs = Counters(restart="dense", give=lambda x: np.reshape([0.0, 1.0], x.shape))
    learn(ppo_continuous, envs, **sizes, norm_obs=False)
    assert (len(seen[-1]), seen[-1].mean()) == (4096, 0.5)


def test_the_tanh_of_large_batches_is_tanh():
    network = ppo_continuous.mlp(1, 1, ppo_continuous.Args(num_envs=1024), 1)
    x = torch.linspace(-20, 20, 1001)
    torch.testing.assert_close(network[1](x), x.tanh())
