/* A mock of the CUDA driver, and a program that calls a bundle's steps on it. It prints one JSON object per event.
 *
 * Each line of standard input is a call: STEP_INDEX TOKEN_COUNT HAS_NULL_OPERAND. The real driver reads the sizes of a
 * cubin and of its arguments from the cubin. Here they follow for each launch: CUBIN_BYTES ARGUMENT_COUNT BYTES... */
#include <stdlib.h>

#include "run_bundle.h"

#define CHECK(condition) check_condition(condition, #condition)

struct CUfunc_st {
  const void* cubin;
  const char* entry;
  int max_shared_bytes;
  int has_launched;
};

/* The mock's encoding of a tensor map: its arguments, in 128 bytes. */
typedef struct {
  uint64_t address;
  uint8_t type, rank, swizzle, interleave, l2_promotion, oob_fill, padding[2];
  uint64_t lengths[5], strides[4];
  uint32_t box[5], element_strides[5];
} MockTensorMap;

static const CUstream kStream = (CUstream)0x1234;
static struct CUfunc_st functions[64];
static int function_count;
static int resource_count;

static void check_condition(int condition, const char* text) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", text);
  exit(1);
}

static void print_hex(const void* data, size_t byte_count) {
  printf("\"");
  for (size_t i = 0; i < byte_count; ++i) printf("%02x", ((const unsigned char*)data)[i]);
  printf("\"");
}

static void print_hex_member(const char* key, const void* data, size_t byte_count) {
  printf(", \"%s\": ", key);
  print_hex(data, byte_count);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  ++resource_count;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = functions + function_count++;
  (*function)->cubin = module;
  (*function)->entry = name;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  CHECK(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  function->max_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  (void)module;
  --resource_count;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t byte_count) {
  (void)byte_count;
  *address = (CUdeviceptr)++resource_count << 32;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  (void)address;
  --resource_count;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t byte_count) {
  printf("{\"event\": \"upload\", \"address\": %llu", target);
  print_hex_member("data", source, byte_count);
  puts("}");
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t byte_count, unsigned flags) {
  CHECK(flags == CU_MEMHOSTALLOC_DEVICEMAP);
  *address = memset(malloc(byte_count), 0xFF, byte_count);
  ++resource_count;
  printf("{\"event\": \"status_word\", \"address\": %llu}\n", (unsigned long long)(uintptr_t)*address);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  free(address);
  --resource_count;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  CHECK(stream == kStream);
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  if (stream == kStream) puts("{\"event\": \"synchronize\"}");
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* tensor_map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* lengths, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2_promotion,
                                CUtensorMapFloatOOBfill oob_fill) {
  MockTensorMap encoded;
  CHECK((uintptr_t)tensor_map % 128 == 0 && sizeof encoded == sizeof *tensor_map);
  memset(&encoded, 0, sizeof encoded);
  encoded.address = (uintptr_t)address;
  encoded.type = type;
  encoded.rank = rank;
  encoded.swizzle = swizzle;
  encoded.interleave = interleave;
  encoded.l2_promotion = l2_promotion;
  encoded.oob_fill = oob_fill;
  memcpy(encoded.lengths, lengths, rank * sizeof *lengths);
  memcpy(encoded.strides, strides, (rank - 1) * sizeof *strides);
  memcpy(encoded.box, box, rank * sizeof *box);
  memcpy(encoded.element_strides, element_strides, rank * sizeof *element_strides);
  memcpy(tensor_map, &encoded, sizeof encoded);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  size_t cubin_bytes, argument_count, argument_bytes;
  unsigned cluster = 1;
  int allows_dependent_launch = 0;
  CHECK(scanf("%zu %zu", &cubin_bytes, &argument_count) == 2);
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute* attribute = config->attrs + i;
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      CHECK(attribute->value.clusterDim.y == 1 && attribute->value.clusterDim.z == 1);
      cluster = attribute->value.clusterDim.x;
    } else {
      CHECK(attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
      allows_dependent_launch = attribute->value.programmaticStreamSerializationAllowed;
    }
  }
  CHECK(config->hStream == kStream && !extra);
  CHECK((int)config->sharedMemBytes <= function->max_shared_bytes);
  if (!function->has_launched) {
    printf("{\"event\": \"first_use\", \"kernel_index\": %td, \"entry\": \"%s\"", function - functions,
           function->entry);
    print_hex_member("cubin", function->cubin, cubin_bytes);
    puts("}");
    function->has_launched = 1;
  }
  printf("{\"event\": \"launch\", \"kernel_index\": %td", function - functions);
  printf(", \"grid\": [%u, %u, %u]", config->gridDimX, config->gridDimY, config->gridDimZ);
  printf(", \"block\": [%u, %u, %u]", config->blockDimX, config->blockDimY, config->blockDimZ);
  printf(", \"cluster\": %u, \"shared_bytes\": %u", cluster, config->sharedMemBytes);
  printf(", \"dependent_launch\": %d, \"arguments\": [", allows_dependent_launch);
  for (size_t i = 0; i < argument_count; ++i) {
    CHECK(scanf("%zu", &argument_bytes) == 1);
    if (i) printf(", ");
    print_hex(arguments[i], argument_bytes);
  }
  puts("]}");
  return CUDA_SUCCESS;
}

/* Operand i is at (i + 1) << 40, except that the first may be null. */
static void make_calls(const Bundle* bundle) {
  CUdeviceptr addresses[kMaxOperandCount];
  int step_index, has_null_operand;
  long long token_count;
  while (scanf("%d %lld %d", &step_index, &token_count, &has_null_operand) == 3) {
    for (size_t i = 0; i < kMaxOperandCount; ++i) addresses[i] = (i + 1) << 40;
    if (has_null_operand) addresses[0] = 0;
    const CUresult error = call_step(bundle, step_index, addresses, token_count, kStream);
    printf("{\"event\": \"return\", \"error\": %d}\n", (int)error);
  }
}

/* The argument is the number of fault codes. Each one is reported with the value -7. */
int main(int argc, char** argv) {
  Bundle bundle;
  char message[256];
  CHECK(argc == 2 && JOIN(BUNDLE, _load)(&bundle) == CUDA_SUCCESS);
  make_calls(&bundle);
  for (int code = 1; code <= atoi(argv[1]); ++code) {
    CHECK(JOIN(BUNDLE, _status)(&bundle, message, sizeof message) == 0);
    *(int64_t*)bundle.status = -7 * 0x10000 + code;
    CHECK(JOIN(BUNDLE, _status)(&bundle, message, sizeof message) == 1);
    printf("{\"event\": \"fault\", \"code\": %d", code);
    print_hex_member("message", message, strlen(message));
    puts("}");
  }
  JOIN(BUNDLE, _unload)(&bundle);
  CHECK(resource_count == 0);
  return 0;
}
