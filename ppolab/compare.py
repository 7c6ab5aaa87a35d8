"""Did my change help? Run copies of the scripts over seeds and settings, and give a verdict.

    ppolab compare ppo_discrete.py my_edit.py -- --total-timesteps 5e4
    ppolab compare ppo_discrete.py --seeds 1 2 3 4 5 --vary gamma=0.9,0.99

A run's folder is named after the code and the flags that make it. So the same command goes on
where it was stopped, and after an edit it repeats only the runs that the edit could change.
"""

import ast
import hashlib
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from ppolab import report
from ppolab.batch import check_workers, run_all
from ppolab.launch import Program
from ppolab.report import Groups, Summary
from ppolab.scripts import ROOT, flags, locate
from ppolab.summaries import RETURN, flaw_in, is_result, read_json, write_summary
from ppolab.text import home, number, verbatim

_Choice = dict[str, str]  # One value, as typed, for each setting that varies.
_RESERVED = {
    "seed": "Give the seeds to --seeds, before the --.",
    "run_dir": "The runs go under --out.",
    "resume": "The same command resumes its runs.",
    "evaluate": "Give a run's folder to the script itself.",
    "help": "Ask the script itself.",
}


@dataclass(frozen=True)
class _Trial:
    """A run of any copy of a script. Its flags stay text, for that copy alone to understand."""

    name: str  # It holds a hash of the code and one of the flags.
    seed: int
    start: Program

    def program(self) -> Program:
        return self.start

    def keep(self, runs: Path) -> None:
        write_summary(runs / self.name, runs / f"{self.name}.json")

    def summary(self, runs: Path) -> Summary | None:
        """That of the finished run, if there is one."""

        def finished(name: str) -> Summary | None:
            run = read_json(runs / name)
            return run if is_result(run) and run.get("finished") else None

        if not finished(f"{self.name}.json") and finished(f"{self.name}/result.json"):
            self.keep(runs)
        return finished(f"{self.name}.json")


# ---- From the command to its runs ----------------------------------------------------------------


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += letter
    return [value.strip() for value in values]


def _choices(vary: list[str], shared: list[str]) -> list[_Choice]:
    """Every combination of the values, starting with the first of each."""
    fixed = {
        word[2:].partition("=")[0].replace("-", "_").removeprefix("no_")
        for word in shared
        if word.startswith("--")
    }
    grid: dict[str, list[str]] = {}
    for word in vary:
        name, _, text = word.partition("=")
        name, values = name.replace("-", "_"), _split_values(text)
        if not re.fullmatch(r"(env_kwargs\.)?\w+", name) or name == "env_kwargs" or not all(values):
            sys.exit(f"error: --vary takes gamma=0.9,0.99 or env_kwargs.size=5,8, not {word}.")
        if name in grid or name in fixed or len(set(values)) < len(values):
            sys.exit(
                f"error: --vary {word} repeats a value, or a setting given elsewhere. Drop one."
            )
        grid[name] = values
    for name, remedy in _RESERVED.items():
        if name in fixed or name in grid:
            sys.exit(f"error: a comparison cannot pass on --{name.replace('_', '-')}. {remedy}")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _words(shared: list[str], choice: _Choice) -> list[str]:
    """A run's flags. Varied options join the last --env-kwargs: older copies keep only that one."""
    words, pairs = [], []
    for word in shared:
        flag, equals, value = word.partition("=")
        is_kwargs = flag in ("--env-kwargs", "--env_kwargs")
        words += ["--env-kwargs", *([value] if equals else [])] if is_kwargs else [word]
    words = _without_options(words, choice)
    for name, text in sorted(choice.items()):
        if name.startswith("env_kwargs."):
            pairs.append(f"{name.removeprefix('env_kwargs.')}={text}")
        else:
            words += flags({name: {"true": True, "false": False}.get(text.lower(), text)})
    if pairs and "--env-kwargs" not in words:
        words.append("--env-kwargs")
    if pairs:
        after = len(words) - words[::-1].index("--env-kwargs")
        words[after:after] = pairs
    return words


def _without_options(words: list[str], choice: _Choice) -> list[str]:
    """The words, less any `key=value` or `key value` of --env-kwargs that the choice replaces."""
    kept, flag, rest = [], "", iter(words)
    for word in rest:
        flag = word if word.startswith("--") else flag
        is_option = flag == "--env-kwargs" and word != flag
        pair = [word, *itertools.islice(rest, is_option and "=" not in word)]
        if not (is_option and f"env_kwargs.{word.partition('=')[0]}" in choice):
            kept += pair
    return kept


def _lacks(path: Path, setting: str) -> bool:
    """Whether a script's Args are there to read, and have no such field."""
    with suppress(SyntaxError, ValueError):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and node.name == "Args" and not node.bases:
                fields = [ast.unparse(x.target) for x in node.body if isinstance(x, ast.AnnAssign)]
                return setting.split(".")[0] not in fields
    return False


