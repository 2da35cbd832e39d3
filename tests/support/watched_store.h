#pragma once

#include <atomic>

#include "support/model.h"

namespace weightpulse::test {

/// Counts what passes to another store, and lets a test fail, delay or add to any call.
class WatchedStore final : public Store {
 public:
  using Hook = std::function<void(std::string_view call, const std::string& key)>;

  explicit WatchedStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}

  Hook before = [](std::string_view, const std::string&) {};
  Hook after = before;
  bool is_far = false;
  std::atomic<uint64_t> read_bytes = 0;
  std::atomic<uint64_t> written_bytes = 0;

  void redirect(std::shared_ptr<Store> inner) { inner_ = std::move(inner); }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
    auto bytes = watched("get", key, [&] { return inner_->get(key, options); });
    read_bytes += bytes ? bytes->size() : 0;
    return bytes;
  }
  void put(const std::string& key, const Blob& bytes) override {
    written_bytes += bytes.size();
    watched("put", key, [&] { return inner_->put(key, bytes), true; });
  }
  bool create(const std::string& key, const Blob& bytes) override {
    written_bytes += bytes.size();
    return watched("create", key, [&] { return inner_->create(key, bytes); });
  }
  void remove(const std::string& key) override {
    watched("remove", key, [&] { return inner_->remove(key), true; });
  }
  std::vector<std::string> list(const std::string& folder) override {
    return watched("list", folder, [&] { return inner_->list(folder); });
  }
  std::string name() const override { return inner_->name(); }
  bool is_local() const override { return !is_far; }

 private:
  template <typename Call>
  std::invoke_result_t<Call> watched(std::string_view name, const std::string& key, Call call) {
    before(name, key);
    auto result = call();
    after(name, key);
    return result;
  }

  std::shared_ptr<Store> inner_;
};

/// Every key of a stream.
inline std::vector<std::string> keys_of(Store& store) {
  std::vector<std::string> keys;
  for (const char* key : {"head", "catalog", "tag-list"}) {
    if (store.get(key, {})) keys.emplace_back(key);
  }
  for (const char* folder : {"objects", "versions", "catalogs", "tags", "moves"}) {
    std::ranges::copy(store.list(folder), std::back_inserter(keys));
  }
  return keys;
}

inline Bytes read_key(Store& store, const std::string& key) {
  return store.get(key, {}).value_or(Bytes());
}

inline std::shared_ptr<Store> copy_of(Store& store) {
  auto copy = memory_store();
  for (const std::string& key : keys_of(store)) copy->put(key, BlobView(read_key(store, key)));
  return copy;
}

/// A subscriber with weights of its own, which start as noise unless they are given.
struct Worker {
  Worker(const std::shared_ptr<Store>& store, const Model& like, SubscriberOptions options = {})
      : model(scrambled(like, 99)),
        subscriber(store, model.target(), listening(std::move(options))) {}

  /// Overwrites the weights behind the subscriber's back.
  void hold(const Model& other) {
    for (const auto& [name, tensor] : other.tensors)
      std::ranges::copy(tensor.bytes, model[name].begin());
  }
  uint64_t sequence() const { return subscriber.version().value_or(Version()).sequence; }

  std::string warnings;
  Model model;
  Subscriber subscriber;

 private:
  SubscriberOptions listening(SubscriberOptions options) {
    options.stream.warn = [this](const std::string& message) { warnings += message + "\n"; };
    return options;
  }
};

/// Publishes `count` more steps of `trainer`, labelled from `first`, and returns each one's
/// weights.
inline std::vector<Model> train(Publisher& publisher, Trainer& trainer, int count, int first = 0) {
  std::vector<Model> models;
  for (int step = first; step < first + count; ++step)
    publisher.publish(models.emplace_back(trainer.step()).view(), step);
  return models;
}

}  // namespace weightpulse::test
