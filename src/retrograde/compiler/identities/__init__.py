"""Identities that make a reduction cheaper to reverse. They change where slopes come from, and no value."""
