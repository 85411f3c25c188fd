// The front end and the tokenizer that an exported model's description names. It needs utf8proc.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "etude/speech/description.hpp"
#include "etude/speech/file_finder.hpp"
#include "etude/speech/frontend.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// The file that an export has packed for a key of `frontend_conf` or `tokenizer_conf`, if it has packed one.
inline std::optional<ModelFile> packed_file(const ExportedModule& module, const Section& conf, const std::string& key);

/// Turns audio and text into a model's inputs. A SentencePiece model needs that library, and
/// `ETUDE_WITH_SENTENCEPIECE`.
class Processor {
 public:
  /// From the module's description and its packed files; it opens no other file. Throws InputError for a module
  /// without a description, and for a front end or a tokenizer that cannot be built or does not fit the model.
  explicit Processor(const ExportedModule& module);

  /// From the keys `frontend`, `frontend_conf`, `tokenizer` and `tokenizer_conf` of a config, in the description's
  /// place. It throws as the other constructor does.
  Processor(const ExportedModule& module, Section& config, const FileFinder& find);

  /// From audio to the input `speech`.
  const std::shared_ptr<const Frontend>& frontend() const { return frontend_; }
  /// Between text and the model's tokens.
  const std::shared_ptr<const Tokenizer>& tokenizer() const { return tokenizer_; }

 private:
  void build(const ExportedModule& module, Section& config, const FileFinder& find);

  std::shared_ptr<const Frontend> frontend_;
  std::shared_ptr<const Tokenizer> tokenizer_;
};

}  // namespace etude

#include "etude/speech/detail/processor_impl.hpp"
