/* Quantizes matrices of ones at several token counts, with one exported step and one set of buffers. */
#include <stdlib.h>

#include "fp8/fp8.h"

#define CHECK(call) check_error(call, #call)

enum { kBfloat16One = 0x3F80 };

static void check_error(CUresult error, const char* call) {
  if (error == CUDA_SUCCESS) return;
  fprintf(stderr, "%s failed with %d\n", call, (int)error);
  exit(1);
}

static void print_last_code(const fp8_bundle* bundle, const fp8_quantize_operands* operands, int64_t token_count) {
  const int64_t shape[fp8_quantize_out_rowwise_RANK] = fp8_quantize_out_rowwise_SHAPE_AT(token_count);
  unsigned char code;
  CHECK(fp8_quantize(bundle, operands, token_count, NULL));
  CHECK(cuMemcpyDtoH(&code, operands->out_rowwise + token_count * shape[1] - 1, sizeof code));
  printf("%d tokens: %d padded rows, last code %#x\n", (int)token_count, (int)shape[0], code);
}

int main(void) {
  CUdevice device;
  CUcontext context;
  fp8_bundle bundle;
  fp8_quantize_operands operands;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  CHECK(fp8_load(&bundle));

  /* These sizes suffice for every count. */
  CHECK(cuMemAlloc(&operands.x, fp8_quantize_x_BYTES));
  CHECK(cuMemAlloc(&operands.out_rowwise, fp8_quantize_out_rowwise_BYTES));
  CHECK(cuMemAlloc(&operands.out_rowwise_scale_inv, fp8_quantize_out_rowwise_scale_inv_BYTES));
  CHECK(cuMemAlloc(&operands.out_sizes, fp8_quantize_out_sizes_BYTES));
  CHECK(cuMemAlloc(&operands.out_starts, fp8_quantize_out_starts_BYTES));
  CHECK(cuMemsetD16(operands.x, kBfloat16One, fp8_quantize_x_BYTES / 2));

  print_last_code(&bundle, &operands, 1);
  print_last_code(&bundle, &operands, 300);
  print_last_code(&bundle, &operands, fp8_quantize_MAX_TOKEN_COUNT);

  fp8_unload(&bundle);
  CHECK(cuDevicePrimaryCtxRelease(device));
  return 0;
}
