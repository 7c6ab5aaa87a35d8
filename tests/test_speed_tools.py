"""The speed benchmarks measure what they say. No test here holds anything to a time."""

import pytest

from benchmarks import speed, time_to_score


@pytest.mark.parametrize(("goal", "limit", "reached"), [(5, 1000, True), (501, 0, False)])
def test_a_race_ends_at_the_goal_or_at_the_limit(goal, limit, reached):
    result = time_to_score.run("ppo_discrete", "CartPole-v1", goal, limit, seed=1)
    assert result["reached"] == reached
    # CartPole pays 1 a step, and the goal needs 20 whole episodes.
    assert (result["steps"] >= 20 * result["return"]) == reached
    assert time_to_score.describe(result).startswith("only") != reached


def test_ratios_are_medians_of_those_within_each_round(monkeypatch):
    speeds = iter([100, 300, 200, 400, 10, 90])
    rest = {"memory": 1, "start_up": 1, "first": 1}
    monkeypatch.setattr(speed, "measure", lambda *_: {"sps": next(speeds)} | rest)
    last_row = speed.race("team", rounds=3).splitlines()[-1]
    assert last_row.startswith("| dice_ppo | 300 | 3.00 (2.0 to 9.0) |")
