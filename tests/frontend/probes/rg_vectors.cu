// Probes
// @T: char, uchar, short, ushort, int, uint, long, ulong, longlong, ulonglong, float, double
make_@T@1(i).x
make_@T@2(i, u)
make_@T@3(i, u, l)
make_@T@4(i, u, l, 1)
dim3()
dim3(u)
dim3(u, 2)
dim3(make_uint3(1, 2, u))
uint3(dim3(4, u))
