"""Redraw the manual's figures and refill its result tables, with no training.

    python -m benchmarks.manual

The diagrams come from the scripts' own functions, and the results from benchmarks/results, whose
README.md gets every seed's score.
"""

import json
import re

import torch
from matplotlib.figure import Figure

from benchmarks import everyday, general
from benchmarks._labels import _label
from benchmarks.studies import _EARLIER, ROOT, STUDIES, SUMMARIES, Job, flags
from dice_ppo import fuse_gradients, two_side_clip
from ppo_b_mujoco import barrier_objective, clipped_objective, root_distance
from ppolab.groups import Groups, Summary, group
from ppolab.measure import BY_RETURN
from ppolab.plots import plot
from ppolab.summaries import RETURN
from ppolab.tables import comparison_table, last_tenth, score_table
from ppolab.text import markdown
from ppolab.verdicts import better_side, verdict

FIGURES = ROOT / "docs/figures"
RESULTS = ROOT / "docs/results.md"
GENERAL = ROOT / "docs/general.md"
_EVERY_SEED = SUMMARIES / "README.md"
_DICE = ROOT / "docs/dice.md"
_COUNTS = ROOT / "benchmarks/deceptive-counts.jsonl"  # From examples/deceptive.py --counts.
DIAGNOSTICS = ["losses/ratio", "losses/entropy", "losses/gradient_cosine"]
TABLE = re.compile(r"<!-- study: ([^\n]+) -->\n.*?<!-- end -->", re.DOTALL)


def draw_objectives(name: str, labels: list[str]) -> None:
    """J against the ratio, for a good action and for a bad one."""
    ratio = torch.linspace(0.01, 4.5 if name == "barrier" else 2.5, 500)
    distance = root_distance((0.5 * ratio).log(), torch.tensor(0.5).log())
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for axes, adv in zip(figure.subplots(1, 2), torch.tensor([1.0, -1.0]), strict=True):
        curves = {
            "no constraint": (ratio * adv, ":", "grey"),
            "clip": (clipped_objective(ratio, adv, 0.2), "-", "C0"),
            "two-side clip": (two_side_clip(ratio, adv, 0.2), "--", "C1"),
            "barrier": (barrier_objective(ratio, adv, distance, 1, 0.5), "-", "C2"),
        }
        for label in ["no constraint", *labels]:
            objective, style, colour = curves[label]
            axes.plot(ratio, objective, style, color=colour, label=label)
        axes.axvline(1, color="lightgrey", zorder=0)
        axes.set(title=f"advantage {adv:+.0f}", xlabel="ratio r", ylabel="objective J")
        if name == "barrier":
            axes.set_ylim((-4, 4) if adv > 0 else (-7, 1))
        axes.legend(frameon=False)
    figure.savefig(FIGURES / f"{name}.png", dpi=90)


def draw_toy_barrier() -> None:
    x = torch.linspace(1.0001, 1.9999, 2000)
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="x", title="x - μ ln(x - 1) - μ ln(2 - x)", ylim=(0.8, 5))
    for mu in 1, 0.4, 0.1, 0.01:
        y = x - mu * (x - 1).log() - mu * (2 - x).log()
        (line,) = axes.plot(x, y, label=f"μ = {mu}")
        axes.plot(x[y.argmin()], y.min(), "o", color=line.get_color())
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(FIGURES / "toy-barrier.png", dpi=90)


def draw_fusion() -> None:
    task, diversity = torch.tensor([2.0, 0.0]), torch.tensor([-0.5, 1.2])
    arrows = {"task": task, "diversity": diversity, "fused": fuse_gradients(task, diversity)}
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(aspect="equal", xlim=(-0.8, 2.4), ylim=(-0.2, 1.5))
    x, y = (1.8 * arrows["fused"]).tolist()
    axes.plot([0, x], [0, y], ":", color="grey")
    axes.text(x, y, " bisector", color="grey")
    for i, (label, arrow) in enumerate(arrows.items()):
        x, y = arrow.tolist()
        axes.arrow(0, 0, x, y, width=0.015, color=f"C{i}", length_includes_head=True, zorder=3)
        axes.text(x + 0.07, y, label, color=f"C{i}")
    axes.set_axis_off()
    figure.savefig(FIGURES / "fusion.png", dpi=90)


def stored_runs(study: str) -> Groups:
    found = [(job, run) for job in STUDIES[study] if (run := job.summary())]
    names = [f"{job.script} {job.variant}".removesuffix(" default") for job, _ in found]
    return group([run for _, run in found], names)


def _labelled(jobs: list[Job]) -> list[tuple[str, Job, Summary]]:
    """The jobs that have a stored run, each once, under the names that the manual gives them."""
    found = []
    for job in {job.name: job for job in jobs}.values():
        if run := job.summary():
            newer = job.variant.endswith(_EARLIER) and any(
                (x.script, x.variant + _EARLIER) == (job.script, job.variant) for x in jobs
            )
            found.append((_label(job) + (", earlier defaults" if newer else ""), job, run))
    return found


def _groups(jobs: list[Job]) -> Groups:
    found = _labelled(jobs)
    return group([run for _, _, run in found], [label for label, _, _ in found])


def _cell(methods: dict[str, list[Summary]], name: str, base: str) -> str:
    """A method's score on a task, with an arrow if it is better or worse than the baseline's."""
    if name not in methods:
        return ""
    scores = BY_RETURN.scores
    side = base in methods and better_side(scores(methods[name]), scores(methods[base]))
    return last_tenth(methods[name]) + {1: " ↑", 0: "", -1: " ↓"}[side]


