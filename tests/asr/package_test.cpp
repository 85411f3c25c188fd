// The installed etude-asr.
#include "etude/formats/text_file.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

TEST_CASE("an installed etude-asr trains after a move, and loads nothing but its own libraries and the C library") {
  const TempDir dir;
  const fs::path build = fs::path(ETUDE_PROGRAM_DIR).parent_path();
  output_of({ETUDE_CMAKE, "--install", build, "--component", "programs", "--prefix", dir / "installed"});
  fs::rename(dir / "installed", dir / "moved");

  std::vector<std::string> command = tone_training(dir, {"++train_conf.max_epoch=1"});
  command.front() = dir / "moved/bin/etude-asr";
  command.insert(command.begin(), {"env", "-i", "LD_DEBUG=libs", "LD_DEBUG_OUTPUT=" + (dir / "loader").string()});
  output_of(command);
  CHECK(fs::exists(dir / "exp/model.pt"));

  std::vector<fs::path> loaded;
  for (const fs::directory_entry& file : fs::directory_iterator(dir.path())) {
    if (file.path().stem() != "loader") {
      continue;
    }
    for (const std::string& line : etude::read_lines(file.path())) {
      if (const std::size_t at = line.find("calling init: "); at != std::string::npos) {
        loaded.push_back(fs::canonical(line.substr(line.find('/', at))));
      }
    }
  }
  CHECK(std::ranges::any_of(loaded, [](const fs::path& each) { return each.stem().string().starts_with("libtorch"); }));
  for (const fs::path& library : loaded) {
    if (library.parent_path() != fs::canonical(dir / "moved/lib/etude")) {
      CHECK_THAT(library.filename().string(),
                 Catch::Matchers::Matches("(ld|lib(c|m|dl|rt|pthread|resolv|cuda|nvidia))[.-].*"));
    }
  }
}

}  // namespace
}  // namespace testing
