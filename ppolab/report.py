"""Turn run folders, or stored summaries, into learning curves and a table.

    ppolab report runs --out report

Runs count as one method when only their task and seed differ. A task is an id with its env_kwargs,
and each edit of a script is a method of its own.
"""

import math
import sys
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ppolab.scripts import older_settings
from ppolab.summaries import (
    FROM_CURVE,
    FROM_RECENT,
    INCIDENTAL,
    RETIRED,
    RETURN,
    find_runs,
    flaw_in,
    score,
    with_step_size,
)
from ppolab.text import home, markdown, number, one_line, verbatim

try:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from scipy import stats
except ModuleNotFoundError as error:
    sys.exit(f"error: reports need {error.name}. Install it with: pip install matplotlib scipy")

Summary = dict[str, Any]
Groups = dict[str, dict[str, list[Summary]]]  # Task, then method, then one summary for each seed.
_MARKS = {FROM_CURVE: "*", FROM_RECENT: "**"}


def _differences(all_values: list[dict[str, Any]]) -> list[dict[str, str]]:
    """For each dict, as text, the entries in which the dicts do not all agree."""
    texts: list[dict[str, str]] = [{} for _ in all_values]
    for name in dict.fromkeys(name for values in all_values for name in values):
        held = [values[name] for values in all_values if name in values]
        if len(held) == len(all_values) and all(x == held[0] for x in held):
            continue
        # Equal values, such as 50000 and 5e4, read the same. Others, such as 1 and "1", do not.
        others = {str(x) for x in held if not isinstance(x, str)}
        for text, values in zip(texts, all_values, strict=True):
            if name in values:
                value = next((x for x in held if x == values[name]), values[name])
                text[name] = repr(value) if str(value) in others else str(value)
    return texts


def _script_names(runs: list[Summary]) -> list[str]:
    """The file that made each run, with the hash of its text where the name could mean two."""
    names: dict[tuple[str, str | None], str] = {}
    copies = [(run["script"], run.get("source")) for run in runs]
    for copy, run in zip(copies, runs, strict=True):
        names.setdefault(copy, (run.get("file") or run["script"]).removesuffix(".py"))
    counts = Counter(names.values())
    for (script, source), name in names.items():
        if counts[name] > 1:
            names[script, source] += f" (source {source or f'of {script} unknown'})"
    return [names[copy] for copy in copies]


def _comparable(script: str, runs: list[Summary]) -> list[dict[str, Any]]:
    """The settings that make a method, in the same terms for older and newer runs of a script."""
    settings = [run["settings"] for run in runs]
    ignored = INCIDENTAL | {"env_id", "env_kwargs", "seed"}
    # A retired setting tells apart only the runs that have it.
    ignored |= {
        k for k in RETIRED if not any(_differences([{k: x[k]} for x in settings if k in x]))
    }
    settings = [{k: x for k, x in own.items() if k not in ignored} for own in settings]
    if len({own.get("learning_rate") is None for own in settings}) > 1:
        settings = [with_step_size(script, own) for own in settings]
    if len({frozenset(own) for own in settings}) > 1:
        known = set().union(*settings)
        older = {name: x for name, x in older_settings(script).items() if name in known}
        settings = [own | {k: x for k, x in older.items() if k not in own} for own in settings]
    return settings


def method_names(runs: list[Summary]) -> list[str]:
    """A run's script, with the settings in which it differs from other runs of that script."""
    names = _script_names(runs)
    for script in {run["script"] for run in runs}:
        peers = [i for i, run in enumerate(runs) if run["script"] == script]
        differences = _differences(_comparable(script, [runs[i] for i in peers]))
        order = list(dict.fromkeys(name for own in differences for name in own))
        for i, own in zip(peers, differences, strict=True):
            for name in filter(own.__contains__, order):
                flag = name.replace("_", "-")
                switches = {"True": f" --{flag}", "False": f" --no-{flag}"}
                names[i] += switches.get(own[name], f" --{flag} {own[name]}")
    return names


