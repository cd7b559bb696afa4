"""One log format for every role, on standard error."""

import logging


def configure_logging(role: str) -> None:
    """Sets up our own logger only, so the root logger stays a model's to configure."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(
            "%(asctime)s %(levelname)-7s %(role)s[%(process)d] %(message)s",
            defaults={"role": role},
        )
    )
    logger = logging.getLogger("batchline")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
