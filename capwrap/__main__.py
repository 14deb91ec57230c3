"""`python -m capwrap`."""

import sys

if not sys.flags.safe_path:
    del sys.path[0]  # the workspace, where an agent could have left a module of any name

from capwrap.cli.main import main

main()
