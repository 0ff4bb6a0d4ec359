#if !defined(__GNUC__) || __SIZEOF_POINTER__ != 8 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "this file needs gcc or clang, and a 64-bit little-endian processor"
#endif
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "build this file without -ffast-math or -Ofast: its functions and checks rely on exact arithmetic"
#endif

#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* POSIX and the cores that a process may use, even under -std=c11 */
#endif
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* No export needs all of the runtime, nor a kernel all that is defined for it. */
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#ifdef __NVCC__
#pragma nv_diag_suppress 177, 186, 550
#endif

/* The rest hold for the kernels alone. One formula serves all element types, and joins its conditions with `&`. A
   program may compare a number with itself. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-local-typedefs"
#pragma GCC diagnostic ignored "-Wparentheses"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#else /* Whole vectors are copied with their idle lanes, and gcc faults routines for cases that never come. */
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Waggressive-loop-optimizations"
#endif
