"""The public functions and the objects that they give."""
