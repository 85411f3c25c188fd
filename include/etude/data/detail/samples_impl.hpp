// The definitions for etude/data/samples.hpp.
#pragma once

#include <torch/types.h>

#include <memory>

#include "etude/core/detail/bytes.hpp"
#include "etude/core/version.hpp"
#include "etude/data/detail/forms/manifest_builder.hpp"
#include "etude/data/samples.hpp"
#include "etude/formats/detail/audio_containers.hpp"

namespace etude {

namespace detail {

/// What is wrong with a sample's recording, with the fix; empty if nothing is.
inline std::string fault_in_pcm(const SpeechSample& sample) {
  constexpr std::int64_t kMostChannels = 1024;  // libsndfile's limit
  const at::Tensor& pcm = sample.pcm;
  if (!pcm.defined() || pcm.layout() != at::kStrided) {
    return "its pcm is no dense tensor: give the recording's samples";
  }
  const bool has_channels = pcm.dim() == 2 && pcm.size(0) >= 1 && pcm.size(0) <= kMostChannels &&
                            pcm.size(0) <= std::max<std::int64_t>(pcm.size(1), 1);
  if (pcm.dim() != 1 && !has_channels) {
    return concat("its pcm has the shape ", pcm.sizes(), ": make that [samples] or [channels, samples]");
  }
  if (!pcm.is_floating_point() && pcm.scalar_type() != at::kShort && pcm.scalar_type() != at::kInt) {
    return concat("its pcm has the dtype ", pcm.scalar_type(), ": give floats, int16 or int32");
  }
  if (is_unknown_size(1 + (pcm.numel() * sizeof(float)))) {
    return concat("it has ", pcm.numel(), " samples, which are too many for one utterance: split it");
  }
  constexpr double kFarBeyondFullScale = 32;
  if (pcm.is_floating_point() &&
      pcm.detach().to(at::kFloat).abs().nan_to_num_(0, 0).gt(kFarBeyondFullScale).any().item<bool>()) {
    return "its floats are far outside [-1, 1]: if they are on int16's scale, as Kaldi's are, divide them by 32768";
  }
  return sample.sample_rate > 0 ? "" : concat("its sample_rate is ", sample.sample_rate, ": give the rate in Hz");
}

/// The recording as a WAV file's bytes, so that the one reader of recordings checks and decodes it.
inline std::string wav_bytes(const SpeechSample& sample) {
  const bool floats = sample.pcm.is_floating_point();
  const at::Tensor pcm = sample.pcm.detach().to(at::kCPU, floats ? at::kFloat : sample.pcm.scalar_type());
  const at::Tensor frames = (pcm.dim() == 1 ? pcm.unsqueeze(1) : pcm.t()).contiguous();
  const auto two = little_endian<std::uint16_t>;
  const auto four = little_endian<std::uint32_t>;
  const std::int64_t frame_bytes = frames.size(1) * frames.element_size();
  const std::string coding = two(floats ? 3 : 1) + two(frames.size(1)) + four(sample.sample_rate) +
                             four(sample.sample_rate * frame_bytes) + two(frame_bytes) + two(8 * frames.element_size());
  const std::string chunks = "WAVEfmt " + four(coding.size()) + coding + "data" + four(frames.nbytes());
  std::string bytes = "RIFF" + four(chunks.size() + frames.nbytes()) + chunks;
  bytes.append(std::string_view(static_cast<const char*>(frames.const_data_ptr()), frames.nbytes()));
  return bytes;
}

/// The fields as an utterance keeps them.
inline std::string text_of_fields(const nlohmann::json& fields, const Utterance& utterance) {
  if (!fields.is_object() && !fields.is_null()) {
    throw InputError(utterance.where() + R"(: its fields are no JSON object: write them as {{"language", "de"}})");
  }
  try {
    return fields.empty() ? "" : fields.dump();
  } catch (const nlohmann::json::type_error&) {
    throw InputError(utterance.where() + ": its fields are not UTF-8: convert them");
  }
}

}  // namespace detail

ETUDE_INLINE Manifest make_manifest(const std::vector<SpeechSample>& samples, const std::string& name) {
  if (samples.empty()) {
    throw InputError(name + ": the list is empty: give at least one recording");
  }
  const ManifestOptions options{.seconds_of = nullptr, .require_files = false};
  detail::ManifestBuilder manifest(options);
  const auto file = std::make_shared<const std::string>(name);
  std::int64_t line = 0;
  for (const SpeechSample& sample : samples) {
    Utterance utterance{.target = sample.target, .file = file, .line = ++line};
    utterance.source = utterance.key = sample.key.empty() ? std::to_string(line) : sample.key;
    if (const std::string fault = detail::fault_in_pcm(sample); !fault.empty()) {
      throw InputError(utterance.where() + ": " + fault);
    }
    if (!detail::is_utf8_text(sample.target) || !detail::is_utf8_text(sample.key)) {
      throw InputError(utterance.where() + ": its transcript or its key is not UTF-8: convert it");
    }
    utterance.extra_text = detail::text_of_fields(sample.fields, utterance);
    utterance.source_len = detail::frames_in(static_cast<double>(sample.pcm.size(-1)) / sample.sample_rate);
    utterance.recording = std::make_shared<const std::string>(detail::wav_bytes(sample));
    manifest.add(std::move(utterance));
  }
  return manifest.finish();
}

}  // namespace etude
