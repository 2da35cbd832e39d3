#include "stream/subscribe/engine_load.h"

#include "base/text.h"
#include "checkpoint/save.h"
#include "patch/collector.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

constexpr std::string_view kChangesName = ".weightpulse.patch";

class DirectHolder final : public Holder {
 public:
  DirectHolder(const StreamContext& context, EngineLoad& load, HeldOutline held)
      : context_(context), load_(load), held_(std::move(held)) {}

  void attach(const Record& wanted, const std::optional<Version>& committed) override {
    load_.start(context_, wanted, held_(committed));
    check_absolute(wanted.codec);
  }

  RouteFinder::Needs needs() const override {
    return [wants = load_.wants](const std::string& name, const Cell& /*range*/) {
      return !wants || wants(name);
    };
  }

  /// The engine's memory cannot be read, so it is taken on trust.
  std::optional<Digest> measure() override {
    return load_.held ? std::optional(load_.held->version.digest) : std::nullopt;
  }

  void prepare(const std::vector<Patch>& patches) override {
    load_.take_outline(patches.back().container().index());
    if (!patches.front().base()) {
      load_.verified = Verified::kTensors;
      load_.weights = std::make_unique<PatchedSource>(nullptr, patches);
      return;
    }
    for (const Patch& patch : patches) check_absolute(patch.codec());
    load_.changes.emplace(patches);
  }

  void finish(const Synced& /*synced*/, uint64_t /*highest*/) override { load_.select(); }

 private:
  void check_absolute(Codec codec) const {
    if (codec == Codec::kAbsolute) return;
    throw InvalidArgument(concat(context_.store().name(),
                                 " has relative patches, which need the old weights; ",
                                 "give a host_copy, or publish with the absolute codec"));
  }

  const StreamContext& context_;
  EngineLoad& load_;
  HeldOutline held_;
};

class HostCopyHolder final : public FolderHolder {
 public:
  HostCopyHolder(SyncedFolder& folder, EngineLoad& load, HeldOutline held)
      : FolderHolder(folder), load_(load), held_(std::move(held)) {}

  void attach(const Record& wanted, const std::optional<Version>& committed) override {
    load_.start(folder_.context(), wanted, held_(committed));
    FolderHolder::attach(wanted, committed);
    left_for_us_ = old_ && note_.version == wanted.version ? fitting_changes() : std::nullopt;
  }

  /// The rank that left the changes has just proved the copy.
  std::optional<Digest> measure() override {
    return left_for_us_ ? wanted_.version.digest : FolderHolder::measure();
  }

  void prepare(const std::vector<Patch>& patches) override {
    FolderHolder::prepare(patches);
    if (!patches.front().base()) return;
    write_patch_file(old_.get(), PatchedSource(old_.get(), patches), Codec::kAbsolute,
                     folder_.path() / kChangesName, load_.execution);
  }

  void finish(const Synced& synced, uint64_t highest) override {
    if (!left_for_us_) FolderHolder::finish(synced, highest);
    load_.verified = Verified::kDigest;
    load_.weights = open_weights();
    if (!load_.weights) throw IoError(concat("cannot read the host copy ", folder_.path()));
    if (const std::optional<Patch> changes = left_for_us_ ? left_for_us_ : fitting_changes()) {
      load_.take_outline(load_.changes.emplace(std::span(&*changes, 1)).last());
    } else {
      load_.target.schema = load_.weights->schema();
      load_.target.crcs = scan_crcs(*load_.weights, load_.execution);
      check_rebuilt(digest_of(load_.target.schema, load_.target.crcs), wanted_.version);
    }
    check_same_schema(load_.target.schema, "the stream", load_.weights->schema(), "the host copy");
    load_.select();
  }

 private:
  /// The patch in the folder, if it is sound and leads from the engine's version to the wanted one.
  std::optional<Patch> fitting_changes() const {
    if (!load_.held) return std::nullopt;
    try {
      Patch patch = Patch::open(folder_.path() / kChangesName);
      if (patch.codec() != Codec::kAbsolute || patch.base() != load_.held->version.digest ||
          patch.target() != wanted_.version.digest)
        return std::nullopt;
      patch.verify();
      return patch;
    } catch (const Error& error) {
      if (!is_bad_data(error)) throw;
      return std::nullopt;
    }
  }

  EngineLoad& load_;
  HeldOutline held_;
  std::optional<Patch> left_for_us_;
};

}  // namespace

std::unique_ptr<Holder> direct_holder(const StreamContext& context, EngineLoad& load,
                                      HeldOutline held) {
  return std::make_unique<DirectHolder>(context, load, std::move(held));
}

std::unique_ptr<Holder> host_copy_holder(SyncedFolder& folder, EngineLoad& load, HeldOutline held) {
  return std::make_unique<HostCopyHolder>(folder, load, std::move(held));
}

void EngineLoad::start(const StreamContext& context, const Record& wanted,
                       const std::shared_ptr<const Outline>& from) {
  if (from) check_stream_schema(context, wanted, from->schema);
  *this = {context.execution(), std::move(wants), from, from ? *from : Outline()};
  target.version = wanted.version;
}

void EngineLoad::take_outline(const Index& index) {
  target.schema = index.schema;
  target.crcs = index.crcs;
}

void EngineLoad::select() {
  const Schema& schema = target.schema;
  if (held) check_same_schema(held->schema, "the engine", schema, "the update");
  std::vector<size_t> changed;
  std::vector<Range> whole;
  uint64_t bytes = 0;
  for (size_t t = 0; t < schema.size(); ++t) {
    if ((held && held->crcs[t] == target.crcs[t]) || (wants && !wants(schema[t].name))) continue;
    tensors.push_back(schema[t]);
    bytes += schema[t].bytes();
    if (changes && !gives_whole(*changes, t)) {
      changed.push_back(t);
      sparse[t];
    } else if (verified != Verified::kDigest) {
      whole.push_back(whole_tensor(schema, t));
    }
  }
  std::ranges::sort(tensors, natural_less, &TensorInfo::name);
  parallel_for(changed.size(), threads_for(execution, bytes), [&](size_t i, unsigned /*worker*/) {
    sparse.at(changed[i]) = collect(*changes, changed[i]);
  });
  if (!weights && changes) weights = std::make_unique<DenseTensors>(*changes);
  if (!whole.empty()) prove(whole);
}

void EngineLoad::prove(const std::vector<Range>& ranges,
                       const std::function<void(const Cell&, ByteView)>& visit) const {
  const std::vector<uint64_t> found =
      scan_crcs(RangeSource(*weights, ranges), execution, "verifying", visit);
  for (size_t r = 0; r < ranges.size(); ++r) {
    if (found[r] == target.crcs[ranges[r].tensor]) continue;
    throw CorruptData(concat("tensor ", quote(target.schema[ranges[r].tensor].name),
                             " does not match the digest of version ", target.version.sequence));
  }
}

size_t EngineLoad::find(std::string_view name) const {
  const std::optional<size_t> t = find_tensor(target.schema, name);
  if (!t) throw NotFound(concat("the update has no tensor ", quote(name)));
  return *t;
}

}  // namespace weightpulse
