"""The short-lived process that asks a model for its configuration. It is killed once it answers."""

import json
import sys

from ...processes.logs import configure_logging
from ..backends import complete_config
from ..spec import InstanceSpec
from .main import describe_failure, join_supervisor


def main(descriptor: int) -> None:
    control = join_supervisor(descriptor)
    if (message := control.receive(block=True)) is None:
        return
    spec = InstanceSpec.from_fields(message[1])
    configure_logging(f"{spec.config.name}/{spec.version}")
    try:
        control.send("completed", json.dumps(complete_config(spec)))
    except (Exception, SystemExit) as error:
        control.send("failed", describe_failure(error))


if __name__ == "__main__":
    main(int(sys.argv[1]))
