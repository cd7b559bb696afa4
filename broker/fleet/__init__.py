"""What the fleet knows of itself: its models, its live members, and orders to load and unload."""
