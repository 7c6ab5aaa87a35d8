"""Lives, scores and frames in ppo_b_atari.py."""

import csv
from unittest.mock import ANY

import ale_py.roms
import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import ppo_b_atari
from helpers import (
    ROOT,
    curve,
    near,
    tiny,
    train,
)
from ppo_b_atari import Agent, Args, Simulator, collect, make_env, make_games

with (ROOT / "tests/fixtures/ppo-b-atari.csv").open() as file:
    GAMES = [row["game"] for row in csv.DictReader(line for line in file if line[0] != "#")]
SMALL = {"img_height": 36, "img_width": 36}  # Quicker, where the picture does not matter.


class ThreeLives(gym.vector.VectorEnv):
    """Stands in for one of ale-py's games. Each step pays (10, 20, then 5) and costs a life."""

    single_observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    single_action_space = gym.spaces.Discrete(2)
    num_envs, task = 1, ANY

    def __init__(self, limit=None, loses_lives=True):
        self.limit, self.loses_lives = limit, loses_lives

    def frames(self):
        return np.full((1, 4, 84, 84), self.steps, np.uint8)

    def reset(self, seed=None):
        self.steps = 0
        return self.frames(), {"lives": np.array([3])}

    def step(self, action):
        score = np.int32([[10, 20, 5][self.steps]])
        self.steps += 1
        terminated, truncated = np.array([self.steps == 3]), np.array([self.steps == self.limit])
        obs, info = self.frames(), {"lives": np.array([3 - self.steps * self.loses_lives])}
        if terminated | truncated:
            final_obs, (obs, info) = obs, self.reset()
            info["final_obs"] = final_obs
        return obs, score, terminated, truncated, info


def play(monkeypatch, steps, **game):
    """Train with V = 10 * (pixel + 1), and give the value targets."""
    forward, estimate, batches = Agent.forward, ppo_b_atari.estimate, []

    def watched(*arguments):
        batches.append(estimate(*arguments))
        return batches[-1]

    def fixed_critic(agent, frames):
        policy, value = forward(agent, frames)
        return policy, 10 * (frames[:, 0, 0, 0] + 1.0) + 0 * value

    monkeypatch.setattr(Agent, "forward", fixed_critic)
    monkeypatch.setattr(ppo_b_atari, "estimate", watched)
    monkeypatch.setattr(ppo_b_atari, "make_games", lambda *_, **__: ThreeLives(**game))
    sizes = {"num_envs": 1, "num_steps": steps, "total_timesteps": steps}
    train(ppo_b_atari, run_dir="run", env_kwargs={}, gamma=0.5, gae_lambda=1, **sizes)
    return batches[0]


def test_games_from_elsewhere_are_refused():
    """Gymnasium's own clip the score, and spend a step on each restart."""
    args = Args(**tiny(ppo_b_atari, env_id="ALE/SpaceInvaders-v5"))
    agent = Agent(make_env(args), args)
    for envs in gym.make_vec(args.env_id, 2), make_games(args, 3):
        with pytest.raises(ppo_b_atari.RunError, match="make_games"):
            next(ppo_b_atari.learn(agent, envs, args))


def test_learns_from_lives_and_clipped_rewards_but_reports_games(monkeypatch):
    batch = play(monkeypatch, steps=3)
    assert near(batch.target, [1, 1, 1])
    assert batch.obs[:, 0, 0, 0].tolist() == [0, 1, 2]  # The game played on.
    assert curve("run", "charts/episodic_return") == [(3, 35)]
    assert ppo_b_atari.evaluate("run", episodes=2) == [35, 35]


def test_a_time_limit_bootstraps_and_restarts_the_score(monkeypatch):
    batch = play(monkeypatch, steps=5, limit=2, loses_lives=False)
    assert near(batch.target, [9, 16, 9, 16, 11])
    assert curve("run", "charts/episodic_return") == [(2, 30), (4, 30)]


def test_real_lives_in_breakout():
    args = Args(**tiny(ppo_b_atari, env_id="ALE/Breakout-v5", num_envs=1, env_kwargs=SMALL))
    rollout = collect(Agent(make_env(args), args), Simulator(make_games(args, 1), args, 0), 400)
    first_game = int(rollout.game_over.int().argmax()) + 1
    assert rollout.died[:first_game].sum() == 5


