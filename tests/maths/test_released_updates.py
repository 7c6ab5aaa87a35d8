"""From the same weights and samples, `learn` does what it did in the released commit.

fixtures/released-updates.json holds what `outcome` gave with the scripts of 8516c1e, at
recompute_adv=False for ppo_continuous. Never make it with later scripts.
"""

import importlib
import json
from unittest.mock import patch

import numpy as np
import pytest
import torch

from helpers import ROOT, tiny

RELEASED = ROOT / "tests/fixtures/released-updates.json"
OBJECTIVES = {
    "ppo_discrete": "clip kl-penalty",
    "ppo_continuous": "clip kl-penalty",
    "ppo_b_mujoco": "barrier kl-barrier ratio-barrier clip",
    "ppo_b_atari": "barrier kl-barrier clip",
}
CASES = [
    *((name, {"objective": x}) for name, words in OBJECTIVES.items() for x in words.split()),
    *((name, {"clip_vloss": True, "ent_coef": 0.1}) for name in [*OBJECTIVES, "dice_ppo"]),
    *(("dice_ppo", {x: False}) for x in ("collaborate", "diversity", "two_side_clip")),
    *(("dice_ppo", {x: True}) for x in ("diversity_value_network", "center_diversity", "norm_adv")),
    ("dice_ppo", {}),
    ("dice_ppo", {"max_grad_norm": 0.01}),
    ("dice_ppo", {"kwargs": {"actions": "offset", "mask": [1, 0, 1]}}),
    *(("dice_sac", x) for x in ({}, {"share": "buffer"}, {"diversity": False})),
    ("ppo_discrete", {"kwargs": {"actions": "multi"}}),
    ("ppo_general", {}),
    ("ppo_general", {"memory": True, "ent_coef": 0.1, "kwargs": {"actions": "nested"}}),
]


def wave(phase, *shape):
    """Numbers from -1 to 1 that look random, and need no generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (1e4 * (steps + phase).sin()).sin().float().view(shape)


def fixed_samples(script):
    """Replaces all that depends on chance: the actions and the rewards, or SAC's draws."""
    if script.SCRIPT == "dice_sac":

        def sample(replay, size, share):
            rows = 1 if share == "batch" else 2
            obs, action, next_obs = (wave(i, rows, size, 1) for i in (1, 2, 3))
            terminated = (wave(5, rows, size) > 0.5).float()
            return script.Batch(obs.double(), action, wave(4, rows, size), next_obs, terminated)

        return patch.object(script.Replay, "sample", sample)

    collect = script.collect

    def played(agent, *arguments):
        rollout = collect(agent, *arguments)
        action = wave(5, *rollout.action.shape)
        if script.SCRIPT == "ppo_general":
            choices = action.shape[-1] - len(agent.log_std)
            action[..., :choices] = action[..., :choices] > 0
        elif not rollout.action.is_floating_point():
            action = (action > 0).long() * (2 if script.SCRIPT == "dice_ppo" else 1)
        reward = wave(3, *action.shape[:2]).double()
        if script.SCRIPT != "ppo_b_atari":
            return rollout._replace(action=action, reward=reward)
        frames = (100 + 100 * wave(1, *rollout.obs.shape)).byte()
        with torch.no_grad():
            policy, value = agent(frames.flatten(0, 1))
        changes = {"obs": frames, "action": action, "score": reward.float()}
        changes |= {"value": value.view(8, 2), "next_value": wave(7, 8, 2)}
        changes["log_prob"] = policy.log_prob(action.flatten()).view(8, 2)
        return rollout._replace(**changes)

    return patch.object(script, "collect", played)


def outcome(name, changes):
    """For each weight tensor, a weighted sum of its changes in the first three gradient steps."""
    script = importlib.import_module(name)
    scale, lr = (0.05, 1e-4) if name == "ppo_b_atari" else (0.5, 0.03)
    settings = {"learning_rate": lr, "total_timesteps": 16, "update_epochs": 3}
    if name == "dice_sac":
        settings = {"learning_rate": lr, "total_timesteps": 14, "precision": "float32"}
        settings |= {"norm_obs": False, "norm_reward": False}
    if name == "ppo_b_atari":
        settings |= {"env_kwargs": {"img_height": 36, "img_width": 36}, "precision": "float32"}
        settings |= {"motion_gain": 0, "barrier_delta": 0.5, "vf_coef": 1}
    if name == "dice_ppo":
        settings["diversity_weight"] = 1
    if name in ("ppo_continuous", "ppo_general"):  # That release's defaults.
        settings |= {"gae_lambda": 0.82, "std_lr_scale": 2}
    args = script.Args(**tiny(script, **settings | changes))
    agent = script.Agent(script.make_env(args), args)
    for i, weight in enumerate(agent.parameters()):
        weight.data = scale * wave(10 + 0.37 * i, *weight.shape)
    before = [weight.detach().clone() for weight in agent.parameters()]
    if name == "ppo_b_atari":
        envs = script.make_games(args, args.num_envs)
    else:
        envs = script.vectorise(lambda: script.make_env(args), agent, args)
        if name != "dice_sac":
            agent.normaliser.observe(2 * wave(9, 50, 1).double())

    # SAC's noise, whether it is drawn for both uses at once or by a distribution.
    def noise(*shape, **_):
        return wave(6, *shape[-3:]).expand(shape)

    with (
        fixed_samples(script),
        patch.object(torch, "randn", noise),
        patch.object(torch.distributions.normal, "_standard_normal", lambda x, **_: noise(*x)),
    ):
        list(script.learn(agent, envs, args))
    moves = [(new.detach() - old) / lr for new, old in zip(agent.parameters(), before, strict=True)]
    return [
        round(float((x * wave(0.5, *x.shape)).sum()) / (1 + x.numel()) ** 0.5, 5) for x in moves
    ]


@pytest.mark.parametrize(("name", "changes"), CASES, ids=str)
def test_updates_equal_the_released_ones(name, changes):
    released = json.loads(RELEASED.read_text())[f"{name} {changes}"]
    assert np.abs(released).max() > 0.1
    assert outcome(name, changes) == pytest.approx(released, abs=1e-3)
