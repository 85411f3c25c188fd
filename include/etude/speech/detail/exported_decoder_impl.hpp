// The definitions for etude/speech/exported_decoder.hpp.
#pragma once

#include <algorithm>
#include <iterator>
#include <utility>

#include "etude/speech/detail/exported_steps.hpp"
#include "etude/speech/exported_decoder.hpp"

namespace etude {

namespace detail {

/// How much goes through a model at once.
struct DecodingBudget {
  /// A CPU's encoder is fastest while its activations fit the caches. A step of a decoder reads all its weights, so it
  /// pays to search over about as many bytes of keys and values.
  DecodingBudget(const ExportedModule& module, std::int64_t beam_size) {
    std::size_t weights = 0;
    bool on_cpu = true;
    for (const at::Tensor& parameter : module->parameters()) {
      weights += parameter.nbytes();
      on_cpu = on_cpu && parameter.is_cpu();
    }
    frames = on_cpu ? 2048 : 49152;
    bytes = std::max(weights, std::size_t{on_cpu ? 192U : 1024U} << 20U);
    utterances = std::max<std::int64_t>(1, (on_cpu ? 64 : 256) / beam_size);
  }

  /// The padded frames of one call of the encoder.
  std::int64_t frames;
  /// The encoder's outputs for one search, and their utterances.
  std::size_t bytes;
  std::int64_t utterances;
};

inline void apply(const DecodingOptions& options, DecodingRecord& record) {
  if (options.beam_size && record.kind != DecoderKind::autoregressive) {
    throw InputError(concat("a beam is for an attention decoder, and this model decodes with ",
                            record.kind == DecoderKind::ctc ? "a CTC head" : "a parallel decoder",
                            ": decode without a beam size"));
  }
  if (options.ctc_weight && (record.kind != DecoderKind::autoregressive || !record.encodes_ctc)) {
    throw InputError(
        "a CTC weight is for an attention decoder beside a CTC head: decode this model without the weight");
  }
  if (options.ctc_weight && options.beam_size.value_or(1) < 2) {
    throw InputError("a CTC weight changes nothing in a greedy search: give a beam size of 2 or more too");
  }
  record.search.beam_size = options.beam_size.value_or(1);
  record.search.ctc_weight = options.ctc_weight.value_or(record.search.ctc_weight);
  record.frames.low = std::max(record.frames.low, options.min_frames);
  check(record.search);
}

}  // namespace detail

inline ExportedDecoder::ExportedDecoder(ExportedModule module, const DecodingOptions& options)
    : module_(std::move(module)), record_(module_) {
  if (options.ctc_only || record_.kind == DecoderKind::ctc) {
    if (!module_->has_graph("ctc")) {
      throw InputError(options.ctc_only
                           ? "this model has no CTC head to decode with"
                           : "this model's file has no graph to decode with: export the model again with etude-export");
    }
    record_.kind = DecoderKind::ctc;
    record_.ignores_padding = record_.ctc_ignores_padding;
    record_.drop_ids.clear();
  }
  detail::apply(options, record_);
}

inline std::vector<TokenIds> ExportedDecoder::operator()(const std::vector<DecoderInput>& inputs) const {
  const at::NoGradGuard no_grad;
  const detail::DecodingBudget budget(module_, record_.search.beam_size);
  Inputs taken;
  for (const DecoderInput& input : inputs) {
    if (input.features.size(0) >= record_.frames.low) {
      taken.push_back(&input);
    }
  }
  const auto fits = [&](const Inputs& group, const DecoderInput* next) {
    std::int64_t frames = next->features.size(0);
    std::ranges::for_each(group, [&](const DecoderInput* own) { frames = std::max(frames, own->features.size(0)); });
    return record_.ignores_padding && frames * (std::ssize(group) + 1) <= budget.frames;
  };
  std::vector<TokenIds> found(inputs.size());
  for (auto next = taken.begin(); next != taken.end();) {
    Inputs batch;
    std::vector<Tensors> encoded;
    for (std::size_t bytes = 0; next != taken.end() && bytes < budget.bytes && std::ssize(batch) < budget.utterances;) {
      Inputs group{*next++};
      while (next != taken.end() && std::ssize(batch) + std::ssize(group) < budget.utterances && fits(group, *next)) {
        group.push_back(*next++);
      }
      for (const at::Tensor& output : encoded.emplace_back(encode(group))) {
        bytes += output.nbytes();
      }
      batch.insert(batch.end(), group.begin(), group.end());
    }
    std::vector<TokenIds> tokens = decode(batch, std::move(encoded));
    for (std::size_t i = 0; i < batch.size(); ++i) {
      std::erase_if(tokens.at(i), [&](std::int64_t id) { return std::ranges::count(record_.drop_ids, id) > 0; });
      found[batch[i] - inputs.data()] = std::move(tokens[i]);
    }
  }
  return found;
}

/// A graph that has not been checked on one utterance gets that utterance twice.
inline ExportedDecoder::Tensors ExportedDecoder::encode(const Inputs& inputs) const {
  Tensors features;
  std::vector<std::int64_t> lengths;
  const bool twice = record_.kind == DecoderKind::ctc && inputs.size() == 1 && record_.ctc_min_batch > 1;
  for (const DecoderInput* input : twice ? Inputs{inputs[0], inputs[0]} : inputs) {
    features.push_back(input->features.unsqueeze(0));
    lengths.push_back(input->features.size(0));
  }
  Tensors outputs = module_.ptr()->run(record_.kind == DecoderKind::ctc ? "ctc" : "encode",
                                       {detail::join_padded(features), torch::tensor(lengths, at::kLong)});
  for (at::Tensor& output : outputs) {
    output = twice ? output.narrow(0, 0, 1) : output;
  }
  return outputs;
}

inline std::vector<TokenIds> ExportedDecoder::decode(const Inputs& inputs, std::vector<Tensors> encoded) const {
  if (record_.kind == DecoderKind::ctc) {
    std::vector<TokenIds> found;
    for (const Tensors& outputs : encoded) {
      for (const TokenIds& path : best_paths(outputs.at(0), outputs.at(1))) {
        found.push_back(merge_ctc_path(path, record_.ctc_blank_id));
      }
    }
    return found;
  }
  const std::int64_t heads = record_.kind == DecoderKind::parallel || record_.encodes_ctc ? 2 : 1;
  Tensors joined(heads + record_.memory + record_.state);
  if (encoded.front().size() != joined.size()) {
    throw InputError(
        "the exported model is damaged, since its encoder's outputs are not those of its record: export "
        "the model again");
  }
  for (std::size_t place = 0; place < joined.size(); ++place) {
    Tensors parts;
    parts.reserve(encoded.size());
    for (Tensors& outputs : encoded) {
      parts.push_back(std::move(outputs[place]));
    }
    joined[place] = detail::join_padded(parts);
  }
  return record_.kind == DecoderKind::parallel ? decode_at_once(std::move(joined)) : decode_in_steps(inputs, joined);
}

/// `encoded` has the counts of tokens, the decoder's queries and the memory.
inline std::vector<TokenIds> ExportedDecoder::decode_at_once(Tensors encoded) const {
  encoded[0] = encoded[0].clamp(0, encoded[1].size(1));  // a diverged predictor counts anything
  const at::Tensor counts = encoded[0].cpu();
  const auto most = counts.max().item<std::int64_t>();
  if (most == 0) {
    return std::vector<TokenIds>(counts.size(0));
  }
  encoded[1] = encoded[1].narrow(1, 0, most).contiguous();
  return best_paths(module_.ptr()->run("decode", encoded).at(0), counts);
}

/// `encoded` has the counts of the encoder's steps, any CTC head's log-probabilities, the memory and the state.
inline std::vector<TokenIds> ExportedDecoder::decode_in_steps(const Inputs& inputs, const Tensors& encoded) const {
  const auto state = encoded.end() - record_.state;
  detail::ExportedSteps decoder(module_, {state - record_.memory, state}, {state, encoded.end()});
  const at::Tensor steps = encoded[0].cpu();
  at::Tensor first_scores;
  std::vector<SearchInput> searches;
  for (std::int64_t i = 0; i < std::ssize(inputs); ++i) {
    TokenIds prompt = record_.start_ids;
    prompt.insert(prompt.end(), inputs[i]->prefix.begin(), inputs[i]->prefix.end());
    if (const TokenIds& choices = inputs[i]->first_choices; !choices.empty()) {
      if (!first_scores.defined()) {
        const at::Tensor starts = torch::tensor(record_.start_ids, at::kLong).repeat({std::ssize(inputs), 1, 1});
        first_scores = detail::ExportedSteps(decoder).step(starts).cpu();
      }
      const at::Tensor scores = first_scores[i][0].index_select(0, torch::tensor(choices, at::kLong));
      prompt.at(record_.start_ids.size()) = choices[scores.argmax().item<std::int64_t>()];
    }
    const auto count = steps[i].item<std::int64_t>();
    searches.push_back({prompt, record_.max_tokens(count, std::ssize(prompt)),
                        record_.encodes_ctc ? encoded[1][i].slice(0, 0, count) : at::Tensor()});
  }
  return search_tokens(decoder, searches, record_.search);
}

}  // namespace etude
