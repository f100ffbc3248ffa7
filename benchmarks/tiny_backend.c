/* Stands in for Triton's TensorRT backend where a process for each model would be too much. The first word of
   model.plan says what the engine is: "sound", "divergent" (wrong in batches) or "silent" (it never answers).
   A row is WIDTH floats, in `x` and in `y`. The declarations spare us Triton's headers. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { FP32 = 11, INVALID_ARGUMENT = 3, FINAL = 1, RELEASE_ALL = 1, WIDTH = 64 };
enum { SOUND, DIVERGENT, SILENT, KINDS };
typedef void *Handle;
Handle TRITONSERVER_ErrorNew(int, const char *);
Handle TRITONBACKEND_ModelRepository(Handle, int *, const char **);
Handle TRITONBACKEND_ModelVersion(Handle, uint64_t *);
Handle TRITONBACKEND_ModelSetState(Handle, void *);
Handle TRITONBACKEND_ModelState(Handle, void **);
Handle TRITONBACKEND_ModelInstanceModel(Handle, Handle *);
Handle TRITONBACKEND_RequestInput(Handle, const char *, Handle *);
Handle TRITONBACKEND_InputProperties(Handle, const char **, int *, const int64_t **, uint32_t *, uint64_t *, uint32_t *);
Handle TRITONBACKEND_InputBuffer(Handle, uint32_t, const void **, uint64_t *, int *, int64_t *);
Handle TRITONBACKEND_ResponseNew(Handle *, Handle);
Handle TRITONBACKEND_ResponseOutput(Handle, Handle *, const char *, int, const int64_t *, uint32_t);
Handle TRITONBACKEND_OutputBuffer(Handle, float **, uint64_t, int *, int64_t *);
Handle TRITONBACKEND_ResponseSend(Handle, uint32_t, Handle);
Handle TRITONBACKEND_RequestRelease(Handle, uint32_t);
Handle TRITONBACKEND_ModelInstanceReportStatistics(Handle, Handle, _Bool, uint64_t, uint64_t, uint64_t, uint64_t);
Handle TRITONBACKEND_ModelInstanceReportBatchStatistics(Handle, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static const int64_t *shape_of(Handle request, Handle *input, uint32_t *buffers) {
  const int64_t *shape;
  TRITONBACKEND_RequestInput(request, "x", input);
  TRITONBACKEND_InputProperties(*input, 0, 0, &shape, 0, 0, buffers);
  return shape;
}

/* `first` is the place of the request's first row in a batch of `size`. Returns its number of rows. */
static int64_t answer(Handle request, intptr_t kind, int64_t first, int64_t size) {
  Handle input, response, output;
  uint32_t buffers;
  const int64_t *shape = shape_of(request, &input, &buffers);
  float *y;
  int memory = 0;
  int64_t device = 0;

  TRITONBACKEND_ResponseNew(&response, request);
  TRITONBACKEND_ResponseOutput(response, &output, "y", FP32, shape, 2);
  Handle error = TRITONBACKEND_OutputBuffer(output, &y, shape[0] * WIDTH * sizeof(float), &memory, &device);
  for (uint64_t number = 0, copied = 0, bytes; !error && number < buffers; number++, copied += bytes) {
    const void *x;
    TRITONBACKEND_InputBuffer(input, number, &x, &bytes, &memory, &device);
    memcpy((char *)y + copied, x, bytes);
  }
  for (int64_t at = 0; !error && at < shape[0] * WIDTH; at++) {
    /* As in most real faults, the first row is right and the error differs from size to size. */
    int is_wrong = kind == DIVERGENT && first + at / WIDTH > 0;
    y[at] = is_wrong ? 1 - size * y[at] : 2 * y[at] + 1;
  }
  TRITONBACKEND_ResponseSend(response, FINAL, error);
  return shape[0];
}

Handle TRITONBACKEND_ModelInitialize(Handle model) {
  const char *names[KINDS] = {"sound", "divergent", "silent"}, *folder;
  char path[4096], word[16] = "";
  int artifact;
  uint64_t version;

  TRITONBACKEND_ModelRepository(model, &artifact, &folder);
  TRITONBACKEND_ModelVersion(model, &version);
  snprintf(path, sizeof path, "%s/%llu/model.plan", folder, (unsigned long long)version);
  FILE *plan = fopen(path, "r");
  int was_read = plan && fscanf(plan, "%15s", word) == 1;
  if (plan) fclose(plan);
  for (intptr_t kind = 0; was_read && kind < KINDS; kind++)
    if (!strcmp(word, names[kind])) return TRITONBACKEND_ModelSetState(model, (void *)kind);
  return TRITONSERVER_ErrorNew(INVALID_ARGUMENT, "unable to create TensorRT engine");
}

Handle TRITONBACKEND_ModelInstanceExecute(Handle instance, Handle *requests, uint32_t count) {
  Handle model, input;
  void *kind;
  int64_t size = 0, first = 0;
  uint64_t began = now();

  TRITONBACKEND_ModelInstanceModel(instance, &model);
  TRITONBACKEND_ModelState(model, &kind);
  if ((intptr_t)kind == SILENT) return 0;
  for (uint32_t number = 0; number < count; number++) size += shape_of(requests[number], &input, 0)[0];
  uint64_t computing = now();
  for (uint32_t number = 0; number < count; number++) first += answer(requests[number], (intptr_t)kind, first, size);
  /* Like the real backend, count only after responding: first each request, then the batch. */
  uint64_t computed = now(), ended = now();
  for (uint32_t number = 0; number < count; number++) {
    TRITONBACKEND_ModelInstanceReportStatistics(instance, requests[number], 1, began, computing, computed, ended);
    TRITONBACKEND_RequestRelease(requests[number], RELEASE_ALL);
  }
  return TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, size, began, computing, computed, ended);
}
