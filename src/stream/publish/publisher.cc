#include "stream/publish/writer.h"

namespace weightpulse {

class Publisher::Impl : public Writer {
 public:
  /// `in_order` is the Backlog policy to use if the stream must keep every step.
  Impl(std::shared_ptr<Store> store, std::shared_ptr<Group> group, const PublisherOptions& options,
       Backlog in_order)
      : Writer(std::move(store), std::move(group), options,
               options.keep_every_step ? in_order : Backlog::kCoalesce,
               snapshot_baseline(options.diff_on_device)) {}
};

void Publisher::Delete::operator()(Impl* impl) const {
  if (!impl->in_forked_child()) delete impl;
}

Publisher::Publisher(std::shared_ptr<Store> store, const PublisherOptions& options)
    : impl_(new Impl(std::move(store), std::make_shared<Group>(), options,
                     Writer::Backlog::kOneStep)) {}
Publisher::Publisher(std::shared_ptr<Store> store, std::shared_ptr<Group> group,
                     const PublisherOptions& options)
    : impl_(new Impl(std::move(store), std::move(group), options, Writer::Backlog::kNone)) {}
Publisher::Publisher(Publisher&&) noexcept = default;
Publisher& Publisher::operator=(Publisher&&) noexcept = default;
Publisher::~Publisher() = default;

Published Publisher::publish(const Weights& weights, int64_t step, const PublishOptions& options) {
  return impl_->publish([&](const Cast& cast) { return Share(weights, cast); }, step, options,
                        identity_of(weights));
}

Published Publisher::publish(const std::function<void(Intake&)>& fill, int64_t step,
                             const PublishOptions& options) {
  return impl_->publish_streaming(fill, step, options);
}

std::optional<Version> Publisher::flush() { return impl_->flush(); }

std::vector<WorkerStatus> Publisher::workers() { return impl_->workers(); }

bool Publisher::wait_for(uint64_t sequence, std::optional<uint64_t> workers, Seconds timeout) {
  return impl_->wait_for(sequence, workers, timeout);
}

uint64_t Publisher::backlog() const { return impl_->backlog(); }

void Internal::describe(Publisher& publisher, ModelDescription model) {
  publisher.impl_->describe(std::move(model));
}

const std::vector<TensorInfo>& Internal::found_tensors(const Publisher& publisher) {
  return publisher.impl_->found_tensors();
}

ShardedPublisher::ShardedPublisher(std::shared_ptr<Store> store, Ranks ranks,
                                   const PublisherOptions& options)
    : Publisher(std::move(store), std::make_shared<Group>(std::move(ranks)), options) {}
ShardedPublisher::ShardedPublisher(std::shared_ptr<Store> store, std::shared_ptr<Group> group,
                                   const PublisherOptions& options)
    : Publisher(std::move(store), std::move(group), options) {}

Published ShardedPublisher::publish(const std::vector<Shard>& shards, int64_t step,
                                    const PublishOptions& options) {
  return impl_->publish([&](const Cast& cast) { return Share(as_tensors(shards), cast); }, step,
                        options);
}

}  // namespace weightpulse
