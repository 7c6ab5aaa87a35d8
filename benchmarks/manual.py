"""Redraw the manual's figures and refill its result tables, with no training.

    python -m benchmarks.manual

The diagrams come from the scripts' own functions, and the results from benchmarks/results.
"""

import re

import torch
from matplotlib.figure import Figure

from benchmarks.report import Groups, comparison_table, group, plot, score_table
from benchmarks.studies import ROOT, STUDIES
from benchmarks.summaries import RETURN
from dice_ppo import fuse_gradients, two_side_clip
from ppo_b_mujoco import barrier_objective, clipped_objective, root_distance

FIGURES = ROOT / "docs/figures"
RESULTS = ROOT / "docs/results.md"
DIAGNOSTICS = ["losses/ratio", "losses/entropy", "losses/gradient_cosine"]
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


def filled_results() -> str:
    """The results page, with each marked table made afresh from the stored summaries."""

    def table(marker: re.Match[str]) -> str:
        groups = stored_runs(marker[1])
        tables = f"{score_table(groups)}\n\n{comparison_table(groups)}".strip()
        return f"<!-- study: {marker[1]} -->\n{tables}\n<!-- end -->"

    return TABLE.sub(table, RESULTS.read_text("utf-8"))


def main() -> None:
    FIGURES.mkdir(exist_ok=True)
    draw_objectives("clip", ["clip"])
    draw_objectives("barrier", ["clip", "barrier"])
    draw_objectives("two-side-clip", ["clip", "two-side clip"])
    draw_toy_barrier()
    draw_fusion()
    RESULTS.write_text(filled_results(), "utf-8")
    for study in TABLE.findall(RESULTS.read_text("utf-8")):
        tags = DIAGNOSTICS if study == "dice-ablations" else []
        plot(stored_runs(study), FIGURES / f"study-{study}.png", RETURN, *tags)


if __name__ == "__main__":
    main()
