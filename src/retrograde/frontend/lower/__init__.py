"""From C++ declarations to IR."""