def _task_names(runs: list[Summary]) -> list[str]:
    """A run's id, with the env_kwargs in which it differs from other runs of that id."""
    names = [run["settings"]["env_id"] for run in runs]
    for env_id in set(names):
        peers = [i for i, run in enumerate(runs) if run["settings"]["env_id"] == env_id]
        kwargs = [runs[i]["settings"].get("env_kwargs") or {} for i in peers]
        for i, own in zip(peers, _differences(kwargs), strict=True):
            names[i] += "".join(f" {key}={text}" for key, text in own.items())
    return names


def group(runs: list[Summary], methods: list[str]) -> Groups:
    groups: Groups = defaultdict(lambda: defaultdict(list))
    for run, task, method in zip(runs, _task_names(runs), methods, strict=True):
        groups[task][method].append(run)
    return groups


def mean(runs: list[Summary], metric: str) -> float:
    return float(np.mean([run[metric] for run in runs]))


def scores_of(runs: list[Summary]) -> np.ndarray:
    return np.array([score(run).value for run in runs], float)


def last_tenth(runs: list[Summary]) -> str:
    """The mean score, and its range over the seeds."""
    scores = scores_of(runs)
    spread = f" ({number(scores.min())} to {number(scores.max())})" if len(runs) > 1 else ""
    return number(scores.mean()) + spread


def _over_all(run: Summary) -> float:
    """The mean return of all of a run's episodes, whichever agent played them."""
    played = [x for x in run.get("agents", ()) if x.get("episodes")]
    if len(played) < 2:
        return run["reward_all"]
    return sum(x["reward_all"] * x["episodes"] for x in played) / sum(x["episodes"] for x in played)


def _marked(run: Summary) -> str:
    """A run's score, with a mark if something stands in for it, and its seed."""
    value, stand_in = score(run)
    return f"{number(value)}{_MARKS.get(stand_in or '', '')} ({run['settings'].get('seed', '?')})"


def score_table(groups: Groups) -> str:
    rows, stand_ins = [], set()
    for task, methods in groups.items():
        for method, runs in methods.items():
            steps = ", ".join(dict.fromkeys(f"{run['steps']:,}" for run in runs))
            scores = number(scores_of(runs).mean()), ", ".join(map(_marked, runs))
            recent = number(mean(runs, "reward_100"))
            if all(run.get("mean_reward_100") is not None for run in runs):
                recent += f" (team {number(mean(runs, 'mean_reward_100'))})"
            overall = number(mean(runs, "reward_all"))
            if any(len(run.get("agents", ())) > 1 for run in runs):
                overall += f" (team {number(np.mean([_over_all(run) for run in runs]).item())})"
            rows.append([verbatim(task), verbatim(method), steps, *scores, recent, overall])
            stand_ins |= {score(run).stand_in for run in runs}
    header = ["Task", "Method", "Steps", "Last tenth", "Each (seed)", "`reward_100`"]
    notes = [
        f"`{mark}` marks a run that recorded no `reward_last_tenth`. Its score is {stand_in}."
        for stand_in, mark in _MARKS.items()
        if stand_in in stand_ins
    ]
    return "\n\n".join([markdown([*header, "`reward_all`"], rows), *notes])


def interquartile_mean(*tasks: np.ndarray) -> float:
    """The mean of the middle half of all runs' scores (Agarwal et al., arXiv 2108.13264)."""
    return float(stats.trim_mean(np.concatenate(tasks), 0.25))


def welch_margin(samples: list[np.ndarray], weights: list[float]) -> float:
    """Half the width of Welch's 95% interval for a weighted sum of the samples' means."""
    parts = np.array([w**2 * x.var(ddof=1) / len(x) for x, w in zip(samples, weights, strict=True)])
    if not parts.sum():
        return 0.0
    freedom = 1 / ((parts / parts.sum()) ** 2 / [len(x) - 1 for x in samples]).sum()
    return float(stats.t.ppf(0.975, freedom) * np.sqrt(parts.sum()))


