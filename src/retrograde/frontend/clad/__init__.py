"""Clad's calls and custom derivatives, as they stand in a source."""
