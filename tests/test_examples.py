"""The programs in examples/ do their jobs, and lose nothing."""

import functools
import importlib
import itertools
import json
import pickle
import re
import shlex
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch
import tyro

import dice_ppo
import dice_sac
import ppo_continuous
import ppo_discrete
import toy_envs
from benchmarks.studies import INCIDENTAL
from examples import (
    deceptive,
    fine_tune,
    shared_policy,
    torch_simulator,
    tune_with_optuna,
)
from helpers import ROOT, each, same_state, saved, train


def test_the_commands_of_the_manual_parse():
    lines = re.findall(r"^python examples/(.*)", (ROOT / "docs/examples.md").read_text(), re.M)
    names = set()
    for name, *words in map(shlex.split, lines):
        main = importlib.import_module(f"examples.{name.removesuffix('.py')}").main
        # A stand-in with main's signature, so that nothing runs.
        tyro.cli(functools.wraps(main)(lambda *_, **__: None), args=words)
        names.add(name)
    assert names == {path.name for path in ROOT.glob("examples/*.py")}


# ---- tune_with_optuna.py -------------------------------------------------------------------------


def study(storage="runs/optuna.db"):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{storage}")


def outcomes(storage):
    trials = study(storage).trials
    return [(x.state.name, x.params, x.value) for x in trials if x.state.name != "FAIL"]


def test_a_stopped_search_goes_on_as_if_it_had_never_stopped(monkeypatch):
    def search(storage):
        tune_with_optuna.main("toy_envs:Target-v0", (), 1024, trials=2, storage=Path(storage))

    def step_until_stopped(*arguments):
        if next(steps) == 1100:  # In trial 2, which stays marked as running, as after a kill.
            raise KeyboardInterrupt
        return step(*arguments)

    step, steps = toy_envs.Target.step, itertools.count()
    monkeypatch.setattr(toy_envs.Target, "step", step_until_stopped)
    with pytest.raises(KeyboardInterrupt):
        search("runs/optuna.db")
    search("runs/optuna.db"), search("unbroken.db")
    assert [trial.state.name for trial in study().trials] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert outcomes("runs/optuna.db") == outcomes("unbroken.db")
    assert len({str(params) for _, params, _ in outcomes("unbroken.db")}) == 2