def better_side(new: np.ndarray, old: np.ndarray) -> int:
    """The rule of every verdict: 1 if the new scores are better, -1 if worse, 0 if too close."""
    if min(len(new), len(old)) < 2 or np.isclose(new.mean(), old.mean(), rtol=1e-9, atol=0):
        return 0
    gain = new.mean() - old.mean()
    return int(np.sign(gain)) if abs(gain) > welch_margin([new, old], [1, -1]) else 0


def _bounds(tasks: list[np.ndarray]) -> tuple[float, float]:
    """A 95% t interval for the interquartile mean, from the spread of the seeds within each task.

    A trimmed mean varies as the scores do once the trimmed ones are pulled in to the nearest that
    is kept (Yuen, 1974). With a handful of runs that spread is often far too small by luck, as is
    a bootstrap's, so the interval is never narrower than the one for the plain mean.
    """
    scores = np.sort(np.concatenate(tasks))
    kept = scores[len(scores) // 4 : len(scores) - len(scores) // 4]
    margin = max(
        welch_margin(
            [x.clip(kept[0], kept[-1]) for x in tasks], [len(x) / len(kept) for x in tasks]
        ),
        welch_margin(tasks, [len(x) / len(scores) for x in tasks]),
    )
    centre = interquartile_mean(*tasks)
    return centre - margin, centre + margin


def interval(tasks: list[np.ndarray]) -> str:
    """A 95% interval for the interquartile mean that endless seeds would give on these tasks."""
    if min(map(len, tasks)) < 2:
        return "needs 2 seeds"
    low, high = _bounds([np.asarray(task, float) for task in tasks])
    return f"{low:z.2f} to {high:z.2f}"


def comparison_table(groups: Groups) -> str:
    """Methods side by side, on the tasks that all of them have run."""
    names = list(dict.fromkeys(name for methods in groups.values() for name in methods))
    shared = [methods for methods in groups.values() if len(methods) == len(names)]
    if len(names) < 2 or not shared:
        return ""

    cells = [task[name] for task in shared for name in names]
    scores = [scores_of(runs) for runs in cells]
    over_all = [np.array([_over_all(run) for run in runs]) for runs in cells]

    def wins(i: int, values: list[np.ndarray]) -> str:
        means = np.reshape([x.mean() for x in values], (len(shared), len(names)))
        return str((means[:, i] > np.delete(means, i, 1).max(1)).sum())

    def scaled(i: int, first: int) -> np.ndarray:
        everyone = np.concatenate(scores[first : first + len(names)])
        return (scores[first + i] - everyone.min()) / (np.ptp(everyone) or 1)

    rows = []
    for i, name in enumerate(names):
        tasks = [scaled(i, first) for first in range(0, len(cells), len(names))]
        won = wins(i, scores), wins(i, over_all)
        rows.append([verbatim(name), *won, f"{interquartile_mean(*tasks):.2f}", interval(tasks)])
    header = ["Method", "Won on the last tenth", "Won on `reward_all`", "IQM", "95% interval"]
    return (
        f"Tasks that all methods have run: {len(shared)}. IQM is the interquartile mean of the "
        "last tenth's return, with each task's worst run scaled to 0 and its best to 1.\n\n"
        + markdown(header, rows)
    )


@rc_context({"text.parse_math": False, "text.usetex": False})  # A user's $ is a dollar sign.
def plot(groups: Groups, path: Path, *tags: str) -> None:
    """A panel for each task and tag: the mean over seeds, in a band from lowest to highest."""
    panels = [(task, methods, tag) for task, methods in groups.items() for tag in tags]
    columns = min(len(panels), 3 if len(panels) != 4 else 2)
    rows = math.ceil(len(panels) / columns)
    names = list(dict.fromkeys(name for methods in groups.values() for name in methods))
    width = max(4 * columns, 6)  # In inches, each of which holds about 11 letters.
    labels = {name: textwrap.fill(one_line(name), 11 * width - 6) for name in names}
    across = max(1, min(columns, 11 * width // (max(map(len, labels.values())) + 6)))
    legend_lines = math.ceil(sum(1 + label.count("\n") for label in labels.values()) / across)
    height = 3 * rows + max(0.5, 0.22 * legend_lines)
    figure = Figure(figsize=(width, height), layout="constrained")
    lines = {}
    for i, (task, methods, tag) in enumerate(panels):
        title = textwrap.fill(one_line(task), 9 * width // columns, max_lines=4)
        axes = figure.add_subplot(rows, columns, i + 1, title=title, xlabel="steps")
        axes.set_ylabel(tag.split("/")[-1].replace("_", " "))
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        for name, runs in methods.items():
            curves = [np.array(run["curves"][tag]).T for run in runs if run["curves"].get(tag)]
            if curves:
                steps = min(curves, key=lambda curve: curve[0, -1])[0]  # Those of the shortest run.
                values = np.array([np.interp(steps, *curve) for curve in curves])
                index = names.index(name)
                style = "-" if index < 10 else "--"  # There are only ten colours.
                (lines[name],) = axes.plot(steps, values.mean(0), style, color=f"C{index}")
                axes.fill_between(
                    steps, values.min(0), values.max(0), color=f"C{index}", alpha=0.2, lw=0
                )
    if lines:
        shown = [labels[name] for name in lines]
        figure.legend(
            lines.values(), shown, loc="outside lower center", ncols=across, frameon=False
        )
    figure.savefig(path, dpi=80)


def _comparisons(groups: Groups) -> list[str]:
    """The comparison of all methods or, if no task has them all, one for each set that met."""
    if table := comparison_table(groups):
        return [table]
    meetings: dict[frozenset[str], Groups] = defaultdict(dict)
    for task, methods in groups.items():
        meetings[frozenset(methods)][task] = methods
    if len(meetings) == 1:  # There is only one method.
        return []
    return ["No task was run by all the methods."] + [
        f"On {', '.join(map(verbatim, tasks))} alone:\n\n{table}"
        for tasks in meetings.values()
        if (table := comparison_table(tasks))
    ]


def left_out(notes: list[str]) -> str:
    return "Left out:\n\n" + "\n".join(f"- {verbatim(note)}" for note in notes) if notes else ""


def publish(groups: Groups, out: Path, tag: str, *remarks: str) -> None:
    """Write the curves and the tables, and print the tables."""
    page = "\n\n".join(filter(None, [score_table(groups), *_comparisons(groups), *remarks]))
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "table.md").write_text(page + "\n", "utf-8")
        plot(groups, out / "curves.png", tag)
    except OSError as error:
        sys.exit(f"error: cannot write to {out}: {error}. Pick another --out.")
    print(f"{page}\n\nWrote {out / 'table.md'} and {out / 'curves.png'}.")


def main(
    folders: list[Path], /, out: Path = Path("report"), tag: str = RETURN, unfinished: bool = False
) -> None:
    """Write curves.png and table.md for all the runs below some folders.

    Args:
        folders: Where to look for runs.
        out: The folder to write to.
        tag: The curve to draw: the return, or losses/kl, entropy, ratio or gradient_cosine.
        unfinished: Show runs that stopped early too, apart from the finished ones.
    """
    folders, out = [home(folder) for folder in folders], home(out)
    if missing := [folder for folder in folders if not folder.exists()]:
        sys.exit(f"error: there is no {missing[0]}. Give a folder that holds runs.")
    found, notes = find_runs(folders)
    runs = []
    for place, run in found.items():
        if flaw := flaw_in(run):
            notes.append(f"{place}: {flaw}")
        elif run.get("finished", True) or unfinished:
            runs.append(run)
        else:
            notes.append(f"{place}: unfinished at step {run['steps']:,} (--unfinished shows it)")
    if not runs:
        problem = "error: found no finished run in which an episode ended."
        sys.exit(f"{problem} {left_out(notes) or 'Give a folder that holds runs.'}")
    tags = {name: None for run in runs for name in run["curves"]}
    if tag != RETURN and tag not in tags:
        sys.exit(f"error: these runs have no curve {tag}. Give --tag one of: {', '.join(tags)}")
    methods = [
        name if run.get("finished", True) else f"{name} (unfinished at {run['steps']:,})"
        for name, run in zip(method_names(runs), runs, strict=True)
    ]
    publish(group(runs, methods), out, tag, left_out(notes))
