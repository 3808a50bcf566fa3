// The gated activations, SwiGLU and tanh GeGLU, and their gradients, in fp32:
//   g = min(gate, limit)
//   u = clip(up, -limit, limit) + up_bias
//   result = g * sigmoid(g * (linear + cubic * g * g)) * u
// Callers branch on `is_plain` outside their loops, and pass it as kIsPlain, which omits all of the parameters.
#pragma once
#include "common/ptx.cuh"

// 0 below -87, where the exact value is less than the smallest normal float.
__device__ inline float sigmoid(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.442695041f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
  return result;
}

// Unlike fminf and fmaxf, these return NaN if `value` is NaN.
__device__ inline float clamp_to_maximum(float value, float maximum) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(maximum));
  return value;
}

__device__ inline float clamp_to_minimum(float value, float minimum) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(minimum));
  return value;
}

// The activated gate, and its derivative with respect to the clamped gate.
struct GateFactor {
  float value;
  float derivative;
};

// make_activation_fields in cudrv/ops/fp8/launch_fields.py fills this struct.
struct GatedActivation {
  int is_plain;  // SwiGLU with no limit, slope or bias
  float limit;   // infinity if there is none
  float linear;
  float cubic;
  float up_bias;

  template <bool kIsPlain>
  __device__ GateFactor compute_gate_factor(float gate) const {
    if constexpr (kIsPlain) {
      const float gate_sigmoid = sigmoid(gate);
      const float value = gate * gate_sigmoid;
      return {value, fmaf(value, 1.0f - gate_sigmoid, gate_sigmoid)};
    } else {
      const float clamped = clamp_to_maximum(gate, limit);
      // The bound keeps the square finite, since a saturated sigmoid multiplies it by 0.
      const float square = fminf(clamped * clamped, 0x1p100f);
      const float gate_sigmoid = sigmoid(clamped * fmaf(cubic, square, linear));
      const float value = clamped * gate_sigmoid;
      return {value, fmaf(value * (1.0f - gate_sigmoid), fmaf(3.0f * cubic, square, linear), gate_sigmoid)};
    }
  }

  template <bool kIsPlain>
  __device__ float compute_up_factor(float up) const {
    return kIsPlain ? up : clamp_to_minimum(clamp_to_maximum(up, limit), -limit) + up_bias;
  }

  __device__ bool is_up_clamped(float up) const { return fabsf(up) > limit; }

  template <bool kIsPlain>
  __device__ float compute(float gate, float up) const {
    return compute_gate_factor<kIsPlain>(gate).value * compute_up_factor<kIsPlain>(up);
  }

  // `grad` is the gradient of the result. A value that exceeds the limit gets none; one that equals it does.
  template <bool kIsPlain>
  __device__ float compute_gate_gradient(float gate, float up, float grad) const {
    const float gradient = compute_gate_factor<kIsPlain>(gate).derivative * compute_up_factor<kIsPlain>(up) * grad;
    return !kIsPlain && gate > limit ? 0.0f : gradient;
  }

  template <bool kIsPlain>
  __device__ float compute_up_gradient(float gate, float up, float grad) const {
    return compute_gate_factor<kIsPlain>(gate).value * (!kIsPlain && is_up_clamped(up) ? 0.0f : grad);
  }
};
