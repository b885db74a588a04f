"""The `ortq` command, also as `python -m ortq`."""

import signal
import sys

from . import _host, _native


def main() -> int:
    # The command handles Ctrl-C itself.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["ortq", *sys.argv[1:]], _host.program(), _host.library())


if __name__ == "__main__":
    sys.exit(main())