def test_trials_from_before_an_edit_to_the_environment_do_not_count(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    scores = iter([9.0, 1.0])
    monkeypatch.setattr(tune_with_optuna, "run_trial", lambda *_: next(scores))
    Path("edited.py").write_text(
        "import gymnasium, prize, toy_envs\ngymnasium.register('Edited-v0', toy_envs.Target)"
    )
    for prize in 9, 1, 1, 9:
        Path("prize.py").write_text(f"X = {prize}")
        tune_with_optuna.main("edited:Edited-v0", (), 2048, trials=1)
        assert f"Best return: {prize}." in capsys.readouterr().out


def test_a_search_prunes_survives_divergence_and_prints_a_command(monkeypatch, capsys, command):
    def learn(agent, envs, args):
        if (first := next(returns)) is None:
            agent.kl_coef.fill_(np.nan)
            ppo_discrete.check_finite(agent)
        for steps in args.batch_size, 2 * args.batch_size:
            yield SimpleNamespace(steps=steps, returns=[first])

    budget = 2 * ppo_discrete.Args().batch_size
    returns = iter([1, 2, 5, 4, 3, None, 0])
    with monkeypatch.context() as patch:
        patch.setattr(ppo_discrete, "learn", learn)
        tune_with_optuna.main("toy_envs:Target-v0", ("actions=discrete",), budget, trials=7)
    *_, diverged, pruned, best, line = capsys.readouterr().out.splitlines()
    assert "diverged" in diverged and "pruned" in pruned and ": 5." in best

    assert (
        command(ppo_discrete, *shlex.split(line)[3:], "--no-compile", "--run-dir", "best")[0] == 0
    )
    assert saved("best")["settings"].items() >= study().trials[2].params.items()


# ---- fine_tune.py --------------------------------------------------------------------------------


def tune(script, **flags):
    flags = {"total_timesteps": 64, "test_every": 16, "episodes": 1} | flags
    fine_tune.main(script.SCRIPT, Path("old"), Path("new"), **flags)


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@each([ppo_discrete, ppo_continuous, dice_ppo, dice_sac])
def test_fine_tuning_gives_a_run_on_the_new_task_and_overwrites_nothing(
    script, capsys, monkeypatch
):
    train(script, run_dir="old")
    old = files("old")
    actions = "actions=discrete" if script is ppo_discrete else "actions=box"
    tune(script, env_id="toy_envs:Shifted-v0", env_kwargs=(actions, "centre=7"))
    assert "step 64" in capsys.readouterr().out
    args = script.load("new").args
    assert (args.env_id, args.env_kwargs["centre"]) == ("toy_envs:Shifted-v0", 7)
    assert len(script.evaluate("new", episodes=1)) == 1

    new = files("new")
    for out in "old", "new":
        with pytest.raises(SystemExit, match="already holds a run"):
            fine_tune.main(script.SCRIPT, Path("old"), Path(out))
    assert (files("old"), files("new")) == (old, new)
    monkeypatch.setattr(script.time, "sleep", lambda _: None)
    assert script.resume("new", total_timesteps=96)[1]["steps"] == 96


@pytest.mark.parametrize(
    ("scores", "stop_at", "kept", "steps"),
    [
        ([1, 2, 5, 3, 4], np.inf, 2, 64),
        ([5, 1, 2, 3, 4], np.inf, 0, 64),
        ([1, 2, 5], 5, 2, 32),
        ([5], 5, 0, 0),
        ([1, 5, 2, KeyboardInterrupt], np.inf, 1, None),
    ],
)
def test_fine_tuning_keeps_the_best_agent(scores, stop_at, kept, steps, monkeypatch):
    def test(script, agent, args, episodes):
        tested.append({name: x.clone() for name, x in agent.state_dict().items()})
        if (score := scores[len(tested) - 1]) is KeyboardInterrupt:
            raise KeyboardInterrupt
        return score

    tested = []
    monkeypatch.setattr(fine_tune, "test", test)
    train(ppo_continuous, run_dir="old")
    with suppress(KeyboardInterrupt):
        tune(ppo_continuous, stop_at=stop_at)
    assert len(tested) == len(scores) and steps in (saved("new")["counters"][0], None)
    assert same_state(tested[0], saved("old")["state"]["agent"])
    state = ppo_continuous.load("new").state_dict()
    assert [i for i, other in enumerate(tested) if same_state(state, other)] == [kept]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env_kwargs": ("actions=matrix",)}, "do not fit"),
        ({"total_timesteps": 5}, "--total-timesteps 5"),
        ({"learning_rate": -1}, "--learning-rate"),
    ],
)
def test_a_refused_fine_tuning_leaves_no_folder(flags, message):
    train(ppo_continuous, run_dir="old")
    with pytest.raises(SystemExit, match=message):
        tune(ppo_continuous, **flags)
    assert not Path("new").exists()


def test_fine_tuning_keeps_the_step_size_and_a_result_of_no_steps_is_not_overwritten():
    agent, _ = train(ppo_continuous, run_dir="old")
    tune(ppo_continuous, total_timesteps=1e6, stop_at=-1e9)
    assert saved("new")["settings"]["learning_rate"] == agent.args.first_lr
    with pytest.raises(ppo_continuous.RunError, match="already holds a run"):
        train(ppo_continuous, run_dir="new")


def test_fine_tuning_records_a_mask_that_the_new_task_brings():
    train(ppo_discrete, run_dir="old")
    tune(ppo_discrete, env_kwargs=("mask=[1,0]",))
    assert ppo_discrete.load("new").masked


