"""Gradients exported to C++, built with nvcc or with a stand-in that runs on the CPU."""
