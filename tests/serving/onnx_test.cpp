// Conversions into ONNX files, against the files that the real exporters and quantizers make of the trained weights.
#ifdef ETUDE_WITH_PROTOZERO

#include <protozero/pbf_writer.hpp>

#include "etude/serving/convert.hpp"
#include "support/onnx_fixtures.hpp"
#include "support/testing.hpp"

namespace {
using namespace testing;
namespace served_onnx = etude::detail::onnx;

/// What each node reads, as a runtime sees it: it does not matter whether tensors are shared, or what they are called.
std::map<std::string, std::vector<Tensor>> onnx_operands(const fs::path& path) {
  const etude::detail::InputFile file(path);
  const served_onnx::Model model(file);
  etude::detail::OutputFiles files;
  const served_onnx::Values values(model, files);
  std::map<std::string, std::vector<Tensor>> operands;
  for (const served_onnx::Constant& constant : model.constants()) {
    for (const served_onnx::Reader& reader : constant.readers) {
      if (constant.is_known() && reader.node) {
        operands[etude::detail::concat(reader.node->op, " ", reader.node->name, " ", reader.slot)].push_back(
            values.read(constant));
      }
    }
  }
  return operands;
}

void require_same_operands(const fs::path& converted, const fs::path& fresh, double tolerance = 0) {
  const auto got = onnx_operands(converted);
  const auto expected = onnx_operands(fresh);
  REQUIRE(expected.size() >= 10);
  REQUIRE(etude::detail::names_of(got) == etude::detail::names_of(expected));
  const auto is_same = [&](const Tensor& a, const Tensor& b) {
    return a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
           a.to(torch::kDouble).allclose(b.to(torch::kDouble), tolerance, tolerance / 10);
  };
  for (const auto& [operand, tensors] : expected) {
    CAPTURE(operand);
    CHECK(std::ranges::is_permutation(got.at(operand), tensors, is_same));
  }
}

etude::TunedWeight& onnx_weight(etude::TunedWeights& weights, const std::string& name) {
  return *std::ranges::find(weights, name, &etude::TunedWeight::name);
}

/// Also checks that a refusal leaves no file.
std::string onnx_refusal(const etude::TunedWeights& weights, const fs::path& served) {
  const TempDir out;
  std::string refusal = refusal_of([&] { etude::convert_into(weights, {served}, out.path() / "tuned.onnx"); });
  CHECK(fs::is_empty(out.path()));
  return refusal;
}

std::string with_text_replaced(std::string bytes, const std::string& old, const std::string& text) {
  REQUIRE(bytes.find(old) != std::string::npos);
  for (std::size_t at = bytes.find(old); at != std::string::npos; at = bytes.find(old, at + text.size())) {
    bytes.replace(at, old.size(), text);
  }
  return bytes;
}

std::string protobuf_field(std::uint32_t number, const std::string& payload) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_bytes(number, payload);
  return bytes;
}

std::string onnx_with_graph(const std::string& graph) {
  return "\x08\x08" + protobuf_field(7, graph) + protobuf_field(8, "\x10\x11");
}

}  // namespace

TEST_CASE("an ONNX file gets the values that a fresh export and quantization have") {
  const std::string name =
      GENERATE("plain", "dynamo", "scattered", "half", "uint8", "uint8_channels", "uint8_symmetric", "int8_channels",
               "int8_reduced", "int8_asymmetric", "folded", "folded_dynamo", "folded_int8");
  CAPTURE(name);
  const bool is_folded = name.starts_with("folded");
  const TempDir dir;
  const auto report = etude::convert_into(onnx_weights(is_folded ? "folded" : "plain"), {onnx_fixture(name + ".onnx")},
                                          dir.path() / "tuned.onnx");
  CHECK(report.left_out.empty());
  require_same_operands(dir.path() / "tuned.onnx", onnx_fixture(name + ".fresh.onnx"), is_folded ? 1e-5 : 0);
}