# ---- deceptive.py --------------------------------------------------------------------------------


def scripted(*moves):
    """A player who makes these moves, and then repeats the last."""
    moves = itertools.chain(moves, itertools.repeat(moves[-1]))
    return lambda _: np.array(next(moves), np.float32, ndmin=1)


@pytest.mark.parametrize(
    ("layout", "moves", "end", "steps", "prize"),
    [
        ("corridor:2:10", [-1], [-2], 2, 1),
        ("trap:2:10", [-1, -1, 1], [-2], 25, 1),
        ("trap:2:10", [-1, 1], [10], 12, 10),
        ("corridor:2:10", [1], [10], 10, 10),
        ("corridor:3:7", [0.25], [5.5], 22, 0),
        ("maze:2:8", [(-1, 1)], [-2, 1], 2, 1),
        ("maze:2:8", [(0, 1)], [0, 1], 23, 0),
        ("maze:2:8", [(1, -1)], [5, -4], 23, 0),
        ("maze:2:8", [(1, 0)] * 4 + [(0, 1)], [4, 4], 8, 10),
        ("maze:2:8", [(1, 0)] * 3 + [(0, 1)] * 2 + [(-1, 0)], [3, 2], 23, 0),
    ],
)
def test_prizes_walls_and_limits(layout, moves, end, steps, prize):
    walk = deceptive.walk(scripted(*moves), gym.make(deceptive.register(layout)))
    assert (walk.places[-1].tolist(), len(walk.places) - 1, walk.prize) == (end, steps, prize)


def test_a_seed_counts_once_if_any_of_its_agents_finds_the_large_prize():
    trials = [[deceptive.Walk(None, x) for x in row] for row in ([1, 10, 10], [1, 0], [10])]
    assert deceptive.count_found(trials) == 2


@pytest.mark.parametrize(
    ("method", "agents"), [("PPO", 1), ("DiCE", 5), ("Lone agent", 1), ("TNB", 2)]
)
def test_methods_share_a_budget_and_each_agent_walks(method, agents, monkeypatch):
    step, steps = deceptive.Corridor.step, itertools.count()
    monkeypatch.setattr(deceptive.Corridor, "step", lambda *x: (next(steps), step(*x))[1])
    walks = deceptive.trial("corridor:2:10", deceptive.methods(0.1)[method], seed=1, steps=2048)
    assert 2000 <= next(steps) - sum(len(x.places) - 1 for x in walks) <= 2048
    assert len({x.places.tobytes() for x in walks}) == len(walks) == agents


def test_the_distance_bonus_takes_the_place_of_diversity_and_then_gives_it_back(monkeypatch):
    judge, batches = dice_ppo.judge_diversity, []
    monkeypatch.setattr(dice_ppo, "update", lambda *x: batches.append(x[2]) or torch.zeros(5))
    deceptive.trial("corridor:1:10", deceptive.methods(0)["Distance bonus"], seed=1, steps=1000)
    batch = batches[0]
    assert torch.allclose(batch.diversity, 0.001 * batch.obs[..., 0] ** 2)
    # In the first environment's 50 steps, the return goes on except where an episode ends.
    later = (batch.diversity_adv - batch.diversity)[0, :49]
    start = batch.obs[0, 0, 0]
    goes_on = batch.obs[0, 1:50, 0] != start
    assert torch.allclose(later, 0.995 * batch.diversity_adv[0, 1:50] * goes_on, atol=1e-6)
    assert not goes_on.all() and dice_ppo.judge_diversity is judge


@pytest.mark.parametrize(("method", "script"), [("PPO", ppo_continuous), ("DiCE", dice_ppo)])
def test_deceptive_leaves_no_setting_to_the_scripts_defaults(method, script):
    given = {"env_id", "env_kwargs", "seed", "total_timesteps"} | INCIDENTAL
    assert set(deceptive.methods(0)[method].keywords) == set(vars(script.Args())) - given


