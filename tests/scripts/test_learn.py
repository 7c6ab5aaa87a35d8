"""`learn`, driven by a program: edits between yields, repeated calls, and one count of episodes."""

import re
from copy import deepcopy

import numpy as np
import pytest
import torch

import dice_sac
import ppo_b_atari
import ppo_continuous
import ppo_discrete
from helpers import ALL, ROOT, VECTOR, each, same_state, tiny, train


def start(script, *args, **changes):
    """An agent, its environments, and settings that give two yields."""
    steps = {"total_timesteps": 202, "learning_starts": 196} if script is dice_sac else {}
    args = script.Args(**tiny(script, *args, **steps | changes))
    agent = script.Agent(script.make_env(args), args)
    if script is ppo_b_atari:
        return agent, script.make_games(args, args.num_envs), args
    return agent, script.vectorise(lambda: script.make_env(args), agent, args), args


@each(ALL)
def test_a_tiny_run(script):
    agent, result = train(script)
    assert result["finished"] and not agent.training


def test_edits_that_need_no_new_optimiser_go_on():
    agent, envs, args = start(ppo_continuous, total_timesteps=48)
    for _ in ppo_continuous.learn(agent, envs, args):
        agent.opponent = deepcopy(agent.actor).requires_grad_(False)
        agent.actor[1] = torch.nn.ReLU()
        before = agent.log_std.data.fill_(-1).clone()
    assert len(list(ppo_continuous.learn(agent, envs, args))) == 3
    assert not torch.equal(agent.log_std, before)


def test_a_weight_that_is_added_is_refused_and_the_next_call_trains_it():
    agent, envs, args = start(ppo_continuous)
    run = ppo_continuous.learn(agent, envs, args)
    next(run)
    before = agent.actor.append(torch.nn.Linear(1, 1))[-1].weight.item()
    with pytest.raises(ppo_continuous.RunError, match="learn anew"):
        next(run)
    list(ppo_continuous.learn(agent, envs, args))
    assert agent.actor[-1].weight.item() != before


@each(ALL)
def test_training_mode_left_on_between_yields_does_not_reach_the_rollout(script):
    agent, envs, args = start(script)
    modes, step = set(), envs.step
    envs.step = lambda action: modes.add(agent.training) or step(action)
    for _ in script.learn(agent.train(), envs, args):
        agent.train()
    assert modes == {False}


@each(ALL)
def test_each_call_meets_new_episodes_and_a_seed_gives_the_same_calls(script):
    def seeds_of_three_calls():
        agent, envs, args = start(script, total_timesteps=200 if script is dice_sac else 16)
        seeds, reset = [], envs.reset
        envs.reset = lambda seed: seeds.extend(seed) or reset(seed=seed)
        for _ in range(3):
            list(script.learn(agent, envs, args))
        return seeds

    seeds = seeds_of_three_calls()
    assert len(set(seeds)) == 6 and seeds == seeds_of_three_calls()


def test_the_readmes_snippet_gives_the_same_run_twice(capsys):
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    outputs = []
    for _ in range(2):
        exec(snippet.replace("20_000", "1024"), {})
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] and outputs[0].startswith("1024 [")


@each(VECTOR)
def test_settings_are_checked_before_they_are_used(script):
    agent, envs, args = start(script)
    with pytest.raises(script.RunError, match="--learning-rate"):
        next(script.learn(agent, envs, script.replace(args, learning_rate="fast")))
    with pytest.raises(script.RunError, match="--norm-obs"):
        train(script, norm_obs="yes")


@each(ALL)
def test_settings_that_the_agent_was_not_built_with_are_refused(script):
    others = {"hidden_size": 9, "norm_obs": False, "norm_critic": False, "motion_gain": 5}
    others |= {"init_noise": 3, "init_log_std": -4, "init_alpha": 1, "precision": "float32"}
    others |= {"activation": "tanh" if script is dice_sac else "relu", "num_agents": 1}
    others |= {"action_masks": "none" if script.SCRIPT == "dice_ppo" else "info", "memory": True}
    others |= {"diversity_value_network": True, "shrink_to": 50}
    agent, envs, args = start(script)
    for name in others.keys() & vars(args).keys():
        with pytest.raises(script.RunError, match=name):
            next(script.learn(agent, envs, script.replace(args, **{name: others[name]})))


def test_settings_that_the_agent_was_built_with_may_be_left_out():
    agent, envs, _ = start(ppo_discrete, norm_obs=False, activation="relu")
    args = ppo_discrete.Args(num_envs=2, num_steps=8, total_timesteps=16)
    assert next(ppo_discrete.learn(agent, envs, args)).steps == 16
    assert not agent.normaliser.enabled


@each(ALL)
def test_numpys_numbers_train_as_pythons_do(script):
    settings = tiny(script, seed=3, gamma=0.5)
    kinds = {int: np.int64, float: np.float32, bool: np.bool_}
    numpys = {name: kinds[type(x)](x) for name, x in settings.items() if type(x) in kinds}
    numpys["total_timesteps"] = np.float32(32)
    if script is not ppo_b_atari:
        numpys["env_kwargs"] = settings["env_kwargs"] | {"label": np.int8(1)}
    agent, result = script.train(script.Args(**settings | numpys))
    assert same_state(agent.state_dict(), script.train(script.Args(**settings))[0].state_dict())
    assert script.load(result["run_dir"]).args.seed == 3


@each(ALL)
def test_weights_that_are_not_finite_stop_the_run(script):
    agent, envs, args = start(script)
    next(getattr(agent, "critics" if script is dice_sac else "critic").parameters()).data *= np.nan
    with pytest.raises(script.RunError, match="NaN"):
        next(script.learn(agent, envs, args))


@each(ALL)
def test_weights_that_the_optimiser_would_miss_are_refused(script):
    agent, envs, args = start(script)
    run = script.learn(agent, envs, args)
    next(run)
    agent.actor = deepcopy(agent.actor)
    with pytest.raises(script.RunError, match="learn anew"):
        next(run)


def test_a_part_may_be_frozen_and_thawed_between_yields():
    agent, envs, args = start(ppo_continuous, total_timesteps=64)
    stds = []
    for progress in ppo_continuous.learn(agent, envs, args):
        stds.append(agent.log_std.item())
        agent.log_std.requires_grad_(progress.steps != 32)
    assert stds[0] != stds[1] == stds[2] != stds[3]
