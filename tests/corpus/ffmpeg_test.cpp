// M4A, AAC and WebM audio, against the program of the same FFmpeg.
#include "etude/speech/ffmpeg.hpp"

#include "support/corpora.hpp"

namespace testing {
namespace {

/// Lets the process read through FFmpeg for one test.
struct WithFfmpeg {
  WithFfmpeg() { etude::use_ffmpeg(); }
  WithFfmpeg(const WithFfmpeg&) = delete;
  WithFfmpeg& operator=(const WithFfmpeg&) = delete;
  ~WithFfmpeg() { etude::detail::open_media = nullptr; }
};

/// Runs the program in a folder that has `in.wav`, with 3.0123 s of a rising tone at 48 kHz.
void run_ffmpeg(const TempDir& dir, const std::string& arguments) {
  std::vector<float> samples(144590);
  for (std::size_t i = 0; i < samples.size(); ++i) {
    const auto time = static_cast<double>(i) / 48000;
    samples[i] = static_cast<float>(0.5 * std::sin((1500 + (400 * time)) * time));
  }
  write_audio(dir / "in.wav", samples, 48000);
  std::vector<std::string> command{"env", "-C", dir.path(), ETUDE_FFMPEG, "-v", "error"};
  std::ranges::move(etude::detail::split(arguments, ' '), std::back_inserter(command));
  output_of(command);
}

double largest_gap(const std::vector<float>& a, const std::vector<float>& b) {
  REQUIRE(a.size() == b.size());
  return (torch::tensor(a) - torch::tensor(b)).abs().max().item<double>();
}

TEST_CASE("M4A, AAC and WebM give the samples that ffmpeg gives, whole and in part") {
  const WithFfmpeg ffmpeg;
  const TempDir dir;
  run_ffmpeg(dir,
             "-i in.wav a.m4a -ac 2 -ar 44100 stereo.m4a -movflags frag_keyframe+empty_moov fragments.m4a a.aac "
             "-write_id3v2 1 -metadata title=A tagged.aac -c:a alac lossless.m4a -c:a libopus a.webm "
             "-c:a libopus -b:a 8k -application voip -frame_duration 60 -live 1 live.webm -c:a libvorbis vorbis.webm");
  run_ffmpeg(dir, "-ss 0.51 -i a.m4a -f lavfi -i color=s=16x16:d=4 -map 1 -map 0 -c:a copy -c:v mpeg4 edited.mp4");
  const std::vector<std::string> names{"a.m4a",        "stereo.m4a", "fragments.m4a", "a.aac",       "tagged.aac",
                                       "lossless.m4a", "a.webm",     "live.webm",     "vorbis.webm", "edited.mp4"};
  std::string inputs;
  std::string outputs;
  for (std::size_t i = 0; i < names.size(); ++i) {
    inputs += c10::str("-i ", names[i], " ");
    outputs += c10::str(" -map ", i, ":a -c:a pcm_f32le ", names[i], ".wav");
  }
  run_ffmpeg(dir, inputs + outputs.substr(1));
  for (const std::string& name : names) {
    CAPTURE(name);
    etude::Utterance coded{.source = dir / name};
    etude::Utterance truth{.source = dir / (name + ".wav")};
    CHECK(largest_gap(etude::read_audio(coded, 48000), etude::read_audio(truth, 48000)) < 1e-6);
    CHECK(etude::count_samples(coded, 48000) == etude::count_samples(truth, 48000));
    coded.start = truth.start = 2.003;
    coded.duration = truth.duration = 0.3;
    // A shift by one sample would give 0.03.
    CHECK(largest_gap(etude::read_audio(coded, 48000), etude::read_audio(truth, 48000)) < 0.005);
  }
  CHECK(etude::count_samples({.source = dir / "a.webm"}, 48000) == 144590);
}

TEST_CASE("shards may hold M4A and WebM, and a video beside a recording is not read") {
  const TempDir dir;
  run_ffmpeg(dir, "-i in.wav -t 0.5 a.m4a -t 0.5 -c:a libopus b.webm");
  const fs::path shard = write_tar(dir / "a.tar", {{"a.m4a", read_file(dir / "a.m4a")},
                                                   {"a.txt", "A"},
                                                   {"b.audio.webm", read_file(dir / "b.webm")},
                                                   {"b.txt", "B"},
                                                   {"c.mp4", "a video"},
                                                   {"c.txt", "C"},
                                                   {"c.wav", wav_bytes(7)}});
  const etude::Corpus without(shard, all_readers());
  CHECK(keys_in(without) == std::vector<std::string>{"c"});
  CHECK_THAT(faults_of(without), ContainsSubstring("use_ffmpeg"));

  const WithFfmpeg ffmpeg;
  const etude::Corpus corpus(shard, all_readers());
  REQUIRE(keys_in(corpus) == std::vector<std::string>{"a", "b", "c"});
  CHECK((etude::read_audio(corpus[0], 16000) == etude::read_audio(dir / "a.m4a", 16000)));
  CHECK((etude::read_audio(corpus[1], 16000) == etude::read_audio(dir / "b.webm", 16000)));
  CHECK(corpus[1].source_len == 50);
  CHECK(corpus[2].source_len == 7);
  etude::CorpusOptions stored = all_readers();
  stored.reader_version = 1;
  CHECK(keys_in(etude::Corpus(shard, stored)) == std::vector<std::string>{"c"});
  const fs::path list = dir.write("metadata.csv", "file_name,text\nb.webm,B\n");
  CHECK_THAT(output_of({(ETUDE_PROGRAM_DIR "/etude-asr"), "index", list}), ContainsSubstring("1 utterances"));
}

TEST_CASE("a recording that FFmpeg would read only in part, or from other files, is refused") {
  const WithFfmpeg ffmpeg;
  const TempDir dir;
  run_ffmpeg(dir,
             "-i in.wav -f lavfi -i color=s=16x16:d=1 -map 0 a.m4a -map 0 -movflags faststart fast.m4a -map 0 a.aac "
             "-map 0 -ar 16000 slow.aac -map 0 -c:a libopus a.webm -map 1 -c:v mpeg4 video.mp4");
  const auto refusal = [&](const std::string& name, const std::string& bytes) {
    return refusal_of([&] { etude::read_audio(dir.write(name, bytes), 16000); });
  };
  for (const char* name : {"a.m4a", "fast.m4a", "a.aac", "a.webm"}) {
    CAPTURE(name);
    const std::string bytes = read_file(dir / name);
    CHECK_THAT(refusal("cut", bytes.substr(0, bytes.size() * 2 / 3)), ContainsSubstring("again"));
  }
  CHECK_THAT(refusal("joined", read_file(dir / "a.m4a") + read_file(dir / "fast.m4a")), ContainsSubstring("in a row"));
  CHECK_THAT(refusal("joined", read_file(dir / "a.aac") + read_file(dir / "slow.aac")), ContainsSubstring("its rate"));
  CHECK_THAT(refusal("silent", read_file(dir / "video.mp4")), ContainsSubstring("no sound track"));
  // The program follows this list, whatever it is called.
  const std::string list = "ffconcat version 1.0\nfile a.m4a\n";
  CHECK_THAT(refusal("list.m4a", list), ContainsSubstring("Replace it"));
  run_ffmpeg(dir, "-i list.m4a followed.wav");
}

}  // namespace
}  // namespace testing
