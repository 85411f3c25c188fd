// Tells by their first bytes the formats that users have and that etude does not read, so that a refusal names the
// cause.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "etude/core/error.hpp"

namespace etude::detail {

inline constexpr const char* kConvertToFlac = "convert it with `ffmpeg -i IN OUT.flac`";

/// The name of a container of sound that etude does not read; empty for any other file.
inline std::string_view foreign_audio_format(std::string_view start) {
  if (start.starts_with("\x30\x26\xb2\x75")) {
    return "WMA";
  }
  return start.starts_with("#!AMR") ? "AMR" : "";
}

/// Throws for a file that was named as text, and that no change of its encoding would mend.
inline void refuse_binary_format(const std::string& path, std::string_view start) {
  using namespace std::string_view_literals;
  constexpr const char* table = "save it as Parquet, with `datasets.Dataset.from_file(IN).to_parquet('NEW.parquet')`";
  constexpr const char* audio = "name a manifest that lists it with its transcript";
  struct Format {
    std::string_view magic;
    const char* name;
    const char* fix;
  };
  static constexpr std::array formats{
      Format{"PAR1\x15", "a Parquet table", "give its name the ending .parquet"},
      Format{"ARROW1\0"sv, "an Arrow table", "save it as Parquet"},
      Format{"\xff\xff\xff\xff", "an Arrow table", table},
      Format{"PK\3\4", "a zip archive, such as a spreadsheet or a model", "unpack it, or save it as text"},
      Format{"\x89HDF", "an HDF5 file", "name the cuts that point into it"},
      Format{"fLaC\0"sv, "a recording", audio},
      Format{"OggS\0"sv, "a recording", audio}};
  for (const Format& format : formats) {
    if (start.starts_with(format.magic)) {
      throw InputError(concat(path, " is ", format.name, ", not text: ", format.fix));
    }
  }
  if (start.starts_with("RIFF") && start.find("WAVE") == 8) {
    throw InputError(concat(path, " is a recording, not text: ", audio));
  }
}

}  // namespace etude::detail
