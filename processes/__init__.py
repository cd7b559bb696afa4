"""What every role needs to be a good process: children, signals, waiting and logs."""
