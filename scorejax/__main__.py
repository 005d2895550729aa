"""`python -m scorejax`."""

import sys

from scorejax.cli.commands import main

sys.exit(main())
