// Tells a front end or a tokenizer where the files are that its settings name.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "etude/config/section.hpp"
#include "etude/speech/model_file.hpp"

namespace etude {

/// Gives the file for a key of `frontend_conf` or `tokenizer_conf`, if there is one. It is also told the name that such
/// a file has in a model's folder.
using FileFinder =
    std::function<std::optional<ModelFile>(Section& conf, const std::string& key, const std::string& name)>;

}  // namespace etude
