// What `etude-export` has recorded of the way to decode with a model.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "etude/config/section.hpp"
#include "etude/exported/exported_module.hpp"
#include "etude/speech/decoding_options.hpp"
#include "etude/speech/description.hpp"
#include "etude/speech/search_options.hpp"

namespace etude::detail {

inline Section metadata_of(const ExportedModule& module) {
  const nlohmann::json& metadata = module->metadata();
  return Section({metadata.is_object() ? metadata : nlohmann::json::object(), {{"", module->file_name()}}});
}

struct DecodingRecord {
  explicit DecodingRecord(const ExportedModule& module) {
    Section metadata = metadata_of(module);
    Section description = description_of(module);
    description.read("prefix_ids", prefix_ids);
    if (metadata.has("decoding")) {
      read_decoder(metadata.section("decoding"),
                   description.get("vocab_size", std::numeric_limits<std::int64_t>::max()));
    }
    ctc_ignores_padding = description.get("ignores_padding", false);
    ctc_blank_id = description.get("blank_id", search.blank_id);
    ctc_min_batch =
        std::max(metadata.get<std::int64_t>("min_batch", 2), metadata.get<std::int64_t>("min_eval_batch", 2));
    frames = module->input_range(/*input=*/0, /*dim=*/1, {"model", "eval", "ctc", "encode"});
    // torch.export assumes that the encoder gives more than one step.
    Section alignment = description.section("alignment");
    const auto stride = alignment.get<std::int32_t>("stride", 1);
    const std::int64_t first = alignment.get<std::int32_t>("first_frames", 1);
    frames.low = std::max<std::int64_t>({frames.low, 1, stride > 1 ? first + stride : 1});
  }

  /// The most tokens after a prompt, for an encoder's output of so many steps.
  std::int64_t max_tokens(std::int64_t steps, std::int64_t prompt_size) const {
    const double by_ratio = max_length_ratio < 0 ? -max_length_ratio : max_length_ratio * static_cast<double>(steps);
    std::int64_t most = max_length_ratio == 0 ? steps : static_cast<std::int64_t>(by_ratio);
    if (max_length) {
      most = search.style == BeamStyle::espnet ? std::min(most, *max_length - prompt_size) : *max_length - prompt_size;
    }
    return std::max<std::int64_t>(most, 1);
  }

  DecoderKind kind = DecoderKind::ctc;
  SizeRange frames;
  /// Whether `encode` gives an utterance of a padded batch what the utterance gets alone.
  bool ignores_padding = false;
  /// How many of `encode`'s last outputs are the memory, and then the state.
  std::int64_t memory = 0;
  std::int64_t state = 0;
  /// Whether `encode` gives the CTC head's log-probabilities too.
  bool encodes_ctc = false;
  TokenIds start_ids;
  TokenIds prefix_ids;
  TokenIds drop_ids;
  std::optional<std::int64_t> max_length;
  double max_length_ratio = 0;
  /// The toolkit's settings, but for the size of the beam.
  SearchOptions search;
  /// These three are about the graph `ctc`.
  bool ctc_ignores_padding = false;
  std::int64_t ctc_blank_id = 0;
  std::int64_t ctc_min_batch = 1;

 private:
  void read_decoder(Section decoding, std::int64_t vocab_size) {
    decoding.require<std::string>("kind");
    decoding.choose("kind", kind,
                    {{"parallel", DecoderKind::parallel}, {"autoregressive", DecoderKind::autoregressive}});
    decoding.read("ignores_padding", ignores_padding);
    decoding.read_within("memory", memory, 0, 1 << 16);
    decoding.read_within("state", state, 0, 1 << 16);
    decoding.read("drop_ids", drop_ids);
    if (kind == DecoderKind::parallel) {
      return;
    }
    start_ids = decoding.require<TokenIds>("start_ids");
    search.end_id = decoding.require<std::int64_t>("end_id");
    for (const auto& [key, ids] : {std::pair{"start_ids", start_ids}, {"end_id", {search.end_id}}}) {
      if (ids.empty() || std::ranges::min(ids) < 0 || std::ranges::max(ids) >= vocab_size) {
        decoding.fail(key, "must be among the model's tokens: export the model again");
      }
    }
    decoding.read("suppress_ids", search.suppress_ids);
    decoding.read("begin_suppress_ids", search.begin_suppress_ids);
    if (decoding.has("max_length")) {
      decoding.read_within("max_length", max_length.emplace(), 1, 1 << 24);
    }
    decoding.read("ctc", encodes_ctc);
    decoding.read("blank_id", search.blank_id);
    Section settings = decoding.section("search");
    settings.choose("style", search.style, {{"transformers", BeamStyle::transformers}, {"espnet", BeamStyle::espnet}});
    settings.read("length_penalty", search.length_penalty);
    settings.read_within("ctc_weight", search.ctc_weight, 0.0, encodes_ctc ? 1.0 : 0.0);
    settings.read("penalty", search.token_bonus);
    settings.read_within("max_length_ratio", max_length_ratio, -1e6, 1e3);
    search.detect_end = max_length_ratio == 0;
  }
};

}  // namespace etude::detail
