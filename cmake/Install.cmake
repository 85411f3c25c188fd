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

if(TARGET etude-asr)
  # It keeps using the libraries that it was built against, even those inside the build tree.
  get_directory_property(library_dirs LINK_DIRECTORIES)
  get_filename_component(torch_dir "${c10_LIBRARY}" DIRECTORY)
  set_target_properties(etude-asr PROPERTIES INSTALL_RPATH "${library_dirs};${torch_dir}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS etude-asr DESTINATION bin COMPONENT programs)
  install(FILES examples/asr/conf/an4.yaml DESTINATION share/etude COMPONENT programs)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "etude-${PROJECT_VERSION}")
  set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};etude;library;/")
  include(CPack)
endif()
