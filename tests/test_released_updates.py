"""From the same weights and samples, an update does what it did in the released commit.

fixtures/released-updates.json holds what `outcome` gave for e29a5ae. It is never regenerated.
"""

import importlib
import json

import pytest
import torch

from helpers import DICE, ROOT, each, tiny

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
    ("dice_ppo", {"kwargs": {"actions": "offset"}}),
    *(("dice_sac", x) for x in ({}, {"share": "buffer"}, {"diversity": False})),
]


def wave(phase, *shape):
    """Numbers from -1 to 1 that look random, and need no generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (1e4 * (steps + phase).sin()).sin().float().view(shape)


def released_weights(team):
    """The actors' and the critics' weights, in the order in which checkpoints hold Adam's means."""
    if hasattr(team, "critics"):
        return [*team.actor.parameters()], [*team.critics.parameters(), team.log_alpha]
    critics = [x for name, x in team.named_parameters() if "critic" in name]
    return [*team.actor.parameters(), team.log_std], critics


def arguments(script, agent, args):
    """What `update` takes after the agent and its optimisers, for 8 steps of 2 environments."""
    name, rows = script.SCRIPT, torch.arange(8)
    obs, next_obs, reward = wave(1, 8, 2, 1), wave(2, 8, 2, 1), wave(3, 8, 2)
    terminated, ended, choice = wave(4, 8, 2) > 0.8, wave(4, 8, 2) > 0.4, (wave(5, 8, 2) > 0).long()
    action = choice[..., None] if "discrete" in name else wave(5, 8, 2, 1)
    results = reward, next_obs, terminated, ended, torch.ones_like(ended)
    if name == "dice_sac":
        columns = obs, action, reward, next_obs, terminated.float()
        return script.Batch(*(x.transpose(0, 1) for x in columns)), wave(6, 2, 2, 8, 1), args
    if name == "dice_ppo":
        illegal = torch.zeros(8, 2, 3 if agent.discrete else 1).bool()
        rollout = script.Rollout(obs, illegal, choice if agent.discrete else action, *results)
        return script.estimate(agent, rollout, args), rows, args
    if name == "ppo_b_atari":
        frames, logits = (100 + 100 * wave(1, 8, 2, 36, 36, 4)).byte(), wave(2, 8, 2, 6)
        values = wave(6, 8, 2), wave(7, 8, 2)
        rollout = script.Rollout(frames, choice, logits, *values, reward, terminated, ended)
        return script.estimate(rollout, args), rows, torch.tensor(0.5), args
    if name == "ppo_discrete":
        seen = obs, torch.zeros(8, 2, 1, 2).bool()
        old = script.Categorical(logits=wave(6, 8, 2, 1, 2))
    else:
        seen, old = (obs,), script.gaussian(wave(6, 8, 2, 1), (wave(7, 8, 2, 1) / 4).exp())
    rollout = script.Rollout(*seen, action, *results)
    return script.estimate(agent, rollout, old, wave(8, 8, 2), args), rows, args


def outcome(name, changes):
    """For each weight tensor, a weighted sum of its changes in three updates."""
    script = importlib.import_module(name)
    extra = {"precision": "float32"} if name in ("dice_sac", "ppo_b_atari") else {}
    if name == "ppo_b_atari":
        extra["env_kwargs"] = {"img_height": 36, "img_width": 36}
    if name == "ppo_discrete":  # The defaults of that commit.
        extra |= script.OLDER_SETTINGS | {"gamma": 0.99, "gae_lambda": 0.95}
    elif hasattr(script.Args, "norm_critic"):
        extra |= script.OLDER_SETTINGS | {"gamma": 0.993, "gae_lambda": 0.92}
    if name == "dice_ppo":
        extra["gae_lambda"] = 0.95
    if name == "dice_sac":
        extra["diversity_weight"] = 1
    args = script.Args(**tiny(script, **extra | changes))
    agent = script.Agent(script.make_env(args), args)
    scale, lr = (0.05, 1e-4) if name == "ppo_b_atari" else (0.5, 0.03)
    for i, weight in enumerate(agent.parameters()):
        weight.data = scale * wave(10 + 0.37 * i, *weight.shape)
    before = [weight.detach().clone() for weight in agent.parameters()]
    training = script.Training(agent, args)
    for adam in (training.actor_adam, training.critic_adam) if script in DICE else [training.adam]:
        adam.lr.fill_(lr)
    rest = arguments(script, agent, args)
    for _ in range(3):
        script.update(agent, training if script in DICE else training.adam, *rest)
    moves = [(new.detach() - old) / lr for new, old in zip(agent.parameters(), before, strict=True)]
    return [
        round(float((x * wave(0.5, *x.shape)).sum()) / (1 + x.numel()) ** 0.5, 4) for x in moves
    ]


@pytest.mark.parametrize(("name", "changes"), CASES, ids=str)
def test_updates_equal_the_released_ones(name, changes):
    released = json.loads(RELEASED.read_text())[f"{name} {changes}"]
    # That commit's Adam kept 0.999 of its mean of g^2 a step, where most scripts now keep 0.99.
    assert outcome(name, changes) == pytest.approx(released, abs=8e-3)


@each(DICE)
@pytest.mark.parametrize("actions", ["box", "matrix"])
def test_a_teams_optimisers_hold_the_weights_in_the_released_order(script, actions):
    extra = {"diversity_value_network": True} if script.SCRIPT == "dice_ppo" else {}
    args = script.Args(**tiny(script, kwargs={"actions": actions}, **extra))
    team = script.Team(script.make_env(args), args)
    training = script.Training(team, args)
    weights = training.actor_adam.weights, training.critic_adam.weights
    for today, released in zip(weights, released_weights(team), strict=True):
        assert [*map(id, today)] == [*map(id, released)]
