// `etude-asr report`
#include <algorithm>
#include <iostream>
#include <set>

#include "asr/commands.hpp"
#include "asr/report/run_log.hpp"
#include "asr/run_folder.hpp"
#include "etude/formats/files.hpp"
#include "etude/report/printable.hpp"

namespace asr {
namespace {

// The policy lets the page load and run nothing, whatever a run's messages hold.
constexpr const char* kPageStart = R"(<!DOCTYPE html>
<html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<title>etude: training report</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1500px; margin: 1.5em auto; padding: 0 1em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.2em; margin: 1.6em 0 .5em; } h3 { font-size: 1em; margin: .8em 0 .3em; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #8884; }
.text { overflow-wrap: anywhere; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(360px, 100%), 1fr)); gap: .5em 2em; }
figure { margin: 0; } figcaption { font-size: 13px; } figcaption span { display: inline-block; margin-right: 1.2em; }
text { font-size: 12px; fill: currentColor; opacity: .75; }
.grid { stroke: #8884; } .curve { fill: none; stroke-width: 1.8; stroke-linejoin: round; stroke-linecap: round; }
</style>
<h1>Training report</h1>
)";

std::string name_with_colour(const std::vector<RunLog>& runs, std::size_t run) {
  return std::string("<span style='color:") + colour_of(run) + "'>&#9632;</span> " + escaped(runs[run].name);
}

/// The validation metrics that are error rates, such as "cer" and "wer_ctc", or accuracies.
std::set<std::string> rates_in(const std::vector<RunLog>& runs) {
  std::set<std::string> names;
  for (const RunLog& run : runs) {
    for (const auto& [set, fields] : run.validations) {
      for (const auto& [name, points] : fields) {
        if (name.starts_with("cer") || name.starts_with("wer") || name.starts_with("acc")) {
          names.insert(name);
        }
      }
    }
  }
  return names;
}

std::string best_of(const RunLog& run, const std::string& metric) {
  std::string text;
  for (const auto& [set, fields] : run.validations) {
    const std::vector<ChartPoint> points = RunLog::points_in(fields, metric);
    const auto best = metric.starts_with("acc") ? std::ranges::max_element(points, {}, &ChartPoint::y)
                                                : std::ranges::min_element(points, {}, &ChartPoint::y);
    if (best != points.end()) {
      text.append(escaped(set))
          .append(set.empty() ? "" : ": ")
          .append(figure(best->y))
          .append(" at update ")
          .append(figure(best->x))
          .append("<br>");
    }
  }
  return text;
}

std::string overview_of(const std::vector<RunLog>& runs) {
  std::vector<std::vector<std::string>> rows{
      {"Run", "Status", "Weights to use", "Updates", "Skipped", "Minutes", "Warnings", "Best validation loss"}};
  const std::set<std::string> rates = rates_in(runs);
  for (const std::string& rate : rates) {
    rows[0].push_back("Best " + escaped(rate));
  }
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const RunLog& run = runs[i];
    const auto total = [&](const char* field, double unit, const std::string& otherwise) {
      return run.summary.contains(field) && run.summary.at(field).is_number()
                 ? figure(run.summary.at(field).get<double>() / unit)
                 : otherwise;
    };
    const std::string weights = run.weights.empty() ? "none" : run.weights.filename();
    rows.push_back({name_with_colour(runs, i), escaped(run.status()), escaped(weights),
                    total("updates", 1, figure(run.updates)), total("skipped_updates", 1, ""), total("seconds", 60, ""),
                    std::to_string(run.notices.size()), best_of(run, "loss")});
    for (const std::string& rate : rates) {
      rows.back().push_back(best_of(run, rate));
    }
  }
  return html_table(rows);
}

/// The keys of the saved configs in which the runs differ.
std::string settings_of(const std::vector<RunLog>& runs) {
  std::vector<etude::Facts> settings;
  std::set<std::string> keys;
  std::vector<std::vector<std::string>> rows{{"Key"}};
  for (std::size_t i = 0; i < runs.size(); ++i) {
    rows[0].push_back(name_with_colour(runs, i));
    for (const auto& [key, value] : settings.emplace_back(values_of(runs[i].config, {"/"}))) {
      keys.insert(key);
    }
  }
  keys.erase("output_dir");
  for (const std::string& key : keys) {
    std::vector<std::string> row{escaped(key)};
    for (const etude::Facts& run : settings) {
      row.push_back(run.contains(key) ? "<div class=text>" + escaped(run.at(key)) + "</div>" : "not set");
    }
    if (std::count(row.begin() + 1, row.end(), row[1]) < std::ssize(runs)) {
      rows.push_back(row);
    }
  }
  return rows.size() > 1 ? "<h2>Settings that differ</h2>\n" + html_table(rows) : "";
}

