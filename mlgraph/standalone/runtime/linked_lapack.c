/* LAPACK and BLAS as the linker finds them, with 32-bit integers. -DMLG_LAPACK_PREFIX=NAME puts NAME before each
   of their symbols. Only OpenBLAS is held to one thread here. */
#ifndef MLG_LAPACK_PREFIX
#define MLG_LAPACK_PREFIX
#endif
#define MLG_JOINED(prefix, name) prefix##name
#define MLG_PREFIXED(prefix, name) MLG_JOINED(prefix, name)
#define MLG_LAPACK(name) MLG_PREFIXED(MLG_LAPACK_PREFIX, name)

__attribute__((weak)) int MLG_LAPACK(openblas_get_num_threads)(void);
__attribute__((weak)) void MLG_LAPACK(openblas_set_num_threads)(int);

/* The fields of a `Call` between its routines and its sizes, in a kernel whose first buffer is the `MlgFixed`. */
#define MLG_LAPACK_HOST(T, PARTS)                                                                  \
    MLG_LAPACK(openblas_get_num_threads), MLG_LAPACK(openblas_set_num_threads), mlg_run_tasks,     \
    ((MlgFixed *)buffers[0])->pool, (T[]){1, 0}, (T[]){-1, 0}, PARTS * sizeof(T), ((MlgFixed *)buffers[0])->threads
