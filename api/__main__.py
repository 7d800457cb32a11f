import sys

from cvops.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
