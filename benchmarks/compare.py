"""`ppolab compare`, under its released name."""

import tyro

from ppolab.compare import main
from ppolab.text import print_any_text

if __name__ == "__main__":
    print_any_text()
    tyro.cli(main)
