"""`ppolab.summaries`, under its released name."""

from ppolab.summaries import *  # noqa: F403
