# What can be proved of the kernels without a GPU.
set(kernel_folder ${PROJECT_SOURCE_DIR}/src/cuda)

# They are tuned for sm_90, where a spill to local memory would undo the tuning. WD_STRICT makes it an error.
file(GLOB tile_kernels CONFIGURE_DEPENDS ${kernel_folder}/tile*.cu)
set_property(SOURCE ${tile_kernels} TARGET_DIRECTORY wd_cuda APPEND PROPERTY COMPILE_OPTIONS
             -Xptxas=--warn-on-spills $<$<BOOL:${WD_STRICT}>:-Xptxas=--warning-as-error>)

file(GLOB kernels CONFIGURE_DEPENDS ${kernel_folder}/*.cu)
add_library(wd_blackwell OBJECT EXCLUDE_FROM_ALL ${kernels})
target_link_libraries(wd_blackwell PRIVATE wd_moe)
set_target_properties(wd_blackwell PROPERTIES CUDA_ARCHITECTURES "100-real;120-real")
