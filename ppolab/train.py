"""Train as a script does, with tests on the way, and on more cores.

    ppolab train ppo_discrete.py --test-every 1e4 --stop-at 475 -- --run-dir runs/pole
    ppolab train ppo_discrete.py --test-every 1e4 --stop-at 475 -- --resume runs/pole
    ppolab train ppo_continuous.py --workers 4 -- --env-id Humanoid-v5

A script's `train` gets its environments from `make_envs`, enters a `Run`, and calls its `log` after
each update. Those are the seams: the script runs its own command line, with ours in their places.
"""

import json
import math
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ppolab.best import Best
from ppolab.scripts import flags, import_script, locate, own_command, usual_script
from ppolab.summaries import read_json
from ppolab.text import number, one_line
from ppolab.track import Tracker, import_wandb
from ppolab.workers import MOST_PROCESSES, NOT_ATARI, NOT_BATCHED, Workers


class _Plan(NamedTuple):
    """How a run is tested. RUN/tests.json holds it."""

    test_every: float | None
    episodes: int
    stop_at: float | None


class _Reached(Exception):
    """It ends the script's loop."""


class _Tests:
    """Tests a run's agent now and then, and keeps the best."""

    def __init__(self, script: Any, run: Any, plan: _Plan) -> None:
        self.script, self.run, self.best = script, run, Best(script, run, plan.episodes)
        self.every, self.goal = plan.test_every or run.last_step / 20, plan.stop_at
        script.write_atomically(run.folder / "tests.json", json.dumps(plan._asdict()).encode())
        self.note = run.folder / "test-due.json"  # The step of a test that has not ended yet.

    def catch_up(self) -> None:
        """Hold the test that a resumed run was stopped in."""
        untested = self.run.steps >= self.run.last_step and not self.best.steps
        if untested or read_json(self.note) == self.run.steps:
            self.test()
        self.note.unlink(missing_ok=True)

    def announce(self, steps: int) -> bool:
        """Whether a test is due at this step. That is on the disk before the step's checkpoint."""
        due = steps // self.every > self.run.steps // self.every or steps >= self.run.last_step
        if due:
            self.script.write_atomically(self.note, str(steps).encode())
        return due

    def test(self) -> None:
        run, start = self.run, time.perf_counter()
        # So that a test can be taken up where it was stopped. A replay is too slow to save for it.
        if run.steps >= run.last_step or "replay" not in run.parts:
            run.save()
        score = self.best.challenge()
        run.writer.add_scalar("test/return", score, run.steps)
        run.writer.flush()
        self.note.unlink(missing_ok=True)
        run.bar.write(f"step {run.steps}: test return {number(score)}")
        run.started += time.perf_counter() - start  # The run's speed is that of training.

    def stop_if_reached(self) -> None:
        if self.goal is not None and self.best.score >= self.goal:
            raise _Reached


def _watched(script: Any, plan: _Plan | None, project: str | None) -> Any:
    """The script's Run, with tests and tracking."""

    class Run(script.Run):
        latest: Any = None
        tests: _Tests | None = None
        tracker: Tracker | None = None

        def __enter__(self) -> Any:
            Run.latest = super().__enter__()
            try:
                self.tests = _Tests(script, self, plan) if plan else None
                self.tracker = Tracker(project, script, self) if project else None
                if self.tests:
                    self.tests.catch_up()
                    self.tests.stop_if_reached()
            except BaseException:
                self.__exit__(*sys.exc_info())
                raise
            return self

        def log(self, progress: Any, *more: Any, **options: Any) -> None:
            due = self.tests and self.tests.announce(progress.steps)
            super().log(progress, *more, **options)
            if self.tests and due:
                self.tests.test()
            if self.tracker:
                self.tracker.send()
            if self.tests:
                self.tests.stop_if_reached()

        def __exit__(self, kind: Any, error: Any, trace: Any) -> Any:
            try:
                if self.tracker:
                    self.tracker.finish(None if kind is _Reached else error)
            finally:
                super().__exit__(kind, error, trace)

    return Run


@contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)


