"""A run folder boiled down to a small JSON file: its result.json, and a few curves."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

RETURN = "charts/episodic_return"
TAGS = RETURN, "losses/kl", "losses/entropy", "losses/ratio", "losses/gradient_cosine"
POINTS = 40


def summarise(run_dir: Path) -> dict[str, Any]:
    """Each curve is the mean within 40 equal stretches of the run, as [last step, mean] pairs."""
    summary = json.loads((run_dir / "result.json").read_text())
    del summary["run_dir"]
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    edges = np.linspace(0, summary["steps"], POINTS + 1)[1:]
    summary["curves"] = {}
    for tag in (tag for tag in TAGS if tag in events.Tags()["scalars"]):
        points = np.array([(point.step, point.value) for point in events.Scalars(tag)])
        steps, values = points[points[:, 0] <= summary["steps"]].T
        stretch = np.searchsorted(edges, steps)
        summary["curves"][tag] = [
            [int(edges[i]), float(f"{values[stretch == i].mean():.5g}")] for i in np.unique(stretch)
        ]
        if tag == RETURN and len(values):
            summary["reward_20"] = float(values[-20:].mean())
    return summary


def write_summary(run_dir: Path, path: Path) -> None:
    """One line for each key, so that the files are short and their diffs can be read."""
    lines = [f"{json.dumps(key)}: {json.dumps(x)}" for key, x in summarise(run_dir).items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def find_summaries(folder: Path) -> list[dict[str, Any]]:
    """Every run at or below a folder, whether as a run folder or as a stored summary."""
    found = []
    for path in sorted(folder.rglob("*.json")):
        content = json.loads(path.read_text())
        if isinstance(content, dict) and "settings" in content and "reward_100" in content:
            found.append(content if "curves" in content else summarise(path.parent))
    return found
