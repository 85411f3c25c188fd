# Writes the sources of etude::compiled, which only include the definitions, and lists them in etude_sources.
set(etude_training_folders amp checkpoint config core exported optim parallel policy report segment testing)
set(etude_computing_folders data formats kernels loss)
set(etude_training_text "#define ETUDE_COMPILING_TRAINER\n#include <etude/trainer.hpp>\n")

set(etude_sources "")
foreach(part IN ITEMS training computing)
  set(text "// Part of etude::compiled. Compile it with -DETUDE_COMPILED.\n${etude_${part}_text}")
  foreach(folder IN LISTS etude_${part}_folders)
    file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/include"
      "${PROJECT_SOURCE_DIR}/include/etude/${folder}/detail/*_impl.hpp")
    foreach(header IN LISTS headers)
      string(APPEND text "#include <${header}>\n")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT "src/${part}.cpp" CONTENT "${text}")
  list(APPEND etude_sources "${PROJECT_BINARY_DIR}/src/${part}.cpp")
endforeach()