std::string samples_of(const RunLog& run) {
  const auto none = [](const std::string& reason) { return "<p class=text>None: " + escaped(reason) + "</p>\n"; };
  const nlohmann::json corpus = run.config.value("valid_data_set_list", nlohmann::json());
  if (!corpus.is_string()) {
    return none(run.config_problem.empty() ? "the run names no validation set" : run.config_problem);
  }
  std::vector<std::vector<std::string>> rows{{"Utterance", "Reference", "Hypothesis"}};
  try {
    for (const SampleTranscript& sample : sample_transcripts(run.name, corpus, 5)) {
      rows.push_back({escaped(sample.key), escaped(sample.reference), escaped(sample.hypothesis)});
    }
  } catch (const std::exception& error) {  // the data may be elsewhere, or the run may have filled the GPU
    return none(etude::message_of(error));
  }
  return html_table(rows);
}

std::string charts_of(const std::vector<RunLog>& runs) {
  const auto of_training = [&](const char* title, const char* field, bool may_be_logarithmic) {
    std::vector<Curve> curves;
    curves.reserve(runs.size());
    for (std::size_t i = 0; i < runs.size(); ++i) {
      curves.push_back({runs[i].name, i, 0, runs[i].training(field)});
    }
    return chart_of(title, curves, may_be_logarithmic);
  };
  const auto of_validation = [&](const std::string& field) {
    std::vector<Curve> curves;
    for (std::size_t i = 0; i < runs.size(); ++i) {
      std::size_t style = 0;
      for (const auto& [set, fields] : runs[i].validations) {
        curves.push_back(
            {runs[i].name + (set.empty() ? "" : ", " + set), i, style++, RunLog::points_in(fields, field)});
      }
    }
    return chart_of("Validation " + field, curves, /*may_be_logarithmic=*/true);
  };
  std::string html =
      "<h2>Curves</h2><div class=charts>\n" + of_training("Training loss", "loss", true) + of_validation("loss");
  for (const std::string& rate : rates_in(runs)) {
    html += of_validation(rate);
  }
  return html + of_training("Learning rate", "lr", false) +
         of_training("Gradient norm, before clipping", "grad_norm", true) +
         of_training("Utterances per second", "utterances_per_second", false) + "</div>\n";
}

std::string checkpoints_of(const RunLog& run) {
  std::vector<std::vector<std::string>> rows{{"Checkpoint", "Epochs", "Updates", "MB", "Scores", "Best by"}};
  for (const etude::CheckpointInfo& info : run.checkpoints) {
    std::string scores = info.problem.empty() ? "" : "<b>damaged:</b> " + escaped(info.problem);
    for (const auto& [name, value] : info.scores) {
      scores.append(escaped(name)).append(" ").append(figure(value)).append(" &nbsp; ");
    }
    std::string best_by;
    std::ranges::for_each(info.best_by, [&](const std::string& metric) { best_by += escaped(metric) + " "; });
    rows.push_back({escaped(info.path.filename().string()), std::to_string(info.epochs), std::to_string(info.updates),
                    figure(static_cast<double>(info.bytes) / 1e6), scores, best_by});
  }
  return run.checkpoints.empty() ? "<p>None.</p>\n" : html_table(rows);
}

std::string warnings_of(const RunLog& run) {
  constexpr std::size_t most = 200;  // of the warnings, and of each one's keys
  std::vector<std::vector<std::string>> rows{{"After update", "Kind", "Message"}};
  for (std::size_t i = 0; i < std::min(most, run.notices.size()); ++i) {
    const LoggedNotice& notice = run.notices[i];
    std::string text = "<div class=text>" + escaped(notice.message);
    if (!notice.keys.empty()) {
      text += "<details><summary>" + std::to_string(notice.keys.size()) + " named</summary>";
      for (std::size_t key = 0; key < std::min(most, notice.keys.size()); ++key) {
        text += escaped(notice.keys[key]) + "<br>";
      }
      text += notice.keys.size() > most ? "The rest are in metrics.jsonl.</details>" : "</details>";
    }
    rows.push_back({figure(notice.after), escaped(notice.kind), text + "</div>"});
  }
  const std::string rest = run.notices.size() > most
                               ? "<p>" + std::to_string(run.notices.size() - most) + " more are in metrics.jsonl.</p>\n"
                               : "";
  return run.notices.empty() ? "<p>None.</p>\n" : html_table(rows) + rest;
}

}  // namespace

int report(const std::vector<std::string>& dirs, const std::filesystem::path& output) {
  const std::vector<RunLog> runs(dirs.begin(), dirs.end());
  std::string html = kPageStart + overview_of(runs) + settings_of(runs) + charts_of(runs);
  for (const auto& [title, section_of] : {std::pair{"Sample transcripts", &samples_of},
                                          {"Kept checkpoints", &checkpoints_of},
                                          {"Warnings", &warnings_of}}) {
    html += std::string("<h2>") + title + "</h2>\n";
    for (std::size_t i = 0; i < runs.size(); ++i) {
      html += "<h3>" + name_with_colour(runs, i) + "</h3>\n" + section_of(runs[i]);
    }
  }
  etude::save_text(output, html + "</html>\n");
  std::cout << "wrote " << etude::printable(output.string()) << '\n';
  return 0;
}

}  // namespace asr
