"""From a kernel's IR to the plan of its gradient. pipeline.py lists the stages."""
