// Stands before glibc's header of this name, for nvcc alone.
//
// From 2.41 and 2.42 on, glibc declares these functions as noexcept. The headers of nvcc before 13.2 declare
// them without, which is an error. Under another name, glibc only declares cbrt once more.
#define cospi cbrt
#define sinpi cbrt
#define rsqrt cbrt
#include_next <bits/mathcalls.h>
#undef cospi
#undef sinpi
#undef rsqrt
