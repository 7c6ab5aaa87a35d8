"""Run a named study, on this machine's cores or on a Ray cluster.

    python -m benchmarks.sweep ppo-details
    python -m benchmarks.sweep full-dice --ray auto

Finished runs are skipped and broken ones resumed, so after any trouble, just run it again.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import tyro
from tqdm import tqdm

from benchmarks.studies import ROOT, STUDIES, SUMMARIES, Job, flags
from benchmarks.summaries import write_summary

Outcome = tuple[Job, int, str]  # With the script's exit code and output.


def launch(script: Path, words: list[str], folder: Path) -> tuple[int, str]:
    """Run a script on one thread. With a checkpoint in the folder, the run goes on from there."""
    where = "--resume" if (folder / "checkpoint.pt").exists() else "--run-dir"
    command = [sys.executable, str(script), *words, "--threads", "1", where, str(folder)]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.returncode, done.stdout


def run_locally(jobs: list[Job], runs: Path, workers: int) -> Iterator[Outcome]:
    pool = ThreadPoolExecutor(workers)
    try:
        futures = {
            pool.submit(
                launch, ROOT / f"{job.script}.py", flags(job.settings), runs / job.name
            ): job
            for job in jobs
        }
        for future in as_completed(futures):
            yield futures[future], *future.result()
    finally:  # After a Ctrl-C, which the running scripts get too, start no more.
        pool.shutdown(cancel_futures=True)


def pack(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


def unpack(files: dict[str, bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def launch_packed(
    source: str, words: list[str], files: dict[str, bytes]
) -> tuple[int, str, dict[str, bytes]]:
    """A Ray task. The script and the run folder come and go by value, so no disk is shared."""
    with tempfile.TemporaryDirectory() as scratch:
        script, folder = Path(scratch, "script.py"), Path(scratch, "run")
        script.write_text(source)
        unpack(files, folder)
        return *launch(script, words, folder), pack(folder)


def run_on_ray(jobs: list[Job], runs: Path, address: str) -> Iterator[Outcome]:
    try:
        import ray
    except ImportError:
        sys.exit('error: --ray needs Ray. Install it with: pip install ".[ray]"')
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The nodes have no checkout.
    with ray.init(address):
        task, pending = ray.remote(num_cpus=1)(launch_packed), {}
        for job in jobs:
            source = (ROOT / f"{job.script}.py").read_text()
            pending[task.remote(source, flags(job.settings), pack(runs / job.name))] = job
        while pending:
            (ready,), _ = ray.wait(list(pending))
            job = pending.pop(ready)
            try:
                code, output, files = ray.get(ready)
            except ray.exceptions.RayError as error:
                code, output, files = 1, str(error), {}
            unpack(files, runs / job.name)
            yield job, code, output


def sweep(jobs: list[Job], runs: Path, summaries: Path, workers: int, ray: str | None) -> int:
    """Bring every job to a stored summary. Returns the number that failed."""
    todo, failures = [], []
    for job in jobs:
        if (summary := job.summary(summaries)) and summary["finished"]:
            continue
        path = runs / job.name / "result.json"
        result = json.loads(path.read_text()) if path.exists() else None
        if result and not job.matches(result):
            failures.append(f"{job.name}: {path.parent} holds other settings. Move it away.")
        elif result and result["finished"]:
            write_summary(path.parent, summaries / f"{job.name}.json")
        else:
            todo.append(job)
    print(f"{len(todo)} of {len(jobs)} runs to do.")

    outcomes = run_on_ray(todo, runs, ray) if ray else run_locally(todo, runs, workers)
    for job, code, output in tqdm(outcomes, total=len(todo), unit="run"):
        tqdm.write(f"{'FAILED' if code else 'done'}: {job.name}")
        if code:
            failures.append(f"{job.name}: exit code {code}\n" + "\n".join(output.splitlines()[-5:]))
        else:
            write_summary(runs / job.name, summaries / f"{job.name}.json")
    for failure in failures:
        print(failure, file=sys.stderr)
    return len(failures)


def main(
    study: str,
    /,
    runs: Path = Path("runs/studies"),
    summaries: Path = SUMMARIES,
    workers: int = os.cpu_count() or 1,
    ray: str | None = None,
) -> None:
    """Run a study of benchmarks/studies.py.

    Args:
        study: The study's name.
        runs: Where the run folders go.
        summaries: Where the summaries go. Runs that have one are skipped: to repeat ours, name a
            new folder.
        workers: How many runs this machine does at once.
        ray: The address of a Ray cluster to run on instead, or auto.
    """
    if study not in STUDIES or workers < 1:
        sys.exit(f"error: give one worker or more, and one of these studies: {', '.join(STUDIES)}")
    try:
        if failed := sweep(STUDIES[study], runs, summaries, workers, ray):
            sys.exit(f"{failed} runs failed. The same command tries them again.")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")


if __name__ == "__main__":
    tyro.cli(main)
