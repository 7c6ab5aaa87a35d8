"""All the studies, by name."""

from benchmarks.studies import (
    advice,
    claims,
    details,
    everyday,
    far_prizes,
    four_goals,
    general,
    imitation,
    lessons,
    papers,
    scripts,
)

_ALL = [
    scripts.DEFAULTS,
    papers.PPO_B,
    papers.CONTROLS,
    papers.DICE,
    claims.STUDY,
    scripts.ATARI,
    scripts.DICE_WEIGHTS,
    scripts.SAC,
    four_goals.STUDY,
    far_prizes.STUDY,
    everyday.STUDY,
    details.STUDY,
    details.LONG,
    general.STUDY,
    imitation.STUDY,
    advice.STUDY,
    lessons.LESSONS,
    lessons.TRIALS,
]
STUDIES = {study.name: study for study in _ALL}
