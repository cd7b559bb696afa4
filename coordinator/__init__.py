"""Runs ensembles: one context for each request, whose steps are routed to workers."""
