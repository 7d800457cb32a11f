/* The C interface of cvops' kernel libraries.
 *
 * There is one library for CUDA, and one for each CPU instruction set. A library links no Python,
 * no torch and no OpenMP runtime. The program that calls it, its host, owns all memory and all
 * threads, and lends them through a CvopsHost.
 *
 *   const CvopsLibrary* library = cvops_library();
 *   CvopsOutcome outcome;
 *   if (library->launch("nms", &host, tensors, 4, options, 3, &outcome) != CVOPS_OK)
 *     puts(outcome.message);
 *
 * Each kernel declares its tensors, options and results by name and type, in a CVOPS_KERNEL line
 * of its source. The library checks every call against that declaration: the number of tensors;
 * each one's device, dtype and rank; and each option's name, type and length. The rest is the
 * host's responsibility: sizes, strides, alignment, and the range of an option's value. The host
 * also allocates the tensors that a kernel fills. Most kernels need contiguous tensors, and each
 * one's Python launcher shows what it needs.
 *
 * Any number of threads may call a library at once. No exception leaves it.
 */
#ifndef CVOPS_KERNELS_H_
#define CVOPS_KERNELS_H_

#include <stddef.h>
#include <stdint.h>

#include "dlpack/dlpack.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CVOPS_MAX_TENSORS = 16,    /* of a call */
  CVOPS_MAX_OPTIONS = 16,    /* of a call */
  CVOPS_MAX_RESULTS = 4,     /* of a call */
  CVOPS_MAX_RANK = 8,        /* of a tensor */
  CVOPS_MAX_LIST_LENGTH = 8, /* of an option */
  CVOPS_MESSAGE_SIZE = 512
};

typedef enum {
  CVOPS_OK = 0,
  CVOPS_INVALID_ARGUMENT = 1, /* The call does not fit the kernel's declaration or its limits. */
  CVOPS_OUT_OF_MEMORY = 2,    /* The host's `allocate` or the C library's returned NULL. */
  CVOPS_FAILED = 3            /* Anything else, such as an error from CUDA. */
} CvopsStatus;

typedef enum {
  CVOPS_FLAG = 0,     /* `integers[0]` is 0 or 1. */
  CVOPS_INTEGERS = 1, /* These are also accepted where numbers are declared. */
  CVOPS_NUMBERS = 2,
  CVOPS_TEXT = 3
} CvopsOptionType;

/* A named argument that is no tensor. A single value is a list of length 1. */
typedef struct {
  const char* name;
  CvopsOptionType type;
  int32_t length;
  union {
    int64_t integers[CVOPS_MAX_LIST_LENGTH];
    double numbers[CVOPS_MAX_LIST_LENGTH];
    const char* text;
  } value;
} CvopsOption;

/* What the host lends to one call. The callbacks are called on the thread that called `launch`. */
typedef struct {
  /* The first argument of each callback. */
  void* user;

  /* Returns scratch memory on the tensors' device, aligned to 64 bytes on the CPU and to 256 on
   * CUDA, or NULL if there is none. The host frees it after `launch` has returned. On CUDA the
   * kernel may then still be running, so the memory must be freed in the order of `stream`. */
  void* (*allocate)(void* user, size_t bytes);

  /* For the CPU. Calls task(argument) on each of up to `threads` threads, and at least on one, and
   * returns when all have ended. The tasks share the work among themselves and never wait for each
   * other. If this is NULL, the kernel runs on the calling thread. */
  void (*run_on_threads)(void* user, int32_t threads, void (*task)(void* argument), void* argument);
  int32_t threads;

  /* For CUDA: the device's index, and the cudaStream_t on which the kernel is queued. A kernel
   * waits for the stream only if it has results that depend on the tensors' values. */
  int32_t device;
  void* stream;
} CvopsHost;

typedef struct {
  /* After CVOPS_OK: the integers that the kernel returns, such as how many boxes it kept. */
  int32_t result_count;
  int64_t results[CVOPS_MAX_RESULTS];
  /* After any other status: what went wrong, as a C string. */
  char message[CVOPS_MESSAGE_SIZE];
} CvopsOutcome;

/* A fact about the build, or a limit of a kernel. It is `text` unless that is NULL. */
typedef struct {
  const char* name;
  const char* text;
  int64_t integer;
} CvopsConstant;

typedef struct {
  /* A digest of this header and of every kernel's declaration. It stays the first member, and a
   * host should use no other unless this equals the version that the host was written for. */
  const char* interface_version;

  const CvopsConstant* constants;
  int32_t constant_count;

  /* Runs a kernel. The tensors are in the order of its declaration, with NULL for an optional one
   * that is absent. The options are in any order, and none may be left out. */
  CvopsStatus (*launch)(const char* kernel, const CvopsHost* host, const DLTensor* const* tensors,
                        int32_t tensor_count, const CvopsOption* options, int32_t option_count,
                        CvopsOutcome* outcome);
} CvopsLibrary;

/* The one symbol that a library exports. The result lives as long as the library is loaded. */
const CvopsLibrary* cvops_library(void);

#ifdef __cplusplus
}
#endif

#endif /* CVOPS_KERNELS_H_ */
