/* The C interface of cvops' kernel libraries.
 *
 * There is one library for CUDA, and one for each CPU instruction set. A library links no Python,
 * no torch and no OpenMP runtime. The program that calls it, its host, owns all memory and all
 * threads, and lends them through a CvopsHost.
 *
 *   const CvopsLibrary* library = cvops_library();
 *   CvopsOutcome outcome;
 *   if (library->run("nms", &host, tensors, 3, options, 4, &outcome) != CVOPS_OK)
 *     puts(outcome.message);
 *
 * `run` computes the forward pass of a whole op. It takes tensors of any strides, checks every
 * argument, and asks the host for the memory of the outputs. An op's name and arguments are those
 * of torch.ops.cvops.
 *
 * `launch` runs one kernel, which is a step of some op. The library checks only the dtypes and
 * ranks of its tensors and the types of its options, and kernels change between releases.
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
  CVOPS_ABI_VERSION = 1,     /* It changes with the layout of any struct in this header. */
  CVOPS_MAX_TENSORS = 16,    /* of a call */
  CVOPS_MAX_OPTIONS = 16,    /* of a call */
  CVOPS_MAX_OUTPUTS = 8,     /* of an op */
  CVOPS_MAX_RESULTS = 4,     /* of a kernel */
  CVOPS_MAX_RANK = 8,        /* of a tensor */
  CVOPS_MAX_LIST_LENGTH = 8, /* of an option */
  CVOPS_MESSAGE_SIZE = 512
};

typedef enum {
  CVOPS_OK = 0,
  CVOPS_INVALID_ARGUMENT = 1, /* The call does not fit the declaration, or is beyond a limit. */
  CVOPS_OUT_OF_MEMORY = 2,    /* An allocation by the host or by the C library returned NULL. */
  CVOPS_FAILED = 3,           /* Anything else, such as an error from CUDA. */
  CVOPS_NEEDS_FLOAT64 = 4     /* Repeat the call in the CPU's baseline library, which has it. */
} CvopsStatus;

typedef enum {
  CVOPS_FLAG = 0,     /* `integers[0]` is 0 or 1. */
  CVOPS_INTEGERS = 1, /* These are also accepted where numbers are declared. */
  CVOPS_NUMBERS = 2,
  CVOPS_TEXT = 3
} CvopsOptionType;

/* A named argument that is no tensor. A single value is a list of length 1, and an optional one
 * that is absent has length 0. */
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

typedef enum {
  CVOPS_ALLOWS_TF32 = 0,     /* Products of float32 may round their factors to TF32. */
  CVOPS_IS_DETERMINISTIC = 1 /* Sums must be taken in a fixed order, even if that is slower. */
} CvopsSetting;

/* What the host lends to one call. The callbacks are called on the thread that made the call. */
typedef struct {
  /* The first argument of each callback. */
  void* user;

  /* Returns scratch memory on the tensors' device, aligned to 64 bytes on the CPU and to 256 on
   * CUDA, or NULL if there is none. `bytes` is never 0. */
  void* (*allocate)(void* user, size_t bytes);
  /* Takes scratch memory back. The library releases all of it before it returns, the latest block
   * first. On CUDA a kernel may still be using the block, so it must be freed in the order of
   * `stream`, as by cudaFreeAsync. */
  void (*release)(void* user, void* block);

  /* For `run`. Creates the output of that index, which then belongs to the host, and sets
   * `output->data`, aligned like scratch. The other members say what is wanted: `strides` is NULL
   * for a contiguous output, and an output is channels-last only if an input is. Returns 0, or
   * anything else if there is no memory. After CVOPS_OK, every output has been created once. After
   * another status, the host discards those that it has. */
  int (*allocate_output)(void* user, int32_t index, DLTensor* output);

  /* For `run` on CUDA, where deformable convolution needs it. Queues product = left @ right on
   * `stream`, for batches of matrices of one dtype: (B, M, K) @ (B, K, N) -> (B, M, N). One of each
   * matrix's two strides is 1, and a factor's batch stride may be 0. Returns 0 on success. */
  int (*multiply)(void* user, const DLTensor* left, const DLTensor* right, const DLTensor* product);

  /* For `run`. Returns whether a setting is on. If this is NULL, TF32 is off and sums are
   * deterministic. */
  int (*setting)(void* user, CvopsSetting setting);

  /* For the CPU. Calls task(argument) on each of up to `threads` threads, and at least on one, and
   * returns when all have ended. The tasks share the work among themselves and never wait for each
   * other. If this is NULL, the kernel runs on the calling thread. */
  void (*run_on_threads)(void* user, int32_t threads, void (*task)(void* argument), void* argument);
  int32_t threads;

  /* For CUDA: the device's index, and the cudaStream_t on which the work is queued. A call waits
   * for the stream only if an output's size, or a result, depends on the tensors' values. */
  int32_t device;
  void* stream;
} CvopsHost;

typedef struct {
  /* After CVOPS_OK from `launch`: the integers that the kernel returns, such as a count. */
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

/* One of an op's arguments. `type` and `is_list` describe an option, and mean nothing for a
 * tensor. */
typedef struct {
  const char* name;
  int32_t is_tensor;
  int32_t is_optional;
  CvopsOptionType type;
  int32_t is_list;
} CvopsParameter;

typedef struct {
  const char* name;
  /* In the order of torch's schema, in which tensors and options may alternate. */
  const CvopsParameter* parameters;
  int32_t parameter_count;
  const char* const* output_names;
  int32_t output_count;
  /* A private op is a backward pass or a helper of cvops' own, and may change at any time. It may
   * leave outputs out, and it trusts its caller as a kernel does. */
  int32_t is_private;
} CvopsOp;

/* The tensors are in the order of the declaration, with NULL for an optional one that is absent.
 * The options are in any order, and none may be left out. */
typedef CvopsStatus CvopsCall(const char* name, const CvopsHost* host,
                              const DLTensor* const* tensors, int32_t tensor_count,
                              const CvopsOption* options, int32_t option_count,
                              CvopsOutcome* outcome);

typedef struct {
  /* A digest of this header and of every declaration. A host that calls `launch` or private ops
   * should compare it with the version that it was written for. It stays the first member. */
  const char* interface_version;
  /* Any other host should compare this with CVOPS_ABI_VERSION. It stays the second member. */
  int32_t abi_version;

  const CvopsConstant* constants;
  int32_t constant_count;
  const CvopsOp* ops;
  int32_t op_count;

  CvopsCall* run;
  CvopsCall* launch;
} CvopsLibrary;

/* The one symbol that a library exports. The result lives as long as the library is loaded. */
const CvopsLibrary* cvops_library(void);

#ifdef __cplusplus
}
#endif

#endif /* CVOPS_KERNELS_H_ */
