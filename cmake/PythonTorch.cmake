# Defines the target `torch` from the LibTorch inside Python's torch package, if there is a usable one.
# The package's own TorchConfig.cmake is not used: in the usual CUDA wheel it fails where there is no CUDA compiler.
function(etude_use_python_torch)
  find_program(ETUDE_TORCH_PYTHON NAMES python3 python DOC "The Python whose torch to use; OFF uses none")
  if(NOT ETUDE_TORCH_PYTHON)
    return()
  endif()
  execute_process(
    COMMAND "${ETUDE_TORCH_PYTHON}" -c
      "import torch; print(torch.__path__[0], torch.__version__, torch.compiled_with_cxx11_abi(), sep=';')"
    RESULT_VARIABLE failed OUTPUT_VARIABLE facts OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(failed)
    return()
  endif()
  list(POP_FRONT facts root version cxx11_abi)
  if(version VERSION_LESS 2.4 OR NOT cxx11_abi)
    message(STATUS "Passing over Python's torch ${version}: it must be 2.4 or later, and use the C++11 ABI")
    return()
  endif()

  message(STATUS "Using the LibTorch in Python's torch ${version}")
  add_library(torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(torch INTERFACE "${root}/include" "${root}/include/torch/csrc/api/include")
  # A conda package keeps most of the headers in its environment, and links to them.
  if(NOT EXISTS "${root}/include/pybind11" AND EXISTS "${root}/../../../../include/torch")
    target_include_directories(torch INTERFACE "${root}/../../../../include")
  endif()
  foreach(name IN ITEMS torch torch_cpu c10 torch_cuda c10_cuda)
    set(library "${root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
    if(EXISTS "${library}")
      file(REAL_PATH "${library}" library)
      target_link_libraries(torch INTERFACE "${library}")
    endif()
  endforeach()
  if(EXISTS "${root}/lib/libtorch_cuda.so")
    # The CUDA kernels register themselves on loading, so the linker sees no need for their library.
    target_link_options(torch INTERFACE "LINKER:--no-as-needed")
    find_package(CUDAToolkit QUIET GLOBAL)
    if(CUDAToolkit_FOUND)
      target_link_libraries(torch INTERFACE CUDA::cudart)
    endif()
  endif()
endfunction()