TEST_CASE("an ONNX file keeps every byte but those of the trained tensors") {
  // In a fresh export no weights are equal, so nothing has to be split.
  etude::TunedWeights weights = onnx_weights("plain");
  for (etude::TunedWeight& weight : weights) {
    weight.before = weight.after;
    weight.changed = weight.name == "square.weight";
    weight.after = weight.changed ? weight.after + 1 : weight.after;
  }
  const auto bytes_of = [](const Tensor& weight) {
    const Tensor stored = weight.t().contiguous();
    return std::string(static_cast<const char*>(stored.const_data_ptr()), stored.nbytes());
  };
  const TempDir dir;
  const fs::path served = onnx_fixture("plain.fresh.onnx");
  const auto report = etude::convert_into(weights, {served}, dir.path() / "tuned.onnx");
  const etude::TunedWeight& square = onnx_weight(weights, "square.weight");
  CHECK(read_file(dir.path() / "tuned.onnx") ==
        with_text_replaced(read_file(served), bytes_of(square.before), bytes_of(square.after)));
  REQUIRE(report.files.at(0).replaced.size() == 1);
  CHECK(report.files[0].replaced[0].weights == std::vector<std::string>{"square.weight"});
  CHECK(report.files[0].replaced[0].form == "float32, transposed");
}

TEST_CASE(
    "a frozen weight keeps its values when an ONNX file has merged it with a trained one, and the copy converts "
    "again") {
  const std::string name = GENERATE("plain", "dynamo");
  const std::string frozen = GENERATE("norms.0.weight", "norms.1.weight");
  CAPTURE(name, frozen);
  etude::TunedWeights first = onnx_weights("plain");
  etude::TunedWeights second = first;
  onnx_weight(first, frozen).after = onnx_weight(first, frozen).before;
  onnx_weight(first, frozen).changed = false;
  for (etude::TunedWeight& weight : second) {
    weight.changed = weight.name == frozen;
    weight.before = weight.changed ? weight.before : weight.after;
  }
  const TempDir dir;
  etude::convert_into(first, {onnx_fixture(name + ".onnx")}, dir.path() / "first.onnx");
  etude::convert_into(second, {dir.path() / "first.onnx"}, dir.path() / "second.onnx");
  require_same_operands(dir.path() / "second.onnx", onnx_fixture(name + ".fresh.onnx"));
}

TEST_CASE("an ONNX file's external data is read only from its folder, and the copy has its own") {
  const etude::TunedWeights weights = onnx_weights("plain");
  const std::string model = read_file(onnx_fixture("external.onnx"));
  const std::string data = read_file(onnx_fixture("external.weights"));
  const TempDir dir;
  const auto naming = [&](const std::string& location) {
    return dir.write("in/served.onnx", with_text_replaced(model, "external.weights", location));
  };

  SECTION("the copy stands alone") {
    dir.write("in/external.weights", data);
    etude::convert_into(weights, {naming("external.weights")}, dir.path() / "in/tuned.onnx");
    CHECK(read_file(dir.path() / "in/external.weights") == data);
    fs::remove(dir.path() / "in/external.weights");
    require_same_operands(dir.path() / "in/tuned.onnx", onnx_fixture("plain.fresh.onnx"));
  }
  SECTION("the input's data is never written over") {
    dir.write("in/output.onnx.data", data);
    CHECK_THAT(
        refusal_of([&] { etude::convert_into(weights, {naming("output.onnx.data")}, dir.path() / "in/output.onnx"); }),
        ContainsSubstring("never written over"));
    CHECK(read_file(dir.path() / "in/output.onnx.data") == data);
  }
  SECTION("a path or a link that leaves the folder") {
    const fs::path outside = dir.write("outer.weights", data);
    CHECK_THAT(onnx_refusal(weights, naming("../outer.weights")), ContainsSubstring("outside its folder"));
    CHECK_THAT(onnx_refusal(weights, naming("/no/such.weights")), ContainsSubstring("outside its folder"));
    fs::create_symlink(outside, dir.path() / "in/external.weights");
    CHECK_THAT(onnx_refusal(weights, naming("external.weights")), ContainsSubstring("outside its folder"));
  }
  SECTION("data that is missing or short") {
    CHECK_THAT(onnx_refusal(weights, naming("external.weights")), ContainsSubstring("Copy that file with the model"));
    dir.write("in/external.weights", data.substr(1));
    CHECK_THAT(onnx_refusal(weights, naming("external.weights")), ContainsSubstring("does not hold the tensor"));
  }
}

