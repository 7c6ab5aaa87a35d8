"""Train as a script does, with tests on the way.

    ppolab train ppo_discrete.py --test-every 1e4 --stop-at 475 -- --run-dir runs/pole
    ppolab train ppo_discrete.py --test-every 1e4 -- --resume runs/pole

A script's `train` makes a `Run`, and calls its `log` after each update. That is the seam: the
script runs its own command line, with a subclass in the place of `Run`.
"""

import math
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ppolab.best import Best
from ppolab.scripts import import_script, locate, optional, own_command, usual_script
from ppolab.text import number
from ppolab.track import Tracker


class _Reached(Exception):
    """It ends the script's loop, and the run saves as it does after any exception."""


class _Tests:
    """Tests a run's agent now and then, and keeps the best."""

    def __init__(self, script: Any, run: Any, every: float | None, episodes: int, goal: float):
        self.run, self.goal, self.best = run, goal, Best(script, run, episodes)
        self.every, self.last = every or run.args.final_step / 20, run.steps

    def test_if_due(self) -> None:
        run, start = self.run, time.perf_counter()
        if run.steps // self.every > self.last // self.every or run.steps >= run.args.final_step:
            score, self.last = self.best.challenge(), run.steps
            run.writer.add_scalar("test/return", score, run.steps)
            run.bar.write(f"step {run.steps}: test return {number(score)}")
            run.started += time.perf_counter() - start  # The run's speed is that of training.

    def stop_if_reached(self) -> None:
        if self.best.score >= self.goal:
            raise _Reached


def _watched(script: Any, testing: tuple[Any, ...] | None, project: str | None) -> Any:
    """The script's Run, with tests and tracking."""

    class Run(script.Run):
        tests: _Tests | None = None
        tracker: Tracker | None = None

        def start(self, *parts: Any, **modules: Any) -> None:
            super().start(*parts, **modules)
            Run.latest = self
            self.tests = _Tests(script, self, *testing) if testing else None
            if project:
                self.tracker = self.enter_context(Tracker(project, self))
            if self.tests:
                self.tests.stop_if_reached()

        def log(self, *outcome: Any, **groups: Any) -> None:
            super().log(*outcome, **groups)
            if self.tests:
                self.tests.test_if_due()
            if self.tracker:
                self.tracker.send()
            if self.tests:
                self.tests.stop_if_reached()

    Run.latest = None
    return Run


def main(
    script: str,
    script_flags: tuple[str, ...] = (),
    /,
    test_every: float | None = None,
    episodes: int = 10,
    stop_at: float | None = None,
    track: str | None = None,
) -> None:
    """Train as the script does. Test on the way, keep the best agent, and stop at a score.

    ppolab train ppo_discrete.py --test-every 1e4 --stop-at 475 -- --run-dir runs/pole

    Args:
        script: One of the scripts, or your copy of it.
        script_flags: After a bare --, the script's own flags. With --resume RUN, a run goes on.
        test_every: Steps between two tests. The agent that tests best is kept in RUN/best.
        episodes: Episodes in a test.
        stop_at: Stop once a test has this mean return. Without --test-every, there are 20 tests.
        track: The Weights & Biases project to send the curves to.
    """
    if episodes < 1 or not (test_every is None or 1 <= test_every < math.inf):
        sys.exit("error: --test-every and --episodes must be 1 or more.")
    if stop_at is not None and math.isnan(stop_at):
        sys.exit("error: --stop-at must be a number.")
    if track is not None:
        optional("wandb", "--track")
    path = locate(script)
    module = import_script(path)
    testing = test_every, episodes, math.inf if stop_at is None else stop_at
    watched = _watched(module, testing if test_every or stop_at is not None else None, track)
    words = [script if Path(script).is_file() else str(path), *script_flags]
    with ExitStack() as stack:
        swaps = (module, "Run", watched), (sys, "argv", words)
        for owner, name, value in *swaps, (sys, "orig_argv", [sys.orig_argv[0], *words]):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        try:
            module.main()
        except _Reached:
            print(f"Stopped at step {watched.latest.steps}, as a test has reached {stop_at:g}.")
        finally:
            if (run := watched.latest) and run.tests and run.tests.best.score > -math.inf:
                print(
                    f"The best test return is {number(run.tests.best.score)}. To watch that agent:"
                )
                usual = path == usual_script(module.SCRIPT, run.folder)
                own = [] if usual else ["--script", script]
                print(own_command("film", str(run.tests.best.folder), "best.gif", *own))
