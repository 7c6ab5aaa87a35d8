"""Sending a run's curves to Weights & Biases."""

import secrets
import sys
from collections import defaultdict
from typing import Any

from ppolab.scripts import optional


class Tracker:
    """Hears all that the run writes to TensorBoard. A run that resumes goes on under its id."""

    def __init__(self, project: str, run: Any) -> None:
        wandb, memo = optional("wandb", "--track"), run.folder / "wandb-id.txt"
        if not memo.exists():
            memo.write_text(secrets.token_hex(8), "utf-8")
        names = {"id": memo.read_text("utf-8").strip(), "name": run.folder.resolve().name}
        config = {"script": run.result["script"], **run.settings}
        try:
            self.remote = wandb.init(
                project=project, dir=run.folder, config=config, resume="allow", **names
            )
        except wandb.Error as error:
            sys.exit(f"error: --track failed: {error}\nWith no account, set WANDB_MODE=offline.")
        # Its own count of steps may only rise, and a resumed run's can go back a little.
        self.remote.define_metric("*", step_metric="global_step")
        self.points: dict[int, dict[str, float]] = defaultdict(dict)
        write = run.writer.add_scalar

        def add_scalar(tag: str, value: float, step: int, **options: Any) -> None:
            self.points[step][tag] = float(value)
            write(tag, value, step, **options)

        run.writer.add_scalar = add_scalar

    def send(self) -> None:
        for step in sorted(self.points):
            self.remote.log(self.points.pop(step) | {"global_step": step})

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, *_: object) -> None:
        self.send()
        self.remote.finish()
