// Which libraries an installation copies.
#include "support/process.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

TEST_CASE("of two libraries with one name, an installation copies the library that the program loads") {
  const TempDir dir;
  dir.write("install.cmake", "include([[" ETUDE_SOURCE_DIR
                             "/cmake/InstallLibraries.cmake]])\n"
                             "etude_install_libraries(program installed)\n");
  const std::string script = R"(
    cd "$1"
    mkdir first second
    build() { source=$1; shift; echo "$source" | c++ -x c - -Wl,--no-as-needed "$@"; }
    build 'int version(void) { return 1; }' -shared -o first/libtwice++.so
    build 'int version(void) { return 2; }' -shared -o second/libtwice++.so
    build 'int unused;' -shared -o second/libuser.so -Lfirst -ltwice++ "-Wl,--enable-new-dtags,-rpath,$PWD/first"
    build 'int version(void); int main(void) { return version() != 2; }' -o program -Lsecond -ltwice++ -luser \
      "-Wl,--disable-new-dtags,-rpath,$PWD/second"
    ./program
    "$2" -P install.cmake
    cmp second/libtwice++.so installed/libtwice++.so)";
  support::Process process({"sh", "-ec", script, "sh", dir.path(), ETUDE_CMAKE});
  const int status = process.wait();
  INFO(process.output());
  CHECK(status == 0);
}

}  // namespace
}  // namespace testing
