// The warpgroup matrix instruction: accumulators[64, N] += a[64, K] * b[N, K], with b in shared memory. N is any
// multiple of 8 up to 256. With 16-bit elements K is 16 and a is in registers; with FP8, 32 and in shared memory.
//
// Warp w holds rows 16w to 16w + 15. With g = lane / 4 and t = lane % 4, a lane's registers are
//   a[i]                  row g + 8 * (i % 2), columns 8 * (i / 2) + 2t and the next
//   accumulators[4j + i]  row g + 8 * (i / 2), column 8j + 2t + i % 2
#pragma once
#include "common/numeric.cuh"

constexpr int kWgmmaM = 64;
constexpr int kWgmmaK = 16;
constexpr int kWgmmaFp8K = 32;
constexpr int kWgmmaMaxN = 256;

// Describes a K-major matrix in shared memory, with rows of 64 or 128 bytes swizzled over that width as TMA writes
// them.
struct MatrixDescriptor {
  u32 low_word;   // the start address / 16; from bit 16, the leading byte offset, which swizzled layouts ignore
  u32 high_word;  // the bytes between groups of 8 rows / 16; from bit 30, the swizzle mode

  __device__ MatrixDescriptor(const void* first_row, u32 row_bytes)
      : low_word(get_shared_address(first_row) % (1 << 18) / 16 | 1 << 16),
        high_word(8 * row_bytes / 16 | (row_bytes == 128 ? 1u : 2u) << 30) {}

  // The same for a matrix that starts `vector_count` times 16 bytes later.
  __device__ MatrixDescriptor advance(u32 vector_count) const {
    MatrixDescriptor advanced = *this;
    advanced.low_word += vector_count;
    return advanced;
  }

  // The wgmma operand for the matrix that starts `byte_offset` (a multiple of 16) after `first_row`.
  __device__ u64 encode(u32 byte_offset) const {
    return static_cast<u64>(high_word) << 32 | (low_word + byte_offset / 16);
  }
};

