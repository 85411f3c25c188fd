// Python's files, from fixtures that make_fixtures.py wrote, and etude's own.
#include "etude/formats/detail/dtypes.hpp"
#include "etude/formats/detail/input_file.hpp"
#include "etude/formats/detail/zip.hpp"
#include "support/saving.hpp"

namespace testing {
namespace {

const fs::path kFixtures = ETUDE_SOURCE_DIR "/tests/formats/fixtures";

void check_linear_and_norm(const fs::path& path) {
  const torch::nn::Sequential model(torch::nn::Linear(3, 2), torch::nn::BatchNorm1d(2));
  CHECK(etude::load_pretrained(model, {.path = path, .strict = true}).loaded.size() == 7);
  for (const auto& [name, tensor] : snapshot(model)) {
    CHECK(tensor.flatten().equal(torch::arange(1, tensor.numel() + 1, tensor.dtype())));
  }
}

TEST_CASE("a state dict from Python loads, bare or nested, and nothing in the file is run") {
  const std::string name = GENERATE("bare.pt", "nested.pt", "protocol5.pt", "before_zip.pt", "bare.safetensors");
  CAPTURE(name);
  check_linear_and_norm(kFixtures / name);
  CHECK(!fs::exists("a pickle ran"));
}

TEST_CASE("every common dtype is read, written and read again") {
  const TempDir dir;
  const etude::NamedTensors tensors = weights_in(kFixtures / GENERATE("dtypes.pt", "dtypes.safetensors"));
  etude::save_pt(dir / "pt", tensors);
  etude::save_safetensors(dir / "safetensors", tensors);
  for (const etude::NamedTensors& read : {tensors, weights_in(dir / "pt"), weights_in(dir / "safetensors")}) {
    CHECK(read.size() == 13);
    for (const auto& [name, tensor] : read) {
      CHECK(etude::detail::dtype_names(&etude::detail::DtypeNames::python, name, tensor).python == name);
      const Tensor expected = torch::arange(6).view({2, 3}).clamp_max(name == "bool" ? 1 : 5);
      CHECK(tensor.to(torch::kComplexDouble).equal(expected.to(torch::kComplexDouble)));
    }
  }
}

TEST_CASE("views of one storage are read as Python had them") {
  const etude::WeightsFile file(kFixtures / "views.pt");
  const Tensor whole = torch::arange(24.0).view({4, 6});
  CHECK(file.read("views.whole").equal(whole));
  CHECK(file.read("views.turned").equal(whole.t()));
  CHECK(file.read("views.inner").equal(torch::tensor({8.0, 10.0, 14.0, 16.0}).view({2, 2})));
  CHECK(file.read("views.spread").equal(torch::full({2, 2}, 23.0)));
  CHECK(file.read("empty").sizes() == std::vector<std::int64_t>{0, 6});
  CHECK_THAT(refusal_of([&] { file.read("views.iner"); }), ContainsSubstring("did you mean 'views.inner'?"));
}

TEST_CASE("records that lie beyond 4 GB are read") {
  using etude::detail::little_endian;
  const TempDir dir;
  const etude::detail::InputFile small(kFixtures / "bare.pt");
  std::ofstream big(dir / "big.pt", std::ios::binary);
  big << "PK\3\4";
  big.seekp(std::int64_t{5} << 30U);  // a hole, which takes no room
  std::string directory;
  for (const std::string name : {"data.pkl", "data/0", "data/1", "data/2", "data/3", "data/4", "data/5", "data/6"}) {
    const etude::detail::Region data = etude::detail::ZipDirectory(small).find(name).value();
    directory += "PK\1\2" + std::string(16, '\0') + std::string(8, '\xff') +
                 little_endian<std::uint16_t>(name.size() + 2) + little_endian<std::uint16_t>(28) +
                 std::string(10, '\0') + std::string(4, '\xff') + "a/" + name + little_endian<std::uint32_t>(0x180001) +
                 little_endian(data.bytes) + little_endian(data.bytes) + little_endian<std::uint64_t>(big.tellp());
    big << "PK\3\4" << std::string(26, '\0') << small.read(data.offset, data.bytes, name);
  }
  const std::uint64_t start = big.tellp();
  big << directory << "PK\6\6" << std::string(36, '\0') << little_endian(directory.size()) << little_endian(start)
      << "PK\6\7" << std::string(4, '\0') << little_endian(start + directory.size()) << std::string(4, '\0') << "PK\5\6"
      << std::string(18, '\xff') << std::flush;
  check_linear_and_norm(dir / "big.pt");
}

TEST_CASE("a file that cannot be read is refused with the reason") {
  const TempDir dir;
  const auto refusal = [](const fs::path& path) { return refusal_of([&] { weights_in(path); }); };
  const auto safetensors = [&](const std::string& header) {
    return refusal(dir.write("s", etude::detail::little_endian(header.size()) + header + "1234"));
  };
  CHECK_THAT(refusal(kFixtures / "sparse.pt"), ContainsSubstring("the tensor 'sparse'"));
  CHECK_THAT(refusal(kFixtures / "whole_model.pt"), ContainsSubstring("save its state_dict()"));
  CHECK_THAT(refusal(dir.write("lfs", "version https://git-lfs.example/spec/v1\n")), ContainsSubstring("git lfs pull"));
  CHECK_THAT(refusal(dir.write("empty", "")), ContainsSubstring("neither"));
  CHECK(safetensors(R"({"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})") == "(no error)");
  CHECK_THAT(safetensors(R"({"a": {"dtype": "F32", "shape": [100000000000], "data_offsets": [0, 400000000000]}})"),
             ContainsSubstring("the data of 'a' is damaged or cut short"));
  CHECK_THAT(safetensors(R"({"a": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})"),
             ContainsSubstring("the entry for 'a'"));
  CHECK_THAT(safetensors(R"({"a": {"dtype": "F4", "shape": [8], "data_offsets": [0, 4]}})"), ContainsSubstring("F4"));
}

TEST_CASE("a file with random damage is read or refused, and nothing else") {
  const std::string name = GENERATE("nested.pt", "before_zip.pt", "views.pt", "dtypes.safetensors");
  const std::string good = read_file(kFixtures / name);
  const TempDir dir;
  etude::Rng rng(good.size());
  int refused = 0;
  for (int trial = 0; trial < 100; ++trial) {
    std::string bytes = good;
    bytes[rng.integer(0, std::ssize(bytes) - 1)] = static_cast<char>(rng.bits());
    bytes.resize(trial % 10 == 0 ? rng.integer(0, std::ssize(bytes) - 1) : std::ssize(bytes));
    refused += refusal_of([&] { weights_in(dir.write("file", bytes)); }) == "(no error)" ? 0 : 1;
  }
  CHECK(refused >= 10);
}

TEST_CASE("the checksum is XXH64, however the bytes are handed over") {
  CHECK(etude::detail::Checksum().text() == "ef46db3751d8e999");
  std::string bytes(1007, '\0');
  std::iota(bytes.begin(), bytes.end(), '\0');
  for (const std::size_t step : {1, 31, 33, 2000}) {
    etude::detail::Checksum checksum;
    for (std::size_t at = 0; at < bytes.size(); at += step) {
      checksum.add(bytes.substr(at, step));
    }
    CHECK(checksum.text() == "12eeb40f221e6314");  // from the xxhash library
  }
}

}  // namespace
}  // namespace testing