def test_the_stored_counts_are_of_the_examples_settings():
    methods = deceptive.methods(0.05)
    lines = (ROOT / "benchmarks/deceptive-counts.jsonl").read_text().splitlines()
    assert {json.loads(line)["method"] for line in lines} == set(methods) - {"TNB"}
    for row in map(json.loads, lines):
        wanted = {"total_timesteps": 40_960} | methods[row["method"]].keywords
        older = (ppo_continuous if "PPO" in row["method"] else dice_ppo).OLDER_SETTINGS
        assert wanted == {name: (older | row["settings"])[name] for name in wanted}
        assert row["found"] == sum(deceptive.LARGE in prizes for prizes in row["prizes"])


def test_deceptive_counts_and_draws(monkeypatch, capsys):
    # The trials are pickled as for a worker, and then run here.
    pool = SimpleNamespace(map=lambda trial, seeds: map(pickle.loads(pickle.dumps(trial)), seeds))
    monkeypatch.setattr(deceptive, "ProcessPoolExecutor", lambda *_: nullcontext(pool))
    chosen = {"only": ("PPO + entropy", "DiCE, weight 1.5"), "counts": Path("counts.jsonl")}
    deceptive.main(("maze:2:10",), seeds=1, total_timesteps=2048, out=Path("walks.png"), **chosen)
    assert Path("walks.png").read_bytes().startswith(b"\x89PNG")
    rows = list(map(json.loads, Path("counts.jsonl").read_text().splitlines()))
    said = re.findall(r"far prize on (\d) of 1 seeds", capsys.readouterr().out)
    assert [str(x["found"]) for x in rows] == said
    assert [len(x["prizes"][0]) for x in rows] == [1, 5]
    assert rows[-1]["settings"]["diversity_weight"] == 1.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"layouts": ("maze:8:2",)}, "NEAR < FAR"),
        ({"layouts": ("cave:2:8",)}, "cave:2:8 must be like"),
        ({"seeds": 0}, "a seed"),
        ({"total_timesteps": 100}, "2048 or more"),
        ({"out": Path("missing/walks.png")}, "folder that exists"),
        ({"counts": Path("counts.csv")}, "must be a .jsonl"),
        ({"only": ("PPO", "SAC")}, "'Lone agent'"),
    ],
)
def test_deceptive_refuses_before_it_trains(flags, message):
    with pytest.raises(SystemExit, match=message):
        deceptive.main(**flags)


# ---- Batched simulators --------------------------------------------------------------------------


def test_the_torch_simulator_is_learned(capsys):
    torch_simulator.main(num_envs=64, rollouts=30)
    shares = [int(x) for x in re.findall(r"(\d+)% of \d\d", capsys.readouterr().out)]
    assert shares[0] < 15 and shares[-1] > 50


def test_each_seat_plays_its_own_agent_and_a_game_restarts_a_step_late():
    game = shared_policy.simple_spread_v4.parallel_env
    envs, twin = shared_policy.Seats([game(), game()]), game()
    envs.reset(seed=3), twin.reset(seed=4)
    for _ in range(25):
        obs, reward, _, truncated, _ = envs.step(np.array([0, 0, 0, 1, 2, 3]))
        seen, paid, *_ = twin.step(dict(zip(twin.agents, [1, 2, 3], strict=True)))
    assert np.array_equal(obs[3:], [*seen.values()]) and [*reward[3:]] == [*paid.values()]
    assert truncated.all() and not envs.step(np.zeros(6, int))[3].any()


def test_a_shared_policy_trains_and_is_scored(capsys):
    shared_policy.main(total_timesteps=1536, episodes=1)
    assert re.search(r"Random play: -\d.*\nThe shared policy: -\d", capsys.readouterr().out)
