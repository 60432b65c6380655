cmake_minimum_required(VERSION 3.26)
project(jaxgemm LANGUAGES CXX)

set(JAXGEMM_NVCC "" CACHE FILEPATH "An nvcc 12.9 or later to use instead of the one from PyPI")
set(JAXGEMM_CUTLASS "" CACHE PATH "A CUTLASS checkout to use instead of the one from PyPI")
set(JAXGEMM_FAMILIES "" CACHE STRING "The GEMM families to build, separated by ';' (default: all)")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

function(find_in_python part variable)
  execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/find_toolchain.py ${part}
                  OUTPUT_VARIABLE location COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${location} PARENT_SCOPE)
endfunction()

find_in_python(xla XLA_INCLUDE)
find_in_python(xla-version JAXLIB_VERSION)
if(NOT JAXGEMM_CUTLASS)
  find_in_python(cutlass JAXGEMM_CUTLASS)
endif()
# These are flags of the language, and not of the target, because CMake's own test of nvcc needs them.
string(APPEND CMAKE_CUDA_FLAGS " $ENV{CUDAFLAGS} -I\"${PROJECT_SOURCE_DIR}/cmake/glibc\"")
if(JAXGEMM_NVCC)
  set(CMAKE_CUDA_COMPILER ${JAXGEMM_NVCC})
else()
  # The wheels have lib/ where nvcc and find_package(CUDAToolkit) expect lib64/.
  find_in_python(cuda CUDA_ROOT)
  set(CMAKE_CUDA_COMPILER ${CUDA_ROOT}/bin/nvcc)
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${CUDA_ROOT}/lib\"")
  link_directories(${CUDA_ROOT}/lib)
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # Each source has its own, below.
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
  message(FATAL_ERROR "nvcc ${CMAKE_CUDA_COMPILER_VERSION} serialises the kernels' wgmma, which makes "
                      "them slow. Use 12.9 or later: see docs/gpus.md.")
endif()

# One source file for each family of the kernel table: CUTLASS's headers take longer to parse than
# a kernel takes to compile.
set(KERNEL_TABLE ${PROJECT_SOURCE_DIR}/jaxgemm/_cuda/kernels.csv)
set(VERSION_FILE ${PROJECT_SOURCE_DIR}/jaxgemm/_version.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${KERNEL_TABLE} ${VERSION_FILE})
file(STRINGS ${KERNEL_TABLE} rows REGEX "^sm[0-9]+_")
foreach(row IN LISTS rows)
  string(REGEX MATCH "^([^,]+),([^,]+),([^,]+),(.+)$" _ ${row})
  get_filename_component(namespace ${CMAKE_MATCH_2} NAME)
  set(unit ${namespace}_${CMAKE_MATCH_3})
  list(APPEND units ${unit})
  set(folder_${unit} ${CMAKE_MATCH_2})
  string(APPEND entries_${unit} "JAXGEMM_KERNEL(\"${CMAKE_MATCH_1}\", ${CMAKE_MATCH_4})\n")
  if(row MATCHES "^sm80_weights")
    list(APPEND for_ampere_on ${PROJECT_BINARY_DIR}/${unit}.cu)
  elseif(row MATCHES "^sm80_")
    list(APPEND for_ampere_to_hopper ${PROJECT_BINARY_DIR}/${unit}.cu)
  endif()
endforeach()
list(REMOVE_DUPLICATES units)
foreach(unit IN LISTS units)
  string(REGEX MATCH "^([^_]+)_(.+)$" _ ${unit})
  set(NAMESPACE ${CMAKE_MATCH_1})
  set(FAMILY ${CMAKE_MATCH_2})
  if(NOT JAXGEMM_FAMILIES OR FAMILY IN_LIST JAXGEMM_FAMILIES)
    set(FOLDER ${folder_${unit}})
    set(ENTRIES ${entries_${unit}})
    configure_file(csrc/product/family.cu.in ${unit}.cu @ONLY)
    list(APPEND generated ${PROJECT_BINARY_DIR}/${unit}.cu)
  endif()
endforeach()

# jaxgemm/_cuda/library.py works out the same version, and refuses a library that has another.
file(READ ${VERSION_FILE} version)
string(REGEX MATCH "[0-9][^\"]*" version "${version}")
file(SHA256 ${KERNEL_TABLE} table_hash)
string(SUBSTRING ${table_hash} 0 8 table_hash)
set_source_files_properties(csrc/ffi/version.cc PROPERTIES COMPILE_DEFINITIONS
  "JAXGEMM_VERSION=\"${version}+${table_hash}\";JAXGEMM_OLDEST_JAXLIB=\"${JAXLIB_VERSION}\"")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cc csrc/*.cu)
file(GLOB_RECURSE passes csrc/passes/*.cu)
set(hopper -gencode=arch=compute_90a,code=sm_90a)
set_source_files_properties(${generated} ${passes} csrc/einsum/einsum.cu csrc/unsorted/experts.cu
                            PROPERTIES COMPILE_OPTIONS ${hopper})
list(FILTER passes EXCLUDE REGEX "/(mx|widen)/[^/]+$")
set_source_files_properties(${passes} PROPERTIES
                            COMPILE_OPTIONS "${hopper};-gencode=arch=compute_80,code=sm_80")
# Hopper's code for a portable kernel comes from the same PTX as Ampere's, so a test on one says
# more of the other. Newer GPUs compile that PTX themselves.
set(portable -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=sm_90)
set_source_files_properties(${for_ampere_to_hopper} PROPERTIES COMPILE_OPTIONS "${portable}")
set_source_files_properties(${for_ampere_on} PROPERTIES
                            COMPILE_OPTIONS "${portable};-gencode=arch=compute_80,code=compute_80")
add_library(jaxgemm MODULE ${generated} ${sources})
target_include_directories(jaxgemm PRIVATE csrc)
target_include_directories(jaxgemm SYSTEM PRIVATE ${XLA_INCLUDE} ${JAXGEMM_CUTLASS}/include
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_features(jaxgemm PRIVATE cxx_std_17 cuda_std_17)
target_compile_definitions(jaxgemm PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
target_compile_options(jaxgemm PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
# The static CUDA runtime stays private, so it cannot clash with the one JAX has loaded.
target_link_options(jaxgemm PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:--no-undefined")
set_target_properties(jaxgemm PROPERTIES CUDA_RUNTIME_LIBRARY Static CXX_VISIBILITY_PRESET hidden
                      CUDA_VISIBILITY_PRESET hidden)
install(TARGETS jaxgemm LIBRARY DESTINATION jaxgemm)
