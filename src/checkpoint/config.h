#pragma once

#include "checkpoint/side_files.h"
#include "tensor/schema.h"

// What a folder's config files say about its weights.
namespace weightpulse {

inline constexpr const char* kWeightsName = "model.safetensors";
inline constexpr const char* kAdapterWeightsName = "adapter_model.safetensors";
inline constexpr const char* kDiffusionWeightsName = "diffusion_pytorch_model.safetensors";
inline constexpr const char* kConfigName = "config.json";
inline constexpr const char* kAdapterConfigName = "adapter_config.json";
inline constexpr const char* kPipelineConfigName = "model_index.json";

/// The subfolders that an embedding model's or a pipeline's manifest names, and that exist. Each
/// ends in a slash. Throws CorruptData if a manifest is damaged, or leads out of the folder.
std::vector<std::string> list_subfolders(const fs::path& folder);

/// Whether the config tells a loader to tie the output head to the embeddings. Empty if the config
/// does not say.
std::optional<bool> ties_head(const SideFiles& files);
bool is_head(std::string_view tensor);

/// The files in `folder` from which a loader would take its chat template in place of the one that
/// the tokenizer's config in `files` has.
std::vector<std::string> list_outranking_templates(const fs::path& folder, const SideFiles& files);

/// The name of the weights file that a loader looks for, given the configs in `files` and the
/// tensors in `schema`.
std::string usual_weights_name(const SideFiles& files, const Schema& schema);
/// Whether the tensors are named as in a live PeftModel. A loader of `files` would skip such names.
bool is_wrapped_by_peft(const SideFiles& files, const Schema& schema);

}  // namespace weightpulse
