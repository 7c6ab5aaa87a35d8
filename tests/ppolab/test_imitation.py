"""`ppolab train --imitate`: a run that begins as a rule, or as recorded episodes."""

import json
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

import dice_ppo
import ppo_b_mujoco
import ppo_continuous
import ppo_discrete
import ppo_general
from helpers import curve, each, saved, tiny, train
from ppolab.judging.episodes import returns
from ppolab.runs.settings import flags
from ppolab.training import cloning

asked = []  # Each observation that a rule was asked about.


class Tank(gym.Env):
    """A level in real units, which a pump moves by up to 10 a step. It should stay at 500."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(20, 40, (1,))
    steps = 0  # Of all the copies.

    def __init__(self, actions=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(480, 520, 1)
        return self.level.copy(), {}

    def step(self, action):
        Tank.steps += 1
        self.level += action - 30
        return self.level.copy(), -abs(self.level.item() - 500), False, False, {}


gym.register("Tank-v0", Tank, max_episode_steps=8)


def pump(obs, info):
    asked.append(obs.item())
    return np.clip(30 + (500 - obs) / 2, 20, 40)


def last_legal(obs, info):
    return np.flatnonzero(info["action_masks"])[-1]


def recall(obs, info):
    return {"amount": obs["level"], "gear": 1 + obs["secret"]}


def toward_zero(obs, info):
    return -obs / 3


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr(cloning, "FEWEST_STEPS", 60)
    asked.clear()
    Tank.steps = 0


@pytest.fixture
def imitate(ppolab):
    def run(script, teacher, *options, **changes):
        sizes = {"total_timesteps": 1024, "num_envs": 4, "num_steps": 32, "hidden_size": 16}
        settings = tiny(script, **sizes | {"run_dir": "run"} | changes)
        teacher = teacher if isinstance(teacher, str) else f"{__name__}:{teacher.__name__}"
        return ppolab(
            "train", script.__file__, "--imitate", teacher, *options, "--", *flags(settings)
        )

    return run


def score(agent):
    env = gym.make(agent.args.env_id, **agent.args.env_kwargs)
    return returns(env, agent.act, range(20), agent.reset).mean()


@each([ppo_continuous, ppo_b_mujoco, ppo_general])
def test_the_agent_starts_as_the_rule_and_training_does_not_undo_that(script, imitate):
    code, said = imitate(script, pump, env_id="Tank-v0", learning_rate=0.03)
    assert code == 0 and "Imitation used 384 of the run's steps" in said, said
    assert Tank.steps == saved("run")["counters"][0] == 1024 and len(asked) == 128
    assert curve("run", "charts/SPS")[0][0] == 384
    assert max(kl for _, kl in curve("run", "losses/approx_kl")) < 0.1
    assert script.load("run").normaliser.count > 100 * 1024  # So training hardly moves it.
    assert score(script.load("run")) > 1.15 * returns(gym.make("Tank-v0"), pump, range(20)).mean()


def test_rehearsals_fit_the_critic_and_leave_the_actor_as_it_was_fitted(imitate, monkeypatch):
    fitted, set_noise = {}, cloning.set_noise

    def spy(agent, examples):
        set_noise(agent, examples)
        fitted.update({name: x.clone() for name, x in agent.state_dict().items()})

    monkeypatch.setattr(cloning, "set_noise", spy)
    stop = "--stop-at", -1e9, "--episodes", 1  # The first test comes as imitation ends.
    assert imitate(ppo_continuous, pump, *stop, env_id="Tank-v0")[0] == 0
    clone = saved("run/best")["state"]["agent"]
    moved = {name for name in clone if not torch.equal(clone[name], fitted[name])}
    assert moved == {"normaliser.count", *(name for name in clone if name.startswith("critic"))}
    assert saved("run/best")["counters"][0] == 384
    assert 490 < clone["normaliser.centre"] < 510 and clone["log_std"].exp() < 0.2


def test_the_rule_is_asked_about_states_that_only_the_agent_reaches(imitate):
    assert imitate(ppo_continuous, pump, env_id="Tank-v0")[0] == 0
    gaps = np.reshape(asked, (-1, 8)) - 500
    halved = np.isclose(gaps[:, 1:], gaps[:, :-1] / 2, atol=1e-3).all(1)  # The rule does that.
    assert halved[:3].all() and not halved[3:].any()


@each([ppo_discrete, ppo_general])
def test_choices_are_imitated_under_their_masks(script, imitate):
    assert imitate(script, last_legal, env="Gated", kwargs={"by": "method"})[0] == 0
    agent, obs = script.load("run"), {"cue": [0, 0]}
    assert [agent.act(obs, {"action_mask": np.arange(6) <= x}) for x in (2, 4, 5)] == [2, 4, 5]


def test_memory_images_and_mixed_actions_are_imitated_together(imitate):
    options = {"memory": True, "critic_only": ["secret"], "total_timesteps": 512}
    assert imitate(ppo_general, recall, env="Everything", **options)[0] == 0
    assert score(ppo_general.load("run")) > 0.9  # With no memory, 0.5 is the most.


def test_a_batched_simulator_is_imitated_in(imitate):
    task = {"env_id": "toy_simulators:Counters-v0", "env_kwargs": {"give": "tensor"}}
    assert imitate(ppo_continuous, toward_zero, **task)[0] == 0
    assert ppo_continuous.load("run").act([2]).item() == pytest.approx(-2 / 3, abs=0.1)


def test_the_run_resumes_with_its_step_size_and_is_known_as_an_imitation(imitate, ppolab):
    def scales():
        return [x.get("lr_scale", 1) for x in saved("run")["state"]["optimizer"]["param_groups"]]

    changes = {"env_id": "Tank-v0", "learning_rate": 0.03, "gamma": 0.0, "total_timesteps": 1536}
    assert imitate(ppo_continuous, pump, **changes)[0] == 0
    before, calls = scales(), len(asked)
    same = "train", ppo_continuous.__file__, "--imitate", f"{__name__}:pump", "--", "--resume"
    assert ppolab(*same, "run", "--total-timesteps", 1792)[0] == 0
    assert scales() == before and min(before) < 0.5 and len(asked) == calls
    advised = shlex.split(ppolab("show", "run")[1].split("Try next:\n")[1].splitlines()[0])
    assert advised[advised.index("train") :][:5] == [*same[:5]]

    sizes = {"num_envs": 4, "num_steps": 32, "hidden_size": 16, "run_dir": "plain"}
    train(ppo_continuous, **sizes | changes | {"total_timesteps": 1792})
    assert "--imitate" in ppolab("report", "run", "plain")[1]
    assert "only starts a new run" in ppolab(*same, "plain")[1]


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari would like a dataset's author named.
def test_recorded_episodes_are_imitated_by_id_or_by_folder(imitate, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("store").absolute()))
    levels = np.linspace(480, 520, 201)[:, None]
    actions, never = np.clip(30 + (500 - levels[:-1]) / 2, 20, 40), [False] * 200
    episode = EpisodeBuffer(0, None, None, levels, np.float32(actions), [0.0] * 200, never, never)
    spaces = {"observation_space": Tank.observation_space, "action_space": Tank.action_space}
    minari.create_dataset_from_buffers("tank/pump-v0", [episode], **spaces)
    for name, folder in ("tank/pump-v0", "run"), ("store/tank/pump-v0", "again"):
        assert imitate(ppo_continuous, name, env_id="Tank-v0", run_dir=folder)[0] == 0
        assert ppo_continuous.load(folder).act([490]).item() == pytest.approx(35, abs=1)
    note = json.loads(Path("again/imitation.json").read_text())
    assert note == {"imitate": name, "steps": 256, "recorded_steps": 200}
    code, said = imitate(ppo_continuous, name, run_dir="other")
    assert code == 1 and "does not fit the task at step 1 of episode 0" in said


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_recorded_choices_are_read_with_their_masks(imitate, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("store").absolute()))
    masks = {"action_mask": np.int8([[1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0], [1] * 6])}
    cues, never = {"cue": np.zeros((3, 2), np.float32)}, [False] * 2
    episode = EpisodeBuffer(0, None, None, cues, [1, 1], [1.0, 1.0], never, never, masks)
    env = gym.make("Gated-v0")
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("gated-v0", [episode], **spaces)
    code, said = imitate(ppo_discrete, "gated-v0", env="Gated")
    assert code == 1 and "step 2 of episode 0: 1, which the action mask rules out" in said


@pytest.mark.parametrize(
    ("script", "teacher", "changes", "message"),
    [
        (dice_ppo, pump, {}, "dice_ppo.py cannot imitate"),
        (ppo_continuous, pump, {"total_timesteps": 256}, "Raise --total-timesteps to 512"),
        (ppo_continuous, "absent:rule", {}, "cannot import the rule"),
        (ppo_continuous, "absent", {}, "pip install minari"),
        (ppo_continuous, pump, {}, "at step 1 of the episode from seed"),
        (ppo_continuous, pump, {"kwargs": {"actions": "unbounded"}}, "--action-range"),
    ],
)
def test_a_refusal_leaves_no_run(script, teacher, changes, message, imitate, monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    code, said = imitate(script, teacher, **changes)
    assert code == 1 and message in said.splitlines()[-1]
    assert not Path("run/checkpoint.pt").exists()
