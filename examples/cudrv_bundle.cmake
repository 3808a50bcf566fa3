# Finds cudrv, cuda.h and the CUDA driver, and defines add_bundle_executable.

# The interpreter that has cudrv. Only the build needs it.
find_package(Python3 3.12 REQUIRED COMPONENTS Interpreter)

execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c "import cuda.pathfinder as p; print(p.find_nvidia_header_directory('cudart'))"
  OUTPUT_VARIABLE cuda_header_hint OUTPUT_STRIP_TRAILING_WHITESPACE)
find_path(CUDA_INCLUDE_DIRECTORY cuda.h HINTS "${cuda_header_hint}" PATHS /usr/local/cuda/include REQUIRED)
find_library(
  CUDA_DRIVER_LIBRARY NAMES cuda libcuda.so.1
  PATHS /usr/local/nvidia/lib64 /usr/local/cuda/lib64/stubs ENV LD_LIBRARY_PATH REQUIRED)

# Builds `target` from `source`, which includes "BUNDLE/BUNDLE.h". The other arguments go to `cudrv export`.
function(add_bundle_executable target source bundle)
  set(bundle_directory "${CMAKE_CURRENT_BINARY_DIR}/bundles")
  set(header "${bundle_directory}/${bundle}/${bundle}.h")
  add_custom_command(
    OUTPUT "${header}"
    COMMAND "${Python3_EXECUTABLE}" -m cudrv export ${ARGN} --name ${bundle} --out "${bundle_directory}"
    DEPENDS "${CMAKE_CURRENT_LIST_FILE}"
    VERBATIM)

  add_executable(${target} ${source} "${header}")
  target_compile_features(${target} PRIVATE c_std_99)
  target_include_directories(${target} SYSTEM PRIVATE "${CUDA_INCLUDE_DIRECTORY}")
  target_include_directories(${target} PRIVATE "${bundle_directory}")
  target_link_libraries(${target} PRIVATE "${CUDA_DRIVER_LIBRARY}")
endfunction()