def _shared_out(script: Any, processes: int) -> Any:
    """The script's make_envs, with any edits to it, but with Workers for its `vectorise`."""
    make_envs, vectorise = script.make_envs, script.vectorise

    def make_shared_envs(agent: Any, args: Any) -> Any:
        made = []

        def share_out(make: Any, agent: Any, args: Any) -> Workers:
            with _swapped(script, "vectorise", vectorise):  # Each process calls it for its share.
                made.append(Workers(make, agent, args, processes))
            return made[-1]

        with _swapped(script, "vectorise", share_out):
            envs = make_envs(agent, args)
        if not made:
            envs.close()
            raise script.RunError(f"{NOT_BATCHED} Leave --workers out.")
        return envs

    return make_shared_envs


def _show_best(script: Any, file: str, run: Any) -> None:
    """Print the best test, and a command that plays its agent."""
    if not (run and run.tests and (best := run.tests.best).steps):
        return
    with closing(script.make_env(run.args)) as env:
        visible = "rgb_array" in env.metadata.get("render_modes", [])
    if visible:
        films = (best.folder / f"step-{best.steps}{f'-{n}' if n else ''}.gif" for n in count())
        new = next(film for film in films if not film.exists())
        usual = Path(file).resolve() == usual_script(script.SCRIPT, best.folder)
        own = [] if usual else ["--script", file]
        command = own_command("film", str(best.folder), str(new), *own)
    else:
        command = one_line(shlex.join([sys.orig_argv[0], file, "--evaluate", str(best.folder)]))
    verb = "watch" if visible else "test"
    print(f"The best test return is {number(best.score)}. To {verb} that agent:\n  {command}")


def main(
    script: str,
    script_flags: tuple[str, ...] = (),
    /,
    test_every: float | None = None,
    episodes: int = 10,
    stop_at: float | None = None,
    track: str | None = None,
    workers: int = 1,
) -> None:
    """Train as the script does. Test on the way, keep the best agent, and stop at a score.

    ppolab train ppo_discrete.py --test-every 1e4 --stop-at 475 -- --run-dir runs/pole

    Args:
        script: One of the scripts, or your copy of it.
        script_flags: After a bare --, the script's own flags. With --resume RUN, a run goes on.
        test_every: Steps between two tests. The agent that tests best is kept in RUN/best.
        episodes: Episodes in a test, up to a million.
        stop_at: Stop once a test has this mean return. Without --test-every, there are 20 tests.
        track: The Weights & Biases project to send the settings and the curves to.
        workers: Processes that share the environments, with this one. Up to 1024, and one a core.
    """
    if not 1 <= workers <= MOST_PROCESSES:
        sys.exit(f"error: --workers must be from 1 to {MOST_PROCESSES}, not {workers}.")
    if not 1 <= episodes <= 10**6:
        sys.exit(f"error: --episodes must be from 1 to a million, not {episodes}.")
    if not (test_every is None or 1 <= test_every < math.inf):
        sys.exit(f"error: --test-every must be 1 or more, not {test_every:g}.")
    if not (stop_at is None or math.isfinite(stop_at)):
        sys.exit(f"error: --stop-at must be a finite number, not {stop_at}.")
    if track == "":
        sys.exit("error: --track needs the name of a project.")
    if track:
        import_wandb()
    path = locate(script)
    module, file = import_script(path), script if Path(script).is_file() else str(path)
    if workers > 1 and not hasattr(module, "make_envs"):
        sys.exit(f"error: {NOT_ATARI}")
    plan = _Plan(test_every, episodes, stop_at) if test_every or stop_at is not None else None
    watched = _watched(module, plan, track)
    try:
        with ExitStack() as stack:
            stack.enter_context(_swapped(module, "Run", watched))
            if workers > 1:
                stack.enter_context(_swapped(module, "make_envs", _shared_out(module, workers)))
            words = [file, *script_flags]
            stack.enter_context(_swapped(sys, "argv", words))
            stack.enter_context(_swapped(sys, "orig_argv", [sys.orig_argv[0], *words]))
            module.main()
    except _Reached:
        print(f"Stopped at step {watched.latest.steps}, as a test has reached {stop_at:g}.")
    except SystemExit as stop:
        run = watched.latest
        if stop.code == 130 and run and (run.folder / "checkpoint.pt").exists():
            given = (plan._asdict() if plan else {}) | {"track": track}
            given["workers"] = workers if workers > 1 else None
            options = flags({name: x for name, x in given.items() if x is not None})
            again = own_command("train", file, *options, "--", "--resume", str(run.folder))
            print(f"With the same options, that is:\n  {again}", file=sys.stderr)
        raise
    _show_best(module, file, watched.latest)
