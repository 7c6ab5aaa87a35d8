"""Our defaults against Stable-Baselines3's, on the small tasks that people try first.

    python -m benchmarks.everyday --workers 2   # Run what is missing, and print the table.
    python -m benchmarks.everyday --contenders  # Only print it.
    python -m benchmarks.everyday --contenders far --flags gamma 0.999 --tasks Swimmer Pendulum

The last runs a variant of ours, under a name of your choice, and sets it against our defaults.

Each side gets a task's budget of steps, and one thread. SB3 has PPO's untouched defaults, one
environment and VecNormalize. It rounds the budget up to whole rollouts, and we round it down. It
sees MiniGrid through the same one-hot features as we do. It has no use for Taxi's action mask,
which we use.

The score is the same for both: the mean raw return of the same 20 episodes, with the likeliest
action and frozen normalisers. CPU time covers making the agent and training it, with any compiler.
"""

import ast
import dataclasses
import importlib
import importlib.util
import itertools
import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import psutil
import torch
import tyro

from ppolab.batch import check_workers
from ppolab.summaries import RETIRED, with_step_size

RESULTS = Path(__file__).parent / "everyday-results"
SB3, OURS = "sb3", "ours"
SEEDS = (1, 2, 3)
EVALUATION_SEEDS = range(1_000_000, 1_000_020)
LONGEST_EPISODE = 2_000  # For a task with no time limit of its own.

Policy = Callable[[Any, dict[str, Any]], Any]  # From an observation and its info to an action.
Run = dict[str, Any]  # One line of a results file.
Job = tuple[str, str, int, dict[str, Any]]  # A contender, a task, a seed and flags.


class Task(NamedTuple):
    env_id: str
    script: str
    steps: int
    held_out: bool = False  # The defaults were chosen without a run on it.
    needs: str | None = None  # An optional package.


_DISCRETE, _CONTINUOUS = "ppo_discrete", "ppo_continuous"
TASKS = {
    "CartPole": Task("CartPole-v1", _DISCRETE, 30_000),
    "Acrobot": Task("Acrobot-v1", _DISCRETE, 40_000, held_out=True),
    "MountainCar": Task("MountainCar-v0", _DISCRETE, 100_000),
    "FrozenLake": Task("FrozenLake-v1", _DISCRETE, 30_000),
    "Taxi": Task("Taxi-v4", _DISCRETE, 60_000, held_out=True),
    "DoorKey": Task("minigrid:MiniGrid-DoorKey-5x5-v0", _DISCRETE, 30_000, True, "minigrid"),
    "Harvest": Task("benchmarks.everyday_tasks:Harvest-v0", _DISCRETE, 80_000),
    "LunarLander": Task("LunarLander-v3", _DISCRETE, 200_000, needs="Box2D"),
    "Dial": Task("benchmarks.everyday_tasks:Dial-v0", _CONTINUOUS, 20_000),
    "Pendulum": Task("Pendulum-v1", _CONTINUOUS, 100_000),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", _CONTINUOUS, 100_000),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", _CONTINUOUS, 100_000, True, "Box2D"),
    "BipedalWalker": Task("BipedalWalker-v3", _CONTINUOUS, 100_000, True, "Box2D"),
    "InvertedPendulum": Task("InvertedPendulum-v5", _CONTINUOUS, 20_000),
    "Reacher": Task("Reacher-v5", _CONTINUOUS, 60_000, held_out=True),
    "Swimmer": Task("Swimmer-v5", _CONTINUOUS, 200_000),
    "Hopper": Task("Hopper-v5", _CONTINUOUS, 100_000),
    "HalfCheetah": Task("HalfCheetah-v5", _CONTINUOUS, 100_000),
}


# ---- One run -------------------------------------------------------------------------------------


def train_ours(task: Task, seed: int, flags: dict[str, Any]) -> Policy:
    script = importlib.import_module(task.script)
    args = script.Args(env_id=task.env_id, seed=seed, total_timesteps=task.steps, **flags)
    torch.manual_seed(seed)
    with gym.make(task.env_id) as env:
        agent = script.Agent(env, args)
    envs = script.vectorise(lambda: gym.make(task.env_id), agent, args)
    for _ in script.learn(agent, envs, args):
        pass
    envs.close()
    return agent.act


def train_sb3(task: Task, seed: int) -> Policy:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = _for_sb3(gym.make(task.env_id))
    # VecNormalize refuses a Discrete observation, which SB3 makes one-hot by itself.
    norm_obs = isinstance(env.observation_space, gym.spaces.Box)
    envs = VecNormalize(DummyVecEnv([lambda: env]), norm_obs=norm_obs)
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu").learn(task.steps)
    envs.close()

    def act(obs: Any, info: dict[str, Any]) -> Any:
        obs = env.observation(obs) if isinstance(env, gym.ObservationWrapper) else obs
        action = model.predict(envs.normalize_obs(obs), deterministic=True)[0]
        return action if action.ndim else action.item()

    return act


