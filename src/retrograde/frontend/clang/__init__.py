"""What libclang says of a source, and what it leaves out."""
