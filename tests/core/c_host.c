/* A host of a CPU library with no Python in it. It suppresses boxes, lends the library memory and
 * threads, and prints what the boundary says of a misspelt option. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cvops_kernels.h"

enum { THREADS = 2, SIDE = 512 };

typedef struct {
  void* block;
  int allocations, teams;
} Loans;

typedef struct {
  void (*task)(void*);
  void* argument;
} Job;

static void* allocate(void* user, size_t bytes) {
  Loans* loans = user;
  ++loans->allocations;
  return loans->block = aligned_alloc(64, bytes);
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

static DLTensor contiguous(void* data, DLDataTypeCode code, int bits, int rank, int64_t* shape) {
  return (DLTensor){data, {kDLCPU, 0}, rank, {code, bits, 1}, shape, NULL, 0};
}

static void suppress(const CvopsLibrary* library, const CvopsHost* host, const char* threshold) {
  float corners[3][4] = {{0, 0, 10, 10}, {1, 1, 10, 10}, {20, 20, 30, 30}};
  int64_t by_score[] = {1, 0, 2}, indices[3];
  const DLTensor boxes = contiguous(corners, kDLFloat, 32, 2, (int64_t[]){3, 4});
  const DLTensor order = contiguous(by_score, kDLInt, 64, 1, (int64_t[]){3});
  const DLTensor kept = contiguous(indices, kDLInt, 64, 1, (int64_t[]){3});
  const DLTensor* tensors[] = {&boxes, &order, NULL, &kept};
  const CvopsOption options[] = {{threshold, CVOPS_NUMBERS, 1, {.numbers = {0.5}}},
                                 {"box_option", CVOPS_INTEGERS, 1, {.integers = {0}}},
                                 {"inclusive", CVOPS_FLAG, 1, {.integers = {0}}}};
  CvopsOutcome outcome;
  const CvopsStatus status = library->launch("nms", host, tensors, 4, options, 3, &outcome);
  if (status != CVOPS_OK) {
    printf("status %d: %s\n", status, outcome.message);
    return;
  }
  printf("kept");
  for (int i = 0; i < outcome.results[0]; ++i) printf(" %d", (int)indices[i]);
  printf("\n");
}

/* This kernel needs scratch, and at this size it shares its work among threads. */
static void overlap(const CvopsLibrary* library, const CvopsHost* host) {
  static float sets[SIDE][18], polygons[SIDE][8], ious[SIDE][SIDE];
  const float square[8] = {0, 0, 2, 0, 2, 2, 0, 2};
  for (int i = 0; i < SIDE; ++i) {
    for (int k = 0; k < 18; ++k) sets[i][k] = square[k % 8];
    for (int k = 0; k < 8; ++k) polygons[i][k] = square[k] / 2;
  }
  const DLTensor first = contiguous(sets, kDLFloat, 32, 2, (int64_t[]){SIDE, 18});
  const DLTensor second = contiguous(polygons, kDLFloat, 32, 2, (int64_t[]){SIDE, 8});
  const DLTensor result = contiguous(ious, kDLFloat, 32, 2, (int64_t[]){SIDE, SIDE});
  const DLTensor* tensors[] = {&first, &second, &result};
  CvopsOutcome outcome;
  const CvopsStatus status = library->launch("convex_iou", host, tensors, 3, NULL, 0, &outcome);
  double sum = 0;
  for (int i = 0; i < SIDE * SIDE; ++i) sum += ious[i / SIDE][i % SIDE];
  if (status == CVOPS_OK) printf("mean IoU %g\n", sum / (SIDE * SIDE));
  if (status != CVOPS_OK) printf("status %d: %s\n", status, outcome.message);
}

static void* allocate_nothing(void* user, size_t bytes) { return NULL; }

int main(void) {
  const CvopsLibrary* library = cvops_library();
  Loans loans = {0};
  CvopsHost host = {&loans, allocate, run_on_threads, THREADS};
  printf("%s\n", library->interface_version);
  suppress(library, &host, "threshold");
  suppress(library, &host, "treshold");
  overlap(library, &host);
  free(loans.block);
  printf("allocations %d, threads %s\n", loans.allocations, loans.teams ? "used" : "unused");
  host.allocate = allocate_nothing;
  overlap(library, &host);
  return 0;
}
