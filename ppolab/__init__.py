"""Tools for the scripts' runs. They use the scripts from outside: no script imports them."""
