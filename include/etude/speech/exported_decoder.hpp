// From features to tokens, with the graphs that `etude-export` writes for each family of models.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/data/padding.hpp"
#include "etude/exported/exported_module.hpp"
#include "etude/speech/decoding_options.hpp"
#include "etude/speech/detail/decoding_record.hpp"

namespace etude {

/// Whether the file has a decoder's graphs or a CTC head's. An export from before those graphs may have neither.
inline bool can_decode(const ExportedModule& module) { return module->has_graph("decode") || module->has_graph("ctc"); }

/// What ExportedDecoder needs of one utterance.
struct DecoderInput {
  /// [frames, values], on any device.
  at::Tensor features{};
  /// The tokens before the transcript, as in training, such as Whisper's language and task. All prefixes of one call
  /// have the same length. Only an attention decoder reads them.
  TokenIds prefix{};
  /// If there are any, the decoder's likeliest of these tokens replaces the prefix's first: that detects a language.
  TokenIds first_choices{};
};

/// Decodes with the module's present weights, on their device, whatever the module's mode. An utterance's tokens do
/// not depend on the other utterances. The memory that a call takes does not grow with their number.
class ExportedDecoder {
 public:
  /// Throws InputError unless `can_decode(module)`, and for an option that the model has no use for.
  explicit ExportedDecoder(ExportedModule module, const DecodingOptions& options = {});

  /// What this object decodes with.
  DecoderKind kind() const { return record_.kind; }
  /// The frames that the model takes. A shorter utterance gets no tokens, and a longer one is an InputError.
  SizeRange frames() const { return record_.frames; }
  /// The prefix that the model was exported with.
  const TokenIds& prefix() const { return record_.prefix_ids; }

  /// Each utterance's tokens, without blanks and without the tokens around a transcript. Neighbours share a batch, so
  /// sort the utterances by length.
  std::vector<TokenIds> operator()(const std::vector<DecoderInput>& inputs) const;

 private:
  using Inputs = std::vector<const DecoderInput*>;
  using Tensors = std::vector<at::Tensor>;

  Tensors encode(const Inputs& inputs) const;
  std::vector<TokenIds> decode(const Inputs& inputs, std::vector<Tensors> encoded) const;
  std::vector<TokenIds> decode_at_once(Tensors encoded) const;
  std::vector<TokenIds> decode_in_steps(const Inputs& inputs, const Tensors& encoded) const;

  ExportedModule module_;
  detail::DecodingRecord record_;
};

}  // namespace etude

#include "etude/speech/detail/exported_decoder_impl.hpp"
