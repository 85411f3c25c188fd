// examples/torchscript, on a model that is small enough to need no download.
#include <torch/script.h>

#include "etude/speech/text.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

TEST_CASE("a TorchScript recogniser is fine-tuned, alone and on ranks, and an inference program loads it",
          "[torchscript programs]") {
  const TempDir dir;
  torch::manual_seed(0);
  torch::jit::Module model("Recogniser");
  model.register_parameter("lower", torch::ones({161}, torch::requires_grad()), false);
  model.register_parameter("head", torch::zeros({161, 6}, torch::requires_grad()), false);
  model.register_parameter("bias", torch::zeros({6}, torch::requires_grad()), false);
  model.define(R"(
def forward(self, samples):
    return (torch.fft_rfft(samples.unfold(1, 320, 320)).abs() / 100 * self.lower).matmul(self.head) + self.bias
)");
  model.save(dir / "start.pt", {{"tokens.txt", "-\n?\n \na\né\n語"}});
  const fs::path train = write_tones(dir, "train", 40);
  const fs::path test = write_tones(dir, "test", 9);
  const auto [ranks, sharded] = GENERATE(table<std::string, bool>({{"1", false}, {"2", false}, {"2", true}}));
  const std::string output = output_of({(ETUDE_PROGRAM_DIR "/etude-finetune"), dir / "start.pt", train, dir / "out",
                                        "--test", test, "--freeze=lower", "--frozen-layers=0", "--updates=60",
                                        "--lr=0.5", "--nproc", ranks, sharded ? "--fsdp=true" : "--fsdp=false"});
  CHECK_THAT(output, ContainsSubstring(" wer     100\n") && ContainsSubstring("60 updates applied"));
  const auto errors = [&](const std::string& file) {
    etude::ErrorCounts found;
    found.add(read_rows(test)[2]["target"],
              output_of({(ETUDE_PROGRAM_DIR "/etude-transcribe"), dir / file, dir / "audio/test2.wav"}));
    return found.cer();
  };
  CHECK(errors("start.pt") == 100);
  CHECK(errors("out/script.pt") <= 50);  // it sees one frame at a time, so it never learns them all
  const etude::NamedTensors tuned = by_name(snapshot(torch::jit::load(dir / "out/script.pt")));
  CHECK(gap(weights_in(dir / "out/model.pt"), tuned) == 0);
  CHECK(tuned.back().second.equal(torch::ones({161})));
}

}  // namespace
}  // namespace testing
