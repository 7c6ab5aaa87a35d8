"""A saved agent is the agent that was trained, or the user is told."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import dice_ppo
import ppo_continuous
import ppo_discrete
from helpers import ALL, BOX, ROOT, each, having, run_python, saved, tiny, train

ALARM = "does not act as it did"


class Windy(gym.Env):
    """It pays -1 a step, or the number of steps so far if it is `rising`."""

    def __init__(self, actions="box", sort=False, reach=1.0, length=4, rising=False):
        parts = {"wind": gym.spaces.Box(-1, 1, (1,)), "target": gym.spaces.Box(-1, 1, (1,))}
        self.observation_space = gym.spaces.Dict(parts) if sort else gym.spaces.Dict(**parts)
        box = gym.spaces.Box(-reach, reach, (1,))
        self.action_space = box if actions == "box" else gym.spaces.Discrete(3)
        self.length, self.rising, self.steps = length, rising, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        reward = self.steps if self.rising else -1
        return self.observe(), reward, self.time == self.length, False, {}

    def observe(self):
        return {key: self.np_random.uniform(-1, 1, 1) for key in ("wind", "target")}


gym.register("Windy-v0", Windy, disable_env_checker=True)


def train_windy(script, kwargs=None, **changes):
    settings = tiny(script, kwargs=kwargs, run_dir="run", **changes) | {"env_id": "Windy-v0"}
    return script.train(script.Args(**settings))


@each(ALL)
def test_an_unchanged_agent_loads_and_resumes_with_no_alarm(script, capsys):
    train(script, run_dir="run")
    assert len(saved("run")["probes"][0]) == 16
    script.load("run")
    script.resume("run", total_timesteps=48)
    script.load("run")
    assert ALARM not in capsys.readouterr().err


@each(BOX)
@pytest.mark.parametrize("change", [{"sort": True}, {"reach": 3.0}])
def test_another_order_of_parts_or_other_bounds_are_told(script, change, capsys):
    train_windy(script)
    script.load("run", env_kwargs={"length": 9})
    assert ALARM not in capsys.readouterr().err
    script.load("run", env_kwargs=change)
    assert ALARM in capsys.readouterr().err


@each(ALL)
def test_an_edited_policy_is_told_on_loading_and_on_resuming(script, monkeypatch, capsys):
    act = script.Agent.act
    with monkeypatch.context() as edit:
        edit.setattr(script.Agent, "act", lambda *arguments: act(*arguments) + 1)
        train(script, run_dir="run")
    script.resume("run")  # It is finished, so the agent stays the edited script's.
    capsys.readouterr()
    script.load("run")
    assert ALARM in capsys.readouterr().err
    script.resume("run", total_timesteps=48)
    assert ALARM in capsys.readouterr().err


def test_a_copy_is_judged_by_how_it_acts_and_the_run_keeps_its_text(capsys):
    stock = (ROOT / "ppo_discrete.py").read_text("utf-8")
    flipped = stock.replace("logits = self.actor(obs)", "logits = -self.actor(obs)")
    for name, text in {"flipped": flipped, "reworded": stock + "# A remark.\n"}.items():
        Path(f"{name}.py").write_text(text, "utf-8")
        code, said = run_python(f"{name}.py", "--total-timesteps", 1024, "--run-dir", name)
        assert code == 0, said
        source = json.loads(Path(name, "result.json").read_text())["source"]
        assert Path(name, f"script-{source}.py").read_text("utf-8") == text
        ppo_discrete.load(name)
        assert (ALARM in capsys.readouterr().err) == (name == "flipped")


def test_the_copy_in_a_run_is_not_run_by_opening_the_run():
    train(ppo_discrete, run_dir="run")
    [copy] = Path("run").glob("script-*.py")
    copy.write_text("raise SystemExit('It ran.')")
    assert len(ppo_discrete.evaluate("run", 1)) == 1


def test_another_member_of_a_team_raises_no_alarm(capsys):
    train_windy(dice_ppo)
    for member in 0, 1:
        dice_ppo.load("run", agent=member)
    assert ALARM not in capsys.readouterr().err


def test_the_probes_belong_to_the_saved_weights_when_an_update_is_cut_off(monkeypatch, capsys):
    def spoil(agent, *_):
        with torch.no_grad():
            agent.actor[-1].bias += 1
        raise KeyboardInterrupt

    monkeypatch.setattr(ppo_continuous, "update", spoil)
    with pytest.raises(KeyboardInterrupt):
        train_windy(ppo_continuous)
    ppo_continuous.load("run")
    assert "probes" in saved("run") and ALARM not in capsys.readouterr().err


@having("_Batched")
@pytest.mark.parametrize("workers", [1, 2])
def test_the_users_own_normaliser_is_pointed_out(script, workers, capsys):
    def make():
        env = gym.make("CartPole-v1" if script is ppo_discrete else "Pendulum-v1")
        return gym.wrappers.NormalizeObservation(env)

    args = script.Args(**tiny(script, workers=workers))
    agent = script.Agent(make(), args)
    envs = script.vectorise(make, agent, args, spread=script.Workers)
    next(script.learn(agent, envs, args))
    envs.close()
    assert capsys.readouterr().out.count("statistics are not saved") == 1


def test_an_episode_that_evaluation_cuts_is_told_and_the_remedy_works(capsys):
    train_windy(ppo_continuous, {"length": 10_020})
    assert ppo_continuous.evaluate("run", 1) == [-10_000]
    assert "Cut at 10,000 steps" in capsys.readouterr().out
    assert ppo_continuous.evaluate("run", 1, env_kwargs={"max_episode_steps": 20_000}) == [-10_020]
    assert "Cut at" not in capsys.readouterr().out


@each([ppo_discrete, dice_ppo])
def test_the_last_tenth_describes_the_end_of_the_run(script):
    """Each environment takes 160 steps, of which the last 16 make four episodes."""
    _, result = train_windy(script, {"rising": True}, total_timesteps=320)
    assert result["reward_last_tenth"] == 4 * np.mean(range(145, 161))
    assert result["reward_100"] == 4 * np.mean(range(1, 161))
    assert script.resume("run")[1]["reward_last_tenth"] == result["reward_last_tenth"]
