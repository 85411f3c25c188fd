# Unpacks one of Debian's packages into a folder. It needs no root, and changes nothing outside that folder.
find_program(ETUDE_APT apt-get DOC "Provides protozero, which conda-forge lacks; OFF builds without it")

function(etude_apt_unpack prefix package)
  message(STATUS "Unpacking ${package} from the system's archive into ${prefix}")
  file(REMOVE_RECURSE "${prefix}")
  file(MAKE_DIRECTORY "${prefix}/apt/lists/partial")
  file(WRITE "${prefix}/apt/apt.conf" "#clear APT::Update;\n") # the machine's hooks, which write outside the folder
  set(apt "${ETUDE_APT}" -qq -c "${prefix}/apt/apt.conf" -o "Dir::State::Lists=${prefix}/apt/lists" -o "Dir::Cache=${prefix}/apt"
    -o APT::Sandbox::User=root)
  execute_process(COMMAND ${apt} update)
  execute_process(COMMAND ${apt} download ${package} WORKING_DIRECTORY "${prefix}/apt")
  file(GLOB archive "${prefix}/apt/*.deb")
  if(archive)
    execute_process(COMMAND dpkg-deb --extract "${archive}" "${prefix}")
  endif()
  file(REMOVE_RECURSE "${prefix}/apt")
endfunction()
