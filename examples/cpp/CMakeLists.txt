cmake_minimum_required(VERSION 3.20)
project(examples CUDA)
set(CMAKE_CUDA_STANDARD 17)
find_program(RETROGRADE retrograde REQUIRED)

add_custom_command(
  OUTPUT blur_grad.cuh
  COMMAND ${RETROGRADE} emit ${CMAKE_CURRENT_SOURCE_DIR}/blur.cuh blur --wrt "out, in, strength"
          --block 256 -o blur_grad.cuh --depfile blur_grad.d
  DEPFILE blur_grad.d
  VERBATIM)
add_executable(fit_blur fit_blur.cu blur_grad.cuh)
target_include_directories(fit_blur PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_executable(with_clad with_clad.cu)
set_target_properties(with_clad PROPERTIES CUDA_COMPILER_LAUNCHER "${RETROGRADE};nvcc")
