// The objects of a JSON Lines file, or of one JSON list, each with its line.
#pragma once

#include <nlohmann/json.hpp>

#include "etude/data/detail/forms/manifest_builder.hpp"
#include "etude/data/detail/ordered_pool.hpp"
#include "etude/formats/detail/strict_json.hpp"

namespace etude::detail {

/// An object whose fields are taken out one by one. What is left are its extras.
class JsonRow {
 public:
  JsonRow(nlohmann::json fields, std::shared_ptr<const std::string> file, std::int64_t line)
      : fields_(std::move(fields)), file_(std::move(file)), line_(line) {
    if (!fields_.is_object()) {
      fail(concat("not a JSON object: ", kForm));
    }
  }

  static constexpr const char* kForm =
      R"(each line must be like {"key": "a1", "source": "a1.wav", "source_len": 120, "target": "HELLO"})";

  const std::string& file() const { return *file_; }
  std::string where() const { return concat(*file_, ":", line_); }
  [[noreturn]] void fail(const std::string& problem) const { throw InputError(where() + ": " + problem); }

  bool has(const char* name) const {
    const auto found = fields_.find(name);
    return found != fields_.end() && !found->is_null();
  }

  /// Null if it is not there.
  nlohmann::json take(const char* name) {
    nlohmann::json value;
    if (const auto found = fields_.find(name); found != fields_.end()) {
      value = std::move(*found);
      fields_.erase(found);
    }
    return value;
  }

  nlohmann::json require(const char* name) {
    if (!has(name)) {
      fail(concat("no \"", name, "\" field: add it"));
    }
    return take(name);
  }

  /// A whole number is taken as its digits, since tools write ids and spoken numbers that way.
  std::string text(const char* name) {
    nlohmann::json value = require(name);
    if (!value.is_string() && !value.is_number_integer()) {
      refuse(name, value, "a string");
    }
    return value.is_string() ? std::move(value.get_ref<std::string&>()) : value.dump();
  }

  /// It may be written as 1.5 or "1.5".
  std::optional<double> number(const char* name, bool whole = false) {
    const nlohmann::json given = take(name);
    if (given.is_null()) {
      return std::nullopt;
    }
    std::optional<double> value = given.is_number() ? std::optional(given.get<double>()) : std::nullopt;
    if (given.is_string()) {
      value = number_in(given.get<std::string>());
    }
    if (!value || !is_length(*value) || (whole && *value != std::floor(*value))) {
      refuse(name, given, whole ? "a whole number, 0 or more" : "a number, 0 or more");
    }
    return value;
  }

  /// 0 if it is not there.
  std::int64_t count(const char* name) { return static_cast<std::int64_t>(number(name, /*whole=*/true).value_or(0)); }

  JsonRow object(const char* name) { return {require(name), file_, line_}; }

  std::vector<JsonRow> objects(const char* name) {
    nlohmann::json list = require(name);
    if (!list.is_array()) {
      refuse(name, list, "a list");
    }
    std::vector<JsonRow> rows;
    for (nlohmann::json& item : list) {
      rows.emplace_back(std::move(item), file_, line_);
    }
    return rows;
  }

  nlohmann::json& rest() { return fields_; }

  /// Gives an utterance this row's place, and the fields that are left.
  Utterance complete(Utterance utterance) const {
    utterance.file = file_;
    utterance.line = line_;
    utterance.extra_text = fields_.empty() ? "" : fields_.dump();
    return utterance;
  }

 private:
  [[noreturn]] void refuse(const char* name, const nlohmann::json& value, const char* kind) const {
    fail(concat("\"", name, "\" is ", value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 80), ", but it must be ",
                kind));
  }

  nlohmann::json fields_;
  std::shared_ptr<const std::string> file_;
  std::int64_t line_;
};

/// A list is cut into its items as it is read, so it takes no more memory than JSON Lines do.
class JsonRows {
 public:
  JsonRows(LineReader& reader, std::function<void(JsonRow)> visit)
      : reader_(reader), file_(std::make_shared<const std::string>(reader.name())), visit_(std::move(visit)) {}

  void read_lines() {
    for (std::string line; reader_.next_filled(line);) {
      visit_(parse(line, reader_.number()));
    }
  }

  /// Parses the lines on worker threads. The calling thread still visits the rows, in order.
  void read_lines(std::int64_t workers) {
    constexpr std::size_t job_bytes = std::size_t{1} << 18U;
    const auto visit_all = [this](std::vector<JsonRow> rows) {
      for (JsonRow& row : rows) {
        visit_(std::move(row));
      }
    };
    OrderedPool<std::vector<JsonRow>> pool(workers);
    for (bool more = true; more;) {
      std::vector<std::pair<std::string, std::int64_t>> lines;
      std::string line;
      for (std::size_t bytes = 0; more && bytes < job_bytes; bytes += line.size()) {
        more = reader_.next_filled(line);
        if (more) {
          lines.emplace_back(line, reader_.number());
        }
      }
      auto parse_all = [this, lines = std::move(lines)] {
        std::vector<JsonRow> rows;
        rows.reserve(lines.size());
        for (const auto& [text, number] : lines) {
          rows.push_back(parse(text, number));
        }
        return rows;
      };
      pool.submit(std::move(parse_all), visit_all);
    }
    pool.drain(visit_all);
  }

  void read_list() {
    for (std::string line; reader_.next_filled(line);) {
      std::ranges::for_each(line + "\n", [this](char c) { scan(c); });
    }
    if (depth_ > 0) {
      reader_.fail("the file ends inside its JSON list: copy it again");
    }
  }

 private:
  void scan(char c) {
    const bool quoted = in_text_;
    in_text_ = in_text_ != (c == '"' && !escaped_);
    escaped_ = quoted && c == '\\' && !escaped_;
    const bool blank = !quoted && (c == ' ' || c == '\t' || c == '\n');
    if (depth_ == 0 && !blank) {
      if (c != '[') {
        reader_.fail("there is more after the end of the JSON list: remove it");
      }
      depth_ = 1;
    } else if (depth_ == 1 && !quoted && (c == ',' || c == ']')) {
      if (!item_.empty()) {
        visit_(parse(std::exchange(item_, {}), item_line_));
      }
      depth_ = c == ',' ? 1 : 0;
    } else if (!blank || !item_.empty()) {
      extend(c, quoted);
    }
  }

  void extend(char c, bool quoted) {
    item_line_ = item_.empty() ? reader_.number() : item_line_;
    item_ += c;
    depth_ += !quoted && (c == '{' || c == '[') ? 1 : 0;
    depth_ -= !quoted && (c == '}' || c == ']') && depth_ > 1 ? 1 : 0;
    if (item_.size() > LineReader::kMaxLineBytes) {
      reader_.fail("an item of the list is longer than 16 MiB: check that this is a manifest");
    }
  }

  JsonRow parse(const std::string& text, std::int64_t line) const {
    nlohmann::json fields;
    try {
      fields = StrictJson::parse(text);
    } catch (const StrictJson::Malformed& error) {
      throw InputError(concat(*file_, ":", line, ": not valid JSON at column ", error.byte, ": ", JsonRow::kForm));
    } catch (const InputError& error) {
      throw InputError(concat(*file_, ":", line, ": ", error.what()));
    }
    return {std::move(fields), file_, line};
  }

  LineReader& reader_;
  std::shared_ptr<const std::string> file_;
  std::function<void(JsonRow)> visit_;

  std::string item_;
  std::int64_t item_line_ = 0;
  int depth_ = 0;
  bool in_text_ = false;
  bool escaped_ = false;
};

}  // namespace etude::detail
