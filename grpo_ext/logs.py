"""The handler of the `grpo_ext` logger. Library modules log through `logging.getLogger(__name__)`."""

import logging
import sys


class TerminalHandler(logging.Handler):
    """Writes status messages to stdout and warnings to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm.auto import tqdm  # slow to import, and `--help` logs nothing

        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=stream)
        stream.flush()


def configure_package_logger() -> None:
    """Show `grpo_ext`'s messages by default, as transformers does. The root logger would hide or repeat them."""
    logger = logging.getLogger("grpo_ext")
    logger.addHandler(TerminalHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
