# Exports a bundle at build time, and builds a C program with it. docs/export.md has the commands.
cmake_minimum_required(VERSION 3.18)
project(quantize_example C)
include(../cudrv_bundle.cmake)

add_bundle_executable(quantize main.c fp8 group_quantize step=quantize x=bfloat16:Tx256 --max-token-count 4096)
