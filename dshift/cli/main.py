"""The entry point, and the exit statuses."""

import io
import logging
import sys

from dshift.cli.signals import stopping_on_signals
from dshift.errors import DshiftError


def main() -> None:
    log = logging.getLogger("dshift")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with stopping_on_signals():  # before the slow imports, which an interrupt would end with a traceback
            from dshift.cli.app import app
            from dshift.cli.logs import start_log

            start_log("text")
            app(prog_name="dshift")
    except DshiftError as error:
        log.error("%s", error, extra={"status": error.exit_status})
        sys.exit(error.exit_status)
    except Exception:
        log.exception("An unexpected failure:", extra={"status": 1})
        sys.exit(1)