def _short_table(marker: str) -> str:
    """The table for a marker such as "A B except C, against ROW", where A, B and C are studies.

    The baseline comes first. Unless the marker names one, it is the first method of all.
    """
    studies, _, base = marker.partition(", against ")
    wanted, _, unwanted = studies.partition(" except ")
    left_out = {job.name for study in unwanted.split() for job in STUDIES[study]}
    groups = _groups(
        [x for name in wanted.split() for x in STUDIES[name] if x.name not in left_out]
    )
    names = [name for methods in groups.values() for name in methods]
    if len(names) == len(groups):  # One method for each task: there is nothing to compare.
        pairs = zip(groups, names, strict=True)
        rows = [[task, name, last_tenth(groups[task][name])] for task, name in pairs]
        return markdown(["Task", "Method", "Last tenth"], rows)
    base = base or names[0]
    rows = [
        [name, *(_cell(methods, name, base) for methods in groups.values())]
        for name in dict.fromkeys([base, *names])
    ]
    return markdown(["Last tenth", *groups], rows)


def _everyday_ablations() -> str:
    """Each stored variant of the everyday study's defaults, but for the recipe."""
    rows = []
    for path in sorted(everyday.RESULTS.glob("*.jsonl")):
        if path.stem not in (everyday.OURS, everyday.SB3, *everyday.OTHER_SCRIPTS, "long-horizon"):
            typed = f"`{' '.join(flags(everyday.load(path.stem)[0]['flags']))}`"
            lines = everyday.table(path.stem, everyday.OURS).split("\n\n")[0].splitlines()[2:]
            cells = [line.strip("| ").split(" | ") for line in lines]
            rows += [[typed, task, score, verdict] for task, _, score, _, verdict in cells]
    return markdown(["Flags", "Task", "Score", "Against the defaults"], rows)


def filled_results() -> str:
    """The results page, with each marked table made afresh from the stored summaries."""
    page = TABLE.sub(
        lambda marker: f"<!-- study: {marker[1]} -->\n{_short_table(marker[1])}\n<!-- end -->",
        RESULTS.read_text("utf-8"),
    )
    tables = {"everyday": everyday.table(), "methods": everyday.methods_table()}
    for name, table in (tables | {"ablations": _everyday_ablations()}).items():
        page = re.sub(
            rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", table + "\n", page, count=1
        )
    return page


def filled_general() -> str:
    page = GENERAL.read_text("utf-8")
    return re.sub(r"(?s)(?<=<!-- general -->\n).*?(?=<!-- end -->)", general.table() + "\n", page)


def _with_counts(page: str) -> str:
    """A page, with its table of far prizes made afresh from the stored counts."""
    cells: dict[str, dict[str, str]] = {}
    for row in map(json.loads, _COUNTS.read_text("utf-8").splitlines()):
        count = f"{row['found']} of {len(row['seeds'])}"
        cells.setdefault(row["method"], {})[row["layout"]] = count
    layouts = list(dict.fromkeys(layout for own in cells.values() for layout in own))
    rows = [[method, *(own.get(x, "") for x in layouts)] for method, own in cells.items()]
    table = markdown(["Far prize", *(f"`{x}`" for x in layouts)], rows)
    return re.sub(r"(?s)(?<=<!-- counts -->\n).*?(?=<!-- end -->)", table + "\n", page)


def _stored_studies() -> list[str]:
    return [name for name in STUDIES if not name.startswith("full-") and stored_runs(name)]


def _commands(jobs: list[Job]) -> str:
    """What each of a study's methods is, as a command that lacks only the task and the seed."""
    rows: dict[tuple[str, str], None] = {}
    for label, job, _ in _labelled(jobs):
        settings = {k: x for k, x in job.settings.items() if k not in ("env_id", "seed")}
        rows[label, f"`{' '.join([f'{job.script}.py', *flags(settings)])}`"] = None
    return markdown(["Method", "Command"], list(map(list, rows)))


def _against_the_first(groups: Groups) -> str:
    lines = []
    for task, methods in groups.items():
        base, *others = methods
        lines += [f"- On {task}, {verdict(x, methods[x], base, methods[base])}" for x in others]
    return "\n".join(lines)


def _every_seed() -> str:
    """A page with each study's commands, full tables, verdicts and curves."""
    parts = [
        "# Every seed of every study",
        "`python -m benchmarks.manual` writes this page from the summaries beside it. "
        "[Results](../../docs/results.md) has the method, and the verdicts on the papers' claims.",
    ]
    for study in _stored_studies():
        groups = _groups(STUDIES[study])
        parts += [f"## {study}", _commands(STUDIES[study]), score_table(groups)]
        parts += [comparison_table(groups), _against_the_first(groups)]
        parts.append(f"![Curves](../../docs/figures/study-{study}.png)")
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    FIGURES.mkdir(exist_ok=True)
    draw_objectives("clip", ["clip"])
    draw_objectives("barrier", ["clip", "barrier"])
    draw_objectives("two-side-clip", ["clip", "two-side clip"])
    draw_toy_barrier()
    draw_fusion()
    RESULTS.write_text(filled_results(), "utf-8")
    GENERAL.write_text(filled_general(), "utf-8")
    _DICE.write_text(_with_counts(_DICE.read_text("utf-8")), "utf-8")
    _EVERY_SEED.write_text(_every_seed(), "utf-8")
    for study in _stored_studies():
        tags = DIAGNOSTICS if study == "dice-ablations" else []
        plot(_groups(STUDIES[study]), FIGURES / f"study-{study}.png", RETURN, *tags)


if __name__ == "__main__":
    main()
