#include "stream/subscribe/placed_holder.h"

#include "base/crypto.h"
#include "base/error.h"
#include "base/text.h"
#include "checkpoint/config_check.h"
#include "group/collectives.h"
#include "stream/format/untrained.h"
#include "stream/subscribe/host_copy.h"

namespace weightpulse {

namespace {

/// The checkpoint that a model started from is most likely the one that its stream starts from.
SubscriberOptions starting_from(const fs::path& checkpoint, SubscriberOptions subscriber) {
  if (subscriber.stream.start_from.empty()) subscriber.stream.start_from = checkpoint;
  return subscriber;
}

}  // namespace

PlacedState::PlacedState(std::shared_ptr<Store> store, std::shared_ptr<PlacedModel> placed_model,
                         PlacedOptions options, std::shared_ptr<Group> ranks)
    : model(std::move(placed_model)),
      group(std::move(ranks)),
      start_path(local_path(options.started_from)),
      frozen{.keep = options.frozen},
      reader(std::move(store), starting_from(options.started_from, std::move(options.subscriber)),
             options.host_copy, group) {
  if (!model || !group) throw InvalidArgument("the model or the group is null");
  if (!options.host_copy.empty())
    host_copy.emplace(reader.context(), options.host_copy, SyncedFolder::Use::kHostCopy);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the argument may belong to `weights`.
void PlacedState::place(Schema schema, bool has_new_findings) {
  const bool is_same = weights && weights->schema() == schema;
  if (!on_any_rank(*group, !is_same || has_new_findings || model->has_moved())) return;
  const std::shared_ptr<const VersionManifest> last = std::exchange(written, nullptr);
  std::map<std::string, Bytes> copies;
  if (is_same) copies = std::move(weights->copies());
  weights.reset();
  try {
    group->together([&] {
      // Without this checkpoint, a stream that does not fit or a wrong reload could pass unseen.
      try {
        if (!start && !start_path.empty()) start = std::make_unique<CheckpointFiles>(start_path);
      } catch (const Error& error) {
        throw_error(error.kind(), concat("cannot read the checkpoint that the model started from: ",
                                         error.what()));
      }
      weights =
          std::make_shared<PlacedWeights>(*group, schema, *model, findings, start.get(),
                                          host_copy.has_value(), reader.context().execution());
    });
  } catch (...) {
    weights.reset();
    reader.forget();
    throw;
  }
  for (auto& [name, bytes] : weights->copies()) {
    if (copies.contains(name)) std::ranges::copy(copies[name], bytes.begin());
  }
  if (is_same) written = last;
  if (!is_same) reader.forget();
}

void PlacedState::make_host_copy(const std::string& reason) {
  // A dense update replaces the copy's files, so there must be room for two.
  uint64_t room = 0;
  for (const TensorInfo& tensor : weights->schema()) room += 2 * tensor.bytes();
  try {
    group->together([&] {
      const fs::path parent = ScratchFolder::find_room(room);
      const std::vector<Bytes> names =
          exchange_written(*group, [](WireWriter& out) { out.sized(random_bytes(8)); });
      scratch.emplace(parent, to_hex(WireReader(names.front()).sized()));
    });
  } catch (...) {
    scratch.reset();
    throw;
  }
  if (!scratch) return;
  host_copy.emplace(reader.context(), scratch->path() / "model", SyncedFolder::Use::kHostCopy);
  if (!reason.empty())
    reader.context().warn(concat(reason, "; keeping a host copy in ", scratch->path()));
}

void PlacedState::check_frozen(const Record& wanted) {
  const auto is_named = [&](const std::string& name) { return frozen.keeps(name); };
  if (std::ranges::all_of(weights->frozen(), is_named)) return;
  const std::string content = wanted.untrained ? wanted.untrained->content : "";
  if (content != untrained.first) untrained = {};
  if (content != untrained.first && start) {
    CheckpointFiles own(start_path);
    own.show_only(list_untrained(own.schema(), weights->schema(),
                                 read_folder_files(reader.context(), wanted).side_files));
    if (untrained_content(scan(own, reader.context().execution())) == content)
      untrained = {content, own.schema()};
  }
  for (const std::string& name : weights->frozen()) {
    if (is_named(name) || find_tensor(untrained.second, name)) continue;
    throw SchemaMismatch(concat("the stream lacks tensor ", quote(name), ", which would keep the ",
                                "values that it started with; if it is not trained, name it in ",
                                "`frozen`, or publish with the model's folder as `files`"));
  }
}

void PlacedHolder::attach(const Record& wanted, const std::optional<Version>& committed) {
  wanted_ = wanted;
  is_committed_ = committed == wanted.version;
  plan_ = Plan::kPatchInPlace;
  measured_.clear();
  damaged_.clear();
  staged_ = {};
  shadowed_.clear();
  load_ = {};
  const bool is_known = state_.weights && is_schema_of(wanted, weights().schema());
  state_.place(is_known ? weights().schema() : read_schema(context(), wanted));
  state_.check_frozen(wanted);
  staged_for_ = state_.weights;
  if (!state_.host_copy) make_host_copy_if_needed();
}

void PlacedHolder::make_host_copy_if_needed() {
  const TensorInfo* whole = weights().first_needed_whole();
  const std::string reason =
      whole != nullptr
          ? concat("the model computes with tensor ", quote(whole->name), ", so it needs all of it")
          : codec_problem(wanted_.codec);
  if (on_any_rank(*state_.group, !reason.empty())) state_.make_host_copy(reason);
}

bool PlacedHolder::must_reload() const {
  return weights().has_loader() && (asks_for_reload_ || state_.has_failed_commit);
}

PlacedHolder::Plan PlacedHolder::plan_after_measuring() const {
  if (must_reload()) return Plan::kFullReload;
  if (is_committed_ && damaged_.empty()) return Plan::kNothing;
  // Whatever replaced most of the tensors may not have spared the padding between them.
  if (weights().has_loader() && 2 * damaged_.size() > weights().schema().size())
    return Plan::kFullReload;
  return weights().first_rearranged() != nullptr ? Plan::kFullReload : Plan::kPatchInPlace;
}

std::optional<Digest> PlacedHolder::measure() {
  // Changes that were staged against the committed version do not fit any other weights.
  staged_ = {};
  shadowed_.clear();
  load_ = {};
  measured_ = weights().measure();
  const std::vector<uint64_t>* known = state_.written ? &state_.written->crcs : nullptr;
  if (known != nullptr) damaged_ = weights().differing(measured_, *known);
  plan_ = plan_after_measuring();
  if (plan_ == Plan::kFullReload && known == nullptr) return std::nullopt;
  crcs_ = weights().fill_in(measured_, known);
  if (crcs_.empty()) return std::nullopt;
  const Digest digest = digest_of(weights().schema(), crcs_);
  if (plan_ == Plan::kPatchInPlace && digest == wanted_.version.digest) prove_placements(nullptr);
  return digest;
}

void PlacedHolder::prove_placements(const std::vector<uint64_t>* crcs) {
  weights().accept(measured_, crcs);
  if (!weights().is_proved()) plan_ = Plan::kFullReload;
}

std::unique_ptr<Holder> PlacedHolder::host_copy() {
  if (!state_.host_copy || plan_ == Plan::kNothing) return nullptr;
  staged_ = {};
  load_ = {.wants = [](const std::string& /*name*/) { return false; }};
  return host_copy_holder(
      *state_.host_copy, load_, [this](const auto& /*committed*/) { return state_.written; },
      state_.start_path);
}

/// A reload takes whole tensors, but changes in place need only the cells that this rank holds.
RouteFinder::Needs PlacedHolder::needs() const {
  if (state_.rank_count == 1) return {};
  const auto cells = std::make_shared<std::set<std::pair<std::string, uint64_t>>>();
  const bool is_whole = plan_ == Plan::kFullReload || !weights().is_proved();
  if (is_whole) {
    for (const std::string& name : weights().names_to_load()) cells->emplace(name, 0);
  } else {
    for (const Cell& cell : weights().memory().cells())
      cells->emplace(weights().schema()[cell.tensor].name, cell.offset / kCellBytes);
  }
  return [=](const std::string& name, const Cell& range) {
    return cells->contains({name, is_whole ? 0 : range.offset / kCellBytes});
  };
}

std::string PlacedHolder::codec_problem(Codec codec) const {
  const std::optional<size_t> t =
      codec == Codec::kAbsolute ? std::nullopt : weights().memory().partly_held();
  if (!t) return "";
  return concat(context().store().name(),
                " has relative patches, which need the old weights, but a rank holds only a part "
                "of tensor ",
                quote(weights().schema()[*t].name));
}

void PlacedHolder::prepare(const std::vector<Patch>& patches) {
  if (!state_.host_copy) {
    staged_ = {};
    load_.start(context(), wanted_, nullptr);
    load_.take_patches(patches);
    for (const Patch& patch : patches) {
      // The stream changed its codec on the way to the wanted version.
      if (const std::string problem = codec_problem(patch.codec());
          !load_.weights && !problem.empty())
        throw InvalidArgument(problem + "; give a host_copy");
    }
  }
  weights().check_ties(load_.target.crcs);
  if (plan_ == Plan::kPatchInPlace && !measured_.empty()) {
    // Patches that start from the measured digest prove the placements, as a checkpoint would.
    const bool is_found = !on_any_rank(*state_.group, load_.weights != nullptr);
    prove_placements(is_found ? nullptr : &load_.target.crcs);
  }
  if (plan_ == Plan::kFullReload || stage()) return;
  if (measured_.empty()) throw BaseMismatch("the patches do not fit them");
  throw CorruptData(
      concat("version ", wanted_.version.sequence, " does not rebuild to its digest in the model"));
}

bool PlacedHolder::stage() {
  // The host copy's tensors are read only if the patch stored beside them cannot be used.
  const bool has_changes =
      load_.changes && load_.changes->first().base && (!load_.weights || measured_.empty());
  const UpdateSource update_source = has_changes ? UpdateSource{.chain = &*load_.changes}
                                                 : UpdateSource{.source = load_.weights.get()};
  const Staged* staged = nullptr;
  try {
    staged = &(staged_ = weights().memory().stage(update_source, context().execution()));
  } catch (const CorruptData&) {
    // Even an intact relative patch may fail to decode against the wrong weights.
    if (!measured_.empty() || update_source.chain == nullptr) throw;
  }
  if (!weights().leads_to(staged, load_.target.crcs)) return false;
  shadowed_ = weights().shadows().stage(std::bind_front(&PlacedHolder::read_wanted, this),
                                        load_.target.crcs);
  if (!measured_.empty()) return true;
  // New bytes that do not depend on the old bytes have repaired any damage, so find out how much.
  damaged_ = weights().differing(weights().held_before(staged_), state_.written->crcs);
  return 2 * damaged_.size() <= weights().schema().size();
}

TensorChanges PlacedHolder::read_wanted(const std::string& name) const {
  const size_t t = load_.find(name);
  if (load_.weights) return load_.whole(t);
  // Each copy is a placement, so `stage` has proved what the update gives it.
  if (!weights().copies().contains(name))
    throw NotFound(concat("the model reads tensor ", quote(name), ", which is in no layer"));
  return {weights().schema()[t], true, {}, weights().memory().preview(staged_.update_source, t)};
}

void PlacedHolder::finish(const Synced& /*synced*/, uint64_t /*highest*/) {
  // If there was nothing to download, the model already holds the wanted version.
  if (load_.target.schema.empty()) load_.target = {wanted_.version, weights().schema(), crcs_};
  if (plan_ != Plan::kFullReload) return;
  if (const TensorInfo* tensor = weights().first_rearranged()) {
    context().warn_once(
        UnsupportedFormat(concat("the model converts or rearranges tensor ", quote(tensor->name),
                                 ", which is ", describe(*tensor), " in the stream")),
        "every update is a complete load");
  }
  if (state_.host_copy) return;
  // Each tensor is proved now, so that none fails during the pause.
  std::vector<Range> ranges;
  for (const std::string& name : weights().names_to_load())
    ranges.push_back(whole_tensor(load_.target.schema, load_.find(name)));
  load_.prove(ranges);
}

void PlacedHolder::write() {
  state_.has_failed_commit = true;
  state_.group->together([&] {
    if (plan_ == Plan::kPatchInPlace) write_in_place();
    if (plan_ == Plan::kFullReload) load_completely();
  });
  state_.has_failed_commit = false;
  state_.written = std::make_shared<VersionManifest>(std::move(load_.target));
  state_.written_edits = {std::move(staged_.on_gpus), std::move(shadowed_)};
  staged_ = {};
  load_ = {};
}

void PlacedHolder::write_in_place() {
  if (staged_for_.expired() || state_.model->has_moved())
    throw Conflict("the model's memory has moved since the fetch");
  weights().memory().write(staged_, context().execution());
  for (const ShadowLayers::Change& change : shadowed_) weights().shadows().write(change);
  const std::vector<std::string> names =
      weights().names_to_load([](TensorUse use) { return use == TensorUse::kTransformed; });
  const auto read = [&](const std::string& name) -> TensorChanges {
    if (!weights().copies().contains(name)) return load_.whole(load_.find(name));
    return {weights().schema()[load_.find(name)], true, {}, weights().copies().at(name)};
  };
  if (!names.empty()) state_.model->load(names, read, false);
  state_.model->refresh();
}

void PlacedHolder::load_completely() {
  const auto read = [&](const std::string& name) {
    TensorChanges tensor = load_.whole(load_.find(name));
    if (weights().copies().contains(name))
      std::ranges::copy(tensor.values, weights().copies()[name].begin());
    return tensor;
  };
  do {
    ShadowLayers& shadows = weights().shadows();
    for (size_t layer = 0; layer < shadows.layers().size(); ++layer)
      shadows.write(shadows.compare(layer, read, load_.target.crcs));
    state_.model->load(
        weights().names_to_load([](TensorUse use) { return use != TensorUse::kShadowed; }), read,
        true);
    state_.place(weights().schema());
    if (weights().judge_load(measured_, load_.target.crcs)) return;
    state_.place(weights().schema(), true);
  } while (weights().first_rearranged() == nullptr);
}

}  // namespace weightpulse
