"""Go on from a trained agent on a changed task. Keep the best agent, and stop at a score.

    python examples/fine_tune.py ppo_continuous runs/swing runs/heavy --env-kwargs g=14

The run that is loaded is only read. The result is a run like any other, for `load` and --evaluate,
except that its checkpoint holds the agent that scored best, which need not be the last.
"""

import importlib.util
import math
import os
import sys
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import tyro


def fine_tune(
    script: Any, agent: Any, args: Any, stop_at: float, every: int, episodes: int
) -> tuple[int, float]:
    """Train, test now and then, and keep the best in args.run_dir. Returns its step and score."""
    with script.Run(args, checkpoint=None, auto_device="cpu") as run:
        # The loaded agent is the one to beat, so that what is kept never tests worse.
        best, best_score, best_step = deepcopy(agent), test(script, agent, args, episodes), 0
        print(f"step 0: return {best_score:.2f}", flush=True)

        if hasattr(script, "Team"):
            scoreboard = script.TeamScoreboard(agent, args.num_envs)
        else:
            scoreboard = script.Scoreboard(args.num_envs)
        envs = script.vectorise(lambda: script.make_env(args), agent, args, spread=script.Workers)
        # However the block ends, Run saves what it is given here: `best`, and not `agent`.
        run.start(envs, scoreboard, agent=best)
        if best_score >= stop_at:
            return best_step, best_score

        tested_at = 0
        for progress in script.learn(agent, envs, args):
            if progress.steps >= min(tested_at + every, args.final_step):
                score, tested_at = test(script, agent, args, episodes), progress.steps
                run.bar.write(f"step {progress.steps}: return {score:.2f}")
                if score > best_score:
                    best.load_state_dict(agent.state_dict())
                    best_score, best_step = score, progress.steps
            best.masked = agent.masked  # The new task may have brought an action mask.
            run.log(progress.reward, progress.ended, losses=progress.losses)
            if best_score >= stop_at:
                break
    return best_step, best_score


def test(script: Any, agent: Any, args: Any, episodes: int) -> float:
    """The mean return of the likeliest actions. Every test has the same starts, to be fair."""
    returns = []
    with closing(script.make_evaluation_env(args, render=False)) as env:
        for episode in range(episodes):
            # --evaluate starts from args.seed, so it scores the winner on other episodes.
            obs, info = env.reset(seed=args.seed + 1 + episode)
            total, terminated, truncated = 0.0, False, False
            while not (terminated or truncated):
                obs, reward, terminated, truncated, info = env.step(agent.act(obs, info))
                total += reward
            returns.append(total)
    return mean(returns)


def main(
    script: str,
    run_dir: Path,
    out: Path,
    /,
    env_id: str | None = None,
    env_kwargs: tuple[str, ...] = (),
    total_timesteps: float = 100_000,
    learning_rate: float | None = None,
    stop_at: float = math.inf,
    test_every: int = 10_000,
    episodes: int = 10,
) -> None:
    """Fine-tune a run's agent on a task with the same shapes of observations and actions.

    Args:
        script: The script that made the run, such as ppo_continuous, or your copy of it.
        run_dir: The run to start from.
        out: A new folder for the result.
        env_id: Another environment. It gets none of the run's options.
        env_kwargs: Options of the environment to add or change: key=value key=value
        total_timesteps: The most environment steps to take.
        learning_rate: Adam's step size. Default: that of the run.
        stop_at: Stop as soon as a test gives this mean return.
        test_every: Environment steps between two tests.
        episodes: Episodes in a test.
    """
    if min(test_every, episodes) < 1:
        sys.exit("error: --test-every and --episodes must be 1 or more.")
    if (out.expanduser() / "checkpoint.pt").exists():
        sys.exit(f"error: {out} already holds a run. Pick another folder for the result.")
    module = import_script(script)
    try:
        changes: dict[str, Any] = {
            "env_id": env_id,
            "env_kwargs": module.parse_env_kwargs(list(env_kwargs)),
            "total_timesteps": total_timesteps,
            "learning_rate": learning_rate,
            "device": "cpu",
        }
        changes = {name: value for name, value in changes.items() if value is not None}
        agent = module.load(run_dir, **changes)
        args = replace(module.read_checkpoint(run_dir, **changes)[0], run_dir=out)
        if args.final_step <= getattr(args, "learning_starts", 0):
            sys.exit(f"error: {total_timesteps:.0f} steps give no update. Raise --total-timesteps.")
        step, score = fine_tune(module, agent, args, stop_at, test_every, episodes)
    except module.RunError as error:
        sys.exit(f"error: {error}")
    print(f"Kept the agent of step {step}, with return {score:.2f}, in {out}")


def import_script(name: str) -> Any:
    """The script in the working folder if it is there, or else the installed one."""
    name = name.removesuffix(".py")
    if not name.isidentifier() or not importlib.util.find_spec(name):
        sys.exit(f"error: there is no script {name}, installed or in the working folder.")
    module = importlib.import_module(name)
    if not (hasattr(module, "vectorise") and hasattr(module, "load")):
        sys.exit(f"error: {name} is not supported. Name a script other than ppo_b_atari.")
    return module


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())  # For your copy of a script, and for my_module:MyEnv-v0.
    try:
        tyro.cli(main)
    except KeyboardInterrupt:
        print("Stopped. If training had begun, the best agent so far is saved.", file=sys.stderr)
        sys.exit(130)
