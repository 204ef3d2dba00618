wd_library(wd_format wd_base)
wd_test(format format wd_format)

# NVIDIA's conversions compile for the host, and are an independent oracle. cuda_fp4.h came with CUDA 12.8.
if(TARGET format_test AND WD_HAVE_CUDA AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  target_include_directories(format_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(format_test PRIVATE WD_HAVE_NVIDIA_TYPES)
endif()
