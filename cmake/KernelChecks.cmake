# What can be proved of the kernels without a GPU.
set(kernel_folder ${PROJECT_SOURCE_DIR}/src/cuda)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${kernel_folder}/*.cu)
add_library(wd_blackwell OBJECT EXCLUDE_FROM_ALL ${kernels})
target_link_libraries(wd_blackwell PRIVATE wd_ops)
set_target_properties(wd_blackwell PROPERTIES CUDA_ARCHITECTURES "100-real;120-real")