// Required between writing an operand's registers and the wgmma that reads them.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPendingGroups committed groups are incomplete.
template <int kPendingGroups>
__device__ inline void wgmma_wait() {
  static_assert(kPendingGroups >= 0, "kPendingGroups must not be negative");
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// Keeps the compiler from moving a use of these registers across wgmma_fence or wgmma_wait.
template <int kCount>
__device__ inline void fence_registers(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ inline void fence_registers(u32 (&registers)[kCount]) {
#pragma unroll
  for (u32& value : registers) asm volatile("" : "+r"(value)::"memory");
}

template <int kCount>
constexpr bool kIsRegisterLimit = kCount % 8 == 0 && 24 <= kCount && kCount <= 256;

// These two set the registers per thread to kCount. Every warp of a warpgroup must make the same call.
template <int kCount>
__device__ inline void decrease_register_limit() {
  static_assert(kIsRegisterLimit<kCount>, "the register limit must be a multiple of 8 from 24 to 256");
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void increase_register_limit() {
  static_assert(kIsRegisterLimit<kCount>, "the register limit must be a multiple of 8 from 24 to 256");
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Strings for the "C" constraint, which splices them into the instruction.
template <class T>
constexpr char kPtxTypeName[] = "f16";
template <>
constexpr char kPtxTypeName<Bf16>[] = "bf16";
template <>
constexpr char kPtxTypeName<E4m3>[] = "e4m3";
template <>
constexpr char kPtxTypeName<E5m2>[] = "e5m2";
template <bool kEndsHere>
constexpr char kListEnd[] = "";
template <>
constexpr char kListEnd<true>[] = "//";

// Inline assembly cannot expand a parameter pack, so this names the 128 accumulators of N = 256. kListEnd turns those
// past N / 2 into a PTX comment, and the assembler removes them as dead registers. The other inputs start at %160.
// clang-format off
#define WGMMA_ASM(accumulators, instruction, operands, ...) \
  constexpr int kN = 2 * sizeof(accumulators) / sizeof(float); \
  static_assert(kN % 8 == 0 && kN <= kWgmmaMaxN, "wgmma's N must be a multiple of 8 from 8 to 256"); \
  float d[kWgmmaMaxN / 2] = {}; \
  _Pragma("unroll") for (int i = 0; i < kN / 2; ++i) d[i] = accumulators[i]; \
  asm volatile( \
      "wgmma.mma_async.sync.aligned.m64n%159" instruction " {" \
      "%0,%1,%2,%3 %128 ,%4,%5,%6,%7 %129 ,%8,%9,%10,%11 %130 ,%12,%13,%14,%15 %131 " \
      ",%16,%17,%18,%19 %132 ,%20,%21,%22,%23 %133 ,%24,%25,%26,%27 %134 ,%28,%29,%30,%31 %135 " \
      ",%32,%33,%34,%35 %136 ,%36,%37,%38,%39 %137 ,%40,%41,%42,%43 %138 ,%44,%45,%46,%47 %139 " \
      ",%48,%49,%50,%51 %140 ,%52,%53,%54,%55 %141 ,%56,%57,%58,%59 %142 ,%60,%61,%62,%63 %143 " \
      ",%64,%65,%66,%67 %144 ,%68,%69,%70,%71 %145 ,%72,%73,%74,%75 %146 ,%76,%77,%78,%79 %147 " \
      ",%80,%81,%82,%83 %148 ,%84,%85,%86,%87 %149 ,%88,%89,%90,%91 %150 ,%92,%93,%94,%95 %151 " \
      ",%96,%97,%98,%99 %152 ,%100,%101,%102,%103 %153 ,%104,%105,%106,%107 %154 ,%108,%109,%110,%111 %155 " \
      ",%112,%113,%114,%115 %156 ,%116,%117,%118,%119 %157 ,%120,%121,%122,%123 %158 ,%124,%125,%126,%127" \
      "\n}, " operands ";" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), \
        "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), \
        "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), \
        "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), \
        "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), \
        "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), \
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]), \
        "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63]), "+f"(d[64]), \
        "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]), "+f"(d[70]), "+f"(d[71]), "+f"(d[72]), \
        "+f"(d[73]), "+f"(d[74]), "+f"(d[75]), "+f"(d[76]), "+f"(d[77]), "+f"(d[78]), "+f"(d[79]), "+f"(d[80]), \
        "+f"(d[81]), "+f"(d[82]), "+f"(d[83]), "+f"(d[84]), "+f"(d[85]), "+f"(d[86]), "+f"(d[87]), "+f"(d[88]), \
        "+f"(d[89]), "+f"(d[90]), "+f"(d[91]), "+f"(d[92]), "+f"(d[93]), "+f"(d[94]), "+f"(d[95]), "+f"(d[96]), \
        "+f"(d[97]), "+f"(d[98]), "+f"(d[99]), "+f"(d[100]), "+f"(d[101]), "+f"(d[102]), "+f"(d[103]), \
        "+f"(d[104]), "+f"(d[105]), "+f"(d[106]), "+f"(d[107]), "+f"(d[108]), "+f"(d[109]), "+f"(d[110]), \
        "+f"(d[111]), "+f"(d[112]), "+f"(d[113]), "+f"(d[114]), "+f"(d[115]), "+f"(d[116]), "+f"(d[117]), \
        "+f"(d[118]), "+f"(d[119]), "+f"(d[120]), "+f"(d[121]), "+f"(d[122]), "+f"(d[123]), "+f"(d[124]), \
        "+f"(d[125]), "+f"(d[126]), "+f"(d[127]) \
      : "C"(kListEnd<kN == 8>), "C"(kListEnd<kN == 16>), "C"(kListEnd<kN == 24>), "C"(kListEnd<kN == 32>), \
        "C"(kListEnd<kN == 40>), "C"(kListEnd<kN == 48>), "C"(kListEnd<kN == 56>), "C"(kListEnd<kN == 64>), \
        "C"(kListEnd<kN == 72>), "C"(kListEnd<kN == 80>), "C"(kListEnd<kN == 88>), "C"(kListEnd<kN == 96>), \
        "C"(kListEnd<kN == 104>), "C"(kListEnd<kN == 112>), "C"(kListEnd<kN == 120>), "C"(kListEnd<kN == 128>), \
        "C"(kListEnd<kN == 136>), "C"(kListEnd<kN == 144>), "C"(kListEnd<kN == 152>), "C"(kListEnd<kN == 160>), \
        "C"(kListEnd<kN == 168>), "C"(kListEnd<kN == 176>), "C"(kListEnd<kN == 184>), "C"(kListEnd<kN == 192>), \
        "C"(kListEnd<kN == 200>), "C"(kListEnd<kN == 208>), "C"(kListEnd<kN == 216>), "C"(kListEnd<kN == 224>), \
        "C"(kListEnd<kN == 232>), "C"(kListEnd<kN == 240>), "C"(kListEnd<kN == 248>), "n"(kN), __VA_ARGS__); \
  _Pragma("unroll") for (int i = 0; i < kN / 2; ++i) accumulators[i] = d[i]
// clang-format on

// Issues one wgmma of N = 2 * kAccumulatorCount on elements of type T. `a` points to 4 registers, and `b` comes from
// MatrixDescriptor::encode. Without kAccumulates the product replaces the accumulators.
template <class T, bool kAccumulates, int kAccumulatorCount>
__device__ inline void wgmma(float (&accumulators)[kAccumulatorCount], const u32* a, u64 b) {
  static_assert(kIsSame<T, F16> || kIsSame<T, Bf16>, "wgmma's element type must be F16 or Bf16");
  WGMMA_ASM(accumulators, "k16.f32.%160.%160", "{%161,%162,%163,%164}, %165, %166, 1, 1, 0", "C"(kPtxTypeName<T>),
            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulates}));
}

// The same for FP8 types A and B, with both operands from MatrixDescriptor::encode. Its sums keep about 14 bits.
template <class A, class B, bool kAccumulates, int kAccumulatorCount>
__device__ inline void wgmma_fp8(float (&accumulators)[kAccumulatorCount], u64 a, u64 b) {
  static_assert(kIsFp8<A> && kIsFp8<B>);
  WGMMA_ASM(accumulators, "k32.f32.%160.%161", "%162, %163, %164, 1, 1", "C"(kPtxTypeName<A>), "C"(kPtxTypeName<B>),
            "l"(a), "l"(b), "n"(int{kAccumulates}));
}
