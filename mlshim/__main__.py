"""`python -m mlshim`."""

import sys

from mlshim._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
