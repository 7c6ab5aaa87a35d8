"""Whatever an environment gives is used rightly, or refused by name."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import dice_ppo
import dice_sac
import ppo_b_atari
import ppo_discrete
import toy_envs
from helpers import VECTOR, each, having, saved, train

REFUSED = {
    "signs": r"Discrete\(2\).* -1",
    "too-high": r"start=3.* 5",
    "between": r"Discrete\(2\).* 0\.5",
    "spills": r"MultiDiscrete.*\[2, 0\]",
    "three": r"\(2,\).*\(3,\)",
    "one": r"\(2,\).*\(\)",
    "turned": r"\(2, 3\).*\(3, 2\)",
    "words": "real numbers",
    "complex": "real numbers",
    "nothing": "None",
    "key-missing": "cue.*clue",
    "key-extra": "secret",
    "short-tuple": r"Tuple.*\(0,\)",
    "deep": r"\(2,\).*\(1,\)",
}
FAULTS = [
    *(({"shown": name}, message) for name, message in REFUSED.items()),
    *(({"paid": name}, "reward must be one number") for name in ("vector", "text", "none")),
    ({"old": "step"}, "old Gym interface"),
]


@having("step_envs")
def test_faults_are_refused_in_training_and_in_evaluation(script):
    for fault, message in FAULTS:
        _, result = train(script, "Cue", fault | {"at": 99}, total_timesteps=16)
        for at in 3, 10:  # Within an episode, and at its very end.
            with pytest.raises(script.RunError, match=message):
                script.evaluate(result["run_dir"], episodes=1, env_kwargs={"at": at})
            with pytest.raises(script.RunError, match=message):
                train(script, "Cue", fault | {"at": at})


@each(VECTOR)
def test_act_refuses_what_training_would(script):
    for shown, message in REFUSED.items():
        env = toy_envs.Cue("discrete" if script is ppo_discrete else "box", shown)
        with pytest.raises(script.RunError, match=message):
            script.Agent(env, script.Args(hidden_size=8)).act(env.odd(0.9))


@having("step_envs")
@pytest.mark.parametrize("old", ["reset", "seedless"])
def test_an_old_reset_is_refused(script, old):
    with pytest.raises(script.RunError, match="old Gym interface"):
        train(script, "Cue", {"old": old})


@having("_flatten")
@pytest.mark.parametrize(
    ("shown", "features"),
    [
        ("fractions", [0.95, 0]),
        ("overflow", [256, 0]),
        ("half-bits", [0.5, 0]),
        ("tensor", [0.9, 0]),
        ("whole-floats", [0, 1]),
    ],
)
def test_no_cast_changes_an_observation(script, shown, features):
    agent, _ = train(script, "Cue", {"shown": shown})
    assert agent.features(toy_envs.SHOWN[shown][2](0.9)) == pytest.approx(features)


@pytest.mark.parametrize(("script", "shown"), [(ppo_discrete, "fractions"), (dice_sac, "far")])
def test_learns_from_awkward_observations(script, shown):
    if script is dice_sac:
        settings = {"total_timesteps": 800, "batch_size": 32, "init_alpha": 0.02}
    else:
        settings = {"total_timesteps": 2000, "num_steps": 64, "update_epochs": 5}
    _, result = train(script, "Cue", {"shown": shown}, gamma=0.5, learning_rate=0.01, **settings)
    assert script.evaluate(result["run_dir"]) == [10] * 10


@having("reset_envs")
def test_observations_too_large_for_float32_are_pointed_out(script, capsys):
    train(script, "Cue", {"shown": "huge"})
    assert capsys.readouterr().out.count("float32") == 1


@having("step_envs")
def test_tensors_as_rewards(script):
    plain, tensors = (train(script, "Cue", {"paid": paid})[1] for paid in ("float", "tensor"))
    assert plain["reward_all"] == tensors["reward_all"] > 0
    assert script.evaluate(plain["run_dir"]) == script.evaluate(tensors["run_dir"])


@having("_SideBySide")
def test_one_instance_for_all_environments_is_refused(script, monkeypatch):
    env = toy_envs.Cue("discrete" if script is ppo_discrete else "box")
    spec = gym.envs.registration.EnvSpec("Shared-v0", lambda: env)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(script.RunError, match="one instance"):
        train(script, env_id=spec.id, env_kwargs={})
    assert train(script, env_id=spec.id, env_kwargs={}, num_envs=1)[1]["finished"]


def test_minigrid_codes_outside_their_range_are_refused():
    env = ppo_discrete.make_env(ppo_discrete.Args(env_id="MiniGrid-Empty-5x5-v0"))
    obs, features = env.reset(seed=0)[0], ppo_discrete.features_of(env.observation_space)
    with pytest.raises(ppo_discrete.RunError, match="cell codes"):
        features(obs | {"image": obs["image"].astype(int) - 1})


def test_the_atari_agent_refuses_scaled_or_misshapen_frames():
    args = ppo_b_atari.Args()
    agent = ppo_b_atari.Agent(ppo_b_atari.make_env(args), args)
    for frames, message in (
        (np.full((4, 84, 84), 0.5), "0 to 255"),
        (np.zeros((84, 84, 4)), "shape"),
    ):
        with pytest.raises(ppo_b_atari.RunError, match=message):
            agent.act(frames)


@pytest.mark.parametrize("by", ["info", "method", "obs"])
@pytest.mark.filterwarnings("error:This agent learned")
def test_masks_are_applied_from_wherever_they_come(by):
    _, result = train(ppo_discrete, "Gated", {"by": by}, total_timesteps=80)
    assert result["reward_all"] == 10
    assert ppo_discrete.evaluate(result["run_dir"], sample=True) == [10] * 10


@pytest.mark.parametrize("by", ["info", "method", "obs"])
def test_a_script_that_applies_no_mask_says_so_once(by, capsys):
    train(dice_ppo, "Gated", {"by": by})
    assert capsys.readouterr().out.count("mask is not applied") == 1


@pytest.mark.parametrize("by", ["info", "method"])
def test_acting_without_the_mask_that_was_learned_with_is_pointed_out(by):
    agent, result = train(ppo_discrete, "Gated", {"by": by})
    ppo_discrete.resume(result["run_dir"])  # Saved again, with no step taken.
    for player in agent, ppo_discrete.load(result["run_dir"]):
        with pytest.warns(UserWarning, match="learned with a mask") as caught:
            player.act(toy_envs.nested(0))
        assert caught[0].filename == __file__


def test_a_mask_of_logits_is_refused():
    with pytest.raises(ppo_discrete.RunError, match="1 for a legal choice"):
        train(ppo_discrete, kwargs={"mask": [0, -1e9]})


def as_format_1(script, folder):
    checkpoint = saved(folder)
    for name in script._FORMAT_1_SETTINGS:
        del checkpoint["settings"][name]
    old = {key: checkpoint[key] for key in ("script", "settings", "counters", "state")}
    torch.save(old | {"format": 1}, f"{folder}/checkpoint.pt")


def test_a_format_1_run_goes_on_without_the_masks_that_it_never_had(capsys):
    train(ppo_discrete, "Gated", {"by": "method"}, run_dir="run", norm_critic=False)
    as_format_1(ppo_discrete, "run")
    assert ppo_discrete.resume("run", total_timesteps=96)[1]["reward_all"] < -100
    assert capsys.readouterr().out.count("mask is not applied") == 1


@each(VECTOR)
def test_flattening_an_image_is_pointed_out(script, capsys):
    for name, count in ("image", 1), ("matrix", 0):
        train(script, kwargs={"observations": name})
        assert capsys.readouterr().out.count("examples/pixels.py") == count


@pytest.mark.parametrize("mask", [["left", "right"], []], ids=str)
def test_a_mask_that_holds_no_flags_is_refused(mask):
    with pytest.raises(ppo_discrete.RunError, match="action_mask"):
        train(ppo_discrete, kwargs={"mask": mask})


def test_action_masks_as_a_property_and_as_a_method_that_wants_more(monkeypatch):
    masks = property(lambda env: getattr(env, "mask", None))
    monkeypatch.setattr(toy_envs.Gated, "action_masks", masks, raising=False)
    assert train(ppo_discrete, "Gated", {"by": "class"})[1]["reward_all"] == 10
    monkeypatch.setattr(toy_envs.Gated, "action_masks", lambda env, player: None)
    with pytest.raises(ppo_discrete.RunError, match="--action-masks info"):
        train(ppo_discrete, "Gated", {"by": "class"})
    assert train(ppo_discrete, "Gated", {"by": "class"}, action_masks="info")[1]["finished"]
