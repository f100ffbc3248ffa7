/* A backend for Triton, whose Python backend has no implicit state. It answers with the state `a_in`, and then writes
   1 to the state OWN and 2 to `m_out`. Every tensor is one FP32. The declarations spare us Triton's headers. */
#include <stdint.h>

enum { FP32 = 11, FINAL = 1, RELEASE_ALL = 1 };
typedef void *Handle;
Handle TRITONBACKEND_RequestInput(Handle, const char *, Handle *);
Handle TRITONBACKEND_InputBuffer(Handle, uint32_t, float **, uint64_t *, int *, int64_t *);
Handle TRITONBACKEND_ResponseNew(Handle *, Handle);
Handle TRITONBACKEND_ResponseOutput(Handle, Handle *, const char *, int, const int64_t *, uint32_t);
Handle TRITONBACKEND_OutputBuffer(Handle, float **, uint64_t, int *, int64_t *);
Handle TRITONBACKEND_StateNew(Handle *, Handle, const char *, int, const int64_t *, uint32_t);
Handle TRITONBACKEND_StateBuffer(Handle, float **, uint64_t, int *, int64_t *);
Handle TRITONBACKEND_StateUpdate(Handle);
Handle TRITONBACKEND_ResponseSend(Handle, uint32_t, Handle);
Handle TRITONBACKEND_RequestRelease(Handle, uint32_t);

Handle TRITONBACKEND_ModelInstanceExecute(Handle instance, Handle *requests, uint32_t count) {
  const int64_t shape[] = {1};
  const char *names[] = {OWN, "m_out"};
  Handle request = requests[0], input, response, output, state;
  float *seen, *buffer;
  uint64_t bytes;
  int memory = 0;
  int64_t device = 0;

  TRITONBACKEND_RequestInput(request, "a_in", &input);
  TRITONBACKEND_InputBuffer(input, 0, &seen, &bytes, &memory, &device);
  TRITONBACKEND_ResponseNew(&response, request);
  TRITONBACKEND_ResponseOutput(response, &output, "y", FP32, shape, 1);
  TRITONBACKEND_OutputBuffer(output, &buffer, sizeof(float), &memory, &device);
  *buffer = *seen;
  for (int number = 0; number < 2; number++) {
    TRITONBACKEND_StateNew(&state, request, names[number], FP32, shape, 1);
    TRITONBACKEND_StateBuffer(state, &buffer, sizeof(float), &memory, &device);
    *buffer = number + 1;
    TRITONBACKEND_StateUpdate(state);
  }
  TRITONBACKEND_ResponseSend(response, FINAL, 0);
  return TRITONBACKEND_RequestRelease(request, RELEASE_ALL);
}
