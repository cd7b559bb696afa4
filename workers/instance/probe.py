"""The short-lived process that asks a model for its configuration. It is killed once it answers."""

import json
import os
import sys

from ...processes.logs import configure_logging
from ...processes.signals import leave_stopping_to_parent
from ..backends import complete_config
from ..spec import ControlChannel, InstanceSpec
from .main import describe_failure


def main(descriptor: int) -> None:
    leave_stopping_to_parent()
    os.set_inheritable(descriptor, False)
    control = ControlChannel(descriptor)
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