def _named_modules(texts: Sequence[str]) -> list[str]:
    """The modules in ids and entry points, such as my_env in my_env:Maze-v0."""
    return [x[1] for text in texts if (x := re.fullmatch(r"(?:--\S+=)?([\w.]+):\S+", text))]


def _imports(code: bytes, package: Sequence[str] = ()) -> Iterator[str]:
    """The modules that some code may load. Code that does not parse loads none: its run says so."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = package[: len(package) + 1 - level] if level else []
                yield from (".".join(filter(None, [*base, module, x.name])) for x in names)
            case ast.Constant(str(text)):
                yield from _named_modules([text])


def _local_modules(names: list[str], folders: list[Path]) -> dict[str, bytes]:
    """The files in these folders that importing the names would run, by their relative paths."""
    files: dict[str, bytes] = {}
    while names:
        parts = names.pop().split(".")
        for stem in itertools.accumulate(filter(None, parts), lambda a, b: f"{a}/{b}"):
            for folder, file in itertools.product(folders, (f"{stem}/__init__.py", f"{stem}.py")):
                if file not in files and os.path.isfile(folder / file):
                    files[file] = (folder / file).read_bytes()
                    names += _imports(files[file], file.split("/")[:-1])
    return files


def _folder_name(text: str, content: object) -> str:
    """A name that is safe on any disk: a little to read, and a hash of all that it stands for."""
    digest = hashlib.sha256(ascii(content).encode()).hexdigest()[:10]
    return "_".join([*re.findall(r"[A-Za-z0-9][A-Za-z0-9.=-]*", text[:48]), digest])


def _trials(
    path: Path, shared: list[str], choice: _Choice, seeds: Sequence[int], runs: Path
) -> list[_Trial]:
    """A script's runs at one setting. They use a copy of it, so that the user may go on editing."""
    try:
        code = path.read_text("utf-8").encode("utf-8")
    except UnicodeDecodeError:
        sys.exit(f"error: {path} is not UTF-8 text. Give a Python script, saved as UTF-8.")
    words = _words(shared, choice)
    installed = path.parent == ROOT.resolve() and not (ROOT / "pyproject.toml").exists()
    folders = [Path.cwd()] if installed else [path.parent, Path.cwd()]  # Not all of site-packages.
    modules = _local_modules([*_imports(code), *_named_modules(words)], folders)
    script = _folder_name(path.stem, code)
    copy = runs / script / path.name
    copy.parent.mkdir(parents=True, exist_ok=True)
    if not copy.is_file() or copy.read_bytes() != code:
        copy.write_bytes(code)
    # The copy finds its imports where the script itself would.
    search = os.pathsep.join(filter(None, [str(path.parent), os.environ.get("PYTHONPATH")]))
    variant = _folder_name(_describe(choice), [words, sorted(modules.items())])
    return [
        _Trial(
            f"{script}/{variant}/seed_{seed}",
            seed,
            Program(copy, [*words, "--seed", str(seed)], {"PYTHONPATH": search}, modules),
        )
        for seed in seeds
    ]


def _describe(choice: _Choice) -> str:
    return " ".join(f"{name}={text}" for name, text in choice.items())


# ---- From the runs to a verdict ------------------------------------------------------------------


def verdict(name: str, runs: list[Summary], base: str, base_runs: list[Summary]) -> str:
    """A method against a baseline, by Welch's 95% interval for the difference of their means."""
    new, old = report.scores_of(runs), report.scores_of(base_runs)
    name, base = verbatim(name), verbatim(base)
    scores = f"the last tenth's return is {number(new.mean())} against {number(old.mean())}"
    seeds = f"{len(new)} and {len(old)} seeds"
    if min(len(new), len(old)) < 2:
        return f"{name} against {base}: too close to tell from {seeds} (each needs two): {scores}."
    if np.array_equal(new, old):
        return f"{name} against {base}: too close to tell. Every seed scored the same: {scores}."
    gain, margin = new.mean() - old.mean(), report.welch_margin([new, old], [1, -1])
    evidence = (
        f"{scores}, and the difference is {number(gain - margin)} to {number(gain + margin)} "
        f"(95% interval, {seeds})."
    )
    if not report.better_side(new, old):
        return f"{name} against {base}: too close to tell: {evidence}"
    return f"{name} is {'better' if gain > 0 else 'worse'} than {base}: {evidence}"


