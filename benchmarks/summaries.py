"""A run folder boiled down to a small JSON file: its result.json, and a few curves."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks._store import _lines, _parse
from benchmarks.studies import INCIDENTAL, _is_result, _read_json

RETURN = "charts/episodic_return"
TAGS = RETURN, "losses/kl", "losses/entropy", "losses/ratio", "losses/gradient_cosine"
POINTS = 40


def summarise(run_dir: Path) -> dict[str, Any]:
    """Each curve is the mean within 40 equal stretches of the run, as [last step, mean] pairs."""
    summary = json.loads((run_dir / "result.json").read_text("utf-8-sig"))
    summary.pop("run_dir", None)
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
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def _identity(run: dict[str, Any]) -> str:
    """What a run shares with its summary, its copies and its exact repeats, and no other run."""
    settings = {name: x for name, x in run["settings"].items() if name not in INCIDENTAL}
    outcome = [run.get(key) for key in ("script", "source", "steps", "reward_100", "reward_all")]
    return json.dumps([outcome, settings], sort_keys=True)


def _contents(folders: list[Path]) -> Iterator[tuple[Path, Any]]:
    """Each JSON file, and each line of a .jsonl file as FILE:NUMBER, with what it holds."""
    paths: dict[Path, Path] = {}
    for folder in folders:
        below = sorted(folder.rglob("*.json")) + sorted(folder.rglob("*.jsonl"))
        for path in [folder] if folder.is_file() else below:
            if path.is_file():
                paths.setdefault(path.resolve(), path)
    for path in paths.values():
        if path.suffix != ".jsonl":
            yield path, _read_json(path)
            continue
        try:
            lines = _lines(path)
        except OSError:
            yield path, None
            continue
        for number, line in enumerate(lines, 1):
            yield Path(f"{path}:{number}"), _parse(line)


def _find(folders: list[Path]) -> tuple[dict[Path, dict[str, Any]], list[str]]:
    """Each run once, by the place where it was first met, and a note on each file passed over."""
    found, notes, seen, repeats = {}, [], set(), 0
    for path, content in _contents(folders):
        if content is None:
            notes.append(f"{path}: cannot be read as JSON")
        elif not _is_result(content):
            continue
        elif _identity(content) in seen:
            repeats += 1
        elif path.name == "result.json" or isinstance(content.get("curves"), dict):
            seen.add(_identity(content))
            place = path.parent if path.name == "result.json" else path
            found[place] = content if "curves" in content else summarise(place)
        else:
            notes.append(f"{path}: a result with no curves. In a run's folder it is result.json")
    if repeats:
        notes.append(f"copies, summaries or exact repeats of runs that were found: {repeats}")
    return found, notes


def _flaw(run: dict[str, Any]) -> str | None:
    """Why a run has no score to show, if it has none."""
    if run["reward_100"] is None or run["reward_all"] is None:
        return "no episode ended"
    return None if math.isfinite(run["reward_100"]) else "its score is not finite"


def find_summaries(folder: Path) -> list[dict[str, Any]]:
    """Every run at or below a folder, once, whether as a run folder or as a stored summary."""
    return list(_find([folder])[0].values())
