"""Draw a run's curves, and say what they show.

ppolab show runs/hopper
"""

import shlex
import sys
from pathlib import Path

from ppolab.advice import findings
from ppolab.picture import draw
from ppolab.record import Record
from ppolab.summaries import RETURN
from ppolab.text import number, one_line


def _scores(run: Record) -> list[str]:
    returns, lines = run.values(RETURN), []
    if len(returns):
        # In a run of few episodes, a tenth may hold none.
        first, last = run.values(RETURN, 0, 0.1), run.values(RETURN, 0.9, 1)
        start, end = (first if len(first) else returns[:1]), (last if len(last) else returns[-1:])
        lines.append(f"The return went from {number(start.mean())} to {number(end.mean())}.")
    elif run.result["reward_100"] is not None:
        lines.append(f"The last 100 episodes have a mean of {number(run.result['reward_100'])}.")
    if len(tests := run.values("test/return")):
        lines.append(f"The best test had {number(tests.max())}, and the last {number(tests[-1])}.")
    return lines


def _advice(run: Record) -> list[str]:
    if len(run.values("charts/SPS")) < 5:
        return ["Cannot tell more: the folder has the curves of fewer than 5 updates."]
    found = findings(run)
    warnings = [x for x in found if x.sure]
    lines = [f"Warning: {x.text}" for x in warnings] or ["Nothing in the curves looks wrong."]
    if warnings:
        return [*lines, "Try next:", f"  {run.command(warnings[0].changes)}"]
    for doubt in found:
        lines.append(f"Cannot tell: {doubt.text}")
        lines += [f"  {run.command(doubt.changes)}"] if doubt.changes else []
    return lines


def main(run: Path, /) -> None:
    """Write RUN/curves.png, and say what the curves show and what to try next.

    Args:
        run: The folder of a run, which may still be training.
    """
    record = Record(run.expanduser())
    state = "finished" if record.finished else "so far" if record.live else "stopped early"
    task = f"{record.result.get('file') or record.script} on {record.settings['env_id']}"
    title = one_line(f"{task}: {record.steps:,} steps, {state}")
    print(f"{title}.", *_scores(record), *_advice(record), sep="\n")
    if not (record.finished or record.live):
        resume = shlex.join([*record.launcher(), "--resume", str(record.folder)])
        print(f"To go on with it:\n  {one_line(resume)}")
    if record.curves:
        try:
            draw(record, title, path := record.folder / "curves.png")
        except OSError as error:
            sys.exit(f"error: cannot write the picture: {error}")
        print(f"Wrote {one_line(str(path))}.")
