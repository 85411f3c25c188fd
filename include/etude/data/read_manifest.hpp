// Reads a manifest of any form.
#pragma once

#include <filesystem>

#include "etude/data/corpus_options.hpp"

namespace etude {

/// Reads FunASR's JSON Lines, a Kaldi folder or its wav.scp, WeNet's data.list, NeMo's manifest, Lhotse's cuts, a table
/// of Common Voice's, Hugging Face's audio folder or its metadata table, or a list of any of them; gzipped or not. What
/// is malformed or ambiguous is an InputError that names the line.
///
/// A table has commas, semicolons or tabs, and its columns' names may be in any case. Between tabs, quotes are text,
/// but a cell like `"a ""b"""`, as spreadsheets save `a "b"`, is unescaped. Common Voice's clip_durations.tsv gives the
/// lengths. An audio folder's `file_name` or `*_file_name` starts in the table's own folder. Without `text_columns`,
/// the transcript is the first of the columns `text`, `txt`, `target`, `transcript`, `transcription`, `sentence` and
/// `normalized_text`; a row whose cell there is empty is rejected. `locale` serves as `language`. A folder stands for
/// all the tables under it. Those tables, and the folders that one metadata table names, must be of one split.
Manifest read_manifest(const std::filesystem::path& path, const ManifestOptions& options = {});

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/read_manifest_impl.hpp"
#endif
