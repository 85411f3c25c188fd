// How an exported model decodes.
#pragma once

#include <cstdint>
#include <optional>

namespace etude {

/// What an exported model decodes with.
enum class DecoderKind : std::uint8_t {
  ctc,             ///< only a CTC head, as SenseVoice and wav2vec2
  parallel,        ///< a decoder that gives all tokens at once, as Paraformer
  autoregressive,  ///< an attention decoder, as Whisper and FunASR's Conformer
};

/// The options of ExportedDecoder. An option that the model has no use for is refused.
struct DecodingOptions {
  /// For an attention decoder: the hypotheses that its toolkit's beam keeps. By default the search is greedy.
  std::optional<std::int64_t> beam_size{};
  /// For a beam over an attention decoder beside a CTC head: the head's share of the score; by default, the toolkit's.
  std::optional<double> ctc_weight{};
  /// Decode with the CTC head alone, also if the model has a decoder.
  bool ctc_only = false;
  /// An utterance of fewer frames gets no tokens. The model's own record may raise this number.
  std::int64_t min_frames = 1;
};

}  // namespace etude
