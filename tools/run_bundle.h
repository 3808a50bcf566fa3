/* Includes a bundle, and calls its steps by index. `make_bundle_flags` in run_bundle.py defines the macros:
 * HEADER, BUNDLE (its name) and STEPS (a CALL_STEP for each step). */
#include HEADER

#define JOIN_EXPANDED(a, b) a##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)

#define CALL_STEP(step, ...)                       \
  if (step_index-- == 0) {                         \
    step##_operands operands;                      \
    memcpy(&operands, addresses, sizeof operands); \
    return step(bundle, &operands, __VA_ARGS__);   \
  }

enum { kMaxOperandCount = 32 };

typedef JOIN(BUNDLE, _bundle) Bundle;

/* `addresses` are the operands, in the header's order. A fixed step ignores `token_count`. */
static CUresult call_step(const Bundle* bundle, int step_index, const CUdeviceptr* addresses, int64_t token_count,
                          CUstream stream) {
  (void)token_count;
  STEPS
  return CUDA_ERROR_NOT_FOUND;
}