TEST_CASE("an ONNX file that would not be right is refused by name") {
  const auto [name, reason] = GENERATE(
      table<std::string, std::string>({{"static", "static quantization"},
                                       {"blocks", "quantized in blocks (MatMulNBits)"},
                                       {"ambiguous", "is ambiguous: it equals the starting values of norms.0."},
                                       {"stale", "was made of weights"},
                                       {"stale_dynamo", "was computed from square.weight"},
                                       {"stale_similar", "is near to the starting values of square.weight"}}));
  CHECK_THAT(onnx_refusal(onnx_weights("plain"), onnx_fixture(name + ".onnx")), ContainsSubstring(reason));
}

TEST_CASE("an ONNX file of another model is refused, even if only a frozen weight differs") {
  const std::string name = GENERATE("plain", "dynamo", "half", "uint8", "int8_channels");
  CAPTURE(name);
  const fs::path served = onnx_fixture(name + ".onnx");
  etude::TunedWeights weights = onnx_weights("plain");
  etude::TunedWeight& square = onnx_weight(weights, "square.weight");
  square.changed = false;

  SECTION("by less than a step of the quantization") {
    square.before = square.after = square.before * (name == "half" ? 1.002 : 1.00001);
    CHECK_THAT(onnx_refusal(weights, served), ContainsSubstring("is near to the starting values of square.weight"));
  }
  SECTION("wholly") {
    square.before = square.after = torch::randn({6, 6}, etude::Rng(1).generator());
    CHECK_THAT(onnx_refusal(weights, served), ContainsSubstring("other values") || ContainsSubstring("no known form"));
  }
  SECTION("and has its name") {
    onnx_weight(weights, "conv.bias").before += 1;
    CHECK_THAT(onnx_refusal(weights, served),
               ContainsSubstring("the tensor conv.bias does not hold the starting values"));
  }
}

TEST_CASE("trained values that an ONNX file's type cannot hold are refused") {
  etude::TunedWeights weights = onnx_weights("plain");
  onnx_weight(weights, "square.weight").after[0][0] = 1e5;
  CHECK_THAT(onnx_refusal(weights, onnx_fixture("half.onnx")),
             ContainsSubstring("square.weight has values that are not finite"));
}

TEST_CASE("a damaged ONNX file is refused") {
  const etude::TunedWeights weights = onnx_weights("plain");
  const TempDir dir;
  const auto refusal = [&](const std::string& bytes) {
    return onnx_refusal(weights, dir.write("damaged.onnx", bytes));
  };
  const std::string whole = read_file(onnx_fixture("plain.onnx"));
  for (std::size_t size = 2; size < whole.size() - 40; size += 197) {
    CHECK_THAT(refusal(whole.substr(0, size)), ContainsSubstring("damaged or cut short"));
  }

  // 2^40 floats, with none stored.
  const std::string huge = "\x08\x80\x80\x80\x80\x80\x20\x10\x01" + protobuf_field(8, "w");
  CHECK_THAT(refusal(onnx_with_graph(protobuf_field(5, huge))), ContainsSubstring("the tensor w is damaged"));

  std::string nested;
  for (int depth = 0; depth < 1000; ++depth) {
    nested = protobuf_field(1, protobuf_field(5, protobuf_field(6, nested)));
  }
  CHECK_THAT(refusal(onnx_with_graph(nested)), ContainsSubstring("nested over 32 deep"));

  fs::resize_file(dir.write("large.onnx", whole), std::uint64_t{1} << 32U);
  CHECK_THAT(onnx_refusal(weights, dir.path() / "large.onnx"), ContainsSubstring("over 2 GiB"));
}

#endif
