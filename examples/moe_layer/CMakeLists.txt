# A whole expert layer in C: 8 experts, 2 for each token, H = 256 and I = 128. docs/export.md has the commands.
cmake_minimum_required(VERSION 3.18)
project(moe_layer_example C)
include(../cudrv_bundle.cmake)

add_bundle_executable(
  moe_layer main.c moe
  group_quantize step=quantize_gate_up x=bfloat16:8x256x256 block=2d
  group_quantize step=quantize_down x=bfloat16:8x256x128 block=2d
  moe_forward step=forward x=bfloat16:Tx256 expert_ids=int32:Tx2 routing_weights=float32:Tx2 gate_up=@1 down=@2
  --max-token-count 1024)
