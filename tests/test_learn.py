"""`learn`, driven by a program: edits between yields, repeated calls, and one count of episodes."""

import re
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch

import dice_sac
import ppo_b_atari
import ppo_continuous
import ppo_discrete
from helpers import ALL, ROOT, VECTOR, curve, each, having, tiny, train


def start(script, *args, wrap=lambda env: env, **changes):
    """An agent, its environments, and settings that give two yields."""
    steps = {"total_timesteps": 202, "learning_starts": 196} if script is dice_sac else {}
    args = script.Args(**tiny(script, *args, **steps | changes))
    agent = script.Agent(script.make_env(args), args)
    if script is ppo_b_atari:
        return agent, script.make_games(args, args.num_envs), args
    return agent, script.vectorise(lambda: wrap(script.make_env(args)), agent, args), args


@each(ALL)
def test_a_tiny_run(script):
    agent, result = train(script)
    assert result["finished"] and not agent.training


@each(ALL)
@pytest.mark.parametrize("edit", ["replace", "unfreeze", "freeze"])
def test_weights_that_the_optimiser_would_miss_are_refused(script, edit):
    agent, envs, args = start(script)
    agent.actor.requires_grad_(edit != "unfreeze")
    if script.SCRIPT.startswith("dice"):  # A team's actors need some weight to train.
        next(agent.actor.parameters()).requires_grad_()
    run = script.learn(agent, envs, args)
    next(run)
    if edit == "replace":
        agent.actor = deepcopy(agent.actor)
    else:
        agent.actor.requires_grad_(edit == "unfreeze")
    with pytest.raises(script.RunError, match=r"actor\..*learn anew"):
        next(run)


def test_edits_that_need_no_new_optimiser_go_on(capsys):
    agent, envs, args = start(ppo_continuous, total_timesteps=48)
    for _ in ppo_continuous.learn(agent, envs, args):
        agent.opponent = deepcopy(agent.actor)
        agent.actor[1] = torch.nn.ReLU()
        before = agent.log_std.data.fill_(-1).clone()
    assert capsys.readouterr().out == "opponent is not trained until you call learn anew.\n"
    assert len(list(ppo_continuous.learn(agent, envs, args))) == 3
    assert not torch.equal(agent.log_std, before)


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
        names = vars(ppo_discrete) | {"make_my_env": lambda: gym.make("CartPole-v1")}
        exec(snippet.replace("50_000", "1024"), names)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] and outputs[0].startswith("1024 [")


@each(VECTOR)
def test_settings_are_checked_before_they_are_used(script):
    agent, envs, args = start(script)
    with pytest.raises(script.RunError, match="--learning-rate"):
        next(script.learn(agent, envs, script.replace(args, learning_rate="fast")))
    with pytest.raises(script.RunError, match="--activation"):
        start(script, activation="gelu")


@each(VECTOR)
def test_train_counts_each_step_once(script, monkeypatch):
    counted, record = [], script.Scoreboard.record
    monkeypatch.setattr(
        script.Scoreboard, "record", lambda *x: counted.append(len(x[1])) or record(*x)
    )
    train(script)
    assert sum(counted) == 32


@having("Run", among=VECTOR)
def test_a_run_counts_and_checks_for_a_loop_of_the_callers_own(script):
    agent, envs, args = start(script, run_dir="run")
    reward, ended = torch.ones(2, 2), torch.tensor([[False, False], [True, False]])
    with script.Run(args, None, "cpu") as run:
        run.start(envs, script.Scoreboard(2), agent=agent)
        for _ in range(2):
            run.log(reward, ended, losses={})
        agent.normaliser.var.fill_(np.inf)
        with pytest.raises(script.RunError, match="NaN"):
            run.log(reward, ended, losses={})
    assert curve("run", "charts/episodic_return") == [(4, 2), (8, 2)]
