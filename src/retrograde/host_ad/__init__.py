"""Host functions that launch kernels. Each is printed as C++, and runs over the tape in csrc/host_ad."""
