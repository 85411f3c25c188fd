# Runs during an installation. Copies the shared libraries that a program needs, so that it runs without the build.
cmake_policy(VERSION 3.25)

# The C library belongs to the machine's loader, and the driver's libraries to its kernel.
set(etude_of_the_machine "^ld-linux" "^lib(c|m|mvec|dl|rt|pthread|util|resolv|anl)\\.so" "^libcuda\\.so" "^libnvidia-")

# Pairs of a library, and the libraries beside it that it opens by name while it runs.
set(etude_opened_by_name
  libmkl_core "^libmkl_(vml_.+|def|mc[0-9]*|avx.*)\\.so\\.[0-9]+$"
  libcudnn "^libcudnn_.+\\.so\\.[0-9]+$"
  libnvrtc "^libnvrtc-builtins.*\\.so\\.[0-9]+\\.[0-9]+$"
  libtorch_cuda "^lib(torch_cuda_linalg|caffe2_nvrtc)\\.so$")

function(etude_companions_of libraries out)
  set(companions "")
  set(pairs ${etude_opened_by_name})
  while(pairs)
    list(POP_FRONT pairs owner pattern)
    set(owners ${libraries})
    list(FILTER owners INCLUDE REGEX "/${owner}[.-][^/]*$")
    foreach(library IN LISTS owners)
      cmake_path(GET library PARENT_PATH folder)
      file(GLOB names RELATIVE "${folder}" "${folder}/lib*")
      list(FILTER names INCLUDE REGEX "${pattern}")
      list(TRANSFORM names PREPEND "${folder}/")
      list(APPEND companions ${names})
    endforeach()
  endwhile()
  set(${out} ${companions} PARENT_SCOPE)
endfunction()

function(etude_install_libraries program destination)
  execute_process(COMMAND ldd "${program}" OUTPUT_VARIABLE loaded)
  set(companions "")
  foreach(round RANGE 2) # a companion may need a library that has companions too
    file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${program}" MODULES ${companions} PRE_EXCLUDE_REGEXES ${etude_of_the_machine}
      RESOLVED_DEPENDENCIES_VAR libraries CONFLICTING_DEPENDENCIES_PREFIX twice)
    # Of two libraries with one name, such as conda's libstdc++ and the machine's older one, the loader decides.
    foreach(name IN LISTS twice_FILENAMES)
      string(REGEX REPLACE "[.+]" "[\\0]" pattern "${name}")
      if(loaded MATCHES "\t${pattern} => (/[^\n]+) \\(0x")
        list(APPEND libraries "${CMAKE_MATCH_1}")
      else()
        list(GET twice_${name} 0 first)
        list(APPEND libraries "${first}")
      endif()
    endforeach()
    set(known "${companions}")
    etude_companions_of("${libraries}" companions)
    if(companions STREQUAL known)
      break()
    endif()
  endforeach()
  file(INSTALL DESTINATION "${destination}" TYPE SHARED_LIBRARY FOLLOW_SYMLINK_CHAIN MESSAGE_NEVER FILES ${libraries} ${companions})
endfunction()
