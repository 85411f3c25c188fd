// Reads a table whose first row names its columns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/text.hpp"
#include "etude/formats/text_file.hpp"

namespace etude::detail {

/// A header's cells without the blanks at their ends.
inline std::vector<std::string> as_column_names(std::vector<std::string> cells) {
  for (std::string& cell : cells) {
    cell = std::string(trimmed(cell));
  }
  return cells;
}

/// Every cell is text: "007" and "None" stay as they are. Between commas or semicolons, a cell in quotes may hold
/// those, line ends and doubled quotes. Between tabs, quotes are text, unless they enclose a cell and are doubled
/// inside it. If the header has blanks beside a separator, the blanks around any cell are padding, and no text.
class TableReader {
 public:
  TableReader(LineReader& reader, char separator) : reader_(reader), separator_(separator) {
    names_ = as_column_names(next_cells());
    is_padded_ = has_skipped_blanks_;
    std::set<std::string_view> seen;
    for (const std::string& name : names_) {
      if (!name.empty() && !seen.insert(name).second) {
        fail(concat("two columns are named '", name, "': rename one"));
      }
    }
  }

  const std::vector<std::string>& names() const { return names_; }

  /// The line on which the last row began.
  std::int64_t line() const { return line_; }

  [[noreturn]] void fail(const std::string& problem) const {
    throw InputError(concat(reader_.name(), ":", line_, ": ", problem));
  }

  /// The next row as an object, in which an empty cell is null. Gives null at the end.
  nlohmann::json next() {
    std::vector<std::string> cells = next_cells();
    while (!cells.empty() && is_header(cells)) {  // tables that were joined with `cat`
      cells = next_cells();
    }
    if (cells.empty()) {
      return {};
    }
    const char* fix = separator_ != '\t' ? "put a text that has the separator or a line end in double quotes"
                                         : "keep each row on one line, with one tab between its cells";
    if (cells.size() != names_.size()) {
      fail(concat("the row has ", cells.size(), " cells, and the header has ", names_.size(), ": ", fix,
                  ", and check that the file is whole"));
    }
    nlohmann::json row = nlohmann::json::object();
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (!names_[i].empty()) {
        row[names_[i]] = cells[i].empty() ? nlohmann::json() : nlohmann::json(std::move(cells[i]));
      } else if (i > 0 && !cells[i].empty()) {  // pandas writes its row numbers into a first column without a name
        fail(concat("cell ", i + 1, " is in a column without a name: name the column, or ", fix));
      }
    }
    return row;
  }

 private:
  bool is_header(const std::vector<std::string>& cells) const {
    return std::ranges::equal(cells, names_, [](const auto& cell, const auto& name) { return trimmed(cell) == name; });
  }

  std::string without_padding(const std::string& cell) {
    std::string inner = is_padded_ ? std::string(trimmed(cell)) : cell;
    has_skipped_blanks_ = has_skipped_blanks_ || inner.size() < cell.size();
    return inner;
  }

  void skip_padding(const std::string& text, std::size_t& at) {
    for (; is_padded_ && (text[at] == ' ' || text[at] == '\t'); ++at) {
      has_skipped_blanks_ = true;
    }
  }

  /// The next row that has any text; no cells at the end.
  std::vector<std::string> next_cells() {
    for (std::string text; reader_.next(text);) {
      line_ = reader_.number();
      std::vector<std::string> cells = separator_ != '\t' ? split_csv(text) : split_tsv(text);
      if (std::ranges::any_of(cells, [](const std::string& cell) { return !trimmed(cell).empty(); })) {
        return cells;
      }
    }
    return {};
  }

  /// A spreadsheet, or pandas, saves the text `a "b"` as `"a ""b"""`, which nobody writes as a sentence.
  std::vector<std::string> split_tsv(const std::string& text) {
    std::vector<std::string> cells = split(text, '\t');
    for (std::string& cell : cells) {
      cell = without_padding(cell);
      const std::vector<std::string> parts = cell.starts_with('"') ? split(cell, '"') : std::vector<std::string>();
      // The quotes at the ends and the pairs inside leave every second part empty.
      bool is_escaped = parts.size() > 3 && parts.size() % 2 == 1;
      std::string plain;
      for (std::size_t i = 1; is_escaped && i < parts.size(); i += 2) {
        is_escaped = parts[i + 1].empty();
        plain += (i > 1 ? "\"" : "") + parts[i];
      }
      if (is_escaped) {
        cell = plain;
      }
    }
    return cells;
  }

  std::vector<std::string> split_csv(std::string& text) {
    std::vector<std::string> cells;
    for (std::size_t at = 0; at <= text.size(); ++at) {
      skip_padding(text, at);
      if (text[at] == '"') {
        cells.push_back(take_quoted(text, at));
      } else {
        const std::size_t end = std::min(text.size(), text.find(separator_, at));
        cells.push_back(without_padding(text.substr(at, end - at)));
        at = end;
      }
    }
    return cells;
  }

  /// Moves `at` from the opening quote to the cell's end, and adds further lines to `text` as the cell needs them.
  std::string take_quoted(std::string& text, std::size_t& at) {
    std::string cell;
    for (++at; text[at] != '"' || text[at + 1] == '"'; ++at) {
      if (at == text.size()) {
        std::string more;
        if (text.size() > LineReader::kMaxLineBytes || !reader_.next(more)) {
          fail("a cell opens a quote that is never closed: close the quote, and double the quotes inside the cell");
        }
        text += "\n" + more;
      }
      cell += text[at];
      at += text[at] == '"' ? 1 : 0;
    }
    ++at;
    skip_padding(text, at);
    if (at < text.size() && text[at] != separator_) {
      fail("a cell goes on after its closing quote: put the whole cell in quotes, and double the quotes inside it");
    }
    return cell;
  }

  LineReader& reader_;
  char separator_;
  std::int64_t line_ = 1;
  bool is_padded_ = true;  // while the header is read
  bool has_skipped_blanks_ = false;
  std::vector<std::string> names_;
};

}  // namespace etude::detail
