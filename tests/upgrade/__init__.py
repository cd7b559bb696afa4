"""This code beside each earlier release, and on what each has stored."""
