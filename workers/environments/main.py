"""Prepares a model's environment, and then becomes the model's process inside it.

The supervisor sees one child throughout, and is not held up while an archive is unpacked.
"""

import os
import sys
from pathlib import Path

from ...core.errors import ConfigError
from ...processes.children import become_module
from ...processes.signals import leave_stopping_to_parent
from ...repository.environments import PARAMETER
from ..spec import ControlChannel
from .preparation import prepare

if __name__ == "__main__":
    # This also unblocks SIGTERM. `tar` would inherit the block, and so outlive the worker.
    leave_stopping_to_parent()
    path, scratch, module, descriptor, label = sys.argv[1:]
    try:
        python, variables = prepare(Path(path), Path(scratch))
        become_module(python, module, descriptor, label, env=variables)
    except (ConfigError, OSError) as error:
        control = ControlChannel(int(descriptor))
        control.receive(block=True)  # The supervisor's `start` message, which is of no use now.
        control.send("failed", f"{PARAMETER}: {error}")
        os._exit(1)
