"""What the fleet records about its work: counters, spans and models' own metrics."""
