"""Copy one script's shared definitions into the other scripts.

    make sync FROM=ppo_continuous.py

A function, class or constant that is in several scripts has the same text in each of them.
"""

import ast
import sys
from pathlib import Path

import tyro

SCRIPTS = (
    "ppo_discrete",
    "ppo_continuous",
    "ppo_general",
    "ppo_b_mujoco",
    "ppo_b_atari",
    "dice_ppo",
    "dice_sac",
)
# Names that mean something else in every script.
PER_SCRIPT = {
    "Args",
    "AGENT_SETTINGS",
    "OLDER_SETTINGS",
    "learn",
    "collect",
    "compute_loss",
    "diagnose",
    "DiscreteActions",
    "Masks",
    "prepare",
    "check_settings",
    "drift",
    "Team",
    "TeamMLP",
}
# Names that only some scripts define in their own way. The others share one text, as do the
# scripts that are joined by a plus.
OWN = {
    "Training": "ppo_general ppo_b_mujoco ppo_b_atari dice_ppo dice_sac",
    "make_optimizer": "ppo_discrete ppo_b_mujoco ppo_b_atari dice_ppo dice_sac",
    "Rollout": "ppo_discrete ppo_general ppo_b_atari dice_ppo",
    "Batch": "ppo_discrete ppo_general ppo_b_atari dice_ppo dice_sac",
    "estimate": "ppo_discrete ppo_general ppo_b_mujoco ppo_b_atari dice_ppo",
    "update": "ppo_general ppo_b_atari dice_ppo dice_sac",
    "gradient_step": "ppo_general ppo_b_atari dice_ppo dice_sac",
    "Agent": "ppo_discrete ppo_continuous ppo_general ppo_b_mujoco ppo_b_atari",
    "renormalise": "ppo_general ppo_b_mujoco",
    "behaviour": "ppo_discrete ppo_general dice_ppo",
    "vectorise": "ppo_continuous+ppo_b_mujoco+dice_sac",
    "FlatEnv": "ppo_continuous+ppo_b_mujoco ppo_general dice_sac",
    "Simulator": "ppo_continuous+ppo_b_mujoco ppo_b_atari dice_ppo dice_sac",
    "flatten": "ppo_continuous+ppo_b_mujoco+dice_sac",
    "check_memory": "dice_ppo dice_sac ppo_b_atari",
    "Flags": "ppo_b_mujoco",
    "FREE_SETTINGS": "ppo_b_atari",
    "RETIRED": "ppo_continuous ppo_b_mujoco dice_sac",
    "train": "ppo_b_atari",
    "agent_to_train": "ppo_b_atari+dice_sac",
    "make_agent": "ppo_continuous+ppo_b_mujoco ppo_b_atari+dice_sac",
    "take_probes": "ppo_continuous+ppo_b_mujoco+dice_sac ppo_b_atari",
    "probe": "ppo_discrete+dice_ppo ppo_general ppo_b_atari",
    "acts_as_before": "dice_ppo+dice_sac ppo_b_atari",
    "make_env": "ppo_discrete ppo_b_atari",
    "Run": "ppo_b_atari dice_ppo dice_sac",
    "split_adam": "ppo_general dice_ppo dice_sac",
    "read_checkpoint": "ppo_continuous+ppo_b_mujoco ppo_general ppo_b_atari dice_sac",
    "reopen": "ppo_b_atari",
    "evaluate": "ppo_discrete+dice_ppo ppo_general ppo_b_atari",
    "play": "ppo_general ppo_b_atari",
    "play_together": "ppo_discrete+dice_ppo",
    "picture": "ppo_discrete ppo_b_atari",
    "Command": "ppo_discrete+ppo_continuous+ppo_general",
    "parse_command": "ppo_discrete+ppo_continuous ppo_general",
    "main": "ppo_b_atari",
}


def family(script: str, name: str) -> str:
    """Scripts in which this is equal hold the same text for the name."""
    if name in PER_SCRIPT:
        return script
    return next((own for own in OWN.get(name, "").split() if script in own.split("+")), "the rest")


def definitions(lines: list[str]) -> dict[str, slice]:
    """The lines of each top-level function, class and constant."""
    found = {}
    for node in ast.parse("".join(lines)).body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                first = min(x.lineno for x in [node, *node.decorator_list])
                found[name] = slice(first - 1, node.end_lineno)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                found[name] = slice(node.lineno - 1, node.end_lineno)
            case ast.AugAssign(target=ast.Name(id=name)):  # It extends the constant just above.
                found[name] = slice(found[name].start, node.end_lineno)
    return found


def read(path: Path) -> list[str]:
    lines = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    return [f"{line}\n" for line in lines]


def synced(source: Path, target: Path) -> tuple[str, list[str]]:
    """The target's text with the source's shared definitions, and the names that this changes."""
    theirs, lines = read(source), read(target)
    changed: list[str] = []
    shared = definitions(theirs)
    for name, place in reversed(definitions(lines).items()):  # From the end, so places stay true.
        alike = family(source.stem, name) == family(target.stem, name)
        if name in shared and alike and lines[place] != theirs[shared[name]]:
            lines[place] = theirs[shared[name]]
            changed.insert(0, name)
    return "".join(lines), changed


def main(source: Path, /) -> None:
    """Make the scripts beside this one agree with it.

    Args:
        source: The script that you edited.
    """
    if source.stem not in SCRIPTS or not source.is_file():
        sys.exit(f"error: {source} is not one of the scripts. Try make sync FROM=ppo_continuous.py")
    targets = [source.with_stem(script) for script in SCRIPTS if script != source.stem]
    try:
        results = {target: synced(source, target) for target in targets}
    except SyntaxError as error:
        sys.exit(f"error: a script does not parse, so nothing was copied: {error}")
    for target, (text, changed) in results.items():
        if changed:
            target.write_text(text, "utf-8", newline="\n")
        print(f"{target.name}: {', '.join(changed) or 'nothing to copy'}")


if __name__ == "__main__":
    tyro.cli(main)
