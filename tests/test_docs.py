"""The manual's commands parse, its code runs, and its tables and links are up to date."""

import functools
import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tyro

from benchmarks import manual
from benchmarks.studies import STUDIES
from helpers import ALL, ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [line for line in lines if line.startswith("python ") and "venv" not in line]


IN_SCRIPTS = [line for x in ALL for line in re.findall(r"    (python .*)", x.__doc__)]


@pytest.mark.parametrize("line", [line for page in PAGES for line in commands(page)] + IN_SCRIPTS)
def test_commands_parse(line):
    name, *words = [word for word in shlex.split(line, comments=True)[1:] if word != "-m"]
    module = importlib.import_module(name.removesuffix(".py"))
    if module in ALL:
        module.check_settings(tyro.cli(module.Command, args=words).args)
    elif name == "benchmarks.sweep":
        assert words[0] in STUDIES
    if module not in ALL:
        # A stand-in with main's signature, so that nothing runs.
        tyro.cli(functools.wraps(module.main)(lambda *_, **__: None), args=words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
    sources = "".join(
        path.read_text() for path in [*ROOT.glob("*.py"), *ROOT.glob("benchmarks/*.py")]
    )
    for flag in set(re.findall(r"`--(?:no-)?([a-z-]+)", page.read_text())) - {"help"}:
        assert f"{flag.replace('-', '_')}: " in sources, flag


def test_the_result_tables_are_those_of_the_stored_summaries():
    assert manual.filled_results() == manual.RESULTS.read_text()


def test_the_tutorial_from_start_to_end():
    page = ROOT / "docs/your-environment.md"
    environment, use, train = blocks(page, "python")
    Path("my_env.py").write_text(environment)
    shutil.copy(ROOT / "ppo_continuous.py", ".")
    outputs = []
    for words in [*(shlex.split(line)[1:] for line in commands(page)), ["-c", use + train]]:
        code, output = run_python(*words, env={"PYTHONPATH": None})
        assert code == 0, output
        outputs.append(output)
    assert float(re.search(r"episodes: (\S+)", outputs[1])[1]) > -4  # Standing still earns -33.
    assert "Reached the goal: True" in outputs[2]
