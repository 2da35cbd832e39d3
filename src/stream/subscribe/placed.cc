#include <weightpulse/placement.h>

#include "base/error.h"
#include "base/text.h"
#include "group/collectives.h"
#include "placed/weights.h"
#include "stream/read/reader.h"
#include "stream/subscribe/host_copy.h"

namespace weightpulse {
namespace {

using Crcs = std::vector<uint64_t>;

/// Only learns which version a request means.
class Lookout final : public Holder {
 public:
  void attach(const Record& record, const std::optional<Version>& /*committed*/) override {
    wanted = record;
  }
  std::optional<Digest> measure() override { return wanted.version.digest; }
  void prepare(const std::vector<Patch>& /*patches*/) override {}
  void finish(const Synced& /*synced*/, uint64_t /*highest*/) override {}

  Record wanted;
};

/// The holder for placed memory. Ranks must measure and prove that together, so it is told the
/// digest, and leaves the patches in `load`.
class PlacedHolder final : public Holder {
 public:
  PlacedHolder(const StreamContext& context, EngineLoad& load, const std::optional<Digest>& held,
               RouteFinder::Needs needs)
      : context_(context), load_(load), held_(held), needs_(std::move(needs)) {}

  void attach(const Record& wanted, const std::optional<Version>& /*committed*/) override {
    load_.start(context_, wanted, nullptr);
  }
  RouteFinder::Needs needs() const override { return needs_; }
  std::optional<Digest> measure() override { return held_; }
  void prepare(const std::vector<Patch>& patches) override {
    load_.take_outline(load_.changes.emplace(patches).last());
    if (!patches.front().base()) load_.weights = std::make_unique<PatchedSource>(nullptr, patches);
  }
  void finish(const Synced& /*synced*/, uint64_t /*highest*/) override {}

 private:
  const StreamContext& context_;
  EngineLoad& load_;
  std::optional<Digest> held_;
  RouteFinder::Needs needs_;
};

}  // namespace

/// What a fetch has prepared.
struct Prepared {
  enum Kind : uint8_t { kEmpty, kInPlace, kComplete };

  Kind kind = kInPlace;
  EngineLoad load;
  Reader::Ticket ticket;
  Staged staged;
  TensorCrcs measured;
  uint64_t serial = 0;
};

class PlacedSubscriber::Impl {
 public:
  Impl(std::shared_ptr<Store> store, std::shared_ptr<PlacedModel> model, PlacedOptions options,
       std::shared_ptr<Group> group)
      : reader(std::move(store), for_rank(std::move(options.subscriber), group.get()),
               options.host_copy),
        model_(std::move(model)),
        group_(std::move(group)),
        first_path_(expand_home(options.started_from)) {
    if (!model_ || !group_) throw InvalidArgument("the model or the group is null");
    if (!options.host_copy.empty())
      host_copy_.emplace(context(), options.host_copy, SyncedFolder::Use::kHostCopy);
  }

  bool fetch(Prepared& update, Seconds timeout, const Wanted& wanted) {
    const auto lock = busy_.acquire();
    written_edits_ = {};
    std::optional<Record> record;
    together([&] {
      size_ = agree(*group_, "request", [&](WireWriter& out) {
        out.varint(wanted.sequence.value_or(0));
        out.fixed(wanted.complete);
        out.fixed(host_copy_.has_value());
      });
      record = find_version(timeout, wanted);
      if (!record) return;
      update.serial = ++serial_;
      const auto started = Clock::now();
      attach(read_schema_of(*record));
      prepare(update, *record, weights_->has_loader() && (wanted.complete || is_mixed_));
      update.ticket.synced.prepare = Clock::now() - started - update.ticket.synced.download;
    });
    return record.has_value();
  }

  void commit(Prepared& update) {
    const auto lock = busy_.acquire();
    if (update.serial != serial_)
      throw Conflict(concat("the update to version ", update.ticket.synced.version.sequence,
                            " is stale, since another call came after it; fetch again"));
    ++serial_;
    try {
      together([&] { reader.commit(update.ticket, [&] { write(update); }); });
    } catch (...) {
      reader.forget();
      is_mixed_ = true;
      throw;
    }
    reader.announce(update.ticket);
    is_mixed_ = false;
    if (update.kind != Prepared::kEmpty && !update.ticket.synced.repaired) repairs_.clear();
    written_ = std::make_shared<Outline>(std::move(update.load.target));
    written_edits_ = std::move(update.staged.on_gpus);
    update.staged = {};
    update.load = {};
  }

