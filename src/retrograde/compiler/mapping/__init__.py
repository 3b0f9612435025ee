"""Which thread runs which iteration."""
