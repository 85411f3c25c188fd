# The component "library" is the headers and their package files, which hold no absolute path.
include(CMakePackageConfigHelpers)
set(package_dir share/cmake/etude)

install(DIRECTORY include/etude DESTINATION include COMPONENT library)
# In include/gloo they could overwrite Gloo's own headers.
install(DIRECTORY include/gloo DESTINATION include/etude/stand-ins COMPONENT library)
install(TARGETS etude EXPORT etudeTargets COMPONENT library)
install(EXPORT etudeTargets NAMESPACE etude:: DESTINATION ${package_dir} COMPONENT library)

write_basic_package_version_file(etudeConfigVersion.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(FILES cmake/etudeConfig.cmake cmake/Compiled.cmake cmake/HostDependencies.cmake
  "${PROJECT_BINARY_DIR}/etudeConfigVersion.cmake" DESTINATION ${package_dir} COMPONENT library)
configure_file(cmake/etude.pc.in etude.pc @ONLY)
configure_file(cmake/etude-compiled.pc.in etude-compiled.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/etude.pc" "${PROJECT_BINARY_DIR}/etude-compiled.pc" DESTINATION share/pkgconfig
  COMPONENT library)
install(FILES ${etude_sources} DESTINATION share/etude/src COMPONENT library)
install(FILES LICENSE examples/wandb/follow.py DESTINATION share/etude COMPONENT library)

# The component "programs" is etude-asr with its own copy of every library but the machine's.
if(TARGET etude-asr)
  set_target_properties(etude-asr PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/etude")
  # An RPATH also serves the libraries' own dependencies, which a RUNPATH would not.
  target_link_options(etude-asr PRIVATE "LINKER:--disable-new-dtags")
  install(TARGETS etude-asr DESTINATION bin COMPONENT programs)
  install(SCRIPT cmake/InstallLibraries.cmake COMPONENT programs)
  install(CODE "etude_install_libraries([[$<TARGET_FILE:etude-asr>]] \"\${CMAKE_INSTALL_PREFIX}/lib/etude\")" COMPONENT programs)
  install(FILES LICENSE examples/wandb/follow.py examples/asr/conf/an4.yaml DESTINATION share/etude COMPONENT programs)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "etude-${PROJECT_VERSION}")
  set(CPACK_COMPONENTS_ALL library)
  if(TARGET etude-asr)
    list(APPEND CPACK_COMPONENTS_ALL programs)
  endif()
  set(CPACK_ARCHIVE_COMPONENT_INSTALL ON)
  set(CPACK_COMPONENT_INCLUDE_TOPLEVEL_DIRECTORY ON)
  set(CPACK_ARCHIVE_LIBRARY_FILE_NAME "${CPACK_PACKAGE_FILE_NAME}")
  set(CPACK_ARCHIVE_PROGRAMS_FILE_NAME "etude-asr-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
  include(CPack)
endif()