def _verdicts(groups: Groups, methods: list[list[str]]) -> str:
    """Each script against the first, and each setting against the first: one change at a time.

    `methods` has a row for each script, and a column for each setting.
    """
    pairs = [pair for row in methods[1:] for pair in zip(row, methods[0], strict=True)]
    pairs += [(name, row[0]) for row in methods for name in row[1:]]
    lines = []
    for name, base in dict.fromkeys(pair for pair in pairs if pair[0] != pair[1]):
        met = {task: runs for task, runs in groups.items() if name in runs and base in runs}
        for task, runs in met.items():
            lines.append(f"- On {verbatim(task)}, {verdict(name, runs[name], base, runs[base])}")
        if not met:
            pair = f"{verbatim(name)} against {verbatim(base)}"
            lines.append(f"- {pair}: no verdict, because no task has a finished run of both.")
    if not lines:
        return "There is one method, so no verdict. Add a script, or --vary a setting."
    if len(lines) > 1:
        lines.append("\nWhere nothing differs, up to one verdict in 20 names a winner by luck.")
    return "\n".join(["Verdict:\n", *lines])


def _compare(
    scripts: list[str],
    shared: list[str],
    choices: list[_Choice],
    seeds: Sequence[int],
    out: Path,
    workers: int,
    ray: str | None,
) -> int:
    """Run, and report on what finished. Returns the number of runs that failed."""
    paths, runs = [locate(script) for script in scripts], out / "runs"
    if len(set(paths)) < len(paths):
        sys.exit("error: a script is named twice. Copy it, edit the copy, and name both.")
    stems = Counter(path.stem for path in paths)
    trials: list[tuple[str, _Trial]] = []
    methods: list[list[str]] = []
    for script, path in zip(scripts, paths, strict=True):
        methods.append([])
        # A setting that only the other scripts have does not vary for this one.
        lacking = {
            k for k in choices[0] if _lacks(path, k) and not all(_lacks(x, k) for x in paths)
        }
        for whole in choices:
            choice = {k: x for k, x in whole.items() if k not in lacking}
            own = {
                k: x for k, x in choice.items() if k.split(".")[0] not in ("env_id", "env_kwargs")
            }
            method = f"{script if stems[path.stem] > 1 else path.stem} {_describe(own)}".strip()
            methods[-1].append(method)
            new = [(method, trial) for trial in _trials(path, shared, choice, seeds, runs)]
            trials += [pair for pair in new if pair not in trials]
    # Seed by seed, so that a broken script shows early. Identical files share their runs.
    jobs = {x.name: x for _, x in sorted(trials, key=lambda pair: pair[1].seed)}
    todo = [x for x in jobs.values() if not x.summary(runs)]
    print(f"{len(todo)} of {len(jobs)} runs to do.", flush=True)
    failures = run_all(todo, runs, workers, ray, lambda trial, _: trial.keep(runs))

    scored, names, notes = [], [], []
    for method, trial in trials:
        run = trial.summary(runs)
        if trial.name in failures:
            problem: str | None = "failed with " + " ".join(failures[trial.name].splitlines())
        elif not run:
            problem = f"unfinished, in {runs / trial.name}"
        elif not (problem := flaw_in(run)):
            scored.append(run)
            names.append(method)
        if problem:
            notes.append(f"{method}, seed {trial.seed}: {problem}")
    if not scored:
        hint = "The errors are above." if failures else "Raise --total-timesteps, after the --."
        sys.exit(f"error: no run finished with an episode to score. {hint}")
    groups = report.group(scored, names)
    report.publish(groups, out, RETURN, report.left_out(notes), _verdicts(groups, methods))
    return len(failures)


def main(
    scripts: list[str],
    script_flags: tuple[str, ...] = (),
    /,
    seeds: tuple[int, ...] = (1, 2, 3),
    vary: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = (),
    out: Path = Path("comparison"),
    workers: int = os.cpu_count() or 1,
    ray: str | None = None,
) -> None:
    """Run scripts over seeds and settings, write curves.png and table.md, and give a verdict.

    ppolab compare ppo_discrete.py my_edit.py -- --total-timesteps 5e4

    Args:
        scripts: The paths of our scripts, or of your copies. The first is the baseline.
        script_flags: After a bare --, flags for every run.
        seeds: The seeds to run. More of them tell smaller differences apart.
        vary: Settings to cross, such as gamma=0.9,0.99 norm_obs=true,false env_kwargs.size=5,8.
            The first value of each is the baseline.
        out: The folder for the runs, the curves and the table.
        workers: How many runs this machine does at once, up to 1024.
        ray: The address of a Ray cluster to run on instead, or auto.
    """
    words = [*scripts, *script_flags]  # With no option between them, tyro cannot tell them apart.
    scripts = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    shared = words[len(scripts) :]
    if not scripts:
        sys.exit("error: name a script first, such as ppo_discrete.py.")
    if not seeds or min(seeds) < 0 or len(set(seeds)) < len(seeds):
        sys.exit("error: --seeds takes different whole numbers from 0 up, such as 1 2 3.")
    check_workers(workers)
    choices = _choices([word for group in vary for word in group], shared)
    try:
        if failed := _compare(scripts, shared, choices, seeds, home(out), workers, ray):
            sys.exit(f"{failed} of the runs failed. The same command tries them again.")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
    except OSError as error:
        sys.exit(f"error: {error}. Fix that, and the same command goes on from here.")
