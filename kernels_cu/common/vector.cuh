// The consecutive elements that one thread loads, sums and stores: a single element, or an aligned vector of words.
#pragma once
#include "common/numeric.cuh"

// An evict-first store. Data that is read again stays in L2, and write-backs to DRAM are spread evenly.
__device__ inline void store_streaming_words(void* address, const Words<4>& words) {
  __stcs(static_cast<uint4*>(address), {words.word[0], words.word[1], words.word[2], words.word[3]});
}

template <class T, int kCount>
struct Vector {
  using Bits = typename T::Bits;
  static_assert(kCount > 0 && (kCount & (kCount - 1)) == 0, "kCount must be a power of two");
  static constexpr int kWords = (kCount * sizeof(Bits) + 3) / 4;
  static constexpr int kWordsPerAccess = kWords < 4 ? kWords : 4;

  Words<kWordsPerAccess> part[kWords / kWordsPerAccess];

  __device__ u32* words() { return part[0].word; }
  __device__ float operator[](int i) const { return T::get(part[0].word, i); }

  static __device__ Vector load(const Bits* address) {
    if constexpr (kCount == 1) return {{{{*address}}}};
    return *reinterpret_cast<const Vector*>(address);
  }

  __device__ void store(Bits* address) const {
    if constexpr (kCount == 1)
      *address = static_cast<Bits>(part[0].word[0]);
    else
      *reinterpret_cast<Vector*>(address) = *this;
  }

  __device__ void store_streaming(Bits* address) const {
    if constexpr (kWords == 4)
      store_streaming_words(address, part[0]);
    else
      store(address);
  }

  static __device__ Vector round_to_vector(const float (&values)[kCount]) {
    Vector vector;
    if constexpr (kCount == 1 && sizeof(Bits) == 4) {
      vector.words()[0] = __float_as_uint(values[0]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) T::set_pair(vector.words(), i / 2, values[i], values[min(i + 1, kCount - 1)]);
    }
    return vector;
  }

  static __device__ Vector make_nan() {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) vector.words()[i] = sizeof(Bits) == 2 ? 0x7FFF7FFFu : kNanBits;
    return vector;
  }
};

// Running fp32 sums of a vector's elements. They start from -0, the identity of addition, even for a first term of -0.
template <int kCount>
struct Accumulators {
  float value[kCount];

  __device__ Accumulators() {
#pragma unroll
    for (float& sum : value) sum = -0.0f;
  }

  template <class T>
  __device__ void add(const Vector<T, kCount>& vector) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) value[i] += vector[i];
  }

  // Adds the vectors at get_address(0) to get_address(row_count - 1) in order, with kInFlight loads in flight.
  template <class T, int kInFlight, class GetAddress>
  __device__ void add_rows(int row_count, GetAddress get_address) {
    static_assert(kInFlight > 0);
#pragma unroll 1
    for (int first = 0; first < row_count; first += kInFlight) {
      Vector<T, kCount> vectors[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (first + i < row_count) vectors[i] = Vector<T, kCount>::load(get_address(first + i));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (first + i < row_count) add(vectors[i]);
    }
  }

  template <class T>
  __device__ Vector<T, kCount> round_to_vector() const {
    return Vector<T, kCount>::round_to_vector(value);
  }
};