def _for_sb3(env: gym.Env) -> gym.Env:
    """SB3 cannot read MiniGrid's observations, so it gets the features that our script makes."""
    if not isinstance(env.observation_space, gym.spaces.Dict):
        return env
    script = importlib.import_module(_DISCRETE)
    own = env.observation_space
    space = gym.spaces.Box(0, 1, (script.count_features(own),))
    return gym.wrappers.TransformObservation(
        env, lambda obs: script.flatten(own, obs).astype("float32"), space
    )


def score(env_id: str, act: Policy) -> float:
    """The mean raw return of the evaluation episodes."""
    total = 0.0
    with gym.make(env_id) as env:
        for seed in EVALUATION_SEEDS:
            obs, info = env.reset(seed=seed)
            for _ in range(LONGEST_EPISODE):
                obs, reward, terminated, truncated, info = env.step(act(obs, info))
                total += float(reward)
                if terminated or truncated:
                    break
    return total / len(EVALUATION_SEEDS)


def _cpu_seconds() -> float:
    """Of this process and of its children, such as the compiler, ended or not."""
    seconds = time.process_time() + sum(os.times()[2:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:4])
    return seconds


def settings(contender: str, task: Task, flags: dict[str, Any]) -> dict[str, Any]:
    """What a stored run must have been made with, to count."""
    if contender == SB3:
        return {"env_id": task.env_id, "total_timesteps": task.steps}
    script = importlib.import_module(task.script)
    args = script.Args(env_id=task.env_id, total_timesteps=task.steps, **flags)
    ignored = {"seed", "run_dir", "device", "env_kwargs"}
    held = with_step_size(task.script, dataclasses.asdict(args))
    return {name: x for name, x in held.items() if name not in ignored}


def run(contender: str, name: str, seed: int, flags: dict[str, Any]) -> Run:
    task = TASKS[name]
    torch.set_num_threads(1)
    module = importlib.import_module("stable_baselines3" if contender == SB3 else task.script)
    gym.make(task.env_id).close()  # Imports are no part of the time.
    start = _cpu_seconds()
    act = train_sb3(task, seed) if contender == SB3 else train_ours(task, seed, flags)
    seconds = _cpu_seconds() - start
    result = {"task": name, "seed": seed, "score": round(score(task.env_id, act), 4)}
    made_with = {"version": module.__version__} if contender == SB3 else {"flags": flags}
    made_with["settings"] = settings(contender, task, flags)
    return result | {"cpu_seconds": round(seconds, 1)} | made_with


# ---- Stored results ------------------------------------------------------------------------------


def _read(contender: str, results: Path) -> list[Run]:
    path = results / f"{contender}.jsonl"
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]


def store(contender: str, new: Run, results: Path = RESULTS) -> None:
    """Add a run to the contender's file, in place of any other of its task and seed."""
    runs = {(x["task"], x["seed"]): x for x in [*_read(contender, results), new]}
    results.mkdir(parents=True, exist_ok=True)
    draft = results / f"{contender}.part"
    draft.write_text("".join(json.dumps(runs[key]) + "\n" for key in sorted(runs)), "utf-8")
    draft.replace(results / f"{contender}.jsonl")


def changes(contender: str, stored: Run) -> list[str]:
    """The settings that the run would have otherwise today. If there are any, it is stale."""
    if stored["task"] not in TASKS:
        return ["task"]
    try:
        now = settings(contender, TASKS[stored["task"]], stored.get("flags", {}))
    except TypeError:  # A flag that the script no longer has.
        return ["flags"]
    then = {name: x for name, x in stored["settings"].items() if name not in RETIRED}
    return sorted(name for name in now | then if now.get(name, ...) != then.get(name, ...))


def load(contender: str, results: Path = RESULTS) -> list[Run]:
    """The contender's stored runs, without the stale ones."""
    return [x for x in _read(contender, results) if not changes(contender, x)]


# ---- The table -----------------------------------------------------------------------------------


def verdict(scores: Sequence[float], rivals: Sequence[float]) -> str:
    if min(len(scores), len(rivals)) < 2:
        return "needs 2 seeds"
    if min(scores) > max(rivals):
        return "ahead"
    return "behind" if max(scores) < min(rivals) else "too close to tell"


def _cell(scores: Sequence[float]) -> str:
    def number(x: float) -> str:
        return f"{x:.0f}" if abs(x) >= 100 else f"{x:.3g}"

    if len(set(scores)) < 2:
        return number(scores[0]) if scores else "not run"
    return f"{number(statistics.mean(scores))} ({number(min(scores))} to {number(max(scores))})"