  Proof prove() {
    const auto lock = busy_.acquire();
    written_edits_ = {};
    if (!reader.version()) throw BaseMismatch("the model holds no version");
    together([&] {
      attach(weights_->schema());
      const TensorCrcs measured = weights_->measure();
      weights_->accept(measured, &written_->crcs);
      const std::vector<size_t> damaged = weights_->differing(measured, written_->crcs);
      if (damaged.empty()) return;
      ++serial_;
      reader.forget();
      throw BaseMismatch(describe_damage(damaged));
    });
    return weights_->proof();
  }

  Reader reader;

 private:
  static SubscriberOptions for_rank(SubscriberOptions options, const Group* group) {
    if (group != nullptr && group->rank() != 0) options.name.clear();
    return options;
  }
  void together(const std::function<void()>& work) {
    reader.reporter().watch([&] { group_->together(work); });
  }
  const StreamContext& context() const { return reader.context(); }

  std::optional<Record> look_for(const Reader::Request& request) {
    std::optional<Record> record;
    run_patiently(*group_, size_, [&] {
      Lookout lookout;
      if (reader.fetch(lookout, request)) record = lookout.wanted;
    });
    return record;
  }

  std::optional<Record> find_version(Seconds timeout, const Wanted& wanted) {
    // How long one rank's relay or cache may lag behind another's.
    constexpr Seconds kLag{30};
    const bool is_news = !wanted.sequence && !wanted.complete;
    std::optional<Record> record =
        look_for({is_news ? Reader::Request::kNews : Reader::Request::kAfresh,
                  timeout,
                  {},
                  wanted.sequence});
    const auto [oldest, newest] = std::ranges::minmax(
        exchange_values<uint64_t>(*group_, record ? record->version.sequence : 0));
    if (oldest != newest) record = look_for({Reader::Request::kAfresh, kLag, {}, newest});
    if (record)
      agree(*group_, "stream", [&](WireWriter& out) { out.fixed(record->version.digest); });
    return record;
  }

  Schema read_schema_of(const Record& record) {
    if (weights_ && is_schema_of(record, weights_->schema())) return weights_->schema();
    return read_schema(context(), record);
  }

  /// Finds the placements, unless those that are known still hold.
  void attach(const Schema& wanted) {
    const bool is_same = weights_ && weights_->schema() == wanted;
    if (!on_any_rank(*group_, !is_same || model_->has_moved())) return;
    const Schema schema = wanted;  // NOLINT(performance-unnecessary-copy-initialization)
    const std::shared_ptr<const Outline> written = std::exchange(written_, nullptr);
    std::map<std::string, Bytes> copies;
    if (is_same) copies = std::move(weights_->copies());
    weights_.reset();
    if (!first_ && !first_path_.empty()) first_ = open_first();
    try {
      group_->together([&] {
        weights_ = std::make_unique<PlacedWeights>(
            *group_, schema, model_->place(schema, first_ ? first_->schema() : Schema()), findings_,
            first_.get(), context().execution());
      });
    } catch (...) {
      weights_.reset();
      reader.forget();
      throw;
    }
    for (auto& [name, bytes] : weights_->copies()) {
      if (copies.contains(name)) std::ranges::copy(copies[name], bytes.begin());
    }
    if (is_same) written_ = written;
    if (!is_same) reader.forget();
  }

  /// Without it, a stream that does not fit or a reload that goes wrong could pass unseen.
  std::unique_ptr<CheckpointFiles> open_first() const {
    try {
      return std::make_unique<CheckpointFiles>(first_path_);
    } catch (const Error& error) {
      throw_error(error.kind(),
                  concat("cannot read the checkpoint that the model started from: ", error.what()));
    }
  }

  /// It first trusts the version that it holds, since staging proves that anyway.
  void prepare(Prepared& update, const Record& record, bool is_complete) {
    PlacedWeights& weights = *weights_;
    const bool is_held = reader.version().has_value();
    const bool is_news = !is_held || written_->version != record.version;
    if (!is_complete && is_held && is_news && weights.is_proved()) {
      download(update, record, written_->crcs);
      if (stage(update)) return;
    }
    const TensorCrcs measured = update.measured = weights.measure();
    const Crcs* known = written_ ? &written_->crcs : nullptr;
    const std::vector<size_t> damaged =
        known != nullptr ? weights.differing(measured, *known) : std::vector<size_t>();
    if (is_held && damaged.empty() && !is_news && !is_complete) {
      update.kind = Prepared::kEmpty;
      update.load.target = *written_;
      Lookout lookout;
      update.ticket = reader.fetch(lookout, request_for(record)).value_or(Reader::Ticket());
      return;
    }
    if (!damaged.empty()) {
      reader.forget();
      repairs_.note(context(), describe_damage(damaged));
      // Whatever replaced most of them may not have spared the padding between them.
      is_complete |= weights.has_loader() && 2 * damaged.size() > weights.schema().size();
    }
    const bool may_be_in_place = !is_complete && weights.first_rearranged() == nullptr;
    download(update, record, may_be_in_place ? weights.fill_in(measured, known) : Crcs());
    update.ticket.synced.repaired = !damaged.empty();
    if (may_be_in_place) {
      // Patches that start from the measured digest prove it as well as a checkpoint does.
      const bool is_found = !host_copy_ && !on_any_rank(*group_, update.ticket.synced.from_anchor);
      weights.accept(measured, is_found ? nullptr : &update.load.target.crcs);
      if (weights.is_proved() && stage(update)) return;
      if (weights.is_proved())
        throw CorruptData(concat("version ", record.version.sequence,
                                 " does not rebuild to its digest in the model"));
      if (on_any_rank(*group_, !update.load.weights)) download(update, record, {});
    }
    prepare_complete(update);
  }

