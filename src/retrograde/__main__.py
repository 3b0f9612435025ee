"""`python -m retrograde`, the same as the `retrograde` command."""

import sys

from retrograde.cli import main

sys.exit(main())
