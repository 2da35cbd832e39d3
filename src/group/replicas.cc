#include "group/replicas.h"

namespace weightpulse {

std::optional<PooledChecksums> pool_checksums(
    Group& group, const std::optional<std::vector<PieceChecksum>>& own) {
  const std::vector<Bytes> messages = exchange_written(group, [&](WireWriter& out) {
    if (!own) return;
    out.varint(own->size());
    for (const auto& [tensor, piece, value] : *own) {
      out.varint(tensor);
      out.varint(piece);
      out.fixed(value);
    }
  });
  std::vector<std::tuple<size_t, uint64_t, size_t, uint64_t>> all;
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    if (messages[rank].empty()) return std::nullopt;
    WireReader in(messages[rank]);
    for (uint64_t count = in.varint(); count > 0; --count)
      all.push_back({in.varint(), in.varint(), rank, in.fixed<uint64_t>()});
  }
  std::ranges::sort(all);

  PooledChecksums pooled;
  auto& [pieces, differences] = pooled;
  size_t first_rank = 0;
  for (const auto& [tensor, piece, rank, value] : all) {
    if (pieces.empty() || pieces.back().tensor != tensor || pieces.back().piece != piece) {
      pieces.push_back({tensor, piece, value});
      first_rank = rank;
    }
    if (value != pieces.back().value &&
        (differences.empty() || differences.back().tensor != tensor))
      differences.push_back({tensor, first_rank, rank});
  }
  return pooled;
}

}  // namespace weightpulse
