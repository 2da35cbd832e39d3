#include <deque>

#include "base/interrupt.h"
#include "base/spool.h"
#include "patch/snapshot.h"
#include "profile/tally.h"
#include "quantize/quantizer.h"

namespace weightpulse {

class Profiler::Impl {
 public:
  explicit Impl(ProfileOptions options) : options_(std::move(options)) {
    check_profile_options(options_);
    describe({.keep = options_.cast.keep});
  }

  void describe(ModelDescription model) {
    const auto lock = calls_.acquire();
    options_.cast.keep = model.keep;
    if (!options_.quantize) return;
    quantizer_.emplace(*options_.quantize, options_.cast,
                       std::make_shared<ModelDescription>(std::move(model)), options_.execution);
  }

  void add(const Weights& weights, std::string label, std::optional<double> gradient_density) {
    const auto lock = calls_.acquire();
    const MemorySource given(weights);
    const CastSource cast(given, options_.cast);
    const Share share = quantizer_ ? quantizer_->quantize(Share(given)) : Share(cast);
    if (tally_) return step(share.source(), std::move(label), gradient_density);
    if (quantizer_) quantizer_->check_step(share.wholes());
    start(share.source(), std::move(label));
  }

  Profile profile() const {
    const auto lock = calls_.acquire();
    if (!tally_ || tally_->steps() < 2)
      throw InvalidArgument("a profile needs the weights of at least two steps");
    return tally_->finish();
  }

 private:
  /// The flips of one step.
  struct Past {
    Spool bytes;
    std::vector<std::pair<uint64_t, size_t>> places;  ///< Each cell's offset and size.
  };

  void start(const Source& source, std::string label) {
    snapshot_ = std::make_unique<Snapshot>(source, source.ties(), options_.execution);
    auto tally =
        std::make_unique<Tally>(source.schema(), source.ties(), options_, std::move(label));
    for_each_cell(tally->cells(), options_.execution, "profiling", [&] {
      return [&, reader = snapshot_->source().reader(), meter = CellMeter()](size_t i) mutable {
        const Cell& cell = tally->cells()[i];
        tally->add_start(
            cell, meter.count_exponents(reader->read(cell), source.schema()[cell.tensor].dtype));
      };
    });
    tally_ = std::move(tally);
  }

  void step(const Source& source, std::string label, std::optional<double> gradient_density) {
    const MemoryTarget& held = snapshot_->source();
    check_same_schema(held.schema(), "the first step", source.schema(), "these weights");
    if (common_ties(held.ties(), source.ties()) != held.ties())
      throw SchemaMismatch("tensors that were tied at the first step no longer are");
    const std::vector<Cell>& cells = tally_->cells();
    StepTally sums(tally_->schema(), cells, past_.size() + 1);
    Edits edits = {cells, std::vector<Edit>(cells.size())};
    Past now = {{}, decltype(Past::places)(cells.size())};
    std::mutex appending;
    for_each_cell(cells, options_.execution, "profiling", [&] {
      return [&, reader = source.reader(), meter = CellMeter(), flips = Buffer<uint8_t>(),
              loaded = std::vector<Buffer<uint8_t>>(past_.size())](size_t i) mutable {
        std::vector<ByteView> earlier;
        for (size_t k = 0; k < past_.size(); ++k) {
          const auto [offset, size] = past_[k].places[i];
          past_[k].bytes.read(offset, loaded[k].reset(size));
          earlier.emplace_back(loaded[k]);
        }
        const ByteView before = {held.address(cells[i]), cells[i].size};
        sums.add(i, meter.measure(before, reader->peek(cells[i]),
                                  held.schema()[cells[i].tensor].dtype, earlier, flips));
        edits.edits[i] = Edit(before, meter.changes());
        if (options_.max_gap == 1) return;
        const std::scoped_lock lock(appending);
        now.places[i] = {now.bytes.size(), flips.size()};
        now.bytes.append(flips);
      };
    });
    snapshot_->swap_with(edits, options_.execution);
    tally_->add(sums, std::move(label), gradient_density);
    past_.push_front(std::move(now));
    if (past_.size() == options_.max_gap) past_.pop_back();
  }

  ProfileOptions options_;
  std::optional<Quantizer> quantizer_;
  mutable Mutex calls_;
  std::unique_ptr<Snapshot> snapshot_;
  std::unique_ptr<Tally> tally_;
  std::deque<Past> past_;  ///< Newest first.
};

Profiler::Profiler(ProfileOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}
Profiler::Profiler(Profiler&&) noexcept = default;
Profiler& Profiler::operator=(Profiler&&) noexcept = default;
Profiler::~Profiler() = default;

void Profiler::add(const Weights& weights, std::string label,
                   std::optional<double> gradient_density) {
  impl_->add(weights, std::move(label), gradient_density);
}

void Internal::describe(Profiler& profiler, ModelDescription model) {
  profiler.impl_->describe(std::move(model));
}

Profile Profiler::profile() const { return impl_->profile(); }

}  // namespace weightpulse
