#include "stream/publish/writer.h"

namespace weightpulse {

class Publisher::Impl : public Writer {
  using Writer::Writer;
};

void Publisher::Delete::operator()(Impl* impl) const {
  if (!impl->in_forked_child()) delete impl;
}

Publisher::Publisher(std::shared_ptr<Store> store, PublisherOptions options) {
  const auto backlog =
      options.keep_every_step ? Writer::Backlog::kOneStep : Writer::Backlog::kCoalesce;
  std::unique_ptr<Baseline> baseline = snapshot_baseline(options.diff_on_device);
  impl_.reset(new Impl(std::move(store), std::make_shared<Group>(), std::move(options), backlog,
                       std::move(baseline)));
}
Publisher::Publisher(Publisher&&) noexcept = default;
Publisher& Publisher::operator=(Publisher&&) noexcept = default;
Publisher::~Publisher() = default;

Published Publisher::publish(const Weights& weights, int64_t step, bool anchor) {
  return publish(weights, step, anchor, {});
}

Published Publisher::publish(const Weights& weights, int64_t step, bool anchor,
                             std::string_view metadata) {
  return impl_->publish([&](const Cast& cast) { return Share(weights, cast); }, step, anchor,
                        metadata, identity_of(weights));
}

Published Publisher::publish(const std::function<void(Intake&)>& fill, int64_t step, bool anchor) {
  return publish(fill, step, anchor, {});
}

Published Publisher::publish(const std::function<void(Intake&)>& fill, int64_t step, bool anchor,
                             std::string_view metadata) {
  return impl_->publish_in_turn(fill, step, anchor, metadata);
}

std::optional<Version> Publisher::flush() { return impl_->flush(); }

std::vector<WorkerStatus> Publisher::workers() { return impl_->workers(); }

bool Publisher::wait_for(uint64_t sequence, std::optional<uint64_t> workers, Seconds timeout) {
  return impl_->wait_for(sequence, workers, timeout);
}

uint64_t Publisher::backlog() const { return impl_->backlog(); }

void Publisher::describe(ModelDescription model) { impl_->describe(std::move(model)); }

const std::vector<TensorInfo>& Publisher::found_tensors() const { return impl_->found_tensors(); }

class ShardedPublisher::Impl : public Writer {
  using Writer::Writer;
};

void ShardedPublisher::Delete::operator()(Impl* impl) const {
  if (!impl->in_forked_child()) delete impl;
}

ShardedPublisher::ShardedPublisher(const std::shared_ptr<Store>& store, Ranks ranks,
                                   PublisherOptions options)
    : ShardedPublisher(store, std::make_shared<Group>(std::move(ranks)), std::move(options)) {}
ShardedPublisher::ShardedPublisher(const std::shared_ptr<Store>& store,
                                   std::shared_ptr<Group> group, PublisherOptions options) {
  std::unique_ptr<Baseline> baseline = snapshot_baseline(options.diff_on_device);
  const auto backlog =
      options.keep_every_step ? Writer::Backlog::kNone : Writer::Backlog::kCoalesce;
  impl_.reset(new Impl(store, std::move(group), std::move(options), backlog, std::move(baseline)));
}
ShardedPublisher::ShardedPublisher(ShardedPublisher&&) noexcept = default;
ShardedPublisher& ShardedPublisher::operator=(ShardedPublisher&&) noexcept = default;
ShardedPublisher::~ShardedPublisher() = default;

Published ShardedPublisher::publish(const std::vector<Shard>& shards, int64_t step, bool anchor) {
  return publish(shards, step, anchor, {});
}

Published ShardedPublisher::publish(const std::vector<Shard>& shards, int64_t step, bool anchor,
                                    std::string_view metadata) {
  return impl_->publish([&](const Cast& cast) { return Share(shards, cast); }, step, anchor,
                        metadata);
}

Published ShardedPublisher::publish_in_turn(const std::function<void(ShardIntake&)>& fill,
                                            int64_t step, bool anchor) {
  return publish_in_turn(fill, step, anchor, {});
}

Published ShardedPublisher::publish_in_turn(const std::function<void(ShardIntake&)>& fill,
                                            int64_t step, bool anchor, std::string_view metadata) {
  return impl_->publish_in_turn(fill, step, anchor, metadata);
}

std::optional<Version> ShardedPublisher::flush() { return impl_->flush(); }

std::vector<WorkerStatus> ShardedPublisher::workers() { return impl_->workers(); }

bool ShardedPublisher::wait_for(uint64_t sequence, std::optional<uint64_t> workers,
                                Seconds timeout) {
  return impl_->wait_for(sequence, workers, timeout);
}

uint64_t ShardedPublisher::backlog() const { return impl_->backlog(); }

void ShardedPublisher::describe(ModelDescription model) { impl_->describe(std::move(model)); }

const std::vector<TensorInfo>& ShardedPublisher::found_tensors() const {
  return impl_->found_tensors();
}

}  // namespace weightpulse
