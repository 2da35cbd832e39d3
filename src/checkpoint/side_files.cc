#include "checkpoint/side_files.h"

#include <weightpulse/error.h>

#include <algorithm>
#include <array>

#include "base/text.h"

namespace weightpulse {
namespace {

constexpr std::string_view kTemplateFolder = "additional_chat_templates/";

}  // namespace

void throw_unfinished(const fs::path& path) {
  throw CorruptData(
      concat(path,
             " is being written by a sync, or that was cut short; `weightpulse sync` will "
             "finish it"));
}

bool is_plain_path(std::string_view name) {
  return is_utf8(name) && name.find('\0') == std::string_view::npos &&
         std::ranges::none_of(split(name, '/'), [](std::string_view part) {
           return part.empty() || part.starts_with('.');
         });
}

bool is_side_file(std::string_view name) {
  constexpr std::array<std::string_view, 10> kEndings = {
      ".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".spm", ".vocab", ".codes", ".bpe"};
  if (!is_plain_path(name) || name.ends_with(".index.json") || name == "trainer_state.json" ||
      name == kViewsName)
    return false;
  return std::ranges::any_of(kEndings,
                             [&](std::string_view ending) { return name.ends_with(ending); });
}

std::vector<std::string> list_side_files(const fs::path& folder,
                                         std::vector<std::string> subfolders) {
  std::vector<std::string> names;
  subfolders.emplace_back();
  for (const std::string& subfolder : subfolders) {
    for (const std::string& prefix : {subfolder, concat(subfolder, kTemplateFolder)}) {
      for (const std::string& entry : list_folder(folder / prefix)) {
        const std::string name = prefix + entry;
        if (is_side_file(name) && !is_folder(folder / name)) names.push_back(name);
      }
    }
  }
  return names;
}

SideFiles read_side_files(const fs::path& folder, const std::vector<std::string>& subfolders) {
  if (!is_folder(folder)) throw NotFound(concat(folder, " is not a folder"));
  if (is_present(folder / kNextNoteName)) throw_unfinished(folder);
  SideFiles files;
  uint64_t total = 0;
  for (const std::string& name : list_side_files(folder, subfolders)) {
    const File file = File::open(folder / name);
    total += file.size();
    if (total > kMaxSideBytes) {
      throw InvalidArgument(
          concat("with ", file.path(), ", the config and tokenizer files pass the limit of ",
                 kMaxSideBytes >> 20, " MiB; move other data out of that folder"));
    }
    files[name] = file.read_all();
  }
  return files;
}

std::vector<PendingFile> write_side_files(const SideFiles& files, const fs::path& folder) {
  std::vector<PendingFile> pending;
  for (const auto& [name, bytes] : files) {
    const fs::path path = folder / name;
    if (has_content(path, bytes)) continue;
    create_folders(path.parent_path());
    pending.emplace_back(path).write(0, bytes);
    // There may be more side files than a process can have open.
    pending.back().close();
  }
  return pending;
}

}  // namespace weightpulse