  static Reader::Request request_for(const Record& record) {
    return {.kind = Reader::Request::kAfresh, .sequence = record.version.sequence};
  }

  /// Fills the load, for a model that has these `crcs`, or with none for any model.
  void download(Prepared& update, const Record& record, const Crcs& crcs) {
    const std::optional<Digest> held =
        crcs.empty() ? std::nullopt : std::optional(digest_of(weights_->schema(), crcs));
    update.staged = {};
    EngineLoad& load = update.load = {};
    load.wants = [](const std::string& /*name*/) { return false; };
    if (!host_copy_ && weights_->first_rearranged() == nullptr) check_codec(record.codec);
    run_patiently(*group_, size_, [&] {
      const std::unique_ptr<Holder> holder =
          host_copy_
              ? host_copy_holder(
                    *host_copy_, load, [this](const auto& /*committed*/) { return written_; },
                    first_ ? first_path_ : fs::path())
              : std::make_unique<PlacedHolder>(context(), load, held, needs(held.has_value()));
      update.ticket = reader.fetch(*holder, request_for(record)).value_or(Reader::Ticket());
    });
    if (update.ticket.synced.version != record.version)
      throw Conflict(concat("version ", record.version.sequence, " changed while it was fetched"));
    if (load.target.schema.empty()) {
      // There was nothing to download, so what the model holds is the version.
      load.target.schema = weights_->schema();
      load.target.crcs = crcs;
    }
    weights_->check_twins(load.target.crcs);
    if (!load.weights && load.changes) {
      for (const Patch& patch : load.changes->patches()) check_codec(patch.codec());
    }
  }

  void check_codec(Codec codec) const {
    const std::optional<size_t> t = weights_->memory().partly_held();
    if (codec == Codec::kAbsolute || !t) return;
    throw InvalidArgument(concat(context().store().name(),
                                 " has relative patches, which need the old weights, but a rank "
                                 "holds only a part of tensor ",
                                 quote(weights_->schema()[*t].name),
                                 "; give a host_copy, or publish with the absolute codec"));
  }

  /// A complete load takes whole tensors, but changes in place only the cells that are held here.
  RouteFinder::Needs needs(bool may_be_in_place) const {
    if (size_ == 1) return {};
    const auto cells = std::make_shared<std::set<std::pair<std::string, uint64_t>>>();
    const bool is_whole = !may_be_in_place || !weights_->is_proved();
    if (is_whole) {
      for (const std::string& name : weights_->names_to_load()) cells->emplace(name, 0);
    } else {
      for (const Cell& cell : weights_->memory().cells())
        cells->emplace(weights_->schema()[cell.tensor].name, cell.offset / kCellBytes);
    }
    return [=](const std::string& name, const Cell& range) {
      return cells->contains({name, is_whole ? 0 : range.offset / kCellBytes});
    };
  }

  /// Returns whether the changes would give every rank the version.
  bool stage(Prepared& update) {
    const EngineLoad& load = update.load;
    // A host copy is read only if the changes that lie beside it will not do.
    const bool has_changes =
        load.changes && load.changes->first().base && (!load.weights || update.measured.empty());
    const Renewal renewal =
        has_changes ? Renewal{.chain = &*load.changes} : Renewal{.source = load.weights.get()};
    const Staged* staged = nullptr;
    try {
      staged = &(update.staged = weights_->memory().stage(renewal, context().execution()));
    } catch (const CorruptData&) {
      // Against the wrong weights, a sound relative patch does not decode either.
      if (!update.measured.empty() || renewal.chain == nullptr) throw;
    }
    const std::optional<TensorCrcs> predicted = weights_->predict(staged);
    if (!predicted || !weights_->differing(*predicted, load.target.crcs).empty()) return false;
    if (written_ && update.measured.empty()) {
      // New bytes that do not depend on the old ones repair those in passing.
      const std::vector<size_t> damaged =
          weights_->differing(weights_->held_before(update.staged), written_->crcs);
      if (2 * damaged.size() > weights_->schema().size()) return false;
      update.ticket.synced.repaired = !damaged.empty();
      if (!damaged.empty()) repairs_.note(context(), describe_damage(damaged));
    }
    return true;
  }

