"""Sending a run's settings and curves to Weights & Biases, and nothing else."""

import os
import secrets
import sys
from collections import defaultdict
from typing import Any

from ppolab.scripts import optional

# Left to itself, wandb describes the machine, the code and the console too.
_PRIVATE = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "docker": "",
    "host": "",
    "label_disable": True,
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def import_wandb() -> Any:
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # Its own crash reports hold local paths.
    return optional("wandb", "--track")


class Tracker:
    """Hears all that the run writes to TensorBoard. A run that resumes goes on under its id."""

    def __init__(self, project: str, script: Any, run: Any) -> None:
        wandb, memo = import_wandb(), run.folder / "wandb-id.txt"
        if not memo.exists():
            script.write_atomically(memo, secrets.token_hex(8).encode())
        try:
            self.remote = wandb.init(
                project=project,
                id=memo.read_text("utf-8").strip(),
                name=run.folder.resolve().name,
                dir=run.folder,
                config={"script": script.SCRIPT, **run.settings},
                resume="allow",
                settings=wandb.Settings(**_PRIVATE),
            )
        except wandb.Error as error:
            sys.exit(f"error: --track failed: {error}\nWith no account, set WANDB_MODE=offline.")
        # Its own count of steps may only rise, and a resumed run's can go back a little.
        self.remote.define_metric("*", step_metric="global_step")
        self.points: dict[int, dict[str, float]] = defaultdict(dict)
        write = run.writer.add_scalar

        def add_scalar(tag: str, value: float, step: int, **options: Any) -> None:
            self.points[int(step)][tag] = float(value)
            write(tag, value, step, **options)

        run.writer.add_scalar = add_scalar

    def send(self) -> None:
        for step in sorted(self.points):
            self.remote.log(self.points.pop(step) | {"global_step": step})

    def finish(self, error: BaseException | None) -> None:
        """The exit code says how the run ended. wandb shows 255 as killed, and 1 as failed."""
        self.send()
        self.remote.finish(255 if isinstance(error, KeyboardInterrupt) else int(error is not None))
