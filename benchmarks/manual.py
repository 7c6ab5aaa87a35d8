"""Redraw the manual's figures and refill its result tables, with no training.

    python -m benchmarks.manual

The diagrams come from the scripts' own functions, and the results from benchmarks/results, whose
README.md gets every seed's score.
"""

import re

import torch
from matplotlib.figure import Figure

from benchmarks.report import (
    Groups,
    Summary,
    comparison_table,
    group,
    last_tenth,
    markdown,
    number,
    plot,
    score_table,
)
from benchmarks.studies import ROOT, STUDIES, SUMMARIES
from benchmarks.summaries import RETURN
from dice_ppo import fuse_gradients, two_side_clip
from ppo_b_mujoco import barrier_objective, clipped_objective, root_distance

FIGURES = ROOT / "docs/figures"
RESULTS = ROOT / "docs/results.md"
_EVERY_SEED = SUMMARIES / "README.md"
DIAGNOSTICS = ["losses/ratio", "losses/entropy", "losses/gradient_cosine"]
# In these, an agent plays so few episodes that reward_100 spans half its run or more.
_BY_LAST_TENTH = "dice-ablations", "dice-team-sizes", "dice-sac", "dice-authors-settings"
TABLE = re.compile(r"<!-- study: (\S+) -->\n.*?<!-- end -->", re.DOTALL)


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


def _reward_100(runs: list[Summary]) -> str:
    scores = [run["reward_100"] for run in runs]
    spread = f" ({number(min(scores))} to {number(max(scores))})" if len(runs) > 1 else ""
    return number(sum(scores) / len(scores)) + spread


def _short_table(study: str) -> str:
    """A score for each task and method, turned so that at most five stand side by side."""
    groups = stored_runs(study)
    score, title = _reward_100, "`reward_100`"
    if study in _BY_LAST_TENTH:
        score, title = last_tenth, "Last tenth"
    rows = [[task, name, score(runs)] for task in groups for name, runs in groups[task].items()]
    methods = list(dict.fromkeys(name for runs in groups.values() for name in runs))
    if len(rows) < len(methods) * len(groups):  # A grid would have gaps.
        return markdown(["Task", "Method", title], rows)
    lines = [[title, *methods]]
    for task, runs in groups.items():
        lines.append([task, *(score(runs[name]) for name in methods)])
    if len(methods) > 4 or len(methods) < len(groups) <= 5:
        lines = [list(column) for column in zip(*lines, strict=True)]
    return markdown(lines[0], lines[1:])


def filled_results() -> str:
    """The results page, with each marked table made afresh from the stored summaries."""
    return TABLE.sub(
        lambda marker: f"<!-- study: {marker[1]} -->\n{_short_table(marker[1])}\n<!-- end -->",
        RESULTS.read_text("utf-8"),
    )


def _stored_studies() -> list[str]:
    return [name for name in STUDIES if not name.startswith("full-") and stored_runs(name)]


def _every_seed() -> str:
    """A page with each study's full tables and its curves."""
    parts = [
        "# Every seed of every study",
        "`python -m benchmarks.manual` writes this page from the summaries beside it. "
        "[Results](../../docs/results.md) has the method and the verdicts.",
    ]
    for study in _stored_studies():
        groups, figure = stored_runs(study), f"![Curves](../../docs/figures/study-{study}.png)"
        parts += [f"## {study}", score_table(groups), comparison_table(groups), figure]
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    FIGURES.mkdir(exist_ok=True)
    draw_objectives("clip", ["clip"])
    draw_objectives("barrier", ["clip", "barrier"])
    draw_objectives("two-side-clip", ["clip", "two-side clip"])
    draw_toy_barrier()
    draw_fusion()
    RESULTS.write_text(filled_results(), "utf-8")
    _EVERY_SEED.write_text(_every_seed(), "utf-8")
    for study in _stored_studies():
        tags = DIAGNOSTICS if study == "dice-ablations" else []
        plot(stored_runs(study), FIGURES / f"study-{study}.png", RETURN, *tags)


if __name__ == "__main__":
    main()
