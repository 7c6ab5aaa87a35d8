"""Tools that measure the scripts. The scripts know nothing of them."""
