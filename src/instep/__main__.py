"""`python -m instep`, which is the same as the `instep` command."""

import sys

from instep._cli import main

if __name__ == "__main__":
    sys.exit(main())
