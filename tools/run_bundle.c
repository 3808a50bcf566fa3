/* Runs one step of a bundle on files, with no Python. tools/run_bundle.py builds it, and describes a run.
 *
 * usage: run_bundle STEP_INDEX FILE...
 * There is a file for each operand, in the header's order. Each line of standard input is a run:
 *   TOKEN_COUNT SET_COUNT CALL_COUNT, and for each operand OFFSET BYTES IS_DIGESTED
 * Each run prints "run", the digests and the microseconds per call. The last one's operands are written back. */
#include "run_bundle.h"

#include <stdlib.h>

#define CHECK(call) check_error(call, #call)

enum { kReplayCount = 10, kOperandAlignment = 512 };

typedef struct {
  FILE* file;
  uint64_t* host;
  CUdeviceptr initial_values;
  /* Of the current run: the part of the file that it uses, and where that is in a set. */
  size_t file_offset, byte_count, set_offset;
  int is_digested;
} Operand;

typedef struct {
  Bundle bundle;
  CUstream stream;
  int step_index, operand_count;
  Operand operands[kMaxOperandCount];
  /* The sets of operands, one after another. */
  CUdeviceptr sets;
  size_t capacity, set_bytes;
  int token_count, set_count, call_count;
} Runner;

static void check_error(int error, const char* call) {
  if (!error) return;
  fprintf(stderr, "%s failed with %d\n", call, error);
  exit(1);
}

static int compare_floats(const void* a, const void* b) { return *(const float*)a < *(const float*)b ? -1 : 1; }

static void load_operand(Operand* operand, const char* path) {
  operand->file = fopen(path, "r+b");
  CHECK(!operand->file || fseek(operand->file, 0, SEEK_END));
  const size_t file_bytes = ftell(operand->file);
  /* The extra byte is for an empty file. */
  operand->host = (uint64_t*)malloc(file_bytes + 1);
  CHECK(fseek(operand->file, 0, SEEK_SET) || fread(operand->host, 1, file_bytes, operand->file) != file_bytes);
  CHECK(cuMemAlloc(&operand->initial_values, file_bytes + 1));
  CHECK(cuMemcpyHtoD(operand->initial_values, operand->host, file_bytes));
  CHECK(cuStreamSynchronize(NULL));
}

/* Returns 0 at the end of the input. */
static int read_run(Runner* runner) {
  if (scanf("%d %d %d", &runner->token_count, &runner->set_count, &runner->call_count) != 3) return 0;
  runner->set_bytes = 0;
  for (int i = 0; i < runner->operand_count; ++i) {
    Operand* operand = runner->operands + i;
    CHECK(scanf("%zu %zu %d", &operand->file_offset, &operand->byte_count, &operand->is_digested) != 3);
    operand->set_offset = runner->set_bytes;
    runner->set_bytes += (operand->byte_count / kOperandAlignment + 1) * kOperandAlignment;
  }
  return 1;
}

static CUdeviceptr get_address(const Runner* runner, int set_index, int operand_index) {
  return runner->sets + set_index * runner->set_bytes + runner->operands[operand_index].set_offset;
}

static void initialize_sets(Runner* runner) {
  const size_t byte_count = runner->set_count * runner->set_bytes;
  if (byte_count > runner->capacity) {
    if (runner->sets) CHECK(cuMemFree(runner->sets));
    runner->capacity = 2 * byte_count;
    CHECK(cuMemAlloc(&runner->sets, runner->capacity));
  }
  for (int set_index = 0; set_index < runner->set_count; ++set_index) {
    for (int i = 0; i < runner->operand_count; ++i) {
      const Operand* operand = runner->operands + i;
      const CUdeviceptr source = operand->initial_values + operand->file_offset;
      CHECK(cuMemcpyDtoDAsync(get_address(runner, set_index, i), source, operand->byte_count, runner->stream));
    }
  }
  CHECK(cuStreamSynchronize(runner->stream));
}

static void enqueue_step(const Runner* runner, int set_index) {
  CUdeviceptr addresses[kMaxOperandCount] = {0};
  for (int i = 0; i < runner->operand_count; ++i) addresses[i] = get_address(runner, set_index, i);
  CHECK(call_step(&runner->bundle, runner->step_index, addresses, runner->token_count, runner->stream));
}

static const Operand* download_operand(const Runner* runner, int operand_index) {
  const Operand* operand = runner->operands + operand_index;
  CHECK(cuMemcpyDtoH(operand->host, get_address(runner, 0, operand_index), operand->byte_count));
  return operand;
}

/* As `compute_digest` in run_bundle.py. */
static unsigned long long compute_digest(const Operand* operand) {
  uint64_t digest = 0;
  for (size_t i = 0; i < operand->byte_count / sizeof digest; ++i) digest += operand->host[i] * (2 * i + 1);
  return digest;
}

static CUgraphExec capture_calls(const Runner* runner) {
  CUgraph graph;
  CUgraphExec executable;
  CHECK(cuStreamBeginCapture(runner->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  for (int call = 0; call < runner->call_count; ++call) enqueue_step(runner, call % runner->set_count);
  CHECK(cuStreamEndCapture(runner->stream, &graph));
  CHECK(cuGraphInstantiate(&executable, graph, 0));
  return executable;
}

static double time_call_us(const Runner* runner) {
  const CUgraphExec executable = capture_calls(runner);
  CUevent events[kReplayCount + 1];
  float times_ms[kReplayCount];
  for (int i = 0; i <= kReplayCount; ++i) {
    CHECK(cuEventCreate(events + i, 0));
    CHECK(cuGraphLaunch(executable, runner->stream));
    CHECK(cuEventRecord(events[i], runner->stream));
  }
  CHECK(cuStreamSynchronize(runner->stream));
  for (int i = 0; i < kReplayCount; ++i) CHECK(cuEventElapsedTime(times_ms + i, events[i], events[i + 1]));
  qsort(times_ms, kReplayCount, sizeof *times_ms, compare_floats);
  return 1e3 * (times_ms[kReplayCount / 2 - 1] + times_ms[kReplayCount / 2]) / 2 / runner->call_count;
}

static void execute_run(Runner* runner) {
  char message[256];
  initialize_sets(runner);
  enqueue_step(runner, 0);
  CHECK(cuStreamSynchronize(runner->stream));
  while (JOIN(BUNDLE, _status)(&runner->bundle, message, sizeof message)) puts(message);
  printf("run");
  for (int i = 0; i < runner->operand_count; ++i)
    if (runner->operands[i].is_digested) printf(" %llu", compute_digest(download_operand(runner, i)));
  printf(" %f\n", runner->call_count ? time_call_us(runner) : 0.0);
}

int main(int argc, char** argv) {
  static Runner runner;
  CUdevice device;
  CUcontext context;
  CHECK(argc < 2 || argc > 2 + kMaxOperandCount);
  runner.step_index = atoi(argv[1]);
  runner.operand_count = argc - 2;

  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuStreamCreate(&runner.stream, 0));
  CHECK(JOIN(BUNDLE, _load)(&runner.bundle));
  for (int i = 0; i < runner.operand_count; ++i) load_operand(runner.operands + i, argv[2 + i]);

  while (read_run(&runner)) execute_run(&runner);

  for (int i = 0; i < runner.operand_count; ++i) {
    const Operand* operand = download_operand(&runner, i);
    CHECK(fseek(operand->file, operand->file_offset, SEEK_SET));
    CHECK(fwrite(operand->host, 1, operand->byte_count, operand->file) != operand->byte_count || fclose(operand->file));
  }
  JOIN(BUNDLE, _unload)(&runner.bundle);
  return 0;
}