def test_evaluation_ends_when_the_agent_never_fires(monkeypatch):
    limit = {"max_num_frames_per_episode": 4000}  # The default of 108,000 only takes longer.
    monkeypatch.setattr(Agent, "act", lambda *_: 0)
    train(ppo_b_atari, env_id="ALE/Breakout-v5", env_kwargs=limit | SMALL, run_dir="run")
    assert ppo_b_atari.evaluate("run", episodes=1)[0] < 5


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_four_frames_a_step_and_sticky_actions_only_on_request(env_id):
    def last_frames(sticky):
        envs = make_games(Args(env_id=env_id, sticky_actions=sticky), 1)
        _, before = envs.reset(seed=0)
        for _ in range(30):
            obs, *_, after = envs.step(np.array([2]))
        assert after["frame_number"] - before["frame_number"] == 4 * 30
        return obs

    assert Args().sticky_actions == 0
    assert (last_frames(0) != last_frames(1)).any()


def test_the_papers_49_games_are_installed_and_a_few_of_them_step():
    assert len(GAMES) == 49
    for game in GAMES:
        assert ale_py.roms.get_rom_path(gym.spec(f"ALE/{game}-v5").kwargs["game"]).exists()
    for game in GAMES[::12]:  # Each takes the emulator a while to load.
        env = make_env(Args(env_id=f"ALE/{game}-v5"))
        env.reset(seed=0)
        assert env.step(0)[0].shape == (4, 84, 84), game


def test_frames_are_stored_as_bytes_and_scaled_once():
    args = Args(**tiny(ppo_b_atari, precision="float32", env_kwargs={}, shrink_to=0))
    agent, simulator = Agent(make_env(args), args), Simulator(make_games(args, 2), args, 0)
    obs = simulator.obs.copy()
    rollout = collect(agent, simulator, 4)
    assert (rollout.obs.dtype, rollout.obs.nbytes) == (torch.uint8, 8 * 4 * 84 * 84)
    assert (rollout.obs[0].permute(0, 3, 1, 2).numpy() == obs).all()
    inputs = []
    agent.trunk.register_forward_pre_hook(lambda _, x: inputs.extend(x))
    agent.act(np.full((4, 84, 84), 255, np.uint8))
    assert inputs[0].unique().tolist() == [1]
    assert inputs[0].is_contiguous(memory_format=torch.channels_last)


def test_the_motion_gain_amplifies_what_moves_and_is_saved_with_the_agent():
    train(ppo_b_atari, run_dir="run", motion_gain=10)
    agent, inputs = ppo_b_atari.load("run"), []
    agent.trunk.register_forward_pre_hook(lambda _, x: inputs.extend(x))
    frames = np.full((4, 36, 36), 51, np.uint8)  # 0.2, and in one place a last frame of 1.
    frames[3, 5, 7] = 255
    agent.act(frames)
    assert near(inputs[0][0, :, 5, 7], [-1.8, -1.8, -1.8, 7])
    assert near(inputs[0][0, :, 7, 5], [0.2] * 4)


def chosen(agent, args):
    frames = agent.see(np.zeros((1, 4, 84, 84), np.uint8))
    return args.first_lr, args.delta, args.value_weight, agent.args.motion_gain, frames.shape[1:3]


SHORT, LONG = (5e-4, 0.2, 4, 25, (60, 60)), (2.5e-4, 0.5, 1, 0, (84, 84))
GIVEN = {
    "learning_rate": 0.1,
    "barrier_delta": 0.3,
    "vf_coef": 0,
    "motion_gain": 0,
    "shrink_to": 40,
}


@pytest.mark.parametrize(
    ("args", "values"),
    [
        (Args(total_timesteps=3e6), SHORT),
        (Args(total_timesteps=3.1e6), LONG),
        (Args.paper(total_timesteps=1e5), (2.5e-4, 0.5, 2, 0, (84, 84))),
        (Args(total_timesteps=1e5, **GIVEN), (0.1, 0.3, 0, 0, (40, 40))),
    ],
)
def test_the_budget_chooses_the_settings_that_were_not_given(args, values):
    assert chosen(Agent(make_env(args), args), args) == values


def test_an_agent_sees_as_it_did_when_its_short_run_becomes_a_long_one():
    train(ppo_b_atari, run_dir="run", env_kwargs={})
    agent = ppo_b_atari.load("run", total_timesteps=1e7)
    assert chosen(agent, agent.args) == LONG[:3] + SHORT[3:]
    args = Args(**tiny(ppo_b_atari, env_kwargs={}, total_timesteps=1e7))
    next(ppo_b_atari.learn(agent, make_games(args, args.num_envs), args))
    assert chosen(agent, args) == LONG[:3] + SHORT[3:]