  /// Proves each tensor now, so that none fails during the pause.
  void prepare_complete(Prepared& update) const {
    update.kind = Prepared::kComplete;
    const EngineLoad& load = update.load;
    if (const TensorInfo* tensor = weights_->first_rearranged()) {
      context().warn_once(
          UnsupportedFormat(concat("the model converts or rearranges tensor ", quote(tensor->name),
                                   ", which is ", describe(*tensor), " in the stream")),
          host_copy_ ? "every update is a complete load"
                     : "every update is a complete load, and without a host_copy needs an anchor");
    }
    if (host_copy_) return;
    std::vector<Range> ranges;
    for (const std::string& name : weights_->names_to_load())
      ranges.push_back(whole_tensor(load.target.schema, load.find(name)));
    load.prove(ranges);
  }

  void write(Prepared& update) {
    if (update.kind == Prepared::kEmpty) return;
    if (update.kind == Prepared::kComplete) {
      load_completely(update);
      return;
    }
    if (model_->has_moved()) throw Conflict("the model's memory has moved since the fetch");
    weights_->memory().write(update.staged, context().execution());
    std::vector<std::string> names;
    for (const auto& [name, bytes] : weights_->copies()) names.push_back(name);
    std::ranges::sort(names, natural_less);
    const auto read = [&](const std::string& name) -> TensorChanges {
      return {weights_->schema()[update.load.find(name)], true, {}, weights_->copies().at(name)};
    };
    if (!names.empty()) model_->load(names, read, false);
    model_->refresh();
  }

  void load_completely(const Prepared& update) {
    const auto read = [&](const std::string& name) {
      TensorChanges tensor = update.load.whole(update.load.find(name));
      if (weights_->copies().contains(name))
        std::ranges::copy(tensor.values, weights_->copies()[name].begin());
      return tensor;
    };
    model_->load(weights_->names_to_load(), read, true);
    attach(weights_->schema());
    weights_->judge_load(update.measured, update.load.target.crcs);
  }

  std::string describe_damage(const std::vector<size_t>& damaged) const {
    return concat(
        "the model is no longer version ", written_->version.sequence, ": tensor ",
        quote(weights_->schema()[damaged.front()].name),
        damaged.size() > 1 ? concat(" and ", damaged.size() - 1, " more differ") : " differs");
  }

  const std::shared_ptr<PlacedModel> model_;
  const std::shared_ptr<Group> group_;
  const fs::path first_path_;
  Mutex busy_;  ///< Guards the rest.
  size_t size_ = 1;
  std::optional<SyncedFolder> host_copy_;
  std::unique_ptr<CheckpointFiles> first_;
  Findings findings_;
  Repairs repairs_;
  std::unique_ptr<PlacedWeights> weights_;
  std::shared_ptr<const Outline> written_;  ///< By the last commit that ended well.
  bool is_mixed_ = false;                   ///< A commit has failed since.
  uint64_t serial_ = 0;
  GpuReplay written_edits_;  ///< Freeing them would lengthen the pause, so the next call does.
};

struct PlacedUpdate::State : Prepared {
  std::shared_ptr<PlacedSubscriber::Impl> subscriber;
};

PlacedSubscriber::PlacedSubscriber(std::shared_ptr<Store> store, std::shared_ptr<PlacedModel> model,
                                   PlacedOptions options, std::shared_ptr<Group> group)
    : impl_(std::make_shared<Impl>(std::move(store), std::move(model), std::move(options),
                                   std::move(group))) {}

std::optional<PlacedUpdate> PlacedSubscriber::fetch(Seconds timeout, const Wanted& wanted) {
  PlacedUpdate update;
  update.state_ = std::make_shared<PlacedUpdate::State>();
  update.state_->subscriber = impl_;
  return impl_->fetch(*update.state_, timeout, wanted) ? std::optional(update) : std::nullopt;
}

Proof PlacedSubscriber::prove() { return impl_->prove(); }
void PlacedSubscriber::stop_download() { impl_->reader.stop_download(); }
std::optional<Version> PlacedSubscriber::version() const { return impl_->reader.version(); }

const Synced& PlacedUpdate::info() const { return state_->ticket.synced; }
bool PlacedUpdate::is_empty() const { return state_->kind == Prepared::kEmpty; }
bool PlacedUpdate::is_complete() const { return state_->kind == Prepared::kComplete; }
void PlacedUpdate::commit() const { state_->subscriber->commit(*state_); }

}  // namespace weightpulse
