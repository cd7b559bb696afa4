"""The short-lived process that asks a model for its configuration. It is killed once it answers."""

import json

from ..backends import complete_config
from .main import describe_failure, join_supervisor

if __name__ == "__main__":
    control, spec, _ = join_supervisor()
    try:
        control.send("completed", json.dumps(complete_config(spec)))
    except (Exception, SystemExit) as error:
        control.send("failed", describe_failure(error))
