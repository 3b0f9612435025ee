"""How a gradient is computed: where values come from, how sums are made, and what is launched."""
