"""Running studies, here and on Ray."""

import json
import os
from pathlib import Path

import pytest

import ppo_discrete
from benchmarks import sweep
from benchmarks.studies import STUDIES, Job, flags
from helpers import ALL, tiny


def job(seed, variant="tiny", **changes):
    settings = tiny(
        ppo_discrete, env_id="CartPole-v1", env_kwargs={}, seed=seed, total_timesteps=96
    )
    return Job("ppo_discrete", variant, settings | changes)


def break_off(job, monkeypatch):
    """Leave the job's run as a Ctrl-C after its first rollout would."""
    log = ppo_discrete.Run.log

    def log_and_stop(*arguments, **options):
        log(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ppo_discrete.Run, "log", log_and_stop)
        ppo_discrete.train(ppo_discrete.Args(**job.settings, run_dir=f"runs/{job.name}"))


def run_three(monkeypatch, capsys, ray=None):
    """A fresh run, a broken one and a hopeless one."""
    fresh, broken, hopeless = jobs = [job(1), job(2), job(3, gamma=7)]
    break_off(broken, monkeypatch)
    assert sweep.sweep(jobs, Path("runs"), Path("summaries"), 2, ray) == 1
    assert "--gamma must be" in capsys.readouterr().err
    assert [x.summary(Path("summaries"))["steps"] for x in (fresh, broken)] == [96, 96]
    assert len(list(Path("runs", broken.name).glob("events*"))) == 2
    assert hopeless.summary(Path("summaries")) is None
    return fresh, broken


def test_runs_resumes_reports_and_skips(monkeypatch, capsys):
    fresh, broken = run_three(monkeypatch, capsys)
    monkeypatch.setattr(sweep, "launch", lambda *_: pytest.fail("ran a finished job again"))
    Path("summaries", f"{broken.name}.json").unlink()
    assert sweep.sweep([fresh, broken], Path("runs"), Path("summaries"), 2, None) == 0
    assert broken.summary(Path("summaries"))
    assert sweep.sweep([job(1, gamma=0.5)], Path("runs"), Path("summaries"), 2, None) == 1
    assert "other settings" in capsys.readouterr().err


def test_on_a_ray_cluster_of_two_nodes(monkeypatch, capsys):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps every node on loopback.
    monkeypatch.delenv("PYTHONPATH", raising=False)
    cluster = pytest.importorskip("ray.cluster_utils").Cluster()
    # Even with the dashboard and the statistics off, this process would start, and would ask the
    # cloud providers' metadata addresses where it is running.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    try:
        options = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
        cluster.add_node(num_cpus=0, include_dashboard=False, **options)  # The head runs nothing.
        cluster.add_node(num_cpus=2, **options)
        fresh, _ = run_three(monkeypatch, capsys, cluster.address)
    finally:
        cluster.shutdown()
    remote_folder = json.loads(Path("runs", fresh.name, "result.json").read_text())["run_dir"]
    assert not os.path.exists(remote_folder)  # The results came back by value.
    ppo_discrete.load(Path("runs", fresh.name))


@pytest.mark.parametrize("study", STUDIES)
def test_every_job_is_valid_and_a_name_means_one_thing(study):
    scripts = {script.SCRIPT: script for script in ALL}
    everywhere = {x.name: x for jobs in STUDIES.values() for x in jobs}
    for x in STUDIES[study]:
        assert x == everywhere[x.name]
        scripts[x.script].check_settings(scripts[x.script].Args(**x.settings))
    script, settings = scripts[x.script], x.settings
    assert script.tyro.cli(script.Command, args=flags(settings)).args == script.Args(**settings)
