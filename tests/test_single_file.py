"""Each script stands alone, and what they repeat is the same in all."""

import ast
import re
import shutil
import sys
import tomllib
from collections import defaultdict
from importlib.metadata import packages_distributions
from pathlib import Path

import ppo_b_atari
import ppo_discrete
from benchmarks.studies import flags
from helpers import ALL, ROOT, each, run_python, tiny

PER_SCRIPT = {"Args", "Agent", "Team", "Batch", "estimate", "compute_loss", "diagnose", "train"}
PER_SCRIPT |= {"bytes_per_sample"}
# Names that these scripts define in their own way, and that all the others must agree on.
OWN = {
    "ppo_discrete": {"Rollout", "collect"},
    "ppo_b_atari": {"Rollout", "collect", "update", "make_env"},
    "dice_ppo": {"collect", "update"},
    "dice_sac": {"update"},
}


def source(script):
    return Path(script.__file__).read_text()


def test_same_name_same_source():
    versions = defaultdict(lambda: defaultdict(list))
    for script in ALL:
        text = source(script)
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = min(x.lineno for x in [node, *node.decorator_list])
                lines = tuple(text.splitlines()[first - 1 : node.end_lineno])
                if node.name not in PER_SCRIPT | OWN.get(script.SCRIPT, set()):
                    versions[node.name][lines].append(script.SCRIPT)
    assert len(next(iter(versions["Run"].values()))) == len(ALL)
    assert {name: [*texts.values()] for name, texts in versions.items() if len(texts) > 1} == {}


@each(ALL)
def test_the_header_lists_what_the_script_imports(script):
    header = re.search(r"# /// script\n(.*?)# ///\n", source(script), re.S)[1]
    listed = tomllib.loads(re.sub(r"(?m)^# ?", "", header))["dependencies"]
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in listed}
    for node in ast.parse(source(script)).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name).split(".")[0]
            if module not in sys.stdlib_module_names:
                assert packages_distributions()[module][0].lower().replace("_", "-") in names


@each(ALL)
def test_alone_in_an_empty_folder(script, tmp_path):
    name = Path(shutil.copy(script.__file__, tmp_path)).name
    settings = tiny(script, run_dir="run")
    if script is not ppo_b_atari:
        settings |= {"env_kwargs": {}, "env_id": script.Args().env_id}
    code, output = run_python(name, *flags(settings), env={"PYTHONPATH": None})
    assert code == 0, output
    assert f"{name} --evaluate run" in output
    assert "WARN" not in output
    assert {path.name for path in tmp_path.iterdir()} == {name, "run"}


def test_installed_from_a_wheel_with_an_environment_in_the_working_folder(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "runs", "docs", "build"))
    code, output = run_python("-m", "pip", "install", "--no-deps", "--target", "site", project)
    assert code == 0, output
    assert {path.name for path in Path("site/bin").iterdir()} == {x.SCRIPT for x in ALL}
    shutil.copy(ROOT / "tests/toy_envs.py", tmp_path)
    for launcher in ["-m", "ppo_discrete"], ["site/bin/ppo_discrete"]:
        code, output = run_python(*launcher, *flags(tiny(ppo_discrete)), env={"PYTHONPATH": "site"})
        assert code == 0, output
        assert "32 steps in" in output
