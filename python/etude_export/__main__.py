"""Runs the command line as `python -m etude_export`."""

import sys

from .cli import main

sys.exit(main())
