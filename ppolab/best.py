"""The agent of a run that has tested best, kept as an ordinary run in RUN/best."""

import json
import math
from statistics import fmean
from typing import Any

from ppolab.summaries import read_json


class Best:
    def __init__(self, script: Any, run: Any, episodes: int) -> None:
        self.script, self.run, self.episodes = script, run, episodes
        self.folder, self.score = run.folder / "best", -math.inf
        if not (self.folder / "checkpoint.pt").exists():
            return
        # Training it further rewrites its result, which then has no test return.
        result = read_json(self.folder / "result.json")
        if not (run.steps and isinstance(result, dict) and "test_return" in result):
            raise script.RunError(f"{self.folder} holds a run of its own. Move it away.")
        self.score = result["test_return"]

    def challenge(self) -> float:
        """Test the run's agent as it is now, and keep it if it is the best. Returns its score."""
        self.run.save()
        # Every test has the same starts. They are not those of --evaluate, which can judge it.
        task = {"seed": self.run.args.seed + 10**6, "env_id": self.run.args.env_id}
        score = fmean(self.script.evaluate(self.run.folder, self.episodes, **task))
        if score > self.score:
            self._keep(score)
        return score

    def _keep(self, score: float) -> None:
        result = self.run.result | {"run_dir": str(self.folder), "test_return": score}
        copies = [*self.run.folder.glob("script-*.py"), self.run.folder / "checkpoint.pt"]
        try:
            files = {path.name: path.read_bytes() for path in copies}
            files["result.json"] = json.dumps(result, indent=2).encode()
            self.folder.mkdir(exist_ok=True)
            with self.script.uninterrupted():
                for name, data in files.items():
                    self.script.write_atomically(self.folder / name, data)
                self.score = score
        except OSError as error:
            raise self.script.RunError(f"cannot write to {self.folder}: {error}.") from None
