"""`python -m clawtrio`."""

import sys

from clawtrio.cli import main

sys.exit(main())
