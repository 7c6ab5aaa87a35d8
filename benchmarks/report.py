"""`ppolab report`, under its released name."""

import tyro

from ppolab.report import *  # noqa: F403
from ppolab.report import main
from ppolab.text import print_any_text

if __name__ == "__main__":
    print_any_text()
    tyro.cli(main)
