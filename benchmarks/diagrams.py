"""The manual's diagrams, drawn with the scripts' own functions."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from dice_ppo import fuse_gradients, two_side_clip, unit
from ppo_b_mujoco import barrier_objective, clipped_objective, root_distance


def _barrier(ratio: Tensor, adv: Tensor, old: float) -> Tensor:
    """PPO-B's J for an action of that old probability, raised to meet the other curves at r = 1."""
    distance = root_distance((old * ratio).log(), torch.tensor(old).log())
    return barrier_objective(ratio, adv, distance, 1, 0.5) - torch.tensor(0.5).log()


def draw_objectives(path: Path, labels: list[str], furthest: float = 2.5) -> None:
    """J against the ratio, for a good action and for a bad one."""
    ratio = torch.linspace(0.01, furthest, 600)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, adv in zip(figure.subplots(1, 2), torch.tensor([1.0, -1.0]), strict=True):
        curves = {
            "no constraint": (ratio * adv, ":", "grey"),
            "clip": (clipped_objective(ratio, adv, 0.2), "-", "C0"),
            "two-side clip": (two_side_clip(ratio, adv, 0.2), "--", "C1"),
            "barrier, old density 2": (_barrier(ratio, adv, 2), "-", "C2"),
            "barrier, old probability 1/6": (_barrier(ratio, adv, 1 / 6), "-", "C3"),
        }
        for label in ["no constraint", *labels]:
            objective, style, colour = curves[label]
            axes.plot(ratio, objective, style, color=colour, label=label)
        axes.axvline(1, color="lightgrey", zorder=0)
        title = "A good action (advantage +1)" if adv > 0 else "A bad action (advantage -1)"
        axes.set(title=title, xlabel="ratio r", ylabel="objective J")
        axes.set_ylim((-furthest / 3, furthest) if adv > 0 else (-furthest - 1, 0.3))
    figure.legend(axes.lines[:-1], ["no constraint", *labels], loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)


def _arrow(axes: Axes, tip: Tensor, label: str, colour: str, nudge: tuple[float, float]) -> None:
    x, y = tip.tolist()
    axes.arrow(0, 0, x, y, width=0.014, color=colour, length_includes_head=True, zorder=3)
    axes.text(x + nudge[0], y + nudge[1], label, color=colour)


def draw_fusion(path: Path) -> None:
    """Two gradients, how far each reaches along their bisector, and the step between those."""
    task, diversity = torch.tensor([2.4, 0.0]), torch.tensor([-0.25, 0.9])
    direction = unit(unit(task) + unit(diversity))
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes = figure.add_subplot(aspect="equal", xlim=(-0.7, 2.6), ylim=(-0.25, 1.65))
    x, y = (1.9 * direction).tolist()
    axes.plot([0, x], [0, y], ":", color="grey")
    axes.text(x, y, " bisector d", color="grey")
    for name, gradient, colour in ("p", task, "C0"), ("q", diversity, "C1"):
        foot = (gradient @ direction) * direction
        axes.plot(*torch.stack([gradient, foot]).T, "--", color=colour, linewidth=1)
        axes.plot(*foot, "o", color=colour, zorder=4)
        axes.text(foot[0].item() + 0.08, foot[1].item(), name, color=colour, fontsize=13)
    _arrow(axes, task, "task's gradient", "C0", (-0.7, -0.17))
    _arrow(axes, diversity, "diversity's gradient", "C1", (-0.42, 0.08))
    _arrow(axes, fuse_gradients(task, diversity), "step: (p + q) / 2", "C2", (0.06, -0.12))
    axes.set_axis_off()
    figure.savefig(path, dpi=90)


def draw_all(folder: Path) -> None:
    draw_objectives(folder / "clip.png", ["clip"])
    barriers = ["clip", "barrier, old density 2", "barrier, old probability 1/6"]
    draw_objectives(folder / "barrier.png", barriers, furthest=6)
    draw_objectives(folder / "two-side-clip.png", ["clip", "two-side clip"])
    draw_fusion(folder / "fusion.png")
