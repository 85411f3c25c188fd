# Inside another project, etude uses the host's targets or what is installed, and fetches nothing.
find_package(Threads REQUIRED)
if(NOT TARGET torch)
  find_package(Torch 2.4 CONFIG REQUIRED)
endif()
if(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json 3.11 CONFIG REQUIRED)
endif()
