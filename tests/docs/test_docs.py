"""The manual's commands parse, its code runs, and its tables and links are up to date."""

import ast
import functools
import importlib
import json
import re
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import tyro

from benchmarks import manual
from benchmarks.studies.catalogue import STUDIES
from helpers import ALL, ROOT, run_python
from ppolab.runs.settings import flags

PAGES = [*manual.PAGES, ROOT / "agents/README.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [
        line for line in lines if line.startswith(("python ", "ppolab ")) and "venv" not in line
    ]


IN_SCRIPTS = [line for x in ALL for line in re.findall(r"    (python .*)", x.__doc__)]


@pytest.mark.parametrize("line", [line for page in PAGES for line in commands(page)] + IN_SCRIPTS)
def test_commands_parse(line):
    line = re.sub(r"^(python -m )?ppolab ", "python ppolab.commands.", line)
    name, *words = [word for word in shlex.split(line, comments=True)[1:] if word != "-m"]
    name = name.replace("benchmarks.speed", "benchmarks.speed.__main__")
    module = importlib.import_module(name.removesuffix(".py").replace("/", "."))
    if module in ALL:
        module.check_settings(tyro.cli(module.Command, args=words).args)
    elif name == "benchmarks.sweep":
        assert words[0] in STUDIES
    if name.startswith("lessons/"):
        tyro.cli(module.Args, args=words)
    elif module not in ALL:
        # A stand-in with main's signature, so that nothing runs.
        tyro.cli(functools.wraps(module.main)(lambda *_, **__: None), args=words)


@functools.cache
def offered_flags():
    """The fields of the classes that hold flags, and the parameters of every main, as flags."""
    found = {"--help"}
    for path in [*ROOT.glob("*.py"), *ROOT.glob("[belp]*/**/*.py")]:
        for node in ast.parse(path.read_text("utf-8")).body:
            if getattr(node, "name", None) in ("Args", "Command", "Player", "Measure"):
                fields = {x.target.id: x for x in node.body if isinstance(x, ast.AnnAssign)}
            elif getattr(node, "name", None) == "main":
                fields = {x.arg: x for x in [*node.args.args, *node.args.kwonlyargs]}
            else:
                continue
            for name, field in fields.items():
                starts = ["--", "--no-"] if "bool" in ast.unparse(field.annotation) else ["--"]
                found |= {start + name.replace("_", "-") for start in starts}
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_flags_exist(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings}
    assert (
        set(re.findall(r"`(--[a-z][a-z-]*)(?![\w-])", page.read_text())) - offered_flags() == set()
    )


def test_the_tables_are_those_of_the_stored_results():
    for page in manual.PAGES:
        text = page.read_text("utf-8")
        assert manual.filled(text) == text, "Run python -m benchmarks.manual"


def test_the_page_of_curves_advises_only_flags_that_its_scripts_have():
    scripts = {script.SCRIPT: script for script in ALL}
    sections = (ROOT / "docs/runs.md").read_text().split("\n### ")[1:]
    assert len(sections) > 1
    for section in sections:
        names = re.findall(r"`(\w+)\.py`", section)
        wanted = {x.replace("-", "_") for x in re.findall(r"`--(?:no-)?([a-z-]+)", section)}
        assert names and wanted
        for script in map(scripts.get, names):
            offered = {x.name for x in fields(script.Args) + fields(script.Command)}
            assert wanted <= offered, script.SCRIPT


def test_the_tutorial_from_start_to_end():
    page = ROOT / "docs/your-task.md"
    environment, rule, own_loop, batched = blocks(page, "python")
    Path("my_env.py").write_text(environment + rule)
    for script in "ppo_continuous.py", "ppo_discrete.py":
        shutil.copy(ROOT / script, ".")
    lines = [re.sub("^ppolab", "python -m ppolab", line) for line in commands(page)]
    outputs = []
    for words in [*(shlex.split(line)[1:] for line in lines), ["-c", own_loop + batched]]:
        code, output = run_python(*words, env={"PYTHONPATH": ROOT if "ppolab" in words else None})
        assert code == 0, output
        outputs.append(output)
    assert float(re.search(r"episodes: (\S+)", outputs[1])[1]) > -4  # Standing still earns -33.
    rule, agent = map(float, re.findall(r"^  (?:rule|runs/reach) +(\S+)", outputs[2], re.MULTILINE))
    assert -4 < agent <= rule < 0  # The rule is the best there is.
    assert float(re.search(r"end of the run: (\S+)", outputs[3])[1]) > -4
    assert "\n49152 " in outputs[4]
    result = json.loads(Path("runs/mine/result.json").read_text())
    assert result["finished"] and result["settings"]["env_id"] == "my_env:Reach-v0"


def test_the_readmes_program_runs_as_pasted_beside_the_top_of_a_script():
    script = (ROOT / "ppo_discrete.py").read_text("utf-8")
    Path("ppo_discrete.py").write_text(script.partition("\n# ---- Plumbing")[0], "utf-8")
    [program] = blocks(ROOT / "README.md", "python")
    code, output = run_python("-c", program, env={"PYTHONPATH": None})
    assert code == 0, output
    assert np.mean(ast.literal_eval(output.splitlines()[-1].partition(" ")[2])) > 100


def test_the_short_atari_commands_are_the_stored_runs():
    script = importlib.import_module("ppo_b_atari")
    lines = [x for x in commands(ROOT / "docs/ppo-b.md") if "--total-timesteps" in x]
    jobs = STUDIES["barrier-on-atari"].jobs
    stored = [tyro.cli(script.Command, args=flags(job.settings)) for job in jobs]
    assert len(lines) == 2
    for line in lines:
        assert tyro.cli(script.Command, args=line.split()[2:]) in stored
