"""A kernel as a pure function of arrays: what `rg.torch` and `rg.jax` share.

`interface` turns a call into flat lists that a framework can trace, `execution` matches them with the kernel's
parameters, and `passes` runs the kernel's plans on the framework's buffers.
"""
