#include <map>
#include <mutex>

#include "base/fork.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

class MemoryStore final : public Store {
 public:
  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
    check_key(key);
    const std::scoped_lock lock(mutex_);
    const auto found = objects_.find(key);
    if (found == objects_.end()) return std::nullopt;
    return read_range(BlobView(found->second), options);
  }

  void put(const std::string& key, const Blob& bytes) override {
    check_key(key);
    Bytes copy = bytes.read_all();
    const std::scoped_lock lock(mutex_);
    objects_[key] = std::move(copy);
  }

  bool create(const std::string& key, const Blob& bytes) override {
    check_key(key);
    Bytes copy = bytes.read_all();
    const std::scoped_lock lock(mutex_);
    return objects_.try_emplace(key, std::move(copy)).second;
  }

  void remove(const std::string& key) override {
    check_key(key);
    const std::scoped_lock lock(mutex_);
    objects_.erase(key);
  }

  std::vector<std::string> list(const std::string& folder) override {
    check_key(folder);
    const std::string prefix = folder + "/";
    const std::scoped_lock lock(mutex_);
    std::vector<std::string> keys;
    for (auto at = objects_.lower_bound(prefix);
         at != objects_.end() && at->first.starts_with(prefix); ++at) {
      if (at->first.find('/', prefix.size()) == std::string::npos) keys.push_back(at->first);
    }
    return keys;
  }

  std::string name() const override { return "the memory store"; }
  bool is_local() const override { return true; }

 private:
  BriefMutex mutex_;
  std::map<std::string, Bytes> objects_;
};

}  // namespace

std::shared_ptr<Store> memory_store() { return std::make_shared<MemoryStore>(); }

}  // namespace weightpulse
