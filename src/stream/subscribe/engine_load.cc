#include "stream/subscribe/engine_load.h"

#include "base/text.h"
#include "patch/collector.h"

namespace weightpulse {
namespace {

class DirectHolder final : public Holder {
 public:
  DirectHolder(const StreamContext& context, EngineLoad& load, HeldManifest held)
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

  /// The engine's memory cannot be read, so the last committed version is assumed.
  std::optional<Digest> measure() override {
    return load_.held ? std::optional(load_.held->version.digest) : std::nullopt;
  }

  void prepare(const std::vector<Patch>& patches) override {
    load_.take_patches(patches);
    if (load_.weights) {
      load_.verified = Verified::kTensors;
      load_.changes.reset();
      return;
    }
    for (const Patch& patch : patches) check_absolute(patch.codec());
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
  HeldManifest held_;
};

}  // namespace

std::unique_ptr<Holder> direct_holder(const StreamContext& context, EngineLoad& load,
                                      HeldManifest held) {
  return std::make_unique<DirectHolder>(context, load, std::move(held));
}

void EngineLoad::start(const StreamContext& context, const Record& wanted,
                       const std::shared_ptr<const VersionManifest>& from) {
  if (from) check_stream_schema(context, wanted, from->schema);
  *this = {context.execution(), std::move(wants), from, from ? *from : VersionManifest()};
  target.version = wanted.version;
}

void EngineLoad::take_patches(const std::vector<Patch>& patches) {
  const Index& last = changes.emplace(patches).last();
  target.schema = last.schema;
  target.crcs = last.crcs;
  if (!patches.front().base()) weights = std::make_unique<PatchedSource>(nullptr, patches);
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

TensorChanges EngineLoad::whole(size_t t) const {
  TensorChanges found = {target.schema[t], true, {}, Bytes(target.schema[t].bytes())};
  prove({whole_tensor(target.schema, t)}, [&](const Cell& cell, ByteView bytes) {
    std::ranges::copy(bytes, &found.values[cell.offset]);
  });
  return found;
}

size_t EngineLoad::find(std::string_view name) const {
  const std::optional<size_t> t = find_tensor(target.schema, name);
  if (!t) throw NotFound(concat("the update has no tensor ", quote(name)));
  return *t;
}

}  // namespace weightpulse