def table(
    contender: str = OURS, rival: str = SB3, results: Path = RESULTS, seeds: Sequence[int] = SEEDS
) -> str:
    """Markdown: each task's mean scores with their ranges and a verdict, and then the totals."""
    names = [{SB3: "SB3", OURS: "Ours"}.get(x, x) for x in (contender, rival)]
    ours, theirs = (
        {(x["task"], x["seed"]): x for x in load(side, results) if x["seed"] in seeds}
        for side in (contender, rival)
    )
    lines = [f"| Task | Steps | {names[0]} | {names[1]} | Verdict |", "| --- " * 5 + "|"]
    verdicts, gaps = [], []
    for name, task in TASKS.items():
        a, b = ([x["score"] for x in y.values() if x["task"] == name] for y in (ours, theirs))
        if a and b:
            verdicts.append(verdict(a, b))
            gaps.append(statistics.mean(a) - statistics.mean(b))
        if a or (b and contender == OURS):
            label = f"{name} (held out)" if task.held_out else name
            cells = label, f"{task.steps:,}", _cell(a), _cell(b), verdicts[-1] if a and b else ""
            lines.append(f"| {' | '.join(cells)} |")
    if gaps:
        lines += [
            "",
            f"{names[0]}: ahead on {verdicts.count('ahead')} of {len(gaps)} tasks and behind on "
            f"{verdicts.count('behind')}, with the higher mean on {sum(x > 0 for x in gaps)} and "
            f"an equal one on {gaps.count(0)}.",
        ]
    if both := ours.keys() & theirs.keys():
        own, other = (sum(x[key]["cpu_seconds"] for key in both) for x in (ours, theirs))
        lines.append(
            f"CPU time for the {len(both)} runs that both have: {own:,.0f} s against "
            f"{other:,.0f} s, or {own / other:.0%}."
        )
    for side in contender, rival:
        if stale := [found for x in _read(side, results) if (found := changes(side, x))]:
            changed = ", ".join(sorted(set().union(*stale)))
            lines.append(f"Stale runs of {side}, left out: {len(stale)}. Changed since: {changed}.")
    return "\n".join(lines)


# ---- The command ---------------------------------------------------------------------------------


@dataclass(frozen=True)
class Options:
    """What to run."""

    contenders: tuple[str, ...] = (SB3, OURS)  # Any other name is a variant of ours, with --flags.
    # The variant's settings, as in: gamma 0.999 norm_obs False
    flags: dict[str, str] = field(default_factory=dict)
    tasks: tuple[str, ...] = tuple(TASKS)
    seeds: tuple[int, ...] = SEEDS  # Tune on others than these.
    workers: int = 1  # Runs side by side, up to 1024. More than one a core inflates CPU times.
    results: Path = RESULTS  # The folder, with a file for each contender.


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return math.inf if text == "inf" else text


def missing_runs(options: Options) -> list[Job]:
    """The runs that are asked for, can be made here, and are not stored yet."""
    if unknown := [name for name in options.tasks if name not in TASKS]:
        raise SystemExit(f"No task is called {unknown[0]}. Choose from: {' '.join(TASKS)}")
    flags = {name.replace("-", "_"): _value(text) for name, text in options.flags.items()}
    variants = set(options.contenders) - {SB3, OURS}
    if len(variants) != bool(flags):
        raise SystemExit("A variant needs both one name of its own in --contenders, and --flags.")
    jobs, absent = [], set()
    for contender in options.contenders:
        own = flags if contender in variants else {}
        stored = load(contender, options.results)
        done = {(x["task"], x["seed"]) for x in stored if x.get("flags", {}) == own}
        for seed, name in itertools.product(options.seeds, options.tasks):
            try:
                settings(contender, TASKS[name], own)
            except TypeError as error:
                raise SystemExit(f"The flags do not suit {name}: {error}") from None
            if (name, seed) not in done:
                needs = TASKS[name].needs, "stable_baselines3" if contender == SB3 else None
                lacking = {x for x in needs if x and not importlib.util.find_spec(x)}
                jobs += [] if lacking else [(contender, name, seed, own)]
                absent |= lacking
    for package in sorted(absent):
        print(f"Skipping the runs that need {package}. For them: pip install {package}")
    return jobs


def _finished(jobs: list[Job], workers: int) -> Iterator[tuple[str, Run]]:
    if workers <= 1:
        yield from ((job[0], run(*job)) for job in jobs)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        contenders = {pool.submit(run, *job): job[0] for job in jobs}
        yield from ((contenders[future], future.result()) for future in as_completed(contenders))
    finally:
        pool.shutdown(cancel_futures=True)


def main(options: Options) -> None:
    check_workers(options.workers)
    for contender, result in _finished(missing_runs(options), options.workers):
        store(contender, result, options.results)
        line = "{task}, seed {seed}: {score} in {cpu_seconds} s".format(**result)
        print(f"{contender} on {line}", flush=True)
    for contender in [x for x in options.contenders if x != SB3] or [OURS]:
        rival = SB3 if contender == OURS else OURS
        print(f"\n{table(contender, rival, options.results, options.seeds)}")


if __name__ == "__main__":
    main(tyro.cli(Options))
