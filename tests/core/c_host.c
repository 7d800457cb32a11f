/* A host of a CPU library with no Python in it. It lends the library memory and threads, runs two
 * ops, and prints what the library says of bad calls. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cvops_kernels.h"

enum { THREADS = 2, SIDE = 512 };

typedef struct {
  void* output; /* Both ops have a single one. */
  int64_t rows;
  int blocks_out, teams;
} Loans;

typedef struct {
  void (*task)(void*);
  void* argument;
} Job;

static void* allocate_aligned(size_t bytes) { return aligned_alloc(64, bytes / 64 * 64 + 64); }

static void* allocate(void* user, size_t bytes) {
  ++((Loans*)user)->blocks_out;
  return allocate_aligned(bytes);
}

static void release(void* user, void* block) {
  --((Loans*)user)->blocks_out;
  free(block);
}

static int allocate_output(void* user, int32_t index, DLTensor* output) {
  Loans* loans = user;
  size_t bytes = output->dtype.bits / 8;
  for (int axis = 0; axis < output->ndim; ++axis) bytes *= output->shape[axis];
  free(loans->output);
  loans->rows = output->shape[0];
  output->data = loans->output = allocate_aligned(bytes);
  return output->data == NULL;
}

static void* run_job(void* job) {
  ((Job*)job)->task(((Job*)job)->argument);
  return NULL;
}

static void run_on_threads(void* user, int32_t threads, void (*task)(void*), void* argument) {
  Job job = {task, argument};
  pthread_t team[THREADS];
  ++((Loans*)user)->teams;
  for (int i = 0; i < threads; ++i) pthread_create(&team[i], NULL, run_job, &job);
  for (int i = 0; i < threads; ++i) pthread_join(team[i], NULL);
}

static DLTensor floats(float* data, int rank, int64_t* shape) {
  return (DLTensor){data, {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, NULL, 0};
}

static int has_failed(CvopsStatus status, const CvopsOutcome* outcome) {
  if (status != CVOPS_OK) printf("status %d: %s\n", status, outcome->message);
  return status != CVOPS_OK;
}

static void suppress(const CvopsLibrary* library, const CvopsHost* host, const char* threshold,
                     int64_t score_count) {
  float corners[] = {0, 0, 10, 10, 1, 1, 10, 10, 20, 20, 30, 30}, values[] = {0.8f, 0.9f, 0.7f};
  const DLTensor boxes = floats(corners, 2, (int64_t[]){3, 4});
  const DLTensor scores = floats(values, 1, &score_count);
  const DLTensor* tensors[] = {&boxes, &scores, NULL /* no classes */};
  const CvopsOption options[] = {{threshold, CVOPS_NUMBERS, 1, {.numbers = {0.5}}},
                                 {"max_num", CVOPS_INTEGERS, 1, {.integers = {-1}}},
                                 {"offset", CVOPS_INTEGERS, 1, {.integers = {0}}},
                                 {"score_threshold", CVOPS_NUMBERS, 1, {.numbers = {0}}}};
  CvopsOutcome outcome;
  if (has_failed(library->run("nms", host, tensors, 3, options, 4, &outcome), &outcome)) return;
  const Loans* loans = host->user;
  printf("kept");
  for (int i = 0; i < loans->rows; ++i) printf(" %d", (int)((int64_t*)loans->output)[i]);
  printf("\n");
}

/* This op needs scratch, and at this size it shares its work among threads. */
static void overlap(const CvopsLibrary* library, const CvopsHost* host) {
  static float sets[SIDE * 18], polygons[SIDE * 8];
  const float square[8] = {0, 0, 2, 0, 2, 2, 0, 2};
  for (int i = 0; i < SIDE * 18; ++i) sets[i] = square[i % 18 % 8];
  for (int i = 0; i < SIDE * 8; ++i) polygons[i] = square[i % 8] / 2;
  const DLTensor first = floats(sets, 2, (int64_t[]){SIDE, 18});
  const DLTensor second = floats(polygons, 2, (int64_t[]){SIDE, 8});
  const DLTensor* tensors[] = {&first, &second};
  CvopsOutcome outcome;
  if (has_failed(library->run("convex_iou", host, tensors, 2, NULL, 0, &outcome), &outcome)) return;
  const float* ious = ((Loans*)host->user)->output;
  double sum = 0;
  for (int i = 0; i < SIDE * SIDE; ++i) sum += ious[i];
  printf("mean IoU %g\n", sum / (SIDE * SIDE));
}

static void* allocate_nothing(void* user, size_t bytes) { return NULL; }

int main(void) {
  const CvopsLibrary* library = cvops_library();
  if (library->abi_version != CVOPS_ABI_VERSION) return 1;
  Loans loans = {0};
  CvopsHost host = {.user = &loans,
                    .allocate = allocate,
                    .release = release,
                    .allocate_output = allocate_output,
                    .run_on_threads = run_on_threads,
                    .threads = THREADS};
  suppress(library, &host, "iou_threshold", 3);
  suppress(library, &host, "iou_treshold", 3);
  suppress(library, &host, "iou_threshold", 2);
  overlap(library, &host);
  printf("blocks not released %d, threads %s\n", loans.blocks_out, loans.teams ? "used" : "unused");
  host.allocate = allocate_nothing;
  overlap(library, &host);
  free(loans.output);
  return 0;
}