def test_shrinking_keeps_a_ball_of_one_pixel_wherever_it_is():
    args = Args(total_timesteps=1e5)
    frames = np.zeros((80, 4, 84, 84), np.uint8)
    places = np.arange(2, 82)
    frames[np.arange(80), 3, places, 83 - places] = 255
    seen = Agent(make_env(args), args).see(frames)  # (N, H, W, C)
    assert not seen[..., :3].any()
    assert seen.sum((1, 2, 3)).tolist() == pytest.approx([255 * (60 / 84) ** 2] * 80, rel=0.3)
    rows = seen[..., 3].amax(2).argmax(1)
    assert rows.tolist() == pytest.approx((places + 0.5) * 60 / 84 - 0.5, abs=0.51)


def test_a_short_run_keeps_a_size_of_frame_that_was_asked_for():
    args = Args(total_timesteps=1e5, env_kwargs={"img_height": 100})
    env = make_env(args)
    assert Agent(env, args).see(env.reset()[0][None]).shape == (1, 100, 84, 4)


def test_frames_too_small_for_the_network_are_refused():
    with pytest.raises(ppo_b_atari.RunError, match="--shrink-to"):
        train(ppo_b_atari, shrink_to=35)


def test_a_rollout_in_bfloat16_is_played_by_the_latest_weights():
    args = Args(**tiny(ppo_b_atari, precision="bfloat16", num_envs=1, env_kwargs={}))
    agent = Agent(make_env(args), args)
    before = collect(agent, Simulator(ThreeLives(), args, 0), 2).value[1]
    with torch.no_grad():
        agent.trunk[-2].weight *= 2  # The biases are 0, so this doubles the value.
    assert (
        before != 0 and collect(agent, Simulator(ThreeLives(), args, 0), 2).value[1] == 2 * before
    )


def test_the_video_shows_the_very_game_that_the_agent_sees():
    args = Args(sticky_actions=0.25, env_kwargs={"img_height": 210, "img_width": 160})
    env = make_env(args, render=True)
    env.reset(seed=3)
    for action in np.random.default_rng(0).integers(6, size=200):
        obs, *_ = env.step(action)
        grey = env.render() @ [0.299, 0.587, 0.114]
        assert np.abs(grey - obs[-1]).max() < 30  # A paddle or ball out of place differs by 60+.


def test_the_video_is_in_colour():
    train(ppo_b_atari, run_dir="run")
    ppo_b_atari.evaluate("run", episodes=1, video="a.gif")
    with Image.open("a.gif") as gif:
        gif.seek(gif.n_frames - 1)
        assert gif.size == (160, 210)
        assert np.array(gif.convert("RGB")).std(axis=-1).mean() > 10


@pytest.mark.parametrize(
    "option",
    [
        *("continuous=true", "repeat_action_probability=0.25", "mode=1", "episodic_life=true"),
        *("maxpool=x", "grayscale=false", "stack_num=x"),
        *("noop_max=-1", "frameskip=0", "stack_num=0", "img_width=20"),
    ],
)
def test_an_option_that_the_atari_script_cannot_take_is_named(option, command):
    code, said = command(ppo_b_atari, "--env-kwargs", option)
    assert code and option.partition("=")[0] in said


def test_the_atari_agent_refuses_scaled_or_misshapen_frames():
    args = ppo_b_atari.Args()
    agent = ppo_b_atari.Agent(ppo_b_atari.make_env(args), args)
    for frames, message in (
        (np.full((4, 84, 84), 0.5), "0 to 255"),
        (np.zeros((84, 84, 4)), "shape"),
    ):
        with pytest.raises(ppo_b_atari.RunError, match=message):
            agent.act(frames)


def test_atari_uses_each_sample_once_an_epoch(updates):
    calls = updates(ppo_b_atari)
    train(ppo_b_atari, total_timesteps=16, num_minibatches=3)
    advs = [call["batch"].adv for call in calls]
    first, second = torch.cat(advs[:3]), torch.cat(advs[3:])
    assert len(first) == 16 and first.mean().abs() < 1e-5
    assert sorted(first) == sorted(second) and not torch.equal(first, second)
