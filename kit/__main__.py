import sys

# A checkout is run without an installer, which would have checked this.
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"kit needs Python 3.11 or later, and this is Python {sys.version.split()[0]}.")

from kit.cli import main

sys.exit(main())
