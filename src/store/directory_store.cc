#include <linux/magic.h>
#include <sys/vfs.h>
#include <weightpulse/error.h>

#include <algorithm>
#include <array>

#include "base/file.h"
#include "base/text.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

/// Whether asking about `folder` costs no request over a network.
bool is_on_own_disk(fs::path folder) {
  constexpr uint32_t kZfs = 0x2FC12FC1;
  constexpr std::array<uint32_t, 8> kLocal = {
      BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, F2FS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC,
      RAMFS_MAGIC,       TMPFS_MAGIC,      XFS_SUPER_MAGIC,  kZfs};
  struct statfs system = {};
  while (::statfs(folder.c_str(), &system) != 0 && folder.has_relative_path())
    folder = folder.parent_path();
  return std::ranges::count(kLocal, static_cast<uint32_t>(system.f_type)) != 0;
}

class DirectoryStore final : public Store {
 public:
  // The path is made absolute, so that the store stays put if the process changes its working
  // folder.
  explicit DirectoryStore(const fs::path& folder) : folder_(fs::absolute(folder)), name_(folder) {}

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
    const fs::path path = path_of(key);
    // Symbolic links are refused: with one, whoever can write to the store could have a server hand
    // out any file.
    for (fs::path part = key; !part.empty(); part = part.parent_path()) {
      std::error_code ignored;
      if (fs::is_symlink(folder_ / part, ignored)) {
        throw StoreError(concat(folder_ / part, " is a link, which a store does not follow"));
      }
    }
    const std::optional<File> file = File::open_if_exists(path);
    if (!file) return std::nullopt;
    return read_range(*file, options);
  }

  void put(const std::string& key, const Blob& bytes) override { stage(key, bytes).replace(); }
  bool create(const std::string& key, const Blob& bytes) override {
    return stage(key, bytes).create();
  }
  void remove(const std::string& key) override { remove_file(path_of(key)); }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> keys;
    for (const std::string& name : list_folder(path_of(folder))) {
      if (!name.starts_with('.') && !is_folder(path_of(folder) / name))
        keys.push_back(concat(folder, "/", name));
    }
    return keys;
  }

  std::optional<Bytes> watch(const std::string& key, uint64_t limit,
                             const std::optional<Bytes>& known, Seconds timeout) override {
    const bool is_cheap = timeout <= Seconds(0) || is_on_own_disk(folder_);
    return poll_key(*this, key, limit, known, timeout, Seconds(is_cheap ? 0.002 : 0.5));
  }

  std::string name() const override { return name_; }
  bool is_local() const override { return true; }

 private:
  fs::path path_of(const std::string& key) const {
    check_key(key);
    return folder_ / key;
  }

  PendingFile stage(const std::string& key, const Blob& bytes) const {
    const fs::path path = path_of(key);
    create_folders(path.parent_path());
    PendingFile file(path);
    file.write(bytes);
    return file;
  }

  fs::path folder_;
  std::string name_;
};

}  // namespace

std::shared_ptr<Store> directory_store(const fs::path& folder) {
  std::error_code ignored;
  if (fs::is_regular_file(folder, ignored)) {
    throw InvalidArgument(concat(folder, " is a file, but a stream is a folder or a URL"));
  }
  return std::make_shared<DirectoryStore>(folder);
}

}  // namespace weightpulse
