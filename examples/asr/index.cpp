// `etude-asr index`
#include <iostream>

#include "asr/commands.hpp"
#include "asr/console.hpp"
#include "asr/corpora.hpp"

namespace asr {

int index(const IndexArguments& arguments) {
  etude::CorpusOptions options = with_readers(arguments.options);
  options.on_progress = etude::ProgressBar();
  int status = 0;
  for (const std::string& path : arguments.corpora) {
    const etude::Corpus corpus(path, options);
    std::cout << etude::printable(c10::str(path, ": ", corpus.size(), " utterances, ", corpus.hours(), " hours, ",
                                           corpus.unreadable().size(), " unreadable\n  the index is ",
                                           corpus.index_path().string(), "\n"));
    print_lines(lines_on(corpus.rejects()));
    for (const etude::Reject& reject : corpus.unreadable()) {
      print_lines(reject.key + " is unreadable: " + reject.reason);
      status = kBadInput;
    }
  }
  return status;
}

}  // namespace asr
