"""Mixed traffic through random faults, and a checker that shares no code with the product."""
