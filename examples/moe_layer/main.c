/* Quantizes the weights of an expert layer once, and runs the layer on batches of any token count.
 *
 * Usage: moe_layer WEIGHT_DIRECTORY BATCH_DIRECTORY...
 *
 * The files are raw row-major arrays, of the types and shapes in CMakeLists.txt. WEIGHT_DIRECTORY has gate_up.bin and
 * down.bin. Each BATCH_DIRECTORY has x.bin, expert_ids.bin and routing_weights.bin, and receives y.bin. */
#include <errno.h>
#include <stdlib.h>

#include "moe/moe.h"

#define CHECK(call) check_error(call, #call)

/* The two quantization steps differ only in their names and sizes. */
#define QUANTIZE_WEIGHT(step, file_name, codes, scales)                                          \
  do {                                                                                           \
    step##_operands weight;                                                                      \
    weight.x = allocate_buffer(step##_x_BYTES);                                                  \
    weight.out_rowwise = codes = allocate_buffer(step##_out_rowwise_BYTES);                      \
    weight.out_rowwise_scale_inv = scales = allocate_buffer(step##_out_rowwise_scale_inv_BYTES); \
    weight.out_sizes = allocate_buffer(step##_out_sizes_BYTES);                                  \
    weight.out_starts = allocate_buffer(step##_out_starts_BYTES);                                \
    upload_file(directory, file_name, weight.x, step##_x_BYTES);                                 \
    CHECK(step(bundle, &weight, NULL));                                                          \
    CHECK(cuStreamSynchronize(NULL));                                                            \
    CHECK(cuMemFree(weight.x));                                                                  \
    CHECK(cuMemFree(weight.out_sizes));                                                          \
    CHECK(cuMemFree(weight.out_starts));                                                         \
  } while (0)

static void exit_with_error(const char* subject, const char* cause) {
  fprintf(stderr, "%s: %s\n", subject, cause);
  exit(1);
}

static void check_error(CUresult error, const char* call) {
  const char* name = NULL;
  if (error == CUDA_SUCCESS) return;
  cuGetErrorName(error, &name);
  exit_with_error(call, name ? name : "an unknown error");
}

static CUdeviceptr allocate_buffer(size_t byte_count) {
  CUdeviceptr buffer;
  CHECK(cuMemAlloc(&buffer, byte_count));
  return buffer;
}

static void* allocate_host_buffer(size_t byte_count) {
  void* buffer = malloc(byte_count + 1); /* malloc(0) may return NULL */
  if (!buffer) exit_with_error("malloc", "out of memory");
  return buffer;
}

static FILE* open_file(const char* directory, const char* file_name, const char* mode) {
  char* path = allocate_host_buffer(strlen(directory) + strlen(file_name) + 1);
  sprintf(path, "%s/%s", directory, file_name);
  FILE* file = fopen(path, mode);
  if (!file) exit_with_error(path, strerror(errno));
  free(path);
  return file;
}

static size_t get_file_size(const char* directory, const char* file_name) {
  FILE* file = open_file(directory, file_name, "rb");
  const long size = fseek(file, 0, SEEK_END) ? -1 : ftell(file);
  if (size < 0) exit_with_error(file_name, strerror(errno));
  fclose(file);
  return (size_t)size;
}

static void upload_file(const char* directory, const char* file_name, CUdeviceptr target, size_t byte_count) {
  const size_t file_size = get_file_size(directory, file_name);
  if (file_size != byte_count) {
    fprintf(stderr, "%s/%s has %zu bytes; it must have %zu\n", directory, file_name, file_size, byte_count);
    exit(1);
  }
  FILE* file = open_file(directory, file_name, "rb");
  void* data = allocate_host_buffer(byte_count);
  if (fread(data, 1, byte_count, file) != byte_count) exit_with_error(file_name, "the read failed");
  if (byte_count) CHECK(cuMemcpyHtoD(target, data, byte_count));
  free(data);
  fclose(file);
}

static void download_file(const char* directory, const char* file_name, CUdeviceptr source, size_t byte_count) {
  void* data = allocate_host_buffer(byte_count);
  if (byte_count) CHECK(cuMemcpyDtoH(data, source, byte_count));
  FILE* file = open_file(directory, file_name, "wb");
  if (fwrite(data, 1, byte_count, file) != byte_count || fclose(file)) exit_with_error(file_name, strerror(errno));
  free(data);
}

static void load_weights(const moe_bundle* bundle, const char* directory, moe_forward_operands* layer) {
  QUANTIZE_WEIGHT(moe_quantize_gate_up, "gate_up.bin", layer->gate_up_rowwise, layer->gate_up_rowwise_scale_inv);
  QUANTIZE_WEIGHT(moe_quantize_down, "down.bin", layer->down_rowwise, layer->down_rowwise_scale_inv);
}

static void run_batch(const moe_bundle* bundle, const char* directory, const moe_forward_operands* layer) {
  char message[256];
  const int64_t token_count = (int64_t)(get_file_size(directory, "x.bin") / moe_forward_x_BYTES_AT(1));
  if (token_count > moe_forward_MAX_TOKEN_COUNT) {
    fprintf(stderr, "%s/x.bin has %lld tokens; the maximum is %d\n", directory, (long long)token_count,
            moe_forward_MAX_TOKEN_COUNT);
    exit(1);
  }
  upload_file(directory, "x.bin", layer->x, moe_forward_x_BYTES_AT(token_count));
  upload_file(directory, "expert_ids.bin", layer->expert_ids, moe_forward_expert_ids_BYTES_AT(token_count));
  upload_file(directory, "routing_weights.bin", layer->routing_weights,
              moe_forward_routing_weights_BYTES_AT(token_count));
  CHECK(moe_forward(bundle, layer, token_count, NULL));
  CHECK(cuStreamSynchronize(NULL));
  if (moe_status(bundle, message, sizeof message)) exit_with_error(directory, message);
  download_file(directory, "y.bin", layer->out, moe_forward_out_BYTES_AT(token_count));
  printf("%s: %lld tokens\n", directory, (long long)token_count);
}

int main(int argc, char** argv) {
  CUdevice device;
  CUcontext context;
  moe_bundle bundle;
  moe_forward_operands layer;
  if (argc < 3) exit_with_error("usage", "moe_layer WEIGHT_DIRECTORY BATCH_DIRECTORY...");
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  CHECK(moe_load(&bundle));
  load_weights(&bundle, argv[1], &layer);

  /* These sizes suffice for every count. */
  layer.x = allocate_buffer(moe_forward_x_BYTES);
  layer.expert_ids = allocate_buffer(moe_forward_expert_ids_BYTES);
  layer.routing_weights = allocate_buffer(moe_forward_routing_weights_BYTES);
  layer.out = allocate_buffer(moe_forward_out_BYTES);
  layer.workspace = allocate_buffer(moe_forward_workspace_BYTES);
  for (int index = 2; index < argc; ++index) run_batch(&bundle, argv[index], &layer);

  moe_unload(&bundle);
  CHECK(cuDevicePrimaryCtxRelease(device));
  return 0;
}
