"""Turns CUDA C++ into IR, through libclang. The only part of retrograde that knows C++."""
