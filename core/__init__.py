"""Tensors, messages, configuration and the rules that tie them. No sockets and no clock."""
