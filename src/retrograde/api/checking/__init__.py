"""The parts of `rg.check`."""
