"""The saved format, which the manual defines."""
