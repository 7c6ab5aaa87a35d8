"""Is the advice of `ppolab show` right? Spoil runs, follow its first advice, and score both.

    python -m benchmarks.advice

Healthy runs must get no warning. Runs that are in the folder already are kept, and judged anew.
"""

import contextlib
import hashlib
import importlib
import io
import shlex
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import tyro

from ppolab.advice import findings
from ppolab.record import Record
from ppolab.report import better_side
from ppolab.scripts import flags
from ppolab.text import markdown, number

_Case = tuple[str, str, int, dict[str, Any]]  # A script, a task, a budget, and other settings.
_POLE = "ppo_discrete", "CartPole-v1"
_SWING = "ppo_continuous", "Pendulum-v1"
_SPOILED: list[_Case] = [
    (*_POLE, 30_000, {"learning_rate": 0.2}),
    (*_POLE, 30_000, {"learning_rate": 2e-6}),
    (*_POLE, 30_000, {"gamma": 0.3}),
    (*_POLE, 30_000, {"ent_coef": 2.0}),
    (*_SWING, 25_000, {}),
    ("ppo_discrete", "MountainCar-v0", 9_000, {}),
    (*_SWING, 60_000, {"init_log_std": -5.0}),
    (*_SWING, 60_000, {"norm_reward": False}),
]
_HEALTHY: list[_Case] = [
    (*_POLE, 100_000, {}),
    ("ppo_discrete", "Acrobot-v1", 60_000, {}),
    ("ppo_discrete", "MountainCar-v0", 100_000, {}),
    (*_SWING, 100_000, {}),
    ("ppo_continuous", "benchmarks.everyday_tasks:Dial-v0", 20_000, {}),
    ("ppo_continuous", "MountainCarContinuous-v0", 100_000, {}),
    ("ppo_b_mujoco", "InvertedPendulum-v5", 150_000, {}),
    ("dice_ppo", "CartPole-v1", 300_000, {}),
]


def _run(name: str, args: Any, runs: Path) -> Record:
    folder = runs / hashlib.sha256(f"{name} {args}".encode()).hexdigest()[:12]
    script = importlib.import_module(name)
    with contextlib.redirect_stdout(io.StringIO()):
        if not (folder / "checkpoint.pt").exists():
            script.train(script.Args(**vars(args) | {"run_dir": folder}))
        elif not Record(folder).finished:
            script.resume(folder)
    return Record(folder)


def _start(case: _Case, seed: int, runs: Path) -> Record:
    name, env_id, steps, settings = case
    settings = settings | {"total_timesteps": steps, "seed": seed, "compile": False}
    return _run(name, importlib.import_module(name).Args(env_id=env_id, **settings), runs)


def _follow(run: Record, runs: Path) -> tuple[str, Record]:
    """The first warning, and the run that its command makes. With no warning, the run itself."""
    if not (warnings := [x for x in findings(run) if x.sure]):
        return "none", run
    words = shlex.split(run.command(warnings[0].changes))[len(run.launcher()) :]
    args = tyro.cli(importlib.import_module(run.script).Command, args=words).args
    return warnings[0].sign, _run(run.script, args, runs)


def _name(case: _Case) -> str:
    name, env_id, steps, settings = case
    typed = f", `{' '.join(flags(settings))}`" if settings else ""
    return f"`{name}` on {env_id.rpartition(':')[2]}, {steps // 1000}k{typed}"


def _scores(runs: Any) -> np.ndarray:
    return np.array([run.score().value for run in runs])


def main(seeds: tuple[int, ...] = (1, 2, 3), runs: Path = Path("runs/advice")) -> None:
    """Print a table of the spoiled runs, and one of the healthy.

    Args:
        seeds: The seeds of each case.
        runs: Where the run folders go.
    """
    rows = []
    for case in _SPOILED:
        before = [_start(case, seed, runs) for seed in seeds]
        signs, after = zip(*(_follow(run, runs) for run in before), strict=True)
        old, new = _scores(before), _scores(after)
        helped = {1: "yes", 0: "too close to tell", -1: "no"}[better_side(new, old)]
        rows.append([_name(case), "; ".join(dict.fromkeys(signs))])
        rows[-1] += [number(fmean(old)), number(fmean(new)), helped]
    print(markdown(["Spoiled run", "First warning", "Before", "After", "Helped"], rows), end="\n\n")
    rows = []
    for case in _HEALTHY:
        made = [_start(case, seed, runs) for seed in seeds]
        said = [f"{x.sign} ({r.settings['seed']})" for r in made for x in findings(r) if x.sure]
        rows.append([_name(case), number(fmean(_scores(made))), "; ".join(said) or "none"])
    print(markdown(["Healthy run", "Last tenth", "Warnings (seed)"], rows))


if __name__ == "__main__":
    tyro.cli(main)
