"""What was released keeps working: names, signatures, fields and flags.

fixtures/released-COMMIT.json holds what `interface` and `flags_in` gave for that commit. These
files are never regenerated.
"""

import ast
import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

from helpers import ALL, ROOT, each

RELEASES = sorted((ROOT / "tests/fixtures").glob("released-" + "[0-9a-f]" * 7 + ".json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda x: x.stem[-7:])


def parameters(function):
    """Each parameter as it would be written, as `name`, `name=default`, `*name` or `**name`."""
    return [
        str(x.replace(annotation=x.empty)) + (" by keyword" if x.kind == x.KEYWORD_ONLY else "")
        for x in inspect.signature(function).parameters.values()
    ]


def describe(script, name):
    thing = script
    for part in name.split("."):
        thing = getattr(thing, part)
    if dataclasses.is_dataclass(thing):  # Defaults are tuned, so only names and order count.
        return [x.name for x in dataclasses.fields(thing) if not x.kw_only]
    return parameters(thing) if inspect.isfunction(thing) or inspect.isclass(thing) else []


def interface(script):
    names = []
    for node in ast.parse(Path(script.__file__).read_text("utf-8")).body:
        if isinstance(node, ast.Assign):
            names.append(node.targets[0].id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name != "RunError":
            methods = [x for x in node.body if isinstance(x, ast.FunctionDef)]
            methods = methods if isinstance(node, ast.ClassDef) else []
            names += [node.name, *(f"{node.name}.{x.name}" for x in methods)]
    public = [name for name in names if not re.search(r"(^|\.)_(?!_)", name)]
    return {name: describe(script, name) for name in public}


def flags_in(text):
    return sorted(set(re.findall(r"--[a-z][a-z-]+", text)))


@each(ALL)
@each_release
def test_released_names_take_the_arguments_that_they_took(script, release):
    assert issubclass(script.RunError, ValueError)
    released = json.loads(release.read_text())[script.SCRIPT]
    for name, then in released["names"].items():
        today = describe(script, name)
        assert today[: len(then)] == then, name
        assert all("=" in added for added in today[len(then) :]), name
        if hasattr(getattr(script, name, None), "_fields"):  # Programs unpack a tuple.
            assert today == then, name
    assert set(released.get("settings", [])) <= vars(script.Args()).keys()


@each(ALL)
@each_release
def test_released_flags_are_still_offered(script, release, command):
    released = json.loads(release.read_text())[script.SCRIPT]["flags"]
    assert set(released) <= set(flags_in(command(script, "--help")[1]))
