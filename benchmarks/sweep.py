"""Run a named study, on this machine's cores or on a Ray cluster.

    python -m benchmarks.sweep ppo-details
    python -m benchmarks.sweep full-dice --ray auto

Finished runs are skipped and broken ones resumed, so after any trouble, just run it again.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

from benchmarks._store import _add
from benchmarks.studies import STUDIES, SUMMARIES, Job, _is_result, _read_json
from benchmarks.summaries import summarise, write_summary

Outcome = tuple[Job, int, str]  # With the script's exit code and output.


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


def _end(process: subprocess.Popen[bytes]) -> None:
    """Stop a trainer, leaving it time to save."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)  # A terminal's Ctrl-C reaches it too, and a second signal could spoil that.
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(30)
    process.kill()
    process.wait()


def launch(
    script: Path,
    words: list[str],
    folder: Path,
    variables: dict[str, str] | None = None,
    stop: threading.Event | None = None,
) -> tuple[int, str]:
    """Run a script on one thread. With a checkpoint in the folder, the run goes on from there.

    `variables` are added to its environment. Setting `stop` ends it, as does a Ctrl-C here.
    """
    where = "--resume" if (folder / "checkpoint.pt").exists() else "--run-dir"
    command = [
        sys.executable,
        str(script),
        "--threads",
        "1",
        *words,
        f"{where}={folder.absolute()}",
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"} | (variables or {})
    # A file, because a pipe would stay open for as long as any process that the script started.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            while process.poll() is None and not (stop and stop.is_set()):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
        finally:
            _end(process)
        output.seek(0)
        return process.returncode, output.read()


def run_locally(jobs: list[Job], runs: Path, workers: int) -> Generator[Outcome, None, None]:
    pool, stop, futures = ThreadPoolExecutor(workers), threading.Event(), {}
    try:
        for job in jobs:
            x = job._program()
            futures[pool.submit(launch, x.script, x.words, runs / job.name, x.variables, stop)] = (
                job
            )
        for future in as_completed(futures):
            yield futures[future], *future.result()
    finally:  # However we leave: start no more, stop the trainers, and wait while they save.
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


def pack(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


def unpack(files: dict[str, bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def launch_packed(
    source: str,
    words: list[str],
    files: dict[str, bytes],
    name: str = "script.py",
    modules: dict[str, bytes] | None = None,
    variables: dict[str, str] | None = None,
) -> tuple[int, str, dict[str, bytes]]:
    """A Ray task. The script, its modules and the run come and go by value: no disk is shared."""
    with tempfile.TemporaryDirectory() as scratch:
        code, folder = Path(scratch, "code"), Path(scratch, "run")
        unpack((modules or {}) | {name: source.encode("utf-8")}, code)
        unpack(files, folder)
        try:
            return *launch(code / name, words, folder, variables), pack(folder)
        except KeyboardInterrupt:  # The sweep has cancelled us, and the trainer has saved.
            return 130, "Stopped.", pack(folder)


def _device(source: str, words: list[str]) -> str:
    """The --device of a job. It is auto only for the scripts whose auto takes a GPU."""
    device = ["auto", *re.findall(r"(?:^|\0)--device[=\0]([^\0]*)", "\0".join(words))][-1]
    takes_gpu = re.search(r'^SCRIPT = "(ppo_b_atari|dice_sac)"', source, re.MULTILINE)
    return "cpu" if device == "auto" and not takes_gpu else device


def run_on_ray(jobs: list[Job], runs: Path, address: str) -> Generator[Outcome, None, None]:
    if not jobs:
        return
    try:
        import ray
    except ImportError:
        sys.exit('error: --ray needs Ray. Install it with: pip install "ray>=2.61"')
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The nodes have no checkout.
    try:
        if place := re.fullmatch(r"([\w.-]+):(\d+)", address):  # Ray would try it for many minutes.
            socket.create_connection((place[1], int(place[2])), timeout=10).close()
        connection = ray.init(address)
    except (OSError, OverflowError, ValueError):
        sys.exit(
            f"error: found no Ray cluster at --ray {address}. Start one with `ray start --head` "
            "and give its HOST:PORT, or leave --ray out."
        )
    pending: dict[ray.ObjectRef, Job] = {}

    def fetch(ready: ray.ObjectRef) -> Outcome:
        try:
            code, output, files = ray.get(ready)
            unpack(files, runs / pending[ready].name)
        except ray.exceptions.RayError as error:
            code, output = 1, str(error)
        return pending.pop(ready), code, output

    with connection, _sigterm_as_ctrl_c():  # ray.init sets a handler of its own.
        try:
            has_gpu, refused = bool(ray.cluster_resources().get("GPU")), []
            for job in jobs:
                x = job._program()
                source = x.script.read_text("utf-8")
                device = _device(source, x.words)
                gpu = device.startswith("cuda") or (device == "auto" and has_gpu)
                if gpu and not has_gpu:  # Ray would keep it waiting for ever.
                    refused.append(job)
                    continue
                # Ray numbers a reserved GPU 0, and shows them all to a task that reserves none.
                words = [*x.words, "--device", "cuda"] if device.startswith("cuda:") else x.words
                variables = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
                task: Any = ray.remote(num_cpus=1, num_gpus=int(gpu))(launch_packed)
                files = pack(runs / job.name)
                pending[task.remote(source, words, files, x.script.name, x.modules, variables)] = (
                    job
                )
            for job in refused:
                yield job, 1, "error: the Ray cluster has no GPU. Add one, or use --device cpu."
            while pending:
                for ready in ray.wait(list(pending), timeout=1)[0]:
                    yield fetch(ready)
        finally:  # However we leave: stop the trainers, and bring home what they save.
            for waiting in reversed(pending):  # Those that have not begun must not move up.
                ray.cancel(waiting)
            if pending:
                for ready in ray.wait(list(pending), num_returns=len(pending), timeout=60)[0]:
                    fetch(ready)


def _last_words(output: str) -> str:
    """The error with which a script ended, out of all that it printed."""
    lines = [line.strip("│╭╮╰╯─ ") for line in output.splitlines()]
    if "╭" in output:  # A wrong flag: its box says so first, and goes on with help.
        lines = [*lines[output[: output.rindex("╭")].count("\n") + 1 :], ""]
        lines = lines[: lines.index("")]
    elif errors := [i for i, line in enumerate(lines) if re.match(r"error:|\S+Error:", line)]:
        lines = lines[errors[-1] :][:5]
    return "\n".join(list(filter(None, lines))[-5:])


@contextmanager
def _progress(jobs: list[Job], runs: Path) -> Iterator[tqdm]:
    """A bar of runs. Beside it are the steps that their trainers have saved so far."""
    done = threading.Event()

    def count_steps() -> None:
        while not done.wait(2):
            results = filter(_is_result, (_read_json(runs / x.name / "result.json") for x in jobs))
            bar.set_postfix_str(f"{sum(result['steps'] for result in results):,} steps saved")

    with tqdm(total=len(jobs), unit="run", disable=None if jobs else True) as bar:
        counter = threading.Thread(target=count_steps, daemon=True)
        counter.start()
        try:
            yield bar
        finally:
            done.set()
            counter.join()


def _keep(job: Job, folder: Path, summaries: Path) -> None:
    """Store a run's summary: in its script's file if there is one, or else in a file of its own."""
    gathered = summaries / f"{job.script}.jsonl"
    if not gathered.is_file():
        write_summary(folder, summaries / f"{job.name}.json")
        return
    peers = [x for jobs in STUDIES.values() for x in jobs if x.script == job.script]

    def replaces(old: Any) -> bool:
        """An earlier try goes. So does a namesake at other settings, unless a study rests on it."""
        namesake = _is_result(old) and old.get("name") == job.name
        return job._made(old) or (namesake and not any(x.matches(old) for x in peers))

    _add(gathered, job.name, summarise(folder), replaces)


def _sweep(
    jobs: list[Job], runs: Path, summaries: Path, workers: int, ray: str | None
) -> dict[str, str]:
    """Bring every job to a stored summary. Returns the errors of those that failed, by name."""
    todo, failures = [], {}
    for job in jobs:
        if (summary := job.summary(summaries)) and summary["finished"]:
            continue
        folder = runs / job.name
        result = _read_json(folder / "result.json")
        if _is_result(result) and not job.matches(result):
            failures[job.name] = f"{folder} holds other settings. Move it away."
        elif _is_result(result) and result["finished"]:
            _keep(job, folder, summaries)
        else:
            todo.append(job)
    print(f"{len(todo)} of {len(jobs)} runs to do.", flush=True)

    outcomes = run_on_ray(todo, runs, ray) if ray else run_locally(todo, runs, workers)
    with _sigterm_as_ctrl_c(), closing(outcomes), _progress(todo, runs) as bar:
        for count, (job, code, output) in enumerate(outcomes, 1):
            folder, log = runs / job.name, runs / f"{job.name}.log"
            if code or not _is_result(_read_json(folder / "result.json")):
                log.parent.mkdir(parents=True, exist_ok=True)
                log.write_text(output, "utf-8")
                problem = f"exit code {code}" if code else "it wrote no result.json"
                failures[job.name] = f"{problem} (its output is in {log})\n{_last_words(output)}"
            else:
                _keep(job, folder, summaries)
                log.unlink(missing_ok=True)
            word = "FAILED" if job.name in failures else "done"
            bar.update()
            tqdm.write(f"{word}: {job.name} ({count} of {len(todo)})")
            sys.stdout.flush()
    for name, failure in failures.items():
        print(f"{name}: {failure}", file=sys.stderr)
    return failures


def sweep(jobs: list[Job], runs: Path, summaries: Path, workers: int, ray: str | None) -> int:
    """Bring every job to a stored summary. Returns the number that failed."""
    return len(_sweep(jobs, runs, summaries, workers, ray))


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
    except OSError as error:
        sys.exit(f"error: {error}. Fix that, and the same command goes on from here.")


if __name__ == "__main__":
    tyro.cli(main)
