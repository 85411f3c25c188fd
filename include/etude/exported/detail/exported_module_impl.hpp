// The definitions for etude/exported/exported_module.hpp.
#pragma once

#include "etude/core/detail/shared_erased.hpp"
#include "etude/core/version.hpp"
#include "etude/exported/detail/exported_file.hpp"
#include "etude/exported/exported_module.hpp"

namespace etude {

ETUDE_INLINE ExportedModuleImpl::ExportedModuleImpl(const std::filesystem::path& path, const ExportedOptions& options) {
  file_ = detail::make_shared_erased<detail::ExportedFile>(detail::InputFile(path), options, *this);
}

ETUDE_INLINE ExportedModuleImpl::ExportedModuleImpl(std::span<const std::byte> bytes, const ExportedOptions& options,
                                                    const std::string& name) {
  const std::string_view content(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  file_ = detail::make_shared_erased<detail::ExportedFile>(detail::InputFile(name, content), options, *this);
}

ETUDE_INLINE ExportedModuleImpl::ExportedModuleImpl(const ExportedModuleImpl& source,
                                                    const detail::CopyOptions& options) {
  file_ = detail::make_shared_erased<detail::ExportedFile>(*source.file_, source, options, *this);
}

ETUDE_INLINE ExportedModule ExportedModuleImpl::lazy_clone() const {
  return {std::make_shared<ExportedModuleImpl>(*this, detail::CopyOptions{.shares = true})};
}

ETUDE_INLINE std::shared_ptr<torch::nn::Module> ExportedModuleImpl::clone(
    const std::optional<at::Device>& device) const {
  return std::make_shared<ExportedModuleImpl>(*this, detail::CopyOptions{.device = device});
}

ETUDE_INLINE void ExportedModuleImpl::clone_(torch::nn::Module& other, const std::optional<at::Device>& device) {
  const auto* source = dynamic_cast<const ExportedModuleImpl*>(&other);
  if (source == nullptr || source == this) {
    throw Error("a cloned module has no exported model of its own: load or clone the model in that module's reset()");
  }
  static_cast<torch::nn::Module&>(*this) = torch::nn::Module();
  file_ = detail::make_shared_erased<detail::ExportedFile>(*source->file_, *source,
                                                           detail::CopyOptions{.device = device}, *this);
}

ETUDE_INLINE std::vector<at::Tensor> ExportedModuleImpl::forward(const std::vector<at::Tensor>& inputs) {
  return file_->run(file_->graph_for(is_training()), inputs);
}

ETUDE_INLINE StepOutput ExportedModuleImpl::step(const std::vector<at::Tensor>& inputs) {
  return file_->step(file_->graph_for(is_training()), inputs);
}

ETUDE_INLINE bool ExportedModuleImpl::has_terms() const { return file_->has_terms(); }

ETUDE_INLINE TermWeights ExportedModuleImpl::term_weights(const std::vector<at::Tensor>& inputs) const {
  return file_->term_weights(is_training(), inputs);
}

ETUDE_INLINE bool ExportedModuleImpl::has_graph(const std::string& name) const { return file_->has_graph(name); }

ETUDE_INLINE SizeRange ExportedModuleImpl::input_range(std::size_t input, std::size_t dim,
                                                       const std::vector<std::string>& graphs) const {
  return file_->input_range(input, dim, graphs);
}

ETUDE_INLINE std::vector<at::Tensor> ExportedModuleImpl::run(const std::string& name,
                                                             const std::vector<at::Tensor>& inputs) {
  return file_->run(name, inputs);
}

template <class Lazy>
void ExportedModuleImpl::recompute(const std::vector<std::string>& names) {
  file_->wrap<Lazy>(*this, detail::Wrapper::recompute, names);
}

template <class Lazy>
void ExportedModuleImpl::graphed(const std::vector<std::string>& names) {
  file_->wrap<Lazy>(*this, detail::Wrapper::graphed, names);
}

#ifdef ETUDE_COMPILED
template void ExportedModuleImpl::recompute<void>(const std::vector<std::string>&);
template void ExportedModuleImpl::graphed<void>(const std::vector<std::string>&);
#endif

ETUDE_INLINE std::map<std::string, std::int64_t> ExportedModuleImpl::fused_operators() const {
  return file_->fused_operators();
}

ETUDE_INLINE bool ExportedModuleImpl::reads_values() const { return file_->reads_values(); }

ETUDE_INLINE bool ExportedModuleImpl::skips_layers() const { return file_->skips_layers(); }

ETUDE_INLINE const std::string& ExportedModuleImpl::python_class() const { return file_->python_class(); }

ETUDE_INLINE const nlohmann::json& ExportedModuleImpl::metadata() const { return file_->metadata(); }

ETUDE_INLINE const std::map<std::string, std::string>& ExportedModuleImpl::files() const { return file_->files(); }

ETUDE_INLINE const std::string& ExportedModuleImpl::file_name() const { return file_->name(); }

ETUDE_INLINE const detail::pt2::BoundProgram& ExportedModuleImpl::program(detail::Internal /*key*/,
                                                                          const std::string& name) const {
  return file_->program(name);
}

ETUDE_INLINE ExportedModule load_exported(const std::filesystem::path& path, const ExportedOptions& options) {
  return {std::make_shared<ExportedModuleImpl>(path, options)};
}

ETUDE_INLINE ExportedModule load_exported(std::span<const std::byte> bytes, const ExportedOptions& options,
                                          const std::string& name) {
  return {std::make_shared<ExportedModuleImpl>(bytes, options, name)};
}

}  // namespace etude
